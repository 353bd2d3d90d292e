"""The videos or episodes that a store has seen: the number and the split that each keeps.

A sample is recognised by its content first, and by its name only where the content is new. All of
that is kept as 64-bit hashes, in which 0 stands for none.

The ratios place a sample by its *lot*, which is the hash of its name or its group on the day that
it came. It keeps that lot, so a new name moves nothing and a new ratio moves only what it must.

Packets say which sample a file is. Only a checksum of all bytes lets a file take over another's
index, since a container also holds times and rotation.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError, StoreError
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes, Manifest
from raydata.records.splits import NO_SPLIT, TEST, TRAIN, VAL, Splits

#: The column of a catalog that has the lasting numbers.
SAMPLE_ID = "sample_id"
_NEW = -1


def lasting_numbers(catalog: pa.Table, split: str, sizes: Mapping[str, int]) -> np.ndarray:
    """Of a split's catalog. A release stored none, and there they follow the stored order."""
    if SAMPLE_ID in catalog.column_names:
        numbers: np.ndarray = catalog[SAMPLE_ID].to_numpy()
        return numbers
    first = sum(sizes.get(earlier, 0) for earlier in SPLITS[: SPLITS.index(split)])
    return np.arange(first, first + len(catalog), dtype=np.int64)


@contextlib.contextmanager
def released_shards(uri: str) -> Iterator[None]:
    """For reading what a release stored, which has no second copy."""
    try:
        yield
    except StoreError as error:
        raise StoreError(
            f"{uri} cannot keep its numbers and splits, since a shard that tells them is damaged "
            "or missing (`raydata verify` names it). Put that file back from a backup, or ingest "
            "with `--fresh` to choose them anew."
        ) from error


class Traits(NamedTuple):
    """What a sample is known by."""

    #: The name of its file or episode, and that name together with its segment.
    source: int
    name: int
    #: What its copies share, and which part of that it is.
    content: int
    part: int
    #: Whatever else makes it count as changed, such as its label.
    details: int
    #: Samples with the same stay together.
    group: int = 0
    #: Hashes of pieces of its content, of which some may outlast a change of the rest.
    clues: Sequence[int] = ()


class SplitRule(NamedTuple):
    """The options by which lots are drawn."""

    val_ratio: float = 0
    test_ratio: float = 0
    split_seed: int = 0
    group_pattern: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        return cls(**{key: options[key] for key in cls._fields if key in options})  # type: ignore[arg-type]

    @property
    def splits(self) -> Splits:
        return Splits(val=self.val_ratio, test=self.test_ratio, seed=self.split_seed)


class StoredRoster(TypedDict):
    samples: Shard
    kin: Shard
    rule: dict[str, object]


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(kw_only=True)
class _RosterColumns:
    """Columns with a value for each sample. The first six are its latest `Traits`."""

    source: np.ndarray
    name: np.ndarray
    content: np.ndarray
    part: np.ndarray
    details: np.ndarray
    group: np.ndarray
    #: The content that the store first saw it with.
    origin: np.ndarray
    lot: np.ndarray
    #: The pattern that gave its `group`.
    pattern: np.ndarray
    #: NO_SPLIT while it is gone.
    split: np.ndarray

    @classmethod
    def of(cls, traits: Sequence[Traits]) -> Self:
        columns = {column.name: np.zeros(len(traits), np.uint64) for column in fields(cls)}
        for place, name in enumerate(Traits._fields[:-1]):
            columns[name] = np.array([sample[place] for sample in traits], np.uint64)
        columns["origin"] = columns["content"].copy()
        columns["split"] = np.full(len(traits), NO_SPLIT, np.int8)
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.name)

    def padded(self, count: int) -> Self:
        """A copy with room for so many more."""
        return type(self)(
            **{name: np.pad(values, (0, count)) for name, values in vars(self).items()}
        )


