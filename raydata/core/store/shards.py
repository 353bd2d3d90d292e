"""The files inside a store. A shard is named by its content, so none ever changes."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import numpy as np
import pyarrow as pa

from raydata.core.arrays import arrow_view, numpy_view
from raydata.core.errors import ConfigError, DamagedShard, RaydataError, StorageError, StoreError
from raydata.core.io import node_cache, secrets, storage
from raydata.core.order.hashing import checksum

_SHARD_NAME = re.compile(r"[0-9a-f]{32}\.\w+")
_DAMAGED = "damaged"
#: Folders whose files have the name of the shard that they belong to, and go when it does.
ID_COPIES = "ids"
BLOCK_CHECKSUMS = "checksums"
T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    """A stored format, declared beside the code that writes it.

    Raise `version` when an earlier release would misread what is written now. Every version up to
    it must stay readable.
    """

    name: str
    version: int
    error: type[RaydataError] = StoreError

    @property
    def header(self) -> dict[str, int]:
        """What a writer puts first in the content."""
        return {"format_version": self.version}

    def check(self, where: str, content: object) -> int:
        """The version of `content`, which was read from `where`, if this release can read it."""
        version = content.get("format_version") if isinstance(content, Mapping) else None
        if not isinstance(version, int):
            raise self.error(f"{where} is not a {self.name} that raydata wrote. Check its origin.")
        if version > self.version:
            raise self.error(
                f"{where} is a {self.name} of format version {version}, and this raydata reads up "
                f"to {self.version}. Upgrade raydata."
            )
        return version


class Shard(TypedDict):
    """A reference to a stored file, which can go into the JSON of `Built.content`."""

    shard: str  # the checksum of the content, and a suffix
    bytes: int


def shards_in(value: object) -> dict[str, int]:
    """The names and sizes of the shards mentioned anywhere in a JSON value."""
    sizes = {}
    todo = [value]
    while todo:
        item = todo.pop()
        if isinstance(item, dict):
            if item.keys() == {"shard", "bytes"}:
                sizes[item["shard"]] = item["bytes"]
            else:
                todo.extend(item.values())
        elif isinstance(item, list | tuple):
            todo.extend(item)
    return sizes


def cached(read: Callable[[Shard], T], limit: int) -> Callable[[Shard], T]:
    """`read`, which then keeps its results for the `limit` shards that were used last.

    Each reader has a cache of its own, so that its mapped files are let go when it is.
    """

    @functools.lru_cache(limit)
    def read_by_name(name: str, size: int) -> T:
        return read(Shard(shard=name, bytes=size))

    return lambda shard: read_by_name(shard["shard"], shard["bytes"])


def read_json(uri: str) -> Any:
    """A file that another process may replace at any time.

    An object store gives the size and the content in two requests, so a file that grows between
    them arrives cut short. It is damaged only if it reads the same twice.
    """
    earlier_content = None
    while True:
        content = storage.read_bytes(uri)
        try:
            return json.loads(content)
        except ValueError as error:
            if content == earlier_content:
                raise StoreError(f"{uri} is damaged ({error}). Run the ingest again.") from error
        earlier_content = content


def write_json(uri: str, value: object, *, durable: bool = False) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    storage.write_bytes(uri, text.encode(errors="backslashreplace"), durable=durable)


def write_checked(uri: str, value: Mapping[str, Any], *, durable: bool = False) -> None:
    """As `write_json`, with a checksum of the content under the key `checksum`."""
    write_json(uri, {**value, "checksum": checksum(json.dumps(value).encode())}, durable=durable)


def read_checked(uri: str) -> Any:
    """What `write_checked` was given. The first release wrote no checksums."""
    value = read_json(uri)
    if isinstance(value, dict) and "checksum" in value:
        expected = value.pop("checksum")
        if checksum(json.dumps(value).encode()) != expected:
            raise StoreError(f"{uri} does not match its checksum. Run the ingest again.")
    return value


@dataclass(frozen=True)
class Shards:
    """Reads and writes the files of the store at `root`. It is cheap to send to a worker.

    Such a file is called a shard. It is named by its checksum, and never changes.
    """

    root: str

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_secrets": secrets.Carried([self.root])}

    def uri(self, name: str) -> str:
        if not _SHARD_NAME.fullmatch(name):
            raise StoreError(f"{self.root} names a shard {name!r}. Run the ingest again.")
        return storage.join(self.root, "shards", name)

    def put_bytes(self, data: storage.Bytes, suffix: str) -> Shard:
        """Store bytes in a file whose name ends in `suffix`."""
        return self._put([data], suffix)

    def _put(self, pieces: Sequence[storage.Bytes], suffix: str) -> Shard:
        name = f"{checksum(*pieces)}.{suffix}"
        write = node_cache.write_whole if storage.is_local(self.root) else storage.write_bytes
        write(self.uri(name), *pieces)
        return Shard(shard=name, bytes=sum(map(len, pieces)))

    def put_file(self, path: str, suffix: str) -> Shard:
        """Store a local file of any size. It is mapped, and not read into memory."""
        return self.put_bytes(storage.map_file(path), suffix)

    def put_json(self, value: object) -> Shard:
        """Store a JSON value."""
        return self.put_bytes(json.dumps(value).encode(), "json")

    def put_table(self, table: pa.Table) -> Shard:
        """Store a table as an uncompressed Arrow file, which readers map and do not parse."""
        return self._put(_file_pieces(table), "arrow")

    def put_arrays(self, **arrays: np.ndarray) -> Shard:
        """Store numeric arrays of any shapes, by name."""
        return self.put_table(_table_of(arrays))

    def holds(self, uri: str) -> bool:
        name = storage.name(uri)
        return _SHARD_NAME.fullmatch(name) is not None and self.uri(name) == uri

    def buffer(self, shard: Shard) -> pa.Buffer:
        """Return a shard's bytes, once they are known to match its checksum."""
        is_local = storage.is_local(self.root)
        return self._read(shard, node_cache.map_whole if is_local else node_cache.fetch_whole)

    def download(self, shard: Shard) -> pa.Buffer:
        """The same for a remote shard that is to take no room in the node cache."""
        return self._read(shard, functools.partial(node_cache.fetch_whole, keep=False))

    def _read(self, shard: Shard, read: Callable[[str], pa.Buffer | None]) -> pa.Buffer:
        uri = self.uri(shard["shard"])
        try:
            data = read(uri)
        except FileNotFoundError as error:
            raise StoreError(f"{uri} is missing. Run the ingest again to restore it.") from error
        if data is None:
            raise DamagedShard(self._report_damage(shard["shard"]))
        return data

    def problem(self, name: str) -> str | None:
        """What is wrong with a shard, from all of its bytes in the store itself."""
        uri = self.uri(name)
        try:
            whole = node_cache.matches(uri, storage.map_file(uri))
        except FileNotFoundError:
            return f"{uri} is missing. Run the ingest again."
        return None if whole else self._report_damage(name)

    def _report_damage(self, name: str) -> str:
        """Leave word for the next ingest, which does not download a store to check it."""
        remedy = "Where the store can be written, run `raydata verify` and then the ingest again."
        with contextlib.suppress(StorageError, ConfigError, OSError):
            storage.write_bytes(storage.join(self.root, _DAMAGED, name), b"")
            remedy = "Run the ingest again to restore it."
        return f"{self.uri(name)} does not match its checksum. {remedy}"

    def sizes(self) -> dict[str, int]:
        """Of every shard but those that a reader found damaged, and that still are.

        Those stay until they are written anew, since some may be the last of a store's ids.
        """
        files = storage.list_files(storage.join(self.root, "shards"))
        sizes = {storage.name(file.uri): file.size for file in files}
        folder = storage.join(self.root, _DAMAGED)
        for name in filter(_SHARD_NAME.fullmatch, storage.list_names(folder)):
            if name in sizes and self.problem(name):
                del sizes[name]
            else:
                storage.delete(storage.join(folder, name))
        return sizes

    def json(self, shard: Shard) -> Any:
        """Return what `put_json` stored."""
        return json.loads(self.buffer(shard).to_pybytes())

    def table(self, shard: Shard) -> pa.Table:
        """Return what `put_table` stored."""
        return pa.ipc.open_file(self.buffer(shard)).read_all()

    def arrays(self, shard: Shard) -> dict[str, np.ndarray]:
        """Return what `put_arrays` stored, without a copy."""
        return decode_arrays(self.buffer(shard))


