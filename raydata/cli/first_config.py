"""A first config: looks at the data, and writes the best of what the kinds propose."""

import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow.compute as pc

from raydata.core.config.base import Config, read_config
from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import printable
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import TEXT, array_of
from raydata.formats.files import detect
from raydata.formats.options import ReadOptions, TextOptions, Unsettled
from raydata.formats.text import TextFile
from raydata.kinds.detection import TARGET_NAMES, Evidence, Line, Preview, Proposal, Starter
from raydata.kinds.registry import find_kind, load_part, registered
from raydata.records.listing import UnplacedFiles, list_data
from raydata.records.roles import USUAL_NAMES
from raydata.records.table import RoleTable

_HINTS = (*TARGET_NAMES, *itertools.chain(*USUAL_NAMES.values()))
_FILES_COMPARED = 50
_BYTES_COMPARED = 64 << 20
#: The layout of a file that raises a doubt.
_UNSETTLED = "unsettled"
_LINES_SHOWN = 200
_MOST_GRADES = 12
_PLAIN_SCALAR = re.compile(r"(?i)(?!(null|true|false)$)[a-z_/][\w./-]*")


class _Answers(Config):
    text: TextOptions = TextOptions()


def write_config(
    path: str, out: str, answers: Sequence[str] = (), kind: str | None = None, buckets: bool = False
) -> str:
    """Returns what to tell the user."""
    source = storage.absolute(path)
    target = storage.absolute(out)
    if storage.stat(target):
        raise ConfigError(f"{out} exists already. Delete it, or choose another --out.")
    written = source
    if storage.is_local(source) and storage.is_local(target) and not os.path.isabs(path):
        written = storage.relative(source, storage.parent(target))
    options = read_config({}, answers).build(_Answers).text
    references = {name: find_kind(name).starter for name in ([kind] if kind else registered())}
    starters = {
        name: load_part(reference)(source, options)
        for name, reference in references.items()
        if reference
    }
    detection = _Detection(starters, options)
    lines = detection.config_for(source, written)
    if not lines:
        raise InputError(
            f"{path} does not look like `kind: {kind}`. Leave out --kind, or write the config "
            "yourself; docs/options.md has every key."
        )
    if buckets and any(line.key == "buckets" for line in lines):
        lines = [line._replace(optional=False) if line.key == "buckets" else line for line in lines]
        lines = [line for line in lines if line.key not in ("size", "clip_len")]
    elif buckets:
        detection.notes.append("No buckets, since no videos or stills differ in shape.")
    text = "# Written by `raydata init`. Check each guess; docs/options.md has every key.\n"
    text += "".join(f"# {printable(note, lines=False)}\n" for note in detection.notes)
    text += "".join(f"{_render(line)}\n" for line in lines)
    storage.write_bytes(target, text.encode())
    return f"{text}\nWrote {out}. Next: raydata ingest {out}"


def _render(line: Line) -> str:
    entry = f"{line.key}: {_yaml(line.value)}"
    items = []
    if line.optional:
        entry = f"# {entry}"
    elif line.key == "buckets":
        entry = f"{line.key}:"
        items = [f"  - {_yaml(item)}" for item in line.value]
    if line.comment:
        entry = f"{entry:<38}  # {printable(line.comment, lines=False)}"
    return "\n".join([entry, *items])


def _yaml(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_yaml(key)}: {_yaml(member)}" for key, member in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str) and _PLAIN_SCALAR.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def _beneath(path: str, source: str, uri: str) -> str:
    """`uri`, which lies in `source`, as a config that calls `source` by `path` should give it."""
    return storage.join(path, storage.relative(uri, source)) if storage.is_folder(source) else uri


def _alike(first: object, second: object) -> bool:
    return first == second or _UNSETTLED in (first, second)


def _holds_amounts(preview: Preview, name: str) -> bool:
    """Whether a column of numbers and words is more than a few grades, such as 2, 3 and `5more`."""
    column = preview.columns.get(name)
    if column is None or column.type != TEXT:
        return False
    has_fractions = pc.match_substring_regex(column, r"\d[.,]\d").true_count > 0
    return has_fractions or preview.distinct(name) > _MOST_GRADES


