"""A stored graph: its types of nodes and edges, and their arrays."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import offsets_of, sort_into_bins
from raydata.core.presence import Presence, read_gone
from raydata.core.store.shards import Shard, Shards, decode_arrays, encode_arrays

_CHUNK_BYTES = 16 << 20


class RowChunk(TypedDict):
    file: Shard
    dtype: str
    shape: list[int]
    #: What `index_rows` gives.
    index: NotRequired[Shard]


#: An array of any length, as shards of consecutive rows. It has one chunk even if it is empty.
Chunks = list[RowChunk]


def index_rows(data: pa.Buffer) -> dict[str, np.ndarray]:
    """Where in a chunk's file the rows start, and a checksum of each, for reading them singly."""
    rows = decode_arrays(data)["rows"]
    return {"start": np.array([rows.ctypes.data - data.address]), "checksums": checksums_of(rows)}


def checksums_of(rows: np.ndarray) -> np.ndarray:
    return np.fromiter((zlib.crc32(row.data) for row in rows), np.uint32, len(rows))


class RowsWriter:
    def __init__(self, shards: Shards, max_rows: int | None = None, indexed: bool = False) -> None:
        self._shards = shards
        self._max_rows = max_rows
        self._indexed = indexed
        self._pending: list[np.ndarray] = []
        self._chunks: Chunks = []

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        limit = self._max_rows or max(1, _CHUNK_BYTES // max(rows[:1].nbytes, 1))
        count = sum(map(len, self._pending))
        if count >= limit:
            joined = self._join()
            full = count - count % limit
            for start in range(0, full, limit):
                self._write(joined[start : start + limit])
            self._pending = [joined[full:].copy()]

    def _join(self) -> np.ndarray:
        filled = [rows for rows in self._pending if len(rows)] or self._pending[:1]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)

    def _write(self, rows: np.ndarray) -> None:
        file = self._shards.put_arrays(rows=rows)
        self._chunks.append({"file": file, "dtype": rows.dtype.name, "shape": list(rows.shape)})
        if self._indexed:
            index = index_rows(encode_arrays(rows=rows))
            self._chunks[-1]["index"] = self._shards.put_arrays(**index)

    def finish(self) -> Chunks:
        if self._pending:
            rest = self._join()
            if len(rest) or not self._chunks:
                self._write(rest)
        return self._chunks


def put_rows(
    shards: Shards, blocks: Iterable[np.ndarray], max_rows: int | None = None, indexed: bool = False
) -> Chunks:
    writer = RowsWriter(shards, max_rows, indexed)
    for block in blocks:
        writer.add(block)
    return writer.finish()


def row_count(chunks: Chunks) -> int:
    return sum(chunk["shape"][0] for chunk in chunks)


