"""How the files of the `sequences` kind are read: as histories, or as events."""

from dataclasses import replace

import pyarrow.compute as pc

from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, lengths_of
from raydata.formats.files import detect, read_here
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.sequences.config import MAIN_FIELD, EventsConfig, SequencesConfig
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.splitting import files_by_split
from raydata.records.reading import Reading


def likely_ids(config: SequencesConfig) -> list[str]:
    """The fields that other options treat as ids."""
    items = [config.events.item_field] if config.events else []
    names = [*items, *config.semantic_id_map, *config.labels, *config.num_placeholder_tokens_map]
    return [name for name in names if name != MAIN_FIELD]


def plan_reading(
    config: SequencesConfig, run: Ingestion
) -> tuple[Fields, Reading, EventsConfig | None]:
    """The last is None if each row is a whole history."""
    log = config.events
    named = [*config.id_fields, *config.context_fields, *likely_ids(config)]
    if log and log.time_field:
        named.append(log.time_field)
    fields = Fields(config, config.user_id_field, named, run.warn, bool(config.fold_case))
    files = files_by_split(config, run)
    first = next(iter(files.values()))[0]
    if log:
        options = fields.read_options([log.item_field], named)
        if not log.time_field:
            pair = (fields.old_name(config.user_id_field), fields.old_name(log.item_field))
            options = _naming_pairs(options, first, pair)
        # The times of a split by ratio come from each task's quantiles, so other tasks would
        # move them.
        by_quantiles = config.split == "time" and bool(config.val_ratio or config.test_ratio)
        apart = config.keep_ids or not by_quantiles
        return fields, Reading(run, files, options, config.task_bytes, apart=apart), log
    line = (config.user_id_field, _name_of_items(config, fields))
    options = replace(fields.read_options([], named), history_fields=line)
    reading = Reading(run, files, options, config.task_bytes)
    if config.format is None and all(data.format == "histories" for data in reading.data.values()):
        log = _events_in_lines(reading, first, options, run)
    return fields, reading, log


def _name_of_items(config: SequencesConfig, fields: Fields) -> str:
    """What the config calls the items of `user item item ...` text."""
    if "items" in config.feature_map:
        return "items"
    considered = [n for n in config.features_to_consider if fields.name(n) != fields.id_field]
    return next(iter([*config.id_fields, *likely_ids(config), *considered]), "items")


def _naming_pairs(options: ReadOptions, file: File, pair: tuple[str, str]) -> ReadOptions:
    """Two columns without a header are the user and the item."""
    dialect = detect(file, options).dialect
    if dialect is None or dialect.header is not None or len(dialect.columns) != 2:
        return options
    if options.options.columns or any(match_column(name, dialect.columns) for name in pair):
        return options
    return replace(options, options=options.options.model_copy(update={"columns": pair}))


def _events_in_lines(
    reading: Reading, file: File, options: ReadOptions, run: Ingestion
) -> EventsConfig | None:
    """Lines that look like histories are something else if their users repeat."""
    assert options.history_fields is not None
    user, items = options.history_fields
    tables = (table for table in read_here(reading.data[file], options) if table.num_rows)
    sample = next(tables, None)
    if sample is None or items not in sample.column_names:
        return None
    if pc.count_distinct(sample[user]).as_py() == sample.num_rows:
        return None
    if lengths_of(array_of(sample, items)).max() == 1:
        run.show_guess("each line is a user and one item (`format: histories` keeps lines apart)")
        return EventsConfig(item_field=items, tie_break="input")
    run.warn(
        f"{file.uri} has several lines for one user, and each became a history of its own; if a "
        "line is one event, set `events` and name the `columns` under `text`, or else set "
        "`format: histories`"
    )
    return None
