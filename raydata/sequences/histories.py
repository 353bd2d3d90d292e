"""From tables of histories to stored ones: align the fields, filter, encode the ids."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.ragged import offsets_of
from raydata.core.store.shards import Shard, Shards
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
from raydata.formats.dates import DATE_TYPE
from raydata.sequences.fields import look_up, note_field, shifted, store_ids

#: How many of a row's last items are to be predicted, in the val and test splits by time.
HELD_OUT = "__held_out__"
_LIKE_IDS = re.compile(r"(?i)item|(^|[\W_])ids?($|[\W_])|seq|token|hist")
_LIKE_TIMES = re.compile(r"(?i)time|date|(^|[\W_])ts($|[\W_])")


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
    #: Tokens for each item.
    width: int
    #: Fields whose values are numbered from a saved list: text, and the items of an event log.
    mapped: tuple[str, ...] = ()
    id_maps: dict[str, Shard] = field(default_factory=dict)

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
    table: pa.Table, rules: Rules, where: str, from_text: bool, counts: Counter[str]
) -> Histories | None:
    """Aligned histories without their out-of-vocabulary events, or None if none is long enough."""
    names = [name for name in table.column_names if name not in (rules.user_field, HELD_OUT)]
    columns = {name: _as_sequence(array_of(table, name), name, where) for name in names}
    if not any(is_list(column.type) for column in columns.values()):
        columns = _split_cells(columns, rules)
    if from_text:
        columns = {
            n: c if n in rules.mapped else map_values(c, narrow_ids) for n, c in columns.items()
        }
    id_fields = _id_fields(columns, rules, where)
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
    counts["oov_events_removed"] += _remove_events(found, rules.oov_token)
    keep = found.lengths >= rules.min_items
    counts["rows_too_short"] += int((~keep).sum())
    if not keep.all():
        mask = pa.array(keep)
        found.users = found.users.filter(mask)
        found.held_out = None if held_out is None else held_out.filter(mask)
        found.fields = {name: column.filter(mask) for name, column in found.fields.items()}
    return found if keep.any() else None


def _as_sequence(column: pa.Array, name: str, where: str) -> pa.Array:
    # A SequenceExample's feature list has a list for each step.
    if is_list(column.type) and is_list(column.type.value_type):
        column = map_values(column, lambda steps: as_scalars(steps, name, where))
    column, leaf = as_text(column, name, where), leaf_type(column.type)
    if leaf == DATE_TYPE:
        return map_values(column, lambda times: pc.divide(times.cast(pa.int64()), 10**6))
    if pa.types.is_boolean(leaf):
        return map_values(column, lambda flags: flags.cast(pa.int64()))
    return column


def _split_cells(columns: dict[str, pa.Array], rules: Rules) -> dict[str, pa.Array]:
    """Lists written into cells of text, such as "3 1 4" or "[3, 1, 4]"."""

    def split(cells: pa.Array) -> pa.Array:
        spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, r"""[][,;|'"]""", " "))
        words = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
        return words.cast(pa.large_list(TEXT))

    def holds_lists(name: str, cells: pa.Array) -> bool:
        if cells.type != TEXT or name in rules.context_fields:
            return False
        numbers = pc.match_substring_regex(cells, r"^\[.*\]$|^-?[\d.]+([ ,;|]+-?[\d.]+)+$")
        return name in (rules.id_fields or rules.likely_ids) or bool(pc.any(numbers).as_py())

    def typed(words: pa.Array) -> pa.Array:
        fractions = pc.all(pc.match_substring_regex(words, r"^-?\d+\.\d+$")).as_py()
        return words.cast(pa.float64()) if fractions else words

    return {n: map_values(split(c), typed) if holds_lists(n, c) else c for n, c in columns.items()}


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
            "If each row is one event, set `events: {item_field: ..., time_field: ...}`."
        )
    lists = [name for name in lists if lengths_of(columns[name]).max() > 1] or lists
    lists = [name for name in lists if not _LIKE_TIMES.search(name)] or lists
    named = [name for name in lists if _LIKE_IDS.search(name)] or lists
    return sorted(named, key=lambda name: "item" not in name.lower())


def _find_roles(found: Histories, rules: Rules, where: str) -> None:
    """A field that fits both roles here, as in histories of one item, is left to other tables."""
    items, lengths = found.id_fields[0], found.lengths
    found.context |= set(rules.context_fields) & found.fields.keys()
    for name, column in found.fields.items():
        own = lengths_of(column)
        misfits = (own != lengths) & (own > 0)
        if name in found.context:
            continue
        if not misfits.any():
            found.parallel |= {name} if name in found.id_fields or own.max() > 1 else set()
        elif own.max() <= 1 and name not in found.id_fields:
            found.context.add(name)
        else:
            row = int(misfits.argmax())
            raise InputError(
                f"{where}: user {found.users[row]} has {lengths[row]} values in {items!r} and "
                f"{own[row]} in {name!r}. Make them equally long, leave one out with "
                "`features_to_consider`, or name it in `context_fields`."
            )


