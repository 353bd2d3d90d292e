"""A part's edges: those that point to its nodes, in blocks of consecutive targets.

Within a node type, a node's *rank* is its place when nodes are ordered by part and then by number.
A block holds the edges into ranks [first, stop) as `indptr`, `source`, `edge`, and perhaps `time`
and `weight`. Each target's edges are in order of time, if there is any, and then of the source's
rank.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import arrow_view, offsets_of, order_by, pack, sort_into_bins, unpack
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import BinRun, Spill, gather_arrays, runs_of_bins, spill
from raydata.kinds.graphs.graph import Chunks, EdgeBlock, Graph, put_rows
from raydata.kinds.graphs.partition.adjacency import BINS


@dataclass(frozen=True)
class Ranking:
    """The nodes of one type: `part` and `rank` by node, `node` by rank, and the parts' `starts`."""

    part: np.ndarray
    rank: np.ndarray
    node: np.ndarray
    starts: np.ndarray

    def nodes_of(self, part: int) -> np.ndarray:
        return self.node[self.starts[part] : self.starts[part + 1]].astype(np.int64)

    def is_in(self, part: int, ranks: np.ndarray) -> np.ndarray:
        first, stop = self.starts[part : part + 2].tolist()
        return np.asarray((ranks >= first) & (ranks < stop))

    @property
    def bins_per_part(self) -> int:
        return max(1, BINS // (len(self.starts) - 1))

    def bin_starts(self) -> np.ndarray:
        steps = np.arange(self.bins_per_part) * np.diff(self.starts)[:, None] // self.bins_per_part
        return np.append((self.starts[:-1, None] + steps).reshape(-1), self.starts[-1])


def put_rankings(graph: Graph, assignment: np.ndarray, parts: int) -> list[Shard]:
    rankings = []
    for part in graph.by_type(assignment):
        node, starts = sort_into_bins(part, parts)
        rank = np.empty(len(part), np.int32)
        rank[node] = np.arange(len(part))
        ranking = Ranking(part, rank, node.astype(np.int32), starts)
        rankings.append(graph.shards.put_arrays(**vars(ranking)))
    return rankings


def read_rankings(shards: Shards, files: list[Shard]) -> list[Ranking]:
    return [Ranking(**shards.arrays(file)) for file in files]


class _ChunkPlace(NamedTuple):
    edge_type: int
    chunk: int


def _scatter(graph: Graph, files: list[Shard], scratch: Shards, place: _ChunkPlace) -> Spill:
    edges = graph.edges[place.edge_type]
    rankings = read_rankings(graph.shards, files)
    source_type, target_type = graph.ends_of(edges)
    rows = graph.rows(edges, "ends")
    targets = rankings[target_type]
    ends = rows.chunk(place.chunk)
    first = int(rows.starts[place.chunk])
    keys = pack(targets.rank.take(ends[:, 1]), np.arange(len(ends), dtype=np.int32))
    keys.sort()
    ranks, order = unpack(keys)
    offsets = np.searchsorted(keys, targets.bin_starts() << 32)
    sources = np.ascontiguousarray(ends[:, 0]).take(order)
    columns = {"target": ranks, "source": rankings[source_type].rank.take(sources)}
    columns["edge"] = np.add(order, first, dtype=np.int32 if edges["count"] < 2**31 else np.int64)
    if "time" in edges:
        columns["time"] = graph.rows(edges, "time").take(columns["edge"])
    elif "time" in graph.nodes[source_type]:
        columns["time"] = graph.rows(graph.nodes[source_type], "time").take(sources)
    if "weight" in edges:
        columns["weight"] = graph.rows(edges, "weight").take(columns["edge"])
    table = pa.table({name: arrow_view(column) for name, column in columns.items()})
    return spill(scratch, table, offsets)


def scatter(
    graph: Graph, files: list[Shard], scratch: Shards, chunk_edges: int, run: Ingestion
) -> list[list[list[BinRun]]]:
    """Sort every chunk's edges by owner. Returns the runs of each part and each edge type."""
    places = [
        _ChunkPlace(edge_type, chunk)
        for edge_type, edges in enumerate(graph.edges)
        for chunk in range(len(edges["ends"]))
    ]
    spills: list[list[Spill]] = [[] for _ in graph.edges]
    with run.progress.stage("scatter", len(places), "chunks") as advance:
        done = run.each(functools.partial(_scatter, graph, files, scratch), places)
        for place, spilled in zip(places, done, strict=True):
            spills[place.edge_type].append(spilled)
            advance(1)
    ranking = read_rankings(graph.shards, files)[0]
    bins = ranking.bins_per_part
    return [
        [runs_of_bins(of_type, chunk_edges, part * bins, (part + 1) * bins) for of_type in spills]
        for part in range(len(ranking.starts) - 1)
    ]


class GatheredPart(TypedDict):
    #: By edge type.
    blocks: list[list[EdgeBlock]]
    nodes: int
    #: How many nodes of other parts have an edge into this one.
    halo: int
    #: Its edges, counted by the part that they come from.
    sources: list[int]
    #: With `locality: parts`, what `put_features` gives.
    features: NotRequired[list[Chunks]]


def gather_part(
    graph: Graph, rankings: list[Ranking], part: int, scratch: Shards, runs: list[list[BinRun]]
) -> GatheredPart:
    """Write a part's blocks."""
    blocks: list[list[EdgeBlock]] = []
    sources = np.zeros(len(rankings[0].starts) - 1, np.int64)
    in_halo = [np.zeros(len(ranking.part), bool) for ranking in rankings]
    for edges, runs_of_type in zip(graph.edges, runs, strict=True):
        source_type, target_type = graph.ends_of(edges)
        bin_starts = rankings[target_type].bin_starts()
        ranking = rankings[source_type]
        blocks.append([])
        for low, high, spans in runs_of_type:
            first, stop = bin_starts[[low, high]].tolist()
            columns = gather_arrays(scratch, spans)
            sort_keys = [name for name in ("target", "time", "source") if name in columns]
            order = order_by(*(columns[name] for name in sort_keys))
            degrees = np.bincount(columns.pop("target") - first, minlength=stop - first)
            columns = {name: column.take(order) for name, column in columns.items()}
            ranks = columns["source"]
            columns["source"] = ranking.node.take(ranks)
            outside = columns["source"][~ranking.is_in(part, ranks)]
            in_halo[source_type][outside] = True
            sources += np.bincount(ranking.part.take(outside), minlength=len(sources))
            sources[part] += len(ranks) - len(outside)
            file = graph.shards.put_arrays(indptr=offsets_of(degrees), **columns)
            blocks[-1].append({"file": file, "first": first, "stop": stop, "edges": len(order)})
    halo = int(sum(map(np.count_nonzero, in_halo)))
    nodes = sum(len(ranking.nodes_of(part)) for ranking in rankings)
    return {"blocks": blocks, "nodes": nodes, "halo": halo, "sources": sources.tolist()}


def put_features(graph: Graph, rankings: list[Ranking], part: int) -> list[Chunks]:
    """The features of a part's nodes of each type, in chunks that hold no others."""
    features: list[Chunks] = []
    for nodes, ranking in zip(graph.nodes, rankings, strict=True):
        if "x" in nodes:
            blocks = graph.rows(nodes, "x").take_sorted(ranking.nodes_of(part))
            features.append(put_rows(graph.shards, blocks, indexed=True))
        else:
            features.append([])
    return features


def read_column(
    shards: Shards, blocks: list[EdgeBlock], name: str, targets: Ranking
) -> Iterator[np.ndarray]:
    """`source`, `target`, `edge` or `time` of the blocks' edges."""
    for block in blocks:
        arrays = shards.arrays(block["file"])
        if name == "target":
            yield np.repeat(targets.node[block["first"] : block["stop"]], np.diff(arrays["indptr"]))
        else:
            yield arrays[name]
