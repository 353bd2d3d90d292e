"""Many files of records as balanced tasks, with column types that are the same in all of them."""

import dataclasses
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.io.listing import expand, glob_to_regex
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.order.splits import SPLIT_NAMES
from raydata.core.store.chunks import decode_schema, encode_schema, merge_types
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, array_of, leaf_type
from raydata.formats.delimited import read_rows
from raydata.formats.files import DataFile, FileRange, ReadOptions, cut, detect, read_piece, whole
from raydata.formats.options import find_column
from raydata.formats.values import Evidence, choose_readings

TASK_BYTES = 32 << 20
#: Less text than this is scanned for its types on the spot, which is quicker than starting workers.
_SCAN_HERE_BYTES = 8 << 20
_NOT_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e)[^/]*$|\.(md|crc|py|ya?ml|html|log)$")

#: The tables of one task, each with the file that it came from.
Tables = Iterator[tuple[DataFile, pa.Table]]


def list_data(
    pattern: str, run: Ingestion, file_format: str | None = None, limit: int | None = None
) -> dict[str, list[File]]:
    """The files of each split. Without split folders, all are `train`."""
    root, files = expand(pattern)
    splits, outside = defaultdict[str, list[File]](list), list[File]()
    # "tfrecord.gz" is a suffix, and "*/*tfrecord.gz" a glob.
    glob = file_format and (file_format if "*" in file_format else f"**/*{file_format}")
    for file in files:
        folder, _, name = (path := storage.relative(file.uri, root)).partition("/")
        split = SPLIT_NAMES.get(folder.lower().removeprefix("split-")) if name else None
        if glob and not any(map(glob_to_regex(glob).fullmatch, (path, name if split else path))):
            continue
        if not glob and len(files) > 1 and _NOT_DATA.search(path):
            run.warnings.append(f"{file.uri} does not look like data, and was left out")
        elif file.size == 0:
            run.reject(file.uri, "empty: it has 0 bytes")
        else:
            (splits[split] if split else outside).append(file)
    if splits and outside:
        run.warnings.append(
            f"{len(outside):,} files lie outside the split folders and were left out, "
            f"such as {outside[0].uri}"
        )
    if not (splits or outside):
        cause = f"no file that matches file_format={file_format!r}" if glob else "only empty files"
        raise InputError(f"{pattern} has {cause}. Check the path.")
    return {split: files[:limit] for split, files in (splits or {"train": outside}).items()}


@dataclass(frozen=True)
class Work:
    """One task's pieces, which are all of one group: a split, say."""

    group: Any
    pieces: tuple[FileRange, ...]


