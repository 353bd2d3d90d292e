"""The kinds `sequences` and `items`: user histories, and the items in them."""

from raydata.kinds import Kind

SEQUENCES = Kind(
    store="raydata.kinds.sequences.store:SequenceStore",
    objective="raydata.kinds.sequences.view:SequenceObjective",
    starter="raydata.kinds.sequences.detect:SequenceStarter",
    advice="raydata.kinds.sequences.advice:advise",
)

ITEMS = Kind(
    store="raydata.kinds.sequences.store:ItemStore",
    objective="raydata.kinds.sequences.item_objective:ItemObjective",
    starter="raydata.kinds.sequences.detect:ItemStarter",
)
