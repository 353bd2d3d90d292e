"""Many files of records as balanced tasks, with column types that are the same in all of them."""

import dataclasses
import functools
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from raydata.core.errors import InputError
from raydata.core.io import roots, storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.store.chunks import decode_schema, encode_schema, merge_types
from raydata.core.store.ingestion import Ingestion, Runner, Task
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, array_of, leaf_type
from raydata.formats.delimited import BLANK, COMMENTS, HEADERS, Oddities, read_rows
from raydata.formats.files import DataFile, FileRange, columns_of, cut, detect, read_range, whole
from raydata.formats.options import ColumnType, ReadOptions, find_column
from raydata.formats.summary import show_layouts, warn_of_oddities
from raydata.formats.text import EncodingError
from raydata.formats.values import TypeEvidence, choose_readings

#: Part of the key of all work that reads files. Raise it when a file comes to give other rows.
READING_VERSION = 2
_LAYOUTS_VERSION = 2
TASK_BYTES = 32 << 20
#: Less text than this is scanned for its types on the spot, which is quicker than starting workers.
_SCAN_HERE_BYTES = 8 << 20

#: The tables of one task, each with the file that it came from.
Tables = Iterator[tuple[DataFile, pa.Table]]


@dataclass(frozen=True)
class Work:
    """One task's ranges, which are all of one group: a split, say."""

    group: Any
    ranges: tuple[FileRange, ...]