class Reading:
    """Recognises files and settles their types. `map` then streams them through a function."""

    def __init__(
        self,
        run: Ingestion,
        groups: dict[Any, list[File]],
        wants: ReadOptions,
        task_bytes: int | None = None,
        receipts: bool = True,
    ) -> None:
        """Without `receipts`, settling the types writes nothing."""
        self._receipts = receipts
        self._run, self.wants, self._task_bytes = run, wants, task_bytes or TASK_BYTES
        self._groups, self._skipped = groups, Counter[str]()
        self.files = list(dict.fromkeys(file for files in groups.values() for file in files))
        run.will_read(self.files)
        with run.progress.stage("detect"), ThreadPoolExecutor(16) as threads:
            remote = any(not storage.is_local(file.uri) for file in self.files)
            found = (threads.map if remote else map)(lambda f: detect(f, wants), self.files)
            self.data = {data.file: data for data in found}
        self._settle_types()
        #: Each column's type in the files, once `map` has run.
        self.types: dict[str, pa.DataType] = {}

    def describe(self) -> dict[str, Any]:
        """What was detected. Files that are alike share an entry."""
        alike: dict[str, dict[str, Any]] = {}
        for data in self.data.values():
            facts = data.describe()
            alike.setdefault(repr(facts), {"first_file": data.uri, "files": 0, **facts})[
                "files"
            ] += 1
        return {"formats": list(alike.values()), "passed_over": dict(self._skipped)}

    def plan(self) -> list[Work]:
        return [
            Work(group, pieces)
            for group, files in self._groups.items()
            for pieces in self._balance([self.data[file] for file in files])
        ]

    def _balance(self, files: Sequence[DataFile]) -> Iterator[tuple[FileRange, ...]]:
        """Tasks end at files chosen by name, so that a new file disturbs only the task it joins."""
        task: list[FileRange] = []
        size = 0
        for data in files:
            cost = 4 if data.compression or data.format == "parquet" else 1
            for piece in cut(data, max(self._task_bytes // cost, 1)):
                task.append(piece)
                weight = piece.weight * cost + (64 << 10)  # opening a file costs something too
                size += weight
                draw = hash_text(storage.name(data.uri)) % self._task_bytes
                if size >= 2 * self._task_bytes or draw < 2 * weight or piece.stop is not None:
                    yield tuple(task)
                    task, size = [], 0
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
        results = self._run.map(
            stage,
            functools.partial(_read, function, self.wants),
            self._tasks(plan, key),
            **how,
            version=version,
            unit="bytes",
        )
        pieces = [piece for work in plan for piece in work.pieces]
        notes = [note for result in results for note in result["notes"]]
        self._check_joints(pieces, notes)
        self._check_types(pieces, notes)
        return [(work.group, result["value"]) for work, result in zip(plan, results, strict=True)]

    def _tasks(self, plan: list[Work], key: Any) -> list[Task]:
        wants = vars(self.wants) | {"options": self.wants.options.model_dump(mode="json")}
        return [
            Task(
                key=[key, wants, work.group, [piece.key for piece in work.pieces]],
                input=work,
                weight=sum(piece.weight for piece in work.pieces),
            )
            for work in plan
        ]

    def _settle_types(self) -> None:
        texts = [data for data in self.data.values() if data.dialect]
        if not texts:
            return
        for name in self.wants.options.types:
            find_column(name, texts[0].dialect.columns, texts[0].uri, "types")  # type: ignore[union-attr]
        plan = [Work(None, pieces) for pieces in self._balance(texts)]
        scan = functools.partial(_scan, self.wants)
        with self._run.progress.stage("scan types"):
            small = sum(data.file.size for data in texts) < _SCAN_HERE_BYTES
            results = [scan(None, work) for work in plan] if small else None
            if not (small or self._receipts):
                results = list(self._run.each(functools.partial(scan, None), plan))
        results = results or self._run.map(
            "scan types",
            scan,
            self._tasks(plan, None),
            version=1,
            unit="bytes",
            group="types",
            runner="tasks",
        )
        pieces = (piece for work in plan for piece in work.pieces)
        scans: list[tuple[FileRange, Any]] = list(
            zip(pieces, itertools.chain.from_iterable(results), strict=True)
        )
        if uncut := {piece.data.file for piece, found in scans if found is None}:
            self.data |= {file: whole(self.data[file]) for file in uncut}
            return self._settle_types()
        evidence: dict[str, Evidence] = defaultdict(Evidence)
        for _, found in scans:
            self._skipped.update(found["skipped"])
            for name, facts in found["columns"].items():
                evidence[name].add(Evidence(**facts))

        def place(column: str, value: str) -> str:
            holders = (p for p, found in scans if value in _witnesses(found["columns"].get(column)))
            return next(holders, scans[0][0]).data.place(column, value)

        dialects = [data.dialect for data in texts if data.dialect]
        declared = {
            k: v for dialect in dialects for k, v in self.wants.declared(dialect.columns).items()
        }
        options, delimiter = self.wants.options, dialects[0].delimiter
        chosen = choose_readings(evidence, declared, options, delimiter, place)
        for data, dialect in zip(texts, dialects, strict=True):
            readings = {name: chosen[name] for name in self.wants.keep(dialect.columns)}
            self.data[data.file] = dataclasses.replace(data, readings=readings)

    def _check_joints(self, pieces: list[FileRange], notes: list[dict[str, Any]]) -> None:
        end = None
        for piece, note in zip(pieces, notes, strict=True):
            first, last = note.get("joints", (None, None))
            if first is None:
                continue
            if piece.start and first != end:
                raise InputError(
                    f"{piece.data.uri}, offset {end}: bad checksum in a record's header. Copy or "
                    "write the file again. If its records hold other TFRecord files, raise "
                    "`task_bytes` above its size."
                )
            end = last

    def _check_types(self, pieces: list[FileRange], notes: list[dict[str, Any]]) -> None:
        origins: dict[str, str] = {}
        for piece, note in zip(pieces, notes, strict=True):
            for field in itertools.chain.from_iterable(map(decode_schema, note["schemas"])):
                known = self.types.get(field.name, field.type)
                merged = merge_types(known, field.type)
                leaves = {leaf_type(known), leaf_type(field.type)}
                if piece.data.format == "tfrecord" and leaves == {pa.int64(), pa.float32()}:
                    merged = None  # an error within one file, so it is one across files too
                elif merged is None and leaves <= {TEXT, pa.large_binary(), pa.int64(), pa.null()}:
                    continue  # formats differ in how they hold ids and single values
                if merged is None:
                    raise InputError(
                        f"{field.name!r} is {known} in {origins[field.name]} and {field.type} in "
                        f"{piece.data.uri}. Write it in one way, or leave it out."
                    )
                if merged != self.types.get(field.name):
                    self.types[field.name], origins[field.name] = merged, piece.data.uri


def _witnesses(facts: dict[str, Any] | None) -> list[str]:
    if facts is None:
        return []
    return [facts["not_a_number"], *facts["misfits"].values(), *facts["disputed"].values()]


def _scan(wants: ReadOptions, _: Shards | None, work: Work) -> list[dict[str, Any] | None]:
    return [_scan_piece(wants, piece) for piece in work.pieces]


def _scan_piece(wants: ReadOptions, piece: FileRange) -> dict[str, Any] | None:
    dialect = piece.data.dialect
    assert dialect is not None
    declared, skipped = wants.declared(dialect.columns), Counter[str]()
    evidence = {name: Evidence() for name in wants.keep(dialect.columns)}
    try:
        for table in read_rows(dialect, piece.start, piece.stop, skipped):
            for name, found in evidence.items():
                found.observe(array_of(table, name), wants.options, declared.get(name))
    except InputError:
        if (piece.start, piece.stop) == (0, None):
            raise
        return None  # it may only have been cut inside a quoted field
    return {"columns": {name: vars(found) for name, found in evidence.items()}, "skipped": skipped}


def _read(
    function: Callable[[Shards, Any, Tables], Any], wants: ReadOptions, shards: Shards, work: Work
) -> dict[str, Any]:
    notes: list[dict[str, Any]] = [{"schemas": []} for _ in work.pieces]

    def tables() -> Tables:
        for piece, note in zip(work.pieces, notes, strict=True):
            schema = None
            for table in read_piece(piece, wants, note):
                if table.schema != schema:
                    schema = table.schema
                    note["schemas"] = [*dict.fromkeys([*note["schemas"], encode_schema(schema)])]
                if table.num_rows:
                    yield piece.data, table

    return {"value": function(shards, work.group, tables()), "notes": notes}


def read_here(data: DataFile, wants: ReadOptions) -> Iterator[pa.Table]:
    """A whole file, in this process."""
    return read_piece(FileRange(data, 0, None, data.file.size), wants, {})
