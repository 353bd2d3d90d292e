"""What a view keeps in its manifest.

All of it is keyed by `sample_id`, so it holds for any selection or regrouping of a catalog's rows.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import StorageError
from raydata.core.store.shards import Shard, Shards, encode_table
from raydata.records.derived.derivation import Derivation
from raydata.records.roster import SAMPLE_ID

LABEL = "label"


class StoredColumns(TypedDict):
    """Columns that were added in one step."""

    #: A hash of the values of each, for those that no later step has replaced.
    checksums: dict[str, str]
    #: A table of them and `sample_id`. It is packed text if the store cannot be written, and
    #: None in an outline.
    values: Shard | str | None
    #: The shards that hold their arrays.
    blocks: list[Shard]
    derivation: NotRequired[Derivation]


class StoredView(TypedDict):
    """The key `view` of a content."""

    #: The `content_id` of what the ingest found, and the rows of each of its catalogs.
    ingested_id: str
    sizes: dict[str, int]
    #: A packed bit for each `sample_id`, and a hash of the bits in the catalogs' order.
    members: NotRequired[str]
    members_checksum: NotRequired[str]
    columns: list[StoredColumns]
    #: In the form of the catalog's column.
    labels: NotRequired[StoredColumns]


def _pack(data: pa.Buffer | bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def pack_members(sample_ids: Sequence[np.ndarray]) -> str:
    flags = np.zeros(max(int(ids.max(initial=0)) for ids in sample_ids) + 1, bool)
    for ids in sample_ids:
        flags[ids] = True
    return _pack(np.packbits(flags).tobytes())


def are_members(members: str, sample_ids: np.ndarray) -> np.ndarray:
    flags = np.unpackbits(np.frombuffer(_unpack(members) + b"\0", np.uint8)).view(bool)
    return np.asarray(flags.take(sample_ids, mode="clip"))


def put_table(shards: Shards, table: pa.Table) -> Shard | str:
    try:
        return shards.put_table(table)
    except (StorageError, OSError):
        return _pack(encode_table(table))


def read_table(shards: Shards, stored: Shard | str) -> pa.Table:
    if isinstance(stored, str):
        return pa.ipc.open_file(_unpack(stored)).read_all()
    return shards.table(stored)


def rows_of(table: pa.Table, sample_ids: np.ndarray) -> pa.Table:
    """A row for each id. It is null for an id that the table lacks."""
    stored_ids = table[SAMPLE_ID].to_numpy()
    table = table.drop_columns(SAMPLE_ID)
    start = int(np.argmax(stored_ids == sample_ids[0])) if len(sample_ids) else 0
    if np.array_equal(stored_ids[start : start + len(sample_ids)], sample_ids):
        return table.slice(start, len(sample_ids))
    row_by_id = np.full(int(stored_ids.max()) + 2, -1, np.int32)
    row_by_id[stored_ids] = np.arange(len(stored_ids), dtype=np.int32)
    rows = row_by_id.take(sample_ids, mode="clip")
    return table.take(pa.array(rows, mask=rows < 0))


def column_tables(shards: Shards, content: Mapping[str, Any]) -> dict[str, Shard | str | None]:
    """The table of each added column. An ingest keeps arrays in one under the key `arrays`."""
    kept = content.get("arrays", [])
    if isinstance(kept, list):  # an outline has only the names
        tables: dict[str, Shard | str | None] = dict.fromkeys(kept)
    else:
        tables = dict.fromkeys(shards.table(kept).drop_columns(SAMPLE_ID).column_names, kept)
    for stored in content.get("view", {}).get("columns", ()):
        tables |= dict.fromkeys(stored["checksums"], stored["values"])
    return tables


def without_values(shards: Shards, content: Mapping[str, Any]) -> dict[str, Any]:
    """For an outline, which knows a view's members, and of its columns only the names."""
    outline = dict(content)
    if "arrays" in content:
        outline["arrays"] = list(column_tables(shards, {"arrays": content["arrays"]}))
    if "view" in content:
        view: StoredView = content["view"].copy()
        view["columns"] = [stored | {"values": None, "blocks": []} for stored in view["columns"]]
        view.pop("labels", None)
        outline["view"] = view
    return outline
