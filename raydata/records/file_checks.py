"""What no task can tell by itself: whether the files of a table fit together."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import decode_schema, merge_types
from raydata.formats.columns import TEXT, leaf_type
from raydata.formats.files import FileRange, RangeFacts
from raydata.formats.options import ReadOptions, match_column
from raydata.records.value_checks import listed

RangesRead = Sequence[tuple[FileRange, RangeFacts]]


def check_joints(read: RangesRead) -> None:
    """Each range of a TFRecord file must begin where the one before it ended."""
    end = None
    for file_range, facts in read:
        first, last = facts.get("joints", (None, None))
        if first is None:
            continue
        if file_range.start and first != end:
            raise InputError(
                f"{file_range.data.uri}, offset {end}: bad checksum in a record's header. Copy or "
                "write the file again. If its records hold other TFRecord files, raise "
                "`task_bytes` above its size."
            )
        end = last


def common_types(read: RangesRead) -> dict[str, pa.DataType]:
    """For each column, the type that holds its values in all ranges."""
    types: dict[str, pa.DataType] = {}
    origins: dict[str, str] = {}
    checked = set[str]()
    for file_range, facts in read:
        schemas = [schema for schema in facts["schemas"] if schema not in checked]
        checked.update(schemas)
        for column in itertools.chain.from_iterable(map(decode_schema, schemas)):
            known = types.get(column.name, column.type)
            merged = merge_types(known, column.type)
            leaves = {leaf_type(known), leaf_type(column.type)}
            if file_range.data.format == "tfrecord" and leaves == {pa.int64(), pa.float32()}:
                merged = None  # an error within one file, so it is one across files too
            elif merged is None and leaves <= {TEXT, pa.large_binary(), pa.int64(), pa.null()}:
                continue  # formats differ in how they hold ids and single values
            if merged is None:
                raise InputError(
                    f"{column.name!r} is {known} in {origins[column.name]} and {column.type} in "
                    f"{file_range.data.uri}. Write it in one way, or leave it out."
                )
            if merged != types.get(column.name):
                types[column.name] = merged
                origins[column.name] = file_range.data.uri
    return types


def require_same_columns(
    read: RangesRead,
    groups: Mapping[Any, Sequence[File]],
    options: ReadOptions,
    leave_out: str,
    findings: Findings,
) -> None:
    """Refuse a column of `train` that a held-out split lacks, and one that was renamed.

    A column that is only added, as it is to a table that grows, is missing in the older rows.
    """
    names_in = functools.cache(lambda schema: _used_columns(decode_schema(schema), options))
    columns = defaultdict[File, set[str]](set)
    for file_range, facts in read:
        for schema in facts["schemas"]:
            columns[file_range.data.file] |= names_in(schema).difference(
                file_range.data.index_columns
            )
    of_split = {
        split: set[str]().union(*(columns.get(file, ()) for file in groups.get(split, ())))
        for split in SPLITS
    }
    for split in SPLITS[1:]:
        lacking = sorted(of_split["train"] - of_split[split])
        if of_split[split] and lacking:
            raise InputError(
                f"{groups[split][0].uri} lacks the column {lacking[0]!r}, which train has, so "
                f"{split} would be scored without it. Add it under that name, or {leave_out}."
            )
    files = (file_range.data.file for file_range, _ in read if file_range.data.has_schema)
    layouts = {frozenset(columns[file]): file.uri for file in files if columns.get(file)}
    for narrow, wide in itertools.pairwise(sorted(layouts, key=len)):
        if renamed := sorted(narrow - wide):
            raise InputError(
                f"{layouts[narrow]} has the column {renamed[0]!r}, and {layouts[wide]} has "
                f"{min(wide - narrow)!r} instead. Name the columns alike, or for each, {leave_out}."
            )
        findings.warn(
            f"{layouts[narrow]} lacks {listed(sorted(wide - narrow))}, which other files have, so "
            f"the values are missing in its rows; to do without such a column, {leave_out}"
        )


def _used_columns(schema: pa.Schema, options: ReadOptions) -> set[str]:
    """A column that an option names goes by that name, however a file spells it."""
    names = schema.names
    unused = {match_column(name, names) for name in options.unused}
    members = tuple(f"{name}." for name in options.unused)
    named = (*options.only, *options.ids, *options.labels)
    spellings = {match_column(name, names): name for name in named}
    return {
        spellings.get(name, name)
        for name in names
        if name not in unused and not name.startswith(members)
    }
