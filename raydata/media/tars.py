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


class Member(NamedTuple):
    offset: int
    size: int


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
            stream = io.BufferedReader(reader, _BUFFER_BYTES)
            with tarfile.open(fileobj=stream, mode="r:", errors="replace") as archive:
                for info in archive:
                    if info.offset_data + info.size > reader.size:
                        break
                    _add(members, info, uri)
                    end = archive.offset
        except tarfile.TarError:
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
