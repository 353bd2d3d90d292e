"""What the histories in a request lack, and a model that is kept from reading it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.store.chunks import ChunkReader
from raydata.formats.columns import array_of, lengths_of
from raydata.kinds.sequences.bridge import ids_in, is_numbered
from raydata.kinds.sequences.content import filled, tensor_types
from raydata.kinds.sequences.store import SequenceStore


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
            return "it has text, where training had numbers. Give numbers"
        return problem_of_numbers(values, tensor_types(self._trained.config, {name: then})[name])


def problem_of_numbers(values: pa.Array, dtype: np.dtype[Any]) -> str | None:
    """Why a tensor of this type cannot hold the values, if it cannot."""
    if not pa.types.is_floating(values.type):
        return None
    numbers = values.to_numpy(zero_copy_only=False)
    numbers = numbers[~np.isnan(numbers)]
    largest = float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(np.int64).max)
    if len(too_large := numbers[np.abs(numbers) > largest]):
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

    def __call__(self, batch: Any) -> Any:
        return self._model(self._guarded(batch))

    def _guarded(self, batch: Any) -> Any:
        return tuple(guarded(part, self._unusable) for part in batch)


def guarded(part: Any, unusable: Mapping[str, str]) -> Any:
    """A batch's dataclass, in which reading an unusable field is an `InputError`."""
    if not unusable:
        return part
    by_field = {key: value for key, value in vars(part).items() if isinstance(value, dict)}
    guards = {key: _GuardedFields(fields, unusable) for key, fields in by_field.items()}
    return dataclasses.replace(part, **guards)
