"""Compiled copies out of mapped chunks. Nothing else in raydata reads memory by its address.

`buffers[slot]` is the address and the size of a buffer of the chunk that is mapped in a slot. Every
read is checked against that size, and a kernel returns False in place of one that does not fit.
Random rows are slow to arrive from memory, so each kernel asks for them some way ahead.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from raydata.core.jit import kernel, prefetch

_AHEAD = 16
_LINE_BYTES = 64
#: The CPU sees for itself that more than this is read in order.
_PREFETCHED_BYTES = 256
_U = np.uint64


def _pointer_to_words(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(32).as_pointer())

    return numba.types.CPointer(numba.int32)(numba.int64), generate


def _copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


_pointer: Any = intrinsic(_pointer_to_words)
_copy: Any = intrinsic(_copy_bytes)


@kernel(inline="always")
def _ask_for(address: int, size: int, octets: np.ndarray) -> None:
    """Any address is safe. `prefetch` counts from an array, and any of bytes will do."""
    first = address - np.int64(octets.ctypes.data)
    last = first + min(size, _PREFETCHED_BYTES) - 1
    for place in range(first, last, _LINE_BYTES):
        prefetch(octets, place)
    prefetch(octets, last)


@kernel(_nrt=False)
def copy_runs(
    buffers: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    out: np.ndarray,
) -> bool:
    """Lay runs of values of `stride` bytes end to end in `out`, which is bytes."""
    filled = 0
    for at in range(len(slots)):
        ahead = min(at + _AHEAD, len(slots) - 1)
        _ask_for(buffers[slots[ahead], 0] + starts[ahead] * stride, lengths[ahead] * stride, out)
        room = buffers[slots[at], 1]
        if not (0 <= starts[at] <= room and 0 <= lengths[at] <= room):  # or they might overflow
            return False
        start = starts[at] * stride
        size = lengths[at] * stride
        if size > min(room - start, len(out) - filled):
            return False
        _copy(out.ctypes.data + filled, buffers[slots[at], 0] + start, size)
        filled += size
    return filled == len(out)


@kernel(_nrt=False)
def unpack_records(
    buffers: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    record_bytes: int,
    pieces: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
    rest: np.ndarray,
) -> bool:
    """Spread records over the rows of three arrays. Rows whose slot is -1 are passed over.

    A record has float32 values, then integers of 32 or 64 bits, and then the bytes of `rest`.

    Args:
        pieces: for each run of `floats`' columns, its width and whether it is one-hot. Such a run
            is stored as one float, which is the place of its 1, or -1.
    """
    stored_floats = 0
    for piece in range(len(pieces)):
        stored_floats += 1 if pieces[piece, 1] else pieces[piece, 0]
    integer_bytes = record_bytes - 4 * stored_floats - rest.shape[1]
    is_narrow = integer_bytes == 4 * integers.shape[1]
    if not is_narrow and integer_bytes != 8 * integers.shape[1]:
        return False
    for at in range(len(slots)):
        ahead = min(at + _AHEAD, len(slots) - 1)
        _ask_for(buffers[slots[ahead], 0] + rows[ahead] * record_bytes, record_bytes, rest)
        if slots[at] < 0:
            continue
        room = buffers[slots[at], 1]
        if not (0 <= rows[at] < room and (rows[at] + 1) * record_bytes <= room):
            return False
        source = buffers[slots[at], 0] + rows[at] * record_bytes
        column = 0
        for piece in range(len(pieces)):
            width = pieces[piece, 0]
            if pieces[piece, 1]:
                code = np.int32(_pointer(source)[0]).view(np.float32)
                for place in range(width):
                    floats[at, _U(column + place)] = 0
                if 0 <= code < width:
                    floats[at, column + int(code)] = 1
                source += 4
            else:
                _copy(floats.ctypes.data + 4 * (at * floats.shape[1] + column), source, 4 * width)
                source += 4 * width
            column += width
        if is_narrow:
            words = _pointer(source)
            for place in range(integers.shape[1]):
                integers[at, place] = words[place]
        else:
            _copy(integers.ctypes.data + at * integer_bytes, source, integer_bytes)
        _copy(rest.ctypes.data + at * rest.shape[1], source + integer_bytes, rest.shape[1])
    return True
