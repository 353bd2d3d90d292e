"""The `table` kind: rows of features and a target."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.tables.store:TableStore",
    objective="raydata.kinds.tables.view:TableObjective",
    starter="raydata.kinds.tables.detect:TableStarter",
)