def encode_arrays(**arrays: np.ndarray) -> pa.Buffer:
    """Numeric arrays of any shapes, as an Arrow file with one row of list columns."""
    return encode_table(_table_of(arrays))


def _table_of(arrays: Mapping[str, np.ndarray]) -> pa.Table:
    columns = {name: _as_one_list(array) for name, array in arrays.items()}
    layout = {name: json.dumps([a.dtype.str, a.shape]) for name, a in arrays.items()}
    return pa.table(columns, metadata=layout)


def decode_arrays(data: pa.Buffer) -> dict[str, np.ndarray]:
    """Views of `data`."""
    return arrays_of(pa.ipc.open_file(data).read_all())


def arrays_of(table: pa.Table) -> dict[str, np.ndarray]:
    """Views of a table from `encode_arrays`."""
    arrays = {}
    for name in table.column_names:
        dtype, shape = json.loads(table.schema.metadata[name.encode()])
        arrays[name] = numpy_view(table[name].chunk(0).values).view(dtype).reshape(shape)
    return arrays


def encode_table(table: pa.Table) -> pa.Buffer:
    pieces = _file_pieces(table)
    data = pa.allocate_buffer(sum(map(len, pieces)))
    stream = pa.FixedSizeBufferWriter(data)
    for piece in pieces:
        stream.write(piece)
    return data


def _as_one_list(array: np.ndarray) -> pa.Array:
    values = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    offsets = np.array([0, array.size], np.int64)
    return pa.LargeListArray.from_arrays(arrow_view(offsets), arrow_view(values))


class _PieceSink:
    """A stream that keeps what it is given, and copies nothing."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[storage.Bytes] = []

    def write(self, piece: storage.Bytes) -> None:
        self.pieces.append(piece)


def _file_pieces(table: pa.Table) -> list[storage.Bytes]:
    """A table's Arrow file in pieces, of which the large ones are the table's own buffers."""
    sink = _PieceSink()
    with pa.ipc.new_file(pa.PythonFile(sink, mode="w"), table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.pieces
