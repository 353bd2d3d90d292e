"""Ingest of the `items` kind."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.arrays import Ragged, offsets_of
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.base import Built
from raydata.core.store.chunks import SplitWriter, Written, count_rows, join_splits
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
from raydata.formats.options import find_column
from raydata.kinds.sequences.config import ItemsConfig
from raydata.kinds.sequences.content import FieldStats, ItemContent, SavedTokenizer
from raydata.kinds.sequences.fields import Fields, check_named
from raydata.kinds.sequences.histories import as_numbers_or_text
from raydata.kinds.sequences.ids import look_up, shifted, store_ids
from raydata.kinds.sequences.review import review_items
from raydata.kinds.sequences.semantic import (
    EMBEDDING,
    JOINED_TEXT,
    add_semantic_ids,
    keep_semantic_ids,
)
from raydata.kinds.sequences.splitting import files_by_split, require_splits, split_rows
from raydata.kinds.sequences.stats import Tally, empty_tally, join_tallies, tally_field
from raydata.kinds.sequences.tokenizing import Tokenizer, prepare_tokenizer
from raydata.records.reading import Reading, Tables

TOKENS = "text_tokens"
#: Embeddings and tokens can be far larger than the rows that they come from.
_ROWS_AT_ONCE = 4096


class _Result(TypedDict):
    splits: dict[str, Written]
    tally: Tally
    #: For a field, the number of rows in tables that have it.
    rows: Counter[str]
    #: For a field, a value that its category map lacks.
    unknown: dict[str, str]


_NAMING_FIELDS = ("category_maps", "embedding_map", "text_fields", "num_placeholder_tokens_map")


def plan_reading(config: ItemsConfig, run: Ingestion) -> tuple[Fields, Reading]:
    named = [name for option in _NAMING_FIELDS for name in getattr(config, option)]
    if config.semantic_ids and config.semantic_ids.vectors:
        named.append(config.semantic_ids.vectors)
    fields = Fields(config, config.item_id_field, named, run.warn)
    read_options = fields.read_options([*config.category_maps, *config.text_fields], named)
    return fields, Reading(run, files_by_split(config, run), read_options, config.task_bytes)


def build(config: ItemsConfig, run: Ingestion) -> Built[ItemContent]:
    fields, reading = plan_reading(config, run)
    writer = _Writer(
        config,
        fields,
        {fields.name(n): _category_map(m, run.shards) for n, m in config.category_maps.items()},
        {fields.name(n): _embeddings(m, run.shards) for n, m in config.embedding_map.items()},
        prepare_tokenizer(config.tokenizer_config, run.shards) if config.tokenizer_config else None,
    )
    results: list[_Result] = [
        result for _, result in reading.map("write", writer, writer.key(), version=2, group="items")
    ]
    if not config.preprocessing_functions:
        checked = {
            o: getattr(config, o) for o in (*_NAMING_FIELDS, "features_to_consider", "feature_map")
        }
        check_named(checked, fields, map(fields.name, reading.types))
    if not (splits := join_splits(result["splits"] for result in results)):
        raise InputError(
            f"No item is left of {config.data_folder}. Check the files and the filters."
        )
    require_splits(config, splits)
    sizes = count_rows(splits)
    tally = join_tallies(result["tally"] for result in results)
    for name, stats in tally["fields"].items():
        if sum(result["rows"].get(name, 0) for result in results) < sum(sizes.values()):
            stats["min_length"] = 0
        if (stats["min_length"], stats["max_length"]) == (0, 1) and not stats["text"]:
            stats["float"] = True  # so that NaN can fill the gaps
    content = ItemContent(
        splits=splits, fields=tally["fields"], id_field=fields.id_field, tokenizer=writer.tokenizer
    )
    unknown = {name: value for result in results for name, value in result["unknown"].items()}
    fields.filter.require_columns(map(fields.name, reading.types), fields.name)
    counts: dict[str, int | float] = dict(+tally["counts"])
    review_items(config, fields, content, tally, unknown, run)
    if config.semantic_ids:
        vectors = fields.name(config.semantic_ids.vectors or EMBEDDING)
        counts |= add_semantic_ids(config, content, vectors, run)
    content_id = digest(content)
    if config.semantic_ids and config.keep_ids:
        keep_semantic_ids(content, run.shards)
    maps = [*config.category_maps.values(), *config.embedding_map.values()]
    return Built(
        content=content,
        content_id=content_id,
        splits=sizes,
        rows=sum(sizes.values()),
        sources=[*reading.files, *given_files(maps)],
        counts=counts,
        details={"fields": tally["fields"], "detected": reading.describe()},
    )


def _category_map(source: Any, shards: Shards) -> Shard:
    mapping = source
    if isinstance(source, str):
        try:
            mapping = json.loads(storage.read_bytes(storage.require(source).uri))
        except ValueError as error:
            raise InputError(f"{source} is not JSON ({error}). Fix it.") from error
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
    fields: Fields
    categories: dict[str, Shard]
    embeddings: dict[str, Shard]
    tokenizer: SavedTokenizer | None

    def key(self) -> Any:
        options = {"oov_token", "text_fields", "num_placeholder_tokens_map", "chunk_rows"}
        shaping = self.config.model_dump(
            include=options | {"val_ratio", "test_ratio", "split_seed"}
        )
        maps = [self.categories, self.embeddings]
        return [shaping, self.fields.key(), *maps, self.tokenizer, self._embeds_text]

    @property
    def _embeds_text(self) -> bool:
        return bool(self.config.semantic_ids and self.config.semantic_ids.encoder)

    def __call__(self, shards: Shards, split: str, tables: Tables) -> _Result:
        tokenize = Tokenizer(self.tokenizer, shards) if self.tokenizer else None
        writer = SplitWriter(shards, self.config.chunk_rows)
        result = _Result(splits={}, tally=empty_tally(), rows=Counter(), unknown={})
        for data, table in tables:
            table = self.fields.prepare(table, data, result["tally"]["counts"])
            for start in range(0, table.num_rows, _ROWS_AT_ONCE):
                part = table.slice(start, _ROWS_AT_ONCE)
                ids = array_of(part, self.fields.id_field)
                columns = self._features(part, shards, tokenize, data.uri, result)
                for name, column in columns.items():
                    if name == JOINED_TEXT:
                        continue
                    is_text = leaf_type(column.type) == TEXT
                    tally_field(result["tally"], name, column, FieldStats(text=is_text))
                    result["rows"][name] += len(column)
                stored = pa.table(store_ids(ids, data.dialect is not None) | columns)
                writer.add(split_rows(stored, ids, split, self.config))
        result["splits"] = writer.finish()
        return result

    def _features(
        self,
        table: pa.Table,
        shards: Shards,
        tokenize: Tokenizer | None,
        where: str,
        result: _Result,
    ) -> dict[str, pa.Array]:
        columns = {n: as_text(array_of(table, n), n, where) for n in table.column_names}
        for name, shard in self.categories.items():
            raw = columns.get(name, pa.nulls(table.num_rows))
            columns[name] = self._categorise(raw, shards.table(shard), name, where, result)
        for name, shard in self.embeddings.items():
            added = "embedding" if len(self.embeddings) == 1 else f"{name}_embedding"
            if added in columns:
                raise InputError(
                    f"{where} has a field {added!r} already. Rename it with `feature_map`."
                )
            column = columns[find_column(name, list(columns), where, "embedding_map")]
            columns[added] = _embedded(column, shards.arrays(shard)["rows"], name, where)
        shifts = {
            self.fields.name(n): by for n, by in self.config.num_placeholder_tokens_map.items()
        }
        for name in shifts.keys() & columns.keys():
            columns[name] = shifted(columns[name], shifts[name], name, where)
        ids = columns[self.fields.id_field]
        if self.fields.id_field not in {*self.categories, *shifts}:
            del columns[self.fields.id_field]
        texts = [name for name, column in columns.items() if leaf_type(column.type) == TEXT]
        texts = list(map(self.fields.name, self.config.text_fields)) or texts
        texts = [name for name in texts if name in columns]
        hidden = {}
        if tokenize is not None or self._embeds_text:
            joined = _joined([columns[name] for name in texts], len(ids))
        if self._embeds_text:
            hidden[JOINED_TEXT] = joined
            result["tally"]["counts"]["items_without_text"] += pc.equal(joined, "").true_count
        if tokenize is not None:
            columns = {name: column for name, column in columns.items() if name not in texts}
            columns[TOKENS] = tokenize(joined, ids, where)
        return {n: as_lists(as_numbers_or_text(c, n, where)) for n, c in columns.items()} | hidden

    def _categorise(
        self, column: pa.Array, mapping: pa.Table, name: str, where: str, result: _Result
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
            result["tally"]["counts"]["unknown_categories"] += ids.null_count
            if len(unknown := values.filter(ids.is_null()).drop_null()):
                result["unknown"][name] = str(unknown[0])
            return ids.fill_null(self.config.oov_token or 0)

        return map_values(column, translate)


def _joined(columns: list[pa.Array], rows: int) -> pa.Array:
    space = pa.scalar(" ", TEXT)
    empty = pa.scalar("", TEXT)
    parts = [map_values(column, ids_as_text) for column in columns]
    parts = [pc.binary_join(part, space) if is_list(part.type) else part for part in parts]
    joined = pa.nulls(rows, TEXT)
    for part in parts:
        joined = pc.coalesce(pc.binary_join_element_wise(joined, part, space), joined, part)
    return joined.fill_null(empty)


def _embedded(column: pa.Array, embeddings: np.ndarray, name: str, where: str) -> pa.Array:
    rows = look_up(as_scalars(column, name, where), embeddings, name, "embedding_map", where)
    return Ragged(rows.ravel(), offsets_of(np.full(len(rows), rows.shape[1]))).to_arrow()
