"""The files of a config of sequences, and how they are read."""

import re
from dataclasses import replace
from typing import NamedTuple

import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Scan
from raydata.formats.columns import array_of, lengths_of
from raydata.formats.files import detect, read_here
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.sequences.config import MAIN_FIELD, EventsConfig, SequencesConfig
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.splitting import GivenSplits
from raydata.records.table import RoleTable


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
    named = [*config.id_fields, *config.context_fields, *likely_ids(config)]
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
        follows_files=True,
        apart=bool(events),
    )
    are_lines = all(data.format == "histories" for data in table.data.values())
    if not events and are_lines and config.format is None:
        events = _events_in_lines(table, run, config.is_request)
    return SequenceFiles(fields, table, events, splits)


def _by_numbers_in_name(file: File) -> str:
    """So that `part-2` comes before `part-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.uri)


def likely_ids(config: SequencesConfig) -> list[str]:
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
    return next(iter([*config.id_fields, *likely_ids(config), *considered]), "items")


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
