"""Deals each step's samples to the sources, earliest deadline first.

A source's target is the integral of its weight over the samples so far. Its next sample may come
once the target has passed its count, and must have come when the target is one more. The weights
themselves meet every such window, so this rule does too: no count strays by a whole sample.
"""

import math

import numpy as np

from raydata.core.jit import kernel

#: A target within this of a whole number is that number.
_ROUNDING = 1e-5


@kernel
def integral(starts: np.ndarray, curves: np.ndarray, samples: float) -> np.ndarray:
    """From `starts[k]` on, `curves[k]` has each source's integral so far, weight, and its slope."""
    piece = np.searchsorted(starts, samples, side="right") - 1
    span = samples - starts[piece]
    totals: np.ndarray = curves[piece, 0] + (curves[piece, 1] + curves[piece, 2] * span / 2) * span
    return totals


@kernel
def _deadline(starts: np.ndarray, curves: np.ndarray, source: int, target: float) -> float:
    """After how many samples the source's integral reaches `target`."""
    piece = 0
    while piece + 1 < len(starts) and curves[piece + 1, 0, source] < target - _ROUNDING:
        piece += 1
    rest = target - curves[piece, 0, source]
    weight = curves[piece, 1, source]
    speeds = weight + math.sqrt(max(weight**2 + 2 * curves[piece, 2, source] * rest, 0.0))
    return float(starts[piece] + 2 * rest / speeds) if speeds > 0 else math.inf


@kernel
def advance(
    counts: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    curves: np.ndarray,
    ticks: tuple[int, int],
    sizes: tuple[int, int, int],
) -> None:
    """Take `counts` from one tick to a later one. A target is the integral plus its offset.

    `sizes` are the samples of a full step, the steps of an epoch, and the samples of an epoch.
    """
    batch, steps, epoch_samples = sizes
    deadlines = np.empty(len(counts))
    for tick in range(ticks[0] + 1, ticks[1] + 1):
        samples = tick // steps * epoch_samples + tick % steps * batch
        targets = integral(starts, curves, samples) + offsets
        for source in range(len(counts)):
            counts[source] = max(counts[source], int(targets[source] + _ROUNDING))
        left = samples - counts.sum()
        if left <= 0:
            counts[np.argmax(counts)] += left  # only rounding could make it negative
            continue
        for source in range(len(counts)):
            deadlines[source] = math.inf
            if counts[source] < targets[source] - _ROUNDING:
                wanted = counts[source] + 1 - offsets[source]
                deadlines[source] = min(_deadline(starts, curves, source, wanted), 1e300)
        for source in np.argsort(deadlines, kind="mergesort")[:left]:
            counts[source] += 1


@kernel
def advance_cells(
    counts: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    curves: np.ndarray,
    ticks: tuple[int, int],
    batch_sizes: np.ndarray,
) -> None:
    """The same for buckets. There is a count for each source in each, and curves run over ticks.

    A step goes to the bucket that is the most steps behind its target.
    """
    width = len(counts) // len(batch_sizes)
    before = integral(starts, curves, float(ticks[0]))
    for tick in range(ticks[0] + 1, ticks[1] + 1):
        after = integral(starts, curves, float(tick))
        rates = after - before
        owed = after + offsets - counts
        before = after
        chosen = 0
        most_behind = -math.inf
        for bucket in range(len(batch_sizes)):
            cells = slice(bucket * width, (bucket + 1) * width)
            behind = owed[cells].sum() / batch_sizes[bucket]
            if behind > most_behind and rates[cells].max() > 0:
                chosen = bucket
                most_behind = behind
        cells = slice(chosen * width, (chosen + 1) * width)
        counts[cells] += _divide(batch_sizes[chosen], owed[cells], rates[cells])


@kernel
def _divide(samples: int, owed: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """A batch among the sources that have a rate: what each is owed, and the rest by rate."""
    drawn = np.flatnonzero(rates > 0)
    wanted = owed[drawn] + (samples - owed[drawn].sum()) * rates[drawn] / rates[drawn].sum()
    taken = np.maximum(wanted, 0).astype(np.int64)
    while taken.sum() < samples:
        taken[np.argmax(wanted - taken)] += 1
    while taken.sum() > samples:
        taken[np.argmax(np.where(taken > 0, taken - wanted, -math.inf))] -= 1
    counts = np.zeros(len(rates), np.int64)
    counts[drawn] = taken
    return counts
