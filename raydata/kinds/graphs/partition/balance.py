"""Label propagation, which moves nodes between parts. Tasks propose, and the driver grants."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.arrays import order_by, starts_of_runs
from raydata.core.order.hashing import below, mix
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.partition.adjacency import Adjacency, Slice

TOLERANCE = 0.03
#: Each pass reads every edge, so a large graph gets few.
_MAX_PASSES = 12
_ARCS_IN_ALL_PASSES = 200_000_000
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
    is_own_label = links.indices == np.repeat(labels[nodes.first : nodes.stop], lengths)
    # A weight, then a salted label to break ties: the largest of these names the best label.
    scores = links.data.clip(max=_LOW_BITS).astype(np.int64) << 31 | links.indices ^ salt
    scores *= is_open[links.indices] & ~is_own_label
    best = np.zeros(count, np.int64)
    staying = np.zeros(count, np.int64)
    linked = lengths > 0
    best[linked] = np.maximum.reduceat(scores, links.indptr[:-1][linked])
    staying[linked] = np.add.reduceat(links.data * is_own_label, links.indptr[:-1][linked])
    to = np.where(best > 0, best & _LOW_BITS ^ salt, -1).astype(np.int32)
    return Moves(np.arange(nodes.first, nodes.stop, dtype=np.int32), to, (best >> 31) - staying)


def propose(
    run: Ingestion, slices: Sequence[Slice], labels: np.ndarray, is_open: np.ndarray, *salt: int
) -> Moves:
    work = functools.partial(_propose, labels, is_open, int(below(mix(*salt), _LOW_BITS)[0]))
    # A Ray task costs more than a small slice does.
    each = run.each if sum(nodes.arcs for nodes in slices) > 500_000 else map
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


def bounds(total: int, parts: int) -> tuple[int, int]:
    """The smallest and largest size of a part. Small parts may differ by one node."""
    mean = total / parts
    low = math.ceil(mean * (1 - TOLERANCE))
    high = math.floor(mean * (1 + TOLERANCE))
    return min(low, total // parts), max(high, -(-total // parts))


def _targets(sizes: np.ndarray) -> np.ndarray:
    """The nearest sizes that are within the bounds."""
    low, high = bounds(int(sizes.sum()), len(sizes))
    targets = sizes.clip(low, high)
    while excess := int(targets.sum() - sizes.sum()):
        free = np.flatnonzero(targets > low if excess > 0 else targets < high)
        free = free[np.argsort(-np.sign(excess) * targets[free], kind="stable")][: abs(excess)]
        step = max(1, abs(excess) // len(free))
        targets[free] = (targets[free] - np.sign(excess) * step).clip(low, high)
    return targets


class Balancer:
    """Brings every part within 3% of the mean, from above and from below, at a small cost in cut.

    It changes `assignment` in place. `train` marks nodes that are balanced among themselves too.
    """

    def __init__(
        self,
        run: Ingestion,
        adjacency: Adjacency,
        assignment: np.ndarray,
        parts: int,
        train: np.ndarray | None,
    ) -> None:
        self._run = run
        self._adjacency = adjacency
        self._parts = parts
        self._assignment = assignment
        self._train = train
        self._everyone = np.ones(len(assignment), bool)

    def _sizes(self, members: np.ndarray) -> np.ndarray:
        return sizes_of(self._assignment, members, self._parts)

    def balance(self) -> bool:
        """Returns whether any node had to move."""
        if self._train is None:
            return self._even_out(self._everyone, self._everyone)
        moved = self._even_out(self._train, self._train)
        return self._even_out(self._everyone, ~self._train) or moved

    def _even_out(self, members: np.ndarray, preferred: np.ndarray) -> bool:
        passes = min(_MAX_PASSES, max(2, _ARCS_IN_ALL_PASSES // max(self._adjacency.arcs, 1)))
        for turn in range(passes + 1):
            sizes = self._sizes(members)
            surplus = sizes - _targets(sizes)
            if not surplus.any():
                return turn > 0
            slices = self._adjacency.slices
            moves = propose(self._run, slices, self._assignment, surplus < 0, turn)
            moves = moves.only(members & (surplus[self._assignment] > 0)).best_first()
            if turn < passes:  # half at a time, so that neighbours can follow
                leaving = surplus if turn == passes - 1 else -(-surplus // 2)
                self._grant(moves.only(preferred[moves.nodes]), leaving, -surplus)
        last = moves.nodes[np.argsort(~preferred[moves.nodes], kind="stable")]
        last = last[within(self._assignment[last], self._everyone[last], surplus)]
        self._assignment[last] = np.repeat(np.arange(self._parts), (-surplus).clip(0))
        return True

    def _grant(self, moves: Moves, leaving: np.ndarray, entering: np.ndarray) -> None:
        """A node with no neighbour in an open part goes to the one with most room."""
        moves = moves._replace(to=np.where(moves.to < 0, np.argmax(entering), moves.to))
        moves = self._fitting(moves, self._everyone, leaving, entering)
        self._assignment[moves.nodes] = moves.to

    def _fitting(
        self, moves: Moves, members: np.ndarray, leaving: np.ndarray, entering: np.ndarray
    ) -> Moves:
        moves = moves.only(within(self._assignment[moves.nodes], members[moves.nodes], leaving))
        return moves.only(within(moves.to, members[moves.nodes], entering))

    def refine(self, rounds: int) -> None:
        """Make the moves that lower the cut and keep the balance."""
        groups = [self._everyone] + ([] if self._train is None else [self._train])
        is_open = np.ones(self._parts, bool)
        for turn in range(rounds):
            moved = 0
            for wave in waves(self._adjacency):
                moves = propose(self._run, wave, self._assignment, is_open, turn)
                moves = moves.only(moves.gain > 0).best_first()
                for members in groups:
                    sizes = self._sizes(members)
                    low, high = bounds(int(sizes.sum()), self._parts)
                    moves = self._fitting(moves, members, sizes - low, high - sizes)
                self._assignment[moves.nodes] = moves.to
                moved += len(moves.nodes)
            if moved <= len(self._assignment) // 2000:
                return
