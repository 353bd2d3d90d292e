"""The `graph` kind."""

from raydata.core.kind import Kind

KIND = Kind(
    store="raydata.graphs.store:GraphStore",
    objective="raydata.graphs.objective:GraphObjective",
    starter="raydata.graphs.starter:GraphStarter",
    advice="raydata.graphs.advice:advise",
)
