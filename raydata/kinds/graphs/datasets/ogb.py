"""The node property graphs of the Open Graph Benchmark."""

import io
import pickle

import numpy as np

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.store.ingestion import Ingestion
from raydata.formats.options import TextOptions
from raydata.formats.text import TextFile
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.datasets.raw import RawFiles
from raydata.kinds.graphs.feeds import ComputedFeed, Feed, TableFeed
from raydata.kinds.graphs.graph import EDGE, NODE
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput
from raydata.records.roles import Roles

_HOST = "https://snap.stanford.edu/ogb/data/nodeproppred"
_EMBEDDINGS = "raw/mag_metapath2vec_emb.pt"
_SPLITS = {"train": "train", "val": "valid", "test": "test"}
_MAG_EDGES = [
    ("author", "affiliated_with", "institution"),
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "has_topic", "field_of_study"),
]
_CSV = TextOptions(delimiter=",", header=False, decimal=".")


def _table(raw: RawFiles, path: str, *roles: str) -> Feed:
    """The columns play `roles` in order. Without any, all are features."""
    columns = {role: f"column_{at}" for at, role in enumerate(roles)}
    return TableFeed([raw[path]], Roles(columns=columns, text=_CSV, features=None if roles else ()))


def _rows(raw: RawFiles, path: str) -> list[list[str]]:
    lines = TextFile.open(raw[path].uri, None).lines()
    return [line.strip().split(",") for _, line in lines if line.strip()]


def _split_paths(folder: str) -> dict[str, str]:
    return {split: f"split/{folder}/{name}.csv.gz" for split, name in _SPLITS.items()}


def _plain(
    config: GraphConfig, run: Ingestion, name: str, split: str, both_ways: bool
) -> GraphInput:
    paths = [f"raw/{n}.csv.gz" for n in ("edge", "num-node-list", "node-feat", "node-label")]
    edges, count, features, labels = paths
    raw = RawFiles(config, run, f"ogbn_{name}", edges)
    splits = _split_paths(split)
    raw.fetch(f"{_HOST}/{name}.zip", [*paths, *splits.values()])
    nodes = NodeInput(
        NODE,
        [_table(raw, features), _table(raw, labels, "y")],
        int(_rows(raw, count)[0][0]),
        splits={split: _table(raw, path, "id") for split, path in splits.items()},
    )
    ends = _table(raw, edges, "source", "target")
    return GraphInput([nodes], [EdgeInput(EDGE, [ends], add_reverse=both_ways)])


def products(config: GraphConfig, run: Ingestion) -> GraphInput:
    return _plain(config, run, "products", "sales_ranking", both_ways=True)


def arxiv(config: GraphConfig, run: Ingestion) -> GraphInput:
    return _plain(config, run, "arxiv", "time", both_ways=False)


def mag(config: GraphConfig, run: Ingestion) -> GraphInput:
    """Papers have their own features, and the other nodes metapath2vec embeddings."""
    counts = "raw/num-node-dict.csv.gz"
    splits = _split_paths("time/paper")
    features, labels = (f"raw/{name}/paper/{name}.csv.gz" for name in ("node-feat", "node-label"))
    edges = {name: f"raw/relations/{'___'.join(name)}/edge.csv.gz" for name in _MAG_EDGES}
    raw = RawFiles(config, run, "mag", features, other_layout="ogbn_mag")
    # PyG moves `split` into `raw`.
    if storage.stat(storage.join(raw.folder, "raw", splits["train"])):
        splits = {split: f"raw/{path}" for split, path in splits.items()}
    raw.fetch(f"{_HOST}/mag.zip", [counts, features, labels, *edges.values(), *splits.values()])
    raw.fetch("https://data.pyg.org/datasets/mag_metapath2vec_emb.zip", [_EMBEDDINGS])
    sizes = dict(zip(*_rows(raw, counts), strict=True))
    file = raw[_EMBEDDINGS]
    nodes = [
        NodeInput(
            "paper",
            [_table(raw, features), _table(raw, labels, "y")],
            int(sizes["paper"]),
            splits={split: _table(raw, path, "id") for split, path in splits.items()},
        )
    ]
    for name in ("author", "institution", "field_of_study"):
        feed = ComputedFeed("x", _embeddings, (file.uri, name), [file])
        nodes.append(NodeInput(name, [feed], int(sizes[name])))
    both_ways = [
        EdgeInput(name, [_table(raw, path, "source", "target")], add_reverse=True)
        for name, path in edges.items()
    ]
    return GraphInput(nodes, both_ways, typed=True)


def _embeddings(uri: str, node_type: str) -> np.ndarray:
    import torch

    try:
        file = io.BytesIO(storage.map_file(uri))
        by_type = torch.load(file, map_location="cpu", weights_only=True)
        return np.asarray(by_type[node_type].detach())
    except (pickle.UnpicklingError, RuntimeError, LookupError, EOFError) as error:
        raise InputError(
            f"{uri} holds no embeddings for {node_type} ({str(error)[:100]}). Delete it to fetch "
            "it again."
        ) from error
