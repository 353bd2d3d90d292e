"""Keys that only some sources of a mix have. The others get zeros, and a flag says which."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

if TYPE_CHECKING:
    from raydata.core.store.base import AnyStore

#: Where a source's content has the optional keys of the mix that it is in.
CONTENT_KEY = "optional_keys"
OBS = "obs"
#: What follows a key's name in the names of its flag and its masks.
PRESENT = "_present"
IS_PAD = "_is_pad"
DIM_MASK = "_dim_mask"


class OptionalKey(TypedDict):
    name: str
    #: Whether it is a member of a sample's `obs`.
    in_obs: bool
    #: In one sample.
    shape: list[int]
    #: NumPy's name for it, or `text` or `list`.
    dtype: str
    #: The shape of each mask that comes with it.
    masks: dict[str, list[int]]
    #: The sources that lack it.
    absent_in: list[str]


def of_store(store: "AnyStore") -> list[OptionalKey]:
    """Those of the mix that a store is a source of."""
    return list(store.content.get(CONTENT_KEY, ()))


def fill(sample: Mapping[str, Any], keys: Iterable[OptionalKey]) -> dict[str, Any]:
    """One sample with all of the keys, and with a flag for each."""
    filled = dict(sample)
    for key in keys:
        name = key["name"]
        is_present = name in (filled.get(OBS, {}) if key["in_obs"] else filled)
        filled.setdefault(name + PRESENT, np.bool_(is_present))
        if is_present:
            continue
        if key["in_obs"]:
            filled[OBS] = {**filled.get(OBS, {}), name: _zeros(key)}
        else:
            filled[name] = _zeros(key)
        for mask, shape in key["masks"].items():
            filled[mask] = np.full(shape, mask.endswith(IS_PAD))
    return filled


def _zeros(key: OptionalKey) -> Any:
    if key["dtype"] == "text":
        return ""
    if key["dtype"] == "list":
        return []
    return np.zeros(key["shape"], key["dtype"])
