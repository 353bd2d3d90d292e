"""Statistics of the training steps, and the scaling that follows from them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from raydata.kinds.episodes.catalog import Statistics
from raydata.kinds.episodes.chain import Scaler
from raydata.kinds.episodes.config import Scaling
from raydata.records.value_checks import float32_centre

#: Quantiles are of evenly spaced steps, with at most this many values for a key.
_VALUES_FOR_QUANTILES = 20_000_000
#: `quantile` takes no training value farther from 0.
QUANTILE_BOUND = 10
#: Smaller changes are a simulator's or a sensor's noise, in any unit that robots use.
_NOISE = 1e-4
#: The two statistics that each scaling follows from.
NEEDED = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantile": ("q01", "q99")}


class Moments:
    """Gathers the statistics of the finite values in some `steps`."""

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
    moments = {key: Moments(shape, steps) for key, shape in shapes.items()}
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


def scaler_of(statistics: Statistics, scaling: Scaling) -> Scaler:
    """A constant dimension is only moved to 0."""
    values_of = {name: np.array(values) for name, values in statistics.items()}
    offset, scale = (values_of[name] for name in NEEDED[scaling])
    if scaling != "mean_std":
        low, high = offset, scale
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
    return Scaler(offset, np.where(scale <= noise, 1.0, scale), needs_float64=is_blurred)


def centring(statistics: Statistics) -> Scaler | None:
    """For values that become float32 without being normalised."""
    centre = fitted_centre(statistics)
    return None if centre is None else Scaler(centre, np.ones_like(centre), needs_float64=True)
