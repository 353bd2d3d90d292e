"""Works out how a delimited file is laid out, from its first lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydata.core.errors import InputError
from raydata.formats.options import (
    SPACES,
    TYPE_SUFFIX,
    TextOptions,
    Unsettled,
    bare_name,
    fold,
    is_position,
)
from raydata.formats.text import MAX_LINE_BYTES, TextFile
from raydata.formats.values import MISSING, is_number, looks_typed

#: Stands for the delimiter of a file with one column, and for any that is longer than a byte.
UNIT_SEPARATOR = "\x1f"

# In order of preference: a comma may be a decimal mark, and a space part of a value.
_DELIMITERS = ("\t", "::", ";", "|", ",")
_COMMENT_MARKS = ("#", "%", "//")
_SAMPLE_LINES = 500
_SAMPLE_CHARACTERS = 1 << 20
_QUOTED = re.compile(r' *"[^"]*(""[^"]*)*" *')
#: Blank lines and comments count too.
MAX_LINES_SAMPLED = 100_000


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    file: TextFile
    options: TextOptions
    delimiter: str
    #: One name for each field of a row. Spreadsheets add empty ones, which are not in `columns`.
    fields: tuple[str, ...]
    columns: tuple[str, ...]
    header: tuple[str, ...] | None
    titles: tuple[str, ...]
    lines_before_data: int
    multiline: bool
    #: The first row of data, with a cell for each field that it has.
    first_row: tuple[str, ...] = ()
    #: The cells of a last row that sums up the others, and is left out.
    totals: tuple[str, ...] = ()

    @property
    def index_columns(self) -> tuple[str, ...]:
        """Where pandas and R write row numbers: an unnamed first column, or `Unnamed: 0`."""
        if self.header is None or self.options.columns:
            return ()
        unnamed = self.columns[:1] == ("column_0",) and "column_0" not in self.header
        again = (name for name in self.columns if re.fullmatch(r"Unnamed: 0(\.\d+)*", name))
        return ("column_0", *again) if unnamed else tuple(again)

    @property
    def comment_marks(self) -> tuple[str, ...]:
        return _marks(self.options)

    def could_be_a_row(self, line: str, delimiter: str) -> bool:
        """Whether a line, with quotes as ordinary characters, has the fields of the first row."""
        cells = [cell.strip(' "') for cell in line.split(delimiter)]
        # Stray quotes may have spoiled the first row too.
        is_whole = len(self.first_row) == len(self.fields)
        pairs = zip(cells, self.first_row if is_whole else (), strict=False)
        return len(cells) == len(self.fields) and all(
            looks_typed(cell) or cell in MISSING for cell, usual in pairs if looks_typed(usual)
        )

    def split(self, line: str) -> list[str]:
        return _Splitter(self.delimiter, self.options).cells(line)

    def place(self, column: str, value: str) -> str:
        """Where `value` first stands in `column`, for an error message."""
        at = self.fields.index(column)
        line = self.file.place(
            lambda line: value in line and self.split(line)[at : at + 1] == [value],
            after=self.lines_before_data,
        )
        return f"{line}, column {column!r}"

    def describe(self) -> dict[str, Any]:
        names = {SPACES: "spaces", "\t": "tab", UNIT_SEPARATOR: None}
        return {
            "encoding": self.file.encoding,
            "compression": self.file.compression,
            "delimiter": names.get(self.delimiter, self.delimiter),
            **({} if self.file.sheet is None else {"sheet": self.file.sheet}),
            "header": self.header is not None,
            "title_rows": list(self.titles),
            "lines_before_data": self.lines_before_data,
            "columns": list(self.columns),
        }


def escape_stray_quotes(line: str, delimiter: str) -> str:
    """The line as a parser must see it to keep each quote that does not enclose a whole field."""

    def escape(cell: str) -> str:
        is_stray = cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell)
        return '"{}"'.format(cell.replace('"', '""')) if is_stray else cell

    return delimiter.join(map(escape, line.split(delimiter)))


def _marks(options: TextOptions) -> tuple[str, ...]:
    return _COMMENT_MARKS if options.comment is None else tuple(filter(None, [options.comment]))


@dataclass(frozen=True)
class _Splitter:
    delimiter: str
    options: TextOptions

    def rows(self, lines: Sequence[str]) -> list[_Row]:
        """The rows that are not blank."""
        delimiter = self.delimiter
        if delimiter == SPACES:
            lines = [line.replace("\t", " ").strip() for line in lines]
        elif len(delimiter) > 1:
            lines = [line.replace(delimiter, UNIT_SEPARATOR) for line in lines]
            delimiter = UNIT_SEPARATOR
        elif delimiter == "\t" and self.options.quoting is None:
            lines = _without_runaway_quotes(lines)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        quoting: Any = csv.QUOTE_NONE if self.options.quoting is False else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
        rows = []
        line = 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(_Row(line, reader.line_num, cells))
            line = reader.line_num + 1
        return rows

    def cells(self, line: str) -> list[str]:
        rows = self.rows([line])
        return rows[0].cells if rows else [""] * (line.count(self.delimiter) + 1)

    def is_comment(self, line: str, width: int) -> bool:
        # "#1,Bulbasaur" and "#,Name" are rows; "# a note, say" is not.
        line = line.lstrip()
        mark = next(filter(line.startswith, _marks(self.options)), None)
        if mark is None or self.options.comment:
            return mark is not None
        return line.lstrip(mark)[:1] in ("", " ") or len(self.cells(line)) != width


def _without_runaway_quotes(lines: Sequence[str]) -> list[str]:
    """A quote does not join lines that each have the usual number of tabs."""
    tabs = [line.count("\t") for line in lines]
    usual = Counter(filter(None, tabs)).most_common(1)
    is_full = [bool(usual) and count == usual[0][0] for count in tabs] + [True]
    return [
        escape_stray_quotes(line, "\t") if '"' in line and all(is_full[at : at + 2]) else line
        for at, line in enumerate(lines)
    ]


def sniff(
    source: str | TextFile, options: TextOptions, hints: Sequence[str] = (), *, probe: bool = False
) -> Dialect:
    """`hints` are names that a header would be likely to hold.

    A `probe` only asks whether the file is a table, and so takes any doubtful line for a title.
    """
    file = source
    if isinstance(file, str):
        file = TextFile.open(file, options.encoding, options.sheet)
    if file.sheet is not None:
        settled = {"delimiter": ",", "quoting": True, "comment": options.comment or ""}
        options = options.model_copy(update=settled)
    uri = file.uri
    skip = options.skip_rows or 0
    marks = _marks(options)
    sample = _sample(file, skip, marks)
    lines = [""] * skip + sample
    delimiter = options.delimiter
    if sample and (excel := re.fullmatch(r'"?sep=(.)"?\1*', sample[0])):
        delimiter = delimiter or excel[1]
        lines[skip] = ""
    plain = ["" if line.lstrip().startswith(marks) else line for line in lines]
    plain = plain if any(plain) else lines
    splitter = _Splitter(delimiter or _choose_delimiter(plain, options), options)
    width = _usual_width(splitter.rows(plain))[0]
    rows = splitter.rows(["" if splitter.is_comment(line, width) else line for line in lines])
    if not rows:
        within = f" in its first {len(sample):,} lines" if len(sample) == MAX_LINES_SAMPLED else ""
        raise InputError(f"{uri} has no rows{within}. Check the path, or leave the file out.")
    hints = [] if options.header is False else [*hints, *options.columns, *options.types]
    titles = [] if options.skip_rows is not None else _title_rows(rows, width, hints)
    first, *body = rows[len(titles) :]
    _refuse_count_line(first, width, uri)
    has_header = _has_header(first, body, hints, uri) if options.header is None else options.header
    data = body if has_header else [first, *body]
    above = lines[: first.line - 1]
    if not probe:
        _refuse_doubtful_titles(titles, first, data, has_header, uri)
    if not (probe or has_header):
        _refuse_doubtful_comments(above, data, splitter, uri)
    names = first.cells if has_header else _commented_names(above, first, splitter)
    width = width if body and has_header else len(first.cells)
    fields, columns = _name_fields(names, width, data, uri, first)
    if options.columns:
        fields, columns = _rename(fields, columns, options.columns, f"{uri}, line {first.line}")
    return Dialect(
        file=file,
        options=options,
        delimiter=splitter.delimiter,
        fields=fields,
        columns=columns,
        header=tuple(first.cells) if has_header else None,
        titles=tuple(lines[row.line - 1] for row in titles),
        lines_before_data=first.last_line if has_header else first.line - 1,
        multiline=any(row.last_line > row.line for row in rows),
        first_row=tuple(data[0].cells) if data else (),
    )


def has_even_rows(uri: str) -> bool:
    """Whether a file holds records and not prose: all of its first lines have the same fields."""
    try:
        lines = _sample(TextFile.open(uri), 0, _COMMENT_MARKS)
    except InputError:  # it is binary, and so no prose
        return True
    lines = [line for line in lines if not line.startswith(_COMMENT_MARKS)]
    if lines and lines[0].startswith(('{"', "[{")):
        return True
    options = TextOptions()
    rows = _Splitter(_choose_delimiter(lines, options), options).rows(lines)
    width, fraction = _usual_width(rows)
    return len(rows) > 1 and width > 1 and fraction == 1


def _sample(file: TextFile, skip: int, marks: tuple[str, ...]) -> list[str]:
    """The first lines after those that are skipped."""
    sample = []
    rows = 0
    characters = 0
    for number, line in itertools.islice(file.lines(), skip + MAX_LINES_SAMPLED):
        if number <= skip:
            continue
        sample.append(line)
        rows += bool(line.strip()) and not line.startswith(marks)
        characters += len(line) + 1
        if rows >= _SAMPLE_LINES or (characters > _SAMPLE_CHARACTERS and rows > 3):
            break
    return sample


def _usual_width(rows: list[_Row]) -> tuple[int, float]:
    """The commonest number of fields, and the fraction of rows that have it."""
    widths = Counter(len(row.cells) for row in rows)
    if not widths:
        return 1, 0
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / widths.total()


def _choose_delimiter(lines: list[str], options: TextOptions) -> str:
    split = {mark: _Splitter(mark, options).rows(lines) for mark in (*_DELIMITERS, SPACES)}

    def score(delimiter: str) -> float:
        rows = split[delimiter]
        # A title has no delimiter in it, and should not count against one.
        titles = len(list(itertools.takewhile(lambda row: len(row.cells) == 1, rows)))
        width, fraction = _usual_width(rows[titles:] if titles * 2 <= len(rows) + 1 else rows)
        return fraction - titles * 1e-6 if width > 1 else 0

    best = max(_DELIMITERS, key=score)
    if score(SPACES) > max(score(best) + 0.34, 0.5):
        return SPACES
    if best == "\t" and score(SPACES) == 1 and _is_mixed_spacing(split[best], split[SPACES]):
        return SPACES
    return best if score(best) else UNIT_SEPARATOR


def _is_mixed_spacing(by_tabs: list[_Row], by_spaces: list[_Row]) -> bool:
    """Whether both tabs and spaces stand between numbers. "1 234" is one number, though."""
    if not all(re.fullmatch(r"-?[\d.]+", cell) for row in by_spaces for cell in row.cells):
        return False
    spaced = (cell for row in by_tabs for cell in row.cells if " " in cell)
    return not all(map(is_number, spaced))


def _refuse_count_line(first: _Row, width: int, uri: str) -> None:
    if width > 1 and len(first.cells) == 1 and first.cells[0].isdecimal():
        raise Unsettled(
            f"{uri}, line {first.line} has one number, and the rows below it have {width} fields. "
            f"If it counts them, set `skip_rows: {first.line}` under `text`, and name the columns "
            "in their order. OpenKE's files have `columns: [head, tail, relation]`."
        )


def _refuse_doubtful_titles(
    titles: list[_Row], first: _Row, data: list[_Row], has_header: bool, uri: str
) -> None:
    """Above a header, only a full row could be data. Without one, so could a row with gaps."""
    width = len(first.cells)
    for row in titles:
        filled = [cell for cell in row.cells if cell]
        if has_header:
            is_doubtful = len(filled) == width
        else:
            is_word = " " not in filled[0] and not looks_typed(data[0].cells[0])
            is_doubtful = 1 < len(filled) <= width or is_word or row.last_line > row.line
        if is_doubtful:
            raise Unsettled(
                f"{uri}, line {row.line}: {', '.join(filled)[:80]!r} could be a title or a row. "
                f"Under `text`, set `skip_rows: {first.line - 1}` if the table starts on line "
                f"{first.line}, or `skip_rows: {row.line - 1}` if it starts here.",
                {"skip_rows": first.line - 1},
            )


def _refuse_doubtful_comments(
    above: list[str], data: list[_Row], splitter: _Splitter, uri: str
) -> None:
    """A comment above the data could be a row if it has the rows' fields and a value of theirs."""
    if splitter.options.comment is not None or all(looks_typed(row.cells[0]) for row in data):
        return
    for number, line in enumerate(above, 1):
        if line.lstrip().startswith(_COMMENT_MARKS):
            row = _Row(number, number, splitter.cells(line))
            if len(row.cells) == len(data[0].cells) and _recurs(row, data):
                raise comment_or_row(f"{uri}, line {number}", line)


