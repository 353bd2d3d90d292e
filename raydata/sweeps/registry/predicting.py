"""A saved model over new raw files or rows, and the files that its predictions are written to."""

import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from raydata.core.cluster import handover, nodes, runtime
from raydata.core.cluster.pool import ActorPool
from raydata.core.config.base import is_dataset
from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Progress
from raydata.core.io import roots, storage
from raydata.core.io.inputs import glob_to_regex
from raydata.core.store.chunks import conform, merge_schemas
from raydata.core.store.folder import as_table, save_frame
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, array_of, is_list, lengths_of, narrow_ids
from raydata.records.vocabulary import ids_from
from raydata.tasks.jobs import Job, Predictions, TrainedModel
from raydata.tasks.requests import is_untyped

_SUFFIXES = ("csv", "tsv", "parquet", "jsonl")
_TEXT_TYPES = (TEXT, pa.string(), pa.large_binary(), pa.binary())
#: Spreadsheets may pass over spaces, and some take the full-width signs for the plain ones.
_FORMULA = r"^[\s\pZ\pC]*[-+=@\x{ff0d}\x{ff0b}\x{ff1d}\x{ff20}]"
#: In any locale. It includes a sign alone, which often stands for a missing number.
_SIGNED_NUMBER = r"^ *[-+]([\d.,' ]*|[\d.,]+([eE][-+]?\d+|%)|(?i:inf|infinity|nan))$"
#: Without a leading zero, which marks a code, and with no more digits before the point than fit.
_DECIMAL = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,2})?$"


def _type_of(values: pa.Array) -> pa.DataType:
    if not len(values):
        return pa.null()
    if narrow_ids(values).type == pa.int64():
        return pa.int64()
    return values.type if pc.match_substring_regex(values, _DECIMAL).false_count else pa.float64()


def typed_cell(cell: str | None) -> str | int | float | None:
    """What a cell is if there are no other rows to go by."""
    if cell is None:
        return None
    if re.fullmatch(r"0|-?[1-9]\d{0,18}", cell, re.ASCII):
        return int(cell)
    return float(cell) if re.fullmatch(_DECIMAL, cell, re.ASCII) else cell


