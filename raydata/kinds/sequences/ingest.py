"""Ingest of the `sequences` kind: read histories or events, number the ids, write, and review."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.order.hashing import digest
from raydata.core.presence import put_gone
from raydata.core.store.base import AnyStore, Built
from raydata.core.store.chunks import Written, count_rows, decode_schema, join_splits
from raydata.core.store.ingestion import Ingestion, Runner, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes
from raydata.kinds.sequences import catalog, review
from raydata.kinds.sequences.catalog import ItemTable
from raydata.kinds.sequences.changes import VersionRows, count_changes, require_same_splits
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import (
    HELD_OUT,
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
from raydata.kinds.sequences.held_out import guard_targets
from raydata.kinds.sequences.histories import HistoryRules
from raydata.kinds.sequences.inputs import SequenceFiles, likely_ids, sequence_files
from raydata.kinds.sequences.memory import EarlierHistories, SequenceMemory, require_later_events
from raydata.kinds.sequences.numbering import EarlierIds
from raydata.kinds.sequences.passes import Passes
from raydata.kinds.sequences.writing import (
    WrittenHistories,
    collected_values,
)

T = TypeVar("T")

_CHUNKS_IN_A_TASK = 256
_OPTIONS_THAT_NAME_FIELDS = (
    "features_to_consider",
    "feature_map",
    "id_fields",
    "context_fields",
    "semantic_id_map",
)


def build(
    config: SequencesConfig, previous: AnyStore | None, run: Ingestion
) -> Built[SequenceContent]:
    """`previous` is the version whose ids and splits are to be kept."""
    files = sequence_files(config, run)
    earlier = EarlierHistories.of(previous, run) if previous else None
    ids = EarlierIds(config, earlier, run)
    maps, features = _item_tables(config, files.fields, run)
    rules = _rules(config, files.fields, maps, features, run)
    log = None
    if files.events:
        log = scatter(config, files.events, files.fields, files.table, earlier, run)
    if log and config.events and log.grouping.item not in rules.semantic_maps:
        rules = replace(rules, mapped=(log.grouping.item,))
    passes = Passes(config, files, ids, run)
    written = passes.write_log(rules, log, earlier) if log else passes.write_files(rules)
    rules = written.rules
    results = written.results

    tally = join_tallies(result["tally"] for result in results)
    # Adding counters also drops the counts that are zero.
    tally["counts"] = (log.counts if log else Counter[str]()) + tally["counts"]
    _check_input(config, rules, files, tally)
    users = collected_values(rules.user_field, results, run.shards)
    review.require_field_ids(config, files.fields, files.table, rules.user_field, users)
    time_field = log.grouping.time if log else None
    _make_room_for_gaps(config, rules, files.fields, tally)
    mark_wide_fields(tally, time_field)
    if log and log.grouping.starts:
        filled = {split for result in results for split in result["splits"]}
        require_later_events(config, log.grouping.starts, filled, earlier)
    content = _content(config, rules, results, tally, files)
    review.require_roles(config, files.events, files.fields, files.table, content)
    catalogs = catalog.put_catalogs(config, content, rules, maps, run)
    ids.keep_masking_token(content)
    if len(ids.gone_items):
        content["gone_items"] = put_gone(run.shards, ids.gone_items)
    guarded = guard_targets(config, content, earlier, written.only_grew, run)
    if config.window_stride:
        content["windows"] = _count_windows(config, config.window_stride, content, run)
    if rules.semantic_ids:
        content["catalogs"] = catalogs
    if features:
        content["item_features"] = catalog.put_features(config, content, catalogs, features, run)
    stride = [config.window_stride] if config.window_stride else []
    content_id = digest(content, config.split, rules.reserved, *stride)

    _add_what_follows(config, content, files, log, rules, catalogs, run)

    ids.require_kept(content)
    changes = written.changes
    if earlier and changes is None:
        changes = _changes(config, content, files, earlier, run)
    review.show_fields(files.events, time_field, content, run)
    files.fields.review(tally, run)
    review.review_options(config, run)
    if config.fold_case is None:
        review.review_spellings(content, users, run)

    sizes = count_rows(content["splits"])
    rows = sizes["train"] if config.split == "leave_one_out" else sum(sizes.values())
    counts = _summary_counts(config, content, tally["counts"], rows, is_log=log is not None)
    if guarded.train_only:
        counts["histories_in_train_only"] = sizes["train"] - sizes["test"]
        if 2 * sizes["test"] < sizes["train"]:
            run.warn(
                f"only {sizes['test']:,} of {sizes['train']:,} histories have held-out events, as "
                "an earlier version trained on the last events of the others. If no model of that "
                "version is to be scored, ingest with `--fresh`"
            )
    item_tables = [*maps.values(), features] if features else maps.values()
    return Built(
        content=content,
        content_id=content_id,
        splits=sizes,
        rows=rows,
        sources=[*files.table.files, *(file for table in item_tables for file in table.files)],
        counts=counts,
        memory=SequenceMemory(
            id_maps=ids.maps_after(content),
            catalogs=catalogs,
            retired=guarded.retired,
            train_only=guarded.train_only,
            log=written.log,
            gone_items=content.get("gone_items"),
        ),
        changes=changes,
        details={
            "fields": content["fields"],
            "item_field": content["item_field"],
            "length_histogram": _length_histogram(results),
            "detected": files.table.describe(),
        },
    )


def _add_what_follows(
    config: SequencesConfig,
    content: SequenceContent,
    files: SequenceFiles,
    log: EventLog | None,
    rules: HistoryRules,
    catalogs: dict[str, Shard],
    run: Ingestion,
) -> None:
    """It is no part of the `content_id`, so that loader states from before it stay valid."""
    if catalogs:
        content["catalogs"] = catalogs
    if rules.categories:
        content["categories"] = list(rules.categories)
    if files.splits.column:
        content["split_column"] = files.splits.column
    content["guards_labels"] = True
    if log and log.grouping.time and log.grouping.starts:
        content["time_split"] = TimeSplit(field=log.grouping.time, starts=log.grouping.starts)
    if config.labels and "train" in content["splits"]:
        content["item_counts"] = _count_items(config, content, run)


def _changes(
    config: SequencesConfig,
    content: SequenceContent,
    files: SequenceFiles,
    earlier: EarlierHistories,
    run: Ingestion,
) -> Changes | None:
    before = earlier.config
    is_resplit = (config.split, config.splits) != (before.split, before.splits)
    rows = _version_rows(config, content)
    earlier_rows = _version_rows(before, earlier.content)
    changes = count_changes("histories", earlier_rows, rows, is_resplit, run)
    by_hash = config.split is None and config.splits.has_ratios and files.splits.names == {"train"}
    if changes and by_hash and not is_resplit:
        require_same_splits(config, changes, bool(config.fold_case) != bool(before.fold_case))
    return changes


def _version_rows(config: SequencesConfig, content: SequenceContent) -> VersionRows:
    if config.split == "leave_one_out":
        return VersionRows(content["splits"], "leave_one_out")
    repeats = HELD_OUT in decode_schema(next(iter(content["splits"].values()))["schema"]).names
    return VersionRows(content["splits"], "events" if repeats else None)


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
        likely_ids=tuple(dict.fromkeys(map(fields.name, likely_ids(config)))),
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
