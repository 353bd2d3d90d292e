"""Matches the statistics that come with the config, such as a pretrained policy's, to the keys.

What they describe follows from their names and shapes, or from `statistics_after`. It is never
guessed from their numbers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from raydata.core.errors import ConfigError, suggest
from raydata.kinds.episodes.catalog import Feature, Statistics
from raydata.kinds.episodes.chain import Part, SampleField, joined
from raydata.kinds.episodes.config import STATISTICS
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.resolving import RATE_TOLERANCE, require_keys
from raydata.kinds.episodes.statistics import NEEDED

#: What openpi calls the actions.
_OPENPI_ACTIONS = "actions"
_OR_FIT = "Otherwise remove that key's `statistics`, so that they are fitted."


class StatisticsMatcher:
    """`stored` has the dataset's features, under its own names."""

    def __init__(self, layout: SampleLayout, stored: Mapping[str, Feature]) -> None:
        self._layout = layout
        self._stored = stored
        self._entries = layout.config.statistics
        after = layout.config.statistics_after
        self._after_rename = self._keys_called(after.rename, "statistics_after.rename")
        self._after_relative = self._keys_called(after.relative, "statistics_after.relative")
        #: For a key after `rename`, the name of an entry that may be its own.
        self._names: dict[str, str] = {}
        for name in self._entries:
            if self._names.setdefault(self._key_of_entry(name), name) != name:
                raise ConfigError("`statistics` has one key under two names. Keep one.")

    def _keys_called(self, names: Sequence[str], option: str) -> list[str]:
        keys = list(map(self._layout.resolved.key_called, names))
        require_keys(keys, self._layout.features, option)
        return keys

    def _key_of_entry(self, name: str) -> str:
        layout = self._layout
        if name in layout.features:
            return name
        key = layout.resolved.key_called(name)
        if name == _OPENPI_ACTIONS:
            key = layout.action_key or name
        return name if self._fits_dataset(name) and key not in self._after_rename else key

    def _fits_dataset(self, name: str) -> bool:
        """Whether an entry has the shape of the dataset's key. LeRobot lists a scalar's too."""
        if name not in self._entries or name not in self._stored:
            return False
        shape = tuple(self._stored[name]["shape"])
        return np.shape(next(iter(self._entries[name].values()))) in (shape, shape or (1,))

    def by_key(self) -> dict[str, Statistics]:
        """For the normalised keys that have an entry, in the shape that fitted ones have."""
        layout = self._layout
        matched = {}
        for key in layout.scalings:
            field = layout.by_key[key]
            if entry := self._entry_for(field):
                _require_names(key, entry, layout.scalings[key])
                arrays = _shaped(field, entry)
                has_rows = next(iter(arrays.values())).ndim > len(field.joined_shape)
                self._check_relative(field, has_rows)
                self._check_rate(field)
                matched[key] = _for_each_offset(field, arrays)
        known = {*layout.features, *self._stored}
        strangers = [name for key, name in self._names.items() if key not in known]
        unmatched = [key for key in layout.scalings if key not in matched]
        if strangers and unmatched:
            raise ConfigError(
                f"`statistics` has {strangers[0]!r}, which is no key, and nothing for "
                f"{unmatched[0]!r}, which is normalised. List only the given keys in `normalize`, "
                f"or make the names agree, here or in `rename`; {suggest(strangers[0], unmatched)}"
            )
        return matched

    def _entry_for(self, field: SampleField) -> Mapping[str, Any] | None:
        """That of its own name, or those of the dataset's keys that it is made of."""
        key = field.key
        has_parts = all(self._fits_dataset(part.key) for part in field.parts)
        if key in self._names:
            is_of_replaced_key = self._is_of_replaced_key(field)
            if not (is_of_replaced_key and has_parts):
                return self._entries[self._names[key]]
        if key in self._after_rename:
            raise ConfigError(
                f"`statistics_after.rename` has {key!r}, and `statistics` has no entry of that "
                "name. Add one, or remove the key there."
            )
        if has_parts:
            return _renamed(field.parts, self._entries)
        replaced = {part.key for part in field.parts} - self._layout.features.keys()
        if replaced & self._names.keys():
            needed = dict.fromkeys(f"{part.key!r} {list(part.shape)}" for part in field.parts)
            raise ConfigError(
                f"`statistics` has only some of what {key!r} is made of, or other shapes. Give "
                f"{', '.join(needed)}, or {key!r} itself."
            )
        return None

    def _is_of_replaced_key(self, field: SampleField) -> bool:
        """Whether the entry of its name is of a key of the dataset that `rename` has replaced."""
        key = field.key
        if key in self._after_rename or key not in self._stored:
            return False
        shape = tuple(self._stored[key]["shape"])
        if shape != field.joined_shape:
            return self._fits_dataset(key)
        dimensions = [(part.key, dim) for part in field.parts for dim in part.taken]
        if dimensions == [(key, dim) for dim in range(math.prod(shape))]:
            return False
        raise ConfigError(
            f"`statistics` of {self._names[key]!r} may describe the dataset's key {key!r}, or the "
            "one that `rename` makes. For the latter, set "
            f"`statistics_after: {{rename: [{key}]}}`. For the dataset's, as in its `stats.json`, "
            f"keep the entry under {key!r} and give the new key another name in `rename`."
        )

    def _scales_any(self, key: str, dims: Sequence[int]) -> bool:
        return any(dim in self._layout.resolved.scaled_dims.get(key, dims) for dim in dims)

    def _scales_relative(self, field: SampleField) -> bool:
        return field.reference is not None and self._scales_any(field.key, field.reference.dims)

    def _check_relative(self, field: SampleField, has_rows: bool) -> None:
        key = field.key
        is_stated = key in self._after_relative
        if field.reference is None:
            if is_stated:
                raise ConfigError(
                    f"`statistics_after` says that the statistics of {key!r} are of relative "
                    f"values, and the key is not in `relative`. Add it there. {_OR_FIT}"
                )
        elif self._scales_relative(field) and not (is_stated or has_rows):
            raise ConfigError(
                f"{key!r} is `relative`, and its `statistics` may be of absolute values, as those "
                "of a dataset usually are. If they are of relative ones, as openpi's are after "
                f"`DeltaActions`, set `statistics_after: {{relative: [{key}]}}`. {_OR_FIT}"
            )

    def _check_rate(self, field: SampleField) -> None:
        """Sums and relative values both grow with the time between steps."""
        scales_deltas = self._scales_any(field.key, field.delta_dims)
        if not (scales_deltas or self._scales_relative(field)):
            return
        rate = self._layout.rate
        stated = self._layout.config.statistics_after.rate
        if stated is None and scales_deltas and field.stride > 1:
            raise ConfigError(
                f"`rate` sums the `deltas` of {field.key!r}, and its `statistics` may be of single "
                "steps, as those of a dataset usually are. If they are of the sums, set "
                f"`statistics_after: {{rate: {rate:.4g}}}`. {_OR_FIT}"
            )
        if stated and not math.isclose(stated, rate or 0, rel_tol=RATE_TOLERANCE):
            remedy = f"`rate: {stated:g}`" if rate else "`fps`"
            raise ConfigError(
                f"`statistics_after` says that the statistics of {field.key!r} were fitted at "
                f"{stated:g} steps in a second, and the samples have another rate, or none. Set "
                f"{remedy}. {_OR_FIT}"
            )


