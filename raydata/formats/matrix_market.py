"""Matrix Market's coordinate files, as rows of `row`, `column` and `value`."""

import io

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.formats.text import TextFile

BANNER = "%%matrixmarket"
COLUMNS = ("row", "column", "value")


def read_shape(file: TextFile) -> tuple[int, int]:
    """The matrix's rows and columns."""
    rows, columns, _ = _read_header(file, next(file.blocks()))
    return rows, columns


def read_matrix(file: TextFile) -> pa.Table:
    """Rows and columns count from 1, as in the file. A symmetric matrix gives both triangles."""
    from scipy.io import mmread

    content = b"".join(file.blocks())
    try:
        if _read_header(file, content)[2] > len(content):
            raise ValueError("it has fewer entries than its header says")
        matrix = mmread(io.BytesIO(content), spmatrix=False)
        return pa.table([matrix.row + 1, matrix.col + 1, matrix.data], COLUMNS)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise _invalid(file, error) from error


def _read_header(file: TextFile, content: bytes) -> tuple[int, int, int]:
    from scipy.io import mminfo

    try:
        rows, columns, entries, layout, *_ = mminfo(io.BytesIO(content))
    except (ValueError, OverflowError) as error:
        raise _invalid(file, error) from error
    if layout != "coordinate":
        raise InputError(f"{file.uri} is a dense Matrix Market array. Write it as coordinates.")
    return rows, columns, entries


def _invalid(file: TextFile, error: Exception) -> InputError:
    return InputError(f"{file.uri} cannot be read as Matrix Market ({error}). Write it again.")
