"""What a graph's store keeps from one ingest to the next: its numbers, and its seeds' splits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from raydata.core.errors import StoreError
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes, Manifest
from raydata.formats.columns import hash_ids
from raydata.kinds.graphs.graph import Graph, NodesOrEdges, Rows, StoredGraph, StoredNodes
from raydata.records.numbering import IngestKeys, StoredNumbers, read_ids
from raydata.records.split_memory import KeyedSamples, KnownSplits
from raydata.records.splits import Splits


class SeedMemory(TypedDict):
    #: The arrays of `KeyedSamples`.
    present: Shard
    #: The `KnownSplits` of the seeds of earlier versions.
    gone: Shard | None


#: The name and the width of each column that gave features, in their order. An array has none.
FeatureColumns = list[tuple[str, int]]


class GraphMemory(TypedDict):
    keys: IngestKeys
    numbers: StoredNumbers
    seeds: SeedMemory
    #: For each type of node, and then of edge.
    features: list[FeatureColumns]


def numbers_of(graph: StoredGraph) -> StoredNumbers:
    """Classes go by the name of their node type or relation."""
    by_owner = {nodes["name"]: nodes.get("classes") for nodes in graph["nodes"]}
    by_owner |= {edges["name"][1]: edges.get("classes") for edges in graph["edges"]}
    return StoredNumbers(
        nodes={nodes["name"]: nodes["ids"] or nodes["count"] for nodes in graph["nodes"]},
        names={owner: classes for owner, classes in by_owner.items() if classes},
    )


def seed_keys(shards: Shards, nodes: list[StoredNodes], owner: NodesOrEdges) -> np.ndarray:
    """For each node a hash of its id, and for each given edge one of its ends' ids and its time.

    An edge and its mirror have the same, as they share a split.
    """
    ids = {of_type["name"]: of_type["ids"] or of_type["count"] for of_type in nodes}

    def hashes(node_type: str) -> np.ndarray:
        return hash_ids(read_ids(shards, ids[node_type]).entries)

    if "ends" not in owner:
        return hashes(owner["name"])
    source_type, _, target_type = owner["name"]
    ends = Rows(shards, owner["ends"]).read()[: owner["given"]]
    parts = [hashes(source_type)[ends[:, 0]], hashes(target_type)[ends[:, 1]]]
    if source_type == target_type:
        parts = [np.minimum(*parts), np.maximum(*parts)]
    if "time" in owner:
        parts.append(_bits(Rows(shards, owner["time"]).read()[: owner["given"]]))
    return mix(*parts)


def _bits(numbers: np.ndarray) -> np.ndarray:
    """The same for a number of any type."""
    return numbers.astype(np.float64).view(np.uint64)


def _label_hashes(graph: Graph, seeds: np.ndarray) -> np.ndarray:
    total = np.zeros(len(seeds), np.uint64)
    if "y" in graph.seed_type and len(seeds):
        labels = graph.rows(graph.seed_type, "y").take(seeds).reshape(len(seeds), -1)
        for place, column in enumerate(labels.T):
            total += mix(place, _bits(column))
    return total


def _samples_of(graph: Graph) -> KeyedSamples:
    by_split = [graph.split(split) for split in SPLITS]
    seeds = np.concatenate(by_split)
    return KeyedSamples(
        keys=seed_keys(graph.shards, graph.nodes, graph.seed_type)[seeds],
        codes=np.repeat(np.arange(len(SPLITS), dtype=np.int8), list(map(len, by_split))),
        labels=_label_hashes(graph, seeds),
    )


class RememberedSeeds(NamedTuple):
    memory: SeedMemory
    changes: Changes


@dataclass(frozen=True, kw_only=True)
class EarlierSeeds:
    """The seeds of the last version, if there is one. It is cheap to send to a task."""

    shards: Shards
    graph: StoredGraph | None = None
    #: A release left none.
    memory: SeedMemory | None = None
    #: What its config held out.
    splits: Splits | None = None

    @classmethod
    def of(
        cls, shards: Shards, previous: Manifest | None, defaults: Mapping[str, Any]
    ) -> "EarlierSeeds":
        """`defaults` are a named dataset's own options."""
        if previous is None:
            return cls(shards=shards)
        options = {**defaults, **previous["config"]}
        memory = previous.get("memory")
        return cls(
            shards=shards,
            graph=previous["content"]["graph"],
            memory=memory["seeds"] if memory else None,
            splits=Splits(
                val=options.get("val_ratio", 0),
                test=options.get("test_ratio", 0),
                seed=options.get("seed", 0),
            ),
        )

    def known(self, owner: NodesOrEdges, splits: Splits) -> KnownSplits:
        """The splits to keep for today's seeds. None is kept against an option that changed."""
        return self._known(self._present()) if self._binds(owner, splits) else KnownSplits()

    def remember(self, splits: Splits, stored: StoredGraph) -> RememberedSeeds:
        graph = Graph(self.shards, stored)
        now = _samples_of(graph)
        before = self._present()
        gone = self._known(before) if self._binds(graph.seed_type, splits) else KnownSplits()
        memory = SeedMemory(
            present=self.shards.put_arrays(**now._asdict()),
            gone=gone.without(now.keys).put(self.shards),
        )
        unit = f"seed {graph.seeds['of']}"
        if self.graph is None:
            return RememberedSeeds(memory, Changes(unit=unit))
        return RememberedSeeds(memory, now.changes_since(before, unit))

    def _binds(self, owner: NodesOrEdges, splits: Splits) -> bool:
        if self.graph is None or self.splits is None or not splits.has_ratios:
            return False
        before = Graph(self.shards, self.graph).seed_type
        if ("ends" in before) != ("ends" in owner):
            return False
        if "ends" in owner and ("time" in before) != ("time" in owner):
            return False
        by_time = "ends" in owner and "time" in owner
        seed = self.splits.seed if by_time else splits.seed
        is_same = replace(splits, seed=seed, keys=self.splits.keys) == self.splits
        return is_same and before["name"] == owner["name"]

    def _known(self, present: KeyedSamples) -> KnownSplits:
        gone = KnownSplits.read(self.shards, self.memory["gone"] if self.memory else None)
        return gone.updated(present.splits)

    def _present(self) -> KeyedSamples:
        if self.memory:
            return KeyedSamples(**self.shards.arrays(self.memory["present"]))
        if self.graph is None:
            return KeyedSamples.none()
        try:
            return _samples_of(Graph(self.shards, self.graph))
        except StoreError as error:
            raise StoreError(
                f"{self.shards.root} has lost the seeds of its last version, so it cannot keep "
                "their splits. Put its shards back from a backup, or split anew with `--fresh`."
            ) from error
