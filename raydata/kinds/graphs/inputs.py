"""A graph as it is given: feeds for each type of node and edge, from any of its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.functions import Unavailable
from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import EdgeSet, GraphConfig, NodeSet, check_name
from raydata.kinds.graphs.feeds import Feed, MemoryFeed, TableFeed, array_feed
from raydata.kinds.graphs.graph import EDGE, NODE
from raydata.records.listing import SplitNaming, files_of, list_data
from raydata.records.roles import Roles

_WORDS = {"y": "label"}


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
        return [feed for owner in owners for feed in owner.feeds] + splits

    @property
    def files(self) -> list[File]:
        return sorted({file for feed in self.feeds for file in feed.files})

    @property
    def key(self) -> Any:
        nodes = [[n.name, n.count, list(n.splits), len(n.feeds)] for n in self.nodes]
        edges = [[e.name, e.add_reverse, e.coalesce, len(e.feeds)] for e in self.edges]
        return [nodes, edges, self.typed, [feed.key for feed in self.feeds]]


def from_files(config: GraphConfig, run: Ingestion) -> GraphInput:
    edges = [_edges(_weighted(entry, config.weight_column), run) for entry in config.edges]
    nodes = {entry.type or NODE: _nodes(config, entry, run) for entry in config.nodes}
    for name in (name for entry in edges for name in entry.name[::2]):
        nodes.setdefault(name, NodeInput(name))
    return GraphInput(list(nodes.values()), edges, typed=config.edges[0].type is not None)


def _weighted(entry: EdgeSet, column: str | None) -> EdgeSet:
    if column is None or entry.weight_column or entry.weights is not None:
        return entry
    return entry.model_copy(update={"weight_column": column})


def whole_file(role: str, value: Any, option: str, run: Ingestion) -> Feed:
    """An array, or a table that holds nothing else."""
    if role == "id" and isinstance(value, list | tuple) and any(map(_needs_text, value)):
        return MemoryFeed(role, pa.array(map(str, value)), option)
    if feed := array_feed(role, value, option):
        return feed
    files = files_of(value, run)
    if role == "x":
        return TableFeed(files, Roles(columns={}, features=()))
    return TableFeed(files, Roles(columns={role: None}, words=_WORDS, unused_remedy=None))


def _needs_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**63)


def _arrays(entry: NodeSet | EdgeSet, run: Ingestion) -> list[Feed]:
    roles = {"features": "x", "labels": "y", "times": "time", "weights": "weight"}
    given = {key: value for key in roles if (value := getattr(entry, key, None)) is not None}
    return [whole_file(roles[option], value, option, run) for option, value in given.items()]


def _roles(entry: NodeSet | EdgeSet, **ids: str | None) -> Roles:
    named = {"y": entry.label_column, "time": entry.time_column}
    named["split"] = getattr(entry, "split_column", None)
    named["weight"] = getattr(entry, "weight_column", None)
    return Roles(
        columns={role: name for role, name in named.items() if name} | ids,
        text=entry.text,
        features=entry.feature_columns or None,
        drop=entry.drop_columns,
        words=_WORDS,
        unused_remedy="name them in `feature_columns`, `label_column`, `time_column` or "
        "an edge's `weight_column`, or in `drop_columns`",
    )


def _pooled(splits: dict[str, list[File]]) -> list[File]:
    return sorted(file for files in splits.values() for file in files)


def _edge_table(entry: EdgeSet, run: Ingestion) -> Feed:
    if entry.split_by_name:
        raise ConfigError(
            "A graph's edges are not split by file. Remove `split_by_name`, or use the kind "
            "`relations`, which keeps given splits."
        )
    naming = SplitNaming(by_name=entry.split_by_name, remedy="set `split_by_name: false`")
    splits = list_data(entry.path, run, naming=naming)
    if splits.keys() != {"train"}:
        run.warn(
            f"the names in {entry.path} give splits, but all of the edges make one graph; name "
            f"only the training files, use the kind `relations`, or {naming.remedy}"
        )
    roles = _roles(entry, source=entry.source_column, target=entry.target_column)
    return TableFeed(_pooled(splits), roles)


def _node_table(config: GraphConfig, entry: NodeSet, run: Ingestion) -> Feed:
    """Its files' names give the splits, unless the config does."""
    splits = list_data(str(entry.path), run, naming=SplitNaming(by_name=entry.split_by_name))
    files = _pooled(splits)
    roles = _roles(entry, id=entry.id_column)
    if splits.keys() == {"train"}:
        return TableFeed(files, roles)
    options = ["val_ratio"] if config.val_ratio and splits.keys() != {"train", "test"} else []
    options += ["test_ratio"] if config.test_ratio else []
    options += [key for key in ("split_column", *SPLITS) if getattr(entry, key) is not None]
    if options:
        run.warn(
            f"the names in {entry.path} give splits, but `{options[0]}` is set, so all files were "
            "read as one; remove it, or set `split_by_name: false`"
        )
        return TableFeed(files, roles)
    return TableFeed(files, roles, {file.uri: name for name, own in splits.items() for file in own})


