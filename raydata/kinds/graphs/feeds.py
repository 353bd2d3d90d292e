"""Where a graph's rows come from. Each feed is cut into segments that tasks read on their own."""

import contextlib
import functools
import itertools
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.fingerprints import identity
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.arrays import NpyFile, is_array, load_array, read_header
from raydata.formats.columns import TEXT, as_lists, as_scalars, is_list, leaf_type, lengths_of
from raydata.formats.values import DATE_TYPE, is_number
from raydata.kinds.graphs.graph import CHUNK_BYTES
from raydata.records import named_columns
from raydata.records.layouts import READING_VERSION
from raydata.records.reading import Work
from raydata.records.roles import RoleColumns, Roles
from raydata.records.table import Block, require_exact_ids
from raydata.records.value_checks import rounded_integer

ENDS = ("source", "target")


class Batch(NamedTuple):
    #: By role: `source`, `target`, `id`, `x`, `y`, `time`, `weight` and `split`. Ids and text
    #: labels may be Arrow arrays.
    columns: dict[str, Any]
    #: Says where a role's value stands, for a message.
    place: Callable[[str, Any], str]
    #: By the name of a table's column, an integer that float32 has changed.
    rounded: Mapping[str, int] = {}


@dataclass(frozen=True)
class Segment:
    read: Callable[[], Iterator[Batch]]
    #: Known without reading, for arrays that hold no ids.
    rows: int | None = None


class Feed(ABC):
    #: What a message calls it.
    name: str
    roles: tuple[str, ...]
    files: Sequence[File] = ()
    #: Already in the driver's memory, so not worth sending to a task.
    in_memory = False
    #: For a table, once it has been cut: its columns, and the report on how they are read.
    table: RoleColumns | None = None
    detected: dict[str, Any] | None = None

    @property
    @abstractmethod
    def key(self) -> Any:
        """JSON that changes when the rows may have."""

    @abstractmethod
    def segments(self, run: Ingestion) -> list[Segment]:
        """All rows, in order. A segment can be pickled, and gives the same rows at each read."""


def _batches(role: str, name: str, rows: np.ndarray, first: int = 0) -> Iterator[Batch]:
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
        yield Batch({role: rows}, lambda *_: name)
        return
    ends = dict(zip(ENDS, rows if len(rows) == 2 else rows.T, strict=True))

    def place(end: str, value: Any) -> str:
        return f"{name}, edge {first + int(np.argmax(ends[end].astype(str) == str(value))):,}"

    yield Batch(ends, place)


