"""Compiled loops that order positives and draw their negatives.

A *lane* is one relation in one direction. Its known edges are sorted keys, `source << 32 |
destination`, and each of its positives is an index into them. So the edges that a negative must
avoid lie next to its positive.
"""

import numba
import numpy as np

#: The columns of a lane's row. Ranges are into the arrays of its shard.
KEYS, KEYS_END, POSITIVES, PAIRED, TOTAL, WEIGHTED, WEIGHTED_END, NODES = range(8)
#: The columns of a weighted candidate's row: an alias table, and the degree that it was made from.
NODE, ALIAS, THRESHOLD, DEGREE = range(4)

#: After this many rejected draws, one is made from the legal candidates alone.
_TRIES = 12
_LOW = (1 << 32) - 1
_U = np.uint64
_compile = numba.njit(cache=True, nogil=True)
_inline = numba.njit(cache=True, nogil=True, inline="always")


@_inline
def _mix(state: np.uint64, key: int) -> np.uint64:
    """One round of `core.hashing.mix`."""
    state = (state + _U(0x9E3779B97F4A7C15)) ^ _U(key)
    state = (state ^ state >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ state >> _U(27)) * _U(0x94D049BB133111EB)
    return state ^ state >> _U(31)


@_inline
def _below(bits: np.uint64, bound: int) -> int:
    return np.int64((bits >> _U(32)) * _U(bound) >> _U(32))  # type: ignore[return-value]


@_inline
def _weight(degree: int) -> float:
    """`degree ** 0.75` by square roots, which round alike on every machine."""
    return np.sqrt(degree * np.sqrt(degree))


@_inline
def _half_bits(size: int) -> int:
    bits = 1
    while 1 << 2 * bits < size:
        bits += 1
    return bits


@_inline
def _permute(index: int, size: int, bits: int, key: np.uint64) -> int:
    """A Feistel network on a grid of about `size` cells. What lands outside goes round again."""
    mask, height = (1 << bits) - 1, (size - 1 >> bits) + 1
    while True:
        row, column = index >> bits, index & mask
        for turn in range(2):
            row += _below(_mix(key, 4 * column + turn), height)
            row -= height if row >= height else 0
            column = column ^ _below(_mix(key, 4 * row + turn + 2), mask + 1)
        index = row << bits | column
        if index < size:
            return index


@_inline
def _search(keys: np.ndarray, low: int, high: int, near: int, key: int) -> int:
    """Where `key` belongs in `keys[low:high]`, looking outwards from `near`."""
    reach = 16
    while near - reach > low and keys[near - reach] >= key:
        reach *= 8
    low, reach = max(low, near - reach), 16
    while near + reach < high and keys[near + reach] < key:
        reach *= 8
    count = min(high, near + reach) - low
    while count > 1:
        half = count >> 1
        low += half if keys[low + half - 1] < key else 0
        count -= half
    return low + (keys[low] < key)


@_compile
def _draw_legal(taken: np.ndarray, candidates: np.ndarray, nodes: int, bits: np.uint64) -> int:
    """By weight among the candidates that are not `taken`; if there are none, among all nodes."""
    weights, at = np.zeros(len(candidates)), 0
    for number in range(len(candidates)):
        while at < len(taken) and taken[at] & _LOW < candidates[number, NODE]:
            at += 1
        if at == len(taken) or taken[at] & _LOW != candidates[number, NODE]:
            weights[number] = _weight(candidates[number, DEGREE])
    totals = np.cumsum(weights)
    if len(totals) and totals[-1] > 0:
        place = (bits >> _U(32)) * 2.0**-32 * totals[-1]
        return candidates[np.searchsorted(totals, place, side="right"), NODE]
    node = _below(bits, nodes - len(taken))
    for key in taken:
        node += key & _LOW <= node
    return node


