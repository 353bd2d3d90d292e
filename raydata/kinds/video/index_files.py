"""Reads an index file: a path on each line with an optional label, a table, or records."""

import contextlib
import csv
import errno
import re
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import AccessDenied, InputError, StorageError, suggest
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    is_list,
    leaf_type,
    standardise,
)
from raydata.formats.delimited import Oddities, read_rows
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.files import DataFile, detect_records, read_here
from raydata.formats.json_files import only_object, table_of
from raydata.formats.options import SPACES, ReadOptions, is_position, match_column
from raydata.formats.tensors import is_array_type, is_tensor_type
from raydata.formats.text import TextFile
from raydata.formats.totals import without_totals
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.embedded import find_bytes_column
from raydata.kinds.video.index_table import (
    PATH_NAMES,
    SAMPLE_ROWS,
    VIDEO_SUFFIX,
    IndexTable,
    VideoQuestion,
    is_video,
    is_video_or_still,
    table_from,
)
from raydata.media.recordings import images_in, split_member
from raydata.media.stills import STILL_SUFFIX
from raydata.records.layouts import show_encoding, show_layout
from raydata.records.templates import PathTemplate

_SPELLINGS = (
    re.compile(r'"([^"]+)"(?:[\s,;|]+(.+))?'),
    re.compile(rf"(.+{VIDEO_SUFFIX})()"),
    re.compile(rf"(.+{VIDEO_SUFFIX})[\s,;|]+(.*)"),
    re.compile(rf"(.+{STILL_SUFFIX})()"),
    re.compile(rf"(.+{STILL_SUFFIX})[\s,;|]+(.*)"),
    re.compile(r"(.+?)\s+(-?\d+)"),
    re.compile(r"(.+)()"),
)
_SEVERAL_NUMBERS = re.compile(r"[-+]?\d[\d.:]*([\s,;|]+[-+]?\d[\d.:]*)+")
#: The column for the keys of a JSON object whose members are the rows.
_KEY = "key"


class _ListLine(NamedTuple):
    number: int
    path: str
    #: All that follows the path.
    rest: str
    text: str


def read_index(
    index: File, base: str, config: VideoConfig, findings: Findings
) -> tuple[IndexTable, dict[str, Any]]:
    """An index whose relative paths start at `base`, and what was detected about its form."""
    if records := detect_records(index, ReadOptions(options=config.text)):
        return _read_records(records, config, findings), records.describe()
    if config.records_key:
        findings.warn(f"`records_key` has no effect on {index.uri}, which is not JSON")
    file = TextFile.open(index.uri, config.text.encoding, config.text.sheet)
    lines, comments = _lines(file, base, config)
    detected: dict[str, Any] = {"format": "list", "encoding": file.encoding}
    if not lines:
        return IndexTable(DataFile(index, "delimited"), pa.table({}), options=config.text), detected
    if dialect := _as_table(file, lines, base, config):
        return _read_table(index, dialect, base, findings), dialect.describe()
    show_encoding(findings, file)
    _warn_of_comments(index.uri, comments, config, findings)
    return _read_list(index, lines, base, config), detected


def locate(path: str, base: str) -> str:
    return storage.absolute(path.replace("\\", "/"), base)


def _lines(
    file: TextFile, base: str, config: VideoConfig
) -> tuple[list[_ListLine], list[_ListLine]]:
    """The lines that hold something, and the comments."""
    mark = "#" if config.text.comment is None else config.text.comment
    lines: list[_ListLine] = []
    comments: list[_ListLine] = []
    for number, padded in file.lines():
        text = padded.strip()
        if number <= (config.text.skip_rows or 0) or not text.strip(",;|"):
            continue
        match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)))
        line = _ListLine(number, match[1], (match[2] or "").strip(", ;"), text)
        if mark and text.startswith(mark) and not exists(line.path, base):
            comments.append(line)
        else:
            lines.append(line)
    return lines, comments


def _warn_of_comments(
    uri: str, comments: list[_ListLine], config: VideoConfig, findings: Findings
) -> None:
    videos = [line for line in comments if is_video_or_still(line.path)]
    if videos and config.text.comment is None:
        findings.warn(
            f"{len(videos):,} lines of {uri} name a video and were dropped as comments, such as "
            f"line {videos[0].number}; set `text.comment` to '#', or to '' to keep them"
        )


