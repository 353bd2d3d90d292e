"""Tables of histories, with their fields aligned and their rows filtered."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import distinct, narrowest_integers, offsets_of
from raydata.core.errors import InputError
from raydata.core.store.shards import Shard
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
    map_values,
    narrow_ids,
)
from raydata.kinds.sequences.content import HELD_OUT
from raydata.kinds.sequences.fields import as_numbers_or_text
from raydata.records.table import require_exact_ids
from raydata.records.vocabulary import plain_ids

_LIKE_TIMES = re.compile(r"(?i)time|date|(^|[\W_])ts($|[\W_])")
_LIKE_IDS = re.compile(r"(?i)item|(^|[\W_])ids?($|[\W_])|seq|token|hist")


@dataclass(frozen=True, kw_only=True)
class HistoryRules:
    """The options that shape stored histories, under the fields' final names. All of it is JSON."""

    user_field: str
    id_fields: tuple[str, ...]
    #: Fields that other options treat as ids, which are the best guess if `id_fields` is empty.
    likely_ids: tuple[str, ...]
    context_fields: tuple[str, ...]
    min_items: int
    oov_token: int | None
    reserved: dict[str, int]
    placeholders: dict[str, int]
    semantic_maps: dict[str, Shard]
    #: For a semantic map that is no array, a column `id` with the item of each of its rows.
    semantic_ids: dict[str, Shard]
    #: The same for the items that have features.
    featured: Shard | None
    drop_unknown: bool
    #: Tokens for each item.
    width: int
    #: Fields whose values are numbered from a saved list: text, and the items of an event log.
    mapped: tuple[str, ...] = ()
    id_maps: dict[str, Shard] = field(default_factory=dict)
    #: Those of them that hold words, whose case and padding do not count.
    categories: tuple[str, ...] = ()

    @property
    def awaits_maps(self) -> bool:
        return bool(self.mapped) and not self.id_maps

    def first_id(self, name: str) -> int:
        """The id of the first value in a field's map."""
        low = (token + 1 for token in self.reserved.values() if token < 100)
        return self.placeholders.get(name) or max(1, *low)


@dataclass(kw_only=True)
class Histories:
    """Some users' histories, as they are on their way to being stored."""

    users: pa.Array
    #: Lists, all of them. A parallel field that a row lacks is empty there.
    fields: dict[str, pa.Array]
    #: The fields that hold ids, the items first.
    id_fields: list[str]
    #: The fields that have a value for each item, and those that describe the user.
    parallel: set[str]
    context: set[str]
    #: How many of each history's last events are held out. With 0, all of them are.
    held_out: np.ndarray | None
    #: Marks the histories that have lost all of those events.
    is_spent: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        return lengths_of(self.fields[self.id_fields[0]])

    @property
    def text_fields(self) -> set[str]:
        return {name for name, column in self.fields.items() if leaf_type(column.type) == TEXT}

    def distinct_values(self, name: str) -> pa.Array:
        """As text, unless they are integers, which are far quicker to merge."""
        values = unique_ids(self.fields[name].flatten())
        return (values if values.type == pa.int64() else ids_as_text(values)).drop_null()

    def mark_events(self, marks: np.ndarray | None, name: str, chosen: np.ndarray) -> np.ndarray:
        """`marks`, which has a flag for each event, with those of a field's `chosen` values set."""
        lengths = self.lengths
        if marks is None:
            marks = np.zeros(lengths.sum(), bool)
        has_field = np.repeat(lengths_of(self.fields[name]) > 0, lengths)
        marks[has_field] |= chosen
        return marks

    def remove_events(self, marks: np.ndarray | None) -> int:
        """Remove the marked events from all parallel fields, and count them."""
        if marks is None:
            return 0
        lengths = self.lengths
        kept_before = offsets_of(~marks)
        kept = np.diff(kept_before[offsets_of(lengths)])
        if self.held_out is not None:
            ends = np.cumsum(lengths)
            still_held = kept_before[ends] - kept_before[ends - self.held_out]
            is_spent = (still_held == 0) & (self.held_out > 0)
            self.is_spent = is_spent if self.is_spent is None else self.is_spent | is_spent
            self.held_out = still_held
        for name in self.fields.keys() - self.context:
            present = lengths_of(self.fields[name]) > 0
            values = self.fields[name].flatten().filter(~marks[np.repeat(present, lengths)])
            self.fields[name] = pa.LargeListArray.from_arrays(offsets_of(kept * present), values)
        return int(marks.sum())

    def remove_short(
        self, min_items: int, stored_items: np.ndarray | int, counts: Counter[str]
    ) -> np.ndarray:
        """Marks those that are too short even with their `stored_items`."""
        lengths = self.lengths
        is_short = lengths + stored_items < min_items
        counts["rows_too_short"] += int(is_short.sum())
        counts["events_in_short_rows"] += int(lengths[is_short].sum())
        self._remove(is_short | ((lengths == 0) & (stored_items > 0)))
        return np.asarray(is_short)

    def remove_spent(self) -> None:
        """Remove the histories of a later split that have only training events left."""
        if self.is_spent is not None:
            self._remove(self.is_spent)

    def _remove(self, rows: np.ndarray) -> None:
        if not rows.any():
            return
        keep = pa.array(~rows)
        self.users = self.users.filter(keep)
        self.fields = {name: column.filter(keep) for name, column in self.fields.items()}
        if self.held_out is not None:
            self.held_out = self.held_out[~rows]
        if self.is_spent is not None:
            self.is_spent = self.is_spent[~rows]


