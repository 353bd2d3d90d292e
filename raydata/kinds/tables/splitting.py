"""Which split each row of a table is in.

Some of that shows only once all rows are known. So an ingest writes the rows by a plain `RowRule`,
and writes them again if `next_rule` finds that the rule must change. For most tables it need not.

A split by ratio hashes a row's features. A table of a few categories has few distinct rows, which
recur in new data too, so its commonest rows are divided one by one.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.chunks import ChunkReader, Written, decode_schema, join_splits
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import TEXT, array_of, arrays_of, column_runs, hash_values, leaf_type
from raydata.formats.files import FileRange
from raydata.formats.options import fold
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.matching import KEY, TIME, TaskRows
from raydata.kinds.tables.preprocessing import fit_categories, folding_of, numbers_of
from raydata.kinds.tables.tally import RowTally, add_tally, class_spellings, empty_tally, task_of
from raydata.records import twins
from raydata.records.listing import SplitNaming, list_data
from raydata.records.splits import (
    NO_SPLIT,
    TRAIN,
    Splits,
    TimeSamples,
    as_times,
    choose_split_column,
    sample_times,
    seconds_of,
)
from raydata.records.table import Block, Blocks, RoleTable
from raydata.records.vocabulary import plain_ids

#: So many rows of each split are looked at to tell copies from rows that are alike by chance.
_SAMPLED_ROWS = 1 << 15
NO_SPLITS_REMEDY = "list it in `drop_columns`, or make it a feature with `split_column: false`"


@dataclass(frozen=True, kw_only=True)
class RowRule:
    """What decides the rows' splits, besides the config. It is JSON, for a task's key."""

    split_column: str | None = None
    #: In a split by time, when the later splits begin.
    starts: Mapping[str, float] = field(default_factory=dict)
    #: With a `split_key` too, the arrays `keys`, of sorted hashes, and `times`, when each begins.
    first_times: Shard | None = None
    #: Stored columns that give no feature, and so do not tell rows apart.
    featureless: Sequence[str] = ()
    #: The hashes of rows that are too common to stay together. Their row numbers divide them.
    common: Sequence[int] = ()
    #: For that, the number of the first row of each range that is not its file's first.
    first_rows: Mapping[str, int] = field(default_factory=dict)
    #: The hashes of rows without which `train` would lack a class.
    to_train: Sequence[int] = ()


class TimeCuts(TypedDict, total=False):
    """What a store remembers of a `RowRule` by time."""

    starts: dict[str, float]
    first_times: Shard | None


def files_by_split(config: TableConfig, findings: Findings) -> dict[str, list[File]]:
    """The files of each split that is given by a name or a path."""
    paths = {"val": config.val_path, "test": config.test_path}
    sizes = {"val": config.val_size, "test": config.test_size}
    made_by = dict.fromkeys(SPLITS, "split") if config.split == "time" else config.splits.held_out
    naming = SplitNaming(by_name=config.split_by_name, made_by=made_by)
    files = list_data(config.path, findings, config.file_format, config.limit_files, naming)
    if config.split == "time" and files.keys() != {"train"}:
        raise ConfigError(
            f"{config.path} has split folders or files. Remove `split: time`, or set "
            "`split_by_name: false`."
        )
    pooled = SplitNaming(by_name=False)
    for split, path in paths.items():
        named = []
        if path:
            listed = list_data(path, findings, config.file_format, config.limit_files, pooled)
            named = listed["train"]
        taken = set(named)
        if (path or sizes[split]) and not taken.issuperset(files.get(split, ())):
            raise ConfigError(
                f"{config.path} has a {split} split already. Remove `{split}_path` or "
                f"`{split}_size`, or set `split_by_name: false`."
            )
        if named:
            # They may lie among the others. A table that is its own test set stays as it is.
            if others := [file for file in files.get("train", ()) if file not in taken]:
                files["train"] = others
            files[split] = named
    return files


def first_rule(config: TableConfig, table: RoleTable, earlier: TimeCuts, run: Ingestion) -> RowRule:
    """No split begins before it did, and a key began when the store first saw it."""
    if config.split != "time":
        return RowRule(split_column=config.split_column or None)
    if not config.splits.held_out:
        raise ConfigError("`split: time` holds nothing out. Set `test_size` or `test_start`.")
    samples: TimeSamples = []
    parts = []
    if config.splits.has_ratios or config.split_key:
        work = functools.partial(_read_times, config)
        key = [config.time_column, config.split_key, config.filter]
        for _, (task_samples, part) in table.map("read times", work, key, version=2, group="times"):
            samples += task_samples
            parts.append(part)
    starts = config.splits.starts(samples)
    for split, start in earlier.get("starts", {}).items():
        starts[split] = max(start, starts.get(split, start))
    if config.splits.has_ratios:
        moments = ", ".join(f"{split} from {start:.15g}" for split, start in starts.items())
        run.show_guess(f"by {config.time_column!r}, with dates as seconds: {moments}")
    if not config.split_key:
        return RowRule(starts=starts)
    parts += filter(None, [earlier.get("first_times")])
    first_times = _earliest([run.shards.arrays(part) for part in parts])
    return RowRule(starts=starts, first_times=run.shards.put_arrays(**first_times))


def _seconds(config: TableConfig, block: Block) -> np.ndarray:
    name = block.find(str(config.time_column), "time_column")
    times = block.scalars(name)
    if times.is_null(nan_is_null=True).true_count:
        raise InputError(f"{block.data.place(name, None)}: a row has no time. Fix or remove it.")
    return seconds_of(as_times(times, name, block.data))


def _key_hashes(config: TableConfig, block: Block) -> np.ndarray:
    """0 for a row without a key."""
    keys = array_of(block.table, block.find(str(config.split_key), "split_key"))
    hashes = hash_values(plain_ids(keys))
    return np.where(hashes == 0, np.uint64(0), mix(np.uint64(0), hashes))


def _read_times(
    config: TableConfig, shards: Shards, group: str, blocks: Blocks
) -> tuple[TimeSamples, Shard | None]:
    times = []
    parts = []
    for block in blocks:
        times.append(_seconds(config, block))
        if config.split_key:
            parts.append({"keys": _key_hashes(config, block), "times": times[-1]})
    first_times = shards.put_arrays(**_earliest(parts)) if config.split_key else None
    return sample_times(times), first_times


def _earliest(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    keys = np.concatenate([np.zeros(0, np.uint64), *(part["keys"] for part in parts)])
    times = np.concatenate([np.zeros(0), *(part["times"] for part in parts)])
    distinct, places = np.unique(keys, return_inverse=True)
    first_times = np.full(len(distinct), np.inf)
    np.minimum.at(first_times, places, times)
    return {"keys": distinct, "times": first_times}


class RowPlaces(NamedTuple):
    #: NO_SPLIT leaves a row out.
    codes: np.ndarray
    #: The hash that a ratio places each by, which copies and groups share. For any other row, 0.
    units: np.ndarray


class RowMarks:
    """Collects the `marks` of `TaskRows`."""

    def __init__(self, config: TableConfig) -> None:
        self._config = config
        self._arrays = defaultdict[str, list[np.ndarray]](list, codes=[np.zeros(0, np.int8)])

    def add(self, block: Block, places: RowPlaces) -> None:
        config = self._config
        arrays = {"codes": places.codes.astype(np.int8)}
        if config.split == "time":
            arrays[TIME] = mix(_seconds(config, block).astype(np.float64).view(np.uint64))
        elif config.splits.has_ratios:
            arrays["units"] = places.units
        if config.split_key:
            arrays[KEY] = _key_hashes(config, block)
        for name, array in arrays.items():
            self._arrays[name].append(array[places.codes != NO_SPLIT])

    def finish(self, shards: Shards) -> Shard:
        return shards.put_arrays(
            **{name: np.concatenate(parts) for name, parts in self._arrays.items()}
        )


class RowSplitter:
    """Splits one task's blocks in their order, and notes in `tally` what `next_rule` needs."""

    def __init__(
        self, config: TableConfig, rule: RowRule, shards: Shards, blocks: Blocks, tally: RowTally
    ) -> None:
        self._config = config
        self._rule = rule
        self._tally = tally
        self._group = blocks.part.group
        self._first_times = shards.arrays(rule.first_times) if rule.first_times else None
        self._first_rows = {
            file_range.data.uri: rule.first_rows.get(_name_of(file_range), 0)
            for file_range in blocks.part.ranges
        }
        self._hashes = [np.zeros(0, np.uint64)]

    def split(self, block: Block, stored: Collection[str]) -> RowPlaces:
        """`stored` are the columns that may become features."""
        count = block.table.num_rows
        units = np.zeros(count, np.uint64)
        if self._config.split == "time":
            return RowPlaces(self._by_time(block), units)
        if self._group != "train":
            return RowPlaces(np.full(count, SPLITS.index(self._group)), units)
        codes = self._by_name(block) if self._rule.split_column else np.full(count, TRAIN)
        if not self._config.splits.has_ratios:
            return RowPlaces(codes, units)
        is_free = codes == TRAIN
        hashes = self._hashes_of(block, stored, is_free)
        units[is_free] = np.maximum(hashes[is_free], 1)  # a row without any value has the hash 0
        if self._rule.to_train:
            is_free &= ~np.isin(units, np.array(self._rule.to_train, np.uint64))
        return RowPlaces(np.where(is_free, self._config.splits.by_hash(hashes), codes), units)

    def finish(self) -> None:
        hashes = np.concatenate(self._hashes)
        self._tally["hashed"] = len(hashes)
        self._tally["frequent"] = list(twins.frequent_hashes(hashes).items())

    def _by_time(self, block: Block) -> np.ndarray:
        codes = Splits.by_time(_seconds(self._config, block), self._rule.starts)
        if self._first_times is None:
            return codes
        keys = _key_hashes(self._config, block)
        began = self._first_times["times"][np.searchsorted(self._first_times["keys"], keys)]
        is_seen = (Splits.by_time(began, self._rule.starts) != codes) & (keys != 0)
        self._tally["counts"]["rows_whose_key_is_in_an_earlier_split"] += int(is_seen.sum())
        return np.where(is_seen, NO_SPLIT, codes)

    def _by_name(self, block: Block) -> np.ndarray:
        name = block.find(str(self._rule.split_column), "split_column")
        codes = Splits.by_name(
            name, block.scalars(name), lambda _, text: block.data.place(name, text)
        )
        if (codes == NO_SPLIT).any():
            raise InputError(
                f"{block.data.place(name, None)}: a row has no split. Fill it in, or leave such "
                "rows out with `filter`."
            )
        self._tally["named"] |= dict.fromkeys(SPLITS[code] for code in np.unique(codes))
        return codes

    def _hashes_of(self, block: Block, stored: Collection[str], is_free: np.ndarray) -> np.ndarray:
        config = self._config
        keys = _key_hashes(config, block) if config.split_key else None
        if keys is not None and keys.all():
            return keys
        if config.split_on:
            names = [name for name in map(block.match, config.split_on) if name]
        else:
            ignored = {*block.data.index_columns, *self._rule.featureless}
            names = [name for name in stored if name not in ignored]
        hashes = _row_hashes(config, block.table, names)
        if keys is not None:  # rows without a key are no group
            return np.where(keys == 0, hashes, keys)
        self._hashes.append(hashes[is_free])
        uri = block.data.uri
        first_row = self._first_rows[uri] + self._tally["rows"].get(uri, 0)
        self._tally["rows"][uri] = self._tally["rows"].get(uri, 0) + len(hashes)
        if not self._rule.common:
            return hashes
        is_common = np.isin(hashes, np.array(self._rule.common, np.uint64))
        return np.where(is_common, mix(hashes, first_row + np.arange(len(hashes))), hashes)


