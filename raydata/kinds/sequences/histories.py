"""Tables of histories, with their fields aligned and their rows filtered."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError
from raydata.core.store.shards import Shard
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    as_scalars,
    as_text,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
    map_values,
    narrow_ids,
)
from raydata.formats.values import DATE_TYPE

#: How many of a row's last items are to be predicted, in the val and test splits by time.
HELD_OUT = "__held_out__"
_LIKE_IDS = re.compile(r"(?i)item|(^|[\W_])ids?($|[\W_])|seq|token|hist")
LIKE_TIMES = re.compile(r"(?i)time|date|(^|[\W_])ts($|[\W_])")


@dataclass(frozen=True, kw_only=True)
class Rules:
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

    @property
    def awaits_maps(self) -> bool:
        return bool(self.mapped) and not self.id_maps

    def first_id(self, name: str) -> int:
        """The id of the first value in a field's map."""
        low = (token + 1 for token in self.reserved.values() if token < 100)
        return self.placeholders.get(name) or max(1, *low)


@dataclass
class Histories:
    users: pa.Array
    #: Lists, all of them. A parallel field that a row lacks is empty there.
    fields: dict[str, pa.Array]
    id_fields: list[str]
    parallel: set[str]
    context: set[str]
    held_out: pa.Array | None

    @property
    def lengths(self) -> np.ndarray:
        return lengths_of(self.fields[self.id_fields[0]])


def tidy(
    table: pa.Table,
    rules: Rules,
    where: str,
    from_text: bool,
    counts: Counter[str],
    unknown: Callable[[Histories, str], np.ndarray | None],
) -> Histories | None:
    """Aligned histories without their out-of-vocabulary events, or None if none is long enough.

    `unknown` marks more events to remove.
    """
    names = [name for name in table.column_names if name not in (rules.user_field, HELD_OUT)]
    columns = {name: as_numbers_or_text(array_of(table, name), name, where) for name in names}
    if not any(is_list(column.type) for column in columns.values()):
        columns = _with_lists(columns, rules)
    if from_text:
        columns = {
            n: c if n in rules.mapped else map_values(c, narrow_ids) for n, c in columns.items()
        }
    id_fields = _id_fields(columns, rules, where)
    if not rules.min_items:  # a history without items is an empty one
        counts["rows_with_item_field"] += table.num_rows * (id_fields[0] in columns)
        items = columns.get(id_fields[0], pa.nulls(table.num_rows))
        columns[id_fields[0]] = as_lists(items)
    if id_fields[0] not in columns:  # no record here has it
        counts["rows_too_short"] += table.num_rows
        return None
    held_out = array_of(table, HELD_OUT) if HELD_OUT in table.column_names else None
    fields = {name: as_lists(column) for name, column in columns.items()}
    scalars = {name for name, column in columns.items() if not is_list(column.type)}
    found = Histories(
        array_of(table, rules.user_field), fields, id_fields, set(), scalars, held_out
    )
    _find_roles(found, rules, where)
    counts["oov_events_removed"] += _remove_events(found, _oov_events(found, rules.oov_token))
    counts["events_of_unknown_items"] += _remove_events(found, unknown(found, where))
    keep = found.lengths >= rules.min_items
    counts["rows_too_short"] += int((~keep).sum())
    counts["events_in_short_rows"] += int(found.lengths[~keep].sum())
    if not keep.all():
        mask = pa.array(keep)
        found.users = found.users.filter(mask)
        found.held_out = None if held_out is None else held_out.filter(mask)
        found.fields = {name: column.filter(mask) for name, column in found.fields.items()}
    return found if keep.any() else None


def as_numbers_or_text(column: pa.Array, name: str, where: str) -> pa.Array:
    """Dates as seconds and flags as integers, in one level of lists at most."""
    # A SequenceExample's feature list has a list for each step.
    if is_list(column.type) and is_list(column.type.value_type):
        column = map_values(column, lambda steps: as_scalars(steps, name, where))
    column = as_text(column, name, where)
    if leaf_type(column.type) == DATE_TYPE:
        return map_values(column, lambda times: pc.divide(times.cast(pa.int64()), 10**6))
    if pa.types.is_boolean(leaf_type(column.type)):
        return map_values(column, lambda flags: flags.cast(pa.int64()))
    return column


def split_cells(cells: pa.Array) -> pa.Array:
    """Lists written into cells of text, such as "3 1 4" or "[3, 1, 4]"."""
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, r"""[][,;|'"]""", " "))
    words = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
    return words.cast(pa.large_list(TEXT))


