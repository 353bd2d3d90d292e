"""What stores of sequences and of items hold: their manifests, their columns and their tokens.

Loader states depend on a hash of the manifest's content.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from raydata.core.arrays import Ragged, offsets_of
from raydata.core.errors import ConfigError
from raydata.core.store.chunks import Written
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import TEXT, array_of, lengths_of, narrow_ids
from raydata.kinds.sequences.config import FieldsConfig, SequencesConfig
from raydata.records.names import names_a_time
from raydata.records.value_checks import (
    EXACT_IN_FLOAT32,
    float32_centre,
    keep_largest,
    rounded_integer,
)
from raydata.records.vocabulary import Match

#: The column that says how many of a history's last items are to be predicted, in the val and
#: test splits by time.
HELD_OUT = "__held_out__"
#: The fields that an ingest of items can add.
TOKENS = "text_tokens"
SEMANTIC_ID = "semantic_id"
EMBEDDING = "embedding"

#: With `leave_one_out`, the history [a, b, c, d] trains on a and b, validates on c and tests on d.
LEFT_OUT = {"train": 2, "val": 1, "test": 0}
_FIRST_VALUES = 1024


class FieldStats(TypedDict, total=False):
    """A stored field is a list in every row, also where that has one value or none."""

    min_length: int
    max_length: int
    #: The range of its integers, if it has any.
    min: int
    max: int
    float: bool
    #: Only where it holds: float32 would blur it; and it has dates with fractions of a second.
    wide: bool
    date: bool
    missing: bool
    #: In sequences: it has a value for each item, or describes the user; and it holds ids.
    parallel: bool
    context: bool
    id: bool
    #: In items: it stays text.
    text: bool
    #: In items, for arrays: NumPy's name for their type, and their shape if they have one.
    dtype: str
    shape: list[int]


class IdMap(TypedDict):
    #: A column `value`, whose rows are numbered from `first_id`.
    file: Shard
    first_id: int


class StoredFeatures(TypedDict):
    #: An array `keys`, in order: the items' tokens, or with semantic ids their leaves.
    keys: Shard
    #: An array for each field, with a row for each key and then one of zeros.
    arrays: Shard


class TimeSplit(TypedDict):
    #: The field of the events' times.
    field: str
    #: When each split after `train` begins, in seconds if the times are dates.
    starts: dict[str, float]


class SequenceContent(TypedDict):
    splits: dict[str, Written]
    fields: dict[str, FieldStats]
    user_field: str
    item_field: str
    #: Tokens for each item.
    width: int
    id_maps: dict[str, IdMap]
    #: The tokens of the items that only earlier versions had, if their map has any.
    gone_items: NotRequired[Shard]
    #: If it is not one more than the highest id.
    masking_token: NotRequired[int]
    #: For each field of semantic ids, a table of each item's `id` and its `tokens`.
    catalogs: NotRequired[dict[str, Shard]]
    #: What is added to the digits of a map that is no array.
    shifts: NotRequired[dict[str, int]]
    item_features: NotRequired[StoredFeatures]
    #: With `window_stride`, the number of windows in each chunk of `train`.
    windows: NotRequired[list[int]]
    time_split: NotRequired[TimeSplit]
    #: With `labels`, the arrays of `ItemCounts`.
    item_counts: NotRequired[Shard]
    #: The fields in whose maps a word is found whatever its case and padding.
    categories: NotRequired[list[str]]
    split_column: NotRequired[str]
    #: Whether a loader refuses `labels` that would ask for training events in `val` or `test`.
    guards_labels: NotRequired[bool]


class SavedTokenizer(TypedDict):
    #: The JSON of its Rust backend.
    file: Shard
    add_special_tokens: bool
    pad_id: int
    pad_left: bool
    #: The tokens in a row of a batch, or None for as many as its longest text has.
    width: int | None


class ItemContent(TypedDict):
    splits: dict[str, Written]
    fields: dict[str, FieldStats]
    id_field: str
    tokenizer: SavedTokenizer | None
    #: With semantic ids, the array `codebooks`, `[levels, codes, width]`.
    codebooks: NotRequired[Shard]
    #: In an earlier release's store, what is now `KeptDigits.digits`.
    digits: NotRequired[Shard]
    split_column: NotRequired[str]


class IdColumns(NamedTuple):
    """Ids go into one of two columns by their type, so that no two files disagree on a type."""

    integers: str
    text: str

    def holding(self, ids: pa.Array) -> dict[str, pa.Array]:
        return {self.text if ids.type == TEXT else self.integers: ids}

    def read(self, table: pa.Table) -> pa.Array:
        """Integers if every id is one, and otherwise text."""
        if self.text not in table.column_names:
            return array_of(table, self.integers)
        if self.integers not in table.column_names:
            return array_of(table, self.text)
        return pc.coalesce(array_of(table, self.text), array_of(table, self.integers).cast(TEXT))


ROW_IDS = IdColumns(integers="__id__", text="__text_id__")


def store_ids(ids: pa.Array, from_text: bool) -> dict[str, pa.Array]:
    """The column for the user or the item of each stored row."""
    return ROW_IDS.holding(narrow_ids(ids) if from_text else ids)


def stored_ids(rows: pa.Table) -> pa.Array:
    return ROW_IDS.read(rows)


def rows_as_lists(rows: np.ndarray) -> pa.Array:
    """A matrix as a stored field."""
    return Ragged(rows.reshape(-1), offsets_of(np.full(len(rows), rows.shape[1]))).to_arrow()


def filled(column: pa.Array, dtype: DTypeLike, missing: float) -> Ragged:
    """A stored field as numbers of one type, with `missing` for its nulls."""
    arrow_type = pa.from_numpy_dtype(dtype)
    values = column.flatten().cast(arrow_type, safe=False)
    if values.null_count:
        values = values.fill_null(pa.scalar(missing).cast(arrow_type))
    return Ragged(values.to_numpy(zero_copy_only=False), offsets_of(lengths_of(column)))


def left_out_of(config: SequencesConfig, split: str) -> int:
    """How many of a stored history's last items do not belong to this split."""
    return LEFT_OUT[split] if config.split == "leave_one_out" else 0


