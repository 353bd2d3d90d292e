"""Second copies of the shards that number a store's ids, for `keep_ids`.

Any other shard can be made again from the sources. These follow from all earlier ingests too.
"""

from collections.abc import Iterable

import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.io import node_cache, storage
from raydata.core.store.base import MANIFEST
from raydata.core.store.shards import ID_COPIES, Shard, Shards


def save(shards: Shards, maps: Iterable[Shard]) -> None:
    """Give each map a whole copy."""
    for shard in maps:
        copy = storage.join(shards.root, ID_COPIES, shard["shard"])
        if _read_whole(copy) is None:
            storage.write_bytes(copy, shards.buffer(shard))


def restore(shards: Shards, maps: Iterable[Shard]) -> None:
    """Make each map whole, or say what to do."""
    for shard in maps:
        uri = shards.uri(shard["shard"])
        if _read_whole(uri) is not None:
            continue
        data = _read_whole(storage.join(shards.root, ID_COPIES, shard["shard"]))
        if data is None:
            raise StoreError(
                f"{uri} is damaged or missing, and the store has no whole copy of it, so "
                "`keep_ids` cannot keep the numbers. Put that file back from a backup, or delete "
                f"{storage.join(shards.root, MANIFEST)} to number the ids anew, which earlier "
                "checkpoints may then misread."
            )
        storage.write_bytes(uri, data)


def _read_whole(uri: str) -> pa.Buffer | None:
    try:
        data = storage.map_file(uri)
    except FileNotFoundError:
        return None
    return data if node_cache.matches(uri, data) else None