def _shaped(field: SampleField, entry: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """In the shape of one step, or with a row for each of several offsets."""
    step_shape = field.joined_shape
    arrays = {name: np.array(values) for name, values in entry.items()}
    if len(step_shape) <= 1:
        arrays = _without_padding(arrays, math.prod(step_shape))
    shape = next(iter(arrays.values())).shape
    if not step_shape and shape[-1:] == (1,):
        shape = shape[:-1]
    if shape == (1, *step_shape):
        shape = step_shape
    allowed = dict.fromkeys([step_shape, field.statistics_shape])
    if shape not in allowed:
        raise ConfigError(
            f"`statistics` of {field.key!r} has the shape {list(shape)}, and needs "
            f"{' or '.join(str(list(needed)) for needed in allowed)}. Give those of this robot and "
            "these offsets, or remove them to fit them."
        )
    return {name: values.reshape(shape) for name, values in arrays.items()}


def _for_each_offset(field: SampleField, arrays: Mapping[str, np.ndarray]) -> Statistics:
    shape = field.statistics_shape
    lists = {name: np.broadcast_to(values, shape).tolist() for name, values in arrays.items()}
    return cast(Statistics, lists)


def _require_names(key: str, statistics: Mapping[str, Any], scaling: str) -> None:
    if absent := [name for name in NEEDED[scaling] if name not in statistics]:
        raise ConfigError(
            f"`statistics` of {key!r} has no {absent[0]}, which `{scaling}` needs. Add it, or "
            "choose another `normalize`."
        )


def _renamed(parts: Sequence[Part], entries: Mapping[str, Any]) -> dict[str, Any]:
    """Statistics of the dataset's keys, sliced and joined as their values are."""

    def of_name(name: str) -> np.ndarray:
        raw = {part.key: np.reshape(entries[part.key][name], part.shape) for part in parts}
        return joined(parts, raw)

    shared = (name for name in STATISTICS if all(name in entries[part.key] for part in parts))
    return {name: of_name(name) for name in shared}


def _without_padding(arrays: dict[str, np.ndarray], width: int) -> dict[str, np.ndarray]:
    """openpi may fit after padding, which gives further dimensions of zeros."""
    if any(values.ndim == 0 or values[..., width:].any() for values in arrays.values()):
        return arrays
    return {name: values[..., :width] for name, values in arrays.items()}
