"""Ingest of the `items` kind."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.ragged import Ragged, offsets_of
from raydata.core.store.base import Built
from raydata.core.store.chunks import ChunkWriter, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.formats.arrays import given_files, load_array
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_lists,
    as_scalars,
    as_text,
    ids_as_text,
    is_list,
    leaf_type,
    map_values,
)
from raydata.formats.dates import DATE_TYPE
from raydata.formats.options import find_column
from raydata.formats.reading import Reading, Tables, list_data
from raydata.sequences import fields as common
from raydata.sequences.config import ItemsConfig
from raydata.sequences.tokenizing import Tokenizer, prepare_tokenizer

TOKENS = "text_tokens"


def build(config: ItemsConfig, run: Ingestion) -> Built:
    options = ("category_maps", "embedding_map", "text_fields", "num_placeholder_tokens_map")
    named = [name for option in options for name in getattr(config, option)]
    fields = common.Fields(config, config.item_id_field, named)
    files = list_data(config.data_folder, run, config.file_format, config.limit_files)
    wants = fields.wants(ids=(*config.category_maps, *config.text_fields), needed=named)
    reading = Reading(run, files, wants, config.task_bytes)
    writer = _Writer(
        config,
        fields,
        {fields.name(n): _category_map(m, run.shards) for n, m in config.category_maps.items()},
        {fields.name(n): _embeddings(m, run.shards) for n, m in config.embedding_map.items()},
        prepare_tokenizer(config.tokenizer_config, run.shards) if config.tokenizer_config else None,
    )
    results = [result for _, result in reading.map("write", writer, writer.key(), group="items")]
    counts = sum((Counter(result["counts"]) for result in results), Counter[str]())
    stats = common.merge_fields(result["fields"] for result in results)
    if not config.preprocessing_functions:
        checked = {o: getattr(config, o) for o in (*options, "features_to_consider", "feature_map")}
        common.check_named(checked, fields, map(fields.name, reading.types))
    if not (splits := join_splits(result["splits"] for result in results)):
        raise InputError(
            f"No item is left of {config.data_folder}. Check the files and the filters."
        )
    common.require_splits(config, splits)
    sizes = {split: count_rows(written) for split, written in splits.items()}
    for found in stats.values():  # a field that some rows lack altogether is empty in them
        found["min_length"] *= found.pop("rows") == sum(sizes.values())
        found["float"] |= not found["min_length"] and found["max_length"] == 1 and not found["text"]
    common.tensor_types(config, stats)
    content = {
        "splits": splits,
        "fields": stats,
        "id_field": fields.id_field,
        "tokenizer": writer.tokenizer,
    }
    maps = [*config.category_maps.values(), *config.embedding_map.values()]
    return Built(
        content=content,
        content_id=digest(content),
        splits=sizes,
        rows=sum(sizes.values()),
        sources=[*reading.files, *given_files(maps)],
        counts=dict(counts),
        details={"fields": stats, "detected": reading.describe()},
    )


def _category_map(source: Any, shards: Shards) -> Shard:
    mapping = source
    if isinstance(source, str):
        try:
            mapping = json.loads(storage.read_bytes(storage.require(source).uri))
        except ValueError as error:
            raise InputError(f"{source} is not JSON ({error}). Fix it.") from None
    if not isinstance(mapping, Mapping) or not all(isinstance(n, int) for n in mapping.values()):
        raise InputError(f"`category_maps`: {source!s:.80} should map values to integers.")
    columns = {
        "value": pa.array(map(str, mapping), TEXT),
        "id": pa.array(mapping.values(), pa.int64()),
    }
    return shards.put_table(pa.table(columns))


def _embeddings(source: Any, shards: Shards) -> Shard:
    if (array := load_array(source, "embedding_map")).ndim != 2:
        raise InputError(f"`embedding_map` has the shape {array.shape}. Give an ids x d array.")
    return shards.put_arrays(rows=array.astype(np.float32, copy=False))


@dataclass(frozen=True)
class _Writer:
    config: ItemsConfig
    fields: common.Fields
    categories: dict[str, Shard]
    embeddings: dict[str, Shard]
    tokenizer: dict[str, Any] | None

    def key(self) -> Any:
        options = {"oov_token", "text_fields", "num_placeholder_tokens_map", "chunk_rows"}
        shaping = self.config.model_dump(
            include=options | {"val_ratio", "test_ratio", "split_seed"}
        )
        return [shaping, self.fields.key(), self.categories, self.embeddings, self.tokenizer]

    def __call__(self, shards: Shards, split: str, tables: Tables) -> dict[str, Any]:
        tokenize = Tokenizer(self.tokenizer, shards) if self.tokenizer else None
        writers: dict[str, ChunkWriter] = defaultdict(
            lambda: ChunkWriter(shards, self.config.chunk_rows)
        )
        counts, stats = Counter[str](), dict[str, Any]()
        for data, table in tables:
            table = self.fields.prepare(table, data, counts)
            # Embeddings and tokens can be far larger than the rows that they come from.
            for start in range(0, table.num_rows, 4096):
                part = table.slice(start, 4096)
                ids = array_of(part, self.fields.id_field)
                columns = self._features(part, shards, tokenize, data.uri, counts)
                for name, column in columns.items():
                    rows = stats.get(name, {}).get("rows", 0) + len(column)
                    common.note_field(stats, name, column)
                    text = leaf_type(column.type) == TEXT or stats[name].get("text", False)
                    stats[name] |= {"rows": rows, "text": text}
                stored = pa.table(common.store_ids(ids, data.dialect is not None) | columns)
                for own, rows in common.split_rows(stored, ids, split, self.config).items():
                    writers[own].add(rows)
        written = {own: writer.finish() for own, writer in writers.items()}
        return {"splits": written, "fields": stats, "counts": counts}

    def _features(
        self,
        table: pa.Table,
        shards: Shards,
        tokenize: Tokenizer | None,
        where: str,
        counts: Counter[str],
    ) -> dict[str, pa.Array]:
        name_of, id_field = self.fields.name, self.fields.id_field
        columns = {n: as_text(array_of(table, n), n, where) for n in table.column_names}
        for name, shard in self.categories.items():
            raw = columns.get(name, pa.nulls(table.num_rows))
            columns[name] = self._categorise(raw, shards.table(shard), name, where, counts)
        for name, shard in self.embeddings.items():
            ids = as_scalars(
                columns[find_column(name, list(columns), where, "embedding_map")], name, where
            )
            rows = common.look_up(ids, shards.arrays(shard)["rows"], name, "embedding_map", where)
            added = "embedding" if len(self.embeddings) == 1 else f"{name}_embedding"
            if added in columns:
                raise InputError(
                    f"{where} has a field {added!r} already. Rename it with `feature_map`."
                )
            columns[added] = Ragged(
                rows.ravel(), offsets_of(np.full(len(rows), rows.shape[1]))
            ).to_arrow()
        for name, by in self.config.num_placeholder_tokens_map.items():
            if name_of(name) in columns:
                columns[name_of(name)] = common.shifted(columns[name_of(name)], by, name, where)
        ids = columns[id_field]
        if id_field not in {
            *self.categories,
            *map(name_of, self.config.num_placeholder_tokens_map),
        }:
            del columns[id_field]
        if tokenize is not None:
            texts = [n for n, c in columns.items() if leaf_type(c.type) == TEXT]
            texts = list(map(name_of, self.config.text_fields)) or texts
            joined = _joined([columns.pop(name) for name in texts if name in columns], len(ids))
            columns[TOKENS] = tokenize(joined, ids, where)
        return {name: _as_feature(column, name, where) for name, column in columns.items()}

    def _categorise(
        self, column: pa.Array, mapping: pa.Table, name: str, where: str, counts: Counter[str]
    ) -> pa.Array:
        def translate(values: pa.Array) -> pa.Array:
            ids = array_of(mapping, "id").take(
                pc.index_in(ids_as_text(values), array_of(mapping, "value"))
            )
            if ids.null_count and self.config.oov_token is None:
                raise InputError(
                    f"{where}: {name!r} has {values.filter(ids.is_null())[0].as_py()!r}, which its "
                    "category map lacks. Add it, or set `oov_token`."
                )
            counts["unknown_categories"] += ids.null_count
            return ids.fill_null(self.config.oov_token or 0)

        return map_values(column, translate)


def _joined(columns: list[pa.Array], rows: int) -> pa.Array:
    space, empty = pa.scalar(" ", TEXT), pa.scalar("", TEXT)
    parts = [map_values(column, ids_as_text) for column in columns]
    parts = [pc.binary_join(part, space) if is_list(part.type) else part for part in parts]
    joined = pa.nulls(rows, TEXT)
    for part in parts:
        joined = pc.coalesce(pc.binary_join_element_wise(joined, part, space), joined, part)
    return joined.fill_null(empty)


def _as_feature(column: pa.Array, name: str, where: str) -> pa.Array:
    if is_list(column.type) and is_list(column.type.value_type):
        column = map_values(column, lambda steps: as_scalars(steps, name, where))
    if leaf_type(column.type) == DATE_TYPE:
        column = map_values(column, lambda times: pc.divide(times.cast(pa.int64()), 10**6))
    if pa.types.is_boolean(leaf_type(column.type)):
        column = map_values(column, lambda flags: flags.cast(pa.int64()))
    return as_lists(column)
