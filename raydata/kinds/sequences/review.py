"""What an ingest of sequences refuses once it has seen the data, and what it tells of it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of, leaf_type, narrow_ids
from raydata.formats.options import match_column
from raydata.formats.values import DATE_TYPE
from raydata.kinds.sequences.config import EventsConfig, SequencesConfig
from raydata.kinds.sequences.content import SequenceContent
from raydata.kinds.sequences.fields import Fields, show_roles
from raydata.kinds.sequences.histories import HistoryRules
from raydata.records.names import names_a_time, names_an_id, spans_unix_times, time_of_day_for
from raydata.records.table import RoleTable
from raydata.records.value_checks import warn_of_idle_options, warn_of_lookalikes
from raydata.records.vocabulary import require_ids

_IF_EVENTS = "If each row is one event, set `events: {item_field: ...}`, with any `time_field`."


def require_field_ids(
    config: SequencesConfig, fields: Fields, table: RoleTable, name: str, ids: pa.Array
) -> None:
    """Refuse what is no id among the distinct users or items."""
    if config.is_request:
        return
    column = fields.old_name(name)

    def place(value: str) -> str:
        if len(table.files) > 1:
            return f"{config.data_folder}, column {column!r}"
        return table.first.place(match_column(column, list(table.types)) or column, value)

    require_ids(ids, column, config.text, place)


def require_histories(
    config: SequencesConfig,
    rules: HistoryRules,
    named: Collection[str],
    filled: Collection[str],
    counts: Counter[str],
) -> None:
    """Refuse data of which nothing is left, or nothing of a split that is `named` in the data."""
    lost = [split for split in SPLITS if split in named and split not in filled]
    if filled and not (lost and counts["rows_too_short"]):
        return
    reasons = ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items())
    problem = f"No history is left of {config.data_folder} ({reasons})."
    if filled:
        problem = f"No history is left of the {lost[0]} split of {config.data_folder} ({reasons})."
    if config.min_sequence_length:
        remedy = f"Lower `min_sequence_length`, which is {rules.min_items}, or check the filters."
    else:
        remedy = f"With these `labels` and `split`, a history needs {rules.min_items} item(s)."
    if filled and config.events:
        remedy += (
            " To put each user's training events before those that are held out, name the splits "
            "in a column, and set `split_column` and `split_by_name: false`."
        )
    elif not config.events:
        remedy += f" {_IF_EVENTS}"
    raise InputError(f"{problem} {remedy}")


def require_roles(
    config: SequencesConfig,
    events: EventsConfig | None,
    fields: Fields,
    table: RoleTable,
    content: SequenceContent,
) -> None:
    """Refuse a log that was taken for histories, and one whose times no option names."""
    if config.is_request:
        return
    items = content["item_field"]
    if events is None:
        is_told = config.id_fields or config.format == "histories"
        if content["fields"][items]["max_length"] == content["width"] and not is_told:
            raise InputError(
                f"Every history in {config.data_folder} has just one item in {items!r}. "
                f"{_IF_EVENTS} If not, name the field of the items in `id_fields`."
            )
    elif not events.time_field and "tie_break" not in events.model_fields_set:
        time = next(_time_columns(fields, table, content), None)
        if time:
            raise InputError(
                f"{config.data_folder}: the column {time!r} seems to say when each event happened, "
                f"and no option names it. Under `events`, set `time_field: {time}`, or "
                "`tie_break: input` to keep the order of the files."
            )
    elif events.time_field and not events.model_fields_set & {"tie_break", "time_of_day_field"}:
        columns = [*table.types, *table.unread_columns()]
        time = time_of_day_for(fields.old_name(events.time_field), columns)
        if time:
            raise InputError(
                f"{config.data_folder}: the column {time!r} seems to order the events of a day, "
                f"and no option names it. Under `events`, set `time_of_day_field: {time}`, or "
                "`tie_break: input` to keep them in the order of the files."
            )


def _time_columns(fields: Fields, table: RoleTable, content: SequenceContent) -> Iterator[str]:
    """The columns that may hold a log's times, the likeliest first."""
    roles = (content["user_field"], content["item_field"])
    columns = [*table.types, *table.unread_columns()]
    taken = {match_column(fields.old_name(name), columns) for name in roles}
    others = [name for name in dict.fromkeys([*columns, *content["fields"]]) if name not in taken]
    yield from (name for name in others if name not in roles and names_a_time(name))
    yield from (name for name, kind in table.types.items() if leaf_type(kind) == DATE_TYPE)
    for name, stats in content["fields"].items():
        is_number = name not in roles and not names_an_id(name) and "min" in stats
        if is_number and spans_unix_times(stats["min"], stats["max"]):
            yield name


def show_fields(
    events: EventsConfig | None, time: str | None, content: SequenceContent, findings: Findings
) -> None:
    items = content["item_field"]
    roles = defaultdict[str, list[str]](list, user=[content["user_field"]], items=[items])
    if events:
        roles["time"] = [time or "none, so in the order of the files"]
    for name, stats in content["fields"].items():
        if name not in (items, time):
            roles["context" if stats.get("context") else "parallel to the items"].append(name)
    roles["numbered anew"] = list(content["id_maps"])
    show_roles(roles, findings)


def review_options(config: SequencesConfig, findings: Findings) -> None:
    events = config.events
    if events and events.tie_break == "item" and not events.time_field:
        findings.warn("`tie_break: item` has no effect without a `time_field`; remove it")
    idle = {}
    if config.split == "time" and config.splits.has_ratios:
        idle["split_seed"] = "`split: time` draws nothing at random"
    if not config.subsequences_per_row:
        idle["min_subsequence_items"] = "`subsequences_per_row` is 0"
    if not any(labels.type in ("next_item", "random_mask") for labels in config.labels.values()):
        idle["label_last_only"] = "`labels` is neither `next_item` nor `random_mask`"
    if config.label_last_only:
        idle["window_stride"] = "`label_last_only` takes each history whole"
    if not config.semantic_id_map:
        idle["beam_width"] = "there is no `semantic_id_map`"
        if not config.item_features:
            idle["unknown_items"] = "there is no `semantic_id_map`, and no `item_features`"
    warn_of_idle_options(findings.warn, config, idle)
    for labels in config.labels.values():
        owners = {"next_k": "next_k", "probability": "random_mask"}
        reason = f"`labels` has the type {labels.type}"
        idle = {option: reason for option, owner in owners.items() if owner != labels.type}
        warn_of_idle_options(findings.warn, labels, idle)


def review_spellings(content: SequenceContent, text_users: pa.Array, run: Ingestion) -> None:
    ids = {content["user_field"]: text_users}
    for name, id_map in content["id_maps"].items():
        if name not in content.get("categories", ()):
            entries = array_of(run.shards.table(id_map["file"]), "value")
            ids[name] = narrow_ids(entries.drop_null())
    for name, values in ids.items():
        remedy = "set `fold_case` to true or false"
        warn_of_lookalikes(run.warn, values, f"the field {name!r}", remedy)
