"""How ids and categories get their numbers, and how these carry over to a store's next ingest."""

import contextlib
from typing import NamedTuple, cast

import pyarrow as pa

from raydata.core.errors import ConfigError, StoreError
from raydata.core.findings import Findings
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.receipts import restore_id_copies, save_id_copies
from raydata.core.store.shards import Shard
from raydata.formats.columns import TEXT, sort_ids
from raydata.kinds.sequences.catalog import read_catalog
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import (
    SequenceContent,
    first_free_token,
    mapped_values,
    masking_token_of,
    match_of,
)
from raydata.records.value_checks import show_folded, usual_spellings
from raydata.records.vocabulary import Match, Vocabulary


class FieldValues(NamedTuple):
    """The distinct texts of a field."""

    #: One for each number, in order.
    entries: pa.Array
    #: All that the files have.
    spellings: pa.Array
    #: How those find their entries.
    match: Match


def id_values(spellings: pa.Array, as_spelled: bool) -> FieldValues:
    spellings = sort_ids(spellings)
    if as_spelled:
        return FieldValues(spellings, spellings, "id")
    return FieldValues(sort_ids(Vocabulary.fit([spellings]).entries.cast(TEXT)), spellings, "id")


def category_values(spellings: pa.Array, field: str, findings: Findings) -> FieldValues:
    spellings = sort_ids(spellings)
    usual = usual_spellings(dict.fromkeys(spellings.to_pylist(), 1))
    show_folded(findings.show_guess, usual, f"the field {field!r}")
    return FieldValues(sort_ids(pa.array(set(usual.values()), TEXT)), spellings, "word")


class EarlierIds:
    """The ids of the store that an ingest replaces, if there is one."""

    def __init__(self, config: SequencesConfig, run: Ingestion) -> None:
        self._config = config
        self._run = run
        self._before: SequenceContent | None = None
        #: With `keep_ids`, the masking token, which no id may take.
        self._masking = config.masking_token if config.keep_ids else None
        previous = run.previous(config.kind)
        if not previous:
            return
        self._before = cast(SequenceContent, previous["content"])
        if config.keep_ids:
            restore_id_copies(run.shards, _id_map_files(self._before))
        if config.keep_ids and self._masking is None:
            self._masking = masking_token_of(
                previous["config"].get("masking_token"),
                previous["config"].get("padding_token", 0),
                self._before,
            )

    def id_map(self, field: str, later: FieldValues, first_id: int) -> pa.Array:
        """A field's values in the order to number them, from `first_id`."""
        values = later.entries
        before = self._before
        kept = 0
        if self._config.keep_ids and before and before["fields"].get(field):
            if field not in before["id_maps"] or before["id_maps"][field]["first_id"] != first_id:
                raise ConfigError(
                    f"`keep_ids`: the ids of {field!r} cannot stay, as they are now numbered in "
                    f"another way, from {first_id}. Undo what changed its type or the reserved "
                    "tokens, or ingest into another folder."
                )
            earlier = mapped_values(self._run.shards, before, field)[first_id:]
            values = earlier
            # A map that has both `red` and `Red` leads no third spelling to either.
            for more in (later.entries, later.spellings):
                values = Vocabulary(values, match=later.match).extend(Vocabulary(more)).entries
            kept = len(earlier)
        if self._masking is None:
            return values
        gap = self._masking - first_id
        if kept <= gap < len(values):
            values = pa.concat_arrays([values[:gap], pa.nulls(1, values.type), values[gap:]])
        return values

    def keep_masking_token(self, content: SequenceContent) -> None:
        """Also widens each map's range to all of its ids, so that no embedding has to shrink."""
        config = self._config
        token = self._masking
        if not config.keep_ids:
            return
        for name, id_map in content["id_maps"].items():
            stats = content["fields"][name]
            stats["min"] = id_map["first_id"]
            stats["max"] = len(mapped_values(self._run.shards, content, name)) - 1
        if token is None or config.masking_token is not None or "masking_token" in content:
            return
        free = first_free_token(config.padding_token, content)
        for name, stats in content["fields"].items():
            has_raw_ids = stats.get("id") and name not in content["id_maps"]
            if has_raw_ids and stats.get("min", 0) <= token <= stats.get("max", 0):
                self._run.warn(
                    f"the ids of {name!r} are your own, and have reached the masking token, so "
                    f"that moved from {token} to {free}; set `masking_token` above all ids to come"
                )
                return
        if token != free:
            content["masking_token"] = token

    def save_copies(self, content: SequenceContent) -> None:
        if self._config.keep_ids:
            save_id_copies(self._run.shards, _id_map_files(content))

    def warn_of_moves(self, content: SequenceContent) -> None:
        before = self._before
        run = self._run
        if before is None:
            return
        with contextlib.suppress(StoreError):  # the earlier store is damaged
            for name in before["id_maps"].keys() & content["id_maps"].keys():
                if before["id_maps"][name] != content["id_maps"][name]:
                    earlier = Vocabulary(mapped_values(run.shards, before, name))
                    match = match_of(name, content.get("categories", ()))
                    now = Vocabulary(mapped_values(run.shards, content, name), match=match)
                    now.warn_of_moves(earlier, repr(name), run.warn)
            for name, file in content.get("catalogs", {}).items():
                earlier_file = before.get("catalogs", {}).get(name, file)
                if earlier_file != file:
                    self._warn_of_new_digits(name, earlier_file, file)

    def _warn_of_new_digits(self, name: str, earlier_file: Shard, file: Shard) -> None:
        earlier_ids, before = read_catalog(self._run.shards, earlier_file)
        ids, now = read_catalog(self._run.shards, file)
        rows = Vocabulary(ids).numbers(earlier_ids)
        before = before[rows >= 0]
        now = now[rows[rows >= 0]]
        moved = int((before != now).any(axis=1).sum()) if before.shape == now.shape else len(now)
        if moved:
            self._run.warn(
                f"{moved:,} of the {len(now):,} items in {name!r} have other digits than before, "
                "so earlier checkpoints misread them; set `keep_ids: true` in the items' config"
            )


def _id_map_files(content: SequenceContent) -> list[Shard]:
    return [id_map["file"] for id_map in content["id_maps"].values()]
