"""The kinds `sequences` and `items`: user histories, and the items in them.

They share a folder because they read their fields alike, and histories join stores of items.
"""

from typing import TYPE_CHECKING

from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.kinds.sequences.store import SequenceStore


SEQUENCES = Kind(
    store="raydata.kinds.sequences.store:SequenceStore",
    objective="raydata.kinds.sequences.view:SequenceObjective",
    starter="raydata.kinds.sequences.detect:SequenceStarter",
    advice="raydata.kinds.sequences:advise",
)


ITEMS = Kind(
    store="raydata.kinds.sequences.item_store:ItemStore",
    objective="raydata.kinds.sequences.view:ItemObjective",
    starter="raydata.kinds.sequences.detect:ItemStarter",
)


def advise(stage: str, data: "SequenceStore") -> str | None:
    """What `raydata profile` advises for sequences."""
    if stage == "decode":
        return "Lower `sequence_length`, raise `global_batch_size`, or add ranks."
    return None
