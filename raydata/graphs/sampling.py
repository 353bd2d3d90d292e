"""Neighbour sampling across parts, with randomness from hashes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydata.core.order.hashing import below, mix
from raydata.core.ragged import offsets_of, ranges
from raydata.core.sorting import order_by, pack, starts_of_runs, unpack
from raydata.graphs.graph import EdgeBlock, Graph
from raydata.graphs.parts import Ranking
from raydata.graphs.rows import group_by_range


def choose(degrees: np.ndarray, fanout: int, keys: np.ndarray) -> np.ndarray:
    """`fanout` distinct numbers below each of `degrees`, by Floyd's algorithm."""
    chosen = np.empty((fanout, len(degrees)), np.int64)
    for turn in range(fanout):
        last = degrees - fanout + turn
        drawn = below(mix(keys + np.uint64(turn)), last + 1)
        chosen[turn] = np.where((chosen[:turn] == drawn).any(axis=0), last, drawn)
    return chosen.T


def _first_after(times: np.ndarray, low: np.ndarray, high: np.ndarray, limit: np.ndarray) -> Any:
    """A binary search in each of the sorted ranges [low, high)."""
    low, high = low.copy(), high.copy()
    while len(active := np.flatnonzero(low < high)):
        middle = (low[active] + high[active]) // 2
        early = times[middle] <= limit[active]
        low[active[early]], high[active[~early]] = middle[early] + 1, middle[~early]
    return low


class Neighbours:
    """The edges of one type, looked up by target."""

    def __init__(self, graph: Graph, blocks: list[EdgeBlock], targets: Ranking) -> None:
        self._rank = targets.rank
        self._starts = np.array([*(block["first"] for block in blocks), len(targets.rank)])
        self._block = functools.cache(lambda number: graph.shards.arrays(blocks[number]["file"]))

    def sample(
        self, nodes: np.ndarray, fanout: int, keys: np.ndarray, times: np.ndarray | None, last: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How many edges each node gets, and their sources and numbers, node after node."""
        ranks, (starts, stops) = self._rank[nodes], np.zeros((2, len(nodes)), np.int64)
        groups = list(group_by_range(ranks, self._starts))
        for number, places in groups:
            block, own = self._block(number), ranks[places] - self._starts[number]
            low, high = block["indptr"][own], block["indptr"][own + 1]
            if times is not None and "time" in block:
                high = _first_after(block["time"], low, high, times[places])
                low = np.maximum(low, high - fanout) if last and fanout >= 0 else low
            starts[places], stops[places] = low, high
        degrees = stops - starts
        counts = degrees if fanout < 0 else np.minimum(degrees, fanout)
        offsets, picks = offsets_of(counts), ranges(starts, counts)
        if len(many := np.flatnonzero(counts < degrees)):
            drawn = starts[many, None] + choose(degrees[many], fanout, keys[many])
            picks[offsets[many, None] + np.arange(fanout)] = drawn
        sources, edges = np.empty((2, len(picks)), np.int64)
        for number, places in groups:
            block, slots = self._block(number), ranges(offsets[places], counts[places])
            sources[slots], edges[slots] = (
                block["source"][picks[slots]],
                block["edge"][picks[slots]],
            )
        return counts, sources, edges


@dataclass
class Reached:
    """The nodes of one type in a subgraph, in order of arrival. A key is (group, node)."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, groups: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The place of each node, which is at the end for a new one."""
        keys, known = np.concatenate([self.keys, pack(groups, nodes)]), len(self.keys)
        order = order_by(*unpack(keys))
        starts = starts_of_runs(keys[order])
        first = np.zeros(len(keys), bool)
        first[order[starts]] = True
        places = np.empty(len(keys), np.int64)
        places[order] = (np.cumsum(first) - 1)[order[starts]][np.cumsum(starts) - 1]
        self.keys = keys[first]
        return places[known:]


@dataclass
class Subgraph:
    nodes: list[Reached]
    #: For each edge type, `[3, edges]`: the places of both ends, and the edge's number.
    edges: list[np.ndarray]
    #: How many arrived at each hop, by type.
    node_counts: list[list[int]] = field(default_factory=list)
    edge_counts: list[list[int]] = field(default_factory=list)


def expand(
    graph: Graph,
    neighbours: Sequence[Neighbours],
    nodes: list[Reached],
    fanouts: Sequence[Sequence[int]],
    keys: np.ndarray,
    times: np.ndarray | None,
    last: bool,
) -> Subgraph:
    """Grow a subgraph from the seeds in `nodes`. `keys` and `times` have an entry for each group.

    A node's draw depends on its group's key and on itself, and not on the rest of the batch.
    """
    bounds = [[0, len(reached.keys)] for reached in nodes]
    found = [[np.zeros((3, 0), np.int64)] for _ in neighbours]
    for hop in range(len(fanouts[0])):
        for number, edges in enumerate(graph.edges):
            source_type, target_type = graph.ends_of(edges)
            start, stop = bounds[target_type][hop : hop + 2]
            groups, targets = unpack(nodes[target_type].keys[start:stop])
            counts, sources, numbers = neighbours[number].sample(
                targets,
                fanouts[number][hop],
                mix(keys[groups], number, targets),
                None if times is None else times[groups],
                last,
            )
            places = nodes[source_type].add(np.repeat(groups, counts), sources)
            found[number].append(
                np.stack([places, np.repeat(np.arange(start, stop), counts), numbers])
            )
        for own, reached in zip(bounds, nodes, strict=True):
            own.append(len(reached.keys))
    return Subgraph(
        nodes,
        [np.concatenate(hops, axis=1) for hops in found],
        [np.diff(own).tolist() for own in bounds],
        [[hop.shape[1] for hop in hops[1:]] for hops in found],
    )
