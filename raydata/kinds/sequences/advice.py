"""What `raydata profile` advises for sequences."""

from raydata.kinds.sequences.store import SequenceStore


def advise(stage: str, data: SequenceStore) -> str | None:
    if stage == "decode":
        return "Lower `sequence_length`, raise `global_batch_size`, or add ranks."
    return None
