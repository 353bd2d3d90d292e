"""What a store of relations keeps from one ingest to the next.

An edge's split is a hash of its nodes' ids, which needs no memory. Releases hashed otherwise, so a
store of theirs remembers the pairs of nodes that it has elsewhere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from raydata.core.arrays import unpack
from raydata.core.errors import ConfigError, StoreError
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes, Manifest
from raydata.formats.columns import hash_ids
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.relations.inputs import FamilyInput
from raydata.kinds.relations.layout import EdgeArrays, Relation, RelationsContent, StoredNodeType
from raydata.records.numbering import IngestKeys, StoredNumbers, read_ids
from raydata.records.split_memory import KeyedSamples, KnownSplits
from raydata.records.splits import NO_SPLIT, Splits


class KeptSplits(TypedDict, total=False):
    """`KnownSplits` that go before the hash."""

    #: Of the pairs of nodes that have an edge which the hash would put elsewhere.
    pairs: Shard | None
    #: Of those pairs' edges that are not in their pair's split.
    edges: Shard | None


class RelationsMemory(TypedDict):
    keys: IngestKeys
    numbers: StoredNumbers
    splits: KeptSplits


def numbers_of(content: RelationsContent) -> StoredNumbers:
    """A family's relations go by its number, which lasts, since two may have one name."""
    names: dict[str, list[str]] = {}
    for row in content["relations"]:
        relation = Relation(*row)
        names.setdefault(str(relation.family), []).append(relation.name)
    return StoredNumbers(
        nodes={nodes["name"]: nodes["ids"] for nodes in content["nodes"]}, names=names
    )


def in_earlier_order(families: list[FamilyInput], before: RelationsContent) -> list[FamilyInput]:
    """The store's families at their numbers, and then the new. One that is gone has no edges."""
    relations = [Relation(*row) for row in before["relations"]]
    rest = list(families)
    ordered = []
    for number, name in enumerate(before["families"]):
        names = [family.name for family in rest]
        if name in names:
            ordered.append(rest.pop(names.index(name)))
            continue
        members = [relation for relation in relations if relation.family == number]
        gone = FamilyInput(
            name=name,
            row_type=before["nodes"][members[0].row_type]["name"],
            column_type=before["nodes"][members[0].column_type]["name"],
            symmetric=tuple(relation.name for relation in members if relation.symmetric),
        )
        ordered.append(gone)
    return ordered + rest


def kept_node_types(config: RelationsConfig, now: list[str], before: RelationsContent) -> list[str]:
    earlier = [nodes["name"] for nodes in before["nodes"]]
    node_types = list(dict.fromkeys(earlier + now))
    if [name for name in node_types if name in config.node_types] != list(config.node_types):
        raise ConfigError(
            f"The store numbers its node types as {', '.join(earlier)}. Keep that order in "
            "`node_types` and put new ones last, or number them anew with `--fresh`."
        )
    return node_types


def node_hashes(shards: Shards, nodes: Sequence[StoredNodeType]) -> list[np.ndarray]:
    """For each node type, the hashes of the users' ids in the order of their numbers."""
    return [hash_ids(read_ids(shards, of_type["ids"]).entries) for of_type in nodes]


@dataclass(frozen=True)
class HashedEdges:
    """Edges of one relation, by the hashes of their ends."""

    relation: Relation
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, relation: Relation, keys: np.ndarray, hashes: list[np.ndarray]) -> "HashedEdges":
        rows, columns = unpack(keys)
        return cls(relation, hashes[relation.row_type][rows], hashes[relation.column_type][columns])

    @property
    def unordered(self) -> tuple[np.ndarray, np.ndarray]:
        return np.minimum(self.rows, self.columns), np.maximum(self.rows, self.columns)

    @property
    def pairs(self) -> np.ndarray:
        return mix(*self.unordered)

    @property
    def facts(self) -> np.ndarray:
        ends = self.unordered if self.relation.symmetric else (self.rows, self.columns)
        return mix(np.uint64(hash_text(self.relation.name)), *ends)


