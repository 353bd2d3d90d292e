"""`LaneShuffle`, compiled. Its values are those of `hashing.permute`.

Each stage is a short loop without branches or integer divisions, which the compiler turns into
vector instructions.
"""

import numpy as np

from raydata.core.jit import kernel, mix_in

#: So many positions go through the stages together, and stay in the CPU's first cache.
_BLOCK = 256
_U = np.uint64


@kernel(inline="always")
def _quotient(number: float, inverse: float) -> float:
    """`number // divisor` from the divisor's inverse. It is exact below 2**50."""
    return np.floor((number + 0.5) * inverse)


@kernel(_nrt=False, error_model="numpy")
def _turn(
    moving: np.ndarray, fixed: np.ndarray, bounds: np.ndarray, keys: np.ndarray, turn: int
) -> None:
    """One turn of the Feistel network: `moving = (moving + a hash of fixed) % bounds`."""
    for at in range(len(keys)):
        bits = mix_in(_U(0), keys[at] + _U(np.int64(fixed[at]) * 8 + turn))
        bound = bounds[at]
        inverse = 1 / bound
        # A float holds too little of the hash, so a first step takes off most of the quotient.
        most = _U(np.int64(np.int64(bits >> _U(2)) * inverse)) << _U(2)
        rest = np.int64(bits - most * _U(np.int64(bound))) + moving[at]
        moving[at] = rest - _quotient(rest, inverse) * bound


@kernel(error_model="numpy")
def shuffle(
    positions: np.ndarray, slots: np.ndarray, window: int, key: np.uint64, by_window: bool
) -> np.ndarray:
    """The row at each position, shuffled within its window of its lane.

    Args:
        slots: for each slot of a batch, its place among its lane's slots, their number, and the
            lane's first and last row plus one.
        by_window: whether each window has a key of its own.
    """
    result = np.empty(len(positions), np.int64)
    starts = np.empty(_BLOCK)
    sizes = np.empty(_BLOCK)
    values = np.empty(_BLOCK)
    rows = np.empty(_BLOCK)
    columns = np.empty(_BLOCK)
    widths = np.empty(_BLOCK)
    heights = np.empty(_BLOCK)
    keys = np.empty(_BLOCK, np.uint64)
    places = np.empty(_BLOCK, np.int64)
    taken = waiting = step = 0
    while waiting or taken < len(positions):
        count = min(_BLOCK, waiting + len(positions) - taken)
        for at in range(waiting, count):
            slot = positions[taken] - step * len(slots)
            if not 0 <= slot < len(slots):
                step = positions[taken] // len(slots)
                slot = positions[taken] - step * len(slots)
            values[at] = step * slots[slot, 1] + slots[slot, 0]
            starts[at] = slots[slot, 2]
            sizes[at] = slots[slot, 3]
            places[at] = taken
            taken += 1
        for at in range(_U(waiting), _U(count)):
            before = _quotient(values[at], 1 / window) * window
            values[at] -= before
            starts[at] += before
            sizes[at] = min(window, sizes[at] - starts[at])
            keys[at] = mix_in(_U(0), mix_in(key, np.int64(starts[at])) if by_window else key)
        for at in range(count):
            widths[at] = np.ceil(np.sqrt(sizes[at]))
            heights[at] = _quotient(sizes[at] - 1, 1 / widths[at]) + 1
            rows[at] = _quotient(values[at], 1 / widths[at])
            columns[at] = values[at] - rows[at] * widths[at]
        for turn in range(0, 6, 2):
            _turn(rows, columns, heights, keys[:count], turn)
            _turn(columns, rows, widths, keys[:count], turn + 1)
        waiting = 0
        for at in range(count):
            value = rows[at] * widths[at] + columns[at]
            result[places[at]] = starts[at] + value
            if value >= sizes[at]:  # it landed outside, and goes through again with the next block
                values[waiting] = value
                starts[waiting] = starts[at]
                sizes[waiting] = sizes[at]
                keys[waiting] = keys[at]
                places[waiting] = places[at]
                waiting += 1
    return result


@kernel(_nrt=False)
def find_chunks(
    rows: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    guide: np.ndarray,
    shift: int,
    chunks: np.ndarray,
) -> None:
    """Turn rows of chunks that lie end to end in `order` into `chunks`, and rows within those.

    `guide[row >> shift]` is a place in the order that is not after the row's.
    """
    for at in range(len(rows)):
        row = rows[at]
        place = guide[_U(row >> shift)]
        while starts[_U(place + 1)] <= row:
            place += 1
        chunks[at] = order[_U(place)]
        rows[at] = row - starts[_U(place)]
