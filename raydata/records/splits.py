"""How samples are divided into `train`, `val` and `test`: by a hash, by time, or by name.

A split is given as its *code*, which is its place in `SPLITS`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from pydantic import BeforeValidator

from raydata.core.config.base import Config
from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.hashing import mix, unit
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.formats.columns import TEXT
from raydata.formats.options import bare_name
from raydata.formats.values import DATE_TYPE, parse_dates

if TYPE_CHECKING:
    from raydata.formats.files import DataFile

TRAIN, VAL, TEST = range(len(SPLITS))
NO_SPLIT = -1
#: A column with more distinct values than this names no splits.
MOST_SPLIT_VALUES = 12
#: What a column of split names is usually called, without case and gaps.
_SPLIT_HEADER = re.compile(
    r".*split(name|type)?|(sub|data|eval)?set(name|type)?|partition|fold|usage|traintest"
)
#: A column of flags that puts rows in one split.
_SPLIT_FLAGS = re.compile(r"is(train|val|valid|test)|(train|val|valid|test)mask")
_SET_FLAGS = ("true", "1", "1.0", "yes")
_CLEAR_FLAGS = ("false", "0", "0.0", "no")

#: As seconds, this is after the year 5000.
LARGEST_SECONDS = 1e11
_DAY_SECONDS = 86_400
_SAMPLES = 4096
#: Evenly spaced order statistics of some times, each with the number that it stands for.
TimeSamples = list[tuple[float, int]]


def _to_moment(value: object) -> object:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


#: A number in the unit of the times, or a date.
Moment = Annotated[float | datetime | None, BeforeValidator(_to_moment)]


class SplitKeys(NamedTuple):
    """What a kind's config calls the options. One key for both shares holds all three as a list."""

    val: str = "val_ratio"
    test: str = "test_ratio"
    seed: str | None = "split_seed"


