"""From aligned histories to the tokens that are stored."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import offsets_of
from raydata.core.errors import InputError
from raydata.core.store.shards import Shards
from raydata.formats.columns import array_of, lengths_of, map_values
from raydata.kinds.sequences.content import FieldStats
from raydata.kinds.sequences.histories import HELD_OUT, Histories, Rules
from raydata.kinds.sequences.ids import look_up, places_in, shifted, store_ids
from raydata.kinds.sequences.stats import Tally, tally_field
from raydata.records.vocabulary import as_ids, number_ids


class Encoder:
    """Applies the maps, checks for collisions, and keeps what the loader needs to know."""

    def __init__(self, rules: Rules, shards: Shards, tally: Tally) -> None:
        self._rules = rules
        self._digits = {n: shards.arrays(s)["digits"] for n, s in rules.semantic_maps.items()}
        self._values = {n: array_of(shards.table(s), "value") for n, s in rules.id_maps.items()}
        self._ids = {n: array_of(shards.table(s), "id") for n, s in rules.semantic_ids.items()}
        self._featured = rules.featured and array_of(shards.table(rules.featured), "id")
        self._tally = tally

    def unknown_events(self, found: Histories, where: str) -> np.ndarray | None:
        """Marks the events whose item a map lacks, if they are to be dropped."""
        checks: list[tuple[str, str, Any]] = [
            (name, "semantic_id_map", self._has_digits) for name in self._digits
        ]
        if self._rules.featured:
            checks.append((found.id_fields[0], "item_features", self._has_features))
        drop = None
        for name, option, is_known in checks:
            if name not in found.fields or name in found.context:
                continue
            values = found.fields[name].flatten()
            if (known := is_known(name, values)).all():
                continue
            if not self._rules.drop_unknown:
                raise InputError(
                    f"{where}: {name!r} has the item {values[int(known.argmin())].as_py()!r}, "
                    f"which `{option}` lacks. Add it there, or set `unknown_items: drop`."
                )
            lengths = found.lengths
            drop = np.zeros(lengths.sum(), bool) if drop is None else drop
            drop[np.repeat(lengths_of(found.fields[name]) > 0, lengths)] |= ~known
        return drop

    def _has_features(self, _: str, values: pa.Array) -> np.ndarray:
        return number_ids(as_ids(values), self._featured) >= 0

    def _has_digits(self, name: str, values: pa.Array) -> np.ndarray:
        places = number_ids(as_ids(values), self._ids.get(name, len(self._digits[name])))
        if name in self._ids:
            return places >= 0
        holes = (places >= 0) & (self._digits[name][places, :] < 0).any(axis=1)
        # `look_up` says more of an id that lies outside an array.
        return ~holes & ((places >= 0) | (not self._rules.drop_unknown))

    def __call__(self, found: Histories, where: str, from_text: bool) -> pa.Table:
        columns = store_ids(found.users, from_text)
        for name, column in found.fields.items():
            column = self._tokens(name, column, name not in found.context, where)
            roles = FieldStats()
            if name in found.parallel:
                roles["parallel"] = True
            if name in found.context:
                roles["context"] = True
            if name in found.id_fields:
                roles["id"] = True
            stats = tally_field(self._tally, name, column, roles)
            if name in found.id_fields:
                self._refuse_collisions(name, column, stats, found.users, where)
            if _fits_int32(stats):
                column = column.cast(pa.large_list(pa.int32()), safe=False)
            columns[name] = column
        if found.held_out is not None:
            columns[HELD_OUT] = found.held_out
        return pa.table(columns)

    def _tokens(self, name: str, column: pa.Array, parallel: bool, where: str) -> pa.Array:
        rules = self._rules
        if name in self._values:
            places = map_values(column, lambda v: places_in(v, self._values[name]).cast(pa.int64()))
            column = shifted(places, rules.first_id(name), name, where)
        if name in self._digits:
            items = column.flatten()
            if name in self._ids:
                items = pa.array(number_ids(as_ids(items), self._ids[name]).astype(np.int64))
            digits = look_up(items, self._digits[name], name, "semantic_id_map", where)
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
        self, name: str, column: pa.Array, stats: FieldStats, users: pa.Array, where: str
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


def _fits_int32(stats: FieldStats) -> bool:
    if stats["float"] or "max" not in stats:
        return False
    return stats["min"] >= -(2**31) and stats["max"] < 2**31
