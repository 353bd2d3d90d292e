"""A pass that draws samples in proportion to weights.

The samples are laid end to end, each as long as its weight, and that line is cut into as many equal
parts as the pass has positions. Each position draws within a part of its own. So a sample comes as
often as its weight says, give or take less than two, and equal weights give each sample once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.order.hashing import below, mix, permute, unit
from raydata.core.order.positions import EpochSpec, Stream


class WeightedRows(NamedTuple):
    """The videos or episodes of a pass, in their stored order."""

    #: Of each of a row's samples. None is negative, and some are not zero.
    weights: np.ndarray
    #: The number of samples of each.
    sizes: np.ndarray | int


class _Line(NamedTuple):
    """The rows that can be drawn. A group is the samples that stay side by side."""

    starts: np.ndarray
    first_groups: np.ndarray
    groups: np.ndarray
    #: The number of groups in a pass.
    parts: int


class WeightedDraws:
    """A `SampleOrder`.

    Args:
        rows: is called at the first draw.
        together: so many consecutive samples stay side by side.
        total: the number of positions, by default that of the samples.
    """

    def __init__(
        self,
        spec: EpochSpec,
        rows: Callable[[], WeightedRows],
        together: int = 1,
        total: int | None = None,
    ) -> None:
        self._spec = spec
        self._rows = rows
        self._together = together
        self._total = total

    @functools.cached_property
    def _line(self) -> _Line:
        weights, sizes = self._rows()
        groups = np.broadcast_to(sizes, weights.shape) // self._together
        first_groups = offsets_of(groups)
        lengths = weights / weights.max() * groups
        drawn = np.flatnonzero(lengths)
        return _Line(
            starts=np.concatenate([[0], np.cumsum(lengths[drawn])]),
            first_groups=first_groups[drawn],
            groups=groups[drawn],
            parts=self._total // self._together if self._total else int(first_groups[-1]),
        )

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        count = self._line.parts
        places, within = np.divmod(positions, self._together)
        bits = self._spec.bits(Stream.ORDER, epoch)
        parts = permute(places % count, count, bits)
        groups = self._groups_at((parts + unit(mix(bits, parts))) / count)
        return np.asarray(groups * self._together + within)

    def stand_ins(self, indices: np.ndarray, bits: np.ndarray) -> np.ndarray:
        groups = self._groups_at(unit(bits))
        return np.asarray(groups * self._together + below(mix(bits), self._together))

    def _groups_at(self, shares: np.ndarray) -> np.ndarray:
        """The groups that lie these shares of the way along the line."""
        line = self._line
        points = shares * line.starts[-1]
        rows = np.minimum(np.searchsorted(line.starts, points, "right"), len(line.groups)) - 1
        along = (points - line.starts[rows]) / (line.starts[rows + 1] - line.starts[rows])
        within = np.minimum(along * line.groups[rows], line.groups[rows] - 1).astype(np.int64)
        return np.asarray(line.first_groups[rows] + within)
