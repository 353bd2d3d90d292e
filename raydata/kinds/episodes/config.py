"""The options of the `episodes` kind."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raydata.core.config.base import (
    BATCHES,
    NO_STAGE,
    Config,
    Length,
    Location,
    Names,
    Offset,
    Rate,
    Ratio,
    Seed,
    Shapes,
    Size,
    to_list,
    to_location,
)
from raydata.core.errors import RaydataError
from raydata.core.io import storage
from raydata.formats.json_files import parse_json
from raydata.kinds.episodes import renaming
from raydata.kinds.episodes.chain import CameraFit
from raydata.media.config import Augment, ShapeMeta
from raydata.media.sources import Decoding
from raydata.records.budget import MAX_BAD_FRACTION
from raydata.records.curation.config import CurationOptions
from raydata.records.key_patterns import matching_keys
from raydata.records.splits import Splits

Scaling = Literal["none", "mean_std", "min_max", "quantile"]
_MASK_ENDINGS = ("_is_pad", "_dim_mask")
STATISTICS = ("mean", "std", "min", "max", "q01", "q99")
#: For each key, some of `STATISTICS` with their numbers.
GivenStatistics = dict[str, dict[str, Any]]
#: openpi's `norm_stats.json` has its keys under this one.
_OPENPI = "norm_stats"


def _flag_as_scaling(value: object) -> object:
    if isinstance(value, bool):
        return "mean_std" if value else "none"
    return value


def _flag_as_options(value: object) -> object:
    if isinstance(value, bool):
        return {} if value else None
    return value


def _keys_as_options(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: options or {} for key, options in value.items()}
    return {str(key): {} for key in to_list(value)}


def _read_statistics(value: Any) -> GivenStatistics:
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
    return {str(key): _checked_entry(key, entry) for key, entry in value.items()}


def _checked_entry(key: str, entry: Any) -> dict[str, Any]:
    entry = entry if isinstance(entry, Mapping) else {}
    names = [name for name in STATISTICS if entry.get(name) is not None]
    if not names:
        raise ValueError(f"{key!r} has none of {', '.join(STATISTICS)}; give those that scale it")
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


_Renames = Annotated[dict[str, str], AfterValidator(renaming.with_distinct_names)]
_Dims = Annotated[tuple[int | str, ...], BeforeValidator(to_list)]


class Relative(Config):
    """A key whose values count from the state at the sample's own step."""

    synonyms: ClassVar = {"except": "except_dims"}

    to: str
    """The key to subtract, or a slice or a join as in `rename`. It has a dimension for each of the
    key's, or for each relative one."""
    except_dims: _Dims = ()
    """Also written `except`. The dimensions that stay absolute, such as a gripper's, by number or
    by the dataset's names."""


class Deltas(Config):
    """A key whose values are changes from one step to the next."""

    synonyms: ClassVar = {"except": "except_dims"}

    except_dims: _Dims = ()
    """Also written `except`. The dimensions that are no changes, such as a gripper's position or
    a velocity."""


class Normalization(Config):
    """How one key is scaled."""

    synonyms: ClassVar = {"except": "except_dims"}

    mode: Scaling
    """The scaling of all other dimensions."""
    except_dims: _Dims = ()
    """Also written `except`. The dimensions that keep their own units."""


class StatisticsAfter(Config):
    """The steps of the chain that the values had passed when the given statistics were fitted."""

    rename: Names = ()
    """The keys whose entry has the dimensions that `rename` gives, though the dataset has a key of
    the same name and shape."""
    relative: Names = ()
    """The keys whose statistics are of relative values."""
    rate: Rate | None = None
    """The steps in a second of the `deltas` or the relative values that the statistics describe."""


class SkipIdle(Config):
    """What counts as a long still stretch."""

    keys: Names = ()
    """The keys that must all be still; by default the actions. If those are velocities, name the
    state, as a constant velocity would count as still."""
    threshold: NonNegativeFloat = 1e-3
    """The farthest that any dimension moves in `min_steps` steps of a still stretch, in its own
    unit. The dimensions in `deltas` are added up for this."""
    min_steps: Annotated[int, Field(gt=0, le=10_000)] | None = None
    """The dataset's steps in the shortest such stretch; by default half a second's, at least 7."""


_Scalings = Annotated[
    Scaling | dict[str, Scaling | Normalization], BeforeValidator(_flag_as_scaling)
]
_Numbers = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(to_list)]
_Steps = Annotated[tuple[Offset, ...], Field(min_length=1)]
_Seconds = Annotated[tuple[float, ...], Field(min_length=1)]


