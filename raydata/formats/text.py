"""Text files of any encoding and line ending, as blocks of whole UTF-8 lines."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from raydata.core.encoding import WINDOWS_FALLBACK, detect_encoding
from raydata.core.errors import InputError
from raydata.core.io.storage import Reader
from raydata.formats.streams import BLOCK_BYTES, detect_compression, read_blocks

MAX_LINE_BYTES = 64 << 20
_HEAD_BYTES = 256 << 10
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}


@dataclass(frozen=True)
class TextFile:
    uri: str
    compression: str | None
    encoding: str

    @classmethod
    def open(cls, uri: str, encoding: str | None = None) -> "TextFile":
        with Reader(uri) as reader:
            compression = detect_compression(reader.read(4096))
        head = next(read_blocks(uri, compression, block_bytes=4096), b"")
        encoding = codecs.lookup(encoding or detect_encoding(head)).name
        other = next((name for magic, name in _OTHER_FORMATS.items() if head.startswith(magic)), "")
        if other or (b"\0" in head and not encoding.startswith(("utf-16", "utf-32"))):
            raise InputError(
                f"{uri} is {other or 'binary'}, not text. Save it as plain or gzipped text."
            )
        return cls(uri, compression, encoding)

    @property
    def splittable(self) -> bool:
        """Whether a reader can start at any byte."""
        return self.encoding in ("utf-8", "utf-8-sig")

    def blocks(
        self, start: int = 0, stop: int | None = None, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[bytes]:
        """The lines that begin in bytes [start, stop), each ending in a line feed."""
        rest = b""
        for block in _lines_within(self._utf8_blocks(max(start - 1, 0), block_bytes), start, stop):
            rest += block
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1
            if end:
                yield _clean(rest[:end])
                rest = rest[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.uri} has a line of more than {MAX_LINE_BYTES >> 20} MiB. "
                    "Write one record on each line."
                )
        if rest := rest.removesuffix(b"\x1a"):  # the end-of-file mark of DOS
            yield _clean(rest + b"\n")

    def _utf8_blocks(self, start: int, block_bytes: int) -> Iterator[bytes]:
        blocks = read_blocks(self.uri, self.compression, start, block_bytes)
        if self.encoding in ("utf-8", "utf-8-sig"):
            yield from blocks
            return
        try:
            yield from (text.encode() for text in codecs.iterdecode(blocks, self.encoding))
        except UnicodeError as error:
            raise InputError(
                f"{self.uri} is not valid {self.encoding} ({error}). "
                "Set `encoding`, or save the file as UTF-8."
            ) from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, for small files and for error messages."""
        blocks = self.blocks(block_bytes=_HEAD_BYTES)
        return enumerate((line for block in blocks for line in block.decode()[:-1].split("\n")), 1)

    def place(self, is_culprit: Callable[[str], bool], after: int = 0) -> str:
        """The file and its first line that matches, found by a second, slow read."""
        found = (number for number, line in self.lines() if number > after and is_culprit(line))
        return f"{self.uri}, line {number}" if (number := next(found, None)) else self.uri


def _lines_within(blocks: Iterator[bytes], start: int, stop: int | None) -> Iterator[bytes]:
    """From after the first line feed at or past `start - 1`, through the first at or past
    `stop - 1`. The blocks begin at `start - 1`."""
    offset, started = max(start - 1, 0), start == 0
    for block in blocks:
        end = block.find(b"\n", max(stop - 1 - offset, 0)) + 1 if stop is not None else 0
        begin = 0 if started else block.find(b"\n") + 1
        if started := started or begin > 0:
            yield block[begin : end or len(block)]
        if end:
            return
        offset += len(block)


def _clean(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not block.isascii():
        # Joined files have a byte-order mark at the start of each.
        block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        try:
            block.decode()
        except UnicodeDecodeError:
            block = block.decode(errors=WINDOWS_FALLBACK).encode()
    return block
