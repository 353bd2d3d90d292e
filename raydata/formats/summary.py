"""What the summary of an ingest says about how files were read."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from raydata.core.io.inputs import is_unicode
from raydata.core.store.ingestion import Ingestion
from raydata.formats.delimited import COMMENTS, STRAY_QUOTES, TITLES, TOTALS, Oddities
from raydata.formats.dialect import Dialect
from raydata.formats.files import DataFile
from raydata.formats.options import ReadOptions
from raydata.formats.text import TextFile
from raydata.formats.values import convert

_SHOWN_COLUMNS = 8
_SHOWN_LAYOUTS = 5
_SEVERAL_NUMBERS = re.compile(r"-?[\d.]+([ \t,;|]+-?[\d.]+)+")


def show_layouts(run: Ingestion, files: Sequence[DataFile], request: ReadOptions) -> None:
    """One line for each set of text files that are alike."""
    alike: dict[tuple[object, ...], list[DataFile]] = {}
    for data in files:
        if data.text:
            layout = (_layout(data.dialect), data.dialect.columns) if data.dialect else ()
            alike.setdefault((data.format, data.text.encoding, *layout), []).append(data)
    for number, (first, *others) in enumerate(alike.values()):
        assert first.text is not None
        name = f"{first.uri} and {len(others):,} like it" if others else first.uri
        warn_of_encoding(run, first.text, name)
        if first.dialect:
            _warn_of_layout(run, first.dialect, request)
        if number < _SHOWN_LAYOUTS:
            run.show_guess(f"{name}: {_reading(first, request)}")
    if len(alike) > _SHOWN_LAYOUTS:
        run.show_guess(f"{len(alike) - _SHOWN_LAYOUTS:,} more layouts, which are in report.json")
    if not alike and (given := request.options.model_dump(exclude_defaults=True)):
        run.warn(f"no file is text, so `{min(given)}` under `text` was not used; remove it")


def show_layout(run: Ingestion, dialect: Dialect, oddities: Oddities) -> None:
    """The same for one file that was read by `read_rows`, with the warnings that it earned."""
    data = _describe_row(dialect, {}, dict.fromkeys(dialect.columns, "text"))
    run.show_guess(f"{dialect.file.uri}: {_layout(dialect)}, {dialect.file.encoding}{data}")
    warn_of_encoding(run, dialect.file)
    found = Oddities.above_data(dialect)
    found.update(oddities.counts, oddities.examples)
    warn_of_oddities(run, {dialect.file.uri: found}, dialect.options.comment)


def warn_of_encoding(run: Ingestion, file: TextFile, name: str | None = None) -> None:
    if file.guessed and not is_unicode(file.encoding):
        run.warn(
            f"{name or file.uri}: not Unicode, and read as {file.encoding}, which is a guess; set "
            f"`encoding: {file.encoding}` under `text` if that is right, or else the true encoding"
        )


def warn_of_oddities(run: Ingestion, files: Mapping[str, Oddities], comment: str | None) -> None:
    """`comment` is the option of that name."""
    messages = {
        TOTALS: "last row(s) that look like totals were read as data; remove them if they are",
        TITLES: "line(s) at the top, with as many fields as a row, were passed over as titles; "
        "set `skip_rows` under `text` to the number of titles, which may be 0",
        STRAY_QUOTES: "row(s) with quotes that may be stray, which were taken to enclose a field; "
        'set `quoting: false` under `text` if `"` is an ordinary character, or `quoting: true`',
    }
    if comment is None:
        messages[COMMENTS] = (
            'line(s) dropped as comments; set `comment: ""` under `text` to read them as rows, or '
            "set it to the mark that starts a comment"
        )
    for sort, message in messages.items():
        if holders := {uri: found for uri, found in files.items() if found.counts[sort]}:
            uri, first = next(iter(holders.items()))
            count = sum(found.counts[sort] for found in holders.values())
            where = uri if len(holders) == 1 else f"{uri} and {len(holders) - 1:,} more"
            example = (
                f" (the first is {first.examples[sort]!r})" if first.examples.get(sort) else ""
            )
            run.warn(f"{where}: {count:,} {message}{example}")


def _layout(dialect: Dialect) -> str:
    facts = dialect.describe()
    delimiter = facts["delimiter"]
    parts = [f"delimiter {delimiter!r}" if delimiter else "one column"]
    parts.append("a header" if facts["header"] else "no header")
    if above := dialect.lines_before_data - facts["header"]:
        parts.append(f"{above:,} line(s) above it passed over")
    return ", ".join(parts)


def _reading(data: DataFile, request: ReadOptions) -> str:
    assert data.text is not None
    if data.dialect is None:
        return f"{data.format.replace('_', ' ')}, {data.text.encoding}"
    row = _describe_row(data.dialect, data.readings, request.declared(data.dialect.columns))
    return f"{_layout(data.dialect)}, {data.text.encoding}{row}"


def _describe_row(
    dialect: Dialect, readings: Mapping[str, str], declared: Mapping[str, str]
) -> str:
    cells = dict(zip(dialect.fields, dialect.first_row, strict=False))
    shown = []
    for name in [name for name in dialect.columns if name in cells][:_SHOWN_COLUMNS]:
        text = pa.array([cells[name]])
        reading = readings.get(name, "text")
        value = convert(text, reading, dialect.options, name in declared)[0].as_py()
        shown.append(f"{name}={value[:40]!r}" if isinstance(value, str) else f"{name}={value}")
    if len(dialect.columns) > _SHOWN_COLUMNS:
        shown.append("...")
    return f"; first row: {', '.join(shown)}" if shown else ""


def _warn_of_layout(run: Ingestion, dialect: Dialect, request: ReadOptions) -> None:
    uri = dialect.file.uri
    options = dialect.options
    cells = dict(zip(dialect.fields, dialect.first_row, strict=False))
    for name in sorted(set(request.ids) & set(request.only)):
        if options.delimiter is None and _SEVERAL_NUMBERS.fullmatch(cells.get(name, "")):
            run.warn(
                f"{uri}: the id {cells[name]!r} in {name!r} looks like several fields; "
                "set `delimiter` under `text`"
            )
    if dialect.counted and dialect.header is None and len(cells) == 3 and not options.columns:
        run.warn(
            f"{uri} starts with a count, as OpenKE's files do, whose order is head, tail, "
            "relation; name the columns in their order with `columns` under `text`"
        )
