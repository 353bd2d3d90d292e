"""Index files: a path on each line with an optional label, or a table with a column of paths."""

import csv
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import InputError, StorageError, suggest
from raydata.core.io import secrets, storage
from raydata.core.order.splits import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.delimited import Oddities, read_rows
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.options import SPACES, find_column, match_column
from raydata.formats.summary import show_layout, warn_of_encoding
from raydata.formats.text import TextFile
from raydata.formats.value_checks import listed
from raydata.formats.values import MISSING
from raydata.video.config import VideoConfig

_SUFFIX = r"\.(?i:mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|flv|wmv|ogv|3gp|mxf|ivf|y4m|gif)"
_PATH_NAMES = ("path", "video_path", "file_path", "video", "file", "filename", "video_name", "uri")
_LABEL_NAMES = ("label", "class", "class_name", "class_id", "label_id", "category", "target", "tag")
_SPELLINGS = (
    re.compile(r'"([^"]+)"(?:[\s,;|]+(.+))?'),
    re.compile(rf"(.+{_SUFFIX})()"),
    re.compile(rf"(.+{_SUFFIX})[\s,;|]+(.*)"),
    re.compile(r"(.+?)\s+(-?\d+)"),
    re.compile(r"(.+)()"),
)
_SEVERAL_NUMBERS = re.compile(r"[-+]?\d[\d.:]*([\s,;|]+[-+]?\d[\d.:]*)+")
_SAMPLE_ROWS = 20


class Row(NamedTuple):
    uri: str
    label: str | None
    split: str


class _Line(NamedTuple):
    number: int
    path: str
    #: All that follows the path.
    rest: str
    text: str


class _Table(NamedTuple):
    uri: str
    columns: dict[str, list[str]]
    has_header: bool
    #: Columns that only number the rows.
    index_columns: Sequence[str] = ()
    #: The column of the paths, if no other looks like it.
    default_path: str | None = None


def is_video(path: str) -> bool:
    return re.search(rf"{_SUFFIX}(\?\w[\w-]*=.*)?$", path) is not None


def read_index(
    uri: str, base: str, split: str, config: VideoConfig, run: Ingestion
) -> tuple[list[Row], dict[str, Any]]:
    """The rows of an index that was given for `split`, and what was detected about its form."""
    file = TextFile.open(uri, config.text.encoding)
    lines, comments = _lines(file, base, config)
    detected: dict[str, Any] = {"format": "list", "encoding": file.encoding}
    if not lines:
        return [], detected
    if dialect := _as_table(file, lines, base, config):
        table, detected = _read_table(dialect, run), dialect.describe()
    else:
        warn_of_encoding(run, file)
        _warn_of_comments(uri, comments, config, run)
        table = _read_list(uri, lines, base, config)
    return _rows(table, base, split, config, run), detected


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
        if mark and text.startswith(mark) and not _exists(line.path, base):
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


def _locate(path: str, base: str) -> str:
    return storage.absolute(path.replace("\\", "/"), base)


def _exists(path: str, base: str) -> bool:
    uri = _locate(path, base)
    try:
        return storage.stat(uri) is not None
    except (PermissionError, pa.ArrowInvalid):
        return False
    except StorageError:
        if storage.is_local(uri):  # a line too long to be a name
            return False
        raise  # an outage must not change how the index is read


def _as_table(file: TextFile, lines: list[_Line], base: str, config: VideoConfig) -> Dialect | None:
    """None for a list, whose lines start with a path that may hold spaces and commas."""
    options = config.text
    declared = config.path_column or config.label_column or config.split_column or options.delimiter
    try:
        layout = sniff(file, options.model_copy(update={"header": False}), _PATH_NAMES)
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
    if not (options.delimiter or options.columns) and any(_exists(p, base) for p in witnesses):
        return None
    if options.header is None:
        data = (text for number, text in layout.file.lines() if number > layout.lines_before_data)
        first = layout.split(next(data))
        header = not any(is_video(cell) or _exists(cell, base) for cell in first if cell)
        options = options.model_copy(update={"header": header})
    return sniff(file, options, _PATH_NAMES)


def _belies(delimiter: str, line: _Line) -> bool:
    """Whether it is part of the line's path, as in "run, jump.mp4", or the label does without."""
    if delimiter in line.text:
        return delimiter in line.path and not line.text.startswith('"')
    return bool(line.rest)


def _read_table(dialect: Dialect, run: Ingestion) -> _Table:
    columns: dict[str, list[str]] = {name: [] for name in dialect.columns}
    oddities = Oddities()
    for table in read_rows(dialect, skipped=oddities):
        for name, values in columns.items():
            values += table[name].to_pylist()
    show_layout(run, dialect, oddities)
    return _Table(dialect.file.uri, columns, dialect.header is not None, dialect.index_columns)


def _read_list(uri: str, lines: list[_Line], base: str, config: VideoConfig) -> _Table:
    """What follows a path is one label, unless a header or the config speaks of columns."""
    words = [word.strip('"') for word in f"{lines[0].path} {lines[0].rest}".split()]
    has_header = config.text.header
    if has_header is None:
        named = match_column(words[0], _PATH_NAMES) or words[0] == config.path_column
        has_header = bool(named) and not words[0].isdecimal() and not _exists(lines[0].path, base)
    names, lines = (words, lines[1:]) if has_header else ([], lines)
    if len(names) > 2 and lines and len(names) > 1 + len(_fields(lines[0].rest)):
        names = [" ".join(names[:-1]), names[-1]]  # such as "file name label"
    if len(names) > 2 or (not names and (config.label_column or config.split_column)):
        rows = [[line.path, *_fields(line.rest)] for line in lines]
    else:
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
    return _Table(uri, columns, has_header, default_path=names[0])


