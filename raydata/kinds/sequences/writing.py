"""From aligned histories to stored tokens."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError
from raydata.core.store.chunks import SplitWriter, Written
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import Spill, spans_of
from raydata.formats.columns import TEXT, array_of, lengths_of, map_values, narrow_ids
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import (
    HELD_OUT,
    FieldStats,
    FieldTally,
    empty_tally,
    join_tallies,
    match_of,
    store_ids,
    tally_field,
)
from raydata.kinds.sequences.events import EventBucket, Grouping, spill_histories
from raydata.kinds.sequences.fields import Fields, date_fields, look_up, shifted
from raydata.kinds.sequences.growth import GrowingBucket
from raydata.kinds.sequences.histories import Histories, HistoryRules, align, unique_ids
from raydata.kinds.sequences.splitting import split_rows
from raydata.records.table import Blocks
from raydata.records.vocabulary import (
    SPREADSHEET_DIGITS,
    Match,
    Vocabulary,
    join_ids,
)

#: So many long integers of each table show whether a spreadsheet has rounded them.
_LONG_IDS_CHECKED = 64
_KEPT_VOCABULARIES = 4


class _HistoryRows(NamedTuple):
    table: pa.Table
    split: str
    #: What a message calls their source.
    where: str
    ids_from_text: bool


class WrittenHistories(TypedDict):
    """The result of one task."""

    #: Fields that turned out to be text and have no map. If there are any, the task stopped there.
    text: list[str]
    #: A column `value` of distinct ids: for each field that awaits its map, and for the users.
    #: Of users that are integers, it has only some long ones.
    values: dict[str, list[Shard]]
    splits: dict[str, Written]
    tally: FieldTally
    item_fields: list[str]
    #: The number of histories, by the power of two at or below their length.
    lengths: dict[str, int]
    #: With `keeps_short`, the events of the users who have too few for a history.
    short: list[Spill]
    #: Of later events: how many histories they began, and how many they made longer.
    added: NotRequired[int]
    changed: NotRequired[int]


class LaterEvents(NamedTuple):
    bucket: EventBucket
    #: What has become of the bucket's other events.
    stored: WrittenHistories


@dataclass(frozen=True)
class HistoryWriter:
    """One task of an ingest. It writes histories, or collects their ids if the maps are to come."""

    config: SequencesConfig
    rules: HistoryRules
    #: For a log: whether it sets aside the events of short histories, which may yet grow.
    keeps_short: bool = False

    def key(self) -> object:
        return [vars(self.rules), self.config.stage_key("chunks"), self.keeps_short]

    def from_files(
        self, fields: Fields, shards: Shards, split: str, blocks: Blocks
    ) -> WrittenHistories:
        tally = empty_tally()
        parts = (
            _HistoryRows(
                table=fields.prepare(block, tally["counts"]),
                split=named_split,
                where=block.data.uri,
                ids_from_text=block.data.format in ("histories", "delimited"),
            )
            for named_split, block in fields.blocks_by_split(blocks, split)
        )
        return self._write(shards, parts, tally)

    def from_events(
        self,
        grouping: Grouping,
        shards: Shards,
        bucket: EventBucket,
        growing: GrowingBucket | None = None,
    ) -> WrittenHistories:
        parts = (
            _HistoryRows(table, split, where=self.config.data_folder, ids_from_text=True)
            for split, table in grouping.histories(
                shards, bucket, in_order=not self.rules.awaits_maps
            )
        )
        return self._write(shards, parts, empty_tally(), grouping, growing)

    def from_later_events(
        self, grouping: Grouping, shards: Shards, job: LaterEvents
    ) -> WrittenHistories:
        """Unless it awaits the maps, the result covers the bucket's stored events too."""
        bucket, stored = job
        # Where any event makes a history, the stored ones have no say in which ids are collected.
        splits = {} if self.rules.awaits_maps and self.rules.min_items == 1 else stored["splits"]
        growing = GrowingBucket(shards, splits, grouping, self.rules.width)
        short = spans_of(stored["short"], 0, 1)
        bucket = bucket._replace(spans=[*short, *bucket.spans])
        result = self.from_events(grouping, shards, bucket, growing)
        result["item_fields"] = sorted({*stored["item_fields"], *result["item_fields"]})
        if self.rules.awaits_maps or result["text"]:
            return result
        for name, files in stored["values"].items():
            result["values"][name] = [*files, *result["values"].get(name, [])]
        tally = join_tallies([stored["tally"], result["tally"]])
        _uncount_short(tally["counts"], stored["tally"]["counts"], sum(span.rows for span in short))
        lengths = growing.lengths()
        for stats in tally["fields"].values():
            stats["min_length"] = int(lengths.min()) * self.rules.width
            stats["max_length"] = int(lengths.max()) * self.rules.width
        result["tally"] = tally
        result["lengths"] = _by_power_of_two(lengths)
        result["added"] = growing.added
        result["changed"] = growing.changed
        return result

    def _write(
        self,
        shards: Shards,
        parts: Iterable[_HistoryRows],
        tally: FieldTally,
        grouping: Grouping | None = None,
        growing: GrowingBucket | None = None,
    ) -> WrittenHistories:
        rules = self.rules
        config = self.config
        counts = tally["counts"]
        encoder = _HistoryEncoder(rules, shards, tally)
        writer = growing or SplitWriter(shards, config.chunk_rows)
        short: list[Spill] = []
        distinct = defaultdict[str, _DistinctIds](_DistinctIds)
        unmapped_text: set[str] = set()
        item_fields: set[str] = set()
        histogram = Counter[str]()
        for table, split, where, from_text in parts:
            if not table.num_rows:
                continue
            users = _users_to_check(array_of(table, rules.user_field))
            if len(users):
                distinct[rules.user_field].add(users)
            histories = align(table, rules, where, from_text, counts)
            if histories is None:
                continue
            unknown = encoder.unknown_events(histories, where)
            counts["events_of_unknown_items"] += histories.remove_events(unknown)
            if not rules.awaits_maps:  # until then, the events are in any order
                histories.remove_spent()
            stored_items = growing.lengths_of(histories.users) if growing else 0
            is_short = histories.remove_short(rules.min_items, stored_items, counts)
            if grouping and self.keeps_short and is_short.any() and not rules.awaits_maps:
                short += spill_histories(shards, table.filter(is_short), grouping)
            if not len(histories.users):
                continue
            unmapped_text = histories.text_fields - set(rules.mapped) - rules.semantic_maps.keys()
            if unmapped_text:
                break
            item_fields.add(histories.id_fields[0])
            if rules.awaits_maps:
                for name in histories.fields.keys() & set(rules.mapped):
                    distinct[name].add(histories.distinct_values(name))
                continue
            lengths = histories.lengths
            counts[f"{split}_events"] += int(lengths.sum())
            histogram.update(_by_power_of_two(lengths))
            stored = encoder.encode(histories, where, from_text, date_fields(table))
            if config.split:
                writer.add({split: stored})
            else:
                writer.add(split_rows(stored, histories.users, split, config.splits))
        values = {name: pa.table({"value": ids.values()}) for name, ids in distinct.items()}
        return WrittenHistories(
            text=sorted(unmapped_text),
            values={name: [shards.put_table(table)] for name, table in values.items()},
            splits=writer.finish(),
            tally=tally,
            item_fields=sorted(item_fields),
            lengths=histogram,
            short=short,
        )