class Rows:
    """Reads a stored array. It maps a chunk only while it uses it, as suits a task of ingest."""

    def __init__(self, shards: Shards, chunks: Chunks) -> None:
        self._shards = shards
        self._chunks = chunks
        self.starts = offsets_of(np.array([chunk["shape"][0] for chunk in chunks], np.int64))
        self.dtype = np.result_type(*{chunk["dtype"] for chunk in chunks})
        self.row_shape = tuple(chunks[0]["shape"][1:])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def chunk(self, number: int) -> np.ndarray:
        return self._shards.arrays(self._chunks[number]["file"])["rows"]

    def blocks(self) -> Iterator[np.ndarray]:
        for number in range(len(self._chunks)):
            yield self.chunk(number).astype(self.dtype, copy=False)

    def read(self) -> np.ndarray:
        return np.concatenate(list(self.blocks()))

    def take(self, indices: np.ndarray) -> np.ndarray:
        if len(self._chunks) == 1:
            return self.chunk(0).take(indices, axis=0)
        taken = np.empty((len(indices), *self.row_shape), self.dtype)
        numbers = np.searchsorted(self.starts, indices, "right") - 1
        order, bounds = sort_into_bins(numbers, len(self._chunks))
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            places = order[bounds[number] : bounds[number + 1]]
            taken[places] = self.chunk(number).take(indices[places] - self.starts[number], axis=0)
        return taken

    def take_sorted(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The same for ascending indices, a chunk at a time."""
        bounds = np.searchsorted(indices, self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            in_chunk = indices[bounds[number] : bounds[number + 1]] - self.starts[number]
            yield self.chunk(number).take(in_chunk, axis=0).astype(self.dtype, copy=False)


class _StoredRows(TypedDict):
    count: int
    x: NotRequired[Chunks]
    y: NotRequired[Chunks]
    time: NotRequired[Chunks]
    #: The labels in order of their numbers, if they were text.
    classes: NotRequired[list[str]]
    #: What was subtracted from each feature, if from any.
    centres: NotRequired[list[float]]
    #: Each one's place in `SPLITS`, or -1, if the input gave the splits.
    split: NotRequired[Chunks]


class StoredNodes(_StoredRows):
    name: str
    #: A table of the users' ids, unless they run from 0.
    ids: Shard | None
    #: The numbers of the nodes that only earlier versions had, if there are any.
    gone: NotRequired[Shard]


class StoredEdges(_StoredRows):
    #: The source type, the relation and the target type.
    name: list[str]
    #: int32 `[count, 2]`.
    ends: Chunks
    #: How many come before the mirrors that were added.
    given: int
    #: float32, for sampling.
    weight: NotRequired[Chunks]
    #: PyG's attributes of these names, which only batches have.
    edge_weight: NotRequired[Chunks]
    edge_type: NotRequired[Chunks]


class StoredPairs(StoredEdges):
    """Seeds that are given apart from the edges of their type, and pass no messages."""

    #: Whether a label is 0, which PyG gives to a pair that is no edge; and whether the rest are 1.
    has_negatives: bool
    is_binary: bool


#: The `StoredNodes` or `StoredEdges` of one type, for code that reads arrays of either.
NodesOrEdges = Mapping[str, Any]


class StoredSeeds(TypedDict):
    #: `nodes` or `edges`, and the place of the seeds' type among those.
    of: str
    type: int
    splits: dict[str, Chunks]
    pairs: NotRequired[StoredPairs]


class StoredGraph(TypedDict):
    typed: bool
    nodes: list[StoredNodes]
    edges: list[StoredEdges]
    seeds: StoredSeeds


class EdgeBlock(TypedDict):
    """The edges into the nodes of ranks [first, stop), as `partition.parts` has them."""

    file: Shard
    first: int
    stop: int
    edges: int


class GraphContent(TypedDict):
    """What the manifest holds."""

    graph: StoredGraph
    #: A `Ranking` for each node type.
    rankings: list[Shard]
    #: By part, and then by edge type.
    parts: list[list[list[EdgeBlock]]]
    #: Where the seeds are edges, the arrays of `sample.links`.
    links: NotRequired[Shard]
    #: With `locality: parts`, each node type's features in order of rank.
    features_by_part: NotRequired[list[Chunks]]


@dataclass(frozen=True)
class Graph:
    shards: Shards
    json: StoredGraph

    @property
    def typed(self) -> bool:
        return self.json["typed"]

    @property
    def nodes(self) -> list[StoredNodes]:
        return self.json["nodes"]

    @property
    def edges(self) -> list[StoredEdges]:
        return self.json["edges"]

    @property
    def seeds(self) -> StoredSeeds:
        return self.json["seeds"]

    @property
    def seeds_are_edges(self) -> bool:
        return self.seeds["of"] == "edges"

    @property
    def seed_type(self) -> NodesOrEdges:
        """What the splits are of: a type of node or of edge, or the pairs given for one."""
        if "pairs" in self.seeds:
            return self.seeds["pairs"]
        types = self.edges if self.seeds_are_edges else self.nodes
        return types[self.seeds["type"]]

    @property
    def node_offsets(self) -> np.ndarray:
        """Where each type starts, when all nodes are numbered one type after another."""
        return offsets_of(np.array([nodes["count"] for nodes in self.nodes], np.int64))

    @property
    def edge_offsets(self) -> np.ndarray:
        return offsets_of(np.array([edges["count"] for edges in self.edges], np.int64))

    def ends_of(self, edges: NodesOrEdges) -> tuple[int, int]:
        """The places of an edge type's source and target among the node types."""
        names = [nodes["name"] for nodes in self.nodes]
        return names.index(edges["name"][0]), names.index(edges["name"][2])

    def rows(self, owner: NodesOrEdges, key: str) -> Rows:
        return Rows(self.shards, owner[key])

    def ids_of(self, nodes: StoredNodes) -> pa.Array:
        """The users' ids, in order of the nodes' numbers."""
        if nodes["ids"] is None:
            return pa.array(np.arange(nodes["count"]))
        return self.shards.table(nodes["ids"])["id"].chunk(0)

    def presence_of(self, nodes: StoredNodes) -> Presence:
        return Presence(nodes["count"], read_gone(self.shards, nodes.get("gone")))

    def split(self, name: str) -> np.ndarray:
        splits = self.seeds["splits"]
        return self.rows(splits, name).read() if name in splits else np.zeros(0, np.int64)

    def by_type(self, values: np.ndarray) -> list[np.ndarray]:
        """One value for each node of the graph, as one array for each type."""
        return np.split(values, self.node_offsets[1:-1])
