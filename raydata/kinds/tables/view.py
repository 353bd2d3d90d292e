"""Models on tables: how they are scored, compared and run on new files."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.io.storage import File
from raydata.core.loader import tensors
from raydata.core.loader.blocks import transform_rows
from raydata.core.order.hashing import mix
from raydata.core.store.chunks import ChunkReader, decode_schema
from raydata.formats.columns import (
    TEXT,
    array_of,
    hash_values,
    is_list,
    lengths_of,
)
from raydata.formats.files import columns_of, detect
from raydata.formats.options import ReadOptions, TextOptions, Unsettled, match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.ingest import tidy_columns, unread_columns
from raydata.kinds.tables.new_rows import (
    as_in_training,
    each_by_itself,
    each_text_by_itself,
    require_units,
    require_usable,
    stored_schema,
    text_options,
    unknown_categories,
)
from raydata.kinds.tables.splitting import files_by_split
from raydata.kinds.tables.store import TableStore
from raydata.kinds.tables.survey import require_chosen_split
from raydata.kinds.tables.variants import (
    with_all_ids,
    with_all_rows,
    with_labelled_rows,
    with_other_columns,
)
from raydata.records.listing import files_of
from raydata.records.splits import seconds_at
from raydata.records.table import Block, RoleTable, TablePart
from raydata.tasks.base import Column
from raydata.tasks.classification import Classes
from raydata.tasks.jobs import Job, Plan, Predictions, TrainedModel
from raydata.tasks.objective import Incomparable, Renumbering, SampleKeys
from raydata.tasks.requests import Predict, mark_untyped
from raydata.tasks.supervised import Describe, Tabular, output_of

_ROWS_AT_ONCE = 8192


class TableObjective(Tabular):
    data: TableStore
    applies_transform = True
    takes_rows = True
    refitted_content = ("ids",)
    sweep_keys = ("drop_na", "normalize", "drop_columns")

    @classmethod
    def check_random_split(cls, config: TableConfig) -> None:
        require_chosen_split(config)

    @classmethod
    def check_folds(cls, config: TableConfig) -> None:
        if config.split == "time":
            raise ConfigError("Folds would train on later rows than they test. Remove `cv_folds`.")
        if config.split_key:
            raise ConfigError(
                "Folds would not keep the groups of `split_key` together. Remove `cv_folds`."
            )

    @property
    def classes(self) -> Classes:
        return self.data.classes

    def targets(self, batch: Mapping[str, Any]) -> Any:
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

    def kept_shards(self) -> object:
        return self.data.content.get("ids")

    def renumberings(self, earlier: TableStore) -> list[Renumbering]:
        names = earlier.feature_names
        places = {name: place for place, name in enumerate(names)}
        features = Renumbering(
            name="the features",
            role="features",
            places=np.array([places.get(name, -1) for name in self.data.feature_names], np.int64),
            earlier_count=len(names),
        )
        if len(names) == len(features.places):  # a column that is renamed stays in its place
            is_renamed = (features.places < 0) & ~np.isin(np.arange(len(names)), features.places)
            is_renamed &= np.array(["=" not in name for name in names], bool)
            features.places[is_renamed] = np.flatnonzero(is_renamed)
        return [*super().renumberings(earlier), features, *_renumbered_ids(self.data, earlier)]

    def all_in_train(self) -> TableStore:
        return with_all_rows(self.data)

    def for_refit(self, job: Job) -> TableStore:
        return with_all_ids(self.all_in_train(), job.ingestion_into(self.data))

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
        by_key = today.split_key and (today.split, today.split_key) == (then.split, then.split_key)
        if by_time and today.test_start is not None and then.test_start is not None:
            return seconds_at(today.test_start) < seconds_at(then.test_start)
        is_same_rule = by_time or (by_key and today.split_seed == then.split_seed)
        return not (is_same_rule and 0 < today.test_size <= then.test_size)

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[dict[str, Any]]:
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
        tables = self._rows_with(split, _columns_used(theirs), job)
        return (as_in_training(rows, theirs) for rows in tables)

    def _rows_with(self, split: str, columns: list[str], job: Job) -> Iterator[pa.Table]:
        """A split's rows, read again from the files if it takes columns that are now dropped."""
        config = self.data.config
        dropped = tuple(name for name in config.drop_columns if not match_column(name, columns))
        if dropped == config.drop_columns:
            yield from _tables(self.data, split)
            return
        # Dropped columns were never checked. As text they pass again.
        text = config.text
        first = files_by_split(config, job.ingestion())["train"][0]
        if detect(first, ReadOptions(options=text, hints=(config.target,))).dialect:
            types = dict.fromkeys(unread_columns(config), "text") | text.types
            text = text.model_copy(update={"types": types})
        wider = with_other_columns(
            self.data,
            job.ingestion_into(self.data),
            drop_columns=dropped,
            drop_na=False,
            text=text,
            split_column=self.data.report["split_column"] or False,
        )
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
        stored = stored_schema(self.data)
        fractions = {field.name for field in stored if pa.types.is_floating(field.type)}
        used = _columns_used(self.data)
        columns = [
            Column(name, pa.float64() if name in fractions else None, required=True)
            for name in used
        ]
        others = dict.fromkeys([*stored.names, *self.data.config.drop_columns])
        return columns + [Column(name) for name in others if not match_column(name, used)]

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        return predict(each_by_itself(rows, self.data))

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> TableStore:
        """The rows are read as for predictions, and so whatever the `filter`."""
        target = self.data.config.target

        def with_target(block: Block) -> pa.Table:
            name = block.find(target, "target")
            labels = tidy_columns(block.table.select([name]), block.data.uri)[name]
            rows = self._usable_rows(block)
            for warning in unknown_categories(rows, self.data).values():
                job.findings.warn(warning)
            return rows.append_column(target, labels)

        parts = self._parts_at(path, job, with_target=True)
        tables = (with_target(block) for part in parts for block in part.blocks())
        return with_labelled_rows(self.data, tables, job.ingestion().shards, path)

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        parts = self._parts_at(path, job)
        return functools.partial(self._predict, trained, self.describer(job)), parts

    def _parts_at(self, path: str, job: Job, with_target: bool = False) -> list[TablePart]:
        run = job.ingestion()
        files = files_of(path, run)

        def read_with(text: TextOptions) -> RoleTable:
            options = self._read_options(files[0], text)
            return RoleTable(
                run, files, _typing_target(options, self.data) if with_target else options
            )

        try:
            table = read_with(text_options(self.data))
        except Unsettled:  # not in the notation of training, so the files must show their own
            table = read_with(self.data.config.text)
        for name, unit in table.units.items():
            require_units(pa.array([unit]), name, self.data)
        parts = table.parts()
        job.findings.rejected += run.rejected
        return parts

    def _read_options(self, first_file: File, text: TextOptions) -> ReadOptions:
        """In a file without types, every column is text unless the model had numbers in it."""
        config = self.data.config
        steps = self.data.preprocessing.steps
        hints = (*_columns_used(self.data), config.target, *config.drop_columns)
        data = detect(first_file, ReadOptions(options=config.text, hints=hints))
        if data.dialect is None:  # its text is left as it is, and read once its column is known
            options = text.model_copy(update={"types": {}})
            ids = (*columns_of(data), *hints)
            return ReadOptions(options=options, ids=ids, hints=hints, is_request=True)
        names = list(data.dialect.columns)
        numbers = {match_column(step["column"], names) for step in steps if "fill" in step}
        declared = config.text.types
        types = {name: declared[name] for name in declared if match_column(name, names)}
        return ReadOptions(
            options=text.model_copy(update={"types": types}),
            ids=tuple(name for name in names if name not in numbers),
            hints=hints,
            is_request=True,
        )

    def _usable_rows(self, block: Block) -> pa.Table:
        """The columns of features and ids, in the types of training."""
        names = block.table.column_names
        encoding = self.data.encoding
        try:
            needed = {match_column(step["column"], names) for step in encoding.preprocessing.steps}
            needed |= set(encoding.ids.columns_in(names))
            rows = block.table.select([name for name in names if name in needed])
            rows = pa.table(tidy_columns(rows, block.data.uri))
            rows = as_in_training(each_text_by_itself(rows, self.data), self.data)
            require_usable(rows, self.data)
        except InputError as error:
            raise InputError(f"{block.data.uri}: {error}") from error
        return rows

    def _predict(self, trained: TrainedModel, describe: Describe, part: TablePart) -> Predictions:
        """Each row keeps the columns that are no features, such as its id."""
        encoding = self.data.encoding
        declared = list(self.data.config.text.types)
        tables = []
        warnings: dict[str, str] = {}
        for block in part.blocks():
            names = block.table.column_names
            used = {match_column(step["column"], names) for step in encoding.preprocessing.steps}
            rows = self._usable_rows(block)
            try:
                inputs = encoding.inputs(rows)
                warnings = unknown_categories(rows, self.data) | warnings
            except InputError as error:
                raise InputError(f"{block.data.uri}: {error}") from error
            others = block.table.select([name for name in names if name not in used])
            for start in range(0, block.table.num_rows, _ROWS_AT_ONCE):
                batch = {name: inputs[name][start : start + _ROWS_AT_ONCE] for name in inputs}
                output = trained.run(output_of, _for_model(trained, batch, start))
                count = min(_ROWS_AT_ONCE, block.table.num_rows - start)
                predicted = describe(output, count)
                kept = {
                    f"input_{name}" if name in predicted else name: others[name].slice(start, count)
                    for name in others.column_names
                }
                untyped = [
                    name
                    for name, column in kept.items()
                    if block.data.dialect
                    and column.type == TEXT
                    and not match_column(name, declared)
                ]
                tables.append(mark_untyped(pa.table(kept | predicted), untyped))
        table = pa.concat_tables(tables or [pa.table({})], promote_options="permissive")
        return Predictions(table, warnings=warnings)


