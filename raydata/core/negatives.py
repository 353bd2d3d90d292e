"""Draws destinations that a source is not known to have: a link's negatives, or a user's.

The known pairs are sorted keys, `source << 32 | destination`. Destinations are drawn uniformly, or
by weight from the rows of an `alias_table`.
"""

import numpy as np

from raydata.core.arrays import starts_of_runs, unpack
from raydata.core.jit import kernel, mix_in, scale

#: The columns of a weighted candidate's row: an alias table, and the degree that it was made from.
NODE, ALIAS, THRESHOLD, DEGREE = range(4)
#: As candidates, these make the draws uniform.
UNIFORM = np.zeros((0, 4), np.int32)
LOW = (1 << 32) - 1
#: After this many rejected draws, one is made from the legal candidates alone.
_TRIES = 12
_U = np.uint64


@kernel(inline="always")
def _weight(degree: int) -> float:
    """`degree ** 0.75` by square roots, which round alike on every machine."""
    return np.sqrt(degree * np.sqrt(degree))


@kernel(inline="always")
def _has(keys: np.ndarray, near: int, key: int) -> bool:
    """Whether `key` is in `keys`, looking outwards from `near`."""
    reach = 16
    while near - reach > 0 and keys[_U(near - reach)] >= key:
        reach *= 8
    low = max(0, near - reach)
    reach = 16
    while near + reach < len(keys) and keys[_U(near + reach)] <= key:
        reach *= 8
    count = min(len(keys), near + reach) - low
    while count > 1:
        half = count >> 1
        low += half * (keys[_U(low + half)] <= key)
        count -= half
    return count > 0 and keys[_U(low)] == key


@kernel(_nrt=False)  # it allocates nothing, and reference counts would cost more than the work
def draw(
    keys: np.ndarray, candidates: np.ndarray, nodes: int, source: int, near: int, seed: np.uint64
) -> int:
    """A legal destination, or -1 if every try was rejected. The source's keys are about `near`."""
    for attempt in range(_TRIES):
        bits = mix_in(seed, attempt)
        if len(candidates):
            cell = scale(bits, len(candidates))
            keeps_node = np.int64(bits & _U(LOW >> 1)) < candidates[cell, THRESHOLD]
            node = candidates[cell, NODE if keeps_node else ALIAS]
        else:
            node = scale(bits, nodes)
        if not _has(keys, near, source << 32 | node):
            return node
    return -1


@kernel
def draw_legal(
    keys: np.ndarray, candidates: np.ndarray, nodes: int, source: int, seed: np.uint64
) -> int:
    """For when `draw` fails: by weight among the legal candidates, or else among all legal nodes.

    -1 if the source has every destination.
    """
    taken = keys[np.searchsorted(keys, source << 32) : np.searchsorted(keys, source << 32 | LOW)]
    if len(taken) >= nodes:
        return -1
    bits = mix_in(seed, _TRIES)
    weights = np.zeros(len(candidates))
    at = 0
    for number in range(len(candidates)):
        while at < len(taken) and taken[at] & LOW < candidates[number, NODE]:
            at += 1
        if at == len(taken) or taken[at] & LOW != candidates[number, NODE]:
            weights[number] = _weight(candidates[number, DEGREE])
    totals = np.cumsum(weights)
    if len(totals) and totals[-1] > 0:
        place = (bits >> _U(32)) * 2.0**-32 * totals[-1]
        return candidates[np.searchsorted(totals, place, side="right"), NODE]
    node = scale(bits, nodes - len(taken))
    for key in taken:
        node += key & LOW <= node
    return node


@kernel
def sample(
    keys: np.ndarray,
    candidates: np.ndarray,
    nodes: int,
    sources: np.ndarray,
    seeds: np.ndarray,
    count: int,
) -> np.ndarray:
    """`[sources, count]` legal destinations, each row from its own seed. They may repeat."""
    drawn = np.empty((len(sources), count), np.int64)
    for at in range(len(sources)):
        source = np.int64(sources[at])
        near = np.searchsorted(keys, source << 32)
        for turn in range(count):
            seed = mix_in(seeds[at], turn)
            node = draw(keys, candidates, nodes, source, near, seed)
            if node < 0:
                node = draw_legal(keys, candidates, nodes, source, seed)
            drawn[at, turn] = node
    return drawn


@kernel
def alias_table(nodes: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Walker's table: a uniform cell, then its node or its alias, is a draw by weight."""
    table = np.empty((len(nodes), 4), np.int32)
    masses = np.empty(len(nodes))
    for cell in range(len(nodes)):
        table[cell, NODE] = table[cell, ALIAS] = nodes[cell]
        table[cell, THRESHOLD] = LOW >> 1
        table[cell, DEGREE] = min(degrees[cell], LOW >> 1)
        masses[cell] = _weight(degrees[cell])
    masses *= len(nodes) / max(masses.sum(), 1)
    small = list(np.flatnonzero(masses < 1))
    large = list(np.flatnonzero(masses >= 1))
    while small and large:
        cell = int(small.pop())
        donor = large[-1]
        table[cell, ALIAS] = nodes[donor]
        table[cell, THRESHOLD] = int(masses[cell] * 2.0**31)
        masses[donor] -= 1 - masses[cell]
        if masses[donor] < 1:
            small.append(large.pop())
    return table


def _runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(starts_of_runs(ordered))
    return ordered[starts], np.diff(starts, append=len(ordered))


def by_degree(keys: np.ndarray) -> np.ndarray:
    """The destinations of these pairs, as candidates."""
    return alias_table(*_runs(np.sort(keys.astype(np.int32))))


def new_destinations(keys: np.ndarray, nodes: int, source: int) -> np.ndarray:
    """All those that the source does not have."""
    low, high = np.searchsorted(keys, [source << 32, source + 1 << 32])
    return np.delete(np.arange(nodes), unpack(keys[low:high])[1])


def full_sources(keys: np.ndarray, nodes: int) -> np.ndarray:
    """Those that have every destination, and so can have no negative."""
    sources, degrees = _runs(keys >> 32)
    return np.asarray(sources[degrees == nodes])
