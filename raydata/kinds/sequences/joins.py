"""Semantic ids and features of items, laid out for the batches of one store of sequences."""

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.kinds.sequences.catalog import Catalog
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import SequenceContent, StoredFeatures
from raydata.kinds.sequences.histories import Rules
from raydata.kinds.sequences.item_tables import ItemTable
from raydata.kinds.sequences.numbering import (
    mapped_values,
    masking_token_of,
    put_catalog,
    read_catalog,
    shift_of,
)
from raydata.records.vocabulary import number_ids, whole_numbers


def usable_items(
    config: SequencesConfig, content: SequenceContent, field: str, digits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a map that a model can write, and their tokens. Holes are not among them."""
    tokens = digits + shift_of(config, content, field)
    masking = masking_token_of(config.masking_token, config.padding_token, content)
    highest = max(content["fields"][field]["max"], masking)
    reserved = (tokens == masking) | (tokens == config.padding_token)
    rows = np.flatnonzero(((digits >= 0) & (tokens <= highest) & ~reserved).all(axis=1))
    return rows, tokens[rows]


def put_catalogs(
    config: SequencesConfig,
    content: SequenceContent,
    rules: Rules,
    maps: dict[str, ItemTable],
    run: Ingestion,
) -> dict[str, Shard]:
    """Also makes room in `content` for the digits of items that no history has."""
    maps = {name: own for name, own in maps.items() if name in content["fields"]}
    for name in maps.keys() & rules.semantic_ids.keys():
        stats = content["fields"][name]
        shift = rules.placeholders[name]
        stats["max"] = int(maps[name].columns["digits"].max()) + shift
        content.setdefault("shifts", {})[name] = shift
    if config.masking_token is None and "masking_token" in rules.reserved:
        content["masking_token"] = rules.reserved["masking_token"]
    catalogs = {}
    for name, own in maps.items():
        rows, tokens = usable_items(config, content, name, own.columns["digits"])
        ids = pa.array(rows) if own.ids is None else own.ids.take(rows)
        catalogs[name] = put_catalog(run.shards, ids, tokens)
        if lost := int((own.columns["digits"] >= 0).all(axis=1).sum()) - len(rows):
            run.warn(
                f"{lost:,} items of `semantic_id_map` have a digit that is reserved, or higher "
                "than any in the histories, and cannot be recommended; set `masking_token` above "
                "all digits, and `num_placeholder_tokens_map` to free the padding token"
            )
    return catalogs


def put_features(
    config: SequencesConfig,
    content: SequenceContent,
    catalogs: dict[str, Shard],
    features: ItemTable,
    run: Ingestion,
) -> StoredFeatures:
    field = content["item_field"]
    ids = features.ids
    assert ids is not None
    if twice := sorted(features.columns.keys() & {*content["fields"], content["user_field"]}):
        raise ConfigError(
            f"Both the histories and `item_features` have {twice[0]!r}. Rename one with "
            "`feature_map`, or list the `fields` to join."
        )
    if field in catalogs:
        catalog = Catalog(*read_catalog(run.shards, catalogs[field]))
        rows = number_ids(catalog.ids.take(catalog.first_items), ids)
        keys = np.arange(len(rows))
    elif field in content["id_maps"]:
        values = mapped_values(run.shards, content, field)
        keys = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
        rows = number_ids(values.drop_null(), ids)
    else:
        whole = whole_numbers(ids)
        if whole is None:
            raise ConfigError(
                f"`item_features` has text among its ids, and {field!r} only integers. "
                "Remove those items."
            )
        keys = whole.to_numpy() + shift_of(config, content, field)
        rows = np.argsort(keys)
        masking = masking_token_of(config.masking_token, config.padding_token, content)
        keys = keys[rows]
        rows[np.isin(keys, [config.padding_token, masking])] = -1
    keys = keys[rows >= 0]
    rows = rows[rows >= 0]
    arrays = {
        name: np.concatenate([column[rows], np.zeros_like(column[:1])])
        for name, column in features.columns.items()
    }
    return StoredFeatures(
        keys=run.shards.put_arrays(keys=keys), arrays=run.shards.put_arrays(**arrays)
    )
