"""Files as streams of bytes, decompressed according to their content."""

from collections.abc import Iterator

from isal import isal_zlib
from isal.igzip_lib import IsalError

from raydata.core.errors import InputError
from raydata.core.io.storage import Reader

BLOCK_BYTES = 4 << 20
#: Deflate cannot pass 1,032:1, which only runs of a single byte come near.
MAX_DECOMPRESSION_RATIO = 900
_RATIO_CHECKED_FROM_BYTES = 256 << 20
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def detect_compression(head: bytes) -> str | None:
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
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
        for block in _inflate(reader, compression, block_bytes):
            if start < len(block):
                yield block[start:]
            start = max(start - len(block), 0)


def estimate_size(uri: str, compression: str) -> int:
    """About how large a file is once decompressed, judged by its beginning."""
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
    inflater, data, produced = None, b"", 0
    while True:
        data = data or reader.read(max(block_bytes // 4, 1 << 16))
        if inflater is None:
            if not data:
                return
            if not (data := data.lstrip(b"\0")):  # tape-style padding after the last member
                continue
            inflater = isal_zlib.decompressobj(_WINDOW_BITS[compression])
        try:
            block = inflater.decompress(data, block_bytes)
        except IsalError as error:  # type: ignore[misc]
            raise InputError(
                f"{reader.uri}, after offset {reader.tell() - len(data):,}: the {compression} "
                f"data is damaged ({error}). Copy or write the file again."
            ) from None
        if not (data or block or inflater.eof):
            raise InputError(
                f"{reader.uri}, offset {reader.size:,}: the file is truncated, in the middle of "
                f"its {compression} data. Copy or write the file again."
            )
        data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        inflater = None if inflater.eof else inflater
        produced += len(block)
        consumed = reader.tell() - len(data)
        if produced > max(_RATIO_CHECKED_FROM_BYTES, MAX_DECOMPRESSION_RATIO * consumed):
            raise InputError(
                f"{reader.uri} expands more than {MAX_DECOMPRESSION_RATIO} times. "
                "If it really is data, decompress it first."
            )
        if block:
            yield block
