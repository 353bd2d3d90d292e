"""The graph that partitioners see: symmetric, with no loops or repeats, in slices of nodes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import arrow_view, distinct, pack, starts_of_runs, unpack
from raydata.core.io import storage
from raydata.core.order.hashing import mix
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import BinRun, Spill, gather_arrays, runs_of_bins, spill
from raydata.kinds.graphs.graph import Chunks, Graph, RowChunk, Rows, put_rows

#: Edges are shuffled into this many ranges of nodes, and a task takes a run of them.
BINS = 1024
#: Even a small graph is cut this finely, so that label propagation can work in waves.
_MIN_SLICES = 8
#: Few enough to stay in the processor's cache.
_CACHED_EDGES = 1 << 15


@dataclass(frozen=True)
class Slice:
    """The neighbours of nodes [first, stop): `indptr`, `indices`, and `weights` once contracted."""

    shards: Shards
    file: Shard
    first: int
    stop: int
    arcs: int

    def read(self) -> dict[str, np.ndarray]:
        return self.shards.arrays(self.file)

    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        arrays = self.read()
        nodes = np.arange(self.first, self.stop, dtype=np.int32)
        weights = arrays.get("weights", np.ones(self.arcs, np.int64))
        return np.repeat(nodes, np.diff(arrays["indptr"])), arrays["indices"], weights


@dataclass(frozen=True)
class Adjacency:
    slices: list[Slice]

    @property
    def nodes(self) -> int:
        return self.slices[-1].stop

    @property
    def arcs(self) -> int:
        """Twice the number of undirected edges."""
        return sum(nodes.arcs for nodes in self.slices)


def _bin_starts(nodes: int) -> np.ndarray:
    return np.arange(BINS + 1) * nodes // BINS


def _merge(keys: np.ndarray, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
    if weights is None:
        keys.sort()
        is_first = starts_of_runs(keys)
        return {"keys": keys if is_first.all() else keys[is_first]}
    order = np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(starts_of_runs(keys))
    return {"keys": keys[starts], "weights": np.add.reduceat(weights[order], starts)}


def _spill(
    scratch: Shards, nodes: int, keys: np.ndarray, weights: np.ndarray | None = None
) -> Spill:
    merged = _merge(keys, weights)
    bin_rows = np.searchsorted(merged["keys"], _bin_starts(nodes) << 32)
    table = pa.table({name: arrow_view(column) for name, column in merged.items()})
    return spill(scratch, table, bin_rows)


def _both_ways(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.concatenate([pack(sources, targets), pack(targets, sources)])


class _EdgeChunk(NamedTuple):
    """Edges of one type, and where the types of their ends start among all nodes."""

    ends: RowChunk
    source_offset: int
    target_offset: int


def _spill_clean(
    shards: Shards, scratch: Shards, nodes: int, backwards: bool, chunk: _EdgeChunk
) -> tuple[Spill, int]:
    """Also a hash of the edges minus that of their mirrors, which a symmetric graph sums to 0."""
    ends = Rows(shards, [chunk.ends]).chunk(0)
    keys = np.empty(len(ends), np.int64)
    filled = 0
    lean = 0
    for start in range(0, len(ends), _CACHED_EDGES):
        sources = ends[start : start + _CACHED_EDGES, 0] + chunk.source_offset
        targets = ends[start : start + _CACHED_EDGES, 1] + chunk.target_offset
        loops = sources == targets
        if loops.any():
            sources = sources[~loops]
            targets = targets[~loops]
        block = pack(targets, sources)
        if not backwards:
            mirrors = block
            block = pack(sources, targets)
            lean += int((mix(block.view("u8")) - mix(mirrors.view("u8"))).sum())
        keys[filled : filled + len(block)] = block
        filled += len(block)
    return _spill(scratch, nodes, keys[:filled]), lean


def _write_slice(scratch: Shards, nodes: int, bins: BinRun) -> Slice:
    first, stop = _bin_starts(nodes)[[bins.first, bins.stop]].tolist()
    merged = _merge(**gather_arrays(scratch, bins.spans))
    keys = merged.pop("keys")
    indptr = np.searchsorted(keys, np.arange(first, stop + 1) << 32)
    file = scratch.put_arrays(indptr=indptr, indices=keys.astype(np.int32), **merged)
    return Slice(scratch, file, first, stop, len(keys))


class AdjacencyBuilder:
    """Makes adjacencies in a scratch folder, with tasks of about `chunk_edges` arcs."""

    def __init__(self, run: Ingestion, folder: str, chunk_edges: int) -> None:
        self._run = run
        self._scratch = Shards(folder)
        self._chunk_edges = chunk_edges

    def clean(self, graph: Graph) -> Adjacency:
        offsets = graph.node_offsets.tolist()
        chunks = []
        for edges in graph.edges:
            source_type, target_type = graph.ends_of(edges)
            for ends in edges["ends"]:
                chunks.append(_EdgeChunk(ends, offsets[source_type], offsets[target_type]))
        work = functools.partial(_spill_clean, graph.shards, self._scratch, offsets[-1])
        results = list(self._run.each(functools.partial(work, False), chunks))
        if sum(lean for _, lean in results) % 2**64:  # or else every edge has its mirror already
            results += self._run.each(functools.partial(work, True), chunks)
        return self._build(offsets[-1], [spilled for spilled, _ in results])

    def contract(self, adjacency: Adjacency, clusters: np.ndarray, count: int) -> Adjacency:
        work = functools.partial(_spill_contracted, self._scratch, clusters, count)
        return self._build(count, list(self._run.each(work, adjacency.slices)))

    def _build(self, nodes: int, spills: list[Spill]) -> Adjacency:
        arcs = sum(spilled["bin_rows"][-1] for spilled in spills)
        runs = runs_of_bins(spills, min(2 * self._chunk_edges, arcs // _MIN_SLICES + 1), 0, BINS)
        write = functools.partial(_write_slice, self._scratch, nodes)
        slices = list(self._run.each(write, runs))
        for spilled in spills:  # which leaves their room in the page cache to the partitioner
            storage.delete(self._scratch.uri(spilled["file"]["shard"]))
        return Adjacency(slices)

    def coalesce(self, ends: Chunks, nodes: int, mirror: bool) -> Chunks:
        """Edges in sorted order, each once, and both ways if `mirror`. Loops stay."""
        shards = self._run.shards
        work = functools.partial(_spill_edges, shards, self._scratch, nodes, mirror)
        runs = runs_of_bins(list(self._run.each(work, ends)), self._chunk_edges, 0, BINS)
        written = self._run.each(functools.partial(_write_edges, shards, self._scratch), runs)
        return [chunk for chunks in written for chunk in chunks]


def _spill_contracted(scratch: Shards, clusters: np.ndarray, count: int, nodes: Slice) -> Spill:
    sources, targets, weights = nodes.pairs()
    sources = clusters[sources]
    targets = clusters[targets]
    apart = sources != targets
    return _spill(scratch, count, pack(sources[apart], targets[apart]), weights[apart])


def _spill_edges(
    shards: Shards, scratch: Shards, nodes: int, mirror: bool, chunk: RowChunk
) -> Spill:
    ends = Rows(shards, [chunk]).chunk(0)
    to_keys = _both_ways if mirror else pack
    return _spill(scratch, nodes, to_keys(ends[:, 0], ends[:, 1]))


def _write_edges(shards: Shards, scratch: Shards, bins: BinRun) -> Chunks:
    ends = np.stack(unpack(distinct(gather_arrays(scratch, bins.spans)["keys"])), axis=1)
    return put_rows(shards, [ends], max_rows=len(ends))
