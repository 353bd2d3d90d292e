"""A first config: looks at the data, and writes the best of what the kinds propose."""

import itertools
import json
import os
import re
from collections.abc import Callable, Sequence

from raydata.core.config.base import Config, read_config
from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import printable
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import array_of
from raydata.formats.files import detect
from raydata.formats.options import ReadOptions, TextOptions
from raydata.formats.text import TextFile
from raydata.kinds.detection import TARGET_NAMES, Evidence, Line, Preview, Proposal, Starter
from raydata.kinds.registry import find_kind, load_part, registered
from raydata.records.listing import list_data
from raydata.records.roles import USUAL_NAMES
from raydata.records.table import RoleTable

_HINTS = (*TARGET_NAMES, *itertools.chain(*USUAL_NAMES.values()))
_FILES_COMPARED = 50
_LINES_SHOWN = 200
_PLAIN_SCALAR = re.compile(r"(?i)(?!(null|true|false)$)[a-z_/][\w./-]*")


class _Answers(Config):
    text: TextOptions = TextOptions()


def write_config(path: str, out: str, answers: Sequence[str] = (), kind: str | None = None) -> str:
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
    lines = _Detection(starters, options).config_for(source, written)
    if not lines:
        raise InputError(
            f"{path} does not look like `kind: {kind}`. Leave out --kind, or write the config "
            "yourself; docs/options.md has every key."
        )
    text = "# Written by `raydata init`. Check each guess; docs/options.md has every key.\n"
    text += "".join(f"{_render(line)}\n" for line in lines)
    storage.write_bytes(target, text.encode())
    return f"{text}\nWrote {out}. Next: raydata ingest {out}"


def _render(line: Line) -> str:
    entry = f"{line.key}: {_yaml(line.value)}"
    if line.optional:
        entry = f"# {entry}"
    return f"{entry:<38}  # {printable(line.comment, lines=False)}" if line.comment else entry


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


class _Detection:
    """Shows the kinds the data ever more closely, until one of them proposes a config."""

    def __init__(self, starters: dict[str, Starter], options: TextOptions) -> None:
        self._starters = starters
        self._options = options
        self._scan = Scan()

    def config_for(self, source: str, path: str) -> list[Line]:
        """The config for `source`, which it calls `path`. Empty if no kind proposes one."""
        listing = expand(source)
        names = [storage.relative(file.uri, listing.root) for file in listing.files]
        if lines := self._best(lambda starter: starter.from_names(path, names)):
            return lines
        splits = list_data(source, self._scan)
        files = list(itertools.chain(*splits.values()))
        largest = max(files, key=lambda file: file.size)
        layout = self._layout(largest)
        compared = files[:_FILES_COMPARED]
        odd = next((file for file in compared if self._layout(file) != layout), None)
        if odd is None:
            return self._at_content(largest, path, has_splits=len(splits) > 1)
        if storage.is_folder(source):
            path = storage.join(path, storage.relative(largest.uri, source))
        else:
            path = largest.uri
        comment = f"only the largest file is read; {storage.name(odd.uri)} has other columns"
        lines = self._at_content(largest, path, has_splits=False)
        if lines:
            lines[1] = lines[1]._replace(comment=comment)
        return lines

    def _at_content(self, file: File, path: str, has_splits: bool) -> list[Line]:
        words = self._first_lines(file)
        lines = self._best(lambda starter: starter.from_lines(path, words)) if words else []
        if lines:
            return lines
        try:
            preview = self._preview(file, path, has_splits)
        except InputError as error:
            raise InputError(
                f"{error}\nOptions under `text` can follow the path, as in "
                "`raydata init PATH text.skip_rows=1`."
            ) from error
        return self._best(lambda starter: starter.from_rows(preview))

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
        except InputError:
            return None
        if dialect is None:
            return "records"
        return None if dialect.header is None else set(dialect.columns)

    def _first_lines(self, file: File) -> list[list[str]]:
        """The words on each, if the file is plain text."""
        if self._layout(file) == "records":
            return []
        text = TextFile.open(file.uri, self._options.encoding, self._options.sheet)
        lines = (line.strip() for _, line in text.lines())
        first = itertools.islice(filter(None, lines), _LINES_SHOWN)
        return [re.split(r"[\s,;|]+", line) for line in first]

    def _preview(self, file: File, path: str, has_splits: bool) -> Preview:
        reading = ReadOptions(options=self._options, hints=_HINTS)
        try:
            detect(file, reading)
        except InputError as error:
            if "column names or data" not in str(error):
                raise
            reading = ReadOptions(options=TextOptions(**self._options.given(), header=False))
        block = next(RoleTable(self._scan, [file], reading).blocks(), None)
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
