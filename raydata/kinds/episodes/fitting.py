"""The statistics of a store's keys after the chain's earlier steps: fitted, given or shared."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.order.hashing import digest
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, Statistics
from raydata.kinds.episodes.chain import Part, SampleField, Scaler
from raydata.kinds.episodes.given_statistics import StatisticsMatcher
from raydata.kinds.episodes.keys import NEXT_OBSERVATION
from raydata.kinds.episodes.layout import SampleLayout, bytes_of
from raydata.kinds.episodes.resolving import is_float
from raydata.kinds.episodes.statistics import Moments, centring, scaler_of
from raydata.kinds.episodes.steps import StepBlock

_BLOCK_BYTES = 1 << 20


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
        self.from_config = StatisticsMatcher(layout, self._stored_features).by_key()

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
        if statistics := self.from_config.get(key) or self.fits.get(self.recipe(key)):
            return statistics
        field = self._layout.by_key[key]
        is_as_stored = field.parts[0].dims is None and not is_changed_in_time(field)
        if is_as_stored and not self._layout.config.skip_idle:
            return self._of_dataset.get(field.parts[0].key)
        return None

    def lacking(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self.stored(key) is None]

    def fit(self, keys: Sequence[str], train: EpisodeCatalog) -> dict[str, Statistics]:
        """Return entries for `fits`."""
        return {self.recipe(key): _fit(self._described(key), train) for key in keys}

    def require_used(self) -> None:
        if self._layout.config.statistics and not self.from_config:
            raise ConfigError("`statistics` has no key that is normalised. Set `normalize` too.")

    def scaler(self, key: str) -> Scaler | None:
        layout = self._layout
        statistics = self.stored(key) if key in self.scaled else None
        if key not in layout.scalings:
            return centring(statistics) if statistics else None
        if statistics is None:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        scaler = scaler_of(statistics, layout.scalings[key])
        if key not in layout.resolved.scaled_dims:
            return scaler
        is_scaled = np.zeros(scaler.scale.shape[-1], bool)
        is_scaled[list(layout.resolved.scaled_dims[key])] = True
        offset = np.where(is_scaled, scaler.offset, 0)
        return scaler._replace(offset=offset, scale=np.where(is_scaled, scaler.scale, 1))


def _fit(field: SampleField, train: EpisodeCatalog) -> Statistics:
    """Over all samples, without the steps that are padding."""
    moments = Moments(list(field.statistics_shape), int(train.starts[-1]))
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
