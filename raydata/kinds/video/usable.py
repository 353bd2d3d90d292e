"""Which entries of an ingest are usable, and which frames each of them has."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.errors import BadSample
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.video.catalog import as_duration
from raydata.kinds.video.clips import NO_TIMES, cut_segment, shortfall
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import SET_IMAGES
from raydata.kinds.video.locating import Recordings
from raydata.media.recordings import Recording
from raydata.media.sources import FrameSource, Indexed, RecordingSummary
from raydata.media.stills import has_still_suffix


class UsableVideo(NamedTuple):
    #: Its entry's place among all.
    number: int
    recording: Recording
    indexed: Indexed
    summary: RecordingSummary
    first: int
    frames: int
    seconds: float | None
    rate: float | None


class Measures(NamedTuple):
    """What buckets are chosen by. An unknown duration is NaN."""

    sizes: np.ndarray
    frames: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, videos: Sequence[UsableVideo]) -> "Measures":
        return cls(
            sizes=np.array([video.summary["shown_size"] for video in videos], np.int64),
            frames=np.array([video.frames for video in videos], np.int64),
            seconds=np.array([as_duration(video.seconds) for video in videos], np.float64),
        )


class _TooShort(BadSample):
    """A sound video that the options leave out."""


class Vetting:
    """Finds each entry's frames, or rejects it."""

    def __init__(
        self,
        recordings: Recordings,
        indexed: dict[Recording, Indexed],
        config: VideoConfig,
        run: Ingestion,
    ) -> None:
        self._recordings = recordings
        self._indexed = indexed
        self._config = config
        self._run = run
        self._whole = functools.lru_cache(64)(self._read_index)
        self._clipped: list[Entry] = []
        #: The places of the entries that are rejected, and not just for being short.
        self.unreadable: list[int] = []

    def usable(self, entries: list[Entry]) -> list[UsableVideo]:
        videos = []
        for number, entry in enumerate(entries):
            try:
                videos.append(self._vet(number, entry))
            except BadSample as error:
                if not isinstance(error, _TooShort):
                    self.unreadable.append(number)
                self._run.reject(
                    entry.uri, f"{error} ({entry.place})" if entry.place else str(error)
                )
        if self._clipped:
            self._run.warn(
                f"{len(self._clipped):,} segments reach past their video and were cut to it, "
                f"such as {self._clipped[0].place}"
            )
        return videos

    def _vet(self, number: int, entry: Entry) -> UsableVideo:
        config = self._config
        if problem := entry.problem or self._recordings.problems.get(entry.uri):
            raise BadSample(problem)
        recording = self._recordings.usable[entry.uri]
        indexed = self._indexed[recording]
        summary = indexed.summary
        if summary is None:
            is_unasked = has_still_suffix(entry.uri) and not config.images
            raise BadSample(f"{indexed.reason}; {SET_IMAGES}" if is_unasked else indexed.reason)
        first = 0
        frames = summary["frames"]
        seconds = summary["seconds"]
        rate = indexed.rate or None
        if summary["seconds"] is None and not indexed.still:
            rate = config.source_fps
        clipped = False
        if indexed.still:  # it has no times, and a row's are for the videos among the rows
            seconds = None
        elif entry.segment:
            in_frames = config.time_unit == "frames"
            part, clipped = cut_segment(self._whole(recording), entry.segment, in_frames)
            first = part.first
            frames = part.count
            seconds = part.seconds
        elif seconds is None and config.source_fps:
            seconds = frames / config.source_fps
        if config.by_time and seconds is None and not indexed.still:
            raise BadSample(NO_TIMES)
        lack = shortfall(config, frames, seconds) if config.on_short == "reject" else None
        if lack:
            raise _TooShort(f"too short: {lack}; set on_short to loop or pad to keep it")
        if clipped:
            self._clipped.append(entry)
        return UsableVideo(
            number=number,
            recording=recording,
            indexed=indexed,
            summary=summary,
            first=first,
            frames=frames,
            seconds=seconds,
            rate=rate,
        )

    def _read_index(self, recording: Recording) -> FrameSource:
        index = self._indexed[recording].read(self._run.shards)
        return FrameSource.whole(recording.file.uri, index).with_rate(self._config.source_fps)
