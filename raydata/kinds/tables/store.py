"""A store of table rows, and its batches."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, StateError, suggest
from raydata.core.loader.rows import Columns, RowSource, as_output
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS, BatchSlice, EpochSpec, LaneShuffle
from raydata.core.store import chunks
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, cached
from raydata.formats.columns import array_of, narrow_ids
from raydata.kinds.tables import ingest, survey
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import Encoding, IdEncoding, TableContent
from raydata.kinds.tables.memory import EarlierTable
from raydata.kinds.tables.preprocessing import Preprocessing, Step
from raydata.kinds.tables.records import TableRecords
from raydata.kinds.tables.sample_ids import TableLineage, hash_rows, kept_ids_of

if TYPE_CHECKING:
    import ray.data

_OPEN_ID_FILES = 1024


class TableStore(Store[TableConfig, TableContent]):
    """The rows of a table, with the preprocessing that was fitted to `train`."""

    config_type = TableConfig
    format_version = 2

    @classmethod
    def build(cls, config: TableConfig, run: Ingestion) -> Built[TableContent]:
        previous = run.previous(config.kind)
        if previous is None:
            return ingest.build(config, None, run)
        last = cls(run.uri, previous)
        earlier = EarlierTable(
            config=last.config,
            content=last.content,
            memory=previous.get("memory"),
        )
        return ingest.build(config, earlier, run)

    @classmethod
    def given_splits(cls, config: TableConfig) -> set[str]:
        if config.splits.has_starts:
            return set(SPLITS)
        return survey.given_splits(config)

    @property
    def preprocessing(self) -> Preprocessing:
        """What was fitted to `train`. Call it on an Arrow table of raw rows to get `features`."""
        memory = self.manifest.get("memory")
        if "of_run" not in self.content or not memory:
            return Preprocessing(self.fitted())
        renames = memory["numbers"]["renames"]
        steps = [step.copy() for step in self.fitted()]
        for step in steps:
            step["column"] = renames.get(step["column"], step["column"])
        return Preprocessing(steps)

    @property
    def lineage(self) -> TableLineage:
        return TableLineage(self)

    def fitted(self) -> list[Step]:
        return self.content.get("of_run", self.content["preprocessing"])

    def with_fitted(self, fitted: list[Step] | None) -> Self:
        if fitted is None or fitted == self.fitted():
            return self
        content = self.content.copy()
        content["of_run"] = fitted
        if fitted == content["preprocessing"]:
            del content["of_run"]
        store = type(self)(self.uri, self.manifest | {"content": content}, self.config, self.shards)
        try:
            written = next(iter(content["splits"].values()))
            store.preprocessing(chunks.ChunkReader(self.shards, written).head(1))
        except InputError as error:
            raise StateError(
                f"The features that the run began with cannot be made from this version. {error} "
                "Or go on with the earlier version, which `raydata.open(path, version=)` opens."
            ) from error
        return store

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of a batch's `features`."""
        return self.preprocessing.feature_names

    @property
    def task(self) -> str:
        """`classification` or `regression`."""
        return self.content["target"]["task"]

    @property
    def classes(self) -> list[Any]:
        """The classes. `target` has an integer class as it is, and text as its place here."""
        return list(self.content["target"]["classes"])

    @property
    def encoding(self) -> Encoding:
        """`encoding.inputs(rows)` gives the `features` and `ids` of an Arrow table of new rows."""
        ids = IdEncoding(self.shards, self.content.get("ids", []))
        return Encoding(self.preprocessing, ids, self.config.target, self.content["target"])

    @property
    def id_counts(self) -> list[int]:
        """For each column of a batch's `ids`, the number of rows that its embedding needs."""
        return [step["count"] for step in self.content.get("ids", ())]

    def id_map(self, column: str) -> list[Any]:
        """Return the value in your files that each id of `column` stands for, and None for 0."""
        steps = {step["column"]: step for step in self.content.get("ids", ()) if step["vocabulary"]}
        if column not in steps:
            raise ConfigError(f"{column!r} has no vocabulary; {suggest(column, steps)}")
        return [None, *self.encoding.ids.vocabulary(steps[column]).entries.to_pylist()]

    def numbering(self) -> dict[str, Any]:
        ids = {"ids": digest(self.content["ids"])} if "ids" in self.content else {}
        return {"features": self.feature_names, "target": self.classes, **ids}

    def targets(self, rows: pa.Table) -> np.ndarray:
        return self.encoding.targets(rows)

    def source(self, spec: EpochSpec) -> RowSource:
        return (_RefittedSource if "of_run" in self.content else _TableSource)(self, spec)

    def _dataset(self, split: str) -> "ray.data.Dataset":
        """The raw columns, before preprocessing."""
        return chunks.to_dataset(self.shards, self.content["splits"][split])

    def _head(self, split: str, count: int) -> pa.Table:
        rows = chunks.ChunkReader(self.shards, self.content["splits"][split]).head(count)
        for at, name in enumerate(rows.column_names):
            if name in self.config.id_columns:
                rows = rows.set_column(at, name, narrow_ids(array_of(rows, name)))
        return rows


