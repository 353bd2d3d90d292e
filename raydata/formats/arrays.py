"""Arrays from `.npy` and `.pt` files. Neither is ever unpickled freely."""

import io
import math
import pickle
import tokenize
from collections.abc import Iterable
from typing import Any

import numpy as np

from raydata.core.config.functions import Unavailable
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage

_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".pkl")


def load_array(source: Any, option: str) -> np.ndarray:
    """The numeric array in a file, or one given directly. `.npy` files are mapped."""
    if isinstance(source, Unavailable):
        raise ConfigError(f"`{option}` was an array in memory, which a store does not keep.")
    where = f"{source} (`{option}`)" if isinstance(source, str) else f"`{option}`"
    try:
        value = _read(source) if isinstance(source, str) else source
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


def is_array(source: Any) -> bool:
    """Whether it is for `load_array`, and not the path of a table or of a folder."""
    if not isinstance(source, str):
        return True
    if storage.stat(source) is None:
        return source.endswith(_SUFFIXES)
    with storage.Reader(source) as reader:
        head = reader.read(256)
    from_torch = head.startswith(b"\x80\x02") or (head.startswith(b"PK") and b"/data.pkl" in head)
    return head.startswith(np.lib.format.MAGIC_PREFIX) or from_torch or source.endswith(_SUFFIXES)


def _read(uri: str) -> Any:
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


def read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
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


def given_files(sources: Iterable[Any]) -> list[storage.File]:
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
        array = np.frombuffer(data, self._dtype).reshape(
            *shape[:axis], stop - start, *shape[axis + 1 :]
        )
        return (array.T if self._fortran else array).astype(
            self._dtype.newbyteorder("="), copy=False
        )
