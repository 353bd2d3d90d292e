"""The `sequences` and `items` kinds."""

from raydata.core.kind import Kind

SEQUENCES = Kind(
    store="raydata.sequences.store:SequenceStore",
    objective="raydata.sequences.objective:SequenceObjective",
    starter="raydata.sequences.starter:SequenceStarter",
    advice="raydata.sequences.advice:advise",
)

ITEMS = Kind(
    store="raydata.sequences.store:ItemStore",
    objective="raydata.sequences.item_objective:ItemObjective",
    starter="raydata.sequences.starter:ItemStarter",
)
