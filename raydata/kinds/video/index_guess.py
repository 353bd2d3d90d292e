"""The options that `raydata init` proposes for an index: its paths, times, labels and splits."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import storage, uris
from raydata.core.io.storage import File
from raydata.formats.options import TextOptions
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_files import exists, locate, read_index
from raydata.kinds.video.index_table import (
    LABEL_NAMES,
    IndexTable,
    VideoQuestion,
    cell_text,
    split_word,
    usual_times,
)
from raydata.media.stills import has_still_suffix
from raydata.records.roles import first_match
from raydata.records.splits import holds_split_names, likely_split_flags
from raydata.records.templates import PathTemplate

_ROWS_TRIED = 20
#: Before the usual names: Something-Something's `label` is a sentence, and its `template` a class.
_LABELS = ("template", *LABEL_NAMES, "annotations.label", "verb_class", "labels", "tags")
_CAPTIONS = (
    *("caption", "narration", "sentence", "sentences"),
    *("description", "text", "prompt", "name"),
)


class IndexGuess(NamedTuple):
    options: dict[str, Any]
    #: Some of the videos that it names, and that exist.
    videos: list[str]
    #: The share of the rows tried whose video does not.
    missing: float = 0


def guess_index(file: File, nearby: list[str], text: TextOptions) -> IndexGuess | None:
    """None unless most rows name something that exists. `nearby` are the URIs of some videos."""
    base = storage.parent(file.uri)
    try:
        table, options = _read(file, base, text)
    except InputError:
        return None
    if not len(table):
        return None
    if table.bytes_column:
        return IndexGuess(_with_roles(table, options, [table.bytes_column]), [])
    column = table.path_column()
    direct = [f"{{{column}}}"] if column else []
    near = [storage.relative(uri, base) for uri in nearby]
    # The videos of several splits may have the same names.
    word = split_word(storage.name(file.uri))
    near.sort(key=lambda path: not word or word.lower() not in path.lower())
    for template in itertools.chain(direct, _templates(table, near)):
        videos = _existing(table, template, base)
        if videos and (template in direct or not _is_chance(table, template)):
            if template not in direct:
                options |= _path_options(template, word, table)
            options = _with_roles(table, options, PathTemplate(template).columns)
            return IndexGuess(options, videos, 1 - len(videos) / len(_rows_tried(table)))
    return None


def _is_chance(table: IndexTable, template: str) -> bool:
    """Any column of small numbers fits numbered images. In an index each row has its own."""
    if not has_still_suffix(template):
        return False
    columns = map(table.cells, PathTemplate(template).columns)
    return len(set(map(repr, zip(*columns, strict=True)))) < len(table)


def _path_options(template: str, word: str | None, table: IndexTable) -> dict[str, str]:
    """`video_root` starts at the index's folder. Without a header, fields are positions."""
    general = _with_split_field(template, word, table)
    if table.has_header:
        return {"path_template": general}
    root, _, name = general.rpartition("/")
    if name == f"{{{table.path_column()}}}" and "{" not in root:
        return {"video_root": root}
    return {"path_template": re.sub(r"\{column_(?=\d)", "{", template)}


def _with_split_field(template: str, word: str | None, table: IndexTable) -> str:
    """So that one template serves the indexes of all splits."""
    if word is None or table.match("split"):
        return template
    return re.sub(rf"(?<![^\W_]){word}(?![^\W_])(?![^{{]*}})", "{split}", template)


def _read(file: File, base: str, text: TextOptions) -> tuple[IndexTable, dict[str, Any]]:
    def read(**options: Any) -> tuple[IndexTable, dict[str, Any]]:
        config = VideoConfig(
            index_paths=(file.uri,), size=(1, 1), images=True, text=text, **options
        )
        return read_index(file, base, config, Findings())[0], options

    try:
        return read()
    except VideoQuestion as question:
        return read(**question.options)


