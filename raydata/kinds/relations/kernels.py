"""Compiled loops that order positives and draw their negatives.

A *lane* is one relation in one direction. Its known edges are sorted keys, `source << 32 |
destination`, and each of its positives is an index into them. So the edges that a negative must
avoid lie next to its positive.
"""

import numpy as np

from raydata.core.jit import kernel, mix_in, scale
from raydata.core.negatives import LOW, draw, draw_legal

#: The columns of a lane's row. Ranges are into the arrays of its shard.
KEYS, KEYS_END, POSITIVES, PAIRED, TOTAL, WEIGHTED, WEIGHTED_END, NODES = range(8)
_U = np.uint64
_inline = kernel(inline="always")
#: Allocates nothing, and so needs no reference counts, which would cost more than the work.
_bare = kernel(_nrt=False)


@_inline
def _half_bits(size: int) -> int:
    bits = 1
    while 1 << 2 * bits < size:
        bits += 1
    return bits


@_inline
def _permute(index: int, size: int, bits: int, key: np.uint64) -> int:
    """A Feistel network on a grid of about `size` cells. What lands outside goes round again."""
    mask = (1 << bits) - 1
    height = (size - 1 >> bits) + 1
    while True:
        row = index >> bits
        column = index & mask
        for turn in range(2):
            row += scale(mix_in(key, 4 * column + turn), height)
            row -= height if row >= height else 0
            column = column ^ scale(mix_in(key, 4 * row + turn + 2), mask + 1)
        index = row << bits | column
        if index < size:
            return index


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
    only fetches the keys that `draw` will need, and returns their sum so that it is not dropped.
    """
    paired = lane[PAIRED]
    bits = _half_bits(lane[PAIRED])
    touched = 0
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
    known = keys[lane[KEYS] : lane[KEYS_END]]
    weighted = candidates[lane[WEIGHTED] : lane[WEIGHTED_END]]
    at = failures = 0
    for out in range(len(edges)):
        key = keys[_U(chosen[at])]
        node = key & LOW
        if turn:
            near = chosen[at] - lane[KEYS]
            seed = mix_in(mix_in(salt, turn), key)
            node = draw(known, weighted, lane[NODES], key >> 32, near, seed)
        edges[out, 0] = key >> 32
        edges[out, 1] = node
        targets[out] = turn == 0
        failures = failures + (node < 0)
        turn = turn + 1
        if turn > negatives:
            at = at + 1
            turn = 0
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
        lane = lanes[number]
        order = seeds[number, 0]
        salt = seeds[number, 1]
        start, stop, out = spans[number]
        paired = lane[PAIRED]
        alone = lane[TOTAL] - lane[PAIRED]
        each = negatives + 1
        middle = paired * each
        (first, turn) = divmod(start, each)
        chosen = np.arange(first, -(-min(stop, middle) // each))
        _choose(keys, positives, lane, order, shuffle, chosen)
        end = out + max(min(stop, middle) - start, 0)
        if _pair(
            keys, candidates, lane, chosen, salt, turn, negatives, edges[out:end], targets[out:end]
        ):
            known = keys[lane[KEYS] : lane[KEYS_END]]
            weighted = candidates[lane[WEIGHTED] : lane[WEIGHTED_END]]
            for place in np.flatnonzero(edges[out:end, 1] < 0):
                key = keys[chosen[(turn + place) // each]]
                seed = mix_in(mix_in(salt, (turn + place) % each), key)
                edges[out + place, 1] = draw_legal(known, weighted, lane[NODES], key >> 32, seed)
        for sample in range(max(start, middle) - middle, stop - middle):
            index = _permute(sample, alone, _half_bits(alone), order) if shuffle else sample
            key = keys[lane[KEYS] + positives[lane[POSITIVES] + paired + index]]
            edges[end, 0] = key >> 32
            edges[end, 1] = key & LOW
            targets[end] = 1
            end += 1
