"""All file access, for local paths and URIs alike, with retries."""

import contextlib
import errno
import functools
import io
import os
import posixpath
import random
import shutil
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa
from pyarrow import fs

from raydata.core.errors import (
    AccessDenied,
    ConfigError,
    InputError,
    RaydataError,
    StorageError,
    Throttled,
)
from raydata.core.io import page_cache, roots, secrets
from raydata.core.io.uris import absolute as absolute
from raydata.core.io.uris import is_http, split
from raydata.core.io.uris import is_local as is_local
from raydata.core.io.uris import join as join
from raydata.core.io.uris import name as name
from raydata.core.io.uris import parent as parent
from raydata.core.io.uris import relative as relative
from raydata.core.threads import in_thread, map_in_threads

T = TypeVar("T")
#: The content of a file, in memory or mapped.
Bytes: TypeAlias = bytes | memoryview | pa.Buffer
#: Writes the content of a file to a stream.
Fill = Callable[[pa.NativeFile], object]

#: Each is lengthened by up to a half, so together they take about 10 s.
RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
#: How long one request waits, in all, for a server that says when to come back.
PATIENCE_SECONDS = 300
PARTIAL_PREFIX = ".raydata-partial-"

#: For this many files of one remote folder, a listing is cheaper than a request for each.
_LISTED_FROM_FILES = 1000
WRITE_BYTES = 128 << 10
#: Past this size, a part that fails is sent again before the whole upload is.
_LARGE_UPLOAD_BYTES = 128 << 20
#: What a mounted bucket answers to a rename.
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}
_LOCAL = fs.LocalFileSystem()
#: What fsspec's filesystems call a file's time.
_TIME_KEYS = ("mtime", "LastModified", "last_modified")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_LASTING = {
    errno.ENOSPC,
    errno.EFBIG,
    errno.EDQUOT,
    errno.EROFS,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
}


class File(NamedTuple):
    """A file's identity: if any of the three changes, what was made from it is stale."""

    uri: str
    size: int
    #: The time of its last change, or 0 if none is kept. Over HTTP it is a hash of ETag and time.
    mtime_ns: int


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    """The filesystem of `uri` and the path in it, for another library, which will not retry."""
    return _locate(uri, sdk_attempts=3)


def _locate(uri: str, sdk_attempts: int = 1) -> tuple[fs.FileSystem, str]:
    return retry(uri, lambda: _filesystem_of(uri, sdk_attempts))


def retry(uri: str, action: Callable[[], T]) -> T:
    """Run `action`, waiting out passing I/O errors. Absent and forbidden files raise at once."""
    delays = iter(RETRY_DELAYS_SECONDS)
    waited = 0.0
    while True:
        try:
            return action()
        except _ABSENT:
            raise
        except Throttled as error:
            waited += error.seconds
            if waited > PATIENCE_SECONDS:
                raise StorageError(
                    f"{secrets.conceal(uri)}: the server has asked for {waited:,.0f} s of waiting "
                    f"({error}), past the limit of {PATIENCE_SECONDS} s. Run again later; finished "
                    "work is kept."
                ) from error
            time.sleep(error.seconds + random.random())  # so that readers do not return together
        except OSError as error:
            uri = secrets.conceal(uri)
            _raise_if_lasting(uri, error)
            delay = next(delays, None)
            if delay is None:
                raise StorageError(
                    f"{uri}: still failing after {len(RETRY_DELAYS_SECONDS)} retries ({error}). "
                    "Check the storage and run again; finished work is kept."
                ) from error
            time.sleep(delay * random.uniform(1, 1.5))


def _raise_if_lasting(uri: str, error: OSError) -> None:
    denied = isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error)
    if denied and secrets.lacks_secret(uri):
        raise StorageError(
            f"{uri} was given with a secret, which a store does not keep. Put the credentials in "
            "the environment, or get the store from `raydata.ingest`, which reuses finished work."
        ) from error
    if denied:
        hint = "" if is_local(uri) else " Some buckets say so of a missing file too."
        raise AccessDenied(
            f"{uri}: access is denied ({error.strerror or error}).{hint} Check the credentials and "
            "the permissions, and run again; finished work is kept."
        ) from error
    if error.errno in _LASTING:
        raise StorageError(
            f"{uri}: {os.strerror(error.errno)}. Free some space or choose another path."
        ) from error


