"""The items that have semantic ids, as a tree of their digits, and a beam search through it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import order_by, pack, ranges, starts_of_runs

#: From rows `[n]` and the digits so far `[n, level]`, to the next digit's log-probabilities
#: `[n, tokens]`.
NextDigit = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Found(NamedTuple):
    """Leaves for some rows: row after row, and the best first."""

    rows: np.ndarray
    leaves: np.ndarray
    log_probabilities: np.ndarray


class Catalog:
    """A *leaf* is a whole semantic id. It stands for several items if their ids collide.

    Args:
        ids: the users' ids of the items.
        tokens: `[items, width]`, their digits as batches have them.
    """

    def __init__(self, ids: pa.Array, tokens: np.ndarray) -> None:
        order = order_by(*tokens.T)
        self.ids = ids.take(order)
        self.tokens = tokens[order]
        self.width = tokens.shape[1]
        starts = np.arange(len(order)) == 0
        #: For each level, the first item of each node, and then the number of items.
        self._items = [np.array([0, len(order)])]
        #: For each level below the root, its nodes as sorted keys of (parent, token).
        self._keys = []
        for column in self.tokens.T:
            parents = np.cumsum(starts) - 1
            starts = starts | starts_of_runs(column)
            self._items.append(np.append(np.flatnonzero(starts), len(order)))
            self._keys.append(pack(parents[starts], column[starts]))
        #: The first item of each leaf, and how many it has.
        self.first_items = self._items[-1][:-1]
        self.sizes = np.diff(self._items[-1])
        self._leaves = [np.searchsorted(self._items[-1], own) for own in self._items]

    def leaves_of(self, tokens: np.ndarray) -> np.ndarray:
        """The leaf of each row of digits, or -1."""
        nodes = np.zeros(len(tokens), np.int64)
        found = np.ones(len(tokens), bool)
        for keys, column in zip(self._keys, tokens.astype(np.int64).T, strict=True):
            wanted = pack(nodes, column)
            nodes = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            found &= keys[nodes] == wanted
        return np.where(found, nodes, -1)

    def ids_of(self, tokens: np.ndarray) -> pa.Array:
        """For each row of digits the first item that has them, or a null."""
        leaves = self.leaves_of(tokens)
        return self.ids.take(pa.array(self.first_items[leaves], mask=leaves < 0))

    def search(self, next_digit: NextDigit, count: int, beam: int, barred: np.ndarray) -> Found:
        """The likeliest leaves for `count` rows, keeping the `beam` best prefixes at each level.

        `barred` has sorted, distinct keys of (row, leaf). A prefix that leads only to those takes
        no place in the beam.
        """
        rows = np.arange(count)
        nodes = np.zeros(count, np.int64)
        totals = np.zeros(count)
        for level, keys in enumerate(self._keys):
            if not len(rows):
                break
            scores = next_digit(rows, self.tokens[self._items[level][nodes], :level])
            low, high = np.searchsorted(keys, [nodes << 32, nodes + 1 << 32])
            parents = np.repeat(np.arange(len(nodes)), high - low)
            nodes = ranges(low, high - low)
            rows = rows[parents]
            totals = totals[parents] + scores[parents, keys[nodes].astype(np.int32)]
            first, stop = self._leaves[level + 1][[nodes, nodes + 1]]
            low, high = np.searchsorted(barred, [pack(rows, first), pack(rows, stop)])
            order = np.lexsort((-totals, rows))
            order = order[(high - low < stop - first)[order]]
            order = order[np.arange(len(order)) - np.searchsorted(rows[order], rows[order]) < beam]
            rows = rows[order]
            nodes = nodes[order]
            totals = totals[order]
        return Found(rows, nodes, totals)
