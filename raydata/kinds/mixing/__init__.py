"""Several stores as one, by weights."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.mixing.store:MixStore", objective="raydata.kinds.mixing.view:MixObjective"
)
