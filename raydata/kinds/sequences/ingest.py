"""Ingest of the `sequences` kind: read histories or events, number the ids, write, and review."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest
from raydata.core.store.base import Built
from raydata.core.store.chunks import Written, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion, Runner, Scan, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, lengths_of
from raydata.formats.files import detect, read_here
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.sequences import catalog, review
from raydata.kinds.sequences.catalog import ItemTable
from raydata.kinds.sequences.config import MAIN_FIELD, EventsConfig, SequencesConfig
from raydata.kinds.sequences.content import (
    LEFT_OUT,
    FieldTally,
    IdMap,
    SequenceContent,
    TimeSplit,
    join_tallies,
    mark_wide_fields,
)
from raydata.kinds.sequences.counting import (
    HistoryLayout,
    join_counts,
    put_counts,
    read_counts,
    windows_by_chunk,
    write_counts,
)
from raydata.kinds.sequences.events import EventLog, scatter
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.histories import HistoryRules
from raydata.kinds.sequences.numbering import EarlierIds, category_values, id_values
from raydata.kinds.sequences.splitting import GivenSplits, refuse_split_names
from raydata.kinds.sequences.writing import (
    HistoryWriter,
    WrittenHistories,
    collected_values,
)
from raydata.records.names import names_an_id
from raydata.records.splits import MOST_SPLIT_VALUES
from raydata.records.table import RoleTable

T = TypeVar("T")

_STAGE_VERSION = 4
_CHUNKS_IN_A_TASK = 256
_OPTIONS_THAT_NAME_FIELDS = (
    "features_to_consider",
    "feature_map",
    "id_fields",
    "context_fields",
    "semantic_id_map",
)


class SequenceFiles(NamedTuple):
    """The files of a config, and how they are read."""

    fields: Fields
    table: RoleTable
    #: None if each row is a whole history.
    events: EventsConfig | None
    splits: GivenSplits


def fields_and_splits(
    config: SequencesConfig, run: Scan
) -> tuple[Fields, GivenSplits, ReadOptions]:
    events = config.events
    named = [*config.id_fields, *config.context_fields, *_likely_ids(config)]
    if events and events.time_field:
        named.append(events.time_field)
    if events and events.time_of_day_field:
        named.append(events.time_of_day_field)
    fields = Fields(config, config.user_id_field, named, run, fold_text=bool(config.fold_case))
    if events:
        options = fields.read_options([events.item_field], named)
    else:
        line = (config.user_id_field, _name_of_items(config, fields))
        options = replace(fields.read_options([], named), history_fields=line)
    return fields, *fields.find_splits(run, options)


def sequence_files(config: SequencesConfig, run: Scan) -> SequenceFiles:
    events = config.events
    fields, splits, options = fields_and_splits(config, run)
    if events and not events.time_field:
        pair = (fields.old_name(config.user_id_field), fields.old_name(events.item_field))
        options = _naming_pairs(options, next(iter(splits.files.values()))[0], pair)
    # The times of a split by ratio come from each task's quantiles, so other tasks would move them.
    by_quantiles = config.split == "time" and config.splits.has_ratios
    apart = bool(events) and (config.keep_ids or not by_quantiles)
    files = splits.files
    if events:  # the order of the files is that of tied events
        files = {split: sorted(files[split], key=_by_numbers_in_name) for split in files}
    table = RoleTable(
        run,
        files,
        options,
        task_bytes=config.task_bytes,
        leave_out="name only the others in `features_to_consider`",
        receipts=True,
        apart=apart,
    )
    are_lines = all(data.format == "histories" for data in table.data.values())
    if not events and are_lines and config.format is None:
        events = _events_in_lines(table, run, config.is_request)
    return SequenceFiles(fields, table, events, splits)


def _by_numbers_in_name(file: File) -> str:
    """So that `part-2` comes before `part-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.uri)


def _likely_ids(config: SequencesConfig) -> list[str]:
    """The fields that other options treat as ids."""
    items = [config.events.item_field] if config.events else []
    names = [*items, *config.semantic_id_map, *config.labels, *config.num_placeholder_tokens_map]
    return [name for name in names if name != MAIN_FIELD]


def _name_of_items(config: SequencesConfig, fields: Fields) -> str:
    """What the config calls the items of `user item item ...` text."""
    if "items" in config.feature_map:
        return "items"
    considered = [
        name for name in config.features_to_consider if fields.name(name) != fields.id_field
    ]
    return next(iter([*config.id_fields, *_likely_ids(config), *considered]), "items")


def _naming_pairs(options: ReadOptions, file: File, pair: tuple[str, str]) -> ReadOptions:
    """Two columns without a header are the user and the item."""
    dialect = detect(file, options).dialect
    if dialect is None or dialect.header is not None or len(dialect.columns) != 2:
        return options
    if options.options.columns or any(match_column(name, dialect.columns) for name in pair):
        return options
    return replace(options, options=options.options.model_copy(update={"columns": pair}))


def _events_in_lines(table: RoleTable, findings: Findings, is_request: bool) -> EventsConfig | None:
    """Lines that look like histories are something else if their users repeat."""
    assert table.options.history_fields is not None
    user, items = table.options.history_fields
    sample = next((rows for rows in read_here(table.first, table.options) if rows.num_rows), None)
    if sample is None or items not in sample.column_names:
        return None
    if pc.count_distinct(sample[user]).as_py() == sample.num_rows:
        return None
    if lengths_of(array_of(sample, items)).max() == 1:
        findings.show_guess(
            "each line is a user and one item (`format: histories` keeps lines apart)"
        )
        return EventsConfig(item_field=items, tie_break="input")
    if is_request:
        return None
    raise InputError(
        f"{table.first.uri} has several lines for one user. If each line is a history of its own, "
        "set `format: histories`. If it is one event, set `events`, and name the `columns` under "
        "`text`."
    )


def build(config: SequencesConfig, run: Ingestion) -> Built[SequenceContent]:
    files = sequence_files(config, run)
    earlier = EarlierIds(config, run)
    maps, features = _item_tables(config, files.fields, run)
    rules = _rules(config, files.fields, maps, features, run)
    log = scatter(config, files.events, files.fields, files.table, run) if files.events else None
    if log and config.events and log.grouping.item not in rules.semantic_maps:
        rules = replace(rules, mapped=(log.grouping.item,))
    rules, results = _write(HistoryWriter(config, rules), files, log, earlier, run)

    tally = join_tallies(result["tally"] for result in results)
    # Adding counters also drops the counts that are zero.
    tally["counts"] = (log.counts if log else Counter[str]()) + tally["counts"]
    _check_input(config, rules, files, tally)
    users = collected_values(rules.user_field, results, run.shards)
    review.require_field_ids(config, files.fields, files.table, rules.user_field, users)
    time_field = log.grouping.time if log else None
    _make_room_for_gaps(config, rules, files.fields, tally)
    mark_wide_fields(tally, time_field)
    content = _content(config, rules, results, tally, files)
    review.require_roles(config, files.events, files.fields, files.table, content)
    catalogs = catalog.put_catalogs(config, content, rules, maps, run)
    earlier.keep_masking_token(content)
    if config.window_stride:
        content["windows"] = _count_windows(config, config.window_stride, content, run)
    if rules.semantic_ids:
        content["catalogs"] = catalogs
    if features:
        content["item_features"] = catalog.put_features(config, content, catalogs, features, run)
    stride = [config.window_stride] if config.window_stride else []
    content_id = digest(content, config.split, rules.reserved, *stride)

    # What is added here follows from the rest, and loader states from before it stay valid.
    if catalogs:
        content["catalogs"] = catalogs
    if rules.categories:
        content["categories"] = list(rules.categories)
    if files.splits.column:
        content["split_column"] = files.splits.column
    content["guards_labels"] = True
    earlier.save_copies(content)
    if log and log.grouping.time and log.grouping.starts:
        content["time_split"] = TimeSplit(field=log.grouping.time, starts=log.grouping.starts)
    if config.labels and "train" in content["splits"]:
        content["item_counts"] = _count_items(config, content, run)

    earlier.warn_of_moves(content)
    review.show_fields(files.events, time_field, content, run)
    files.fields.review(tally, run)
    review.review_options(config, run)
    if config.fold_case is None:
        review.review_spellings(content, users, run)

    sizes = count_rows(content["splits"])
    rows = sizes["train"] if config.split == "leave_one_out" else sum(sizes.values())
    item_tables = [*maps.values(), features] if features else maps.values()
    return Built(
        content=content,
        content_id=content_id,
        splits=sizes,
        rows=rows,
        sources=[*files.table.files, *(file for table in item_tables for file in table.files)],
        counts=_summary_counts(config, content, tally["counts"], rows, is_log=log is not None),
        details={
            "fields": content["fields"],
            "item_field": content["item_field"],
            "length_histogram": _length_histogram(results),
            "detected": files.table.describe(),
        },
    )


def _item_tables(
    config: SequencesConfig, fields: Fields, run: Ingestion
) -> tuple[dict[str, ItemTable], ItemTable | None]:
    """The semantic ids by field, and the features."""
    fold_case = bool(config.fold_case)
    maps = {}
    for name, source in config.semantic_id_map.items():
        table = catalog.read_semantic_ids(source, fold_case, run)
        catalog.review_digits(table, run)
        maps[fields.name(name)] = table
    if config.item_features is None:
        return maps, None
    return maps, catalog.read_features(config.item_features, fold_case, run)


def _rules(
    config: SequencesConfig,
    fields: Fields,
    maps: dict[str, ItemTable],
    features: ItemTable | None,
    run: Ingestion,
) -> HistoryRules:
    widths = {table.columns["digits"].shape[1] for table in maps.values()}
    if len(widths) > 1:
        raise ConfigError(
            f"The semantic id maps have {sorted(widths)} hierarchies. Use one number."
        )
    map_ids = {name: table.ids for name, table in maps.items() if table.ids is not None}
    placeholders = {
        fields.name(name): shift for name, shift in config.num_placeholder_tokens_map.items()
    }
    tokens = {"padding_token": config.padding_token, "masking_token": config.masking_token}
    if map_ids.keys() - placeholders.keys() and config.masking_token is None:
        # Below the digits, it stays where it is when they grow.
        tokens["masking_token"] = 0 if config.padding_token == 1 else 1

    def put_ids(ids: pa.Array) -> Shard:
        return run.shards.put_table(pa.table({"id": ids}))

    width = max(widths, default=1)
    rules = HistoryRules(
        user_field=fields.id_field,
        id_fields=tuple(map(fields.name, config.id_fields)),
        likely_ids=tuple(dict.fromkeys(map(fields.name, _likely_ids(config)))),
        context_fields=tuple(map(fields.name, config.context_fields)),
        min_items=0 if config.is_request else config.fewest_items(width),
        oov_token=config.oov_token,
        reserved={option: token for option, token in tokens.items() if token is not None},
        placeholders=placeholders,
        semantic_maps={
            name: run.shards.put_arrays(**table.columns) for name, table in maps.items()
        },
        semantic_ids={name: put_ids(ids) for name, ids in map_ids.items()},
        featured=put_ids(features.ids) if features else None,
        drop_unknown=config.unknown_items == "drop",
        width=width,
    )
    shifts = {name: rules.first_id(name) for name in map_ids}
    return replace(rules, placeholders=shifts | placeholders)


def _write(
    writer: HistoryWriter,
    files: SequenceFiles,
    log: EventLog | None,
    earlier: EarlierIds,
    run: Ingestion,
) -> tuple[HistoryRules, list[WrittenHistories]]:
    """Text needs a map of all its values before any can be encoded, and shows up only when read."""
    rules = writer.rules
    while True:
        results = _run_writer(replace(writer, rules=rules), files, log, run)
        unmapped = {name for result in results for name in result["text"]} - set(rules.mapped)
        if unmapped:
            rules = replace(rules, mapped=(*rules.mapped, *sorted(unmapped)), id_maps={})
        elif rules.awaits_maps:
            rules = _with_maps(writer.config, rules, results, files, earlier, run)
        else:
            return rules, results


def _with_maps(
    config: SequencesConfig,
    rules: HistoryRules,
    results: list[WrittenHistories],
    files: SequenceFiles,
    earlier: EarlierIds,
    run: Ingestion,
) -> HistoryRules:
    """The rules, with a map for each field whose values the `results` have collected."""
    id_fields = {*rules.id_fields, *(name for result in results for name in result["item_fields"])}
    id_maps = {}
    categories = []
    for name in rules.mapped:
        spellings = collected_values(name, results, run.shards)
        if name in id_fields:
            review.require_field_ids(config, files.fields, files.table, name, spellings)
        else:
            refuse_split_names(config, {name: spellings[: MOST_SPLIT_VALUES + 1].to_pylist()})
        if name in id_fields or names_an_id(name):
            # A request's ids are looked up in the model's map, which may have both 2 and 2.0.
            values = id_values(spellings, config.is_request or files.fields.is_declared(name))
        elif config.fold_case is not None or config.is_request:
            values = id_values(spellings, as_spelled=True)
        else:
            values = category_values(spellings, name, run)
            categories.append(name)
        entries = earlier.id_map(name, values, rules.first_id(name))
        id_maps[name] = run.shards.put_table(pa.table({"value": entries}))
    return replace(rules, id_maps=id_maps, categories=tuple(categories))


def _run_writer(
    writer: HistoryWriter, files: SequenceFiles, log: EventLog | None, run: Ingestion
) -> list[WrittenHistories]:
    """Run it on all of the data: on the buckets of a log, and otherwise on the files."""
    stage = "collect ids" if writer.rules.awaits_maps else "write"
    if log:
        key = [writer.key(), vars(log.grouping)]
        tasks = [Task(key=[*key, bucket], input=bucket) for bucket in log.buckets]
        work = functools.partial(writer.from_events, log.grouping)
        return run.map(
            stage, work, tasks, version=_STAGE_VERSION, group="histories", runner="tasks"
        )
    key = [writer.key(), files.fields.key()]
    work = functools.partial(writer.from_files, files.fields)
    results = files.table.map(stage, work, key, version=_STAGE_VERSION, group="histories")
    return [result for _, result in results]


def _check_input(
    config: SequencesConfig, rules: HistoryRules, files: SequenceFiles, tally: FieldTally
) -> None:
    fields = files.fields
    counts = tally["counts"]
    if not counts["rows_read"] + counts["events_read"]:
        raise InputError(f"{config.data_folder} has no rows. Check the path.")
    fields.require_compared(files.table.types)
    if config.is_request:  # it is yet to be seen whether the model reads the other fields
        if tally["fields"] and not counts["rows_with_item_field"]:
            raise InputError(
                f"{config.data_folder} has no field {fields.old_name(rules.id_fields[0])!r}. Add "
                "it, with an empty list for a user who has no items."
            )
    elif not config.preprocessing_functions:
        named = {option: getattr(config, option) for option in _OPTIONS_THAT_NAME_FIELDS}
        present = [*tally["fields"], fields.id_field, *map(fields.name, files.table.types)]
        fields.require_named(named | {"labels": rules.likely_ids}, present)


def _make_room_for_gaps(
    config: SequencesConfig, rules: HistoryRules, fields: Fields, tally: FieldTally
) -> None:
    """Numbers with gaps become floats, so that NaN fills those. Tokens get the padding token."""
    tokens = {*rules.mapped, *rules.placeholders, *map(fields.name, config.field_type_map)}
    for name, stats in tally["fields"].items():
        has_gaps = stats["missing"] or (stats.get("context") and not stats["min_length"])
        if has_gaps and name not in tokens and not stats.get("id") and not config.is_request:
            stats["float"] = True


def _content(
    config: SequencesConfig,
    rules: HistoryRules,
    results: list[WrittenHistories],
    tally: FieldTally,
    files: SequenceFiles,
) -> SequenceContent:
    splits = join_splits(result["splits"] for result in results)
    review.require_histories(config, rules, files.splits.names, splits, tally["counts"])
    item_fields = sorted({name for result in results for name in result["item_fields"]})
    both = [
        name for name, stats in tally["fields"].items() if {"parallel", "context"} <= stats.keys()
    ]
    if len(item_fields) > 1 or both:
        raise InputError(
            f"The files disagree on the role of {', '.join(both or item_fields)}. Name the items "
            "in `id_fields`, and the fields that describe the user in `context_fields`."
        )
    if config.split == "leave_one_out":
        splits = dict.fromkeys(LEFT_OUT, splits["train"])
    if config.splits.held_out:
        config.splits.require_filled(splits, "histories", source=config.data_folder)
    return SequenceContent(
        splits=splits,
        fields=tally["fields"],
        user_field=rules.user_field,
        item_field=item_fields[0],
        width=rules.width,
        id_maps={
            name: IdMap(file=file, first_id=rules.first_id(name))
            for name, file in rules.id_maps.items()
        },
    )


def _count_in_train(
    what: str,
    work: Callable[[Shards, Written], T],
    key: Sequence[object],
    train: Written,
    run: Ingestion,
) -> list[T]:
    """`work(shards, chunks)` for each run of chunks."""
    tasks = []
    for start in range(0, len(train["chunks"]), _CHUNKS_IN_A_TASK):
        chunks = train["chunks"][start : start + _CHUNKS_IN_A_TASK]
        part = Written(chunks=chunks, schema=train["schema"])
        tasks.append(Task(key=[key, part], input=part))
    # One task takes less time than a worker's start.
    runner: Runner = "tasks" if len(tasks) > 1 else "here"
    return run.map(f"count {what}", work, tasks, version=1, group=what, runner=runner)


def _count_windows(
    config: SequencesConfig, stride: int, content: SequenceContent, run: Ingestion
) -> list[int]:
    layout = HistoryLayout.of(config, content, "train")
    work = functools.partial(windows_by_chunk, layout, stride)
    parts = _count_in_train("windows", work, [*layout, stride], content["splits"]["train"], run)
    return [count for part in parts for count in part]


def _count_items(config: SequencesConfig, content: SequenceContent, run: Ingestion) -> Shard:
    layout = HistoryLayout.of(config, content, "train")
    work = functools.partial(write_counts, layout, content["fields"][layout.field])
    files = _count_in_train("popularity", work, layout, content["splits"]["train"], run)
    if len(files) == 1:
        return files[0]
    return put_counts(run.shards, join_counts(read_counts(run.shards, file) for file in files))


def _summary_counts(
    config: SequencesConfig, content: SequenceContent, counts: Counter[str], rows: int, is_log: bool
) -> dict[str, int | float]:
    counts = counts.copy()
    if not is_log:  # then it is rows that were read, and they are counted already
        counts.pop("events_in_short_rows", None)
    events = sum(counts.pop(f"{split}_events", 0) for split in LEFT_OUT)
    # The histories of a later split may repeat the events of the earlier ones.
    repeats = config.split == "time" or (is_log and "split_column" in content)
    totals = {} if repeats else {"users": rows, "events": events}
    if "windows" in content:
        totals["training_windows"] = sum(content["windows"])
    return {**totals, **counts}


def _length_histogram(results: list[WrittenHistories]) -> dict[str, int]:
    lengths = Counter[str]()
    for result in results:
        lengths.update(result["lengths"])
    return {start: lengths[start] for start in sorted(lengths, key=int)}