def _fields(text: str) -> list[str]:
    return next(csv.reader([text.replace("\t", " ")], delimiter=" ", skipinitialspace=True))


def _refuse_several_numbers(uri: str, lines: list[_Line], config: VideoConfig) -> None:
    """They may be a frame count and a label, times, or several labels: nothing says which."""
    for line in lines:
        if _SEVERAL_NUMBERS.fullmatch(line.rest) and line.rest not in config.classes:
            raise InputError(
                f"{uri}, line {line.number} has several numbers after the path ({line.rest}), and "
                "a video has one label. Set `label_column` to its position, counted from 0 at the "
                "path: -1 is the last, as in `path frames label`."
            )


def _rows(table: _Table, base: str, split: str, config: VideoConfig, run: Ingestion) -> list[Row]:
    uri, columns = table.uri, table.columns
    roles = _roles(table, split, config)
    paths = columns[roles["path"]]
    if "" in paths:
        raise InputError(f"{uri}, row {paths.index('') + 1}: the path is empty. Fix or remove it.")
    labels = columns[roles["label"]] if "label" in roles else [""] * len(paths)
    missing = MISSING if config.text.na_values is None else {"", *config.text.na_values}
    splits = [split] * len(paths)
    if "split" in roles and split == "train":
        splits = [_split_named(text, uri, row) for row, text in enumerate(columns[roles["split"]])]
    if paths:
        shown = (f"{role} from {name} ({columns[name][0]!r})" for role, name in roles.items())
        run.show_guess(secrets.redact(f"{uri}: {', '.join(shown)}"))
    _warn_of_unused(table, roles, split, config, run)
    return [
        Row(_locate(path, base), None if label in missing else label, own)
        for path, label, own in zip(paths, labels, splits, strict=True)
    ]


def _roles(table: _Table, split: str, config: VideoConfig) -> dict[str, str]:
    """The column of the `path`, and of the `label` and the `split` if there are any."""
    uri, names = table.uri, list(table.columns)
    given = {"path": config.path_column, "label": config.label_column}
    if split == "train" or match_column(config.split_column or "", names):
        given["split"] = config.split_column
    roles = {r: find_column(name, names, uri, f"{r}_column") for r, name in given.items() if name}
    if "path" not in roles:
        roles = {"path": _path_column(table)} | roles
    if "label" not in roles and (label := _label_column(table, _spare(table, roles, config))):
        roles["label"] = label
    return roles


def _label_column(table: _Table, spare: list[str]) -> str | None:
    if usual := _usual(_LABEL_NAMES, spare):
        return usual
    others = [name for name in spare if not _holds_splits(table, name)]
    if not others or (table.has_header and len(table.columns) > 2):
        return None
    if len(others) > 1:
        raise InputError(
            f"{table.uri} has no header and {len(table.columns)} columns. Set `label_column` to "
            "the position of the labels, counted from 0."
        )
    return others[0]


def _path_column(table: _Table) -> str:
    for name, values in table.columns.items():
        if any(map(is_video, values[:_SAMPLE_ROWS])):
            return name
    names = list(table.columns)
    if usual := _usual(_PATH_NAMES, names) or table.default_path:
        return usual
    raise InputError(
        f"{table.uri}: none of {', '.join(names)} holds video paths. Set `path_column`."
    )


def _usual(usual_names: Sequence[str], names: Sequence[str]) -> str | None:
    return next(filter(None, (match_column(usual, names) for usual in usual_names)), None)


def _spare(table: _Table, roles: dict[str, str], config: VideoConfig) -> list[str]:
    """The columns that hold something and have no role yet."""
    dropped = [match_column(name, list(table.columns)) for name in config.drop_columns]
    taken = {*roles.values(), *dropped, *table.index_columns}
    return [name for name, values in table.columns.items() if name not in taken and any(values)]


def _holds_splits(table: _Table, name: str) -> bool:
    values = {value.lower() for value in table.columns[name]}
    return values <= SPLIT_NAMES.keys() and (len(values) > 1 or name.lower() == "split")


def _split_named(text: str, uri: str, row: int) -> str:
    if text.lower() not in SPLIT_NAMES:
        raise InputError(
            f"{uri}, row {row + 1}: {text!r} in `split_column` is no split; {suggest(text, SPLITS)}"
        )
    return SPLIT_NAMES[text.lower()]


def _warn_of_unused(
    table: _Table, roles: dict[str, str], split: str, config: VideoConfig, run: Ingestion
) -> None:
    unused = _spare(table, roles, config)
    for name in [name for name in unused if split == "train" and _holds_splits(table, name)]:
        unused.remove(name)
        run.warn(
            f"the column {name!r} of {table.uri} names splits, and all its rows were read as "
            f"training data; set `split_column: {name}`, or list it in `drop_columns`"
        )
    if unused:
        run.warn(
            f"{table.uri} has columns that were not used: {listed(unused)}; set "
            "`label_column` if one holds the labels, and list the others in `drop_columns`"
        )