def _name_of(file_range: FileRange) -> str:
    return f"{file_range.data.uri} from {file_range.start}"


def _row_hashes(config: TableConfig, table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """A sum, to which a missing value adds nothing: new and reordered columns move no row."""
    total = np.zeros(table.num_rows, np.uint64)
    repeats = Counter(names)
    for run in column_runs(arrays_of(table, repeats)):
        hashes = _value_hashes(config, run.values, run.names[0]).reshape(len(run.names), len(total))
        labels = np.array([_label(name) if len(names) > 1 else 0 for name in run.names], np.uint64)
        mixed = np.where(hashes == 0, np.uint64(0), mix(labels[:, None], hashes))
        mixed *= np.array([[repeats[name]] for name in run.names], np.uint64)
        total += mixed.sum(0, np.uint64)
    return total


@functools.lru_cache(1 << 16)
def _label(name: str) -> int:
    return hash_text(re.sub("[ _]", "", fold(name)))


def _value_hashes(config: TableConfig, column: pa.Array, name: str) -> np.ndarray:
    """The spellings of one category hash alike."""
    folding = folding_of(name, config) if column.type == TEXT else None
    if folding is None:
        return hash_values(column)
    encoded = column.dictionary_encode()
    hashes = np.append(hash_values(folding(encoded.dictionary)), np.uint64(0))
    return np.asarray(hashes[encoded.indices.fill_null(-1).to_numpy()])


class WrittenTask(TypedDict):
    rows: TaskRows
    tally: RowTally


@dataclass(frozen=True, kw_only=True)
class WrittenRows:
    """The outcome of writing a table by one rule."""

    rule: RowRule
    #: In the order of the table's parts.
    tasks: list[WrittenTask]

    @functools.cached_property
    def splits(self) -> dict[str, Written]:
        return join_splits(task["rows"]["splits"] for task in self.tasks)

    @functools.cached_property
    def tally(self) -> RowTally:
        tally = empty_tally()
        for task in self.tasks:
            add_tally(tally, task["tally"])
        return tally

    @property
    def schema(self) -> pa.Schema:
        """All splits have the same."""
        return decode_schema(next(iter(self.splits.values()))["schema"])


def hashed_columns(config: TableConfig, table: RoleTable, written: WrittenRows) -> list[str]:
    """The columns whose values decided a split by ratio, where no key did."""
    row_numbers = {name for data in table.data.values() for name in data.index_columns}
    ignored = {config.target, *row_numbers, *written.rule.featureless}
    return list(config.split_on) or [name for name in written.schema.names if name not in ignored]


def next_rule(
    config: TableConfig, table: RoleTable, written: WrittenRows, shards: Shards
) -> RowRule:
    """The rule that the rows call for. Each part of it is settled once, in this order."""
    rule = written.rule
    if not written.splits:
        return rule
    if config.split_column is None and rule.split_column is None:
        texts = _texts_of(written.tally)
        name = choose_split_column(texts, config.path, NO_SPLITS_REMEDY)
        if name:
            _check_split_column(config, name, named=())
            return replace(rule, split_column=name)
    if rule.split_column:
        _check_split_column(config, rule.split_column, written.tally["named"])
    if config.split == "time" or not config.splits.has_ratios or rule.to_train:
        return rule
    if not (config.split_key or config.split_on or rule.featureless or rule.common):
        featureless = [
            name
            for name, summary in written.tally["train"].items()
            if summary.get("counts") and not fit_categories(name, summary, config)["categories"]
        ]
        if featureless:
            return replace(rule, featureless=featureless)
    common = [] if rule.common else _common_rows(config, table, written, shards)
    if common:
        return replace(rule, common=common, first_rows=_first_rows(table, written.tasks))
    to_train = _rows_of_absent_classes(config, written)
    return replace(rule, to_train=to_train) if to_train else rule


def _texts_of(tally: RowTally) -> dict[str, Collection[str]]:
    texts: dict[str, Collection[str]] = {}
    for summaries in (tally["train"], tally["held_out"]):
        for name, summary in summaries.items():
            texts[name] = {*texts.get(name, ()), *summary.get("counts", ())}
    return texts


def _check_split_column(config: TableConfig, name: str, named: Collection[str]) -> None:
    """`named` are the splits that the column gives."""
    if config.split == "time":
        raise ConfigError(
            f"{config.path}: the column {name!r} gives the splits. Remove `split: time`, or list "
            "the column in `drop_columns`."
        )
    for split, key in config.splits.held_out.items():
        if split in named:
            remove = " in place of `split_column`" if config.split_column else ""
            raise ConfigError(
                f"{config.path}: the column {name!r} gives a {split} split already. Remove "
                f"`{key}`, or to split all rows anew, list the column in `drop_columns`{remove}."
            )


def _common_rows(
    config: TableConfig, table: RoleTable, written: WrittenRows, shards: Shards
) -> list[int]:
    counts = Counter[int]()
    for value, count in written.tally["frequent"]:
        counts[value] += count
    too_few = not {"train", *config.splits.held_out} <= written.splits.keys()
    common = twins.common_hashes(counts, written.tally["hashed"], too_few=too_few)
    if not common:
        return []
    heads = (ChunkReader(shards, rows).head(_SAMPLED_ROWS) for rows in written.splits.values())
    sample = pa.concat_tables(heads)
    names = [name for name in hashed_columns(config, table, written) if name in sample.schema.names]
    numeric = [name for name in names if leaf_type(sample.schema.field(name).type) != TEXT]
    numbers = [numbers_of(array_of(sample, name)) for name in numeric]
    matrix = np.hstack([np.zeros((sample.num_rows, 0)), *numbers])
    return twins.without_copies(common, _row_hashes(config, sample, names), matrix)


def _first_rows(table: RoleTable, tasks: Sequence[WrittenTask]) -> dict[str, int]:
    before = Counter[str]()
    first_rows = {}
    for part, task in zip(table.parts(), tasks, strict=True):
        for file_range in part.ranges:
            if file_range.start:
                first_rows[_name_of(file_range)] = before[file_range.data.uri]
        before.update(task["tally"]["rows"])
    return first_rows


def _rows_of_absent_classes(config: TableConfig, written: WrittenRows) -> list[int]:
    """For each class that the ratios took from `train` altogether, the hash of one of its rows."""
    tally = written.tally
    if task_of(config, written.schema.field(config.target).type, tally) == "regression":
        return []
    spellings = class_spellings(config, tally)
    in_train = {spellings[value] for value in tally["targets"]["train"]}
    lowest: dict[str, int] = {}
    for value, row_hash in tally["examples"].items():
        name = spellings.get(value, value)
        if name not in in_train:
            lowest[name] = min(row_hash, lowest.get(name, row_hash))
    return sorted(set(lowest.values()))
