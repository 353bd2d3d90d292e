"""What a table's manifest holds. Loader states depend on a hash of it."""

from typing import Any, NotRequired, TypedDict, final

from raydata.core.store.chunks import Written
from raydata.core.store.shards import Shard


@final
class NumberStep(TypedDict):
    """`(value - offset) / scale`. Each list has an entry for each place in the column's vectors."""

    column: str
    #: What stands for a missing value.
    fill: list[float]
    offset: list[float]
    scale: list[float]


@final
class CategoryStep(TypedDict):
    column: str
    categories: list[str]
    encoding: str
    #: Present if values are put in lower case and stripped of padding first.
    folded: NotRequired[bool]


Step = NumberStep | CategoryStep


class IdStep(TypedDict):
    column: str
    #: The rows that its embedding needs. The first is for ids that are missing or unknown.
    count: int
    #: A column `id`, whose rows are numbered from 1. Without it, ids are hashed.
    vocabulary: Shard | None


class Target(TypedDict):
    task: str
    #: Integers or text, sorted. Regression has none.
    classes: list[Any]


class TableContent(TypedDict):
    #: The raw rows.
    splits: dict[str, Written]
    preprocessing: list[Step]
    target: Target
    ids: NotRequired[list[IdStep]]
    #: With ids, the same rows as records of `Encoding`.
    encoded: NotRequired[dict[str, Written]]
