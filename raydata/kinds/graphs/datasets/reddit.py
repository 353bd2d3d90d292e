"""The Reddit graph of Hamilton, Ying and Leskovec, as DGL distributes it."""

import numpy as np

from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.datasets.raw import RawFiles
from raydata.kinds.graphs.feeds import MemoryFeed, NpzFeed, read_member
from raydata.kinds.graphs.graph import EDGE, NODE
from raydata.kinds.graphs.inputs import EdgeInput, GraphInput, NodeInput


def describe(config: GraphConfig, run: Ingestion) -> GraphInput:
    paths = ["reddit_data.npz", "reddit_graph.npz"]
    raw = RawFiles(config, run, "raw", paths[0])
    raw.fetch("https://data.dgl.ai/dataset/reddit.zip", paths)
    data = raw[paths[0]]
    graph = raw[paths[1]]
    codes, labels = (np.concatenate([*read_member(data.uri, m)]) for m in ("node_types", "label"))
    nodes = NodeInput(
        NODE,
        [NpzFeed(data, np.float32, x="feature"), MemoryFeed("y", labels.astype(np.int64), "label")],
        len(codes),
        splits={s: MemoryFeed("id", codes == code, s) for code, s in enumerate(SPLITS, 1)},
    )
    ends = NpzFeed(graph, np.int64, source="row", target="col")
    return GraphInput([nodes], [EdgeInput(EDGE, [ends], coalesce=True)])
