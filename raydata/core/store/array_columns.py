"""Columns of arrays, which keep their shape and type.

Arrays of one shape lie end to end in shards that are called blocks. A table holds only a *cell* for
each video or episode, which says where its arrays lie: one for each of its clips or steps, or one
for them all. So a column of cells is filtered and joined like any other.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import StoreError
from raydata.core.store.ranges import put_for_ranges
from raydata.core.store.shards import Shard, Shards

#: NumPy has neither. They are held as uint16, and as UTF-8 that is padded with zeros.
BFLOAT16 = "bfloat16"
TEXT = "text"
BLOCK_BYTES = 64 << 20
_CELL_FIELDS = [
    pa.field("block", pa.dictionary(pa.int32(), pa.string())),  # an `ArrayBlock`, as JSON
    pa.field("start", pa.int64()),
    pa.field("count", pa.int32()),
    pa.field("hash", pa.uint64()),  # of the values, wherever they lie
]
#: Cells of numbers or texts have this field too: the one value that stands for them all.
_SUMMARY = "summary"


class ArrayBlock(NamedTuple):
    file: Shard
    #: NumPy's name for it, or `bfloat16` or `text`.
    dtype: str
    #: Of each of its arrays.
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "ArrayBlock":
        file, dtype, shape = json.loads(text)
        return cls(file, dtype, tuple(shape))

    @property
    def held_as(self) -> np.dtype:
        held = np.dtype({BFLOAT16: "uint16", TEXT: "uint8"}.get(self.dtype, self.dtype))
        if held.kind not in "biufc":
            raise StoreError(f"A column has the type {self.dtype!r}. Derive or join it again.")
        return held

    @property
    def description(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class TypedArray(NamedTuple):
    values: np.ndarray
    dtype: str

    @classmethod
    def of(cls, value: Any) -> "TypedArray":
        """It may share the value's memory. Raises a `TypeError` if that holds no numbers."""
        if hasattr(value, "__torch_function__"):
            import torch

            if value.dtype == torch.bfloat16:
                bits = value.detach().cpu().view(torch.int16).numpy()
                return cls(bits.view(np.uint16), BFLOAT16)
            value = value.numpy(force=True)
        try:
            values = np.asarray(value)
        except ValueError as error:
            raise TypeError("its lists differ in length") from error
        if values.dtype.name == BFLOAT16:  # as JAX has it
            return cls(values.view(np.uint16), BFLOAT16)
        if values.dtype.kind not in "biufc":
            raise TypeError(f"it holds no numbers, but values of the type {values.dtype}")
        return cls(values.astype(values.dtype.newbyteorder("="), copy=False), values.dtype.name)

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "TypedArray":
        encoded = [text.encode(errors="replace") for text in texts]
        width = 1 << max(map(len, encoded)).bit_length()  # few widths make few blocks
        return cls(np.array(encoded, f"S{width}").view(np.uint8).reshape(-1, width), TEXT)

    def as_numbers(self) -> np.ndarray:
        """In a type that NumPy and Arrow can compute with."""
        if self.dtype == BFLOAT16:
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32) if self.dtype == "float16" else self.values


class ArrayWriter:
    """Stores arrays, and makes their column of cells."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._blocks: list[str] = []
        self._cells: dict[str, list[int]] = {field.name: [] for field in _CELL_FIELDS}
        #: For each type and shape, the bytes of its next block and the rows that they belong to.
        self._bytes = defaultdict[tuple[str, tuple[int, ...]], bytearray](bytearray)
        self._rows = defaultdict[tuple[str, tuple[int, ...]], list[int]](list)

    def add(self, arrays: TypedArray | None) -> None:
        """The next row's arrays, `[count, ...]`, or None if it has no value."""
        cells = self._cells
        cells["block"].append(0)
        if arrays is None:
            for name in ("start", "count", "hash"):
                cells[name].append(0)
            return
        count = len(arrays.values)
        layout = arrays.dtype, arrays.values.shape[1:]
        data = arrays.values.tobytes()
        hashed = hashlib.sha256(data)
        hashed.update(repr(layout).encode())
        cells["start"].append(len(self._bytes[layout]) // max(len(data) // count, 1))
        cells["count"].append(count)
        cells["hash"].append(int.from_bytes(hashed.digest()[:8], "little"))
        self._rows[layout].append(len(cells["block"]) - 1)
        self._bytes[layout] += data
        if len(self._bytes[layout]) >= BLOCK_BYTES:
            self._write_block(layout)

    def _write_block(self, layout: tuple[str, tuple[int, ...]]) -> None:
        for row in self._rows.pop(layout):
            self._cells["block"][row] = len(self._blocks)
        data = self._bytes.pop(layout) or bytearray(1)  # an empty file cannot be mapped
        file = put_for_ranges(self._shards, pa.py_buffer(data), "bin")
        self._blocks.append(json.dumps(ArrayBlock(file, *layout)))

    def finish(self, summaries: pa.Array | None = None) -> pa.Array:
        for layout in list(self._rows):
            self._write_block(layout)
        is_null = np.array(self._cells["count"]) == 0
        numbers = pa.array(np.array(self._cells["block"], np.int32), mask=is_null)
        members = {
            field.name: pa.array(self._cells[field.name], field.type) for field in _CELL_FIELDS[1:]
        }
        blocks = pa.DictionaryArray.from_arrays(numbers, pa.array(self._blocks, pa.string()))
        members = {"block": blocks, **members}
        if summaries is not None:
            members[_SUMMARY] = summaries
        mask = pa.array(is_null, pa.bool_())
        return pa.StructArray.from_arrays(list(members.values()), list(members), mask=mask)


def is_cells(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and list(kind)[: len(_CELL_FIELDS)] == _CELL_FIELDS


def in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def field_of(cells: pa.Array | pa.ChunkedArray, name: str) -> np.ndarray:
    """`start`, `count` or `hash`, which are 0 for a null."""
    values = pc.struct_field(in_one_piece(cells), name)
    return np.asarray((values.fill_null(0) if values.null_count else values).to_numpy())


def blocks_of(cells: pa.Array | pa.ChunkedArray) -> tuple[list[ArrayBlock], np.ndarray]:
    """The blocks that some cell names, and each cell's place among them, or -1 for a null."""
    encoded = pc.struct_field(in_one_piece(cells), "block")
    numbers = encoded.indices.fill_null(-1).to_numpy()
    is_used = np.zeros(len(encoded.dictionary) + 1, bool)
    is_used[numbers] = True
    renumbered = np.cumsum(is_used, dtype=np.int32) - 1
    renumbered[-1] = -1
    texts = encoded.dictionary.filter(is_used[:-1]).to_pylist()
    return list(map(ArrayBlock.parse, texts)), renumbered[numbers]


def summaries_of(cells: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    has_them = cells.type.num_fields > len(_CELL_FIELDS)
    return pc.struct_field(in_one_piece(cells), _SUMMARY) if has_them else None


def shown(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column as users see it in a table. Cells give their summary, or a type and a shape."""
    if not is_cells(column.type):
        return column
    summaries = summaries_of(column)
    if summaries is not None:
        return summaries
    blocks, numbers = blocks_of(column)
    descriptions = pa.array([block.description for block in blocks], pa.string())
    return descriptions.take(pa.array(numbers, mask=numbers < 0))


def shards_of(column: pa.Array | pa.ChunkedArray) -> set[str]:
    """The names of the shards that a column of any type points into."""
    blocks = blocks_of(column)[0] if is_cells(column.type) else []
    return {block.file["shard"] for block in blocks}
