"""The one reader of delimited text: rows of trimmed strings, streamed by Arrow's parser."""

import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from raydata.core.errors import InputError
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, comment_or_row, escape_stray_quotes
from raydata.formats.options import SPACES, ReadOptions, Unsettled, fold
from raydata.formats.text import MAX_LINE_BYTES, TextFile
from raydata.formats.values import looks_typed

_QUOTED_OR_SPACES = re.compile(rb'("[^"\n]*")|[ \t]+')
_QUOTED_FIELD = rb'"[^"]*(?:""[^"]*)*"'
_QUOTED_LINE = rb'"[^"\n]*(?:""[^"\n]*)*"'
_LINES_COMPARED = 1000
_NO_QUOTING = 'If `"` is an ordinary character here, set `quoting: false` under `text`'

BLANK = "blank rows"
COMMENTS = "comment rows"
HEADERS = "repeated headers"
TOTALS = "rows of totals"
#: All of these separate the words of a history.
_SEPARATORS = bytes.maketrans(b"\t,;|", b"    ")


@dataclass
class Oddities:
    """Lines that were not read as plain rows: how many of each sort, and the first of them."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, sort: str, line: str = "", count: int = 1) -> None:
        self.counts[sort] += count
        self.examples.setdefault(sort, line.partition("\n")[0][:60])

    def update(self, counts: dict[str, int], examples: dict[str, str]) -> None:
        for sort, count in counts.items():
            self.add(sort, examples.get(sort, ""), count)


def read_rows(
    dialect: Dialect,
    start: int = 0,
    stop: int | None = None,
    skipped: Oddities | None = None,
) -> Iterator[pa.Table]:
    """The rows that begin in bytes [start, stop). `skipped` learns of what was not a plain row."""
    oddities = skipped or Oddities()
    delimiter = dialect.delimiter if len(dialect.delimiter.encode()) == 1 else UNIT_SEPARATOR
    held = b""
    for block in _without_preamble(dialect, start, stop):
        block = held + _normalise(block, dialect)
        block, held = _complete_rows(block, dialect, delimiter, oddities)
        if len(held) > MAX_LINE_BYTES:
            break
        if block.strip():
            yield _tidy(_parse(block, dialect, delimiter, oddities), dialect, oddities)
    if held and stop is None and _is_stray_in_tsv(held, dialect):
        escaped = b"".join(_escaped(line, "\t") for line in held.splitlines(keepends=True))
        yield _tidy(_parse(escaped, dialect, delimiter, oddities), dialect, oddities)
    elif held:
        place = _place(held.decode(), dialect)
        raise InputError(f"{place}: a quote is never closed. {_NO_QUOTING}. Otherwise close it.")


def _without_preamble(dialect: Dialect, start: int, stop: int | None) -> Iterator[bytes]:
    left = dialect.lines_before_data if start == 0 else 0
    for block in dialect.file.blocks(start, stop):
        if left:
            *dropped, block = block.split(b"\n", left)
            left -= len(dropped)
        yield block


def _normalise(block: bytes, dialect: Dialect) -> bytes:
    """Rewrite what Arrow's parser does not know: runs of spaces, and long or padded delimiters."""
    quoted = dialect.options.quoting is not False and b'"' in block
    if dialect.delimiter == SPACES:
        if quoted:
            block = _QUOTED_OR_SPACES.sub(lambda match: match[1] or b" ", block)
        else:
            block = block.replace(b"\t", b" ")
            while b"  " in block:
                block = block.replace(b"  ", b" ")
        return block.replace(b"\n ", b"\n").replace(b" \n", b"\n").removeprefix(b" ")
    mark = dialect.delimiter.encode()
    if len(mark) > 1:
        block = block.replace(mark, UNIT_SEPARATOR.encode())
        mark = UNIT_SEPARATOR.encode()
    if quoted and b' "' in block:
        padded = rb"(?m)(^|%b) *(%b)" % (re.escape(mark), _QUOTED_FIELD)
        block = re.sub(padded, rb"\1\2", block)
    return block


class _Grammar(NamedTuple):
    #: One comment line.
    comment: re.Pattern[bytes]
    #: One row whose quotes enclose whole fields within a line; and any number, up to a comment.
    plain_row: bytes
    plain_rows: re.Pattern[bytes]
    #: One row whose quotes enclose whole fields; and one in which text may follow them.
    sound_row: re.Pattern[bytes]
    any_row: re.Pattern[bytes]


