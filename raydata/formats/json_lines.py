"""JSON Lines, parsed by Arrow a block at a time."""

import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import json as arrow_json

from raydata.core.errors import InputError
from raydata.formats.text import TextFile


def read_json_lines(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
    for block in file.blocks(start, stop):
        if not block.strip():
            continue
        try:
            table = _parse(block)
            # Arrow turns strings that look like dates into timestamps, but only in some blocks.
            if (as_text := pa.schema(_without_dates(pa.struct(table.schema)))) != table.schema:
                table = _parse(block, as_text)
        except pa.ArrowInvalid as error:
            raise _explain(file, block, error) from None
        yield table


def _parse(block: bytes, schema: pa.Schema | None = None) -> pa.Table:
    return arrow_json.read_json(
        io.BytesIO(block),
        arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        arrow_json.ParseOptions(explicit_schema=schema),
    )


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _without_dates(field.type)) for field in kind)
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _explain(file: TextFile, block: bytes, error: Exception) -> InputError:
    """Find the line by bisection: the first one with which the block stops parsing."""
    lines = block.split(b"\n")
    good, bad = 0, len(lines)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            _parse(b"\n".join([b"{}", *lines[:middle]]))
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    culprit = lines[good].decode()
    place = file.place(lambda line: line == culprit)
    value: Any = None
    try:
        value = json.loads(culprit)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        return InputError(f"{place} is not a JSON object. Write one whole object on each line.")
    cause = str(error).removeprefix("JSON parse error: ").partition(" in row ")[0]
    return InputError(f"{place}: {cause}. Give each key one type on every line.")
