"""The `relations` kind: typed edges with negatives, for link prediction."""

from typing import TYPE_CHECKING

from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.kinds.relations.store import RelationStore

KIND = Kind(
    store="raydata.kinds.relations.store:RelationStore",
    objective="raydata.kinds.relations.view:RelationObjective",
    starter="raydata.kinds.relations.detect:RelationStarter",
    advice="raydata.kinds.relations:advise",
)


def advise(stage: str, data: "RelationStore") -> str | None:
    if stage == "decode":
        return "Raise `global_batch_size`, or add ranks."
    return None
