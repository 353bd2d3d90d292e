"""What a sample is made of, given a dataset's features and the options."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raydata.core.config.base import MAX_OFFSET, require_sample_fits
from raydata.core.errors import ConfigError, suggest
from raydata.kinds.episodes.catalog import Feature
from raydata.kinds.episodes.chain import SampleField
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import is_action, is_bookkeeping, keys_ending_in
from raydata.kinds.episodes.readers.base import TASK
from raydata.kinds.episodes.renaming import dimensions_of
from raydata.kinds.episodes.resolving import RenamedKeys, ResolvedChain, require_keys, stride_of
from raydata.media import cache
from raydata.records.key_patterns import matching_keys

#: What `shape_meta` calls the actions.
ACTION = "action"


class SampleLayout:
    """All keys here have the names that `rename` gives them. The fields have no scalers yet.

    Args:
        stored: The dataset's features, under its own names.
        names: What the dataset calls the dimensions of some of them.
    """

    def __init__(
        self,
        config: EpisodesConfig,
        stored: Mapping[str, Feature],
        fps: float | None,
        names: Mapping[str, Any],
    ) -> None:
        self.config = config
        self.keys = RenamedKeys(config, stored, names)
        self.features = self.keys.features
        self.cameras = [key for key in self.features if self.features[key]["form"] == "camera"]
        if config.action_key:
            require_keys([config.action_key], self.features, "action_key")
        usual = (key for key in ("action", "actions") if key in self.features)
        self.action_key = config.action_key or next(usual, None)
        self.action_name = ACTION if config.shape_meta else self.action_key
        stride = stride_of(config.rate, fps)
        #: The steps in a second that offsets count.
        self.rate = fps and fps / stride
        self._observed = self._observed_keys()
        aliases = self._observed | ({ACTION: self.action_key} if self.action_key else {})
        self.resolved = ResolvedChain(config, self.keys, aliases, stride)
        self.scalings = self.resolved.scalings
        #: By their names in the batch. With `shape_meta`, those of its `obs`.
        self.fields: dict[str, SampleField]
        if config.shape_meta:
            self.fields, self.action = self._by_shape_meta()
        else:
            self.fields = self._by_keys()
            self.action = self.fields.get(self.action_key or "")
        #: A field for each key, whether or not a sample shows it.
        self.by_key = self._field_of_each_key()
        wanted = {name: field for name, field in self.fields.items() if self._is_wanted(name)}
        #: Whether `keys` leaves out anything that is stored.
        self.is_narrowed = len(wanted) < len(self.fields)
        self.fields = wanted
        self._check_bytes()
        self._refuse_summed_observations()

    @property
    def named_fields(self) -> dict[str, SampleField]:
        """The fields, with the actions under `action` whatever their key."""
        if self.action is None:
            return self.fields
        others = {name: field for name, field in self.fields.items() if field is not self.action}
        return others | {ACTION: self.action}

    def seconds(self) -> dict[str, list[float]] | None:
        """The times of the `named_fields` that have offsets, unless the rate is not known."""
        if not self.rate:
            return None
        return {
            name: (field.offsets / self.rate).round(6).tolist()
            for name, field in self.named_fields.items()
            if field.offsets is not None
        }

    def refuse_flip(self) -> None:
        """Not part of making a layout, since a store that was ingested with it must still open."""
        if self.config.augment and self.config.augment.flip and self.action_key:
            raise ConfigError(
                f"`flip` would mirror the frames and not {self.action_key!r}, which teaches the "
                "opposite move. Remove it; a `transform` can mirror both."
            )

    def require_matching_keys(self, added: Collection[str]) -> None:
        """`added` are the joined and derived columns."""
        observed = [*self._observed, *(f"obs.{name}" for name in self._observed)]
        known = [*self.features, *observed, *filter(None, [self.action_name]), *added]
        for pattern in self.config.keys or ():
            if not matching_keys([pattern], known):
                raise ConfigError(f"`keys` cannot have {pattern!r}; {suggest(pattern, known)}")

    def _is_wanted(self, name: str) -> bool:
        key = self.fields[name].key
        if not self.config.keys or self.fields[name].parts[0].key == TASK:
            return True
        called = [key, name, f"obs.{name}"] if self.config.shape_meta else self.features
        matches = matching_keys(self.config.keys, called)
        return bool(matches) if self.config.shape_meta else key in matches

    def _refuse_summed_observations(self) -> None:
        for field in self.fields.values():
            if field.stride > 1 and field.delta_dims and not self._may_be_summed(field):
                raise ConfigError(
                    f"`deltas` has {field.key!r}, which is observed. `rate` would add later steps "
                    "to it, which a robot has not seen yet. Remove it from `deltas`, so that it is "
                    "read at its own step. If it is an action, make it the `action_key` or join it "
                    "to that in `rename`, and observe it only at `offsets` below 0."
                )

    def _may_be_summed(self, field: SampleField) -> bool:
        """A sum reaches past its own step, which only actions and their rewards may do."""
        if field is self.action:
            return True
        is_earlier = field.offsets is not None and field.offsets.max() < 0
        if self.config.shape_meta and not is_earlier:
            return False
        dimensions = dimensions_of(field.parts)
        summed = (dimensions[dim].key for dim in field.delta_dims)
        is_acted = all(is_action(key) or is_bookkeeping(key) for key in summed)
        return is_acted or field.key == self.action_key

    def _check_bytes(self) -> None:
        sample_bytes = sum(map(bytes_of, self.named_fields.values()))
        options = "`size` or the number of `offsets`"
        if self.config.shape_meta:
            options = "`clip_len` or `shape_meta`"
        require_sample_fits(sample_bytes, options)

    def _field(
        self, key: str, offsets: ArrayLike | None, size: tuple[int, ...] | None = None
    ) -> SampleField:
        field = self.resolved.field(key)
        return dataclasses.replace(
            field,
            offsets=None if offsets is None else np.array(offsets, np.int64),
            shape=(*size[:2], 3) if size else field.shape,
        )

    def _field_of_each_key(self) -> dict[str, SampleField]:
        shown: dict[str, SampleField] = {}
        for field in [*self.fields.values(), *filter(None, [self.action])]:
            earlier = shown.setdefault(field.key, field)
            if field.reference and not np.array_equal(earlier.offsets, field.offsets):  # type: ignore[arg-type]
                raise ConfigError(
                    f"{field.key!r} is `relative`, and `shape_meta` shows it twice at other "
                    "offsets. Give each use a key of its own in `rename`."
                )
        return {key: shown.get(key) or self.resolved.field(key) for key in self.features}

    def _by_keys(self) -> dict[str, SampleField]:
        offsets = self._offsets(self.features)
        sizes = self._sizes()
        return {key: self._field(key, offsets.get(key), sizes.get(key)) for key in self.features}

    def _sizes(self) -> Mapping[str, tuple[int, int] | None]:
        size = self.config.size
        if isinstance(size, dict):
            require_keys(size, self.cameras, "size")
            return size
        if (size or self.config.augment) and not self.cameras:
            raise ConfigError("The episodes have no camera. Remove `size` and `augment`.")
        return dict.fromkeys(self.cameras, size)

    def _offsets(self, known: Mapping[str, object]) -> dict[str, ArrayLike]:
        config = self.config
        require_keys(config.offsets, known, "offsets")
        require_keys(config.delta_timestamps, known, "delta_timestamps")
        offsets: dict[str, ArrayLike] = dict(config.offsets)
        rate = self.rate
        for key, seconds in config.delta_timestamps.items():
            if rate is None:
                raise ConfigError("The dataset has no rate. Set `fps`, or use `offsets` in steps.")
            farthest = max(seconds, key=abs)
            if abs(farthest) * rate > MAX_OFFSET:
                raise ConfigError(
                    f"`delta_timestamps` of {key!r}: {farthest:g} s is past the limit of "
                    f"{MAX_OFFSET:,} steps. Lower it."
                )
            steps = np.array(seconds) * rate
            offsets[key] = steps.round()
            gaps = np.abs(steps - steps.round())
            if gaps.max() > 0.05:
                raise ConfigError(
                    f"`delta_timestamps` of {key!r}: {seconds[gaps.argmax()]} s lies between two "
                    f"steps, at {rate:g} in a second. Use multiples of {1 / rate:.4g}, or "
                    "`offsets`."
                )
        return offsets

    def _observed_keys(self) -> dict[str, str]:
        """The key behind each `obs` of `shape_meta`."""
        config = self.config
        if config.shape_meta is None:
            return {}
        require_keys(config.obs_keys, config.shape_meta.obs, "obs_keys")
        require_keys(config.obs_keys.values(), self.features, "obs_keys")
        names = config.shape_meta.obs
        return {name: config.obs_keys.get(name) or self._key_for(name) for name in names}

    def _by_shape_meta(self) -> tuple[dict[str, SampleField], SampleField | None]:
        config = self.config
        meta = config.shape_meta
        assert meta is not None
        if self.action_key is None:
            raise ConfigError(
                f"`shape_meta` needs actions. Set `action_key`; {suggest('action', self.features)}"
            )
        keys = [*self._observed.values(), self.action_key]
        offsets = self._offsets(dict.fromkeys([*meta.obs, ACTION, *keys]))

        def offsets_of(name: str, key: str) -> ArrayLike:
            if name in offsets or (key in offsets and key not in (*meta.obs, ACTION)):
                return offsets[name if name in offsets else key]
            if config.frame_skip > 1 and self.resolved.field(key).delta_dims:
                raise ConfigError(
                    f"`frame_skip` would lose the `deltas` of {key!r} between its steps. Use "
                    "`rate` in its place, which sums actions, or remove the key from `deltas`."
                )
            return np.arange(config.clip_len) * config.frame_skip

        fields = {}
        for name, observation in meta.obs.items():
            key = self._observed[name]
            if (observation.type == "rgb") != (key in self.cameras):
                raise ConfigError(
                    f"`shape_meta`: {key!r} is not {observation.type}, as {name!r} is."
                )
            if observation.type == "rgb":
                fields[name] = self._field(key, offsets_of(name, key), observation.shape)
            else:
                fields[name] = self._of_shape(key, offsets_of(name, key), observation.shape)
        action_offsets = offsets_of(ACTION, self.action_key)
        return fields, self._of_shape(self.action_key, action_offsets, meta.action.shape)

    def _key_for(self, name: str) -> str:
        fitting = keys_ending_in(name, self.features)
        if name in fitting or len(fitting) == 1:
            return name if name in fitting else fitting[0]
        raise ConfigError(
            f"`shape_meta` has {name!r}, and no one key of the dataset ends so. Set `obs_keys: "
            f"{{{name}: KEY}}` to one of: {', '.join(map(repr, fitting or self.features))}"
        )

    def _of_shape(self, key: str, offsets: ArrayLike, shape: tuple[int, ...]) -> SampleField:
        field = self._field(key, offsets)
        if field.form != "numbers" or (field.shape or (1,)) != shape:
            padded = "" if field.width is None else " after `pad_to`"
            remedy = ", or set `pad_to`" if len(shape) == 1 and field.width is None else ""
            raise ConfigError(
                f"`shape_meta` gives {key!r} the shape {list(shape)}, and it is "
                f"{self.features[key]['dtype']} {list(field.shape)}{padded}. Correct "
                f"`shape_meta`{remedy}."
            )
        return dataclasses.replace(field, shape=shape, dtype="float32")

    def cache_shapes(self) -> dict[str, list[Any]]:
        """For each camera that a sample shows, by the dataset's key."""
        config = self.config
        shapes: dict[str, list[Any]] = {}
        for field in (field for field in self.fields.values() if field.is_camera):
            size = config.cache_size or field.size
            if size[0] < field.size[0] or size[1] < field.size[1]:
                raise ConfigError(f"`cache_size` is smaller than {list(field.size)}; raise it.")
            whole = bool(config.augment or config.cache_size)
            fit = "cover" if config.cache_size else config.fit
            shapes[field.parts[0].key] = cache.shape_of(config.cache, size, "pyav", whole, fit)
        return shapes


def bytes_of(field: SampleField) -> int:
    """About how many a sample needs for the field."""
    values = math.prod(field.sample_shape) * (field.stride if field.delta_dims else 1)
    return values if field.is_camera else 4 * values