@functools.cache
def _grammar(delimiter: str, comment: str | None, quoting: bool) -> _Grammar:
    mark = re.escape(delimiter.encode())
    # A quote that does not open a field, as in 5'10", is an ordinary character.
    bare = rb'[^"%b\n][^%b\n]*' % (mark, mark)

    def row(quoted: bytes) -> bytes:
        cell = rb"(?:%b|%b|)" % (quoted, bare)
        return rb"%b(?:%b%b)*\n" % (cell, mark, cell) if quoting else rb"[^\n]*\n"

    if comment is None:  # "#1" and "#" start rows; "# a note" does not
        after = rb"(?: [^\n]*)?" if delimiter == SPACES else rb" +[^ %b\n][^\n]*" % mark
        line = rb" *(?:#+|%+|//+)" + after + rb"\n"
    else:
        line = rb" *%b[^\n]*\n" % re.escape(comment.encode()) if comment else rb"(?!)"
    plain = row(_QUOTED_LINE + (b"" if delimiter == SPACES else b" *"))
    return _Grammar(
        comment=re.compile(line),
        plain_row=plain,
        plain_rows=re.compile(rb"(?:(?!%b)%b)*+" % (line, plain)),
        sound_row=re.compile(row(_QUOTED_FIELD + (b"" if delimiter == SPACES else b" *"))),
        any_row=re.compile(row(rb"%b(?:%b)?" % (_QUOTED_FIELD, bare))),
    )


def _complete_rows(
    block: bytes, dialect: Dialect, delimiter: str, oddities: Oddities
) -> tuple[bytes, bytes]:
    """The block's whole rows without its comments, and the start of a row that goes on."""
    grammar = _grammar(delimiter, dialect.options.comment, dialect.options.quoting is not False)
    if not _needs_a_closer_look(block, grammar, dialect, delimiter):
        return block, b""
    kept = []
    at = 0
    while True:
        plain = grammar.plain_rows.match(block, at)
        assert plain is not None
        kept.append(plain[0])
        at = plain.end()
        if match := grammar.comment.match(block, at):
            _pass_over_comment(match[0].decode(), dialect, oddities)
            at = match.end()
            continue
        match = grammar.any_row.match(block, at)
        row = match[0] if match else block[at:]
        line = block[at : block.find(b"\n", at) + 1]
        is_sound = bool(match and grammar.sound_row.fullmatch(row))
        if line and _starts_with_stray_quote(row, line, bool(match), is_sound, dialect, delimiter):
            kept.append(_escaped(line, delimiter))
            at += len(line)
        elif match:
            _refuse_runaway_quote(row.decode(), is_sound, dialect, delimiter, block)
            kept.append(row)
            at = match.end()
        else:
            return b"".join(kept), row


def _pass_over_comment(line: str, dialect: Dialect, oddities: Oddities) -> None:
    """Where rows start with a number, none starts with a comment's mark."""
    starts_with_text = not (dialect.first_row and looks_typed(dialect.first_row[0]))
    cells = dialect.split(line.rstrip("\n"))
    is_full = dialect.could_be_a_row(UNIT_SEPARATOR.join(cells), UNIT_SEPARATOR)
    if dialect.options.comment is None and starts_with_text and is_full:
        raise comment_or_row(_place(line, dialect), line)
    oddities.add(COMMENTS, line)


def _starts_with_stray_quote(
    row: bytes, line: bytes, is_closed: bool, is_sound: bool, dialect: Dialect, delimiter: str
) -> bool:
    """Whether the quotes in the first line of a row are ordinary characters."""
    if dialect.options.quoting or line.count(delimiter.encode()) + 1 != len(dialect.fields):
        return False
    if is_closed and not is_sound:  # no writer of quoted fields makes this
        return row == line or delimiter == "\t"
    return len(row) > len(line) and _is_stray_in_tsv(row, dialect)


def _is_stray_in_tsv(row: bytes, dialect: Dialect) -> bool:
    """Tabs are rare within text, so lines that each have a row's tabs are rows."""
    if dialect.delimiter != "\t" or dialect.options.quoting:
        return False
    lines = filter(bytes.strip, itertools.islice(io.BytesIO(row), _LINES_COMPARED))
    return all(line.count(b"\t") + 1 == len(dialect.fields) for line in lines)