@dataclass(frozen=True, kw_only=True)
class Splits:
    """What a config holds out, whatever it calls its keys. A kind says what is hashed or timed."""

    #: The shares of `val` and `test`.
    val: float = 0
    test: float = 0
    seed: int = 0
    #: In a split by time, when each begins, in place of its share.
    val_start: float | datetime | None = None
    test_start: float | datetime | None = None
    keys: SplitKeys = field(default_factory=SplitKeys)

    @property
    def has_ratios(self) -> bool:
        return bool(self.val or self.test)

    @property
    def has_starts(self) -> bool:
        return self.val_start is not None or self.test_start is not None

    @property
    def held_out(self) -> dict[str, str]:
        """The splits that the config asks for, each with the key that asks."""
        keys = {}
        if self.val:
            keys["val"] = self.keys.val
        if self.test:
            keys["test"] = self.keys.test
        if self.val_start is not None:
            keys["val"] = "val_start"
        if self.test_start is not None:
            keys["test"] = "test_start"
        return keys

    def check_ratios(self) -> None:
        """For a config's validator."""
        if self.val + self.test >= 1:
            raise ValueError(
                f"`{self.keys.val}` and `{self.keys.test}` leave nothing for train; lower them"
            )

    def options_for(self, val: float, test: float) -> dict[str, float | tuple[float, ...]]:
        """The keys and values with which the config would hold out these shares."""
        if self.keys.val != self.keys.test:
            return {self.keys.val: val, self.keys.test: test}
        if val or test:
            return {self.keys.val: (1 - val - test, val, test)}
        return {}

    def by_hash(self, *hashes: ArrayLike) -> np.ndarray:
        """The code of each sample, from the seed and the integers that identify the sample.

        Test takes the bottom of the range and validation the top, so that changing one ratio
        moves nothing into or out of the other split.
        """
        place = unit(mix(self.seed, *hashes))
        conditions = [place < self.test, place >= 1 - self.val]
        return np.select(conditions, [TEST, VAL], TRAIN).astype(np.int8)

    @staticmethod
    def together(codes: np.ndarray, *keys: np.ndarray) -> np.ndarray:
        """The codes, with equal samples in the split of the first of them.

        Each of `keys` has a value for every sample, such as its group or a hash of its bytes.
        Samples are equal if they share one, directly or through others. The rest keep their codes.
        """
        groups = [np.unique(key, return_inverse=True)[1] for key in keys]
        first = np.arange(len(codes))
        while True:
            before = first
            for group in groups:
                lowest = np.full(len(codes), len(codes))
                np.minimum.at(lowest, group, first)
                first = lowest[group]
            first = first[first]
            if np.array_equal(first, before):
                return np.asarray(codes[first])

    @staticmethod
    def first_apart(codes: np.ndarray, key: np.ndarray) -> tuple[int, int] | None:
        """The places of two samples that have the same key and lie in different splits, if any."""
        _, firsts, groups = np.unique(key, return_index=True, return_inverse=True)
        apart = np.flatnonzero(codes != codes[firsts[groups]])
        return (int(firsts[groups[apart[0]]]), int(apart[0])) if len(apart) else None

    def by_order(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """The places of each split's samples, oldest first. Shares are exact, so ties are cut."""
        order = np.argsort(times, kind="stable")
        fractions = (1 - self.val - self.test, 1 - self.test)
        cuts = [int(round(fraction, 12) * len(times)) for fraction in fractions]
        return dict(zip(SPLITS, np.split(order, cuts), strict=True))

    def starts(self, samples: TimeSamples) -> dict[str, float]:
        """When each split after `train` begins. `samples` come from `sample_times`."""
        # A sample from a receipt is a list.
        times, weights = np.array(sorted(map(tuple, samples))).reshape(-1, 2).T
        share_before = (np.cumsum(weights) - weights) / max(weights.sum(), 1)
        has_dates = isinstance(self.val_start, datetime) or isinstance(self.test_start, datetime)
        if has_dates and times.max(initial=0) > LARGEST_SECONDS:
            raise InputError(
                f"The times reach {times.max():.0f}, which does not look like seconds since 1970. "
                "Give `val_start` and `test_start` as numbers in the same unit."
            )

        def start_of_last(share: float) -> float:
            place = np.searchsorted(share_before, 1 - share - 1e-12)
            return float(times[min(place, len(times) - 1)])

        starts = {}
        if self.val_start is not None:
            starts["val"] = seconds_at(self.val_start)
        elif self.val and len(times):
            starts["val"] = start_of_last(self.val + self.test)
        if self.test_start is not None:
            starts["test"] = seconds_at(self.test_start)
        elif self.test and len(times):
            starts["test"] = start_of_last(self.test)
        if len(starts) == 2 and starts["val"] > starts["test"]:
            raise ConfigError("`val_start` is after `test_start`. Swap them.")
        return starts

    @staticmethod
    def by_time(seconds: np.ndarray, starts: Mapping[str, float]) -> np.ndarray:
        """The code of each time, given what `starts` returned."""
        codes = np.full(len(seconds), TRAIN, np.int8)
        for split, start in starts.items():
            codes[seconds >= start] = SPLITS.index(split)
        return codes

    @staticmethod
    def by_name(name: str, column: pa.Array, place: Callable[[int, str], str]) -> np.ndarray:
        """The code that each value of a `split_column` names, or NO_SPLIT where it is null.

        `place` takes the row and the text of a value that is no split, and says where it is.
        """
        texts = column.cast(TEXT)
        words = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
        meanings = _words_of(name)
        spellings = pc.index_in(words, pa.array(meanings, TEXT))
        is_unknown = pc.and_(spellings.is_null(), texts.is_valid())
        row = pc.index(is_unknown, True).as_py()
        if row >= 0:
            text = texts[row].as_py()
            raise InputError(
                f"{place(row, text)}: {text!r} in `split_column` is no split; "
                f"{suggest(text, SPLITS)}"
            )
        codes = np.array([*map(SPLITS.index, meanings.values()), NO_SPLIT], np.int8)
        return np.asarray(codes[spellings.fill_null(-1).to_numpy()])

    def require_filled(
        self,
        filled: Iterable[str],
        samples: str,
        *,
        also: Iterable[str] = ("train",),
        source: str = "",
        dropped: Mapping[str, int] | None = None,
        other_keys: Sequence[str] = (),
        remembers: bool = False,
    ) -> None:
        """Refuse data in which a split that the config asks for is empty.

        Args:
            filled: the splits that have samples.
            samples: what they are called, in the plural.
            also: the splits that must have some besides those in `held_out`.
            source: where the data is.
            dropped: how many samples were left out, for each reason.
            other_keys: the kind's other options that can empty a split.
            remembers: whether samples kept the splits that they had in an earlier version.
        """
        empty = self._empty(filled, also)
        if not empty:
            return
        split = empty[0]
        of_source = f" of {source}" if source else ""
        reasons = "".join(
            f", {reason.replace('_', ' ')}: {count:,}"
            for reason, count in (dropped or {}).items()
            if count
        )
        remedy = self._remedy(split, samples, other_keys)
        if remembers and self.has_ratios:
            remedy += (
                f". The store keeps known {samples} in their splits, unless you pass `--fresh`"
            )
        raise InputError(f"The {split} split{of_source} is empty{reasons}. Add {remedy}.")

    def warn_of_empty(
        self, filled: Iterable[str], samples: str, warn: Callable[[str], None]
    ) -> None:
        """The same as a warning, for kinds whose samples are few and costly to read."""
        for split in self._empty(filled):
            warn(f"the {split} split is empty; add {self._remedy(split, samples)}")

    def _empty(self, filled: Iterable[str], also: Iterable[str] = ()) -> list[str]:
        return sorted({*also, *self.held_out} - set(filled), key=SPLITS.index)

    def _remedy(self, split: str, samples: str, other_keys: Sequence[str] = ()) -> str:
        held_out = self.held_out
        keys = [held_out[split]] if split in held_out else list(held_out.values())
        if self.has_ratios and self.keys.seed:
            keys.append(self.keys.seed)
        quoted = [f"`{key}`" for key in dict.fromkeys([*keys, *other_keys])]
        remedy = f"{samples}, or change {' or '.join(quoted)}" if quoted else samples
        return f"{remedy} (a date counts as seconds since 1970)" if self.has_starts else remedy


def named_splits(values: Iterable[object], column: str = "") -> set[str | None]:
    """The splits that a column's distinct values name, with None if one of them names none."""
    words = {str(value).strip().lower() for value in values if value is not None}
    return set(map(_words_of(column).get, words - {""}))


def holds_split_names(name: str, values: Collection[object]) -> bool:
    """Whether a column with these distinct values may say which split each row is in.

    It takes `train` and another split, or a split under a usual header. So means of transport and
    a server's environments are no splits. Nor is free text in which the words happen to occur.
    """
    if len(values) > MOST_SPLIT_VALUES:
        return False
    splits = named_splits(values) - {None}
    if _SPLIT_HEADER.fullmatch(bare_name(name)):
        return bool(splits)
    others = [value for value in values if None in named_splits([value])]
    return "train" in splits and len(splits) > 1 and len(others) <= len(splits)


def choose_split_column(
    columns: Mapping[str, Collection[object]], where: str, otherwise: str
) -> str | None:
    """The column that gives the splits, where no option names one.

    Doubt is an error, and so are flags such as `is_test`.

    Args:
        columns: the distinct values of each column that has no other role. More than
            `MOST_SPLIT_VALUES` + 1 need not be collected.
        where: the file.
        otherwise: how the kind's config says that the column gives no splits.
    """
    require_no_split_marks(columns, where, otherwise)
    holders = [name for name, values in columns.items() if holds_split_names(name, values)]
    if not holders:
        return None
    name = holders[0]
    has_other_values = None in named_splits(columns[name])
    if len(holders) == 1 and _SPLIT_HEADER.fullmatch(bare_name(name)) and not has_other_values:
        return name
    values = ", ".join(sorted(repr(value) for value in columns[name] if value is not None))
    respell = "write each value as train, val or test, and " if has_other_values else ""
    raise InputError(
        f"{where}: the column {name!r} holds the names of splits ({values}). If it gives the "
        f"splits, {respell}set `split_column: {name}`. If not, {otherwise}."
    )


def flagged_split(name: str) -> str | None:
    """The split that a column such as `is_test` or `val_mask` marks, by its name."""
    match = _SPLIT_FLAGS.fullmatch(bare_name(name))
    return SPLIT_NAMES[match[1] or match[2]] if match else None


def _words_of(name: str) -> Mapping[str, str]:
    """The split that each value of a column means.

    In a column of flags the other rows are `train`, or beside `is_train`, `test`.
    """
    split = flagged_split(name)
    if split is None:
        return SPLIT_NAMES
    rest = "test" if split == "train" else "train"
    return {**SPLIT_NAMES, **dict.fromkeys(_SET_FLAGS, split), **dict.fromkeys(_CLEAR_FLAGS, rest)}


def likely_split_flags(names: Iterable[str], column: Callable[[str], pa.Array]) -> str | None:
    """A lone column such as `is_test`. Most rows being `is_valid` says that they are sound."""
    flags = list(filter(flagged_split, names))
    if len(flags) != 1:
        return None
    values = column(flags[0])
    if pa.types.is_nested(values.type):
        return None
    meanings = _words_of(flags[0])
    splits = [meanings.get(str(value).strip().lower()) for value in values.to_pylist()]
    return None if None in splits or 2 * splits.count("val") > len(splits) else flags[0]


def require_no_split_marks(
    names: Iterable[str], where: str, otherwise: str = "list it in `drop_columns`"
) -> None:
    """Refuse a column without a role that marks splits by flags, since all would be trained on."""
    flags = list(filter(flagged_split, names))
    if not flags:
        return
    remedy = f"Set `split_column: {flags[0]}`"
    if len(flags) > 1:
        remedy = "Give the splits as one column of train, val and test, in `split_column`"
    raise InputError(
        f"{where}: the column {flags[0]!r} seems to mark a split. {remedy}, or {otherwise}."
    )


def splits_in(config: Config) -> Splits:
    """Those of any kind. A plugin's config needs only the keys `val_ratio` and `test_ratio`."""
    splits = getattr(config, "splits", None)
    if isinstance(splits, Splits):
        return splits
    return Splits(val=getattr(config, "val_ratio", 0), test=getattr(config, "test_ratio", 0))


def seconds_at(moment: float | datetime) -> float:
    if not isinstance(moment, datetime):
        return moment
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def clear_dates(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The dates, and the texts that are missing, no date, or another one with the month first."""
    dates = parse_dates(texts, day_first=True)
    unclear = pc.fill_null(pc.not_equal(dates, parse_dates(texts, day_first=False)), True)
    return dates, texts.filter(unclear)


def as_times(column: pa.Array, name: str, data: "DataFile") -> pa.Array:
    """Numbers or dates."""
    if column.type != TEXT:
        return column
    dates, unclear = clear_dates(column)
    if len(unclear):
        value = unclear[0].as_py()
        raise InputError(
            f"{data.place(name, value)}: {value!r} is not a number or a clear date. "
            "Write times as numbers, or as in 2024-01-31 12:00."
        )
    return dates


def times_of_day(column: pa.Array) -> pa.Array:
    """Text such as `13:05` or Parquet's seconds as durations, with null for any other value."""
    if pa.types.is_floating(column.type):
        seconds = pc.if_else(pc.less(pc.abs(column), _DAY_SECONDS), column, None)
        microseconds = pc.round(pc.multiply(seconds.cast(pa.float64()), 1e6))
    elif column.type == TEXT:
        moments = pc.binary_join_element_wise("1970-01-01", column.cast(pa.string()), " ")
        microseconds = parse_dates(moments, day_first=False)
    else:
        microseconds = pa.nulls(len(column))
    return microseconds.cast(pa.int64()).cast(pa.duration("us"))


def seconds_of(times: pa.Array) -> np.ndarray:
    """Dates as seconds, and numbers as they are."""
    if times.type == DATE_TYPE:
        return np.asarray(times.cast(pa.int64()).to_numpy() / 10**6)
    return np.asarray(times.to_numpy(zero_copy_only=False))


def sample_times(arrays: list[np.ndarray]) -> TimeSamples:
    times = np.sort(np.concatenate([np.zeros(0), *arrays]))
    bounds = np.unique(np.linspace(0, len(times), _SAMPLES + 1).astype(np.int64))
    return list(zip(times[bounds[:-1]].tolist(), np.diff(bounds).tolist(), strict=True))
