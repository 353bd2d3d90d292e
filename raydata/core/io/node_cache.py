"""What a node's processes share: copies of remote shards, and which files were found whole.

A cache that is full, or not ours to use, costs speed and nothing else.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from raydata.core.errors import ConfigError, StorageError
from raydata.core.io import roots, storage
from raydata.core.order.hashing import checksum

DEFAULT_BYTES = 10 << 30
_WEEK_SECONDS = 7 * 24 * 3600
#: Two writes within this time may leave a file with the same times.
_TICK_SECONDS = 2
#: A copy that nobody has opened for this long is not in use.
_IDLE_SECONDS = 600

#: Stamps that could not be written.
_unwritten_stamps: set[str] = set()


def _folder(name: str) -> Path:
    default = os.path.join(tempfile.gettempdir(), f"raydata-cache-{os.getuid()}")
    folder = Path(os.environ.get("RAYDATA_CACHE_DIR", default), name)
    if not folder.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is another user's")
    return folder


@contextlib.contextmanager
def _if_usable() -> Iterator[None]:
    """For work on the cache's own files, which no request to a server can name."""
    with contextlib.suppress(OSError, StorageError), roots.confined(None):
        yield


def limit_bytes() -> int:
    text = os.environ.get("RAYDATA_CACHE_BYTES", str(DEFAULT_BYTES))
    try:
        return int(float(text))
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"RAYDATA_CACHE_BYTES={text} is no number. Write it as 20e9.") from error


def matches(uri: str, data: pa.Buffer | bytes) -> bool:
    """Whether `data` has the checksum that the file is named by."""
    return storage.name(uri).startswith(checksum(data))


def map_whole(path: str) -> pa.Buffer | None:
    """The bytes of a local file that is named by their checksum, or None if they do not match.

    Hashing is slower than a loader, and a batch may need only a little of a large file. So a file
    that matches gets a stamp, and is trusted while its inode, size and times stay the same. Stamps
    lapse after one or two weeks, since a disk's decay changes none of those.
    """
    status = os.stat(path)
    data = storage.map_file(path)
    stamp = _stamp(path, status)
    if _has_stamp(stamp):
        return data
    if not matches(path, data):
        return None
    if time.time() - status.st_mtime >= _TICK_SECONDS:
        _add_stamp(stamp)
    return data


def write_whole(path: str, *pieces: storage.Bytes) -> None:
    """Write a local file that is named by the checksum of its pieces, and stamp it."""
    storage.write_bytes(path, *pieces)
    with contextlib.suppress(OSError):
        earlier = time.time() - _TICK_SECONDS  # so that the very next write changes the time
        os.utime(path, (earlier, earlier))
        _add_stamp(_stamp(path, os.stat(path)))


def _stamp(path: str, status: os.stat_result) -> str:
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, (os.path.basename(path), *facts)))


def _weeks() -> list[str]:
    week = int(time.time() // _WEEK_SECONDS)
    return [str(week), str(week - 1)]


def _has_stamp(stamp: str) -> bool:
    return read_note(stamp) is not None or stamp in _unwritten_stamps


def _add_stamp(stamp: str) -> None:
    try:
        (_this_week() / stamp).touch()
    except OSError:
        _unwritten_stamps.add(stamp)


def _this_week() -> Path:
    folder = _folder("stamps")
    weeks = _weeks()
    if not (folder / weeks[0]).exists():
        for lapsed in set(os.listdir(folder)) - set(weeks):
            shutil.rmtree(folder / lapsed, ignore_errors=True)
        (folder / weeks[0]).mkdir(exist_ok=True)
    return folder / weeks[0]


def write_note(name: str, data: bytes) -> None:
    """Leave a few bytes for the node's other processes. They lapse as stamps do."""
    with _if_usable():
        storage.write_bytes(str(_this_week() / name), data)


def read_note(name: str) -> bytes | None:
    for week in _weeks():
        with contextlib.suppress(OSError):
            return (_folder("stamps") / week / name).read_bytes()
    return None


def spare_bytes() -> int:
    """What the cache can take without deleting a copy that is in use."""
    from filelock import FileLock

    try:
        folder = _folder("shards")
        with FileLock(f"{folder}.lock"):
            sizes = _sizes(folder)
            openings = _opening_times()
    except OSError:
        return 0
    since = (time.time() - _IDLE_SECONDS) * 1e9
    in_use = [name for name, opened in openings.items() if opened > since]
    return limit_bytes() - sum(sizes.get(name, 0) for name in in_use)


def has_copy(uri: str) -> bool:
    """Whether `fetch_whole` is likely to fetch nothing."""
    with contextlib.suppress(OSError):
        return (_folder("shards") / storage.name(uri)).exists()
    return False


def fetch_whole(uri: str, keep: bool = True) -> pa.Buffer | None:
    """As `map_whole`, for a remote file. A damaged copy on this node is fetched again."""
    name = storage.name(uri)
    roots.require(uri)
    copy = _map_copy(name)
    if copy is not None:
        return copy
    data = storage.read_bytes(uri)
    if not matches(uri, data):
        data = storage.read_bytes(uri)  # it may have been damaged on the way
        if not matches(uri, data):
            return None
    return _keep_copy(name, data) if keep else pa.py_buffer(data)


def made_once(key: str, make: Callable[[], pa.Buffer]) -> pa.Buffer:
    """The bytes that `make` gives, from a copy if a process of this node has made them before."""
    note = f"made-{key}"
    copy = None
    if name := (read_note(note) or b"").decode():
        copy = _map_copy(name)
    if copy is not None:
        return copy
    data = make()
    name = f"{checksum(data)}.made"
    write_note(note, name.encode())
    return _keep_copy(name, data)


def _map_copy(name: str) -> pa.Buffer | None:
    with _if_usable():
        copy = map_whole(str(_folder("shards") / name))
        if copy is not None:
            _mark_used(name)
            return copy
    return None


def _keep_copy(name: str, data: pa.Buffer | bytes) -> pa.Buffer:
    """The mapped copy, or `data` itself if the cache cannot take it."""
    from filelock import FileLock

    limit = limit_bytes()
    if len(data) <= limit:
        with _if_usable():
            folder = _folder("shards")
            with FileLock(f"{folder}.lock"):
                _make_room(folder, limit - len(data))
                write_whole(str(folder / name), data)
                _mark_used(name)
                return storage.map_file(str(folder / name))
    return pa.py_buffer(data)


def _mark_used(name: str) -> None:
    # On a file of its own, since touching the copy would void its stamp.
    (_folder("used") / name).touch()


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in os.scandir(folder)}


def _opening_times() -> dict[str, int]:
    return {mark.name: mark.stat().st_mtime_ns for mark in os.scandir(_folder("used"))}


def _make_room(folder: Path, limit: int) -> None:
    """Delete the files that were opened longest ago. A process that has one mapped keeps it."""
    sizes = _sizes(folder)
    excess = sum(sizes.values()) - limit
    if excess <= 0:
        return
    marks = _folder("used")
    used = _opening_times()
    for name in sorted(sizes, key=lambda name: used.get(name, 0)):
        if excess <= 0:
            return
        (folder / name).unlink()
        (marks / name).unlink(missing_ok=True)
        excess -= sizes[name]
