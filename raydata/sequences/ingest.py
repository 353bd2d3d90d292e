"""Ingest of the `sequences` kind."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import ConfigError, InputError
from raydata.core.order.hashing import digest
from raydata.core.store.base import Built
from raydata.core.store.chunks import ChunkWriter, count_rows, join_splits
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.arrays import given_files, load_array
from raydata.formats.buckets import Span
from raydata.formats.columns import array_of, sort_ids
from raydata.formats.reading import Reading, Tables, list_data
from raydata.sequences import events
from raydata.sequences.config import MAIN_FIELD, SequencesConfig
from raydata.sequences.fields import Fields, check_named, merge_fields, require_splits, split_rows
from raydata.sequences.histories import Encoder, Rules, distinct_values, text_fields, tidy

#: history [a, b, c, d]: train on a, b; validate on c; test on d
LEFT_OUT = {"train": 2, "val": 1, "test": 0}

#: A split, where its rows come from, whether their ids were read from text, and the rows.
_Raw = tuple[str, str, bool, pa.Table]


def build(config: SequencesConfig, run: Ingestion) -> Built:
    log = (config.events.item_field, config.events.time_field) if config.events else ()
    likely = [*log[:1], *config.semantic_id_map, *config.labels, *config.num_placeholder_tokens_map]
    likely = [name for name in likely if name != MAIN_FIELD]
    named = [*config.id_fields, *config.context_fields, *likely, *log]
    fields = Fields(config, config.user_id_field, named)
    files = list_data(config.data_folder, run, config.file_format, config.limit_files)
    if config.split and len(files) > 1:
        raise ConfigError(f"{config.data_folder} has split folders, so `split` cannot be set.")
    considered = [n for n in config.features_to_consider if fields.name(n) != fields.id_field]
    items = next(
        iter([*config.feature_map.keys() & {"items"}, *config.id_fields, *likely, *considered]),
        "items",
    )
    history_fields = None if log else (config.user_id_field, items)
    wants = fields.wants(ids=log[:1], needed=named, history_fields=history_fields)
    reading = Reading(run, files, wants, config.task_bytes)
    rules, counts = _rules(config, fields, likely, run), Counter[str]()

    each: Callable[[str, _Writer], list[dict[str, Any]]]
    if config.events:
        grouping, buckets = events.scatter(config, fields, reading, run, counts)
        rules = replace(
            rules, mapped=() if grouping.item in rules.semantic_maps else (grouping.item,)
        )

        def each(stage: str, writer: _Writer) -> list[dict[str, Any]]:
            tasks = [Task([writer.key(), vars(grouping), bucket], bucket) for bucket in buckets]
            work = functools.partial(_from_bucket, grouping, writer)
            return run.map(stage, work, tasks, version=1, group="histories", runner="tasks")
    else:

        def each(stage: str, writer: _Writer) -> list[dict[str, Any]]:
            work = functools.partial(_from_files, fields, writer)
            key = [writer.key(), fields.key()]
            return [result for _, result in reading.map(stage, work, key, group="histories")]

    # Text needs a map of all its values before any can be encoded, and shows up only when read.
    while True:
        results = each(
            "collect ids" if rules.mapped and not rules.id_maps else "write", _Writer(config, rules)
        )
        if text := {name for result in results for name in result["text"]} - set(rules.mapped):
            rules = replace(rules, mapped=(*rules.mapped, *sorted(text)), id_maps={})
        elif rules.mapped and not rules.id_maps:
            rules = replace(
                rules, id_maps={n: _id_map(n, results, run.shards) for n in rules.mapped}
            )
        else:
            return _built(config, fields, rules, reading, results, counts)


def _rules(config: SequencesConfig, fields: Fields, likely: list[str], run: Ingestion) -> Rules:
    maps = {
        fields.name(n): load_array(m, "semantic_id_map") for n, m in config.semantic_id_map.items()
    }
    for name, digits in maps.items():
        if digits.ndim != 2 or not digits.size or (digits != np.floor(digits)).any():
            raise InputError(
                f"`semantic_id_map` for {name!r} is {digits.dtype} of shape {digits.shape}. "
                "Give integers, hierarchies x items."
            )
    if len(widths := {len(digits) for digits in maps.values()}) > 1:
        raise ConfigError(
            f"The semantic id maps have {sorted(widths)} hierarchies. Use one number."
        )
    tokens = {"padding_token": config.padding_token, "masking_token": config.masking_token}
    return Rules(
        user_field=fields.id_field,
        id_fields=tuple(map(fields.name, config.id_fields)),
        likely_ids=tuple(dict.fromkeys(map(fields.name, likely))),
        context_fields=tuple(map(fields.name, config.context_fields)),
        min_items=max(config.min_sequence_length, 3 if config.split == "leave_one_out" else 1),
        oov_token=config.oov_token,
        reserved={option: token for option, token in tokens.items() if token is not None},
        placeholders={fields.name(n): k for n, k in config.num_placeholder_tokens_map.items()},
        semantic_maps={
            n: run.shards.put_arrays(digits=m.T.astype(np.int64)) for n, m in maps.items()
        },
        width=max(widths, default=1),
    )


@dataclass(frozen=True)
class _Writer:
    """One task's work, which is only to collect values while some field lacks its map."""

    config: SequencesConfig
    rules: Rules

    def key(self) -> Any:
        options = {"split", "val_ratio", "test_ratio", "split_seed", "chunk_rows"}
        return [vars(self.rules), self.config.model_dump(include=options)]

    def __call__(
        self, shards: Shards, tables: Iterable[_Raw], counts: Counter[str]
    ) -> dict[str, Any]:
        rules, config = self.rules, self.config
        encode = Encoder(rules, shards)
        writers = defaultdict(lambda: ChunkWriter(shards, config.chunk_rows))  # type: ignore[var-annotated]
        distinct: dict[str, pa.Array] = {}
        text, id_fields, lengths = set[str](), set[str](), Counter[int]()
        for split, where, from_text, table in tables:
            if (found := tidy(table, rules, where, from_text, counts)) is None:
                continue
            if text := text_fields(found) - set(rules.mapped) - rules.semantic_maps.keys():
                break
            if rules.mapped and not rules.id_maps:
                for name in found.fields.keys() & set(rules.mapped):
                    values = distinct_values(found, name)
                    distinct[name] = pc.unique(
                        pa.concat_arrays([distinct.get(name, values), values])
                    )
                continue
            id_fields.add(found.id_fields[0])
            sizes = found.lengths
            counts[f"{split}_events"] += int(sizes.sum())
            lengths.update(dict(enumerate(np.bincount(np.log2(sizes).astype(int)).tolist())))
            stored = encode(found, where, from_text)
            parts = (
                {split: stored} if config.split else split_rows(stored, found.users, split, config)
            )
            for own, part in parts.items():
                writers[own].add(part)
        return {
            "text": sorted(text),
            "values": {n: shards.put_table(pa.table({"value": v})) for n, v in distinct.items()},
            "splits": {split: writer.finish() for split, writer in writers.items()},
            "fields": encode.stats,
            "item_fields": sorted(id_fields),
            "counts": counts,
            "lengths": {str(2**power): count for power, count in lengths.items()},
        }


