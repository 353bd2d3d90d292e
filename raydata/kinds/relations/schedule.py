"""Which lane each step of an epoch takes, and which of that lane's batches."""

import numpy as np

from raydata.core.arrays import offsets_of
from raydata.core.order.hashing import permute
from raydata.core.order.positions import EpochSpec, Shuffle, Stream


class Schedule:
    def __init__(self, batches: np.ndarray, spec: EpochSpec, even: bool) -> None:
        self._spec = spec
        self._even = even
        self._starts = offsets_of(batches)
        self.steps = int(self._starts[-1])
        # In turns, lanes of 1, 3 and 3 batches make one round of three and then two rounds of two.
        # Each such stretch of rounds belongs to a leading part of the lanes, longest first.
        self._longest = np.argsort(-batches, kind="stable")
        self._rounds = np.unique(np.append(0, batches))
        self._widths = len(batches) - np.searchsorted(np.sort(batches), self._rounds[:-1], "right")
        self._stretches = offsets_of(np.diff(self._rounds) * self._widths)

    def at(self, epoch: int, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._even:
            places = Shuffle(self.steps, self._spec).indices(epoch, steps)
            lanes = np.searchsorted(self._starts, places, "right") - 1
            return lanes, places - self._starts[lanes]
        stretch = np.searchsorted(self._stretches, steps, "right") - 1
        rounds, turns = np.divmod(steps - self._stretches[stretch], self._widths[stretch])
        rounds += self._rounds[stretch]
        if self._spec.shuffle:
            keys = self._spec.bits(Stream.ORDER, epoch, rounds)
            turns = permute(turns, self._widths[stretch], keys)
        return self._longest[turns], rounds
