"""Ingest of the `sequences` kind."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raydata.core.errors import ConfigError, InputError
from raydata.core.order.hashing import digest
from raydata.core.store.base import Built
from raydata.core.store.chunks import Written, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard
from raydata.core.store.shuffle import SpillSpan
from raydata.formats.columns import sort_ids
from raydata.kinds.sequences import events, item_tables, joins
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import IdMap, SequenceContent, TimeSplit
from raydata.kinds.sequences.fields import Fields, check_named
from raydata.kinds.sequences.histories import Rules
from raydata.kinds.sequences.inputs import likely_ids, plan_reading
from raydata.kinds.sequences.item_tables import ItemTable
from raydata.kinds.sequences.numbering import Numbering
from raydata.kinds.sequences.popularity import join_counts, put_counts, read_counts, write_counts
from raydata.kinds.sequences.review import review_sequences, review_spellings
from raydata.kinds.sequences.splitting import require_splits
from raydata.kinds.sequences.stats import Tally, join_tallies
from raydata.kinds.sequences.windows import windows_by_chunk
from raydata.kinds.sequences.writing import HistoryWriter, Result, collected_values
from raydata.records.reading import Reading

#: history [a, b, c, d]: train on a, b; validate on c; test on d
LEFT_OUT = {"train": 2, "val": 1, "test": 0}

#: Runs a writer on all of the data, as the stage of that name.
_RunStage = Callable[[str, HistoryWriter], list[Result]]
_STAGE_VERSION = 3
_CHUNKS_IN_A_TASK = 64
_NAMING_FIELDS = (
    *("features_to_consider", "feature_map"),
    *("id_fields", "context_fields", "semantic_id_map"),
)


def build(config: SequencesConfig, run: Ingestion) -> Built[SequenceContent]:
    fields, reading, log = plan_reading(config, run)
    numbering = Numbering(config, run)
    maps, features = _item_tables(config, fields, run)
    rules = _rules(config, fields, maps, features, run)
    event_counts = Counter[str]()
    run_stage: _RunStage = functools.partial(_over_files, fields, reading)
    if log:
        grouping, buckets = events.scatter(config, log, fields, reading, run, event_counts)
        run_stage = functools.partial(_over_buckets, grouping, buckets, run)
        if config.events and grouping.item not in rules.semantic_maps:
            rules = replace(rules, mapped=(grouping.item,))
    rules, results = _write(config, rules, run_stage, numbering, run)

    tally = join_tallies(result["tally"] for result in results)
    tally["counts"] = event_counts + tally["counts"]
    _check_input(config, rules, fields, reading, tally)
    content = _content(config, rules, results, tally)
    catalogs = joins.put_catalogs(config, content, rules, maps, run)
    numbering.keep_masking_token(content)
    if config.window_stride:
        content["windows"] = _count_windows(config, config.window_stride, content, run)
    if rules.semantic_ids:
        content["catalogs"] = catalogs
    if features:
        content["item_features"] = joins.put_features(config, content, catalogs, features, run)
    # What is added below follows from the rest, and loader states from before it stay valid.
    stride = [config.window_stride] if config.window_stride else []
    content_id = digest(content, config.split, rules.reserved, *stride)
    if catalogs:
        content["catalogs"] = catalogs
    numbering.save_copies(content)
    if log and grouping.time and grouping.starts:
        content["time_split"] = TimeSplit(field=grouping.time, starts=grouping.starts)
    if config.labels and "train" in content["splits"]:
        content["item_counts"] = _count_items(config, content, run)
    numbering.warn_of_moves(content)
    review_sequences(config, log, fields, content, tally, run)
    if config.fold_case is None:
        review_spellings(content, collected_values(rules.user_field, results, run.shards), run)

    counts = tally["counts"]
    if not log:  # then it is rows that were read, and they are counted already
        counts.pop("events_in_short_rows", None)
    total_events = sum(counts.pop(f"{split}_events", 0) for split in LEFT_OUT)
    sizes = count_rows(content["splits"])
    rows = sizes["train"] if config.split == "leave_one_out" else sum(sizes.values())
    # By time, the histories of a later split repeat the events of the earlier ones.
    totals = {} if config.split == "time" else {"users": rows, "events": total_events}
    if "windows" in content:
        totals["training_windows"] = sum(content["windows"])
    return Built(
        content=content,
        content_id=content_id,
        splits=sizes,
        rows=rows,
        sources=[
            *reading.files,
            *(file for own in [*maps.values(), features] if own for file in own.files),
        ],
        counts={**totals, **counts},
        details={
            "fields": content["fields"],
            "item_field": content["item_field"],
            "length_histogram": _length_histogram(results),
            "detected": reading.describe(),
        },
    )


def _check_input(
    config: SequencesConfig, rules: Rules, fields: Fields, reading: Reading, tally: Tally
) -> None:
    counts = tally["counts"]
    if not counts["rows_read"] + counts["events_read"]:
        raise InputError(f"{config.data_folder} has no rows. Check the path.")
    fields.filter.require_columns(map(fields.name, reading.types), fields.name)
    if config.is_request:  # it is yet to be seen whether the model reads the other fields
        if tally["fields"] and not counts["rows_with_item_field"]:
            raise InputError(
                f"{config.data_folder} has no field {fields.old_name(rules.id_fields[0])!r}. Add "
                "it, with an empty list for a user who has no items."
            )
    elif not config.preprocessing_functions:
        named = {option: getattr(config, option) for option in _NAMING_FIELDS}
        present = [*tally["fields"], fields.id_field, *map(fields.name, reading.types)]
        check_named(named | {"labels": rules.likely_ids}, fields, present)


def _item_tables(
    config: SequencesConfig, fields: Fields, run: Ingestion
) -> tuple[dict[str, ItemTable], ItemTable | None]:
    """The semantic ids by field, and the features."""
    fold_case = bool(config.fold_case)
    maps = {}
    for name, source in config.semantic_id_map.items():
        maps[fields.name(name)] = table = item_tables.read_semantic_ids(source, fold_case, run)
        item_tables.review_digits(table, run)
    if config.item_features is None:
        return maps, None
    return maps, item_tables.read_features(config.item_features, fold_case, run)


def _rules(
    config: SequencesConfig,
    fields: Fields,
    maps: dict[str, ItemTable],
    features: ItemTable | None,
    run: Ingestion,
) -> Rules:
    if len(widths := {own.columns["digits"].shape[1] for own in maps.values()}) > 1:
        raise ConfigError(
            f"The semantic id maps have {sorted(widths)} hierarchies. Use one number."
        )
    listed = {name: own.ids for name, own in maps.items() if own.ids is not None}
    placeholders = {fields.name(n): k for n, k in config.num_placeholder_tokens_map.items()}
    tokens = {"padding_token": config.padding_token, "masking_token": config.masking_token}
    if listed.keys() - placeholders.keys() and config.masking_token is None:
        # Below the digits, it stays where it is when they grow.
        tokens["masking_token"] = 0 if config.padding_token == 1 else 1

    def put_ids(ids: pa.Array) -> Shard:
        return run.shards.put_table(pa.table({"id": ids}))

    min_items = max(config.min_sequence_length, 3 if config.split == "leave_one_out" else 1)
    rules = Rules(
        user_field=fields.id_field,
        id_fields=tuple(map(fields.name, config.id_fields)),
        likely_ids=tuple(dict.fromkeys(map(fields.name, likely_ids(config)))),
        context_fields=tuple(map(fields.name, config.context_fields)),
        min_items=0 if config.is_request else min_items,
        oov_token=config.oov_token,
        reserved={option: token for option, token in tokens.items() if token is not None},
        placeholders=placeholders,
        semantic_maps={name: run.shards.put_arrays(**own.columns) for name, own in maps.items()},
        semantic_ids={name: put_ids(ids) for name, ids in listed.items()},
        featured=put_ids(features.ids) if features else None,
        drop_unknown=config.unknown_items == "drop",
        width=max(widths, default=1),
    )
    shifts = {name: rules.first_id(name) for name in listed}
    return replace(rules, placeholders=shifts | placeholders)


def _over_files(
    fields: Fields, reading: Reading, stage: str, writer: HistoryWriter
) -> list[Result]:
    work = functools.partial(writer.from_files, fields)
    key = [writer.key(), fields.key()]
    results = reading.map(stage, work, key, version=_STAGE_VERSION, group="histories")
    return [result for _, result in results]


def _over_buckets(
    grouping: events.Grouping,
    buckets: list[tuple[str, list[SpillSpan]]],
    run: Ingestion,
    stage: str,
    writer: HistoryWriter,
) -> list[Result]:
    work = functools.partial(writer.from_events, grouping)
    tasks = [Task([writer.key(), vars(grouping), bucket], bucket) for bucket in buckets]
    return run.map(stage, work, tasks, version=_STAGE_VERSION, group="histories", runner="tasks")


def _write(
    config: SequencesConfig,
    rules: Rules,
    run_stage: _RunStage,
    numbering: Numbering,
    run: Ingestion,
) -> tuple[Rules, list[Result]]:
    """Text needs a map of all its values before any can be encoded, and shows up only when read."""
    while True:
        stage = "collect ids" if rules.awaits_maps else "write"
        results = run_stage(stage, HistoryWriter(config, rules))
        if text := {name for result in results for name in result["text"]} - set(rules.mapped):
            rules = replace(rules, mapped=(*rules.mapped, *sorted(text)), id_maps={})
        elif rules.awaits_maps:
            id_maps = {}
            for name in rules.mapped:
                values = sort_ids(collected_values(name, results, run.shards))
                values = numbering.id_map(name, values, rules.first_id(name))
                id_maps[name] = run.shards.put_table(pa.table({"value": values}))
            rules = replace(rules, id_maps=id_maps)
        else:
            return rules, results


def _content(
    config: SequencesConfig, rules: Rules, results: list[Result], tally: Tally
) -> SequenceContent:
    splits = join_splits(result["splits"] for result in results)
    if not splits:
        counts = tally["counts"].items()
        listed = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts)
        raise InputError(
            f"No history is left of {config.data_folder} ({listed}). Lower "
            f"`min_sequence_length`, which is {config.min_sequence_length}, or check the filters."
        )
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
    starts = {"val": config.val_start, "test": config.test_start}
    require_splits(config, splits, [split for split, start in starts.items() if start is not None])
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


def layout_of_train(config: SequencesConfig, content: SequenceContent) -> tuple[str, int, int]:
    """The field of the items, the tokens of each, and how many of a row's last are held out."""
    left_out = LEFT_OUT["train"] if config.split == "leave_one_out" else 0
    return content["item_field"], content["width"], left_out


