"""The stages of an ingest that options ask for: the cache of frames, and the index of sound."""

from typing import Any, NamedTuple

from raydata.core.store.ingestion import Ingestion
from raydata.kinds.video import assignment, sound
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.usable import Measures, UsableVideo
from raydata.media import cache, soundtracks
from raydata.media.recordings import Recording


class CachedFrames(NamedTuple):
    #: For each video, its catalog's columns on the cache.
    cells: list[dict[str, object]]
    report: dict[str, Any] | None


def cache_frames(
    usable: list[UsableVideo],
    measures: Measures,
    shape: cache.CacheShape,
    config: VideoConfig,
    run: Ingestion,
) -> CachedFrames:
    """Each video is cached at its own bucket's size, unless `cache_size` gives one for all."""
    if config.cache == "none":
        return CachedFrames([{}] * len(usable), None)
    sizes: list[tuple[int, int] | None] = [None] * len(usable)
    if config.buckets and not config.cache_size:
        shapes = config.shapes
        sizes = [shapes[bucket].size for bucket in assignment.assign(config, *measures).tolist()]
    wanted: dict[tuple[Recording, tuple[int, int] | None], cache.Wanted] = {}
    for video, size in zip(usable, sizes, strict=True):
        sized = cache.at_size(shape, size) if size else shape
        frames = wanted.setdefault(
            (video.recording, size), cache.Wanted(video.recording, video.indexed, sized, [])
        )
        frames.ranges.append((video.first, video.first + video.frames))
    built, report = cache.build(list(wanted.values()), config, run)
    pieces = dict(zip(wanted, built, strict=True))
    cells: list[dict[str, object]] = []
    for video, size in zip(usable, sizes, strict=True):
        cell = cache.as_cell(pieces[video.recording, size], video.first, video.frames)
        cells.append({"cache": cell, "cached_at": size})
    return CachedFrames(cells, report)


def index_sound(
    usable: list[UsableVideo], cached: CachedFrames, config: VideoConfig, run: Ingestion
) -> soundtracks.Soundtracks | None:
    if config.audio is None:
        return None
    parts = [
        soundtracks.VideoPart(
            recording=video.recording,
            indexed=video.indexed,
            first=video.first,
            frames=video.frames,
            seconds=video.seconds,
        )
        for video in usable
    ]
    sounds = soundtracks.build(parts, config, run, cached.report["bytes"] if cached.report else 0)
    sound.warn_of_padding(sounds.content, parts, config, run.warn)
    return sounds
