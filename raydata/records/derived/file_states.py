"""What a file held when a function read it, and whether it still does."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from typing import TypedDict

import pyarrow as pa

from raydata.core.io import node_cache
from raydata.core.order.hashing import digest

#: The checksum of a file that was looked for in vain.
ABSENT = "absent"
#: A file that is younger may be written again within the same tick of its clock.
_SETTLED_NS = 2 * 10**9
#: A node remembers the checksums of files from this size on.
_LARGE_BYTES = 16 << 20


class FileState(TypedDict):
    #: As the function gave it, so that links and the working folder are followed anew.
    path: str
    #: Of a file's bytes, or of the names in a folder.
    checksum: str
    #: While this stays the same, the bytes need not be read.
    stamp: str
    #: Whether it was read on another node than the driver's, which may be the only one with it.
    is_remote: bool


FILE_STATE = pa.struct(
    {"path": pa.string(), "checksum": pa.string(), "stamp": pa.string(), "is_remote": pa.bool_()}
)


def state_of(path: str, earlier: FileState | None = None) -> FileState:
    state = FileState(path=path, checksum=ABSENT, stamp="", is_remote=False)
    try:
        status = os.stat(path)
        if time.time_ns() - status.st_ctime_ns > _SETTLED_NS:
            state["stamp"] = digest(
                status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            )
        if earlier and state["stamp"] and state["stamp"] == earlier["stamp"]:
            state["checksum"] = earlier["checksum"]
        elif stat.S_ISDIR(status.st_mode):
            state["checksum"] = digest(sorted(set(os.listdir(path)) - {"__pycache__"}))
        elif stat.S_ISREG(status.st_mode):
            is_large = status.st_size >= _LARGE_BYTES
            state["checksum"] = _checksum(path, note=state["stamp"] if is_large else "")
    except (OSError, ValueError):
        state["stamp"] = ""
    return state


def _checksum(path: str, note: str) -> str:
    if note and (noted := node_cache.read_note(f"file-{note}")):
        return noted.decode()
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    checksum = hasher.hexdigest()[:32]
    if note:
        node_cache.write_note(f"file-{note}", checksum.encode())
    return checksum


class FileChecker:
    """Looks at each file once."""

    def __init__(self) -> None:
        self._checksums: dict[str, str] = {}

    def changed(self, states: Iterable[FileState]) -> list[str]:
        """The paths that hold something else now."""
        return [state["path"] for state in states if not self._is_unchanged(state)]

    def _is_unchanged(self, state: FileState) -> bool:
        path = state["path"]
        if path not in self._checksums:
            self._checksums[path] = state_of(path, state)["checksum"]
        if self._checksums[path] == state["checksum"]:
            return True
        return state["is_remote"] and not os.path.isdir(os.path.dirname(path) or ".")
