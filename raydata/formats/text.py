"""Text files of any encoding and line ending, as blocks of whole UTF-8 lines."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from raydata.core.errors import InputError
from raydata.core.io.inputs import guess_encoding
from raydata.core.io.storage import Reader
from raydata.formats.streams import BLOCK_BYTES, detect_compression, read_blocks
from raydata.formats.workbooks import is_workbook, read_sheet

MAX_LINE_BYTES = 64 << 20
MAX_BLANK_BYTES = 16 << 20
HEAD_BYTES = 256 << 10
#: How far into a file its first character past ASCII is looked for.
_ENCODING_BYTES = 4 << 20
_CONVERT = "Save its rows as Parquet, CSV or JSON Lines"
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"(?s).{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "an archive of files. Unpack it",
    rb"Obj\x01": f"an Avro file. {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy array. {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file. {_CONVERT}",
    rb"SQLite format 3\0": f"an SQLite database. {_CONVERT}",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded. {_CONVERT}",
    rb"%PDF-|(?i:\s*<(!doctype html|html|\?xml))": f"a PDF, HTML or XML document. {_CONVERT}",
}


@dataclass(frozen=True)
class TextFile:
    uri: str
    compression: str | None
    encoding: str
    #: Whether the encoding was worked out, and not given.
    guessed: bool = False
    #: Of a workbook, the sheet whose rows are read as CSV.
    sheet: str | None = None

    @classmethod
    def open(cls, uri: str, encoding: str | None = None, sheet: str | None = None) -> "TextFile":
        """The first text past ASCII shows the encoding. With none near the start, it is UTF-8."""
        with Reader(uri) as reader:
            compression = detect_compression(reader.read(4096))
            if is_workbook(reader):
                return cls(uri, None, "utf-8", sheet=read_sheet(uri, sheet).name)
        blocks = read_blocks(uri, compression, block_bytes=HEAD_BYTES)
        head = next(blocks, b"")
        sample = head
        for signature, description in _OTHER_FORMATS.items():
            if re.match(signature, head):
                raise InputError(f"{uri} is {description}.")
        if encoding is None and b"\0" not in head:
            for _ in range(_ENCODING_BYTES // HEAD_BYTES - 1):
                if not sample.isascii():
                    break
                sample = next(blocks, b"")
                if not sample:
                    break
        name = codecs.lookup(encoding).name if encoding else guess_encoding(sample)
        if name is None or (b"\0" in head[:4096] and not name.startswith(("utf-16", "utf-32"))):
            raise InputError(f"{uri} is binary, in no format that raydata reads. {_CONVERT}.")
        return cls(uri, compression, name, guessed=encoding is None)

    @property
    def splittable(self) -> bool:
        """Whether a reader can start at any byte. A given encoding may be one that has a state."""
        if self.sheet is not None:
            return False
        if self.guessed:
            return not self.encoding.startswith(("utf-16", "utf-32", "iso2022"))
        return self.encoding in ("utf-8", "utf-8-sig")

    def blocks(
        self, start: int = 0, stop: int | None = None, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[bytes]:
        """The lines that begin in bytes [start, stop), each ending in a line feed."""
        if self.sheet is None:
            raw = read_blocks(self.uri, self.compression, max(start - 1, 0), block_bytes)
        else:
            content = read_sheet(self.uri, self.sheet).csv
            raw = (content[at : at + block_bytes] for at in range(0, len(content), block_bytes))
        encoding = self.encoding
        if not self.splittable:
            raw = (text.encode() for text in codecs.iterdecode(raw, encoding))
            encoding = "utf-8"
        try:
            for block in self._whole_lines(_lines_within(raw, start, stop)):
                yield _clean(block, encoding)
        except UnicodeError as error:
            raise self._invalid(error) from error

    def _whole_lines(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        rest = b""
        blank = 0
        for block in blocks:
            blank = blank + len(block) if block.isspace() else 0
            if blank > MAX_BLANK_BYTES:
                raise InputError(
                    f"{self.uri} has more than {MAX_BLANK_BYTES >> 20} MiB of blank lines in a "
                    "row. Remove them."
                )
            rest += block
            end = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1
            if end:
                yield rest[:end]
                rest = rest[end:]
            if len(rest) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.uri} has a line of more than {MAX_LINE_BYTES >> 20} MiB. "
                    "Write one record on each line."
                )
        if rest := rest.removesuffix(b"\x1a"):  # the end-of-file mark of DOS
            yield rest + b"\n"

    def _invalid(self, error: UnicodeError) -> InputError:
        blocks = read_blocks(self.uri, self.compression)
        line = 1
        for text in codecs.iterdecode(blocks, self.encoding, "replace"):
            valid, replaced, _ = text.partition("\ufffd")
            line += valid.count("\n")
            if replaced:
                break
        return InputError(
            f"{self.uri}, line {line} is not valid {self.encoding} ({error}). Set `encoding` under "
            "`text` to the file's own, such as cp1252 or cp1251, or save all of it as UTF-8."
        )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, for small files and for error messages."""
        blocks = self.blocks(block_bytes=HEAD_BYTES)
        return enumerate((line for block in blocks for line in block.decode()[:-1].split("\n")), 1)

    def place(self, is_culprit: Callable[[str], bool], after: int = 0) -> str:
        """The file and its first line that matches, found by a second, slow read."""
        for number, line in self.lines():
            if number > after and is_culprit(line):
                return f"{self.uri}, line {number}"
        return self.uri


def _lines_within(blocks: Iterator[bytes], start: int, stop: int | None) -> Iterator[bytes]:
    """From after the first line feed at or past `start - 1`, through the first at or past
    `stop - 1`. The blocks begin at `start - 1`."""
    offset = max(start - 1, 0)
    started = start == 0
    for block in blocks:
        end = block.find(b"\n", max(stop - 1 - offset, 0)) + 1 if stop is not None else 0
        begin = 0 if started else block.find(b"\n") + 1
        started = started or begin > 0
        if started:
            yield block[begin : end or len(block)]
        if end:
            return
        offset += len(block)


def _clean(block: bytes, encoding: str) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not block.isascii():
        text = block.decode(encoding)
        block = block if encoding == "utf-8" else text.encode()
        # Joined files have a byte-order mark at the start of each.
        block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return block