def exists(path: str, base: str) -> bool:
    """Whether it names a file, a folder of images, or something in a tar."""
    if not path:
        return False
    uri = locate(path, base)
    in_tar = split_member(uri)
    try:
        return bool(storage.stat(uri) or images_in(uri) or (in_tar and storage.stat(in_tar[0])))
    except pa.ArrowInvalid:
        return False
    except AccessDenied:
        if _denies_missing_files(storage.parent(uri)):
            return False
        raise
    except StorageError as error:
        if getattr(error.__cause__, "errno", None) == errno.ENAMETOOLONG:
            return False
        raise  # an outage must not change how the index is read


def _denies_missing_files(folder: str) -> bool:
    """A bucket that may be read and not listed answers 403 where others answer 404."""
    try:
        storage.stat(storage.join(folder, "raydata-no-such-file"))
    except AccessDenied:
        return True
    return False


def _as_table(
    file: TextFile, lines: list[_ListLine], base: str, config: VideoConfig
) -> Dialect | None:
    """None for a list, whose lines start with a path that may hold spaces and commas."""
    options = config.text
    if config.path_template:
        if options.header is None and not options.columns:
            by_position = all(map(is_position, PathTemplate(config.path_template).columns))
            options = options.model_copy(update={"header": not by_position})
        return sniff(file, options, config.named_columns)
    declared = config.named_columns or options.delimiter
    try:
        layout = sniff(file, options.model_copy(update={"header": False}), PATH_NAMES, probe=True)
    except InputError:
        if declared:
            raise
        return None
    if layout.delimiter in (SPACES, UNIT_SEPARATOR):
        if not declared:
            return None
        witnesses = [line.path for line in lines[-1:] if is_video_or_still(line.path)]
    else:
        witnesses = [line.path for line in lines[:SAMPLE_ROWS] if _belies(layout.delimiter, line)]
    if not (options.delimiter or options.columns) and any(exists(path, base) for path in witnesses):
        return None
    if options.header is None:
        data = (text for number, text in layout.file.lines() if number > layout.lines_before_data)
        first = layout.split(next(data))
        header = not any(is_video_or_still(cell) or exists(cell, base) for cell in first if cell)
        options = options.model_copy(update={"header": header})
    return sniff(file, options, PATH_NAMES)


def _belies(delimiter: str, line: _ListLine) -> bool:
    """Whether it is part of the line's path, as in "run, jump.mp4", or the label does without."""
    if delimiter in line.text:
        return delimiter in line.path and not line.text.startswith('"')
    return bool(line.rest)


def _read_table(index: File, dialect: Dialect, base: str, findings: Findings) -> IndexTable:
    oddities = Oddities()
    blocks = list(read_rows(dialect, skipped=oddities))
    table = pa.concat_tables(blocks) if blocks else pa.table(dict.fromkeys(dialect.columns, ()))
    table = without_totals(table, dialect, oddities)
    show_layout(findings, dialect, oddities)
    # Folders of frames have no suffix to be known by.
    first_row = table.slice(0, 1).to_pylist()[0] if len(table) else {}
    paths = (name for name, cell in first_row.items() if "://" not in cell and exists(cell, base))
    return IndexTable(
        DataFile(index, "delimited", dialect=dialect),
        table,
        options=dialect.options,
        delimiter=dialect.delimiter,
        has_header=dialect.header is not None,
        default_path=next(paths, None),
    )


