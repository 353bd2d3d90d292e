"""Writes what `torch.save` would, without torch and without holding a tensor whole.

Importing torch would cost each task seconds and hundreds of megabytes. The format is a zip of one
pickle, which names each tensor's storage by a number, and one uncompressed file for each storage.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from raydata.core.io import storage

_STORAGES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
}
_ALIGNMENT = 64
#: This much stays in the processor's cache from conversion to checksum.
_STEP_BYTES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    """A tensor whose rows come from `blocks()` while the file is written."""

    dtype: DTypeLike
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[np.ndarray]]


def torch_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    """Torch can do little with unsigned integers of over a byte, so they are widened."""
    return np.dtype(dtype if np.dtype(dtype).name in _STORAGES else np.int64)


def save(uri: str, value: object) -> None:
    """`value` is made of dicts, tuples, strings, integers, None, arrays and `Tensor`s."""
    tensors: list[Tensor] = []
    program = pickle.PROTO + b"\x02" + _pickle(value, tensors) + pickle.STOP
    headers = {"data.pkl": program, "byteorder": b"little", "version": b"3\n"}

    def fill(stream: IO[bytes]) -> None:
        with zipfile.ZipFile(stream, "w") as archive:
            for name, data in headers.items():
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
            for number, tensor in enumerate(tensors):
                entry = _aligned(f"archive/data/{number}", stream.tell())
                with archive.open(entry, "w", force_zip64=True) as file:
                    for block in tensor.blocks():
                        _write(file, block.reshape(-1), torch_dtype(tensor.dtype))

    storage.write_stream(uri, fill, cached=False)


def _write(file: IO[bytes], values: np.ndarray, dtype: np.dtype[np.generic]) -> None:
    step = _STEP_BYTES // dtype.itemsize
    for start in range(0, len(values), step):
        file.write(np.ascontiguousarray(values[start : start + step], dtype).view(np.uint8).data)


def _aligned(name: str, position: int) -> zipfile.ZipInfo:
    """An entry whose data can be mapped. Before the data come a header, padding and zip64 sizes."""
    entry = zipfile.ZipInfo(name)
    padding = -(position + 30 + len(name) + 4 + 20) % _ALIGNMENT
    entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return entry


def _pickle(value: object, tensors: list[Tensor]) -> bytes:
    def each(*items: object) -> bytes:
        return pickle.MARK + b"".join(_pickle(item, tensors) for item in items)

    if isinstance(value, bytes):  # opcodes
        return value
    if isinstance(value, np.ndarray):
        return _pickle(Tensor(value.dtype, value.shape, lambda: [value]), tensors)
    if isinstance(value, Tensor):
        tensors.append(value)
        kind = f"ctorch\n{_STORAGES[torch_dtype(value.dtype).name]}Storage\n".encode()
        data = ("storage", kind, str(len(tensors) - 1), "cpu", int(np.prod(value.shape)))
        strides = tuple(int(np.prod(value.shape[at + 1 :])) for at in range(len(value.shape)))
        hooks = b"ccollections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
        stored = _pickle(data, tensors) + pickle.BINPERSID
        arguments = _pickle((stored, 0, value.shape, strides, pickle.NEWFALSE, hooks), tensors)
        return b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE
    if isinstance(value, dict):
        members = each(*(member for item in value.items() for member in item))
        return pickle.EMPTY_DICT + members + pickle.SETITEMS
    if isinstance(value, tuple):
        return each(*value) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.NONE if value is None else pickle.LONG1 + struct.pack("<Bq", 8, value)
