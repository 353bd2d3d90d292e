"""Batches of typed edges, cut next to the consumer."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of
from raydata.core.errors import RunError
from raydata.core.loader.tensors import Recycler
from raydata.core.order.hashing import below, hash_text, mix, permute
from raydata.core.order.positions import SPLITS, BatchSlice, EpochSpec, Shuffle, Stream
from raydata.core.source import ALL_EXCLUDED, MAX_DRAWS, BatchSource, Deferred, as_sample_id
from raydata.formats.columns import hash_ids
from raydata.kinds.relations import kernels
from raydata.kinds.relations.kernels import PAIRED, TOTAL
from raydata.kinds.relations.layout import Lane, Relation

if TYPE_CHECKING:
    import torch

    from raydata.kinds.relations.store import RelationStore

_PLANNED_STEPS = 8192

Head = tuple[int, int, int, int, bool]


@dataclass
class TrainingBatch:
    """A batch of `kind: relations`, which has edges of one relation type in one direction.

    Each positive edge is followed by its negatives.
    """

    #: The family's place in `data.families`.
    relation_family_index: int
    #: The relation's place in that family's `relation_types`.
    relation_type_index: int
    #: The type of the nodes in `edges[:, 0]`, as a place in `data.node_counts`.
    node_type_row: int
    #: The type of the nodes in `edges[:, 1]`.
    node_type_column: int
    #: Whether the edges are reversed. The two node types are then swapped too.
    back: bool
    #: The numbers of each edge's two nodes, as int64 `[B, 2]`.
    edges: "torch.Tensor"
    #: 1 for a positive edge and 0 for a negative one, as float32 `[B]`.
    targets: "torch.Tensor"


class LaneSchedule:
    """Which lane each step of an epoch takes, and which of that lane's batches."""

    def __init__(self, batches: np.ndarray, spec: EpochSpec, even: bool) -> None:
        self._spec = spec
        self._even = even
        self._starts = offsets_of(batches)
        self.steps = int(self._starts[-1])
        # In turns, lanes of 1, 3 and 3 batches make one round of three and then two rounds of two.
        # Each such stretch of rounds belongs to a leading part of the lanes, longest first.
        self._longest = np.argsort(-batches, kind="stable")
        self._rounds = np.unique(np.append(0, batches))
        self._widths = len(batches) - np.searchsorted(np.sort(batches), self._rounds[:-1], "right")
        self._stretches = offsets_of(np.diff(self._rounds) * self._widths)

    def at(self, epoch: int, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._even:
            places = Shuffle(self.steps, self._spec).indices(epoch, steps)
            lanes = np.searchsorted(self._starts, places, "right") - 1
            return lanes, places - self._starts[lanes]
        stretch = np.searchsorted(self._stretches, steps, "right") - 1
        rounds, turns = np.divmod(steps - self._stretches[stretch], self._widths[stretch])
        rounds += self._rounds[stretch]
        if self._spec.shuffle:
            keys = self._spec.bits(Stream.ORDER, epoch, rounds)
            turns = permute(turns, self._widths[stretch], keys)
        return self._longest[turns], rounds


def head_of(relation: Relation, back: bool) -> Head:
    """The fields of a `TrainingBatch` that come before its edges."""
    if back:
        return relation.family, relation.index, relation.column_type, relation.row_type, True
    return relation.family, relation.index, relation.row_type, relation.column_type, False


class RelationSource(BatchSource):
    group_samples = 1 << 17
    max_threads = 2

    def __init__(self, store: "RelationStore", spec: EpochSpec) -> None:
        self._store = store
        edges = self._edges = store.arrays.ranked()
        self._has_ranks = edges is not store.arrays
        config = self._config = store.config
        backs = (False, True) if config.reverse else (False,)
        self._directions = len(backs)
        of_split = edges.lanes[:, SPLITS.index(spec.split), : len(backs)]
        lanes = of_split.reshape(-1, len(Lane._fields)).copy()
        if config.negative_sampling == "uniform":
            lanes[:, kernels.WEIGHTED_END] = lanes[:, kernels.WEIGHTED]
        self._lanes = lanes
        self._sizes = lanes[:, TOTAL] + config.num_negatives * lanes[:, PAIRED]
        self._heads: list[Head] = [
            head_of(relation, back) for relation in edges.relations for back in backs
        ]
        super().__init__(spec, int(self._sizes.sum()))
        batches = np.array([spec.steps(size) for size in self._sizes.tolist()])
        self._schedule = LaneSchedule(batches, spec, even=config.interleave == "even")
        self.steps = self._schedule.steps
        self._plan = functools.lru_cache(4)(self._make_plan)
        self._recycler = Recycler()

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
        return (deferred() for deferred in self.early_batches(slices))

    def early_batches(self, slices: Sequence[BatchSlice]) -> Iterator[Deferred]:
        """The consumer makes the tensors, so the threads that draw edges hardly need the GIL."""
        from torch import from_numpy

        def batch(lane: int, edges: np.ndarray, targets: np.ndarray) -> TrainingBatch:
            return TrainingBatch(*self._heads[lane], from_numpy(edges), from_numpy(targets))

        if self.spec.excluded is not None:
            for slots in slices:
                lane, places = self._admitted_places(slots)
                self.stats.left_out += slots.size - len(places)
                drawn = self._edges_at(slots.epoch, lane, places, self._config.num_negatives)
                yield Deferred(batch, lane, *drawn)
            return
        epoch = slices[0].epoch
        plan = [
            self._plan(epoch, step // _PLANNED_STEPS)[step % _PLANNED_STEPS]
            for _, step, _, _ in slices
        ]
        lanes, firsts, _ = map(np.array, zip(*plan, strict=True))
        _, _, starts, stops = map(np.array, zip(*slices, strict=True))
        places = offsets_of(stops - starts)
        spans = np.stack([firsts + starts, firsts + stops, places[:-1]], axis=1)
        edges = self._recycler.empty((int(places[-1]), 2), np.int64)
        targets = self._recycler.empty((len(edges),), np.float32)
        seeds = self._seeds(epoch, lanes)
        shards = self._edges.shard_of[lanes // self._directions]
        for shard in np.unique(shards).tolist():
            in_shard = shards == shard
            arrays = self._edges.arrays[shard]
            kernels.fill(
                arrays["keys"],
                arrays["positives"],
                arrays["candidates"],
                self._lanes[lanes[in_shard]],
                spans[in_shard],
                seeds[in_shard],
                self._config.num_negatives,
                self.spec.shuffle,
                edges,
                targets,
            )
        for lane, (low, high) in zip(
            lanes.tolist(), itertools.pairwise(places.tolist()), strict=True
        ):
            if self._has_ranks:
                self._number_destinations(lane, edges[low:high])
            yield Deferred(batch, lane, edges[low:high], targets[low:high])

    def name_samples(self, epoch: int, positions: np.ndarray) -> pa.Table:
        """A negative has the `sample_id` of its positive, and is excluded with it."""
        step, start = divmod(int(positions[0]), self.spec.global_batch_size)
        lane, places = self._admitted_places(BatchSlice(epoch, step, start, start + len(positions)))
        edges, targets = self._edges_at(epoch, lane, places, self._config.num_negatives)
        relation = self._edges.relations[lane // self._directions]
        heads, tails = self._user_ids(lane, edges)
        return pa.table(
            {
                "sample_id": self._ids_of_positives(epoch, lane, places),
                "head": heads,
                "relation": pa.repeat(relation.name, len(places)),
                "tail": tails,
                "family": pa.repeat(self._store.content["families"][relation.family], len(places)),
                "back": pa.repeat(bool(lane % self._directions), len(places)),
                "target": targets,
            }
        )

    def _admitted_places(self, slots: BatchSlice) -> tuple[int, np.ndarray]:
        """A step's lane, and the places in its order of the samples in some slots.

        Another positive of the lane, with its own negatives, stands in for an excluded one.
        """
        epoch, step, start, stop = slots
        lane, first, _ = self._plan(epoch, step // _PLANNED_STEPS)[step % _PLANNED_STEPS]
        places = np.arange(first + start, first + stop)
        if self.spec.excluded is None:
            return lane, places
        each = self._config.num_negatives + 1
        paired, total = self._lanes[lane, [PAIRED, TOTAL]].tolist()
        positives = self._positives_at(lane, places)
        is_paired = positives < paired
        turns = np.where(is_paired, places % each, 0)
        todo = np.arange(len(places))
        for attempt in range(MAX_DRAWS):
            ids = self._ids_of_positives(epoch, lane, places[todo])
            todo = todo[np.isin(ids, self.spec.excluded)]
            if not (len(todo) and self.spec.shuffle):
                return lane, np.delete(places, todo)
            bits = self.spec.bits(Stream.REPLACEMENT, epoch, lane, positives[todo], attempt)
            others = below(bits, np.where(is_paired[todo], paired, total))
            places[todo] = others + np.minimum(others, paired) * (each - 1) + turns[todo]
        raise RunError(ALL_EXCLUDED)

    def _positives_at(self, lane: int, places: np.ndarray) -> np.ndarray:
        """The places that the samples' positives would have without any negatives."""
        negatives = self._config.num_negatives
        paired = self._lanes[lane, PAIRED]
        return np.maximum(
            np.minimum(places // (negatives + 1), paired), places - paired * negatives
        )

    def _ids_of_positives(self, epoch: int, lane: int, places: np.ndarray) -> np.ndarray:
        edges, _ = self._edges_at(epoch, lane, self._positives_at(lane, places), negatives=0)
        relation = self._edges.relations[lane // self._directions]
        ends = np.stack([hash_ids(ids) for ids in self._user_ids(lane, edges)])
        if relation.symmetric:
            ends.sort(axis=0)
        name = f"{self._store.content['families'][relation.family]}\n{relation.name}"
        return as_sample_id(mix(np.uint64(hash_text(name)), *ends))

    def _user_ids(self, lane: int, edges: np.ndarray) -> tuple[pa.Array, pa.Array]:
        """Of the heads and the tails, whatever the lane's direction."""
        relation = self._edges.relations[lane // self._directions]
        rows, columns = edges.T[::-1] if lane % self._directions else edges.T
        ids = self._node_ids
        return ids[relation.row_type].take(rows), ids[relation.column_type].take(columns)

    @functools.cached_property
    def _node_ids(self) -> list[pa.Array]:
        return self._store.ids_of_one_type()

    def _edges_at(
        self, epoch: int, lane: int, places: np.ndarray, negatives: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The edges and the targets at any places of a lane."""
        edges = np.empty((len(places), 2), np.int64)
        targets = np.empty(len(places), np.float32)
        firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        lengths = np.diff(firsts, append=len(places))
        lanes = np.full(len(firsts), lane)
        arrays = self._edges.arrays[self._edges.shard_of[lane // self._directions]]
        kernels.fill(
            arrays["keys"],
            arrays["positives"],
            arrays["candidates"],
            self._lanes[lanes],
            np.stack([places[firsts], places[firsts] + lengths, firsts], axis=1),
            self._seeds(epoch, lanes),
            negatives,
            self.spec.shuffle,
            edges,
            targets,
        )
        self._number_destinations(lane, edges)
        return edges, targets

    def _number_destinations(self, lane: int, edges: np.ndarray) -> None:
        """In place, from the ranks that the kernels give."""
        relation, back = divmod(lane, self._directions)
        edges[:, 1] = self._edges.destinations(relation, bool(back)).numbers(edges[:, 1])
