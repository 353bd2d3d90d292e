"""The options of the `video` kind."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raydata.core.config.base import (
    BATCHES,
    MAX_SECONDS,
    Config,
    Length,
    Location,
    Locations,
    Names,
    Rate,
    Ratio,
    Seed,
    Side,
    Size,
    require_sample_fits,
)
from raydata.core.order.buckets import BUCKET, BucketShape
from raydata.formats.options import TextOptions
from raydata.media import cache as caching
from raydata.media.config import Audio, Augment, ShapeMeta
from raydata.media.crops import Fit
from raydata.media.sources import Decoding
from raydata.records.budget import MAX_BAD_FRACTION
from raydata.records.curation.config import CurationOptions
from raydata.records.filters import RowFilter
from raydata.records.splits import Splits
from raydata.records.templates import PathTemplate

#: The keys that a batch, or a table of predictions, may have of its own.
_RESERVED_KEYS = (
    *("video", "obs", "action", "action_mask", "label", "path", "frame_indices"),
    *("clip_index", "crop_index", "prediction", "probability", "first_frame", "last_frame"),
)
#: The options that make each row of an index a segment.
TIME_OPTIONS = ("start_column", "end_column", "duration_column")
_SOUND_KEYS = ("audio", "audio_mask", "timestamps")
_Seconds = Annotated[float, Field(ge=-MAX_SECONDS, le=MAX_SECONDS)]


class Bucket(Config):
    """A shape of batch. Each step has the videos of one bucket."""

    size: Size | None = None
    """`[height, width]`; by default the config's `size`."""
    clip_len: Length | None = None
    """The number of frames in a clip; by default the config's `clip_len`."""
    batch_size: Length | None = None
    """The number of samples in a step, over all ranks; by default the loader's
    `global_batch_size`."""


