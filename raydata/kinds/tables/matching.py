"""Which rows of a table are the rows of its last version, whatever became of its columns.

Rows have no names, so they are known by their values in the columns that both versions have.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np

from raydata.core.arrays import distinct
from raydata.core.order.hashing import checksum, hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import Written
from raydata.core.store.shards import Shard, Shards
from raydata.kinds.tables.sample_ids import KeptIds, column_hashes, ids_of_chunk
from raydata.records.split_memory import Pairing, places_in

#: The `split_key` and the time are not stored as columns, but tell rows apart under these names.
KEY = "(split_key)"
TIME = "(time_column)"

#: So many earlier rows are looked for, to tell whether a column was renamed.
_SAMPLED_ROWS = 1 << 14
#: Two sequences that agree in this many changes of value do not agree by chance.
_TELLING_CHANGES = 32
#: Some columns tell rows apart if they leave this share of the distinct rows distinct.
_DISTINCT_SHARE = 0.95
#: A renamed column loses hardly any of the rows that the other columns find.
_FOUND_SHARE = 0.9


class TaskRows(TypedDict):
    """The rows that one task wrote."""

    splits: dict[str, Written]
    #: Arrays with an entry for each row, in the files' order: `codes`, and where they are used,
    #: `units` as in `RowSplitter.split`, and the hashes `KEY` and `TIME`. A release wrote none.
    marks: Shard | None


@dataclass(frozen=True, kw_only=True)
class HashedRows:
    """Rows in their files' order. A column is hashed each time that it is asked for."""

    codes: np.ndarray
    #: The hash that a ratio placed each by, or 0.
    units: np.ndarray
    labels: np.ndarray
    columns: Mapping[str, Callable[[], np.ndarray]]
    sample_ids: Callable[[], np.ndarray]
    #: A release's rows are in order only within each split, and have no `units`.
    has_marks: bool = True

    def __len__(self) -> int:
        return len(self.codes)

    def renamed(self, names: Mapping[str, str]) -> "HashedRows":
        return replace(
            self, columns={names.get(name, name): read for name, read in self.columns.items()}
        )

    def take(self, rows: np.ndarray | slice) -> "HashedRows":
        def column(name: str) -> np.ndarray:
            return np.asarray(self.columns[name]()[rows])

        return replace(
            self,
            codes=self.codes[rows],
            units=self.units[rows],
            labels=self.labels[rows],
            sample_ids=lambda: self.sample_ids()[rows],
            columns={name: functools.partial(column, name) for name in self.columns},
        )

    def is_repeated_by(self, now: "HashedRows") -> bool:
        """Whether those are these rows in order, and in their splits unless a ratio places them."""
        is_free = self.units != 0
        return (
            self.columns.keys() == now.columns.keys()
            and np.array_equal(is_free, now.units != 0)
            and np.array_equal(self.codes[~is_free], now.codes[~is_free])
            and np.array_equal(self.labels, now.labels)
            and all(
                np.array_equal(read(), now.columns[name]()) for name, read in self.columns.items()
            )
        )

    def term(self, name: str) -> np.ndarray:
        """What a column adds to the rows' keys."""
        return mix(np.uint64(hash_text(name)), self.columns[name]())

    def keys(self, names: Iterable[str]) -> np.ndarray:
        total = np.zeros(len(self), np.uint64)
        for name in names:
            total += self.term(name)
        return total


def _joined(arrays: Iterable[np.ndarray], dtype: type = np.uint64) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays])