class EdgePlacer:
    """Gives edges their splits by ratio.

    The hash is of the two nodes alone, in either order. So all edges between them fall together,
    whichever relation or family they are in, and none gives another away.
    """

    def __init__(
        self, shards: Shards, nodes: Sequence[StoredNodeType], splits: Splits, kept: KeptSplits
    ) -> None:
        self._hashes = node_hashes(shards, nodes)
        self._splits = splits
        self._pairs = KnownSplits.read(shards, kept.get("pairs"))
        self._edges = KnownSplits.read(shards, kept.get("edges"))

    def __call__(self, relation: Relation, keys: np.ndarray) -> np.ndarray:
        edges = HashedEdges.of(relation, keys, self._hashes)
        codes = self._splits.by_hash(*edges.unordered)
        if len(self._pairs.keys):
            codes = self._edges.get(edges.facts, self._pairs.get(edges.pairs, codes))
        return codes


class _StoredEdges:
    def __init__(self, shards: Shards, content: RelationsContent) -> None:
        self._arrays = EdgeArrays(shards, content)
        self._hashes = node_hashes(shards, content["nodes"])
        self._families = content["families"]

    def __iter__(self) -> Iterator[tuple[tuple[str, int, str], int]]:
        """Each relation's number, under a name that is the same in every version."""
        for number, relation in enumerate(self._arrays.relations):
            family = self._families[relation.family]
            namesakes = self._families[: relation.family].count(family)
            yield (family, namesakes, relation.name), number

    def edges(self, number: int) -> tuple[HashedEdges, np.ndarray]:
        """A relation's edges, and their codes."""
        keys = [self._arrays.positives(number, split) for split in SPLITS]
        codes = np.repeat(np.arange(len(SPLITS), dtype=np.int8), list(map(len, keys)))
        relation = self._arrays.relations[number]
        return HashedEdges.of(relation, np.concatenate(keys), self._hashes), codes

    def samples(self, number: int | None) -> KeyedSamples:
        if number is None:
            return KeyedSamples.none()
        edges, codes = self.edges(number)
        return KeyedSamples(edges.facts, codes, np.zeros(len(codes), np.uint64))


def kept_splits(
    config: RelationsConfig, families: list[FamilyInput], previous: Manifest | None, shards: Shards
) -> KeptSplits:
    """Nothing is kept against a changed `ratios` or `seed`."""
    if previous is None or not config.splits.has_ratios:
        return {}
    options = previous["config"]
    if (tuple(options.get("ratios") or ()), options.get("seed", 0)) != (config.ratios, config.seed):
        return {}
    if memory := previous.get("memory"):
        splits: KeptSplits = memory["splits"]
        return splits
    by_ratio = {family.name for family in families if not family.given_splits}
    try:
        stored = _StoredEdges(shards, previous["content"])
    except StoreError as error:
        raise StoreError(
            f"{shards.root} has lost the edges of its last version, so it cannot keep their "
            "splits. Put its shards back from a backup, or split anew with `--fresh`."
        ) from error
    numbers = [number for (family, _, _), number in stored if family in by_ratio]
    return _unlike_the_hash(stored, numbers, config.splits, shards) if numbers else {}


def _unlike_the_hash(
    stored: _StoredEdges, numbers: list[int], splits: Splits, shards: Shards
) -> KeptSplits:
    parts = []
    for number in numbers:
        edges, codes = stored.edges(number)
        parts.append((edges.pairs, edges.facts, codes, splits.by_hash(*edges.unordered)))
    pairs, facts, codes, hashed = map(np.concatenate, zip(*parts, strict=True))
    is_unlike = codes != hashed
    matters = KnownSplits.of(pairs[is_unlike], codes[is_unlike]).get(pairs) != NO_SPLIT
    of_pairs = KnownSplits.of(pairs[matters], codes[matters])
    is_apart = of_pairs.get(pairs, codes) != codes
    of_edges = KnownSplits.of(facts[is_apart], codes[is_apart])
    return KeptSplits(pairs=of_pairs.put(shards), edges=of_edges.put(shards))


def count_changes(
    shards: Shards, before: RelationsContent, now: RelationsContent
) -> Changes | None:
    """It holds one relation at a time. None if the earlier version is damaged."""
    changes = Changes(unit="edges")
    if before == now:
        return changes
    try:
        earlier = _StoredEdges(shards, before)
    except StoreError:
        return None
    later = _StoredEdges(shards, now)
    earlier_numbers = dict(earlier)
    later_numbers = dict(later)
    for name in earlier_numbers | later_numbers:
        samples = later.samples(later_numbers.get(name))
        changes += samples.changes_since(earlier.samples(earlier_numbers.get(name)), "edges")
    return changes
