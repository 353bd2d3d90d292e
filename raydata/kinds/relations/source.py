"""Batches of typed edges, cut next to the consumer."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS, BatchSlice, EpochSpec, Stream
from raydata.core.source import BatchSource
from raydata.core.store.shards import Shard, Shards
from raydata.core.threads import in_thread
from raydata.kinds.relations import kernels
from raydata.kinds.relations.batch import TrainingBatch
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.relations.kernels import KEYS, KEYS_END, PAIRED, POSITIVES, TOTAL
from raydata.kinds.relations.prepare import Relation, mirrored
from raydata.kinds.relations.schedule import Schedule

_PLANNED_STEPS = 8192

Head = tuple[int, int, int, int, bool]


class StoredNodes(TypedDict):
    name: str
    count: int
    #: A table of the users' ids, in order of the nodes' numbers.
    ids: Shard


class RelationsContent(TypedDict):
    """What the manifest holds."""

    nodes: list[StoredNodes]
    families: list[str]
    #: The fields of each `Relation`, in order.
    relations: list[list[Any]]
    #: What a `Packer` laid out, for consecutive relations.
    shards: list[Shard]


class Edges:
    """A store's arrays, mapped. Relations are numbered over all families."""

    def __init__(self, shards: Shards, content: RelationsContent) -> None:
        self.relations = [Relation(*row) for row in content["relations"]]
        self.arrays = [shards.arrays(file) for file in content["shards"]]
        self.lanes = np.concatenate([arrays["lanes"] for arrays in self.arrays])
        self.shard_of = np.repeat(
            np.arange(len(self.arrays)), [len(a["lanes"]) for a in self.arrays]
        )

    def known(self, relation: int, split: str, back: bool = False) -> np.ndarray:
        """The keys that negatives avoid: those of `train`, or for another split, of all."""
        lane = self.lanes[relation, SPLITS.index(split), int(back)]
        return self.arrays[self.shard_of[relation]]["keys"][lane[KEYS] : lane[KEYS_END]]

    def positives(self, relation: int, split: str, back: bool = False) -> np.ndarray:
        lane = self.lanes[relation, SPLITS.index(split), int(back)]
        places = self.arrays[self.shard_of[relation]]["positives"][lane[POSITIVES] :][: lane[TOTAL]]
        return np.asarray(self.known(relation, split, back)[places])

    def only(self, split: str, flags: np.ndarray) -> "Edges":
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


def head_of(relation: Relation, back: bool) -> Head:
    """The fields of a `TrainingBatch` that come before its edges."""
    if back:
        return relation.family, relation.index, relation.column_type, relation.row_type, True
    return relation.family, relation.index, relation.row_type, relation.column_type, False


class RelationSource(BatchSource):
    group_samples = 1 << 18

    def __init__(self, edges: Edges, config: RelationsConfig, spec: EpochSpec) -> None:
        self._edges = edges
        self._config = config
        backs = (False, True) if config.reverse else (False,)
        self._directions = len(backs)
        lanes = edges.lanes[:, SPLITS.index(spec.split), : len(backs)].reshape(-1, 8).copy()
        if config.negative_sampling == "uniform":
            lanes[:, kernels.WEIGHTED_END] = lanes[:, kernels.WEIGHTED]
        self._lanes = lanes
        self._sizes = lanes[:, TOTAL] + config.num_negatives * lanes[:, PAIRED]
        self._heads: list[Head] = [
            head_of(relation, back) for relation in edges.relations for back in backs
        ]
        super().__init__(spec, int(self._sizes.sum()))
        batches = np.array([spec.steps(size) for size in self._sizes.tolist()])
        self._schedule = Schedule(batches, spec, even=config.interleave == "even")
        self.steps = self._schedule.steps
        self._plan = functools.lru_cache(4)(self._make_plan)

    def _make_plan(self, epoch: int, stretch: int) -> list[tuple[int, int, int]]:
        """For a stretch of steps: the lane, the first of its samples, and their number."""
        steps = np.arange(stretch * _PLANNED_STEPS, min((stretch + 1) * _PLANNED_STEPS, self.steps))
        lanes, batches = self._schedule.at(epoch, steps)
        firsts = batches * self.spec.global_batch_size
        counts = np.minimum(self.spec.global_batch_size, self._sizes[lanes] - firsts)
        return list(zip(lanes.tolist(), firsts.tolist(), counts.tolist(), strict=True))

    def count(self, epoch: int, step: int) -> int:
        return self._plan(epoch, step // _PLANNED_STEPS)[step % _PLANNED_STEPS][2]

    def _seeds(self, epoch: int, lanes: np.ndarray) -> np.ndarray:
        lane = np.divmod(lanes, self._directions)  # so that `reverse` changes no forward negative
        if self.spec.split == "train":
            negatives = self.spec.bits(Stream.SAMPLE, epoch, *lane)
        else:
            negatives = mix(self._config.seed, Stream.SAMPLE, *lane)
        return np.stack([self.spec.bits(Stream.WINDOW, epoch, *lane), negatives], axis=1)

    def batches(self, slices: Sequence[BatchSlice]) -> Iterator[TrainingBatch]:
        from torch import from_numpy

        epoch = slices[0].epoch
        plan = [self._plan(epoch, s[1] // _PLANNED_STEPS)[s[1] % _PLANNED_STEPS] for s in slices]
        lanes, firsts, _ = map(np.array, zip(*plan, strict=True))
        _, _, starts, stops = map(np.array, zip(*slices, strict=True))
        places = offsets_of(stops - starts)
        spans = np.stack([firsts + starts, firsts + stops, places[:-1]], axis=1)
        edges = np.empty((places[-1], 2), np.int64)
        targets = np.empty(places[-1], np.float32)
        seeds = self._seeds(epoch, lanes)
        shards = self._edges.shard_of[lanes // self._directions]

        def fill(part: np.ndarray) -> None:
            for shard in np.unique(shards[part]).tolist():
                own = part[shards[part] == shard]
                arrays = self._edges.arrays[shard]
                kernels.fill(
                    *(arrays["keys"], arrays["positives"], arrays["candidates"]),
                    *(self._lanes[lanes[own]], spans[own], seeds[own]),
                    self._config.num_negatives,
                    self.spec.shuffle,
                    edges,
                    targets,
                )

        # Wrapping holds the GIL and filling does not, so a second thread fills beside both. This
        # one takes the smaller part, since it also wraps.
        mine, theirs = np.split(np.arange(len(slices)), [len(slices) // 3])
        filled = in_thread(lambda: fill(theirs), "raydata-negatives")
        fill(mine)
        bounds = places.tolist()
        heads = self._heads
        batches = [
            TrainingBatch(*heads[lane], from_numpy(edges[a:b]), from_numpy(targets[a:b]))
            for lane, a, b in zip(map(int, lanes.tolist()), bounds, bounds[1:], strict=False)
        ]
        filled.result()
        yield from batches
