"""The batches of one graph, as a model that was trained on another must get them."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from raydata.core.loader.tensors import to_numpy, to_torch
from raydata.formats.options import is_position, match_column
from raydata.kinds.graphs.graph import NodesOrEdges
from raydata.kinds.graphs.memory import FeatureColumns
from raydata.kinds.graphs.store import GraphStore
from raydata.records.edges import EDGE, NODE
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.objective import Incomparable

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData

    Subgraph: TypeAlias = Data | HeteroData

_OTHER_FORM = "its graph has other types, features or seeds"


class _FeatureMap(NamedTuple):
    """From today's features of one type to the model's."""

    #: Today's place of each of the model's features. None if they are all where they were.
    places: np.ndarray | None
    #: What to add to them, where the two stores have centred them differently.
    shift: np.ndarray


class AsInTraining:
    """Gives the batches of one store the numbers and the features that a model's own would have."""

    def __init__(self, data: GraphStore, theirs: GraphStore) -> None:
        if _form(theirs) != _form(data):
            raise Incomparable(_OTHER_FORM)
        self._features = list(
            map(_feature_map, _types(data), _columns(data), _types(theirs), _columns(theirs))
        )
        #: For each node type, the model's number of each node, or -1.
        self.numbers = [
            np.array(Vocabulary(theirs.node_ids(name)).numbers(data.node_ids(name)), np.int64)
            for name in node_types(data)
        ]

    def __call__(self, batch: "Subgraph") -> "Subgraph":
        """In place."""
        for nodes, numbers in zip(batch.node_stores, self.numbers, strict=True):
            nodes.n_id = to_torch(numbers[to_numpy(nodes.n_id)])
        stores = [*batch.node_stores, *batch.edge_stores]
        keys = ["x"] * len(batch.node_stores) + ["edge_attr"] * len(batch.edge_stores)
        for store, key, (places, shift) in zip(stores, keys, self._features, strict=True):
            if places is not None:
                store[key] = store[key][:, to_torch(places)]
            if np.any(shift):
                store[key] = (store[key] + to_torch(shift)).float()
        return batch


def node_types(data: GraphStore) -> list[str]:
    return [nodes["name"] for nodes in data.graph.nodes]


def _types(data: GraphStore) -> list[NodesOrEdges]:
    return [*data.graph.nodes, *data.graph.edges]


def _form(data: GraphStore) -> object:
    """What two graphs must have in common for one model to run on both."""
    types = [(part["name"], "x" in part) for part in _types(data)]
    has_classes = bool(data.num_classes)
    has_negatives = bool(data.config.num_negatives)
    return types, data.graph.seed_type["name"], has_classes, has_negatives


def _shape(part: NodesOrEdges) -> list[int]:
    return list(part["x"][0]["shape"][1:]) if "x" in part else []


def _columns(data: GraphStore) -> list[FeatureColumns]:
    """For each of its `_types`. A store that did not record them has at most its config's."""
    recorded: list[FeatureColumns] | None = (data.manifest.get("memory") or {}).get("features")
    if recorded is not None:
        return recorded
    config = data.config
    by_type: dict[object, tuple[str, ...]] = {}
    for nodes in config.nodes:
        by_type[nodes.type or NODE] = nodes.feature_columns
    for edges in config.edges:
        by_type[edges.type or EDGE] = edges.feature_columns
    columns = []
    for part in _types(data):
        names = by_type.get(tuple(part["name"]) if "ends" in part else part["name"], ())
        is_plain = _shape(part) == [len(names)] and not any(map(is_position, names))
        columns.append([(name, 1) for name in names] if is_plain else [])
    return columns


def _feature_map(
    ours: NodesOrEdges,
    our_columns: FeatureColumns,
    theirs: NodesOrEdges,
    their_columns: FeatureColumns,
) -> _FeatureMap:
    """Columns are found by their names, and the features of an array by their places."""
    centres = np.array(ours.get("centres", 0))
    places = None
    if our_columns and their_columns and our_columns != their_columns:
        places = _places(our_columns, their_columns)
        centres = np.broadcast_to(centres, _shape(ours))[places]
    elif _shape(ours) != _shape(theirs):
        raise Incomparable(_OTHER_FORM)
    return _FeatureMap(places=places, shift=np.subtract(centres, theirs.get("centres", 0)))


def _places(ours: FeatureColumns, theirs: FeatureColumns) -> np.ndarray:
    widths = dict(ours)
    stops = dict(zip(widths, np.cumsum(list(widths.values())).tolist(), strict=True))
    places: list[int] = []
    for wanted, width in theirs:
        name = wanted if wanted in widths else match_column(wanted, list(widths))
        if name is None:
            raise Incomparable(f"it needs the feature {wanted!r}, which is no longer there")
        if widths[name] != width:
            raise Incomparable(f"it needs {width} numbers in {wanted!r}, and not {widths[name]}")
        places += range(stops[name] - width, stops[name])
    return np.array(places)
