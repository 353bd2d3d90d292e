"""Columns from any format, brought to a few Arrow types and shapes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of, ranges
from raydata.core.errors import InputError
from raydata.core.order.hashing import mix
from raydata.formats.tensors import kept_arrays
from raydata.formats.values import DATE_TYPE, plain_integers

TEXT = pa.large_string()
#: Keys of objects and maps become columns, which hold a cell for every row.
MAX_KEYS = 20_000
MAX_KEY_CELLS = 1 << 26
#: What is made of so many values stays in the CPU's cache.
_RUN_VALUES = 1 << 15
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_STANDARD_TYPES = {
    kind.id: family[0]
    for family in (
        (TEXT, pa.string(), pa.string_view()),
        (pa.large_binary(), pa.binary(), pa.binary_view()),
        (pa.float32(), pa.float16()),
        (pa.float64(),),
        (pa.bool_(),),
        (pa.null(),),
    )
    for kind in family
}


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_large_list(kind))


def leaf_type(kind: pa.DataType) -> pa.DataType:
    return leaf_type(kind.value_type) if is_list(kind) else kind


def _standard_type(kind: pa.DataType) -> pa.DataType | None:
    """What a cast brings `kind` to. None if it takes more than a cast."""
    if kind.id in _STANDARD_TYPES:
        return _STANDARD_TYPES[kind.id]
    types = pa.types
    if types.is_dictionary(kind):
        return _standard_type(kind.value_type)
    if types.is_list(kind) or types.is_fixed_size_list(kind) or is_list(kind):
        values = _standard_type(kind.value_type)
        return None if values is None else pa.large_list(values)
    if types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_decimal(kind):
        return pa.float64() if kind.scale else pa.int64()
    if types.is_integer(kind) or types.is_duration(kind):
        return pa.int64()
    if types.is_timestamp(kind) or types.is_date(kind):
        return DATE_TYPE
    return None


def in_standard_type(column: pa.Array) -> pa.Array:
    """As `standardise` gives a column that takes only a cast. Any other stays as it is."""
    standard = _standard_type(column.type)
    return column if standard is None else _cast(column, standard)


def standardise(table: pa.Table, where: str, *, keeps_tensors: bool = False) -> pa.Table:
    """Structs and maps become `a.b` columns, and each family of types one type.

    With `keeps_tensors`, columns of arrays are as `tensors.kept_arrays` gives them.
    """
    kept = {}
    for position, field in enumerate(table.schema if keeps_tensors else ()):
        if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
            arrays = kept_arrays(table.column(position).combine_chunks(), field)
            if arrays is not None:
                kept[field.name] = arrays
                table = table.set_column(position, field.name, pa.nulls(len(table)))
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    plain: list[tuple[str, pa.Array]] = []
    members_of_lists: list[tuple[str, pa.Array]] = []
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        for leaf_name, leaf in _leaves(name, column, where):
            is_member = leaf_name != name and is_list(leaf.type)
            (members_of_lists if is_member else plain).append((leaf_name, leaf))
    columns: dict[str, pa.Array] = {}
    for name, column in plain + members_of_lists:
        if name in columns:
            raise InputError(f"{where}: two columns are named {name!r}. Rename one.")
        columns[name] = kept.get(name, column)
    return pa.table(columns) if columns else table.select([])


def _leaves(name: str, column: pa.Array, where: str) -> Iterator[tuple[str, pa.Array]]:
    kind = column.type
    if (standard := _standard_type(kind)) is not None:
        yield name, _cast(column, standard)
    elif isinstance(kind, pa.BaseExtensionType):  # such as tensors, which are stored as lists
        yield from _leaves(name, column.storage, where)
    elif pa.types.is_struct(kind):
        for field, member in zip(kind, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", member, where)
    elif pa.types.is_map(kind):
        keys = pc.unique(column.keys)
        check_keys(len(keys), len(keys) * len(column), f"{where}, column {name!r}")
        for key in keys:
            yield from _leaves(f"{name}.{key}", pc.map_lookup(column, key, "last"), where)
    elif isinstance(kind, _LISTS):
        for member_name, values in _leaves(name, column.flatten(), where):
            yield member_name, _with_values(column, values)
    elif pa.types.is_time(kind):
        nanoseconds = column.cast(pa.time64("ns")).cast(pa.int64())
        yield name, pc.divide(nanoseconds.cast(pa.float64()), 1e9)
    else:
        raise InputError(f"{where}: {name!r} is of the type {kind}. Store it as numbers or text.")


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    try:
        return column.cast(kind, safe=leaf_type(kind) != DATE_TYPE)
    except pa.ArrowInvalid:  # integers past int64, which only text holds exactly
        if is_list(kind):
            return _with_values(column, _cast(column.flatten(), kind.value_type))
        return column.cast(TEXT)


def check_keys(keys: int, cells: int, where: str) -> None:
    if keys > MAX_KEYS or cells > MAX_KEY_CELLS:
        raise InputError(
            f"{where} has {keys:,} or more distinct keys, and each becomes a column. The limits "
            f"are {MAX_KEYS:,} keys, and {MAX_KEY_CELLS:,} rows times keys at a time. Keep data "
            'out of keys, as in [{"key": ..., "value": ...}], or leave the field out.'
        )


def array_of(table: pa.Table, name: str) -> pa.Array:
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class ColumnRun(NamedTuple):
    """Columns of one type and length, end to end, so that one call works on them all."""

    names: list[str]
    values: pa.Array


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def column_runs(columns: Mapping[str, pa.Array]) -> Iterator[ColumnRun]:
    """A block's columns of numbers in runs, and each other column alone, in no fixed order.

    The more columns a block has, the fewer are its rows. So a call for each column of each block
    would cost the square of their number.
    """
    names_by_type = defaultdict[int, list[str]](list)
    for name, column in columns.items():
        names_by_type[column.type.id].append(name)
    for names in names_by_type.values():
        first = columns[names[0]]
        count = max(_RUN_VALUES // max(len(first), 1), 1) if is_numeric(first.type) else 1
        for start in range(0, len(names), count):
            run = names[start : start + count]
            arrays = [columns[name] for name in run]
            yield ColumnRun(run, pa.concat_arrays(arrays) if len(run) > 1 else arrays[0])


def arrays_of(table: pa.Table, names: Collection[str]) -> dict[str, pa.Array]:
    """`array_of` for each name, at less cost for each."""
    batches = table.select(list(names)).to_batches()
    if len(batches) == 1:
        return dict(zip(names, batches[0].columns, strict=True))
    return {name: array_of(table, name) for name in names}


def lengths_of(lists: pa.Array) -> np.ndarray:
    if is_list(lists.type) and not lists.null_count and isinstance(lists, pa.Array) and len(lists):
        return np.diff(lists.offsets.to_numpy())
    return np.asarray(lists.value_lengths().fill_null(0).to_numpy())


def map_values(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`function` on a column's values, through one level of lists if it has any."""
    if not is_list(column.type):
        return function(column)
    return _with_values(column, function(column.flatten()))


