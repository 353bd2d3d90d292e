"""A graph as it is given: feeds for each type of node and edge, from any of its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.kinds.graphs.config import EdgeSet, GraphConfig, NodeSet
from raydata.records.edge_checks import with_split_column
from raydata.records.edge_feeds import Feed, MemoryFeed, TableFeed, array_feed
from raydata.records.edges import EDGE, NODE
from raydata.records.listing import SplitNaming, files_of, list_data
from raydata.records.names import names_an_id
from raydata.records.roles import Roles, first_file, usable_columns

#: Attributes of PyG's edges that reach the batches as they are, and steer nothing.
CARRIED = ("edge_weight", "edge_type")
_WORDS = {"y": "label"}
#: The role of each option that takes an array with a row for each node or edge.
_ARRAY_ROLES = {"features": "x", "labels": "y", "times": "time", "weights": "weight"}


@dataclass
class NodeInput:
    name: str
    feeds: list[Feed] = field(default_factory=list)
    count: int | None = None
    #: The users' ids in order, where no feed has them.
    ids: pa.Array | None = None
    #: For each split a feed of `id`s, or of a mask.
    splits: dict[str, Feed] = field(default_factory=dict)


@dataclass
class EdgeInput:
    name: tuple[str, str, str]
    feeds: list[Feed]
    add_reverse: bool = False
    #: Sort the edges and merge repeats, as some named datasets do.
    coalesce: bool = False
    #: Pairs of nodes that are to be the seeds, and need not be edges: their ends, then the rest.
    pairs: list[Feed] = field(default_factory=list)


@dataclass
class GraphInput:
    nodes: list[NodeInput]
    edges: list[EdgeInput]
    typed: bool = False
    #: A named dataset's own `seed_type`, `val_ratio` and `test_ratio`.
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def feeds(self) -> list[Feed]:
        splits = [feed for nodes in self.nodes for feed in nodes.splits.values()]
        owners: list[NodeInput | EdgeInput] = [*self.nodes, *self.edges]
        pairs = [feed for edges in self.edges for feed in edges.pairs]
        return [feed for owner in owners for feed in owner.feeds] + splits + pairs

    @property
    def files(self) -> list[File]:
        return sorted({file for feed in self.feeds for file in feed.files})

    @property
    def key(self) -> list[object]:
        nodes = [
            [entry.name, entry.count, list(entry.splits), len(entry.feeds)] for entry in self.nodes
        ]
        edges = [
            [entry.name, entry.add_reverse, entry.coalesce, len(entry.feeds), len(entry.pairs)]
            for entry in self.edges
        ]
        return [nodes, edges, self.typed, [feed.key for feed in self.feeds]]


def from_files(config: GraphConfig, run: Scan) -> GraphInput:
    edges = [_edges(_with_defaults(entry, config), run) for entry in config.edges]
    nodes = {entry.type or NODE: _nodes(entry, run) for entry in config.nodes}
    for name in (name for entry in edges for name in entry.name[::2]):
        nodes.setdefault(name, NodeInput(name))
    return GraphInput(list(nodes.values()), edges, typed=config.edges[0].type is not None)


def _with_defaults(entry: EdgeSet, config: GraphConfig) -> EdgeSet:
    """Give an entry the graph's `weight_column` and `filter`, where it has none of its own."""
    defaults: dict[str, object] = {}
    if config.weight_column is not None and not entry.weight_column and entry.weights is None:
        defaults["weight_column"] = config.weight_column
    if config.filter and not entry.filter:
        defaults["filter"] = config.filter
    return entry.model_copy(update=defaults)


def whole_file(role: str, value: object, option: str, run: Scan) -> Feed:
    """An array, or a table that holds nothing else."""
    if role == "id" and isinstance(value, list | tuple) and any(map(_needs_text, value)):
        return MemoryFeed(role, pa.array(map(str, value)), option)
    if feed := array_feed(role, value, option):
        return feed
    files = files_of(str(value), run)
    if role == "x":
        roles = Roles(columns={}, features=())
        if ids := list(filter(names_an_id, usable_columns(first_file(files, roles), roles))):
            raise InputError(
                f"{files[0].uri}: {ids[0]!r} seems to hold ids, and `{option}` takes every column "
                "for a feature and the rows in their order. Make the table the entry's `path`, "
                "and list its `feature_columns`."
            )
        return TableFeed(files, roles)
    return TableFeed(files, Roles(columns={role: None}, words=_WORDS, unused_remedy=None))


def _needs_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**63)


def _array_options(entry: NodeSet | EdgeSet) -> list[str]:
    return [option for option in _ARRAY_ROLES if getattr(entry, option, None) is not None]


