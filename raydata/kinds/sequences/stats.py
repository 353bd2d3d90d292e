"""What is known of each stored field, and the type that it gets in a batch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.formats.columns import lengths_of
from raydata.kinds.sequences.config import FieldsConfig
from raydata.kinds.sequences.content import FieldStats
from raydata.records.value_checks import EXACT_IN_FLOAT32, keep_largest, rounded_integer


class Tally(TypedDict):
    """What is known of some rows besides their values."""

    counts: Counter[str]
    fields: dict[str, FieldStats]
    #: For a field, an integer of it that float32 changes.
    rounded: dict[str, int]


def empty_tally() -> Tally:
    return Tally(counts=Counter(), fields={}, rounded={})


def tally_field(tally: Tally, name: str, lists: pa.Array, known: FieldStats) -> FieldStats:
    """Add a column of lists, and what else is `known` of it. Returns the field's stats so far."""
    lengths = lengths_of(lists)
    values = lists.flatten()
    stats = FieldStats(min_length=int(lengths.min()), max_length=int(lengths.max()))
    if pa.types.is_integer(values.type) and values.null_count < len(values):
        numbers = values.drop_null().to_numpy()  # NumPy is several times faster at this
        stats["min"] = int(numbers.min())
        stats["max"] = int(numbers.max())
    stats["float"] = pa.types.is_floating(values.type)
    stats["missing"] = values.null_count > 0
    if "max" not in stats or max(-stats["min"], stats["max"]) > EXACT_IN_FLOAT32:
        keep_largest(tally["rounded"], {name: rounded_integer(values)})
    _widen(tally["fields"].setdefault(name, {}), stats | known)
    return tally["fields"][name]


def _widen(total: Any, more: Mapping[str, Any]) -> None:
    for key, value in more.items():
        widest = min if key.startswith("min") else max
        total[key] = widest(total.get(key, value), value)


def join_tallies(tallies: Iterable[Tally]) -> Tally:
    total = empty_tally()
    for tally in tallies:
        total["counts"].update(tally["counts"])
        keep_largest(total["rounded"], tally["rounded"])
        for name, stats in tally["fields"].items():
            _widen(total["fields"].setdefault(name, {}), stats)
    return total


def tensor_types(
    config: FieldsConfig, fields: Mapping[str, FieldStats], *tokens: int
) -> dict[str, np.dtype[Any]]:
    """Each field's type in a batch. An integer type that would change a value is refused."""
    given = {config.feature_map.get(name, name): t for name, t in config.field_type_map.items()}
    given |= {name: t for name, t in config.field_type_map.items() if name in fields}
    types = {}
    for name, stats in fields.items():
        dtype = np.dtype(given.get(name, "float32" if stats["float"] else "int64"))
        types[name] = dtype
        if dtype.kind == "f":
            continue
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = [stats.get("min", 0), stats.get("max", 0)]
        if stats.get("id"):
            values += tokens
        if stats["float"] or min(values) < low or max(values) > high:
            held = "fractions" if stats["float"] else f"values from {min(values)} to {max(values)}"
            raise ConfigError(
                f"`field_type_map`: {name!r} has {held}, which {dtype} cannot hold. "
                "Use a wider type."
            )
    return types
