"""Finds the frames of each camera of an episode, and checks that they are in step with it."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import checksum
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, cached
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers.base import ListedEpisode, VideoSpan
from raydata.kinds.episodes.reading import EpisodeReceipt
from raydata.media.index import FrameIndex
from raydata.media.recordings import Recording
from raydata.media.sources import FrameSource, Indexed, RecordingSummary, index_all


class CameraFrames(NamedTuple):
    recording: Recording
    indexed: Indexed
    summary: RecordingSummary
    first: int = 0
    #: The shard that it is, if it is no video of the dataset's.
    packed: Shard | None = None
    is_bgr: bool = False


class UsableEpisode(NamedTuple):
    listed: ListedEpisode
    read: EpisodeReceipt
    cameras: dict[str, CameraFrames]


def frames_hash(cameras: Mapping[str, FrameSource]) -> str:
    """The same for the same encoded frames, wherever in their files they lie."""
    packets = b""
    for _, source in sorted(cameras.items()):
        shown = source.index.frame_packets[source.first : source.first + source.count]
        packets += source.index.packet_checksums[shown].tobytes()
    return checksum(packets)


def commonest_decoders(episodes: Sequence[UsableEpisode]) -> dict[str, str]:
    return {
        key: statistics.mode(episode.cameras[key].summary["codec"] for episode in episodes)
        for key in episodes[0].cameras
    }


class Cameras:
    def __init__(
        self, episodes: Iterable[ListedEpisode], config: EpisodesConfig, run: Ingestion
    ) -> None:
        uris = (span.uri for episode in episodes for span in episode.videos.values())
        self.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        run.will_read(list(self.files.values()))
        recordings = [Recording(file) for file in self.files.values()]
        self._indexed = index_all(recordings, config.decoding, run)
        self._config = config
        self._shards = run.shards
        self._indexes_in = cached(lambda shard: run.shards.table(shard)["index"], 64)
        #: The videos that have a few more frames than their episode has steps.
        self.too_long: list[str] = []

    def of(self, episode: ListedEpisode, read: EpisodeReceipt) -> dict[str, CameraFrames]:
        cameras = {key: self._in_video(span, read["steps"]) for key, span in episode.videos.items()}
        for key, packed in read["packed"].items():
            file = File(self._shards.uri(packed["file"]["shard"]), packed["file"]["bytes"], 0)
            indexed = Indexed(None, packed["index"], packed["row"], None, packed["summary"])
            cameras[key] = CameraFrames(
                Recording(file), indexed, packed["summary"], packed=packed["file"]
            )
        named = self._config.bgr_keys
        swapped = read["bgr_keys"] if named is None else self._config.dataset_keys(named, cameras)
        return {key: frames._replace(is_bgr=key in swapped) for key, frames in cameras.items()}

    def hash_of(self, episode: UsableEpisode) -> str:
        steps = episode.read["steps"]
        sources = {
            key: FrameSource("", self._index_at(frames.indexed), frames.first, steps)
            for key, frames in episode.cameras.items()
        }
        return frames_hash(sources)

    def _in_video(self, span: VideoSpan, steps: int) -> CameraFrames:
        if span.uri not in self.files:
            raise span.missing()
        recording = Recording(self.files[span.uri])
        indexed = self._indexed[recording]
        if indexed.summary is None:
            raise BadSample(f"{indexed.reason} ({span.uri})")
        frames = span.frames(
            steps,
            indexed.summary["frames"],
            lambda: self._index_at(indexed).frame_times,
            self._config,
        )
        if len(frames) > steps:
            self.too_long.append(span.uri)
        return CameraFrames(recording, indexed, indexed.summary, frames.start)

    def _index_at(self, indexed: Indexed) -> FrameIndex:
        return FrameIndex.from_row(self._indexes_in(indexed.shard)[indexed.row])
