"""From a graph's feeds to its stored arrays: first a survey that writes nothing, then the rows."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.order.hashing import digest
from raydata.core.presence import put_gone
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import Chunks, RowChunk, Rows, RowsWriter, put_rows, row_count
from raydata.kinds.graphs.inputs import CARRIED, EdgeInput, GraphInput, NodeInput
from raydata.kinds.graphs.partition.adjacency import AdjacencyBuilder
from raydata.records.edge_feeds import ENDS, Feed, FeedSegment
from raydata.records.edges import EdgeList, EdgeTables, nodes_of
from raydata.records.numbering import LastingNumbers, StoredIds, put_ids, read_ids
from raydata.records.splits import NO_SPLIT
from raydata.records.value_checks import (
    LARGEST_FLOAT32,
    MOST_INTEGER_CLASSES,
    float32_centre,
    listed,
    show_folded,
    usual_spellings,
)
from raydata.records.vocabulary import Match, Vocabulary, distinct_ids, first_repeat, whole_numbers

_MAX_NODES = 2**31 - 1
_TWO_TYPES = "`edges: {path: ..., type: [user, rates, item]}`"
#: The roles that are stored as they are read, with a row for each node or edge.
_ARRAYS = ("x", "y", "time", "weight", "split", *CARRIED)

#: A `StoredNodes` or a `StoredEdges`, while its keys are being added. Until it is stored, it
#: also has its `FeatureColumns` as `features`.
Entry = dict[str, Any]


class GraphSurvey:
    """Numbers the nodes, and finds what is wrong with a graph before any of it is written."""

    def __init__(
        self, graph: GraphInput, config: GraphConfig, renumbering: LastingNumbers, run: Ingestion
    ) -> None:
        self._graph = graph
        self._config = config
        self._run = run
        self._renumbering = renumbering
        self.tables = EdgeTables(
            run,
            fold_case=config.fold_case,
            two_types=_TWO_TYPES,
            typed=graph.typed,
            has_negatives=bool(config.num_negatives),
            predicts_links=bool(config.num_negatives),
        )
        #: By node type, the ids in the order of their numbers.
        self.ids: dict[str, Vocabulary] = {}
        #: For a type whose rows are not in the order of its numbers: the row of each number, or -1
        #: for a node that is gone. Without a table, the rows are the sorted ids.
        self.row_order: dict[str, np.ndarray] = {}

        declared = self._scan_nodes()
        edge_count = self._scan_edges(declared)
        for nodes in graph.nodes:
            self._number(nodes, declared.get(nodes.name))
        self.node_count = sum(map(len, self.ids.values()))
        if not edge_count:
            name = graph.edges[0].feeds[0].name if graph.edges else "The graph"
            raise InputError(f"{name} has no edges, so there is nothing to cut. Check the input.")
        if self.node_count > _MAX_NODES:
            raise InputError(
                f"The graph has {self.node_count:,} nodes; the limit is {_MAX_NODES:,}."
            )
        #: By node type, the numbers of the nodes in each split that lists them.
        self.splits = {nodes.name: self._listed_splits(nodes) for nodes in graph.nodes}
        #: For each table with features, what is subtracted from each before it becomes float32.
        self.centres = {feed: self._centres(feed) for feed in graph.feeds}
        #: How a text label finds its class.
        self.label_match: Match = "word" if config.fold_case is None else "exact"
        node_feeds = [feed for nodes in graph.nodes for feed in nodes.feeds]
        #: The tables of nodes whose classes are written as floats.
        self.float_classes = set(filter(self._has_float_classes, node_feeds))
        for feed in node_feeds:
            self._require_classes(feed)

    def _scan_nodes(self) -> dict[str, Vocabulary]:
        """The ids of the types that have a table, an array or a count."""
        self.tables.scan([feed for nodes in self._graph.nodes for feed in nodes.feeds])
        declared = {nodes.name: self._declared_ids(nodes) for nodes in self._graph.nodes}
        return {name: Vocabulary(ids) for name, ids in declared.items() if ids is not None}

    def _declared_ids(self, nodes: NodeInput) -> pa.Array | int | None:
        ids = nodes.ids
        count = nodes.count
        origin = "the count of nodes"
        for feed in nodes.feeds:
            summary = self.tables.summaries[feed]
            if count is None:
                count = summary.rows
                origin = feed.name
            _require_rows(feed, summary.rows, count, origin, "node")
            if "id" in feed.roles:
                self.tables.require_ids(feed, "id")
                ids = summary.values.get("id", pa.array([], pa.int64()))
                repeat = first_repeat(ids)
                if repeat is not None:
                    raise InputError(f"{feed.name} has the id {repeat!r} twice. Keep one row.")
        return count if ids is None else ids

    def _scan_edges(self, declared: dict[str, Vocabulary]) -> int:
        """Returns the number of edges."""
        graph = self._graph
        lists = [EdgeList(edges.feeds[0], edges.name[0], edges.name[2]) for edges in graph.edges]
        pairs = [EdgeList(edges.pairs[0], *edges.name[::2]) for edges in graph.edges if edges.pairs]
        self.tables.scan_edges(lists + pairs, declared)
        groups = [feeds for edges in graph.edges for feeds in (edges.feeds, edges.pairs) if feeds]
        self.tables.scan([feed for feeds in groups for feed in feeds[1:]])
        summaries = self.tables.summaries
        for ends, *arrays in groups:
            for feed in arrays:
                _require_rows(feed, summaries[feed].rows, summaries[ends].rows, ends.name, "edge")
        return sum(summaries[edges.feed].rows for edges in lists)

    def _number(self, nodes: NodeInput, declared: Vocabulary | None) -> None:
        if declared is not None and declared.is_range and nodes.count is None:
            self._warn_of_spare_rows(nodes.name, len(declared))
        today = self.tables.ids_today(nodes.name)
        ids = self._renumbering.nodes(nodes.name, today)
        self.ids[nodes.name] = ids
        if ids is not today:
            self.row_order[nodes.name] = rows_by_number(ids, today)

    def _warn_of_spare_rows(self, node_type: str, rows: int) -> None:
        linked = distinct_ids(map(whole_numbers, self.tables.linked[node_type]))
        if len(linked) and linked[-1].as_py() < rows - 1:
            self._run.warn(
                f"there are rows for {rows:,} {nodes_of(node_type)}, and no edge names one past "
                f"{linked[-1].as_py()}; set `count` if that is right"
            )

    def _listed_splits(self, nodes: NodeInput) -> dict[str, np.ndarray]:
        known = self.ids[nodes.name]
        self.tables.scan(list(nodes.splits.values()))
        order = self.row_order.get(nodes.name)
        rows = len(known) if order is None else int(order.max()) + 1
        splits = dict[str, np.ndarray]()
        taken = np.zeros(len(known) if nodes.splits else 0, bool)
        for split, feed in nodes.splits.items():
            summary = self.tables.summaries[feed]
            ids = summary.values.get("id", pa.array([], pa.int64()))
            if summary.is_mask or _are_flags(ids, rows):
                _require_rows(feed, len(ids), rows, "the count of nodes", "node")
                flags = ids.to_numpy()
                numbers = np.flatnonzero(flags if order is None else np.append(flags, 0)[order])
            else:
                self.tables.require_known(feed, "id", nodes.name, known)
                numbers = known.numbers(ids).astype(np.int64)
                if order is not None:  # a list may still name a node that is gone
                    numbers = numbers[order[numbers] >= 0]
            twice = np.flatnonzero(np.bincount(numbers, minlength=len(taken)) + taken > 1)
            if len(twice):
                node = known.entries[twice[0]].as_py()
                raise InputError(
                    f"{feed.name}: the node {node!r} is in the splits twice. Keep it in one, once."
                )
            taken[numbers] = True
            splits[split] = numbers
        return splits

    def _centres(self, feed: Feed) -> list[float]:
        summary = self.tables.summaries[feed]
        if summary.bounds is None:
            return []
        is_wrong = ~(np.abs(summary.bounds) <= LARGEST_FLOAT32)
        if is_wrong.any():
            side, column = np.argwhere(is_wrong)[0]
            raise InputError(
                f"{feed.name}: the feature {summary.features[column]!r} has the value "
                f"{summary.bounds[side, column]:.3g}, which is no finite float32. Fix it."
            )
        lowest, highest = summary.bounds
        if self._config.allow_rounding:
            return [0.0] * len(lowest)
        centres: list[float] = float32_centre(
            (lowest + highest) / 2, (highest - lowest) / 4
        ).tolist()
        pairs = zip(summary.features, centres, strict=True)
        if shown := [f"{name!r} less {centre:.17g}" for name, centre in pairs if centre]:
            self._run.show_guess(
                f"{feed.name}: float32 would blur some features, so batches have {listed(shown, 4)}"
            )
        return centres

    def _has_float_classes(self, feed: Feed) -> bool:
        """Beside a gap, pandas writes 1 as 1.0. Classes are few, or are numbered without a hole."""
        labels = self.tables.summaries[feed].whole_labels
        if feed.table is None or labels is None or not len(labels):
            return False
        name = feed.table.roles["y"]
        if feed.table.options.declared([name]).get(name) == "float":
            return False
        is_numbering = labels[0] >= 0 and labels[-1] <= len(labels)
        return len(labels) <= MOST_INTEGER_CLASSES or bool(is_numbering)

    def _require_classes(self, feed: Feed) -> None:
        """The integer labels of nodes are classes from 0, and -1 is stored for a missing one."""
        summary = self.tables.summaries[feed]
        labels = summary.values.get("y")
        if feed in self.float_classes:
            labels = pa.array(summary.whole_labels).cast(pa.int64())
        if feed.table is None or labels is None or labels.type == TEXT or not len(labels):
            return
        lowest = labels[0].as_py()
        if lowest < 0:
            name = feed.table.roles["y"]
            spellings = [str(lowest)]
            if feed in self.float_classes:
                spellings.append(f"{lowest}.0")
            raise InputError(
                f"{self.tables.place(feed, 'y', lowest)}: the label {lowest} may be a class, a "
                f"quantity or no label. Under `text` of the table in `nodes`, set "
                f"`types: {{{name}: text}}`, `types: {{{name}: float}}` or "
                f"`na_values: {spellings}` to say which."
            )


def rows_by_number(ids: Vocabulary, today: Vocabulary) -> np.ndarray:
    """For each of `ids` its place among today's, or -1."""
    rows = np.full(len(ids), -1)
    rows[ids.numbers(today.entries)] = np.arange(len(today))
    return rows


