"""Reads an index file: a path on each line with an optional label, a table, or records."""

import csv
import errno
import re
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import AccessDenied, InputError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.delimited import Oddities, read_rows
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.files import detect_records
from raydata.formats.options import SPACES, ReadOptions, is_position, match_column
from raydata.formats.text import TextFile
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_records import read_records
from raydata.kinds.video.index_table import IndexTable
from raydata.kinds.video.names import PATH_NAMES, VIDEO_SUFFIX, is_video
from raydata.media.folders import images_in
from raydata.media.tars import split_member
from raydata.records.layouts import show_layout, warn_of_encoding
from raydata.records.templates import PathTemplate

_SPELLINGS = (
    re.compile(r'"([^"]+)"(?:[\s,;|]+(.+))?'),
    re.compile(rf"(.+{VIDEO_SUFFIX})()"),
    re.compile(rf"(.+{VIDEO_SUFFIX})[\s,;|]+(.*)"),
    re.compile(r"(.+?)\s+(-?\d+)"),
    re.compile(r"(.+)()"),
)
_SEVERAL_NUMBERS = re.compile(r"[-+]?\d[\d.:]*([\s,;|]+[-+]?\d[\d.:]*)+")
_SAMPLE_ROWS = 20


class _Line(NamedTuple):
    number: int
    path: str
    #: All that follows the path.
    rest: str
    text: str


class FrameCounts(InputError):
    def __init__(self, place: str, numbers: int) -> None:
        super().__init__(
            f"{place} has {numbers} numbers after a folder of frames. Name them by position. For "
            "`folder frames label`, set `duration_column: 1`, `time_unit: frames` and "
            "`label_column: 2`."
        )
        self.place = place
        self.numbers = numbers

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCounts, (self.place, self.numbers)


def read_index(
    index: File, base: str, config: VideoConfig, run: Ingestion
) -> tuple[IndexTable, dict[str, Any]]:
    """An index whose relative paths start at `base`, and what was detected about its form."""
    if records := detect_records(index, ReadOptions(options=config.text)):
        return read_records(records, config, run), records.describe()
    if config.records_key:
        run.warn(f"`records_key` has no effect on {index.uri}, which is not JSON")
    file = TextFile.open(index.uri, config.text.encoding)
    lines, comments = _lines(file, base, config)
    detected: dict[str, Any] = {"format": "list", "encoding": file.encoding}
    if not lines:
        return IndexTable(uri=index.uri, columns={}, options=config.text, delimiter=""), detected
    if dialect := _as_table(file, lines, base, config):
        return _read_table(dialect, base, run), dialect.describe()
    warn_of_encoding(run, file)
    _warn_of_comments(index.uri, comments, config, run)
    return _read_list(index.uri, lines, base, config), detected


def locate(path: str, base: str) -> str:
    return storage.absolute(path.replace("\\", "/"), base)


def _lines(file: TextFile, base: str, config: VideoConfig) -> tuple[list[_Line], list[_Line]]:
    """The lines that hold something, and the comments."""
    mark = "#" if config.text.comment is None else config.text.comment
    lines: list[_Line] = []
    comments: list[_Line] = []
    for number, padded in file.lines():
        text = padded.strip()
        if number <= (config.text.skip_rows or 0) or not text.strip(",;|"):
            continue
        match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)))
        line = _Line(number, match[1], (match[2] or "").strip(", ;"), text)
        if mark and text.startswith(mark) and not exists(line.path, base):
            comments.append(line)
        else:
            lines.append(line)
    return lines, comments


