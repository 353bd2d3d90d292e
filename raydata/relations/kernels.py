"""Compiled loops that order positives and draw their negatives.

A *lane* is one relation in one direction. Its known edges are sorted keys, `source << 32 |
destination`, and each of its positives is an index into them. So the edges that a negative must
avoid lie next to its positive.
"""

import numpy as np

from raydata.core.jit import kernel

#: The columns of a lane's row. Ranges are into the arrays of its shard.
KEYS, KEYS_END, POSITIVES, PAIRED, TOTAL, WEIGHTED, WEIGHTED_END, NODES = range(8)
#: The columns of a weighted candidate's row: an alias table, and the degree that it was made from.
NODE, ALIAS, THRESHOLD, DEGREE = range(4)

#: After this many rejected draws, one is made from the legal candidates alone.
_TRIES = 12
_LOW = (1 << 32) - 1
_U = np.uint64
_inline = kernel(inline="always")
#: Allocates nothing, and so needs no reference counts, which would cost more than the work.
_bare = kernel(_nrt=False)


@_inline
def _mix(state: np.uint64, key: int) -> np.uint64:
    """One round of `core.order.hashing.mix`."""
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
def _has(keys: np.ndarray, low: int, high: int, near: int, key: int) -> bool:
    """Whether `key` is in `keys[low:high]`, looking outwards from `near`."""
    reach = 16
    while near - reach > low and keys[_U(near - reach)] >= key:
        reach *= 8
    low, reach = max(low, near - reach), 16
    while near + reach < high and keys[_U(near + reach)] <= key:
        reach *= 8
    count = min(high, near + reach) - low
    while count > 1:
        half = count >> 1
        low += half * (keys[_U(low + half)] <= key)
        count -= half
    return keys[_U(low)] == key


@kernel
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


@_bare
def _draw(
    keys: np.ndarray, candidates: np.ndarray, lane: np.ndarray, positive: int, seed: np.uint64
) -> int:
    """A legal destination for the positive's source, or -1 if every try was rejected."""
    source, first = keys[positive] & ~_LOW, lane[WEIGHTED]
    for attempt in range(_TRIES):
        bits = _mix(seed, attempt)
        if lane[WEIGHTED_END] > first:
            cell = first + _below(bits, lane[WEIGHTED_END] - first)
            own = np.int64(bits & _U(_LOW >> 1)) < candidates[cell, THRESHOLD]
            node = candidates[cell, NODE if own else ALIAS]
        else:
            node = _below(bits, lane[NODES])
        if not _has(keys, lane[KEYS], lane[KEYS_END], positive, source | node):
            return node
    return -1


@_bare
def _choose(
    keys: np.ndarray,
    positives: np.ndarray,
    lane: np.ndarray,
    order: np.uint64,
    shuffle: bool,
    chosen: np.ndarray,
) -> int:
    """Turn places in the lane's order into places among its keys.

    Each stage is a loop of its own, so that the cache misses of many positives overlap. The last
    only fetches the keys that `_has` will need, and returns their sum so that it is not dropped.
    """
    paired, bits, touched = lane[PAIRED], _half_bits(lane[PAIRED]), 0
    for at in range(len(chosen) if shuffle else 0):
        chosen[at] = _permute(chosen[at], paired, bits, order)
    for at in range(len(chosen)):
        chosen[at] = lane[KEYS] + positives[_U(lane[POSITIVES] + chosen[at])]
    for at in range(len(chosen)):
        for offset in range(-16, 17, 8):
            touched += keys[_U(min(max(chosen[at] + offset, 0), len(keys) - 1))]
    return touched


@_bare
def _pair(
    keys: np.ndarray,
    candidates: np.ndarray,
    lane: np.ndarray,
    chosen: np.ndarray,
    salt: np.uint64,
    turn: int,
    negatives: int,
    edges: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Write positives and their negatives, from the first one's `turn` on. Returns the failures."""
    at = failures = 0
    for out in range(len(edges)):
        key = keys[_U(chosen[at])]
        node = (
            _draw(keys, candidates, lane, chosen[at], _mix(_mix(salt, turn), key))
            if turn
            else key & _LOW
        )
        edges[out, 0], edges[out, 1], targets[out] = key >> 32, node, turn == 0
        failures, turn = failures + (node < 0), turn + 1
        if turn > negatives:
            at, turn = at + 1, 0
    return failures


@kernel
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
        paired, alone, each = lane[PAIRED], lane[TOTAL] - lane[PAIRED], negatives + 1
        middle, (first, turn) = paired * each, divmod(start, each)
        chosen = np.arange(first, -(-min(stop, middle) // each))
        _choose(keys, positives, lane, order, shuffle, chosen)
        end = out + max(min(stop, middle) - start, 0)
        if _pair(
            keys, candidates, lane, chosen, salt, turn, negatives, edges[out:end], targets[out:end]
        ):
            known, weighted = (
                keys[lane[KEYS] : lane[KEYS_END]],
                candidates[lane[WEIGHTED] : lane[WEIGHTED_END]],
            )
            for place in np.flatnonzero(edges[out:end, 1] < 0):
                key = keys[chosen[(turn + place) // each]]
                taken = known[
                    np.searchsorted(known, key & ~_LOW) : np.searchsorted(known, key | _LOW)
                ]
                bits = _mix(_mix(_mix(salt, (turn + place) % each), key), _TRIES)
                edges[out + place, 1] = _draw_legal(taken, weighted, lane[NODES], bits)
        for sample in range(max(start, middle) - middle, stop - middle):
            index = _permute(sample, alone, _half_bits(alone), order) if shuffle else sample
            key = keys[lane[KEYS] + positives[lane[POSITIVES] + paired + index]]
            edges[end, 0], edges[end, 1], targets[end] = key >> 32, key & _LOW, 1
            end += 1


@kernel
def alias_table(nodes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Walker's table: a uniform cell, then its node or its alias, is a draw by weight."""
    table, masses = np.empty((len(nodes), 4), np.int32), np.empty(len(nodes))
    for cell in range(len(nodes)):
        table[cell, NODE] = table[cell, ALIAS] = nodes[cell]
        table[cell, THRESHOLD], table[cell, DEGREE] = _LOW >> 1, degrees[cell]
        masses[cell] = _weight(degrees[cell])
    masses *= len(nodes) / max(masses.sum(), 1)
    small, large = list(np.flatnonzero(masses < 1)), list(np.flatnonzero(masses >= 1))
    while small and large:
        cell, donor = int(small.pop()), large[-1]
        table[cell, ALIAS], table[cell, THRESHOLD] = nodes[donor], int(masses[cell] * 2.0**31)
        masses[donor] -= 1 - masses[cell]
        if masses[donor] < 1:
            small.append(large.pop())
    return table
