"""The numbers of nodes, relations and classes, which last from one ingest to the next."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict

import pyarrow as pa

from raydata.core.order.hashing import digest
from raydata.core.store.receipts import restore_id_copies
from raydata.core.store.shards import Shard, Shards
from raydata.records.vocabulary import Match, Vocabulary

#: A table of a node type's ids in the order of their numbers, or their count if they run from 0.
StoredIds: TypeAlias = Shard | int


def put_ids(shards: Shards, ids: Vocabulary) -> Shard:
    return shards.put_table(pa.table({"id": ids.entries}))


def read_ids(shards: Shards, ids: StoredIds) -> Vocabulary:
    return Vocabulary(ids if isinstance(ids, int) else shards.table(ids)["id"].chunk(0))


class StoredNumbers(TypedDict):
    """All that a store has given numbers to, with what is gone."""

    #: By node type.
    nodes: dict[str, StoredIds]
    #: Its lists of relations or of classes, by their owners.
    names: dict[str, list[str]]


class LastingNumbers:
    """From the numbers of a store's last ingest to this one's. None of `before` changes."""

    def __init__(self, shards: Shards, before: StoredNumbers | None) -> None:
        self._shards = shards
        self._before = before or StoredNumbers(nodes={}, names={})
        # A release's maps are in no memory, so nothing has restored them yet.
        maps = [ids for ids in self._before["nodes"].values() if not isinstance(ids, int)]
        restore_id_copies(shards, maps)

    def nodes(self, node_type: str, ids: Vocabulary) -> Vocabulary:
        """The ids in the order to number them. That is `ids` itself if no number would move."""
        if node_type not in self._before["nodes"]:
            return ids
        before = read_ids(self._shards, self._before["nodes"][node_type])
        if before.is_range and ids.is_range:
            return max(ids, before, key=len)
        return before.extend(ids)

    def earlier_names(self, owner: str) -> list[str]:
        return self._before["names"].get(owner, [])

    def names(self, owner: str, names: Vocabulary, match: Match = "id") -> Vocabulary:
        """The same, for relations or classes."""
        if owner not in self._before["names"]:
            return names
        return Vocabulary(self._before["names"][owner], match=match).extend(names)

    def after(self, now: StoredNumbers) -> StoredNumbers:
        """What the next ingest must keep."""
        return StoredNumbers(
            nodes=self._before["nodes"] | now["nodes"], names=self._before["names"] | now["names"]
        )


class IngestKeys(TypedDict):
    #: A digest of the sources and the options.
    inputs: str
    #: The key of the receipt, which covers the memory that the ingest began with too.
    receipt: str


def ingest_keys(inputs: object, previous: Mapping[str, Any] | None) -> IngestKeys:
    """The same inputs again give the same store, so they find the last ingest's receipt.

    The memory in the manifest `previous` has that ingest's keys under `keys`.
    """
    name = digest(inputs)
    memory = previous.get("memory") if previous else None
    if memory and memory["keys"]["inputs"] == name:
        return IngestKeys(inputs=name, receipt=memory["keys"]["receipt"])
    return IngestKeys(
        inputs=name, receipt=digest(name, memory, previous and previous["content_id"])
    )
