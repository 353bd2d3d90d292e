"""The size, length and buckets that `raydata init` proposes, from a glance at some files."""

import contextlib
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.kinds.detection import Line
from raydata.kinds.video.assignment import assign, cropped_share
from raydata.kinds.video.config import Bucket, VideoConfig
from raydata.media.recordings import (
    Member,
    Recording,
    images_in,
    list_members,
    plain_tar,
    series_of,
    split_member,
)
from raydata.media.stills import has_still_suffix, probe_stills

#: A compressed tar is unpacked only this far.
TAR_BYTES_SEEN = 64 << 20
_VIDEOS_SEEN = 16
#: If those differ in shape, buckets are proposed from this many.
_VIDEOS_FOR_BUCKETS = 96
_STILLS_SEEN = 256
_GLANCE_SECONDS = 30
_SHORTER_SIDE = 224
#: A bucket has about the area of a square of this side, and sides that are multiples of the next.
_BUCKET_SIDE = 256
_BUCKET_MULTIPLE = 16
_WIDE_RATIOS = (4 / 3, 3 / 2, 16 / 9, 2, 12 / 5, 3)
_RATIOS = (1, *_WIDE_RATIOS, *(1 / ratio for ratio in _WIDE_RATIOS))
_MOST_RATIOS = 5
#: Another aspect ratio must save this share of all pixels from being cropped.
_LEAST_GAIN = 0.005
#: The autoencoders of video generators take one frame and a multiple of 4 more.
_LENGTHS = (5, 9, 17, 33, 65, 129)
#: For videos whose lengths are not known.
_GUESSED_LENGTH = 17
#: A length is proposed for each of these shares: the longest that so many of the videos fill.
_FILLING_SHARES = (0.95, 0.75, 0.5, 0.25)
_FRAME_SKIP = 2


class Glance(NamedTuple):
    size: tuple[int, int]
    #: 0 if it is not known, and None for a still.
    rate: float | None
    #: Perhaps only about right, and 0 if it is not known.
    frames: float


class Glances(NamedTuple):
    #: Of those that could be opened.
    seen: list[Glance]
    bad_share: float


