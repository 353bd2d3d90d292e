"""The compiled loops of neighbour sampling.

A node in a subgraph is a key, `group << 32 | node`. A subgraph that is not disjoint has one group.
"""

from typing import NamedTuple

import numpy as np

from raydata.core.jit import kernel, mix_in, prefetch, scale, search

_U = np.uint64
_LOW = (1 << 32) - 1
#: For each hidden edge that was drawn, before all of a node's edges are looked at.
_TRIES = 8
#: How many rows or nodes early their memory is asked for, so that the cache misses overlap.
_AHEAD = 8
#: The size of the table by which a value finds its range.
_CELLS = 4096
_inline = kernel(inline="always")
#: Allocates nothing, and so needs no reference counts, which would cost more than the work.
_bare = kernel(_nrt=False)


class Hidden(NamedTuple):
    """The edges of one type that pass no messages. `sample.links` says what a link is."""

    #: The link of each edge, or -1. Empty if the type has none.
    links: np.ndarray
    #: The split of each link. Those after `last_split` are hidden.
    splits: np.ndarray
    last_split: int
    #: Links that are hidden from every group, in order; and one for each group, or none.
    from_all: np.ndarray
    from_group: np.ndarray


def group_by_range(values: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of the values by their range `[starts[i], starts[i + 1])`, and each one's bounds."""
    numbers = np.empty(len(values), np.int32)
    bounds = np.zeros(len(starts) + 1, np.int64)
    order = np.empty(len(values), np.int64)
    _group(values, starts, np.empty(_CELLS + 1, np.int64), numbers, bounds, order)
    return order, bounds[:-1]


@_bare
def _group(
    values: np.ndarray,
    starts: np.ndarray,
    nearby: np.ndarray,
    numbers: np.ndarray,
    bounds: np.ndarray,
    order: np.ndarray,
) -> None:
    """A counting sort. Its caller allocates, since NumPy's functions are slow to compile."""
    shift = 0
    while starts[-1] >> shift > _CELLS:
        shift += 1
    # A table gets near the range, where a binary search would mispredict at every step.
    number = 0
    for cell in range(len(nearby)):
        while number + 1 < len(starts) and starts[number + 1] <= cell << shift:
            number += 1
        nearby[cell] = number
    for at in range(len(values)):
        number = nearby[values[at] >> shift]
        while values[at] >= starts[number + 1]:
            number += 1
        numbers[at] = number
        bounds[number + 2] += 1
    for number in range(1, len(bounds)):
        bounds[number] += bounds[number - 1]
    # Each range's entry moves from its start to its end, which is the next one's start.
    for at in range(len(values)):
        order[bounds[numbers[at] + 1]] = at
        bounds[numbers[at] + 1] += 1


@_bare
def copy_rows(
    chunk: np.ndarray, first: int, indices: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """`out[places] = chunk[indices[places] - first]`."""
    width = out.shape[1]
    line = 64 // out.itemsize
    for at in range(len(places)):
        soon = places[min(at + _AHEAD, len(places) - 1)]
        for column in range(0, min(width, 8 * line), line):
            prefetch(chunk, (indices[soon] - first) * width + column)
            prefetch(out, soon * width + column)
        source = chunk[_U(indices[places[at]] - first)]
        target = out[_U(places[at])]
        for column in range(len(target)):
            target[column] = source[column]


@kernel
def count_parts(parts: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
    counts = np.zeros(count, np.int64)
    for node in nodes:
        counts[parts[node]] += 1
    return counts


@_bare
def find_edges(
    indptr: np.ndarray, first: int, ranks: np.ndarray, places: np.ndarray, spans: np.ndarray
) -> None:
    """Where in a block the edges of the targets at `places` start and stop."""
    for place in places:
        row = ranks[place] - first
        spans[place, 0] = indptr[row]
        spans[place, 1] = indptr[row + 1]


@_bare
def cut_at_times(
    times: np.ndarray,
    limits: np.ndarray,
    targets: np.ndarray,
    places: np.ndarray,
    spans: np.ndarray,
) -> None:
    """End each span before the first edge that is later than its group's limit."""
    for place in places:
        low = spans[place, 0]
        high = spans[place, 1]
        limit = limits[targets[place] >> 32]
        while low < high:
            middle = (low + high) >> 1
            if times[middle] <= limit:
                low = middle + 1
            else:
                high = middle
        spans[place, 1] = low


@_inline
def _is_hidden(hidden: Hidden, edge: int, group: int) -> bool:
    if not len(hidden.links) or hidden.links[edge] < 0:
        return False
    link = hidden.links[edge]
    if hidden.splits[link] > hidden.last_split:
        return True
    if len(hidden.from_group) and hidden.from_group[group] == link:
        return True
    at = search(hidden.from_all, link)
    return bool(at < len(hidden.from_all) and hidden.from_all[at] == link)


@_inline
def _below(bits: np.uint64, bound: int) -> int:
    return np.int64(bits % _U(bound))  # type: ignore[return-value]


@_inline
def _among(values: np.ndarray, count: int, value: int) -> bool:
    is_there = False
    for at in range(count):
        is_there |= values[at] == value
    return is_there


@_bare
def choose(degree: int, key: np.uint64, chosen: np.ndarray) -> None:
    """Fill `chosen` with distinct numbers below `degree`, by Floyd's algorithm."""
    for turn in range(len(chosen)):
        last = degree - len(chosen) + turn
        chosen[turn] = last
        if degree > len(chosen):
            drawn = _below(mix_in(_U(0), key + _U(turn)), last + 1)
            if not _among(chosen, turn, drawn):
                chosen[turn] = drawn


@kernel
def _replace_hidden(
    edges: np.ndarray, hidden: Hidden, group: int, key: np.uint64, chosen: np.ndarray
) -> int:
    """Make a uniform choice of all edges one of the visible edges. Returns how many it has."""
    count = 0
    for at in range(len(chosen)):
        if not _is_hidden(hidden, edges[chosen[at]], group):
            chosen[count] = chosen[at]
            count += 1
    if len(chosen) == len(edges):
        return count
    for attempt in range(_TRIES * (len(chosen) - count)):
        drawn = _below(mix_in(key, attempt), len(edges))
        if not (_among(chosen, count, drawn) or _is_hidden(hidden, edges[drawn], group)):
            chosen[count] = drawn
            count += 1
            if count == len(chosen):
                break
    if count == len(chosen):
        return count
    visible = np.empty(len(edges), np.int64)
    total = 0
    for at in range(len(edges)):
        visible[total] = at
        total += not _is_hidden(hidden, edges[at], group)
    count = min(len(chosen), total)
    choose(total, mix_in(key, _LOW), chosen[:count])
    for at in range(count):
        chosen[at] = visible[chosen[at]]
    return count


@_bare
def _choose_last(edges: np.ndarray, hidden: Hidden, group: int, chosen: np.ndarray) -> int:
    count = 0
    at = len(edges)
    while at and count < len(chosen):
        at -= 1
        if not _is_hidden(hidden, edges[at], group):
            count += 1
            chosen[len(chosen) - count] = at
    for at in range(count):
        chosen[at] = chosen[len(chosen) - count + at]
    return count


@kernel
def _choose_by_weight(
    edges: np.ndarray,
    weights: np.ndarray,
    hidden: Hidden,
    group: int,
    key: np.uint64,
    chosen: np.ndarray,
) -> int:
    """Without replacement: the edges that arrive first, at exponential times with their rates."""
    arrivals = np.empty(len(chosen))
    count = 0
    latest = 0
    for at in range(len(edges) if len(chosen) else 0):
        if weights[at] <= 0:
            continue
        share = (mix_in(key, at) >> _U(11)) * 2.0**-53
        full = count == len(chosen)
        # No arrival is before `share / weight`, which saves most of the logarithms.
        if full and share >= arrivals[latest] * weights[at]:
            continue
        arrival = -np.log1p(-share) / weights[at]
        if (full and arrival >= arrivals[latest]) or _is_hidden(hidden, edges[at], group):
            continue
        slot = latest if full else count
        chosen[slot] = at
        arrivals[slot] = arrival
        count += not full
        if count == len(chosen):
            latest = int(np.argmax(arrivals))
    return count


@_bare
def choose_for_all(
    targets: np.ndarray, keys: np.ndarray, spans: np.ndarray, offsets: np.ndarray, picks: np.ndarray
) -> None:
    """For each target, uniform picks from its span, between its `offsets`. `keys` is by group."""
    for place in range(len(targets)):
        key = mix_in(keys[targets[place] >> 32], targets[place] & _LOW)
        choose(spans[place, 1] - spans[place, 0], key, picks[offsets[place] : offsets[place + 1]])


@kernel
def choose_again(
    edges: np.ndarray,
    weights: np.ndarray,
    hidden: Hidden,
    last: bool,
    places: np.ndarray,
    targets: np.ndarray,
    keys: np.ndarray,
    spans: np.ndarray,
    offsets: np.ndarray,
    picks: np.ndarray,
) -> None:
    """Apply the other rules to the picks of a block's targets. One that finds no edge is -1."""
    for place in places:
        low = spans[place, 0]
        high = spans[place, 1]
        group = targets[place] >> 32
        key = mix_in(keys[group], targets[place] & _LOW)
        incoming = edges[low:high]
        chosen = picks[offsets[place] : offsets[place + 1]]
        if last:
            count = _choose_last(incoming, hidden, group, chosen)
        elif len(weights):
            count = _choose_by_weight(incoming, weights[low:high], hidden, group, key, chosen)
        else:
            count = _replace_hidden(incoming, hidden, group, key, chosen)
        chosen[count:] = -1


@_bare
def fetch(
    sources: np.ndarray,
    edges: np.ndarray,
    places: np.ndarray,
    targets: np.ndarray,
    spans: np.ndarray,
    offsets: np.ndarray,
    drawn: np.ndarray,
) -> None:
    """From picks in `drawn[2]` to the source's key, the target's place and the edge's number."""
    for number in range(len(places)):
        soon = places[min(number + _AHEAD, len(places) - 1)]
        for at in range(offsets[soon], offsets[soon + 1]):
            prefetch(sources, spans[soon, 0] + drawn[2, at])
            prefetch(edges, spans[soon, 0] + drawn[2, at])
        place = places[number]
        low = spans[place, 0]
        group = targets[place] & ~_LOW
        for at in range(_U(offsets[place]), _U(offsets[place + 1])):
            if drawn[2, at] >= 0:
                edge = _U(low + drawn[2, at])
                drawn[0, at] = group | sources[edge]
                drawn[1, at] = place
                drawn[2, at] = edges[edge]


@_inline
def _first_slot(table: np.ndarray, direct: bool, key: int) -> int:
    return key if direct else scale(_U(key ^ key >> 29) * _U(0x9E3779B97F4A7C15), len(table))


@_inline
def _slot(table: np.ndarray, direct: bool, known: np.ndarray, key: int) -> int:
    """Where `key` is in the table, or would be. An entry is a place in `known`, plus one."""
    slot = _first_slot(table, direct, key)
    while not direct and table[slot] and known[table[slot] - 1] != key:
        slot = slot + 1 & len(table) - 1
    return slot


@_bare
def index_keys(table: np.ndarray, direct: bool, known: np.ndarray) -> None:
    """Fill an empty table. A key that repeats is found at its first place."""
    for place in range(len(known)):
        slot = _slot(table, direct, known, known[place])
        if not table[slot]:
            table[slot] = place + 1


@_bare
def to_places(
    table: np.ndarray, direct: bool, known: np.ndarray, count: int, keys: np.ndarray
) -> int:
    """Turn keys into their places among the first `count` known. New ones are added and counted."""
    for at in range(len(keys)):
        prefetch(table, _first_slot(table, direct, keys[min(at + 2 * _AHEAD, len(keys) - 1)]))
        slot = _slot(table, direct, known, keys[at])
        entry = table[slot]
        known[count] = keys[at]  # without a branch, which would be mispredicted half of the time
        count += entry == 0
        entry = entry if entry else count
        table[slot] = entry
        keys[at] = entry - 1
    return count
