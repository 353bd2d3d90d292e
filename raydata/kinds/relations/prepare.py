"""From a relation's numbered edges to its splits, and to the arrays that batches are cut from."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.arrays import distinct, pack, unpack
from raydata.core.negatives import by_degree, full_sources
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.kinds.relations.inputs import UNSPLIT
from raydata.records.splits import split_by_hash


@dataclass(frozen=True)
class Relation:
    family: int
    #: Its place in the family.
    index: int
    name: str
    row_type: int
    column_type: int
    symmetric: bool


def mirrored(keys: np.ndarray) -> np.ndarray:
    return pack(*unpack(keys)[::-1])


def among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Which of `keys` are in the sorted array."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys)


def split_edges(
    relation: Relation,
    keys: np.ndarray,
    codes: np.ndarray,
    hashes: list[np.ndarray],
    ratios: tuple[float, float, float],
    seed: int,
) -> list[np.ndarray]:
    """The sorted, distinct keys of each split. `hashes` are those of each node type's own ids."""
    given = [distinct(keys[codes == code]) for code in range(len(SPLITS))]
    keys = distinct(keys[codes == UNSPLIT])
    if relation.symmetric:  # an edge that is given both ways is kept once
        mirrors = mirrored(keys)
        keys = keys[(keys <= mirrors) | ~among(mirrors, keys)]
    rows, columns = unpack(keys)
    ends = hashes[relation.row_type][rows], hashes[relation.column_type][columns]
    if relation.symmetric:
        ends = np.minimum(*ends), np.maximum(*ends)
    codes = split_by_hash(mix(seed, np.uint64(hash_text(relation.name)), *ends), *ratios[1:])
    return [own if len(own) else keys[codes == code] for code, own in enumerate(given)]


def overlaps(relation: Relation, splits: list[np.ndarray]) -> Counter[str]:
    """How many held-out edges are training edges too, as they are or mirrored."""
    counts = Counter[str]()
    for split, keys in zip(SPLITS[1:], splits[1:], strict=True):
        counts[f"{split}_edges_in_train"] = int(among(keys, splits[0]).sum())
        if relation.row_type == relation.column_type:
            counts[f"{split}_mirrors_in_train"] = int(among(mirrored(keys), splits[0]).sum())
    return counts


class Packer:
    """Lays relations out in one shard. `lanes` is `[relation, split, direction, column]`."""

    def __init__(self, node_counts: list[int]) -> None:
        self._node_counts = node_counts
        self._arrays: dict[str, list[np.ndarray]] = {"keys": [], "positives": [], "candidates": []}
        self._sizes = Counter[str]()
        self._lanes: list[np.ndarray] = []

    def _append(self, name: str, array: np.ndarray) -> tuple[int, int]:
        self._arrays[name].append(array)
        self._sizes[name] += len(array)
        return self._sizes[name] - len(array), self._sizes[name]

    def add(self, relation: Relation, splits: list[np.ndarray]) -> np.ndarray:
        lanes = np.zeros((len(SPLITS), 2, 8), np.int64)
        for back, destination in enumerate((relation.column_type, relation.row_type)):
            own = [np.sort(mirrored(keys)) for keys in splits] if back else splits
            if not (back and relation.symmetric):  # or else both directions know the same edges
                known = [_known(own[0], relation.symmetric)]
                ranges = [self._append("keys", known[0])]
                if len(own[1]) + len(own[2]):
                    known.append(_known(np.concatenate(own), relation.symmetric))
                    ranges.append(self._append("keys", known[1]))
                weighted = self._append("candidates", by_degree(known[0]))
            nodes = self._node_counts[destination]
            for code, keys in enumerate(own):
                which = -1 if code else 0
                places = np.searchsorted(known[which], keys).astype(np.int32)
                full = among(keys >> 32, full_sources(known[which], nodes))
                start, _ = self._append("positives", np.concatenate([places[~full], places[full]]))
                counts = len(keys) - full.sum(), len(keys)
                lanes[code, back] = *ranges[which], start, *counts, *weighted, nodes
        self._lanes.append(lanes)
        return lanes

    def arrays(self) -> dict[str, Any]:
        joined = {name: np.concatenate(parts) for name, parts in self._arrays.items()}
        return joined | {"lanes": np.stack(self._lanes)}


def _known(keys: np.ndarray, symmetric: bool) -> np.ndarray:
    return distinct(np.concatenate([keys, mirrored(keys)]) if symmetric else keys.copy())