def _uncount_short(counts: Counter[str], before: Mapping[str, int], events: int) -> None:
    """The `events` of the histories that were too short have been counted a second time."""
    known = before.get("events_in_short_rows", 0)
    counts["rows_too_short"] -= before.get("rows_too_short", 0)
    counts["events_in_short_rows"] -= known
    counts["oov_events_removed"] -= events - known


def _users_to_check(users: pa.Array) -> pa.Array:
    numbers = narrow_ids(users)
    if numbers.type == TEXT:
        return users
    return numbers.filter(pc.greater_equal(numbers, 10**SPREADSHEET_DIGITS))[:_LONG_IDS_CHECKED]


def _by_power_of_two(lengths: np.ndarray) -> dict[str, int]:
    counts = np.bincount(np.log2(lengths.clip(1)).astype(int))
    return {str(2**power): count for power, count in enumerate(counts.tolist())}


class _DistinctIds:
    """Drops repeats only when what it holds has doubled, so that many small arrays cost little."""

    def __init__(self) -> None:
        self._arrays: list[pa.Array] = []
        self._settled = 0
        self._added = 0

    def add(self, values: pa.Array) -> None:
        self._arrays.append(values)
        self._added += len(values)
        if self._added > self._settled:
            self._arrays = [self.values()]
            self._settled = len(self._arrays[0])
            self._added = 0

    def values(self) -> pa.Array:
        return unique_ids(join_ids(self._arrays))


