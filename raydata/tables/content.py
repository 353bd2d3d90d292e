"""What a table's manifest holds. Loader states depend on a hash of it."""

from typing import Any, NotRequired, TypedDict, final

from raydata.core.store.chunks import Written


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


class Target(TypedDict):
    task: str
    #: Integers or text, sorted. Regression has none.
    classes: list[Any]


class TableContent(TypedDict):
    #: The raw rows.
    splits: dict[str, Written]
    preprocessing: list[Step]
    target: Target
