"""Files as streams of bytes, decompressed according to their content."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
from isal import isal_zlib
from isal.igzip_lib import IsalError

from raydata.core.errors import InputError
from raydata.core.io.storage import Reader

BLOCK_BYTES = 4 << 20
#: Deflate cannot pass 1,032:1, which only runs of a single byte come near.
MAX_DECOMPRESSION_RATIO = 900
_RATIO_CHECKED_FROM_BYTES = 256 << 20
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}


def detect_compression(head: bytes) -> str | None:
    for compression, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return compression
    if len(head) > 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        # Text such as "x^" or "80" passes for a zlib header, so try more of it.
        try:
            inflater = isal_zlib.decompressobj()
            if inflater.decompress(head, 1 << 16) and (inflater.eof or not head.isascii()):
                return "zlib"
        except IsalError:  # type: ignore[misc]
            pass
    return None


def read_blocks(
    uri: str, compression: str | None, start: int = 0, block_bytes: int = BLOCK_BYTES
) -> Iterator[bytes]:
    """The content in blocks of at most `block_bytes`. `start` counts uncompressed bytes."""
    with Reader(uri) as reader:
        if compression is None:
            reader.seek(start)
            yield from iter(lambda: reader.read(block_bytes), b"")
            return
        decompress = _inflate if compression in _WINDOW_BITS else _unpack
        produced = 0
        for block in decompress(reader, compression, block_bytes):
            produced += len(block)
            if produced > max(_RATIO_CHECKED_FROM_BYTES, MAX_DECOMPRESSION_RATIO * reader.tell()):
                raise InputError(
                    f"{uri} expands more than {MAX_DECOMPRESSION_RATIO} times. "
                    "If it really is data, decompress it first."
                )
            if start < len(block):
                yield block[start:]
            start = max(start - len(block), 0)


def estimate_size(uri: str, compression: str) -> int | None:
    """About how large a file is once decompressed. None where that is too slow to do twice."""
    if compression not in _WINDOW_BITS:
        return None
    with Reader(uri) as reader:
        inflater = isal_zlib.decompressobj(_WINDOW_BITS[compression])
        head = reader.read(1 << 18)
        try:
            produced = len(inflater.decompress(head, 1 << 24))
        except IsalError:  # type: ignore[misc]
            return reader.size  # the reader will say what is wrong
        left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        return reader.size * produced // max(len(head) - len(left), 1)


def _inflate(reader: Reader, compression: str, block_bytes: int) -> Iterator[bytes]:
    inflater = None
    data = b""
    while True:
        data = data or reader.read(max(block_bytes // 4, 1 << 16))
        if inflater is None:
            if not data:
                return
            data = data.lstrip(b"\0")  # tape-style padding after the last member
            if not data:
                continue
            inflater = isal_zlib.decompressobj(_WINDOW_BITS[compression])
        try:
            block = inflater.decompress(data, block_bytes)
        except IsalError as error:  # type: ignore[misc]
            raise _damaged(reader, compression, error) from error
        if not (data or block or inflater.eof):
            raise InputError(
                f"{reader.uri}, offset {reader.size:,}: the file is truncated, in the middle of "
                f"its {compression} data. Copy or write the file again."
            )
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        inflater = None if inflater.eof else inflater
        if block:
            yield block


def _unpack(reader: Reader, compression: str, block_bytes: int) -> Iterator[bytes]:
    try:
        stream: Any
        if compression == "zip":
            stream = _only_member(reader)
        elif compression == "xz":
            # The caller closes `reader`.
            stream = lzma.LZMAFile(reader)  # type: ignore[arg-type]  # noqa: SIM115
        else:
            stream = pa.CompressedInputStream(reader, compression)
        yield from iter(lambda: stream.read(block_bytes), b"")
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(reader, compression, error) from error


def _only_member(reader: Reader) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(reader)
    except zipfile.BadZipFile as error:
        raise _damaged(reader, "ZIP or Excel", error) from error
    names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f"{reader.uri} is an office document. Save its rows as CSV.")
    if len(names) != 1:
        raise InputError(
            f"{reader.uri} is a ZIP archive of {len(names)} files ({', '.join(names[:3])}), and "
            "only one of a single file is read. Unpack it, and name the files to read."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise InputError(f"{reader.uri} is a ZIP archive ({error}). Unpack it.") from error


def _damaged(reader: Reader, compression: str, error: Exception) -> InputError:
    return InputError(
        f"{reader.uri}, before offset {reader.tell():,}: the {compression} data is truncated or "
        f"damaged ({error}). Copy or write the file again."
    )
