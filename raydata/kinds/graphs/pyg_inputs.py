"""A graph that is given as PyG objects."""

import numpy as np

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.kinds.graphs.config import GraphConfig, check_name
from raydata.kinds.graphs.inputs import CARRIED, EdgeInput, GraphInput, NodeInput
from raydata.records.edge_feeds import Feed
from raydata.records.edge_objects import PygFeed, PygGraph, PygStore
from raydata.records.edges import EDGE

#: The attributes of labelled pairs, by role. `split_labels=True` gives each of them two prefixes.
_PAIR_ATTRIBUTES = {"ends": "edge_label_index", "y": "edge_label", "time": "edge_label_time"}
_PREFIXES = ("", "pos_", "neg_")


def from_pyg(config: GraphConfig, run: Scan) -> GraphInput:
    """Of an object for each split, the first is the graph, and each gives its labelled pairs."""
    is_split = isinstance(config.data, tuple | list) and len(config.data) == len(SPLITS)
    objects = config.data if is_split else [config.data]
    graphs = [PygGraph.read(data, untyped=EDGE) for data in objects]
    pyg = graphs[0]
    _check_type_names(pyg)
    reader = _AttributeReader(pyg.typed)
    nodes = [reader.nodes(name, store) for name, store in pyg.nodes.items()]
    edges = [
        EdgeInput(
            name,
            reader.edges(store, config.weight_column),
            pairs=reader.pairs([graph.edges[name] for graph in graphs if name in graph.edges]),
        )
        for name, store in pyg.edges.items()
    ]
    if is_split and not any(entry.pairs for entry in edges):
        raise ConfigError(
            "`data` has three objects, and the first has no `edge_label_index`. Give one object, "
            "or the three that RandomLinkSplit returns."
        )
    attributes = objects[0].keys()
    if config.weight_column and config.weight_column not in reader.used:
        raise ConfigError(
            f"`weight_column`: no edges of `data` have {config.weight_column!r}; "
            f"{suggest(config.weight_column, attributes)}"
        )
    for store in [*pyg.nodes.values(), *pyg.edges.values()]:
        store.require_no_splits(reader.used)
    linked = {name for entry in edges for name in entry.name[::2]}
    nodes += map(NodeInput, sorted(linked - pyg.nodes.keys()))
    if unused := sorted(set(attributes) - reader.used):
        run.warn(
            f"these attributes of `data` are not kept: {', '.join(unused)}; put those that the "
            "model needs in `x` or `edge_attr`"
        )
    return GraphInput(nodes, edges, typed=pyg.typed)


class _AttributeReader:
    """Makes feeds of attributes, and notes which it has used."""

    def __init__(self, typed: bool) -> None:
        self._typed = typed
        self.used = {"edge_index", "num_nodes"}

    def _feeds(self, store: PygStore, roles: dict[str, str]) -> list[Feed]:
        """`roles` is by attribute. Of two attributes with one role, the later is taken."""
        attributes = {role: attribute for attribute, role in roles.items() if store.has(attribute)}
        self.used.update(attributes.values())
        return [store.feed(role, attribute) for role, attribute in attributes.items()]

    def nodes(self, name: str, store: PygStore) -> NodeInput:
        roles = {"x": "x", "y": "y"}
        if self._typed or _times_are_of_nodes(store):
            roles["time"] = "time"
        masks = store.masks if self._typed or not _masks_are_of_edges(store) else {}
        splits = {split: self._feeds(store, {mask: "id"})[0] for split, mask in masks.items()}
        count = store.attributes.num_nodes
        return NodeInput(name, self._feeds(store, roles), count=count, splits=splits)

    def edges(self, store: PygStore, weights: str | None) -> list[Feed]:
        roles = {"edge_index": "ends", "edge_attr": "x"}
        if self._typed or not _times_are_of_nodes(store):
            roles["time"] = "time"
        roles["edge_time"] = "time"
        if not store.has("edge_label_index"):  # so there is a label for each edge
            roles["edge_label"] = "y"
        roles |= {attribute: attribute for attribute in CARRIED}
        if weights:
            del roles["edge_weight"]  # batches have these weights under that name
            roles[weights] = "weight"
        feeds = self._feeds(store, roles)
        if store.masks and (self._typed or _masks_are_of_edges(store)):
            self.used.update(store.masks.values())
            feeds.append(PygFeed("split", store.edge_splits(), f"{store.name}.*_mask"))
        return feeds

    def pairs(self, stores: list[PygStore]) -> list[Feed]:
        """From one store, or from one for each split."""
        parts = [
            (code, store, prefix)
            for code, store in enumerate(stores)
            for prefix in _PREFIXES
            if store.has(f"{prefix}edge_label_index")
        ]
        if not parts:
            return []
        feeds: list[Feed] = []
        for role, attribute in _PAIR_ATTRIBUTES.items():
            members = [(store, prefix + attribute) for _, store, prefix in parts]
            arrays = [store.array(name) for store, name in members if store.has(name)]
            where = f"{stores[0].name}.{attribute}"
            if not arrays:
                continue
            if len(arrays) < len(members):
                raise InputError(f"Only some of the pairs have `{where}`. Give it to all or none.")
            self.used.update(name for _, name in members)
            feeds.append(PygFeed(role, np.concatenate(arrays, -1 if role == "ends" else 0), where))
        if len(stores) > 1:
            sizes = [
                store.array(f"{prefix}edge_label_index").shape[-1] for _, store, prefix in parts
            ]
            codes = np.array([code for code, _, _ in parts], np.int8)
            feeds.append(PygFeed("split", np.repeat(codes, sizes), "data"))
        return feeds


def _check_type_names(pyg: PygGraph) -> None:
    try:
        for name in [*pyg.nodes, *(relation for _, relation, _ in pyg.edges)]:
            check_name(name)
    except ValueError as error:
        raise ConfigError(f"`data`: the type {error}.") from error


def _times_are_of_nodes(store: PygStore) -> bool:
    """In a graph without types, `time` may be that of the nodes or that of the edges."""
    attributes = store.attributes
    return not store.has("time") or np.shape(attributes["time"])[0] == attributes.num_nodes


def _masks_are_of_edges(store: PygStore) -> bool:
    """The same holds for its masks."""
    sizes = {len(store.attributes[mask]) for mask in store.masks.values()}
    return sizes == {store.attributes.num_edges} and store.attributes.num_nodes not in sizes
