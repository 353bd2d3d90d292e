"""The numbers of a table's classes, categories and ids, which last from one ingest to the next."""

from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar

from raydata.core.store.shards import Shard
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import TableContent

T = TypeVar("T")


class TableNumbers(TypedDict):
    """All that a table's store has given numbers to, with the columns that are gone."""

    classes: list[Any]
    #: The columns that give features, in the features' order.
    order: list[str]
    categories: dict[str, list[str]]
    #: The vocabulary of each column of ids that has one.
    ids: dict[str, Shard]
    #: Today's name of each column that has had another.
    renames: dict[str, str]


def no_numbers() -> TableNumbers:
    return TableNumbers(classes=[], order=[], categories={}, ids={}, renames={})


def numbers_after(before: TableNumbers, content: TableContent) -> TableNumbers:
    steps = content["preprocessing"]
    categories = {step["column"]: step["categories"] for step in steps if "categories" in step}
    ids = {
        step["column"]: step["vocabulary"] for step in content.get("ids", ()) if step["vocabulary"]
    }
    columns = [step["column"] for step in steps]
    return TableNumbers(
        classes=content["target"]["classes"],
        order=list(dict.fromkeys([*before["order"], *columns])),
        categories=before["categories"] | categories,
        ids=before["ids"] | ids,
        renames={old: new for old, new in before["renames"].items() if old not in columns},
    )


def numbers_to_keep(
    numbers: TableNumbers,
    before: TableConfig,
    config: TableConfig,
    renames: Mapping[str, str],
    *,
    is_same_target: bool,
) -> TableNumbers:
    """Under today's names, and without those that an option of the user's has redefined."""

    def renamed(by_column: Mapping[str, T]) -> dict[str, T]:
        kept = {name: value for name, value in by_column.items() if name not in renames.values()}
        return {renames.get(name, name): value for name, value in kept.items()}

    is_folded_alike = before.fold_case == config.fold_case
    merges_classes = any(
        config.target_map.get(name, name) != name for name in map(str, numbers["classes"])
    )
    keeps_classes = is_same_target and is_folded_alike and not merges_classes
    keeps_categories = is_folded_alike and config.max_categories >= before.max_categories
    earlier_renames = numbers["renames"].items()
    return TableNumbers(
        classes=numbers["classes"] if keeps_classes else [],
        order=list(renamed(dict.fromkeys(numbers["order"]))),
        categories=renamed(numbers["categories"]) if keeps_categories else {},
        ids=renamed(numbers["ids"]),
        renames={old: renames.get(new, new) for old, new in earlier_renames} | dict(renames),
    )
