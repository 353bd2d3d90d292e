"""A first pass over a graph's feeds: it numbers the nodes, finds faults and writes nothing."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion
from raydata.formats.arrays import read_shape
from raydata.formats.columns import TEXT
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.feeds import ENDS, Batch, Feed, Segment
from raydata.kinds.graphs.graph import NODE
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput
from raydata.kinds.graphs.numbering import Numbering
from raydata.records import edge_checks
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    keep_largest,
    warn_of_lookalikes,
    warn_of_rounding,
)
from raydata.records.vocabulary import (
    as_ids,
    distinct_ids,
    first_repeat,
    fold_ids,
    join_ids,
    merge_spellings,
    number_ids,
    whole_numbers,
)

MAX_NODES = 2**31 - 1
_TWO_TYPES = "`edges: {path: ..., type: [user, rates, item]}`"

#: The ids of a node type in order, or their number if they run from 0.
Known: TypeAlias = pa.Array | int


@dataclass
class Seen:
    """What a feed holds."""

    segments: list[Segment]
    rows: int = 0
    #: All values of `id`, and the distinct values of the ends and of text labels.
    values: dict[str, pa.Array] = field(default_factory=dict)
    mask: bool = False
    #: As in `Batch`.
    rounded: dict[str, int] = field(default_factory=dict)


def size_of(known: Known) -> int:
    return known if isinstance(known, int) else len(known)


def _look(ticket: tuple[Segment, set[str]]) -> Seen:
    """Of an end in `bounded`, whose ids must run from 0, the lowest and highest are enough."""
    (segment, bounded) = ticket
    seen = Seen([])
    found: dict[str, list[pa.Array]] = {}
    for columns, _, rounded in segment.read():
        keep_largest(seen.rounded, rounded)
        seen.rows += len(next(iter(columns.values())))
        for role, column in columns.items():
            if role == "id":
                seen.mask = getattr(column, "dtype", None) == np.bool_
                flat = column.reshape(-1) if isinstance(column, np.ndarray) else column
                values = as_ids(flat.astype(np.int64) if seen.mask else flat)
            elif role in ENDS:
                values = as_ids(column)
                if role in bounded and values.type == pa.int64() and len(values):
                    values = pa.array([values.to_numpy().min(), values.to_numpy().max()])
                values = distinct_ids([values])
            elif isinstance(column, pa.Array):
                values = distinct_ids([column.drop_null()])
            else:
                continue
            found.setdefault(role, []).append(values)
    seen.values = {role: _join(role, arrays) for role, arrays in found.items()}
    return seen


def _join(role: str, arrays: list[pa.Array]) -> pa.Array:
    return join_ids(arrays) if role == "id" else distinct_ids(arrays)


def _read_folded(segment: Segment) -> Iterator[Batch]:
    for batch in segment.read():
        for role, column in batch.columns.items():
            if isinstance(column, pa.Array):
                batch.columns[role] = fold_ids(column)
            elif column.dtype == object:
                batch.columns[role] = fold_ids(pa.array(column, TEXT))
        yield batch


def _look_at(feed: Feed, run: Ingestion, bounded: set[str], fold_case: bool) -> Seen:
    segments = feed.segments(run)
    if fold_case:
        segments = [Segment(functools.partial(_read_folded, one), one.rows) for one in segments]
    seen = Seen(segments)
    if "id" not in feed.roles and all(segment.rows is not None for segment in seen.segments):
        seen.rows = sum(segment.rows or 0 for segment in seen.segments)
        return seen
    tickets = [(segment, bounded) for segment in seen.segments]
    with run.progress.stage("check", len(tickets), "segments") as advance:
        each: Any = map if feed.in_memory else run.each
        for part in each(_look, tickets):
            keep_largest(seen.rounded, part.rounded)
            seen.rows = seen.rows + part.rows
            seen.mask = part.mask
            for role, values in part.values.items():
                seen.values[role] = _join(role, [seen.values.get(role, values[:0]), values])
            advance(1)
    return seen


class Survey:
    def __init__(
        self, graph: GraphInput, run: Ingestion, config: GraphConfig, kept: Numbering
    ) -> None:
        self.kept = kept
        self.graph = graph
        self._run = run
        self._config = config
        #: By the `id` of each feed.
        self.seen: dict[int, Seen] = {}
        given = {nodes.name: self._given_ids(nodes) for nodes in graph.nodes}
        used: dict[str, list[pa.Array]] = {name: [] for name in given}
        self.edge_counts = [self._check_edges(edges, given, used) for edges in graph.edges]
        self.known = {name: self._settle(name, given[name], used[name]) for name in given}
        for name, known in self.known.items():
            if not isinstance(known, int):
                self._check_case(known, f"the ids of {_plural(name)}")
        #: For a type whose rows are not in the order of its numbers: the row of each number.
        self.rows: dict[str, np.ndarray] = {}
        for nodes in graph.nodes:
            self._keep_numbers(nodes)
        self.node_count = sum(map(size_of, self.known.values()))
        if not sum(self.edge_counts):
            name = graph.edges[0].feeds[0].name if graph.edges else "The graph"
            raise InputError(f"{name} has no edges, so there is nothing to cut. Check the input.")
        if self.node_count > MAX_NODES:
            raise InputError(
                f"The graph has {self.node_count:,} nodes; the limit is {MAX_NODES:,}."
            )
        self.splits = {nodes.name: self._splits(nodes) for nodes in graph.nodes}

    def _keep_numbers(self, nodes: NodeInput) -> None:
        found = self.known[nodes.name]
        self.known[nodes.name] = ids = self.kept.nodes(nodes.name, found)
        if ids is found or not (nodes.feeds or nodes.count):
            return
        assert not isinstance(ids, int)
        self.rows[nodes.name] = rows = number_ids(ids, found)
        if len(gone := np.flatnonzero(rows < 0)):
            raise InputError(
                f"`keep_ids`: the store has a number for {ids[gone[0]].as_py()!r}, which is no "
                f"longer among the {_plural(nodes.name)}. Keep its row, or ingest into "
                "another folder."
            )

    def _see(self, feed: Feed, bounded: set[str] | None = None) -> Seen:
        seen = _look_at(feed, self._run, bounded or set(), bool(self._config.fold_case))
        self.seen[id(feed)] = seen
        if "y" in seen.values:
            self._check_case(seen.values["y"], f"the labels in {feed.name}")
        remedy = "give `features` as an array, whose type is kept, or set `allow_rounding`"
        for name, integer in seen.rounded.items():
            if not self._config.allow_rounding or abs(integer) > LARGEST_FLOAT32:
                warn_of_rounding(self._run.warn, integer, f"{name!r} in {feed.name}", remedy)
        return seen

    def _check_case(self, values: pa.Array, where: str) -> None:
        if self._config.fold_case is None:
            warn_of_lookalikes(self._run.warn, values, where, "set `fold_case` to true or false")

    def _given_ids(self, nodes: NodeInput) -> Known | None:
        ids = nodes.ids
        count = nodes.count
        origin = "the count of nodes"
        for feed in nodes.feeds:
            seen = self._see(feed)
            if count is None:
                count = seen.rows
                origin = feed.name
            _require_rows(feed, seen.rows, count, origin, "node")
            if "id" in feed.roles:
                ids = seen.values.get("id", pa.array([], pa.int64()))
                if (repeat := first_repeat(ids)) is not None:
                    raise InputError(f"{feed.name} has the id {repeat!r} twice. Keep one row.")
        return count if ids is None else ids

    def _check_edges(
        self, edges: EdgeInput, given: dict[str, Known | None], used: dict[str, list[pa.Array]]
    ) -> int:
        feed = edges.feeds[0]
        types = dict(zip(ENDS, edges.name[::2], strict=True))
        bounded = {end for end in ENDS if isinstance(given[types[end]], int)}
        seen = self._see(feed, bounded)
        if seen.rows:
            self._check_table(edges, seen, bool(bounded))
            for end, name in types.items():
                ids = seen.values[end]
                known = given[name]
                used[name].append(ids)
                if known is not None and (lost := _unknown(ids, known)) is not None:
                    place = _find(seen.segments, end, lost, feed.name)
                    raise _out_of_range(place, lost, name, known)
        for other in edges.feeds[1:]:
            _require_rows(other, self._see(other).rows, seen.rows, feed.name, "edge")
        return seen.rows

    def _check_table(self, edges: EdgeInput, seen: Seen, from_zero: bool) -> None:
        if (table := edges.feeds[0].table) is None:
            return
        if edges.name[0] == edges.name[2]:
            edge_checks.require_one_numbering(table, _TWO_TYPES)
        if not self.graph.typed:
            edge_checks.warn_of_merged_sides(self._run, table, seen.values, _TWO_TYPES)
        edge_checks.warn_of_size_line(self._run, table, seen.values, seen.rows)
        edge_checks.warn_of_stray_ids(self._run, table, seen.values)
        if table.first.text is None or table.first.format != "matrix_market":
            return
        remedy = "list the ids in the `path` of `nodes`"
        if from_zero:
            raise InputError(
                f"{table.first.uri} numbers its nodes from 1, and `count` or an array of nodes "
                f"numbers them from 0. Instead, {remedy}."
            )
        size = max(read_shape(table.first.text))
        linked = distinct_ids(seen.values[e] for e in ENDS)
        if len(linked) < size and not any(nodes.feeds for nodes in self.graph.nodes):
            self._run.warn(
                f"{table.first.uri} has nodes up to {size:,}, and those without edges were left "
                f"out; to keep them, {remedy}"
            )

    def _settle(self, name: str, given: Known | None, used: list[pa.Array]) -> Known:
        if given is not None and not isinstance(given, int):
            return given
        if given is None:
            ids = merge_spellings(distinct_ids(used))
        else:
            ids = distinct_ids(map(whole_numbers, used))
        highest = ids[-1].as_py() if len(ids) else -1
        if given is None:
            from_zero = highest == len(ids) - 1 and (not len(ids) or ids[0].as_py() == 0)
            return len(ids) if from_zero else ids
        counted = next(nodes.count for nodes in self.graph.nodes if nodes.name == name)
        if counted is None and len(ids) and highest < given - 1:
            self._run.warn(
                f"there are rows for {given:,} {_plural(name)}, and no edge names one past "
                f"{highest}; set `count` if that is right"
            )
        return given

    def _splits(self, nodes: NodeInput) -> dict[str, np.ndarray]:
        known = self.known[nodes.name]
        splits = dict[str, np.ndarray]()
        taken = np.zeros(size_of(known) if nodes.splits else 0, bool)
        for split, feed in nodes.splits.items():
            seen = self._see(feed)
            ids = seen.values.get("id", pa.array([], pa.int64()))
            if seen.mask:
                _require_rows(feed, len(ids), size_of(known), "the count of nodes", "node")
                numbers = np.flatnonzero(ids.to_numpy()[self.rows.get(nodes.name, slice(None))])
            elif (lost := _unknown(ids, known)) is not None:
                raise _out_of_range(feed.name, lost, nodes.name, known)
            else:
                numbers = number_ids(ids, known).astype(np.int64)
            twice = np.flatnonzero(np.bincount(numbers, minlength=len(taken)) + taken > 1)
            if len(twice):
                node = int(twice[0]) if isinstance(known, int) else known[twice[0]].as_py()
                raise InputError(
                    f"{feed.name}: the node {node!r} is in the splits twice. Keep it in one, once."
                )
            taken[numbers] = True
            splits[split] = numbers
        return splits


def _plural(name: str) -> str:
    return "nodes" if name == NODE else f"{name!r} nodes"


def _unknown(ids: pa.Array, known: Known) -> Any:
    lost = np.flatnonzero(number_ids(ids, known) < 0)
    return ids[lost[0]].as_py() if len(lost) else None


def _find(segments: list[Segment], role: str, value: Any, otherwise: str) -> str:
    for segment in segments:
        for batch in segment.read():
            if (number_ids(as_ids(batch.columns[role]), as_ids(pa.array([value]))) == 0).any():
                return batch.place(role, value)
    return otherwise


def _out_of_range(place: str, value: Any, name: str, known: Known) -> InputError:
    if not isinstance(known, int):
        return InputError(
            f"{place}: the id {value!r} is not among the {len(known):,} {_plural(name)}. "
            "Add the node, or fix the id."
        )
    return InputError(
        f"{place}: the id {value!r} is out of range: `count`, or the rows of the features, give "
        f"{known:,} {_plural(name)}, with ids from 0 to {known - 1}. Fix the id or the features; "
        "for other ids, list them in the `path` of `nodes`."
    )


def _require_rows(feed: Feed, rows: int, wanted: int, origin: str, what: str) -> None:
    if rows != wanted:
        raise InputError(
            f"{feed.name} has {rows:,} rows, and {origin} gives {wanted:,}. "
            f"Give one row for each {what}."
        )
