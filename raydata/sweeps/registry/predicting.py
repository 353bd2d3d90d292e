"""A saved model over new raw files."""

import contextlib
import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import csv, parquet

from raydata.core.cluster import nodes
from raydata.core.cluster.pool import ActorPool
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.listing import glob_to_regex
from raydata.core.progress import Progress
from raydata.core.store.chunks import conform, merge_schemas
from raydata.core.store.shards import Shards
from raydata.formats.columns import is_list
from raydata.objectives.base import Job, rejected_in
from raydata.sweeps.registry.saved import SavedModel

_SUFFIXES = ("csv", "tsv", "parquet", "jsonl")


def predictions(
    saved: SavedModel, path: str, job: Job, progress: Progress | None = None
) -> Iterator[pa.Table]:
    """In the order of the input."""
    work, tickets = saved.task().plan_predictions(saved, path, job)
    actors = nodes.cluster_cpus() if job.num_actors is None else job.num_actors
    if actors:
        nodes.require_shared([path, saved.data.uri] if saved.task().needs_store else [path])
    with (progress or Progress(False)).stage("predict", len(tickets), "pieces") as advance:
        for table in ActorPool(work, actors=actors, ahead=4 * actors).map(tickets):
            job.rejected += rejected_in(table)
            advance(1)
            yield table.replace_schema_metadata()


def write_predictions(
    saved: SavedModel, path: str, out: str, num_actors: int | None, top_k: int, progress: Progress
) -> dict[str, Any]:
    if (suffix := storage.name(out).rpartition(".")[2].lower()) not in _SUFFIXES:
        raise ConfigError(f"{out} should end in .{', .'.join(_SUFFIXES)}. Rename it.")
    beneath = not storage.relative(out, path).startswith("..") and storage.is_folder(path)
    if (
        (beneath and storage.is_local(out) == storage.is_local(path))
        or out == path
        or glob_to_regex(path).fullmatch(out)
    ):
        raise ConfigError(f"{out} is among the inputs. Write the predictions somewhere else.")
    scratch = storage.join(storage.parent(out), f".raydata-scratch-{uuid.uuid4().hex}")
    job, shards = Job(scratch, saved.facts["batch_size"], num_actors, top_k), Shards(scratch)
    try:
        # Set aside first: a later piece may have a column, or a type, that the first has not.
        found = (table for table in predictions(saved, path, job, progress) if table.num_rows)
        pieces = [(shards.put_table(table), table.schema, table.num_rows) for table in found]
        if not pieces:
            raise InputError(f"{path} gave no predictions. Check that it has usable rows.")
        schema = merge_schemas(own for _, own, _ in pieces)

        def fill(stream: Any) -> None:
            _write(stream, suffix, schema, (conform(shards.table(p[0]), schema) for p in pieces))

        storage.write_stream(out, fill)
    finally:
        storage.delete_folder(scratch)
    rows = sum(piece[2] for piece in pieces)
    progress.say(f"Wrote {rows:,} predictions: {out}")
    for item in job.rejected:
        progress.say("  left out {source}: {reason}".format(**item))
    return {"rows": rows, "rejected": job.rejected}


def _write(stream: Any, suffix: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with contextlib.ExitStack() as stack:
        writer = (
            stack.enter_context(parquet.ParquetWriter(stream, schema))
            if suffix == "parquet"
            else None
        )
        for number, table in enumerate(tables):
            if writer:
                writer.write_table(table)
            elif suffix == "jsonl":
                lines = (
                    json.dumps(row, default=str, ensure_ascii=False) for row in table.to_pylist()
                )
                stream.write("".join(f"{line}\n" for line in lines).encode())
            else:
                options = csv.WriteOptions(
                    include_header=not number, delimiter=",\t"[suffix == "tsv"]
                )
                csv.write_csv(_flat(table), stream, options)


def _flat(table: pa.Table) -> pa.Table:
    """With lists as JSON text."""
    for at, field in enumerate(table.schema):
        if is_list(field.type):
            table = table.set_column(
                at, field.name, pa.array(map(json.dumps, table[at].to_pylist()))
            )
    return table
