"""Compiled loops that order positives and draw their negatives.

A *lane* is one relation in one direction. Its known edges are sorted keys, `source << 32 |
destination`, and each of its positives is an index into them. So the edges that a negative must
avoid lie next to its positive.
"""

import numpy as np

from raydata.core.jit import kernel, mix_in, prefetch, scale
from raydata.core.negatives import BLOCK, LOW, draw

#: The columns of a lane's row. Ranges are into the arrays of its shard.
KEYS, KEYS_END, POSITIVES, PAIRED, TOTAL, WEIGHTED, WEIGHTED_END, NODES = range(8)
_U = np.uint64


@kernel(_nrt=False)  # it allocates nothing, and reference counts would cost more than the work
def _permute(indices: np.ndarray, size: int, key: np.uint64) -> None:
    """A Feistel network on a grid of about `size` cells. What lands outside goes round again."""
    bits = 1
    while 1 << 2 * bits < size:
        bits += 1
    height = (size - 1 >> bits) + 1
    for at in range(len(indices)):
        indices[at] = _scramble(indices[at], bits, height, key)
    for at in range(len(indices)):  # apart, so that the first loop becomes vector instructions
        while indices[at] >= size:
            indices[at] = _scramble(indices[at], bits, height, key)


@kernel(inline="always")
def _scramble(index: int, bits: int, height: int, key: np.uint64) -> int:
    row = index >> bits
    column = index & (1 << bits) - 1
    for turn in range(2):
        row += scale(mix_in(key, 4 * column + turn), height)
        row -= height * (row >= height)
        column ^= scale(mix_in(key, 4 * row + turn + 2), 1 << bits)
    return row << bits | column


@kernel
def _choose(
    known: np.ndarray,
    positives: np.ndarray,
    first: int,
    stop: int,
    order: np.uint64,
    shuffle: bool,
) -> np.ndarray:
    """The places among `known` of some positives, by their places in the lane's order.

    Each stage is a loop of its own that asks for what the next will read.
    """
    chosen = np.empty(stop - first, np.int64)
    for at in range(len(chosen)):
        chosen[at] = first + at
    if shuffle:
        _permute(chosen, len(positives), order)
    for at in range(len(chosen)):
        prefetch(positives, chosen[at])
    for at in range(len(chosen)):
        chosen[at] = positives[_U(chosen[at])]
        prefetch(known, chosen[at] - 4)
        prefetch(known, chosen[at] + 4)
    return chosen


@kernel
def _pair(
    known: np.ndarray,
    candidates: np.ndarray,
    nodes: int,
    chosen: np.ndarray,
    salt: np.uint64,
    first_turn: int,
    negatives: int,
    edges: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write positives, each followed by its negatives, from the first one's `first_turn` on."""
    outs = np.empty(len(edges), np.int64)
    sources = np.empty(len(edges), np.int64)
    nears = np.empty(len(edges), np.int64)
    seeds = np.empty(len(edges), np.uint64)
    count = at = 0
    turn = first_turn
    for out in range(len(edges)):
        key = known[_U(chosen[_U(at)])]
        edges[out, 0] = key >> 32
        edges[out, 1] = key & LOW
        targets[out] = turn == 0
        if turn:
            outs[_U(count)] = out
            sources[_U(count)] = key >> 32
            nears[_U(count)] = chosen[_U(at)]
            seeds[_U(count)] = mix_in(mix_in(salt, turn), key)
            count += 1
        turn += 1
        if turn > negatives:
            at += 1
            turn = 0
    drawn = draw(known, candidates, nodes, sources[:count], nears, seeds)
    for at in range(count):
        edges[_U(outs[at]), 1] = drawn[at]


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
        known = keys[lane[KEYS] : lane[KEYS_END]]
        weighted = candidates[lane[WEIGHTED] : lane[WEIGHTED_END]]
        of_lane = positives[lane[POSITIVES] : lane[POSITIVES] + lane[TOTAL]]
        middle = lane[PAIRED] * (negatives + 1)
        start = spans[number, 0]
        stop = spans[number, 1]
        out = spans[number, 2]
        while start < stop:
            is_paired = start < middle
            count = min(2 * BLOCK, stop - start, middle - start if is_paired else stop)
            part = of_lane[: lane[PAIRED]] if is_paired else of_lane[lane[PAIRED] :]
            each = negatives + 1 if is_paired else 1
            place = start if is_paired else start - middle
            last = (place + count - 1) // each
            _pair(
                known,
                weighted,
                lane[NODES],
                _choose(known, part, place // each, last + 1, seeds[number, 0], shuffle),
                seeds[number, 1],
                place % each,
                each - 1,
                edges[out : out + count],
                targets[out : out + count],
            )
            start += count
            out += count
