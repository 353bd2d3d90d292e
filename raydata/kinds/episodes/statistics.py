"""Statistics of the training steps, and the scaling that follows from them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata.kinds.episodes.catalog import Statistics
from raydata.kinds.episodes.config import Scaling

#: Quantiles are of evenly spaced steps, with at most this many values for a key.
_VALUES_FOR_QUANTILES = 20_000_000


class _Moments:
    def __init__(self, shape: list[int], steps: int) -> None:
        self.count = np.zeros(shape)
        self._mean = np.zeros(shape)
        self._squares = np.zeros(shape)
        self._min = np.full(shape, np.inf)
        self._max = np.full(shape, -np.inf)
        self._stride = math.ceil(steps * max(math.prod(shape), 1) / _VALUES_FOR_QUANTILES)
        self._seen = 0
        self._sample: list[np.ndarray] = []

    def add(self, stored: np.ndarray) -> None:
        finite = np.isfinite(stored)
        values = np.where(finite, stored, np.nan).astype(np.float64)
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
        }


def fit(
    episodes: Iterable[Mapping[str, np.ndarray]], shapes: dict[str, list[int]], steps: int
) -> tuple[dict[str, Statistics], list[str]]:
    """For the keys of `shapes`, and those of them that have values which are not finite."""
    moments = {key: _Moments(shape, steps) for key, shape in shapes.items()}
    for episode in episodes:
        for key, of_key in moments.items():
            of_key.add(episode[key])
    flawed = [key for key, of_key in moments.items() if (of_key.count < steps).any()]
    return {key: of_key.result() for key, of_key in moments.items()}, flawed


class Scaler(NamedTuple):
    """`(value - offset) / scale`. A constant dimension is only moved to 0."""

    offset: np.ndarray
    scale: np.ndarray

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
        # Less than float32 can tell from the value itself is noise.
        constant = scale <= np.maximum(1e-7 * np.abs(offset), 1e-12)
        return cls(offset, np.where(constant, 1.0, scale))

    def apply(self, values: Any) -> Any:
        offset, scale = self._like(values)
        scaled = (values - offset) / scale
        return scaled.astype(np.float32) if isinstance(scaled, np.ndarray | np.generic) else scaled

    def undo(self, values: Any) -> Any:
        offset, scale = self._like(values)
        return values * scale + offset

    def _like(self, values: Any) -> tuple[Any, Any]:
        if hasattr(values, "new_tensor"):
            like = values if values.is_floating_point() and values.itemsize >= 4 else values.float()
            return like.new_tensor(self.offset), like.new_tensor(self.scale)
        return self.offset, self.scale
