"""What a config of sequences knows of its items from elsewhere: semantic ids, and features."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from raydata.core.arrays import order_by
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.base import MANIFEST, read_manifest
from raydata.core.store.chunks import ChunkReader
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.arrays import given_files, is_array, load_array
from raydata.formats.columns import TEXT, array_of, as_lists, leaf_type, lengths_of, narrow_ids
from raydata.formats.files import columns_of
from raydata.formats.options import ReadOptions, TextOptions, find_column
from raydata.kinds.sequences.config import ItemFeatures
from raydata.kinds.sequences.content import ItemContent
from raydata.kinds.sequences.histories import split_cells
from raydata.kinds.sequences.ids import stored_ids
from raydata.kinds.sequences.item_source import filled
from raydata.kinds.sequences.items import TOKENS
from raydata.kinds.sequences.semantic import SEMANTIC_ID
from raydata.records import named_columns
from raydata.records.value_checks import listed
from raydata.records.vocabulary import first_repeat, fold_ids, join_ids


@dataclass(frozen=True)
class ItemTable:
    #: None for an array, whose items have the ids from 0.
    ids: pa.Array | None
    #: Each has a row for every item.
    columns: dict[str, np.ndarray]
    files: list[File]


def _items_store(uri: str, option: str) -> tuple[ItemContent, list[File]]:
    manifest = read_manifest(uri)
    if manifest["kind"] != "items":
        raise ConfigError(f"`{option}`: {uri} is a {manifest['kind']} store. Name one of items.")
    return manifest["content"], [storage.require(storage.join(uri, MANIFEST))]


def _read_store(uri: str, content: ItemContent, names: list[str]) -> tuple[pa.Array, pa.Table]:
    readers = (ChunkReader(Shards(uri), written) for written in content["splits"].values())
    rows = pa.concat_tables(table for reader in readers for table in reader.tables())
    return narrow_ids(stored_ids(rows)), rows.select(names)


def _checked(table: ItemTable, where: str, fold_case: bool) -> ItemTable:
    assert table.ids is not None
    ids = fold_ids(table.ids) if fold_case else table.ids
    if (repeat := first_repeat(ids)) is not None:
        raise InputError(f"{where} has the item {repeat!r} twice. Keep one row.")
    return replace(table, ids=ids)


def read_features(config: ItemFeatures, fold_case: bool, run: Ingestion) -> ItemTable:
    content, files = _items_store(config.path, "item_features")
    fields = content["fields"]
    usable = [name for name, own in fields.items() if not own["text"] and name != TOKENS]
    names = [find_column(name, usable, config.path, "item_features") for name in config.fields]
    if not names:
        names = [name for name in usable if name != SEMANTIC_ID]
        others = [name for name in fields if name not in names]
        unused = f"; not used: {listed(others)}" if others else ""
        run.show_guess(f"item features: {listed(names)}{unused}")
    if not names:
        raise ConfigError(
            f"{config.path} has no numbers for `item_features`. In its config, embed the text "
            "with `semantic_ids`, or number it with `category_maps`."
        )
    ids, rows = _read_store(config.path, content, names)
    columns = {}
    for name in names:
        dtype, missing = (np.float32, np.nan) if fields[name]["float"] else (np.int64, 0)
        width = fields[name]["max_length"]
        dense = filled(array_of(rows, name), dtype, missing).padded(max(width, 1), missing)
        columns[name] = dense if width > 1 else dense[:, 0]
    return _checked(ItemTable(ids, columns, files), config.path, fold_case)


def read_semantic_ids(source: object, fold_case: bool, run: Ingestion) -> ItemTable:
    """Its one column is `digits`, `[items, width]`."""
    if is_array(source):
        return ItemTable(None, {"digits": digits_of_array(source)}, given_files([source]))
    assert isinstance(source, str)
    if storage.is_folder(source) and storage.stat(storage.join(source, MANIFEST)):
        content, files = _items_store(source, "semantic_id_map")
        if SEMANTIC_ID not in content["fields"]:
            raise ConfigError(f"{source} has no semantic ids. Set `semantic_ids` in its config.")
        ids, rows = _read_store(source, content, [SEMANTIC_ID])
    else:
        files = named_columns.files_of(source, run)
        ids, rows = _read_table(source, files, run)
    digits = np.hstack([_digits(array_of(rows, name), name, source) for name in rows.column_names])
    return _checked(ItemTable(ids, {"digits": digits}, files), source, fold_case)


def digits_of_array(source: object) -> np.ndarray:
    digits = load_array(source, "semantic_id_map")
    if digits.ndim != 2 or not digits.size or (digits != np.floor(digits)).any():
        raise InputError(
            f"`semantic_id_map` is {digits.dtype} of shape {digits.shape}. "
            "Give integers, hierarchies x items."
        )
    return digits.T.astype(np.int64)


def _read_table(source: str, files: list[File], run: Ingestion) -> tuple[pa.Array, pa.Table]:
    first = named_columns.first_file(files, named_columns.Roles(columns={"id": None}))
    names = [name for name in columns_of(first) if name not in first.index_columns]
    if len(names) < 2:
        raise InputError(f"{source} has one column. Give the item's id, and then its digits.")
    run.show_guess(f"{storage.name(source)}: id = {names[0]!r}, digits = {listed(names[1:])}")
    options = ReadOptions(options=TextOptions(), only=tuple(names), ids=(names[0],), hints=("id",))
    plan = named_columns.plan_reading(run, files, options).plan()
    blocks = [block for work in plan for block in named_columns.read_work(options, work)]
    if not blocks:
        raise InputError(f"{source} has no rows. Check the path.")
    tables = [pa.table({name: b.complete(name, "a digit") for name in names[1:]}) for b in blocks]
    rows = pa.concat_tables(tables, promote_options="permissive")
    return join_ids(block.ids(names[0]) for block in blocks), rows


def _digits(column: pa.Array, name: str, where: str) -> np.ndarray:
    lists = as_lists(split_cells(column) if column.type == TEXT else column)
    values = narrow_ids(lists.flatten())
    if leaf_type(values.type) == TEXT or np.ptp(lengths_of(lists)) or values.null_count:
        raise InputError(
            f"{where}: {name!r} should have equally many integers in each row. Fix it."
        )
    digits = values.to_numpy(zero_copy_only=False)
    if (wrong := (digits < 0) | (digits >= 2**30) | (digits != np.floor(digits))).any():
        raise InputError(
            f"{where}: {name!r} has {digits[wrong][0]}. A digit is a whole number from 0."
        )
    return np.asarray(digits.astype(np.int64).reshape(len(column), -1))


def review_digits(table: ItemTable, run: Ingestion) -> None:
    """Tell of holes, which are columns of an array with a negative digit, and of collisions."""
    digits = table.columns["digits"]
    holes = (digits < 0).any(axis=1)
    if holes.any():
        run.warn(
            f"`semantic_id_map` has negative digits for {holes.sum():,} of its {len(digits):,} "
            f"ids, such as {holes.argmax()}; they are taken for holes, and never recommended"
        )
    order = np.flatnonzero(~holes)[order_by(*digits[~holes].T)]
    same = np.flatnonzero((digits[order[1:]] == digits[order[:-1]]).all(axis=1))
    if not len(same):
        return
    pair = order[same[0] : same[0] + 2]
    first, second = pair.tolist() if table.ids is None else table.ids.take(pair).to_pylist()
    remedy = "add a last digit that tells them apart"
    if table.ids is None and not digits[pair[0]].any():
        remedy = "if zeros stand for ids that no item has, fill those with -1; or else " + remedy
    run.warn(
        f"in `semantic_id_map`, {len(np.union1d(same, same + 1)):,} ids share their digits with "
        f"another, such as {first!r} and {second!r}, so no model can tell them apart; {remedy}"
    )