def _read_list(index: File, lines: list[_ListLine], base: str, config: VideoConfig) -> IndexTable:
    """What follows a path is one label, unless a header or the config speaks of columns."""
    uri = index.uri
    words = [word.strip('"') for word in f"{lines[0].path} {lines[0].rest}".split()]
    has_header = config.text.header
    if has_header is None:
        named = match_column(words[0], PATH_NAMES) or words[0] == config.path_column
        has_header = bool(named) and not words[0].isdecimal() and not exists(lines[0].path, base)
    names = []
    if has_header:
        names = words
        lines = lines[1:]
    if len(names) > 2 and lines and len(names) > 1 + len(_fields(lines[0].rest)):
        names = [" ".join(names[:-1]), names[-1]]  # such as "file name label"
    if len(names) > 2 or (not names and set(config.named_columns) - {config.path_column}):
        rows = [[line.path, *_fields(line.rest)] for line in lines]
    else:
        _refuse_frame_counts(uri, lines[:1], base)
        if config.label_type not in ("multi", "none"):
            _refuse_several_numbers(uri, lines, config)
        rows = [[line.path, line.rest.strip('"')] for line in lines]
    width = max(len(names), len(rows[0]) if rows else 1)
    names += [f"column_{at}" for at in range(len(names), width)]
    for line, row in zip(lines, rows, strict=True):
        if len(row) not in (1, width):
            raise InputError(
                f"{uri}, line {line.number} has {len(row)} fields, not {width}. Put quotes around "
                "a label with spaces, and give each video one label."
            )
        row += [""] * (width - len(row))
    columns = {name: pa.array([row[at] for row in rows], TEXT) for at, name in enumerate(names)}
    return IndexTable(
        DataFile(index, "delimited"),
        pa.table(columns),
        options=config.text,
        delimiter=SPACES,
        has_header=has_header,
        places=[f"{uri}, line {line.number}" for line in lines],
        default_path=names[0],
    )


def _fields(text: str) -> list[str]:
    return next(csv.reader([text.replace("\t", " ")], delimiter=" ", skipinitialspace=True))


def _refuse_several_numbers(uri: str, lines: list[_ListLine], config: VideoConfig) -> None:
    """They may be a frame count and a label, times, or several labels: nothing says which."""
    widths = {len(line.rest.split()) for line in lines}
    for line in lines:
        if _SEVERAL_NUMBERS.fullmatch(line.rest) and line.rest not in config.classes:
            raise VideoQuestion(
                f"{uri}, line {line.number} has several numbers after the path ({line.rest}), and "
                "a video has one label. Set `label_column` to its position, counted from 0 at the "
                "path: -1 is the last, as in `path frames label`. If all are labels, set "
                "`label_type: multi`.",
                {"label_column": -1} if len(widths) == 1 else {"label_type": "multi"},
            )


def _refuse_frame_counts(uri: str, lines: list[_ListLine], base: str) -> None:
    """Without a suffix to end it, the path in `folder 250 3` would be read as `folder 250`."""
    for line in lines:
        folder, _, rest = line.text.partition(" ")
        numbered = _SEVERAL_NUMBERS.fullmatch(rest) and not is_video_or_still(folder)
        if numbered and not exists(line.path, base) and exists(folder, base):
            numbers = len(rest.split())
            roles = ("start_column", "duration_column", "label_column")[-numbers:]
            raise VideoQuestion(
                f"{uri}, line {line.number} has {numbers} numbers after a folder of frames. Name "
                "them by position. For `folder frames label`, set `duration_column: 1`, "
                "`time_unit: frames` and `label_column: 2`.",
                {"time_unit": "frames"} | {role: at for at, role in enumerate(roles, 1)},
            )


def _read_records(data: DataFile, config: VideoConfig, findings: Findings) -> IndexTable:
    """JSON, JSON Lines, Parquet or TFRecord."""
    has_types = data.format in ("parquet", "arrow")
    options = ReadOptions(options=config.text, keeps_tensors=has_types and bool(config.kept))
    rows = _rows_of_object(data, config, findings)
    bytes_column = None
    if rows is None:
        first = next(iter(read_here(data, options)), None)
        bytes_column = None if first is None else find_bytes_column(first, config)
        without = (bytes_column,) if bytes_column else ()
        if first is not None and first.num_columns == len(without):  # the rows must be counted
            blocks = [pa.table({_KEY: pa.nulls(len(block))}) for block in read_here(data, options)]
        else:
            blocks = list(read_here(data, replace(options, without=without)))
    else:
        assert data.text is not None
        blocks = [standardise(table_of(data.text, options, rows), data.uri)]
    table = _joined(blocks)
    kept = {match_column(wanted, table.column_names) for wanted in config.kept.values()}
    tensors = [name for name in table.column_names if name in kept and _is_tensor(table[name].type)]
    tensor_columns = frozenset(tensors if has_types else ())
    columns = {
        name: array_of(table, name)
        if name in tensor_columns
        else _plain(array_of(table, name), name, data, config)
        for name in table.column_names
    }
    if data.text:
        show_encoding(findings, data.text)
    if bytes_column:
        paths = [storage.join(data.uri, str(row)) for row in range(len(table))]
        columns[bytes_column] = pa.array(paths, TEXT)
    return IndexTable(
        data,
        pa.table(columns),
        options=config.text,
        bytes_column=bytes_column,
        tensor_columns=tensor_columns,
    )