def unique_ids(ids: pa.Array) -> pa.Array:
    """Each id once. Sorting integers is several times faster than hashing them."""
    if ids.type != pa.int64() or not len(ids) or ids.null_count:
        return pc.unique(ids)
    numbers = ids.to_numpy()
    return pa.array(distinct(numbers.astype(narrowest_integers(numbers))), pa.int64())


def align(
    table: pa.Table, rules: HistoryRules, where: str, from_text: bool, counts: Counter[str]
) -> Histories | None:
    """Histories without their out-of-vocabulary events, or None if no row has the items' field."""
    names = [name for name in table.column_names if name not in (rules.user_field, HELD_OUT)]
    columns = {name: as_numbers_or_text(array_of(table, name), name, where) for name in names}
    if not any(is_list(column.type) for column in columns.values()):
        columns = _with_lists(columns, rules)
    if from_text:
        for name in columns.keys() - set(rules.mapped):
            columns[name] = map_values(columns[name], narrow_ids)
    id_fields = _id_fields(columns, rules, where)
    item_field = id_fields[0]
    if item_field in columns and (rules.id_fields or _LIKE_IDS.search(item_field)):
        columns[item_field] = map_values(
            columns[item_field], lambda items: _whole_items(items, f"{where}, field {item_field!r}")
        )
    if not rules.min_items:  # a history without items is an empty one
        counts["rows_with_item_field"] += table.num_rows if item_field in columns else 0
        columns[item_field] = as_lists(columns.get(item_field, pa.nulls(table.num_rows)))
    if item_field not in columns:
        counts["rows_too_short"] += table.num_rows
        return None
    histories = Histories(
        users=array_of(table, rules.user_field),
        fields={name: as_lists(column) for name, column in columns.items()},
        id_fields=id_fields,
        parallel=set(),
        context={name for name, column in columns.items() if not is_list(column.type)},
        held_out=array_of(table, HELD_OUT).to_numpy() if HELD_OUT in table.column_names else None,
    )
    _find_roles(histories, rules, where)
    counts["oov_events_removed"] += histories.remove_events(_oov_events(histories, rules.oov_token))
    return histories


def _whole_items(items: pa.Array, place: str) -> pa.Array:
    """Ids as integers if they were saved as floats."""
    if not pa.types.is_floating(items.type):
        return items
    numbers = items.to_numpy(zero_copy_only=False)
    require_exact_ids(numbers, place)
    if (numbers % 1 > 0).any():
        return items
    return pa.array(numbers, from_pandas=True).cast(pa.int64())


