"""Relations that repeat another's edges the other way round, and so give its held-out ones away."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from raydata.core.arrays import ranges
from raydata.kinds.relations.prepare import among, mirrored
from raydata.kinds.relations.source import Edges

#: Comparing every two relations in full would take quadratic time, so each gives a sample.
_SAMPLE_EDGES = 32
#: Fewer edges than this could coincide by chance.
_MIN_EDGES = 5
_MIN_FRACTION = 0.8


def transposed_leaks(edges: Edges) -> Iterator[tuple[int, int, int]]:
    """A relation, its transpose, and how many of its held-out edges that one has in `train`."""
    for relation, other in sorted(_transposes(edges)):
        held_out = np.concatenate([edges.positives(relation, split) for split in ("val", "test")])
        if count := int(among(mirrored(held_out), edges.known(other, "train")).sum()):
            yield relation, other, count


def _transposes(edges: Edges) -> Iterator[tuple[int, int]]:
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
