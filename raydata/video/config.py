"""The options of the `video` kind."""

import re
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from raydata.core.config.base import Config, Location, Locations, Names, Ratio, Seed
from raydata.formats.options import TextOptions

DECODERS = {
    "pyav": "raydata.media.decode:decode_clip",
    "decord": "raydata.media.decord_decode:decode_clip",
}


class Observation(Config):
    type: Literal["rgb", "low_dim"]
    shape: tuple[PositiveInt, ...]
    """`[height, width, 3]` for `rgb`."""


class Action(Config):
    shape: tuple[NonNegativeInt, ...]


class ShapeMeta(Config):
    obs: dict[str, Observation]
    action: Action

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        shapes = {self.obs[key].shape for key in self.views}
        if len(shapes) != 1:
            raise ValueError(f"needs `rgb` keys that all have one shape, not {sorted(shapes)}")
        if (shape := shapes.pop())[2:] not in ((), (3,)) or len(shape) < 2:
            raise ValueError(f"an `rgb` shape is [height, width, 3], not {list(shape)}")
        return self

    @property
    def views(self) -> list[str]:
        return [key for key, observation in self.obs.items() if observation.type == "rgb"]


class VideoConfig(Config):
    """Clips from video files."""

    synonyms: ClassVar = {"data_folder": "index_paths", "train_index_paths": "index_paths"}

    kind: Literal["video"] = "video"
    index_paths: Locations = ()
    """Index files, folders, globs or videos. They are `train` unless something splits them."""
    val_index_paths: Locations = ()
    """The same, for `val`."""
    test_index_paths: Locations = ()
    """The same, for `test`."""
    video_root: Location | None = None
    """Where an index's relative paths start; by default at the index's own folder."""
    path_column: str | None = None
    """The column of a CSV index that holds the paths; detected by default."""
    label_column: str | None = None
    """The column of an index that holds the labels, by name or position; detected by default."""
    split_column: str | None = None
    """The column of an index in `index_paths` that says `train`, `val` or `test`."""
    drop_columns: Names = ()
    """Columns of an index that are not needed. Other unused ones get a warning."""
    text: TextOptions = TextOptions()
    """How a CSV index is read."""
    classes: Names = ()
    """Class names in the order of their labels; by default the names found, sorted."""
    split_by_name: bool | None = None
    """Whether names such as `test/` give splits; by default they do where they leave no doubt."""
    val_ratio: Ratio = 0
    """The share of `index_paths` that goes to `val`, by a stable hash of the relative path."""
    test_ratio: Ratio = 0
    """The same, for `test`."""
    group_pattern: str | None = None
    """A regular expression. Paths on which it (or its groups) match the same text stay together."""
    split_seed: Seed = 0
    """Another value gives another split."""

    size: tuple[PositiveInt, PositiveInt] | None = None
    """`[height, width]`. Frames are resized to cover it, then cropped at the centre."""
    shape_meta: ShapeMeta | None = None
    """In place of `size`: `obs` keys of type `rgb` or `low_dim`, and the `action` shape."""
    obs_padding: Literal["none", "same", "random"] = "same"
    """What the other `rgb` keys get: zeros, the same clip, or clips of random videos."""
    clip_len: PositiveInt = 16
    """Frames in a clip."""
    frame_skip: PositiveInt = 2
    """The distance between them."""
    frame_spacing: Literal["linspace", "stride"] = "linspace"
    """Spread over `clip_len * frame_skip` frames with both ends, or exactly `frame_skip` apart."""
    clips_per_video: PositiveInt = 1
    """Clips of each video in an epoch."""
    clip_sampling: Literal["auto", "random", "even"] = "auto"
    """Where clips start. `auto` is random in shuffled passes over `train`, and even elsewhere."""
    on_short: Literal["reject", "loop", "pad"] = "reject"
    """For a video shorter than a clip. `pad` repeats its last frame."""

    cache: Literal["none", "compact", "raw"] = "none"
    """Decode each video once, at ingest: into lossy H.264 at the clips' size, or exact frames."""
    cache_max_bytes: PositiveInt = 100 * 10**9
    """The most that the cache may take. An ingest that would pass it stops before it starts."""

    decoder: Literal["pyav", "decord"] = "pyav"
    """`decord` gives the exact pixels of decord with torchvision's resize, and is slower."""
    stream_index: NonNegativeInt | None = None
    """The stream of the file to read; by default the one that FFmpeg finds best."""
    min_file_bytes: NonNegativeInt = 1024
    """Smaller files are rejected."""
    max_file_bytes: PositiveInt = 10**9
    """Larger files are rejected."""
    decode_timeout_seconds: PositiveFloat = 30
    """The deadline for a clip. Indexing a file gets one more second for each 500 kB."""
    max_bad_fraction: Ratio = 0.5
    """The share of videos that may be rejected at ingest, or fail in a loader."""

    @field_validator("group_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from error
        return pattern

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.index_paths or self.val_index_paths or self.test_index_paths):
            raise ValueError("`index_paths` is required: index files, folders or globs of videos")
        if (self.size is None) == (self.shape_meta is None):
            raise ValueError("give either `size: [height, width]` or `shape_meta`")
        if self.val_ratio + self.test_ratio >= 1:
            raise ValueError("`val_ratio` and `test_ratio` leave nothing for train; lower them")
        for split in ("val", "test"):
            if getattr(self, f"{split}_ratio") and getattr(self, f"{split}_index_paths"):
                raise ValueError(f"give either `{split}_ratio` or `{split}_index_paths`")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("`classes` names a class twice; keep one")
        return self

    @property
    def frame_size(self) -> tuple[int, int]:
        if self.shape_meta is not None:
            height, width = self.shape_meta.obs[self.shape_meta.views[0]].shape[:2]
            return height, width
        assert self.size is not None
        return self.size

    @property
    def clip_span(self) -> int:
        """The frames that a video needs for one clip."""
        if self.frame_spacing == "stride":
            return (self.clip_len - 1) * self.frame_skip + 1
        return self.clip_len * self.frame_skip
