"""A row's `sample_id`, which is a hash of the values that it had when the store first saw it.

So a store has to keep ids only for the chunks in which some row's values or columns have changed.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.source import as_sample_id
from raydata.core.store.lineage import Identity, Lineage
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, hash_ids, map_values

if TYPE_CHECKING:
    from raydata.core.store.base import AnyStore
    from raydata.kinds.tables.matching import TaskRows

#: By the name of a chunk's file, an array `ids` with the `sample_id` of each of its rows.
KeptIds: TypeAlias = dict[str, Shard]


def kept_ids_of(store: "AnyStore") -> KeptIds:
    kept: KeptIds = (store.manifest.get("memory") or {}).get("sample_ids", {})
    return kept


def _as_float32(values: pa.Array) -> pa.Array:
    """So that a change of precision changes no hash. Whole numbers stay equal to integers."""
    if not pa.types.is_floating(values.type):
        return values
    wide = values.cast(pa.float64())
    rounded = wide.cast(pa.float32(), safe=False).cast(pa.float64())
    return pc.if_else(pc.equal(wide, pc.floor(wide)), wide, rounded)


def column_hashes(chunk: pa.Table, name: str) -> np.ndarray:
    if name not in chunk.schema.names:
        return np.zeros(chunk.num_rows, np.uint64)
    return hash_ids(map_values(array_of(chunk, name), _as_float32))


def hash_rows(rows: pa.Table, target: str) -> np.ndarray:
    """A missing value adds nothing, so a column that only other files have changes no hash."""
    total = np.zeros(rows.num_rows, np.uint64)
    for name in rows.column_names:
        hashes = column_hashes(rows, name)
        salt = np.uint64(0 if name == target else hash_text(name))
        total += mix(salt, hashes) * (hashes != 0)
    return as_sample_id(total)


def ids_of_chunk(shards: Shards, file: Shard, target: str, kept: KeptIds) -> np.ndarray:
    if file["shard"] in kept:
        return shards.arrays(kept[file["shard"]])["ids"]
    return hash_rows(shards.table(file), target)


def _put_ids(shards: Shards, task: "TaskRows", ids: np.ndarray, target: str) -> KeptIds:
    """For those of a task's chunks that need them. `ids` are in the order of the files."""
    assert task["marks"] is not None
    codes = shards.arrays(task["marks"])["codes"]
    kept = {}
    for split, written in task["splits"].items():
        rest = ids[codes == SPLITS.index(split)]
        for chunk in written["chunks"]:
            of_chunk, rest = np.split(rest, [chunk["rows"]])
            if not np.array_equal(of_chunk, ids_of_chunk(shards, chunk["file"], target, {})):
                kept[chunk["file"]["shard"]] = shards.put_arrays(ids=of_chunk)
    return kept


def ids_after(
    shards: Shards,
    tasks: list["TaskRows"],
    paired: Mapping[int, np.ndarray],
    earlier: KeptIds,
    target: str,
) -> KeptIds:
    """`paired` has the ids of some tasks by their numbers. The others' chunks are unchanged."""
    kept: KeptIds = {}
    for number, task in enumerate(tasks):
        if number in paired:
            kept |= _put_ids(shards, task, paired[number], target)
            continue
        for written in task["splits"].values():
            names = (chunk["file"]["shard"] for chunk in written["chunks"])
            kept |= {name: earlier[name] for name in names if name in earlier}
    return kept


class TableLineage(Lineage):
    """Two stores with the same rows may remember other ids for them."""

    def identity(self) -> Identity:
        identity = super().identity()
        if kept := kept_ids_of(self._store):
            identity["sample_ids"] = digest(kept)
        return identity

    def keeps_sample_ids(self, identity: Identity, spec: EpochSpec) -> bool:
        is_same = identity.get("sample_ids") == self.identity().get("sample_ids")
        return is_same or self._remembers(identity)
