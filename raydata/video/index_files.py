"""Index files: a path on each line with an optional label, or a table with a column of paths."""

import re
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError, StorageError
from raydata.core.io import storage
from raydata.formats.delimited import read_rows
from raydata.formats.dialect import UNIT_SEPARATOR, Dialect, sniff
from raydata.formats.options import SPACES, find_column, match_column
from raydata.formats.text import TextFile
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

Listed = list[tuple[str, str | None]]


def is_video(path: str) -> bool:
    return re.search(rf"{_SUFFIX}(\?\w+=.*)?$", path) is not None


def read_index(uri: str, base: str, config: VideoConfig) -> tuple[Listed, dict[str, Any]]:
    """The videos and labels of an index, and what was detected about its form."""
    file = TextFile.open(uri, config.text.encoding)
    lines = [
        line
        for number, text in file.lines()
        if number > (config.text.skip_rows or 0) and (line := text.strip()).strip(",;|")
        if not line.startswith(config.text.comment or "#") or _exists(_parse_line(line)[0], base)
    ]
    listed = [_parse_line(line) for line in lines]
    detected: dict[str, Any] = {"format": "list", "encoding": file.encoding}
    if lines and (dialect := _as_table(uri, listed, base, config)):
        listed, detected = _read_table(dialect, config), dialect.describe()
    elif lines and match_column(lines[0].split()[0].strip('"'), _PATH_NAMES):
        listed = listed if _exists(listed[0][0], base) else listed[1:]  # a header
    return [(_locate(path, base), label) for path, label in listed], detected


def _parse_line(line: str) -> tuple[str, str | None]:
    match = next(match for spelling in _SPELLINGS if (match := spelling.fullmatch(line)))
    return match[1], (match[2] or "").strip('", ;') or None


def _locate(path: str, base: str) -> str:
    return storage.absolute(path.replace("\\", "/"), base)


def _exists(path: str, base: str) -> bool:
    try:
        return storage.stat(_locate(path, base)) is not None
    except (StorageError, PermissionError, pa.ArrowInvalid):  # such as a name too long
        return False


def _as_table(uri: str, listed: Listed, base: str, config: VideoConfig) -> Dialect | None:
    options = config.text
    declared = bool(config.path_column or config.label_column or options.delimiter)
    try:
        layout = sniff(uri, options.model_copy(update={"header": False}), _PATH_NAMES)
    except InputError:
        if declared:
            raise
        return None
    # The delimiter may only be part of the names, as in "run, then jump.mp4".
    in_names = any(layout.delimiter in path and _exists(path, base) for path, _ in listed[:20])
    if not declared and (layout.delimiter in (SPACES, UNIT_SEPARATOR) or in_names):
        return None
    if options.header is None:
        lines = layout.file.lines()
        first = layout.split(next(line for n, line in lines if n > layout.lines_before_data))
        header = not any(is_video(cell) or _exists(cell, base) for cell in first if cell)
        options = options.model_copy(update={"header": header})
    return sniff(uri, options, _PATH_NAMES)


def _read_table(dialect: Dialect, config: VideoConfig) -> Listed:
    uri, names = dialect.file.uri, dialect.columns
    columns: dict[str, list[str]] = {name: [] for name in names}
    for table in read_rows(dialect):
        for name in names:
            columns[name] += table[name].to_pylist()

    def named(option: str, usual: tuple[str, ...]) -> str | None:
        if wanted := getattr(config, option):
            return find_column(wanted, names, uri, option)
        return next(filter(None, (match_column(name, names) for name in usual)), None)

    with_suffix = (name for name in names if any(map(is_video, columns[name][:20])))
    path = None if config.path_column else next(with_suffix, None)
    if (path := path or named("path_column", _PATH_NAMES)) is None:
        raise InputError(f"{uri}: none of {', '.join(names)} holds video paths. Set `path_column`.")
    label, others = named("label_column", _LABEL_NAMES), [name for name in names if name != path]
    if label is None and dialect.header is None and len(others) > 1:
        raise InputError(
            f"{uri} has no header and {len(names)} columns. Set `label_column` to the position "
            "of the labels, counted from 0."
        )
    if label is None and len(others) == 1 and not (dialect.header and others[0] == "column_0"):
        label = others[0]
    labels = columns[label] if label else [""] * len(columns[path])
    if "" in columns[path]:
        raise InputError(f"{dialect.place(path, '')}: the path is empty. Fix or remove the row.")
    return [
        (video, None if text in MISSING else text)
        for video, text in zip(columns[path], labels, strict=True)
    ]
