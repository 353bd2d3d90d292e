"""Which sample comes where: pure functions of the seed, the epoch and the position."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydata.core.order.hashing import mix, permute

if TYPE_CHECKING:
    from raydata.core.store.base import AnyStore

#: A split is stored as its place in this tuple.
SPLITS = ("train", "val", "test")

#: What people call the splits in folder names and split columns.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "evaluation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Stream(enum.IntEnum):
    """Keeps the uses of one seed, epoch and position independent. A kind draws from `SAMPLE`."""

    ORDER = 1
    WINDOW = 2
    REPLACEMENT = 3
    SAMPLE = 4
    TRANSFORM = 5
    COLLATE = 6
    NEGATIVES = 7
    BUCKETS = 20


class Place(NamedTuple):
    epoch: int
    step: int


class Departure(NamedTuple):
    """The position at which a pass left a version of its videos or episodes."""

    epoch: int
    position: int
    #: Gives that version, or its outline. Only that epoch needs it, so by now it may be gone.
    open: Callable[[], "AnyStore"]


@dataclass(frozen=True, kw_only=True)
class EpochSpec:
    """Everything about a pass over a split that is the same on every rank."""

    split: str
    seed: int
    global_batch_size: int
    shuffle: bool
    drop_last: bool
    #: The `sample_id`s that must not come, distinct and in order, if there are any.
    excluded: np.ndarray | None = field(default=None, compare=False)
    #: The changes within one epoch, in order. The source's own store follows the last.
    departures: tuple[Departure, ...] = field(default=(), compare=False)
    #: If any, the pass has only the samples of these buckets, in the shape of the first.
    buckets: tuple[int, ...] = ()

    @property
    def leaves_out(self) -> bool:
        """Whether some slots stay empty. Only a shuffled pass replaces what is excluded."""
        return self.excluded is not None and not self.shuffle

    @property
    def is_training(self) -> bool:
        """Whether samples may be drawn and augmented at random."""
        return self.shuffle and self.split == "train"

    def steps(self, samples: int) -> int:
        full, rest = divmod(samples, self.global_batch_size)
        return full + 1 if rest and not self.drop_last else full

    def bits(self, stream: Stream, epoch: int, *keys: int | np.ndarray) -> np.ndarray:
        """Return random bits that follow from the seed, `stream`, `epoch` and `keys` alone."""
        return mix(self.seed, stream, self.random_epoch(epoch), *keys)

    def random_epoch(self, epoch: int) -> int:
        """The epoch that randomness follows from. An unshuffled pass is the same in every one."""
        return epoch if self.shuffle else 0


class BatchSlice(NamedTuple):
    """A rank's part of one step: the places from `start` up to `stop` in the global batch."""

    epoch: int
    step: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def rank_slots(count: int, rank: int, world_size: int) -> tuple[int, int]:
    """A rank's slots of a global batch of `count`. Sizes differ by at most one."""
    each, extra = divmod(count, world_size)
    start = rank * each + min(rank, extra)
    return start, start + each + (rank < extra)


def even_slots(count: int, rank: int, world_size: int) -> tuple[int, int]:
    """A rank's slots, widened into its neighbour's so that all ranks have equally many."""
    size = math.ceil(count / world_size)
    start = min(rank_slots(count, rank, world_size)[0], count - size)
    return start, start + size


def positions_of(slices: Sequence[BatchSlice], global_batch_size: int) -> np.ndarray:
    """The places of the slices' samples in their epoch, one slice after another."""
    runs = [np.arange(start, stop) + step * global_batch_size for _, step, start, stop in slices]
    return np.concatenate(runs, dtype=np.int64)


class _ChunkOrder(NamedTuple):
    """The chunks of an epoch, laid end to end."""

    epoch: int
    chunks: np.ndarray
    starts: np.ndarray
    #: The place in `chunks` of some evenly spaced rows.
    guide: np.ndarray
    key: np.uint64


