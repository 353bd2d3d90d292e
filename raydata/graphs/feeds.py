"""Where a graph's rows come from. Each feed is cut into pieces that tasks read on their own."""

import contextlib
import functools
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.config.functions import identity
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.splits import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats import named_columns
from raydata.formats.arrays import NpyFile, load_array, read_header
from raydata.formats.columns import TEXT, as_lists, as_scalars, leaf_type, lengths_of
from raydata.formats.dates import DATE_TYPE
from raydata.formats.files import ReadOptions
from raydata.formats.named_columns import USUAL_NAMES, Block
from raydata.formats.options import TextOptions, find_column
from raydata.formats.reading import Work
from raydata.graphs.rows import CHUNK_BYTES

#: Columns by role: `source`, `target`, `id`, `x`, `y`, `time` and `split`. Ids and text labels may
#: be Arrow arrays. The function says where a role's value stands, for a message.
Batch = tuple[dict[str, Any], Callable[[str, Any], str]]
ENDS = ("source", "target")


@dataclass(frozen=True)
class Piece:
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
    detected: dict[str, Any] | None = None

    @property
    @abstractmethod
    def key(self) -> Any:
        """JSON that changes when the rows may have."""

    @abstractmethod
    def pieces(self, run: Ingestion) -> list[Piece]: ...


def _batches(role: str, name: str, rows: np.ndarray, first: int = 0) -> Iterator[Batch]:
    if rows.ndim == 0 or (role == "ends" and (rows.ndim != 2 or 2 not in rows.shape)):
        wanted = "[2, edges] or [edges, 2]" if role == "ends" else "one row for each"
        raise InputError(f"{name} has the shape {list(rows.shape)}. Save it as {wanted}.")
    if role == "time" and rows.size != len(rows):
        raise InputError(f"{name} has the shape {list(rows.shape)}. Give one time for each.")
    if role != "ends":
        rows = rows.reshape(-1) if role == "time" else rows
        yield {role: rows[:, None] if role == "x" and rows.ndim == 1 else rows}, lambda *_: name
        return
    ends = dict(zip(ENDS, rows if len(rows) == 2 else rows.T, strict=True))

    def place(end: str, value: Any) -> str:
        return f"{name}, edge {first + int(np.argmax(ends[end].astype(str) == str(value))):,}"

    yield ends, place


def _roles(role: str) -> tuple[str, ...]:
    return ENDS if role == "ends" else (role,)


class MemoryFeed(Feed):
    in_memory = True

    def __init__(self, role: str, value: Any, name: str, files: Sequence[File] = ()) -> None:
        text = isinstance(value, pa.Array)
        self._role = role
        self._array = value.to_numpy(zero_copy_only=False) if text else load_array(value, name)
        self.name, self.roles, self.files = f"`{name}`", _roles(role), files

    @property
    def key(self) -> Any:
        return [self._role, self._array.dtype.str, self._array.shape, identity(self._array)]

    def pieces(self, run: Ingestion) -> list[Piece]:
        return [Piece(functools.partial(_batches, self._role, self.name, self._array))]


@dataclass
class ComputedFeed(Feed):
    """An array that one task makes whole, as `function(*args)`."""

    role: str
    function: Callable[..., np.ndarray]
    args: tuple[Any, ...]
    files: Sequence[File] = field()
    rows: int | None = None

    def __post_init__(self) -> None:
        self.name, self.roles = self.files[0].uri, _roles(self.role)

    @property
    def key(self) -> Any:
        return [self.role, self.function.__name__, self.args, self.files]

    def pieces(self, run: Ingestion) -> list[Piece]:
        return [Piece(self._read, self.rows)]

    def _read(self) -> Iterator[Batch]:
        return _batches(self.role, self.name, self.function(*self.args))