def _over_train(
    group: str, work: Callable[..., Any], key: tuple[Any, ...], train: Written, run: Ingestion
) -> list[Any]:
    """`work(*key, shards, chunks)` for each run of chunks."""
    parts = [
        Written(chunks=train["chunks"][at : at + _CHUNKS_IN_A_TASK], schema=train["schema"])
        for at in range(0, len(train["chunks"]), _CHUNKS_IN_A_TASK)
    ]
    tasks = [Task([key, part], part) for part in parts]
    work = functools.partial(work, *key)
    return run.map(f"count {group}", work, tasks, version=1, group=group, runner="tasks")


def _count_windows(
    config: SequencesConfig, stride: int, content: SequenceContent, run: Ingestion
) -> list[int]:
    key = *layout_of_train(config, content), stride
    parts = _over_train("windows", windows_by_chunk, key, content["splits"]["train"], run)
    return [count for part in parts for count in part]


def _count_items(config: SequencesConfig, content: SequenceContent, run: Ingestion) -> Shard:
    key = layout_of_train(config, content)
    files = _over_train("popularity", write_counts, key, content["splits"]["train"], run)
    return put_counts(run.shards, join_counts(read_counts(run.shards, file) for file in files))


def _length_histogram(results: list[Result]) -> dict[str, int]:
    lengths = Counter[str]()
    for result in results:
        lengths.update(result["lengths"])
    return {start: lengths[start] for start in sorted(lengths, key=int)}