def read_rows(
    shards: Shards,
    tasks: Sequence[TaskRows],
    names: Iterable[str],
    target: str,
    kept_ids: KeptIds | None = None,
) -> HashedRows:
    """The rows of some tasks, with the stored columns `names`."""
    files: list[Shard] = []
    marks = []
    places = []
    start = 0
    for task in tasks:
        sizes = []
        for split in SPLITS:
            stored = task["splits"][split]["chunks"] if split in task["splits"] else []
            files += [chunk["file"] for chunk in stored]
            sizes.append(sum(chunk["rows"] for chunk in stored))
        by_split = {"codes": np.repeat(np.arange(len(SPLITS), dtype=np.int8), sizes)}
        marks.append(shards.arrays(task["marks"]) if task["marks"] else by_split)
        places.append(start + np.argsort(marks[-1]["codes"], kind="stable"))
        start += sum(sizes)
    order = _joined(places, np.int64)
    chunks = list(map(shards.table, files))

    def sample_ids() -> np.ndarray:
        ids = np.empty(len(order), np.int64)
        by_chunk = (ids_of_chunk(shards, file, target, kept_ids or {}) for file in files)
        ids[order] = _joined(by_chunk, np.int64)
        return ids

    def column(name: str) -> np.ndarray:
        hashes = np.empty(len(order), np.uint64)
        hashes[order] = _joined(column_hashes(chunk, name) for chunk in chunks)
        return hashes

    def mark(name: str) -> np.ndarray:
        return _joined(
            arrays.get(name, np.zeros(len(arrays["codes"]), np.uint64)) for arrays in marks
        )

    columns = {name: functools.partial(column, name) for name in names}
    for name in (KEY, TIME):
        if any(name in arrays for arrays in marks):
            columns[name] = functools.partial(mark, name)
    return HashedRows(
        codes=_joined((arrays["codes"] for arrays in marks), np.int8),
        units=mark("units"),
        labels=column(target),
        columns=columns,
        sample_ids=sample_ids,
        has_marks=all(task["marks"] for task in tasks),
    )


def _among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    return places_in(np.sort(others), keys) >= 0


def _count_distinct(keys: np.ndarray) -> int:
    return len(distinct(keys.copy()))


def _begins_with(now: np.ndarray, before: np.ndarray) -> bool:
    changes = np.count_nonzero(before[1:] != before[:-1])
    return bool(changes >= _TELLING_CHANGES and np.array_equal(now[: len(before)], before))


def find_renames(before: HashedRows, now: HashedRows) -> dict[str, str]:
    """Today's name for each column that is gone, if a new one has its values in the same rows."""
    gone = [name for name in before.columns if name not in now.columns and name not in (KEY, TIME)]
    new = [name for name in now.columns if name not in before.columns and name not in (KEY, TIME)]
    if not (gone and new and len(before) and len(now)):
        return {}
    shared = [name for name in before.columns if name in now.columns]
    earlier = before.keys(shared)
    keys = now.keys(shared)
    unchanged = {checksum(now.columns[name]()[: len(before)].data): name for name in reversed(new)}
    renames = {}
    for name in gone:
        if candidate := unchanged.pop(checksum(before.columns[name]().data), None):
            renames[name] = candidate
    if len(renames) == len(gone) or _begins_with(keys + now.labels, earlier + before.labels):
        return renames
    return _search_renames(before, now, gone, new, earlier, keys)


