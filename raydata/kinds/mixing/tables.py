"""Each table fits its own preprocessing, and in a mix a value must still become one feature."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from raydata.core.errors import ConfigError
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.embodiments import FittedBySource


def _tables(stores: Mapping[str, AnyStore]) -> dict[str, Any]:
    return {name: store.lead for name, store in stores.items() if store.lead.kind == "table"}


def _number_steps(table: Any) -> dict[str, Any]:
    return {step["column"]: step for step in table.preprocessing.steps if "fill" in step}


def require_same_categories(stores: Mapping[str, AnyStore]) -> None:
    """Each table numbers its own. Ordinal codes may go on in one table where another's end."""
    tables = _tables(stores)
    vocabularies = {name: table.preprocessing.vocabularies for name, table in tables.items()}
    is_ordinal = all(table.config.encoding == "ordinal" for table in tables.values())
    pair_up = zip if is_ordinal else itertools.zip_longest
    for first, other in itertools.combinations(tables, 2):
        _require_same_text_columns(tables, first, other)
        _require_same_text_columns(tables, other, first)
        for column, categories in vocabularies[first].items():
            pairs = pair_up(categories, vocabularies[other].get(column, categories))
            for number, pair in enumerate(pairs):
                if pair[0] != pair[1]:
                    shown = ["missing" if name is None else f"{name!r:.200}" for name in pair]
                    raise ConfigError(
                        f"Category {number} of the column {column!r} is {shown[0]} in {first} and "
                        f"{shown[1]} in {other}, as each table numbers its own. In each source, "
                        f"set `id_columns: {{{column}: 1000}}`, which hashes them alike, or put "
                        "the column in `drop_columns`. Or read all files into one store."
                    )


def _require_same_text_columns(tables: Mapping[str, Any], first: str, other: str) -> None:
    numbers = _number_steps(tables[other])
    for column in tables[first].preprocessing.vocabularies:
        if column in numbers:
            raise ConfigError(
                f"The column {column!r} has categories in {first} and numbers in {other}. Give it "
                "one type in the files of both, or put it in the `drop_columns` of each."
            )


def scaled_alike(stores: Mapping[str, AnyStore], in_run: FittedBySource) -> FittedBySource:
    """The preprocessing of tables that take their numbers' scaling from the first of them.

    Tables with another `normalize` are meant to differ. Those `in_run` keep what they have there,
    and the first of them leads.
    """
    groups: dict[object, list[str]] = defaultdict(list)
    for name, table in _tables(stores).items():
        normalize = table.config.normalize
        groups["minmax" if normalize is True else normalize].append(name)
    fitted: FittedBySource = {}
    for names in groups.values():
        first, *others = sorted(names, key=lambda name: name not in in_run)
        newcomers = [name for name in others if name not in in_run]
        if newcomers:
            numbers = _number_steps(stores[first].with_fitted(in_run.get(first)).lead)
            fitted |= {name: _with_numbers(stores[name], numbers) for name in newcomers}
    return fitted


def _with_numbers(store: Any, numbers: Mapping[str, Any]) -> Any:
    if store.kind == "mix":
        sources = store.sources
        return {name: _with_numbers(sources[name], numbers) for name in _tables(sources)}
    steps = []
    for step in store.preprocessing.steps:
        leading = numbers.get(step["column"])
        # Columns can differ only where the mix drops the features.
        if leading and len(leading["fill"]) == len(step.get("fill", ())):
            steps.append(step | {key: leading[key] for key in ("fill", "offset", "scale")})
        else:
            steps.append(step)
    return steps
