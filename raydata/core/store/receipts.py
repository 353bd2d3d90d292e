"""What an ingest keeps for the next one: receipts, and second copies of its memory.

A receipt holds what a finished task returned, under a name made from all that shaped it.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.io import node_cache, storage
from raydata.core.order.hashing import digest
from raydata.core.store.shards import (
    BLOCK_CHECKSUMS,
    ID_COPIES,
    Format,
    Shard,
    Shards,
    read_checked,
    shards_in,
    write_checked,
)

#: In version 1, a receipt was its bare result.
RECEIPT_FORMAT = Format("receipt", 2)
#: Each receipt in here names a folder of others, which hold work that no ingest may repeat.
_KEPT = "kept"


class Receipt(TypedDict):
    result: Any
    warnings: Sequence[str]
    guesses: Sequence[str]


def receipt_folder(group: str, version: int) -> str:
    return group if version == 1 else f"{group}.v{version}"


def receipt_name(group: str, version: int, key: Any) -> str:
    return f"{receipt_folder(group, version)}/{digest(version, key)}.json"


def write_receipt(root: str, name: str, receipt: Receipt) -> None:
    write_checked(storage.join(root, "receipts", name), {**RECEIPT_FORMAT.header, **receipt})


class Receipts:
    """The receipts of the store at `root`, as one ingest sees them."""

    def __init__(self, root: str) -> None:
        self._shards = Shards(root)
        self._folder = storage.join(root, "receipts")
        #: The names of those that this ingest has read or written.
        self.used: set[str] = set()

    @functools.cached_property
    def _shard_sizes(self) -> dict[str, int]:
        return self._shards.sizes()

    def names(self, folder: str) -> list[str]:
        names = storage.list_names(storage.join(self._folder, folder))
        return [f"{folder}/{name}" for name in names if not name.startswith(storage.PARTIAL_PREFIX)]

    def find(self, name: str) -> Receipt | None:
        """The receipt, if it and all of its shards are whole."""
        receipt = self._read(name)
        if receipt is None or receipt["result"] is None:
            return None
        shards = shards_in(receipt["result"]).items()
        return receipt if all(self._is_whole(*shard) for shard in shards) else None

    def _read(self, name: str) -> Receipt | None:
        uri = storage.join(self._folder, name)
        try:
            content = read_checked(uri)
            if not isinstance(content, dict) or "format_version" not in content:
                return Receipt(result=content, warnings=[], guesses=[])
            RECEIPT_FORMAT.check(uri, content)
        except (FileNotFoundError, NotADirectoryError, StoreError):
            return None
        return Receipt(
            result=content["result"], warnings=content["warnings"], guesses=content["guesses"]
        )

    def _is_whole(self, name: str, size: int) -> bool:
        if self._shard_sizes.get(name) != size:
            return False
        # A remote store is not downloaded to check it. Its readers report what they find.
        uri = self._shards.uri(name)
        return not storage.is_local(uri) or node_cache.map_whole(uri) is not None

    def note_written(self, name: str, result: object) -> None:
        self.used.add(name)
        self._shard_sizes.update(shards_in(result))

    def keep(self, folder: str, user: str) -> None:
        """Let a folder's receipts outlast `prune`, until `user` keeps another in its place."""
        name = receipt_name(_KEPT, 1, user)
        receipt = Receipt(result=folder, warnings=[], guesses=[])
        if self._read(name) != receipt:
            write_receipt(self._shards.root, name, receipt)

    def _kept(self) -> set[str]:
        names = self.names(_KEPT)
        folders = [receipt["result"] for receipt in map(self._read, names) if receipt]
        return {*names, *(name for folder in folders for name in self.names(folder))}

    def delete(self, name: str) -> None:
        storage.delete(storage.join(self._folder, name))

    def prune(self, needed: Iterable[str]) -> int:
        """Delete all shards but these and those of used or kept receipts. Returns the bytes."""
        keep = set(needed)
        wanted = self.used | self._kept()
        stale = []
        for file in storage.list_files(self._folder):
            name = storage.relative(file.uri, self._folder)
            if name in wanted:
                keep.update(shards_in(self._read(name)))
            else:
                stale.append(file)
        for folder in ("shards", ID_COPIES, BLOCK_CHECKSUMS):
            files = storage.list_files(storage.join(self._shards.root, folder))
            stale += [file for file in files if storage.name(file.uri) not in keep]
        for file in stale:
            storage.delete(file.uri)
        storage.delete_folder(storage.join(self._shards.root, "scratch"))
        return sum(file.size for file in stale)


def save_id_copies(shards: Shards, maps: Iterable[Shard]) -> None:
    """Give each shard that remembers the store's ids or splits a whole second copy.

    Any other shard can be made again from the sources. These follow from all earlier ingests too.
    """
    for shard in maps:
        copy = storage.join(shards.root, ID_COPIES, shard["shard"])
        if _read_whole(copy) is None:
            storage.write_bytes(copy, shards.buffer(shard))


def restore_id_copies(shards: Shards, maps: Iterable[Shard]) -> None:
    """Make each of these shards whole, from its copy if need be, or say what to do."""
    for shard in maps:
        uri = shards.uri(shard["shard"])
        if _read_whole(uri) is not None:
            continue
        data = _read_whole(storage.join(shards.root, ID_COPIES, shard["shard"]))
        if data is None:
            raise StoreError(
                f"{uri} is damaged or missing, and the store has no whole copy of it, so it "
                "cannot keep its ids and splits. Put that file back from a backup, or ingest with "
                "`--fresh` to choose them anew, which earlier checkpoints may then misread."
            )
        storage.write_bytes(uri, data)


def _read_whole(uri: str) -> pa.Buffer | None:
    try:
        data = storage.map_file(uri)
    except FileNotFoundError:
        return None
    return data if node_cache.matches(uri, data) else None