@dataclass(frozen=True)
class _Kin:
    """The `origin` that each content or clue has been seen with, in the order of the hashes."""

    hashes: np.ndarray = field(default_factory=_no_hashes)
    origins: np.ndarray = field(default_factory=_no_hashes)

    def plus(self, hashes: np.ndarray, origins: np.ndarray) -> "_Kin":
        hashes = np.concatenate([self.hashes, hashes])
        origins = np.concatenate([self.origins, origins])
        order = np.lexsort((origins, hashes))
        hashes = hashes[order]
        origins = origins[order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (hashes[1:] != hashes[:-1]) | (origins[1:] != origins[:-1])
        return _Kin(hashes[is_first], origins[is_first])

    def only_origin(self, hashes: np.ndarray) -> np.ndarray:
        """0 for a hash that has none, or several."""
        starts = self.hashes.searchsorted(hashes)
        is_single = self.hashes.searchsorted(hashes, "right") == starts + 1
        origins = np.zeros(len(hashes), np.uint64)
        origins[is_single] = self.origins[starts[is_single]]
        return origins


@dataclass(frozen=True)
class Roster:
    """Every sample that a store has had. Its place here is its number."""

    samples: _RosterColumns = field(default_factory=lambda: _RosterColumns.of([]))
    kin: _Kin = field(default_factory=_Kin)
    rule: SplitRule = field(default_factory=SplitRule)

    @classmethod
    def read(cls, shards: Shards, stored: StoredRoster) -> "Roster":
        return cls(
            samples=_RosterColumns(**shards.arrays(stored["samples"])),
            kin=_Kin(**shards.arrays(stored["kin"])),
            rule=SplitRule.of(stored["rule"]),
        )

    def write(self, shards: Shards) -> StoredRoster:
        return StoredRoster(
            samples=shards.put_arrays(**vars(self.samples)),
            kin=shards.put_arrays(**vars(self.kin)),
            rule=self.rule._asdict(),
        )

    @classmethod
    def of_release(cls, manifest: Manifest, by_split: Mapping[str, Sequence[Traits]]) -> "Roster":
        """Of a store that kept no memory, from the traits of its samples in their stored order."""
        rule = SplitRule.of(manifest["config"])
        traits = [sample for split in SPLITS for sample in by_split.get(split, ())]
        sizes = [len(by_split.get(split, ())) for split in SPLITS]
        codes = np.repeat(np.arange(len(SPLITS), dtype=np.int8), sizes)
        roll_call = RollCall(cls(), traits, rule)
        if rule.splits.has_ratios:
            drawn = [TRAIN, *[VAL] * bool(rule.val_ratio), *[TEST] * bool(rule.test_ratio)]
            roll_call.infer_lots(np.flatnonzero(np.isin(codes, drawn)), codes)
        return roll_call.enrol(codes, "samples").roster


class Enrolment(NamedTuple):
    roster: Roster
    #: The lasting number of each of today's samples, or -1 for one that is left out.
    numbers: np.ndarray
    changes: Changes


class RollCall:
    """Finds today's samples in a roster, divides them by the ratios, and gives the next roster."""

    def __init__(self, roster: Roster, traits: Sequence[Traits], rule: SplitRule) -> None:
        self._roster = roster
        self._rule = rule
        self._known = roster.samples.padded(0)
        self._today = _RosterColumns.of(traits)
        self._today.pattern[:] = hash_text(rule.group_pattern or "")
        self._clues = np.array([clue for sample in traits for clue in sample.clues], np.uint64)
        counts = [len(sample.clues) for sample in traits]
        self._clue_owners = np.repeat(np.arange(len(traits)), np.array(counts, np.int64))
        self._numbers = np.full(len(traits), _NEW, np.int64)
        self._is_claimed = np.zeros(len(self._known), bool)
        self._recognise()
        if not rule.splits.has_ratios:  # for the day that the ratios come back
            self._carry_over("group", "pattern", "lot")

    def _recognise(self) -> None:
        today = self._today
        origins = self._origins_by_content()
        today.origin = np.where(origins, origins, today.content)
        is_familiar = origins != 0
        self._pair(is_familiar, "content", "part", "name", "details")
        self._pair(is_familiar, "content", "part", "name")
        self._pair(is_familiar, "content", "part", "details")
        self._pair(is_familiar, "content", "part")
        self._pair(is_familiar, "origin", "part", "name")
        self._pair(is_familiar, "origin", "part")
        self._pair(is_familiar, "origin", "name")
        self._pair(~is_familiar, "name", "details")
        self._pair(~is_familiar, "name")
        rewritten = np.flatnonzero(~is_familiar & (self._numbers != _NEW))
        earlier = self._known.origin[self._numbers[rewritten]]
        today.origin = _look_up(today.content, today.content[rewritten], earlier, today.origin)

    def _origins_by_content(self) -> np.ndarray:
        """0 for content that is new. A clue counts if no other content has it, then or now."""
        contents = self._today.content
        kin = self._roster.kin
        origins = kin.only_origin(contents)
        owners = contents[self._clue_owners]
        is_telling = _Kin().plus(self._clues, owners).only_origin(self._clues) != 0
        hinted = np.where(is_telling, kin.only_origin(self._clues), 0)
        hints = _Kin().plus(owners[hinted != 0], hinted[hinted != 0])
        return np.where(origins, origins, hints.only_origin(contents))

    def _pair(self, is_eligible: np.ndarray, *columns: str) -> None:
        """Gives samples without a number that of an unclaimed one which agrees in these columns.

        Equal ones are paired in their order, and those of the last version go first.
        """
        places = np.flatnonzero(is_eligible & (self._numbers == _NEW))
        numbers = np.flatnonzero(~self._is_claimed)
        if not len(places) or not len(numbers):
            return
        numbers = numbers[np.argsort(self._known.split[numbers] == NO_SPLIT, kind="stable")]
        _, in_today, in_known = np.intersect1d(
            _distinct_keys(self._today, places, columns),
            _distinct_keys(self._known, numbers, columns),
            assume_unique=True,
            return_indices=True,
        )
        self._numbers[places[in_today]] = numbers[in_known]
        self._is_claimed[numbers[in_known]] = True

    def _carry_over(self, *columns: str) -> None:
        places = np.flatnonzero(self._numbers != _NEW)
        for column in columns:
            remembered = getattr(self._known, column)[self._numbers[places]]
            getattr(self._today, column)[places] = remembered

    def divide(self, pool: np.ndarray, describe: Callable[[int], str]) -> np.ndarray:
        """The code of each sample that the ratios divide. Groups and copies stay together.

        Args:
            pool: their places. Of new samples that stay together, the first here draws for all.
            describe: names the sample at a place, for an error.
        """
        today = self._today
        known = self._known
        absent = np.flatnonzero(~self._is_claimed & (known.lot != 0))
        numbers = np.concatenate([self._numbers[pool], absent])
        lots = np.concatenate([self._remembered_lots(pool), known.lot[absent]])
        # A lot of long standing goes before a younger one, and that before a new draw.
        ranks = np.where(lots, numbers, len(known) + np.arange(len(lots)))
        order = np.argsort(ranks, kind="stable")
        ties = [
            np.concatenate([today.origin[pool], known.origin[absent]]),
            np.concatenate([today.content[pool], known.content[absent]]),
            np.concatenate([today.group[pool], known.group[absent]]),
        ]
        # Without a group, new samples that have one name stay together.
        names = np.concatenate([today.source[pool], known.source[absent]])
        ties[-1] = np.where(ties[-1], ties[-1], np.where(lots, ties[0], names))
        leaders = np.empty(len(lots), np.int64)
        leaders[order] = Splits.together(order, *(tie[order] for tie in ties))
        if self._rule.group_pattern == self._roster.rule.group_pattern:
            self._refuse_moves(lots, leaders, pool, describe)
        newcomers = np.flatnonzero(lots == 0)
        lots[newcomers] = self._new_lots(pool[newcomers])
        today.lot[pool], known.lot[absent] = np.split(lots[leaders], [len(pool)])
        return self._rule.splits.by_hash(today.lot[pool])

    def _remembered_lots(self, places: np.ndarray) -> np.ndarray:
        """0 for a new sample, and for one that another `group_pattern` puts in another group."""
        lots = np.zeros(len(places), np.uint64)
        is_known = self._numbers[places] != _NEW
        places = places[is_known]
        numbers = self._numbers[places]
        same_pattern = self._today.pattern[places] == self._known.pattern[numbers]
        same_group = self._today.group[places] == self._known.group[numbers]
        lots[is_known] = np.where(same_pattern | same_group, self._known.lot[numbers], 0)
        return lots

    def _new_lots(self, places: np.ndarray) -> np.ndarray:
        today = self._today
        known = self._known
        draws = _draws(today)[places]
        # Files that take turns under one name would otherwise all land in one split.
        is_taken = np.isin(draws, known.lot) & (self._numbers[places] == _NEW)
        lots = np.where(is_taken, mix(draws, len(known)), draws)
        # A file that was written anew and cut into other segments is still that file.
        replaced = ~self._is_claimed & (known.lot != 0) & (known.group == 0)
        inherited = _look_up(
            today.source[places], known.source[replaced], known.lot[replaced], lots
        )
        is_rewritten = (today.group[places] == 0) & (self._numbers[places] == _NEW)
        return np.where(is_rewritten, inherited, lots)

    def _refuse_moves(
        self,
        lots: np.ndarray,
        leaders: np.ndarray,
        pool: np.ndarray,
        describe: Callable[[int], str],
    ) -> None:
        """Judged by the last version's ratios, so that a change of those hides nothing."""
        codes = self._roster.rule.splits.by_hash(lots)
        apart = np.flatnonzero((lots != 0) & (codes != codes[leaders]))
        if not len(apart):
            return
        first, second = (
            f"{describe(pool[member]) if member < len(pool) else 'one that is gone'} has been in "
            f"{SPLITS[codes[member]]}"
            for member in (leaders[apart[0]], apart[0])
        )
        linked = np.flatnonzero((leaders == leaders[apart[0]]) & (lots == 0))
        link = f", through {describe(pool[linked[0]])}" if len(linked) else ""
        raise InputError(
            f"The store cannot keep its splits: {first}, and {second}, but a group or a copy now "
            f"joins them{link}. Undo that, or ingest with `--fresh` to divide all anew, after "
            "which earlier models may have been trained on what is held out."
        )

    def expected_codes(self, sources: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Where samples would be that cannot be read today. This follows `divide`."""
        draws = np.where(groups, groups, sources)
        lots = draws
        for samples in (self._known, self._today):
            has_lot = samples.lot != 0
            lots = _look_up(draws, _draws(samples)[has_lot], samples.lot[has_lot], lots)
        return self._rule.splits.by_hash(lots)

    def infer_lots(self, pool: np.ndarray, codes: np.ndarray) -> None:
        """Gives these samples lots that put them where they are, if they can their own draws."""
        lots = self._today.lot
        lots[pool] = _draws(self._today)[pool]
        while len(pool := pool[self._rule.splits.by_hash(lots[pool]) != codes[pool]]):
            lots[pool] = mix(lots[pool])

    def enrol(self, codes: np.ndarray, unit: str) -> Enrolment:
        """`codes` has each sample's split, or NO_SPLIT if it is left out after all."""
        today = self._today
        known = self._known
        today.split = codes
        kept = np.flatnonzero(codes != NO_SPLIT)
        numbers = np.where(codes != NO_SPLIT, self._numbers, _NEW)
        newcomers = kept[numbers[kept] == _NEW]
        newcomers = newcomers[np.argsort(codes[newcomers], kind="stable")]
        numbers[newcomers] = len(known) + np.arange(len(newcomers))
        samples = known.padded(len(newcomers))
        samples.split[:] = NO_SPLIT
        for name, values in vars(samples).items():
            values[numbers[kept]] = getattr(today, name)[kept]
        is_clue_kept = codes[self._clue_owners] != NO_SPLIT
        kin = self._roster.kin.plus(
            np.concatenate([today.content[kept], self._clues[is_clue_kept]]),
            today.origin[np.concatenate([kept, self._clue_owners[is_clue_kept]])],
        )
        return Enrolment(Roster(samples, kin, self._rule), numbers, _changes(known, samples, unit))


def _changes(before: _RosterColumns, after: _RosterColumns, unit: str) -> Changes:
    was_there = before.split != NO_SPLIT
    is_there = after.split != NO_SPLIT
    stayed = np.flatnonzero(was_there & is_there[: len(before)])

    def differs(column: str) -> np.ndarray:
        return np.asarray(getattr(before, column)[stayed] != getattr(after, column)[stayed])

    return Changes(
        unit=unit,
        added=int(is_there.sum()) - len(stayed),
        removed=int(was_there.sum()) - len(stayed),
        changed=int((differs("content") | differs("part") | differs("details")).sum()),
        moved=int(differs("split").sum()),
    )


def _draws(samples: _RosterColumns) -> np.ndarray:
    return np.where(samples.group, samples.group, samples.source)


def _distinct_keys(
    samples: _RosterColumns, places: np.ndarray, columns: Sequence[str]
) -> np.ndarray:
    """A hash of each one's values in these columns, and of how many before it have the same."""
    keys = mix(*(getattr(samples, column)[places] for column in columns))
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return mix(keys, ranks)


def _look_up(
    wanted: np.ndarray, keys: np.ndarray, values: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """The value at the first of `keys` that equals each of `wanted`, or else its default."""
    if not len(keys):
        return defaults
    distinct, firsts = np.unique(keys, return_index=True)
    places = distinct.searchsorted(wanted).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == wanted, values[firsts[places]], defaults)
