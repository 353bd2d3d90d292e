"""Works out how a delimited file is laid out, from its first lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydata.core.errors import InputError
from raydata.formats.options import SPACES, TextOptions, fold, match_column
from raydata.formats.text import MAX_LINE_BYTES, TextFile
from raydata.formats.values import MISSING, looks_typed

#: Stands for the delimiter of a file with one column, and for any that is longer than a byte.
UNIT_SEPARATOR = "\x1f"

# In order of preference: a comma may be a decimal mark, and a space part of a value.
_DELIMITERS = ("\t", "::", ";", "|", ",")
_COMMENT_MARKS = ("#", "%", "//")
_SAMPLE_LINES = 500
_SAMPLE_CHARACTERS = 1 << 20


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

    @property
    def comment_marks(self) -> tuple[str, ...]:
        return _marks(self.options)

    def split(self, line: str) -> list[str]:
        return next(_rows([line], self.delimiter)).cells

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
            "header": self.header is not None,
            "title_rows": list(self.titles),
            "lines_before_data": self.lines_before_data,
            "columns": list(self.columns),
        }


def _marks(options: TextOptions) -> tuple[str, ...]:
    return _COMMENT_MARKS if options.comment is None else tuple(filter(None, [options.comment]))


def sniff(uri: str, options: TextOptions, hints: Sequence[str] = ()) -> Dialect:
    """`hints` are names that a header would be likely to hold."""
    file = TextFile.open(uri, options.encoding)
    skip, marks = options.skip_rows or 0, _marks(options)
    lines = [""] * skip + list(_sample(file, skip, marks))
    delimiter = options.delimiter
    if lines[skip:] and (excel := re.fullmatch(r'"?sep=(.)"?\1*', lines[skip])):
        delimiter, lines[skip] = delimiter or excel[1], ""
    plain = ["" if line.lstrip().startswith(marks) else line for line in lines]
    delimiter = delimiter or _choose_delimiter(plain if any(plain) else lines)
    width = _usual_width(list(_rows(plain if any(plain) else lines, delimiter)))[0]

    def is_comment(line: str) -> bool:
        # "#1,Bulbasaur" and "#,Name" are rows; "# a note, say" is not.
        mark = next((mark for mark in marks if line.lstrip().startswith(mark)), None)
        if mark is None or options.comment:
            return mark is not None
        cells = next(_rows([line], delimiter)).cells
        return len(cells) != width or line.lstrip().lstrip(mark)[:1] in ("", " ")

    kept = ["" if is_comment(line) else line for line in lines]
    rows = [row for row in _rows(kept, delimiter) if any(row.cells)]
    if not rows:
        raise InputError(f"{uri} has no rows. Check the path, or leave the file out.")
    hints = [*hints, *options.columns, *options.types]
    titles = [] if options.skip_rows is not None else _title_rows(rows, width, hints)
    first, *body = rows[len(titles) :]
    has_header = _has_header(first, body, hints, uri) if options.header is None else options.header
    names = first.cells if has_header else _commented_names(lines, first, delimiter, marks)
    width = width if body and has_header else len(first.cells)
    fields, columns = _name_fields(names, width, body if has_header else [first, *body], uri, first)
    if options.columns:
        if len(options.columns) != len(columns) or len(set(options.columns)) != len(columns):
            raise InputError(
                f"{uri}, line {first.line} has {len(columns)} columns, and `columns` has "
                f"{len(set(options.columns))} different names. Give one for each."
            )
        renamed = dict(zip(columns, options.columns, strict=True))
        fields, columns = tuple(renamed.get(name, name) for name in fields), options.columns
    return Dialect(
        file=file,
        options=options,
        delimiter=delimiter,
        fields=fields,
        columns=columns,
        header=tuple(first.cells) if has_header else None,
        titles=tuple(lines[row.line - 1] for row in titles),
        lines_before_data=first.last_line if has_header else first.line - 1,
        multiline=any(row.last_line > row.line for row in rows),
    )


def _sample(file: TextFile, skip: int, marks: tuple[str, ...]) -> Iterator[str]:
    rows = characters = 0
    for _, line in itertools.islice(file.lines(), skip, None):
        yield line
        rows += bool(line.strip()) and not line.startswith(marks)
        characters += len(line) + 1
        if rows >= _SAMPLE_LINES or (characters > _SAMPLE_CHARACTERS and rows > 3):
            return


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    if delimiter == SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    elif len(delimiter) > 1:
        lines = [line.replace(delimiter, UNIT_SEPARATOR) for line in lines]
        delimiter = UNIT_SEPARATOR
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        yield _Row(line, reader.line_num, [cell.strip() for cell in cells])
        line = reader.line_num + 1


def _usual_width(rows: list[_Row]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    widths = Counter(len(row.cells) for row in rows if any(row.cells))
    if not widths:
        return 1, 0
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / widths.total()


def _choose_delimiter(lines: list[str]) -> str:
    def score(delimiter: str) -> float:
        rows = [row for row in _rows(lines, delimiter) if any(row.cells)]
        # A title has no delimiter in it, and should not count against one.
        titles = len(list(itertools.takewhile(lambda row: len(row.cells) == 1, rows)))
        width, share = _usual_width(rows[titles:] if titles * 2 <= len(rows) + 1 else rows)
        return share - titles * 1e-6 if width > 1 else 0

    best = max(_DELIMITERS, key=score)
    if score(SPACES) > max(score(best) + 0.34, 0.5):
        return SPACES
    return best if score(best) else UNIT_SEPARATOR


def _title_rows(rows: list[_Row], width: int, hints: Sequence[str]) -> list[_Row]:
    """Leading rows of prose. A broken row of data is not one, and fails later with its line."""
    for at, row in enumerate(rows[:20]):
        if at and len(row.cells) == width and _hinted(row, hints) > _hinted(rows[0], hints):
            return rows[:at]
    titles: list[_Row] = []
    for row, following in itertools.pairwise(rows):
        filled = [cell for cell in row.cells if cell]
        widest = max(sum(map(bool, later.cells)) for later in rows[len(titles) + 1 :][:20])
        padded = len(row.cells) == width and len(filled) == 1 and bool(row.cells[0]) and widest > 1
        # A header may lack the name of an index column, or the data's trailing delimiter.
        short_header = len(row.cells) == width - 1 > 1 and any(map(looks_typed, following.cells))
        if (len(row.cells) == width and not padded) or short_header or _hinted(row, hints) > 1:
            break
        if looks_typed(filled[0]) or _recurs(row, rows[len(titles) + 1 :]):
            break
        titles.append(row)
    return titles


def _hinted(row: _Row, hints: Sequence[str]) -> int:
    names = (hint for hint in hints if not hint.removeprefix("-").isdecimal())
    return len({match_column(name, row.cells) for name in names} - {None})


def _recurs(row: _Row, body: list[_Row]) -> bool:
    values = {cell for later in body if later.cells != row.cells for cell in later.cells}
    return any(cell in values for cell in row.cells if cell)


def _has_header(first: _Row, body: list[_Row], hints: Sequence[str], uri: str) -> bool:
    names = [cell for cell in first.cells if cell]
    body = [row for row in body if row.cells != first.cells] or body
    if len(names) > 2 and names == [str(at) for at in range(len(names))]:
        # pandas numbers unnamed columns, and data that starts "0,1,2" is all integers.
        return not all(cell.isdecimal() for row in body for cell in row.cells)
    if _hinted(first, hints) == len(names):
        return True
    typed = shaped = 0
    for at, name in enumerate(first.cells):
        below = [row.cells[at] for row in body if at < len(row.cells)]
        if name in MISSING or not (below := [cell for cell in below if cell not in MISSING]):
            continue
        if sum(map(looks_typed, below)) > 0.7 * len(below):
            typed += -1 if looks_typed(name) else 1
        elif len(shapes := set(map(_shape, below))) <= 3 and all("0" in s for s in shapes):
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


def _commented_names(
    lines: list[str], first: _Row, delimiter: str, marks: tuple[str, ...]
) -> list[str] | None:
    """Names from a comment just above the data, as SNAP and `numpy.savetxt` write them."""
    above = lines[first.line - 2].strip() if first.line > 1 else ""
    if not above.startswith(marks):
        return None
    cells = next(_rows([above.lstrip("".join(marks))], delimiter)).cells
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
