"""New rows for a trained model: their types, what they lack, and a guard against reading that."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import TEXT, array_of, lengths_of, map_values
from raydata.formats.options import match_column
from raydata.formats.values import MISSING
from raydata.kinds.sequences.config import ItemsConfig
from raydata.kinds.sequences.content import TOKENS, FieldStats, filled, tensor_types
from raydata.kinds.sequences.histories import split_cells
from raydata.kinds.sequences.item_store import ItemStore
from raydata.kinds.sequences.recommending import SequenceBatch
from raydata.kinds.sequences.remapping import ids_in, is_numbered
from raydata.kinds.sequences.store import SequenceStore
from raydata.records.filters import RowFilter
from raydata.tasks.requests import as_one_type, as_texts, by_type, is_untyped, map_each_type

_HAS_TEXT = "it has text, where training had numbers. Give numbers"


class RequestReview:
    """How the histories of `request` differ from those of the model's store, `trained`."""

    def __init__(self, request: SequenceStore, trained: SequenceStore) -> None:
        self._request = request
        self._trained = trained
        #: Events whose item the model does not know, and histories that have no others.
        self.unknown_events = 0
        self.bare_histories = 0
        #: For each other numbered field, its values that the model does not know.
        self.unknown_values = Counter[str]()
        #: The fields that the model cannot be given as it was trained on them, and why.
        self.unusable: dict[str, str] = {}
        for rows in ChunkReader(request.shards, request.content["splits"]["train"]).tables():
            self._add(rows)

    def _add(self, rows: pa.Table) -> None:
        field = self._trained.item_field
        items = filled(array_of(rows, field), np.int64, -1)
        ids = ids_in(self._trained, field, self._request.values_of(field, items.values))
        known = ids >= 0
        if field not in self._trained.semantic_fields:
            known &= self._trained.knows(ids)
        self.unknown_events += int((~known).sum())
        # The model is not asked about the other histories, so they need no other field.
        has_items = items.where(known).lengths > 0
        self.bare_histories += int((~has_items).sum())
        rows = rows.filter(has_items)
        for name in self._trained.content["fields"].keys() - {field}:
            if problem := self._problem(name, rows):
                self.unusable.setdefault(name, problem)
            elif is_numbered(self._trained, name):
                tokens = array_of(rows, name).flatten().drop_null().to_numpy(zero_copy_only=False)
                ids = ids_in(self._trained, name, self._request.values_of(name, tokens))
                self.unknown_values[name] += int((ids < 0).sum())

    def report(self, path: str, findings: Findings) -> None:
        """Tell the user what is left out of the request at `path`, and what counts as missing."""
        if self.unknown_events:
            reason = f"{self.unknown_events:,} of its events, whose items the model does not know"
            findings.reject(path, reason)
        if self.bare_histories and not self._trained.popularity:
            reason = (
                f"{self.bare_histories:,} of its histories, which have no known item. This "
                "version keeps no popular items, and its store is gone; run its sweep again"
            )
            findings.reject(path, reason)
        for name, count in sorted(self.unknown_values.items()):
            if count:
                findings.warn(f"{count:,} values of {name!r} are new, and count as missing.")

    def _problem(self, name: str, rows: pa.Table) -> str | None:
        if name not in self._request.content["fields"]:
            return "the input lacks it. Add it"
        now = self._request.content["fields"][name]
        then = self._trained.content["fields"][name]
        lengths = lengths_of(array_of(rows, name))
        values = array_of(rows, name).flatten()
        has_new_nulls = values.null_count and not then.get("missing")
        if has_new_nulls or (then["min_length"] and not lengths.all()):
            return "some of its values are missing, as none were in training. Fill them in"
        if values.null_count == len(values):
            return None
        if now.get("context") and not then.get("context"):
            return "it has one value for a user. Give a list, with one for each item"
        if then.get("context") and now["max_length"] != then["max_length"]:
            return f"it has {now['max_length']} values for a user. Give {then['max_length']}"
        if is_numbered(self._trained, name):
            return None
        if name in self._request.content["id_maps"]:
            return _HAS_TEXT
        if now.get("date"):  # it is cut to whole seconds if training had those
            return None
        return _problem_of_numbers(values, tensor_types(self._trained.config, {name: then})[name])


def _problem_of_numbers(values: pa.Array, dtype: np.dtype[Any]) -> str | None:
    """Why a tensor of this type cannot hold the values, if it cannot."""
    if not pa.types.is_floating(values.type):
        return None
    numbers = values.to_numpy(zero_copy_only=False)
    numbers = numbers[~np.isnan(numbers)]
    largest = float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(np.int64).max)
    too_large = numbers[np.abs(numbers) > largest]
    if len(too_large):
        return f"it has the value {too_large[0]:g}, which does not fit {dtype}. Fix it"
    if dtype.kind != "f" and (numbers % 1).any():
        return "it has fractions, where training had integers. Round them"
    return None


class _GuardedFields(Mapping[str, Any]):
    def __init__(self, fields: Mapping[str, Any], unusable: Mapping[str, str]) -> None:
        self._fields = fields
        self._unusable = unusable

    def __getitem__(self, name: str) -> Any:
        if name in self._unusable and name in self._fields:
            raise InputError(f"The model reads {name!r}, and {self._unusable[name]}.")
        return self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class GuardedModel:
    """Its batches have every field by name, and reading an unusable one is an `InputError`."""

    def __init__(self, model: Any, unusable: Mapping[str, str]) -> None:
        self._model = model
        self._unusable = unusable
        if hasattr(model, "next_digit"):
            self.next_digit = lambda batch: model.next_digit(self._guarded(batch))

    def __call__(self, batch: SequenceBatch) -> Any:
        return self._model(self._guarded(batch))

    def _guarded(self, batch: SequenceBatch) -> SequenceBatch:
        inputs, targets = batch
        return guarded(inputs, self._unusable), guarded(targets, self._unusable)


