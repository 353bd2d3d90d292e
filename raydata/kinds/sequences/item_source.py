"""Batches of items."""

from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import Ragged
from raydata.core.loader.rows import Columns, RowSource, as_output
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.store.base import Store
from raydata.formats.columns import array_of, as_scalars, map_values
from raydata.kinds.sequences.batches import ItemData, ItemTextData
from raydata.kinds.sequences.config import ItemsConfig
from raydata.kinds.sequences.content import ItemContent
from raydata.kinds.sequences.ids import stored_ids
from raydata.kinds.sequences.items import TOKENS
from raydata.kinds.sequences.stats import tensor_types

_IDS = "item_ids"


def filled(column: pa.Array, dtype: Any, missing: float) -> Ragged:
    """A stored field as numbers of one type, with `missing` for its nulls."""
    kind = pa.from_numpy_dtype(dtype)

    def fill(values: pa.Array) -> pa.Array:
        values = values.cast(kind, safe=False)
        return values.fill_null(pa.scalar(missing).cast(kind)) if values.null_count else values

    return Ragged.from_arrow(map_values(column, fill))


class ItemSource(RowSource):
    def __init__(self, store: Store[ItemsConfig, ItemContent], spec: EpochSpec) -> None:
        super().__init__(store, spec, store.content["splits"][spec.split])
        self._stats = store.content["fields"]
        self._tokenizer = store.content["tokenizer"]
        self._types = tensor_types(store.config, self._stats)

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
            if name == TOKENS or (width > 1 and stats["min_length"] < width):
                columns[name] = ragged
            else:
                dense = ragged.padded(max(width, 1), missing)
                columns[name] = dense if width > 1 else dense[:, 0]
        return columns

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> Any:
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
                batch.transformed_features[name] = as_output(column.padded(width, 0))
                batch.transformed_features[f"{name}_mask"] = as_output(
                    Ragged.mask_of(column.lengths, width)
                )
        batch.item_ids = batch.transformed_features.pop(_IDS, None)
        return batch
