"""A store of sequences."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged, offsets_of, ranges
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.store import chunks
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.report import Bars, Figure, doubling_bins
from raydata.formats.columns import array_of, as_scalars, lengths_of, map_values, narrow_ids
from raydata.kinds.sequences import ingest, inputs
from raydata.kinds.sequences.batches import items_in_a_row, labels_by_field
from raydata.kinds.sequences.catalog import (
    SemanticCatalog,
    digits_of_array,
    read_catalog,
    usable_items,
)
from raydata.kinds.sequences.config import Labels, RequestConfig, SequencesConfig
from raydata.kinds.sequences.content import (
    SequenceContent,
    left_out_of,
    mapped_values,
    masking_token_of,
    shift_of,
    stored_ids,
    tensor_types,
)
from raydata.kinds.sequences.counting import (
    HistoryLayout,
    Popularity,
    count_held_out,
    count_items,
    read_counts,
)
from raydata.kinds.sequences.source import EventSource, SequenceSource
from raydata.records.vocabulary import Vocabulary

if TYPE_CHECKING:
    import ray.data

_SAMPLED_CHUNKS = 4


class SequenceStore(Store[SequencesConfig, SequenceContent]):
    """The histories of users."""

    config_type = SequencesConfig
    #: Since version 2, a chunk may have additions.
    format_version = 2

    @classmethod
    def build(cls, config: SequencesConfig, run: Ingestion) -> Built[SequenceContent]:
        previous = run.previous(config.kind)
        built = ingest.build(config, cls(run.uri, previous) if previous else None, run)
        # What would fail in the first loader is better found now.
        tensor_types(config, built.content["fields"], config.padding_token)
        for split in built.splits:
            labels_by_field(config, built.content, split)
        return built

    @classmethod
    def given_splits(cls, config: SequencesConfig) -> set[str]:
        if config.split == "leave_one_out" or config.splits.has_starts:
            return set(SPLITS)
        return inputs.fields_and_splits(config, Scan())[1].names

    @classmethod
    def training_options(cls, config: SequencesConfig) -> dict[str, object]:
        return {"labels": config.labels or "next_item"}

    @property
    def item_field(self) -> str:
        """The name of the field that has the items."""
        return self.content["item_field"]

    @property
    def masking_token(self) -> int:
        """The token that stands in for an item which the model is to predict."""
        return masking_token_of(self.config.masking_token, self.config.padding_token, self.content)

    @property
    def item_width(self) -> int:
        """The number of tokens in an item. It is more than 1 with semantic ids."""
        return self.content["width"]

    @functools.cached_property
    def semantic_fields(self) -> dict[str, Any]:
        """The fields of semantic ids, with their entries in `semantic_id_map`."""
        fields = self.content["fields"]
        renames = self.config.feature_map
        maps = self.config.semantic_id_map.items()
        return {
            name if name in fields else renames.get(name, name): source for name, source in maps
        }

    def catalog(self, field: str) -> SemanticCatalog:
        if field not in self._catalogs:
            if "catalogs" in self.content:
                ids, tokens = read_catalog(self.shards, self.content["catalogs"][field])
            else:  # an earlier release's store
                digits = digits_of_array(self.semantic_fields[field])
                rows, tokens = usable_items(self.config, self.content, field, digits)
                ids = pa.array(rows)
            self._catalogs[field] = SemanticCatalog(ids, tokens)
        return self._catalogs[field]

    @functools.cached_property
    def _catalogs(self) -> dict[str, SemanticCatalog]:
        return {}

    @functools.cached_property
    def _features(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        stored = self.content["item_features"]
        return self.shards.arrays(stored["keys"])["keys"], self.shards.arrays(stored["arrays"])

    def item_features(self, tokens: Any) -> dict[str, np.ndarray]:
        """Return the joined features of the items in `tokens`, as batches have them.

        A token that is no item gets zeros. With semantic ids, the last axis of `tokens` holds whole
        items, and so shrinks by a factor of `item_width`.
        """
        if "item_features" not in self.content:
            return {}
        known, arrays = self._features
        keys = np.asarray(tokens)
        if self.item_field in self.semantic_fields:
            count = keys.shape[-1] // self.item_width
            digits = keys[..., : count * self.item_width].reshape(-1, self.item_width)
            keys = self.catalog(self.item_field).leaves_of(digits).reshape(*keys.shape[:-1], count)
        rows = np.searchsorted(known, keys)
        rows = np.where(known.take(rows, mode="clip") == keys, rows, len(known))
        return {name: array.take(rows, axis=0) for name, array in arrays.items()}

    def values_of(self, field: str, tokens: np.ndarray) -> pa.Array:
        """What a field's tokens stand for in the files: a value for each item, or a null."""
        if field in self.semantic_fields:
            return self.catalog(field).ids_of(tokens.reshape(-1, self.item_width))
        shift = shift_of(self.config, self.content, field)
        tokens = np.nan_to_num(tokens, nan=-1).astype(np.int64)
        if field in self.content["id_maps"]:
            values = narrow_ids(mapped_values(self.shards, self.content, field))
            return Vocabulary(values).values(tokens)
        return pa.array(tokens - shift, mask=tokens < shift if shift else None)

    def knows(self, tokens: np.ndarray) -> np.ndarray:
        """Whether a model of this store can tell anything of the items that start with these.

        It can if training shows them, or if they have features or a semantic id to go by.
        """
        is_item = (tokens != self.masking_token) & (tokens != self.config.padding_token)
        if self.item_field in self.semantic_fields:
            return np.asarray(is_item)
        if "item_counts" not in self.content:  # an earlier release's store
            first_item = max(self.content["fields"][self.item_field].get("min", 0), 0)
            return np.asarray(is_item & (tokens >= first_item))
        return np.asarray(is_item & np.isin(tokens, self._known_items))

    @functools.cached_property
    def _known_items(self) -> np.ndarray:
        config = self.config
        items = read_counts(self.shards, self.content["item_counts"])
        tokens = items.tokens[:, 0]
        slides = config.window_stride and not config.label_last_only
        if not (slides or config.subsequences_per_row):
            tokens = tokens[items.later < items_in_a_row(config, self.content)]
        if "item_features" in self.content:
            tokens = np.union1d(tokens, self._features[0])
        return tokens

    @functools.cached_property
    def popularity(self) -> Popularity | None:
        """None for an earlier release's model, which has no counts, if its store is gone."""
        if "item_counts" in self.content:
            items = read_counts(self.shards, self.content["item_counts"])
        else:
            layout = HistoryLayout.of(self.config, self.content, "train")
            stats = self.content["fields"][self.item_field]
            try:
                items = count_items(layout, stats, self.shards, self.content["splits"]["train"])
            except StoreError:
                return None
        if self.item_field not in self.semantic_fields:
            return Popularity(self.values_of(self.item_field, items.tokens[:, 0]), items.counts)
        # Items that have the same digits share their events.
        catalog = self.catalog(self.item_field)
        leaves = catalog.leaves_of(items.tokens)
        counts = items.counts[leaves >= 0]
        leaves = leaves[leaves >= 0]
        sizes = catalog.sizes[leaves]
        ids = catalog.ids.take(ranges(catalog.first_items[leaves], sizes))
        return Popularity(ids, np.repeat(counts / sizes, sizes))

    @property
    def vocab_size(self) -> int:
        """The number of rows that an embedding of the items needs, with padding and masking."""
        highest = self.content["fields"][self.item_field].get("max", 0)
        return int(max(highest, self.masking_token, self.config.padding_token)) + 1

    def numbering(self) -> dict[str, str]:
        numbering = {}
        for field, id_map in self.content["id_maps"].items():
            numbering[field] = f"the ids of map {id_map['file']['shard'][:8]}"
        for field, catalog in self.content.get("catalogs", {}).items():
            if field in self.content.get("shifts", {}):  # its map is no array
                numbering[field] = f"the digits of map {catalog['shard'][:8]}"
        return numbering

    def id_map(self, field: str | None = None) -> list[str | None]:
        """Return the value in your files that each id stands for, and None for the reserved ids.

        `field` is by default that of the items. A field that kept its own ids has no map, and
        raises a `ConfigError`.
        """
        maps = self.content["id_maps"]
        field = field or self.item_field
        if field not in maps:
            raise ConfigError(f"{field!r} kept its own ids, and has no map; {suggest(field, maps)}")
        return list(mapped_values(self.shards, self.content, field).to_pylist())

    def figures(self) -> Iterator[Figure]:
        lengths = {int(start): count for start, count in self.report["length_histogram"].items()}
        yield Bars("Lengths", doubling_bins(lengths), "Histories by their number of items.")
        reader = chunks.ChunkReader(self.shards, next(iter(self.content["splits"].values())))
        sampled = np.unique(np.linspace(0, len(reader.rows) - 1, _SAMPLED_CHUNKS).astype(int))
        tables = reader.tables(sampled.tolist())
        items = [array_of(table, self.item_field).flatten() for table in tables]
        uses = pc.value_counts(pa.chunked_array(items)).field("counts").to_numpy()
        counts = np.bincount(np.log2(uses).astype(int)).tolist()
        bins = {2**power: count for power, count in enumerate(counts)}
        sample = f"{reader.rows[sampled].sum():,} of {reader.rows.sum():,} histories"
        note = f"Items by how often they occur, in {sample}."
        yield Bars("Popularity", doubling_bins(bins), note)

    def label_plan(self, split: str) -> dict[str, Labels]:
        return labels_by_field(self.config, self.content, split)

    def source(self, spec: EpochSpec) -> SequenceSource:
        return (EventSource if self.config.for_scoring else SequenceSource)(self, spec)

    def held_out_events(self, split: str) -> list[int] | None:
        """Their number in each chunk, if the split is a later one by time."""
        if self.config.split != "time" or split == "train":
            return None
        tables = chunks.ChunkReader(self.shards, self.content["splits"][split]).tables()
        return [int(count_held_out(rows, self.content, split).sum()) for rows in tables]

    def _dataset(self, split: str) -> "ray.data.Dataset":
        return chunks.to_dataset(self.shards, self.content["splits"][split], self._finisher(split))

    def _head(self, split: str, count: int) -> pa.Table:
        rows = chunks.ChunkReader(self.shards, self.content["splits"][split]).head(count)
        rows = self._finisher(split)(rows)
        columns = {name: array_of(rows, name) for name in rows.column_names}
        for field in self.content["fields"]:
            columns[field] = self._as_in_files(field, columns[field])
        return pa.table(columns)

    def _as_in_files(self, field: str, column: pa.Array) -> pa.Array:
        """A field with one value for each item, and with the users' ids in place of tokens."""
        width = self.item_width

        def by_item(values: pa.Array) -> pa.Array:
            return pa.LargeListArray.from_arrays(offsets_of(lengths_of(column) // width), values)

        def decoded(tokens: pa.Array) -> pa.Array:
            return self.values_of(field, tokens.fill_null(-1).to_numpy())

        if field in self.semantic_fields:
            return by_item(self.values_of(field, column.flatten().to_numpy()))
        if width > 1 and not self.content["fields"][field].get("context"):
            column = by_item(column.flatten()[::width])
        if field in self.content["id_maps"] or shift_of(self.config, self.content, field):
            return map_values(column, decoded)
        return column

    def _finisher(self, split: str) -> Callable[[pa.Table], pa.Table]:
        """Stored rows as those of a split, with their users and under their tokens."""
        user_field = self.content["user_field"]
        fields = self.content["fields"]
        width = self.content["width"]
        left_out = left_out_of(self.config, split)

        def finish(table: pa.Table) -> pa.Table:
            columns = {user_field: stored_ids(table)}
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

        return finish


class RequestStore(SequenceStore):
    """The histories that a model predicts for."""

    config_type = RequestConfig
