"""A first pass over a graph's feeds: it numbers the nodes, finds faults and writes nothing."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.store.ingestion import Ingestion
from raydata.formats.ids import as_ids, distinct_ids, first_repeat, join_ids, number_ids
from raydata.graphs.feeds import ENDS, Feed, Piece
from raydata.graphs.graph import NODE
from raydata.graphs.inputs import EdgeInput, GraphInput, NodeInput

MAX_NODES = 2**31 - 1

#: The ids of a node type in order, or their number if they run from 0.
Known: TypeAlias = pa.Array | int


@dataclass
class Seen:
    """What a feed holds."""

    pieces: list[Piece]
    rows: int = 0
    #: All values of `id`, and the distinct values of the ends and of text labels.
    values: dict[str, pa.Array] = field(default_factory=dict)
    mask: bool = False


def size_of(known: Known) -> int:
    return known if isinstance(known, int) else len(known)


def _look(ticket: tuple[Piece, set[str]]) -> Seen:
    """Of an end in `bounded`, whose ids must run from 0, the lowest and highest are enough."""
    (piece, bounded), seen = ticket, Seen([])
    found: dict[str, list[pa.Array]] = {}
    for columns, _ in piece.read():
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


def look_at(feed: Feed, run: Ingestion, bounded: set[str] | None = None) -> Seen:
    seen = Seen(feed.pieces(run))
    if "id" not in feed.roles and all(piece.rows is not None for piece in seen.pieces):
        seen.rows = sum(piece.rows or 0 for piece in seen.pieces)
        return seen
    tickets = [(piece, bounded or set()) for piece in seen.pieces]
    with run.progress.stage("check", len(tickets), "pieces") as advance:
        for part in (map if feed.in_memory else run.each)(_look, tickets):
            seen.rows, seen.mask = seen.rows + part.rows, part.mask
            for role, values in part.values.items():
                seen.values[role] = _join(role, [seen.values.get(role, values[:0]), values])
            advance(1)
    return seen


class Survey:
    def __init__(self, graph: GraphInput, run: Ingestion) -> None:
        self.graph, self._run = graph, run
        #: By the `id` of each feed.
        self.seen: dict[int, Seen] = {}
        given = {nodes.name: self._given_ids(nodes) for nodes in graph.nodes}
        used: dict[str, list[pa.Array]] = {name: [] for name in given}
        self.edge_counts = [self._check_edges(edges, given, used) for edges in graph.edges]
        self.known = {name: self._settle(name, given[name], used[name]) for name in given}
        self.node_count = sum(map(size_of, self.known.values()))
        if not sum(self.edge_counts):
            name = graph.edges[0].feeds[0].name if graph.edges else "The graph"
            raise InputError(f"{name} has no edges, so there is nothing to cut. Check the input.")
        if self.node_count > MAX_NODES:
            raise InputError(
                f"The graph has {self.node_count:,} nodes; the limit is {MAX_NODES:,}."
            )
        self.splits = {nodes.name: self._splits(nodes) for nodes in graph.nodes}

    def _see(self, feed: Feed, bounded: set[str] | None = None) -> Seen:
        self.seen[id(feed)] = look_at(feed, self._run, bounded)
        return self.seen[id(feed)]

    def _given_ids(self, nodes: NodeInput) -> Known | None:
        ids, count, origin = nodes.ids, nodes.count, "the count of nodes"
        for feed in nodes.feeds:
            seen = self._see(feed)
            if count is None:
                count, origin = seen.rows, feed.name
            _require_rows(feed, seen.rows, count, origin, "node")
            if "id" in feed.roles:
                ids = seen.values.get("id", pa.array([], pa.int64()))
                if (repeat := first_repeat(ids)) is not None:
                    raise InputError(f"{feed.name} has the id {repeat!r} twice. Keep one row.")
        return count if ids is None else ids

    def _check_edges(
        self, edges: EdgeInput, given: dict[str, Known | None], used: dict[str, list[pa.Array]]
    ) -> int:
        feed, types = edges.feeds[0], dict(zip(ENDS, edges.name[::2], strict=True))
        seen = self._see(feed, {end for end in ENDS if isinstance(given[types[end]], int)})
        for end, name in types.items() if seen.rows else ():
            used[name].append(ids := seen.values[end])
            if (known := given[name]) is not None and (lost := _unknown(ids, known)) is not None:
                raise _out_of_range(_find(seen.pieces, end, lost, feed.name), lost, name, known)
        for other in edges.feeds[1:]:
            _require_rows(other, self._see(other).rows, seen.rows, feed.name, "edge")
        return seen.rows

    def _settle(self, name: str, given: Known | None, used: list[pa.Array]) -> Known:
        if given is not None and not isinstance(given, int):
            return given
        ids = distinct_ids(used)
        highest = ids[-1].as_py() if len(ids) else -1
        if given is None:
            from_zero = highest == len(ids) - 1 and (not len(ids) or ids[0].as_py() == 0)
            return len(ids) if from_zero else ids
        counted = next(nodes.count for nodes in self.graph.nodes if nodes.name == name)
        if counted is None and len(ids) and highest < given - 1:
            self._run.warnings.append(
                f"there are rows for {given:,} {_plural(name)}, and no edge names one past "
                f"{highest}; set `count` if that is right"
            )
        return given

    def _splits(self, nodes: NodeInput) -> dict[str, np.ndarray]:
        known, splits = self.known[nodes.name], dict[str, np.ndarray]()
        taken = np.zeros(size_of(known) if nodes.splits else 0, bool)
        for split, feed in nodes.splits.items():
            seen = self._see(feed)
            ids = seen.values.get("id", pa.array([], pa.int64()))
            if seen.mask:
                _require_rows(feed, len(ids), size_of(known), "the count of nodes", "node")
                numbers = np.flatnonzero(ids.to_numpy())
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
            taken[numbers], splits[split] = True, numbers
        return splits


def _plural(name: str) -> str:
    return "nodes" if name == NODE else f"{name!r} nodes"


def _unknown(ids: pa.Array, known: Known) -> Any:
    lost = np.flatnonzero(number_ids(ids, known) < 0)
    return ids[lost[0]].as_py() if len(lost) else None


def _find(pieces: list[Piece], role: str, value: Any, otherwise: str) -> str:
    for columns, place in (batch for piece in pieces for batch in piece.read()):
        if (number_ids(as_ids(columns[role]), pa.array([value])) == 0).any():
            return place(role, value)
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
