"""Ingest of the `table` kind. The store keeps raw rows; preprocessing is applied as they load."""

import functools
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.chunks import SplitWriter, Written, count_rows, decode_schema, join_splits
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.columns import (
    TEXT,
    array_of,
    as_scalars,
    as_text,
    hash_values,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
)
from raydata.formats.files import DataFile, columns_of
from raydata.formats.options import ReadOptions, find_column, fold, match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import Encoding, IdEncoding, TableContent, fit_ids, tidy_ids
from raydata.kinds.tables.preprocessing import Preprocessing
from raydata.kinds.tables.review import (
    RowTally,
    TableReview,
    add_tally,
    describe_target,
    empty_tally,
    tally_rows,
)
from raydata.records.filters import RowFilter
from raydata.records.listing import SplitNaming, list_data
from raydata.records.splits import (
    Splits,
    TimeSamples,
    as_times,
    sample_times,
    seconds_of,
)
from raydata.records.table import Block, Blocks, RoleTable


def build(config: TableConfig, run: Ingestion) -> Built[TableContent]:
    table = _open_table(config, run)
    splits, tally = _write(config, table, run)
    schema = decode_schema(splits["train"]["schema"])
    row_numbers = {name for data in table.data.values() for name in data.index_columns}
    summaries = {
        name: summary for name, summary in tally["train"].items() if name not in row_numbers
    }
    fitted = Preprocessing.fit(summaries, config)
    if not (fitted.steps or config.id_columns):
        raise InputError(
            f"{config.path} has no usable column besides the target. Check `drop_columns`."
        )
    target = describe_target(config, schema.field(config.target).type, tally, run)
    content = TableContent(splits=splits, preprocessing=fitted.steps, target=target)
    if config.id_columns:
        content["ids"] = fit_ids(config, splits["train"], run)
        encoding = Encoding(fitted, IdEncoding(run.shards, content["ids"]), config.target, target)
        content["encoded"], counts = encoding.store(splits, config.chunk_rows, run)
        tally["counts"].update(counts)
    review = TableReview(config, content, tally, row_numbers, run)
    review.tell(_inferred_columns(table))
    sizes = count_rows(splits)
    return Built(
        content=content,
        content_id=digest(content),
        splits=sizes,
        rows=sum(sizes.values()),
        sources=table.files,
        counts={"features": len(fitted.feature_names), **+tally["counts"]},
        details={
            "target": target,
            "features": fitted.feature_names,
            "columns": review.roles,
            "detected": table.describe(),
        },
    )


def files_by_split(config: TableConfig, findings: Findings) -> dict[str, list[File]]:
    """The files of each split that is given by a name or a path."""
    paths = {"val": config.val_path, "test": config.test_path}
    sizes = {"val": config.val_size, "test": config.test_size}
    made_by = dict.fromkeys(SPLITS, "split") if config.split == "time" else config.splits.held_out
    naming = SplitNaming(by_name=config.split_by_name, made_by=made_by)
    files = list_data(config.path, findings, config.file_format, config.limit_files, naming)
    if config.split == "time" and files.keys() != {"train"}:
        raise ConfigError(
            f"{config.path} has split folders or files. Remove `split: time`, or set "
            "`split_by_name: false`."
        )
    pooled = SplitNaming(by_name=False)
    for split, path in paths.items():
        named = []
        if path:
            listed = list_data(path, findings, config.file_format, config.limit_files, pooled)
            named = listed["train"]
        taken = set(named)
        if (path or sizes[split]) and not taken.issuperset(files.get(split, ())):
            raise ConfigError(
                f"{config.path} has a {split} split already. Remove `{split}_path` or "
                f"`{split}_size`, or set `split_by_name: false`."
            )
        if named:
            # They may lie among the others. A table that is its own test set stays as it is.
            if others := [file for file in files.get("train", ()) if file not in taken]:
                files["train"] = others
            files[split] = named
    return files


def only_hashed(config: TableConfig) -> list[str]:
    """Dropped columns that only feed the split. They are read as text, so nothing is an error."""
    compared = [*RowFilter(config.filter).columns, config.time_column or ""]
    return [name for name in config.drop_columns if not match_column(name, compared)]


