"""The columns of LeRobot's Parquet files, in the types and shapes that its metadata declares."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from raydata.core.errors import BadSample
from raydata.core.io import storage
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.statistics import centre_of


def read_schema(uri: str) -> pa.Schema:
    with checks.open_listed(uri) as reader, checks.as_damage(storage.name(uri)):
        return parquet.ParquetFile(reader).schema_arrow


def read_table(
    uri: str, columns: list[str] | None = None, optional: Sequence[str] = ()
) -> pa.Table:
    file_name = storage.name(uri)
    with checks.open_listed(uri) as reader, checks.as_damage(file_name):
        file = parquet.ParquetFile(reader)
        if absent := [name for name in columns or () if name not in file.schema_arrow.names]:
            raise BadSample(f"disagrees: {file_name} lacks the column {absent[0]!r}")
        if columns:
            present = (name for name in optional if name in file.schema_arrow.names)
            columns = list(dict.fromkeys([*columns, *present]))
        _check_size(file.metadata, file_name, reader.size)
        # A name with dots would also choose the fields of a column that it starts with.
        table = file.read(columns, use_threads=False)
        table.validate(full=True)
        return table.select(columns) if columns else table


def _check_size(metadata: parquet.FileMetaData, file_name: str, stored_bytes: int) -> None:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    declared = sum(max(group.total_byte_size, 8 * group.num_rows) for group in groups)
    checks.check_expansion(f"the rows of {file_name}", declared, stored_bytes)


def dtype_of(stored: pa.DataType) -> str:
    """As `info.json` would call the values of a column."""
    if isinstance(stored, pa.BaseExtensionType):
        stored = stored.storage_type
    if stored in (pa.string(), pa.large_string()):
        return "string"
    if pa.types.is_struct(stored) and "bytes" in stored.names:
        return "image"
    values = stored
    while hasattr(values, "value_type"):
        values = values.value_type
    if pa.types.is_integer(values) or pa.types.is_floating(values) or values == pa.bool_():
        return np.dtype(values.to_pandas_dtype()).name
    return str(stored)


def would_change(values: np.ndarray, dtype: str) -> bool:
    """Whether a cast loses more than the last digits of a float."""
    if values.dtype == dtype or not values.size:
        return False
    with np.errstate(all="ignore"):
        if np.array_equal(values.astype(dtype), values, equal_nan=True):
            return False
        is_float = np.dtype(dtype).kind == "f"
        return not is_float or bool(centre_of(values.mean(axis=0), values.std(axis=0)).any())


def as_declared(column: pa.Array, key: str, dtype: str, shape: list[int]) -> np.ndarray:
    values = numbers_in(column, key, shape)
    if would_change(values, dtype):
        raise BadSample(
            f"disagrees: {dtype} cannot hold the values of {key!r}; set its `dtype` to "
            f"{values.dtype} in meta/info.json"
        )
    return values.astype(dtype)


def numbers_in(column: pa.Array, key: str, shape: list[int]) -> np.ndarray:
    """A feature of the shape [1] is one number for each step, as LeRobot gives it."""
    steps = len(column)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    while hasattr(column.type, "value_type") and not column.null_count:
        if len(pc.unique(pc.list_value_length(column))) > 1:
            raise BadSample(f"disagrees: the values of {key!r} differ in length")
        column = column.flatten()
    if column.null_count:
        raise BadSample(f"disagrees: {key!r} lacks some values")
    if len(column) != steps * np.prod(shape):
        raise BadSample(
            f"disagrees: {key!r} has {len(column) // max(steps, 1)} values for a step, and the "
            f"metadata says {shape}"
        )
    values: np.ndarray = column.to_numpy(zero_copy_only=False)
    return values if shape == [1] else values.reshape(steps, *shape)