def _arrays(entry: NodeSet | EdgeSet, run: Scan) -> list[Feed]:
    return [
        whole_file(_ARRAY_ROLES[option], getattr(entry, option), option, run)
        for option in _array_options(entry)
    ]


def _roles(entry: NodeSet | EdgeSet, **ids: str | None) -> Roles:
    named = {"y": entry.label_column, "time": entry.time_column, "split": entry.split_column}
    named["weight"] = getattr(entry, "weight_column", None)
    return Roles(
        columns={role: name for role, name in named.items() if name} | ids,
        text=entry.text,
        features=entry.feature_columns or None,
        drop=entry.drop_columns,
        filter=getattr(entry, "filter", ()),
        words=_WORDS,
        unused_remedy="name them in `feature_columns`, `label_column`, `time_column` or "
        "an edge's `weight_column`, or in `drop_columns`",
    )


def _table(entry: NodeSet | EdgeSet, run: Scan, **ids: str | None) -> Feed:
    """It has the role `split` if its files' names or a column give the splits."""
    splits = list_data(str(entry.path), run, naming=SplitNaming(by_name=entry.split_by_name))
    split_of = {file.uri: split for split, files in splits.items() for file in files}
    files = sorted(file for files in splits.values() for file in files)
    roles = _roles(entry, **ids)
    if splits.keys() != {"train"}:
        return TableFeed(files, roles, split_of)
    if all(getattr(entry, split, None) is None for split in SPLITS):
        roles = with_split_column(files, roles, of_folders=entry.split_by_name is not False)
    return TableFeed(files, roles)


def _edges(entry: EdgeSet, run: Scan) -> EdgeInput:
    if isinstance(entry.path, Mapping):
        raise ConfigError(
            "An edge list has one `path`. For splits, give a folder or a glob of files with names "
            "such as train.csv and test.csv, or set `split_column`."
        )
    ends = array_feed("ends", entry.path, "edges")
    of_columns = [
        key
        for key, value in entry.given().items()
        if ("_column" in key or key == "filter") and value
    ]
    if ends is not None and of_columns:
        raise ConfigError(f"{ends.name} is an array, and has no columns. Remove `{of_columns[0]}`.")
    arrays = _array_options(entry)
    if entry.filter and arrays:
        raise ConfigError(
            f"`filter` drops rows of {entry.path}, which then no longer line up with those of "
            f"`{arrays[0]}`. Give those as columns of that table, or remove `filter`."
        )
    ends = ends or _table(entry, run, source=entry.source_column, target=entry.target_column)
    feeds = [ends, *_arrays(entry, run)]
    return EdgeInput(entry.type or EDGE, feeds, add_reverse=entry.add_reverse)


def _nodes(entry: NodeSet, run: Scan) -> NodeInput:
    table = [_table(entry, run, id=entry.id_column)] if entry.path else []
    splits = {
        split: whole_file("id", getattr(entry, split), split, run)
        for split in SPLITS
        if getattr(entry, split) is not None
    }
    if splits and table and "split" in table[0].roles:
        raise ConfigError(
            f"The names in {entry.path} give the splits, and so does `{next(iter(splits))}`. "
            "Remove it, or set `split_by_name: false`."
        )
    feeds = table + _arrays(entry, run)
    return NodeInput(entry.type or NODE, feeds, count=entry.count, splits=splits)


def assignment_feeds(config: GraphConfig, names: list[str], run: Scan) -> list[Feed]:
    value = config.assignment
    if isinstance(value, Mapping) and value.keys() != set(names):
        raise ConfigError(f"`assignment` needs one entry for each of {', '.join(names)}.")
    values = [value[name] for name in names] if isinstance(value, Mapping) else [value]
    return [whole_file("y", parts, "assignment", run) for parts in values if parts is not None]


def read_assignment(feeds: list[Feed], nodes: int, parts: int, run: Scan) -> np.ndarray:
    segments = (segment for feed in feeds for segment in feed.segments(run))
    blocks = [np.ravel(block.columns["y"]) for segment in segments for block in segment.read()]
    assignment = np.concatenate(blocks) if blocks else np.zeros(0)
    if len(assignment) != nodes:
        raise InputError(
            f"{feeds[0].name} assigns {len(assignment):,} nodes, and the graph has {nodes:,}. "
            "Give one part for each."
        )
    wrong = np.flatnonzero(~np.isin(assignment, np.arange(parts)))
    if len(wrong):
        raise InputError(
            f"{feeds[0].name} puts node {wrong[0]} in part {assignment[wrong[0]]}, and num_parts="
            f"{parts} allows 0 to {parts - 1}. Fix one of them."
        )
    return assignment.astype(np.int32)