def first_free_token(padding_token: int, content: SequenceContent) -> int:
    highest = (stats.get("max", 0) for stats in content["fields"].values() if stats.get("id"))
    return int(max(padding_token, *highest)) + 1


def masking_token_of(configured: int | None, padding_token: int, content: SequenceContent) -> int:
    if configured is not None:
        return configured
    return content.get("masking_token", first_free_token(padding_token, content))


def shift_of(config: SequencesConfig, content: SequenceContent, field: str) -> int:
    """What is added to a field's own ids, to its digits, or to its places in a map."""
    if field in content["id_maps"]:
        return int(content["id_maps"][field]["first_id"])
    configured = config.num_placeholder_tokens_map
    renamed = {config.feature_map.get(name, name): shift for name, shift in configured.items()}
    shifts = renamed | configured | content.get("shifts", {})
    return shifts.get(field, 0)


def mapped_values(shards: Shards, content: SequenceContent, field: str) -> pa.Array:
    """The value at each id of a field's map, from 0, with nulls for the reserved ids."""
    id_map = content["id_maps"][field]
    values = array_of(shards.table(id_map["file"]), "value")
    return pa.concat_arrays([pa.nulls(id_map["first_id"], values.type), values])


def match_of(field: str, categories: Collection[str]) -> Match:
    """How a value finds its entry in a field's map."""
    return "word" if field in categories else "id"


class FieldTally(TypedDict):
    """What is known of some rows besides their values."""

    counts: Counter[str]
    fields: dict[str, FieldStats]
    #: For a field, an integer of it that float32 changes.
    rounded: dict[str, int]
    #: The `min` and the `max` of each field that has float64 values.
    ranges: dict[str, dict[str, float]]


