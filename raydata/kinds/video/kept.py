"""Kept columns, each with one type over all indexes."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import as_text


def kept_columns(
    entries: Sequence[Entry], config: VideoConfig, warn: Callable[[str], None]
) -> dict[str, pa.Array]:
    """A value for each entry. A missing one is NaN among numbers, and otherwise empty."""
    columns = {}
    for key in dict.fromkeys([*config.kept, *(key for entry in entries for key in entry.kept)]):
        lacking = [entry for entry in entries if key not in entry.kept]
        name = config.kept.get(key, key)
        if len(lacking) == len(entries):
            raise InputError(
                f"No index has a column {name!r} for `keep_columns`. Check its name against "
                f"{entries[0].place or entries[0].uri}."
            )
        if lacking:
            where = lacking[0].place or lacking[0].uri
            warn(f"{len(lacking):,} videos have no column {name!r} to keep, such as {where}")
        columns[key] = _column([entry.kept.get(key) for entry in entries], name)
    return columns


def _column(values: list[Any], name: str) -> pa.Array:
    types = set(map(type, values))
    if list in types:
        lists = [v if isinstance(v, list) else [] if v is None else [v] for v in values]
        try:
            found = pa.array(lists)
            return found.cast(pa.large_list(found.type.value_type))
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"The lists in {name!r} mix types ({error}). Give them one, or do not keep them."
            ) from error
    largest = max((abs(value) for value in values if isinstance(value, int)), default=0)
    if types in ({int}, {bool}) and largest < 2**63:
        return pa.array(values)
    if types & {int, float} and str not in types and largest <= 2**53:
        return pa.array([float("nan" if value is None else value) for value in values])
    return pa.array(map(as_text, values), pa.string())
