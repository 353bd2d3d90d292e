"""Ingest of the `table` kind. The store keeps raw rows; preprocessing is applied as they load."""

import functools

from raydata.core.errors import ConfigError, InputError
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.chunks import Written, count_rows, decode_schema, join_splits
from raydata.core.store.ingestion import Ingestion
from raydata.formats.files import columns_of
from raydata.formats.listing import list_data
from raydata.formats.options import ReadOptions, find_column, match_column
from raydata.formats.reading import Reading
from raydata.formats.split_files import SplitNaming
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.content import TableContent
from raydata.kinds.tables.encoding import Encoding
from raydata.kinds.tables.ids import IdEncoding, fit_ids
from raydata.kinds.tables.preprocessing import Preprocessing
from raydata.kinds.tables.review import Review
from raydata.kinds.tables.rows import (
    Tally,
    add_tally,
    empty_tally,
    members_of,
    read_times,
    write_rows,
)
from raydata.kinds.tables.target import describe_target
from raydata.records.filters import RowFilter
from raydata.records.splits import split_starts

#: The options that shape the stored rows.
_SHAPING = {
    *("target", "target_map", "drop_na", "drop_columns", "chunk_rows"),
    *("test_size", "val_size", "split_key", "split_seed"),
    *("filter", "time_column"),
}


def build(config: TableConfig, run: Ingestion) -> Built[TableContent]:
    reading = _plan_reading(config, run)
    splits, tally = _write(config, reading, run)
    schema = decode_schema(splits["train"]["schema"])
    row_numbers = {name for data in reading.data.values() for name in data.index_columns}
    summaries = {name: own for name, own in tally["train"].items() if name not in row_numbers}
    fitted = Preprocessing.fit(summaries, config)
    if not (fitted.steps or config.id_columns):
        raise InputError(
            f"{config.path} has no usable column besides the target. Check `drop_columns`."
        )
    values = {split: set(own) for split, own in tally["targets"].items()}
    target = describe_target(
        config, tally["target_name"], schema.field(config.target).type, values, run
    )
    content = TableContent(splits=splits, preprocessing=fitted.steps, target=target)
    if config.id_columns:
        content["ids"] = fit_ids(config, splits["train"], run)
        encoding = Encoding(fitted, IdEncoding(run.shards, content["ids"]), config.target, target)
        content["encoded"], counts = encoding.store(splits, config.chunk_rows, run)
        tally["counts"].update(counts)
    review = Review(config, content, tally, row_numbers, run)
    review.tell(_inferred_columns(reading))
    sizes = count_rows(splits)
    return Built(
        content=content,
        content_id=digest(content),
        splits=sizes,
        rows=sum(sizes.values()),
        sources=reading.files,
        counts={"features": len(fitted.feature_names), **+tally["counts"]},
        details={
            "target": target,
            "features": fitted.feature_names,
            "columns": review.roles,
            "detected": reading.describe(),
        },
    )


def files_by_split(config: TableConfig, run: Ingestion) -> dict[str, list[File]]:
    """The files of each split that is given by a name or a path."""
    paths = {"val": config.val_path, "test": config.test_path}
    sizes = {"val": config.val_size, "test": config.test_size}
    made_by = dict.fromkeys(SPLITS, "split") if config.split == "time" else config.held_out
    naming = SplitNaming(by_name=config.split_by_name, made_by=made_by)
    files = list_data(config.path, run, config.file_format, config.limit_files, naming)
    if config.split == "time" and files.keys() != {"train"}:
        raise ConfigError(
            f"{config.path} has split folders or files. Remove `split: time`, or set "
            "`split_by_name: false`."
        )
    pooled = SplitNaming(by_name=False)
    for split, path in paths.items():
        given = []
        if path:
            given = list_data(path, run, config.file_format, config.limit_files, pooled)["train"]
        taken = set(given)
        if (path or sizes[split]) and not taken.issuperset(files.get(split, ())):
            raise ConfigError(
                f"{config.path} has a {split} split already. Remove `{split}_path` or "
                f"`{split}_size`, or set `split_by_name: false`."
            )
        if given:
            # They may lie among the others. A table that is its own test set stays as it is.
            if others := [file for file in files.get("train", ()) if file not in taken]:
                files["train"] = others
            files[split] = given
    return files


