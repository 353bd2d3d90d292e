"""Finds the frames of each camera of an episode."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.kinds.episodes.form import Listed, Span
from raydata.kinds.episodes.reading import Read
from raydata.media.recordings import Recording
from raydata.media.sources import Decoding, Indexed, RecordingSummary, index_all


class Frames(NamedTuple):
    recording: Recording
    indexed: Indexed
    summary: RecordingSummary
    first: int = 0
    #: The shard that it is, if it is no video of the dataset's.
    packed: Shard | None = None


class Cameras:
    def __init__(self, episodes: Iterable[Listed], decoding: Decoding, run: Ingestion) -> None:
        uris = (span.uri for episode in episodes for span in episode.videos.values())
        self.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        run.will_read(list(self.files.values()))
        self._indexed = index_all([Recording(file) for file in self.files.values()], decoding, run)
        self._shards = run.shards
        self._times = functools.lru_cache(16)(self._read_times)
        #: The videos that have more frames than their episode has steps.
        self.too_long: list[str] = []

    def of(self, episode: Listed, read: Read) -> dict[str, Frames]:
        found = {key: self._in_video(span, read["steps"]) for key, span in episode.videos.items()}
        for key, own in read["packed"].items():
            file = File(self._shards.uri(own["file"]["shard"]), own["file"]["bytes"], 0)
            indexed = Indexed(None, own["index"], own["row"], None, own["summary"])
            found[key] = Frames(Recording(file), indexed, own["summary"], packed=own["file"])
        return found

    def _in_video(self, span: Span, steps: int) -> Frames:
        if span.uri not in self.files:
            raise BadSample(f"missing: there is no video {span.uri}")
        recording = Recording(self.files[span.uri])
        indexed = self._indexed[recording]
        if indexed.summary is None:
            raise BadSample(f"{indexed.reason} ({span.uri})")
        first = span.first
        stop = indexed.summary["frames"]
        # If the lengths add up to the file, they place every episode. Only otherwise do times.
        if span.total not in (None, stop):
            first = self._frame_at(recording, span.start_seconds)
            if span.next_seconds is not None:
                stop = self._frame_at(recording, span.next_seconds)
        elif span.total is not None:
            stop = first + steps
        if stop - first < steps:
            raise BadSample(
                f"too short: it has {steps} steps, and {stop - first} frames in {span.uri}"
            )
        if stop - first > steps:
            self.too_long.append(span.uri)
        return Frames(recording, indexed, indexed.summary, first)

    def _frame_at(self, recording: Recording, seconds: float) -> int:
        """The nearest one, or the count of frames for a time past them all."""
        times = self._times(recording)
        half = float(np.median(np.diff(times))) / 2 if len(times) > 1 else 0
        return int(np.searchsorted(times, seconds - half))

    def _read_times(self, recording: Recording) -> np.ndarray:
        return self._indexed[recording].read(self._shards).frame_times