def _escaped(line: bytes, delimiter: str) -> bytes:
    return f"{escape_stray_quotes(line.decode()[:-1], delimiter)}\n".encode()


def _needs_a_closer_look(block: bytes, grammar: _Grammar, dialect: Dialect, delimiter: str) -> bool:
    """Arrow clears the usual block at once: no comments, and quotes that enclose whole fields."""
    whole = pa.array([block], pa.large_binary())

    def matches(pattern: bytes) -> bool:
        return bool(pc.match_substring_regex(whole, pattern)[0].as_py())

    marked = any(mark.encode() in block for mark in dialect.comment_marks)
    if marked and matches(b"(?m)^" + grammar.comment.pattern):
        return True
    if b'"' not in block or dialect.options.quoting is False:
        return False
    if matches(rb"\A(?:%b)*\z" % grammar.plain_row):
        return False
    if not matches(rb"\A(?:%b)*\z" % grammar.sound_row.pattern):
        return True
    lines = pc.split_pattern(whole, "\n").flatten()
    full = pc.count_substring(lines, delimiter).to_numpy() + 1 == len(dialect.fields)
    open_ended = pc.count_substring(lines, '"').to_numpy() % 2 == 1
    full_or_blank = full | (pc.binary_length(lines).to_numpy() == 0)
    return bool(np.any(open_ended[:-1] & full[:-1] & full_or_blank[1:]))


def _refuse_runaway_quote(
    row: str, is_sound: bool, dialect: Dialect, delimiter: str, block: bytes
) -> None:
    """Two stray quotes make one field of all that lies between them."""
    if dialect.options.quoting:
        return
    lines = row[:-1].split("\n")
    are_rows = all(dialect.could_be_a_row(line, delimiter) for line in lines if line)
    if not is_sound:
        problem = "ends in the middle of a value"
    elif (
        are_rows
        and len(lines) > 1
        and (len(lines) > 3 or not _needs_quotes(block, dialect, delimiter))
    ):
        problem = "each of them could be a row"
    else:
        return
    raise Unsettled(
        f"{_place(row, dialect)}: a quote opens a field that runs over {len(lines):,} line(s), "
        f"and {problem}. {_NO_QUOTING}. Otherwise set `quoting: true`.",
        {"quoting": not are_rows},
    )


@functools.lru_cache(maxsize=1)
def _delimiters_in_lines(block: bytes, delimiter: str) -> set[int]:
    return {line.count(delimiter.encode()) for line in block.splitlines() if b'"' in line}


def _needs_quotes(block: bytes, dialect: Dialect, delimiter: str) -> bool:
    """Whether some line makes no row unless its quotes enclose fields."""
    return _delimiters_in_lines(block, delimiter) != {len(dialect.fields) - 1}


def _place(row: str, dialect: Dialect) -> str:
    opening = row.partition("\n")[0].strip()
    return dialect.file.place(
        lambda line: _normalise(f"{line}\n".encode(), dialect).decode().strip() == opening,
        after=dialect.lines_before_data,
    )


def _parse(block: bytes, dialect: Dialect, delimiter: str, oddities: Oddities) -> pa.Table:
    width = len(dialect.fields)
    bad = list[csv.InvalidRow]()
    used = dialect.fields.index(dialect.columns[-1]) + 1 if dialect.columns else width
    refitted: dict[bytes, bytes] = {}

    def on_other_width(row: csv.InvalidRow) -> str:
        text = row.text.strip()
        if text.startswith(dialect.comment_marks) or not text.replace(delimiter, "").strip():
            oddities.add(COMMENTS if text.startswith(dialect.comment_marks) else BLANK, text)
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
                delimiter=delimiter,
                quote_char=False if dialect.options.quoting is False else '"',
                newlines_in_values=True,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.fields, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        if not bad:
            raise InputError(f"{dialect.file.uri}: {error}. Set `delimiter`.") from error
        raise _wrong_width(bad[0].text, bad[0].actual_columns, dialect) from error
    if not refitted:
        return table
    mended = b"\n".join(refitted.get(line, line) for line in block.split(b"\n"))
    if mended == block:  # such a row spans lines
        raise _wrong_width(next(iter(refitted)).decode(), "another number of", dialect)
    return _parse(mended, dialect, delimiter, Oddities())


