"""Which source fills each slot of each step. It needs no store, no file and no Ray.

Samples are dealt by their deadlines, step after step. Rounding each share alone is not monotonic,
and nested rounding can stray by more than a sample. So a state carries the counts, and `seek`
replays them in a compiled loop.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NotRequired, Protocol, TypedDict

import numpy as np

from raydata.core.arrays import ranges
from raydata.core.errors import ConfigError
from raydata.core.order.hashing import unit
from raydata.core.order.positions import EpochSpec, Stream
from raydata.core.store.lineage import Identity

_REMEMBERED = 16
#: Counts are found by dealing every step in between.
_MAX_REPLAYED_STEPS = 10**9


class Schedule(TypedDict):
    #: Steps over all epochs, from 0, and the shares at each. They sum to 1.
    ticks: list[int]
    shares: list[list[float]]
    ramp: bool


class Era(TypedDict):
    """A schedule that holds from a tick on. A change of weights on resuming starts a new one."""

    tick: int
    #: The samples that each source has given before it.
    counts: list[int]
    schedule: Schedule


class MixPlace(TypedDict):
    """A mix's part of a loader's state."""

    eras: list[Era]
    tick: int
    counts: list[int]
    #: The rest is there once the mix has gone on over other data. Ticks then count as if all
    #: epochs had been as long as they are now, and `lag` more steps were really taken.
    lag: NotRequired[int]
    #: The fields of each source's `PassStart`, and the versions that those name.
    passes: NotRequired[dict[str, list[Any]]]
    earlier: NotRequired[list[Identity]]


def start_of(schedule: Schedule, buckets: int = 1) -> MixPlace:
    counts = [0] * len(schedule["shares"][0]) * buckets
    return {
        "eras": [{"tick": 0, "counts": counts, "schedule": schedule}],
        "tick": 0,
        "counts": counts,
    }


def delayed(schedule: Schedule, lag: int) -> Schedule:
    """In the ticks of a place that has this `lag`."""
    return schedule | {"ticks": [tick - lag for tick in schedule["ticks"]]}


def under(place: MixPlace, schedule: Schedule) -> MixPlace:
    """The same place, from which `schedule` holds."""
    schedule = delayed(schedule, place.get("lag", 0))
    if place["eras"][-1]["schedule"] == schedule:
        return place
    earlier = [era for era in place["eras"] if era["tick"] < place["tick"]]
    era = Era(tick=place["tick"], counts=place["counts"], schedule=schedule)
    return place | {"eras": [*earlier, era]}


@dataclasses.dataclass(frozen=True)
class Slots:
    """For each slot of a step."""

    sources: np.ndarray
    #: How many samples its source has given before it, over all epochs.
    ordinals: np.ndarray


class Dealer(Protocol):
    """What says which source fills each slot."""

    @property
    def start(self) -> MixPlace: ...

    def slots(self, epoch: int, step: int) -> Slots: ...


class Blend:
    def __init__(self, place: MixPlace, spec: EpochSpec, epoch_samples: int) -> None:
        self.start = place
        self._eras = place["eras"]
        self._spec = spec
        self._steps = max(spec.steps(epoch_samples), 1)
        self._epoch_samples = min(epoch_samples, self._steps * spec.global_batch_size)
        self._curves = [self._curves_of(era["schedule"]) for era in self._eras]
        self._fixed = {start["tick"]: np.array(start["counts"]) for start in (*self._eras, place)}
        self._recent: OrderedDict[int, np.ndarray] = OrderedDict()

    def tick(self, epoch: int, step: int) -> int:
        return epoch * self._steps + step

    def place(self, epoch: int, step: int) -> MixPlace:
        tick = self.tick(epoch, step)
        return self.start | {"tick": tick, "counts": self.counts(tick).tolist()}

    def samples_before(self, tick: int) -> int:
        epoch, step = divmod(tick, self._steps)
        return epoch * self._epoch_samples + step * self._spec.global_batch_size

    def _curves_of(self, schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([*map(self.samples_before, schedule["ticks"])], np.float64)
        weights = np.array(schedule["shares"])
        spans = np.diff(starts)[:, None]
        slopes = np.zeros_like(weights)
        sums = np.zeros_like(weights)
        if schedule["ramp"]:
            slopes[:-1] = np.diff(weights, axis=0) / spans
        sums[1:] = np.cumsum((weights[:-1] + slopes[:-1] * spans / 2) * spans, axis=0)
        return starts, np.stack([sums, weights, slopes], axis=1)

    def counts(self, tick: int) -> np.ndarray:
        """The samples that each source has given before a tick."""
        from raydata.kinds.mixing import kernels

        known = self._fixed | self._recent
        since = max(known_tick for known_tick in known if known_tick <= tick)
        counts = known[since].copy()
        if tick - since > _MAX_REPLAYED_STEPS:
            raise ConfigError(
                f"That place is {tick - since:,} steps ahead, and a mix can skip at most "
                f"{_MAX_REPLAYED_STEPS:,}. Resume from a state, or lower `epoch_samples`."
            )
        if since < tick:
            number = max(index for index, era in enumerate(self._eras) if era["tick"] <= since)
            era = self._eras[number]
            curves = self._curves[number]
            samples = float(self.samples_before(era["tick"]))
            offsets = era["counts"] - kernels.integral(*curves, samples)
            self._deal(counts, offsets, curves, (since, tick))
        self._recent[tick] = counts
        self._recent.move_to_end(tick)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        return counts

    def _deal(
        self,
        counts: np.ndarray,
        offsets: np.ndarray,
        curves: tuple[np.ndarray, np.ndarray],
        ticks: tuple[int, int],
    ) -> None:
        from raydata.kinds.mixing import kernels

        sizes = self._spec.global_batch_size, self._steps, self._epoch_samples
        kernels.advance(counts, offsets, *curves, ticks, sizes)

    def slots(self, epoch: int, step: int) -> Slots:
        """Each source's samples lie evenly over the batch, so that every rank gets the blend."""
        tick = self.tick(epoch, step)
        before = self.counts(tick)
        taken = self.counts(tick + 1) - before
        sources = np.repeat(np.arange(len(taken)), taken)
        within = ranges(np.zeros_like(taken), taken)
        phases = unit(self._spec.bits(Stream.ORDER, epoch, step, np.arange(len(taken))))
        order = np.argsort((within + phases[sources]) / taken[sources], kind="stable")
        return Slots(sources=sources[order], ordinals=(before[sources] + within)[order])


def shares(weights: Sequence[float]) -> list[float]:
    total = sum(map(Fraction, weights))
    return [float(Fraction(weight) / total) for weight in weights]
