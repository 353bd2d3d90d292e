"""Which of a store's numbered nodes or items today's data still has.

Those that are gone keep their numbers. No model has just trained on them, so as negatives or as
candidates they would be easy to beat. Draws are therefore made among the *ranks* of the others.
"""

import functools

import numpy as np

from raydata.core.arrays import pack, unpack
from raydata.core.store.shards import Shard, Shards

_NONE = np.zeros(0, np.int64)


def put_gone(shards: Shards, numbers: np.ndarray) -> Shard:
    return shards.put_arrays(numbers=numbers.astype(np.int64))


def read_gone(shards: Shards, file: Shard | None) -> np.ndarray:
    return shards.arrays(file)["numbers"] if file else _NONE


class Presence:
    """The numbers below `count`, of which those in `gone` are distinct and in order."""

    def __init__(self, count: int, gone: np.ndarray = _NONE) -> None:
        self.count = count
        self.gone = gone
        #: How many are not gone.
        self.size = count - len(gone)

    @functools.cached_property
    def present(self) -> np.ndarray:
        return np.delete(np.arange(self.count), self.gone)

    def has(self, numbers: np.ndarray) -> np.ndarray:
        if not len(self.gone):
            return np.ones(len(numbers), bool)
        places = np.searchsorted(self.gone, numbers)
        return np.asarray(self.gone.take(places, mode="clip") != numbers)

    def ranks(self, numbers: np.ndarray) -> np.ndarray:
        """The places of present numbers among all that are present."""
        return np.asarray(numbers - np.searchsorted(self.gone, numbers))

    def numbers(self, ranks: np.ndarray) -> np.ndarray:
        """The inverse of `ranks`. -1 stays."""
        return np.where(ranks < 0, ranks, self.present[ranks]) if len(self.gone) else ranks

    def ranked_keys(self, keys: np.ndarray) -> np.ndarray:
        """The packed pairs whose destinations are present, with ranks in place of those."""
        if not len(self.gone):
            return keys
        sources, destinations = unpack(keys)
        is_present = self.has(destinations)
        return pack(sources[is_present], self.ranks(destinations[is_present]))

    def ranked_candidates(self, table: np.ndarray) -> np.ndarray:
        """The same for an alias table of present nodes."""
        from raydata.core.negatives import ALIAS, NODE  # which loads the compiler

        if not len(self.gone):
            return table
        ranked = table.copy()
        ranked[:, [NODE, ALIAS]] = self.ranks(table[:, [NODE, ALIAS]])
        return ranked