def _is_tensor(kind: pa.DataType) -> bool:
    """Lists of numbers, and lists of those, may be tags or boxes, and of any length."""
    if not is_array_type(kind):
        return False
    if is_tensor_type(kind) or leaf_type(kind) == pa.float16():
        return True
    return is_list(kind.value_type.value_type)


def _joined(blocks: list[pa.Table]) -> pa.Table:
    """The blocks of one file may differ in their columns, and in the type of a column."""
    with contextlib.suppress(pa.ArrowException):
        return pa.concat_tables(blocks, promote_options="permissive")
    return table_from([row for block in blocks for row in block.to_pylist()])


def _plain(column: pa.Array, name: str, data: DataFile, config: VideoConfig) -> pa.Array:
    """With bytes and dates as text, and tensors as lists."""
    if is_array_type(column.type):
        return array_of(standardise(pa.table({name: column}), data.uri), name)
    try:
        column = as_text(column, name, data.uri)
    except InputError as error:  # bytes, such as a thumbnail, matter only if they are asked for
        if any(match_column(wanted, [name]) for wanted in config.named_columns):
            raise InputError(f"{data.uri}: {name!r} holds bytes that are not text.") from error
    if pa.types.is_timestamp(column.type):
        return column.cast(TEXT)
    if data.format == "tfrecord":
        with contextlib.suppress(InputError):  # it holds a single value as a list of one
            return as_scalars(column, name, data.uri)
    return column


def _rows_of_object(
    data: DataFile, config: VideoConfig, findings: Findings
) -> list[dict[str, Any]] | None:
    """The rows of a file that is one JSON object, unless that object is itself the only row."""
    document = only_object(data.text) if data.text and data.format == "jsonl" else None
    if document is None:
        if config.records_key:
            findings.warn(
                f"`records_key` has no effect on {data.uri}, which is not one JSON object"
            )
        return None
    holders = [key for key, member in document.items() if _rows_in(member)]
    if config.records_key:
        if config.records_key not in holders:
            remedy = suggest(config.records_key, holders) if holders else "remove that option."
            raise InputError(
                f"{data.uri} has no rows under `records_key: {config.records_key}`; {remedy}"
            )
        return _rows_in(document[config.records_key])
    if all(map(is_video_or_still, document)):
        return _rows_in(document)
    if holders and ".jsonl" not in data.uri and not any(map(_names_video, document.values())):
        largest = max(holders, key=lambda key: len(document[key]))
        raise VideoQuestion(
            f"{data.uri} is one JSON object, with rows under {largest!r}. Set "
            f"`records_key: {largest}`.",
            {"records_key": largest},
        )
    return _rows_in(document)


def _names_video(value: Any) -> bool:
    return isinstance(value, str) and is_video(value)


def _rows_in(value: Any) -> list[dict[str, Any]] | None:
    if isinstance(value, list):
        return value if all(isinstance(row, dict) for row in value) else None
    if not isinstance(value, dict):
        return None
    if all(isinstance(row, dict) for row in value.values()):
        # A member of that name keeps its place, and the key takes the next free one.
        name = _KEY
        while any(name in row for row in value.values()):
            name = f"_{name}"
        return [{name: key} | row for key, row in value.items()]
    if all(map(is_video_or_still, value)):
        return [{_KEY: key, "value": member} for key, member in value.items()]
    return None