def _with_values(lists: pa.Array, values: pa.Array) -> pa.Array:
    mask = lists.is_null() if lists.null_count else None
    return pa.LargeListArray.from_arrays(offsets_of(lengths_of(lists)), values, mask=mask)


def as_lists(column: pa.Array) -> pa.Array:
    """Single values as lists of one. A missing value is an empty list."""
    if is_list(column.type):
        return column
    lengths = column.is_valid().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets_of(lengths), column.drop_null())


def as_scalars(column: pa.Array, name: str, where: str) -> pa.Array:
    """TFRecord holds a single value as a list of one."""
    if not is_list(column.type):
        return column
    lengths = lengths_of(column)
    if lengths.max(initial=0) > 1:
        raise InputError(
            f"{where}: {name!r} should have one value in a row, and has {lengths.max()}. "
            "Name another field."
        )
    values = column.flatten()
    if len(values) < len(column):
        values = values.take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
    return as_scalars(values, name, where)


def as_text(column: pa.Array, name: str, where: str) -> pa.Array:
    """Bytes as UTF-8 text. Other columns stay as they are."""
    if leaf_type(column.type) != pa.large_binary():
        return column
    try:
        return _decoded(column)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{where}: {name!r} holds bytes that are not text. Leave it out, or decode it in one "
            "of the `preprocessing_functions`."
        ) from error