def _in_order(rows: Rows, order: np.ndarray, role: str) -> Iterator[np.ndarray]:
    """A node that is gone has zeros, no label and no split."""
    missing = {"f": np.nan, "i": -1}.get(rows.dtype.kind, 0)
    filler = {"y": missing, "split": NO_SPLIT}.get(role, 0)
    step = max(int(rows.starts[1]), len(order) // len(rows.starts) + 1)
    for start in range(0, len(order), step):
        places = order[start : start + step]
        block = rows.take(np.maximum(places, 0))
        block[places < 0] = filler
        yield block


def _are_flags(ids: pa.Array, nodes: int) -> bool:
    """A mask that was saved as numbers. As ids, these would name a node twice."""
    if ids.type != pa.int64() or len(ids) != nodes or nodes <= 2:
        return False
    return bool(np.isin(ids.to_numpy(), (0, 1)).all())


def _require_rows(feed: Feed, rows: int, wanted: int, origin: str, what: str) -> None:
    if rows != wanted:
        raise InputError(
            f"{feed.name} has {rows:,} rows, and {origin} gives {wanted:,}. "
            f"Give one row for each {what}."
        )


@dataclass(frozen=True, kw_only=True)
class _WriteJob:
    segment: FeedSegment
    #: The ids of the types of both ends, if the segment has ends.
    ends: list[StoredIds]
    classes: list[str]
    label_match: Match
    #: What stands for a missing label that is a number.
    no_label: float
    has_float_classes: bool
    #: As in `GraphSurvey`. Empty for arrays, whose type is kept.
    centres: list[float]
    chunk_edges: int


def _write_segment(shards: Shards, job: _WriteJob) -> dict[str, Chunks]:
    writers = {"ends": RowsWriter(shards, job.chunk_edges)}
    known = [read_ids(shards, ids) for ids in job.ends]
    classes = Vocabulary(job.classes, match=job.label_match) if job.classes else None
    for block in job.segment.read():
        if known:
            ends = np.empty((block.num_rows, 2), np.int32)
            for side, end in enumerate(ENDS):
                ends[:, side] = known[side].numbers(block.ids(end))
            writers["ends"].add(ends)
        for role in block.columns.keys() & set(_ARRAYS):
            column = block.columns[role]
            if role == "y" and classes is not None:
                column = classes.numbers(pa.array(column)).astype(np.int64)
            elif role == "y" and job.has_float_classes:
                column = _label_numbers(pa.array(column, from_pandas=True), job.no_label)
            elif role == "y" and isinstance(column, pa.Array):
                column = _label_numbers(column, job.no_label)
            elif role == "x" and job.centres:
                centred = column - np.array(job.centres) if any(job.centres) else column
                column = centred.astype(np.float32, copy=False)
            writers.setdefault(role, RowsWriter(shards)).add(column)
    return {role: writer.finish() for role, writer in sorted(writers.items())}


def _label_numbers(labels: pa.Array, no_label: float) -> np.ndarray:
    dtype = pa.float32() if np.isnan(no_label) else pa.int64()
    return np.asarray(labels.cast(dtype, safe=False).fill_null(no_label).to_numpy())


def _flip(shards: Shards, chunk: RowChunk) -> Chunks:
    ends = Rows(shards, [chunk]).chunk(0)
    return put_rows(shards, [ends[:, ::-1]], max_rows=len(ends))


class GraphWriter:
    """Stores the rows of a surveyed graph, one type at a time."""

    def __init__(
        self, survey: GraphSurvey, renumbering: LastingNumbers, chunk_edges: int, run: Ingestion
    ) -> None:
        self._survey = survey
        self._renumbering = renumbering
        self._chunk_edges = chunk_edges
        self._run = run
        self._ids: dict[str, StoredIds] = {
            name: len(ids) if ids.is_range else put_ids(run.shards, ids)
            for name, ids in survey.ids.items()
        }

    def nodes(self, nodes: NodeInput) -> Entry:
        ids = self._ids[nodes.name]
        entry: Entry = {
            "name": nodes.name,
            "count": len(self._survey.ids[nodes.name]),
            "ids": None if isinstance(ids, int) else ids,
        }
        for feed in nodes.feeds:
            entry |= self._arrays(feed, [], nodes.name, of_edges=False)
        order = self._survey.row_order.get(nodes.name)
        if order is not None:
            for role in entry.keys() & set(_ARRAYS):
                rows = Rows(self._run.shards, entry[role])
                entry[role] = put_rows(self._run.shards, _in_order(rows, order, role))
            if (order < 0).any():
                entry["gone"] = put_gone(self._run.shards, np.flatnonzero(order < 0))
        return entry

    def _edge_arrays(self, name: tuple[str, str, str], feeds: list[Feed]) -> Entry:
        source, relation, target = name
        entry = self._arrays(feeds[0], [self._ids[source], self._ids[target]], relation)
        for feed in feeds[1:]:
            entry |= self._arrays(feed, [], relation)
        entry.setdefault("ends", put_rows(self._run.shards, [np.zeros((0, 2), np.int32)]))
        # Seed edges are drawn from those that were given, which come first.
        return entry | {"name": list(name), "given": row_count(entry["ends"])}

    def pairs(self, edges: EdgeInput) -> Entry:
        """A `StoredPairs`."""
        entry = self._edge_arrays(edges.name, edges.pairs)
        entry.pop("features", None)
        labels = Rows(self._run.shards, entry["y"]).read() if "y" in entry else np.ones(0)
        has_negatives = bool((labels == 0).any())
        is_binary = has_negatives and bool(np.isin(labels, (0, 1)).all())
        return entry | {
            "count": entry["given"],
            "has_negatives": has_negatives,
            "is_binary": is_binary,
        }

    def edges(self, edges: EdgeInput) -> list[Entry]:
        """The edge type, and after it the type of its mirrors if they make one."""
        source, relation, target = edges.name
        shards = self._run.shards
        entry = self._edge_arrays(edges.name, edges.feeds)
        within_type = source == target
        has_arrays = bool(entry.keys() & set(_ARRAYS))
        entries = [entry]
        if edges.coalesce or (edges.add_reverse and within_type and not has_arrays):
            nodes = len(self._survey.ids[source])
            with self._run.progress.stage("coalesce"), self._run.scratch() as folder:
                builder = AdjacencyBuilder(self._run, folder, self._chunk_edges)
                entry["ends"] = builder.coalesce(entry["ends"], nodes, mirror=edges.add_reverse)
            entry["given"] = row_count(entry["ends"])
        elif edges.add_reverse:
            flipped = self._run.each(functools.partial(_flip, shards), entry["ends"])
            mirrors = entry | {"ends": [chunk for chunks in flipped for chunk in chunks]}
            if within_type:
                for role in entry.keys() & {"ends", *_ARRAYS}:
                    entry[role] = entry[role] + mirrors[role]
            else:
                entries.append(mirrors | {"name": [target, f"rev_{relation}", source]})
        return [stored | {"count": row_count(stored["ends"])} for stored in entries]

    def _arrays(
        self, feed: Feed, ends: list[StoredIds], owner: str, *, of_edges: bool = True
    ) -> Entry:
        if feed.roles == ("id",):
            return {}
        segments = self._survey.tables.segments[feed]
        classes = self._classes(feed, owner)
        # Numbers on edges are quantities, so -1 may be one of them.
        has_gaps = of_edges and self._survey.tables.summaries[feed].missing_labels
        options: dict[str, Any] = {
            "ends": ends,
            "classes": classes,
            "label_match": self._survey.label_match,
            "no_label": np.nan if has_gaps else -1,
            "has_float_classes": feed in self._survey.float_classes,
            "centres": self._survey.centres[feed],
            "chunk_edges": self._chunk_edges,
        }
        key = digest(feed.key, options, [segment.fold_case for segment in segments])
        job = functools.partial(_WriteJob, **options)
        tasks = [
            Task(key=[key, number], input=job(segment=segment))
            for number, segment in enumerate(segments)
        ]
        results = self._run.map(
            "read",
            _write_segment,
            tasks,
            version=3,
            unit="segments",
            runner="here" if feed.in_memory else "tasks",
        )
        arrays: Entry = {}
        for result in results:
            for role, chunks in result.items():
                if chunks:
                    arrays.setdefault(role, []).extend(chunks)
        for chunks in arrays.values():
            shapes = {tuple(chunk["shape"][1:]) for chunk in chunks}
            if len(shapes) > 1:
                raise InputError(f"The rows of {feed.name} have the shapes {shapes}. Use one.")
        if features := self._survey.tables.summaries[feed].features:
            arrays["features"] = list(Counter(features).items())
        if any(options["centres"]):
            arrays["centres"] = options["centres"]
        return arrays | ({"classes": classes} if classes else {})

    def _classes(self, feed: Feed, owner: str) -> list[str]:
        """A feed's text labels, in the order to number them."""
        labels = self._survey.tables.summaries[feed].values.get("y")
        if labels is None or not len(labels):
            return []
        if labels.type != TEXT:  # they may be the numbers among classes that were text
            labels = labels.cast(TEXT)
            if set(self._renumbering.earlier_names(owner)).isdisjoint(labels.to_pylist()):
                return []
        elif self._survey.label_match == "word":
            counts = self._survey.tables.summaries[feed].label_counts
            spellings = usual_spellings({label: counts[label] for label in labels.to_pylist()})
            show_folded(self._run.show_guess, spellings, f"the labels of {feed.name}")
            labels = pa.array(sorted(set(spellings.values())), TEXT)
        classes = self._renumbering.names(
            owner, Vocabulary(labels, match="exact"), self._survey.label_match
        )
        return list(classes.entries.to_pylist())
