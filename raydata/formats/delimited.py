"""The one reader of delimited text: rows of trimmed strings, streamed by Arrow's parser."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raydata.core.errors import InputError
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect
from raydata.formats.options import SPACES
from raydata.formats.text import MAX_LINE_BYTES

_QUOTED_OR_SPACES = re.compile(rb'("[^"\n]*")|[ \t]+')
_QUOTED_FIELD = rb'"[^"]*(?:""[^"]*)*"'


class UnfinishedQuote(InputError):
    """A byte range ended inside a quoted field, so the file must be read in one piece."""


def read_rows(
    dialect: Dialect, start: int = 0, stop: int | None = None, skipped: Counter[str] | None = None
) -> Iterator[pa.Table]:
    """The rows that begin in bytes [start, stop). `skipped` counts what was not a row."""
    skipped = Counter() if skipped is None else skipped
    delimiter = dialect.delimiter if len(dialect.delimiter.encode()) == 1 else UNIT_SEPARATOR
    held = b""
    for block in _without_preamble(dialect, start, stop):
        block = held + _normalise(block, dialect.delimiter)
        end = _end_of_last_row(block, delimiter)
        block, held = block[:end], block[end:]
        if len(held) > MAX_LINE_BYTES:
            break
        if block.strip():
            yield _tidy(_parse(block, dialect, delimiter, skipped), dialect, skipped)
    if held:
        opening = held.decode().partition("\n")[0]
        place = dialect.file.place(lambda line: _same_line(line, opening, dialect))
        raise UnfinishedQuote(f'{place}: a quote is never closed. Close it, or write it as "".')


def _without_preamble(dialect: Dialect, start: int, stop: int | None) -> Iterator[bytes]:
    left = dialect.lines_before_data if start == 0 else 0
    for block in dialect.file.blocks(start, stop):
        if left:
            *dropped, block = block.split(b"\n", left)
            left -= len(dropped)
        yield block


def _normalise(block: bytes, delimiter: str) -> bytes:
    """Rewrite what Arrow's parser does not know: runs of spaces, and long or padded delimiters."""
    if delimiter == SPACES:
        if b'"' in block:
            block = _QUOTED_OR_SPACES.sub(lambda match: match[1] or b" ", block)
        else:
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
        return block.replace(b"\n ", b"\n").replace(b" \n", b"\n").removeprefix(b" ")
    mark = delimiter.encode()
    if len(mark) > 1:
        block, mark = block.replace(mark, UNIT_SEPARATOR.encode()), UNIT_SEPARATOR.encode()
    if b' "' in block:
        padded = rb"(?m)(^|%b) *(%b)" % (re.escape(mark), _QUOTED_FIELD)
        block = re.sub(padded, rb"\1\2", block)
    return block


def _end_of_last_row(block: bytes, delimiter: str) -> int:
    """Where the block's complete rows end: a quoted field may hold line breaks."""
    if b'"' not in block:
        return len(block)
    # RE2 settles the usual case, with every quote closed, at once. A quote that does not open
    # a field, as in 5'10", is an ordinary character.
    mark = re.escape(delimiter.encode())
    field = rb'(?:%b(?:[^"%b\n][^%b\n]*)?|[^"%b\n][^%b\n]*|)' % (_QUOTED_FIELD, *[mark] * 4)
    row = rb"%b(?:%b%b)*\n" % (field, mark, field)
    whole = pa.array([block], pa.large_binary())
    if pc.match_substring_regex(whole, rb"\A(?:%b)*\z" % row)[0].as_py():
        return len(block)
    complete = re.match(rb"(?:%b)*+" % row, block)
    return complete.end() if complete else 0


def _same_line(line: str, parsed: str, dialect: Dialect) -> bool:
    return _normalise(f"{line}\n".encode(), dialect.delimiter).decode().strip() == parsed.strip()