def _warn_of_comments(uri: str, comments: list[_Line], config: VideoConfig, run: Ingestion) -> None:
    videos = [line for line in comments if is_video(line.path)]
    if videos and config.text.comment is None:
        run.warn(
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


def _as_table(file: TextFile, lines: list[_Line], base: str, config: VideoConfig) -> Dialect | None:
    """None for a list, whose lines start with a path that may hold spaces and commas."""
    options = config.text
    if config.path_template:
        if options.header is None and not options.columns:
            by_position = all(map(is_position, PathTemplate(config.path_template).columns))
            options = options.model_copy(update={"header": not by_position})
        return sniff(file, options, config.named_columns)
    declared = config.named_columns or options.delimiter
    try:
        layout = sniff(file, options.model_copy(update={"header": False}), PATH_NAMES)
    except InputError:
        if declared:
            raise
        return None
    if layout.delimiter in (SPACES, UNIT_SEPARATOR):
        if not declared:
            return None
        witnesses = [line.path for line in lines[-1:] if is_video(line.path)]
    else:
        witnesses = [line.path for line in lines[:_SAMPLE_ROWS] if _belies(layout.delimiter, line)]
    if not (options.delimiter or options.columns) and any(exists(p, base) for p in witnesses):
        return None
    if options.header is None:
        data = (text for number, text in layout.file.lines() if number > layout.lines_before_data)
        first = layout.split(next(data))
        header = not any(is_video(cell) or exists(cell, base) for cell in first if cell)
        options = options.model_copy(update={"header": header})
    return sniff(file, options, PATH_NAMES)


def _belies(delimiter: str, line: _Line) -> bool:
    """Whether it is part of the line's path, as in "run, jump.mp4", or the label does without."""
    if delimiter in line.text:
        return delimiter in line.path and not line.text.startswith('"')
    return bool(line.rest)


def _read_table(dialect: Dialect, base: str, run: Ingestion) -> IndexTable:
    columns: dict[str, list[str]] = {name: [] for name in dialect.columns}
    oddities = Oddities()
    for table in read_rows(dialect, skipped=oddities):
        for name, values in columns.items():
            values += table[name].to_pylist()
    show_layout(run, dialect, oddities)
    # Folders of frames have no suffix to be known by.
    first = {n: cells[0] for n, cells in columns.items() if cells and "://" not in cells[0]}
    return IndexTable(
        uri=dialect.file.uri,
        columns=columns,
        options=dialect.options,
        delimiter=dialect.delimiter,
        has_header=dialect.header is not None,
        index_columns=dialect.index_columns,
        default_path=next((name for name, cell in first.items() if exists(cell, base)), None),
    )


def _read_list(uri: str, lines: list[_Line], base: str, config: VideoConfig) -> IndexTable:
    """What follows a path is one label, unless a header or the config speaks of columns."""
    words = [word.strip('"') for word in f"{lines[0].path} {lines[0].rest}".split()]
    has_header = config.text.header
    if has_header is None:
        named = match_column(words[0], PATH_NAMES) or words[0] == config.path_column
        has_header = bool(named) and not words[0].isdecimal() and not exists(lines[0].path, base)
    names, lines = (words, lines[1:]) if has_header else ([], lines)
    if len(names) > 2 and lines and len(names) > 1 + len(_fields(lines[0].rest)):
        names = [" ".join(names[:-1]), names[-1]]  # such as "file name label"
    if len(names) > 2 or (not names and set(config.named_columns) - {config.path_column}):
        rows = [[line.path, *_fields(line.rest)] for line in lines]
    else:
        _refuse_frame_counts(uri, lines[:1], base)
        if config.label_type != "multi":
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
    columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    return IndexTable(
        uri=uri,
        columns=columns,
        options=config.text,
        delimiter=SPACES,
        has_header=has_header,
        places=[f"{uri}, line {line.number}" for line in lines],
        default_path=names[0],
    )


def _fields(text: str) -> list[str]:
    return next(csv.reader([text.replace("\t", " ")], delimiter=" ", skipinitialspace=True))


def _refuse_several_numbers(uri: str, lines: list[_Line], config: VideoConfig) -> None:
    """They may be a frame count and a label, times, or several labels: nothing says which."""
    for line in lines:
        if _SEVERAL_NUMBERS.fullmatch(line.rest) and line.rest not in config.classes:
            raise InputError(
                f"{uri}, line {line.number} has several numbers after the path ({line.rest}), and "
                "a video has one label. Set `label_column` to its position, counted from 0 at the "
                "path: -1 is the last, as in `path frames label`. If all are labels, set "
                "`label_type: multi`."
            )


def _refuse_frame_counts(uri: str, lines: list[_Line], base: str) -> None:
    """Without a suffix to end it, the path in `folder 250 3` would be read as `folder 250`."""
    for line in lines:
        folder, _, rest = line.text.partition(" ")
        numbered = _SEVERAL_NUMBERS.fullmatch(rest) and not is_video(folder)
        if numbered and not exists(line.path, base) and exists(folder, base):
            raise FrameCounts(f"{uri}, line {line.number}", len(rest.split()))