def _rows_tried(table: IndexTable) -> range:
    return range(0, len(table), len(table) // _ROWS_TRIED + 1)


def _existing(table: IndexTable, text: str, base: str) -> list[str]:
    """Only the index's own storage is asked, and no address that a row gives."""
    try:
        template = PathTemplate(text)
        sample = [_texts_of_row(table, row) for row in _rows_tried(table)]
        cells = ([row[name] for name in template.columns] for row in sample)
        paths = [locate(template.fill(row), base) for row in cells]
    except (ValueError, KeyError):
        return []
    home = uris.split(base)[0]
    at_home = [path for path in paths if uris.split(path)[0] == home and not uris.is_http(path)]
    existing = [path for path in at_home if exists(path, base)]
    return existing if 2 * len(existing) >= len(paths) else []


def _texts_of_row(table: IndexTable, row: int) -> dict[str, str]:
    return {name: cell_text(table.table[name][row].as_py()) for name in table.names}


def _templates(table: IndexTable, paths: list[str]) -> Iterator[str]:
    """For each path, what it is with the cells of its own row taken out."""
    rows: dict[str, int] = {}
    for cells in map(table.cells, table.names):
        rows |= {
            cell_text(cell): row for row, cell in enumerate(cells) if isinstance(cell, str | int)
        }
    for path in paths:
        name = posixpath.basename(path)
        marks = re.finditer(r"[\W_]", name)
        edges = [0, *(at for mark in marks for at in mark.span()), len(name)]
        parts = {name[start:end] for start, end in itertools.combinations(edges, 2)}
        folders = path.split("/")
        parts |= {"/".join(folders[start:]) for start in range(len(folders))}
        known = rows.keys() & (parts | {part.lstrip("0") for part in parts}) - {""}
        for part in sorted(known, key=lambda part: (-len(part), part))[:3]:
            yield _template(path, _texts_of_row(table, rows[part]))


def _template(path: str, cells: dict[str, str]) -> str:
    columns: dict[str, str] = {}
    for name, cell in cells.items():
        if cell:
            columns.setdefault(cell, name)
    longest_first = sorted(columns, key=len, reverse=True)
    forms = (f"0*{cell}" if cell.isdecimal() else re.escape(cell) for cell in longest_first)

    def field(match: re.Match[str]) -> str:
        if match[0] in columns:
            return f"{{{columns[match[0]]}}}"
        return f"{{{columns.get(match[0].lstrip('0') or '0')}:0{len(match[0])}d}}"

    return re.sub(rf"(?<![^\W_])({'|'.join(forms)})(?![^\W_])", field, path)


def _with_roles(table: IndexTable, options: dict[str, Any], in_paths: list[str]) -> dict[str, Any]:
    """Times that are part of a file's name say where it was cut from, and cut nothing."""
    if not table.has_header:
        return options
    names = [name for name in table.names if name not in table.data.index_columns]
    free = [name for name in names if name not in in_paths]
    used = set(in_paths)
    times = usual_times(free)
    first_path = table.texts(in_paths[0])[0]
    if "start_column" in times and not _are_in_name(table, times, first_path):
        options |= times
        used.update(name if name in names else name.rpartition(".")[0] for name in times.values())
    if label := first_match(_LABELS, names):
        options["label_column"] = label
        has_pairs = times.get("start_column", "").endswith(".0")
        if label_type := _label_type(table, label, has_pairs):
            options["label_type"] = label_type
    others = (name for name in names if name != label)
    if split := next(
        (name for name in others if holds_split_names(name, table.few_values(name))), None
    ):
        options["split_column"] = split
        used.add(split)
    elif flags := likely_split_flags(free, lambda name: pa.array(table.texts(name))):
        options["split_column"] = flags
        used.add(flags)
    if caption := first_match(_CAPTIONS, free):
        options["keep_columns"] = [caption]
    unused = [name for name in names if name not in {*used, label, caption}]
    if unused and (len(names) > 2 or table.bytes_column):
        options["drop_columns"] = unused
    return options


def _are_in_name(table: IndexTable, times: dict[str, str], path: str) -> bool:
    """As in `id_000010_000020.mp4`, for a row from 10 to 20."""
    row = _texts_of_row(table, 0)
    numbers = [digits.lstrip("0") for digits in re.findall(r"\d+", posixpath.basename(path))]
    cells = [row[name].lstrip("0") for name in times.values() if name in row]
    return len(cells) > 1 and any(list(pair) == cells for pair in itertools.pairwise(numbers))


def _label_type(table: IndexTable, name: str, one_for_each_segment: bool) -> str | None:
    if any(isinstance(cell, list) or cell_text(cell).startswith("[") for cell in table.cells(name)):
        return None if one_for_each_segment else "multi"
    with contextlib.suppress(InputError):
        if any(value % 1 > 0 for value in table.quantities(name)):
            return "number"
    return None
