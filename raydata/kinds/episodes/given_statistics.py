"""Statistics that come with the config, such as a pretrained policy's."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata.core.config.base import to_location
from raydata.core.errors import RaydataError
from raydata.core.io import storage
from raydata.formats.json_files import parse_json

NAMES = ("mean", "std", "min", "max", "q01", "q99")
#: openpi's `norm_stats.json` has its keys under this one.
_OPENPI = "norm_stats"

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
