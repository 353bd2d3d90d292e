"""What has one index of frames: a file, a folder of numbered images, or a member of a tar."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import math
import os
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, InputError
from raydata.core.io import roots, storage, uris
from raydata.core.io.storage import File, Reader
from raydata.core.order.hashing import hash_text
from raydata.formats.streams import detect_compression, read_blocks
from raydata.media.index import FrameIndex, content_key_of

_IMAGE = re.compile(r"(?i)[^.].*\.(jpe?g|png|webp|bmp|tiff?)")
_DIGITS = re.compile(r"\d{1,18}", re.ASCII)
_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz)(\?\w[\w-]*=.*)?$")
_MEMBER = re.compile(r"(?is)(.+?\.(?:tar(?:\.(?:gz|bz2|xz|zstd?|lz4))?|tgz))/(.+)")
#: A video's header usually comes in one read with the small members before it.
_BUFFER_BYTES = 32 << 10
#: Of a long name, or of a member's extended attributes.
_MAX_HEADER_BYTES = 1 << 20
_HASHED_BYTES = 8 << 20


class Series(NamedTuple):
    """The images `names % number`."""

    names: str
    numbers: range


class Member(NamedTuple):
    offset: int
    size: int


class Recording(NamedTuple):
    """What has one `FrameIndex`, however many sources lie in it."""

    file: File
    #: Where it lies, if the file is a tar.
    member: Member | None = None
    #: Its images, if the file stands for a folder.
    series: Series | None = None
    #: The file's name among the store's shards, if it is a copy that the ingest made.
    shard: str | None = None

    @property
    def size(self) -> int:
        return self.member.size if self.member else self.file.size

    @property
    def key(self) -> tuple[str | int | float, ...]:
        """Changes with its content. As JSON it is a flat list."""
        return (*self.file, *(self.member or ()))

    def stamp(self) -> str:
        """Changes when another local file takes its name, even one of the same size and time."""
        if self.member or self.series or not storage.is_local(self.file.uri):
            return ""
        status = os.stat(self.file.uri)
        return f"{status.st_ino}-{status.st_ctime_ns}"

    def checksum(self, index: FrameIndex | None = None) -> str:
        """Of all of its bytes, wherever they lie. The `index` of a folder has that already."""
        if self.series:
            return index.content_key if index else self._checksum_of_images(self.series)
        start = self.member.offset if self.member else 0
        stop = start + self.size
        state = hashlib.sha256()
        with Reader(self.file.uri) as reader:
            for offset in range(start, stop, _HASHED_BYTES):
                state.update(reader.read_at(offset, min(_HASHED_BYTES, stop - offset)))
        return state.hexdigest()[:32]

    def _checksum_of_images(self, series: Series) -> str:
        checksums = []
        sizes = []
        for number in series.numbers:
            image = storage.read_bytes(storage.join(self.file.uri, series.names % number))
            checksums.append(zlib.crc32(image))
            sizes.append(len(image))
        return content_key_of(np.array(checksums, np.uint32), np.array(sizes, np.int32))

    def adopt(self, index: FrameIndex) -> FrameIndex:
        """Its index, from that of a recording with the same `checksum`."""
        if self.series:
            numbers = np.array(self.series.numbers, np.int64)
            return dataclasses.replace(index, image_names=self.series.names, packet_offsets=numbers)
        offset, size = self.member or (0, 0)
        return dataclasses.replace(index, member_offset=offset, member_size=size)

    def probe(
        self, sandbox: Sandbox, seconds: float, stream_index: int | None, check_colours: bool
    ) -> FrameIndex:
        uri = self.file.uri
        index: FrameIndex
        if self.series:
            index = sandbox.call("raydata.media.probe:probe_images", seconds, uri, *self.series)
        else:
            arguments = uri, stream_index, check_colours, *(self.member or ())
            index = sandbox.call("raydata.media.probe:probe", seconds, *arguments)
        return index


def is_image(path: str) -> bool:
    return _IMAGE.fullmatch(storage.name(path)) is not None


def images_in(folder: str) -> list[File]:
    if not storage.is_folder(folder):
        return []
    return [file for file in storage.list_files(folder, recursive=False) if is_image(file.uri)]


def as_one_file(folder: str, images: Sequence[File]) -> File:
    """An identity for the folder that changes when any of its images does."""
    stamp = hash_text(repr([(storage.name(uri), size, time) for uri, size, time in images]))
    return File(folder, sum(file.size for file in images), stamp >> 1)


def series_of(images: Sequence[File]) -> Series:
    """They must be one series without a gap, since a lost frame would renumber the rest."""
    digits_by_name = {}
    for name in (storage.name(file.uri) for file in images):
        runs = list(_DIGITS.finditer(name))
        if not runs:
            raise BadSample(f"unsupported: {name} has no frame number; move it out of the folder")
        digits_by_name[name] = runs
    # The frame's number is the last one in the names that is not the same in all.
    places = range(-1, -min(map(len, digits_by_name.values())) - 1, -1)
    place = next(
        (at for at in places if len({runs[at][0] for runs in digits_by_name.values()}) > 1), -1
    )
    order = sorted(digits_by_name, key=lambda name: int(digits_by_name[name][place][0]))
    numbers = [int(digits_by_name[name][place][0]) for name in order]
    first = digits_by_name[order[0]][place]
    before = order[0][: first.start()].replace("%", "%%")
    after = order[0][first.end() :].replace("%", "%%")
    pattern = f"{before}%0{len(first[0])}d{after}"
    for name, number in zip(order, numbers, strict=True):
        if name != pattern % number:
            raise BadSample(
                f"unsupported: {order[0]} and {name} are not of one numbered series; give each "
                "series a folder of its own"
            )
    step = min((b - a for a, b in itertools.pairwise(numbers)), default=1)
    for number, following in itertools.pairwise(numbers):
        if following - number != step:
            raise BadSample(f"missing: its frames lack {pattern % (number + step)}")
    return Series(pattern, range(numbers[0], numbers[-1] + 1, step))


class _BadSize(ValueError):
    def __init__(self, size: int) -> None:
        super().__init__(f"declares a size of {size:,} bytes")


class _Headers(io.BufferedReader):
    """`tarfile` reads as many bytes as an extended header declares, in one piece."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MAX_HEADER_BYTES:
            raise _BadSize(size or 0)
        return super().read(size)


