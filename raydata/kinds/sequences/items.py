"""Ingest of the `items` kind: number categories, look up embeddings and tokenise text."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.base import AnyStore, Built
from raydata.core.store.chunks import SplitWriter, Written, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes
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
    narrow_ids,
    standardise,
)
from raydata.formats.files import DataFile
from raydata.formats.options import ReadOptions, find_column, match_column
from raydata.kinds.sequences.changes import VersionRows, count_changes, require_same_splits
from raydata.kinds.sequences.config import ItemsConfig
from raydata.kinds.sequences.content import (
    EMBEDDING,
    TOKENS,
    FieldStats,
    FieldTally,
    ItemContent,
    SavedTokenizer,
    empty_tally,
    join_tallies,
    mark_wide_fields,
    rows_as_lists,
    store_ids,
    tally_field,
)
from raydata.kinds.sequences.fields import (
    Fields,
    as_numbers_or_text,
    date_fields,
    look_up,
    shifted,
    show_roles,
)
from raydata.kinds.sequences.item_tensors import (
    TensorForm,
    add_form,
    in_own_type,
    note_forms,
    tensor_forms,
)
from raydata.kinds.sequences.semantic import JOINED_TEXT, add_semantic_ids, kept_digits
from raydata.kinds.sequences.splitting import (
    GivenSplits,
    add_values,
    refuse_split_names,
    split_rows,
)
from raydata.kinds.sequences.tokenizing import TextTokenizer, put_tokenizer
from raydata.records.names import names_an_id
from raydata.records.table import Blocks, RoleTable
from raydata.records.value_checks import listed, warn_of_idle_options
from raydata.records.vocabulary import Match, Vocabulary, require_ids

#: Embeddings and tokens can be far larger than the rows that they come from.
_ROWS_AT_ONCE = 4096
_OPTIONS_THAT_NAME_FIELDS = (
    "category_maps",
    "embedding_map",
    "text_fields",
    "num_placeholder_tokens_map",
)


class ItemFiles(NamedTuple):
    """The files of a config, and how they are read."""

    fields: Fields
    table: RoleTable


class _WrittenItems(TypedDict):
    """The result of one task."""

    splits: dict[str, Written]
    tally: FieldTally
    #: For a field, the number of rows in tables that have it.
    rows: Counter[str]
    #: For a field, a value that its category map lacks.
    unknown: dict[str, str]
    #: The first few distinct values of each field of text.
    words: dict[str, list[object]]
    #: The fields that hold arrays.
    forms: dict[str, TensorForm]


def fields_and_splits(config: ItemsConfig, run: Scan) -> tuple[Fields, GivenSplits, ReadOptions]:
    named = [name for option in _OPTIONS_THAT_NAME_FIELDS for name in getattr(config, option)]
    if config.semantic_ids and config.semantic_ids.vectors:
        named.append(config.semantic_ids.vectors)
    fields = Fields(config, config.item_id_field, named, run)
    options = fields.read_options([*config.category_maps, *config.text_fields], named)
    return fields, *fields.find_splits(run, options)


def item_files(config: ItemsConfig, run: Scan) -> ItemFiles:
    fields, splits, options = fields_and_splits(config, run)
    table = RoleTable(
        run,
        splits.files,
        options,
        task_bytes=config.task_bytes,
        leave_out="name only the others in `features_to_consider`",
        receipts=True,
        follows_files=True,
    )
    return ItemFiles(fields, table)


def build(config: ItemsConfig, previous: AnyStore | None, run: Ingestion) -> Built[ItemContent]:
    """`previous` is the version whose ids and splits are to be kept."""
    fields, table = item_files(config, run)
    writer = _ItemWriter.prepare(config, fields, run.shards)
    results: list[_WrittenItems] = [
        result for _, result in table.map("write", writer, writer.key(), version=4, group="items")
    ]
    if not config.preprocessing_functions:
        options = [*_OPTIONS_THAT_NAME_FIELDS, "features_to_consider", "feature_map"]
        named = {option: getattr(config, option) for option in options}
        fields.require_named(named, [fields.name(name) for name in table.types])
    splits = join_splits(result["splits"] for result in results)
    if not splits:
        raise InputError(
            f"No item is left of {config.data_folder}. Check the files and the filters."
        )
    if config.splits.held_out:
        config.splits.require_filled(splits, "items", source=config.data_folder)
    sizes = count_rows(splits)
    rows = sum(sizes.values())
    tally = join_tallies(result["tally"] for result in results)
    for name, stats in tally["fields"].items():
        if sum(result["rows"].get(name, 0) for result in results) < rows:
            stats["min_length"] = 0
        if stats["min_length"] == 0 and stats["max_length"] == 1 and not stats["text"]:
            stats["float"] = True  # so that NaN can fill the gaps
    mark_wide_fields(tally)
    note_forms(tally["fields"], [result["forms"] for result in results])
    words: dict[str, list[object]] = {}
    for result in results:
        for name, values in result["words"].items():
            add_values(words, name, values)
    refuse_split_names(config, words)
    content = ItemContent(
        splits=splits, fields=tally["fields"], id_field=fields.id_field, tokenizer=writer.tokenizer
    )
    fields.require_compared(table.types)

    roles = _roles(config, fields, content)
    show_roles(roles, run)
    _warn_of_unknown_categories(config, results, run)
    fields.review(tally, run)
    _review_options(config, roles["text"], run)

    counts: dict[str, int | float] = dict(+tally["counts"])
    before = previous if config.keep_ids else None
    memory = kept_digits(before.manifest if before else None, run.shards)
    if config.semantic_ids:
        vectors = fields.name(config.semantic_ids.vectors or EMBEDDING)
        of_digits, memory = add_semantic_ids(config, content, vectors, memory, run)
        counts |= of_digits
    content_id = digest(content)
    if fields.split_column:
        content["split_column"] = fields.split_column
    maps = [*config.category_maps.values(), *config.embedding_map.values()]
    return Built(
        content=content,
        content_id=content_id,
        splits=sizes,
        rows=rows,
        sources=[*table.files, *given_files(maps)],
        counts=counts,
        details={"fields": tally["fields"], "detected": table.describe()},
        memory=memory,
        changes=_changes(config, content, table, previous, run) if previous else None,
    )


def _changes(
    config: ItemsConfig, content: ItemContent, table: RoleTable, previous: AnyStore, run: Ingestion
) -> Changes | None:
    is_resplit = config.splits != previous.config.splits
    before = VersionRows(previous.content["splits"])
    changes = count_changes("items", before, VersionRows(content["splits"]), is_resplit, run)
    is_named = "split_column" in content or any(part.group != "train" for part in table.parts())
    if changes and config.splits.has_ratios and not (is_resplit or is_named):
        require_same_splits(config, changes, may_be_folded=False)
    return changes


def _roles(config: ItemsConfig, fields: Fields, content: ItemContent) -> dict[str, list[str]]:
    categories = set(map(fields.name, config.category_maps))
    roles = defaultdict[str, list[str]](list, item=[content["id_field"]])
    for name, stats in content["fields"].items():
        if name in categories:
            roles["categories"].append(name)
        elif stats["text"]:
            roles["text"].append(name)
        else:
            roles["lists" if stats["max_length"] > 1 else "numbers"].append(name)
    return roles


def _warn_of_unknown_categories(
    config: ItemsConfig, results: list[_WrittenItems], findings: Findings
) -> None:
    if "oov_token" in config.model_fields_set:
        return
    unknown = {name: value for result in results for name, value in result["unknown"].items()}
    for name, value in unknown.items():
        findings.warn(
            f"values of {name!r} that its category map lacks became {config.oov_token}, such "
            f"as {value!r}; add them, or set `oov_token`"
        )


def _review_options(config: ItemsConfig, text_fields: list[str], findings: Findings) -> None:
    idle = {}
    if config.semantic_ids and config.semantic_ids.encoder:
        if not (text_fields or config.text_fields or config.tokenizer_config):
            raise ConfigError(
                "The items have no text for the `encoder`. Set `vectors` in its place."
            )
        findings.show_guess(f"embedded: {listed(config.text_fields or text_fields)}")
    elif config.tokenizer_config is None:
        idle["text_fields"] = "there is no `tokenizer_config`, and no `encoder`"
    if not config.category_maps:
        idle["oov_token"] = "there are no `category_maps`"
    warn_of_idle_options(findings.warn, config, idle)


@dataclass(frozen=True, kw_only=True)
class _ItemWriter:
    """One task of an ingest."""

    config: ItemsConfig
    fields: Fields
    categories: dict[str, Shard]
    embeddings: dict[str, Shard]
    tokenizer: SavedTokenizer | None

    @classmethod
    def prepare(cls, config: ItemsConfig, fields: Fields, shards: Shards) -> "_ItemWriter":
        """Put the maps and the tokeniser into the store, where the tasks find them."""
        tokenizer = config.tokenizer_config
        return cls(
            config=config,
            fields=fields,
            categories={
                fields.name(name): _put_category_map(source, shards)
                for name, source in config.category_maps.items()
            },
            embeddings={
                fields.name(name): _put_embeddings(source, shards)
                for name, source in config.embedding_map.items()
            },
            tokenizer=put_tokenizer(tokenizer, shards) if tokenizer else None,
        )

    def key(self) -> object:
        return [
            self.config.stage_key("chunks"),
            self.fields.key(),
            self.categories,
            self.embeddings,
            self.tokenizer,
            self._embeds_text,
            "oov_token" in self.config.model_fields_set,
        ]

    @property
    def _embeds_text(self) -> bool:
        return bool(self.config.semantic_ids and self.config.semantic_ids.encoder)

    @property
    def _renumbered(self) -> set[str]:
        """The fields whose stored values are not those of the files."""
        return {*self.categories, *map(self.fields.name, self.config.num_placeholder_tokens_map)}

    def __call__(self, shards: Shards, split: str, blocks: Blocks) -> _WrittenItems:
        tokenize = TextTokenizer(self.tokenizer, shards) if self.tokenizer else None
        writer = SplitWriter(shards, self.config.chunk_rows)
        result = _WrittenItems(
            splits={}, tally=empty_tally(), rows=Counter(), unknown={}, words={}, forms={}
        )
        for named_split, block in self.fields.blocks_by_split(blocks, split):
            table = self.fields.prepare(block, result["tally"]["counts"])
            if table.num_rows and not self.config.is_request:
                self._review(table, block.data, result)
            dates = date_fields(table)
            forms = tensor_forms(table)
            for start in range(0, table.num_rows, _ROWS_AT_ONCE):
                rows = table.slice(start, _ROWS_AT_ONCE)
                rows = standardise(rows, block.data.uri) if forms else rows
                ids = array_of(rows, self.fields.id_field)
                columns = self._features(rows, shards, tokenize, block.data.uri, result)
                for name, column in columns.items():
                    if name == JOINED_TEXT:
                        continue
                    known = FieldStats(text=leaf_type(column.type) == TEXT)
                    if name in dates and pa.types.is_floating(leaf_type(column.type)):
                        known["date"] = True
                    tally_field(result["tally"], name, column, known)
                    result["rows"][name] += len(column)
                for name in (forms.keys() & columns.keys()) - self._renumbered:
                    add_form(result["forms"], name, forms[name])
                    columns[name] = in_own_type(columns[name], forms[name])
                stored = pa.table(store_ids(ids, block.data.dialect is not None) | columns)
                writer.add(split_rows(stored, ids, named_split, self.config.splits))
        result["splits"] = writer.finish()
        return result

    def _review(self, table: pa.Table, data: DataFile, result: _WrittenItems) -> None:
        """Refuse what is no id, and note the values of fields that could name splits."""
        id_field = self.fields.id_field
        column = self.fields.old_name(id_field)
        in_file = match_column(column, data.dialect.columns) if data.dialect else None
        ids = pc.unique(narrow_ids(array_of(table, id_field)))
        require_ids(
            ids, column, self.config.text, lambda value: data.place(in_file or column, value)
        )
        for field in table.schema:
            if field.type == TEXT and field.name != id_field:
                add_values(result["words"], field.name, array_of(table, field.name))

    def _features(
        self,
        rows: pa.Table,
        shards: Shards,
        tokenize: "TextTokenizer | None",
        where: str,
        result: _WrittenItems,
    ) -> dict[str, pa.Array]:
        fields = self.fields
        columns = {name: as_text(array_of(rows, name), name, where) for name in rows.column_names}
        for name, file in self.categories.items():
            values = columns.get(name, pa.nulls(rows.num_rows))
            columns[name] = self._categorise(values, shards.table(file), name, where, result)
        self._add_embeddings(columns, shards, where)
        placeholders = self.config.num_placeholder_tokens_map
        shifts = {fields.name(name): shift for name, shift in placeholders.items()}
        for name in shifts.keys() & columns.keys():
            columns[name] = shifted(columns[name], shifts[name], name, where)
        ids = columns[fields.id_field]
        if fields.id_field not in self.categories and fields.id_field not in shifts:
            del columns[fields.id_field]

        texts = self._text_fields(columns)
        to_embed = {}
        if tokenize is not None or self._embeds_text:
            joined = _joined([columns[name] for name in texts], len(ids))
        if self._embeds_text:
            to_embed[JOINED_TEXT] = joined
            result["tally"]["counts"]["items_without_text"] += pc.equal(joined, "").true_count
        if tokenize is not None:
            columns = {name: column for name, column in columns.items() if name not in texts}
            columns[TOKENS] = tokenize(joined, ids, where)
        lists = {
            name: as_lists(as_numbers_or_text(column, name, where))
            for name, column in columns.items()
        }
        return lists | to_embed

    def _text_fields(self, columns: dict[str, pa.Array]) -> list[str]:
        if self.config.text_fields:
            return [
                name for name in map(self.fields.name, self.config.text_fields) if name in columns
            ]
        return [name for name, column in columns.items() if leaf_type(column.type) == TEXT]

    def _add_embeddings(self, columns: dict[str, pa.Array], shards: Shards, where: str) -> None:
        for name, file in self.embeddings.items():
            added = EMBEDDING if len(self.embeddings) == 1 else f"{name}_{EMBEDDING}"
            if added in columns:
                raise InputError(
                    f"{where} has a field {added!r} already. Rename it with `feature_map`."
                )
            column = columns[find_column(name, list(columns), where, "embedding_map")]
            ids = as_scalars(column, name, where)
            vectors = look_up(ids, shards.arrays(file)["rows"], name, "embedding_map", where)
            columns[added] = rows_as_lists(vectors)

    def _categorise(
        self, column: pa.Array, mapping: pa.Table, name: str, where: str, result: _WrittenItems
    ) -> pa.Array:
        match: Match = "id" if name == self.fields.id_field or names_an_id(name) else "word"
        categories = Vocabulary(
            array_of(mapping, "value"), match=match if self.config.fold_case else "exact"
        )
        # By default such values become 0, which must then stand for nothing else.
        is_unset = "oov_token" not in self.config.model_fields_set and not self.config.is_request
        is_taken = is_unset and pc.index(mapping["id"], 0).as_py() >= 0

        def translate(values: pa.Array) -> pa.Array:
            places = categories.numbers(values)
            ids = array_of(mapping, "id").take(pa.array(places, mask=places < 0))
            unknown = values.filter(places < 0)
            if len(unknown) and self.config.oov_token is None:
                raise InputError(
                    f"{where}: {name!r} has {unknown[0].as_py()!r}, which its category map lacks. "
                    "Add it, or set `oov_token`."
                )
            if len(unknown) and is_taken:
                raise InputError(
                    f"{where}: {name!r} has {unknown[0].as_py()!r}, which its category map lacks, "
                    "and 0 is one of the map's categories. Add it, or set `oov_token` to a free id."
                )
            result["tally"]["counts"]["unknown_categories"] += len(unknown)
            if unknown.null_count < len(unknown):
                result["unknown"][name] = str(unknown.drop_null()[0])
            return ids.fill_null(self.config.oov_token or 0)

        return map_values(column, translate)


def _put_category_map(source: object, shards: Shards) -> Shard:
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


def _put_embeddings(source: object, shards: Shards) -> Shard:
    array = load_array(source, "embedding_map")
    if array.ndim != 2:
        raise InputError(f"`embedding_map` has the shape {array.shape}. Give an ids x d array.")
    return shards.put_arrays(rows=array.astype(np.float32, copy=False))


def _joined(columns: list[pa.Array], rows: int) -> pa.Array:
    """Each row's values as one text, with spaces between them."""
    space = pa.scalar(" ", TEXT)
    empty = pa.scalar("", TEXT)
    parts = [map_values(column, ids_as_text) for column in columns]
    parts = [pc.binary_join(part, space) if is_list(part.type) else part for part in parts]
    joined = pa.nulls(rows, TEXT)
    for part in parts:
        joined = pc.coalesce(pc.binary_join_element_wise(joined, part, space), joined, part)
    return joined.fill_null(empty)
