"""Models on tables, and new rows for them, whose columns may come in other types."""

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
    ids_as_text,
    is_list,
    lengths_of,
    map_values,
    standardise,
)
from raydata.formats.files import detect
from raydata.formats.options import ColumnType, ReadOptions, TextOptions, match_column
from raydata.formats.values import DATE_TYPE, convert, typed
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.ingest import files_by_split, only_hashed, tidy_columns
from raydata.kinds.tables.preprocessing import CategoryStep, as_floats, category_codes, numbers_of
from raydata.kinds.tables.store import TableStore
from raydata.records.listing import files_of
from raydata.records.splits import seconds_at
from raydata.records.table import RoleTable, TablePart, require_exact_ids
from raydata.records.vocabulary import FLAGS
from raydata.tasks.base import Column
from raydata.tasks.classification import Classes
from raydata.tasks.jobs import Job, Plan, Predictions, TrainedModel
from raydata.tasks.objective import Incomparable, SampleKeys
from raydata.tasks.requests import Predict, by_part, by_type, mark_untyped
from raydata.tasks.supervised import Describe, Tabular, output_of

_ROWS_AT_ONCE = 8192
#: As seconds this is the year 5138, and as milliseconds 1973.
_LATEST = 1e11
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
#: A number past float32 is usable if `normalize` brings it below this, as training had its like.
_LARGEST_NORMALISED = 1e9
_READINGS: dict[ColumnType, tuple[str, str]] = {
    "float": ("decimal point", "decimal comma"),
    "date": ("date, day first", "date, month first"),
}


class TableObjective(Tabular):
    data: TableStore
    applies_transform = True
    takes_rows = True
    sweep_keys = ("drop_na", "normalize", "drop_columns")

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
        return (_as_in_training(rows, theirs) for rows in tables)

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
        stored = _stored_schema(self.data)
        fractions = {field.name for field in stored if pa.types.is_floating(field.type)}
        used = _columns_used(self.data)
        columns = [
            Column(name, pa.float64() if name in fractions else None, required=True)
            for name in used
        ]
        others = dict.fromkeys([*stored.names, *self.data.config.drop_columns])
        return columns + [Column(name) for name in others if not match_column(name, used)]

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        return predict(_each_by_itself(rows, self.data))

    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        run = job.ingestion()
        files = files_of(path, run)
        parts = RoleTable(run, files, self._read_options(files[0])).parts()
        job.findings.rejected += run.rejected
        return functools.partial(self._predict, trained, self.describer(job)), parts

    def _read_options(self, first_file: File) -> ReadOptions:
        """In a file without types, every column is text unless the model had numbers in it."""
        config = self.data.config
        steps = self.data.preprocessing.steps
        hints = (*_columns_used(self.data), config.target, *config.drop_columns)
        dialect = detect(first_file, ReadOptions(options=config.text, hints=hints)).dialect
        names = list(dialect.columns) if dialect else []
        numbers = {match_column(step["column"], names) for step in steps if "fill" in step}
        declared = config.text.types
        types = {name: declared[name] for name in declared if match_column(name, names)}
        return ReadOptions(
            options=config.text.model_copy(update={"types": types}),
            ids=tuple(name for name in names if name not in numbers),
            hints=hints,
        )

    def _predict(self, trained: TrainedModel, describe: Describe, part: TablePart) -> Predictions:
        """Each row keeps the columns that are no features, such as its id."""
        encoding = self.data.encoding
        declared = list(self.data.config.text.types)
        tables = []
        warnings: dict[str, str] = {}
        for block in part.blocks():
            names = block.table.column_names
            used = {match_column(step["column"], names) for step in encoding.preprocessing.steps}
            try:
                needed = used | set(encoding.ids.columns_in(names))
                rows = block.table.select([name for name in names if name in needed])
                rows = _as_in_training(pa.table(tidy_columns(rows, block.data.uri)), self.data)
                _require_usable(rows, self.data)
                inputs = encoding.inputs(rows)
                warnings = _unknown_categories(rows, self.data) | warnings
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


def _stored_schema(data: TableStore) -> pa.Schema:
    return decode_schema(data.content["splits"]["train"]["schema"])


def _as_in_training(rows: pa.Table, trained: TableStore) -> pa.Table:
    """New rows, with numbers and dates wherever the store had those."""
    schema = _stored_schema(trained)
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "fill" not in step:
            continue
        column = array_of(rows, name)
        is_date = schema.field(step["column"]).type == DATE_TYPE
        if column.type == TEXT:
            column = _read(column, name, "date" if is_date else "float", trained.config.text)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        if column.type == DATE_TYPE and not is_date:
            raise InputError(f"{name!r} holds dates, and held numbers in training. Give numbers.")
        if is_date and column.type != DATE_TYPE and (np.abs(numbers_of(column)) > _LATEST).any():
            raise InputError(
                f"{name!r} held dates in training, and these numbers are too large for seconds "
                "since 1970. Write the dates as in 2024-01-31."
            )
    return rows


