"""What `raydata profile` advises for graphs."""

from raydata.kinds.graphs.store import GraphStore


def advise(stage: str, data: GraphStore) -> str | None:
    if stage == "decode":
        return "Lower `num_neighbors`, leave `disjoint` off, or add threads with `num_actors`."
    return None
