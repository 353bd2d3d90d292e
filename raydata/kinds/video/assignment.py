"""Which bucket a video goes to. That depends on the video and the config, and on no other video."""

from collections.abc import Callable, Iterator
from typing import TypedDict

import numpy as np

from raydata.core.order.buckets import BucketShape, aspect_gap
from raydata.core.store.report import Bars
from raydata.kinds.video.clips import fills
from raydata.kinds.video.config import VideoConfig

#: So many videos are judged at once, which keeps the work in the CPU's cache.
_CHUNK_VIDEOS = 1 << 14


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
    shapes = dict(enumerate(config.shapes))
    buckets = np.empty(len(frames), np.int32)
    for length in by_length:
        filled = {number: shape for number, shape in shapes.items() if shape.clip_len <= length}
        moving = {number: shape for number, shape in filled.items() if shape.clip_len > 1}
        rows = np.flatnonzero(longest == length)
        for start in range(0, len(rows), _CHUNK_VIDEOS):
            chunk = rows[start : start + _CHUNK_VIDEOS]
            buckets[chunk] = _nearest(moving or filled, sizes[chunk])
    return buckets


def _nearest(shapes: dict[int, BucketShape], sizes: np.ndarray) -> np.ndarray:
    sizes = np.asfortranarray(sizes, np.float64)
    best = np.zeros(len(sizes), np.int32)
    best_gaps = np.full(len(sizes), np.inf)
    best_lengths = np.zeros(len(sizes), np.int64)
    # The shortest and the smallest come first. So of two that are equally near, the later one wins
    # if it is longer, or if it needs no enlarging.
    for number in sorted(shapes, key=lambda number: (shapes[number].clip_len, shapes[number].area)):
        (height, width), length, _ = shapes[number]
        gaps = aspect_gap(sizes, (height, width))
        wins = gaps < best_gaps
        ties = np.flatnonzero(gaps == best_gaps)
        has_pixels = (sizes[ties, 0] >= height) & (sizes[ties, 1] >= width)
        wins[ties] = (best_lengths[ties] < length) | has_pixels
        np.putmask(best, wins, number)
        np.putmask(best_lengths, wins, length)
        np.minimum(best_gaps, gaps, out=best_gaps)
    return best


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
