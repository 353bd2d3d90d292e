"""A store of typed edges."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydata.core.arrays import unpack
from raydata.core.errors import ConfigError, suggest
from raydata.core.findings import Findings
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.report import Bars, Figure, doubling_bins
from raydata.kinds.relations import ingest, inputs
from raydata.kinds.relations.config import Decoder, RelationsConfig
from raydata.kinds.relations.layout import EdgeArrays, RelationsContent
from raydata.kinds.relations.source import RelationSource
from raydata.records.numbering import read_ids

if TYPE_CHECKING:
    import ray.data
    import torch

EdgeIndices = dict[tuple[str, str, str], "torch.Tensor"]


@dataclass(frozen=True)
class RelationFamily:
    name: str
    node_type_row: int
    node_type_column: int
    #: Names, in order of a batch's `relation_type_index`.
    relation_types: tuple[str, ...]
    decoder: Decoder


class RelationStore(Store[RelationsConfig, RelationsContent]):
    """Typed edges between numbered nodes, for link prediction."""

    config_type = RelationsConfig
    drops_last = False

    @classmethod
    def build(cls, config: RelationsConfig, run: Ingestion) -> Built[RelationsContent]:
        return ingest.build(config, run)

    @classmethod
    def given_splits(cls, config: RelationsConfig) -> set[str]:
        families, _ = inputs.describe(config, Findings())
        if not all(family.given_splits for family in families):
            return {"train"}
        has_val = any(family.has_val(Scan()) for family in families)
        return set(SPLITS) if has_val else {"train", "test"}

    @functools.cached_property
    def arrays(self) -> EdgeArrays:
        return EdgeArrays(self.shards, self.content)

    @property
    def node_counts(self) -> dict[str, int]:
        """The number of nodes of each type, in the order that batches number the types."""
        return {nodes["name"]: nodes["count"] for nodes in self.content["nodes"]}

    @functools.cached_property
    def families(self) -> list[RelationFamily]:
        """The families of relations, in the order of a batch's `relation_family_index`.

        Each has a `name`, a `node_type_row`, a `node_type_column`, `relation_types` and a
        `decoder`.
        """
        entries = list(self.config.families)
        families = []
        for number, name in enumerate(self.content["families"]):
            members = [relation for relation in self.arrays.relations if relation.family == number]
            # The config may have them in another order, and lacks those that are gone.
            names = [entry.full_name for entry in entries]
            chosen = entries.pop(names.index(name)).decoder if name in names else None
            family = RelationFamily(
                name=name,
                node_type_row=members[0].row_type,
                node_type_column=members[0].column_type,
                relation_types=tuple(relation.name for relation in members),
                decoder=chosen or self.config.decoder,
            )
            families.append(family)
        return families

    def node_ids(self, node_type: str | int | None = None) -> pa.Array:
        """Return your own ids of the nodes of `node_type`, in the order of their numbers."""
        number = node_type if isinstance(node_type, int) else self.type_number(node_type)
        return read_ids(self.shards, self.content["nodes"][number]["ids"]).entries

    def type_number(self, name: str | None) -> int:
        names = list(self.node_counts)
        if name not in names and (name or len(names) > 1):
            raise ConfigError(f"node_type={name!r} is no node type; {suggest(name, names)}")
        return names.index(name or names[0])

    def ids_of_one_type(self) -> list[pa.Array]:
        """The ids of each node type, as text unless every type's are integers."""
        ids = [self.node_ids(number) for number in range(len(self.node_counts))]
        if len({of_type.type for of_type in ids}) > 1:
            return [of_type.cast(pa.large_string()) for of_type in ids]
        return ids

    def adjacency(self) -> EdgeIndices:
        """Return the training edges for message passing, in the form that `positives` has.

        A symmetric relation has its edges in both directions.
        """
        return self._by_type(lambda relation: self.arrays.known(relation, "train"))

    def positives(self, split: str = "train") -> EdgeIndices:
        """Return the edges of `split`, as `[2, edges]` by `(row type, relation, column type)`."""
        self.require_split(split)
        return self._by_type(lambda relation: self.arrays.positives(relation, split))

    def _by_type(self, keys_of: Callable[[int], np.ndarray]) -> EdgeIndices:
        import torch

        names = list(self.node_counts)
        indices = {}
        for number, relation in enumerate(self.arrays.relations):
            edge_type = names[relation.row_type], relation.name, names[relation.column_type]
            indices[edge_type] = torch.from_numpy(np.stack(unpack(keys_of(number)), dtype=np.int64))
        return indices

    def figures(self) -> Iterator[Figure]:
        sizes = {
            f"{row['relation']} ({row['family']})": row["train"] for row in self.report["relations"]
        }
        largest = dict(sorted(sizes.items(), key=lambda item: -item[1])[:20])
        yield Bars("Largest relations", largest, "Training edges.")
        bins = Counter(1 << size.bit_length() - 1 for size in sizes.values() if size)
        yield Bars("Sizes of relations", doubling_bins(bins), "Relations by their training edges.")

    def source(self, spec: EpochSpec) -> RelationSource:
        return RelationSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        import ray.data

        relations = ray.data.range(len(self.content["relations"]))
        return relations.map_batches(functools.partial(self._rows, split))

    def _head(self, split: str, count: int) -> pa.Table:
        tables: list[pa.Table] = []
        for table in self._rows(split, {"id": np.arange(len(self.content["relations"]))}):
            tables.append(table)
            if sum(map(len, tables)) >= count:
                break
        return pa.concat_tables(tables).slice(0, count)

    def _rows(self, split: str, block: dict[str, np.ndarray]) -> Iterator[pa.Table]:
        """The positives under the user's ids."""
        ids = self.ids_of_one_type()
        for number in block["id"].tolist():
            relation = self.arrays.relations[number]
            rows, columns = unpack(self.arrays.positives(number, split))
            yield pa.table(
                {
                    "head": ids[relation.row_type].take(rows),
                    "relation": pa.repeat(relation.name, len(rows)),
                    "tail": ids[relation.column_type].take(columns),
                    "family": pa.repeat(self.content["families"][relation.family], len(rows)),
                }
            )