def _open(uri: str) -> Any:
    """A file with `size()` and `read_at(count, offset)`."""
    if is_http(uri):
        from raydata.core.io.http import HttpFile

        return HttpFile(uri)
    filesystem, path = _filesystem_of(uri)
    return filesystem.open_input_file(path)


def _info(uri: str) -> fs.FileInfo:
    filesystem, path = _locate(uri)
    return retry(uri, lambda: filesystem.get_file_info(path))


def _as_file(uri: str, info: fs.FileInfo) -> File:
    mtime_ns = info.mtime_ns or 0
    if is_local(uri):
        return File(uri, info.size, mtime_ns)
    # Object stores give a listing's times more finely than a single file's.
    return File(secrets.conceal(uri), info.size, mtime_ns - mtime_ns % 10**9)


def stat(uri: str) -> File | None:
    """The file at `uri`, or None if there is nothing or a folder."""
    if is_http(uri):
        return _stat_url(secrets.conceal(uri))
    info = _info(uri)
    return _as_file(uri, info) if info.is_file else None


def _stat_url(uri: str) -> File | None:
    def attempt() -> File:
        file = _open(uri)
        return File(uri, file.size(), file.version())

    try:
        return retry(uri, attempt)
    except FileNotFoundError:
        return None


def stat_all(uris: Iterable[str]) -> dict[str, File | None]:
    """`stat` for each, with few round trips in a row."""
    files: dict[str, File | None] = {}
    remote = defaultdict(list)
    for uri in dict.fromkeys(uris):
        if is_local(uri):
            files[uri] = stat(uri)
        else:
            remote[parent(uri)].append(uri)
    for folder, members in remote.items():
        if len(members) >= _LISTED_FROM_FILES and not is_http(folder):
            with contextlib.suppress(AccessDenied):  # reading may be allowed and listing not
                files |= {file.uri: file for file in list_files(folder, recursive=False)}
    rest = [uri for members in remote.values() for uri in members if uri not in files]
    files.update(zip(rest, map_in_threads(stat, rest, 32, "raydata-stat"), strict=True))
    return files


def require(uri: str) -> File:
    file = stat(uri)
    if file is None:
        problem = "is a folder, not a file" if is_folder(uri) else "does not exist"
        raise InputError(f"{uri} {problem}. Check the path.")
    return file


def is_folder(uri: str) -> bool:
    return not is_http(uri) and _info(uri).type == fs.FileType.Directory


def _entries(folder: str, recursive: bool) -> list[tuple[str, fs.FileInfo]]:
    roots.require_links_inside(folder, recursive=recursive)
    filesystem, path = _locate(folder)
    selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
    infos = retry(folder, lambda: filesystem.get_file_info(selector))
    try:
        return [(info.path.lstrip("/")[len(path.strip("/")) :].lstrip("/"), info) for info in infos]
    except UnicodeDecodeError as error:
        raise InputError(f"{error.object!r}: the name is not UTF-8. Rename the file.") from error


def list_names(folder: str) -> list[str]:
    """The files and folders directly in `folder`."""
    return sorted(entry for entry, _ in _entries(folder, recursive=False))


def list_files(folder: str, recursive: bool = True) -> list[File]:
    entries = _entries(folder, recursive)
    return sorted(_as_file(join(folder, entry), info) for entry, info in entries if info.is_file)


