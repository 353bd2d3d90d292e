"""Which sample comes where: pure functions of the seed, the epoch and the position."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydata.core.hashing import mix, permute


class Stream(enum.IntEnum):
    """Keeps the uses of one (seed, epoch, position) independent. Values never change."""

    ORDER = 1
    WINDOW = 2
    REPLACEMENT = 3
    SAMPLE = 4


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Everything about a pass over a split that is the same on every rank."""

    split: str
    seed: int
    global_batch_size: int
    shuffle: bool
    drop_last: bool

    def steps(self, samples: int) -> int:
        full, rest = divmod(samples, self.global_batch_size)
        return full + bool(rest and not self.drop_last)

    def bits(self, stream: Stream, epoch: int, *keys: int | np.ndarray) -> np.ndarray:
        """Random bits for positions. An unshuffled pass is the same in every epoch."""
        return mix(self.seed, stream, epoch if self.shuffle else 0, *keys)


class Share(NamedTuple):
    """Slots [start, stop) of the global batch of one step."""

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


def positions_of(shares: Sequence[Share], global_batch_size: int) -> np.ndarray:
    """The places of the shares' samples in their epoch, one share after another."""
    return np.concatenate(
        [np.arange(s.start, s.stop) + s.step * global_batch_size for s in shares], dtype=np.int64
    )


class Shuffle:
    """A full shuffle, for samples that cost the same wherever they lie."""

    def __init__(self, samples: int, spec: Pass) -> None:
        self.samples, self.spec = samples, spec

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not self.spec.shuffle:
            return positions
        return permute(positions, self.samples, self.spec.bits(Stream.ORDER, epoch))
