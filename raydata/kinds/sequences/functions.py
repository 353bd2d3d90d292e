"""Users' `preprocessing_functions`, which take and return NumPy values."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import accepts, load_function, name_of
from raydata.core.errors import RunError
from raydata.formats.columns import array_of, is_list, lengths_of
from raydata.kinds.sequences.config import FieldsConfig


class UserFunctions:
    def __init__(self, config: FieldsConfig, warn: Callable[[str], None]) -> None:
        self._config = config
        self._functions = [load_function(function) for function in config.preprocessing_functions]
        self._take_config = [accepts(function, "dataset_config") for function in self._functions]
        #: What this shapes shards by.
        self.key = [config.iterate_per_row, [identity(one, warn) for one in self._functions]]
        if any(self._take_config):
            self.key.append([identity(config, warn)])

    def __call__(self, table: pa.Table, where: str) -> pa.Table:
        where = f"In `preprocessing_functions`, on {where}"
        batch: Any = {name: _to_numpy(array_of(table, name)) for name in table.column_names}
        if self._config.iterate_per_row:
            rows = (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
            results = (self._apply(row, where) for row in rows)
            kept = [row for row in results if row is not None]
            names = dict.fromkeys(name for row in kept for name in row)
            batch = {name: [row.get(name) for row in kept] for name in names}
        else:
            batch = self._apply(batch, where) or {}
        try:
            return pa.table({name: _to_arrow(column) for name, column in batch.items()})
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise RunError(
                f"{where}, the fields returned make no table ({error}). Give each one type and "
                "length, and write integers above 2^63 as text."
            ) from error

    def _apply(self, value: Any, where: str) -> Any:
        for function, takes_config in zip(self._functions, self._take_config, strict=True):
            extra = {"dataset_config": self._config} if takes_config else {}
            try:
                value = function(value, **extra)
            except Exception as error:
                trace = traceback.format_exc(-3)
                raise RunError(f"{where}, {name_of(function)} failed:\n{trace}") from error
            if value is None:
                return None
            if not isinstance(value, Mapping):
                raise RunError(
                    f"{where}, {name_of(function)} returned {value!r:.60}. Return a dict or None."
                )
        return value


def _to_numpy(column: pa.Array) -> np.ndarray:
    """Writable arrays. A column of lists is an array of arrays."""
    if not is_list(column.type):
        return np.array(column.to_numpy(zero_copy_only=False))
    rows = np.empty(len(column), object)
    values = _to_numpy(column.flatten())
    start = 0
    for row, stop in enumerate(np.cumsum(lengths_of(column)).tolist()):
        rows[row] = values[start:stop]
        start = stop
    return rows


def _to_arrow(column: Any) -> pa.Array:
    column = column.numpy(force=True) if hasattr(column, "detach") else column
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype != object:
        return pa.array(column, from_pandas=column.dtype.kind == "f")
    if isinstance(column, pa.Array):
        return column
    # Empty NumPy arrays have a type of their own, which need not be that of the other rows.
    return pa.array([row.tolist() if hasattr(row, "tolist") else row for row in column])
