"""The one reader of edge tables: it checks them, and numbers the nodes that they name.

A first pass over all feeds finds the distinct ids and every fault, and writes nothing. A kind then
reads the same segments again, in tasks, and stores their rows in its own layout.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import arrow_view, numpy_view
from raydata.core.errors import InputError
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import TEXT
from raydata.records import edge_checks
from raydata.records.edge_feeds import ENDS, Feed, FeedSegment, TableFeed
from raydata.records.edge_objects import PygFeed
from raydata.records.value_checks import EXACT_IN_FLOAT32, warn_of_lookalikes
from raydata.records.vocabulary import Vocabulary, as_ids, distinct_ids, join_ids, require_ids

#: The one node type, and the one edge type, of a graph that has no types.
NODE = "node"
EDGE = (NODE, "to", NODE)


def nodes_of(node_type: str) -> str:
    """What a message calls the nodes of a type."""
    return "nodes" if node_type == NODE else f"{node_type!r} nodes"


@dataclass
class FeedSummary:
    """What the first pass saw in a feed, or in one of its segments."""

    rows: int = 0
    #: The rows that `filter` dropped, which count nowhere else.
    filtered_out: int = 0
    #: By role: all values of `id`, and the distinct ends, relations and labels of a table.
    values: dict[str, pa.Array] = field(default_factory=dict)
    #: Whether `id` held flags, which are then 0 and 1 in `values`.
    is_mask: bool = False
    #: How often each text label occurs, and how many labels are missing.
    label_counts: Counter[str] = field(default_factory=Counter)
    missing_labels: int = 0
    #: Of labels that are floats: the distinct ones, or None if some are not whole.
    whole_labels: np.ndarray | None = field(default_factory=lambda: np.zeros(0))
    #: Of a table's features: their names as in `FeedBlock`, and `[2, features]` of their lowest
    #: and highest values.
    features: Sequence[str] = ()
    bounds: np.ndarray | None = None

    def add(self, later: "FeedSummary") -> None:
        self.rows += later.rows
        self.filtered_out += later.filtered_out
        self.is_mask = later.is_mask
        self.label_counts.update(later.label_counts)
        self.missing_labels += later.missing_labels
        self.note_float_labels(later.whole_labels)
        if later.bounds is not None:
            self.note_features(later.features, later.bounds)
        for role, values in later.values.items():
            self.values[role] = _join(role, [self.values.get(role, values[:0]), values])

    def note_features(self, names: Sequence[str], rows: np.ndarray) -> None:
        if self.features and names != self.features:
            widths = Counter(self.features)
            name = next(name for name, width in Counter(names).items() if widths[name] != width)
            raise InputError(f"The lists in {name!r} differ in length. Pad them.")
        self.features = names
        lowest = rows.min(axis=0)
        highest = rows.max(axis=0)
        if self.bounds is not None:
            lowest = np.minimum(lowest, self.bounds[0])
            highest = np.maximum(highest, self.bounds[1])
        self.bounds = np.array([lowest, highest], np.float64)

    def note_float_labels(self, labels: np.ndarray | None) -> None:
        if labels is None or self.whole_labels is None or labels.ndim != 1:
            self.whole_labels = None
            return
        present = labels[~np.isnan(labels)]
        is_exact = np.abs(present) < EXACT_IN_FLOAT32
        is_whole = is_exact & (present == np.rint(present))
        self.whole_labels = np.union1d(self.whole_labels, present) if is_whole.all() else None

    def note_labels(self, labels: pa.Array) -> None:
        self.missing_labels += labels.null_count
        if labels.type == TEXT:
            texts, counts = pc.value_counts(labels.drop_null()).flatten()
            self.label_counts.update(dict(zip(texts.to_pylist(), counts.to_pylist(), strict=True)))


def _join(role: str, arrays: list[pa.Array]) -> pa.Array:
    return join_ids(arrays) if role == "id" else distinct_ids(arrays)


class _SegmentJob(NamedTuple):
    segment: FeedSegment
    #: The ends whose ids must run from 0, so that their lowest and highest are enough.
    bounded: Sequence[str]


def _summarise(job: _SegmentJob) -> FeedSummary:
    summary = FeedSummary()
    counts = Counter[str]()
    by_role = defaultdict[str, list[pa.Array]](list)
    for block in job.segment.read(counts):
        if block.features:
            summary.note_features(block.features, block.columns["x"])
        if isinstance(block.columns.get("y"), pa.Array):
            summary.note_labels(block.columns["y"])
        elif "y" in block.columns and block.columns["y"].dtype == np.float32:
            summary.note_float_labels(block.columns["y"])
        summary.rows += block.num_rows
        for role, column in block.columns.items():
            if role == "id":
                summary.is_mask = isinstance(column, np.ndarray) and column.dtype == np.bool_
                by_role[role].append(block.ids(role))
            elif role in ENDS:
                ids = block.ids(role)
                if role in job.bounded and ids.type == pa.int64() and len(ids):
                    numbers = numpy_view(ids)
                    ids = arrow_view(np.array([numbers.min(), numbers.max()]))
                by_role[role].append(distinct_ids([ids]))
            elif isinstance(column, pa.Array):
                by_role[role].append(distinct_ids([column.drop_null()]))
    summary.filtered_out = counts["rows_filtered_out"]
    summary.values = {role: _join(role, arrays) for role, arrays in by_role.items()}
    return summary


class EdgeList(NamedTuple):
    """A feed with the roles `source` and `target`, and the node types of those."""

    feed: Feed
    source_type: str
    target_type: str

    @property
    def types(self) -> dict[str, str]:
        return {"source": self.source_type, "target": self.target_type}


class EdgeTables:
    """The first pass over the feeds of one store.

    Args:
        fold_case: the option of that name.
        two_types: how the kind's config gives the two ends of an edge different types.
        typed: whether the user has said what types the nodes have.
        has_negatives: whether negatives will be drawn among all nodes of the targets' type.
        predicts_links: whether every edge is taken for a true one.
    """

    def __init__(
        self,
        run: Scan,
        *,
        fold_case: bool | None,
        two_types: str,
        typed: bool,
        has_negatives: bool,
        predicts_links: bool,
    ) -> None:
        self._run = run
        self._fold_case = fold_case
        self._two_types = two_types
        self._typed = typed
        self._has_negatives = has_negatives
        self._predicts_links = predicts_links
        self._declared: Mapping[str, Vocabulary] = {}
        #: For each feed that was scanned: its rows, ready to be read again, and what they hold.
        self.segments: dict[Feed, list[FeedSegment]] = {}
        self.summaries: dict[Feed, FeedSummary] = {}
        #: By node type, the distinct ids at each end of each edge list. Of a type whose ids are
        #: declared to run from 0, there may be just the lowest and the highest of each block.
        self.linked = defaultdict[str, list[pa.Array]](list)

    @property
    def counts(self) -> dict[str, int]:
        """For the report."""
        filtered_out = sum(summary.filtered_out for summary in self.summaries.values())
        return {"rows_filtered_out": filtered_out} if filtered_out else {}

    def scan(
        self, feeds: Sequence[Feed], bounded: Mapping[Feed, Sequence[str]] | None = None
    ) -> None:
        """Cut the feeds into segments and summarise them, with the tasks of all side by side."""
        jobs: list[tuple[Feed, _SegmentJob]] = []
        for feed in feeds:
            segments = feed.segments(self._run)
            if self._fold_case:
                segments = [replace(segment, fold_case=True) for segment in segments]
            self.segments[feed] = segments
            self.summaries[feed] = FeedSummary()
            if "id" not in feed.roles and all(segment.rows is not None for segment in segments):
                self.summaries[feed].rows = sum(segment.rows or 0 for segment in segments)
            else:
                ends = bounded[feed] if bounded else ()
                jobs += [(feed, _SegmentJob(segment, ends)) for segment in segments]
        if not jobs:
            return
        with self._run.progress.stage("check", len(jobs), "segments") as advance:
            for in_memory, group in itertools.groupby(jobs, lambda job: job[0].in_memory):
                owners, alike = zip(*group, strict=True)
                summaries = self._run.each(_summarise, alike, here=in_memory)
                for feed, summary in zip(owners, summaries, strict=True):
                    self.summaries[feed].add(summary)
                    advance(1)

    def scan_edges(self, lists: Sequence[EdgeList], declared: Mapping[str, Vocabulary]) -> None:
        """Scan and check edge lists. An edge may name only the `declared` ids of a type, if any."""
        self._declared = declared
        counted = {node_type for node_type, ids in declared.items() if ids.is_range}
        bounded = {
            edges.feed: [end for end in ENDS if edges.types[end] in counted] for edges in lists
        }
        self.scan([edges.feed for edges in lists], bounded)
        triples = [edges.feed for edges in lists if "relation" in edges.feed.roles]
        largest = max(triples, key=lambda feed: self.summaries[feed].rows, default=None)
        if largest and largest.table and self.summaries[largest].rows:
            edge_checks.require_triple_order(largest.table, self.summaries[largest].values)
        for edges in lists:
            summary = self.summaries[edges.feed]
            if summary.rows:
                self._check_table(edges, summary, from_zero=bool(bounded[edges.feed]))
                for end, node_type in edges.types.items():
                    self.linked[node_type].append(summary.values[end])
                    if node_type in declared:
                        self.require_known(edges.feed, end, node_type, declared[node_type])
            elif summary.filtered_out:
                raise InputError(
                    f"`filter` leaves none of the {summary.filtered_out:,} edges in "
                    f"{edges.feed.name}. Change it, or leave that table out."
                )

    def _check_table(self, edges: EdgeList, summary: FeedSummary, *, from_zero: bool) -> None:
        table = edges.feed.table
        if table is None or not isinstance(edges.feed, TableFeed):
            return
        ids = summary.values
        rows = summary.rows + summary.filtered_out
        edge_checks.require_plain_ends(table, edges.feed.options, rows)
        if self._predicts_links:
            edge_checks.require_true_edges(table, edges.feed.options)
        if edges.source_type == edges.target_type:
            edge_checks.require_one_numbering(table, self._two_types)
        if not self._typed:
            edge_checks.require_one_sort(table, ids, self._two_types, self._has_negatives)
        edge_checks.require_no_size_line(table, ids, rows)
        if from_zero:
            edge_checks.require_no_matrix(table)
        for end, node_type in edges.types.items():
            if node_type not in self._declared:  # or else only ids that were checked are taken
                self.require_ids(edges.feed, end)
                self.linked[node_type] += edge_checks.matrix_nodes(table, end)

    def require_ids(self, feed: Feed, role: str) -> None:
        """Refuse a scanned table in which `role` has `NULL`, or ids that were rounded."""
        ids = self.summaries[feed].values.get(role)
        if feed.table and ids is not None:
            place = functools.partial(self.place, feed, role)
            ids = ids if role in ENDS else distinct_ids([ids])
            require_ids(ids, feed.table.roles[role], feed.table.options.options, place)

    def require_known(self, feed: Feed, role: str, node_type: str, known: Vocabulary) -> None:
        """Refuse a scanned feed in which `role` has an id that is not among the `known`."""
        ids = self.summaries[feed].values.get(role, pa.array([], pa.int64()))
        unknown = np.flatnonzero(known.numbers(ids) < 0)
        if not len(unknown):
            return
        value = ids[unknown[0]].as_py()
        problem = f"{self.place(feed, role, value)}: the id {value!r} is"
        nodes = f"{len(known):,} {nodes_of(node_type)}"
        if not known.is_range:
            raise InputError(f"{problem} not among the {nodes}. Add the node, or fix the id.")
        nodes += f", with ids from 0 to {len(known) - 1}"
        if isinstance(feed, PygFeed):
            raise InputError(f"{problem} out of range: there are {nodes}. Fix it or `num_nodes`.")
        raise InputError(
            f"{problem} out of range: `count`, or the rows of the features, give {nodes}. Fix the "
            "id or the features; for other ids, list them in the `path` of `nodes`."
        )

    def place(self, feed: Feed, role: str, value: int | str) -> str:
        """Where an id or a label first stands. Only a fault is worth reading the feed again for."""
        wanted = Vocabulary(as_ids(pa.array([value])))
        for segment in self.segments[feed]:
            for block in segment.read():
                if (wanted.numbers(block.ids(role)) == 0).any():
                    return block.place(role, value)
        return feed.name

    def ids_today(self, node_type: str) -> Vocabulary:
        """A type's declared ids, or else those that its edges name, as a new store numbers them."""
        ids = self._declared.get(node_type)
        if ids is None:
            ids = _as_range_if_possible(Vocabulary.fit(self.linked[node_type]))
        if not ids.is_range:
            self.warn_of_lookalikes(ids.entries, f"the ids of {nodes_of(node_type)}")
        return ids

    def warn_of_lookalikes(self, values: pa.Array, where: str) -> None:
        if self._fold_case is None:
            warn_of_lookalikes(self._run.warn, values, where, "set `fold_case` to true or false")


def _as_range_if_possible(sorted_ids: Vocabulary) -> Vocabulary:
    entries = sorted_ids.entries
    count = len(entries)
    if count == 0 or (entries[0].as_py() == 0 and entries[-1].as_py() == count - 1):
        return Vocabulary(count)
    return sorted_ids
