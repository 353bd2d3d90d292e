"""What a store of sequences knows of its items from elsewhere: semantic ids, and features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.arrays import order_by, pack, ranges, starts_of_runs
from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.chunks import ChunkReader
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import MANIFEST, read_manifest
from raydata.formats.arrays import given_files, is_array, load_array
from raydata.formats.columns import TEXT, array_of, as_lists, leaf_type, lengths_of, narrow_ids
from raydata.formats.files import columns_of
from raydata.formats.options import ReadOptions, TextOptions, find_column
from raydata.kinds.sequences.config import ItemFeatures, SequencesConfig
from raydata.kinds.sequences.content import (
    SEMANTIC_ID,
    TOKENS,
    ItemContent,
    SequenceContent,
    StoredFeatures,
    filled,
    mapped_values,
    masking_token_of,
    shift_of,
    stored_ids,
)
from raydata.kinds.sequences.histories import HistoryRules, split_cells
from raydata.records.listing import files_of
from raydata.records.roles import Roles, first_file
from raydata.records.table import RoleTable
from raydata.records.value_checks import LARGEST_FLOAT32, float32_centre, listed
from raydata.records.vocabulary import Vocabulary, first_repeat, fold_ids, join_ids, whole_numbers

#: From rows `[n]` and the digits so far `[n, level]`, to the next digit's log-probabilities
#: `[n, tokens]`.
NextDigit = Callable[[np.ndarray, np.ndarray], np.ndarray]


class BestLeaves(NamedTuple):
    """Leaves for some rows: row after row, and the best first."""

    rows: np.ndarray
    leaves: np.ndarray
    log_probabilities: np.ndarray


class SemanticCatalog:
    """The items that have semantic ids, as a tree of their digits.

    A *leaf* is a whole semantic id. It stands for several items if their ids collide.

    Args:
        ids: the users' ids of the items.
        tokens: `[items, width]`, their digits as batches have them.
    """

    def __init__(self, ids: pa.Array, tokens: np.ndarray) -> None:
        order = order_by(*tokens.T)
        self.ids = ids.take(order)
        self.tokens = tokens[order]
        self.width = tokens.shape[1]
        starts = np.arange(len(order)) == 0
        #: For each level, the first item of each node, and then the number of items.
        self._items = [np.array([0, len(order)])]
        #: For each level below the root, its nodes as sorted keys of (parent, token).
        self._keys = []
        for column in self.tokens.T:
            parents = np.cumsum(starts) - 1
            starts = starts | starts_of_runs(column)
            self._items.append(np.append(np.flatnonzero(starts), len(order)))
            self._keys.append(pack(parents[starts], column[starts]))
        #: The first item of each leaf, and how many it has.
        self.first_items = self._items[-1][:-1]
        self.sizes = np.diff(self._items[-1])
        #: For each level, the first leaf of each node, and then the number of leaves.
        self._leaves = [np.searchsorted(self._items[-1], firsts) for firsts in self._items]

    def leaves_of(self, tokens: np.ndarray) -> np.ndarray:
        """The leaf of each row of digits, or -1."""
        nodes = np.zeros(len(tokens), np.int64)
        is_known = np.ones(len(tokens), bool)
        for keys, column in zip(self._keys, tokens.astype(np.int64).T, strict=True):
            wanted = pack(nodes, column)
            nodes = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            is_known &= keys[nodes] == wanted
        return np.where(is_known, nodes, -1)

    def ids_of(self, tokens: np.ndarray) -> pa.Array:
        """For each row of digits the first item that has them, or a null."""
        leaves = self.leaves_of(tokens)
        return self.ids.take(pa.array(self.first_items[leaves], mask=leaves < 0))

    def search(
        self, next_digit: NextDigit, count: int, beam: int, barred: np.ndarray
    ) -> BestLeaves:
        """The likeliest leaves for `count` rows, keeping the `beam` best prefixes at each level.

        `barred` has sorted, distinct keys of (row, leaf). A prefix that leads only to those takes
        no place in the beam.
        """
        rows = np.arange(count)
        nodes = np.zeros(count, np.int64)
        totals = np.zeros(count)
        for level, keys in enumerate(self._keys):
            if not len(rows):
                break
            scores = next_digit(rows, self.tokens[self._items[level][nodes], :level])
            low, high = np.searchsorted(keys, [nodes << 32, (nodes + 1) << 32])
            parents = np.repeat(np.arange(len(nodes)), high - low)
            nodes = ranges(low, high - low)
            rows = rows[parents]
            totals = totals[parents] + scores[parents, keys[nodes].astype(np.int32)]
            first, stop = self._leaves[level + 1][[nodes, nodes + 1]]
            low, high = np.searchsorted(barred, [pack(rows, first), pack(rows, stop)])
            has_open_leaf = high - low < stop - first
            order = np.lexsort((-totals, rows))
            order = order[has_open_leaf[order]]
            ranks = np.arange(len(order)) - np.searchsorted(rows[order], rows[order])
            order = order[ranks < beam]
            rows = rows[order]
            nodes = nodes[order]
            totals = totals[order]
        return BestLeaves(rows=rows, leaves=nodes, log_probabilities=totals)


def _put_catalog(shards: Shards, ids: pa.Array, tokens: np.ndarray) -> Shard:
    rows = pa.FixedSizeListArray.from_arrays(tokens.reshape(-1), tokens.shape[1])
    return shards.put_table(pa.table({"id": ids, "tokens": rows}))


def read_catalog(shards: Shards, file: Shard) -> tuple[pa.Array, np.ndarray]:
    table = shards.table(file)
    tokens = array_of(table, "tokens")
    return array_of(table, "id"), tokens.flatten().to_numpy().reshape(-1, tokens.type.list_size)


@dataclass(frozen=True)
class ItemTable:
    """The digits or the features of some items."""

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
    repeat = first_repeat(ids)
    if repeat is not None:
        raise InputError(f"{where} has the item {repeat!r} twice. Keep one row.")
    return replace(table, ids=ids)


def read_features(config: ItemFeatures, fold_case: bool, findings: Findings) -> ItemTable:
    content, files = _items_store(config.path, "item_features")
    fields = content["fields"]
    usable = [name for name, stats in fields.items() if not stats["text"] and name != TOKENS]
    names = [find_column(name, usable, config.path, "item_features") for name in config.fields]
    if not names:
        names = [name for name in usable if name != SEMANTIC_ID]
        others = [name for name in fields if name not in names]
        unused = f"; not used: {listed(others)}" if others else ""
        findings.show_guess(f"item features: {listed(names)}{unused}")
    if not names:
        raise ConfigError(
            f"{config.path} has no numbers for `item_features`. In its config, embed the text "
            "with `semantic_ids`, or number it with `category_maps`."
        )
    ids, rows = _read_store(config.path, content, names)
    columns = {}
    for name in names:
        dtype: type = np.float32 if fields[name]["float"] else np.int64
        if fields[name].get("wide"):
            dtype = np.float64
        missing = np.nan if fields[name]["float"] else 0
        width = fields[name]["max_length"]
        dense = filled(array_of(rows, name), dtype, missing).padded(max(width, 1), missing)
        if fields[name].get("wide"):
            dense = _centred(dense, name, findings)
        columns[name] = dense if width > 1 else dense[:, 0]
    return _checked(ItemTable(ids, columns, files), config.path, fold_case)


def _centred(values: np.ndarray, name: str, findings: Findings) -> np.ndarray:
    """As float32, which models add to their embeddings, less their mean if that would blur them."""
    finite = values[np.isfinite(values)]
    if np.abs(finite).max(initial=0) > LARGEST_FLOAT32:
        raise InputError(
            f"`item_features`: {name!r} has {np.abs(finite).max():.3g}, which float32 cannot hold. "
            "Scale it, or list the other `fields`."
        )
    is_blurred = len(finite) and float32_centre(finite.mean(), finite.std())
    centre = float(finite.mean()) if is_blurred else 0
    if centre:
        findings.show_guess(f"item features: {name!r} less {centre:.17g}, so that float32 holds it")
    return (values - centre).astype(np.float32)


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
        files = files_of(source, run)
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
    """The ids in the first column, and the digits in the others."""
    first = first_file(files, Roles(columns={"id": None}))
    names = [name for name in columns_of(first) if name not in first.index_columns]
    if len(names) < 2:
        raise InputError(f"{source} has one column. Give the item's id, and then its digits.")
    id_column, *digit_columns = names
    run.show_guess(f"{storage.name(source)}: id = {id_column!r}, digits = {listed(digit_columns)}")
    options = ReadOptions(options=TextOptions(), only=tuple(names), ids=(id_column,), hints=("id",))
    blocks = list(RoleTable(run, files, options).blocks())
    if not blocks:
        raise InputError(f"{source} has no rows. Check the path.")
    tables = [
        pa.table({name: block.complete(name, "a digit") for name in digit_columns})
        for block in blocks
    ]
    digits = pa.concat_tables(tables, promote_options="permissive")
    return join_ids(block.ids(id_column) for block in blocks), digits


def _digits(column: pa.Array, name: str, where: str) -> np.ndarray:
    lists = as_lists(split_cells(column) if column.type == TEXT else column)
    values = narrow_ids(lists.flatten())
    if leaf_type(values.type) == TEXT or np.ptp(lengths_of(lists)) or values.null_count:
        raise InputError(
            f"{where}: {name!r} should have equally many integers in each row. Fix it."
        )
    digits = values.to_numpy(zero_copy_only=False)
    wrong = (digits < 0) | (digits >= 2**30) | (digits != np.floor(digits))
    if wrong.any():
        raise InputError(
            f"{where}: {name!r} has {digits[wrong][0]}. A digit is a whole number from 0."
        )
    return np.asarray(digits.astype(np.int64).reshape(len(column), -1))


def review_digits(table: ItemTable, findings: Findings) -> None:
    """Tell of holes, which are columns of an array with a negative digit, and of collisions."""
    digits = table.columns["digits"]
    holes = (digits < 0).any(axis=1)
    if holes.any():
        findings.warn(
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
    findings.warn(
        f"in `semantic_id_map`, {len(np.union1d(same, same + 1)):,} ids share their digits with "
        f"another, such as {first!r} and {second!r}, so no model can tell them apart; {remedy}"
    )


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
    rules: HistoryRules,
    maps: dict[str, ItemTable],
    run: Ingestion,
) -> dict[str, Shard]:
    """Also makes room in `content` for the digits of items that no history has."""
    maps = {name: table for name, table in maps.items() if name in content["fields"]}
    for name in maps.keys() & rules.semantic_ids.keys():
        stats = content["fields"][name]
        shift = rules.placeholders[name]
        stats["max"] = int(maps[name].columns["digits"].max()) + shift
        content.setdefault("shifts", {})[name] = shift
    if config.masking_token is None and "masking_token" in rules.reserved:
        content["masking_token"] = rules.reserved["masking_token"]
    catalogs = {}
    for name, table in maps.items():
        rows, tokens = usable_items(config, content, name, table.columns["digits"])
        ids = pa.array(rows) if table.ids is None else table.ids.take(rows)
        catalogs[name] = _put_catalog(run.shards, ids, tokens)
        lost = int((table.columns["digits"] >= 0).all(axis=1).sum()) - len(rows)
        if lost:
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
    """Store the features under the keys that batches know their items by."""
    field = content["item_field"]
    ids = features.ids
    assert ids is not None
    if twice := sorted(features.columns.keys() & {*content["fields"], content["user_field"]}):
        raise ConfigError(
            f"Both the histories and `item_features` have {twice[0]!r}. Rename one with "
            "`feature_map`, or list the `fields` to join."
        )
    if field in catalogs:
        catalog = SemanticCatalog(*read_catalog(run.shards, catalogs[field]))
        rows = Vocabulary(ids).numbers(catalog.ids.take(catalog.first_items))
        keys = np.arange(len(rows))
    elif field in content["id_maps"]:
        values = mapped_values(run.shards, content, field)
        rows = Vocabulary(ids).numbers(values)
        keys = np.arange(len(rows))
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
