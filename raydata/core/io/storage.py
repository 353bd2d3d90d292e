"""All file access: local paths and URIs, on pyarrow filesystems, with retries."""

import contextlib
import errno
import functools
import io
import os
import posixpath
import random
import re
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from pyarrow import fs

from raydata.core.errors import ConfigError, InputError, StorageError

T = TypeVar("T")

RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
PARTIAL_PREFIX = ".raydata-partial-"

_URI = re.compile(r"([a-zA-Z][\w+.-]+)://(.*?)(\?\w+=.*)?", re.DOTALL)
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
    mtime_ns: int


def absolute(uri: str | os.PathLike[str], base: str | None = None) -> str:
    """`uri` as an absolute path or a URI. A relative path starts at `base`, or at the cwd."""
    uri = os.fspath(uri).removeprefix("file://")
    if match := _URI.fullmatch(uri):
        return f"{match[1]}://{match[2].rstrip('/')}{match[3] or ''}"
    uri = os.path.expanduser(uri)
    return os.path.abspath(uri) if base is None or os.path.isabs(uri) else join(base, uri)


def is_local(uri: str) -> bool:
    return _URI.fullmatch(uri) is None


def _parts(uri: str) -> tuple[str, str, str]:
    match = _URI.fullmatch(uri)
    return (f"{match[1]}://", match[2], match[3] or "") if match else ("", uri, "")


def join(folder: str, *names: str) -> str:
    scheme, path, options = _parts(folder)
    return scheme + posixpath.normpath(posixpath.join(path, *names)) + options


def parent(uri: str) -> str:
    return join(uri, "..")


def name(uri: str) -> str:
    return posixpath.basename(_parts(uri)[1])


def relative(uri: str, folder: str) -> str:
    """The path from `folder` to `uri`; all of `uri` if they are on different filesystems."""
    (scheme, path, _), (folder_scheme, start, _) = _parts(uri), _parts(folder)
    if scheme != folder_scheme:
        return scheme + path
    if path.startswith(f"{start}/"):
        return path[len(start) + 1 :]
    return posixpath.relpath(f"/{path}", f"/{start}")


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    """The filesystem of `uri`, and the path in it."""
    scheme, path, options = _parts(uri)
    if not scheme:
        return _filesystem("")[0], path
    host, slash, rest = path.partition("/")
    filesystem, root = _filesystem(scheme + host + options)
    return filesystem, root.rstrip("/") + slash + rest


@functools.cache
def _filesystem(root: str) -> tuple[fs.FileSystem, str]:
    if not root:
        return fs.LocalFileSystem(), ""
    try:
        return retry(root, lambda: fs.FileSystem.from_uri(root))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        import fsspec

        try:
            filesystem, path = fsspec.url_to_fs(root)
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"{root}: {error}. Check the scheme, or install its fsspec package."
            ) from None
        return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def retry(uri: str, action: Callable[[], T]) -> T:
    """Run `action`, waiting out passing I/O errors. Absent and forbidden files raise at once."""
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return action()
        except (*_ABSENT, PermissionError):
            raise
        except OSError as error:
            if "ACCESS_DENIED" in str(error):
                raise PermissionError(errno.EACCES, str(error), uri) from None
            if error.errno in _LASTING:
                raise StorageError(
                    f"{uri}: {os.strerror(error.errno)}. Free some space or choose another path."
                ) from None
            if (delay := next(delays, None)) is None:
                raise StorageError(
                    f"{uri}: still failing after {len(RETRY_DELAYS_SECONDS)} retries ({error}). "
                    "Check the storage and run again; finished work is kept."
                ) from None
            time.sleep(delay * random.uniform(1, 1.5))


def _info(uri: str) -> fs.FileInfo:
    filesystem, path = locate(uri)
    return retry(uri, lambda: filesystem.get_file_info(path))


def _as_file(uri: str, info: fs.FileInfo) -> File:
    # Object stores give a listing's times more finely than a single file's.
    mtime_ns = info.mtime_ns or 0
    return File(uri, info.size, mtime_ns if is_local(uri) else mtime_ns - mtime_ns % 10**9)


def stat(uri: str) -> File | None:
    """The file at `uri`, or None if there is nothing or a folder."""
    info = _info(uri)
    return _as_file(uri, info) if info.is_file else None


