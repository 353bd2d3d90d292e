"""A file on a web server. Only 404 and 410 mean that it is not there.

fsspec's HTTP filesystem is of no use here: it takes every failed request for a missing file.
"""

import contextlib
import errno
import functools
import hashlib
import math
import os
import re
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import requests
import urllib3

from raydata.core.errors import Throttled
from raydata.core.io import roots, secrets
from raydata.core.order.hashing import hash_text

TIMEOUT_SECONDS = 10
_BLOCK_BYTES = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/")


class _Session(requests.Session):
    def rebuild_auth(self, prepared_request: Any, response: requests.Response) -> None:
        """`requests` calls this for each redirect, with the very request that it will send."""
        roots.require(secrets.conceal(prepared_request.url))
        super().rebuild_auth(prepared_request, response)


@functools.cache
def _session(process: int) -> requests.Session:
    """One for each process, since a forked child must not share its parent's connections."""
    return _Session()


class HttpFile:
    """Reads by range. From a server that ignores ranges, it reads a temporary copy."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._copy: IO[bytes] | None = None
        # Not HEAD, which a URL that was signed for GET refuses.
        with self._get(0, 1) as response:
            headers = response.headers
            self._validators = headers.get("ETag", "") + headers.get("Last-Modified", "")
            if response.status_code == 416:
                size = "0"
            elif response.status_code == 206:
                size = headers.get("Content-Range", "").rpartition("/")[2]
                response.raw.read()  # so that the connection is used again
            else:
                size = headers.get("Content-Length", "")
        self._size = int(size) if size.isdecimal() else self._download().seek(0, os.SEEK_END)

    def size(self) -> int:
        return self._size

    def version(self) -> int:
        """A number that changes with the content. A server that gives no hint costs a download."""
        hint = self._validators
        if not hint:
            hint = hashlib.file_digest(self._download(), "sha256").hexdigest()  # type: ignore[call-overload]
        return hash_text(hint) >> 1

    def read_at(self, count: int, offset: int) -> bytes:
        """A server may send less than it was asked for, so the rest is asked for in turn."""
        parts: list[bytes] = []
        position = offset
        stop = min(offset + count, self._size)
        while self._copy is None and position < stop:
            with self._get(position, stop) as response:
                if response.status_code != 206:
                    break
                parts.append(_read_part(response, position, stop))
            position += len(parts[-1])
        if position < stop:
            parts.append(os.pread(self._download().fileno(), stop - position, position))
        return b"".join(parts)

    def _download(self) -> IO[bytes]:
        if self._copy is None:
            copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            with self._get() as response:
                if response.status_code == 206:
                    raise ConnectionError("HTTP 206 in answer to a request for the whole file")
                copy.writelines(response.raw.stream(_BLOCK_BYTES))
            self._copy = copy
        self._copy.seek(0)
        return self._copy

    @contextlib.contextmanager
    def _get(self, start: int = 0, stop: int | None = None) -> Iterator[Any]:
        roots.require(self._uri)
        url = secrets.reveal(self._uri)
        headers = {"Accept-Encoding": "identity"}
        if stop is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        session = _session(os.getpid())
        try:
            with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as reply:
                status = f"HTTP {reply.status_code} {reply.reason}"
                if reply.status_code in (404, 410):
                    raise FileNotFoundError(errno.ENOENT, status, self._uri)
                if reply.status_code in (401, 403):
                    raise PermissionError(errno.EACCES, status, self._uri)
                if not reply.ok and reply.status_code != 416:
                    seconds = _retry_after(reply)
                    raise Throttled(status, seconds) if seconds else ConnectionError(status)
                yield reply
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            # Not chained, since its text has the URL's secrets.
            raise ConnectionError(secrets.redact(str(error))) from None


def _read_part(response: requests.Response, start: int, stop: int) -> bytes:
    """The bytes that a 206 has from `start` on: at least one, and none from `stop` on."""
    header = response.headers.get("Content-Range", "")
    match = _CONTENT_RANGE.match(header)
    if match is None or int(match[1]) > start:
        raise ConnectionError(f"bytes from {start} on were asked for, and {header!r} was sent")
    first = int(match[1])  # a cache may round it down to one of its blocks
    response.raw.enforce_content_length = False  # what came before a cut is good
    part: bytes = response.raw.read(stop - first)[start - first :]
    if not part:
        raise ConnectionError(f"HTTP 206 without the bytes from {start} on")
    return part


def _retry_after(response: requests.Response) -> int:
    """The seconds that the server asks for, or 0."""
    try:
        return math.ceil(urllib3.Retry().get_retry_after(response.raw) or 0)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