def split_cells(cells: pa.Array) -> pa.Array:
    """Lists written into cells of text, such as "3 1 4" or "[3, 1, 4]"."""
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, r"""[][,;|'"]""", " "))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
    return words.cast(pa.large_list(TEXT))


def _with_lists(columns: dict[str, pa.Array], rules: HistoryRules) -> dict[str, pa.Array]:
    """For a table that has no lists, such as a CSV file, those that are written into cells."""

    def holds_lists(name: str, cells: pa.Array) -> bool:
        if cells.type != TEXT or name in rules.context_fields:
            return False
        numbers = pc.match_substring_regex(cells, r"^\[.*\]$|^-?[\d.]+([ ,;|]+-?[\d.]+)+$")
        return name in (rules.id_fields or rules.likely_ids) or bool(pc.any(numbers).as_py())

    def typed(words: pa.Array) -> pa.Array:
        fractions = pc.all(pc.match_substring_regex(words, r"^-?\d+\.\d+$")).as_py()
        return words.cast(pa.float64()) if fractions else words

    return {
        name: map_values(split_cells(column), typed) if holds_lists(name, column) else column
        for name, column in columns.items()
    }


def _id_fields(columns: dict[str, pa.Array], rules: HistoryRules, where: str) -> list[str]:
    """The fields that the config names, or else the likeliest by their lengths and names."""
    if rules.id_fields or rules.likely_ids:
        return list(rules.id_fields or rules.likely_ids)
    lists = [
        name
        for name, column in columns.items()
        if is_list(column.type) and name not in rules.context_fields
    ]
    floats = [name for name in lists if pa.types.is_floating(leaf_type(columns[name].type))]
    lists = [name for name in lists if name not in floats] or list(filter(_LIKE_IDS.search, floats))
    if not lists:
        raise InputError(
            f"{where} has no field with a list of ids, only {', '.join(columns) or 'the user'}. "
            "If each row is one event, set `events: {item_field: ...}`, with any `time_field`."
        )
    lists = [name for name in lists if lengths_of(columns[name]).max() > 1] or lists
    lists = [name for name in lists if not _LIKE_TIMES.search(name)] or lists
    named = [name for name in lists if _LIKE_IDS.search(name)] or lists
    return sorted(named, key=lambda name: "item" not in name.lower())


def _find_roles(histories: Histories, rules: HistoryRules, where: str) -> None:
    """A field that fits both roles here, as in histories of one item, is left to other tables."""
    items = histories.id_fields[0]
    lengths = histories.lengths
    histories.context |= set(rules.context_fields) & histories.fields.keys()
    for name, column in histories.fields.items():
        if name in histories.context:
            continue
        sizes = lengths_of(column)
        misfits = (sizes != lengths) & (sizes > 0)
        if not misfits.any():
            if name in histories.id_fields or sizes.max() > 1:
                histories.parallel.add(name)
        elif sizes.max() <= 1 and name not in histories.id_fields:
            histories.context.add(name)
        else:
            row = int(misfits.argmax())
            raise InputError(
                f"{where}: user {histories.users[row]} has {lengths[row]} values in {items!r} and "
                f"{sizes[row]} in {name!r}. Make them equally long, leave one out with "
                "`features_to_consider`, or name it in `context_fields`."
            )


def _oov_events(histories: Histories, oov_token: int | None) -> np.ndarray | None:
    """Marks the events whose id is out of vocabulary, or whose item is missing."""
    marks = None
    for name in histories.fields.keys() & set(histories.id_fields):
        values = plain_ids(histories.fields[name].flatten())
        plain = values.type == pa.int64() and not values.null_count
        if plain and (oov_token is None or oov_token not in values.to_numpy()):
            continue
        unwanted = values.is_null() if name == histories.id_fields[0] else pa.scalar(False)
        if oov_token is not None and values.type in (pa.int64(), TEXT):
            token = oov_token if values.type == pa.int64() else str(oov_token)
            unwanted = pc.or_kleene(unwanted, pc.equal(values, token)).fill_null(False)
        if isinstance(unwanted, pa.Array) and unwanted.true_count:
            marks = histories.mark_events(marks, name, unwanted.to_numpy(zero_copy_only=False))
    return marks