def _decoded(column: pa.Array) -> pa.Array:
    return map_values(column, _decoded) if is_list(column.type) else column.cast(TEXT)


def ids_as_text(values: pa.Array) -> pa.Array:
    """Ids of any type as text, with 7.0 as "7", which is what pandas makes of 7 beside a gap."""
    if pa.types.is_floating(values.type) and pc.all(pc.equal(pc.floor(values), values)).as_py():
        fits = pc.max(pc.abs(values)).as_py() < 2**63
        if not fits:
            texts = [None if value is None else f"{value:.0f}" for value in values.to_pylist()]
            return pa.array(texts, TEXT)
        values = values.cast(pa.int64(), safe=False)
    return values.cast(TEXT)


def narrow_ids(values: pa.Array) -> pa.Array:
    """Text ids as integers if that loses nothing: "7" is, and "007" is not."""
    if values.type != TEXT:
        return values
    integers = plain_integers(values)
    return values if integers is None else integers


def sort_ids(distinct: pa.Array) -> pa.Array:
    """Text ids in a fixed order, which is by value if all are integers."""
    return distinct.take(pc.sort_indices(narrow_ids(distinct)))


def hash_values(values: pa.Array) -> np.ndarray:
    """A stable hash of each value, and 0 for a missing one.

    7, 7.0 and "7" hash alike, so that nothing moves when new rows widen a column's type.
    """
    if is_list(values.type):
        lengths = lengths_of(values)
        places = ranges(np.zeros_like(lengths), lengths)
        inner = hash_values(values.flatten())
        return _sums(np.where(places > 0, mix(inner, places), inner), lengths)
    if values.type in (TEXT, pa.large_binary(), pa.string()):
        encoded = values.dictionary_encode()
        hashes = np.append(_hash_strings(encoded.dictionary), np.uint64(0))
        return np.asarray(hashes[encoded.indices.fill_null(-1).to_numpy()])
    missing = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64()).fill_null(0).to_numpy()
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
        bits = np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64))
    else:
        bits = values.cast(pa.int64()).fill_null(0).to_numpy()
    return np.where(missing, np.uint64(0), mix(bits))


def has_long_ids(ids: pa.Array) -> bool:
    """Whether there are integers of 19 digits, which `hash_values` tells from their text."""
    if ids.type != pa.int64() or ids.null_count == len(ids):
        return False
    return bool(max(map(abs, pc.min_max(ids).as_py().values())) >= 10**18)


def hash_ids(ids: pa.Array) -> np.ndarray:
    """The same for an id of any size, whether it is an integer or text."""
    return hash_values(ids.cast(TEXT) if has_long_ids(ids) else ids)


def _hash_strings(strings: pa.Array) -> np.ndarray:
    strings = strings.cast(pa.large_binary())
    lengths = pc.binary_length(strings).to_numpy()
    data = np.frombuffer(strings.buffers()[2] or b"", np.uint8)[: lengths.sum()]
    hashes = mix(_sums(mix(ranges(np.zeros_like(lengths), lengths) << 8 | data), lengths), lengths)
    for pattern, kind in (
        (r"^(0|-?[1-9]\d{0,17})$", pa.int64()),
        (r"^-?(0|[1-9]\d{0,14})\.\d+$", pa.float64()),
    ):
        numeric = pc.match_substring_regex(strings, pattern)
        if pc.any(numeric).as_py():
            numbers = strings.filter(numeric).cast(TEXT).cast(kind)
            hashes[numeric.to_numpy(zero_copy_only=False)] = hash_values(numbers)
    return hashes


def _sums(hashes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes, dtype=np.uint64)])
    return np.diff(running[offsets_of(lengths)])
