"""Public graphs by name, read from their raw files."""

from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.datasets import movielens, ogb, planetoid, reddit
from raydata.kinds.graphs.inputs import GraphInput


def describe(config: GraphConfig, run: Ingestion) -> GraphInput:
    readers = {
        "ogbn-products": ogb.products,
        "ogbn-arxiv": ogb.arxiv,
        "ogbn-mag": ogb.mag,
        "Reddit": reddit.describe,
        "MovieLens": movielens.describe,
    }
    return readers.get(str(config.dataset), planetoid.describe)(config, run)
