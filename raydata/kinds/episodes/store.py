"""A store of episodes."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, ConfigError, StateError, StorageError, suggest
from raydata.core.loader.rows import first_samples, samples_as_dataset
from raydata.core.order.positions import EpochSpec
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import Bars, Figure, Pictures, doubling_bins, jpeg_strip
from raydata.core.store.shards import shards_in
from raydata.kinds.episodes import ingest, splitting
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.layout import SampleField, SampleLayout
from raydata.kinds.episodes.source import StepSource, StoredStepSource
from raydata.kinds.episodes.statistics import NAMES, Scaler, fitted_centre
from raydata.media import cache
from raydata.media.config import RATE

if TYPE_CHECKING:
    import pyarrow as pa
    import ray.data

_STRIPS = 12
_FRAMES = 4
_HEIGHT = 72


class EpisodeStore(Store[EpisodesConfig, EpisodeContent]):
    """Robot episodes, of which each step is a sample."""

    config_type = EpisodesConfig
    format_version = 2

    @classmethod
    def build(cls, config: EpisodesConfig, run: Ingestion) -> Built[EpisodeContent]:
        return ingest.build(config, run)

    @classmethod
    def given_splits(cls, config: EpisodesConfig) -> set[str]:
        return splitting.given_splits(config)

    @property
    def features(self) -> dict[str, Feature]:
        """The `dtype` and the `shape` of one step of each key, as the dataset has them."""
        return dict(self.content["features"])

    @property
    def cameras(self) -> list[str]:
        return list(self.layout.cameras)

    @property
    def fps(self) -> float | None:
        return self.content["fps"]

    @property
    def statistics(self) -> dict[str, dict[str, np.ndarray]]:
        """The `mean`, `std`, `min`, `max`, `q01` and `q99` in `train`, for each key of floats."""
        return {
            key: {name: np.array(values) for name, values in of_key.items() if name in NAMES}
            for key, of_key in self.content["statistics"].items()
        }

    @functools.cached_property
    def layout(self) -> SampleLayout:
        return SampleLayout(self.config, self.content["features"], self.fps)

    def scaler(self, key: str) -> Scaler | None:
        """`key` is the dataset's, or with `shape_meta` also the batch's."""
        named = {name: field.key for name, field in self.layout.fields.items()}
        if self.layout.action_key:
            named["action"] = self.layout.action_key
        dataset_key = key if key in self.content["features"] else named.get(key)
        if dataset_key is None:
            raise ConfigError(f"There is no key {key!r}; {suggest(key, self.content['features'])}")
        if dataset_key not in self.layout.scalings:
            statistics = self.content["statistics"].get(dataset_key)
            return Scaler.centring(statistics) if statistics and self.config.shape_meta else None
        if dataset_key not in self.content["statistics"]:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        return Scaler.of(self.content["statistics"][dataset_key], self.layout.scalings[dataset_key])

    def fitted(self) -> dict[str, Statistics] | None:
        scaled = {
            key: statistics
            for key, statistics in self.content["statistics"].items()
            if key in self.layout.scalings or self.config.shape_meta
        }
        return scaled or None

    def with_fitted(self, fitted: dict[str, Statistics] | None) -> Self:
        if fitted is None or fitted == self.fitted():
            return self
        statistics = dict(self.content["statistics"])
        for key in fitted.keys() & statistics.keys():
            if np.shape(fitted[key]["mean"]) != np.shape(statistics[key]["mean"]):
                raise StateError(
                    f"{key!r} has another shape than when the run began, so its statistics do not "
                    "fit. Start afresh without the state."
                )
            statistics[key] = fitted[key]
        manifest = self.manifest | {"content": self.content | {"statistics": statistics}}
        return type(self)(self.uri, manifest, self.config, self.shards)

    def centre_for_float32(self, key: str) -> np.ndarray | None:
        """What a model must subtract from a batch's key before it casts it, if anything."""
        statistics = self.content["statistics"].get(key)
        return fitted_centre(statistics) if statistics and not self.scaler(key) else None

    def normalize(self, key: str, values: Any) -> Any:
        """Scale `values` of `key`, an array or a tensor in the dataset's units, as batches are."""
        scaler = self._scaler_for(key, values)
        return scaler.apply(values) if scaler else values

    def unnormalize(self, key: str, values: Any) -> Any:
        """Turn scaled `values` of `key` back into the dataset's units.

        Use it on a policy's output, as in `data.unnormalize("action", output)`.
        """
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
        for name, field in self._fields_by_name().items():
            if names := self.content["names"].get(field.key):
                conventions[f"the dimensions of {name!r}"] = names
        return conventions

    def _timing(self) -> dict[str, Any]:
        """How far apart a sample's steps lie: in time, or in steps if the rate is not known."""
        offsets = {
            name: field.offsets
            for name, field in self._fields_by_name().items()
            if field.offsets is not None
        }
        if self.config.shape_meta or not any(steps.any() for steps in offsets.values()):
            if not self.fps:
                return {"the values of `frame_skip`": self.config.frame_skip}
            return {RATE: round(self.fps / self.config.frame_skip, 6)}
        if not self.fps:
            return {f"the offsets of {name!r}": steps.tolist() for name, steps in offsets.items()}
        return {
            f"the offsets of {name!r}, in seconds,": (steps / self.fps).round(6).tolist()
            for name, steps in offsets.items()
        }

    def _fields_by_name(self) -> dict[str, SampleField]:
        layout = self.layout
        if layout.action is None:
            return layout.fields
        others = {
            name: field for name, field in layout.fields.items() if field is not layout.action
        }
        return others | {"action": layout.action}

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        if "augment" in options:
            changed.layout.refuse_flip()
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
        whole = any(map(cache.keeps_whole_frames, self.content["cache"].values()))
        if self.config.cache == "raw" and not whole:
            return self.with_options(cache="none").fingerprint
        stored = self.content["cache"].values()
        return cache.with_codec(super().fingerprint, self.config.cache, stored)

    def outline(self) -> EpisodeContent:
        content = self.content.copy()
        content["catalogs"] = {
            split: EpisodeCatalog(self.shards, self.content, split).put_outline()
            for split in self.splits
        }
        return content

    def source(self, spec: EpochSpec) -> StepSource:
        config = self.config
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
            yield self._contact_sheet(catalog)
        powers = np.log2(catalog.table["steps"].to_numpy()).astype(int)
        lengths = doubling_bins({1 << power: n for power, n in Counter(powers.tolist()).items()})
        yield Bars("Lengths", lengths, "Episodes of the first split, by their number of steps.")
        tasks = self.report["tasks_by_episodes"]
        if any(tasks):
            yield Bars("Tasks", tasks, "Episodes of each of the commonest tasks.")

    def _contact_sheet(self, catalog: EpisodeCatalog) -> Pictures:
        count = max(_STRIPS // len(self.cameras), 1)
        rows = np.unique(np.linspace(0, len(catalog.table) - 1, count).astype(int))
        items = []
        with contextlib.closing(Sandbox()) as sandbox, contextlib.suppress(StorageError):
            for row in rows.tolist():
                episode = catalog.episode(row)
                steps = np.linspace(0, episode.steps - 1, _FRAMES).astype(int)
                for key, camera in episode.cameras.items():
                    height, width = camera.shown_size
                    size = _HEIGHT, int(np.clip(_HEIGHT * width // height, 16, 4 * _HEIGHT))
                    with contextlib.suppress(BadSample):  # a loader will say what is wrong with it
                        source = catalog.source(episode, camera)
                        frames, _ = source.decode(sandbox, "pyav", 5, camera.first + steps, size)
                        items.append((f"{episode.name}: {key}", jpeg_strip(camera.in_rgb(frames))))
        return Pictures("Episodes", items, "Four frames from the first to the last, uncropped.")
