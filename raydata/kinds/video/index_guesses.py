"""The options under which an index names the videos that lie near it, for `raydata init`."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from raydata.core.errors import AccessDenied, InputError
from raydata.core.findings import Progress
from raydata.core.io import storage, uris
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.options import TextOptions
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_files import FrameCounts, exists, locate, read_index
from raydata.kinds.video.index_records import RowsUnder
from raydata.kinds.video.index_rows import holds_splits, path_column, usual_column, usual_times
from raydata.kinds.video.index_table import IndexTable, as_text
from raydata.kinds.video.names import LABEL_NAMES, is_video
from raydata.records.templates import PathTemplate

_ROWS_TRIED = 20
#: Before the usual names: Something-Something's `label` is a sentence, and its `template` a class.
_LABELS = ("template", *LABEL_NAMES, "annotations.label", "verb_class", "labels", "tags")
_CAPTIONS = ("caption", "narration", "sentence", "sentences", "description", "text", "name")
_PAIRS = ("segment", "timestamps")


class Guess(NamedTuple):
    options: dict[str, Any]
    #: Some of the videos that it names, and that exist.
    videos: list[str]


def guess_index(file: File, nearby: list[str], text: TextOptions) -> Guess | None:
    """None unless most rows name something that exists. `nearby` are the URIs of some videos."""
    base = storage.parent(file.uri)
    try:
        table, options = _read(file, base, text)
    except InputError:
        return None
    if not len(table):
        return None
    column = path_column(table)
    direct = [f"{{{column}}}"] if column else []
    near = [storage.relative(uri, base) for uri in nearby]
    for template in itertools.chain(direct, _templates(table, near)):
        if videos := _existing(table, template, base):
            if template not in direct:
                options["path_template"] = template
            return Guess(_with_roles(table, options, PathTemplate(template).columns), videos)
    return None


def _read(file: File, base: str, text: TextOptions) -> tuple[IndexTable, dict[str, Any]]:
    def read(**options: Any) -> tuple[IndexTable, dict[str, Any]]:
        config = VideoConfig(index_paths=(file.uri,), size=(1, 1), text=text, **options)
        return read_index(file, base, config, Ingestion("", 0, Progress(False)))[0], options

    try:
        return read()
    except RowsUnder as error:
        return read(records_key=error.key)
    except FrameCounts as error:
        roles = ("start_column", "duration_column", "label_column")[-error.numbers :]
        return read(time_unit="frames", **{role: at for at, role in enumerate(roles, 1)})


def _existing(table: IndexTable, text: str, base: str) -> list[str]:
    """Only the index's own storage is asked, and no address that a row gives."""
    try:
        template = PathTemplate(text)
        rows = range(0, len(table), len(table) // _ROWS_TRIED + 1)
        cells = ([as_text(table.columns[name][row]) for name in template.columns] for row in rows)
        paths = [locate(template.fill(own), base) for own in cells]
    except (ValueError, KeyError):
        return []
    at_home = [p for p in paths if uris.split(p)[0] == uris.split(base)[0] and not uris.is_http(p)]
    found = [path for path in at_home if exists(path, base)]
    return found if 2 * len(found) >= len(paths) else []


def _templates(table: IndexTable, paths: list[str]) -> Iterator[str]:
    """For each path, what it is with the cells of its own row taken out."""
    rows: dict[str, int] = {}
    for cells in table.columns.values():
        rows |= {
            as_text(cell): row for row, cell in enumerate(cells) if isinstance(cell, str | int)
        }
    for path in paths:
        name = posixpath.basename(path)
        edges = [0, *(at for m in re.finditer(r"[\W_]", name) for at in m.span()), len(name)]
        parts = {name[start:end] for start, end in itertools.combinations(edges, 2)}
        known = rows.keys() & (parts | {part.lstrip("0") for part in parts}) - {""}
        for part in sorted(known, key=lambda part: (-len(part), part))[:3]:
            yield _template(path, {n: as_text(own[rows[part]]) for n, own in table.columns.items()})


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
    names = [name for name in table.columns if name not in table.index_columns]
    free = [name for name in names if name not in in_paths]
    used = set(in_paths)
    if pair := next((name for name in free if name.rpartition(".")[2] in _PAIRS), None):
        options |= {"start_column": f"{pair}.0", "end_column": f"{pair}.1"}
        used.add(pair)
    elif times := usual_times(free):
        options |= {"start_column": times[0], "end_column": times[1]}
        if "frame" in times[0].lower():
            options["time_unit"] = "frames"
        used.update(times)
    if label := usual_column(_LABELS, names):
        options["label_column"] = label
        if label_type := _label_type(table, label, bool(pair)):
            options["label_type"] = label_type
    split = next((name for name in names if holds_splits(table, name)), None)
    if split and len(set(table.texts(split))) > 1:
        options["split_column"] = split
        used.add(split)
    if caption := usual_column(_CAPTIONS, free):
        options["keep_columns"] = [caption]
    unused = [name for name in names if name not in {*used, label, caption}]
    if unused and len(names) > 2:
        options["drop_columns"] = unused
    return options


def _label_type(table: IndexTable, name: str, one_for_each_segment: bool) -> str | None:
    if any(isinstance(cell, list) or as_text(cell).startswith("[") for cell in table.columns[name]):
        return None if one_for_each_segment else "multi"
    with contextlib.suppress(InputError):
        if any(value % 1 > 0 for value in table.quantities(name)):
            return "number"
    return None


def videos_near(folder: str) -> list[str]:
    """A few from each of the first folders in it, and beside it if it holds only annotations."""
    waiting = [folder]
    found = []
    if re.search("(?i)annot|label|meta|split|list", storage.name(folder)):
        waiting.append(storage.parent(folder))
    for _ in range(200):
        if not waiting:
            break
        current = waiting.pop(0)
        with contextlib.suppress(OSError, AccessDenied, InputError):  # others' folders
            names = [name for name in storage.list_names(current) if not name.startswith(".")]
            found += [storage.join(current, name) for name in filter(is_video, names)][:3]
            inner = [storage.join(current, name) for name in names if "." not in name]
            waiting += filter(storage.is_folder, inner[:10])
    return found
