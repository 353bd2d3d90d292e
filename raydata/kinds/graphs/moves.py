"""Label propagation over slices: tasks propose moves, and the driver grants what fits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.arrays import order_by, starts_of_runs
from raydata.core.order.hashing import below, mix
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.adjacency import Adjacency, Slice

#: Neighbours that all moved at once would swap labels for ever, so slices take turns.
_WAVES = 4
_LOW_BITS = 2**31 - 1


class Moves(NamedTuple):
    nodes: np.ndarray
    #: The open label that most of a node's neighbours have, besides its own; or -1.
    to: np.ndarray
    #: By how much the move would lower the cut.
    gain: np.ndarray

    def only(self, chosen: np.ndarray) -> "Moves":
        return Moves(*(column[chosen] for column in self))

    def best_first(self) -> "Moves":
        return self.only(order_by(-self.gain))


def _propose(labels: np.ndarray, is_open: np.ndarray, salt: int, nodes: Slice) -> Moves:
    from scipy import sparse

    arrays = nodes.read()
    count = nodes.stop - nodes.first
    total = len(labels)
    weights = arrays.get("weights", np.ones(nodes.arcs, np.int32))
    indptr = arrays["indptr"].astype(np.int32 if nodes.arcs <= _LOW_BITS else np.int64)
    neighbours = sparse.csr_array((weights, arrays["indices"], indptr), (count, total))
    one_hot = np.ones(total, weights.dtype), labels, np.arange(total + 1, dtype=np.int32)
    links = neighbours @ sparse.csr_array(one_hot, (total, len(is_open)))
    lengths = np.diff(links.indptr)
    own = links.indices == np.repeat(labels[nodes.first : nodes.stop], lengths)
    # A weight, then a salted label to break ties: the largest of these names the best label.
    scores = links.data.clip(max=_LOW_BITS).astype(np.int64) << 31 | links.indices ^ salt
    scores *= is_open[links.indices] & ~own
    best = np.zeros(count, np.int64)
    staying = np.zeros(count, np.int64)
    linked = lengths > 0
    best[linked] = np.maximum.reduceat(scores, links.indptr[:-1][linked])
    staying[linked] = np.add.reduceat(links.data * own, links.indptr[:-1][linked])
    to = np.where(best > 0, best & _LOW_BITS ^ salt, -1).astype(np.int32)
    return Moves(np.arange(nodes.first, nodes.stop, dtype=np.int32), to, (best >> 31) - staying)


def propose(
    run: Ingestion, slices: Sequence[Slice], labels: np.ndarray, is_open: np.ndarray, *salt: int
) -> Moves:
    work = functools.partial(_propose, labels, is_open, int(below(mix(*salt), _LOW_BITS)[0]))
    # A Ray task costs more than a small slice does.
    each = run.each if sum(one.arcs for one in slices) > 500_000 else map
    return Moves(*map(np.concatenate, zip(*each(work, slices), strict=True)))


def waves(adjacency: Adjacency) -> list[list[Slice]]:
    return [wave for start in range(_WAVES) if (wave := adjacency.slices[start::_WAVES])]


def within(groups: np.ndarray, weights: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Which items fit, when each group takes them in order until its room is used up."""
    order = order_by(groups)
    groups = groups[order]
    weights = weights[order]
    totals = np.cumsum(weights, dtype=np.int64)
    before = np.maximum.accumulate(np.where(starts_of_runs(groups), totals - weights, 0))
    fits = np.empty(len(order), bool)
    fits[order] = (totals - before <= room[groups]) | (weights == 0)
    return fits


def sizes_of(labels: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(labels, weights, count).astype(np.int64)