def _columns_used(data: TableStore) -> list[str]:
    return [*(step["column"] for step in data.preprocessing.steps), *data.config.id_columns]


def _typing_target(options: ReadOptions, data: TableStore) -> ReadOptions:
    """With the target read as an ingest reads it, where predictions would pass it through."""
    target = data.config.target
    ids = tuple(name for name in options.ids if not match_column(target, [name]))
    return dataclasses.replace(options, ids=ids, labels=(target,) if data.classes else ())


def _renumbered_ids(data: TableStore, earlier: TableStore) -> list[Renumbering]:
    """The number 0 is for unknown ids in both. Hashes stay only among as many buckets."""
    earlier_steps = {step["column"]: step for step in earlier.content.get("ids", ())}
    renumberings = []
    for step in data.content.get("ids", ()):
        then = earlier_steps.get(step["column"])
        if then is None:
            continue
        numbers = np.full(step["count"] - 1, -1)
        if step["vocabulary"] and then["vocabulary"]:
            ids = data.encoding.ids.vocabulary(step).entries
            numbers = earlier.encoding.ids.vocabulary(then).numbers(ids).astype(np.int64)
        elif step == then:
            numbers = np.arange(step["count"] - 1)
        renumbering = Renumbering(
            name=f"the ids of {step['column']!r}",
            role="ids",
            places=np.append(0, np.where(numbers < 0, -1, numbers + 1)),
            earlier_count=then["count"],
        )
        renumberings.append(renumbering)
    return renumberings


def _tables(data: TableStore, split: str) -> Iterator[pa.Table]:
    for table in ChunkReader(data.shards, data.content["splits"][split]).tables():
        for start in range(0, table.num_rows, _ROWS_AT_ONCE):
            yield table.slice(start, _ROWS_AT_ONCE)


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


def _for_model(trained: TrainedModel, batch: dict[str, Any], position: int) -> dict[str, Any]:
    if trained.transform:
        batch = transform_rows(trained.transform, batch, position)
    return tensors.to_torch(batch) if trained.is_torch else batch
