"""How the files of a table are laid out and typed, and what the summary says about that."""

import dataclasses
import functools
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import pyarrow as pa
from pydantic import TypeAdapter

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.store.ingestion import Ingestion, Scan, Task
from raydata.core.store.shards import Shards
from raydata.core.threads import map_in_threads
from raydata.formats.columns import array_of
from raydata.formats.delimited import COMMENTS, TOTALS, Oddities, read_rows
from raydata.formats.dialect import Dialect
from raydata.formats.files import DataFile, FileRange, columns_of, cut, detect, whole
from raydata.formats.options import ColumnType, ReadOptions, Unsettled, find_column, match_column
from raydata.formats.text import TextFile
from raydata.formats.totals import Cells, are_totals, possible_totals
from raydata.formats.values import (
    TypeEvidence,
    as_yaml,
    choose_readings,
    convert,
    looks_typed,
    proven_options,
)
from raydata.records.origins import FileOrigins

#: Part of the key of all work that reads files. Raise it when a file comes to give other rows.
READING_VERSION = 4
_LAYOUTS_VERSION = 3
TASK_BYTES = 32 << 20
#: Less text than this is scanned for its types on the spot, which is quicker than starting workers.
_SCAN_HERE_BYTES = 8 << 20

_SHOWN_COLUMNS = 8
_SHOWN_LAYOUTS = 5
_SEVERAL_NUMBERS = re.compile(r"-?[\d.]+([ \t,;|]+-?[\d.]+)+")


#: What one task reads.
Ranges = tuple[FileRange, ...]


class _RangeScan(TypedDict):
    """What a range of delimited text shows. It is JSON, for a task's result."""

    #: For each column, the members of a `TypeEvidence`.
    columns: dict[str, dict[str, Any]]
    #: The members of an `Oddities`.
    oddities: dict[str, Any]
    #: The rows that may be totals.
    totals: list[Cells]


