"""Which bucket a video goes to. That depends on the video and the config, and on no other video."""

from collections.abc import Callable, Iterator
from typing import TypedDict

import numpy as np

from raydata.core.order.buckets import BucketShape, aspect_gap
from raydata.core.store.report import Bars
from raydata.kinds.video.clips import fills
from raydata.kinds.video.config import VideoConfig

#: No frame has a side of this many pixels.
_SIDE_LIMIT = 1 << 21


class BucketSummary(TypedDict):
    size: list[int]
    clip_len: int
    videos: int
    #: The mean share of a video's pixels that its crop leaves out.
    cropped: float


def assign(
    config: VideoConfig, sizes: np.ndarray, frames: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    """Each video's bucket, from its height and width as shown. An unknown duration is NaN.

    Among the buckets whose length it fills, or else the shortest, that is the one with the nearest
    aspect ratio, then the longest, and then the largest for which it need not be enlarged. A bucket
    of one frame takes a video only if it fills no other.
    """
    by_length = {of_bucket.clip_len: of_bucket for of_bucket in config.per_bucket}
    longest = np.full(len(frames), min(by_length), np.int64)
    for length in sorted(by_length):
        longest[fills(by_length[length], frames, seconds)] = length
    # Videos come in few shapes, and each is judged once.
    keys = (longest * _SIDE_LIMIT + sizes[:, 0]) * _SIDE_LIMIT + sizes[:, 1]
    distinct = np.unique(keys)
    lengths, packed = np.divmod(distinct, _SIDE_LIMIT**2)
    buckets = _best_buckets(config, np.stack(np.divmod(packed, _SIDE_LIMIT), axis=1), lengths)
    return np.asarray(buckets[np.searchsorted(distinct, keys)])


def _best_buckets(config: VideoConfig, sizes: np.ndarray, longest: np.ndarray) -> np.ndarray:
    """Each criterion is a table of videos by buckets, and settles only what the earlier tie."""
    bucket_sizes = np.array([shape.size for shape in config.shapes])
    lengths = np.array([shape.clip_len for shape in config.shapes])
    areas = bucket_sizes.prod(axis=1)
    enlarges = (sizes[:, None] < bucket_sizes).any(axis=2)
    criteria = (
        lengths > longest[:, None],
        lengths == 1,
        aspect_gap(sizes[:, None], bucket_sizes),
        -lengths,
        np.where(enlarges, areas, -areas),
    )
    candidates = np.ones(enlarges.shape, bool)
    for criterion in criteria:
        costs = np.where(candidates, criterion, np.inf)
        candidates = costs == costs.min(axis=1, keepdims=True)
    return np.asarray(candidates.argmax(axis=1), np.int32)


def cropped_share(sizes: np.ndarray, bucket_sizes: np.ndarray) -> np.ndarray:
    """The share of each picture that is lost when it is scaled to cover a size, and cut to it."""
    return np.asarray(1 - 1 / aspect_gap(sizes, bucket_sizes))


def summarise(
    config: VideoConfig,
    sizes: np.ndarray,
    frames: np.ndarray,
    seconds: np.ndarray,
    warn: Callable[[str], None],
) -> list[BucketSummary]:
    shapes = config.shapes
    buckets = assign(config, sizes, frames, seconds)
    bucket_sizes = np.array([shape.size for shape in shapes])[buckets]
    cropped = cropped_share(sizes, bucket_sizes)
    if config.resize:
        resized_areas = sizes.prod(axis=1) * (config.resize / sizes.min(axis=1)) ** 2
        covers = (sizes * config.resize >= bucket_sizes * sizes.min(axis=1)[:, None]).all(axis=1)
        cropped = np.where(covers, 1 - bucket_sizes.prod(axis=1) / resized_areas, cropped)
    counts = np.bincount(buckets, minlength=len(shapes))
    means = np.bincount(buckets, cropped, len(shapes)) / np.maximum(counts, 1)
    if empty := [f"{number} ({shapes[number]})" for number in np.flatnonzero(counts == 0)]:
        warn(f"no video goes to the bucket{'s' * (len(empty) > 1)} {', '.join(empty)}")
    return [
        BucketSummary(
            size=list(shape.size), clip_len=shape.clip_len, videos=count, cropped=round(mean, 4)
        )
        for shape, count, mean in zip(shapes, counts.tolist(), means.tolist(), strict=True)
    ]


def figures(summaries: list[BucketSummary]) -> Iterator[Bars]:
    if not summaries:
        return
    by_name = {}
    for number, summary in enumerate(summaries):
        height, width = summary["size"]
        by_name[f"{number}: {BucketShape((height, width), summary['clip_len'], None)}"] = summary
    yield Bars(
        "Buckets",
        {name: summary["videos"] for name, summary in by_name.items()},
        "Videos in each, over all splits. In training, one too small for a batch joins another.",
    )
    yield Bars(
        "Pixels cropped",
        {name: round(100 * summary["cropped"], 1) for name, summary in by_name.items()},
        "The percentage of a video's pixels that its bucket's crop leaves out, on average.",
    )
