"""JSON Lines, JSON arrays of objects, and small JSON documents.

Arrow's parser is the fast one, but it rounds large integers, refuses `NaN` and gives every new key
a column without limit. So it gets small parts of a block, and Python's gets any block that fails.
"""

import bisect
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic_core
from pyarrow import json as arrow_json

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError
from raydata.formats.columns import MAX_KEY_CELLS, MAX_KEYS, check_keys
from raydata.formats.options import ReadOptions
from raydata.formats.text import TextFile

MAX_ARRAY_BYTES = 64 << 20
_MAX_DEPTH = 32
#: The keys of a lone object with more lists or objects than this are ids.
_MOST_FIELDS = 100
_PART_BYTES = 64 << 10
_START = re.compile(r"\S")
_KINDS = {int: "number", float: "number", str: "string", bool: "boolean", list: "array"}


class _Unfit(ValueError):
    """Values that make no column."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _Unfit("a key occurs twice in one object")
    return members


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)


def read_json_lines(
    file: TextFile, request: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[pa.Table]:
    paths = set[str]()
    for block in file.blocks(start, stop):
        if not block.strip():
            continue
        table = _parse_fast(block, request, paths)
        if table is None:
            text = block.decode()
            table = _ColumnBuilder(file, request, paths).table(list(_objects(file, text)), text)
        yield table


def read_json_array(file: TextFile, request: ReadOptions) -> Iterator[pa.Table]:
    yield table_of(file, request, _array(file))


def table_of(file: TextFile, request: ReadOptions, rows: list[dict[str, Any]]) -> pa.Table:
    return _ColumnBuilder(file, request, set()).table([(0, row) for row in rows], "")


def only_object(file: TextFile) -> dict[str, Any] | None:
    """The file's content, if that is one object and not one on each line."""
    content = _content(file)
    if content is None:
        return None
    objects = list(itertools.islice(_objects(file, content), 2))
    return objects[0][1] if len(objects) == 1 else None


def holds_rows(content: dict[str, Any]) -> bool:
    return _rows_in(content) is not None


def _rows_in(content: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of an object that is keyed by id, or by column as pandas writes it."""
    members = list(content.values())
    are_objects = all(isinstance(member, dict) for member in members)
    are_lists = all(isinstance(member, list) for member in members)
    if not members or not (are_objects or are_lists):
        return None
    index = members[0].keys() if are_objects else ()
    is_numbered = bool(index) and all(row.isdecimal() for row in index)
    if is_numbered and all(member.keys() == index for member in members):
        return [{name: content[name][row] for name in content} for row in index]
    if len(members) <= _MOST_FIELDS and not all(key.isdecimal() for key in content):
        return None
    if are_lists:
        return [{"key": key, "value": member} for key, member in content.items()]
    return [{"key": key} | member for key, member in content.items()]


def json_columns(file: TextFile, is_array: bool) -> list[str]:
    """The columns of the first rows, whatever their values are."""
    if is_array:
        return _paths(_array(file), "")
    text = next((block for block in file.blocks() if block.strip()), b"").decode()
    return _paths([row for _, row in _objects(file, text)], "")


def _paths(values: list[Any], path: str) -> list[str]:
    members = defaultdict[str, list[Any]](list)
    for value in values:
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                for key, member in part.items():
                    members[f"{path}.{key}" if path else key].append(member)
    if path.count(".") > _MAX_DEPTH or (path and not members):
        return [path]
    return [name for inner, inner_values in members.items() for name in _paths(inner_values, inner)]


def _objects(file: TextFile, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with where it starts."""
    end = 0
    while start := _START.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
            if not isinstance(value, dict):
                raise _Unfit("it is a single value or an array")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{_place(file, text, start.start())} is not a JSON object "
                f"({getattr(error, 'msg', error)}). Write one whole object on each line."
            ) from error
        yield start.start(), value


def _content(file: TextFile) -> str | None:
    """None if it is too large to be parsed at once."""
    content = bytearray()
    for block in file.blocks():
        content += block
        if len(content) > MAX_ARRAY_BYTES:
            return None
    return content.decode()


def _array(file: TextFile) -> list[dict[str, Any]]:
    if (content := _content(file)) is None:
        raise InputError(
            f"{file.uri} is one JSON array of more than {MAX_ARRAY_BYTES >> 20} MiB. "
            "Write one object on each line."
        )
    try:
        rows = _DECODER.decode(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.uri} is not one JSON array ({error}). Correct it.") from error
    if isinstance(rows, dict):
        rows = _rows_in(rows) or [rows]
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{file.uri} is not a JSON array of objects. Write each row as one.")
    return rows


def _place(file: TextFile, text: str, at: int) -> str:
    culprit = text[text.rfind("\n", 0, at) + 1 : text.index("\n", at)]
    return file.place(lambda line: line == culprit)


def _parse_fast(block: bytes, request: ReadOptions, paths: set[str]) -> pa.Table | None:
    """The block by Arrow's parser, or None if that could be wrong or take too much memory."""
    if request.options.types:
        return None
    tables = []
    keys = set[str]()
    objects = 0
    schema = None
    try:
        for part in _parts(block):
            count = part.count(b"{")
            objects += count
            if count * part.count(b":") > MAX_KEY_CELLS:
                return None
            table = _parse(part)
            if table.schema != schema:
                schema = table.schema
                keys.update(_keys(pa.struct(schema), ""))
                # Arrow turns strings that look like dates into timestamps.
                as_text = pa.schema(_without_dates(pa.struct(schema)))
            if len(keys) > MAX_KEYS or len(keys) * objects > MAX_KEY_CELLS:
                return None
            tables.append(table if as_text == schema else _parse(part, as_text))
        table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except (pa.ArrowException, RecursionError):
        return None
    paths.update(filter(request.may_need, keys))
    rounded = any(_may_be_rounded(chunk) for column in table.columns for chunk in column.chunks)
    return None if rounded or len(paths) > MAX_KEYS else table