def _open_table(config: TableConfig, run: Ingestion) -> RoleTable:
    keys = (config.split_key,) if config.split_key else ()
    compared = RowFilter(config.filter).columns
    options = ReadOptions(
        options=config.text,
        format=config.format,
        ids=(*only_hashed(config), *keys, *config.id_columns),
        hints=(config.target, *compared),
    )
    table = RoleTable(
        run,
        files_by_split(config, run),
        options,
        filter=config.filter,
        task_bytes=config.task_bytes,
        receipts=True,
    )
    named: dict[str, Iterable[str]] = {
        "target": [config.target],
        "split_key": keys,
        "drop_columns": config.drop_columns,
        "id_columns": config.id_columns,
        "filter": compared,
    }
    for data in table.data.values():
        if data.dialect:  # its header shows a mistake before any work is done
            columns = columns_of(data)
            for option, names in named.items():
                for name in names:
                    find_column(name, columns, data.uri, option)
    return table


def _inferred_columns(table: RoleTable) -> set[str]:
    layouts = {data.dialect.columns for data in table.data.values() if data.dialect}
    declared = {name for names in layouts for name in table.options.declared(names)}
    return {name for names in layouts for name in names} - declared


def _split_starts(config: TableConfig, table: RoleTable, findings: Findings) -> dict[str, float]:
    if not config.splits.held_out:
        raise ConfigError("`split: time` holds nothing out. Set `test_size` or `test_start`.")
    samples: TimeSamples = []
    if config.splits.has_ratios:
        work = functools.partial(_read_times, config)
        key = [config.time_column, config.filter]
        for _, task_samples in table.map("read times", work, key, group="times"):
            samples += task_samples
    starts = config.splits.starts(samples)
    if samples:
        moments = ", ".join(f"{split} from {start:.15g}" for split, start in starts.items())
        findings.show_guess(f"by {config.time_column!r}, with dates as seconds: {moments}")
    return starts


def _write(
    config: TableConfig, table: RoleTable, findings: Findings
) -> tuple[dict[str, Written], RowTally]:
    starts = _split_starts(config, table, findings) if config.split == "time" else {}
    work = functools.partial(_write_rows, config, starts)
    key = [config.stage_key("table"), list(config.id_columns), starts]
    results = [result for _, result in table.map("write", work, key, version=2, group="rows")]
    columns = list(table.types)
    for name in config.drop_columns:
        if not _members_of(name, columns):
            find_column(name, columns, config.path, "drop_columns")
    for name in config.id_columns:
        find_column(name, columns, config.path, "id_columns")
    splits = join_splits(written for written, _ in results)
    tally = empty_tally()
    for _, task_tally in results:
        add_tally(tally, task_tally)
    paths = {"train": config.path, "val": config.val_path, "test": config.test_path}
    config.splits.require_filled(
        splits,
        "rows",
        also=[split for split, path in paths.items() if path],
        source=config.path,
        dropped=tally["counts"],
        other_keys=("split_by_name", "filter", "drop_na"),
    )
    return splits, tally


def _write_rows(
    config: TableConfig, starts: dict[str, float], shards: Shards, group: str, blocks: Blocks
) -> tuple[dict[str, Written], RowTally]:
    """One task: split the rows, tidy them, write them and summarise them.

    `starts` has the times at which the later splits begin, if the split is by time.
    """
    writer = SplitWriter(shards, config.chunk_rows)
    tally = empty_tally()
    tally["counts"] = blocks.counts
    for block in blocks:
        codes = _split_codes(config, starts, block, group)
        rows, keep = _stored_rows(config, block, tally)
        splits = {split: rows.filter(keep & (codes == code)) for code, split in enumerate(SPLITS)}
        writer.add(splits)
        ids = [name for name in config.id_columns if name in rows.column_names]
        for split, split_rows in splits.items():
            if split_rows.num_rows:
                tally_rows(tally, split_rows.drop_columns(ids), split, config.target)
    return writer.finish(), tally


def _seconds(config: TableConfig, block: Block) -> np.ndarray:
    name = block.find(str(config.time_column), "time_column")
    times = block.scalars(name)
    if times.is_null(nan_is_null=True).true_count:
        raise InputError(f"{block.data.place(name, None)}: a row has no time. Fix or remove it.")
    return seconds_of(as_times(times, name, block.data))


def _read_times(config: TableConfig, shards: Shards, group: str, blocks: Blocks) -> TimeSamples:
    return sample_times([_seconds(config, block) for block in blocks])


def _split_codes(
    config: TableConfig, starts: dict[str, float], block: Block, group: str
) -> np.ndarray:
    """The split of each row of a file that was given for the split `group`."""
    target = block.find(config.target, "target")
    if config.time_column:
        return Splits.by_time(_seconds(config, block), starts)
    if group != "train" or not config.splits.has_ratios:
        return np.full(block.table.num_rows, SPLITS.index(group))
    if config.split_key:
        hashed = [block.find(config.split_key, "split_key")]
    else:
        hashed = [name for name in block.table.column_names if name != target]
    return config.splits.by_hash(_row_hashes(block.table, hashed))