def _search_renames(
    before: HashedRows,
    now: HashedRows,
    gone: list[str],
    new: list[str],
    earlier: np.ndarray,
    keys: np.ndarray,
) -> dict[str, str]:
    """For rows in another order. Each column that is paired narrows down where a row may be."""
    sample = np.arange(0, len(before), len(before) // _SAMPLED_ROWS + 1)
    earlier = earlier[sample]
    values = {name: before.columns[name]()[sample] for name in gone}
    rows = np.arange(len(now))
    narrowed: dict[str, np.ndarray] = {}
    renames: dict[str, str] = {}
    for name in sorted(gone, key=lambda name: -_count_distinct(values[name])):
        is_near = _among(keys, earlier)
        rows = rows[is_near]
        keys = keys[is_near]
        narrowed = {candidate: hashes[is_near] for candidate, hashes in narrowed.items()}
        needed = _FOUND_SHARE * _count_paired(earlier, keys)
        wanted = mix(earlier, values[name])
        if _count_distinct(wanted) > 2 * _count_distinct(earlier) + _TELLING_CHANGES:
            needed /= 2  # the others found removed rows too, by chance
        best = 0
        best_keys = keys
        nearest_first = sorted(new, key=lambda other: abs(new.index(other) - gone.index(name)))
        for candidate in [other for other in nearest_first if other not in renames.values()]:
            hashes = (
                narrowed[candidate] if candidate in narrowed else now.columns[candidate]()[rows]
            )
            if len(rows) <= 4 * _SAMPLED_ROWS:
                narrowed[candidate] = hashes
            offered = mix(keys, hashes)
            paired = _count_paired(wanted, offered)
            if paired > best and paired >= needed:
                best = paired
                best_keys = offered
                renames[name] = candidate
            if best >= needed / _FOUND_SHARE and len(gone) > _TELLING_CHANGES:
                break  # in a wide table, trying every pair of columns would take too long
        if best:
            earlier = wanted
            keys = best_keys
    return renames


def _count_paired(before: np.ndarray, now: np.ndarray) -> int:
    pairing = Pairing(len(before), len(now))
    pairing.match(before, now)
    return len(before) - len(pairing.lost)


class RowMatcher:
    """Pairs today's rows with some earlier ones, whose columns have today's names.

    Args:
        groups: the columns that say which group a row is in. A row in which only such a column has
            changed has joined another group, and is a new row.
    """

    def __init__(self, before: HashedRows, now: HashedRows, groups: Iterable[str]) -> None:
        self.before = before
        self._now = now
        self._groups = set(groups)
        self.shared = [name for name in before.columns if name in now.columns]
        self._earlier_keys = before.keys(self.shared)
        self._keys = now.keys(self.shared)
        self.pairing = Pairing(len(before), len(now))

    @property
    def lost(self) -> HashedRows:
        return self.before.take(self.pairing.lost)

    def match_equal(self) -> None:
        """Rows that are equal but for their label. Of several, those with the same go first."""
        if not self.shared:
            return
        before = self.before
        now = self._now
        # Equal rows may be in several given splits, and there their order says nothing.
        earlier_given = (before.units == 0) * (before.codes.astype(np.uint64) + 1)
        now_given = ((now.units == 0) | (not before.has_marks)) * (now.codes.astype(np.uint64) + 1)
        self.pairing.match(
            self._earlier_keys + before.labels + earlier_given, self._keys + now.labels + now_given
        )
        self._match(self._earlier_keys, self._keys)

    def match_corrected(self, *, may_regroup: bool) -> None:
        """Rows that differ in one column, or only in columns whose values are nearly all new.

        With `may_regroup` these are all rows, so that the names of all groups may have changed.
        """
        rewritten = []
        for name in self.shared:
            lost = self.pairing.lost
            new = self.pairing.new
            if not (len(lost) and len(new)):
                return
            earlier = self.before.term(name)
            terms = self._now.term(name)
            if _among(earlier[lost], terms[new]).mean() < 0.5:
                rewritten.append(name)
            if name not in self._groups:
                self._match_if_telling(self._earlier_keys - earlier, self._keys - terms)
        is_wholesale = (
            may_regroup and 2 * len(self.pairing.lost) > len(self.before) >= _TELLING_CHANGES
        )
        rewritten = [name for name in rewritten if is_wholesale or name not in self._groups]
        if rewritten:
            earlier = self._earlier_keys - self.before.keys(rewritten)
            self._match_if_telling(earlier, self._keys - self._now.keys(rewritten))

    def match_in_order(self) -> None:
        """The last resort, if most values have changed and the labels stand as they did."""
        is_mostly_lost = 2 * len(self.pairing.lost) > len(self.before)
        if is_mostly_lost and _begins_with(self._now.labels, self.before.labels):
            self.pairing = Pairing(len(self.before), len(self._now))
            self.pairing.join(np.arange(len(self.before)), np.arange(len(self.before)))

    def is_changed(self, rows: np.ndarray) -> np.ndarray:
        """For some of today's rows that have a partner."""
        origins = self.pairing.origins[rows]
        has_other_values = self._earlier_keys[origins] != self._keys[rows]
        return np.asarray(
            has_other_values | (self.before.labels[origins] != self._now.labels[rows])
        )

    def rests_on_order(self, rows: np.ndarray) -> bool:
        """Whether some of these of today's rows equal earlier rows of two splits."""
        keys = self._earlier_keys + self.before.labels
        wanted = keys[self.pairing.origins[rows]]
        found_in = [_among(wanted, keys[self.before.codes == code]) for code in range(len(SPLITS))]
        return bool((np.sum(found_in, axis=0) > 1).any())

    def _match(self, earlier: np.ndarray, keys: np.ndarray) -> None:
        self.pairing.match(earlier + self.before.labels, keys + self._now.labels)
        self.pairing.match(earlier, keys)

    def _match_if_telling(self, earlier: np.ndarray, keys: np.ndarray) -> None:
        """Keys from fewer columns count only if they still tell the rows apart."""
        if (
            len(self.shared) < 2
            or not _among(earlier[self.pairing.lost], keys[self.pairing.new]).any()
        ):
            return
        for fewer, every in ((earlier, self._earlier_keys), (keys, self._keys)):
            if _count_distinct(fewer) < _DISTINCT_SHARE * _count_distinct(every):
                return
        self._match(earlier, keys)
