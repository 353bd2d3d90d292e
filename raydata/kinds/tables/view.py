"""Models on tables."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.loader import tensors
from raydata.core.loader.blocks import transform_rows
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import ChunkReader, decode_schema
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT, array_of, hash_values, is_list, lengths_of
from raydata.formats.files import detect
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.ingest import files_by_split, only_hashed, tidy_columns
from raydata.kinds.tables.new_rows import (
    as_in_training,
    each_by_itself,
    require_usable,
    unknown_categories,
)
from raydata.kinds.tables.store import TableStore
from raydata.records import named_columns
from raydata.records.reading import Work
from raydata.records.splits import seconds_at
from raydata.tasks.base import Incomparable, SampleKeys
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel, mark_untyped, with_warnings
from raydata.tasks.tabular import Tabular, answer

_ROWS_AT_ONCE = 8192


def _tables(data: TableStore, split: str) -> Iterator[pa.Table]:
    for table in ChunkReader(data.shards, data.content["splits"][split]).tables():
        yield from _slices(table)


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(at, _ROWS_AT_ONCE) for at in range(0, table.num_rows, _ROWS_AT_ONCE))


def _only(tables: Iterator[pa.Table], flags: np.ndarray | None) -> Iterator[pa.Table]:
    start = 0
    for rows in tables:
        kept = rows if flags is None else rows.filter(flags[start : start + rows.num_rows])
        start += rows.num_rows
        if kept.num_rows:
            yield kept


def _hash_rows(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix + 0  # makes -0.0 and 0.0 one value
    bits = np.ascontiguousarray(matrix).view(f"u{matrix.itemsize}").astype(np.uint64)
    return np.asarray(bits @ (mix(np.arange(bits.shape[1])) | np.uint64(1)))


def _for_model(trained: TrainedModel, batch: dict[str, Any], position: int) -> Any:
    if trained.transform:
        batch = transform_rows(trained.transform, batch, position)
    return tensors.to_torch(batch) if trained.is_torch else batch


class TableObjective(Tabular):
    data: TableStore
    applies_transform = takes_rows = True
    sweep_keys = ("drop_na", "normalize", "drop_columns")

    @classmethod
    def check_folds(cls, config: TableConfig) -> None:
        if config.split == "time":
            raise ConfigError("Folds would train on later rows than they test. Remove `cv_folds`.")
        if config.split_key:
            raise ConfigError(
                "Folds would not keep the groups of `split_key` together. Remove `cv_folds`."
            )

    @classmethod
    def given_splits(cls, config: TableConfig, run: Ingestion) -> set[str]:
        by_start = config.val_start is not None or config.test_start is not None
        return set(SPLITS) if by_start else set(files_by_split(config, run))

    @classmethod
    def ratios(cls, config: TableConfig) -> tuple[float, float]:
        return config.val_size, config.test_size

    @classmethod
    def with_ratios(cls, config: TableConfig, val: float, test: float) -> dict[str, Any]:
        return {"val_size": val, "test_size": test}

    @property
    def classes(self) -> list[Any]:
        return self.data.classes

    def targets(self, batch: Any) -> Any:
        classes = self.classes
        if not classes or isinstance(classes[0], str):
            return batch["target"]
        values = tensors.to_numpy(batch["target"])
        columns = np.searchsorted(classes, values)
        known = np.take(classes, columns, mode="clip") == values
        return np.where(known, columns, len(classes))

    def check_estimators(self) -> None:
        if self.data.id_counts:
            raise ConfigError(
                "An estimator takes only `features`, and would not see the `id_columns`. Use a "
                "torch model such as raydata.models.MLP, or remove `id_columns`."
            )

    def kept_shards(self) -> Any:
        return self.data.content.get("ids")

    def arrays(self, split: str) -> dict[str, np.ndarray]:
        preprocess = self.data.preprocessing
        parts = [(preprocess(rows), self.data.targets(rows)) for rows in _tables(self.data, split)]
        features, targets = map(np.concatenate, zip(*parts, strict=True))
        return {"features": features, "target": targets}

    def sample_keys(self, split: str, earlier: TableStore, job: Job) -> SampleKeys:
        """A row is known by what the earlier model sees of it, so other columns do not matter."""
        features = []
        rows_with_targets = []
        for rows in self._rows_for(earlier, split, job):
            inputs = earlier.encoding.inputs(rows).values()
            features.append(mix(*map(_hash_rows, inputs)))
            target = hash_values(array_of(rows, self.data.config.target))
            rows_with_targets.append(mix(features[-1], target))
        return {"features": np.concatenate(features), "row": np.concatenate(rows_with_targets)}

    def changes_move_samples(self, earlier: TableStore) -> bool:
        """Only the same key or time keeps a row out of a `test` that takes no more than before."""
        today = self.data.config
        then = earlier.config
        by_time = today.time_column and today.time_column == then.time_column
        by_key = today.split_key and today.split_key == then.split_key
        if by_time and today.test_start is not None and then.test_start is not None:
            return seconds_at(today.test_start) < seconds_at(then.test_start)
        is_same_rule = by_time or (by_key and today.split_seed == then.split_seed)
        return not (is_same_rule and 0 < today.test_size <= then.test_size)

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        theirs: TableStore = trained.data
        classes = theirs.classes
        position = 0
        for rows in _only(self._rows_for(theirs, split, job), job.only):
            targets = self.data.targets(rows)
            if classes:
                targets = self.columns_in(classes)[self.targets({"target": targets})]
            if classes and not isinstance(classes[0], str):  # integer classes keep their values
                targets = np.append(classes, classes[-1] + 1).take(targets, mode="clip")
            inputs = theirs.encoding.inputs(rows)
            yield _for_model(trained, inputs | {"target": targets}, position)
            position += rows.num_rows

    def _rows_for(self, theirs: TableStore, split: str, job: Job) -> Iterator[pa.Table]:
        """A split's rows, with the columns of another store in its types."""
        if (theirs.task, theirs.config.target) != (self.data.task, self.data.config.target):
            raise Incomparable(f"it does {theirs.task} on {theirs.config.target!r}")
        columns = [step["column"] for step in theirs.preprocessing.steps]
        columns += theirs.config.id_columns
        return (as_in_training(rows, theirs) for rows in self._rows_with(split, columns, job))

    def _rows_with(self, split: str, columns: list[str], job: Job) -> Iterator[pa.Table]:
        """A split's rows, read again from the files if it takes columns that are now dropped."""
        config = self.data.config
        dropped = tuple(name for name in config.drop_columns if not match_column(name, columns))
        if dropped == config.drop_columns:
            yield from _tables(self.data, split)
            return
        # Dropped columns feed the split's hash as text. Read like that, they give the same rows.
        text = config.text
        first = files_by_split(config, job.ingestion())["train"][0]
        if detect(first, ReadOptions(options=text, hints=(config.target,))).dialect:
            types = dict.fromkeys(only_hashed(config), "text") | text.types
            text = text.model_copy(update={"types": types})
        wider = job.ingest(self.data, drop_columns=dropped, drop_na=False, text=text)
        required = []
        count = 0
        if config.drop_na:
            required = decode_schema(self.data.content["splits"][split]["schema"]).names
        for rows in _tables(wider, split):
            for name in required:
                column = array_of(rows, name)
                present = lengths_of(column) > 0 if is_list(column.type) else pc.is_valid(column)
                rows = rows.filter(present)
            count += rows.num_rows
            yield rows
        if count != self.data.splits[split]:
            raise Incomparable("with the columns that it needs, the files have other rows")

    def request_columns(self, job: Job) -> list[Column]:
        """Whole numbers and categories get no type, as a client may send any of several."""
        config = self.data.config
        stored = decode_schema(self.data.content["splits"]["train"]["schema"])
        steps = self.data.preprocessing.steps
        fractions = {field.name for field in stored if pa.types.is_floating(field.type)}
        used = [*(step["column"] for step in steps), *config.id_columns]
        columns = [Column(name, pa.float64() if name in fractions else None, True) for name in used]
        others = dict.fromkeys([*stored.names, *config.drop_columns])
        return columns + [Column(name) for name in others if not match_column(name, used)]

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        return predict(each_by_itself(rows, self.data))

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        config = self.data.config
        run = job.ingestion()
        steps = self.data.preprocessing.steps
        files = named_columns.files_of(path, run)
        used = [step["column"] for step in steps]
        hints = (*used, *config.id_columns, config.target, *config.drop_columns)
        first = detect(files[0], ReadOptions(options=config.text, hints=hints))
        names = list(first.dialect.columns) if first.dialect else []
        numbers = {match_column(step["column"], names) for step in steps if "fill" in step}
        types = {n: t for n, t in config.text.types.items() if match_column(n, names)}
        options = ReadOptions(
            options=config.text.model_copy(update={"types": types}),
            ids=tuple(name for name in names if name not in numbers),
            hints=hints,
        )
        plan = named_columns.plan_reading(run, files, options).plan()
        job.rejected += run.rejected
        return functools.partial(self._predict, trained, self.describer(job), options), plan

    def _predict(
        self, trained: TrainedModel, describe: Any, options: ReadOptions, work: Work
    ) -> pa.Table:
        """Each row keeps the columns that are no features, such as its id."""
        results = []
        encoding = self.data.encoding
        unknown: dict[str, str] = {}
        for block in named_columns.read_work(options, work):
            names = block.table.column_names
            used = {match_column(step["column"], names) for step in encoding.preprocessing.steps}
            try:
                wanted = used | set(encoding.ids.columns_in(names))
                raw = block.table.select([name for name in names if name in wanted])
                raw = as_in_training(pa.table(tidy_columns(raw, block.data.uri)), self.data)
                require_usable(raw, self.data)
                inputs = encoding.inputs(raw)
                unknown = unknown_categories(raw, self.data) | unknown
            except InputError as error:
                raise InputError(f"{block.data.uri}: {error}") from error
            for at in range(0, block.table.num_rows, _ROWS_AT_ONCE):
                rows = block.table.slice(at, _ROWS_AT_ONCE)
                batch = {name: own[at : at + _ROWS_AT_ONCE] for name, own in inputs.items()}
                output = trained.run(answer, _for_model(trained, batch, at))
                found = describe(output, rows.num_rows)
                kept = {f"input_{n}" if n in found else n: rows[n] for n in names if n not in used}
                texts = [n for n, own in kept.items() if block.data.dialect and own.type == TEXT]
                untyped = [n for n in texts if not match_column(n, list(options.options.types))]
                results.append(mark_untyped(pa.table(kept | found), untyped))
        table = pa.concat_tables(results or [pa.table({})], promote_options="permissive")
        return with_warnings(table, unknown)