def _unused_columns(config: TableConfig, block: Block) -> set[str]:
    unused = set()
    if config.split_key:
        unused.add(block.find(config.split_key, "split_key"))
    if config.time_column:
        unused.add(block.find(config.time_column, "time_column"))
    for name in config.drop_columns:
        dropped = block.match(name)
        unused.update([dropped] if dropped else _members_of(name, block.table.column_names))
    return unused


def _stored_rows(config: TableConfig, block: Block, tally: RowTally) -> tuple[pa.Table, np.ndarray]:
    """The rows as the store holds them, and for each whether it is complete enough to be kept."""
    data = block.data
    target_name = block.find(config.target, "target")
    tally["target_name"] = target_name
    ids = {in_file: name for name in config.id_columns if (in_file := block.match(name))}
    unused = _unused_columns(config, block) - {target_name, *ids}
    used = [name for name in block.table.column_names if name not in unused]
    columns = tidy_columns(block.table.select(used), data.uri)
    for in_file, name in ids.items():
        values = as_scalars(columns.pop(in_file), in_file, data.uri)
        columns[name] = tidy_ids(values, f"{data.uri}, {in_file!r}")
    target = as_scalars(columns.pop(target_name), target_name, data.uri)
    if config.target_map:
        target = _respelled(target, config.target_map, tally)
    for name, column in (columns | {target_name: target}).items():
        _refuse_infinities(column, name, data)
    if data.dialect or data.format == "parquet":
        present = sorted(columns)
        if present not in tally["layouts"].values():
            tally["layouts"][data.uri] = present

    keep = _is_known(target)
    tally["counts"]["rows_without_target"] += target.null_count
    if config.drop_na:
        complete = np.logical_and.reduce([keep, *map(_is_known, columns.values())])
        tally["counts"]["rows_with_missing_values"] += int(keep.sum() - complete.sum())
        keep = complete
    return pa.table(columns | {config.target: target}), keep


def _members_of(parent: str, names: list[str]) -> list[str]:
    """The columns that a struct or a map has become."""
    return [name for name in names if name.startswith(f"{parent}.")]


def tidy_columns(table: pa.Table, where: str) -> dict[str, pa.Array]:
    """Text as text, flags as integers, and NaN as missing."""
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = _tidy_column(array_of(table, name), name, where)
        except InputError as error:
            raise InputError(
                f"{where}: {name!r} holds {table.schema.field(name).type}, and a feature is a "
                "number, a date, a text or a list of numbers. Name it in `drop_columns`."
            ) from error
    return columns


def _tidy_column(column: pa.Array, name: str, where: str) -> pa.Array:
    column = as_text(column, name, where)
    if leaf_type(column.type) in (TEXT, pa.null()):
        return as_scalars(column, name, where)
    if pa.types.is_boolean(column.type):
        return column.cast(pa.int64())
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if is_list(column.type) and is_list(column.type.value_type):
        raise InputError(f"{where}: {name!r} holds lists of lists.")
    return column


def _is_known(column: pa.Array) -> np.ndarray:
    if is_list(column.type):
        return lengths_of(column) > 0
    return np.asarray(column.is_valid().to_numpy(zero_copy_only=False))


def _respelled(target: pa.Array, target_map: dict[str, str], tally: RowTally) -> pa.Array:
    text = ids_as_text(target)
    spellings = pa.array(target_map, TEXT)
    places = pc.index_in(text, spellings)
    tally["spellings"] |= dict.fromkeys(spellings.take(pc.unique(places).drop_null()).to_pylist())
    return pc.coalesce(pa.array(target_map.values(), TEXT).take(places), text)


def _refuse_infinities(column: pa.Array, name: str, data: DataFile) -> None:
    values = column.flatten() if is_list(column.type) else column
    if not pa.types.is_floating(values.type):
        return
    infinite = pc.is_inf(values)
    if infinite.true_count:
        place = data.place(name, values.filter(infinite)[0].as_py())
        raise InputError(f"{place}: an infinite value. Fix it, or list it in `na_values`.")


def _row_hashes(table: pa.Table, names: list[str]) -> np.ndarray:
    """A sum, to which a missing value adds nothing: new and reordered columns move no row."""
    total = np.zeros(table.num_rows, np.uint64)
    for name in names:
        hashes = hash_values(array_of(table, name))
        label = hash_text(re.sub("[ _]", "", fold(name))) if len(names) > 1 else 0
        total += np.where(hashes == 0, np.uint64(0), mix(np.uint64(label), hashes))
    return total
