"""How the rows of a table keep their splits.

An ingest first splits the rows as a new store would. The rows of the tasks that the last version
lacks are then paired with earlier ones, and a task whose rows belong elsewhere is written again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raydata.core.errors import InputError, StoreError
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import Written, count_rows
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.core.store.versions import Changes
from raydata.formats.options import match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.matching import (
    KEY,
    HashedRows,
    RowMatcher,
    TaskRows,
    find_renames,
    read_rows,
)
from raydata.kinds.tables.memory import (
    Agreement,
    EarlierTable,
    GoneRows,
    TableMemory,
    put_gone,
    read_gone,
    stored_columns,
    task_name,
)
from raydata.records import twins
from raydata.records.split_memory import KnownSplits, places_in
from raydata.records.splits import NO_SPLIT, TRAIN
from raydata.records.value_checks import listed

#: Removed rows join the last such batch while that is smaller than this.
_GONE_ROWS = 1 << 20
#: So many rows are looked at to tell copies from rows that are alike by chance.
_SAMPLED_ROWS = 1 << 15
#: Splits are kept while no more than this share of the held-out rows are copies of training rows.
_TOLERATED_COPIES = 0.1
#: Of copies, at least this share have one label.
_AGREEING_COPIES = 0.9


@dataclass(frozen=True, kw_only=True)
class KeptRows:
    """The outcome of comparing today's rows with the last version."""

    #: The marks that each of today's tasks must have.
    marks: list[Shard | None]
    gone: list[GoneRows] = field(default_factory=list)
    #: Today's name for each column that had another.
    renames: dict[str, str] = field(default_factory=dict)
    changes: Changes | None = None
    #: By a task's number, its rows' ids, unless the earlier version's chunks tell them.
    sample_ids: dict[int, np.ndarray] = field(default_factory=dict)


class _Groups(NamedTuple):
    """Rows whose copies, or whose group, today's new rows may be."""

    #: The hashes that a new store would place them by.
    hashes: np.ndarray
    codes: np.ndarray
    units: np.ndarray