def _remove_events(found: Histories, oov_token: int | None) -> int:
    """Remove events whose id is out of vocabulary, or whose item is missing."""
    lengths, drop = found.lengths, None
    for name in found.fields.keys() & set(found.id_fields):
        values = found.fields[name].flatten()
        unwanted = values.is_null() if name == found.id_fields[0] else pa.scalar(False)
        if oov_token is not None and values.type in (pa.int64(), TEXT):
            token = oov_token if values.type == pa.int64() else str(oov_token)
            unwanted = pc.or_kleene(unwanted, pc.equal(values, token)).fill_null(False)
        if isinstance(unwanted, pa.Array) and unwanted.true_count:
            drop = np.zeros(lengths.sum(), bool) if drop is None else drop
            has_field = np.repeat(lengths_of(found.fields[name]) > 0, lengths)
            drop[has_field] |= unwanted.to_numpy(zero_copy_only=False)
    if drop is None:
        return 0
    kept = np.diff(offsets_of(~drop)[offsets_of(lengths)])
    for name in found.fields.keys() - found.context:
        present = lengths_of(found.fields[name]) > 0
        values = found.fields[name].flatten().filter(~drop[np.repeat(present, lengths)])
        found.fields[name] = pa.LargeListArray.from_arrays(offsets_of(kept * present), values)
    return int(drop.sum())


def text_fields(found: Histories) -> set[str]:
    return {name for name, column in found.fields.items() if leaf_type(column.type) == TEXT}


def distinct_values(found: Histories, name: str) -> pa.Array:
    return pc.unique(ids_as_text(found.fields[name].flatten())).drop_null()


class Encoder:
    """Applies the maps, checks for collisions, and keeps what the loader needs to know."""

    def __init__(self, rules: Rules, shards: Shards) -> None:
        self._rules = rules
        self._digits = {n: shards.arrays(s)["digits"] for n, s in rules.semantic_maps.items()}
        self._values = {n: array_of(shards.table(s), "value") for n, s in rules.id_maps.items()}
        self.stats: dict[str, Any] = {}

    def __call__(self, found: Histories, where: str, from_text: bool) -> pa.Table:
        columns = store_ids(found.users, from_text)
        for name, column in found.fields.items():
            column = self._tokens(name, column, name not in found.context, where)
            stats = note_field(self.stats, name, column)
            roles = {"parallel": found.parallel, "context": found.context, "id": found.id_fields}
            self.stats[name] |= {role: True for role, names in roles.items() if name in names}
            if name in found.id_fields:
                self._refuse_collisions(name, column, stats, found.users, where)
            if (
                stats.get("min", 2**31) >= -(2**31)
                and stats.get("max", 2**31) < 2**31
                and not stats["float"]
            ):
                column = column.cast(pa.large_list(pa.int32()), safe=False)
            columns[name] = column
        return pa.table(columns | ({} if found.held_out is None else {HELD_OUT: found.held_out}))

    def _tokens(self, name: str, column: pa.Array, parallel: bool, where: str) -> pa.Array:
        rules = self._rules
        if name in self._values:
            places = map_values(
                column, lambda v: pc.index_in(ids_as_text(v), self._values[name]).cast(pa.int64())
            )
            column = shifted(places, rules.first_id(name), name, where)
        if name in self._digits:
            digits = look_up(column.flatten(), self._digits[name], name, "semantic_id_map", where)
            column = pa.LargeListArray.from_arrays(
                offsets_of(lengths_of(column) * rules.width), digits.ravel()
            )
        elif parallel and rules.width > 1:  # each value stays beside all the digits of its item
            values = column.flatten()
            values = values.take(np.repeat(np.arange(len(values)), rules.width))
            column = pa.LargeListArray.from_arrays(
                offsets_of(lengths_of(column) * rules.width), values
            )
        if name in self._values:
            return column
        return shifted(column, rules.placeholders.get(name, 0), name, where)

    def _refuse_collisions(
        self, name: str, column: pa.Array, stats: dict[str, Any], users: pa.Array, where: str
    ) -> None:
        for option, token in self._rules.reserved.items():
            if not stats.get("min", token + 1) <= token <= stats.get("max", token):
                continue
            if (at := pc.index(column.flatten(), token).as_py()) >= 0:
                user = users[int(np.searchsorted(np.cumsum(lengths_of(column)), at, "right"))]
                room = max(self._rules.reserved.values()) + 1
                raise InputError(
                    f"{where}: user {user} has the id {token} in {name!r}, and that is the "
                    f"`{option}`. Shift the ids with `num_placeholder_tokens_map: "
                    f"{{{name}: {max(room, 1)}}}`, or choose another `{option}`. If the field "
                    "holds no ids, name those that do in `id_fields`."
                )
