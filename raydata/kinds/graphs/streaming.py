"""Partitioning in memory that grows with the nodes and not with the edges.

Label propagation over slices on disk joins nodes into small clusters, and the graph is contracted
until its edges are about as few as the first graph's nodes. METIS cuts that one, or KaMinPar
where METIS is not installed.
"""

import functools

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.order.hashing import mix, unit
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs import native
from raydata.kinds.graphs.adjacency import Adjacency, Builder, Slice
from raydata.kinds.graphs.moves import propose, sizes_of, waves, within

_ROUNDS = 5
#: A cluster holds at most this fraction of a part, which leaves METIS room to balance.
_CLUSTER_FRACTION = 1 / 16
_MIN_ARCS = 200_000


def partition(
    run: Ingestion, builder: Builder, adjacency: Adjacency, parts: int, seed: int
) -> np.ndarray:
    budget = max(_MIN_ARCS, adjacency.nodes)
    largest = max(1, int(adjacency.nodes / parts * _CLUSTER_FRACTION))
    weights = np.ones(adjacency.nodes, np.int64)
    places = np.arange(adjacency.nodes, dtype=np.int32)
    while adjacency.arcs > budget:
        clusters = _cluster(run, adjacency, weights, largest, seed)
        if (count := int(clusters.max()) + 1) > 0.95 * adjacency.nodes:
            break
        adjacency = builder.contract(adjacency, clusters, count)
        weights = sizes_of(clusters, weights, count)
        places = clusters[places]
    cut = functools.partial(_cut_coarse, weights, budget, parts, seed)
    (coarse,) = run.each(cut, [adjacency])
    return np.asarray(coarse[places])


def _cluster(
    run: Ingestion, adjacency: Adjacency, weights: np.ndarray, largest: int, seed: int
) -> np.ndarray:
    """The cluster of each node, numbered from 0."""
    labels = np.arange(adjacency.nodes, dtype=np.int32)
    for turn in range(_ROUNDS):
        moved = 0
        for number, wave in enumerate(waves(adjacency)):
            room = largest - sizes_of(labels, weights, len(labels))
            moves = propose(run, wave, labels, room > 0, seed, turn, number)
            moves = moves.only(moves.gain > 0).best_first()
            moves = moves.only(within(moves.to, weights[moves.nodes], room))
            labels[moves.nodes] = moves.to
            moved += len(moves.nodes)
        if moved < len(labels) // 50:
            break
    used = np.bincount(labels) > 0
    return np.asarray((np.cumsum(used, dtype=np.int32) - 1)[labels])


def _thinned(nodes: Slice, rate: float) -> tuple[np.ndarray, ...]:
    """Keeps an edge with a chance of `rate` for each unit of weight, in both directions or none."""
    sources, targets, weights = nodes.pairs()
    draws = unit(mix(np.minimum(sources, targets), np.maximum(sources, targets)))
    kept = draws < weights * rate
    return sources[kept], targets[kept], np.maximum(weights[kept], round(1 / rate))


def _cut_coarse(
    weights: np.ndarray, budget: int, parts: int, seed: int, adjacency: Adjacency
) -> np.ndarray:
    rate = 1.0
    if adjacency.arcs > budget:  # clustering stalled, as it does on a graph with no communities
        rate = budget / sum(int(one.pairs()[2].sum()) for one in adjacency.slices)
    kept = (_thinned(one, rate) for one in adjacency.slices)
    sources, targets, links = map(np.concatenate, zip(*kept, strict=True))
    indptr = offsets_of(np.bincount(sources, minlength=len(weights)))
    if not native.installed("metis"):
        return native.call("weighted_kaminpar", indptr, targets, parts, seed, weights, links)
    return native.call("metis", indptr, targets, parts, seed, False, weights, links)
