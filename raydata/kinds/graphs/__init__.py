"""The `graph` kind: a graph cut into parts, and subgraphs sampled across them."""

from raydata.kinds import Kind

KIND = Kind(
    store="raydata.kinds.graphs.store:GraphStore",
    objective="raydata.kinds.graphs.view:GraphObjective",
    starter="raydata.kinds.graphs.detect:GraphStarter",
    advice="raydata.kinds.graphs.advice:advise",
)
