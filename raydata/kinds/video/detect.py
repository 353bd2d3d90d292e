"""How `raydata init` recognises videos, tars and folders of frames, and the options of an index."""

import contextlib
import itertools
import posixpath
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import AccessDenied, BadSample, InputError
from raydata.core.findings import Findings
from raydata.core.io import storage, uris
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.options import TextOptions
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_files import FrameCounts, RowsUnder, exists, locate, read_index
from raydata.kinds.video.index_table import (
    LABEL_NAMES,
    IndexTable,
    cell_text,
    is_video,
    usual_times,
)
from raydata.media.recordings import images_in, is_image, is_tar, list_members, split_member
from raydata.records.roles import first_match
from raydata.records.templates import PathTemplate

_ROWS_TRIED = 20
#: Before the usual names: Something-Something's `label` is a sentence, and its `template` a class.
_LABELS = ("template", *LABEL_NAMES, "annotations.label", "verb_class", "labels", "tags")
_CAPTIONS = ("caption", "narration", "sentence", "sentences", "description", "text", "name")
_PAIRS = ("segment", "timestamps")


class _IndexGuess(NamedTuple):
    options: dict[str, Any]
    #: Some of the videos that it names, and that exist.
    videos: list[str]


def _guess_index(file: File, nearby: list[str], text: TextOptions) -> _IndexGuess | None:
    """None unless most rows name something that exists. `nearby` are the URIs of some videos."""
    base = storage.parent(file.uri)
    try:
        table, options = _read(file, base, text)
    except InputError:
        return None
    if not len(table):
        return None
    column = table.path_column()
    direct = [f"{{{column}}}"] if column else []
    near = [storage.relative(uri, base) for uri in nearby]
    for template in itertools.chain(direct, _templates(table, near)):
        if videos := _existing(table, template, base):
            if template not in direct:
                options["path_template"] = template
            return _IndexGuess(_with_roles(table, options, PathTemplate(template).columns), videos)
    return None


def _read(file: File, base: str, text: TextOptions) -> tuple[IndexTable, dict[str, Any]]:
    def read(**options: Any) -> tuple[IndexTable, dict[str, Any]]:
        config = VideoConfig(index_paths=(file.uri,), size=(1, 1), text=text, **options)
        return read_index(file, base, config, Findings())[0], options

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
        sample = [_texts_of_row(table, row) for row in rows]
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
    if pair := next((name for name in free if name.rpartition(".")[2] in _PAIRS), None):
        options |= {"start_column": f"{pair}.0", "end_column": f"{pair}.1"}
        used.add(pair)
    elif times := usual_times(free):
        options |= {"start_column": times[0], "end_column": times[1]}
        if "frame" in times[0].lower():
            options["time_unit"] = "frames"
        used.update(times)
    if label := first_match(_LABELS, names):
        options["label_column"] = label
        if label_type := _label_type(table, label, bool(pair)):
            options["label_type"] = label_type
    split = next((name for name in names if table.holds_splits(name)), None)
    if split and len(set(table.texts(split))) > 1:
        options["split_column"] = split
        used.add(split)
    if caption := first_match(_CAPTIONS, free):
        options["keep_columns"] = [caption]
    unused = [name for name in names if name not in {*used, label, caption}]
    if unused and len(names) > 2:
        options["drop_columns"] = unused
    return options


def _label_type(table: IndexTable, name: str, one_for_each_segment: bool) -> str | None:
    if any(isinstance(cell, list) or cell_text(cell).startswith("[") for cell in table.cells(name)):
        return None if one_for_each_segment else "multi"
    with contextlib.suppress(InputError):
        if any(value % 1 > 0 for value in table.quantities(name)):
            return "number"
    return None


def _videos_near(folder: str) -> list[str]:
    """A few from each of the first folders in it, and beside it if it holds only annotations."""
    waiting = [folder]
    videos = []
    if re.search("(?i)annot|label|meta|split|list", storage.name(folder)):
        waiting.append(storage.parent(folder))
    for _ in range(200):
        if not waiting:
            break
        current = waiting.pop(0)
        with contextlib.suppress(OSError, AccessDenied, InputError):  # others' folders
            names = [name for name in storage.list_names(current) if not name.startswith(".")]
            videos += [storage.join(current, name) for name in filter(is_video, names)][:3]
            inner = [storage.join(current, name) for name in names if "." not in name]
            waiting += filter(storage.is_folder, inner[:10])
    return videos


_INDEX_KEYS = {"train": "index_paths", "val": "val_index_paths", "test": "test_index_paths"}
_INDEX = re.compile(r"(?i)([^/]+/){0,2}[^/]+\.(txt|csv|tsv|jsonl?|parquet)(\.gz)?")
_SPLIT_WORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(SPLIT_NAMES)})(list)?(?![a-z])")
_INDEXES_TRIED = 12
_VIDEOS_SEEN = 8
_SHORTER_SIDE = 224
_COMMENTS = {
    "path_template": "from the videos' names",
    "start_column": "each row is a segment",
    "keep_columns": "given in the batch",
    "drop_columns": "or move some to keep_columns",
}
_OPTIONAL = [
    Line("augment", {"random_resized_crop": True, "flip": 0.5}, optional=True),
    Line("val_ratio", 0.1, optional=True),
    Line("cache", "compact", "lossy, and many times faster for each epoch", optional=True),
]


class VideoStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        is_one_index = len(names) == 1 and _INDEX.fullmatch(names[0])
        file = storage.stat(self.source) if is_one_index else None
        if file:
            guess = _guess_index(file, _videos_near(storage.parent(file.uri)), self.text)
            return guess and self._proposal({"index_paths": path}, guess)
        root = self.source if storage.is_folder(self.source) else _start_of(self.source, names)
        videos = _videos(root, names)
        if not videos:
            return None
        indexes = self._indexes(root, names, videos) if root == self.source else {}
        if "train" not in indexes:
            return self._proposal({"index_paths": path}, _IndexGuess({}, videos))
        guess = indexes["train"][1]
        paths = {
            _INDEX_KEYS[split]: posixpath.join(path, name)
            for split, (name, other) in indexes.items()
            if other.options.get("path_template") == guess.options.get("path_template")
        }
        return self._proposal(paths, guess)

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        with_video = sum(any(is_video(word.strip('"')) for word in line) for line in lines)
        if with_video <= len(lines) / 2:
            return None
        return self._proposal({"index_paths": path}, _IndexGuess({}, []))

    def _indexes(
        self, root: str, names: list[str], videos: list[str]
    ) -> dict[str, tuple[str, _IndexGuess]]:
        """For each split, the first file that names it and is an index. A lone one is `train`."""
        stems = {name.partition(".")[0] for name in names if is_video(name)}
        # A file with a video's own stem describes that video, unless the stem is a split's name.
        stems -= SPLIT_NAMES.keys()
        files = {
            name for name in names if _INDEX.fullmatch(name) and name.partition(".")[0] not in stems
        }
        nearby = videos[:: len(videos) // 200 + 1]
        guesses = {}
        for name in sorted(files, key=lambda name: (not _split_of(name), name))[:_INDEXES_TRIED]:
            if guess := _guess_index(storage.require(storage.join(root, name)), nearby, self.text):
                guesses[name] = guess
        if len(guesses) == 1:
            return {"train": guesses.popitem()}
        splits = {_split_of(name): (name, guess) for name, guess in reversed(guesses.items())}
        return {split: index for split, index in splits.items() if split}

    def _proposal(self, paths: dict[str, str], guess: _IndexGuess) -> Proposal:
        lines = [Line(key, [path]) for key, path in sorted(paths.items())]
        if text := self.text.model_dump(mode="json", exclude_unset=True):
            lines.append(Line("text", text))
        lines += [Line(key, value, _COMMENTS.get(key, "")) for key, value in guess.options.items()]
        return Proposal(Evidence.LAYOUT, [*lines, *_clip_lines(guess.videos), *_OPTIONAL])


def _split_of(name: str) -> str | None:
    match = _SPLIT_WORD.search(posixpath.basename(name))
    return SPLIT_NAMES[match[1].lower()] if match else None


def _start_of(pattern: str, names: list[str]) -> str:
    """The folder from which the names that a file or a glob gave start."""
    root = storage.parent(pattern)
    while root != storage.parent(root) and not storage.stat(storage.join(root, names[0])):
        root = storage.parent(root)
    return root


def _videos(root: str, names: list[str]) -> list[str]:
    """Files, or else members of the first tar, or else folders of images."""
    if videos := [storage.join(root, name) for name in names if is_video(name)]:
        return videos
    if tar := next((storage.join(root, name) for name in names if is_tar(name)), None):
        with contextlib.suppress(InputError):
            return [storage.join(tar, name) for name in list_members(tar)[0] if is_video(name)]
    images = [storage.join(root, name) for name in names if is_image(name)]
    if len(images) > max(len(names) / 2, 1):
        return list(dict.fromkeys(map(storage.parent, images)))
    return []


def _glance_at(uri: str) -> tuple[str | int, ...]:
    """The arguments of `glance`."""
    in_tar = split_member(uri)
    if in_tar and storage.stat(in_tar[0]):
        tar, name = in_tar
        members, _ = list_members(tar)
        return tar, *members.get(name, ())
    images = images_in(uri)
    return (images[0].uri if images else uri,)


def _clip_lines(videos: list[str]) -> list[Line]:
    seen = []
    with contextlib.closing(Sandbox()) as sandbox:
        for uri in videos[:: len(videos) // _VIDEOS_SEEN + 1]:
            with contextlib.suppress(BadSample, InputError):
                seen.append(sandbox.call("raydata.media.probe:glance", 30, *_glance_at(uri)))
    if not seen:
        size = Line("size", [180, 320], "height and width; a guess, as no video could be opened")
        return [size, Line("clip_len", 16), Line("frame_skip", 2)]
    by_shape = sorted((size for size, _ in seen), key=lambda size: size[1] / size[0])
    height, width = by_shape[len(by_shape) // 2]
    scale = min(_SHORTER_SIDE / min(height, width), 1)
    scaled = [max(2 * round(side * scale / 2), 2) for side in (height, width)]
    lines = [Line("size", scaled, f"height and width; the videos have {height} and {width}")]
    rates = [rate for _, rate in seen if rate]
    if not rates:
        return [*lines, Line("clip_len", 16), Line("frame_skip", 2)]
    rate = statistics.median_low(rates)
    fps = round(rate / max(round(rate / 15), 1), 3)
    span = " to ".join(dict.fromkeys(f"{bound:.4g}" for bound in (min(rates), max(rates))))
    return [*lines, Line("clip_len", 16), Line("fps", fps, f"the videos have {span}")]
