"""What the summary says of sequences and items: each field's role, and what was not used."""

from collections import defaultdict
from collections.abc import Mapping

import pyarrow as pa

from raydata.core.errors import ConfigError
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import array_of
from raydata.kinds.sequences.config import EventsConfig, FieldsConfig, ItemsConfig, SequencesConfig
from raydata.kinds.sequences.content import ItemContent, SequenceContent
from raydata.kinds.sequences.fields import Fields
from raydata.kinds.sequences.histories import LIKE_TIMES
from raydata.kinds.sequences.stats import Tally, tensor_types
from raydata.records.value_checks import (
    listed,
    warn_of_idle_options,
    warn_of_lookalikes,
    warn_of_rounding,
)


def review_sequences(
    config: SequencesConfig,
    log: EventsConfig | None,
    fields: Fields,
    content: SequenceContent,
    tally: Tally,
    run: Ingestion,
) -> None:
    items = content["item_field"]
    time = fields.name(log.time_field) if log and log.time_field else None
    roles = defaultdict[str, list[str]](list, user=[content["user_field"]], items=[items])
    if log:
        roles["time"] = [time or "none, so in the order of the files"]
    for name, stats in content["fields"].items():
        if name not in (items, time):
            roles["context" if stats.get("context") else "parallel to the items"].append(name)
    roles["numbered anew"] = list(content["id_maps"])
    _show_roles(roles, run)
    if log and not time:
        _review_order(log, roles["parallel to the items"], run)
    if not log and content["fields"][items]["max_length"] == content["width"]:
        run.warn(
            f"every history has one item; if each row is an event, set `events: {{item_field: "
            f"{items}}}`, or if another field holds the items, name it in `id_fields`"
        )
    _review_fields(config, fields, tally, run)
    _review_options(config, run)


def _review_options(config: SequencesConfig, run: Ingestion) -> None:
    idle = {}
    if config.split == "time" and (config.val_ratio or config.test_ratio):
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
    warn_of_idle_options(run.warn, config, idle)
    for labels in config.labels.values():
        owners = {"next_k": "next_k", "probability": "random_mask"}
        reason = f"`labels` has the type {labels.type}"
        idle = {option: reason for option, owner in owners.items() if owner != labels.type}
        warn_of_idle_options(run.warn, labels, idle)


def _review_order(log: EventsConfig, others: list[str], run: Ingestion) -> None:
    if "tie_break" in log.model_fields_set:
        if log.tie_break == "item":
            run.warn("`tie_break: item` has no effect without a `time_field`; remove it")
    elif times := [name for name in others if LIKE_TIMES.search(name)]:
        run.warn(
            f"events keep the order of the files, not that of {times[0]!r}; under `events`, set "
            "`time_field`, or `tie_break: input` if that is right"
        )


def review_spellings(content: SequenceContent, text_users: pa.Array, run: Ingestion) -> None:
    ids = {content["user_field"]: text_users}
    for name, id_map in content["id_maps"].items():
        ids[name] = array_of(run.shards.table(id_map["file"]), "value").drop_null()
    for name, values in ids.items():
        remedy = "set `fold_case` to true or false"
        warn_of_lookalikes(run.warn, values, f"the field {name!r}", remedy)


def review_items(
    config: ItemsConfig,
    fields: Fields,
    content: ItemContent,
    tally: Tally,
    unknown: Mapping[str, str],
    run: Ingestion,
) -> None:
    """`unknown` has, for a field, a value that its category map lacks."""
    categories = set(map(fields.name, config.category_maps))
    roles = defaultdict[str, list[str]](list, item=[content["id_field"]])
    for name, stats in content["fields"].items():
        if name in categories:
            roles["categories"].append(name)
        elif stats["text"]:
            roles["text"].append(name)
        else:
            roles["lists" if stats["max_length"] > 1 else "numbers"].append(name)
    _show_roles(roles, run)
    if "oov_token" not in config.model_fields_set:
        for name, value in unknown.items():
            run.warn(
                f"values of {name!r} that its category map lacks became {config.oov_token}, such "
                f"as {value!r}; add them in just that spelling, or set `oov_token`"
            )
    _review_fields(config, fields, tally, run)
    idle = {}
    if config.semantic_ids and config.semantic_ids.encoder:
        if not roles["text"] and not (config.text_fields or config.tokenizer_config):
            raise ConfigError(
                "The items have no text for the `encoder`. Set `vectors` in its place."
            )
        run.show_guess(f"embedded: {listed(config.text_fields or roles['text'])}")
    elif config.tokenizer_config is None:
        idle["text_fields"] = "there is no `tokenizer_config`, and no `encoder`"
    if config.semantic_ids is None:
        idle["keep_ids"] = "`semantic_ids` is not set"
    if not config.category_maps:
        idle["oov_token"] = "there are no `category_maps`"
    warn_of_idle_options(run.warn, config, idle)


def _show_roles(roles: Mapping[str, list[str]], run: Ingestion) -> None:
    run.show_guess("; ".join(f"{role}: {listed(names)}" for role, names in roles.items() if names))


def _review_fields(config: FieldsConfig, fields: Fields, tally: Tally, run: Ingestion) -> None:
    types = tensor_types(config, tally["fields"])
    for name, integer in tally["rounded"].items():
        if types[name] in ("float16", "float32"):
            remedy = f"set `field_type_map: {{{name}: float64}}`"
            warn_of_rounding(run.warn, integer, f"the field {name!r}", remedy)
    for option in ("field_type_map", "num_placeholder_tokens_map"):
        names = getattr(config, option)
        if absent := [repr(name) for name in names if fields.name(name) not in types]:
            run.warn(
                f"`{option}` has no effect on {listed(absent)}, which is no feature; remove it"
            )
    if not (config.val_ratio or config.test_ratio):
        reason = "neither `val_ratio` nor `test_ratio` is set"
        warn_of_idle_options(run.warn, config, {"split_seed": reason})