def guarded(part: Any, unusable: Mapping[str, str]) -> Any:
    """A batch's dataclass, in which reading an unusable field is an `InputError`."""
    if not unusable:
        return part
    by_field = {key: value for key, value in vars(part).items() if isinstance(value, dict)}
    guards = {key: _GuardedFields(fields, unusable) for key, fields in by_field.items()}
    return dataclasses.replace(part, **guards)


def unusable_fields(items: ItemStore, trained: ItemStore) -> dict[str, str]:
    """The fields of new items that the model cannot be given as it was trained on them, and why."""
    fields = trained.content["fields"]
    types = tensor_types(trained.config, fields)
    problems: dict[str, str] = {}
    for rows in ChunkReader(items.shards, items.content["splits"]["train"]).tables():
        for name, stats in items.content["fields"].items():
            if name not in fields or name == TOKENS or fields[name]["text"] or stats.get("date"):
                continue
            shape = fields[name].get("shape")
            if stats["text"]:
                problems[name] = _HAS_TEXT
            elif shape and stats.get("shape", shape) != shape:
                problems[name] = f"it has the shape {stats['shape']}. Give {shape}, as in training"
            elif problem := _problem_of_item_field(array_of(rows, name), fields[name], types[name]):
                problems.setdefault(name, problem)
    return problems


def _problem_of_item_field(
    lists: pa.Array, trained: FieldStats, dtype: np.dtype[np.generic]
) -> str | None:
    width = trained["max_length"]
    lengths = lengths_of(lists)
    has_mask = width > 1 and trained["min_length"] < width
    misfits = lengths[(lengths < trained["min_length"]) | (lengths > max(width, 1))]
    if len(misfits) and not has_mask:
        return f"an item has {misfits[0]} values of it. Give {width}, as in training"
    return _problem_of_numbers(lists.flatten(), dtype)


def in_trained_shapes(items: ItemStore, trained: ItemStore, unusable: dict[str, str]) -> ItemStore:
    """New items, whose own statistics would make each one's shape and type depend on the others."""
    fields = dict(items.content["fields"])
    for name, stats in trained.content["fields"].items():
        if name in fields and name not in unusable:
            fields[name] = stats
    manifest = items.manifest | {"content": items.content | {"fields": fields}}
    return ItemStore(items.uri, manifest, items.config, items.shards)


def in_trained_types(rows: pa.Table, trained: Any) -> pa.Table:
    """The rows of a request, in the types of `trained`, a store of sequences or of items.

    An ingest decides from all of a column's values whether it holds lists, numbers or text. For a
    request the model's store decides, so that no row changes how another is read.
    """
    config = trained.config
    columns = {field.name: _typed_column(rows, field, trained) for field in rows.schema}
    if isinstance(config, ItemsConfig) and not config.preprocessing_functions:
        old_names = {new: old for old, new in config.feature_map.items()}
        for name, stats in trained.content["fields"].items():
            if not stats["min_length"]:
                columns.setdefault(old_names.get(name, name), pa.nulls(rows.num_rows))
    return pa.table(columns)


def _typed_column(rows: pa.Table, field: pa.Field, trained: Any) -> pa.Array:
    config = trained.config
    column = array_of(rows, field.name)
    name = config.feature_map.get(field.name, field.name)
    name = match_column(name, list(trained.content["fields"])) or name
    stats = trained.content["fields"].get(name)
    is_id = _is_id(name, trained)
    is_text = bool(stats and stats.get("text"))
    if config.preprocessing_functions or stats is None:
        # The store does not say what the column was. Only a format without types needs a guess.
        is_compared = {field.name, name} & set(RowFilter(config.filter).columns)
        is_computed_with = config.preprocessing_functions or is_compared
        if is_computed_with and is_untyped(field) and not (is_id or is_text):
            return _numbers_if_all_are(column)
        is_tokenized = trained.content.get("tokenizer") and not (is_computed_with or is_id)
        return map_each_type(column, as_texts) if is_tokenized else column
    if _holds_lists(stats, trained):
        column = by_type(column, lambda cells: split_cells(cells) if cells.type == TEXT else cells)
    if is_text:
        return map_each_type(column, as_texts)
    if is_id:
        return column
    return map_values(as_one_type(column), _numbers_if_all_are)


def _is_id(name: str, trained: Any) -> bool:
    """Whether its values are looked up, for which 7 and "7" are the same."""
    config = trained.config
    content = trained.content
    if isinstance(config, ItemsConfig):
        keys = (*config.category_maps, *config.embedding_map)
        return name in (content["id_field"], *(config.feature_map.get(key, key) for key in keys))
    is_token = content["fields"].get(name, {}).get("id", False)
    return is_token or name in (content["user_field"], *content["id_maps"])


def _holds_lists(stats: FieldStats, trained: SequenceStore | ItemStore) -> bool:
    """Whether a text in its place stands for a list, as "3 1 4" does."""
    if isinstance(trained.config, ItemsConfig):
        return bool(stats["max_length"] > 1 and not stats["text"])
    return not (trained.config.events or stats.get("context"))


def _numbers_if_all_are(values: pa.Array) -> pa.Array:
    if values.type != TEXT:
        return values
    present = pc.if_else(pc.is_in(values, pa.array(MISSING, TEXT)), None, values)
    is_whole = not pc.match_substring_regex(present, r"^-?\d{1,18}$").false_count
    try:
        return present.cast(pa.int64() if is_whole else pa.float64())
    except pa.ArrowInvalid:
        return values  # dates, or else it is refused if the model reads it