def empty_tally() -> FieldTally:
    return FieldTally(counts=Counter(), fields={}, rounded={}, ranges={})


def tally_field(tally: FieldTally, name: str, lists: pa.Array, known: FieldStats) -> FieldStats:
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
        # Of integers the first such value counts, and a field of times has one at once.
        early = rounded_integer(values[:_FIRST_VALUES]) if "max" in stats else None
        keep_largest(tally["rounded"], {name: early or rounded_integer(values)})
    if values.type == pa.float64():
        extremes = pc.min_max(values.filter(pc.is_finite(values))).as_py()
        if extremes["min"] is not None:
            _widen(tally["ranges"].setdefault(name, {}), extremes)
    _widen(tally["fields"].setdefault(name, {}), stats | known)
    return tally["fields"][name]


def _widen(total: Any, more: Mapping[str, Any]) -> None:
    """Make one field's stats cover another's. A flag holds if it does in either."""
    for key, value in more.items():
        widest = min if key.startswith("min") else max
        total[key] = widest(total.get(key, value), value)


def join_tallies(tallies: Iterable[FieldTally]) -> FieldTally:
    total = empty_tally()
    for tally in tallies:
        total["counts"].update(tally["counts"])
        keep_largest(total["rounded"], tally["rounded"])
        for name, stats in tally["fields"].items():
            _widen(total["fields"].setdefault(name, {}), stats)
        for name, extremes in tally["ranges"].items():
            _widen(total["ranges"].setdefault(name, {}), extremes)
    return total


def mark_wide_fields(tally: FieldTally, time_field: str | None = None) -> None:
    """Mark the fields of floats that need float64: times, and whatever float32 would blur."""
    for name, stats in tally["fields"].items():
        if not stats["float"]:
            continue
        extremes = list(tally["ranges"].get(name, {}).values())
        if "max" in stats:
            extremes += [stats["min"], stats["max"]]
        low = min(extremes, default=0)
        high = max(extremes, default=0)
        is_time = name == time_field or stats.get("date")
        is_time = is_time or (names_a_time(name) and high > EXACT_IN_FLOAT32)
        is_blurred = float32_centre(low / 2 + high / 2, high / 4 - low / 4) != 0
        if is_time or is_blurred or name in tally["rounded"]:
            stats["wide"] = True


def tensor_types(
    config: FieldsConfig, fields: Mapping[str, FieldStats], *tokens: int
) -> dict[str, np.dtype]:
    """Each field's type in a batch, which for ids must hold these `tokens` too.

    An integer type that would change a value is refused.
    """
    configured = config.field_type_map
    chosen = {config.feature_map.get(name, name): dtype for name, dtype in configured.items()}
    chosen |= {name: dtype for name, dtype in configured.items() if name in fields}
    types = {}
    for name, stats in fields.items():
        floats = "float64" if stats.get("wide") else "float32"
        stored = stats.get("dtype", floats if stats["float"] else "int64")
        types[name] = np.dtype(chosen.get(name, stored))
        if types[name].kind != "f" and types[name].name != stats.get("dtype"):
            _require_room(name, stats, types[name], tokens if stats.get("id") else ())
    return types


def _require_room(name: str, stats: FieldStats, dtype: np.dtype, tokens: Iterable[int]) -> None:
    low = 0 if dtype.kind == "b" else np.iinfo(dtype).min
    high = 1 if dtype.kind == "b" else np.iinfo(dtype).max
    values = [stats.get("min", 0), stats.get("max", 0), *tokens]
    if stats["float"] or min(values) < low or max(values) > high:
        held = "fractions" if stats["float"] else f"values from {min(values)} to {max(values)}"
        raise ConfigError(
            f"`field_type_map`: {name!r} has {held}, which {dtype} cannot hold. Use a wider type."
        )
