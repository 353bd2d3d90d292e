"""How a store keeps its relations: as lanes of sorted keys, which `kernels` describes."""

import copy
import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from raydata.core.arrays import distinct, pack, unpack
from raydata.core.negatives import by_degree, full_sources
from raydata.core.order.positions import SPLITS
from raydata.core.presence import Presence, read_gone
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.relations.kernels import KEYS, KEYS_END, NODES, PAIRED, POSITIVES, TOTAL


@dataclass(frozen=True)
class Relation:
    family: int
    #: Its place in the family.
    index: int
    name: str
    row_type: int
    column_type: int
    symmetric: bool


class StoredNodeType(TypedDict):
    name: str
    count: int
    #: A table of the users' ids, in order of the nodes' numbers.
    ids: Shard
    #: The numbers of the nodes that only earlier versions had, if there are any.
    gone: NotRequired[Shard]


def presence_of(shards: Shards, types: list[StoredNodeType]) -> list[Presence]:
    return [Presence(nodes["count"], read_gone(shards, nodes.get("gone"))) for nodes in types]


class RelationsContent(TypedDict):
    """What the manifest holds."""

    nodes: list[StoredNodeType]
    families: list[str]
    #: The fields of each `Relation`, in order.
    relations: list[list[Any]]
    #: What a `Packer` laid out, for consecutive relations.
    shards: list[Shard]


class Lane(NamedTuple):
    """One relation in one split and direction. `kernels` numbers these columns."""

    #: The range of `keys` that negatives avoid.
    keys_start: int
    keys_stop: int
    positives_start: int
    #: How many of the positives can have a negative. Those come first.
    paired: int
    total: int
    #: The range of `candidates`, for negatives by degree.
    candidates_start: int
    candidates_stop: int
    #: The number of destinations.
    nodes: int


def mirrored(keys: np.ndarray) -> np.ndarray:
    return pack(*unpack(keys)[::-1])


def among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Which of `keys` are in the sorted array."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys)


class Packer:
    """Lays relations out in one shard. `lanes` is `[relation, split, direction, column]`."""

    def __init__(self, nodes: list[Presence]) -> None:
        self._nodes = nodes
        self._arrays: dict[str, list[np.ndarray]] = {"keys": [], "positives": [], "candidates": []}
        self._sizes = Counter[str]()
        self._lanes: list[np.ndarray] = []

    def _append(self, name: str, array: np.ndarray) -> tuple[int, int]:
        self._arrays[name].append(array)
        self._sizes[name] += len(array)
        return self._sizes[name] - len(array), self._sizes[name]

    def add(self, relation: Relation, splits: list[np.ndarray]) -> np.ndarray:
        """Takes the sorted keys of each split, and returns the relation's lanes."""
        lanes = np.zeros((len(SPLITS), 2, len(Lane._fields)), np.int64)
        for back, destination in enumerate((relation.column_type, relation.row_type)):
            directed = [np.sort(mirrored(keys)) for keys in splits] if back else splits
            if not (back and relation.symmetric):  # or else both directions know the same edges
                known = [_known(directed[0], relation.symmetric)]
                ranges = [self._append("keys", known[0])]
                if any(len(keys) for keys in directed[1:]):
                    known.append(_known(np.concatenate(directed), relation.symmetric))
                    ranges.append(self._append("keys", known[1]))
                candidates_start, candidates_stop = self._append("candidates", by_degree(known[0]))
            nodes = self._nodes[destination]
            for code, keys in enumerate(directed):
                which = -1 if code else 0  # `train` knows its own edges, and the others know all
                keys_start, keys_stop = ranges[which]
                places = np.searchsorted(known[which], keys).astype(np.int32)
                full = among(keys >> 32, full_sources(known[which], nodes.size))
                start, _ = self._append("positives", np.concatenate([places[~full], places[full]]))
                lanes[code, back] = Lane(
                    keys_start=keys_start,
                    keys_stop=keys_stop,
                    positives_start=start,
                    paired=len(keys) - int(full.sum()),
                    total=len(keys),
                    candidates_start=candidates_start,
                    candidates_stop=candidates_stop,
                    nodes=nodes.count,
                )
        self._lanes.append(lanes)
        return lanes

    def arrays(self) -> dict[str, np.ndarray]:
        joined = {name: np.concatenate(parts) for name, parts in self._arrays.items()}
        return joined | {"lanes": np.stack(self._lanes)}


