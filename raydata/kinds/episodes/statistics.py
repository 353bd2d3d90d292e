"""Statistics of the training steps, and the scaling that follows from them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata.kinds.episodes.catalog import Statistics
from raydata.kinds.episodes.config import Scaling
from raydata.records.value_checks import float32_centre

#: Quantiles are of evenly spaced steps, with at most this many values for a key.
_VALUES_FOR_QUANTILES = 20_000_000
#: `quantile` takes no training value farther from 0.
QUANTILE_BOUND = 10
#: Smaller changes are a simulator's or a sensor's noise, in any unit that robots use.
_NOISE = 1e-4
NAMES = ("mean", "std", "min", "max", "q01", "q99")


class _Moments:
    def __init__(self, shape: list[int], steps: int) -> None:
        self.count = np.zeros(shape)
        self._mean = np.zeros(shape)
        self._squares = np.zeros(shape)
        self._min = np.full(shape, np.inf)
        self._max = np.full(shape, -np.inf)
        self._stride = math.ceil(steps * max(math.prod(shape), 1) / _VALUES_FOR_QUANTILES)
        self._seen = 0
        self._exceeds_float32 = False
        self._sample: list[np.ndarray] = []

    def add(self, stored: np.ndarray) -> None:
        finite = np.isfinite(stored)
        values = np.where(finite, stored, np.nan).astype(np.float64)
        if not np.can_cast(stored.dtype, np.float32):
            with np.errstate(over="ignore"):
                self._exceeds_float32 |= bool(
                    (finite & (values.astype(np.float32) != values)).any()
                )
        count = finite.sum(axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        # Chan's update, which does not cancel as a sum of squares would.
        total = np.maximum(self.count + count, 1)
        shift = mean - self._mean
        self._squares += (
            np.nansum((values - mean) ** 2, axis=0) + shift**2 * self.count * count / total
        )
        self._mean += shift * count / total
        self.count += count
        self._min = np.fmin(self._min, np.fmin.reduce(values, axis=0))
        self._max = np.fmax(self._max, np.fmax.reduce(values, axis=0))
        self._sample.append(values[-self._seen % self._stride :: self._stride].copy())
        self._seen += len(values)

    def result(self) -> Statistics:
        sample = np.concatenate(self._sample)
        sample = np.where(np.isnan(sample).all(axis=0), self._mean, sample)
        low, high = np.nanquantile(sample, [0.01, 0.99], axis=0)
        return {
            "mean": self._mean.tolist(),
            "std": np.sqrt(self._squares / np.maximum(self.count, 1)).tolist(),
            "min": np.where(self.count, self._min, 0).tolist(),
            "max": np.where(self.count, self._max, 0).tolist(),
            "q01": low.tolist(),
            "q99": high.tolist(),
            "exceeds_float32": self._exceeds_float32,
        }


def fit(
    episodes: Iterable[Mapping[str, np.ndarray]], shapes: dict[str, list[int]], steps: int
) -> dict[str, Statistics]:
    """For the keys of `shapes`."""
    moments = {key: _Moments(shape, steps) for key, shape in shapes.items()}
    for episode in episodes:
        for key, of_key in moments.items():
            of_key.add(episode[key])
    return {key: of_key.result() for key, of_key in moments.items()}


def centre_of(mean: Any, spread: Any) -> np.ndarray:
    """What to subtract from each dimension so that float32 keeps its changes. Mostly it is 0."""
    is_blurred = float32_centre(mean, spread) != 0
    is_coarse = np.abs(mean) * np.finfo(np.float32).eps > _NOISE
    return np.where(is_blurred & is_coarse & np.greater(spread, _NOISE), np.round(mean), 0)


def fitted_centre(statistics: Statistics) -> np.ndarray | None:
    """None if float32 blurs no dimension."""
    if not statistics.get("exceeds_float32"):
        return None
    centre = centre_of(statistics["mean"], statistics["std"])
    return centre if centre.any() else None


class Scaler(NamedTuple):
    """`(value - offset) / scale`. A constant dimension is only moved to 0."""

    offset: np.ndarray
    scale: np.ndarray
    #: Whether float32 would blur the values in their own units.
    needs_float64: bool = False

    @classmethod
    def of(cls, statistics: Statistics, scaling: Scaling) -> "Scaler":
        values_of = {name: np.array(values) for name, values in statistics.items()}
        if scaling == "mean_std":
            offset = values_of["mean"]
            scale = values_of["std"]
        else:
            names = ("min", "max") if scaling == "min_max" else ("q01", "q99")
            low = values_of[names[0]]
            high = values_of[names[1]]
            offset = (low + high) / 2
            scale = (high - low) / 2
        if scaling == "quantile" and "exceeds_float32" in statistics:
            # A dimension that is rarely used has only noise between its percentiles.
            reach = np.maximum(values_of["max"] - offset, offset - values_of["min"])
            scale = np.maximum(scale, reach / QUANTILE_BOUND)
        # Less than float32 can tell from the value itself is noise, unless the values are finer.
        noise = np.maximum(1e-7 * np.abs(offset), 1e-12)
        if statistics.get("exceeds_float32"):
            noise = np.minimum(noise, np.maximum(_NOISE, 1e-15 * np.abs(offset)))
        is_blurred = fitted_centre(statistics) is not None
        return cls(offset, np.where(scale <= noise, 1.0, scale), needs_float64=is_blurred)

    @classmethod
    def centring(cls, statistics: Statistics) -> "Scaler | None":
        """For values that become float32 without being normalised."""
        centre = fitted_centre(statistics)
        return None if centre is None else cls(centre, np.ones_like(centre), needs_float64=True)

    def apply(self, values: Any) -> Any:
        values, offset, scale = self._operands(values)
        scaled = (values - offset) / scale
        if isinstance(scaled, np.ndarray | np.generic):
            return scaled.astype(np.float32)
        return scaled.float() if self.needs_float64 else scaled

    def undo(self, values: Any) -> Any:
        values, offset, scale = self._operands(values)
        return values * scale + offset

    def _operands(self, values: Any) -> tuple[Any, Any, Any]:
        if not hasattr(values, "new_tensor"):
            return values, self.offset, self.scale
        if self.needs_float64:
            values = values.double()
        like = values if values.is_floating_point() and values.itemsize >= 4 else values.float()
        return values, like.new_tensor(self.offset), like.new_tensor(self.scale)