def comment_or_row(place: str, line: str) -> Unsettled:
    mark = next(filter(line.lstrip().startswith, _COMMENT_MARKS))
    return Unsettled(
        f"{place}: {line.strip()[:60]!r} could be a comment or a row. Under `text`, set "
        f'`comment: ""` to read it, or `comment: "{mark}"` to pass over it.',
        {"comment": ""},
    )


def _rename(
    fields: tuple[str, ...], columns: tuple[str, ...], names: tuple[str, ...], place: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if len(names) != len(columns) or len(set(names)) != len(columns):
        raise InputError(
            f"{place} has {len(columns)} columns, and `columns` has {len(set(names))} different "
            "names. Give one for each."
        )
    renamed = dict(zip(columns, names, strict=True))
    return tuple(renamed.get(name, name) for name in fields), names


def _title_rows(rows: list[_Row], width: int, hints: Sequence[str]) -> list[_Row]:
    """Leading rows of prose. A broken row of data is not one, and fails later with its line."""
    hinted_at_top = _hinted(rows[0], hints)
    for at, row in enumerate(rows[1:20], 1):
        if len(row.cells) != width or _hinted(row, hints) <= hinted_at_top:
            continue
        if _hinted(row, hints) == width or not (_recurs(row, rows) or _recurs(rows[0], rows)):
            return rows[:at]
    titles: list[_Row] = []
    for row, following in itertools.pairwise(rows):
        filled = [cell for cell in row.cells if cell]
        widest = max(sum(map(bool, later.cells)) for later in rows[len(titles) + 1 :][:20])
        padded = len(row.cells) == width and len(filled) == 1 and bool(row.cells[0]) and widest > 1
        padded = padded or _groups_columns(rows[len(titles) :][:3], width)
        # A header may lack the name of an index column, or the data's trailing delimiter.
        short_header = len(row.cells) == width - 1 > 1 and any(map(looks_typed, following.cells))
        if (len(row.cells) == width and not padded) or short_header or _hinted(row, hints) > 1:
            break
        if looks_typed(filled[0]) or _recurs(row, rows[len(titles) + 1 :]):
            break
        titles.append(row)
    return titles


def _groups_columns(rows: list[_Row], width: int) -> bool:
    """Whether the first row has merged cells, above a row of names and then one with numbers."""
    if len(rows) < 3 or any(len(row.cells) != width for row in rows):
        return False
    groups, names, values = (row.cells for row in rows)
    has_gaps = any(name and not group for group, name in zip(groups[1:], names[1:], strict=True))
    are_names = not any(cell in MISSING or looks_typed(cell) for cell in names)
    return has_gaps and are_names and any(map(looks_typed, values))


def _hinted(row: _Row, hints: Sequence[str]) -> int:
    """How many of the row's cells are names that a header is likely to hold."""
    names = {bare_name(hint) for hint in hints if not is_position(hint)}
    return len(names.intersection(map(bare_name, row.cells)))


def _recurs(row: _Row, body: list[_Row]) -> bool:
    values = {cell for later in body if later.cells != row.cells for cell in later.cells}
    return any(cell in values for cell in row.cells if cell)


def _has_header(first: _Row, body: list[_Row], hints: Sequence[str], uri: str) -> bool:
    names = [cell for cell in first.cells if cell]
    body = [row for row in body if row.cells != first.cells] or body
    if len(names) > 2 and names == [str(at) for at in range(len(names))]:
        # pandas numbers unnamed columns, and data that starts "0,1,2" is all integers.
        return not all(cell.isdecimal() for row in body for cell in row.cells)
    typed_names = all(map(TYPE_SUFFIX.search, names)) and not _recurs(first, body)
    if typed_names or _hinted(first, hints) == len(names):
        return True
    typed = 0
    shaped = 0
    for at, name in enumerate(first.cells):
        below = [row.cells[at] for row in body if at < len(row.cells)]
        below = [cell for cell in below if cell not in MISSING]
        if name in MISSING or not below:
            continue
        if sum(map(looks_typed, below)) > 0.7 * len(below):
            typed += -1 if looks_typed(name) else 1
            continue
        shapes = set(map(_shape, below))
        if len(shapes) <= 3 and all("0" in shape for shape in shapes):
            shaped += -1 if _shape(name) in shapes else 1
    if typed > 0 or (_hinted(first, hints) and not _recurs(first, body)):
        return True
    if typed < 0 or any(map(looks_typed, names)) or shaped < 0 or _recurs(first, body):
        return False
    if shaped > 0 or not body:
        return shaped > 0
    raise InputError(
        f"{uri}, line {first.line}: {', '.join(first.cells)[:80]!r} could be column names or "
        "data. Set `header: true` or `header: false`."
    )


def _shape(cell: str) -> str:
    """`CID000123` and `CID7` have one shape."""
    return re.sub(r"\d+", "0", cell)


def _commented_names(above: list[str], first: _Row, splitter: _Splitter) -> list[str] | None:
    """Names from a comment just above the data, as SNAP and `numpy.savetxt` write them."""
    comment = above[-1].strip() if above else ""
    marks = _marks(splitter.options)
    if not comment.startswith(marks):
        return None
    cells = splitter.cells(comment.lstrip("".join(marks)))
    usable = len(set(cells)) == len(first.cells) and not any(map(looks_typed, cells))
    return cells if usable and len(cells) == len(first.cells) else None


def _name_fields(
    names: list[str] | None, width: int, rows: list[_Row], uri: str, first: _Row
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    def empty(at: int) -> bool:
        return not any(at < len(row.cells) and row.cells[at] for row in rows)

    names = list(names or [""] * width)
    if len(names) == width - 1:
        names = [*names, ""] if empty(width - 1) else ["", *names]
    while len(names) > width and not names[-1]:
        names.pop()
    repeated = [name for name, count in Counter(map(fold, names)).items() if name and count > 1]
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise InputError(
            f"{uri}, line {first.line}: two columns are named {repeated[0]!r}. Rename one, or "
            f"set `skip_rows: {first.last_line}`, `header: false` and `columns`."
        )
    fields = tuple(" ".join(name.split()) or f"column_{at}" for at, name in enumerate(names))
    return fields, tuple(field for at, field in enumerate(fields) if names[at] or not empty(at))
