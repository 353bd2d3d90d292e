"""What `raydata profile` advises for relations."""

from raydata.kinds.relations.store import RelationStore


def advise(stage: str, data: RelationStore) -> str | None:
    if stage == "decode":
        return "Raise `global_batch_size`, or add ranks."
    return None