class LaneShuffle:
    """A shuffle that lets each rank read mostly its own chunks.

    The chunks are shuffled and laid end to end, and those rows are cut into lanes. Each lane
    feeds a fixed run of slots in every global batch, so a rank, whose slots are contiguous, reads
    only its own lanes. Within a lane, rows are shuffled in windows of a few chunks.
    """

    LANES = 64
    WINDOW_CHUNKS = 3
    #: A store of no more chunks than this is small enough for every rank to read all of it.
    FULL_SHUFFLE_CHUNKS = 16

    def __init__(self, chunk_rows: np.ndarray, spec: EpochSpec) -> None:
        self._rows = chunk_rows
        self._spec = spec
        self._starts = np.concatenate([[0], np.cumsum(chunk_rows)])
        self._total = int(self._starts[-1])
        self._has_lanes = len(chunk_rows) > self.FULL_SHUFFLE_CHUNKS
        # A full shuffle is one window, of one lane that has the only slot.
        size = spec.global_batch_size if self._has_lanes else 1
        mean_rows = math.ceil(self._total / len(chunk_rows))
        self._window = self.WINDOW_CHUNKS * mean_rows if self._has_lanes else self._total
        lanes = min(self.LANES, size)
        first_slots = np.arange(lanes + 1) * size // lanes
        slots = np.arange(min(size, self._total))
        lane, place = _find(first_slots, slots)
        # The slots of the last, short batch give their lanes one more row each.
        steps, rest = divmod(self._total, size)
        lane_starts = steps * first_slots + np.minimum(first_slots, rest)
        columns = [place, np.diff(first_slots)[lane], lane_starts[lane], lane_starts[lane + 1]]
        self._slots = np.stack(columns, axis=1)
        #: The guide has 16 to 32 entries for a chunk.
        self._shift = max(mean_rows.bit_length() - 5, 0)
        self._order: _ChunkOrder | None = None

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same as `locate` gives, for rows by their numbers in the stored order."""
        return _find(self._starts, indices)

    def number(self, chunks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The reverse of `find`."""
        return np.asarray(self._starts[chunks] + rows)

    def locate(self, epoch: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chunk of each position, and the row within it."""
        if not self._spec.shuffle:
            return self.find(positions)
        from raydata.core.order import kernels  # other orders do without the compiler

        if len(positions) and not 0 <= positions.min() <= positions.max() < self._total:
            raise IndexError(f"An epoch has the positions 0 to {self._total - 1}.")
        order = self._order
        if order is None or order.epoch != epoch:
            order = self._order = self._order_chunks(epoch)
        rows = kernels.shuffle(positions, self._slots, self._window, order.key, self._has_lanes)
        chunks = np.empty_like(rows)
        kernels.find_chunks(rows, order.starts, order.chunks, order.guide, self._shift, chunks)
        return chunks, rows

    def _order_chunks(self, epoch: int) -> _ChunkOrder:
        chunks = np.arange(len(self._rows))
        if self._has_lanes:
            chunks = Shuffle(len(chunks), self._spec).indices(epoch, chunks)
        starts = np.concatenate([[0], np.cumsum(self._rows[chunks])])
        guide, _ = _find(starts, np.arange(0, self._total, 1 << self._shift))
        (key,) = self._spec.bits(Stream.WINDOW if self._has_lanes else Stream.ORDER, epoch)
        return _ChunkOrder(epoch=epoch, chunks=chunks, starts=starts, guide=guide, key=key)


class GroupLanes:
    """An order in which each group of samples fills a fixed run of slots in every global batch.

    The samples are numbered group after group. A group that has more samples than its lane has
    places gives a random choice of them to the lanes that have too few.
    """

    def __init__(self, sizes: np.ndarray, spec: EpochSpec) -> None:
        self._sizes = sizes
        self._spec = spec
        self._steps, rest = divmod(int(sizes.sum()), spec.global_batch_size)
        edges = np.arange(len(sizes) + 1)
        #: Where each lane starts in a full batch, and in the last, short one.
        self._first_slots = np.outer([spec.global_batch_size, rest], edges) // len(sizes)
        self._widths, last_widths = np.diff(self._first_slots)
        self._places = self._steps * self._widths + last_widths
        self._kept = np.minimum(sizes, self._places)
        self._starts, self._surplus, self._lack = (
            np.concatenate([[0], np.cumsum(counts)])
            for counts in (sizes, sizes - self._kept, self._places - self._kept)
        )

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        step, slot = np.divmod(positions, self._spec.global_batch_size)
        in_full, in_last = (np.stack(_find(first, slot)) for first in self._first_slots)
        group, within = np.where(step < self._steps, in_full, in_last)
        place = step * self._widths[group] + within
        place = self._shuffled(Stream.WINDOW, epoch, group, place, self._places)
        spare = place >= self._kept[group]
        lacking = group[spare]
        giver, surplus_place = _find(
            self._surplus, self._lack[lacking] + place[spare] - self._kept[lacking]
        )
        group[spare] = giver
        place[spare] = self._kept[giver] + surplus_place
        return self._starts[group] + self._shuffled(Stream.ORDER, epoch, group, place, self._sizes)

    def _shuffled(
        self, stream: Stream, epoch: int, groups: np.ndarray, places: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        if not self._spec.shuffle:
            return places
        return permute(places, sizes[groups], self._spec.bits(stream, epoch, groups))


def _find(starts: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chunk = np.searchsorted(starts, indices, "right") - 1
    return chunk, indices - starts[chunk]


class Shuffle:
    """A full shuffle, for samples that cost the same wherever they lie."""

    def __init__(self, samples: int, spec: EpochSpec) -> None:
        self.samples = samples
        self.spec = spec

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the sample at each position of an epoch. An unshuffled pass keeps its order."""
        if not self.spec.shuffle:
            return positions
        return permute(positions, self.samples, self.spec.bits(Stream.ORDER, epoch))
