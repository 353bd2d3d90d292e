"""Brings every part within 3% of the mean, from above and from below, at a small cost in cut."""

import math

import numpy as np

from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.adjacency import Adjacency
from raydata.kinds.graphs.moves import Moves, propose, sizes_of, waves, within

TOLERANCE = 0.03
#: Each pass reads every edge, so a large graph gets few.
_MAX_PASSES = 12
_ARCS_IN_ALL_PASSES = 200_000_000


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
    """Changes `assignment` in place. `train` marks nodes that are balanced among themselves too."""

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