def _with_answer(options: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    """Both sets of options under `text`. Where they disagree, the first holds."""
    merged = answer | options
    if "types" in answer:
        merged["types"] = answer["types"] | options.get("types", {})
    if "na_values" in answer:
        values = [*(options.get("na_values") or ()), *answer["na_values"]]
        merged["na_values"] = tuple(dict.fromkeys(values))
    return merged


class _Detection:
    """Shows the kinds the data ever more closely, until one of them proposes a config."""

    def __init__(self, starters: dict[str, Starter], options: TextOptions) -> None:
        self._starters = starters
        self._options = options
        self._scan = Scan()
        #: The doubts that the config settles, for the user to check.
        self.notes: list[str] = []

    def config_for(self, source: str, path: str) -> list[Line]:
        """The config for `source`, which it calls `path`. Empty if no kind proposes one."""
        listing = expand(source)
        names = [storage.relative(file.uri, listing.root) for file in listing.files]
        if lines := self._best(lambda starter: starter.from_names(path, names)):
            return lines
        try:
            splits = list_data(source, self._scan)
        except UnplacedFiles as error:
            self.notes.append(f"Only the named splits are read. {error}")
            path = _beneath(path, source, error.pattern)
            splits = list_data(error.pattern, self._scan)
            source = error.pattern
        files = list(itertools.chain(*splits.values()))
        largest = max(splits.get("train", files), key=lambda file: file.size)
        layout = self._layout(largest)
        others = [file for file in files[:_FILES_COMPARED] if file != largest]
        odd = next((file for file in others if not _alike(self._layout(file), layout)), None)
        if odd is None:
            return self._at_content([largest, *others], path, has_splits=len(splits) > 1)
        comment = f"only the largest file is read; {storage.name(odd.uri)} has other columns"
        lines = self._at_content([largest], _beneath(path, source, largest.uri), has_splits=False)
        if lines:
            lines[1] = lines[1]._replace(comment=comment)
        return lines

    def _at_content(self, files: list[File], path: str, has_splits: bool) -> list[Line]:
        """The first of `files` stands for all."""
        words = self._first_lines(files[0])
        lines = self._best(lambda starter: starter.from_lines(path, words)) if words else []
        if lines:
            return lines
        try:
            preview = self._settled_preview(files, path, has_splits)
        except InputError as error:
            raise InputError(
                f"{error}\nOptions under `text` can follow the path, as in "
                "`raydata init PATH text.skip_rows=1`."
            ) from error
        return self._best(lambda starter: starter.from_rows(preview))

    def _settled_preview(self, files: list[File], path: str, has_splits: bool) -> Preview:
        """Each doubt gets its likelier answer, unless the user has given one."""
        sizes = itertools.accumulate(file.size for file in files[1:])
        files = files[: 1 + sum(size <= _BYTES_COMPARED for size in sizes)]
        answers = self._options.given()
        doubts = []
        while True:
            try:
                preview = self._preview(files, TextOptions(**answers), path, has_splits)
                break
            except Unsettled as doubt:
                settled = _with_answer(answers, doubt.text)
                if settled == answers:
                    raise
                answers = settled
                doubts.append(doubt)
        for answered in doubts:
            as_text = [
                name for name, kind in answered.text.get("types", {}).items() if kind == "text"
            ]
            if any(_holds_amounts(preview, name) for name in as_text):
                raise answered
            self.notes.append(f"Answered with {_yaml(answered.text)}: {answered}")
        return preview

    def _best(self, ask: Callable[[Starter], Proposal | None]) -> list[Line]:
        answers = {name: ask(starter) for name, starter in self._starters.items()}
        proposals = {name: proposal for name, proposal in answers.items() if proposal}
        if not proposals:
            return []
        best, *others = sorted(proposals, key=lambda name: -proposals[name].evidence)
        rivals = [f"--kind {name}" for name in others if proposals[name].evidence > Evidence.NONE]
        comment = f"if not, try {' or '.join(rivals)}" if rivals else ""
        return [Line("kind", best, comment), *proposals[best].lines]

    def _layout(self, file: File) -> str | set[str] | None:
        """Equal for files that can be read together. Records may lack fields, and text may not."""
        try:
            dialect = detect(file, ReadOptions(options=self._options, hints=_HINTS)).dialect
        except Unsettled:
            return _UNSETTLED
        except InputError:
            return None
        if dialect is None:
            return "records"
        return None if dialect.header is None else set(dialect.columns)

    def _first_lines(self, file: File) -> list[list[str]]:
        """The words on each, if the file is plain text."""
        if self._layout(file) == "records":
            return []
        try:
            text = TextFile.open(file.uri, self._options.encoding, self._options.sheet)
        except Unsettled:
            return []
        lines = (line.strip() for _, line in text.lines())
        first = itertools.islice(filter(None, lines), _LINES_SHOWN)
        return [re.split(r"[\s,;|]+", line) for line in first]

    def _preview(
        self, files: list[File], options: TextOptions, path: str, has_splits: bool
    ) -> Preview:
        file = files[0]
        reading = ReadOptions(options=options, hints=_HINTS)
        try:
            detect(file, reading)
        except InputError as error:
            if "column names or data" not in str(error):
                raise
            reading = ReadOptions(options=TextOptions(**options.given(), header=False))
        # The types of text are settled from all of these files, as in an ingest.
        block = next(RoleTable(self._scan, files, reading).blocks(), None)
        if block is None:
            raise InputError(f"{file.uri} has no rows. Check the path.")
        names = [name for name in block.table.column_names if name not in block.data.index_columns]
        return Preview(
            path=path,
            file=block.data,
            columns={name: array_of(block.table, name) for name in names},
            rows=len(block.table),
            text=reading.options.model_dump(mode="json", exclude_unset=True),
            has_splits=has_splits,
        )
