"""Finds the shapes of a mix's `optional` keys in the sources that have them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, suggest
from raydata.core.loader.tensors import is_tensor
from raydata.core.store.base import AnyStore
from raydata.records.key_patterns import matching_keys
from raydata.records.optional_keys import (
    CONTENT_KEY,
    DIM_MASK,
    IS_PAD,
    OBS,
    PRESENT,
    OptionalKey,
    of_store,
)


def chosen(patterns: tuple[str, ...], names: list[str]) -> list[str]:
    """Those of the names that `optional` lists. A member of `obs` may be written `obs.NAME`."""
    bare = [pattern.removeprefix(f"{OBS}.") for pattern in patterns]
    matches = matching_keys([*patterns, *bare], names)
    return [name for name in names if name in matches]


def _entries(blank: Any) -> dict[str, Any]:
    """What may be optional in a sample: its keys and the members of its `obs`, but no mask."""
    if not isinstance(blank, Mapping):
        return {}
    entries = dict(blank)
    if isinstance(entries.get(OBS), Mapping):
        entries |= entries.pop(OBS)
    return {
        name: value
        for name, value in entries.items()
        if isinstance(name, str) and not name.endswith((IS_PAD, DIM_MASK, PRESENT))
    }


def find_optional(patterns: tuple[str, ...], blanks: Mapping[str, Any]) -> list[OptionalKey]:
    """`blanks` has a sample of each source. A key takes its form from the first that has it."""
    entries = {source: _entries(blank) for source, blank in blanks.items()}
    keys: dict[str, OptionalKey] = {}
    for source, blank in blanks.items():
        for name in chosen(patterns, list(entries[source])):
            if name in keys:
                continue
            value = entries[source][name]
            is_array = not isinstance(value, str | list)
            masks = [name + suffix for suffix in (IS_PAD, DIM_MASK) if name + suffix in blank]
            keys[name] = OptionalKey(
                name=name,
                in_obs=isinstance(blank.get(OBS), Mapping) and name in blank[OBS],
                shape=list(np.shape(value)) if is_array else [],
                dtype=_type_name(name, value),
                masks={mask: list(np.shape(blank[mask])) for mask in masks},
                absent_in=[other for other in blanks if name not in entries[other]],
            )
    return list(keys.values())


def _type_name(name: str, value: Any) -> str:
    if isinstance(value, str | list):
        return "text" if isinstance(value, str) else "list"
    if is_tensor(value) or np.asarray(value).dtype.kind not in "biuf":
        raise ConfigError(
            f"`optional` has {name!r}, which is neither text nor numbers of a type that NumPy has. "
            "Give it such a type, or list it in `drop_keys`."
        )
    return str(np.asarray(value).dtype.name)


def require_fillable(patterns: tuple[str, ...], blanks: Mapping[str, Any]) -> None:
    for source, blank in blanks.items():
        if not isinstance(blank, Mapping):
            raise ConfigError(
                f"`optional` needs samples that are dicts, and those of {source} are not. Remove "
                "it, or have the dataset return dicts."
            )
    names = list(dict.fromkeys(name for blank in blanks.values() for name in _entries(blank)))
    for pattern in patterns:
        if not chosen((pattern,), names):
            raise ConfigError(
                f"`optional` has {pattern!r}, which no source gives; {suggest(pattern, names)}"
            )


def with_optional(store: AnyStore, keys: list[OptionalKey]) -> AnyStore:
    """A source that tells a model and a processor which keys its mix adds."""
    if store.kind not in ("episodes", "video") or of_store(store) == keys:
        return store
    manifest = store.manifest | {"content": {**store.content, CONTENT_KEY: keys}}
    return type(store)(store.uri, manifest, store.config, store.shards)
