"""The `relations` kind: typed edges with negatives, for link prediction."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.relations.store:RelationStore",
    objective="raydata.kinds.relations.view:RelationObjective",
    starter="raydata.kinds.relations.detect:RelationStarter",
    advice="raydata.kinds.relations.advice:advise",
)
