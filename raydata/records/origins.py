"""Files that have moved or grown since an earlier ingest, whose work on them still holds.

A file's *origins* are the names under which each part of it was first read: all of it as it was
first seen, and then the file at each ingest that found lines appended.
"""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable
from typing import TypedDict

from raydata.core.io import storage
from raydata.core.io.storage import File, Reader
from raydata.core.store.ingestion import Ingestion
from raydata.formats.files import DataFile, FileRange, cut

_GROUP = "origins"
_HASHED_BYTES = 4 << 20
#: A file that has grown more often is cut anew, since each part is a task.
_MOST_ORIGINS = 128


class _SeenFile(TypedDict):
    uri: str
    size: int
    mtime_ns: int
    inode: int
    #: Of a file to which lines can be appended.
    checksum: str | None
    origins: list[File]


class FileOrigins:
    """Only local files have any, since others would have to be downloaded to be known again.

    Args:
        grows_from: the size from which a file of lines is hashed, to know later that it only grew.
    """

    def __init__(self, run: Ingestion, files: Iterable[DataFile], grows_from: int | None) -> None:
        self._run = run
        self._grows_from = grows_from
        earlier = itertools.chain.from_iterable(run.receipts(_GROUP, version=1).values())
        seen: list[_SeenFile] = sorted(earlier, key=lambda file: file["mtime_ns"])
        self._by_uri = {file["uri"]: file for file in seen}
        self._by_inode = {(file["inode"], file["size"], file["mtime_ns"]): file for file in seen}
        self._seen = {data.uri: self._look_at(data) for data in files if storage.is_local(data.uri)}

    def _look_at(self, data: DataFile) -> _SeenFile:
        uri, size, mtime_ns = data.file
        inode = os.stat(uri).st_ino
        now = _SeenFile(
            uri=uri,
            size=size,
            mtime_ns=mtime_ns,
            inode=inode,
            checksum=None,
            origins=[File(uri, size, mtime_ns)],
        )
        before = self._by_uri.get(uri)
        same = self._by_inode.get((inode, size, mtime_ns))
        # Inodes are used again, and archives give all of their files one time in whole seconds.
        if not mtime_ns % 10**9:
            same = None
        if before and (before["size"], before["mtime_ns"]) == (size, mtime_ns):
            same = before
        if same:
            now["checksum"] = same["checksum"]
            now["origins"] = same["origins"]
        elif self._grows_from is not None and size >= self._grows_from and _has_plain_lines(data):
            lengths = [before["size"], size] if before and before["size"] <= size else [size]
            *earlier, now["checksum"] = _checksums(uri, lengths)
            has_only_grown = before and before["checksum"] and earlier == [before["checksum"]]
            if before and has_only_grown and len(before["origins"]) < _MOST_ORIGINS:
                appended = now["origins"] if size > before["size"] else []
                now["origins"] = before["origins"] + appended
        return now

    def save(self) -> None:
        seen = list(self._seen.values())
        self._run.remember(_GROUP, seen, lambda: seen, version=1)

    def cut(self, data: DataFile, range_bytes: int) -> list[FileRange]:
        """As `formats.files.cut`, at the places where earlier ingests cut the file."""
        if data.uri not in self._seen:
            return cut(data, range_bytes)
        first, *later = (File(*origin) for origin in self._seen[data.uri]["origins"])
        if not later:
            return [dataclasses.replace(part, origin=first) for part in cut(data, range_bytes)]
        if not _has_plain_lines(data):
            return cut(data, range_bytes)
        as_it_was = dataclasses.replace(data, file=File(data.uri, first.size, first.mtime_ns))
        starts = [(part.start, first) for part in cut(as_it_was, range_bytes)]
        for before, origin in itertools.pairwise([first, *later]):
            starts += [(start, origin) for start in range(before.size, origin.size, range_bytes)]
        stops: list[int | None] = [*(start for start, _ in starts[1:]), None]
        return [
            FileRange(data, start, stop, weight=(stop or data.file.size) - start, origin=origin)
            for (start, origin), stop in zip(starts, stops, strict=True)
        ]


def _has_plain_lines(data: DataFile) -> bool:
    """Whether each of its lines can be read by itself, from any place."""
    if data.compression or not (data.text and data.text.splittable):
        return False
    if data.dialect:
        return not data.dialect.multiline
    return data.format in ("jsonl", "histories")


def _checksums(uri: str, lengths: list[int]) -> list[str | None]:
    """Of the file's first bytes, for each of the rising lengths. None if no line ends there."""
    state = hashlib.sha256()
    checksums = []
    with Reader(uri) as reader:
        for start, stop in itertools.pairwise([0, *lengths]):
            for offset in range(start, stop, _HASHED_BYTES):
                state.update(reader.read_at(offset, min(_HASHED_BYTES, stop - offset)))
            ends_a_line = stop > 0 and reader.read_at(stop - 1, 1) == b"\n"
            checksums.append(state.hexdigest()[:32] if ends_a_line else None)
    return checksums
