"""The files inside a store. Each is named by its content, so none ever changes."""

import json
import re
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.io import node_cache, storage
from raydata.core.order.hashing import checksum

_SHARD_NAME = re.compile(r"[0-9a-f]{32}\.\w+")


class Shard(TypedDict):
    shard: str  # the checksum of the content, and a suffix
    bytes: int


def shards_in(value: Any) -> dict[str, int]:
    """The names and sizes of the shards mentioned anywhere in a JSON value."""
    found, todo = {}, [value]
    while todo:
        item = todo.pop()
        if isinstance(item, dict):
            if item.keys() == {"shard", "bytes"}:
                found[item["shard"]] = item["bytes"]
            else:
                todo.extend(item.values())
        elif isinstance(item, list | tuple):
            todo.extend(item)
    return found


def read_json(uri: str) -> Any:
    try:
        return json.loads(storage.read_bytes(uri))
    except ValueError as error:
        raise StoreError(f"{uri} is damaged ({error}). Run the ingest again.") from None


def write_json(uri: str, value: Any, *, durable: bool = False) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    storage.write_bytes(uri, text.encode(errors="backslashreplace"), durable=durable)


@dataclass(frozen=True)
class Shards:
    """Reads and writes the shards of the store at `root`. Cheap to send to a worker."""

    root: str

    def uri(self, name: str) -> str:
        if not _SHARD_NAME.fullmatch(name):
            raise StoreError(f"{self.root} names a shard {name!r}. Run the ingest again.")
        return storage.join(self.root, "shards", name)

    def put_bytes(self, data: Any, suffix: str) -> Shard:
        name = f"{checksum(data)}.{suffix}"
        storage.write_bytes(self.uri(name), data)
        return Shard(shard=name, bytes=len(data))

    def put_json(self, value: Any) -> Shard:
        return self.put_bytes(json.dumps(value).encode(), "json")

    def put_table(self, table: pa.Table) -> Shard:
        """An uncompressed Arrow file, which readers map and do not parse."""
        table = table.combine_chunks()
        sizer = pa.MockOutputStream()
        _write_arrow(sizer, table)
        data = pa.allocate_buffer(sizer.size())
        _write_arrow(pa.FixedSizeBufferWriter(data), table)
        return self.put_bytes(data, "arrow")

    def put_arrays(self, **arrays: np.ndarray) -> Shard:
        """Numeric arrays of any shapes, as one row of list columns."""
        columns = {
            name: pa.LargeListArray.from_arrays([0, array.size], _as_arrow(array))
            for name, array in arrays.items()
        }
        layout = {name: json.dumps([a.dtype.str, a.shape]) for name, a in arrays.items()}
        return self.put_table(pa.table(columns, metadata=layout))

    def buffer(self, shard: Shard) -> pa.Buffer:
        uri = self.uri(shard["shard"])
        try:
            data = storage.map_file(uri) if storage.is_local(uri) else node_cache.fetch(uri)
        except FileNotFoundError:
            raise StoreError(f"{uri} is missing. Run the ingest again to restore it.") from None
        if len(data) != shard["bytes"]:
            raise StoreError(
                f"{uri} has {len(data):,} bytes in place of {shard['bytes']:,}. "
                "Run the ingest again to restore it."
            )
        return data

    def json(self, shard: Shard) -> Any:
        return json.loads(self.buffer(shard).to_pybytes())

    def table(self, shard: Shard) -> pa.Table:
        return pa.ipc.open_file(self.buffer(shard)).read_all()

    def arrays(self, shard: Shard) -> dict[str, np.ndarray]:
        table, arrays = self.table(shard), {}
        for name in table.column_names:
            dtype, shape = json.loads(table.schema.metadata[name.encode()])
            arrays[name] = table[name].chunk(0).values.to_numpy().view(dtype).reshape(shape)
        return arrays


def _as_arrow(array: np.ndarray) -> pa.Array:
    return pa.array(np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}"))


def _write_arrow(sink: pa.NativeFile, table: pa.Table) -> None:
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
