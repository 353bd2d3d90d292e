"""The options of the `episodes` kind."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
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
)
from raydata.media.config import Augment, ShapeMeta
from raydata.media.sources import Decoding
from raydata.records.budget import MAX_BAD_FRACTION
from raydata.records.key_patterns import matching_keys
from raydata.records.splits import Splits

Scaling = Literal["none", "mean_std", "min_max", "quantile"]


def _flag_as_scaling(value: object) -> object:
    if isinstance(value, bool):
        return "mean_std" if value else "none"
    return value


_Scalings = Annotated[Scaling | dict[str, Scaling], BeforeValidator(_flag_as_scaling)]
_Numbers = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(to_list)]
_Steps = Annotated[tuple[Offset, ...], Field(min_length=1)]
_Seconds = Annotated[tuple[float, ...], Field(min_length=1)]


class EpisodesConfig(Config):
    """Steps of robot episodes."""

    earlier_defaults: ClassVar = {"max_bad_fraction": 0.5}

    kind: Annotated[Literal["episodes"], NO_STAGE] = "episodes"
    path: Annotated[Location, NO_STAGE]
    """A LeRobot or RLDS folder, a zarr, or HDF5 files."""
    episodes: Annotated[_Numbers | None, NO_STAGE] = None
    """The numbers of the episodes to take, as when only some were downloaded; by default all.
    Episodes of several HDF5 files, or of RLDS, are numbered in order from 0, except that
    `episode_7.hdf5` is 7."""
    keys: Annotated[Names | None, Shapes("episodes")] = None
    """The keys to take, their groups, or globs; by default all."""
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

    offsets: Annotated[dict[str, _Steps], BATCHES] = {}
    """For some keys, the steps to give, counted from the sample's own: `{action: [0, 1, 2]}`."""
    delta_timestamps: Annotated[dict[str, _Seconds], BATCHES] = {}
    """Like `offsets`, but in seconds, as in LeRobot."""
    normalize: Annotated[_Scalings, BATCHES] = "none"
    """How values are scaled. One word applies to all floats except times, rewards, `next.*` and
    embeddings, and `{action: min_max}` chooses by key. Quantiles come from evenly spaced steps once
    a key has over 20 million values."""
    action_key: Annotated[str | None, BATCHES] = None
    """The key of the actions; by default `action` or `actions`."""
    size: Annotated[Size | dict[str, Size] | None, BATCHES] = None
    """`[height, width]` for all cameras, or `{camera: [height, width]}`. Frames are resized to
    cover it, then cropped at the centre. By default each camera keeps its size."""
    augment: Annotated[Augment | None, BATCHES] = None
    """Random crops and flips, in shuffled passes over `train`. Each camera gets its own."""

    shape_meta: Annotated[ShapeMeta | None, BATCHES] = None
    """Give `obs`, `action` and `action_mask` as `kind: video` does, in place of the keys."""
    obs_keys: Annotated[dict[str, str], BATCHES] = {}
    """The dataset's key for an `obs` of `shape_meta`; by default the key that ends in its name."""
    clip_len: Annotated[Length, BATCHES] = 16
    """With `shape_meta`, the number of steps in a sample."""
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
        if self.shape_meta and (self.offsets or self.delta_timestamps or self.size):
            raise ValueError(
                "`shape_meta` with `clip_len` gives the steps and the size; remove `offsets`, "
                "`delta_timestamps` and `size`"
            )
        for key in ("obs_keys", "clip_len", "frame_skip"):
            is_changed = getattr(self, key) != EpisodesConfig.model_fields[key].default
            if is_changed and not self.shape_meta:
                raise ValueError(f"`{key}` goes with `shape_meta`; without it, use `offsets`")
        return self

    def chosen(self, keys: Collection[str]) -> list[str]:
        """Those of a dataset's keys that `keys` and `drop_keys` leave, in their order."""
        wanted = matching_keys(self.keys, keys) if self.keys else set(keys)
        wanted -= matching_keys(self.drop_keys, keys)
        return [key for key in keys if key in wanted]

    @property
    def crops_at_random(self) -> bool:
        return self.augment is not None and self.augment.random_resized_crop

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.decode_timeout_seconds)