class SplitKeeper:
    """Gives today's rows the splits that they had.

    Args:
        tasks: today's rows, split as a new store would split them.
    """

    def __init__(
        self,
        config: TableConfig,
        earlier: EarlierTable,
        agreement: Agreement,
        tasks: Sequence[TaskRows],
        run: Ingestion,
    ) -> None:
        self._config = config
        self._earlier = earlier
        self._agreement = agreement
        self._tasks = tasks
        self._run = run
        self._shards = run.shards
        memory = earlier.memory
        self._gone = memory["gone"] if memory and agreement == "same" else []
        #: The marks of those of today's tasks whose rows need no pairing.
        self._settled: dict[int, Shard] = {}
        #: The earlier tasks that are left, and how many rows of the first are accounted for.
        self._unsettled = earlier.tasks()
        self._skipped = 0
        self._sample_ids: dict[int, np.ndarray] = {}
        if memory and agreement == "same":
            self._settle_same_tasks(memory)
        self._is_by_hash = config.split == "hash" and config.splits.has_ratios

    def keep(self, splits: Mapping[str, Written], row_numbers: Collection[str]) -> KeptRows:
        """`splits` are those of all tasks, and `row_numbers` the columns that only count rows."""
        target = self._config.target
        names = stored_columns(splits, target, row_numbers)
        earlier_target = self._earlier.config.target
        earlier_names = stored_columns(self._earlier.content["splits"], earlier_target, row_numbers)
        try:
            if self._earlier.memory and self._agreement == "same" and {*names} == {*earlier_names}:
                self._settle_leading_rows(names, has_row_numbers=bool(row_numbers))
            before = self._read_earlier(self._unsettled, earlier_names)
        except StoreError as error:
            return self._without_earlier_rows(error)
        before = before.take(slice(self._skipped, None))
        marks = self._marks()
        numbers = [number for number in range(len(self._tasks)) if number not in self._settled]
        now = read_rows(self._shards, [self._tasks[number] for number in numbers], names, target)
        renames = find_renames(before, now)
        matchers = self._match(before.renamed(renames), now, renames)
        codes, units = self._place(matchers, now)
        self._review(matchers[0], now, codes)
        sample_ids = _lasting_ids(matchers, now)
        start = 0
        for number in numbers:
            rows = slice(start, start + len(self._marks_of(number)["codes"]))
            start = rows.stop
            marks[number] = self._put_marks(number, codes[rows], units[rows])
            if sample_ids is not None:
                self._sample_ids[number] = sample_ids[rows]
        return KeptRows(
            marks=marks,
            gone=self._still_gone(matchers, renames),
            renames=renames,
            changes=_count_changes(matchers[0], codes),
            sample_ids=self._sample_ids,
        )

    def _read_earlier(self, tasks: Sequence[TaskRows], names: list[str]) -> HashedRows:
        earlier = self._earlier
        return read_rows(self._shards, tasks, names, earlier.config.target, earlier.sample_ids)

    def _settle_same_tasks(self, memory: TableMemory) -> None:
        """Those of files that have not changed."""
        places = defaultdict[str, list[int]](list)
        for place, task in enumerate(memory["tasks"]):
            places[task["name"]].append(place)
        unsettled = dict(enumerate(self._unsettled))
        for number, rows in enumerate(self._tasks):
            if same := places[task_name(rows)]:
                place = same.pop(0)
                self._settled[number] = memory["tasks"][place]["marks"]
                del unsettled[place]
        self._unsettled = list(unsettled.values())

    def _settle_leading_rows(self, names: list[str], *, has_row_numbers: bool) -> None:
        """A file that has grown is cut into other tasks, but begins with the same rows.

        Those are compared one task at a time, so that its size costs no memory but for kept ids.
        """
        for number, task in enumerate(self._tasks):
            if number in self._settled:
                continue
            now = read_rows(self._shards, [task], names, self._config.target)
            stop = self._skipped + len(now)
            ends = np.cumsum([sum(count_rows(rows["splits"]).values()) for rows in self._unsettled])
            if not len(ends) or stop > ends[-1]:
                return
            tasks = self._unsettled[: np.searchsorted(ends, stop) + 1]
            before = self._read_earlier(tasks, names)
            before = before.take(slice(self._skipped, stop))
            if not before.is_repeated_by(now):
                return
            self._settled[number] = self._put_marks(number, before.codes, before.units)
            if self._earlier.sample_ids or has_row_numbers:
                self._sample_ids[number] = before.sample_ids()
            finished = int(np.searchsorted(ends, stop, "right"))
            self._unsettled = self._unsettled[finished:]
            self._skipped = stop - int(ends[finished - 1]) if finished else stop

    def _marks(self) -> list[Shard | None]:
        return [self._settled.get(number, task["marks"]) for number, task in enumerate(self._tasks)]

    def _marks_of(self, number: int) -> dict[str, np.ndarray]:
        """Those that a new store would give one of today's tasks."""
        marks = self._tasks[number]["marks"]
        assert marks is not None
        return self._shards.arrays(marks)

    def _put_marks(self, number: int, codes: np.ndarray, units: np.ndarray) -> Shard:
        marks = self._marks_of(number) | {"codes": codes}
        if "units" in marks:
            marks["units"] = units
        return self._shards.put_arrays(**marks)

    def _without_earlier_rows(self, error: StoreError) -> KeptRows:
        """Unless a hash placed them, they were needed only to count the changes."""
        if self._agreement == "other" or not self._is_by_hash:
            return KeptRows(marks=self._marks())
        raise StoreError(
            f"{self._shards.root} has lost rows of its last version, and the files no longer "
            "give them, so it cannot keep their splits. Ingest the earlier files once more, "
            "put its shards back from a backup, or split anew with `--fresh`."
        ) from error

    def _match(
        self, before: HashedRows, now: HashedRows, renames: Mapping[str, str]
    ) -> list[RowMatcher]:
        """A matcher for the last version, and then one for each batch of rows that were gone."""
        split_on = [match_column(name, list(now.columns)) for name in self._config.split_on]
        groups = [KEY, *filter(None, split_on)]
        matchers = [RowMatcher(before, now, groups)]
        matchers[0].match_equal()
        is_new = matchers[0].pairing.origins < 0
        for gone in self._gone if is_new.any() else ():
            matchers.append(RowMatcher(read_gone(self._shards, gone).renamed(renames), now, groups))
        for matcher in matchers[1:]:
            matcher.pairing.is_offered = is_new
            matcher.match_equal()
            is_new = is_new & (matcher.pairing.origins < 0)
        for matcher in matchers:
            matcher.pairing.is_offered = is_new
            matcher.match_corrected(may_regroup=matcher is matchers[0] and not self._settled)
            is_new = is_new & (matcher.pairing.origins < 0)
        if self._config.split != "time":
            matchers[0].match_in_order()
        return matchers

    def _place(self, matchers: list[RowMatcher], now: HashedRows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's code and unit."""
        codes = now.codes.copy()
        units = now.units.copy()
        if self._agreement == "other":
            return codes, units
        splits = self._config.splits
        is_free = now.units != 0
        if KEY in now.columns and not matchers[0].before.has_marks:
            is_free &= now.columns[KEY]() == 0  # a key's hash is what it was in every release
        possible = [TRAIN, *map(SPLITS.index, splits.held_out)]
        is_kept = np.zeros(len(now), bool)
        for matcher in reversed(matchers):
            rows = np.flatnonzero(matcher.pairing.origins >= 0)
            earlier = matcher.before.codes[matcher.pairing.origins[rows]]
            if self._config.split == "time":
                codes[rows] = np.minimum(codes[rows], earlier)
                continue
            earlier_units = matcher.before.units[matcher.pairing.origins[rows]]
            earlier_units = np.where(earlier_units == 0, now.units[rows], earlier_units)
            if self._agreement == "resized":  # but train still keeps a row of each class
                is_hashed = splits.by_hash(now.units[rows]) == now.codes[rows]
                earlier = np.where(is_hashed, splits.by_hash(earlier_units), now.codes[rows])
            keeps = is_free[rows] & np.isin(earlier, possible)
            codes[rows[keeps]] = earlier[keeps]
            units[rows[keeps]] = earlier_units[keeps]
            is_kept[rows[keeps]] = True
        kept = _Groups(now.units[is_kept], codes[is_kept], units[is_kept])
        # The rows of one key stay together, also if some of them were paired by chance.
        is_keyed = now.columns[KEY]() != 0 if KEY in now.columns else np.zeros(len(now), bool)
        followers = np.flatnonzero(is_free & (~is_kept | is_keyed))
        for groups in self._groups(kept, matchers) if len(followers) else ():
            order = np.lexsort((groups.codes, groups.hashes))
            places = places_in(groups.hashes[order], now.units[followers])
            leaders = order[places[places >= 0]]
            codes[followers[places >= 0]] = groups.codes[leaders]
            units[followers[places >= 0]] = groups.units[leaders]
            followers = followers[places < 0]
        return codes, units

    def _groups(self, kept: _Groups, matchers: Iterable[RowMatcher]) -> Iterator[_Groups]:
        """Those that a new row joins, the most binding first."""
        for number, file in self._settled.items():
            if file != self._tasks[number]["marks"]:
                marks = self._shards.arrays(file)
                yield _Groups(self._marks_of(number)["units"], marks["codes"], marks["units"])
        yield kept
        for before in (matcher.before for matcher in matchers):
            if KEY in before.columns and self._agreement == "same":
                is_free = before.units != 0
                yield _Groups(
                    before.columns[KEY]()[is_free], before.codes[is_free], before.units[is_free]
                )

    def _review(self, matcher: RowMatcher, now: HashedRows, codes: np.ndarray) -> None:
        """Refuse where the splits cannot be kept, or where keeping them would be a leak."""
        before = matcher.before
        is_free = now.units != 0
        if self._agreement != "same" or not (len(before) and is_free.any()):
            return
        path = self._config.path
        added = [name for name in now.columns if name not in matcher.shared and name != KEY]
        dropped = [name for name in before.columns if name not in matcher.shared]
        rows = np.flatnonzero((matcher.pairing.origins >= 0) & is_free)
        if not (matcher.shared or len(rows)):
            raise InputError(
                f"{path} has none of the store's columns ({listed(dropped)}), so its rows cannot "
                "be recognised and keep their splits. Check the path, or split anew with `--fresh`."
            )
        is_in_order = before.has_marks and (np.diff(matcher.pairing.origins[rows]) > 0).all()
        if added and not is_in_order and matcher.rests_on_order(rows):
            raise InputError(
                f"{path}: rows that differ only in {listed(added)}, which the store lacks, are in "
                "different splits, and the rows' order has changed, so it is not known which was "
                "trained on. Add the columns in one ingest and change the rows in the next, or "
                "split anew with `--fresh`."
            )
        if dropped:
            self._review_copies(now, codes, dropped)

    def _review_copies(self, now: HashedRows, codes: np.ndarray, dropped: list[str]) -> None:
        """Without some columns, held-out rows may turn out to be copies of training rows."""
        rows = np.flatnonzero(now.units)
        trained = KnownSplits.of(now.units[rows], codes[rows]).get(now.units, NO_SPLIT) == TRAIN
        is_twin = trained & (codes != TRAIN)
        if not is_twin.any():
            return
        sample = rows[np.argsort(now.units[rows])[:_SAMPLED_ROWS]]
        values = np.stack([read()[sample] for read in now.columns.values()], axis=1)
        suspects = set(now.units[sample[is_twin[sample]]].tolist())
        copies = suspects - set(twins.without_copies(suspects, now.units[sample], values))
        held_out = now.units[sample[codes[sample] != TRAIN]]
        is_copy = np.isin(held_out, np.array(list(copies), np.uint64))
        problem = (
            f"without {listed(dropped)}, {int(is_twin.sum()):,} held-out rows have the same "
            "features as a training row"
        )
        in_copies = sample[np.isin(now.units[sample], held_out[is_copy])]
        labelled = len(np.unique(now.units[in_copies] + now.labels[in_copies]))
        # Relatives share a fare or an address too, but only copies always share their label.
        labels_agree = len(copies) >= _AGREEING_COPIES * labelled
        if labels_agree and is_copy.sum() > _TOLERATED_COPIES * len(held_out):
            raise InputError(
                f"{self._config.path}: {problem}, and many are copies of it. Keeping their splits "
                "would test a model on what it has seen, so split anew with `--fresh`."
            )
        self._run.warn(f"{problem}; they keep their splits, and `--fresh` would keep them together")

    def _still_gone(self, matchers: list[RowMatcher], renames: Mapping[str, str]) -> list[GoneRows]:
        """Only a ratio could put a row that comes back in another split."""
        if self._agreement != "same" or not self._is_by_hash:
            return []
        gone = []
        for number, rows in enumerate(self._gone, 1):
            if number < len(matchers) and len(matchers[number].pairing.lost) < rows["count"]:
                gone.append(put_gone(self._shards, [matchers[number].lost]))
            else:
                columns = {renames.get(name, name): file for name, file in rows["columns"].items()}
                gone.append(GoneRows(count=rows["count"], marks=rows["marks"], columns=columns))
        gone = [rows for rows in gone if rows["count"]]
        removed = [matchers[0].lost]
        if not len(removed[0]):
            return gone
        is_small = bool(gone) and gone[-1]["count"] < _GONE_ROWS
        if is_small and gone[-1]["columns"].keys() == removed[0].columns.keys():
            removed.insert(0, read_gone(self._shards, gone.pop()))
        return [*gone, put_gone(self._shards, removed)]


def _lasting_ids(matchers: list[RowMatcher], now: HashedRows) -> np.ndarray | None:
    """A row has the id of its partner. None if all rows are new."""
    ids = None
    for matcher in reversed(matchers):
        origins = matcher.pairing.origins
        rows = np.flatnonzero(origins >= 0)
        if len(rows):
            ids = now.sample_ids() if ids is None else ids
            ids[rows] = matcher.before.sample_ids()[origins[rows]]
    return ids


def _count_changes(matcher: RowMatcher, codes: np.ndarray) -> Changes:
    origins = matcher.pairing.origins
    rows = np.flatnonzero(origins >= 0)
    return Changes(
        unit="rows",
        added=len(codes) - len(rows),
        removed=len(matcher.before) - len(rows),
        changed=int(matcher.is_changed(rows).sum()),
        moved=int((matcher.before.codes[origins[rows]] != codes[rows]).sum()),
    )
