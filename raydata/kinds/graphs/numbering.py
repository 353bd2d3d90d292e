"""The numbers that an earlier ingest into the same store gave to nodes and classes."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import StoreError
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.kinds.graphs.graph import NODE, Graph
from raydata.records.vocabulary import extended, warn_of_moves


def _listed(ids: pa.Array | int) -> pa.Array:
    return pa.array(np.arange(ids)) if isinstance(ids, int) else ids


def _classes(graph: Graph) -> dict[str, list[str]]:
    """By the name of a node type or a relation."""
    found = {nodes["name"]: nodes.get("classes") for nodes in graph.nodes}
    found |= {edges["name"][1]: edges.get("classes") for edges in graph.edges}
    return {name: classes for name, classes in found.items() if classes}


def id_maps(graph: Graph) -> list[Shard]:
    return [nodes["ids"] for nodes in graph.nodes if nodes["ids"]]


class Numbering:
    def __init__(self, before: Graph | None) -> None:
        self._before = before
        self._nodes = {nodes["name"]: nodes for nodes in before.nodes} if before else {}
        self._classes = _classes(before) if before else {}

    @property
    def key(self) -> list[Any]:
        ids = [[name, nodes["ids"], nodes["count"]] for name, nodes in self._nodes.items()]
        return [ids, self._classes] if self._before else []

    def nodes(self, name: str, found: pa.Array | int) -> pa.Array | int:
        """The ids in the order to number them. That is `found` itself if no number would move."""
        if self._before is None or name not in self._nodes:
            return found
        ids = extended(self._before.ids_of(self._nodes[name]), _listed(found))
        return found if ids.equals(_listed(found)) else ids

    def classes(self, owner: str, found: list[str]) -> list[str]:
        return list(dict.fromkeys([*self._classes.get(owner, ()), *found])) if found else []

    def warn_of_moves(self, graph: Graph, run: Ingestion) -> None:
        for nodes in graph.nodes:
            old = self._nodes.get(nodes["name"])
            if self._before and old and old["ids"] != nodes["ids"]:
                what = "the nodes" if nodes["name"] == NODE else f"the {nodes['name']!r} nodes"
                with contextlib.suppress(StoreError):  # the earlier store is damaged
                    warn_of_moves(run.warn, what, self._before.ids_of(old), graph.ids_of(nodes))
        for owner, classes in _classes(graph).items():
            if owner in self._classes:
                before = pa.array(self._classes[owner])
                warn_of_moves(run.warn, "the classes", before, pa.array(classes))