def _parse(block: bytes, dialect: Dialect, delimiter: str, skipped: Counter[str]) -> pa.Table:
    width, bad = len(dialect.fields), list[Any]()
    used = dialect.fields.index(dialect.columns[-1]) + 1 if dialect.columns else width
    refitted: dict[bytes, bytes] = {}

    def on_other_width(row: Any) -> str:
        text = row.text.strip()
        if text.startswith(dialect.comment_marks) or not text.replace(delimiter, "").strip():
            skipped["blank and comment rows"] += 1
            return "skip"
        # Only trailing delimiters are missing, or are too many.
        bare = row.text.rstrip(delimiter + " ")
        fields = row.actual_columns - row.text[len(bare) :].count(delimiter)
        if row.actual_columns >= used and fields <= width:
            refitted[row.text.encode()] = (bare + delimiter * (width - fields)).encode()
            return "skip"
        bad.append(row)
        return "error"

    try:
        table = csv.read_csv(
            io.BytesIO(block),
            csv.ReadOptions(
                column_names=dialect.fields, use_threads=False, block_size=len(block) + 1
            ),
            csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_other_width
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.fields, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        if not bad:
            raise InputError(f"{dialect.file.uri}: {error}. Set `delimiter`.") from None
        raise _wrong_width(bad[0].text, bad[0].actual_columns, dialect) from None
    if not refitted:
        return table
    mended = b"\n".join(refitted.get(line, line) for line in block.split(b"\n"))
    if mended == block:  # such a row spans lines
        raise _wrong_width(next(iter(refitted)).decode(), "another number of", dialect)
    return _parse(mended, dialect, delimiter, Counter())


def _wrong_width(text: str, found: int | str, dialect: Dialect) -> InputError:
    opening = text.partition("\n")[0]
    place = dialect.file.place(
        lambda line: _same_line(line, opening, dialect), after=dialect.lines_before_data
    )
    return InputError(
        f"{place}: {opening[:60]!r} has {found} fields, and the other rows have "
        f"{len(dialect.fields)}. Fix the row, or set `delimiter`, `skip_rows` or `comment`."
    )


def _tidy(table: pa.Table, dialect: Dialect, skipped: Counter[str]) -> pa.Table:
    """Trim the values, and drop blank rows, comments and repeats of the header."""
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    table = pa.table(columns, names=table.column_names)
    if dialect.options.comment:
        comments = pc.starts_with(columns[0], dialect.options.comment)
    elif dialect.comment_marks and _any_starts_with(columns[0], "#%/"):
        alone = "|$" if dialect.delimiter == SPACES else ""
        comments = pc.match_substring_regex(columns[0], f"^(#+|%+|//+)( {alone})")
    else:
        comments = pa.scalar(False)
    drops = {
        "blank and comment rows": pc.or_(_equal_to(columns, [""] * len(columns)), comments),
        "repeated headers": _equal_to(columns, dialect.header or ()),
    }
    for name, drop in drops.items():
        if count := pc.sum(drop).as_py():
            skipped[name] += count
    if pc.any(unwanted := pc.or_(*drops.values())).as_py():
        table = table.filter(pc.invert(unwanted))
    for name in set(dialect.fields) - set(dialect.columns):
        if values := table[name].filter(pc.not_equal(table[name], "")):
            raise InputError(
                f"{dialect.place(name, values[0].as_py())}: a value in a column that has no name "
                "and was empty until here. Fix the row, or name the column in the header."
            )
    return table.select(dialect.columns)


def _any_starts_with(column: pa.ChunkedArray, characters: str) -> bool:
    lowest = pc.min(column).as_py()  # far cheaper than a search, and digits and letters sort later
    return lowest is not None and lowest[:1] <= max(characters)


def _equal_to(columns: list[pa.ChunkedArray], values: Any) -> pa.ChunkedArray:
    if len(values) != len(columns):
        return pc.is_null(columns[0])
    same = pc.equal(columns[0], values[0])
    for column, value in zip(columns[1:], values[1:], strict=True):
        if not pc.any(same).as_py():
            break
        same = pc.and_(same, pc.equal(column, value))
    return same
