"""Where the members of a tar lie, so that they can be read in place."""

import io
import posixpath
import re
import tarfile
from typing import NamedTuple

from raydata.core.errors import InputError
from raydata.core.io import uris
from raydata.core.io.storage import Reader
from raydata.formats.streams import detect_compression

_TAR = re.compile(r"(?i)\.(tar(\.\w{2,4})?|tgz)(\?\w[\w-]*=.*)?$")
_MEMBER = re.compile(r"(?is)(.+?\.tar)/(.+)")
#: A video's header usually comes in one read with the small members before it.
_BUFFER_BYTES = 32 << 10
#: Of a long name, or of a member's extended attributes.
_MAX_HEADER_BYTES = 1 << 20


class Member(NamedTuple):
    offset: int
    size: int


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


def list_members(uri: str) -> tuple[dict[str, Member], str | None]:
    """The whole files in a tar by name, in its order, and what is wrong with the rest of it."""
    members: dict[str, Member] = {}
    with Reader(uri) as reader:
        head = reader.read_at(0, tarfile.BLOCKSIZE)
        if b"ustar" not in head and (compression := detect_compression(head)):
            raise InputError(
                f"{uri} is compressed with {compression}, so its videos cannot be read in place. "
                "Decompress it to a plain .tar, which is hardly larger."
            )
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
