"""Finds what each entry names: a file, a member of a tar, or a folder of images."""

from collections.abc import Sequence

from raydata.core.errors import BadSample
from raydata.core.io import roots, storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.tar_samples import Survey, survey
from raydata.media.folders import as_one_file, images_in, series_of
from raydata.media.sources import Recording
from raydata.media.tars import Member, split_member

_MISSING = "missing: there is no such file; check the index, or set video_root"


class Recordings:
    def __init__(
        self,
        entries: Sequence[Entry],
        surveys: dict[File, Survey],
        config: VideoConfig,
        run: Ingestion,
    ) -> None:
        """`surveys` are those of the tars that have been looked into already."""
        self._config = config
        #: By the entries' URIs: the usable recordings, and why the others are not.
        self.found: dict[str, Recording] = {}
        self.problems: dict[str, str] = {}
        #: The files to watch for changes. Of a folder, only its first image and its last.
        self.sources: dict[File, None] = {}
        self._tars: dict[str, File | None] = {file.uri: file for file in surveys}
        self._in_tars: dict[str, tuple[File, str]] = {}

        distinct = {entry.uri: entry for entry in entries if not entry.problem}
        remote = [entry for uri, entry in distinct.items() if not storage.is_local(uri)]
        with roots.thread_pool(32) as threads:
            looks = dict(zip((e.uri for e in remote), threads.map(self._look, remote), strict=True))
        for uri, entry in distinct.items():
            self._add(uri, looks[uri] if uri in looks else self._look(entry))
        tars = dict.fromkeys(tar for tar, _ in self._in_tars.values())
        surveys = surveys | survey([tar for tar in tars if tar not in surveys], config, run)
        self._add_members(surveys)

    def _look(self, entry: Entry) -> File | list[File] | tuple[File, str]:
        """A file, the images of a folder, or a tar and a name in it. No images if it is none."""
        if known := entry.file or entry.images:
            return known
        if in_tar := split_member(entry.uri):
            if in_tar[0] not in self._tars:
                self._tars[in_tar[0]] = storage.stat(in_tar[0])
            if tar := self._tars[in_tar[0]]:
                return tar, in_tar[1]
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
                self.problems[uri] = str(error)
            else:
                self._accept(uri, recording, [look[0], look[-1]])

    def _add_members(self, surveys: dict[File, Survey]) -> None:
        members = {
            tar: {name: Member(offset, size) for name, offset, size in found["members"]}
            for tar, found in surveys.items()
        }
        self.sources |= dict.fromkeys(surveys)
        for uri, (tar, name) in self._in_tars.items():
            if member := members[tar].get(name):
                self._accept(uri, Recording(tar, member), [])
            else:
                fault = surveys[tar]["fault"]
                self.problems[uri] = f"missing: {storage.name(tar.uri)} has no member {name}"
                if fault:
                    self.problems[uri] += f", and is {fault}"

    def _accept(self, uri: str, recording: Recording, sources: list[File]) -> None:
        if problem := self._size_problem(recording):
            self.problems[uri] = problem
        else:
            self.found[uri] = recording
            self.sources |= dict.fromkeys(sources)

    def _size_problem(self, recording: Recording) -> str | None:
        config = self._config
        size = recording.size
        may_be_long = config.time_columns or recording.series
        if size == 0:
            return "empty: it has 0 bytes"
        if size < config.min_file_bytes:
            return f"too small: {size:,} bytes, below min_file_bytes={config.min_file_bytes}"
        if size > config.max_file_bytes and ("max_file_bytes" in config.given() or not may_be_long):
            return f"too large: {size:,} bytes, above max_file_bytes={config.max_file_bytes}"
        return None
