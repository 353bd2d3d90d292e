"""A store of episodes."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raydata.core.errors import ConfigError, StateError, suggest
from raydata.core.loader.rows import first_samples, samples_as_dataset
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure, Pictures, doubling_bins
from raydata.core.store.shards import shards_in
from raydata.kinds.episodes import ingest, splitting
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.chain import Chain, SampleField, Scaler
from raydata.kinds.episodes.config import STATISTICS, EpisodesConfig
from raydata.kinds.episodes.facts import episode_facts, strips_of
from raydata.kinds.episodes.first_fit import refit_dataset_keys
from raydata.kinds.episodes.fitting import KeyStatistics
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.processor import Processor
from raydata.kinds.episodes.readers import modality
from raydata.kinds.episodes.resolving import require_renamed_keys
from raydata.kinds.episodes.source import StepSource, StoredStepSource
from raydata.kinds.episodes.statistics import fitted_centre
from raydata.media import cache
from raydata.media.config import RATE
from raydata.records.curation.store import CuratedStore
from raydata.records.curation.stored import column_tables
from raydata.records.key_patterns import matching_keys

if TYPE_CHECKING:
    import pyarrow as pa
    import ray.data

_STRIPS = 12


def _as_arrays(statistics: Statistics) -> dict[str, np.ndarray]:
    return {name: np.array(values) for name, values in statistics.items() if name in STATISTICS}


class EpisodeStore(CuratedStore[EpisodesConfig, EpisodeContent]):
    """Robot episodes, of which each step is a sample."""

    config_type = EpisodesConfig
    format_version = 2
    unit = "episodes"

    @classmethod
    def build(cls, config: EpisodesConfig, run: Ingestion) -> Built[EpisodeContent]:
        return ingest.build(config, run)

    @classmethod
    def given_splits(cls, config: EpisodesConfig) -> set[str]:
        return splitting.given_splits(config)

    @property
    def features(self) -> dict[str, Feature]:
        """The `dtype` and the `shape` of one step of each key, after `rename`."""
        return dict(self.layout.features)

    @property
    def cameras(self) -> list[str]:
        return list(self.layout.cameras)

    @property
    def fps(self) -> float | None:
        """The dataset's own steps in a second, whatever the `rate`."""
        return self.content["fps"]

    @property
    def statistics(self) -> dict[str, dict[str, np.ndarray]]:
        """The `mean`, `std`, `min`, `max`, `q01` and `q99` in `train`, for each key of floats.

        They describe the values that are normalised, so a `relative` key has a row for each offset.
        """
        by_key = self._statistics_of(self.key_statistics.keys)
        return {key: _as_arrays(of_key) for key, of_key in by_key.items()}

    @functools.cached_property
    def layout(self) -> SampleLayout:
        content = self.content
        config = modality.resolved(self.config, content.get("aliases", {}))
        return SampleLayout(config, content["features"], self.fps, content["names"])

    @functools.cached_property
    def key_statistics(self) -> KeyStatistics:
        return KeyStatistics(self.layout, self.content)

    def _statistics_of(self, keys: Iterable[str]) -> dict[str, Statistics]:
        """Fit those that the ingest has not. They then travel with the store, in its manifest."""
        keys = list(keys)
        statistics = self.key_statistics
        lacking = statistics.lacking(keys)
        if lacking and "train" in self.splits:
            train = EpisodeCatalog(self.shards, self.content, "train")
            if "arrays" not in train.table.column_names:  # an outline
                raise StateError(
                    f"The statistics of {lacking[0]!r} under these options need version "
                    f"{self.version} of {self.uri}, which `--prune` has deleted. Start afresh "
                    "without the state, and `pin` the version that a run is on."
                )
            statistics.fits |= statistics.fit(lacking, train)
            self.content = self.content | {"fits": dict(statistics.fits)}
            self.manifest = self.manifest | {"content": self.content}
        by_key = {key: statistics.stored(key) for key in keys}
        return {key: of_key for key, of_key in by_key.items() if of_key}

    @functools.cached_property
    def chain(self) -> Chain:
        """The steps from the dataset's values to a batch's, with the statistics in force."""
        layout = self.layout

        def scaled(field: SampleField) -> SampleField:
            return dataclasses.replace(field, scaler=self._scaler_of(field.key))

        return Chain(
            fields={name: scaled(field) for name, field in layout.fields.items()},
            action=layout.action and scaled(layout.action),
            action_name=layout.action_name,
            is_nested=self.config.shape_meta is not None,
            rate=layout.rate,
            fit=self.config.fit,
        )

    def _key_called(self, name: str) -> str:
        """A name in a batch comes first, since the values are a batch's or a model's."""
        layout = self.layout
        if self.config.shape_meta and name in layout.named_fields:
            return layout.named_fields[name].key
        key = layout.resolved.key_called(name)
        if key not in layout.features:
            raise ConfigError(f"There is no key {name!r}; {suggest(name, layout.features)}")
        return key

    def scaler(self, key: str) -> Scaler | None:
        """`key` is a name in a batch, or else a key as `rename` gives it."""
        return self._scaler_of(self._key_called(key))

    def _scaler_of(self, key: str) -> Scaler | None:
        if key in self.key_statistics.scaled:
            self._statistics_of([key])
        return self.key_statistics.scaler(key)

    def fitted(self) -> dict[str, Statistics] | None:
        return self._statistics_of(self.key_statistics.scaled) or None

    def with_fitted(self, fitted: dict[str, Statistics] | None) -> Self:
        statistics = self.key_statistics
        fits = {}
        for key in statistics.keys:
            if not fitted or key not in fitted or fitted[key] == statistics.stored(key):
                continue
            shapes = {values.shape for values in _as_arrays(fitted[key]).values()}
            if shapes != {self.layout.by_key[key].statistics_shape}:
                raise StateError(
                    f"{key!r} has another shape than when the run began, so its statistics do not "
                    "fit. Start afresh without the state."
                )
            fits[statistics.recipe(key)] = fitted[key]
        if not fits:
            return self
        content = self.content | {"fits": statistics.fits | fits}
        return type(self)(self.uri, self.manifest | {"content": content}, self.config, self.shards)

    def centre_for_float32(self, key: str) -> np.ndarray | None:
        """What a model must subtract from a batch's key before it casts it, if anything."""
        statistics = self.key_statistics.stored(key) if key in self.key_statistics.keys else None
        centre = fitted_centre(statistics) if statistics and not self._scaler_of(key) else None
        field = self.layout.by_key[key]
        if centre is None or field.width is None:
            return centre
        padded = np.zeros((*centre.shape[:-1], *field.shape))
        padded[..., : field.width] = centre
        return padded

    def processor(self) -> Processor:
        """Return what prepares live observations as the loader does, and restores actions."""
        return Processor.of(self)

    def normalize(self, key: str, values: Any) -> Any:
        """Scale `values` of `key`, an array or a tensor in the dataset's units, as batches are.

        A camera's frames are resized as batches are. For numbers this is only that one step of the
        chain, while `processor()` also renames them, makes them relative and pads them.
        """
        for name, field in self.layout.fields.items():
            if field.is_camera and key in (name, field.key):
                return self.processor().frames(name, values)
        scaler = self._scaler_for(key, values)
        return scaler.apply(values) if scaler else values

    def unnormalize(self, key: str, values: Any) -> Any:
        """Turn scaled `values` of `key` back into the dataset's units, without any padding.

        Use it on a policy's output, as in `data.unnormalize("action", output)`. The values of a
        `relative` key stay relative: `processor().actions` adds the state to them.
        """
        field = self.layout.by_key[self._key_called(key)]
        if field.width is not None and np.shape(values)[-1:] == field.shape:
            values = (values if hasattr(values, "shape") else np.array(values))[..., : field.width]
        scaler = self._scaler_for(key, values)
        return scaler.undo(values) if scaler else values

    def _scaler_for(self, key: str, values: Any) -> Scaler | None:
        scaler = self.scaler(key)
        shape = tuple(np.shape(values))
        if scaler and shape[len(shape) - scaler.scale.ndim :] != scaler.scale.shape:
            raise ConfigError(
                f"{key!r} has the shape {list(scaler.scale.shape)}, and the values have "
                f"{list(shape)}. Give values that end in it."
            )
        return scaler

    def conventions(self) -> dict[str, Any]:
        conventions = self._timing()
        for name, field in self.layout.named_fields.items():
            names = self.content["names"].get(field.parts[0].key)
            if field.parts[0].dims is not None:
                names = self.layout.keys.dimension_names(field.key)
            if names:
                conventions[f"the dimensions of {name!r}"] = names
        return conventions

    def _timing(self) -> dict[str, Any]:
        """How far apart a sample's steps lie: in time, or in steps if the rate is not known."""
        config = self.config
        rate = self.layout.rate
        offsets = {
            name: field.offsets
            for name, field in self.layout.named_fields.items()
            if field.offsets is not None
        }
        has_offsets = bool(config.offsets or config.delta_timestamps)
        if not (has_offsets and any(steps.any() for steps in offsets.values())):
            if not rate:
                return {"the values of `frame_skip`": config.frame_skip}
            return {RATE: round(rate / config.frame_skip, 6)}
        seconds = self.layout.seconds()
        if seconds is None:
            return {f"the offsets of {name!r}": steps.tolist() for name, steps in offsets.items()}
        return {f"the offsets of {name!r}, in seconds,": times for name, times in seconds.items()}

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        if changed.config.skip_idle != self.config.skip_idle:
            raise ConfigError("`skip_idle` cannot change without a new ingest. Set it there.")
        if "augment" in options:
            changed.layout.refuse_flip()
        if "rename" in options:
            require_renamed_keys(changed.layout.config, self.content["features"])
        if self._added_names and options.keys() & {"rename", "shape_meta"}:
            changed.require_free_names()
        if "keys" in options:
            changed.layout.require_matching_keys(self._added_names)
        changed.fitted()  # now, and not in each worker
        if options.keys() & {"statistics", "rename"}:
            changed.key_statistics.require_used()
        if not changed.has_its_cache():
            raise ConfigError(
                f"The store has no {changed.config.cache} cache for these sizes and crops. Pass "
                "cache='none' too, or ingest again."
            )
        return changed

    def has_its_cache(self) -> bool:
        layout = self.layout
        stored = self.content["cache"]
        wanted = layout.cache_shapes() if self.config.cache != "none" else {}
        return all(cache.serves(stored.get(key, []), shape) for key, shape in wanted.items())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A raw cache of cropped frames changes no pixel, so a state goes on without it too."""
        shows_all = self.config.keys and len(self.added_keys) == len(self._added_names)
        if shows_all and not self.layout.is_narrowed:  # then `content_id` covers `keys`
            return self._fingerprint_with(keys=None)
        whole = any(map(cache.keeps_whole_frames, self.content["cache"].values()))
        if self.config.cache == "raw" and not whole:
            return self._fingerprint_with(cache="none")
        stored = self.content["cache"].values()
        return cache.with_codec(super().fingerprint, self.config.cache, stored)

    def _fingerprint_with(self, **options: Any) -> str:
        config = self.config.model_copy(update=options)
        return type(self)(self.uri, self.manifest, config, self.shards).fingerprint

    def outline(self) -> EpisodeContent:
        content = self.content.copy()
        content["catalogs"] = {
            split: EpisodeCatalog(self.shards, self.content, split).put_outline()
            for split in self.splits
        }
        return content

    @property
    def _added_names(self) -> list[str]:
        return list(column_tables(self.shards, self.content))

    @property
    def added_keys(self) -> set[str]:
        """The joined and derived columns that batches have."""
        names = self._added_names
        return matching_keys(self.config.keys or names, names)

    def sample_facts(self, split: str) -> "pa.Table":
        return episode_facts(self.shards, self.content, split)

    def sample_pictures(self, split: str, rows: Sequence[int]) -> list[tuple[str, bytes]]:
        return strips_of(EpisodeCatalog(self.shards, self.content, split), rows)

    def fixed_names(self) -> set[str]:
        layout = self.layout
        keys = {*layout.features, *layout.named_fields}
        masks = {f"{key}{ending}" for key in keys for ending in ("_is_pad", "_dim_mask")}
        return super().fixed_names() | keys | masks | {"frame_index", "obs", "action_mask"}

    def recounted(self) -> Self:
        content = self.content.copy()
        catalogs = {
            split: EpisodeCatalog(self.shards, content, split) for split in content["catalogs"]
        }
        episodes = {split: len(catalog.table) for split, catalog in catalogs.items()}
        if "train" in episodes and episodes["train"] != content["episodes"]["train"]:
            content["statistics"] = refit_dataset_keys(self.shards, content)
            content.pop("fits", None)
        content["episodes"] = episodes
        splits = {split: int(catalog.starts[-1]) for split, catalog in catalogs.items()}
        manifest = self.manifest | {"content": content, "splits": splits}
        store = type(self)(self.uri, manifest, self.config, self.shards)
        store.fitted()
        return store

    def source(self, spec: EpochSpec) -> StepSource:
        config = self.config
        if self._added_names:
            self.layout.require_matching_keys(self._added_names)
        scales = config.cache_size or (config.crops_at_random and spec.is_training)
        shows_frames = any(field.is_camera for field in self.layout.fields.values())
        if not shows_frames or (config.cache == "raw" and not scales):
            return StoredStepSource(self, spec)
        return StepSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """One row for each step, as an unshuffled loader gives them."""
        return samples_as_dataset(self, split)

    def _head(self, split: str, count: int) -> "pa.Table":
        return first_samples(self, split, count)

    def listed_shards(self) -> Iterator[str]:
        for catalog in self.content["catalogs"].values():
            rows = self.shards.table(catalog).to_pylist()
            cameras = (camera for row in rows for camera in row["cameras"])
            pieces = (piece for camera in cameras for piece in camera["cache"] or ())
            yield from {*shards_in(rows), *(piece["shard"] for piece in pieces)}

    def figures(self) -> Iterator[Figure]:
        catalog = EpisodeCatalog(self.shards, self.content, next(iter(self.splits)))
        if self.cameras:
            count = max(_STRIPS // len(self.cameras), 1)
            rows = np.unique(np.linspace(0, len(catalog.table) - 1, count).astype(int))
            caption = "Four frames from the first to the last, uncropped."
            yield Pictures("Episodes", strips_of(catalog, rows.tolist()), caption)
        powers = np.log2(catalog.table["steps"].to_numpy()).astype(int)
        lengths = doubling_bins({1 << power: n for power, n in Counter(powers.tolist()).items()})
        yield Bars("Lengths", lengths, "Episodes of the first split, by their number of steps.")
        tasks = self.report["tasks_by_episodes"]
        if any(tasks):
            yield Bars("Tasks", tasks, "Episodes of each of the commonest tasks.")
        yield from super().figures()