class NpyFeed(Feed):
    """A `.npy` file, of which each task reads its own rows."""

    def __init__(self, role: str, file: File, option: str) -> None:
        self._role, self._option = role, option
        self.name, self.roles, self.files = file.uri, _roles(role), [file]

    @property
    def key(self) -> Any:
        return [self._role, self.files]

    def pieces(self, run: Ingestion) -> list[Piece]:
        file = NpyFile(self.name, self._option)
        columns, _ = next(_batches(self._role, self.name, np.broadcast_to(0, file.shape)))
        count = len(columns[self.roles[0]])
        step = max(1, 2 * CHUNK_BYTES * count // max(file.nbytes, 1))
        return [
            Piece(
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
        return _batches(
            self._role, self.name, rows.T if self._role == "ends" and not across else rows, start
        )


class NpzFeed(Feed):
    """Arrays of a `.npz` file, one for each role, streamed by one task."""

    def __init__(self, file: File, dtype: Any, **members: str) -> None:
        self._dtype, self._members = dtype, members
        self.name, self.roles, self.files = file.uri, tuple(members), [file]

    @property
    def key(self) -> Any:
        return [self._members, self.files]

    def pieces(self, run: Ingestion) -> list[Piece]:
        return [Piece(self._read)]

    def _read(self) -> Iterator[Batch]:
        streams = [read_member(self.name, member) for member in self._members.values()]
        for blocks in zip(*streams, strict=True):
            arrays = (block.astype(self._dtype, copy=False) for block in blocks)
            yield dict(zip(self.roles, arrays, strict=True)), lambda *_: self.name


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
        ) from None


class TableFeed(Feed):
    """Text, JSON Lines or Parquet. With `features=()`, the role `x` takes every column."""

    def __init__(
        self,
        files: list[File],
        options: TextOptions,
        columns: dict[str, str | None],
        features: Sequence[str] | None = None,
        alone: bool = False,
    ) -> None:
        self._alone = alone
        self._options, self._columns, self._features = options, columns, features
        self.name, self.files = files[0].uri, files
        self.roles = (*columns, *["x"] * (features is not None))

    @property
    def key(self) -> Any:
        return [self.files, self._options.model_dump(mode="json"), self._columns, self._features]

    def pieces(self, run: Ingestion) -> list[Piece]:
        hints = [*filter(None, self._columns.values()), *(self._features or ())]
        hints += [name for role in self._columns for name in USUAL_NAMES.get(role, (role,))]
        names = named_columns.column_names(self.files[0], self._options, hints)
        if self._alone and len(names) > 1:
            raise InputError(
                f"{self.name} has {len(names)} columns in place of one. To match rows by id, make "
                "it the `path` of `nodes`, and name its columns there."
            )
        columns = named_columns.choose_columns(self._columns, names, self.name)
        features = names if self._features == () else self._features or ()
        features = [find_column(name, names, self.name, "feature_columns") for name in features]
        ids = tuple(columns[role] for role in (*ENDS, "id", "split") if role in columns)
        only = (*columns.values(), *features)
        wants = ReadOptions(options=self._options, only=only, ids=ids, hints=tuple(hints))
        reading = named_columns.plan_reading(run, list(self.files), wants)
        self.detected = reading.describe() | {"columns": columns}
        read = functools.partial(_read_table, wants, columns, features)
        return [Piece(functools.partial(read, work)) for work in reading.plan()]


def _read_table(
    wants: ReadOptions, columns: dict[str, str], features: list[str], work: Work
) -> Iterator[Batch]:
    readers = {"y": _labels, "time": _times, "split": _splits}
    for block in named_columns.read_work(wants, work):
        values = {role: readers.get(role, Block.ids)(block, c) for role, c in columns.items()}
        if features:
            values["x"] = np.hstack([_numbers(block, name) for name in features], dtype=np.float32)
        yield values, lambda role, value, data=block.data: data.place(columns[role], value)  # type: ignore[misc]


def _require_numbers(block: Block, name: str, column: pa.Array) -> None:
    if leaf_type(column.type) == TEXT:
        value = as_lists(column).flatten()[0].as_py()
        raise InputError(f"{block.data.place(name, value)}: {value!r} is not a number. Fix it.")


def _numbers(block: Block, name: str) -> np.ndarray:
    _require_numbers(block, name, column := block.complete(name, "a feature"))
    lists = as_lists(column)
    if np.ptp(lengths_of(lists)) or lists.flatten().null_count:
        raise InputError(f"{block.data.uri}: the lists in {name!r} differ in length. Pad them.")
    values = lists.flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values.astype(np.float32).reshape(len(column), -1))


def _times(block: Block, name: str) -> np.ndarray:
    _require_numbers(block, name, column := block.complete(name, "a time"))
    if column.type == DATE_TYPE:
        return np.asarray(column.cast(pa.int64()).to_numpy() // 10**6)
    return np.asarray(as_scalars(column, name, block.data.uri).to_numpy())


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
    if (file := storage.stat(value)) is None:
        return None
    with storage.Reader(value) as reader:
        head = reader.read(6)
    if head == np.lib.format.MAGIC_PREFIX:
        return NpyFeed(role, file, option)
    if value.endswith((".pt", ".pth", ".npy", ".npz", ".pkl")):
        return ComputedFeed(role, load_array, (value, option), [file])
    return None
