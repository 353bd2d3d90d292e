"""Statistics that come with the config, such as a pretrained policy's."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.config.base import to_location
from raydata.core.errors import RaydataError
from raydata.core.io import storage
from raydata.formats.json_files import parse_json

NAMES = ("mean", "std", "min", "max", "q01", "q99")
#: openpi's `norm_stats.json` has its keys under this one.
_OPENPI = "norm_stats"
#: Below this `_misfit`, centres differ by under a fifth of the spread, and spreads by under 15%.
_HARMLESS_MISFIT = 0.005

#: For each key, some of `NAMES` with their numbers.
GivenStatistics = dict[str, dict[str, Any]]


def read_statistics(value: Any) -> GivenStatistics:
    """The value of `statistics` in a config. A file is read now, so that nothing needs it later."""
    if isinstance(value, str | os.PathLike):
        uri = to_location(value)
        try:
            value = parse_json(storage.read_bytes(uri))
        except (OSError, ValueError, RaydataError) as error:
            raise ValueError(f"{uri} cannot be read as JSON ({error}); name such a file") from error
    if isinstance(value, Mapping):
        value = value.get(_OPENPI, value)
    if not isinstance(value, Mapping):
        raise ValueError("should be a JSON file, or `{KEY: {mean: [...], std: [...]}}`")
    return {str(key): _of_key(key, entry) for key, entry in value.items()}


def _of_key(key: str, entry: Any) -> dict[str, Any]:
    names = [name for name in NAMES if isinstance(entry, Mapping) and entry.get(name) is not None]
    if not names:
        raise ValueError(f"{key!r} has none of {', '.join(NAMES)}; give those that it is scaled by")
    arrays = {}
    for name in names:
        try:
            arrays[name] = np.asarray(entry[name], np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the {name} of {key!r} is no array of numbers; correct it") from error
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"the {name} of {key!r} has a NaN or an infinite value; correct it")
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise ValueError(f"the statistics of {key!r} differ in shape ({shapes}); correct them")
    if (arrays.get("std", np.zeros(1)) < 0).any():
        raise ValueError(f"the std of {key!r} is negative; correct it")
    for low, high in (("min", "max"), ("q01", "q99")):
        if low in arrays and high in arrays and (arrays[low] > arrays[high]).any():
            raise ValueError(f"the {low} of {key!r} is above its {high}; swap them")
    return {name: array.tolist() for name, array in arrays.items()}


class _Distribution(NamedTuple):
    """Where each dimension's values lie, over all offsets."""

    centre: np.ndarray
    spread: np.ndarray


def describes_better(
    statistics: Mapping[str, Any],
    raw: Mapping[str, Any],
    *,
    than: Mapping[str, Any],
    names: Sequence[str],
    dims: Sequence[int],
) -> bool:
    """Whether `statistics` lie nearer to those of the `raw` values `than` to others, in `dims`.

    They need equal neither, since `train` may be any part of what they were fitted on.
    """
    is_known = np.isfinite(np.ravel(raw[names[0]]))
    known_dims = [dim for dim in dims if is_known[dim]]
    if not known_dims:
        return False

    def distribution_of(entry: Mapping[str, Any]) -> _Distribution:
        first, second = (np.reshape(entry[name], (-1, len(is_known))) for name in names)
        centres = first if "std" in names else (first + second) / 2
        spreads = second if "std" in names else (second - first) / 4
        spread = np.sqrt((spreads**2).mean(axis=0) + centres.var(axis=0))
        return _Distribution(centres.mean(axis=0)[known_dims], spread[known_dims])

    described = distribution_of(statistics)
    to_raw = _misfit(described, distribution_of(raw))
    to_others = _misfit(described, distribution_of(than))
    return bool(to_raw.mean() < to_others.mean() and to_others.max() > _HARMLESS_MISFIT)


def _misfit(first: _Distribution, second: _Distribution) -> np.ndarray:
    """The squared Hellinger distance of bell curves. It ends at 1, so no dimension outvotes all."""
    rounding = 1e-6 * (np.abs(first.centre) + np.abs(second.centre)) + 1e-12
    first_spread = first.spread + rounding
    second_spread = second.spread + rounding
    variance = first_spread**2 + second_spread**2
    nearness = np.exp(-((first.centre - second.centre) ** 2) / (4 * variance))
    return 1 - np.sqrt(2 * first_spread * second_spread / variance) * nearness
