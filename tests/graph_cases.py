"""Small random graphs, and the outside partitioner that they are compared with."""

import functools
import warnings

import numpy as np
import pymetis
import torch
from scipy import sparse
from torch_geometric.data import Data, HeteroData


def random_edges(rng, sources, targets, count):
    """Distinct edges, so that their order within a part has no ties."""
    pairs = rng.choice(sources * targets, count, replace=False)
    return torch.from_numpy(np.stack(np.divmod(pairs, targets)))


def floats(rng, *shape):
    return torch.from_numpy(rng.random(shape, np.float32))


def plain_graph(seed=0, nodes=60, edges=300, time=None):
    rng = np.random.default_rng(seed)
    data = Data(x=floats(rng, nodes, 3), edge_index=random_edges(rng, nodes, nodes, edges))
    data.y = torch.from_numpy(rng.integers(0, 4, nodes))
    data.edge_attr = floats(rng, edges, 2)
    if time == "node":
        data.time = torch.from_numpy(rng.permutation(nodes))
    if time == "edge":
        data.edge_time = torch.from_numpy(rng.permutation(edges))
    return data


def typed_graph(seed=0, time=None, widths=(3, 3)):
    rng = np.random.default_rng(seed)
    data = HeteroData()
    sizes = {"user": 25, "item": 40}
    for (name, count), width in zip(sizes.items(), widths, strict=True):
        data[name].x = floats(rng, count, width)
        if time == "node":
            data[name].time = torch.from_numpy(rng.permutation(count))
    for name in [("user", "buys", "item"), ("item", "sold", "user"), ("item", "like", "item")]:
        data[name].edge_index = random_edges(rng, sizes[name[0]], sizes[name[2]], 120)
        data[name].edge_attr = floats(rng, 120, 2)
        if time == "edge":
            data[name].edge_time = torch.from_numpy(rng.permutation(120))
    return data


def communities(seed, nodes=4000, groups=16, edges=40_000, mixing=0.1):
    rng = np.random.default_rng(seed)
    sources = rng.integers(0, nodes, edges)
    near = rng.integers(0, nodes // groups, edges) * groups + sources % groups
    targets = np.where(rng.random(edges) < mixing, rng.integers(0, nodes, edges), near)
    return rng.permutation(nodes)[np.stack([sources, targets])]


def stored_edges(data):
    """All edges of a graph without types, in the input's order."""
    return data.graph.rows(data.graph.edges[0], "ends").read().T


def metis_cut(edges, nodes, parts):
    matrix = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (nodes, nodes))
    matrix = sparse.triu(matrix + matrix.T, 1)
    matrix = (matrix + matrix.T).tocsr()
    adjacency = pymetis.CSRAdjacency(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    )
    owner = np.array(pymetis.part_graph(parts, adjacency, recursive=False)[1])
    return int((owner[edges[0]] != owner[edges[1]]).sum())


def pyg_partition(data, assignment, parts, folder, monkeypatch):
    from torch_geometric.loader import ClusterData, cluster
    from torch_geometric.sampler import utils

    # PyG orders a part's nodes and edges by unstable sorts, which may break ties in any way.
    for module in (cluster, utils):
        monkeypatch.setattr(module, "index_sort", functools.partial(module.index_sort, stable=True))
    monkeypatch.setattr(ClusterData, "_metis", lambda *_: torch.from_numpy(assignment))
    with warnings.catch_warnings(action="ignore"):
        from torch_geometric.distributed import Partitioner

        Partitioner(data.clone(), parts, str(folder)).generate_partition()
