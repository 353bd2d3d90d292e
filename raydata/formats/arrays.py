"""Arrays from `.npy`, `.pt` and Matrix Market files. None is ever unpickled freely."""

import io
import math
import pickle
import tokenize
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import pyarrow as pa

from raydata.core.config.functions import Unavailable
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.formats.text import TextFile

_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".pkl")
MATRIX_BANNER = "%%matrixmarket"
#: A Matrix Market file of coordinates is read as a table of these columns.
MATRIX_COLUMNS = ("row", "column", "value")


def load_array(source: object, option: str) -> np.ndarray:
    """The numeric array in a file, or one given directly. `.npy` files are mapped."""
    if isinstance(source, Unavailable):
        raise ConfigError(f"`{option}` was an array in memory, which a store does not keep.")
    where = f"{source} (`{option}`)" if isinstance(source, str) else f"`{option}`"
    try:
        value: Any = _read_array(source) if isinstance(source, str) else source
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{where} is not a plain array ({str(error).splitlines()[0][:100]}). "
            "Save one array with numpy.save or one tensor with torch.save."
        ) from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where} holds {array.dtype} values. Save one array of numbers.")
    return array


def is_array(source: object) -> bool:
    """Whether it is for `load_array`, and not the path of a table or of a folder."""
    if not isinstance(source, str):
        return True
    if storage.stat(source) is None:
        return source.endswith(_SUFFIXES)
    with storage.Reader(source) as reader:
        head = reader.read(256)
    from_torch = head.startswith(b"\x80\x02") or (head.startswith(b"PK") and b"/data.pkl" in head)
    return head.startswith(np.lib.format.MAGIC_PREFIX) or from_torch or source.endswith(_SUFFIXES)


def _read_array(uri: str) -> Any:
    storage.require(uri)
    data = storage.map_file(uri)
    head = io.BytesIO(data[: 1 << 16].to_pybytes())
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        import torch

        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    shape, fortran, dtype = read_header(head)
    flat = np.frombuffer(data, dtype, math.prod(shape), head.tell())
    array = flat.reshape(shape, order="F" if fortran else "C")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, Fortran order and type of the `.npy` data that follows in `file`."""
    read = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(file) == (1, 0):
        read = np.lib.format.read_array_header_1_0
    try:
        shape, fortran, dtype = read(file)
    except (SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError("its header cannot be parsed") from error
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**56:
        raise ValueError(f"its header declares the shape {shape}")
    return shape, fortran, dtype


def given_files(sources: Iterable[object]) -> list[storage.File]:
    """Those of some options' values that are files, and not objects in memory."""
    return [storage.require(source) for source in sources if isinstance(source, str)]


class NpyFile:
    """A `.npy` file that is read in ranges, so that a task fetches only its own part."""

    def __init__(self, uri: str, option: str) -> None:
        self._uri = uri
        where = f"{uri} (`{option}`)"
        with storage.Reader(uri) as reader:
            head = io.BytesIO(reader.read(1 << 16))
            try:
                self.shape, self._fortran, self._dtype = read_header(head)
            except ValueError as error:
                raise InputError(f"{where} is damaged ({error}). Save it again.") from error
        self._start = head.tell()
        self.nbytes = math.prod(self.shape) * self._dtype.itemsize
        if self._dtype.kind not in "biuf":
            raise InputError(f"{where} holds {self._dtype} values. Save one array of numbers.")
        if self._start + self.nbytes > reader.size:
            raise InputError(f"{where} is truncated. Save or copy it again.")

    def read(self, start: int, stop: int, axis: int = 0) -> np.ndarray:
        """A range along `axis`."""
        shape = self.shape[::-1] if self._fortran else self.shape
        axis = len(shape) - 1 - axis if self._fortran else axis
        stop = min(stop, shape[axis])
        inner = math.prod(shape[axis + 1 :]) * self._dtype.itemsize
        firsts = (
            self._start + (n * shape[axis] + start) * inner for n in range(math.prod(shape[:axis]))
        )
        with storage.Reader(self._uri) as reader:
            data = b"".join(reader.read_at(first, (stop - start) * inner) for first in firsts)
        range_shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
        array = np.frombuffer(data, self._dtype).reshape(range_shape)
        if self._fortran:
            array = array.T
        return array.astype(self._dtype.newbyteorder("="), copy=False)


def read_shape(file: TextFile) -> tuple[int, int]:
    """The matrix's rows and columns."""
    rows, columns, _ = _matrix_header(file, next(file.blocks()))
    return rows, columns


def read_matrix(file: TextFile) -> pa.Table:
    """Rows and columns count from 1, as in the file. A symmetric matrix gives both triangles."""
    from scipy.io import mmread

    content = b"".join(file.blocks())
    try:
        if _matrix_header(file, content)[2] > len(content):
            raise ValueError("it has fewer entries than its header says")
        matrix = mmread(io.BytesIO(content), spmatrix=False)
        return pa.table([matrix.row + 1, matrix.col + 1, matrix.data], MATRIX_COLUMNS)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise _invalid_matrix(file, error) from error


def _matrix_header(file: TextFile, content: bytes) -> tuple[int, int, int]:
    from scipy.io import mminfo

    try:
        rows, columns, entries, layout, *_ = mminfo(io.BytesIO(content))
    except (ValueError, OverflowError) as error:
        raise _invalid_matrix(file, error) from error
    if layout != "coordinate":
        raise InputError(f"{file.uri} is a dense Matrix Market array. Write it as coordinates.")
    return rows, columns, entries


def _invalid_matrix(file: TextFile, error: Exception) -> InputError:
    return InputError(f"{file.uri} cannot be read as Matrix Market ({error}). Write it again.")
