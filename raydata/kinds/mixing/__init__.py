"""Several stores as one, by weights."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.kinds.mixing.store:MixStore", objective="raydata.kinds.mixing.view:MixObjective"
)