def _as_weights(values: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    with np.errstate(over="ignore"):
        weights = values.astype(np.float32)
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(
            f"{place(int(wrong[0]))}: {values[wrong[0]]} is no weight. Use a number from 0 to 3e38."
        )
    return weights


def _roles(role: str) -> tuple[str, ...]:
    return ENDS if role == "ends" else (role,)


class MemoryFeed(Feed):
    in_memory = True

    def __init__(self, role: str, value: Any, name: str, files: Sequence[File] = ()) -> None:
        text = isinstance(value, pa.Array)
        self._role = role
        self._array = value.to_numpy(zero_copy_only=False) if text else load_array(value, name)
        self.name = f"`{name}`"
        self.roles = _roles(role)
        self.files = files

    @property
    def key(self) -> Any:
        return [self._role, self._array.dtype.str, self._array.shape, identity(self._array)]

    def segments(self, run: Ingestion) -> list[Segment]:
        return [Segment(functools.partial(_batches, self._role, self.name, self._array))]


@dataclass
class ComputedFeed(Feed):
    """An array that one task makes whole, as `function(*args)`."""

    role: str
    function: Callable[..., np.ndarray]
    args: tuple[Any, ...]
    files: Sequence[File] = field()
    rows: int | None = None

    def __post_init__(self) -> None:
        self.name = self.files[0].uri
        self.roles = _roles(self.role)

    @property
    def key(self) -> Any:
        return [self.role, self.function.__name__, self.args, self.files]

    def segments(self, run: Ingestion) -> list[Segment]:
        return [Segment(self._read, self.rows)]

    def _read(self) -> Iterator[Batch]:
        return _batches(self.role, self.name, self.function(*self.args))


class NpyFeed(Feed):
    """A `.npy` file, of which each task reads its own rows."""

    def __init__(self, role: str, file: File, option: str) -> None:
        self._role = role
        self._option = option
        self.name = file.uri
        self.roles = _roles(role)
        self.files = [file]

    @property
    def key(self) -> Any:
        return [self._role, self.files]

    def segments(self, run: Ingestion) -> list[Segment]:
        file = NpyFile(self.name, self._option)
        shaped = next(_batches(self._role, self.name, np.broadcast_to(0, file.shape)))
        count = len(shaped.columns[self.roles[0]])
        step = max(1, 2 * CHUNK_BYTES * count // max(file.nbytes, 1))
        return [
            Segment(
                functools.partial(self._read, file, start, start + step),
                None if self._role == "ends" else min(step, count - start),
            )
            for start in range(0, max(count, 1), step)
        ]

    def _read(self, file: NpyFile, start: int, stop: int) -> Iterator[Batch]:
        across = self._role == "ends" and file.shape[0] == 2
        if storage.is_local(self.name):
            array = load_array(self.name, self._option)
            rows = array[:, start:stop] if across else array[start:stop]
        else:
            rows = file.read(start, stop, axis=int(across))
        if self._role == "ends" and not across:
            rows = rows.T
        return _batches(self._role, self.name, rows, start)


class NpzFeed(Feed):
    """Arrays of a `.npz` file, one for each role, streamed by one task."""

    def __init__(self, file: File, dtype: Any, **members: str) -> None:
        self._dtype = dtype
        self._members = members
        self.name = file.uri
        self.roles = tuple(members)
        self.files = [file]

    @property
    def key(self) -> Any:
        return [self._members, self.files]

    def segments(self, run: Ingestion) -> list[Segment]:
        return [Segment(self._read)]

    def _read(self) -> Iterator[Batch]:
        streams = [read_member(self.name, member) for member in self._members.values()]
        for blocks in zip(*streams, strict=True):
            arrays = (block.astype(self._dtype, copy=False) for block in blocks)
            yield Batch(dict(zip(self.roles, arrays, strict=True)), lambda *_: self.name)


def read_member(uri: str, member: str) -> Iterator[np.ndarray]:
    try:
        with contextlib.ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(storage.Reader(uri))))
            file = stack.enter_context(archive.open(f"{member}.npy"))
            shape, fortran, dtype = read_header(file)
            width = int(np.prod(shape[1:]))
            step = shape[0] if fortran and width > 1 else max(1, (1 << 21) // width)
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                flat = np.frombuffer(file.read(rows * width * dtype.itemsize), dtype)
                yield flat.reshape((rows, *shape[1:]), order="F" if fortran else "C")
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise InputError(
            f"{uri}: the array {member!r} cannot be read ({error}). Fetch the file again."
        ) from error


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
        if splits:
            self.roles += ("split",)

    @property
    def key(self) -> Any:
        roles = asdict(self._roles) | {"text": self._roles.text.model_dump(mode="json")}
        return [READING_VERSION, self.files, roles, self._splits]

    def segments(self, run: Ingestion) -> list[Segment]:
        self.table, reading = named_columns.plan_table(run, self.files, self._roles)
        self.detected = reading.describe() | {"columns": self.table.columns}
        read = functools.partial(_read_table, self.table, self._splits)
        return [Segment(functools.partial(read, work)) for work in reading.plan()]


def _read_table(
    table: RoleColumns, splits: Mapping[str, str] | None, work: Work
) -> Iterator[Batch]:
    readers = {"y": _labels, "time": _times, "weight": _weights, "split": _splits}
    for block in named_columns.read_work(table.options, work):
        columns = {
            role: readers.get(role, Block.ids)(block, name) for role, name in table.columns.items()
        }
        if table.features:
            features = [_numbers(block, name) for name in table.features]
            columns["x"] = np.hstack(features, dtype=np.float32)
        if splits:
            code = SPLITS.index(splits[block.data.uri])
            columns["split"] = np.full(block.table.num_rows, code, np.int8)
        found = {name: rounded_integer(_flat(block.column(name))) for name in table.features}
        rounded = {name: integer for name, integer in found.items() if integer is not None}
        yield Batch(columns, functools.partial(_place, table, block), rounded)


def _place(table: RoleColumns, block: Block, role: str, value: Any) -> str:
    return block.data.place(table.columns[role], value)


def _flat(column: pa.Array) -> pa.Array:
    return column.flatten() if is_list(column.type) else column


def _require_numbers(block: Block, name: str, column: pa.Array) -> None:
    if leaf_type(column.type) == TEXT:
        values = pc.unique(as_lists(column).flatten()).to_pylist()
        value = next(itertools.filterfalse(is_number, filter(None, values)), values[0])
        raise InputError(f"{block.data.place(name, value)}: {value!r} is not a number. Fix it.")


def _numbers(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a feature")
    _require_numbers(block, name, column)
    lists = as_lists(column)
    if np.ptp(lengths_of(lists)) or lists.flatten().null_count:
        raise InputError(f"{block.data.uri}: the lists in {name!r} differ in length. Pad them.")
    values = lists.flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values.astype(np.float32).reshape(len(column), -1))


def _times(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a time")
    _require_numbers(block, name, column)
    if column.type == DATE_TYPE:
        return np.asarray(column.cast(pa.int64()).to_numpy() // 10**6)
    return np.asarray(as_scalars(column, name, block.data.uri).to_numpy())


def _weights(block: Block, name: str) -> np.ndarray:
    column = block.complete(name, "a weight")
    _require_numbers(block, name, column)
    values = as_scalars(column, name, block.data.uri).to_numpy(zero_copy_only=False)
    return _as_weights(values, lambda at: block.data.place(name, f"{values[at]:g}"))


def _labels(block: Block, name: str) -> Any:
    column = block.column(name)
    if column.type != leaf_type(column.type):
        return _numbers(block, name)
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float32)
    return column if column.type == TEXT else column.cast(pa.int64()).fill_null(-1).to_numpy()


def _splits(block: Block, name: str) -> np.ndarray:
    column = block.column(name).cast(TEXT)
    found = pc.index_in(pc.utf8_lower(column), pa.array(SPLIT_NAMES, TEXT))
    if unknown := column.filter(pc.and_(found.is_null(), column.is_valid())):
        value = unknown[0].as_py()
        raise InputError(
            f"{block.data.place(name, value)}: {value!r} is no split. Use train, val or test."
        )
    codes = np.array([*map(SPLITS.index, SPLIT_NAMES.values()), -1], np.int8)
    return np.asarray(codes[found.fill_null(-1).to_numpy()])


def array_feed(role: str, value: Any, option: str) -> Feed | None:
    """The feed of an array in memory or in a file. None if `value` is the path of a table."""
    if not isinstance(value, str):
        return MemoryFeed(role, value, option)
    if (file := storage.stat(value)) is None or not is_array(value):
        return None
    with storage.Reader(value) as reader:
        head = reader.read(6)
    if head == np.lib.format.MAGIC_PREFIX:
        return NpyFeed(role, file, option)
    return ComputedFeed(role, load_array, (value, option), [file])