class PassedThrough:
    """The types of the columns that predictions take over from a CSV file.

    They are read as text. Only once all rows are known can it be said whether they are numbers.
    A table's own rules would not do: they make null of `NA` and numbers of `$5` and `1,5`, and
    refuse a column with a typo, while these cells must come back as they were written.
    """

    def __init__(self) -> None:
        self._types: dict[str, set[pa.DataType]] = {}
        #: Columns that have an integer which a float would round.
        self._long: set[str] = set()

    def note(self, table: pa.Table) -> None:
        for field in filter(is_untyped, table.schema):
            values = _present(array_of(table, field.name)).drop_null()
            self._types.setdefault(field.name, set()).add(_type_of(values))
            if pc.match_substring_regex(values, r"^-?\d{16}").true_count:
                self._long.add(field.name)

    def _numbers(self) -> Iterable[tuple[str, pa.DataType]]:
        for name, seen in self._types.items():
            types = seen - {pa.null()}
            if types == {pa.int64()}:
                yield name, pa.int64()
            elif types - {pa.int64()} == {pa.float64()} and name not in self._long:
                yield name, pa.float64()

    def typed(self, table: pa.Table) -> pa.Table:
        """One of the tables that were noted, with numbers where all of them have numbers."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, kind in self._numbers():
            if name in columns and is_untyped(table.schema.field(name)):
                columns[name] = _present(array_of(table, name)).cast(kind)
        return pa.table(columns)


def _present(values: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(values, ""), None, values)


def predictions(
    saved: TrainedModel, path: str | None, job: Job, progress: Progress | None = None
) -> Iterator[pa.Table]:
    """In the order of the input. Without a `path`, the embeddings of all nodes."""
    objective = saved.objective()
    if job.embeddings:
        work, tickets = objective.plan_embeddings(saved, path, job)
        job.ranks_nothing("a vector for each node")
    elif path is None:
        raise ConfigError(
            "There is nothing to predict for. Give an input, or ask for `embeddings`."
        )
    else:
        work, tickets = objective.plan_predictions(saved, path, job)
    read = [path, saved.data.uri] if objective.needs_store else [path]
    pool = _pool(work, job.num_actors, [place for place in read if place])
    warned: dict[str, str] = {}
    outputs = [column.name for column in objective.lead.answer_columns()]
    rows_before = 0
    with (progress or Progress(False)).stage("predict", len(tickets), "blocks") as advance:
        for result in pool.map(tickets):
            predicted = result if isinstance(result, Predictions) else Predictions(result)
            _require_finite(predicted.table, outputs, path or saved.data.uri, rows_before)
            rows_before += predicted.table.num_rows
            job.findings.rejected += predicted.rejected
            warned = predicted.warnings | warned
            advance(1)
            yield predicted.table
    for warning in warned.values():
        job.findings.warn(warning)


def _pool(work: handover.Work, num_actors: int | None, shared: list[str]) -> handover.OrderedMap:
    def on_ray(work: handover.Work) -> ActorPool:
        cpus = nodes.cluster_cpus()
        nodes.require_shared(shared)
        actors = num_actors or cpus
        return ActorPool(work, actors=actors, ahead=4 * actors)

    if num_actors == 0:
        return ActorPool(work, actors=0, ahead=0)
    return handover.without_waiting(work, on_ray)


def _require_finite(table: pa.Table, outputs: list[str], path: str, rows_before: int) -> None:
    """Scores of NaN have no highest, and would give the first class."""
    for name in filter(table.column_names.__contains__, outputs):
        values = array_of(table, name)
        rows = np.arange(len(values))
        while is_list(values.type):
            rows = rows.repeat(lengths_of(values))
            values = values.flatten()
        if not pa.types.is_floating(values.type):
            continue
        place = pc.index(pc.is_finite(values), False).as_py()
        if place >= 0:
            raise InputError(
                f"{path}: the model gives {values[place]} as the `{name}` in row "
                f"{rows_before + rows[place] + 1} of the predictions. Check that row's input for "
                "numbers that are missing, or far larger than those in training."
            )


def in_memory(saved: TrainedModel, inputs: Any, **options: Any) -> tuple[pa.Table, Job]:
    """In this process, for a path, rows, or a column of ids. `options` are those of a `Job`."""
    with roots.scratch_folder() as scratch:
        job = Job(scratch, saved.facts["batch_size"], num_actors=0, **options)
        if inputs is None:
            tables = list(predictions(saved, None, job))
        elif isinstance(inputs, str | os.PathLike):
            tables = list(predictions(saved, storage.absolute(inputs), job))
        else:
            tables = _of_rows(saved, inputs, job)
    passed = PassedThrough()
    for table in tables:
        passed.note(table)
    return pa.concat_tables(map(passed.typed, tables), promote_options="permissive"), job


def save_rows(rows: Any, job: Job) -> str:
    """Returns the path of a file that has them."""
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
        raise InputError("A list is taken for ids. Give records as `pandas.DataFrame(records)`.")
    is_column = isinstance(rows, list | tuple | pa.Array | pa.ChunkedArray)
    if is_column or getattr(rows, "ndim", None) == 1:
        rows = {"id": ids_from(rows)}
    rows = dict(rows) if isinstance(rows, Mapping) else rows
    # Other nodes may not see the scratch folder, so a Ray dataset is collected here.
    return save_frame(
        storage.join(job.scratch, "rows"), as_table(rows) if is_dataset(rows) else rows
    )


def _of_rows(saved: TrainedModel, rows: Any, job: Job) -> list[pa.Table]:
    path = save_rows(rows, job)
    try:
        tables = list(predictions(saved, path, job))
    except InputError as error:
        raise InputError(str(error).replace(path, "The input")) from error
    for item in job.findings.rejected:
        item["source"] = item["source"].replace(path, "the input")
    return tables


def _check_output(out: str, path: str | None) -> str:
    """Returns its suffix."""
    suffix = storage.name(out).rpartition(".")[2].lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{out} should end in .{', .'.join(_SUFFIXES)}. Rename it.")
    if path is not None and _is_among(out, path):
        raise ConfigError(f"{out} is among the inputs. Write the predictions somewhere else.")
    runtime.require_lasting(out, "--out")
    return suffix


def _is_among(out: str, path: str) -> bool:
    beneath = (
        storage.is_local(out) == storage.is_local(path)
        and not storage.relative(out, path).startswith("..")
        and storage.is_folder(path)
    )
    return beneath or out == path or glob_to_regex(path).fullmatch(out) is not None


def write_predictions(
    saved: TrainedModel,
    path: str | None,
    out: str,
    num_actors: int | None,
    progress: Progress,
    **options: Any,
) -> dict[str, Any]:
    """`options` are those of a `Job`."""
    suffix = _check_output(out, path)
    scratch = storage.join(storage.parent(out), f".raydata-scratch-{uuid.uuid4().hex}")
    job = Job(scratch, saved.facts["batch_size"], num_actors, **options)
    shards = Shards(scratch)
    try:
        # Set aside first: a later table may have a column, or a type, that the first has not.
        written = []
        empty = []
        passed = PassedThrough()
        rows = 0
        for table in predictions(saved, path, job, progress):
            if table.num_rows:
                written.append(shards.put_table(table))
                empty.append(table.schema.empty_table())
                passed.note(table)
                rows += table.num_rows
        if not rows:
            raise InputError(f"{path} gave no predictions. Check that it has usable rows.")
        # CSV has no types, so there a column stays as it was written.
        typed = passed.typed if suffix in ("parquet", "jsonl") else lambda table: table
        schema = merge_schemas([typed(table).schema for table in empty])

        def fill(stream: BinaryIO) -> None:
            tables = (conform(typed(shards.table(shard)), schema) for shard in written)
            _write(stream, suffix, schema, tables)

        storage.write_stream(out, fill)
    finally:
        storage.delete_folder(scratch)
    progress.say(f"Wrote {rows:,} predictions: {out}")
    for item in job.findings.rejected:
        progress.say("  left out {source}: {reason}".format(**item))
    for warning in job.findings.warnings:
        warnings.warn(warning, stacklevel=3)
    return {"rows": rows, "rejected": job.findings.rejected}


def _write(stream: BinaryIO, suffix: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    if suffix == "parquet":
        with parquet.ParquetWriter(stream, schema) as writer:
            for table in tables:
                writer.write_table(table)
    elif suffix == "jsonl":
        for table in tables:
            lines = (json.dumps(row, default=str, ensure_ascii=False) for row in table.to_pylist())
            stream.write("".join(f"{line}\n" for line in lines).encode())
    else:
        delimiter = "\t" if suffix == "tsv" else ","
        for number, table in enumerate(tables):
            options = csv.WriteOptions(include_header=number == 0, delimiter=delimiter)
            csv.write_csv(_for_spreadsheets(table), stream, options)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """With lists as JSON text, and no cell or name that a spreadsheet would run."""
    columns = []
    for column in table.columns:
        if is_list(column.type):
            columns.append(pa.array(map(json.dumps, column.to_pylist())))
        elif column.type in _TEXT_TYPES:
            columns.append(_without_formulas(column.cast(TEXT)))
        else:
            columns.append(column)
    names = _without_formulas(pa.array(table.column_names, TEXT))
    return pa.table(columns, names=names.to_pylist())


def _without_formulas(texts: pa.Array) -> pa.Array:
    """An apostrophe marks a cell as text. Quotes do not, as they are gone once it is read."""
    marked = pc.replace_substring_regex(texts, _FORMULA, r"'\0", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(texts, _SIGNED_NUMBER), texts, marked)
