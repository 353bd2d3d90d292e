"""Where the rows of edges and nodes come from: tables, arrays and PyG objects.

Each is a *feed*, which is cut into segments that tasks read on their own.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.fingerprints import identity
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.formats.arrays import NpyFile, is_array, load_array
from raydata.formats.columns import TEXT, as_lists, as_scalars, leaf_type, lengths_of
from raydata.formats.values import DATE_TYPE, is_number
from raydata.records.layouts import READING_VERSION
from raydata.records.roles import Roles
from raydata.records.splits import Splits, as_times, holds_split_names, seconds_of
from raydata.records.table import Block, RoleTable, TablePart, require_exact_ids
from raydata.records.vocabulary import as_ids, fold_ids

ENDS = ("source", "target")
#: About how much of a `.npy` file one task reads.
_SEGMENT_BYTES = 32 << 20


class FeedBlock(NamedTuple):
    """Consecutive rows of a feed."""

    #: By role: `source`, `target`, `relation`, `id`, `x`, `y`, `time`, `weight` and `split`. Ids,
    #: relations and a table's labels may be Arrow arrays. A table's `x` is not yet float32.
    columns: dict[str, np.ndarray | pa.Array]
    #: Says where a role's value stands, for a message.
    place: Callable[[str, object], str]
    #: For each column of a table's `x`, the name of the column in the file that it comes from.
    features: Sequence[str] = ()

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def ids(self, role: str) -> pa.Array:
        """A column of ids, as int64 or as text. The flags of a mask become 0 and 1."""
        column = self.columns[role]
        if not isinstance(column, np.ndarray):
            return column
        if role == "id" and column.dtype == np.bool_:
            column = column.astype(np.int64)
        return as_ids(column.reshape(-1))


@dataclass(frozen=True)
class FeedSegment:
    """What one task reads. It can be pickled, and gives the same rows at each read."""

    open: Callable[[], Iterable[FeedBlock]]
    #: Known without reading, for arrays that hold no ids.
    rows: int | None = None
    fold_case: bool = False

    def read(self, counts: Counter[str] | None = None) -> Iterator[FeedBlock]:
        """After the last block, a table's `rows_filtered_out` are added to `counts`."""
        blocks = self.open()
        yield from map(_folded, blocks) if self.fold_case else blocks
        if counts is not None and isinstance(blocks, _TableBlocks):
            counts.update(blocks.counts)


def _folded(block: FeedBlock) -> FeedBlock:
    for role, column in block.columns.items():
        if isinstance(column, np.ndarray) and column.dtype == object:
            column = pa.array(column, TEXT)
        if isinstance(column, pa.Array):
            folded = fold_ids(column)
            block.columns[role] = as_ids(folded) if role in (*ENDS, "id") else folded
    return block


class Feed(ABC):
    #: What a message calls it.
    name: str
    roles: tuple[str, ...]
    files: Sequence[File] = ()
    #: Already in the driver's memory, so not worth sending to a task.
    in_memory = False
    #: Its files and columns, if it is a table and has been cut into segments.
    table: RoleTable | None = None

    @property
    @abstractmethod
    def key(self) -> list[object]:
        """JSON that changes when the rows may have."""

    @abstractmethod
    def segments(self, run: Scan) -> list[FeedSegment]:
        """All rows, in order."""


def _array_blocks(role: str, name: str, rows: np.ndarray, first: int = 0) -> Iterator[FeedBlock]:
    """The role `ends` stands for both ends. `first` is the place of these rows in their array."""
    if rows.ndim == 0 or (role == "ends" and (rows.ndim != 2 or 2 not in rows.shape)):
        wanted = "[2, edges] or [edges, 2]" if role == "ends" else "one row for each"
        raise InputError(f"{name} has the shape {list(rows.shape)}. Save it as {wanted}.")
    if role in ("time", "weight") and rows.size != len(rows):
        raise InputError(f"{name} has the shape {list(rows.shape)}. Give one {role} for each.")
    if role in ("ends", "id"):
        require_exact_ids(rows, name)
    if role != "ends":
        if role == "time":
            rows = rows.reshape(-1)
        elif role == "weight":
            rows = _as_weights(rows.reshape(-1), lambda at: f"{name}, edge {first + at:,}")
        elif role == "x" and rows.ndim == 1:
            rows = rows[:, None]
        yield FeedBlock({role: rows}, lambda *_: name)
        return
    ends = dict(zip(ENDS, rows if len(rows) == 2 else rows.T, strict=True))

    def place(end: str, value: object) -> str:
        return f"{name}, edge {first + int(np.argmax(ends[end].astype(str) == str(value))):,}"

    yield FeedBlock(ends, place)


