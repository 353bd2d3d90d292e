"""The order of a pass during which samples are added and removed.

No order is ever built. A change holds the positions of what it added and removed, and finds the
rest through the order before it. Samples are known by keys, which last over versions.
"""

import functools
from collections.abc import Iterable

import numpy as np

from raydata.core.arrays import offsets_of, ranges
from raydata.core.order.hashing import mix, permute, unpermute

#: A sample's key is this times the id of its video or episode, plus its place within that.
KEY_STRIDE = 10**9
#: The position of a sample that came before the latest change.
_GIVEN = -1
#: Ids are looked up in a table, if that is at most so many times as long as their list.
_MAX_SPARSITY = 8


class Inventory:
    """The videos or episodes of a split in their stored order, and the samples of each."""

    def __init__(self, ids: np.ndarray, sizes: np.ndarray | int, together: int = 1) -> None:
        self.ids = ids
        self.sizes = np.broadcast_to(sizes, ids.shape)
        #: So many consecutive samples stay side by side in a shuffle.
        self.together = together
        self.total = int(self.sizes.sum())

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return offsets_of(self.sizes)

    @functools.cached_property
    def _row_by_id(self) -> np.ndarray:
        """Its last entry stands for all higher ids."""
        rows = np.full(self.ids.max(initial=0) + 2, -1, np.int32)
        rows[self.ids] = np.arange(len(self.ids), dtype=np.int32)
        return rows

    @functools.cached_property
    def _is_dense(self) -> bool:
        return bool(self.ids.max(initial=0) <= _MAX_SPARSITY * len(self.ids))

    @functools.cached_property
    def _by_id(self) -> np.ndarray:
        return np.argsort(self.ids)

    def _rows_of_ids(self, ids: np.ndarray) -> np.ndarray:
        """-1 for an id that is not here."""
        if self._is_dense:
            return np.asarray(self._row_by_id.take(ids, mode="clip"))
        rows = self._by_id.take(np.searchsorted(self.ids, ids, sorter=self._by_id), mode="clip")
        return np.where(self.ids[rows] == ids, rows, -1)

    def _rows_of_samples(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, indices, "right") - 1

    def keys(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows_of_samples(indices)
        return np.asarray(self.ids[rows] * KEY_STRIDE + (indices - self._starts[rows]))

    def indices(self, keys: np.ndarray) -> np.ndarray:
        """Of samples that are here."""
        ids, within = np.divmod(keys, KEY_STRIDE)
        return np.asarray(self._starts[self._rows_of_ids(ids)] + within)

    def holding(self, indices: np.ndarray) -> "Inventory":
        """Only the videos or episodes that have some of these samples."""
        rows = np.unique(self._rows_of_samples(indices))
        return Inventory(self.ids[rows], self.sizes[rows], self.together)

    def keys_not_in(self, other: "Inventory") -> np.ndarray:
        if not len(other.ids):
            return self.keys(np.arange(self.total))
        other_rows = other._rows_of_ids(self.ids)
        shared = other.sizes[other_rows]
        shared[other_rows < 0] = 0
        rows = np.flatnonzero(shared < self.sizes)
        return ranges(self.ids[rows] * KEY_STRIDE + shared[rows], self.sizes[rows] - shared[rows])


class _ShuffledPass:
    """The order of a pass that no change has reached."""

    def __init__(self, inventory: Inventory, bits: np.ndarray | None) -> None:
        self._inventory = inventory
        self._bits = bits
        self._groups = inventory.total // inventory.together
        self.total = inventory.total
        self.gone = np.zeros(0, np.int64)

    def keys(self, positions: np.ndarray) -> np.ndarray:
        groups, within = np.divmod(positions, self._inventory.together)
        if self._bits is not None:
            groups = permute(groups, self._groups, self._bits)
        return self._inventory.keys(groups * self._inventory.together + within)

    def positions(self, keys: np.ndarray) -> np.ndarray:
        groups, within = np.divmod(self._inventory.indices(keys), self._inventory.together)
        if self._bits is not None:
            groups = unpermute(groups, self._groups, self._bits)
        return np.asarray(groups * self._inventory.together + within)


class _Remainder:
    """A pass from the position `start` on, where its samples changed from `old` to `new`."""

    def __init__(
        self,
        before: "_ShuffledPass | _Remainder",
        start: int,
        old: Inventory,
        new: Inventory,
        bits: np.ndarray | None,
    ) -> None:
        self._before = before
        self._start = start
        removed = old.keys_not_in(new)
        removed_at = before.positions(removed)
        #: Where the removed samples would have come, and how many kept ones come before each.
        self._holes = np.sort(removed_at[removed_at >= start])
        self._kept_before_holes = self._holes - start - np.arange(len(self._holes))
        kept = before.total - start - len(self._holes)

        arrived = new.keys_not_in(old)
        #: Samples that were given in this pass, then removed, and are now back.
        self._returned = np.intersect1d(arrived, before.gone)
        #: Samples that were given in this pass, and are now removed.
        self.gone: np.ndarray = np.append(
            np.setdiff1d(before.gone, arrived), removed[removed_at < start]
        )
        added = arrived[~np.isin(arrived, self._returned)]
        groups = added - added % KEY_STRIDE % new.together
        if bits is not None:
            order = np.argsort(mix(bits, start, groups), kind="stable")
            added = added[order]
            groups = groups[order]
        self._added = added
        self._kept_before_added = self._spread(groups, kept, new.together)
        self._added_at = start + self._kept_before_added + np.arange(len(added))
        self.total: int = start + kept + len(added)

    def _spread(self, groups: np.ndarray, kept: int, together: int) -> np.ndarray:
        """How many kept samples come before each added one. No group of either is parted."""
        if not (kept and len(groups)):
            return np.zeros(len(groups), np.int64)
        first_kept = int(self._kept_keys(np.zeros(1, np.int64))[0])
        under_way = -(first_kept % KEY_STRIDE) % together
        numbers = np.cumsum(np.diff(groups, prepend=groups[0]) != 0)
        kept_groups = max(kept - under_way, 0) / together
        before = np.rint((numbers + 0.5) * kept_groups / (numbers[-1] + 1)).astype(np.int64)
        return np.asarray(np.minimum(under_way + before * together, kept))

    def _kept_keys(self, ranks: np.ndarray) -> np.ndarray:
        holes = np.searchsorted(self._kept_before_holes, ranks, "right")
        return self._before.keys(self._start + ranks + holes)

    def keys(self, positions: np.ndarray) -> np.ndarray:
        earlier = np.searchsorted(self._added_at, positions)
        is_added = np.searchsorted(self._added_at, positions, "right") > earlier
        keys = np.empty(len(positions), np.int64)
        keys[is_added] = self._added[earlier[is_added]]
        keys[~is_added] = self._kept_keys((positions - self._start - earlier)[~is_added])
        return keys

    def positions(self, keys: np.ndarray) -> np.ndarray:
        """Of distinct samples that the pass has now."""
        positions = np.full(len(keys), _GIVEN)
        _, asked, added = np.intersect1d(keys, self._added, assume_unique=True, return_indices=True)
        positions[asked] = self._added_at[added]
        kept = np.flatnonzero((positions == _GIVEN) & ~np.isin(keys, self._returned))
        earlier = self._before.positions(keys[kept])
        ranks = earlier - self._start - np.searchsorted(self._holes, earlier)
        now = self._start + ranks + np.searchsorted(self._kept_before_added, ranks, "right")
        positions[kept] = np.where(earlier >= self._start, now, _GIVEN)
        return positions


class ChangedPass:
    """What is left of a pass after its last change.

    That is each sample which the pass has not yet given, once. The old ones keep their order, and
    the new ones are spread evenly among them.

    Args:
        first: the samples that the pass began with.
        bits: the key of their shuffle, or None if they came in their stored order.
        changes: for each, in order, its position and the samples from there on.
    """

    def __init__(
        self, first: Inventory, bits: np.ndarray | None, changes: Iterable[tuple[int, Inventory]]
    ) -> None:
        self._order: _ShuffledPass | _Remainder = _ShuffledPass(first, bits)
        self._inventory = first
        for position, inventory in changes:
            self._order = _Remainder(self._order, position, self._inventory, inventory, bits)
            self._inventory = inventory
        #: The length of the whole pass, with what came before the changes.
        self.total = self._order.total

    def keys(self, positions: np.ndarray) -> np.ndarray:
        return self._order.keys(positions)

    def indices(self, positions: np.ndarray) -> np.ndarray:
        """The places of these samples in the last inventory."""
        return self._inventory.indices(self.keys(positions))
