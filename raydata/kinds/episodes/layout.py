"""What a sample is made of, given a dataset's features and the options."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raydata.core.config.base import MAX_OFFSET, require_sample_fits
from raydata.core.errors import ConfigError, suggest
from raydata.kinds.episodes.catalog import Feature
from raydata.kinds.episodes.config import EpisodesConfig, Scaling
from raydata.kinds.episodes.keys import NEXT_OBSERVATION, is_bookkeeping
from raydata.media import cache


class SampleField(NamedTuple):
    #: The dataset's key.
    key: str
    #: Steps from the sample's own. None gives that step without an axis for it.
    offsets: np.ndarray | None
    #: Of one step.
    shape: tuple[int, ...]
    is_camera: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape if self.offsets is None else (len(self.offsets), *self.shape)


def is_float(feature: Feature) -> bool:
    return feature["dtype"].startswith("float")


def require_keys(keys: Iterable[str], known: Collection[str], option: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(f"`{option}` cannot have {key!r}; {suggest(key, known)}")


class SampleLayout:
    def __init__(
        self, config: EpisodesConfig, features: Mapping[str, Feature], fps: float | None
    ) -> None:
        self._config = config
        self._features = features
        self.cameras = [key for key, feature in features.items() if feature["form"] == "camera"]
        if config.action_key:
            require_keys([config.action_key], features, "action_key")
        usual = (key for key in ("action", "actions") if key in features)
        self.action_key = config.action_key or next(usual, None)
        self.scalings = self._scalings()
        #: By their names in the batch. With `shape_meta`, those of its `obs`.
        self.fields: dict[str, SampleField]
        if config.shape_meta:
            self.fields, self.action = self._by_shape_meta()
        else:
            offsets = self._offsets(fps)
            sizes = self._sizes()
            self.fields = {
                key: self._field(key, offsets.get(key), sizes.get(key)) for key in features
            }
            self.action = self.fields.get(self.action_key or "")
        self._check_bytes()

    def refuse_flip(self) -> None:
        """Not part of making a layout, since a store that was ingested with it must still open."""
        if self._config.augment and self._config.augment.flip and self.action_key:
            raise ConfigError(
                f"`flip` would mirror the frames and not {self.action_key!r}, which teaches the "
                "opposite move. Remove it; a `transform` can mirror both."
            )

    def _check_bytes(self) -> None:
        if meta := self._config.shape_meta:
            sample_bytes = self._config.clip_len * meta.step_bytes
            require_sample_fits(sample_bytes, "`clip_len` or `shape_meta`")
            return
        sample_bytes = sum(
            math.prod(field.sample_shape) * (1 if field.is_camera else 4)
            for field in self.fields.values()
        )
        require_sample_fits(sample_bytes, "`size` or the number of `offsets`")

    def _field(
        self, key: str, offsets: ArrayLike | None, size: tuple[int, ...] | None = None
    ) -> SampleField:
        return SampleField(
            key,
            None if offsets is None else np.array(offsets, np.int64),
            (*size[:2], 3) if size else tuple(self._features[key]["shape"]),
            key in self.cameras,
        )

    def _scalings(self) -> dict[str, Scaling]:
        scalings = self._config.normalize
        floats = [key for key, feature in self._features.items() if is_float(feature)]
        if isinstance(scalings, dict):
            require_keys(scalings, floats, "normalize")
        else:
            scalings = dict.fromkeys((key for key in floats if not is_bookkeeping(key)), scalings)
        return {key: scaling for key, scaling in scalings.items() if scaling != "none"}

    def _sizes(self) -> Mapping[str, tuple[int, int] | None]:
        size = self._config.size
        if isinstance(size, dict):
            require_keys(size, self.cameras, "size")
            return size
        if (size or self._config.augment) and not self.cameras:
            raise ConfigError("The episodes have no camera. Remove `size` and `augment`.")
        return dict.fromkeys(self.cameras, size)

    def _offsets(self, fps: float | None) -> dict[str, ArrayLike]:
        config = self._config
        require_keys(config.offsets, self._features, "offsets")
        require_keys(config.delta_timestamps, self._features, "delta_timestamps")
        offsets: dict[str, ArrayLike] = dict(config.offsets)
        for key, seconds in config.delta_timestamps.items():
            if fps is None:
                raise ConfigError("The dataset has no rate. Set `fps`, or use `offsets` in steps.")
            farthest = max(seconds, key=abs)
            if abs(farthest) * fps > MAX_OFFSET:
                raise ConfigError(
                    f"`delta_timestamps` of {key!r}: {farthest:g} s is past the limit of "
                    f"{MAX_OFFSET:,} steps. Lower it."
                )
            steps = np.array(seconds) * fps
            offsets[key] = steps.round()
            gaps = np.abs(steps - steps.round())
            if gaps.max() > 0.05:
                raise ConfigError(
                    f"`delta_timestamps` of {key!r}: {seconds[gaps.argmax()]} s lies between two "
                    f"steps, at {fps:g} in a second. Use multiples of {1 / fps:.4g}, or `offsets`."
                )
        return offsets

    def _by_shape_meta(self) -> tuple[dict[str, SampleField], SampleField | None]:
        config = self._config
        meta = self._config.shape_meta
        assert meta is not None
        require_keys(config.obs_keys, meta.obs, "obs_keys")
        require_keys(config.obs_keys.values(), self._features, "obs_keys")
        offsets = np.arange(config.clip_len) * config.frame_skip
        fields = {}
        for name, observation in meta.obs.items():
            key = config.obs_keys.get(name) or self._key_for(name)
            if (observation.type == "rgb") != (key in self.cameras):
                raise ConfigError(
                    f"`shape_meta`: {key!r} is not {observation.type}, as {name!r} is."
                )
            if observation.type == "rgb":
                fields[name] = self._field(key, offsets, observation.shape)
            else:
                fields[name] = self._of_shape(key, offsets, observation.shape)
        if self.action_key is None:
            raise ConfigError(
                f"`shape_meta` needs actions. Set `action_key`; {suggest('action', self._features)}"
            )
        return fields, self._of_shape(self.action_key, offsets, meta.action.shape)

    def _key_for(self, name: str) -> str:
        fitting = [key for key in self._features if re.search(rf"(^|[./]){re.escape(name)}$", key)]
        fitting = [key for key in fitting if not key.startswith(NEXT_OBSERVATION)] or fitting
        if name in fitting or len(fitting) == 1:
            return name if name in fitting else fitting[0]
        raise ConfigError(
            f"`shape_meta` has {name!r}, and no one key of the dataset ends so. Set `obs_keys: "
            f"{{{name}: KEY}}` to one of: {', '.join(map(repr, fitting or self._features))}"
        )

    def _of_shape(self, key: str, offsets: np.ndarray, shape: tuple[int, ...]) -> SampleField:
        feature = self._features[key]
        if feature["form"] != "numbers" or (feature["shape"] or [1]) != list(shape):
            raise ConfigError(
                f"`shape_meta` gives {key!r} the shape {list(shape)}, and it is {feature['dtype']} "
                f"{feature['shape']}. Correct `shape_meta`."
            )
        return self._field(key, offsets)._replace(shape=shape)

    def cache_shapes(self) -> dict[str, list[Any]]:
        """For each camera that a sample shows."""
        config = self._config
        shapes = {}
        for field in (field for field in self.fields.values() if field.is_camera):
            size = config.cache_size or field.size
            if size[0] < field.size[0] or size[1] < field.size[1]:
                raise ConfigError(f"`cache_size` is smaller than {list(field.size)}; raise it.")
            whole = bool(config.augment or config.cache_size)
            shapes[field.key] = cache.shape_of(config.cache, size, "pyav", whole)
        return shapes
