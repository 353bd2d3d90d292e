"""Ingest of the `table` kind. The store keeps raw rows; preprocessing is applied as they load."""

import functools
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.splits import SPLITS, split_by_hash
from raydata.core.store.base import Built
from raydata.core.store.chunks import ChunkWriter, count_rows, decode_schema, join_splits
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
from raydata.formats.files import DataFile, ReadOptions
from raydata.formats.options import find_column, fold, match_column
from raydata.formats.reading import Reading, Tables, list_data
from raydata.tables import preprocessing
from raydata.tables.config import TableConfig
from raydata.tables.preprocessing import MAX_COUNTED, Preprocessing

_SHAPING = {"target", "target_map", "test_size", "val_size", "split_key", "split_seed"}


def build(config: TableConfig, run: Ingestion) -> Built:
    # A dropped column only feeds the hash, so whatever it holds is no error.
    ids = (*config.drop_columns, *filter(None, [config.split_key]))
    wants = ReadOptions(options=config.text, format=config.format, ids=ids, hints=(config.target,))
    reading = Reading(run, _files(config, run), wants, config.task_bytes)
    for data in reading.data.values():
        for option in ("target", "split_key", "drop_columns") if data.dialect else ():
            value = getattr(config, option)
            for name in [value] if isinstance(value, str) else value or ():
                find_column(name, list(data.readings), data.uri, option)
    key = config.model_dump(include=_SHAPING | {"drop_na", "drop_columns", "chunk_rows"})
    results = [
        r for _, r in reading.map("write", functools.partial(_write, config), key, group="rows")
    ]
    for name in config.drop_columns:
        find_column(name, list(reading.types), config.path, "drop_columns")
    counts = sum((Counter(result["counts"]) for result in results), Counter[str]())
    splits = join_splits(result["splits"] for result in results)
    asked = {
        "train": True,
        "val": config.val_size or config.val_path,
        "test": config.test_size or config.test_path,
    }
    if empty := [split for split in SPLITS if asked[split] and split not in splits]:
        dropped = "".join(f", {name.replace('_', ' ')}: {n:,}" for name, n in counts.items())
        raise InputError(
            f"The {empty[0]} split of {config.path} is empty{dropped}. Add rows, or change "
            "`test_size`, `val_size`, `split_seed` or `drop_na`."
        )
    summaries: dict[str, dict[str, Any]] = {}
    for result in results:
        for name, summary in result["columns"].items():
            summaries[name] = preprocessing.merge(summaries.get(name, {}), summary)
    fitted = Preprocessing.fit(summaries, config)
    if not fitted.steps:
        raise InputError(
            f"{config.path} has no usable column besides the target. Check `drop_columns`."
        )
    if unused := [name for name in summaries if name not in {s["column"] for s in fitted.steps}]:
        run.warnings.append(
            f"no features come from {', '.join(unused)}: in train they are empty, or never repeat"
        )
    kind = decode_schema(splits["train"]["schema"]).field(config.target).type
    target = _target(config, kind, results, run)
    content = {"splits": splits, "preprocessing": fitted.steps, "target": target}
    sizes = {split: count_rows(written) for split, written in splits.items()}
    return Built(
        content=content,
        content_id=digest(content),
        splits=sizes,
        rows=sum(sizes.values()),
        sources=reading.files,
        counts={"features": len(fitted.feature_names), **counts},
        details={
            "target": target,
            "features": fitted.feature_names,
            "detected": reading.describe(),
        },
    )


def _files(config: TableConfig, run: Ingestion) -> dict[str, list[File]]:
    files = list_data(config.path, run, config.file_format, config.limit_files)
    for split in ("val", "test"):
        path, size = getattr(config, f"{split}_path"), getattr(config, f"{split}_size")
        if split in files and (path or size):
            raise ConfigError(
                f"{config.path} has a {split} folder. Remove `{split}_path` or `{split}_size`."
            )
        if path:
            found = list_data(path, run, config.file_format, config.limit_files)
            files[split] = [file for group in found.values() for file in group]
    return files


def tidy_columns(table: pa.Table, where: str) -> dict[str, pa.Array]:
    """Text as text, flags as integers, and NaN as missing."""
    columns = {}
    for name in table.column_names:
        column = as_text(array_of(table, name), name, where)
        if leaf_type(column.type) in (TEXT, pa.null()):
            column = as_scalars(column, name, where)
        elif pa.types.is_boolean(column.type):
            column = column.cast(pa.int64())
        elif pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        columns[name] = column
    return columns