class VideoConfig(CurationOptions):
    """Clips from video files."""

    synonyms: ClassVar = {"data_folder": "index_paths", "train_index_paths": "index_paths"}
    earlier_defaults: ClassVar = {"max_bad_fraction": 0.5, "on_short": "reject"}

    kind: Literal["video"] = "video"
    index_paths: Locations = ()
    """Index files, folders, globs, tars or videos. They are `train`, unless names, a column or a
    ratio split them."""
    val_index_paths: Locations = ()
    """Such inputs for `val`."""
    test_index_paths: Locations = ()
    """Such inputs for `test`."""
    video_root: Location | None = None
    """The folder that an index's relative paths start from. By default it is the index's folder, or
    the working directory for a DataFrame."""
    path_column: str | None = None
    """The column of an index that holds the paths or the videos' bytes; detected by default."""
    path_template: str | None = None
    """Builds each path from columns, in place of `path_column`: `{label}/{id}_{start:06d}.mp4`. A
    final `.*` matches any video suffix. Without such a column, `{split}` is the split's word in the
    index's name. Positions, as in `{0}.webm`, mean a CSV without a header."""
    records_key: str | None = None
    """The member of a JSON index that holds its rows, such as `database`."""
    start_column: str | None = None
    """The column with the start of each row's segment. By default a segment starts with its
    video."""
    end_column: str | None = None
    """The column with the segment's end. A frame that begins at that time is left out."""
    duration_column: str | None = None
    """The column with the segment's length, in place of `end_column`."""
    time_unit: Literal["seconds", "milliseconds", "frames"] = "seconds"
    """The unit of those columns. Seconds may be written `HH:MM:SS.ff`, and frames count from 0.
    Columns such as `start_frame` need it set."""
    images: bool = False
    """Read still images as samples of one frame, alone or among videos. Without it, a folder of
    images is the frames of one video."""
    source_fps: Rate | None = None
    """The frame rate of folders of images, and of raw streams such as `.h264` that state none."""
    label_column: str | None = None
    """The column of an index that holds the labels, by name or position; detected by default."""
    label_type: Literal["class", "multi", "number", "none"] = "class"
    """One class for each video, any number of classes, a quantity, or no labels at all."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """The text between `multi` labels. By default it is `,`, `;`, `|`, or spaces between integers,
    so set it if names contain those."""
    keep_columns: Names | dict[str, str] = ()
    """Columns to add to the batch, such as captions: a list, or `{key in the batch: column}`.
    Integers come as int64, other numbers as float64 with NaN for gaps, and text and lists as a
    list. `text.types: {id: text}` keeps digits as text. Only a `test` index may lack these
    columns."""
    split_column: str | None = None
    """The column of an index that says `train`, `val` or `test`; detected by default."""
    drop_columns: Names = ()
    """Columns of an index that are not needed. Other unused ones get a warning."""
    text: TextOptions = TextOptions()
    """How a CSV index is read."""
    classes: Names = ()
    """Class names in the order of their labels; by default the names found, sorted."""
    split_by_name: bool | None = None
    """Whether names such as `test/` give splits. False also ignores a column of split names, unless
    `split_column` names it."""
    val_ratio: Ratio = 0
    """The share of `index_paths` that goes to `val`, by a stable hash of the relative path."""
    test_ratio: Ratio = 0
    """The share that goes to `test`, in the same way."""
    group_pattern: str | None = None
    """A regular expression. Paths in which it (or its groups) matches the same text go to the same
    split."""
    split_seed: Seed = 0
    """The seed of that hash. Another value gives another split."""
    on_overlap: Literal["refuse", "drop", "keep"] = "refuse"
    """What to do with frames that are in two given splits. `refuse` stops the ingest. `drop` keeps
    them only in the later split, so `test` stays whole. `keep` only warns, which helps to reproduce
    a published score."""

    size: Annotated[Size | None, BATCHES] = None
    """`[height, width]`. Frames are resized to cover it, then cropped at the centre."""
    resize: Annotated[Side | None, BATCHES] = None
    """Resize the short side to this many pixels before cropping `size`. The usual evaluation crop
    is `resize: 256` with `size: [224, 224]`. `random_resized_crop` does not use it."""
    buckets: Annotated[tuple[Bucket, ...], BATCHES] = ()
    """Shapes of batch, so that videos keep their aspect ratios and lengths. Among the buckets whose
    length it fills, a video goes to the nearest aspect ratio, and then to the longest length."""
    audio: Annotated[Audio | None, BATCHES] = None
    """Add each clip's sound to the batch, as `audio` and `audio_mask`, with its frames'
    `timestamps`."""
    keys: Annotated[Names | None, BATCHES] = None
    """The keys of a batch, by default all. Without `video` among them nothing is decoded, and no
    actor starts."""
    crop: Annotated[bool, BATCHES] = True
    """If false, frames cover `size` and keep their shape. If videos differ in shape, a `transform`
    must then make them equal."""
    augment: Annotated[Augment | None, BATCHES] = None
    """Random crops and flips, in shuffled passes over `train`."""
    crops_per_clip: Annotated[Length, BATCHES] = 1
    """In evaluation, each clip comes this many times in a row, with different crops. 3 gives the
    left, the centre and the right, or goes from the top down in an upright video."""
    keep_video_index: Annotated[bool, BATCHES] = False
    """Add `video_index` to batches: the position of the clip's video or segment in its split."""
    shape_meta: Annotated[ShapeMeta | None, BATCHES] = None
    """The shapes of a policy's `obs` and `action`, in place of `size`."""
    obs_padding: Annotated[Literal["none", "same", "random"], BATCHES] = "same"
    """One `rgb` key, chosen at random, gets the clip. The others get zeros (`none`), the same clip
    (`same`) or clips of random videos (`random`)."""
    clip_len: Annotated[Length, BATCHES] = 16
    """The number of frames in a clip. With `images` it is 1 by default."""
    frame_skip: Annotated[Length, BATCHES] = 2
    """The distance between a clip's frames, as `frame_spacing` applies it."""
    frame_spacing: Annotated[Literal["linspace", "stride", "segments"], BATCHES] = "linspace"
    """`linspace` spreads a clip over `clip_len * frame_skip` frames, including both ends. `stride`
    takes frames exactly `frame_skip` apart. `segments` takes one from each equal part of the video:
    any in training, and the middle one in evaluation."""
    fps: Annotated[Rate | None, BATCHES] = None
    """Take this many frames a second by their timestamps, in place of `frame_skip` and
    `frame_spacing`. A frame may come twice if the video's rate is lower or varies."""
    frame_times: Annotated[tuple[_Seconds, ...] | None, BATCHES] = None
    """Take the frames that are shown at these seconds, such as `[-0.5, -0.1, 0]`, around a moment
    that is chosen for each clip. It replaces `clip_len`, `fps` and `frame_skip`."""
    clips_per_video: Annotated[Length, BATCHES] = 1
    """The number of clips that each video gives in an epoch."""
    clips_per_read: Annotated[Length, BATCHES] = 1
    """In training, decode this many clips of a video in one pass. They come side by side in the
    batch."""
    clip_sampling: Annotated[Literal["auto", "random", "even"], BATCHES] = "auto"
    """Where clips start. `auto` is random in shuffled passes over `train`, and even elsewhere."""
    on_short: Annotated[Literal["reject", "loop", "pad"], BATCHES] = "pad"
    """What to do with a video that is shorter than a clip: leave it out (`reject`), start it again
    (`loop`), or repeat its last frame (`pad`)."""

    cache: Annotated[Literal["none", "compact", "raw"], BATCHES] = "none"
    """Decode each frame once, at ingest. `compact` keeps lossy video, and `raw` the exact
    frames."""
    cache_size: Annotated[Size | None, BATCHES] = None
    """Cache whole frames that cover this `[height, width]`. A size above `size` keeps random crops
    sharp."""
    cache_max_bytes: PositiveInt = 100 * 10**9
    """The most that the cache may take, apart from caches for earlier options. An ingest that would
    exceed it or fill the disk stops before it caches anything. For `compact` that is an estimate,
    which is checked again while writing."""

    decoder: Annotated[Literal["pyav", "decord"], BATCHES] = "pyav"
    """`decord` gives the exact pixels of decord with torchvision's resize. It is slower, and needs
    the extra `decord` and Linux on x86-64. It reads no AV1 or folders of frames, corrects neither
    pixel shapes nor changes in mid-stream, and numbers the frames of files with edit lists
    differently."""
    stream_index: NonNegativeInt | None = None
    """The stream of the file to read; by default the one that FFmpeg finds best."""
    min_file_bytes: NonNegativeInt = 0
    """Files smaller than this are rejected."""
    max_file_bytes: PositiveInt | None = None
    """Files larger than this are rejected."""
    decode_timeout_seconds: PositiveFloat = 30
    """The deadline for decoding a clip. Indexing a file gets one more second for each 500 kB.
    Reading does not count, except when `decord` reads a local file."""
    max_bad_fraction: Ratio = MAX_BAD_FRACTION
    """The share of each split's videos that may be rejected at ingest, or fail in a loader. Unless
    it is 1, the ingest also stops if a split loses a whole class."""

    @property
    def splits(self) -> Splits:
        return Splits(val=self.val_ratio, test=self.test_ratio, seed=self.split_seed)

    @field_validator("group_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from error
        return pattern

    @field_validator("path_template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None:
            PathTemplate(template)
        return template

    @model_validator(mode="before")
    @classmethod
    def _count_frame_times(cls, values: Any) -> Any:
        times = values.get("frame_times") if isinstance(values, Mapping) else None
        if times and isinstance(times, list | tuple):
            return {**values, "clip_len": len(times)}
        return values

    @field_validator("frame_times")
    @classmethod
    def _check_times(cls, times: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if times is not None and (not times or list(times) != sorted(set(times))):
            raise ValueError("needs one or more different times, the earliest first")
        return times

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.images and "clip_len" not in self.model_fields_set:
            vars(self)["clip_len"] = 1  # a default, which `given` leaves out
        if not (self.index_paths or self.val_index_paths or self.test_index_paths):
            raise ValueError("`index_paths` is required: index files, folders or globs of videos")
        if not self.buckets and (self.size is None) == (self.shape_meta is None):
            raise ValueError("give either `size: [height, width]` or `shape_meta`")
        self.splits.check_ratios()
        for split in ("val", "test"):
            if getattr(self, f"{split}_ratio") and getattr(self, f"{split}_index_paths"):
                raise ValueError(f"give either `{split}_ratio` or `{split}_index_paths`")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("`classes` names a class twice; keep one")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for key, rival in (("path_column", "path_template"), ("end_column", "duration_column")):
            if getattr(self, key) and getattr(self, rival):
                raise ValueError(f"give either `{key}` or `{rival}`")
        if self.classes and self.label_type in ("number", "none"):
            raise ValueError(f"`label_type: {self.label_type}` has no classes; remove `classes`")
        if self.label_column and self.label_type == "none":
            raise ValueError("`label_type: none` reads no labels; remove `label_column`")
        for key, column in self.kept.items():
            if key in self.reserved_keys:
                raise ValueError(
                    f"a batch has a key `{key}` of its own; give the column another, as in "
                    f"`keep_columns: {{my_{key}: {column}}}`"
                )
        return self

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        seconds = self.audio.seconds if self.audio else None
        if isinstance(seconds, tuple) and not (seconds and len(seconds) == len(self.buckets)):
            raise ValueError(
                f"`audio.seconds` lists {len(seconds)} lengths for {len(self.buckets)} buckets; "
                "give one number, or one for each bucket"
            )
        if not self.buckets:
            return self
        rivals = {
            "shape_meta": self.shape_meta,
            "frame_times": self.frame_times,
            "crop: false": not self.crop,
        }
        for rival, is_set in rivals.items():
            if is_set:
                raise ValueError(f"`buckets` and `{rival}` both give a clip's shape; remove one")
        for number, bucket in enumerate(self.buckets):
            if not (bucket.size or self.size):
                raise ValueError(f"bucket {number} needs a `size: [height, width]`; add it")
        numbers: dict[BucketShape, int] = {}
        for number, shape in enumerate(self.shapes):
            first = numbers.setdefault(shape._replace(batch_size=None), number)
            if first != number:
                raise ValueError(f"buckets {first} and {number} both have {shape}; remove one")
        return self

    @model_validator(mode="after")
    def _check_clips(self) -> Self:
        if self.frame_times and self.audio:
            raise ValueError("`audio` needs evenly spaced frames; use `fps`, not `frame_times`")
        if self.fps and self.frame_spacing == "segments":
            raise ValueError("give either `fps` or `frame_spacing: segments`")
        if not self.crop and (self.shape_meta or self.crops_per_clip > 1 or self.crops_at_random):
            raise ValueError(
                "`crop: false` cannot go with `shape_meta`, `crops_per_clip` or "
                "`random_resized_crop`, which all crop; remove one"
            )
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.resize and not self.crop:
            raise ValueError("`resize` is for cropping, and `crop: false` crops none; remove one")
        cache_size = self.cache_size if self.cache != "none" else None
        if cache_size and min(cache_size) < (self.resize or 0):
            raise ValueError(f"`cache_size` is smaller than `resize: {self.resize}`; raise it")
        for config in self.per_bucket:
            size = config.frame_size
            if self.resize and self.resize < min(size):
                raise ValueError(f"`resize` is smaller than the clips' {list(size)}; raise it")
            # A bucket's videos have about its shape, so their short side is what must suffice.
            least = (min(size), min(size)) if self.buckets else size
            if cache_size and (cache_size[0] < least[0] or cache_size[1] < least[1]):
                raise ValueError(f"`cache_size` is smaller than the clips' {list(size)}; raise it")
            config._require_clips_fit()
        return self

    def _require_clips_fit(self) -> None:
        clip_bytes = self.clip_len * math.prod(self.frame_size) * 3
        if self.shape_meta:
            require_sample_fits(
                self.clip_len * self.shape_meta.step_bytes, "`clip_len` or `shape_meta`"
            )
        else:
            require_sample_fits(clip_bytes, "`clip_len` or `size`")
        for key in ("crops_per_clip", "clips_per_read"):
            remedy = f"`{key}`, whose clips are decoded as one"
            require_sample_fits(clip_bytes * getattr(self, key), remedy)

    @property
    def shapes(self) -> tuple[BucketShape, ...]:
        """Of the buckets, with the config's `size` and `clip_len` where one has none."""
        return tuple(map(self._shape_of, self.buckets))

    def _shape_of(self, bucket: Bucket) -> BucketShape:
        size = bucket.size or self.size
        assert size is not None
        return BucketShape(size, bucket.clip_len or self.clip_len, bucket.batch_size)

    @property
    def overridden_by_buckets(self) -> list[str]:
        """Those of `size` and `clip_len` that are set, although every bucket has its own."""
        keys = [key for key in ("size", "clip_len") if self.buckets and self.given().get(key)]
        return [key for key in keys if all(getattr(bucket, key) for bucket in self.buckets)]

    def in_bucket(self, number: int) -> Self:
        """The config of one bucket's clips, which has no buckets."""
        size, clip_len, _ = self._shape_of(self.buckets[number])
        options: dict[str, object] = {"buckets": (), "size": size, "clip_len": clip_len}
        if self.augment and self.crops_at_random:  # or a wide bucket would stretch every crop
            ratio = tuple(bound * size[1] / size[0] for bound in self.augment.ratio)
            options["augment"] = self.augment.model_copy(update={"ratio": ratio})
        if self.audio and isinstance(self.audio.seconds, tuple):
            options["audio"] = self.audio.model_copy(update={"seconds": self.audio.seconds[number]})
        return self.model_copy(update=options)

    @property
    def per_bucket(self) -> tuple[Self, ...]:
        """`in_bucket` for each bucket, or else the config itself."""
        return tuple(map(self.in_bucket, range(len(self.buckets)))) or (self,)

    @property
    def reserved_keys(self) -> tuple[str, ...]:
        """The keys that no column may take."""
        of_sound = _SOUND_KEYS if self.audio else ()
        return (*_RESERVED_KEYS, *of_sound, *([BUCKET] if self.buckets else []))

    @property
    def wants_frames(self) -> bool:
        return self.keys is None or not {"video", "obs"}.isdisjoint(self.keys)

    @property
    def wants_sound(self) -> bool:
        is_among_keys = self.keys is None or not set(_SOUND_KEYS).isdisjoint(self.keys)
        return self.audio is not None and is_among_keys

    @property
    def kept(self) -> dict[str, str]:
        """The column for each key that `keep_columns` adds to a batch."""
        if isinstance(self.keep_columns, dict):
            return self.keep_columns
        return {name: name for name in self.keep_columns}

    @property
    def time_columns(self) -> dict[str, str]:
        columns = {role: getattr(self, f"{role}_column") for role in ("start", "end", "duration")}
        return {role: name for role, name in columns.items() if name}

    @property
    def named_columns(self) -> list[str]:
        """Every column that an option gives a role, or keeps."""
        in_paths = PathTemplate(self.path_template).columns if self.path_template else []
        roles = [name for name in (self.path_column, self.label_column, self.split_column) if name]
        return [*in_paths, *roles, *self.time_columns.values(), *self.kept.values()]

    @property
    def compared_columns(self) -> list[str]:
        """The columns that `filter` tests."""
        return RowFilter(self.filter).columns

    @property
    def crops_at_random(self) -> bool:
        return self.augment is not None and self.augment.random_resized_crop

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.decode_timeout_seconds, self.decoder, self.stream_index)

    @property
    def fit(self) -> Fit:
        return self.resize or "cover"

    @property
    def cache_shape(self) -> list[Any]:
        """With buckets it is the first's. The others differ from it only in size."""
        whole = bool(self.augment or self.crops_per_clip > 1 or not self.crop or self.cache_size)
        if self.cache_size:
            return caching.shape_of(self.cache, self.cache_size, self.decoder, whole)
        return caching.shape_of(self.cache, self.frame_size, self.decoder, whole, self.fit)

    @property
    def frame_size(self) -> tuple[int, int]:
        """With buckets it is the first's."""
        if self.buckets:
            return self._shape_of(self.buckets[0]).size
        if self.shape_meta is not None:
            height, width = self.shape_meta.obs[self.shape_meta.views[0]].shape[:2]
            return height, width
        assert self.size is not None
        return self.size

    @property
    def by_time(self) -> bool:
        """Whether frames are chosen by their timestamps."""
        return bool(self.fps or self.frame_times)

    @property
    def clip_span(self) -> int:
        """The frames that a video needs for one clip. `by_time` it needs seconds instead."""
        if self.by_time:
            return 1
        if self.frame_spacing == "segments":
            return self.clip_len
        if self.frame_spacing == "stride":
            return (self.clip_len - 1) * self.frame_skip + 1
        return self.clip_len * self.frame_skip
