"""Ingest of the `table` kind. The store keeps the raw rows, and the same as a model takes them."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.chunks import SplitWriter, count_rows
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import (
    TEXT,
    array_of,
    arrays_of,
    as_scalars,
    as_text,
    column_runs,
    ids_as_text,
    is_list,
    leaf_type,
    lengths_of,
)
from raydata.formats.files import DataFile, columns_of
from raydata.formats.options import ReadOptions, find_column, match_column
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.encoding import (
    Encoding,
    IdEncoding,
    Notation,
    TableContent,
    check_ids,
    fit_ids,
    tidy_ids,
)
from raydata.kinds.tables.keeping import KeptRows, SplitKeeper
from raydata.kinds.tables.matching import TaskRows
from raydata.kinds.tables.memory import (
    EarlierTable,
    TableMemory,
    remember_task,
    task_name,
)
from raydata.kinds.tables.numbering import TableNumbers, no_numbers, numbers_after, numbers_to_keep
from raydata.kinds.tables.preprocessing import Preprocessing
from raydata.kinds.tables.records import TableRecords
from raydata.kinds.tables.review import TableReview
from raydata.kinds.tables.sample_ids import ids_after
from raydata.kinds.tables.splitting import (
    RowMarks,
    RowPlaces,
    RowRule,
    RowSplitter,
    TimeCuts,
    WrittenRows,
    WrittenTask,
    files_by_split,
    first_rule,
    hashed_columns,
    next_rule,
)
from raydata.kinds.tables.tally import (
    LEFT_OUT,
    RowTally,
    describe_target,
    empty_tally,
    tally_examples,
    tally_rows,
    tally_targets,
)
from raydata.records.filters import RowFilter
from raydata.records.splits import NO_SPLIT, TRAIN
from raydata.records.table import Block, Blocks, RoleTable, TablePart
from raydata.records.vocabulary import as_ids, shortened_id

_IDS_CHECKED = 1024
#: The options that can leave a split without rows.
_EMPTYING_KEYS = ("split_key", "split_column", "filter", "drop_na")


def build(config: TableConfig, earlier: EarlierTable | None, run: Ingestion) -> Built[TableContent]:
    table = _open_table(config, run)
    columns = columns_of(table.first) if earlier else []
    agreement = earlier.agreement(config, columns) if earlier else "other"
    cuts = earlier.memory["cuts"] if earlier and earlier.memory and agreement == "same" else {}
    as_new = _write(config, table, first_rule(config, table, cuts, run), run)
    row_numbers = {name for data in table.data.values() for name in data.index_columns}
    task_rows = [task["rows"] for task in as_new.tasks]
    kept = KeptRows(marks=[rows["marks"] for rows in task_rows])
    if earlier and as_new.splits:
        keeper = SplitKeeper(config, earlier, agreement, task_rows, run)
        kept = keeper.keep(as_new.splits, row_numbers)
    written = _write_again(config, table, as_new, kept.marks, run)
    _require_filled(config, written, remembers=agreement == "same")
    numbers = _numbers(config, earlier, kept, columns)
    splits = written.splits
    tally = written.tally
    summaries = {
        name: summary for name, summary in tally["train"].items() if name not in row_numbers
    }
    fitted = Preprocessing.fit(summaries, config, numbers["order"], numbers["categories"])
    if not (fitted.steps or config.id_columns):
        raise InputError(
            f"{config.path} has no usable column besides the target. Check `drop_columns`."
        )
    target_type = written.schema.field(config.target).type
    target = describe_target(config, target_type, tally, numbers["classes"], run)
    content = TableContent(splits=splits, preprocessing=fitted.steps, target=target)
    content["notation"] = Notation(options=dict(table.proven), units=dict(table.units))
    if config.id_columns:
        content["ids"] = fit_ids(config, splits["train"], numbers["ids"], run)
    ids = IdEncoding(run.shards, content.get("ids", []))
    records = TableRecords(Encoding(fitted, ids, config.target, target))
    review = TableReview(config, content, tally, row_numbers, run)
    review.tell(written.rule)
    content["encoded"], counts = records.store(splits, config.chunk_rows, run)
    tally["counts"].update(counts)
    sizes = count_rows(splits)
    sample_ids = ids_after(
        run.shards,
        [task["rows"] for task in written.tasks],
        paired=kept.sample_ids,
        earlier=earlier.sample_ids if earlier else {},
        target=config.target,
    )
    return Built(
        content=content,
        content_id=review.content_id(),
        splits=sizes,
        rows=sum(sizes.values()),
        sources=table.files,
        counts={"features": len(fitted.feature_names), **+tally["counts"]},
        details={
            "target": target,
            "features": fitted.feature_names,
            "columns": review.roles,
            "split_column": written.rule.split_column,
            "split_on": hashed_columns(config, table, written),
            "detected": table.describe(),
        },
        memory=TableMemory(
            tasks=list(map(remember_task, task_rows, (task["rows"] for task in written.tasks))),
            gone=kept.gone,
            cuts=TimeCuts(starts=dict(written.rule.starts), first_times=written.rule.first_times),
            numbers=numbers_after(numbers, content),
            sample_ids=sample_ids,
        ),
        changes=kept.changes,
    )


def _numbers(
    config: TableConfig, earlier: EarlierTable | None, kept: KeptRows, columns: list[str]
) -> TableNumbers:
    """Those that this version must keep."""
    if earlier is None:
        return no_numbers()
    before = earlier.config
    target_before = match_column(before.target, columns)
    return numbers_to_keep(
        earlier.memory["numbers"]
        if earlier.memory
        else numbers_after(no_numbers(), earlier.content),
        before,
        config,
        kept.renames,
        is_same_target=target_before in (None, match_column(config.target, columns)),
    )


def unread_columns(config: TableConfig) -> list[str]:
    """Dropped columns that nothing compares. They are read as text, so nothing is an error."""
    compared = [*RowFilter(config.filter).columns, config.time_column or ""]
    return [name for name in config.drop_columns if not match_column(name, compared)]


def _open_table(config: TableConfig, run: Ingestion) -> RoleTable:
    keys = [name for name in (config.split_key, config.split_column) if name]
    compared = RowFilter(config.filter).columns
    options = ReadOptions(
        options=config.text,
        format=config.format,
        ids=(*keys, *config.id_columns),
        unused=tuple(unread_columns(config)),
        labels=() if config.task == "regression" else (config.target,),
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
        "split_key": [config.split_key] if config.split_key else [],
        "split_on": config.split_on,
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


def _write(config: TableConfig, table: RoleTable, rule: RowRule, run: Ingestion) -> WrittenRows:
    """With the splits that a new store would give the rows."""
    while True:
        written = _write_by(rule, config, table)
        rule = next_rule(config, table, written, run.shards)
        if rule == written.rule:
            return written


def _require_filled(config: TableConfig, written: WrittenRows, *, remembers: bool) -> None:
    paths = {"train": config.path, "val": config.val_path, "test": config.test_path}
    config.splits.require_filled(
        written.splits,
        "rows",
        also=[split for split, path in paths.items() if path] + list(written.tally["named"]),
        source=config.path,
        dropped=written.tally["counts"],
        other_keys=[key for key in _EMPTYING_KEYS if getattr(config, key)] + ["split_by_name"],
        remembers=remembers,
    )


def _write_by(rule: RowRule, config: TableConfig, table: RoleTable) -> WrittenRows:
    work = functools.partial(_write_rows, config, rule, None)
    ids = [[name, how == "vocabulary"] for name, how in config.id_columns.items()]
    key = [config.stage_key("chunks"), ids, vars(rule)]
    results = [result for _, result in table.map("write", work, key, version=4, group="rows")]
    columns = list(table.types)
    for name in config.drop_columns:
        if not _members_of(name, columns):
            find_column(name, columns, config.path, "drop_columns")
    for option in ("id_columns", "split_on"):
        for name in getattr(config, option):
            find_column(name, columns, config.path, option)
    return WrittenRows(rule=rule, tasks=results)


class _Rewrite(NamedTuple):
    part: TablePart
    marks: Shard


def _write_again(
    config: TableConfig,
    table: RoleTable,
    as_new: WrittenRows,
    marks: list[Shard | None],
    run: Ingestion,
) -> WrittenRows:
    """With the splits in `marks`. Only the tasks that had others read their files again."""
    written = list(as_new.tasks)
    tasks = {}
    for number, (part, kept) in enumerate(zip(table.parts(), marks, strict=True)):
        task = written[number]
        if kept and kept != task["rows"]["marks"]:
            tasks[number] = Task(
                key=[
                    task_name(task["rows"]),
                    digest(task["tally"]),
                    config.stage_key("chunks"),
                    kept,
                ],
                input=_Rewrite(part, kept),
                files=[file_range.data.uri for file_range in part.ranges],
            )
    work = functools.partial(_rewrite, config, as_new.rule)
    results = run.map("keep splits", work, list(tasks.values()), version=1, group="kept-rows")
    for number, result in zip(tasks, results, strict=True):
        written[number] = result
    return WrittenRows(rule=as_new.rule, tasks=written)


def _rewrite(config: TableConfig, rule: RowRule, shards: Shards, job: _Rewrite) -> WrittenTask:
    return _write_rows(config, rule, job.marks, shards, job.part.group, job.part.blocks())


def _write_rows(
    config: TableConfig,
    rule: RowRule,
    kept: Shard | None,
    shards: Shards,
    group: str,
    blocks: Blocks,
) -> WrittenTask:
    """One task: split the rows, tidy them, write them and summarise them.

    `kept` are marks whose splits go before the rule's.
    """
    kept_codes = shards.arrays(kept)["codes"] if kept else None
    marks = RowMarks(config)
    writer = SplitWriter(shards, config.chunk_rows)
    tally = empty_tally()
    tally["counts"] = blocks.counts
    splitter = RowSplitter(config, rule, shards, blocks, tally)
    for block in blocks:
        inputs = _input_columns(config, rule, block)
        rows, keep = _stored_rows(config, block, inputs, tally)
        codes, units = splitter.split(block, inputs)
        codes = np.where(keep, codes, NO_SPLIT)
        if kept_codes is None:
            marks.add(block, RowPlaces(codes, units))
        else:
            is_stored = codes != NO_SPLIT
            codes[is_stored], kept_codes = np.split(kept_codes, [is_stored.sum()])
        splits = {split: rows.filter(codes == code) for code, split in enumerate(SPLITS)}
        writer.add(splits)
        ids = [name for name in config.id_columns if name in rows.column_names]
        for split, split_rows in splits.items():
            if split_rows.num_rows:
                tally_rows(tally, split_rows.drop_columns(ids), split, config.target)
        targets = array_of(rows, config.target)
        left_out = np.flatnonzero(codes == NO_SPLIT)
        tally_targets(tally, targets.take(left_out).drop_null(), LEFT_OUT)
        by_ratio = np.flatnonzero((codes > TRAIN) & (units != 0))
        tally_examples(tally, targets.take(by_ratio), units[by_ratio])
    splitter.finish()
    stored = TaskRows(splits=writer.finish(), marks=kept or marks.finish(shards))
    return WrittenTask(rows=stored, tally=tally)


def _input_columns(config: TableConfig, rule: RowRule, block: Block) -> list[str]:
    """The columns that become features or ids."""
    unused = {block.match(rule.split_column) if rule.split_column else None}
    if config.split_key:
        unused.add(block.find(config.split_key, "split_key"))
    if config.time_column:
        unused.add(block.find(config.time_column, "time_column"))
    for name in config.drop_columns:
        dropped = block.match(name)
        unused.update([dropped] if dropped else _members_of(name, block.table.column_names))
    unused -= set(map(block.match, config.id_columns))
    unused.add(block.find(config.target, "target"))
    return [name for name in block.table.column_names if name not in unused]


def _stored_rows(
    config: TableConfig, block: Block, inputs: list[str], tally: RowTally
) -> tuple[pa.Table, np.ndarray]:
    """The rows as the store holds them, and for each whether it is complete enough to be kept."""
    data = block.data
    target_name = block.find(config.target, "target")
    tally["target_name"] = target_name
    ids = {in_file: name for name in config.id_columns if (in_file := block.match(name))}
    columns = tidy_columns(block.table.select([*inputs, target_name]), data.uri)
    for in_file, name in ids.items():
        values = as_scalars(columns.pop(in_file), in_file, data.uri)
        columns[name] = tidy_ids(values, f"{data.uri}, {in_file!r}")
        if config.id_columns[name] != "vocabulary":  # whose ids are checked all together
            some_ids = as_ids(pc.unique(columns[name][:_IDS_CHECKED]).drop_null())
            if shortened_id(some_ids):
                check_ids(some_ids, name, config)
    target = as_scalars(columns.pop(target_name), target_name, data.uri)
    if config.target_map:
        target = _respelled(target, config.target_map, tally)
    _refuse_infinities(columns | {target_name: target}, data)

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
    columns = arrays_of(table, table.column_names)
    floats = {name: column for name, column in columns.items() if pa.types.is_floating(column.type)}
    for names, values in column_runs(floats):
        tidied = pc.if_else(pc.is_nan(values), None, values)
        for place, name in enumerate(names):
            columns[name] = tidied.slice(place * table.num_rows, table.num_rows)
    for name in [name for name in columns if name not in floats]:
        try:
            columns[name] = _tidy_column(columns[name], name, where)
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


def _refuse_infinities(columns: dict[str, pa.Array], data: DataFile) -> None:
    if not any(len(_infinities(run.values)) for run in column_runs(columns)):
        return
    for name, column in columns.items():
        for value in _infinities(column)[:1]:
            place = data.place(name, value.as_py())
            raise InputError(f"{place}: an infinite value. Fix it, or list it in `na_values`.")


def _infinities(column: pa.Array) -> pa.Array:
    values = column.flatten() if is_list(column.type) else column
    return values.filter(pc.is_inf(values)) if pa.types.is_floating(values.type) else values[:0]
