"""A store of items, and its batches."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged
from raydata.core.loader.rows import Columns, RowSource, as_output
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import as_sample_id
from raydata.core.store import chunks
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.formats.columns import array_of, as_scalars, hash_ids
from raydata.kinds.sequences import items
from raydata.kinds.sequences.batches import ItemData, ItemTextData
from raydata.kinds.sequences.config import ItemRequestConfig, ItemsConfig
from raydata.kinds.sequences.content import TOKENS, ItemContent, filled, stored_ids, tensor_types
from raydata.kinds.sequences.item_tensors import as_shaped

if TYPE_CHECKING:
    import ray.data

_IDS = "item_ids"


class ItemStore(Store[ItemsConfig, ItemContent]):
    """The features and the text of items."""

    config_type = ItemsConfig

    @classmethod
    def build(cls, config: ItemsConfig, run: Ingestion) -> Built[ItemContent]:
        previous = run.previous(config.kind)
        return items.build(config, cls(run.uri, previous) if previous else None, run)

    @classmethod
    def given_splits(cls, config: ItemsConfig) -> set[str]:
        return items.fields_and_splits(config, Scan())[1].names

    def source(self, spec: EpochSpec) -> "ItemSource":
        return ItemSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        return chunks.to_dataset(self.shards, self.content["splits"][split], self._finisher())

    def _head(self, split: str, count: int) -> pa.Table:
        rows = chunks.ChunkReader(self.shards, self.content["splits"][split]).head(count)
        # A category map or a shift may have numbered the field of the ids too.
        return self._finisher()(rows).set_column(0, self.content["id_field"], stored_ids(rows))

    def _finisher(self) -> Callable[[pa.Table], pa.Table]:
        """Stored rows with their ids, and with single values in place of lists of one."""
        id_field = self.content["id_field"]
        fields = self.content["fields"]

        def finish(table: pa.Table) -> pa.Table:
            columns = {id_field: stored_ids(table)}
            for name, stats in fields.items():
                column = array_of(table, name)
                if "shape" in stats:
                    columns[name] = as_shaped(column, stats["shape"])
                elif stats["max_length"] <= 1:
                    columns[name] = as_scalars(column, name, "")
                else:
                    columns[name] = column
            return pa.table(columns)

        return finish


class ItemRequestStore(ItemStore):
    """The items that a model predicts for."""

    config_type = ItemRequestConfig


class ItemSource(RowSource):
    def __init__(self, store: ItemStore, spec: EpochSpec) -> None:
        super().__init__(store, spec, store.content["splits"][spec.split])
        self._stats = store.content["fields"]
        self._tokenizer = store.content["tokenizer"]
        self._types = tensor_types(store.config, self._stats)
        widths = [stats["max_length"] for stats in self._stats.values()]
        padded_tokens = (self._tokenizer and self._tokenizer["width"]) or 0
        self.fit_groups(8 * sum(widths) + 16 * padded_tokens)

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        (ids,) = self.sample_columns(indices).values()
        return as_sample_id(hash_ids(ids))

    def sample_columns(self, indices: np.ndarray) -> dict[str, pa.Array]:
        rows = self._reader.take(*self._order.find(indices))
        return {self.store.content["id_field"]: stored_ids(rows)}

    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        columns: Columns = {}
        if self.store.config.keep_item_id:
            columns[_IDS] = stored_ids(rows).to_numpy(zero_copy_only=False)
        for name, stats in self._stats.items():
            column = array_of(rows, name)
            width = stats["max_length"]
            if stats["text"]:
                column = as_scalars(column, name, "") if width <= 1 else column
                columns[name] = np.fromiter(column.to_pylist(), object, len(column))
                continue
            missing = np.nan if stats["float"] else 0
            ragged = filled(column, self._types[name], missing)
            is_array = width > 1 or "shape" in stats
            if name == TOKENS or (is_array and stats["min_length"] < width):
                columns[name] = ragged
            elif "shape" in stats:
                values = np.require(ragged.values, requirements="W")
                columns[name] = values.reshape(len(ragged), *stats["shape"])
            else:
                dense = ragged.padded(max(width, 1), missing)
                columns[name] = dense if width > 1 else dense[:, 0]
        return columns

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> ItemData:
        batch = ItemTextData() if self._tokenizer else ItemData()
        for name, column in columns.items():
            if not isinstance(column, Ragged):
                batch.transformed_features[name] = as_output(column)
                continue
            longest = int(column.lengths.max(initial=0))
            if name == TOKENS and isinstance(batch, ItemTextData):
                assert self._tokenizer is not None
                width = max(self._tokenizer["width"] or 0, longest)
                left = self._tokenizer["pad_left"]
                batch.text_tokens = as_output(column.padded(width, self._tokenizer["pad_id"], left))
                batch.text_masks = as_output(Ragged.mask_of(column.lengths, width, left))
            else:
                width = max(self._stats[name]["max_length"], longest)
                shape = len(column), *self._stats[name].get("shape", [width])
                batch.transformed_features[name] = as_output(column.padded(width, 0).reshape(shape))
                mask = Ragged.mask_of(column.lengths, width).reshape(shape)
                batch.transformed_features[f"{name}_mask"] = as_output(mask)
        batch.item_ids = batch.transformed_features.pop(_IDS, None)
        return batch
