"""Proves that the export gives each node, edge and split item one owner, and its own data.

It reads the files with torch and compares them with the input's rows, not with the parts' shards.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raydata.core.errors import StoreError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import read_json
from raydata.kinds.graphs import export
from raydata.kinds.graphs.export import ExportLayout
from raydata.kinds.graphs.graph import Graph, NodesOrEdges

_STEP = 1 << 21


class _ExportCheck:
    def __init__(self, graph: Graph, layout: ExportLayout, parts: int) -> None:
        self.graph = graph
        self.layout = layout
        self.parts = parts
        #: The file being looked at.
        self.path = layout.meta

    def load(self, path: str) -> Any:
        import torch

        self.path = path
        uri = storage.join(self.graph.shards.root, path)
        with storage.Reader(uri) as reader, zipfile.ZipFile(reader) as archive:
            self.require(archive.testzip() is None, "its checksum is wrong")
        local = storage.is_local(uri)
        file = uri if local else io.BytesIO(storage.read_bytes(uri))
        value = torch.load(file, weights_only=True, mmap=local)
        return tensors.map_leaves(lambda tensor: tensor.numpy(), value, torch.is_tensor)

    def require(self, holds: bool | np.bool_, problem: str) -> None:
        if not holds:
            raise StoreError(problem)

    def same(self, exported: np.ndarray, wanted: np.ndarray, problem: str) -> None:
        self.require(np.array_equal(exported, wanted, equal_nan=wanted.dtype.kind == "f"), problem)

    def of_type(self, part: int, file: str) -> Callable[[NodesOrEdges], Any]:
        """A part's file, as a function from a type to its entry."""
        content = self.load(self.layout.part(part, file))
        if not self.graph.typed:
            return lambda owner: content

        def entry(owner: NodesOrEdges) -> Any:
            name = owner["name"]
            return content.get(name if isinstance(name, str) else tuple(name))

        return entry

    def own_rows(
        self, exported: np.ndarray, owner: NodesOrEdges, key: str, ids: np.ndarray
    ) -> None:
        rows = self.graph.rows(owner, key)
        what = {"x": "features", "time": "times"}[key]
        self.require(len(exported) == len(ids), f"it has {what} for {len(exported)} of {len(ids)}")
        step = max(1, _STEP // int(np.prod(rows.row_shape)))
        for start in range(0, len(ids), step):
            block = slice(start, start + step)
            self.same(exported[block], rows.take(ids[block]), f"some {what} are not their owner's")

    def nodes(self) -> list[np.ndarray]:
        graph = self.graph
        owners = [self.load(self.layout.owners("node", nodes["name"])) for nodes in graph.nodes]
        for nodes, owner in zip(graph.nodes, owners, strict=True):
            placed = np.isin(owner, np.arange(self.parts)).sum()
            self.require(placed == len(owner) == nodes["count"], "some nodes have no part")
        for part in range(self.parts):
            entry = self.of_type(part, "node_feats")
            for nodes, owner, offset in zip(graph.nodes, owners, graph.node_offsets, strict=False):
                exported = entry(nodes)
                ids = np.flatnonzero(owner == part)
                self.same(exported["global_id"], ids + offset, "its nodes differ from the node map")
                if "x" in nodes:
                    self.own_rows(exported["feats"]["x"], nodes, "x", ids)
                if "time" in nodes:
                    self.own_rows(exported["time"], nodes, "time", np.arange(nodes["count"]))
        return owners

    def edges(self, node_owners: list[np.ndarray]) -> None:
        graph = self.graph
        owners = [self.load(self.layout.owners("edge", edges["name"])) for edges in graph.edges]
        seen = np.zeros(graph.edge_offsets[-1], bool)
        total = 0
        for part in range(self.parts):
            structure = self.of_type(part, "graph")
            numbers = []
            for edges, owner, offset in zip(graph.edges, owners, graph.edge_offsets, strict=False):
                exported = structure(edges)
                targets = node_owners[graph.ends_of(edges)[1]]
                seen[exported["edge_id"]] = True
                ids = exported["edge_id"] - offset
                total += len(ids)
                numbers.append(ids)
                for start in range(0, len(ids), _STEP):
                    block = slice(start, start + _STEP)
                    ends = np.stack([exported["row"][block], exported["col"][block]], axis=1)
                    wanted = graph.rows(edges, "ends").take(ids[block])
                    self.same(ends, wanted, "some edges join other nodes than in the input")
                    mine = (targets[ends[:, 1]] == part) & (owner[ids[block]] == part)
                    self.require(mine.all(), "some edges belong to another part, by the maps")
            features = self.of_type(part, "edge_feats")
            for edges, ids in zip(graph.edges, numbers, strict=True):
                if "x" in edges:
                    self.same(features(edges)["global_id"], ids, "its edges are not the part's")
                    self.own_rows(features(edges)["feats"]["edge_attr"], edges, "x", ids)
                if "time" in edges:
                    self.own_rows(features(edges)["edge_time"], edges, "time", ids)
        self.path = storage.parent(self.layout.meta)
        self.require(seen.all() and total == len(seen), "some edges are in no part, or in two")

    def seeds(self) -> None:
        graph = self.graph
        if "y" in graph.seed_type:
            labels = graph.rows(graph.seed_type, "y").read()
            self.same(self.load(self.layout.label), labels, "the labels are not the input's")
        for split in SPLITS:
            for part, seeds in enumerate(np.array_split(graph.split(split), self.parts)):
                exported = self.load(self.layout.split(split, part))
                problem = "it holds other items"
                if graph.seeds_are_edges:
                    for name, wanted in export.seed_edges(graph, seeds).items():
                        self.same(exported[name], wanted, problem)
                else:
                    self.same(exported, seeds, problem)


def export_problems(graph: Graph, layout: ExportLayout, parts: int) -> Iterator[str]:
    check = _ExportCheck(graph, layout, parts)
    root = graph.shards.root
    malformed = (LookupError, TypeError, ValueError, RuntimeError, AttributeError)
    try:
        written = read_json(storage.join(root, layout.meta))
        check.require(written == export.meta(graph, parts), "it describes another graph")
        check.edges(check.nodes())
        check.seeds()
    except FileNotFoundError:
        yield f"{storage.join(root, check.path)} is missing. Run the ingest again."
    except (StoreError, zipfile.BadZipFile, pickle.UnpicklingError, *malformed) as error:
        yield f"{storage.join(root, check.path)} is wrong: {error}. Run the ingest again."