def _edges(entry: EdgeSet, run: Ingestion) -> EdgeInput:
    if isinstance(entry.path, Mapping):
        raise ConfigError(
            "A graph's edges are not split by file. Give one `path` and ratios, or use the kind "
            "`relations`, which keeps given splits."
        )
    if (ends := array_feed("ends", entry.path, "edges")) is None:
        ends = _edge_table(entry, run)
    elif named := [key for key, value in entry.given().items() if "_column" in key and value]:
        raise ConfigError(f"{ends.name} is an array, and has no columns. Remove `{named[0]}`.")
    return EdgeInput(entry.type or EDGE, [ends, *_arrays(entry, run)], entry.add_reverse)


def _nodes(config: GraphConfig, entry: NodeSet, run: Ingestion) -> NodeInput:
    table = [_node_table(config, entry, run)] if entry.path else []
    given = {split: value for split in SPLITS if (value := getattr(entry, split)) is not None}
    splits = {split: whole_file("id", value, split, run) for split, value in given.items()}
    return NodeInput(entry.type or NODE, table + _arrays(entry, run), entry.count, splits=splits)


def from_pyg(data: Any, weight_name: str | None, run: Ingestion) -> GraphInput:
    """`edge_label` counts as the labels of edges if there is one for each."""
    if isinstance(data, str | Unavailable) or not hasattr(data, "node_stores"):
        raise ConfigError(
            "`data` takes a PyG Data or HeteroData object. A saved one is a pickle, which raydata "
            "does not open: load it yourself and pass it to raydata.ingest."
        )
    typed = hasattr(data, "node_types")
    if typed:
        _check_type_names(data)
    used = {"edge_index", "num_nodes"}

    def feeds(store: Any, **roles: str) -> list[Feed]:
        found = {role: key for key, role in roles.items() if store.get(key) is not None}
        used.update(found.values())
        return [MemoryFeed(role, store[key], f"data.{key}") for role, key in found.items()]

    nodes = []
    edges = []
    for store in data.node_stores:
        roles = {"x": "x", "y": "y"}
        if _per_node(store, typed):
            roles["time"] = "time"
        masks = {split: feeds(store, **{f"{split}_mask": "id"}) for split in SPLITS}
        splits = {split: found[0] for split, found in masks.items() if found}
        name = store._key if typed else NODE
        nodes.append(NodeInput(name, feeds(store, **roles), store.num_nodes, splits=splits))
    for store in data.edge_stores:
        if store.get("edge_index") is None:
            raise ConfigError("`data` has no `edge_index`. Give it one.")
        roles = _edge_roles(store, typed) | ({weight_name: "weight"} if weight_name else {})
        edges.append(EdgeInput(store._key if typed else EDGE, feeds(store, **roles)))
    if weight_name and weight_name not in used:
        raise ConfigError(
            f"`weight_column`: no edges of `data` have {weight_name!r}; "
            f"{suggest(weight_name, data.keys())}"
        )
    named = {name for entry in edges for name in entry.name[::2]}
    nodes += map(NodeInput, sorted(named - {entry.name for entry in nodes}))
    if unused := sorted(set(data.keys()) - used):
        run.warn(f"these attributes of `data` are not kept: {', '.join(unused)}")
    return GraphInput(nodes, edges, typed)


def _check_type_names(data: Any) -> None:
    try:
        for name in [*data.node_types, *(relation for _, relation, _ in data.edge_types)]:
            check_name(name)
    except ValueError as error:
        raise ConfigError(f"`data`: the type {error}.") from error


def _edge_roles(store: Any, typed: bool) -> dict[str, str]:
    """The role of each attribute that a store of edges may have."""
    roles = {"edge_index": "ends", "edge_attr": "x"}
    if not _per_node(store, typed):
        roles["time"] = "time"
    roles["edge_time"] = "time"
    if "edge_label_index" not in store:
        roles["edge_label"] = "y"
    return roles


def _per_node(store: Any, typed: bool) -> bool:
    """Whether a store's `time` is that of nodes. In a graph without types it may be either's."""
    if typed:
        return isinstance(store._key, str)
    return store.get("time") is None or np.shape(store["time"])[0] == store.num_nodes


def assignment_feeds(config: GraphConfig, names: list[str], run: Ingestion) -> list[Feed]:
    value = config.assignment
    if isinstance(value, Mapping) and value.keys() != set(names):
        raise ConfigError(f"`assignment` needs one entry for each of {', '.join(names)}.")
    values = [value[name] for name in names] if isinstance(value, Mapping) else [value]
    return [whole_file("y", one, "assignment", run) for one in values if one is not None]


def read_assignment(feeds: list[Feed], nodes: int, parts: int, run: Ingestion) -> np.ndarray:
    segments = (segment for feed in feeds for segment in feed.segments(run))
    blocks = [np.ravel(batch.columns["y"]) for segment in segments for batch in segment.read()]
    given = np.concatenate(blocks) if blocks else np.zeros(0)
    if len(given) != nodes:
        raise InputError(
            f"{feeds[0].name} assigns {len(given):,} nodes, and the graph has {nodes:,}. "
            "Give one part for each."
        )
    if len(wrong := np.flatnonzero(~np.isin(given, np.arange(parts)))):
        raise InputError(
            f"{feeds[0].name} puts node {wrong[0]} in part {given[wrong[0]]}, and num_parts="
            f"{parts} allows 0 to {parts - 1}. Fix one of them."
        )
    return given.astype(np.int32)
