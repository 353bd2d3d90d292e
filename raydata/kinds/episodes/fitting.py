"""The statistics of a store's keys after the chain's earlier steps: fitted, given or shared."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from raydata.core.errors import ConfigError, suggest
from raydata.core.order.hashing import digest
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, Statistics
from raydata.kinds.episodes.chain import Part, SampleField, Scaler, joined
from raydata.kinds.episodes.given_statistics import GivenStatistics, describes_better
from raydata.kinds.episodes.keys import NEXT_OBSERVATION
from raydata.kinds.episodes.layout import ACTION, SampleLayout, bytes_of
from raydata.kinds.episodes.resolving import is_float
from raydata.kinds.episodes.statistics import NEEDED, Moments, centring, scaler_of
from raydata.kinds.episodes.steps import StepBlock

_BLOCK_BYTES = 1 << 20
#: What openpi calls the actions.
_OPENPI_ACTIONS = "actions"


def is_changed_in_time(field: SampleField) -> bool:
    """Whether its values are others than those of single steps."""
    return field.reference is not None or (bool(field.delta_dims) and field.stride > 1)


class KeyStatistics:
    """Finds the statistics of each key after `rename`.

    Those of the dataset's own keys are in `content["statistics"]`. Any others are in
    `content["fits"]` under a digest of what they describe, so that none outlives its options.
    """

    def __init__(self, layout: SampleLayout, content: EpisodeContent) -> None:
        self._layout = layout
        self._stored_features = content["features"]
        self._of_dataset = content["statistics"]
        self.fits = dict(content.get("fits", {}))
        #: The keys that have statistics, if there is a train split.
        self.keys = [key for key in layout.features if self._has_statistics(key)]
        #: Those of them whose statistics shape batches.
        self.scaled = [
            key for key in self.keys if key in layout.scalings or layout.config.shape_meta
        ]
        #: The keys whose given statistics have an axis of offsets, and so follow the chain.
        self._given_by_offset: set[str] = set()
        self.from_config = self._match_given()

    def _has_statistics(self, key: str) -> bool:
        feature = self._layout.features[key]
        if feature.get("is_depth"):
            return key in self._layout.scalings
        parts = self._layout.keys.parts[key]
        return is_float(feature) or any(part.key in self._of_dataset for part in parts)

    def _described(self, key: str) -> SampleField:
        """The values that a key's statistics describe."""
        field = self._layout.by_key[key]
        return dataclasses.replace(
            field,
            parts=tuple(map(self._as_observed, field.parts)),
            offsets=field.offsets if field.reference else None,
        )

    def _as_observed(self, part: Part) -> Part:
        """An observation is scaled alike as this step's and as the next one of the step before."""
        observed = part.key.replace(NEXT_OBSERVATION, "obs/", 1)
        return part._replace(key=observed) if observed in self._stored_features else part

    def meaning(self, key: str) -> dict[str, Any]:
        """As JSON, what the steps `rate` and `relative` make of a key."""
        field = self._described(key)
        meaning: dict[str, Any] = {"shape": list(field.joined_shape)}
        if field.delta_dims:
            meaning["deltas"] = list(field.delta_dims)
        if field.reference:
            meaning["relative dimensions"] = list(field.reference.dims)
            meaning["offsets"] = None if field.offsets is None else field.offsets.tolist()
        return meaning

    def recipe(self, key: str) -> str:
        field = self._described(key)
        if not is_changed_in_time(field):
            return digest(key, field.parts)
        return digest(key, field.parts, self.meaning(key), field.stride, field.reference)

    def stored(self, key: str) -> Statistics | None:
        """None if they have yet to be fitted."""
        return self.from_config.get(key) or self._fitted(key)

    def _fitted(self, key: str) -> Statistics | None:
        if fitted := self.fits.get(self.recipe(key)):
            return fitted
        field = self._layout.by_key[key]
        is_as_stored = field.parts[0].dims is None and not is_changed_in_time(field)
        if is_as_stored and not self._layout.config.skip_idle:
            return self._of_dataset.get(field.parts[0].key)
        return None

    def lacking(self, keys: Iterable[str]) -> list[str]:
        """Given ones count as lacking where they are compared with fitted ones."""
        by_key = self._layout.by_key
        return [
            key
            for key in keys
            if self._fitted(key) is None
            and (key not in self.from_config or is_changed_in_time(by_key[key]))
        ]

    def fit(self, keys: Sequence[str], train: EpisodeCatalog) -> dict[str, Statistics]:
        """Return entries for `fits`."""
        return {self.recipe(key): _fit(self._described(key), train) for key in keys}

    def shape_of(self, key: str) -> tuple[int, ...]:
        field = self._described(key)
        time = () if field.offsets is None else (len(field.offsets),)
        return (*time, *field.joined_shape)

    def scaler(self, key: str) -> Scaler | None:
        layout = self._layout
        statistics = self.stored(key) if key in self.scaled else None
        if key not in layout.scalings:
            return centring(statistics) if statistics else None
        if statistics is None:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        _require_names(key, statistics, layout.scalings[key])
        scaler = scaler_of(statistics, layout.scalings[key])
        if key not in layout.resolved.scaled_dims:
            return scaler
        is_scaled = np.zeros(scaler.scale.shape[-1], bool)
        is_scaled[list(layout.resolved.scaled_dims[key])] = True
        offset = np.where(is_scaled, scaler.offset, 0)
        return scaler._replace(offset=offset, scale=np.where(is_scaled, scaler.scale, 1))

    def _match_given(self) -> dict[str, Statistics]:
        layout = self._layout
        entries = layout.config.statistics
        by_key = {self._key_of_entry(name): name for name in entries}
        if len(by_key) < len(entries):
            raise ConfigError("`statistics` has one key under two names. Keep one.")
        entries = {key: entries[name] for key, name in by_key.items()}
        matched = {}
        for key in layout.scalings:
            if entry := self._entry_for(key, entries):
                matched[key] = self._shaped(key, entry)
        known = {*layout.features, *self._stored_features}
        strangers = [name for key, name in by_key.items() if key not in known]
        unmatched = [key for key in layout.scalings if key not in matched]
        if strangers and unmatched:
            raise ConfigError(
                f"`statistics` has {strangers[0]!r}, which is no key, and nothing for "
                f"{unmatched[0]!r}, which is normalised. List only the given keys in `normalize`, "
                f"or make the names agree, here or in `rename`; {suggest(strangers[0], unmatched)}"
            )
        return matched

    def _key_of_entry(self, name: str) -> str:
        layout = self._layout
        if name in layout.features or self._fits_dataset(name, layout.config.statistics):
            return name
        return layout.resolved.key_called(ACTION if name == _OPENPI_ACTIONS else name)

    def _fits_dataset(self, key: str, entries: GivenStatistics) -> bool:
        """Whether an entry has the shape of the dataset's key. LeRobot lists a scalar's too."""
        if key not in entries or key not in self._stored_features:
            return False
        shape = tuple(self._stored_features[key]["shape"])
        return np.shape(next(iter(entries[key].values()))) in (shape, shape or (1,))

    def _entry_for(self, key: str, entries: GivenStatistics) -> dict[str, Any] | None:
        """That of its own name, unless the shape shows that it is of the key that was replaced."""
        features = self._layout.features
        parts = self._layout.keys.parts[key]
        is_whole = all(self._fits_dataset(part.key, entries) for part in parts)
        is_of_replaced = (
            self._fits_dataset(key, entries)
            and self._stored_features[key]["shape"] != features[key]["shape"]
        )
        if key in entries and not (is_whole and is_of_replaced):
            return entries[key]
        if is_whole:
            return _renamed(parts, entries)
        if any(part.key in entries and part.key not in features for part in parts):
            needed = ", ".join(dict.fromkeys(f"{part.key!r} {list(part.shape)}" for part in parts))
            raise ConfigError(
                f"`statistics` has only some of what {key!r} is made of, or other shapes. Give "
                f"{needed}, or {key!r} itself."
            )
        return None

    def _shaped(self, key: str, entry: Mapping[str, Any]) -> Statistics:
        _require_names(key, entry, self._layout.scalings[key])
        shape = self.shape_of(key)
        step_shape = self._layout.by_key[key].joined_shape
        arrays = {name: np.array(values) for name, values in entry.items()}
        if len(step_shape) <= 1:
            arrays = _without_padding(arrays, math.prod(step_shape))
        actual = next(iter(arrays.values())).shape
        if not step_shape and actual[-1:] == (1,):
            arrays = {name: values[..., 0] for name, values in arrays.items()}
            actual = actual[:-1]
        if len(actual) > len(step_shape):
            self._given_by_offset.add(key)
        if actual == (1, *step_shape):
            arrays = {name: values[0] for name, values in arrays.items()}
        elif actual not in (shape, step_shape):
            shapes = " or ".join(str(list(each)) for each in dict.fromkeys([step_shape, shape]))
            raise ConfigError(
                f"`statistics` of {key!r} has the shape {list(actual)}, and needs {shapes}. Give "
                "those of this robot and these offsets, or remove them to fit them."
            )
        whole = {name: np.broadcast_to(values, shape).tolist() for name, values in arrays.items()}
        return cast(Statistics, whole)

    def check_given(self) -> None:
        """Refuse statistics that would go unused, or that describe the values before the chain."""
        if self._layout.config.statistics and not self.from_config:
            raise ConfigError("`statistics` has no key that is normalised. Set `normalize` too.")
        self.refuse_given_of_raw_values()

    def refuse_given_of_raw_values(self) -> None:
        layout = self._layout
        for key, configured in self.from_config.items():
            field = layout.by_key[key]
            fitted = self._fitted(key)
            if key in self._given_by_offset or not (is_changed_in_time(field) and fitted):
                continue
            names = NEEDED[layout.scalings[key]]
            raw = self._of_raw_values(field.parts, names)
            changed_dims = {
                "relative": field.reference.dims if field.reference else (),
                "rate": field.delta_dims if field.stride > 1 else (),
            }
            for option, changed in changed_dims.items():
                scaled = layout.resolved.scaled_dims.get(key, changed)
                dims = [dim for dim in changed if dim in scaled]
                if describes_better(configured, raw, than=fitted, names=names, dims=dims):
                    raise ConfigError(
                        f"`statistics` of {key!r} describes the dataset's own values better than "
                        f"those that `{option}` makes of them. Remove that key's, so that they are "
                        "fitted. If they do describe the changed values, say so by an axis of "
                        "offsets, as in `[[0.1, 0.2]]`."
                    )

    def _of_raw_values(self, parts: Sequence[Part], names: Sequence[str]) -> dict[str, Any]:
        """NaN in the dimensions that come from whole numbers, which have no statistics."""
        unknown = {part.key: dict.fromkeys(names, np.full(part.shape, np.nan)) for part in parts}
        return _renamed(parts, {**unknown, **self._of_dataset})