class Reading:
    """Recognises files and settles their types. `map` then streams them through a function."""

    def __init__(
        self,
        run: Ingestion,
        groups: dict[Any, list[File]],
        request: ReadOptions,
        task_bytes: int | None = None,
        receipts: bool = True,
        apart: bool = False,
    ) -> None:
        """Without `receipts`, settling the types writes nothing.

        With `apart`, no two files share any work, so a new file leaves all of the others unopened.
        """
        self._receipts = receipts
        self._apart = apart
        self._run = run
        self.request = request
        self._task_bytes = task_bytes or TASK_BYTES
        self._groups = groups
        self._thorough = False
        self._recording = threading.Lock()
        self.files = list(dict.fromkeys(file for files in groups.values() for file in files))
        run.will_read(self.files)
        self.data: dict[File, DataFile] = {}
        self._oddities: dict[str, Oddities] = {}
        self._recognise()
        #: Each column's type in the files, once `map` has run.
        self.types: dict[str, pa.DataType] = {}

    def _recognise(self) -> None:
        recognise = self._recall if self._apart else self._detect
        with self._run.progress.stage("detect"), roots.thread_pool(16) as threads:
            remote = any(not storage.is_local(file.uri) for file in self.files)
            found = threads.map(recognise, self.files) if remote else map(recognise, self.files)
            self.data = {data.file: data for data in found}
        try:
            self._settle_types()
        except EncodingError as error:
            return self._look_further(error)
        show_layouts(self._run, list(self.data.values()), self.request)
        warn_of_oddities(self._run, self._oddities, self.request.options.comment)

    def _detect(self, file: File) -> DataFile:
        return detect(file, self.request, self._thorough)

    def _recall(self, file: File) -> DataFile:
        key = [READING_VERSION, self._request_key(), file, self._thorough]
        found = self._run.result("layouts", key, version=_LAYOUTS_VERSION)
        if found is None:
            found = _layouts().dump_python(
                dataclasses.replace(self._detect(file), file=File(*file)),
                mode="json",
                exclude_unset=True,
            )
        with self._recording:
            self._run.remember("layouts", key, lambda: found, version=_LAYOUTS_VERSION)
        return dataclasses.replace(_layouts().validate_python(found), file=file)

    def _request_key(self) -> dict[str, Any]:
        options = self.request.options.model_dump(mode="json")
        return dataclasses.asdict(self.request) | {"options": options}

    def _look_further(self, error: EncodingError) -> None:
        """A file that starts in ASCII was taken for UTF-8, and may show its encoding later."""
        if self._thorough or self.request.options.encoding:
            raise error
        self._thorough = True
        self._recognise()

    def describe(self) -> dict[str, Any]:
        """What was detected. Files that are alike have one entry."""
        alike: dict[str, dict[str, Any]] = {}
        for data in self.data.values():
            facts = data.describe()
            entry = alike.setdefault(repr(facts), {"first_file": data.uri, "files": 0, **facts})
            entry["files"] += 1
        counts = sum((found.counts for found in self._oddities.values()), Counter[str]())
        passed_over = {
            "blank and comment rows": counts[BLANK] + counts[COMMENTS],
            "repeated headers": counts[HEADERS],
        }
        return {"formats": list(alike.values()), "passed_over": dict(+Counter(passed_over))}

    def unread_columns(self) -> list[str]:
        """Columns that were not asked for. Of formats without a header, one file is looked at."""
        if not (self.request.only or self.request.without):
            return []
        samples = {(d.format, d.dialect and d.dialect.columns): d for d in self.data.values()}
        unread: list[str] = []
        for data in samples.values():
            names = columns_of(data)
            known = {*self.request.keep(names), *data.index_columns}
            unread += [name for name in names if name not in known]
        return list(dict.fromkeys(unread))

    def plan(self) -> list[Work]:
        return [
            Work(group, ranges)
            for group, files in self._groups.items()
            for ranges in self._balance([self.data[file] for file in files])
        ]

    def _balance(self, files: Sequence[DataFile]) -> Iterator[tuple[FileRange, ...]]:
        """Tasks end at files chosen by name, so that a new file disturbs only the task it joins."""
        task: list[FileRange] = []
        size = 0
        for data in files:
            cost = 4 if data.compression or data.format == "parquet" else 1
            for part in cut(data, max(self._task_bytes // cost, 1)):
                task.append(part)
                weight = part.weight * cost + (64 << 10)  # opening a file costs something too
                size += weight
                draw = hash_text(storage.name(data.uri)) % self._task_bytes
                full = size >= 2 * self._task_bytes or draw < 2 * weight or part.stop is not None
                if full or self._apart:
                    yield tuple(task)
                    task = []
                    size = 0
        if task:
            yield tuple(task)

    def map(
        self,
        stage: str,
        function: Callable[[Shards, Any, Tables], Any],
        key: Any,
        *,
        version: int = 1,
        **how: Any,
    ) -> list[tuple[Any, Any]]:
        """`function(shards, group, tables)` for each task. `key` covers what shapes its result."""
        plan = self.plan()
        read = functools.partial(_read, function, self.request)
        tasks = self._tasks(plan, key)
        try:
            results = self._run.map(stage, read, tasks, **how, version=version, unit="bytes")
        except EncodingError as error:
            self._look_further(error)
            return Reading.map(self, stage, function, key, version=version, **how)
        ranges = [part for work in plan for part in work.ranges]
        findings = [finding for result in results for finding in result["findings"]]
        histories = defaultdict[str, Oddities](Oddities)
        for part, finding in zip(ranges, findings, strict=True):
            if "oddities" in finding:
                histories[part.data.uri].update(**finding["oddities"])
        warn_of_oddities(self._run, histories, self.request.options.comment)
        self._check_joints(ranges, findings)
        self._check_types(ranges, findings)
        return [(work.group, result["value"]) for work, result in zip(plan, results, strict=True)]

    def _tasks(self, plan: list[Work], key: Any) -> list[Task]:
        request = self._request_key()
        return [
            Task(
                key=[READING_VERSION, key, request, work.group, [part.key for part in work.ranges]],
                input=work,
                weight=sum(part.weight for part in work.ranges),
                files=[part.data.uri for part in work.ranges],
            )
            for work in plan
        ]

    def _scan(self, texts: list[DataFile]) -> list[tuple[FileRange, Any]]:
        plan = [Work(None, ranges) for ranges in self._balance(texts)]
        scan = functools.partial(_scan, self.request)
        small = sum(data.file.size for data in texts) < _SCAN_HERE_BYTES
        if self._receipts and (self._apart or not small):
            tasks = self._tasks(plan, None)
            runner: Runner = "here" if small else "tasks"
            results = self._run.map(
                "scan types", scan, tasks, version=1, unit="bytes", group="types", runner=runner
            )
        else:
            each: Any = map if small else self._run.each
            with self._run.progress.stage("scan types"):
                results = list(each(functools.partial(scan, None), plan))
        ranges = (part for work in plan for part in work.ranges)
        return list(zip(ranges, itertools.chain.from_iterable(results), strict=True))

    def _settle_types(self) -> None:
        texts = [data for data in self.data.values() if data.dialect]
        dialects = [data.dialect for data in texts if data.dialect]
        if not texts:
            return
        for name in self.request.options.types:
            find_column(name, dialects[0].columns, texts[0].uri, "types")
        scans = self._scan(texts)
        if uncut := {part.data.file for part, found in scans if found is None}:
            self.data |= {file: whole(self.data[file]) for file in uncut}
            return self._settle_types()
        self._oddities = {dialect.file.uri: Oddities.above_data(dialect) for dialect in dialects}
        evidence: dict[str, TypeEvidence] = defaultdict(TypeEvidence)
        for part, found in scans:
            self._oddities[part.data.uri].update(**found["oddities"])
            for name, facts in found["columns"].items():
                evidence[name].add(TypeEvidence(**facts))

        def place(column: str, value: str) -> str:
            holders = (p for p, found in scans if value in _witnesses(found["columns"].get(column)))
            return next(holders, scans[0][0]).data.place(column, value)

        declared: dict[str, ColumnType] = {}
        for columns in dict.fromkeys(dialect.columns for dialect in dialects):
            declared |= self.request.declared(columns)
        options = self.request.options
        delimiter = dialects[0].delimiter
        chosen = choose_readings(evidence, declared, options, delimiter, place)
        for data, dialect in zip(texts, dialects, strict=True):
            readings = {name: chosen[name] for name in self.request.keep(dialect.columns)}
            self.data[data.file] = dataclasses.replace(data, readings=readings)

    def _check_joints(self, ranges: list[FileRange], findings: list[dict[str, Any]]) -> None:
        end = None
        for part, finding in zip(ranges, findings, strict=True):
            first, last = finding.get("joints", (None, None))
            if first is None:
                continue
            if part.start and first != end:
                raise InputError(
                    f"{part.data.uri}, offset {end}: bad checksum in a record's header. Copy or "
                    "write the file again. If its records hold other TFRecord files, raise "
                    "`task_bytes` above its size."
                )
            end = last

    def _check_types(self, ranges: list[FileRange], findings: list[dict[str, Any]]) -> None:
        origins: dict[str, str] = {}
        checked = set[str]()
        for part, finding in zip(ranges, findings, strict=True):
            schemas = [schema for schema in finding["schemas"] if schema not in checked]
            checked.update(schemas)
            for field in itertools.chain.from_iterable(map(decode_schema, schemas)):
                known = self.types.get(field.name, field.type)
                merged = merge_types(known, field.type)
                leaves = {leaf_type(known), leaf_type(field.type)}
                if part.data.format == "tfrecord" and leaves == {pa.int64(), pa.float32()}:
                    merged = None  # an error within one file, so it is one across files too
                elif merged is None and leaves <= {TEXT, pa.large_binary(), pa.int64(), pa.null()}:
                    continue  # formats differ in how they hold ids and single values
                if merged is None:
                    raise InputError(
                        f"{field.name!r} is {known} in {origins[field.name]} and {field.type} in "
                        f"{part.data.uri}. Write it in one way, or leave it out."
                    )
                if merged != self.types.get(field.name):
                    self.types[field.name] = merged
                    origins[field.name] = part.data.uri


@functools.cache
def _layouts() -> TypeAdapter[DataFile]:
    """Turns what was recognised into JSON and back."""
    return TypeAdapter(DataFile)


def _witnesses(facts: dict[str, Any] | None) -> list[str]:
    if facts is None:
        return []
    return [facts["not_a_number"], *facts["misfits"].values(), *facts["disputed"].values()]


def _scan(request: ReadOptions, _: Shards | None, work: Work) -> list[dict[str, Any] | None]:
    # What one file rules out need not be tried on the next, which matters when they are tiny.
    misfits = defaultdict[str, dict[str, str]](dict)
    return [_scan_range(request, part, misfits) for part in work.ranges]


def _scan_range(
    request: ReadOptions, part: FileRange, misfits: dict[str, dict[str, str]]
) -> dict[str, Any] | None:
    dialect = part.data.dialect
    assert dialect is not None
    declared = request.declared(dialect.columns)
    oddities = Oddities()
    evidence = {
        name: TypeEvidence(misfits=dict(misfits[name])) for name in request.keep(dialect.columns)
    }
    try:
        for table in read_rows(dialect, part.start, part.stop, oddities):
            for name, found in evidence.items():
                found.observe(array_of(table, name), request.options, declared.get(name))
    except InputError as error:
        if isinstance(error, EncodingError) or (part.start, part.stop) == (0, None):
            raise
        return None  # it may only have been cut inside a quoted field
    misfits |= {name: found.misfits for name, found in evidence.items()}
    columns = {name: vars(found) for name, found in evidence.items()}
    return {"columns": columns, "oddities": vars(oddities)}


def _read(
    function: Callable[[Shards, Any, Tables], Any], request: ReadOptions, shards: Shards, work: Work
) -> dict[str, Any]:
    findings: list[Any] = [{"schemas": []} for _ in work.ranges]

    def tables() -> Tables:
        for part, finding in zip(work.ranges, findings, strict=True):
            schema = None
            for table in read_range(part, request, finding):
                if table.schema != schema:
                    schema = table.schema
                    finding["schemas"] = [
                        *dict.fromkeys([*finding["schemas"], encode_schema(schema)])
                    ]
                if table.num_rows:
                    yield part.data, table

    return {"value": function(shards, work.group, tables()), "findings": findings}
