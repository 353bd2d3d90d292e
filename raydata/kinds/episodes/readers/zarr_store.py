"""A zarr's files, read through raydata's storage.

zarr's own stores take a file that they cannot find for a chunk of zeros, even if it was listed.
"""

import asyncio
import zipfile
from collections.abc import Mapping
from typing import IO, Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import MemoryStore

from raydata.core.io import storage
from raydata.kinds.episodes.readers import checks

#: Where the header of a Blosc chunk has the chunk's size.
_BLOSC_SIZE = slice(12, 16)


class ListedFiles(MemoryStore):
    """The files of these names and sizes, in the folder `root` or else in `archive`."""

    def __init__(
        self, root: str, sizes: Mapping[str, int], archive: zipfile.ZipFile | None
    ) -> None:
        names: Any = sizes
        super().__init__(names, read_only=True)
        self.sizes = sizes
        self._root = root
        self._archive = archive
        self._small_files: dict[str, bytes] = {}
        self._blosc_folders: tuple[str, ...] = ()

    def check_chunks_of(self, array: Any) -> None:
        """Blosc reads on past the end of a chunk that was cut short, or crashes there."""
        last = array.compressors[-1] if array.compressors and not array.shards else None
        if "blosc" in type(last).__name__.lower():
            self._blosc_folders += (f"{array.path}/",)

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        if key not in self.sizes:
            return None
        data = await asyncio.to_thread(self._read, key, _span(byte_range, self.sizes[key]))
        if key.startswith(self._blosc_folders):
            declared = int.from_bytes(data[_BLOSC_SIZE], "little")
            if len(data) < max(declared, _BLOSC_SIZE.stop):
                raise ValueError(f"{key} is cut short, at {len(data):,} bytes")
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data)

    def read(self, key: str) -> bytes:
        """A small file, or nothing if there is none."""
        if key not in self._small_files:
            is_listed = key in self.sizes
            self._small_files[key] = self._read(key, range(self.sizes[key])) if is_listed else b""
        return self._small_files[key]

    def _read(self, key: str, span: range) -> bytes:
        file: IO[bytes] | storage.Reader
        opened = (
            self._archive.open(key)
            if self._archive
            else checks.open_listed(storage.join(self._root, key))
        )
        with opened as file:
            file.seek(span.start)
            return file.read(len(span))


def _span(request: ByteRequest | None, size: int) -> range:
    if isinstance(request, RangeByteRequest):
        return range(size)[request.start : request.end]
    if isinstance(request, OffsetByteRequest):
        return range(size)[request.offset :]
    if isinstance(request, SuffixByteRequest):
        return range(size)[max(size - request.suffix, 0) :]
    return range(size)
