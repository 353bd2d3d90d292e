"""The `graph` kind: a graph cut into parts, and subgraphs sampled across them."""

from typing import TYPE_CHECKING

from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.kinds.graphs.store import GraphStore

KIND = Kind(
    store="raydata.kinds.graphs.store:GraphStore",
    objective="raydata.kinds.graphs.view:GraphObjective",
    starter="raydata.kinds.graphs.detect:GraphStarter",
    advice="raydata.kinds.graphs:advise",
)


def advise(stage: str, data: "GraphStore") -> str | None:
    if stage == "decode":
        return "Lower `num_neighbors`, leave `disjoint` off, or add threads with `num_actors`."
    return None