def collected_values(
    name: str, results: Iterable[WrittenHistories], shards: Shards, more: Shard | None = None
) -> pa.Array:
    """Integers if all of them are, and otherwise text."""
    files = [file for result in results for file in result["values"].get(name, [])]
    ids = _DistinctIds()
    for file in files:
        ids.add(array_of(shards.table(file), "value"))
    if more:
        ids.add(narrow_ids(array_of(shards.table(more), "value").drop_null()))
    return narrow_ids(ids.values())


@functools.lru_cache(_KEPT_VOCABULARIES)
def _vocabulary(shards: Shards, name: str, size: int, column: str, match: Match) -> Vocabulary:
    """It is kept for a worker's next task, since indexing a map may take as long as using it."""
    return Vocabulary(array_of(shards.table(Shard(shard=name, bytes=size)), column), match=match)


class _HistoryEncoder:
    """Applies the maps, checks for collisions, and keeps what the loader needs to know."""

    def __init__(self, rules: HistoryRules, shards: Shards, tally: FieldTally) -> None:
        def vocabulary(file: Shard, column: str, match: Match = "id") -> Vocabulary:
            return _vocabulary(shards, file["shard"], file["bytes"], column, match)

        self._rules = rules
        self._tally = tally
        self._id_maps = {
            name: vocabulary(file, "value", match_of(name, rules.categories))
            for name, file in rules.id_maps.items()
        }
        self._digits = {
            name: shards.arrays(file)["digits"] for name, file in rules.semantic_maps.items()
        }
        #: The item at each row of the digits, unless those are an array with a row for each id.
        self._digit_ids = {
            name: vocabulary(file, "id") for name, file in rules.semantic_ids.items()
        }
        self._featured = vocabulary(rules.featured, "id") if rules.featured else None

    def unknown_events(self, histories: Histories, where: str) -> np.ndarray | None:
        """Marks the events whose item has no digits or no features, if they are to be dropped."""
        checks = [(name, "semantic_id_map") for name in self._digits]
        if self._featured is not None:
            checks.append((histories.id_fields[0], "item_features"))
        marks = None
        for name, option in checks:
            if name not in histories.fields or name in histories.context:
                continue
            items = histories.fields[name].flatten()
            if option == "item_features" and self._featured is not None:
                is_known = self._featured.numbers(items) >= 0
            else:
                is_known = self._has_digits(name, items)
            if is_known.all():
                continue
            if not self._rules.drop_unknown:
                raise InputError(
                    f"{where}: {name!r} has the item {items[int(is_known.argmin())].as_py()!r}, "
                    f"which `{option}` lacks. Add it there, or set `unknown_items: drop`."
                )
            marks = histories.mark_events(marks, name, ~is_known)
        return marks

    def _has_digits(self, name: str, items: pa.Array) -> np.ndarray:
        if name in self._digit_ids:
            return self._digit_ids[name].numbers(items) >= 0
        digits = self._digits[name]
        rows = Vocabulary(len(digits)).numbers(items)
        is_hole = (rows >= 0) & (digits[rows, :] < 0).any(axis=1)
        # `look_up` says more of an id that lies outside an array.
        return ~is_hole & ((rows >= 0) | (not self._rules.drop_unknown))

    def encode(
        self, histories: Histories, where: str, from_text: bool, dates: set[str]
    ) -> pa.Table:
        columns = store_ids(histories.users, from_text)
        for name, values in histories.fields.items():
            tokens = self._tokens(name, values, name not in histories.context, where)
            roles = FieldStats()
            if name in histories.parallel:
                roles["parallel"] = True
            if name in histories.context:
                roles["context"] = True
            if name in histories.id_fields:
                roles["id"] = True
            if name in dates and pa.types.is_floating(tokens.type.value_type):
                roles["date"] = True
            stats = tally_field(self._tally, name, tokens, roles)
            if name in histories.id_fields:
                self._refuse_collisions(name, tokens, stats, histories.users, where)
            if _fits_int32(stats):
                tokens = tokens.cast(pa.large_list(pa.int32()), safe=False)
            columns[name] = tokens
        if histories.held_out is not None:
            columns[HELD_OUT] = histories.held_out
        return pa.table(columns)

    def _tokens(self, name: str, column: pa.Array, is_parallel: bool, where: str) -> pa.Array:
        rules = self._rules
        if name in self._id_maps:
            numbers = map_values(column, functools.partial(_numbers_in, self._id_maps[name]))
            column = shifted(numbers, rules.first_id(name), name, where)
        if name in self._digits:
            items = column.flatten()
            if name in self._digit_ids:
                items = _numbers_in(self._digit_ids[name], items)
            digits = look_up(items, self._digits[name], name, "semantic_id_map", where)
            column = self._widened(column, digits.ravel())
        elif is_parallel and rules.width > 1:  # each value stays beside all the digits of its item
            values = column.flatten()
            column = self._widened(column, values.take(np.arange(len(values)).repeat(rules.width)))
        if name in self._id_maps:
            return column
        return shifted(column, rules.placeholders.get(name, 0), name, where)

    def _widened(self, column: pa.Array, tokens: pa.Array | np.ndarray) -> pa.Array:
        """The column's lists, with the tokens of a whole item in place of each value."""
        offsets = offsets_of(lengths_of(column) * self._rules.width)
        return pa.LargeListArray.from_arrays(offsets, tokens)

    def _refuse_collisions(
        self, name: str, column: pa.Array, stats: FieldStats, users: pa.Array, where: str
    ) -> None:
        for option, token in self._rules.reserved.items():
            if "max" not in stats or not stats["min"] <= token <= stats["max"]:
                continue
            place = pc.index(column.flatten(), token).as_py()
            if place >= 0:
                user = users[int(np.searchsorted(np.cumsum(lengths_of(column)), place, "right"))]
                room = max(self._rules.reserved.values()) + 1
                raise InputError(
                    f"{where}: user {user} has the id {token} in {name!r}, and that is the "
                    f"`{option}`. Shift the ids with `num_placeholder_tokens_map: "
                    f"{{{name}: {max(room, 1)}}}`, or choose another `{option}`. If the field "
                    "holds no ids, name those that do in `id_fields`."
                )


def _numbers_in(vocabulary: Vocabulary, values: pa.Array) -> pa.Array:
    """As int64, with a null for a value that is missing."""
    numbers = vocabulary.numbers(values)
    is_missing = numbers < 0
    return pa.array(numbers.astype(np.int64), mask=is_missing if is_missing.any() else None)


def _fits_int32(stats: FieldStats) -> bool:
    if stats["float"] or "max" not in stats:
        return False
    return stats["min"] >= -(2**31) and stats["max"] < 2**31
