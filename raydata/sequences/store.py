"""Stores of sequences and of items."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, suggest
from raydata.core.order.positions import EpochSpec
from raydata.core.ragged import Ragged
from raydata.core.store import chunks
from raydata.core.store.base import Built, Store
from raydata.core.store.figures import Bars, Figure, doubling_bins
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, as_scalars
from raydata.sequences import ingest, items
from raydata.sequences.config import ItemsConfig, SequencesConfig
from raydata.sequences.content import ItemContent, SequenceContent
from raydata.sequences.ids import stored_ids
from raydata.sequences.item_source import ItemSource
from raydata.sequences.source import SequenceSource, labels_by_field
from raydata.sequences.stats import tensor_types

if TYPE_CHECKING:
    import ray.data

_SAMPLED_CHUNKS = 4


class SequenceStore(Store[SequencesConfig, SequenceContent]):
    config_type = SequencesConfig
    batch_options = frozenset(
        {
            "sequence_length",
            "labels",
            "keep_user_id",
            "field_type_map",
            "subsequences_per_row",
            "min_subsequence_items",
            "label_last_only",
        }
    )

    @classmethod
    def build(cls, config: SequencesConfig, run: Ingestion) -> Built[SequenceContent]:
        built = ingest.build(config, run)
        # What would fail in the first loader is better found now.
        tensor_types(config, built.content["fields"], config.padding_token)
        for split in built.splits:
            labels_by_field(config, built.content, split)
        return built

    @property
    def item_field(self) -> str:
        return self.content["item_field"]

    @property
    def masking_token(self) -> int:
        if self.config.masking_token is not None:
            return self.config.masking_token
        highest = (
            found.get("max", 0) for found in self.content["fields"].values() if found.get("id")
        )
        return int(max(self.config.padding_token, *highest)) + 1

    @property
    def vocab_size(self) -> int:
        """The rows that an embedding of the items needs, with the padding and masking tokens."""
        highest = self.content["fields"][self.item_field].get("max", 0)
        return int(max(highest, self.masking_token, self.config.padding_token)) + 1

    def numbering(self) -> dict[str, Any]:
        maps = self.content["id_maps"].items()
        return {field: f"the ids of map {own['file']['shard'][:8]}" for field, own in maps}

    def id_map(self, field: str | None = None) -> list[str | None]:
        """The value in the files that each id stands for, and None for the reserved ids."""
        maps, field = self.content["id_maps"], field or self.item_field
        if field not in maps:
            raise ConfigError(f"{field!r} kept its own ids, and has no map; {suggest(field, maps)}")
        values = self.shards.table(maps[field]["file"])["value"].to_pylist()
        return [None] * maps[field]["first_id"] + list(values)

    def figures(self) -> Iterator[Figure]:
        lengths = {int(start): count for start, count in self.report["length_histogram"].items()}
        yield Bars("Lengths", doubling_bins(lengths), "Histories by their number of items.")
        reader = chunks.ChunkReader(self.shards, next(iter(self.content["splits"].values())))
        some = np.unique(np.linspace(0, len(reader.rows) - 1, _SAMPLED_CHUNKS).astype(int))
        items = [
            array_of(table, self.item_field).flatten() for table in reader.tables(some.tolist())
        ]
        uses = pc.value_counts(pa.chunked_array(items)).field("counts").to_numpy()
        bins = {
            1 << power: n for power, n in enumerate(np.bincount(np.log2(uses).astype(int)).tolist())
        }
        sample = f"{reader.rows[some].sum():,} of {reader.rows.sum():,} histories"
        note = f"Items by how often they occur, in {sample}."
        yield Bars("Popularity", doubling_bins(bins), note)

    def source(self, spec: EpochSpec) -> SequenceSource:
        return SequenceSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        user_field = self.content["user_field"]
        fields = self.content["fields"]
        width = self.content["width"]
        left_out = ingest.LEFT_OUT[split] if self.config.split == "leave_one_out" else 0

        def finish(table: pa.Table) -> pa.Table:
            columns: dict[str, Any] = {user_field: stored_ids(table)}
            for name, stats in fields.items():
                column = array_of(table, name)
                if stats.get("context"):
                    column = as_scalars(column, name, "") if stats["max_length"] <= 1 else column
                elif left_out:
                    rows = Ragged.from_arrow(column)
                    stops = rows.lengths - left_out * width
                    column = rows.cut(np.zeros_like(stops), stops).to_arrow()
                columns[name] = column
            return pa.table(columns)

        return chunks.to_dataset(self.shards, self.content["splits"][split], finish)


class ItemStore(Store[ItemsConfig, ItemContent]):
    config_type = ItemsConfig
    batch_options = frozenset(("keep_item_id", "field_type_map"))

    @classmethod
    def build(cls, config: ItemsConfig, run: Ingestion) -> Built[ItemContent]:
        return items.build(config, run)

    def source(self, spec: EpochSpec) -> ItemSource:
        return ItemSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        id_field, fields = self.content["id_field"], self.content["fields"]

        def finish(table: pa.Table) -> pa.Table:
            columns = {name: array_of(table, name) for name in fields}
            single = {
                n: as_scalars(columns[n], n, "") for n, s in fields.items() if s["max_length"] <= 1
            }
            return pa.table({id_field: stored_ids(table)} | columns | single)

        return chunks.to_dataset(self.shards, self.content["splits"][split], finish)
