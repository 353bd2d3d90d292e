"""Joined and derived columns as the keys of samples and of batches."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, suggest
from raydata.core.loader.array_reader import ArrayReader
from raydata.core.order.hashing import hash_text, mix
from raydata.core.source import Sample
from raydata.core.store.array_columns import field_of, in_one_piece, is_cells, summaries_of
from raydata.core.store.shards import Shards
from raydata.formats.columns import TEXT, hash_values


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def row_hashes(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A hash of each row's value. That of a cell does not depend on where its arrays lie."""
    if is_cells(column.type):
        return field_of(column, "hash")
    values = decoded(in_one_piece(column))
    if is_number(values.type):
        return hash_values(values)
    if values.type in (pa.string(), TEXT):
        # `hash_values` takes "7.0" for "7.00", and takes memory for each byte.
        encoded = values.dictionary_encode()
        texts = encoded.dictionary.to_pylist()
        hashes = np.array([*map(hash_text, texts), 0], np.uint64)
        return np.asarray(hashes[encoded.indices.fill_null(-1).to_numpy()])
    return mix(np.array([hash_text(repr(value)) for value in values.to_pylist()], np.uint64))


def is_number(kind: pa.DataType) -> bool:
    """Flags count too."""
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def require_known(keys: Sequence[str], available: Collection[str]) -> None:
    for key in keys:
        if key not in available:
            raise ConfigError(
                f"`keys` names {key!r}, which no batch has; {suggest(key, available)}"
            )


class BatchColumns:
    """The added columns of a split that `keys` names, by default all.

    A `row` is a video or an episode, and a `place` is the ordinal of a sample within it. Numbers
    keep their type, unless they have gaps: those are NaN, so integers then come as float64. Text
    and lists come in a list.
    """

    def __init__(
        self, shards: Shards, table: pa.Table, keys: Collection[str] | None = None
    ) -> None:
        self._shards = shards
        self.names = [name for name in table.column_names if keys is None or name in keys]
        self._table = table.select(self.names)
        #: Whether a sample that lacks an array has None for it, and is not bad.
        self.allows_gaps = False

    def __bool__(self) -> bool:
        return bool(self.names)

    @functools.cached_property
    def _arrays(self) -> dict[str, ArrayReader]:
        return {
            field.name: ArrayReader(self._shards, self._table[field.name])
            for field in self._table.schema
            if is_cells(field.type)
        }

    @functools.cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        numbers = {}
        for field in self._table.schema:
            if is_number(field.type):
                column = in_one_piece(self._table[field.name])
                if column.null_count and not pa.types.is_floating(field.type):
                    column = column.cast(pa.float64(), safe=False)
                numbers[field.name] = column.to_numpy(zero_copy_only=False)
        return numbers

    @property
    def sample_bytes(self) -> int:
        """At most what the arrays of one sample take."""
        return sum(
            max((math.prod(b.shape) * b.held_as.itemsize for b in reader.layouts), default=0)
            for reader in self._arrays.values()
        )

    def of_sample(self, row: int, place: int) -> Sample:
        """Raises `BadSample` if the row lacks an array."""
        sample: Sample = {}
        for name in self.names:
            if name in self._numbers:
                sample[name] = self._numbers[name][row]
            elif name not in self._arrays:
                sample[name] = self._table[name][row].as_py()
            elif self._arrays[name].counts[row]:
                sample[name] = self._arrays[name].one(row, place)
            elif self.allows_gaps:
                sample[name] = None
            else:
                raise BadSample(
                    f"no value: it has no {name!r}; derive or join that again, or leave such "
                    f"samples out with the filter `{name} is not None`"
                )
        return sample

    def blank(self, row: int = 0) -> Sample:
        """Zeros in the shapes of a row's arrays, or of the next row's that has any."""
        sample: Sample = {}
        for field in self._table.schema:
            name = field.name
            if name in self._numbers:
                sample[name] = self._numbers[name].dtype.type(0)
            elif name in self._arrays:
                reader = self._arrays[name]
                layouts = reader.layouts_of(slice(row, row + 1024))
                sample[name] = reader.blank(next(iter(layouts[layouts >= 0]), 0))
            else:
                sample[name] = [] if pa.types.is_nested(field.type) else ""
        return sample

    def gather(self, rows: np.ndarray, places: np.ndarray) -> dict[str, Any] | None:
        """The values of many samples, stacked. None if one lacks an array, or has another shape."""
        columns = {}
        for name in self.names:
            if name in self._numbers:
                columns[name] = self._numbers[name].take(rows)
            elif name in self._arrays:
                columns[name] = self._arrays[name].take(rows, places)
            else:
                columns[name] = self._table[name].take(rows).to_pylist()
        return None if any(column is None for column in columns.values()) else columns

    def require_counts(self, counts: np.ndarray | int) -> None:
        """A row needs an array for each of its `counts` samples, or one for them all.

        Numbers and texts that were derived for other samples give their row's summary.
        """
        for name, reader in list(self._arrays.items()):
            wanted = np.broadcast_to(counts, reader.counts.shape)
            differing = np.flatnonzero((reader.counts > 1) & (reader.counts != wanted))
            summaries = summaries_of(self._table[name]) if len(differing) else None
            if summaries is not None:
                self._table = self._table.set_column(self.names.index(name), name, summaries)
                del self._arrays[name]
                vars(self).pop("_numbers", None)
            elif len(differing):
                row = differing[0]
                raise ConfigError(
                    f"{name!r} was derived for {reader.counts[row]:,} clips or steps where the "
                    f"loader takes {wanted[row]:,}. Derive it with the loader's options, or leave "
                    "it out of `keys`."
                )

    def require_stackable(self, rows: np.ndarray | None = None) -> None:
        """These rows, by default all, may meet in one batch."""
        for name, reader in self._arrays.items():
            if len(reader.layouts) < 2 or reader.holds_text:
                continue
            layouts = np.unique(reader.layouts_of(slice(None) if rows is None else rows))
            forms = [reader.layouts[layout].description for layout in layouts[layouts >= 0]]
            if len(forms) > 1:
                raise ConfigError(
                    f"{name!r} has arrays of {forms[0]} and of {forms[1]}, which would meet in one "
                    "batch. Pad them in a `transform`, or leave it out of `keys`. If they differ "
                    "by bucket, load with the `buckets` that they were derived with, and with "
                    "drop_last=False if a bucket is too small for a batch."
                )