def is_tar(path: str) -> bool:
    return _TAR.search(path) is not None


def split_member(path: str) -> tuple[str, str] | None:
    """`a.tar` and `b.mp4` for `a.tar/b.mp4`."""
    scheme, inner, query = uris.split(path)
    match = _MEMBER.fullmatch(inner)
    return (scheme + match[1] + query, uris.as_name(match[2], path)) if match else None


@contextlib.contextmanager
def plain_tar(uri: str, most_bytes: float = math.inf) -> Iterator[str]:
    """The tar itself, or if it is compressed, a temporary copy of about so many of its bytes."""
    with Reader(uri) as reader:
        head = reader.read_at(0, tarfile.BLOCKSIZE)
    compression = None if b"ustar" in head else detect_compression(head)
    if compression is None:
        yield uri
        return
    with roots.scratch_folder() as folder:
        path = storage.join(folder, "plain.tar")
        with open(path, "wb") as file:
            for block in read_blocks(uri, compression):
                file.write(block)
                if file.tell() > most_bytes:
                    break
        yield path


def list_members(uri: str, plain: str | None = None) -> tuple[dict[str, Member], str | None]:
    """The whole files in a tar by name, in its order, and what is wrong with the rest of it.

    `plain` is what `plain_tar` gave for it.
    """
    members: dict[str, Member] = {}
    with Reader(plain or uri) as reader:
        end = 0
        try:
            stream = _Headers(reader, _BUFFER_BYTES)
            with tarfile.open(fileobj=stream, mode="r:", errors="replace") as archive:
                for info in archive:
                    if info.size < 0 or archive.offset < info.offset_data:
                        raise _BadSize(min(info.size, archive.offset - info.offset_data))
                    if info.offset_data + info.size > reader.size:
                        break
                    _add(members, info, uri)
                    end = archive.offset
        except _BadSize as error:
            return members, f"damaged: the header at byte {end:,} {error}"
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError):
            pass  # what follows `end` tells
        return members, _fault_after(reader, end, next(reversed(members), None))


def _add(members: dict[str, Member], info: tarfile.TarInfo, uri: str) -> None:
    name = posixpath.normpath(info.name)
    if info.issparse():
        raise InputError(f"{uri} holds {name} as a sparse file. Make the tar without --sparse.")
    if info.isfile():
        member = Member(info.offset_data, info.size)
    elif info.islnk() and posixpath.normpath(info.linkname) in members:
        member = members[posixpath.normpath(info.linkname)]
    elif info.isdir():
        return
    else:
        raise InputError(f"{uri} holds {name} as a link. Make the tar with --dereference.")
    if members.setdefault(name, member) != member:
        raise InputError(f"{uri} holds {name} twice. Give each sample a name of its own.")


def _fault_after(reader: Reader, end: int, last: str | None) -> str | None:
    """A tar ends in zeros. Python takes a bad header or a cut for that end, without a word."""
    rest = reader.read_at(end, 1 << 20)
    if rest and not rest.strip(b"\0"):
        return None
    if last is None:
        return "damaged: it is not a tar, or is cut off within its first member"
    return f"truncated: nothing after {last} can be read (byte {end:,} of {reader.size:,})"
