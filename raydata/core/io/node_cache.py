"""Remote shards on this node's disk, shared by its processes and bounded in size."""

import contextlib
import os
import tempfile
from pathlib import Path

import pyarrow as pa

from raydata.core.errors import ConfigError, StorageError, StoreError
from raydata.core.io import storage
from raydata.core.order.hashing import checksum

DEFAULT_BYTES = 10 << 30


def _settings() -> tuple[Path, int]:
    default = os.path.join(tempfile.gettempdir(), f"raydata-cache-{os.getuid()}")
    text = os.environ.get("RAYDATA_CACHE_BYTES", str(DEFAULT_BYTES))
    try:
        limit = int(float(text))
    except (ValueError, OverflowError):
        raise ConfigError(f"RAYDATA_CACHE_BYTES={text} is no number. Write it as 20e9.") from None
    return Path(os.environ.get("RAYDATA_CACHE_DIR", default), "shards"), limit


def fetch(uri: str) -> pa.Buffer:
    """A shard's bytes. Its name is their checksum, so a copy is never stale."""
    from filelock import FileLock

    (folder, limit), name = _settings(), storage.name(uri)
    # A cache that is full, or not ours to use, costs speed and nothing else.
    with contextlib.suppress(OSError):
        if folder.stat().st_uid == os.getuid():
            os.utime(folder / name)
            return storage.map_file(str(folder / name))
    data = storage.read_bytes(uri)
    if not name.startswith(checksum(data)):
        raise StoreError(f"{uri} does not match its checksum. Delete it and run the ingest again.")
    with contextlib.suppress(OSError, StorageError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if len(data) <= limit and folder.stat().st_uid == os.getuid():
            with FileLock(f"{folder}.lock"):
                _make_room(folder, limit - len(data))
                storage.write_bytes(str(folder / name), data)
                return storage.map_file(str(folder / name))
    return pa.py_buffer(data)


def _make_room(folder: Path, limit: int) -> None:
    """Delete the files that were opened longest ago. A process that has one mapped keeps it."""
    files = sorted((f.stat().st_mtime_ns, f.stat().st_size, f.path) for f in os.scandir(folder))
    excess = sum(size for _, size, _ in files) - limit
    for _, size, path in files:
        if excess <= 0:
            return
        os.unlink(path)
        excess -= size