def require(uri: str) -> File:
    if (file := stat(uri)) is None:
        found = "is a folder, not a file" if is_folder(uri) else "does not exist"
        raise InputError(f"{uri} {found}. Check the path.")
    return file


def is_folder(uri: str) -> bool:
    return bool(_info(uri).type == fs.FileType.Directory)


def _entries(folder: str, recursive: bool) -> list[tuple[str, fs.FileInfo]]:
    filesystem, path = locate(folder)
    selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
    infos = retry(folder, lambda: filesystem.get_file_info(selector))
    try:
        return [(info.path.lstrip("/")[len(path.strip("/")) :].lstrip("/"), info) for info in infos]
    except UnicodeDecodeError as error:
        raise InputError(f"{error.object!r}: the name is not UTF-8. Rename the file.") from None


def list_names(folder: str) -> list[str]:
    """The files and folders directly in `folder`."""
    return sorted(entry for entry, _ in _entries(folder, recursive=False))


def list_files(folder: str, recursive: bool = True) -> list[File]:
    entries = _entries(folder, recursive)
    return sorted(_as_file(join(folder, entry), info) for entry, info in entries if info.is_file)


class Reader(io.RawIOBase):
    """A seekable file that reads by range, and reopens itself after a passing error."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.seconds = 0.0
        self._file: pa.NativeFile | None = None
        self._position = 0
        self.size: int = self._use(lambda file: file.size())

    def _use(self, action: Callable[[pa.NativeFile], T]) -> T:
        def attempt() -> T:
            if (file := self._file) is None:
                filesystem, path = locate(self.uri)
                file = filesystem.open_input_file(path)
            self._file = None
            result = action(file)
            self._file = file
            return result

        start = time.perf_counter()
        try:
            return retry(self.uri, attempt)
        finally:
            self.seconds += time.perf_counter() - start

    def read_at(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        return self._use(lambda file: file.read_at(count, offset)) if count > 0 else b""

    def read(self, count: int | None = -1) -> bytes:
        data = self.read_at(self._position, self.size if count is None or count < 0 else count)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file = None
        super().close()


def read_bytes(uri: str) -> bytes:
    with Reader(uri) as reader:
        return reader.read()


def map_file(uri: str) -> pa.Buffer:
    """The bytes of a file that never changes, paged in as they are used."""
    if not is_local(uri):
        return pa.py_buffer(read_bytes(uri))
    with retry(uri, lambda: pa.memory_map(uri)) as mapped:
        return mapped.read_buffer()


def write_bytes(uri: str, data: Any, *, durable: bool = False) -> None:
    """Replace `uri` atomically. A `durable` write reaches the disk before it becomes visible."""
    write_stream(uri, lambda stream: stream.write(data), durable=durable)


def write_stream(uri: str, fill: Callable[[Any], Any], *, durable: bool = False) -> None:
    """Replace `uri` with what `fill` writes to a stream. After a passing error it starts over."""
    filesystem, path = locate(uri)

    def put(target: str) -> None:
        with filesystem.open_output_stream(target, compression=None) as stream:
            fill(stream)

    def put_and_rename() -> None:
        folder = posixpath.dirname(path)
        partial = f"{folder}/{PARTIAL_PREFIX}{uuid.uuid4().hex}"
        filesystem.create_dir(folder)
        try:
            put(partial)
            if durable and is_local(uri):
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
            filesystem.move(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                filesystem.delete_file(partial)
            raise

    # An object store shows an upload only once it is whole.
    whole_uploads = filesystem.type_name in ("s3", "gcs")
    try:
        retry(uri, (lambda: put(path)) if whole_uploads else put_and_rename)
    except (PermissionError, NotADirectoryError) as error:
        raise StorageError(f"{uri} cannot be written ({error}). Choose another folder.") from None


def delete(uri: str) -> None:
    filesystem, path = locate(uri)
    with contextlib.suppress(FileNotFoundError):
        retry(uri, lambda: filesystem.delete_file(path))


def delete_folder(uri: str) -> None:
    filesystem, path = locate(uri)
    if is_folder(uri):
        with contextlib.suppress(FileNotFoundError):
            retry(uri, lambda: filesystem.delete_dir(path))