def _fit(field: SampleField, train: EpisodeCatalog) -> Statistics:
    """Over all samples, without the steps that are padding."""
    time = [] if field.offsets is None else [len(field.offsets)]
    moments = Moments([*time, *field.joined_shape], int(train.starts[-1]))
    for block in _blocks(train, max(_BLOCK_BYTES // max(bytes_of(field), 1), 1)):
        values, is_pad = block.read(field)
        values = field.relative(values, block.now(field))
        is_pad = is_pad.reshape(*is_pad.shape, *(1 for _ in field.joined_shape))
        moments.add(np.where(is_pad, np.nan, values))
    statistics = moments.result()
    statistics["count"] = moments.count.tolist()
    return statistics


def _blocks(catalog: EpisodeCatalog, size: int) -> Iterator[StepBlock]:
    total = int(catalog.starts[-1])
    for first in range(0, total, size):
        yield StepBlock(catalog, *catalog.places(np.arange(first, min(first + size, total))))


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

    names = dict.fromkeys(name for pair in NEEDED.values() for name in pair)
    shared = (name for name in names if all(name in entries[part.key] for part in parts))
    return {name: of_name(name) for name in shared}


def _without_padding(arrays: dict[str, np.ndarray], width: int) -> dict[str, np.ndarray]:
    """openpi may fit after padding, which gives further dimensions of zeros."""
    if any(values.ndim == 0 or values[..., width:].any() for values in arrays.values()):
        return arrays
    return {name: values[..., :width] for name, values in arrays.items()}
