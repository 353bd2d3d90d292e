"""The `relations` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.relations.store:RelationStore",
    objective="raydata.relations.objective:RelationObjective",
    starter="raydata.relations.starter:RelationStarter",
    advice="raydata.relations.advice:advise",
)