def _parts(block: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(block):
        end = block.find(b"\n", start + _PART_BYTES) + 1 or len(block)
        yield block[start:end]
        start = end


def _parse(part: bytes, schema: pa.Schema | None = None) -> pa.Table:
    return arrow_json.read_json(
        pa.BufferReader(part),
        arrow_json.ReadOptions(use_threads=False, block_size=len(part) + 1),
        arrow_json.ParseOptions(explicit_schema=schema),
    )


def _keys(kind: pa.DataType, path: str) -> Iterator[str]:
    if pa.types.is_list(kind):
        yield from _keys(kind.value_type, path)
    elif pa.types.is_struct(kind):
        for field in kind:
            inner = f"{path}.{field.name}" if path else field.name
            yield inner
            yield from _keys(field.type, inner)


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _without_dates(field.type)) for field in kind)
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    if pa.types.is_list(values.type):
        return _may_be_rounded(values.flatten())
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**63


class _ColumnBuilder:
    """Python's values as Arrow's, without the fields that are not asked for."""

    def __init__(self, file: TextFile, request: ReadOptions, paths: set[str]) -> None:
        """`paths` gathers the keys that are seen, across blocks."""
        self._file = file
        self._request = request
        self._paths = paths
        self._cells = 0

    def table(self, objects: list[tuple[int, Any]], text: str) -> pa.Table:
        rows = [row for _, row in objects]
        if not rows:
            return pa.table({})
        try:
            return pa.Table.from_struct_array(self.column(rows, ""))
        except _Unfit:
            at = bisect.bisect(
                range(len(rows)), False, key=lambda n: bool(self._fault(rows[: n + 1]))
            )
        place = (
            _place(self._file, text, objects[at][0]) if text else f"{self._file.uri}, row {at + 1}"
        )
        raise InputError(f"{place}: {self._fault(rows[: at + 1])}.")

    def _fault(self, rows: list[Any]) -> str | None:
        self._cells = 0
        try:
            self.column(rows, "")
        except _Unfit as error:
            return str(error)
        return None

    def column(self, values: Sequence[Any], path: str, depth: int = 0) -> pa.Array:
        if depth > _MAX_DEPTH:
            raise _Unfit(f"values are nested more than {_MAX_DEPTH} deep. Flatten them")
        if markers := self._request.options.na_values:
            values = [None if value in markers else value for value in values]
        kinds = [kind for kind in dict.fromkeys(map(type, values)) if kind is not type(None)]
        if kinds == [dict]:
            return self._struct(values, path, depth)
        if kinds == [list]:
            offsets = offsets_of(np.array([len(value or ()) for value in values], np.int64))
            flat = [member for value in values for member in value or ()]
            members = self.column(flat, path, depth + 1)
            return pa.ListArray.from_arrays(offsets.astype(np.int32), members, mask=_nulls(values))
        declared = self._request.declared([path]).get(path)
        names = list(dict.fromkeys(_KINDS.get(kind, "object") for kind in kinds))
        if len(names) > 1 and declared is None:
            raise _Unfit(
                f"{path!r} changed from {names[0]} to {names[1]}. Under `text`, list what means "
                f"missing in `na_values`, or set `types: {{{path}: text}}`"
            )
        try:
            if len(names) > 1 or self._request.options.types.get(path) == "text":
                return _as_text(values)
            if float in kinds or (declared == "float" and int in kinds):
                return pa.array([None if value is None else float(value) for value in values])
            return pa.array(values)
        except OverflowError:  # only text holds such integers exactly
            return _as_text(values)
        except UnicodeError as error:
            raise _Unfit(f"{path!r} has half of a character ({error}). Correct it") from error

    def _struct(self, objects: Sequence[Any], path: str, depth: int) -> pa.Array:
        members = defaultdict[str, dict[int, Any]](dict)
        for row, members_of_row in enumerate(objects):
            for key, value in (members_of_row or {}).items():
                members[key][row] = value
        paths = {key: f"{path}.{key}" if path else key for key in members}
        paths = {key: inner for key, inner in paths.items() if self._request.may_need(inner)}
        self._paths.update(paths.values())
        self._cells += len(paths) * len(objects)
        check_keys(len(self._paths), self._cells, self._file.uri)
        if not paths:
            return pa.array([{}] * len(objects), pa.struct([]))
        columns = []
        for key, inner in paths.items():
            column = self.column(list(members[key].values()), inner, depth + 1)
            if len(column) < len(objects):
                places = np.full(len(objects), -1)
                places[list(members[key])] = np.arange(len(column))
                column = column.take(pa.array(places, mask=places < 0))
            columns.append(column)
        return pa.StructArray.from_arrays(columns, list(paths), mask=_nulls(objects))


def _nulls(values: Sequence[Any]) -> pa.Array | None:
    return pa.array([value is None for value in values]) if None in values else None


def _as_text(values: Sequence[Any]) -> pa.Array:
    texts = [
        value if value is None or isinstance(value, str) else json.dumps(value) for value in values
    ]
    return pa.array(texts, pa.string())


def parse_json(content: bytes | str) -> Any:
    """A small document, such as a dataset's metadata.

    Unlike `json`, it also raises ValueError for nesting past 200 levels and for half a character.
    Both would otherwise fail wherever the value is next copied or written.
    """
    if isinstance(content, bytes):
        content = content.decode(json.detect_encoding(content))
    return pydantic_core.from_json(content)