def _with_lists(columns: dict[str, pa.Array], rules: Rules) -> dict[str, pa.Array]:
    def holds_lists(name: str, cells: pa.Array) -> bool:
        if cells.type != TEXT or name in rules.context_fields:
            return False
        numbers = pc.match_substring_regex(cells, r"^\[.*\]$|^-?[\d.]+([ ,;|]+-?[\d.]+)+$")
        return name in (rules.id_fields or rules.likely_ids) or bool(pc.any(numbers).as_py())

    def typed(words: pa.Array) -> pa.Array:
        fractions = pc.all(pc.match_substring_regex(words, r"^-?\d+\.\d+$")).as_py()
        return words.cast(pa.float64()) if fractions else words

    return {
        n: map_values(split_cells(c), typed) if holds_lists(n, c) else c for n, c in columns.items()
    }


def _id_fields(columns: dict[str, pa.Array], rules: Rules, where: str) -> list[str]:
    if rules.id_fields or rules.likely_ids:
        return list(rules.id_fields or rules.likely_ids)
    lists = [
        name
        for name, column in columns.items()
        if is_list(column.type) and name not in rules.context_fields
        if not pa.types.is_floating(leaf_type(column.type))
    ]
    if not lists:
        raise InputError(
            f"{where} has no field with a list of ids, only {', '.join(columns) or 'the user'}. "
            "If each row is one event, set `events: {item_field: ...}`, with any `time_field`."
        )
    lists = [name for name in lists if lengths_of(columns[name]).max() > 1] or lists
    lists = [name for name in lists if not LIKE_TIMES.search(name)] or lists
    named = [name for name in lists if _LIKE_IDS.search(name)] or lists
    return sorted(named, key=lambda name: "item" not in name.lower())


def _find_roles(found: Histories, rules: Rules, where: str) -> None:
    """A field that fits both roles here, as in histories of one item, is left to other tables."""
    items = found.id_fields[0]
    lengths = found.lengths
    found.context |= set(rules.context_fields) & found.fields.keys()
    for name, column in found.fields.items():
        own = lengths_of(column)
        misfits = (own != lengths) & (own > 0)
        if name in found.context:
            continue
        if not misfits.any():
            if name in found.id_fields or own.max() > 1:
                found.parallel.add(name)
        elif own.max() <= 1 and name not in found.id_fields:
            found.context.add(name)
        else:
            row = int(misfits.argmax())
            raise InputError(
                f"{where}: user {found.users[row]} has {lengths[row]} values in {items!r} and "
                f"{own[row]} in {name!r}. Make them equally long, leave one out with "
                "`features_to_consider`, or name it in `context_fields`."
            )


def _oov_events(found: Histories, oov_token: int | None) -> np.ndarray | None:
    """Marks the events whose id is out of vocabulary, or whose item is missing."""
    lengths = found.lengths
    drop = None
    for name in found.fields.keys() & set(found.id_fields):
        values = found.fields[name].flatten()
        plain = values.type == pa.int64() and not values.null_count
        if plain and (oov_token is None or oov_token not in values.to_numpy()):
            continue
        unwanted = values.is_null() if name == found.id_fields[0] else pa.scalar(False)
        if oov_token is not None and values.type in (pa.int64(), TEXT):
            token = oov_token if values.type == pa.int64() else str(oov_token)
            unwanted = pc.or_kleene(unwanted, pc.equal(values, token)).fill_null(False)
        if isinstance(unwanted, pa.Array) and unwanted.true_count:
            drop = np.zeros(lengths.sum(), bool) if drop is None else drop
            has_field = np.repeat(lengths_of(found.fields[name]) > 0, lengths)
            drop[has_field] |= unwanted.to_numpy(zero_copy_only=False)
    return drop


def _remove_events(found: Histories, drop: np.ndarray | None) -> int:
    if drop is None:
        return 0
    lengths = found.lengths
    kept = np.diff(offsets_of(~drop)[offsets_of(lengths)])
    for name in found.fields.keys() - found.context:
        present = lengths_of(found.fields[name]) > 0
        values = found.fields[name].flatten().filter(~drop[np.repeat(present, lengths)])
        found.fields[name] = pa.LargeListArray.from_arrays(offsets_of(kept * present), values)
    return int(drop.sum())


def text_fields(found: Histories) -> set[str]:
    return {name for name, column in found.fields.items() if leaf_type(column.type) == TEXT}


def distinct_values(found: Histories, name: str) -> pa.Array:
    """As text, unless they are integers, which are far quicker to merge."""
    values = pc.unique(found.fields[name].flatten())
    return (values if values.type == pa.int64() else ids_as_text(values)).drop_null()