class EpisodesConfig(CurationOptions):
    """Steps of robot episodes."""

    earlier_defaults: ClassVar = {"max_bad_fraction": 0.5}

    kind: Annotated[Literal["episodes"], NO_STAGE] = "episodes"
    path: Annotated[Location, NO_STAGE]
    """A LeRobot or RLDS folder, a zarr, or HDF5 files."""
    episodes: Annotated[_Numbers | None, NO_STAGE] = None
    """The numbers of the episodes to take, as when only some were downloaded; by default all.
    Episodes of several HDF5 files, or of RLDS, are numbered in order from 0, except that
    `episode_7.hdf5` is 7."""
    keys: Annotated[Names | None, Shapes("episodes"), BATCHES] = None
    """The keys to take, their groups, or globs; by default all. `with_options` can narrow them."""
    drop_keys: Annotated[Names, Shapes("episodes")] = ()
    """Keys, groups or globs to leave out. They are never opened."""
    bgr_keys: Annotated[Names | None, NO_STAGE] = None
    """The cameras whose red and blue are stored swapped; by default ALOHA's compressed ones."""
    last_step: Annotated[Literal["pad", "keep"], Shapes("episodes")] = "pad"
    """Whether the action, reward and discount of RLDS's `is_last` step count as padding or as real
    values. `is_last` is read for this even if it is dropped."""
    unwritten: Annotated[Literal["reject", "fill"] | None, Shapes("episodes")] = None
    """Whether an absent chunk of HDF5 or zarr rejects its episode, or reads as the fill value. By
    default it is filled, with a warning, only if zarr 3 wrote it, since that omits chunks of fill
    values."""
    max_extra_frames: Annotated[NonNegativeInt | None, NO_STAGE] = None
    """How many frames a video may have beyond its episode's steps, which get the first ones. By
    default it is 2, or 2% if that is more."""
    fps: Annotated[Rate | None, NO_STAGE] = None
    """Steps per second, if the dataset does not say. Only `delta_timestamps` needs it."""
    val_ratio: Annotated[Ratio, NO_STAGE] = 0
    """The share of the training episodes that goes to `val`, by a stable hash of their names."""
    test_ratio: Annotated[Ratio, NO_STAGE] = 0
    """The share that goes to `test`, in the same way."""
    split_seed: Annotated[Seed, NO_STAGE] = 0
    """The seed of that hash. Another value gives another split."""
    unplaced: Annotated[Literal["train", "val", "test", "drop"] | None, NO_STAGE] = None
    """Where episodes go that the dataset's own splits leave out. By default they are refused."""
    split_by_name: Annotated[bool | None, NO_STAGE] = None
    """Whether the names of HDF5 files give splits. By default clear names do, and doubtful ones are
    an error."""
    ignore_splits: Annotated[bool, NO_STAGE] = False
    """Ignore the dataset's own splits, so that the ratios divide all episodes."""

    rename: Annotated[_Renames, BATCHES] = {}
    """`{old: new}`. An old name may be a slice, as in `state[0:7]`, a join, as in `arm + gripper`,
    or a name from the dataset's `meta/modality.json`. All other options use the new names."""
    rate: Annotated[Rate | None, BATCHES] = None
    """The steps in a second that offsets count. It must divide the dataset's own rate, and each
    step of the dataset still starts a sample."""
    offsets: Annotated[dict[str, _Steps], BATCHES] = {}
    """For some keys, the steps to give, counted from the sample's own: `{action: [0, 1, 2]}`."""
    delta_timestamps: Annotated[dict[str, _Seconds], BATCHES] = {}
    """Like `offsets`, but in seconds, as in LeRobot."""
    deltas: Annotated[dict[str, Deltas], BeforeValidator(_keys_as_options), BATCHES] = {}
    """The keys that are changes already, as `[action]` or `{action: {except: [6]}}`. They are zero
    outside the episode, and summed under `rate`, which is refused for an observed key. Velocities
    are no changes: a sum of them would drive the robot too fast. Left out, they are read at each
    step of the `rate`, and repeat their last value past the episode's end."""
    relative: Annotated[dict[str, Relative], BATCHES] = {}
    """The keys to make relative to the current state: `{action: {to: state, except: [6]}}`. They
    have statistics for each offset."""
    normalize: Annotated[_Scalings, BATCHES] = "none"
    """How values are scaled. One word applies to all floats except times, rewards, `next.*`, depth
    and embeddings. `{action: min_max}` chooses by key, and `{action: {mode: min_max, except: [6]}}`
    leaves a dimension as it is. Quantiles come from evenly spaced steps once a key has over 20
    million values."""
    statistics: Annotated[GivenStatistics, BeforeValidator(_read_statistics), BATCHES] = {}
    """Statistics to normalise by, in place of fitted ones: `{action: {mean: [...], std: [...]}}`,
    or the path of openpi's `norm_stats.json` or LeRobot's `stats.json`. In a mix they apply to the
    whole `embodiment`."""
    statistics_after: Annotated[StatisticsAfter, BATCHES] = StatisticsAfter()
    """What the given `statistics` describe, where the chain changes a key's values:
    `{relative: [action], rate: 10}`. Their numbers do not tell, so it is never guessed."""
    embodiment: Annotated[str | None, BATCHES] = None
    """A name for the robot. The sources of a mix that have the same one share their statistics."""
    pad_to: Annotated[dict[str, Length], BATCHES] = {}
    """For some vectors, the width to fill with zeros after normalising: `{action: 32}`. The batch's
    `action_dim_mask` is then true in the real dimensions."""
    skip_idle: Annotated[SkipIdle | None, BeforeValidator(_flag_as_options), BATCHES] = None
    """Start no sample in a long still stretch. Offsets still reach into it. It takes `true` or the
    options below, and a change needs a new ingest."""
    action_key: Annotated[str | None, BATCHES] = None
    """The key of the actions; by default `action` or `actions`."""
    size: Annotated[Size | dict[str, Size] | None, BATCHES] = None
    """`[height, width]` for all cameras, or `{camera: [height, width]}`. By default each camera
    keeps its size."""
    fit: Annotated[CameraFit, BATCHES] = "cover"
    """`cover` resizes a frame to cover the size and crops it at the centre. `letterbox` resizes it
    to lie within the size, between black bars."""
    augment: Annotated[Augment | None, BATCHES] = None
    """Random crops and flips, in shuffled passes over `train`. Each camera gets its own."""

    shape_meta: Annotated[ShapeMeta | None, BATCHES] = None
    """Give `obs`, `action` and `action_mask` as `kind: video` does, in place of the keys."""
    obs_keys: Annotated[dict[str, str], BATCHES] = {}
    """The dataset's key for an `obs` of `shape_meta`; by default the key that ends in its name."""
    clip_len: Annotated[Length, BATCHES] = 16
    """With `shape_meta`, the number of steps of each key that has no `offsets`."""
    frame_skip: Annotated[Length, BATCHES] = 1
    """With `shape_meta`, the distance between a sample's steps."""

    cache: Annotated[Literal["none", "compact", "raw"], BATCHES] = "none"
    """Decode each frame once, at ingest. `compact` keeps lossy video, and `raw` the exact
    frames."""
    cache_size: Annotated[Size | None, BATCHES] = None
    """Cache whole frames that cover this `[height, width]`. A size above `size` keeps random crops
    sharp."""
    cache_max_bytes: Annotated[PositiveInt, NO_STAGE] = 100 * 10**9
    """The most that the cache may take, apart from caches for earlier options. An ingest that would
    exceed it or fill the disk stops before it caches anything. For `compact` that is an estimate,
    which is checked again while writing."""
    decode_timeout_seconds: Annotated[PositiveFloat, NO_STAGE] = 30
    """The deadline for the frames of one camera in one sample."""
    max_bad_fraction: Annotated[Ratio, NO_STAGE] = MAX_BAD_FRACTION
    """The share of each split's episodes that may be rejected at ingest, or fail in a loader."""

    @property
    def splits(self) -> Splits:
        return Splits(val=self.val_ratio, test=self.test_ratio, seed=self.split_seed)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.splits.check_ratios()
        for key in ("episodes", "keys"):
            if getattr(self, key) == ():
                raise ValueError(f"`{key}` is empty; list some, or remove it to take all")
        if both := sorted(self.offsets.keys() & self.delta_timestamps.keys()):
            raise ValueError(f"{both[0]!r} is in both `offsets` and `delta_timestamps`; keep one")
        if self.shape_meta and self.size:
            raise ValueError("`shape_meta` gives the size of the frames; remove `size`")
        for name in self.rename.values():
            if name in ("", "episode_index", "frame_index") or name.endswith(_MASK_ENDINGS):
                raise ValueError(f"`rename`: batches use {name!r} themselves; choose another name")
        for key in ("obs_keys", "clip_len", "frame_skip"):
            is_changed = getattr(self, key) != EpisodesConfig.model_fields[key].default
            if is_changed and not self.shape_meta:
                raise ValueError(f"`{key}` goes with `shape_meta`; without it, use `offsets`")
        return self

    def chosen(self, keys: Collection[str]) -> list[str]:
        """Those of a dataset's keys that `keys` and `drop_keys` leave, in their order."""
        if not (self.keys or self.drop_keys):
            return list(keys)
        sources = renaming.sources_by_name(self.rename, keys)
        wanted = matching_keys(self.keys, sources) if self.keys else set(sources)
        wanted -= matching_keys(self.drop_keys, sources)
        needed = {key for name in wanted for key in sources[name]}
        return [key for key in keys if key in needed]

    def dataset_keys(self, patterns: Iterable[str], keys: Collection[str]) -> set[str]:
        """Those of a dataset's `keys` that lie behind some names, groups or globs of the config."""
        sources = renaming.sources_by_name(self.rename, keys)
        return {key for name in matching_keys(patterns, sources) for key in sources[name]}

    @property
    def crops_at_random(self) -> bool:
        return self.augment is not None and self.augment.random_resized_crop

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.decode_timeout_seconds)
