"""The `table` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.tables.store:TableStore",
    objective="raydata.tables.objective:TableObjective",
    starter="raydata.tables.starter:TableStarter",
)