def _from_files(fields: Fields, writer: _Writer, shards: Shards, split: str, tables: Tables) -> Any:
    counts = Counter[str]()

    def prepared() -> Iterator[_Raw]:
        for data, table in tables:
            if (table := fields.prepare(table, data, counts)).num_rows:
                yield split, data.uri, data.format in ("histories", "delimited"), table

    return writer(shards, prepared(), counts)


def _from_bucket(
    grouping: events.Grouping, writer: _Writer, shards: Shards, bucket: tuple[str, list[Span]]
) -> Any:
    where = writer.config.data_folder
    tables = ((split, where, True, table) for split, table in grouping.histories(shards, *bucket))
    return writer(shards, tables, Counter())


def _id_map(name: str, results: list[dict[str, Any]], shards: Shards) -> Shard:
    tables = [
        shards.table(result["values"][name]) for result in results if name in result["values"]
    ]
    values = pa.chunked_array([array_of(table, "value") for table in tables], pa.large_string())
    return shards.put_table(pa.table({"value": sort_ids(pc.unique(values))}))


def _built(
    config: SequencesConfig,
    fields: Fields,
    rules: Rules,
    reading: Reading,
    results: list[dict[str, Any]],
    counts: Counter[str],
) -> Built:
    lengths = Counter[str]()
    for result in results:
        counts.update(result["counts"])
        lengths.update(result["lengths"])
    stats = merge_fields(result["fields"] for result in results)
    if not counts["rows_read"] + counts["events_read"]:
        raise InputError(f"{config.data_folder} has no rows. Check the path.")
    if not config.preprocessing_functions:
        options = (
            "features_to_consider",
            "feature_map",
            "id_fields",
            "context_fields",
            "semantic_id_map",
        )
        named = {option: getattr(config, option) for option in options} | {
            "labels": rules.likely_ids
        }
        check_named(named, fields, [*stats, fields.id_field, *map(fields.name, reading.types)])
    splits = join_splits(result["splits"] for result in results)
    if not splits:
        raise InputError(
            f"No history is left of {config.data_folder} ({_listed(counts)}). Lower "
            f"`min_sequence_length`, which is {config.min_sequence_length}, or check the filters."
        )
    item_fields = sorted({name for result in results for name in result["item_fields"]})
    both = [name for name, found in stats.items() if found.get("parallel") and found.get("context")]
    if len(item_fields) > 1 or both:
        raise InputError(
            f"The files disagree on the role of {', '.join(both or item_fields)}. Name the items "
            "in `id_fields`, and the fields that describe the user in `context_fields`."
        )
    if config.split == "leave_one_out":
        splits = dict.fromkeys(LEFT_OUT, splits["train"])
    starts = {"val": config.val_start, "test": config.test_start}
    require_splits(config, splits, [split for split, start in starts.items() if start is not None])
    events_by_split = [counts.pop(f"{split}_events", 0) for split in LEFT_OUT]
    sizes = {split: count_rows(written) for split, written in splits.items()}
    content = {
        "splits": splits,
        "fields": stats,
        "user_field": fields.id_field,
        "item_field": item_fields[0],
        "width": rules.width,
        "id_maps": {
            n: {"file": s, "first_id": rules.first_id(n)} for n, s in rules.id_maps.items()
        },
    }
    rows = sizes["train"] if config.split == "leave_one_out" else sum(sizes.values())
    # By time, the histories of a later split repeat the events of the earlier ones.
    total = {} if config.split == "time" else {"users": rows, "events": sum(events_by_split)}
    return Built(
        content=content,
        content_id=digest(content, config.split, rules.reserved),
        splits=sizes,
        rows=rows,
        sources=[*reading.files, *given_files(config.semantic_id_map.values())],
        counts=total | dict(+counts),
        details={
            "fields": stats,
            "item_field": item_fields[0],
            "length_histogram": dict(sorted(lengths.items(), key=lambda item: int(item[0]))),
            "detected": reading.describe(),
        },
    )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in (+counts).items())
