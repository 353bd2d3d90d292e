"""Neighbour sampling across parts, with randomness from hashes.

All splits share one copy of the edges. The sampler draws as if nothing were hidden, and then
replaces the hidden edges, which keeps the choice uniform and a hub's cost low.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.order.hashing import mix
from raydata.kinds.graphs.graph import EdgeBlock, Graph
from raydata.kinds.graphs.partition.parts import Ranking
from raydata.kinds.graphs.sample import kernels
from raydata.kinds.graphs.sample.kernels import Hidden


def _empty(dtype: type) -> np.ndarray:
    """Read-only, as mapped arrays are, so that the kernels are compiled once for both."""
    return np.frombuffer(b"", dtype)


_NO_WEIGHTS = _empty(np.float32)
NOTHING_HIDDEN = Hidden(
    links=_empty(np.int32),
    splits=_empty(np.int8),
    last_split=0,
    from_all=np.zeros(0, np.int64),
    from_group=np.zeros(0, np.int64),
)


@dataclass(frozen=True, kw_only=True)
class Draws:
    """How a subgraph's edges are chosen."""

    #: For each edge type, and each hop.
    fanouts: Sequence[Sequence[int]]
    #: A hash for each group. A node's draw depends on it, and not on the rest of the batch.
    keys: np.ndarray
    #: For each group, the latest time that its edges may have.
    times: np.ndarray | None = None
    last: bool = False
    by_weight: bool = True
    #: By edge type.
    hidden: Mapping[int, Hidden] = field(default_factory=dict)


def comparable(times: np.ndarray) -> np.ndarray:
    """The compiler has no half floats."""
    return times.astype(np.float32) if times.dtype == np.float16 else times


def group_by_range(values: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each range `[starts[i], starts[i + 1])` that holds values: `i`, and where they are."""
    order, bounds = kernels.group_by_range(values, starts)
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        yield number, order[bounds[number] : bounds[number + 1]]


class Neighbours:
    """The edges of one type, looked up by target."""

    def __init__(
        self, graph: Graph, number: int, blocks: list[EdgeBlock], targets: Ranking
    ) -> None:
        self._shards = graph.shards
        self._number = number
        self._blocks = blocks
        self._rank = targets.rank
        self._starts = np.array([*(block["first"] for block in blocks), len(targets.rank)])
        self._block = functools.cache(self._map)

    def _map(self, number: int) -> dict[str, np.ndarray]:
        block = self._shards.arrays(self._blocks[number]["file"])
        if "time" in block:
            block["time"] = comparable(block["time"])
        return block

    def sample(self, targets: np.ndarray, hop: int, draws: Draws) -> np.ndarray:
        """`[3, edges]`: the source's key, the place among `targets`, and the edge's number."""
        fanout = draws.fanouts[self._number][hop]
        if not (fanout and len(targets)):
            return np.zeros((3, 0), np.int64)
        ranks = self._rank[targets.astype(np.int32)]
        spans = np.empty((len(targets), 2), np.int64)
        groups = [
            (number, self._block(number), places)
            for number, places in group_by_range(ranks, self._starts)
        ]
        _, first_block, _ = groups[0]
        timed = draws.times is not None and "time" in first_block
        for number, block, places in groups:
            kernels.find_edges(block["indptr"], self._starts[number], ranks, places, spans)
            if timed:
                kernels.cut_at_times(block["time"], draws.times, targets, places, spans)
        degrees = spans[:, 1] - spans[:, 0]
        offsets = offsets_of(degrees if fanout < 0 else np.minimum(degrees, fanout))
        drawn = np.empty((3, offsets[-1]), np.int64)
        keys = mix(draws.keys, self._number)
        hidden = draws.hidden.get(self._number, NOTHING_HIDDEN)
        last = timed and draws.last
        weighted = draws.by_weight and "weight" in first_block
        picking = targets, keys, spans, offsets, drawn[2]
        kernels.choose_for_all(*picking)
        for _, block, places in groups:
            if weighted or last or len(hidden.links):
                weights = block["weight"] if weighted else _NO_WEIGHTS
                kernels.choose_again(block["edge"], weights, hidden, last, places, *picking)
            kernels.fetch(block["source"], block["edge"], places, targets, spans, offsets, drawn)
        if weighted or len(hidden.links):
            return drawn.compress(drawn[2] >= 0, axis=1)
        return drawn


class Reached:
    """The nodes of one type in a subgraph, in order of arrival. A key is (group, node)."""

    def __init__(self, nodes: int, disjoint: bool, seeds: np.ndarray | None = None) -> None:
        """`seeds` are keys, each of which gets a place even if it repeats."""
        self._nodes = nodes
        self._disjoint = disjoint
        self._known = np.zeros(0, np.int64) if seeds is None else seeds
        self._count = len(self._known)
        self._table = np.zeros(0, np.int32)
        self._direct = False

    @property
    def keys(self) -> np.ndarray:
        return self._known[: self._count]

    def to_places(self, keys: np.ndarray) -> None:
        """Replace each key by its place, which is at the end for a new one."""
        if not len(keys):
            return
        most = self._count + len(keys)
        if most > len(self._known):
            known = np.empty(most, np.int64)
            known[: self._count] = self.keys
            self._known = known
        if not self._direct and 2 * most > len(self._table):
            # An entry for every node needs no hashing, and is worth it unless most stay unused.
            self._direct = not self._disjoint and self._nodes <= 32 * most
            size = self._nodes if self._direct else 2 << most.bit_length()
            self._table = np.zeros(size, np.int32)
            kernels.index_keys(self._table, self._direct, self.keys)
        self._count = kernels.to_places(self._table, self._direct, self._known, self._count, keys)


@dataclass
class Subgraph:
    nodes: list[Reached]
    #: For each edge type, `[3, edges]`: the places of both ends, and the edge's number.
    edges: list[np.ndarray]
    #: How many arrived at each hop, by type.
    node_counts: list[list[int]]
    edge_counts: list[list[int]]


def expand(
    graph: Graph, neighbours: Sequence[Neighbours], nodes: list[Reached], draws: Draws
) -> Subgraph:
    """Grow a subgraph from the seeds in `nodes`."""
    bounds = [[0, len(reached.keys)] for reached in nodes]
    drawn_by_type = [[np.zeros((3, 0), np.int64)] for _ in neighbours]
    for hop in range(len(draws.fanouts[0])):
        for number, edges in enumerate(graph.edges):
            source_type, target_type = graph.ends_of(edges)
            start, stop = bounds[target_type][hop : hop + 2]
            drawn = neighbours[number].sample(nodes[target_type].keys[start:stop], hop, draws)
            nodes[source_type].to_places(drawn[0])
            drawn[1] += start
            drawn_by_type[number].append(drawn)
        for hop_bounds, reached in zip(bounds, nodes, strict=True):
            hop_bounds.append(len(reached.keys))
    return Subgraph(
        nodes,
        [np.concatenate(hops, axis=1) for hops in drawn_by_type],
        [np.diff(hop_bounds).tolist() for hop_bounds in bounds],
        [[hop.shape[1] for hop in hops[1:]] for hops in drawn_by_type],
    )
