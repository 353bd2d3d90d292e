"""From a relation's numbered edges to its splits, and the held-out edges that those give away."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from raydata.core.arrays import distinct, ranges
from raydata.core.order.positions import SPLITS
from raydata.kinds.relations.layout import EdgeArrays, Relation, among, mirrored
from raydata.records.splits import NO_SPLIT, TEST, VAL

#: Comparing every two relations in full would take quadratic time, so each gives a sample.
_SAMPLE_EDGES = 32
#: Fewer edges than this could coincide by chance.
_MIN_EDGES = 5
_MIN_FRACTION = 0.8


class SplitEdges(NamedTuple):
    #: The sorted, distinct keys of each split.
    keys: list[np.ndarray]
    #: How many were taken out of a split, because a later one was given the same fact.
    repeats: int


def split_edges(
    relation: Relation,
    keys: np.ndarray,
    codes: np.ndarray,
    place: Callable[[Relation, np.ndarray], np.ndarray],
) -> SplitEdges:
    """`place` gives the codes of the edges that have no split."""
    placed = [distinct(keys[codes == code]) for code in range(len(SPLITS))]
    keys = distinct(keys[codes == NO_SPLIT])
    if relation.symmetric:  # an edge that is given both ways is kept once
        mirrors = mirrored(keys)
        keys = keys[(keys <= mirrors) | ~among(mirrors, keys)]
    repeats = 0
    for code in (VAL, TEST):
        held_out = placed[code]
        if not len(held_out):
            continue
        if relation.symmetric:
            held_out = distinct(np.concatenate([held_out, mirrored(held_out)]))
        kept = [earlier[~among(earlier, held_out)] for earlier in (keys, *placed[:code])]
        repeats += len(keys) + sum(map(len, placed[:code])) - sum(map(len, kept))
        keys, *placed[:code] = kept
    codes = place(relation, keys)
    by_split = [
        given_keys if len(given_keys) else keys[codes == code]
        for code, given_keys in enumerate(placed)
    ]
    return SplitEdges(by_split, repeats)


def overlaps(relation: Relation, splits: list[np.ndarray]) -> Counter[str]:
    """How many held-out edges have their mirror among the relation's training edges."""
    counts = Counter[str]()
    for split, keys in zip(SPLITS[1:], splits[1:], strict=True):
        if relation.row_type == relation.column_type:
            counts[f"{split}_mirrors_in_train"] = int(among(mirrored(keys), splits[0]).sum())
    return counts


class Leak(NamedTuple):
    relation: int
    #: Another relation, which has most of this one's edges the other way round.
    transpose: int
    #: How many of this one's held-out edges the transpose has in `train`.
    edges: int


def transposed_leaks(edges: EdgeArrays) -> Iterator[Leak]:
    for relation, other in sorted(_transposes(edges)):
        held_out = np.concatenate([edges.positives(relation, split) for split in ("val", "test")])
        count = int(among(mirrored(held_out), edges.known(other, "train")).sum())
        if count:
            yield Leak(relation=relation, transpose=other, edges=count)


def _transposes(edges: EdgeArrays) -> Iterator[tuple[int, int]]:
    """Pairs of relations of which the second has most of the first one's edges, turned round."""
    by_types = defaultdict[tuple[int, int], list[int]](list)
    for number, relation in enumerate(edges.relations):
        if not relation.symmetric and len(edges.known(number, "test")) >= _MIN_EDGES:
            by_types[relation.row_type, relation.column_type].append(number)
    for (row_type, column_type), numbers in by_types.items():
        samples = [mirrored(_sample(edges.known(number, "test"))) for number in numbers]
        sizes = np.array([len(sample) for sample in samples])
        keys = np.concatenate(samples)
        order = np.argsort(keys)
        keys = keys[order]
        owners = np.repeat(np.arange(len(numbers)), sizes)[order]
        for other in by_types.get((column_type, row_type), ()):
            theirs = edges.known(other, "test")
            starts = np.searchsorted(keys, theirs)
            stops = np.searchsorted(keys, theirs, "right")
            places, hits = np.unique(owners[ranges(starts, stops - starts)], return_counts=True)
            for place in places[hits >= _MIN_FRACTION * sizes[places]].tolist():
                if numbers[place] != other:
                    yield numbers[place], other


def _sample(keys: np.ndarray) -> np.ndarray:
    count = min(len(keys), _SAMPLE_EDGES)
    return np.asarray(keys[np.arange(count) * len(keys) // count])
