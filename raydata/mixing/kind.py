"""The `mix` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.mixing.store:MixStore", objective="raydata.mixing.objective:MixObjective"
)