def _write(config: TableConfig, shards: Shards, group: str, tables: Tables) -> dict[str, Any]:
    writers: dict[str, ChunkWriter] = defaultdict(lambda: ChunkWriter(shards, config.chunk_rows))
    summaries: dict[str, dict[str, Any]] = defaultdict(dict)
    classes: dict[str, Counter[str] | None] = {split: Counter() for split in SPLITS}
    counts = Counter[str]()
    for data, table in tables:
        counts["rows_read"] += table.num_rows
        for split, rows in _split(config, table, data, group, counts).items():
            writers[split].add(rows)
            if (seen := classes[split]) is not None:
                seen += preprocessing.count_values(array_of(rows, config.target))
                classes[split] = seen if len(seen) <= MAX_COUNTED else None
            for name in rows.column_names if split == "train" and rows.num_rows else ():
                if name != config.target:
                    summary = preprocessing.summarise(array_of(rows, name))
                    summaries[name] = preprocessing.merge(summaries[name], summary)
    written = {split: writer.finish() for split, writer in writers.items()}
    return {"splits": written, "columns": summaries, "classes": classes, "counts": counts}


def _split(
    config: TableConfig, table: pa.Table, data: DataFile, group: str, counts: Counter[str]
) -> dict[str, pa.Table]:
    names = table.column_names
    name = find_column(config.target, names, data.uri, "target")
    key = config.split_key and find_column(config.split_key, names, data.uri, "split_key")
    chosen = np.full(table.num_rows, SPLITS.index(group))
    if group == "train" and (config.val_size or config.test_size):
        hashes = _row_hashes(table, [key] if key else [other for other in names if other != name])
        chosen = split_by_hash(mix(config.split_seed, hashes), config.val_size, config.test_size)
    unused = {key, *(match_column(other, names) for other in config.drop_columns)} - {name}
    columns = tidy_columns(
        table.select([other for other in names if other not in unused]), data.uri
    )
    target = as_scalars(columns.pop(name), name, data.uri)
    if config.target_map:
        text, spellings = ids_as_text(target), pa.array(config.target_map, TEXT)
        meant = pa.array(config.target_map.values(), TEXT).take(pc.index_in(text, spellings))
        target = pc.coalesce(meant, text)
    keep = target.is_valid().to_numpy(zero_copy_only=False)
    counts["rows_without_target"] += target.null_count
    for other, column in (columns | {name: target}).items():
        if pa.types.is_floating(column.type) and (infinite := pc.is_inf(column)).true_count:
            place = data.place(other, column.filter(infinite)[0].as_py())
            raise InputError(f"{place}: an infinite value. Fix it, or list it in `na_values`.")
        if config.drop_na:
            known = (
                lengths_of(column) > 0
                if is_list(column.type)
                else column.is_valid().to_numpy(zero_copy_only=False)
            )
            counts["rows_with_missing_values"] += int((keep & ~known).sum())
            keep = keep & known
    rows = pa.table(columns | {config.target: target})
    return {split: rows.filter(keep & (chosen == number)) for number, split in enumerate(SPLITS)}


def _row_hashes(table: pa.Table, names: list[str]) -> np.ndarray:
    """A sum, to which a missing value adds nothing: new and reordered columns move no row."""
    total = np.zeros(table.num_rows, np.uint64)
    for name in names:
        hashes = hash_values(array_of(table, name))
        label = hash_text(re.sub("[ _]", "", fold(name))) if len(names) > 1 else 0
        total += np.where(hashes == 0, np.uint64(0), mix(np.uint64(label), hashes))
    return total


def _target(
    config: TableConfig, kind: pa.DataType, results: list[dict[str, Any]], run: Ingestion
) -> dict[str, Any]:
    def merged(split: str) -> Counter[str] | None:
        parts = [result["classes"][split] for result in results]
        return None if None in parts else sum(map(Counter, parts), Counter[str]())

    train = merged("train")
    task = preprocessing.choose_task(kind, train, config.task)
    if task == "regression":
        if kind == TEXT:
            raise InputError(
                f"The target {config.target!r} holds text, so it cannot be regressed on."
            )
        return {"task": task, "classes": []}
    if train is None:
        raise InputError(
            f"The target {config.target!r} has over {MAX_COUNTED:,} classes. "
            "Check `target` and `task`."
        )
    for split in ("val", "test"):
        if absent := sorted(set(merged(split) or ()) - set(train)):
            raise InputError(
                f"The class {absent[0]!r} of {config.target!r} is in {split} but not in train; "
                f"{suggest(absent[0], sorted(train))} If it is another spelling, set `target_map`. "
                "If it is rare, add rows or change `split_seed`."
            )
    bare = Counter(re.sub(r"[.\s]+$", "", value).casefold() for value in train)
    if alike := [value for value, count in bare.items() if count > 1]:
        run.warnings.append(f"the class {alike[0]!r} is spelled in several ways; see `target_map`")
    whole = kind != TEXT and all(value.removeprefix("-").isdecimal() for value in train)
    return {"task": task, "classes": sorted(map(int, train)) if whole else sorted(train)}