def _read(column: pa.Array, name: str, column_type: ColumnType, options: TextOptions) -> pa.Array:
    """As a text file's column of that type is read."""
    if column_type == "float":
        flags = pc.index_in(pc.utf8_lower(column), pa.array(FLAGS, TEXT))
        column = pc.coalesce(flags.cast(TEXT), column)
        # So many digits would be taken for an id, and this column is known to hold numbers.
        column = pc.replace_substring_regex(column, r"^[-+]?\d{16,}$", r"\0.0")
    return typed(column, name, options, declared=column_type)


def _each_by_itself(rows: pa.Table, trained: TableStore) -> pa.Table:
    """A request's features, with each value read as if its row had come alone."""
    schema = _stored_schema(trained)
    for step in trained.preprocessing.steps:
        name = step["column"]
        column = array_of(rows, name)
        if "categories" in step:
            if pa.types.is_union(column.type) or pa.types.is_floating(column.type):
                column = by_type(column, functools.partial(_as_categories, step))
        else:
            column_type: ColumnType = "date" if schema.field(name).type == DATE_TYPE else "float"
            column = by_type(column, functools.partial(_as_numbers, trained, name, column_type))
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return rows


def _tidied(values: pa.Array, name: str) -> pa.Array:
    table = standardise(pa.table({name: values}), "The input")
    return tidy_columns(table, "The input")[name]


def _as_numbers(
    trained: TableStore, name: str, column_type: ColumnType, values: pa.Array
) -> pa.Array:
    def read(texts: pa.Array) -> pa.Array:
        if texts.type != TEXT:
            return texts
        # In a file, one value settles how the others are read. Here only its like are beside it.
        options = trained.config.text
        traits = [
            convert(texts, reading, options, True).is_valid() for reading in _READINGS[column_type]
        ]
        traits.append(pc.match_substring(texts, ",").fill_null(False))
        parts = np.packbits(np.stack(traits, axis=1), axis=1)[:, 0]
        return by_part(texts, parts, lambda part: _read(part, name, column_type, options))

    values = _tidied(map_values(values, read), name)
    values = array_of(_as_in_training(pa.table({name: values}), trained), name)
    return map_values(values, as_floats)


def _as_categories(step: CategoryStep, values: pa.Array) -> pa.Array:
    """As text. A number or a flag becomes the category that it finds by its value."""

    def spelled(part: pa.Array) -> pa.Array:
        _require_exact(part, step["column"])
        codes = category_codes(part, step)
        categories = pa.array(step["categories"], TEXT).take(pa.array(codes, mask=codes < 0))
        return pc.coalesce(categories, ids_as_text(part))

    values = _tidied(values, step["column"])
    if not pa.types.is_floating(values.type):
        return spelled(values)
    numbers = values.to_numpy(zero_copy_only=False)
    return by_part(values, numbers == np.floor(numbers), spelled)


def _require_exact(categories: pa.Array, name: str) -> None:
    if pa.types.is_floating(categories.type):
        require_exact_ids(categories.to_numpy(zero_copy_only=False), repr(name))


def _require_usable(rows: pa.Table, trained: TableStore) -> None:
    """Refuse numbers that no model can take, and codes that a float has rounded."""
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None:
            continue
        if "categories" in step:
            _require_exact(array_of(rows, name), name)
            continue
        width = len(step["fill"])
        numbers = numbers_of(array_of(rows, name), width)[:, :width]
        with np.errstate(over="ignore"):
            scaled = np.abs((numbers - step["offset"]) / step["scale"])
        limits = np.where(np.abs(numbers) > _LARGEST_FLOAT32, _LARGEST_NORMALISED, _LARGEST_FLOAT32)
        too_large = numbers[scaled > limits]
        if len(too_large):
            raise InputError(
                f"{name!r} has the value {too_large[0]:g}, and a feature must fit a float32, which "
                f"ends at {_LARGEST_FLOAT32:.1e}. Fix it, or leave it empty."
            )


def _unknown_categories(rows: pa.Table, trained: TableStore) -> dict[str, str]:
    """A warning for each column that has one."""
    warnings = {}
    for step in trained.preprocessing.steps:
        name = match_column(step["column"], rows.column_names)
        if name is None or "categories" not in step:
            continue
        column = array_of(rows, name)
        unknown = column.filter(category_codes(column, step) < 0).drop_null()
        if len(unknown):
            warnings[name] = (
                f"{name!r} has values that the model has no category for, such as "
                f"{unknown[0].as_py()!r}. They count as missing."
            )
    return warnings
