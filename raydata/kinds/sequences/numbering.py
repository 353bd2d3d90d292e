"""How ids and categories get their numbers, and how these carry over to a store's next ingest."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.findings import Findings
from raydata.core.presence import read_gone
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.formats.columns import TEXT, array_of, narrow_ids, sort_ids
from raydata.kinds.sequences.catalog import read_catalog
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import (
    IdMap,
    SequenceContent,
    first_free_token,
    mapped_values,
    masking_token_of,
    shift_of,
)
from raydata.kinds.sequences.memory import EarlierHistories
from raydata.records.value_checks import show_folded, usual_spellings
from raydata.records.vocabulary import Match, Vocabulary, distinct_ids


class FieldValues(NamedTuple):
    """The distinct values of a field: integers if all are, and otherwise text."""

    #: One for each number, in order.
    entries: pa.Array
    #: All that the files have.
    spellings: pa.Array
    #: How those find their entries.
    match: Match


def id_values(spellings: pa.Array, as_spelled: bool) -> FieldValues:
    spellings = sort_ids(spellings) if spellings.type == TEXT else distinct_ids([spellings])
    if as_spelled or spellings.type != TEXT:
        return FieldValues(spellings, spellings, "exact" if as_spelled else "id")
    return FieldValues(sort_ids(Vocabulary.fit([spellings]).entries.cast(TEXT)), spellings, "id")


def category_values(spellings: pa.Array, field: str, findings: Findings) -> FieldValues:
    spellings = sort_ids(spellings)
    usual = usual_spellings(dict.fromkeys(spellings.to_pylist(), 1))
    show_folded(findings.show_guess, usual, f"the field {field!r}")
    return FieldValues(sort_ids(pa.array(set(usual.values()), TEXT)), spellings, "word")


class EarlierIds:
    """The numbers that a store has given, which an ingest only adds to."""

    def __init__(
        self, config: SequencesConfig, earlier: EarlierHistories | None, run: Ingestion
    ) -> None:
        self._config = config
        self._run = run
        self._earlier = earlier if config.keep_ids else None
        #: With those of the fields that are gone.
        self._maps = dict(self._earlier.memory["id_maps"]) if self._earlier else {}
        gone = self._earlier.memory.get("gone_items") if self._earlier else None
        #: The tokens of the items that only earlier versions had.
        self.gone_items = read_gone(run.shards, gone)
        #: The masking token, which no id may take.
        self._masking = config.masking_token
        if self._earlier and self._masking is None:
            before = self._earlier.config
            token = masking_token_of(
                before.masking_token, before.padding_token, self._earlier.content
            )
            self._masking = None if token == config.padding_token else token

    def id_map(
        self, field: str, later: FieldValues, first_id: int, mapped: Collection[str], is_items: bool
    ) -> pa.Array:
        """A field's values in the order to number them, from `first_id`.

        `mapped` names all fields that get a map now. Any other may have been renamed to `field`.
        """
        values = later.entries.cast(TEXT)
        kept = 0
        name = self._earlier_name(field, later, mapped, is_items)
        if name is not None:
            if self._maps[name]["first_id"] != first_id:
                raise _cannot_keep(field, f"they would now be numbered from {first_id}")
            values = self._entries(name)
            kept = len(values)
            self._maps[field] = self._maps.pop(name)
            values = _extended(values, later)
        if self._masking is None:
            return values
        gap = self._masking - first_id
        if kept <= gap < len(values):
            values = pa.concat_arrays([values[:gap], pa.nulls(1, values.type), values[gap:]])
        return values

    def note_items(
        self, entries: pa.Array, first_id: int, met: FieldValues, *, only_grew: bool
    ) -> None:
        """The items' map, and the items of all events, or with `only_grew` of the new ones."""
        if self._earlier is None:
            return
        is_gone = entries.is_valid().to_numpy(zero_copy_only=False).copy()
        if only_grew:
            is_gone &= np.isin(first_id + np.arange(len(entries)), self.gone_items)
        if is_gone.any():
            numbers = Vocabulary(entries, match=met.match).numbers(met.spellings.cast(TEXT))
            is_gone[numbers[numbers >= 0]] = False
        self.gone_items = first_id + np.flatnonzero(is_gone)

    def _entries(self, name: str) -> pa.Array:
        return array_of(self._run.shards.table(self._maps[name]["file"]), "value")

    def _earlier_name(
        self, field: str, later: FieldValues, mapped: Collection[str], is_items: bool
    ) -> str | None:
        """A renamed field is known by its role, or by sharing most of its values."""
        if field in self._maps:
            return field
        gone = [name for name in self._maps if name not in mapped]
        if is_items and self._earlier and self._earlier.content["item_field"] in gone:
            return self._earlier.content["item_field"]
        shares = {}
        for name in gone:
            entries = self._entries(name)
            is_known = Vocabulary(entries, match=later.match).numbers(later.entries) >= 0
            shares[name] = is_known.sum() / max(min(len(entries), len(is_known)), 1)
        likeliest = max(shares, key=shares.__getitem__, default=None)
        return likeliest if likeliest is not None and shares[likeliest] >= 0.5 else None

    def maps_after(self, content: SequenceContent) -> dict[str, IdMap]:
        return self._maps | content["id_maps"]

    def require_kept(self, content: SequenceContent) -> None:
        """Refuse a field whose ids have become other tokens, whatever its map says."""
        earlier = self._earlier
        if earlier is None:
            return
        before = earlier.content
        names = {name: name for name in content["fields"].keys() & before["fields"].keys()}
        names.setdefault(content["item_field"], before["item_field"])
        for name, old_name in names.items():
            old_stats = before["fields"][old_name]
            if "max" not in old_stats or "max" not in content["fields"][name]:
                continue
            was_mapped = old_name in before["id_maps"]
            if was_mapped != (name in content["id_maps"]):
                how = "would no longer have" if was_mapped else "would now need"
                raise _cannot_keep(name, f"they {how} a map from your values to numbers")
            if old_stats.get("id") and before["width"] != content["width"]:
                raise _cannot_keep(name, f"an item would now be {content['width']} token(s)")
            shift = shift_of(self._config, content, name)
            if shift != shift_of(earlier.config, before, old_name):
                raise _cannot_keep(name, f"they would now be shifted by {shift}")
            if old_name in earlier.memory["catalogs"] and name in content.get("catalogs", {}):
                self._require_digits(
                    name, earlier.memory["catalogs"][old_name], content["catalogs"][name]
                )

    def _require_digits(self, name: str, earlier_file: Shard, file: Shard) -> None:
        if earlier_file == file:
            return
        earlier_ids, before = read_catalog(self._run.shards, earlier_file)
        ids, now = read_catalog(self._run.shards, file)
        rows = Vocabulary(ids).numbers(earlier_ids)
        now = now[rows[rows >= 0]]
        if moved := int((before[rows >= 0] != now).any(axis=1).sum()):
            cause = f"`semantic_id_map` gives {moved:,} of {len(now):,} items other digits"
            raise _cannot_keep(name, cause)

    def keep_masking_token(self, content: SequenceContent) -> None:
        """Also widens each map's range to all of its ids, so that no embedding has to shrink."""
        config = self._config
        token = self._masking
        if not config.keep_ids:
            return
        for name, id_map in content["id_maps"].items():
            stats = content["fields"][name]
            highest = len(mapped_values(self._run.shards, content, name)) - 1
            if highest >= id_map["first_id"]:
                stats["min"] = id_map["first_id"]
                stats["max"] = highest
        if token is None or config.masking_token is not None or "masking_token" in content:
            return
        free = first_free_token(config.padding_token, content)
        for name, stats in content["fields"].items():
            has_raw_ids = stats.get("id") and name not in content["id_maps"]
            if has_raw_ids and stats.get("min", 0) <= token <= stats.get("max", 0):
                self._move_masking_token(name, token, free)
                return
        if token != free:
            content["masking_token"] = token

    def _move_masking_token(self, name: str, token: int, free: int) -> None:
        """It may move only if the labels never showed it to a model."""
        assert self._earlier is not None
        problem = f"ids of {name!r} are your own, and have reached the masking token"
        remedy = "`masking_token` above all ids to come"
        labels = self._earlier.config.labels.values()
        if any(label.type not in ("identity", "next_item") for label in labels):
            raise ConfigError(
                f"The {problem}, {token}, which earlier models have learnt. Set {remedy}, or "
                f"ingest with `--fresh` to move it to {free}."
            )
        self._run.warn(f"the {problem}, so that moved from {token} to {free}; set {remedy}")


def _extended(entries: pa.Array, later: FieldValues) -> pa.Array:
    """The entries at their numbers, and then the values that none of them stands for."""
    if later.entries.type != TEXT and narrow_ids(entries).type != TEXT:  # many times faster
        return Vocabulary(narrow_ids(entries)).extend(Vocabulary(later.entries)).entries.cast(TEXT)
    # A map that has both `red` and `Red` leads no third spelling to either.
    for more in (later.entries, later.spellings):
        entries = Vocabulary(entries, match=later.match).extend(Vocabulary(more.cast(TEXT))).entries
    return entries


def _cannot_keep(field: str, cause: str) -> ConfigError:
    return ConfigError(
        f"The store's numbers for {field!r} cannot stay, as {cause}. Undo what changed that, or "
        "ingest with `--fresh` to number them anew, which earlier checkpoints then misread."
    )