class FileLayouts:
    """How each of some files is read, with one type for each column of text in all of them.

    The arguments are those of `RoleTable`.
    """

    def __init__(
        self,
        run: Scan,
        files: Sequence[File],
        options: ReadOptions,
        *,
        task_bytes: int | None,
        receipts: bool,
        apart: bool,
        follows_files: bool,
    ) -> None:
        self._run = run
        #: What keeps the receipts, if any are kept.
        self._ingestion = run if receipts and isinstance(run, Ingestion) else None
        self._files = files
        self._options = options
        text_options = options.options.model_dump(mode="json")
        self._options_key = dataclasses.asdict(options) | {"options": text_options}
        self._task_bytes = task_bytes or TASK_BYTES
        self._apart = apart
        self._follows_files = follows_files
        self.origins: FileOrigins | None = None
        self._recording = threading.Lock()
        self.data: dict[File, DataFile] = {}
        #: For each file of delimited text, the lines that are not plain rows.
        self.oddities: dict[str, Oddities] = {}
        #: For each column of numbers that has one, its currency or percent sign.
        self.units: dict[str, str] = {}
        #: The options `decimal` and `day_first`, as far as the values settled them.
        self.proven: dict[str, object] = {}
        self._recognise()

    def balance(self, files: Sequence[DataFile]) -> Iterator[Ranges]:
        """Tasks end at files chosen by name, so that a new file disturbs only the task it joins."""
        task: list[FileRange] = []
        size = 0
        for data in files:
            cost = 4 if data.compression or data.format == "parquet" else 1
            cut_file = self.origins.cut if self.origins else cut
            for file_range in cut_file(data, max(self._task_bytes // cost, 1)):
                task.append(file_range)
                weight = file_range.weight * cost + (64 << 10)  # opening a file costs something too
                size += weight
                draw = hash_text(storage.name(data.uri)) % self._task_bytes
                is_full = size >= 2 * self._task_bytes or draw < 2 * weight
                if is_full or file_range.stop is not None or self._apart:
                    yield tuple(task)
                    task = []
                    size = 0
        if task:
            yield tuple(task)

    def task(self, ranges: Ranges, *, key: object, group: object, input: object) -> Task:
        """A task that reads `ranges`. Its receipt is stale once they would be read otherwise."""
        range_keys = [file_range.key for file_range in ranges]
        return Task(
            key=[READING_VERSION, key, self._options_key, group, range_keys],
            input=input,
            weight=sum(file_range.weight for file_range in ranges),
            files=[file_range.data.uri for file_range in ranges],
        )

    def _recognise(self) -> None:
        recognise = self._recall if self._apart else self._detect
        with self._run.progress.stage("detect"):
            if all(storage.is_local(file.uri) for file in self._files):
                recognised = [recognise(file) for file in self._files]
            else:
                recognised = map_in_threads(recognise, self._files, 16, "detect")
        self.data = {data.file: data for data in recognised}
        if self._ingestion and self._follows_files:
            grows_from = self._task_bytes if self._apart else None
            self.origins = FileOrigins(self._ingestion, self.data.values(), grows_from)
        self._settle_types()
        _show_layouts(self._run, list(self.data.values()), self._options)
        show_oddities(self._run, self.oddities)

    def _detect(self, file: File) -> DataFile:
        return detect(file, self._options)

    def _recall(self, file: File) -> DataFile:
        """The same from a receipt, so that a file that is known is not opened."""
        if self._ingestion is None:
            return self._detect(file)
        key = [READING_VERSION, self._options_key, file]
        layout = self._ingestion.result("layouts", key, version=_LAYOUTS_VERSION)
        if layout is None:
            data = dataclasses.replace(self._detect(file), file=File(*file))
            layout = _adapter().dump_python(data, mode="json", exclude_unset=True)
        with self._recording:
            self._ingestion.remember("layouts", key, lambda: layout, version=_LAYOUTS_VERSION)
        return dataclasses.replace(_adapter().validate_python(layout), file=file)

    def _scan_all(self, texts: list[DataFile]) -> list[tuple[FileRange, _RangeScan | None]]:
        plan = list(self.balance(texts))
        work = functools.partial(_scan, self._options)
        small = sum(data.file.size for data in texts) < _SCAN_HERE_BYTES
        if self._ingestion is not None and (self._apart or not small):
            results = self._ingestion.map(
                "scan types",
                work,
                [self.task(ranges, key=None, group=None, input=ranges) for ranges in plan],
                version=2,
                unit="bytes",
                group="types",
                runner="here" if small else "tasks",
            )
        else:
            with self._run.progress.stage("scan types"):
                results = list(self._run.each(functools.partial(work, None), plan, here=small))
        return list(zip(itertools.chain(*plan), itertools.chain(*results), strict=True))

    def _warn_of_idle_types(self) -> None:
        first = next(iter(self.data.values()), None)
        types = self._options.options.types
        if types and first and first.has_schema:
            columns = columns_of(first)
            for name in (name for name in types if not match_column(name, columns)):
                self._run.warn(f"`types` names {name!r}, which {first.uri} lacks; remove it")

    def _settle_types(self) -> None:
        texts = [data for data in self.data.values() if data.dialect]
        dialects = [data.dialect for data in texts if data.dialect]
        if not texts:
            return self._warn_of_idle_types()
        options = self._options
        for name in options.options.types:
            find_column(name, dialects[0].columns, texts[0].uri, "types")
        attempts = self._scan_all(texts)
        if uncut := {file_range.data.file for file_range, scan in attempts if scan is None}:
            self.data |= {file: whole(self.data[file]) for file in uncut}
            return self._settle_types()
        scans = [(file_range.data, scan) for file_range, scan in attempts if scan is not None]
        if summed := _with_totals(scans):
            self.data |= summed
            return self._settle_types()
        self.oddities = {dialect.file.uri: Oddities() for dialect in dialects}
        evidence = defaultdict[str, TypeEvidence](TypeEvidence)
        for data, scan in scans:
            self.oddities[data.uri].update(**scan["oddities"])
            for name, facts in scan["columns"].items():
                evidence[name].add(TypeEvidence(**facts))

        def place(column: str, value: str) -> str:
            holders = (data for data, scan in scans if value in _witnesses(scan, column))
            return next(holders, texts[0]).place(column, value)

        declared: dict[str, ColumnType] = {}
        for columns in dict.fromkeys(dialect.columns for dialect in dialects):
            declared |= options.declared(columns)
        _refuse_row_of_units(dialects[0], evidence)
        labels = {match_column(name, list(evidence)) or name for name in options.labels}
        delimiter = dialects[0].delimiter
        chosen = choose_readings(evidence, declared, options.options, delimiter, place, labels)
        self.proven = proven_options(evidence, chosen)
        for name, seen in evidence.items():
            signs = [unit for unit in seen.units if unit]
            if len(signs) == 1 and chosen[name].startswith("decimal"):
                self.units[name] = signs[0]
        for data, dialect in zip(texts, dialects, strict=True):
            readings = {name: chosen[name] for name in options.keep(dialect.columns)}
            self.data[data.file] = dataclasses.replace(data, readings=readings)


@functools.cache
def _adapter() -> TypeAdapter[DataFile]:
    """Turns what was recognised into JSON and back."""
    return TypeAdapter(DataFile)


def _with_totals(scans: Sequence[tuple[DataFile, _RangeScan]]) -> dict[File, DataFile]:
    """The files that turn out to have a row of totals, marked to leave it out."""
    marked = {}
    for data, scan in scans:
        dialect = data.dialect
        assert dialect is not None
        if dialect.totals:
            continue
        for cells in scan["totals"]:
            if are_totals(cells, read_rows(dialect), dialect.options, dialect.place):
                totals = tuple(cells[name] for name in dialect.columns)
                without = dataclasses.replace(dialect, totals=totals)
                marked[data.file] = dataclasses.replace(data, dialect=without)
    return marked


def _refuse_row_of_units(dialect: Dialect, evidence: Mapping[str, TypeEvidence]) -> None:
    """A first row of words, above a column of only numbers or dates, is more of the header."""
    cells = dict(zip(dialect.fields, dialect.first_row, strict=False))
    spoiled = [name for name, seen in evidence.items() if _is_only_word(cells.get(name), seen)]
    if spoiled and dialect.header and not any(map(looks_typed, dialect.first_row)):
        skipped = dialect.lines_before_data + 1
        what = "date" if evidence[spoiled[0]].dates else "number"
        raise Unsettled(
            f"{dialect.place(spoiled[0], cells[spoiled[0]])}: {cells[spoiled[0]]!r} is not a "
            f"{what}, unlike the rest of its column. If this row holds units or more names, set "
            f"`skip_rows: {skipped}`, `header: false` and `columns: {as_yaml(dialect.columns)}` "
            "under `text`. Otherwise list it in `na_values`.",
            {"skip_rows": skipped, "header": False, "columns": list(dialect.columns)},
        )


def _is_only_word(cell: str | None, seen: TypeEvidence) -> bool:
    """Whether all other values of its column are numbers, or all are dates."""
    if seen.dates:
        return seen.dates > 1 and seen.dates == seen.values - 1 and cell in seen.words
    return seen.words == [cell] and seen.numbers == seen.values - 1 and seen.is_spoiled


def _witnesses(scan: _RangeScan, column: str) -> list[str]:
    """The values of a column that a message may quote."""
    facts = scan["columns"].get(column)
    if facts is None:
        return []
    examples = (facts[sort].values() for sort in ("misfits", "disputed", "units"))
    return [*facts["words"], *facts["perhaps_classes"], *itertools.chain(*examples)]


def _scan(options: ReadOptions, _: Shards | None, ranges: Ranges) -> list[_RangeScan | None]:
    # What one file rules out need not be tried on the next, which matters when they are tiny.
    misfits = defaultdict[str, dict[str, str]](dict)
    return [_scan_range(options, file_range, misfits) for file_range in ranges]


def _scan_range(
    options: ReadOptions, file_range: FileRange, misfits: dict[str, dict[str, str]]
) -> _RangeScan | None:
    dialect = file_range.data.dialect
    assert dialect is not None
    declared = options.declared(dialect.columns)
    oddities = Oddities()
    evidence = {
        name: TypeEvidence(misfits=dict(misfits[name])) for name in options.keep(dialect.columns)
    }
    totals: list[Cells] = []
    try:
        for table in read_rows(dialect, file_range.start, file_range.stop, oddities):
            totals.extend(possible_totals(table).values())
            for name, seen in evidence.items():
                seen.observe(array_of(table, name), options.options, declared.get(name))
    except InputError:
        if (file_range.start, file_range.stop) == (0, None):
            raise
        return None  # it may only have been cut inside a quoted field
    misfits |= {name: seen.misfits for name, seen in evidence.items()}
    columns = {name: vars(seen) for name, seen in evidence.items()}
    return _RangeScan(columns=columns, oddities=vars(oddities), totals=totals)


def _show_layouts(findings: Findings, files: Sequence[DataFile], request: ReadOptions) -> None:
    """One line for each set of text files that are alike."""
    alike: dict[tuple[object, ...], list[DataFile]] = {}
    for data in files:
        if data.text:
            layout = (_layout(data.dialect), data.dialect.columns) if data.dialect else ()
            alike.setdefault((data.format, data.text.encoding, *layout), []).append(data)
    for number, (first, *others) in enumerate(alike.values()):
        assert first.text is not None
        name = f"{first.uri} and {len(others):,} like it" if others else first.uri
        if first.dialect:
            _refuse_joined_ids(first.dialect, request)
        if number < _SHOWN_LAYOUTS or first.text.encoding != "utf-8":
            findings.show_guess(f"{name}: {_reading(first, request)}")
    if len(alike) > _SHOWN_LAYOUTS:
        findings.show_guess(
            f"{len(alike) - _SHOWN_LAYOUTS:,} more layouts, which are in report.json"
        )
    for_any_format = {"types", "na_values", "totals"}
    changed = request.options.model_dump(exclude_defaults=True, exclude=for_any_format)
    if request.options.types:  # which may read text as numbers or dates
        changed = {key: changed[key] for key in changed.keys() - {"decimal", "day_first"}}
    if changed and not alike:
        findings.warn(f"no file is text, so `{min(changed)}` under `text` was not used; remove it")


def show_layout(findings: Findings, dialect: Dialect, oddities: Oddities) -> None:
    """One line for a file that was read by `read_rows`, and one for what was passed over."""
    data = _describe_row(dialect, {}, dict.fromkeys(dialect.columns, "text"))
    findings.show_guess(f"{dialect.file.uri}: {_layout(dialect)}, {dialect.file.encoding}{data}")
    show_oddities(findings, {dialect.file.uri: oddities})


def show_encoding(findings: Findings, file: TextFile) -> None:
    """For a file that gets no line for its layout."""
    if file.guessed and file.encoding != "utf-8":
        findings.show_guess(f"{file.uri}: {file.encoding}")


def show_oddities(findings: Findings, files: Mapping[str, Oddities]) -> None:
    for sort, what in {COMMENTS: "comment(s)", TOTALS: "row(s) of totals"}.items():
        if holders := {uri: oddities for uri, oddities in files.items() if oddities.counts[sort]}:
            uri, first = next(iter(holders.items()))
            count = sum(oddities.counts[sort] for oddities in holders.values())
            where = uri if len(holders) == 1 else f"{uri} and {len(holders) - 1:,} more"
            line = first.examples.get(sort)
            example = f", such as {line!r}" if line else ""
            findings.show_guess(f"{where}: {count:,} {what} passed over{example}")


def _layout(dialect: Dialect) -> str:
    facts = dialect.describe()
    delimiter = facts["delimiter"]
    parts = [f"delimiter {delimiter!r}" if delimiter else "one column"]
    if dialect.file.sheet is not None:
        parts = [f"sheet {dialect.file.sheet!r}"]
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


def _refuse_joined_ids(dialect: Dialect, request: ReadOptions) -> None:
    cells = dict(zip(dialect.fields, dialect.first_row, strict=False))
    for name in sorted(set(request.ids) & set(request.only)):
        is_joined = _SEVERAL_NUMBERS.fullmatch(cells.get(name, ""))
        if is_joined and dialect.options.delimiter is None and dialect.header is None:
            raise InputError(
                f"{dialect.place(name, cells[name])}: the id {cells[name]!r} could be several "
                "fields. Set `delimiter` under `text` to spaces or to tab."
            )
