"""Finds the bytes of each entry: in a file, a folder of images, a tar or a shard of the store."""

import itertools
from collections.abc import Sequence

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.core.threads import map_in_threads
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import SET_IMAGES, is_video
from raydata.kinds.video.tars import TarSurvey, survey_tars
from raydata.media.recordings import (
    Member,
    Recording,
    as_one_file,
    images_in,
    series_of,
    split_member,
)
from raydata.media.sources import Indexed, index_all
from raydata.media.stills import SIGNATURE_BYTES, begins_as_still, has_still_suffix

_MISSING = "missing: there is no such file; check the index, or set video_root"


def _begins_as_still(recording: Recording) -> bool:
    with storage.Reader(recording.file.uri) as reader:
        offset = recording.member.offset if recording.member else 0
        return begins_as_still(reader.read_at(offset, SIGNATURE_BYTES))


class Recordings:
    """Finds what each entry names: a file, a member of a tar, or a folder of images."""

    def __init__(
        self,
        entries: Sequence[Entry],
        surveys: dict[File, TarSurvey],
        config: VideoConfig,
        run: Ingestion,
    ) -> None:
        """`surveys` are those of the tars that have been looked into already."""
        self._config = config
        #: By the entries' URIs: the usable recordings, and why the others are not.
        self.usable: dict[str, Recording] = {}
        self.problems: dict[str, str] = {}
        #: The files to watch for changes. Of a folder, only its first image and its last.
        self.sources: dict[File, None] = {}
        #: By their names, the shards that hold videos which cannot be read where they came from.
        self.copies: dict[str, Shard] = {}
        self._run = run
        self._tars: dict[str, File | None] = {file.uri: file for file in surveys}
        self._in_tars: dict[str, tuple[File, str]] = {}

        for entry in entries:
            if entry.copy:
                self._accept(entry.uri, self._in_copy(*entry.copy), [])
        distinct = {entry.uri: entry for entry in entries if not (entry.problem or entry.copy)}
        remote = [entry for uri, entry in distinct.items() if not storage.is_local(uri)]
        answers = map_in_threads(self._look, remote, 32, "raydata-videos")
        looks = {entry.uri: answer for entry, answer in zip(remote, answers, strict=True)}
        for uri, entry in distinct.items():
            self._add(uri, looks[uri] if uri in looks else self._look(entry))
        tars = dict.fromkeys(tar for tar, _ in self._in_tars.values())
        surveys = surveys | survey_tars([tar for tar in tars if tar not in surveys], config, run)
        self._add_members(surveys)
        #: Those of the usable recordings that are still images.
        self.stills = self._find_stills(entries) if config.images else set()

    def _find_stills(self, entries: Sequence[Entry]) -> set[Recording]:
        """By their suffixes, or without one by their first bytes."""
        stills = set()
        nameless = []
        for entry in entries:
            recording = self.usable.get(entry.uri)
            if recording is None or recording.series or is_video(entry.uri):
                continue
            if has_still_suffix(entry.uri) or entry.is_copy_of_still:
                stills.add(recording)
            elif not entry.copy:
                nameless.append(recording)
        is_local = all(storage.is_local(recording.file.uri) for recording in nameless)
        answers = map_in_threads(
            _begins_as_still, nameless, 1 if is_local else 32, "raydata-stills"
        )
        return stills | set(itertools.compress(nameless, answers))

    def index(self) -> dict[Recording, Indexed]:
        """The index of each usable recording."""
        distinct = dict.fromkeys(self.usable.values())
        videos = [recording for recording in distinct if recording not in self.stills]
        stills = [recording for recording in distinct if recording in self.stills]
        indexed = index_all(videos, self._config.decoding, self._run)
        if stills:
            indexed |= index_all(stills, self._config.decoding, self._run, are_stills=True)
        return indexed

    def _look(self, entry: Entry) -> File | list[File] | tuple[File, str]:
        """A file, the images of a folder, or a tar and a name in it. No images if it is none."""
        if known := entry.file or entry.images:
            return known
        if in_tar := split_member(entry.uri):
            tar_uri, name = in_tar
            if tar_uri not in self._tars:
                self._tars[tar_uri] = storage.stat(tar_uri)
            if tar := self._tars[tar_uri]:
                return tar, name
        return storage.stat(entry.uri) or images_in(entry.uri)

    def _add(self, uri: str, look: File | list[File] | tuple[File, str]) -> None:
        if isinstance(look, File):
            self._accept(uri, Recording(look), [look])
        elif isinstance(look, tuple):
            self._in_tars[uri] = look
        elif not look:
            self.problems[uri] = _MISSING
        else:
            try:
                recording = Recording(as_one_file(uri, look), series=series_of(look))
            except BadSample as error:
                is_settled = self._config.images or self._config.source_fps
                remedy = "" if is_settled else f"; or {SET_IMAGES}"
                self.problems[uri] = f"{error}{remedy}"
            else:
                self._accept(uri, recording, [look[0], look[-1]])

    def _add_members(self, surveys: dict[File, TarSurvey]) -> None:
        members = {
            tar: {name: Member(offset, size) for name, offset, size in survey["members"]}
            for tar, survey in surveys.items()
        }
        self.sources |= dict.fromkeys(surveys)
        for uri, (tar, name) in self._in_tars.items():
            if member := members[tar].get(name):
                copy = surveys[tar]["copy"]
                recording = self._in_copy(copy, member) if copy else Recording(tar, member)
                self._accept(uri, recording, [])
            else:
                fault = surveys[tar]["fault"]
                self.problems[uri] = f"missing: {storage.name(tar.uri)} has no member {name}"
                if fault:
                    self.problems[uri] += f", and is {fault}"

    def _in_copy(self, copy: Shard, member: Member) -> Recording:
        name = copy["shard"]
        self.copies[name] = copy
        return Recording(File(self._run.shards.uri(name), copy["bytes"], 0), member, shard=name)

    def _accept(self, uri: str, recording: Recording, sources: list[File]) -> None:
        if problem := self._size_problem(recording):
            self.problems[uri] = problem
        else:
            self.usable[uri] = recording
            self.sources |= dict.fromkeys(sources)

    def _size_problem(self, recording: Recording) -> str | None:
        config = self._config
        size = recording.size
        if size == 0:
            return "empty: it has 0 bytes"
        if size < config.min_file_bytes:
            return f"too small: {size:,} bytes, below min_file_bytes={config.min_file_bytes}"
        if config.max_file_bytes and size > config.max_file_bytes:
            return f"too large: {size:,} bytes, above max_file_bytes={config.max_file_bytes}"
        return None
