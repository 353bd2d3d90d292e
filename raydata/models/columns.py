"""The derived and joined columns that a model can read."""

from collections.abc import Collection
from typing import Any

import numpy as np

from raydata.records.batch_columns import BatchColumns
from raydata.records.key_patterns import matching_keys


def added_shapes(data: Any) -> dict[str, tuple[int, ...]]:
    """For each such column of numbers that batches have, its shape in one sample."""
    table = data.added_columns(next(iter(data.splits)))
    blank = BatchColumns(data.shards, table).blank()
    keys = data.config.keys
    shown = matching_keys(keys, blank) if keys else blank
    return {
        name: tuple(np.shape(value))
        for name, value in blank.items()
        if name in shown and not isinstance(value, str | list)
    }


def named_in_keys(data: Any, columns: Collection[str]) -> list[str]:
    """A column may be there only to filter or to weigh by, unless `keys` asks for it."""
    return list(columns) if data.config.keys else []
