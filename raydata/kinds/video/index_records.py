"""Indexes in JSON, JSON Lines, Parquet or TFRecord."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError, suggest
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, as_text, standardise
from raydata.formats.files import DataFile, read_here
from raydata.formats.json_files import only_object, table_of
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_table import IndexTable
from raydata.kinds.video.names import is_video
from raydata.records.layouts import warn_of_encoding

#: The column for the keys of a JSON object whose members are the rows.
KEY = "key"


def read_records(data: DataFile, config: VideoConfig, run: Ingestion) -> IndexTable:
    request = ReadOptions(options=config.text)
    rows = _rows_of_object(data, config, run)
    tables: Iterable[pa.Table]
    if rows is None:
        tables = read_here(data, request)
    else:
        assert data.text is not None
        tables = [standardise(table_of(data.text, request, rows), data.uri)]
    columns: dict[str, list[Any]] = {}
    count = 0
    for table in tables:
        for name in table.column_names:
            cells = _cells(array_of(table, name), name, data, config)
            columns.setdefault(name, [None] * count).extend(cells)
        count += len(table)
        for cells in columns.values():
            cells.extend([None] * (count - len(cells)))
    if data.format == "tfrecord":  # it holds a single value as a list of one
        for name, cells in columns.items():
            if all(len(cell or ()) <= 1 for cell in cells):
                columns[name] = [cell[0] if cell else None for cell in cells]
    if data.text:
        warn_of_encoding(run, data.text)
    return IndexTable(uri=data.uri, columns=columns, options=config.text, delimiter=None)


def _cells(column: pa.Array, name: str, data: DataFile, config: VideoConfig) -> list[Any]:
    try:
        column = as_text(column, name, data.uri)
    except InputError as error:  # bytes, such as a thumbnail, matter only if they are asked for
        if any(match_column(wanted, [name]) for wanted in config.named_columns):
            raise InputError(f"{data.uri}: {name!r} holds bytes that are not text.") from error
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.string())
    return list(column.to_pylist())


def _rows_of_object(
    data: DataFile, config: VideoConfig, run: Ingestion
) -> list[dict[str, Any]] | None:
    """The rows of a file that is one JSON object, unless that object is itself the only row."""
    document = only_object(data.text) if data.text and data.format == "jsonl" else None
    if document is None:
        if config.records_key:
            run.warn(f"`records_key` has no effect on {data.uri}, which is not one JSON object")
        return None
    holders = [key for key, member in document.items() if _rows_in(member)]
    if config.records_key:
        if config.records_key not in holders:
            remedy = suggest(config.records_key, holders) if holders else "remove that option."
            raise InputError(
                f"{data.uri} has no rows under `records_key: {config.records_key}`; {remedy}"
            )
        return _rows_in(document[config.records_key])
    if all(map(is_video, document)):
        return _rows_in(document)
    if holders and ".jsonl" not in data.uri and not any(map(_names_video, document.values())):
        largest = max(holders, key=lambda key: len(document[key]))
        raise RowsUnder(data.uri, largest)
    return _rows_in(document)


class RowsUnder(InputError):
    def __init__(self, uri: str, key: str) -> None:
        super().__init__(
            f"{uri} is one JSON object, with rows under {key!r}. Set `records_key: {key}`."
        )
        self.uri = uri
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return RowsUnder, (self.uri, self.key)


def _names_video(value: Any) -> bool:
    return isinstance(value, str) and is_video(value)


def _rows_in(value: Any) -> list[dict[str, Any]] | None:
    if isinstance(value, list):
        return value if all(isinstance(row, dict) for row in value) else None
    if not isinstance(value, dict):
        return None
    if all(isinstance(row, dict) for row in value.values()):
        # A member of that name keeps its place, and the key takes the next free one.
        name = KEY
        while any(name in row for row in value.values()):
            name = f"_{name}"
        return [{name: key} | row for key, row in value.items()]
    if all(map(is_video, value)):
        return [{KEY: key, "value": member} for key, member in value.items()]
    return None
