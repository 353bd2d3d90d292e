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
#: So many draws are made together, and what they read stays in the CPU's cache.
BLOCK = 512
_U = np.uint64


@kernel(inline="always")
def _weight(degree: int) -> float:
    """`degree ** 0.75` by square roots, which round alike on every machine."""
    return np.sqrt(degree * np.sqrt(degree))


@kernel(_nrt=False)
def _first_of(keys: np.ndarray, key: int) -> int:
    """`np.searchsorted`, which would take seconds to compile."""
    low = 0
    high = len(keys)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


@kernel(_nrt=False)  # it allocates nothing, and reference counts would cost more than the work
def _keep_known(
    keys: np.ndarray,
    nears: np.ndarray,
    pairs: np.ndarray,
    todo: np.ndarray,
    count: int,
    scratch: np.ndarray,
) -> int:
    """Keep those of `todo[:count]` whose pair is among the keys, and return their number.

    A pair is looked for close to its place in `nears`, and then ever farther away. All searches
    take each step together and without a branch, so that their waits for memory overlap.
    """
    last = len(keys) - 1
    waiting = scratch[0]
    inside = scratch[1]
    lows = scratch[2]
    wanted = scratch[3]
    for at in range(count):
        waiting[at] = todo[at]
    known = 0
    reach = 4
    while count and last >= 0:
        searches = farther = 0
        for at in range(count):
            number = waiting[at]
            pair = pairs[_U(number)]
            near = min(nears[_U(number)], last)
            low = near - reach * (pair < keys[_U(near)])
            is_above = (low <= 0) | (keys[_U(max(low, 0))] <= pair)
            is_below = (low + reach > last) | (pair < keys[_U(min(low + reach, last))])
            inside[_U(searches)] = waiting[_U(farther)] = number
            lows[_U(searches)] = max(low, 0)
            wanted[_U(searches)] = pair
            searches += is_above & is_below
            farther += 1 - (is_above & is_below)
        half = reach >> 1
        while half:
            for at in range(searches):
                lows[at] += half * (keys[_U(min(lows[at] + half, last))] <= wanted[at])
            half >>= 1
        for at in range(searches):
            todo[_U(known)] = inside[at]
            known += keys[_U(min(lows[at], last))] == wanted[at]
        count = farther
        reach *= 8
    return known


@kernel(_nrt=False)
def _draw_legal(
    keys: np.ndarray, candidates: np.ndarray, nodes: int, source: int, seed: np.uint64
) -> int:
    """By weight among the legal candidates, or else among all legal nodes; or -1 if none is."""
    first = _first_of(keys, source << 32)
    end = _first_of(keys, source << 32 | LOW)
    if end - first >= nodes:
        return -1
    bits = mix_in(seed, _TRIES)
    place = np.inf
    for _ in range(2):  # the first pass finds the total weight
        total = 0.0
        at = first
        for number in range(len(candidates)):
            while at < end and keys[at] & LOW < candidates[number, NODE]:
                at += 1
            if at == end or keys[at] & LOW != candidates[number, NODE]:
                total += _weight(candidates[number, DEGREE])
            if total > place:
                return candidates[number, NODE]
        place = (bits >> _U(32)) * 2.0**-32 * total
    node = scale(bits, nodes - (end - first))
    for at in range(first, end):
        node += keys[at] & LOW <= node
    return node


@kernel
def draw(
    keys: np.ndarray,
    candidates: np.ndarray,
    nodes: int,
    sources: np.ndarray,
    nears: np.ndarray,
    seeds: np.ndarray,
) -> np.ndarray:
    """A legal destination for each source, or -1 if it has none. Its keys are about `nears`."""
    count = len(sources)
    pairs = np.empty(count, np.int64)
    todo = np.empty(count, np.int64)
    scratch = np.empty((4, count), np.int64)
    for at in range(count):
        todo[at] = at
    for attempt in range(_TRIES):
        for at in range(count):
            number = _U(todo[at])
            bits = mix_in(seeds[number], attempt)
            if len(candidates):
                cell = scale(bits, len(candidates))
                keeps_node = np.int64(bits & _U(LOW >> 1)) < candidates[cell, THRESHOLD]
                node = candidates[cell, NODE if keeps_node else ALIAS]
            else:
                node = scale(bits, nodes)
            pairs[number] = sources[number] << 32 | node
        count = _keep_known(keys, nears, pairs, todo, count, scratch)
        if not count:
            break
    for at in range(len(pairs)):
        pairs[at] &= LOW
    for at in range(count):
        pairs[todo[at]] = _draw_legal(keys, candidates, nodes, sources[todo[at]], seeds[todo[at]])
    return pairs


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
    rows = max(BLOCK // max(count, 1), 1)
    for first in range(0, len(sources), rows):
        size = min(rows, len(sources) - first) * count
        owners = np.empty(size, np.int64)
        nears = np.empty(size, np.int64)
        draw_seeds = np.empty(size, np.uint64)
        for row in range(min(rows, len(sources) - first)):
            source = np.int64(sources[first + row])
            near = _first_of(keys, source << 32)
            for turn in range(count):
                owners[row * count + turn] = source
                nears[row * count + turn] = near
                draw_seeds[row * count + turn] = mix_in(seeds[first + row], turn)
        destinations = draw(keys, candidates, nodes, owners, nears, draw_seeds)
        for row in range(min(rows, len(sources) - first)):
            for turn in range(count):
                drawn[first + row, turn] = destinations[row * count + turn]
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
