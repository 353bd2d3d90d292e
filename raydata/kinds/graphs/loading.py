"""From surveyed feeds to a stored graph."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.hashing import digest
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.graphs.feeds import ENDS, Feed, Segment
from raydata.kinds.graphs.graph import Chunks, Rows, RowsWriter, put_rows, row_count
from raydata.kinds.graphs.inputs import EdgeInput, NodeInput
from raydata.kinds.graphs.partition.adjacency import AdjacencyBuilder
from raydata.kinds.graphs.survey import Survey, size_of
from raydata.records.vocabulary import as_ids, number_ids

ARRAYS = ("x", "y", "time", "weight")


@dataclass(frozen=True)
class _Job:
    segment: Segment
    #: For each end, a shard of its type's ids, or their number if they run from 0.
    ends: list[Shard | int]
    classes: list[str]
    chunk_edges: int


def _write(shards: Shards, job: _Job) -> dict[str, Chunks]:
    writers = {"ends": RowsWriter(shards, job.chunk_edges)}
    known = [e if isinstance(e, int) else shards.table(e)["id"].chunk(0) for e in job.ends]
    for columns, _, _ in job.segment.read():
        if known:
            ends = np.empty((len(columns["source"]), 2), np.int32)
            for side, end in enumerate(ENDS):
                ends[:, side] = number_ids(as_ids(columns[end]), known[side])
            writers["ends"].add(ends)
        for role in columns.keys() & {*ARRAYS, "split"}:
            column = columns[role]
            if isinstance(column, pa.Array):
                numbers = pc.index_in(column, pa.array(job.classes, column.type))
                column = numbers.fill_null(-1).cast(pa.int64()).to_numpy()
            writers.setdefault(role, RowsWriter(shards)).add(column)
    return {role: writer.finish() for role, writer in sorted(writers.items())}


def _flip(shards: Shards, chunk: Any) -> Chunks:
    ends = Rows(shards, [chunk]).chunk(0)
    return put_rows(shards, [ends[:, ::-1]], max_rows=len(ends))


class Loading:
    def __init__(self, survey: Survey, run: Ingestion, chunk_edges: int) -> None:
        self._survey = survey
        self._run = run
        self._chunk_edges = chunk_edges
        self._ids: dict[str, Shard | int] = {
            name: ids if isinstance(ids, int) else run.shards.put_table(pa.table({"id": ids}))
            for name, ids in survey.known.items()
        }

    def nodes(self, given: NodeInput) -> dict[str, Any]:
        ids = self._ids[given.name]
        count = size_of(self._survey.known[given.name])
        nodes: dict[str, Any] = {
            "name": given.name,
            "count": count,
            "ids": None if isinstance(ids, int) else ids,
        }
        for feed in given.feeds:
            nodes |= self._arrays(feed, [], given.name)
        if (order := self._survey.rows.get(given.name)) is not None:
            for key in nodes.keys() & {*ARRAYS, "split"}:
                rows = Rows(self._run.shards, nodes[key])
                blocks = map(rows.take, np.split(order, rows.starts[1:-1]))
                nodes[key] = put_rows(self._run.shards, blocks)
        return nodes

    def edges(self, given: EdgeInput) -> list[dict[str, Any]]:
        """The edge type, and after it the type of its mirrors if they make one."""
        source, relation, target = given.name
        edges = self._arrays(given.feeds[0], [self._ids[source], self._ids[target]], relation)
        for feed in given.feeds[1:]:
            edges |= self._arrays(feed, [], relation)
        edges.setdefault("ends", put_rows(self._run.shards, [np.zeros((0, 2), np.int32)]))
        # Seed edges are drawn from those that were given, which come first.
        edges |= {"name": list(given.name), "given": row_count(edges["ends"])}
        within = source == target
        plain = not edges.keys() & set(ARRAYS)
        found = [edges]
        if given.coalesce or (given.add_reverse and within and plain):
            nodes = size_of(self._survey.known[source])
            with self._run.progress.stage("coalesce"), self._run.scratch() as folder:
                builder = AdjacencyBuilder(self._run, folder, self._chunk_edges)
                edges["ends"] = builder.coalesce(edges["ends"], nodes, given.add_reverse)
            edges["given"] = row_count(edges["ends"])
        elif given.add_reverse:
            flipped = self._run.each(functools.partial(_flip, self._run.shards), edges["ends"])
            mirrors = edges | {"ends": [chunk for chunks in flipped for chunk in chunks]}
            if within:
                edges |= {k: edges[k] + mirrors[k] for k in ("ends", *ARRAYS) if k in edges}
            else:
                found.append(mirrors | {"name": [target, f"rev_{relation}", source]})
        return [one | {"count": row_count(one["ends"])} for one in found]

    def _arrays(self, feed: Feed, ends: list[Shard | int], owner: str) -> dict[str, Any]:
        if feed.roles == ("id",):
            return {}
        seen = self._survey.seen[id(feed)]
        classes = seen.values["y"].to_pylist() if "y" in seen.values else []
        classes = self._survey.kept.classes(owner, classes)
        key = digest(feed.key, ends, classes, self._chunk_edges, len(seen.segments))
        tasks = [
            Task([key, number], _Job(segment, ends, classes, self._chunk_edges))
            for number, segment in enumerate(seen.segments)
        ]
        runner: Any = "here" if feed.in_memory else "tasks"
        arrays: dict[str, Any] = {}
        for result in self._run.map(
            "read", _write, tasks, version=2, unit="segments", runner=runner
        ):
            for role, chunks in result.items():
                if chunks:
                    arrays[role] = arrays.get(role, []) + chunks
        for chunks in arrays.values():
            if len(shapes := {tuple(chunk["shape"][1:]) for chunk in chunks}) > 1:
                raise InputError(f"The rows of {feed.name} have the shapes {shapes}. Use one.")
        return arrays | ({"classes": classes} if classes else {})