def only_hashed(config: TableConfig) -> list[str]:
    """Dropped columns that only feed the split. They are read as text, so nothing is an error."""
    compared = [*RowFilter(config.filter).columns, config.time_column or ""]
    return [name for name in config.drop_columns if not match_column(name, compared)]


def _plan_reading(config: TableConfig, run: Ingestion) -> Reading:
    keys = (config.split_key,) if config.split_key else ()
    compared = RowFilter(config.filter).columns
    options = ReadOptions(
        options=config.text,
        format=config.format,
        ids=(*only_hashed(config), *keys, *config.id_columns),
        hints=(config.target, *compared),
    )
    reading = Reading(run, files_by_split(config, run), options, config.task_bytes)
    named = {"target": (config.target,), "split_key": keys, "drop_columns": config.drop_columns}
    named |= {"id_columns": tuple(config.id_columns), "filter": tuple(compared)}
    for data in reading.data.values():
        if data.dialect:  # its header shows a mistake before any work is done
            columns = columns_of(data)
            for option, names in named.items():
                for name in names:
                    find_column(name, columns, data.uri, option)
    return reading


def _inferred_columns(reading: Reading) -> set[str]:
    layouts = {data.dialect.columns for data in reading.data.values() if data.dialect}
    declared = {name for names in layouts for name in reading.request.declared(names)}
    return {name for names in layouts for name in names} - declared


def _split_starts(config: TableConfig, reading: Reading, run: Ingestion) -> dict[str, float]:
    if not config.held_out:
        raise ConfigError("`split: time` holds nothing out. Set `test_size` or `test_start`.")
    samples = []
    if config.val_size or config.test_size:
        work = functools.partial(read_times, config)
        key = [config.time_column, config.filter]
        samples = [
            one for _, own in reading.map("read times", work, key, group="times") for one in own
        ]
    ratios = (config.val_size, config.test_size)
    given = (config.val_start, config.test_start)
    starts = split_starts(samples, ratios, given)
    if samples:
        moments = ", ".join(f"{split} from {start:.15g}" for split, start in starts.items())
        run.show_guess(f"by {config.time_column!r}, with dates as seconds: {moments}")
    return starts


def _write(
    config: TableConfig, reading: Reading, run: Ingestion
) -> tuple[dict[str, Written], Tally]:
    starts = _split_starts(config, reading, run) if config.split == "time" else {}
    work = functools.partial(write_rows, config, starts)
    key = [config.model_dump(include=_SHAPING), list(config.id_columns), starts]
    results = [result for _, result in reading.map("write", work, key, version=2, group="rows")]
    columns = list(reading.types)
    for name in config.drop_columns:
        if not members_of(name, columns):
            find_column(name, columns, config.path, "drop_columns")
    for name in config.id_columns:
        find_column(name, columns, config.path, "id_columns")
    RowFilter(config.filter).require_columns(columns)
    splits = join_splits(written for written, _ in results)
    tally = empty_tally()
    for _, more in results:
        add_tally(tally, more)
    asked = {
        "train": True,
        "val": "val" in config.held_out or config.val_path,
        "test": "test" in config.held_out or config.test_path,
    }
    if empty := [split for split in SPLITS if asked[split] and split not in splits]:
        counts = (+tally["counts"]).items()
        dropped = "".join(f", {name.replace('_', ' ')}: {count:,}" for name, count in counts)
        raise InputError(
            f"The {empty[0]} split of {config.path} is empty{dropped}. Add rows, or change "
            "its size or start (a date counts as seconds since 1970), "
            "`split_seed`, `split_by_name`, `filter` or `drop_na`."
        )
    return splits, tally