def _known(keys: np.ndarray, symmetric: bool) -> np.ndarray:
    return distinct(np.concatenate([keys, mirrored(keys)]) if symmetric else keys.copy())


class EdgeArrays:
    """A store's arrays, mapped. Relations are numbered over all families."""

    def __init__(self, shards: Shards, content: RelationsContent) -> None:
        self.relations = [Relation(*row) for row in content["relations"]]
        self.nodes = presence_of(shards, content["nodes"])
        self.arrays = [shards.arrays(file) for file in content["shards"]]
        self.lanes = np.concatenate([arrays["lanes"] for arrays in self.arrays])
        relation_counts = [len(arrays["lanes"]) for arrays in self.arrays]
        self.shard_of = np.repeat(np.arange(len(self.arrays)), relation_counts)

    def known(self, relation: int, split: str, back: bool = False) -> np.ndarray:
        """The keys that negatives avoid: those of `train`, or for another split, of all."""
        lane = self.lanes[relation, SPLITS.index(split), int(back)]
        return self.arrays[self.shard_of[relation]]["keys"][lane[KEYS] : lane[KEYS_END]]

    def positives(self, relation: int, split: str, back: bool = False) -> np.ndarray:
        lane = self.lanes[relation, SPLITS.index(split), int(back)]
        places = self.arrays[self.shard_of[relation]]["positives"][lane[POSITIVES] :][: lane[TOTAL]]
        return np.asarray(self.known(relation, split, back)[places])

    def destinations(self, relation: int, back: bool) -> Presence:
        of_types = self.relations[relation]
        return self.nodes[of_types.row_type if back else of_types.column_type]

    def ranked(self) -> "EdgeArrays":
        """With ranks for the numbers of destinations, so that none that is gone can be drawn."""
        if not any(len(nodes.gone) for nodes in self.nodes):
            return self
        ranked = copy.copy(self)
        ranked.arrays = [
            {**arrays, **changed} for arrays, changed in zip(self.arrays, self._ranks, strict=True)
        ]
        ranked.lanes = self.lanes.copy()
        for number, back in np.ndindex(len(self.relations), 2):
            ranked.lanes[number, :, back, NODES] = self.destinations(number, bool(back)).size
        return ranked

    @functools.cached_property
    def _ranks(self) -> list[dict[str, np.ndarray]]:
        """For each shard, the arrays that name destinations."""
        ranks = [
            {name: arrays[name].copy() for name in ("keys", "candidates")} for arrays in self.arrays
        ]
        for number, back in np.ndindex(len(self.relations), 2):
            nodes = self.destinations(number, bool(back))
            stored = self.arrays[self.shard_of[number]]
            ranked = ranks[self.shard_of[number]]
            for row in self.lanes[number, :2, back].tolist():  # `test` has the ranges of `val`
                lane = Lane(*row)
                keys = slice(lane.keys_start, lane.keys_stop)
                ranked["keys"][keys] = nodes.ranked_keys(stored["keys"][keys])
            table = slice(lane.candidates_start, lane.candidates_stop)
            ranked["candidates"][table] = nodes.ranked_candidates(stored["candidates"][table])
        return ranks

    def only(self, split: str, flags: np.ndarray) -> "EdgeArrays":
        """With fewer positives in a split: those flagged, relation after relation.

        The other edges stay known, so the negatives are the same.
        """
        fewer = copy.copy(self)
        fewer.lanes = self.lanes.copy()
        places = [arrays["positives"].copy() for arrays in self.arrays]
        start = 0
        for number in range(len(self.relations)):
            forward = self.positives(number, split)
            kept = forward[flags[start : start + len(forward)]]
            start += len(forward)
            for back, keys in enumerate((kept, mirrored(kept))):
                is_kept = np.isin(self.positives(number, split, bool(back)), keys)
                lane = fewer.lanes[number, SPLITS.index(split), back]
                of_lane = places[self.shard_of[number]][lane[POSITIVES] :][: lane[TOTAL]]
                lane[PAIRED] = is_kept[: lane[PAIRED]].sum()
                lane[TOTAL] = is_kept.sum()
                of_lane[: lane[TOTAL]] = of_lane[is_kept]
        fewer.arrays = [
            {**arrays, "positives": positives}
            for arrays, positives in zip(self.arrays, places, strict=True)
        ]
        return fewer