def _as_weights(values: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    with np.errstate(over="ignore"):
        weights = values.astype(np.float32)
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(wrong):
        raise InputError(
            f"{place(int(wrong[0]))}: {values[wrong[0]]} is no weight. Use a number from 0 to 3e38."
        )
    return weights


def _roles(role: str) -> tuple[str, ...]:
    return ENDS if role == "ends" else (role,)


class MemoryFeed(Feed):
    in_memory = True

    def __init__(self, role: str, value: object, name: str) -> None:
        self._role = role
        if isinstance(value, pa.Array):
            self._array = value.to_numpy(zero_copy_only=False)
        else:
            self._array = load_array(value, name)
        self.name = f"`{name}`"
        self.roles = _roles(role)

    @property
    def key(self) -> list[object]:
        return [self._role, self._array.dtype.str, self._array.shape, identity(self._array)]

    def segments(self, run: Scan) -> list[FeedSegment]:
        return [FeedSegment(functools.partial(_array_blocks, self._role, self.name, self._array))]


@dataclass(eq=False)
class ComputedFeed(Feed):
    """An array that one task makes whole, as `function(*args)`."""

    role: str
    function: Callable[..., np.ndarray]
    args: tuple[object, ...]
    files: Sequence[File] = field()
    rows: int | None = None

    def __post_init__(self) -> None:
        self.name = self.files[0].uri
        self.roles = _roles(self.role)

    @property
    def key(self) -> list[object]:
        return [self.role, self.function.__name__, self.args, self.files]

    def segments(self, run: Scan) -> list[FeedSegment]:
        return [FeedSegment(self._read, self.rows)]

    def _read(self) -> Iterator[FeedBlock]:
        return _array_blocks(self.role, self.name, self.function(*self.args))


class NpyFeed(Feed):
    """A `.npy` file, of which each task reads its own rows."""

    def __init__(self, role: str, file: File, option: str) -> None:
        self._role = role
        self._option = option
        self.name = file.uri
        self.roles = _roles(role)
        self.files = [file]

    @property
    def key(self) -> list[object]:
        return [self._role, self.files]

    def segments(self, run: Scan) -> list[FeedSegment]:
        file = NpyFile(self.name, self._option)
        shaped = next(_array_blocks(self._role, self.name, np.broadcast_to(0, file.shape)))
        count = len(shaped.columns[self.roles[0]])
        step = max(1, _SEGMENT_BYTES * count // max(file.nbytes, 1))
        return [
            FeedSegment(
                functools.partial(self._read, file, start, start + step),
                None if self._role == "ends" else min(step, count - start),
            )
            for start in range(0, max(count, 1), step)
        ]

    def _read(self, file: NpyFile, start: int, stop: int) -> Iterator[FeedBlock]:
        across = self._role == "ends" and file.shape[0] == 2
        if storage.is_local(self.name):
            array = load_array(self.name, self._option)
            rows = array[:, start:stop] if across else array[start:stop]
        else:
            rows = file.read(start, stop, axis=int(across))
        if self._role == "ends" and not across:
            rows = rows.T
        return _array_blocks(self._role, self.name, rows, start)


class TableFeed(Feed):
    """Files of records. `splits` has the split of each file, if their names give the splits."""

    def __init__(
        self, files: list[File], roles: Roles, splits: Mapping[str, str] | None = None
    ) -> None:
        self._roles = roles
        self._splits = splits
        self.name = files[0].uri
        self.files = files
        self.roles = tuple(roles.columns)
        if roles.features is not None:
            self.roles += ("x",)
        if splits and "split" in roles.columns:
            raise ConfigError(
                f"Names such as {self.name} give the splits, and so does `split_column`. Remove "
                "it, or set `split_by_name: false`."
            )
        if splits:
            self.roles += ("split",)

    @property
    def options(self) -> Roles:
        """What the config says about its columns."""
        return self._roles

    @property
    def key(self) -> list[object]:
        return [READING_VERSION, self.files, self._roles.key, self._splits]

    def segments(self, run: Scan) -> list[FeedSegment]:
        self.table = RoleTable.with_roles(run, self.files, self._roles)
        return [
            FeedSegment(functools.partial(_TableBlocks, part, self._splits))
            for part in self.table.parts()
        ]


class _TableBlocks:
    """A part of a table, with each role's column in the form that is stored."""

    def __init__(self, part: TablePart, splits: Mapping[str, str] | None) -> None:
        self._blocks = part.blocks()
        self._splits = splits
        self.counts = self._blocks.counts

    def __iter__(self) -> Iterator[FeedBlock]:
        readers: dict[str, Callable[[Block, str], np.ndarray | pa.Array]] = {
            "relation": _relations,
            "y": _labels,
            "time": _times,
            "weight": _weights,
            "split": _splits,
        }
        for block in self._blocks:
            columns = {
                role: readers.get(role, Block.ids)(block, name)
                for role, name in block.roles.items()
            }
            features = {name: _numbers(block, name) for name in block.features}
            if features:
                columns["x"] = np.hstack(list(features.values()))
            names = [name for name, values in features.items() for _ in range(values.shape[1])]
            if self._splits:
                code = SPLITS.index(self._splits[block.data.uri])
                columns["split"] = np.full(block.table.num_rows, code, np.int8)
            yield FeedBlock(columns, functools.partial(_place, block), names)


def _place(block: Block, role: str, value: object) -> str:
    return block.data.place(block.roles[role], value)


def _require_numbers(block: Block, name: str, column: pa.Array) -> None:
    if leaf_type(column.type) == TEXT:
        values = pc.unique(as_lists(column).flatten()).to_pylist()
        value = next(itertools.filterfalse(is_number, filter(None, values)), values[0])
        remedy = "Fix it"
        if holds_split_names(name, values):
            remedy = f"The column names splits, so give it only as `split_column: {name}`"
        raise InputError(f"{block.data.place(name, value)}: {value!r} is not a number. {remedy}.")


def _numbers(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a feature")
    _require_numbers(block, name, column)
    lists = as_lists(column)
    if np.ptp(lengths_of(lists)) or lists.flatten().null_count:
        raise InputError(f"{block.data.uri}: the lists in {name!r} differ in length. Pad them.")
    values = lists.flatten().to_numpy(zero_copy_only=False)
    if values.dtype.kind == "M":
        values = values.astype(np.int64) / 10**6
    return np.asarray(values.reshape(len(column), -1))


def _times(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a time")
    column = as_times(as_scalars(column, name, block.data.uri), name, block.data)
    if column.type != DATE_TYPE:
        return np.asarray(column.to_numpy())
    # Seconds, as integers if they are whole. float64 tells microseconds apart for two centuries.
    microseconds = column.cast(pa.int64()).to_numpy()
    return seconds_of(column) if (microseconds % 10**6).any() else microseconds // 10**6


def _weights(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a weight")
    _require_numbers(block, name, column)
    values = as_scalars(column, name, block.data.uri).to_numpy(zero_copy_only=False)
    return _as_weights(values, lambda at: block.data.place(name, f"{values[at]:g}"))


def _labels(block: Block, name: str) -> np.ndarray | pa.Array:
    column = block.column(name)
    if column.type != leaf_type(column.type):
        return _numbers(block, name).astype(np.float32)
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float32)
    return column if column.type == TEXT else column.cast(pa.int64())


def _relations(block: Block, name: str) -> pa.Array:
    return block.ids(name).cast(TEXT)


def _splits(block: Block, name: str) -> np.ndarray:
    return Splits.by_name(name, block.column(name), lambda _, text: block.data.place(name, text))


def splits_named(feed: Feed, run: Scan) -> set[str]:
    """The splits that a feed puts rows in. It is read for this, if it has any."""
    splits = set[str]()
    for segment in feed.segments(run) if "split" in feed.roles else ():
        for block in segment.read():
            codes = np.unique(block.columns["split"])
            splits.update(SPLITS[code] for code in codes[codes >= 0])
    return splits


def array_feed(role: str, value: object, option: str) -> Feed | None:
    """The feed of an array in memory or in a file. None if `value` is the path of a table."""
    if not isinstance(value, str):
        return MemoryFeed(role, value, option)
    file = storage.stat(value)
    if file is None or not is_array(value):
        return None
    with storage.Reader(value) as reader:
        head = reader.read(6)
    if head == np.lib.format.MAGIC_PREFIX:
        return NpyFeed(role, file, option)
    return ComputedFeed(role, load_array, (value, option), [file])
