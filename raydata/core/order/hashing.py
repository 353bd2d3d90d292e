"""Hashes that are the same in every process, on every machine and in every release.

Stored splits and saved loader states depend on these exact values.
"""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def digest(*parts: Any) -> str:
    """Return a short hash of some JSON values, as text."""
    return checksum(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def checksum(*pieces: Any) -> str:
    """A short name for the bytes of some buffers, laid end to end."""
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()[:32]


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def mix(*keys: ArrayLike) -> np.ndarray:
    """64 random-looking bits for each combination of integer keys, which broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state + _GOLDEN) ^ np.asarray(key).astype(np.uint64, copy=False)
        # The finaliser of SplitMix64.
        state ^= state >> np.uint64(30)
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> np.uint64(27)
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def unit(bits: np.ndarray) -> np.ndarray:
    """Hashes as floats in [0, 1)."""
    return (bits >> np.uint64(11)) * 2.0**-53


def below(bits: np.ndarray, bound: ArrayLike) -> np.ndarray:
    """Hashes as integers in [0, bound)."""
    return (bits % np.asarray(bound).astype(np.uint64, copy=False)).view(np.int64)


def permute(index: ArrayLike, size: ArrayLike, key: ArrayLike) -> np.ndarray:
    """Where a random permutation of range(size) sends `index`, without building the permutation.

    `size` and `key` may differ from one element to the next. This is a Feistel network on a grid
    just large enough for `size`; a value that lands outside the range goes through again.
    """
    values, sizes, keys = np.broadcast_arrays(np.atleast_1d(index), size, mix(key))
    result = np.empty(len(values), np.int64)
    todo = np.arange(len(values))
    while len(todo):
        width = np.ceil(np.sqrt(sizes)).astype(np.int64)
        height = -(-sizes // width)
        row, column = np.divmod(values, width)
        for turn in range(0, 6, 2):
            row += below(mix(keys + (column * 8 + turn).view(np.uint64)), height)
            row -= height * (row >= height)
            column += below(mix(keys + (row * 8 + turn + 1).view(np.uint64)), width)
            column -= width * (column >= width)
        values = row * width + column
        result[todo] = values
        outside = values >= sizes
        todo = todo[outside]
        values = values[outside]
        sizes = sizes[outside]
        keys = keys[outside]
    return result


def unpermute(value: ArrayLike, size: int, key: ArrayLike) -> np.ndarray:
    """The `index` that `permute` sends to each value."""
    result = np.array(value, np.int64, ndmin=1)
    keys = mix(key)
    width = int(np.ceil(np.sqrt(size)))
    height = -(-size // max(width, 1))
    todo = np.arange(len(result))
    while len(todo):
        row, column = np.divmod(result[todo], width)
        for turn in range(4, -2, -2):
            column -= below(mix(keys + (row * 8 + turn + 1).view(np.uint64)), width)
            column += width * (column < 0)
            row -= below(mix(keys + (column * 8 + turn).view(np.uint64)), height)
            row += height * (row < 0)
        result[todo] = row * width + column
        todo = todo[result[todo] >= size]
    return result