@_inline
def _negative(
    keys: np.ndarray, candidates: np.ndarray, lane: np.ndarray, positive: int, seed: np.uint64
) -> int:
    low, high, source = lane[KEYS], lane[KEYS_END], keys[positive] & ~_LOW
    first, count = lane[WEIGHTED], lane[WEIGHTED_END] - lane[WEIGHTED]
    for attempt in range(_TRIES):
        bits = _mix(seed, attempt)
        if count:
            cell = first + _below(bits, count)
            own = np.int64(bits & _U(_LOW >> 1)) < candidates[cell, THRESHOLD]
            node = np.int64(candidates[cell, NODE if own else ALIAS])
        else:
            node = _below(bits, lane[NODES])  # type: ignore[assignment]
        place = _search(keys, low, high, positive, source | node)
        if place == high or keys[place] != source | node:
            return node  # type: ignore[return-value]
    known = keys[low:high]
    taken = known[np.searchsorted(known, source) : np.searchsorted(known, source + _LOW)]
    return _draw_legal(taken, candidates[first : first + count], lane[NODES], _mix(seed, _TRIES))


@_compile
def fill(
    keys: np.ndarray,
    positives: np.ndarray,
    candidates: np.ndarray,
    lanes: np.ndarray,
    spans: np.ndarray,
    seeds: np.ndarray,
    negatives: int,
    shuffle: bool,
    edges: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write samples [start, stop) of each lane, from a place on. `spans` has these three.

    A lane's samples are each positive followed by its negatives, and at the end the positives
    that can have none. `seeds` has one for its order and one for its negatives.
    """
    for number in range(len(lanes)):
        lane, order, salt = lanes[number], seeds[number, 0], seeds[number, 1]
        start, stop, out = spans[number]
        paired, alone = lane[PAIRED], lane[TOTAL] - lane[PAIRED]
        middle, bits = paired * (negatives + 1), _half_bits(paired)
        first, turn = divmod(start, negatives + 1)
        # All positives first, so that their cache misses overlap.
        chosen = np.arange(first, -(-min(stop, middle) // (negatives + 1)))
        for at in range(len(chosen) if shuffle else 0):
            chosen[at] = _permute(chosen[at], paired, bits, order)
        for at in range(len(chosen)):
            chosen[at] = lane[KEYS] + positives[lane[POSITIVES] + chosen[at]]
        found, at = keys[chosen], 0
        for _ in range(start, min(stop, middle)):
            key = found[at]
            edges[out, 0], edges[out, 1], targets[out] = key >> 32, key & _LOW, turn == 0
            if turn:
                seed = _mix(_mix(salt, key), turn)
                edges[out, 1] = _negative(keys, candidates, lane, chosen[at], seed)
            out, turn = out + 1, turn + 1
            if turn > negatives:
                at, turn = at + 1, 0
        for sample in range(max(start, middle) - middle, stop - middle):
            index = _permute(sample, alone, _half_bits(alone), order) if shuffle else sample
            key = keys[lane[KEYS] + positives[lane[POSITIVES] + paired + index]]
            edges[out, 0], edges[out, 1], targets[out] = key >> 32, key & _LOW, 1
            out += 1


@_compile
def alias_table(nodes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Walker's table: a uniform cell, then its node or its alias, is a draw by weight."""
    table, shares = np.empty((len(nodes), 4), np.int32), np.empty(len(nodes))
    for cell in range(len(nodes)):
        table[cell, NODE] = table[cell, ALIAS] = nodes[cell]
        table[cell, THRESHOLD], table[cell, DEGREE] = _LOW >> 1, degrees[cell]
        shares[cell] = _weight(degrees[cell])
    shares *= len(nodes) / max(shares.sum(), 1)
    small, large = list(np.flatnonzero(shares < 1)), list(np.flatnonzero(shares >= 1))
    while small and large:
        cell, donor = int(small.pop()), large[-1]
        table[cell, ALIAS], table[cell, THRESHOLD] = nodes[donor], int(shares[cell] * 2.0**31)
        shares[donor] -= 1 - shares[cell]
        if shares[donor] < 1:
            small.append(large.pop())
    return table
