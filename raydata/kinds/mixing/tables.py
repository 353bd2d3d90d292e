"""Each table fits its own preprocessing, and in a mix a value must still become one feature."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from raydata.core.errors import ConfigError
from raydata.core.store.base import AnyStore
from raydata.formats.columns import leaf_type
from raydata.formats.values import DATE_TYPE
from raydata.kinds.mixing.embodiments import FittedBySource


def _tables(stores: Mapping[str, AnyStore]) -> dict[str, Any]:
    return {name: store.lead for name, store in stores.items() if store.lead.kind == "table"}


def _number_steps(table: Any) -> dict[str, Any]:
    return {step["column"]: step for step in table.preprocessing.steps if "fill" in step}


def require_same_features(stores: Mapping[str, AnyStore]) -> None:
    tables = _tables(stores)
    _require_same_columns({name: _feature_columns(table) for name, table in tables.items()})
    _require_same_categories(tables)


def _feature_columns(table: Any) -> dict[str, str]:
    """In words, what each column that makes features holds."""
    from raydata.kinds.tables.new_rows import stored_schema  # other mixes do without tables

    schema = stored_schema(table)
    dates = {field.name for field in schema if leaf_type(field.type) == DATE_TYPE}
    columns = {}
    for step in table.preprocessing.steps:
        name = step["column"]
        if "categories" in step:
            columns[name] = "categories"
        else:
            columns[name] = "dates" if name in dates else "numbers"
    return columns


def _require_same_columns(by_table: Mapping[str, dict[str, str]]) -> None:
    """A column that only one table has is left to the comparison of their features' names."""
    for (first, columns), (other, other_columns) in itertools.combinations(by_table.items(), 2):
        for name, contents in columns.items():
            if other_columns.get(name, contents) != contents:
                raise ConfigError(
                    f"The column {name!r} has {contents} in {first} and {other_columns[name]} in "
                    f"{other}. Give it one type in the files of both, or put it in the "
                    "`drop_columns` of each."
                )
        if columns == other_columns and list(columns) != list(other_columns):
            raise ConfigError(
                f"{first} and {other} have their columns in different orders: "
                f"{list(columns)!r:.200} and {list(other_columns)!r:.200}. Save them in one order "
                "and ingest with `fresh`, or read all files into one store."
            )


def _require_same_categories(tables: Mapping[str, Any]) -> None:
    """Each table numbers its own. Ordinal codes may go on in one table where another's end."""
    vocabularies = {name: table.preprocessing.vocabularies for name, table in tables.items()}
    is_ordinal = all(table.config.encoding == "ordinal" for table in tables.values())
    pair_up = zip if is_ordinal else itertools.zip_longest
    for first, other in itertools.combinations(tables, 2):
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


def scaled_alike(stores: Mapping[str, AnyStore], in_run: FittedBySource) -> FittedBySource:
    """The preprocessing of tables that take their numbers' scaling from the first of them.

    Tables with another `normalize` are meant to differ. Those `in_run` keep what they have there,
    and the first of them leads.
    """
    groups: dict[object, list[str]] = defaultdict(list)
    for name, table in _tables(stores).items():
        normalize = table.config.normalize or False
        groups["minmax" if normalize is True else normalize].append(name)
    fitted: FittedBySource = {}
    for names in groups.values():
        leader = next((name for name in names if name in in_run), names[0])
        followers = [name for name in names if name != leader and name not in in_run]
        if followers:
            leading_store = stores[leader].with_fitted(in_run.get(leader))
            numbers = _number_steps(leading_store.lead)
            fitted |= {name: _with_numbers(stores[name], numbers) for name in followers}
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
