"""A store of table rows, and its batches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError
from raydata.core.loader.row_source import Columns, RowSource, as_output
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.store import chunks
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT, array_of, ids_as_text
from raydata.tables import ingest
from raydata.tables.config import TableConfig
from raydata.tables.content import TableContent
from raydata.tables.preprocessing import Preprocessing
from raydata.tables.statistics import numbers_of

if TYPE_CHECKING:
    import ray.data


class TableStore(Store[TableConfig, TableContent]):
    config_type = TableConfig

    @classmethod
    def build(cls, config: TableConfig, run: Ingestion) -> Built[TableContent]:
        return ingest.build(config, run)

    @property
    def preprocessing(self) -> Preprocessing:
        """What was fitted on `train`. Call it on an Arrow table of raw rows to get features."""
        return Preprocessing(self.content["preprocessing"])

    @property
    def feature_names(self) -> list[str]:
        return self.preprocessing.feature_names

    @property
    def task(self) -> str:
        return self.content["target"]["task"]

    @property
    def classes(self) -> list[Any]:
        """Integer classes stay as they are in `target`. Text is numbered in this order."""
        return list(self.content["target"]["classes"])

    def numbering(self) -> dict[str, Any]:
        return {"features": self.feature_names, "target": self.classes}

    def targets(self, rows: pa.Table) -> np.ndarray:
        column = array_of(rows, self.config.target)
        classes = self.content["target"]["classes"]
        if self.task == "regression":
            return numbers_of(column)[:, 0].astype(np.float32)
        if isinstance(classes[0], str):
            column = pc.index_in(ids_as_text(column), pa.array(classes, TEXT))
        return np.asarray(column.cast(pa.int64()).to_numpy())

    def source(self, spec: EpochSpec) -> RowSource:
        return _TableSource(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """The raw columns, before preprocessing."""
        return chunks.to_dataset(self.shards, self.content["splits"][split])


class _TableSource(RowSource):
    def __init__(self, store: TableStore, spec: EpochSpec) -> None:
        super().__init__(store, spec, store.content["splits"][spec.split])
        self._preprocess = store.preprocessing
        self._targets = store.targets

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        classes = self.store.content["target"]["classes"]
        if not classes:
            raise ConfigError("`by_class` needs a target of classes, and this one is a quantity.")
        targets = np.concatenate([self._targets(rows) for rows in self._reader.tables()])
        return targets if isinstance(classes[0], str) else np.searchsorted(
            classes, targets
        ), classes

    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        return {"features": self._preprocess(rows), "target": self._targets(rows)}

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> Any:
        return {name: as_output(np.asarray(column)) for name, column in columns.items()}