def _spread(items: Sequence[Any], count: int) -> Sequence[Any]:
    return items[:: len(items) // count + 1]


class _Glancer(contextlib.ExitStack):
    """Opens the start of files, folders of frames and members of tars. It lists each tar once."""

    def __init__(self) -> None:
        super().__init__()
        self._sandbox = self.enter_context(contextlib.closing(Sandbox()))
        self._tar = functools.cache(self._open_tar)

    def _open_tar(self, uri: str) -> tuple[str, dict[str, Member]]:
        plain = self.enter_context(plain_tar(uri, TAR_BYTES_SEEN))
        return plain, list_members(uri, plain)[0]

    def glance(self, uri: str) -> Glance:
        in_tar = split_member(uri)
        if in_tar and storage.stat(in_tar[0]):
            tar, name = in_tar
            plain, members = self._tar(tar)
            if name not in members:
                raise InputError(f"{name} is not at the start of {tar}.")
            return self._at_file(name, Recording(File(plain, 0, 0), members[name]))
        if images := images_in(uri):
            return Glance(self._at_video(Recording(images[0])).size, 0, len(images))
        return self._at_file(uri, Recording(storage.stat(uri) or File(uri, 0, 0)))

    def _at_file(self, name: str, recording: Recording) -> Glance:
        if has_still_suffix(name):
            (index,) = probe_stills(self._sandbox, _GLANCE_SECONDS, [recording])
            if isinstance(index, BadSample):
                raise index
            return Glance(index.shown_size, None, 1)
        glance = self._at_video(recording)
        if glance.rate is None:
            raise BadSample("no video: it is one image")
        return glance

    def _at_video(self, recording: Recording) -> Glance:
        arguments = recording.file.uri, *(recording.member or ())
        function = "raydata.media.probe:glance"
        size, rate, seconds = self._sandbox.call(function, _GLANCE_SECONDS, *arguments)
        return Glance(size, rate, (rate or 0) * seconds)

    def at_some(self, uris: Sequence[str], count: int) -> Glances:
        tried = _spread(uris, count)
        seen = []
        bad = 0
        for uri in tried:
            try:
                seen.append(self.glance(uri))
            except BadSample:
                bad += 1
            except InputError:
                continue
        return Glances(seen, bad / len(tried) if seen else 0)


def glance_at_some(uris: Sequence[str]) -> Glances:
    """At some of the videos and some of the stills, however few the one are among the other."""
    stills = [uri for uri in uris if has_still_suffix(uri)]
    videos = [uri for uri in uris if not has_still_suffix(uri)]
    with _Glancer() as glancer:
        of_stills = glancer.at_some(stills, _STILLS_SEEN)
        of_videos = glancer.at_some(videos, _VIDEOS_SEEN)
        seen = of_videos.seen
        if len(videos) > _VIDEOS_SEEN and seen and len(_bucket_sizes(seen)) > 1:
            seen = glancer.at_some(videos, _VIDEOS_FOR_BUCKETS).seen
    bad = of_stills.bad_share * len(stills) + of_videos.bad_share * len(videos)
    return Glances([*seen, *of_stills.seen], bad / max(len(uris), 1))


def are_photos(folders: Sequence[str]) -> bool:
    """The frames of a video are a numbered series, and of one size."""
    with _Glancer() as glancer:
        for images in filter(None, map(images_in, folders[:2])):
            try:
                series_of(images)
                sizes = {glancer.glance(image.uri).size for image in _spread(images, _VIDEOS_SEEN)}
            except BadSample:
                return True
            if len(sizes) > 1:
                return True
    return False


def shape_lines(seen: list[Glance], images: bool, has_segments: bool) -> list[Line]:
    """Stills among videos need buckets. Otherwise those are for the user to switch on."""
    videos = [glance for glance in seen if glance.rate is not None]
    if has_segments:  # a file's length says nothing of theirs
        videos = [glance._replace(frames=0) for glance in videos]
    stills = [glance for glance in seen if glance.rate is None]
    if not seen and images:
        return [Line("size", [_SHORTER_SIDE] * 2, "height and width; a guess")]
    if not seen:
        size = Line("size", [180, 320], "height and width; a guess, as no video could be opened")
        return [size, Line("clip_len", 16), Line("frame_skip", _FRAME_SKIP)]
    spacing = _spacing_line(videos)
    buckets = _bucket_line(videos, stills, spacing)
    if videos and stills:
        return [spacing, buckets]
    offered = [buckets._replace(optional=True)] if len(buckets.value) > 1 else []
    if stills:
        return [_size_line(stills, "images"), *offered]
    return [_size_line(videos, "videos"), Line("clip_len", 16), spacing, *offered]


def _size_line(seen: list[Glance], what: str) -> Line:
    by_shape = sorted((glance.size for glance in seen), key=lambda size: size[1] / size[0])
    height, width = by_shape[len(by_shape) // 2]
    scale = min(_SHORTER_SIDE / min(height, width), 1)
    scaled = [max(2 * round(side * scale / 2), 2) for side in (height, width)]
    return Line("size", scaled, f"height and width; the {what} have {height} and {width}")


def _spacing_line(videos: list[Glance]) -> Line:
    rates = [glance.rate or 0 for glance in videos]
    if not rates or not all(rates):
        return Line("frame_skip", _FRAME_SKIP)
    rate = statistics.median_low(rates)
    fps = round(rate / max(round(rate / 15), 1), 3)
    span = " to ".join(dict.fromkeys(f"{bound:.4g}" for bound in (min(rates), max(rates))))
    return Line("fps", fps, f"the videos have {span}")


def _bucket_sizes(seen: list[Glance]) -> list[tuple[int, int]]:
    """Of the usual aspect ratios, one after another the one that saves the most from cropping."""
    sizes = np.array([glance.size for glance in seen])
    side = min(math.sqrt(np.median(sizes.prod(axis=1))), _BUCKET_SIDE)
    exact = side * np.sqrt([[1 / ratio, ratio] for ratio in _RATIOS])
    candidates = _BUCKET_MULTIPLE * np.maximum(np.round(exact / _BUCKET_MULTIPLE), 1).astype(int)
    shares = cropped_share(sizes[:, None], candidates)
    nearest = np.unique(shares.argmin(axis=1))  # a compromise would suit none of the pictures
    cropped = np.ones(len(sizes))
    chosen: list[tuple[int, int]] = []
    for _ in range(_MOST_RATIOS):
        with_each = np.minimum(cropped[:, None], shares[:, nearest])
        best = with_each.mean(axis=0).argmin()
        if chosen and cropped.mean() - with_each[:, best].mean() < _LEAST_GAIN:
            break
        cropped = with_each[:, best]
        height, width = candidates[nearest[best]].tolist()
        chosen.append((height, width))
    return sorted(chosen)


def _bucket_lengths(videos: list[Glance], spacing: Line) -> list[int]:
    measured = [glance for glance in videos if glance.frames]
    if not measured:
        return [_GUESSED_LENGTH]
    if spacing.key == "fps":
        frames = [glance.frames / (glance.rate or 1) * spacing.value for glance in measured]
    else:
        frames = [glance.frames / _FRAME_SKIP for glance in measured]
    longest = np.quantile(frames, 1 - np.array(_FILLING_SHARES), method="lower")
    places = np.maximum(np.searchsorted(_LENGTHS, longest, "right") - 1, 0)
    return sorted({_LENGTHS[place] for place in places})


def _bucket_line(videos: list[Glance], stills: list[Glance], spacing: Line) -> Line:
    """Only the buckets that one of these files would go to."""
    buckets = []
    if stills:
        buckets += [Bucket(size=size, clip_len=1) for size in _bucket_sizes(stills)]
    if videos:
        lengths = _bucket_lengths(videos, spacing)
        sizes = _bucket_sizes(videos)
        buckets += [Bucket(size=size, clip_len=length) for length in lengths for size in sizes]
    seen = [*videos, *stills]
    config = VideoConfig(index_paths=("/",), buckets=tuple(buckets), **{spacing.key: spacing.value})
    shown_sizes = np.array([glance.size for glance in seen])
    frames = np.array([glance.frames or math.inf for glance in seen])
    seconds = frames / np.array([glance.rate or math.nan for glance in seen])
    numbers = assign(config, shown_sizes, frames, seconds)
    cropped = cropped_share(shown_sizes, np.array([bucket.size for bucket in buckets])[numbers])
    used = [buckets[number] for number in np.unique(numbers)]
    values = [bucket.model_dump(mode="json", exclude_unset=True) for bucket in used]
    comment = f"they crop {cropped.mean():.0%} of {len(seen)} files; each may have a batch_size"
    return Line("buckets", values, comment)
