"""From a relation's numbered edges to its splits, and the held-out edges that those give away."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from raydata.core.arrays import distinct, ranges, unpack
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.kinds.relations.inputs import UNSPLIT
from raydata.kinds.relations.layout import EdgeArrays, Relation, among, mirrored
from raydata.records.splits import split_by_hash

#: Comparing every two relations in full would take quadratic time, so each gives a sample.
_SAMPLE_EDGES = 32
#: Fewer edges than this could coincide by chance.
_MIN_EDGES = 5
_MIN_FRACTION = 0.8


def split_edges(
    relation: Relation,
    keys: np.ndarray,
    codes: np.ndarray,
    hashes: list[np.ndarray],
    ratios: tuple[float, float, float],
    seed: int,
) -> list[np.ndarray]:
    """The sorted, distinct keys of each split. `hashes` are those of each node type's own ids."""
    given = [distinct(keys[codes == code]) for code in range(len(SPLITS))]
    keys = distinct(keys[codes == UNSPLIT])
    if relation.symmetric:  # an edge that is given both ways is kept once
        mirrors = mirrored(keys)
        keys = keys[(keys <= mirrors) | ~among(mirrors, keys)]
    rows, columns = unpack(keys)
    ends = hashes[relation.row_type][rows], hashes[relation.column_type][columns]
    if relation.symmetric:
        ends = np.minimum(*ends), np.maximum(*ends)
    codes = split_by_hash(mix(seed, np.uint64(hash_text(relation.name)), *ends), *ratios[1:])
    return [own if len(own) else keys[codes == code] for code, own in enumerate(given)]


def overlaps(relation: Relation, splits: list[np.ndarray]) -> Counter[str]:
    """How many held-out edges are training edges too, as they are or mirrored."""
    counts = Counter[str]()
    for split, keys in zip(SPLITS[1:], splits[1:], strict=True):
        counts[f"{split}_edges_in_train"] = int(among(keys, splits[0]).sum())
        if relation.row_type == relation.column_type:
            counts[f"{split}_mirrors_in_train"] = int(among(mirrored(keys), splits[0]).sum())
    return counts


def transposed_leaks(edges: EdgeArrays) -> Iterator[tuple[int, int, int]]:
    """A relation, its transpose, and how many of its held-out edges that one has in `train`."""
    for relation, other in sorted(_transposes(edges)):
        held_out = np.concatenate([edges.positives(relation, split) for split in ("val", "test")])
        if count := int(among(mirrored(held_out), edges.known(other, "train")).sum()):
            yield relation, other, count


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