class Reader(io.RawIOBase):
    """A seekable file that reads by range, and reopens itself after a passing error.

    Libraries take a failed read for damage, or for the end of the file. So once a read has failed
    for good, the `with` block ends in that failure, whatever was made of it inside.
    """

    def __init__(self, uri: str) -> None:
        self.uri = secrets.conceal(uri)
        self.seconds = 0.0
        self._file: pa.NativeFile | None = None
        self._failure: Exception | None = None
        self._position = 0
        #: Where offset 0 lies in the file. A subclass may move it, to read only a part.
        self._start = 0
        self.size: int = self._use(lambda file: file.size())

    def _use(self, action: Callable[[pa.NativeFile], T]) -> T:
        def attempt() -> T:
            file = self._file  # once, since threads may share it
            if file is None:
                file = self._file = _open(self.uri)
            try:
                return action(file)
            except BaseException:
                self._file = None
                raise

        if self._failure:
            raise self._failure
        start = time.perf_counter()
        try:
            return retry(self.uri, attempt)
        except (RaydataError, MemoryError, *_ABSENT) as error:
            self._failure = error
            raise
        except Exception as error:  # fsspec's filesystems pass on the errors of their clients
            self._failure = StorageError(
                f"{self.uri}: reading failed ({secrets.redact(repr(error))}). Check the storage "
                "and run again; finished work is kept."
            )
            raise self._failure from error
        finally:
            self.seconds += time.perf_counter() - start

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if self._failure and isinstance(error, Exception | None) and error is not self._failure:
            raise self._failure

    def read_at(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        return self._use(lambda file: file.read_at(count, self._start + offset))

    def read(self, count: int | None = -1) -> bytes:
        if count is None or count < 0:
            count = self.size
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file = None
        super().close()


def read_bytes(uri: str) -> bytes:
    """Return all the bytes of the file at a path or a URI."""
    with Reader(uri) as reader:
        return reader.read()


def map_file(uri: str) -> pa.Buffer:
    """The bytes of a file that never changes, paged in as they are used."""
    if not is_local(uri):
        return pa.py_buffer(read_bytes(uri))
    roots.require(uri)
    with retry(uri, lambda: pa.memory_map(uri)) as mapped:
        return mapped.read_buffer()


def write_bytes(uri: str, *pieces: Bytes, durable: bool = False) -> None:
    """Replace `uri` atomically. A `durable` write reaches the disk before it becomes visible."""

    def fill(stream: pa.NativeFile) -> None:
        for piece in pieces:
            write_in_steps(stream, piece)

    write_stream(uri, fill, durable=durable)


def write_in_steps(stream: IO[bytes], data: Bytes) -> None:
    """Linux caches a long write in large pages, which a virtual machine may be slow to supply."""
    view = memoryview(data).cast("B") if len(data) else b""
    for start in range(0, len(view), WRITE_BYTES):
        stream.write(view[start : start + WRITE_BYTES])


def write_stream(uri: str, fill: Fill, *, durable: bool = False, cached: bool = True) -> None:
    """Replace `uri` with what `fill` writes to a stream. After a passing error it starts over.

    `cached=False` is for a large file that will not be read soon. It leaves the page cache.
    """
    filesystem, path = _locate(uri)
    sync = durable and is_local(uri)
    evict = not cached and is_local(uri)
    try:
        if filesystem.type_name in ("s3", "gcs"):
            _upload(uri, fill)
        else:
            retry(uri, lambda: _write_and_rename(filesystem, path, fill, sync, evict))
    except (AccessDenied, NotADirectoryError) as error:
        raise StorageError(
            f"{uri} cannot be written ({error.__cause__ or error}). Choose another folder."
        ) from error


def _upload(uri: str, fill: Fill) -> None:
    """pyarrow cannot abort an upload: however a stream ends, it publishes what it has.

    So the content is finished on the local disk first, and then written in one call, on a thread
    that Ctrl-C does not reach.
    """
    with tempfile.NamedTemporaryFile(prefix=PARTIAL_PREFIX) as spool:
        retry(spool.name, lambda: _write(fs.LocalFileSystem(), spool.name, fill))
        data = map_file(spool.name)
    filesystem, path = _locate(uri, sdk_attempts=3 if len(data) > _LARGE_UPLOAD_BYTES else 1)

    def send() -> None:
        _write(filesystem, path, lambda stream: stream.write(data))

    def send_on_another_thread() -> None:
        sending = in_thread(send, "raydata-upload")
        try:
            sending.result()
        finally:
            wait([sending])  # also after Ctrl-C

    on_main_thread = threading.current_thread() is threading.main_thread()
    retry(uri, send_on_another_thread if on_main_thread else send)


def _write(filesystem: fs.FileSystem, path: str, fill: Fill) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        fill(stream)


def _write_and_rename(
    filesystem: fs.FileSystem, path: str, fill: Fill, sync: bool, evict: bool
) -> None:
    folder = posixpath.dirname(path)
    partial = f"{folder}/{PARTIAL_PREFIX}{uuid.uuid4().hex}"
    filesystem.create_dir(folder)
    try:
        with page_cache.evicting(partial) if evict else contextlib.nullcontext():
            _write(filesystem, partial, fill)
        if sync:
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
        if _rename(filesystem, partial, path):
            return
        # Not atomic, but a shard, a receipt or a manifest that is cut short fails its checksum.
        with filesystem.open_input_stream(partial, compression=None) as whole:
            _write(filesystem, path, lambda stream: shutil.copyfileobj(whole, stream))
    except BaseException:
        _discard(filesystem, partial)
        raise
    _discard(filesystem, partial)


def _rename(filesystem: fs.FileSystem, old: str, new: str) -> bool:
    """False if the filesystem has no such thing."""
    try:
        filesystem.move(old, new)
    except NotImplementedError:
        return False
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def _discard(filesystem: fs.FileSystem, path: str) -> None:
    with contextlib.suppress(OSError, NotImplementedError):
        filesystem.delete_file(path)


def move(old: str, new: str) -> None:
    """Within one filesystem. An object store copies the file by itself."""
    filesystem, source = _locate(old)
    _, target = _locate(new)

    def attempt() -> None:
        if filesystem.type_name not in ("s3", "gcs"):
            filesystem.create_dir(posixpath.dirname(target))
        if not _rename(filesystem, source, target):
            filesystem.copy_file(source, target)
            _discard(filesystem, source)

    retry(new, attempt)


def delete(uri: str) -> None:
    filesystem, path = _locate(uri)
    with contextlib.suppress(FileNotFoundError):
        retry(uri, lambda: filesystem.delete_file(path))


def delete_folder(uri: str) -> None:
    filesystem, path = _locate(uri)
    if is_folder(uri):
        with contextlib.suppress(FileNotFoundError):
            retry(uri, lambda: filesystem.delete_dir(path))


def _filesystem_of(uri: str, sdk_attempts: int = 1) -> tuple[fs.FileSystem, str]:
    """The filesystem of `uri`, and the path in it."""
    roots.require(uri)
    scheme, path, query = split(secrets.conceal(uri))
    if not scheme:
        return _LOCAL, path
    if is_http(uri):
        raise ConfigError(f"{uri}: over HTTP, single files can be read and no more. Name a file.")
    host, slash, rest = path.partition("/")
    try:
        filesystem, root = _connect(secrets.reveal(scheme + host + query), sdk_attempts)
    except (ImportError, ValueError) as error:
        # Not chained, since its text may have the URI's secrets.
        raise ConfigError(
            f"{secrets.conceal(uri)}: {secrets.redact(str(error))}. "
            "Check the scheme, or install its fsspec package."
        ) from None
    return filesystem, root.rstrip("/") + slash + rest


@functools.cache
def _connect(root: str, sdk_attempts: int) -> tuple[fs.FileSystem, str]:
    try:
        filesystem, path = fs.FileSystem.from_uri(root)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        import fsspec

        other, path = fsspec.url_to_fs(root)
        return fs.PyFileSystem(_FsspecHandler(other)), path
    if filesystem.type_name == "s3":
        # A URI cannot turn off the AWS SDK's retries, which would multiply those of `storage`.
        _, (settings,) = filesystem.__reduce__()
        retries = fs.AwsStandardS3RetryStrategy(max_attempts=sdk_attempts)
        filesystem = fs.S3FileSystem(**settings | {"retry_strategy": retries})
    return filesystem, path


class _FsspecHandler(fs.FSSpecHandler):
    def open_input_file(self, path: str) -> pa.NativeFile:
        # pyarrow's own asks `isfile` first, which answers "no" to any error.
        return pa.PythonFile(self.fs.open(path, mode="rb"), mode="r")

    def _create_file_info(self, path: str, info: dict[str, Any]) -> fs.FileInfo:
        mtime = next((info[key] for key in _TIME_KEYS if key in info), None)
        return super()._create_file_info(path, info | {"mtime": mtime})
