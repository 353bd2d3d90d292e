"""Which bucket each step takes, and which buckets are too small to stand alone."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raydata.core.order.hashing import below, mix, unit

#: The key of a batch that has its bucket's number.
BUCKET = "bucket"
#: Buckets take their turns in a random order within so many steps.
_WINDOW_STEPS = 64


class BucketShape(NamedTuple):
    size: tuple[int, int]
    clip_len: int
    #: Over all ranks. None stands for the loader's.
    batch_size: int | None

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    def __str__(self) -> str:
        frames = "1 frame" if self.clip_len == 1 else f"{self.clip_len} frames"
        return f"{frames} of {list(self.size)}"


def aspect_gap(sizes: ArrayLike, others: ArrayLike) -> np.ndarray:
    """The wider aspect ratio over the narrower, for heights and widths in the last dimension.

    It takes one division of whole numbers, so ties fall alike on every machine.
    """
    sizes = np.asarray(sizes, np.float64)
    others = np.asarray(others, np.float64)
    taller = sizes[..., 0] * others[..., 1]
    wider = sizes[..., 1] * others[..., 0]
    return np.asarray(np.maximum(taller, wider) / np.minimum(taller, wider))


def joined(
    shapes: Sequence[BucketShape],
    samples: Sequence[int],
    batch_sizes: Sequence[int],
    *,
    pads_clips: bool,
) -> list[tuple[int, ...]]:
    """Groups of buckets, each led by the one whose shape it has.

    The emptiest bucket joins its neighbour, until each fills a batch or has none to join. Clips
    never join a bucket of one frame, where they would lose their motion. They join a longer bucket
    only if `pads_clips`, and only after every other join, which may have filled their own.
    """
    groups: dict[int, tuple[int, ...]] = {bucket: (bucket,) for bucket in range(len(shapes))}
    counts = {bucket: int(count) for bucket, count in enumerate(samples) if count}

    def hosts(bucket: int, may_be_longer: bool) -> list[int]:
        length = shapes[bucket].clip_len
        longest = math.inf if may_be_longer else length
        others = (other for other in counts if other != bucket)
        return [other for other in others if min(length, 2) <= shapes[other].clip_len <= longest]

    while True:
        too_small = [bucket for bucket in counts if counts[bucket] < batch_sizes[bucket]]
        too_small.sort(key=lambda bucket: (counts[bucket] / batch_sizes[bucket], -bucket))
        unpadded = (bucket for bucket in too_small if hosts(bucket, may_be_longer=False))
        padded = (bucket for bucket in too_small if hosts(bucket, may_be_longer=pads_clips))
        small = next(itertools.chain(unpadded, padded), None)
        if small is None:
            return list(groups.values())
        neighbour = _neighbour(shapes, small, hosts(small, may_be_longer=pads_clips))
        counts[neighbour] += counts.pop(small)
        groups[neighbour] += groups.pop(small)


def _neighbour(shapes: Sequence[BucketShape], bucket: int, others: list[int]) -> int:
    """By the rule for videos: a length that the bucket fills, then the nearest aspect ratio."""
    shape = shapes[bucket]

    def distance(number: int) -> tuple[float, ...]:
        other = shapes[number]
        padding = max(other.clip_len - shape.clip_len, 0)
        gap = float(aspect_gap(shape.size, other.size))
        return padding, gap, -other.clip_len, abs(other.area - shape.area)

    return min(others, key=distance)


def apportioned(steps: int, shares: Sequence[float], bits: np.ndarray) -> list[int]:
    """So many steps in all. Each count is rounded up or down at random, and is right on average."""
    ends = np.cumsum(shares) / (sum(shares) or 1) * steps
    edges = np.minimum(np.floor(ends + unit(bits)), steps).astype(np.int64)
    edges[ends == ends[-1]] = steps
    return list(np.diff(edges, prepend=0).tolist())


class _StepWindow(NamedTuple):
    first_step: int
    #: The steps that each bucket has had before it.
    before: list[int]
    buckets: list[int]


class BucketSchedule:
    """Deals a run of steps among buckets, each of which gives its own batches in order.

    With `bits`, each bucket's steps are spread evenly over the run. Without, one bucket comes after
    another. Any step is found in a time that depends only on the number of buckets.
    """

    def __init__(self, steps: Sequence[int], bits: np.ndarray | None) -> None:
        self._steps = list(steps)
        self._bits = bits
        self.steps = sum(steps)
        self._window: _StepWindow | None = None

    def at(self, step: int) -> tuple[int, int]:
        """The bucket of a step, and how many steps that bucket has had before."""
        window = self._window_of(step)
        within = step - window.first_step
        bucket = window.buckets[within]
        return bucket, window.before[bucket] + window.buckets[:within].count(bucket)

    def before(self, step: int) -> list[int]:
        """How many steps each bucket has had before a step."""
        window = self._window_of(step)
        taken = window.buckets[: step - window.first_step]
        return [count + taken.count(bucket) for bucket, count in enumerate(window.before)]

    def _window_of(self, step: int) -> _StepWindow:
        first_step = step - step % _WINDOW_STEPS
        window = self._window
        if window is None or window.first_step != first_step:
            before = self._dealt(first_step)
            counts = np.subtract(self._dealt(first_step + _WINDOW_STEPS), before)
            buckets = np.repeat(np.arange(len(counts)), counts)
            if self._bits is not None:
                keys = mix(self._bits, first_step, np.arange(len(buckets)))
                buckets = buckets[np.argsort(keys, kind="stable")]
            window = self._window = _StepWindow(first_step, before, buckets.tolist())
        return window

    def _dealt(self, steps: int) -> list[int]:
        """Each bucket takes its share of what the earlier ones left, so no count ever falls."""
        remaining = list(itertools.accumulate(reversed(self._steps)))[::-1]
        if self._bits is not None:
            keys = mix(self._bits, np.arange(len(remaining)))
            phases = below(keys, np.maximum(remaining, 1)).tolist()
        left = min(steps, self.steps)
        counts = []
        for bucket, length in enumerate(self._steps):
            if self._bits is None or not length:
                count = min(left, length)
            else:
                count = (left * length + phases[bucket]) // remaining[bucket]
            counts.append(count)
            left -= count
        return counts
