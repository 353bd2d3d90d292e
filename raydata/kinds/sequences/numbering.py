"""What the ids in a store of sequences stand for, and how they carry over to its next ingest."""

import contextlib
from typing import cast

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, StoreError
from raydata.core.store import id_copies
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import SequenceContent
from raydata.records.vocabulary import extended, number_ids, warn_of_moves


def first_free_token(padding_token: int, content: SequenceContent) -> int:
    highest = (own.get("max", 0) for own in content["fields"].values() if own.get("id"))
    return int(max(padding_token, *highest)) + 1


def masking_token_of(given: int | None, padding_token: int, content: SequenceContent) -> int:
    if given is not None:
        return given
    return content.get("masking_token", first_free_token(padding_token, content))


def shift_of(config: SequencesConfig, content: SequenceContent, field: str) -> int:
    """What is added to a field's own ids, to its digits, or to its places in a map."""
    if field in content["id_maps"]:
        return int(content["id_maps"][field]["first_id"])
    given = config.num_placeholder_tokens_map
    shifts = {config.feature_map.get(name, name): by for name, by in given.items()} | given
    return (shifts | content.get("shifts", {})).get(field, 0)


def mapped_values(shards: Shards, content: SequenceContent, field: str) -> pa.Array:
    """The value at each id of a field's map, from 0, with nulls for the reserved ids."""
    own = content["id_maps"][field]
    values = array_of(shards.table(own["file"]), "value")
    return pa.concat_arrays([pa.nulls(own["first_id"], values.type), values])


def _id_maps(content: SequenceContent) -> list[Shard]:
    return [id_map["file"] for id_map in content["id_maps"].values()]


def put_catalog(shards: Shards, ids: pa.Array, tokens: np.ndarray) -> Shard:
    rows = pa.FixedSizeListArray.from_arrays(tokens.reshape(-1), tokens.shape[1])
    return shards.put_table(pa.table({"id": ids, "tokens": rows}))


def read_catalog(shards: Shards, file: Shard) -> tuple[pa.Array, np.ndarray]:
    table = shards.table(file)
    tokens = array_of(table, "tokens")
    return array_of(table, "id"), tokens.flatten().to_numpy().reshape(-1, tokens.type.list_size)


class Numbering:
    """The store that an ingest replaces, if there is one."""

    def __init__(self, config: SequencesConfig, run: Ingestion) -> None:
        self._config = config
        self._run = run
        self._before: SequenceContent | None = None
        #: With `keep_ids`, the masking token, which no id may take.
        self._masking = config.masking_token if config.keep_ids else None
        if previous := run.previous(config.kind, needed=config.keep_ids):
            self._before = cast(SequenceContent, previous["content"])
            given = previous["config"]
            if config.keep_ids:
                id_copies.restore(run.shards, _id_maps(self._before))
            if config.keep_ids and self._masking is None:
                tokens = given.get("masking_token"), given.get("padding_token", 0)
                self._masking = masking_token_of(*tokens, self._before)

    def id_map(self, field: str, values: pa.Array, first_id: int) -> pa.Array:
        """A field's values in the order to number them, from `first_id`."""
        before = self._before
        kept = 0
        if self._config.keep_ids and before and before["fields"].get(field):
            if field not in before["id_maps"] or before["id_maps"][field]["first_id"] != first_id:
                raise ConfigError(
                    f"`keep_ids`: the ids of {field!r} cannot stay, as they are now numbered in "
                    f"another way, from {first_id}. Undo what changed its type or the reserved "
                    "tokens, or ingest into another folder."
                )
            old = mapped_values(self._run.shards, before, field)[first_id:]
            values = extended(old, values)
            kept = len(old)
        if self._masking is not None and kept <= (at := self._masking - first_id) < len(values):
            values = pa.concat_arrays([values[:at], pa.nulls(1, values.type), values[at:]])
        return values

    def keep_masking_token(self, content: SequenceContent) -> None:
        """Also widens each map's range to all of its ids, so that no embedding has to shrink."""
        config = self._config
        token = self._masking
        if not config.keep_ids:
            return
        for name, own in content["id_maps"].items():
            stats = content["fields"][name]
            last = len(mapped_values(self._run.shards, content, name)) - 1
            stats["min"] = own["first_id"]
            stats["max"] = last
        if token is None or config.masking_token is not None or "masking_token" in content:
            return
        free = first_free_token(config.padding_token, content)
        for name, stats in content["fields"].items():
            raw = stats.get("id") and name not in content["id_maps"]
            if raw and stats.get("min", 0) <= token <= stats.get("max", 0):
                self._run.warn(
                    f"the ids of {name!r} are your own, and have reached the masking token, so "
                    f"that moved from {token} to {free}; set `masking_token` above all ids to come"
                )
                return
        if token != free:
            content["masking_token"] = token

    def save_copies(self, content: SequenceContent) -> None:
        if self._config.keep_ids:
            id_copies.save(self._run.shards, _id_maps(content))

    def warn_of_moves(self, content: SequenceContent) -> None:
        before = self._before
        run = self._run
        if before is None:
            return
        with contextlib.suppress(StoreError):  # the earlier store is damaged
            for name in before["id_maps"].keys() & content["id_maps"].keys():
                if before["id_maps"][name] != content["id_maps"][name]:
                    maps = (mapped_values(run.shards, own, name) for own in (before, content))
                    warn_of_moves(run.warn, repr(name), *maps)
            for name, file in content.get("catalogs", {}).items():
                if (old := before.get("catalogs", {}).get(name, file)) != file:
                    self._warn_of_new_digits(name, old, file)

    def _warn_of_new_digits(self, name: str, old: Shard, new: Shard) -> None:
        (old_ids, before), (ids, now) = (read_catalog(self._run.shards, one) for one in (old, new))
        places = number_ids(old_ids, ids)
        before = before[places >= 0]
        now = now[places[places >= 0]]
        if moved := int((before != now).any(1).sum()) if before.shape == now.shape else len(now):
            self._run.warn(
                f"{moved:,} of the {len(now):,} items in {name!r} have other digits than before, "
                "so earlier checkpoints misread them; set `keep_ids: true` in the items' config"
            )