class _TableSource(RowSource):
    """An earlier release's store may have no records. Its raw rows are encoded as they load."""

    def __init__(self, store: TableStore, spec: EpochSpec) -> None:
        content = store.content
        self._encoding = store.encoding
        self._records = TableRecords(self._encoding) if "encoded" in content else None
        super().__init__(store, spec, content.get("encoded", content["splits"])[spec.split])
        self.fit_groups(4 * len(store.feature_names) + 8 * len(store.id_counts))

    def sample_classes(self) -> tuple[np.ndarray, Sequence[Any]]:
        classes = self._encoding.target["classes"]
        if not classes:
            raise ConfigError("`by_class` needs a target of classes, and this one is a quantity.")
        targets_of = (self._records or self._encoding).targets
        targets = np.concatenate([targets_of(rows) for rows in self._reader.tables()])
        if not isinstance(classes[0], str):
            targets = np.searchsorted(classes, targets)
        return targets, classes

    def gather(
        self, chunks: np.ndarray, samples: np.ndarray, epoch: int, positions: np.ndarray
    ) -> Columns:
        if not self._records:
            return super().gather(chunks, samples, epoch, positions)
        start = time.perf_counter()
        columns = self._records.gather(self._reader, chunks, samples, self._recycler)
        self.stats.seconds["read"] += time.perf_counter() - start
        return {**columns}

    def columns(self, rows: pa.Table, epoch: int, positions: np.ndarray) -> Columns:
        return {**self._encoding.inputs(rows), "target": self._encoding.targets(rows).copy()}

    @functools.cached_property
    def _raw(self) -> tuple[chunks.ChunkReader, LaneShuffle]:
        reader = chunks.ChunkReader(
            self.store.shards, self.store.content["splits"][self.spec.split]
        )
        return reader, LaneShuffle(reader.rows, self.spec)

    def _raw_rows(self, indices: np.ndarray) -> pa.Table:
        reader, order = self._raw
        return reader.take(*order.find(indices))

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        store = self.store
        ids = hash_rows(self._raw_rows(indices), store.config.target)
        kept = kept_ids_of(store)
        if not kept:
            return ids
        stored = store.content["splits"][self.spec.split]["chunks"]
        numbers, rows = self._raw[1].find(indices)
        for number in np.unique(numbers).tolist():
            name = stored[number]["file"]["shard"]
            if name in kept:
                in_chunk = numbers == number
                ids[in_chunk] = self._kept_ids(kept[name])[rows[in_chunk]]
        return ids

    @functools.cached_property
    def _kept_ids(self) -> Callable[[Shard], np.ndarray]:
        shards = self.store.shards
        return cached(lambda file: shards.arrays(file)["ids"], _OPEN_ID_FILES)

    def sample_columns(self, indices: np.ndarray) -> dict[str, pa.Array]:
        rows = self._raw_rows(indices)
        return {name: array_of(rows, name) for name in rows.column_names}

    def assemble(self, columns: Columns, batch_slice: BatchSlice) -> dict[str, object]:
        return {name: as_output(np.asarray(column)) for name, column in columns.items()}


class _RefittedSource(_TableSource):
    """Rows in the store's order, with the preprocessing that a run began with."""

    def __init__(self, store: TableStore, spec: EpochSpec) -> None:
        super().__init__(store.with_fitted(store.content["preprocessing"]), spec)
        self.store = store
        self._of_run = store.encoding

    def read(self, epoch: int, positions: np.ndarray) -> Columns:
        rows = self._raw_rows(self.admitted(epoch, positions))
        return {**self._of_run.inputs(rows), "target": self._of_run.targets(rows).copy()}