def _wrong_width(text: str, fields: int | str, dialect: Dialect) -> InputError:
    opening = text.partition("\n")[0]
    return InputError(
        f"{_place(text, dialect)}: {opening[:60]!r} has {fields} fields, and the other rows have "
        f"{len(dialect.fields)}. Fix the row, or set `delimiter`, `skip_rows`, `comment` or "
        "`quoting`."
    )


def _tidy(table: pa.Table, dialect: Dialect, oddities: Oddities) -> pa.Table:
    """Trim the values, and drop blank rows, repeats of the header and totals."""
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    table = pa.table(columns, names=table.column_names)
    drops = {
        BLANK: _equal_to(columns, [""] * len(columns)),
        HEADERS: _equal_to(columns, dialect.header or ()),
    }
    if dialect.totals:
        drops[TOTALS] = _equal_to([table[name] for name in dialect.columns], dialect.totals)
    for sort, drop in drops.items():
        if count := pc.sum(drop).as_py():
            oddities.add(sort, count=count)
    unwanted = functools.reduce(pc.or_, drops.values())
    if pc.any(unwanted).as_py():
        table = table.filter(pc.invert(unwanted))
    for name in set(dialect.fields) - set(dialect.columns):
        if values := table[name].filter(pc.not_equal(table[name], "")):
            raise InputError(
                f"{dialect.place(name, values[0].as_py())}: a value in a column that has no name "
                "and was empty until here. Fix the row, or name the column in the header."
            )
    return table.select(dialect.columns)


def _equal_to(columns: list[pa.ChunkedArray], values: Sequence[str]) -> pa.ChunkedArray:
    if len(values) != len(columns):
        return pc.is_null(columns[0])
    same = pc.equal(columns[0], values[0])
    for column, value in zip(columns[1:], values[1:], strict=True):
        if not pc.any(same).as_py():
            break
        same = pc.and_(same, pc.equal(column, value))
    return same


def read_histories(
    file: TextFile, request: ReadOptions, start: int, stop: int | None, oddities: Oddities
) -> Iterator[pa.Table]:
    """Lines of `user item item ...` as users and lists of items, all as text.

    Blank lines, comments and a header are passed over.
    """
    assert request.history_fields is not None
    user_field, item_field = request.history_fields
    mark = "#" if request.options.comment is None else request.options.comment
    for block in file.blocks(start, stop):
        text = pa.array([block.translate(_SEPARATORS, delete=b'"')], pa.large_binary())
        lines = pc.split_pattern(text.view(pa.large_string()), "\n").flatten()
        lines = pc.utf8_trim_whitespace(lines)
        lines = lines.filter(pc.not_equal(lines, ""))
        comments = pc.starts_with(lines, mark)
        if mark and comments.true_count:
            if request.options.comment is None:
                _refuse_marked_user(lines.filter(comments), file)
            oddities.add(COMMENTS, lines.filter(comments)[0].as_py(), comments.true_count)
            lines = lines.filter(pc.invert(comments))
        words = pc.utf8_split_whitespace(lines)
        if len(words) and fold(words[0][0].as_py()) in (fold(user_field), "user", "user_id"):
            words = words[1:]
        offsets = words.offsets.to_numpy().astype(np.int64)
        offsets = offsets - offsets[0]
        flat = words.flatten()
        is_item = np.ones(len(flat), bool)
        is_item[offsets[:-1]] = False
        items = pa.LargeListArray.from_arrays(
            offsets - np.arange(len(offsets)), flat.filter(is_item)
        )
        yield pa.table({user_field: flat.take(offsets[:-1]), item_field: items})


def _refuse_marked_user(comments: pa.Array, file: TextFile) -> None:
    """`#2 a b` could be the history of the user `#2`, unlike `# a note`."""
    doubtful = comments.filter(pc.match_substring_regex(comments, r"^#\w"))
    if len(doubtful):
        line = doubtful[0].as_py()
        user = line.split()[0]
        raise comment_or_row(file.place(lambda text: text.lstrip(' "').startswith(user)), line)
