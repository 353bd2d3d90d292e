"""The pyarrow filesystem behind a URI."""

import functools
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raydata.core.errors import ConfigError
from raydata.core.io import roots, secrets, uris

_LOCAL = fs.LocalFileSystem()
#: What fsspec's filesystems call a file's time.
_TIME_KEYS = ("mtime", "LastModified", "last_modified")


def locate(uri: str, sdk_attempts: int = 1) -> tuple[fs.FileSystem, str]:
    """The filesystem of `uri`, and the path in it."""
    roots.require(uri)
    scheme, path, query = uris.split(secrets.conceal(uri))
    if not scheme:
        return _LOCAL, path
    if uris.is_http(uri):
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
        time = next((info[key] for key in _TIME_KEYS if key in info), None)
        return super()._create_file_info(path, info | {"mtime": time})
