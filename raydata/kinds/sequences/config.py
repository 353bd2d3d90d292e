"""The options of the kinds `sequences` and `items`."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from raydata.core.config.base import (
    BATCHES,
    MAX_LENGTH,
    NO_STAGE,
    Config,
    Length,
    LengthOrZero,
    Location,
    Names,
    Ratio,
    Seed,
    Shapes,
    Token,
    Total,
    frame_as_path,
    require_sample_fits,
    to_list,
    to_location,
)
from raydata.core.config.functions import Function, PathOrObject
from raydata.core.io import storage
from raydata.core.store.base import Store
from raydata.records.config import RecordsConfig
from raydata.records.splits import Moment, Splits

#: The key of `labels` that stands for the field of items, whatever its name.
MAIN_FIELD = "*"

#: Fields that enter the keys of each kind's stage of writing as they are. The others that shape
#: shards do so through `Fields` and `HistoryRules`, under the fields' final names.
_SEQUENCES = Shapes("chunks")
_ITEMS = Shapes("chunks")
#: Fields that take effect at ingest and shape what a model sees, so that it keeps its own values.
_MODEL = Shapes("model")

REPLACED = {
    "dataset_class": "set `kind` to sequences or items",
    "dataset_config": "put its keys at the top level of the config",
    "data_iterator": "files are recognised by content, or by `format`",
    "batch_size_per_device": "pass Loader(global_batch_size=...), which is this times the ranks",
    "num_workers": "pass Loader(num_actors=...), which only a transform needs",
    "assign_files_by_size": "remove it, as work is always balanced by bytes",
    "assign_all_files_per_worker": "remove it, as each rank takes its slice of every batch",
    "should_shuffle_rows": "pass Loader(shuffle=...)",
    "persistent_workers": "remove it, as actors always live across epochs",
    "drop_last": "pass Loader(drop_last=...)",
    "pin_memory": "pass Loader(pin_memory=...)",
    "timeout": "pass Loader(timeout=...)",
    "collate_fn": "pass Loader(collate_fn=...); padding, `labels` and sub-sequences are built in",
}


def _dtype_name(value: Any) -> str:
    name = getattr(value, "__name__", str(value)).removeprefix("torch.")
    torch_names = {"long": "int64", "int": "int32", "float": "float32", "short": "int16"}
    name = torch_names.get(name, name)
    try:
        if np.dtype(name).kind in "biuf":
            return np.dtype(name).name
    except TypeError:
        pass
    raise ValueError(f"{value!r} is not a number type; try int64, int32 or float32")


def _store_as_path(value: Any) -> Any:
    return value.uri if isinstance(value, Store) else frame_as_path(value)


def _model_name(value: Any) -> Any:
    """A folder, from where the config lies, or else a name."""
    if not isinstance(value, str | os.PathLike):
        return value
    folder = to_location(value)
    return folder if storage.is_folder(folder) else os.fspath(value)


class FieldsConfig(RecordsConfig):
    replaced: ClassVar = REPLACED
    #: Whether these are new rows for a trained model, which are looked up and not judged.
    is_request: ClassVar[bool] = False

    data_folder: Annotated[Location, NO_STAGE]
    """A file, a folder, a glob or a URI. Files and folders named for the splits are recognised."""
    split_by_name: Annotated[bool | None, NO_STAGE] = None
    """Whether files' and folders' names give the splits. By default an unclear one is an error."""
    split_column: Annotated[Literal[False] | str | None, NO_STAGE] = None
    """The column that gives each row its split.

    By default one with a name such as `split` is used. With `false`, it is an ordinary field.
    """
    feature_map: Annotated[dict[str, str], _MODEL] = {}
    """New names for fields, as in `{old: new}`. Other options take either name."""
    features_to_consider: Annotated[Names, _MODEL] = ()
    """The fields to read; all by default."""
    preprocessing_functions: Annotated[tuple[Function, ...], BeforeValidator(to_list), _MODEL] = ()
    """Your functions, which run in order at ingest. Each takes and returns a dict of NumPy values.

    Name one as `file.py:name`, `package.module:name` or `{function: NAME, keyword: value}`. It gets
    this config if it has a parameter `dataset_config`.
    """
    iterate_per_row: Annotated[bool, _MODEL] = False
    """Whether `preprocessing_functions` get one row at a time, which they drop by returning None.
    """
    field_type_map: Annotated[dict[str, Annotated[str, BeforeValidator(_dtype_name)]], BATCHES] = {}
    """The tensor type of each named field, in place of int64, float32 or float64."""
    num_placeholder_tokens_map: Annotated[
        dict[str, Annotated[int, Field(ge=0, le=2**32)]], _ITEMS, _MODEL
    ] = {}
    """A number to add to a field's ids, which frees the lowest ones for padding and masking."""
    val_ratio: Annotated[Ratio, _SEQUENCES, _ITEMS] = 0
    """The share of users or items for `val`. With `split: time`, it is the share of events."""
    test_ratio: Annotated[Ratio, _SEQUENCES, _ITEMS] = 0
    """The share for `test`, as `val_ratio` is for `val`."""
    split_seed: Annotated[Seed, _SEQUENCES, _ITEMS] = 0
    """Another value gives another split."""

    @property
    def splits(self) -> Splits:
        return Splits(val=self.val_ratio, test=self.test_ratio, seed=self.split_seed)

    @model_validator(mode="before")
    @classmethod
    def _none_is_empty(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {
            key: value
            for key, value in values.items()
            if value is not None or not str(key).endswith("_map")
        }

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        self.splits.check_ratios()
        if len(set(self.feature_map.values())) < len(self.feature_map):
            raise ValueError("`feature_map` gives two fields one name; change one")
        return self


class EventsConfig(Config):
    item_field: str
    """The column of items. Of two columns without a header, the second has the items."""
    time_field: str | None = None
    """The column of times: numbers or dates. Without it, events keep the files' order."""
    time_of_day_field: str | None = None
    """A column of times such as `13:05`, which are added to the dates of `time_field`."""
    k_core: Total | None = None
    """Drop users and items with fewer events than this, until none is left to drop."""
    tie_break: Literal["item", "input"] = "input"
    """The order of a user's events at one time: as in the files, or by item id."""

    @model_validator(mode="after")
    def _require_dates(self) -> Self:
        if self.time_of_day_field and not self.time_field:
            raise ValueError("`time_of_day_field` needs the dates in `time_field`; set that too")
        return self


class Labels(Config):
    type: Literal["identity", "next_k", "next_item", "random_mask", "function"]
    next_k: PositiveInt = 5
    """For `next_k`, how many of the last tokens become labels."""
    probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """For `random_mask`, the chance that an item is masked. Each row has at least one that is."""
    function: Function = None
    """Your `function(sequence, padding_token, masking_token)`, giving a `LabelFunctionOutput`."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"type": "function", "function": value} if ":" in value else {"type": value}
        if isinstance(value, Mapping):
            implied = {"next_k": "next_k", "probability": "random_mask", "function": "function"}
            kind = next((kind for key, kind in implied.items() if key in value), None)
            return {"type": kind, **value}
        if isinstance(value, Labels):
            return value
        holder = getattr(value, "transform", value)
        return {"type": "function", "function": getattr(holder, "transform_label", holder)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError("`function` goes with `type: function`, and only with it")
        return self

    @property
    def reshapes(self) -> bool:
        """Whether it hides or shifts tokens, which all parallel fields must then follow."""
        return self.type not in ("identity", "function")

    def fewest_items(self, width: int) -> int:
        """The shortest row that has a label."""
        return {"next_item": 2, "next_k": self.next_k // width + 1}.get(self.type, 1)


class ItemFeatures(Config):
    path: Annotated[Location, BeforeValidator(_store_as_path)]
    """A store of the kind `items`."""
    fields: Names = ()
    """The fields to put in batches. By default they are all numeric ones but `semantic_id`."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | ItemFeatures) else {"path": value}


class SequencesConfig(FieldsConfig):
    """User histories, ready-made or grouped from an event log."""

    earlier_defaults: ClassVar = {
        "min_sequence_length": 10,
        "events.tie_break": "item",
        "keep_ids": False,
    }

    kind: Annotated[Literal["sequences"], NO_STAGE] = "sequences"
    user_id_field: Annotated[str, NO_STAGE]
    """The field that says whose history a row is."""
    keep_user_id: Annotated[bool, BATCHES] = False
    """Whether batches have `user_id_list`: a tensor, or strings if any id is text or beyond int64.
    """
    events: Annotated[EventsConfig | None, NO_STAGE] = None
    """Set this if each row is one event, to group the rows into histories."""
    fold_case: Annotated[bool | None, _SEQUENCES, _MODEL] = None
    """Whether to join texts that differ only in case or padding. By default ids are kept apart."""
    keep_ids: Annotated[bool, NO_STAGE] = True
    """Whether ids keep their numbers from one ingest to the next. Splits are kept either way."""
    id_fields: Annotated[Names, NO_STAGE] = ()
    """The fields that hold ids, with the items first. They are checked for reserved tokens.

    By default they are those that `labels` and the maps name, or else lists with names like ids.
    """
    context_fields: Annotated[Names, NO_STAGE] = ()
    """Vectors that describe the user, and do not run parallel to the items."""
    min_sequence_length: Annotated[PositiveInt | None, NO_STAGE] = None
    """Histories with fewer items are left out. By default it is the fewest that give a label.

    That is 2 for `next_item`, enough for more than `next_k` tokens, and otherwise 1.
    `leave_one_out` adds 2.
    """
    sequence_length: Annotated[Length, BATCHES] = 200
    """The number of tokens in a row of a batch. A longer history keeps its newest whole items."""
    padding_token: Annotated[Token, NO_STAGE] = 0
    """The token that fills a row after its history."""
    masking_token: Annotated[Token | None, NO_STAGE] = None
    """The token that replaces a hidden one. By default it is one more than the highest id."""
    oov_token: Annotated[Token | None, _MODEL] = -1
    """Events with this id are removed, from all parallel fields."""
    semantic_id_map: Annotated[
        dict[str, Annotated[PathOrObject, BeforeValidator(_store_as_path)]], NO_STAGE
    ] = {}
    """An `items` store, a table or an array that gives each item's semantic id.

    Unless `events` or `id_fields` names the items, give it by field, as in `{items: PATH}`.
    """
    item_features: Annotated[ItemFeatures | None, NO_STAGE] = None
    """An `items` store whose numbers come as `[B, items, ...]` in `transformed_sequences`.

    Padding and hidden items get zeros. A missing float is NaN, which the reference models take as
    0. A field that float32 would blur is centred.
    """
    unknown_items: Annotated[Literal["error", "drop"], NO_STAGE] = "error"
    """What to do with an event whose item has no semantic id or no features."""
    labels: Annotated[dict[str, Labels], BATCHES] = {}
    """How to label the items: `identity`, `next_item`, `next_k`, `random_mask` or a function.

    A mapping from fields to these labels other fields.
    """
    label_last_only: Annotated[bool, BATCHES] = False
    """With `next_item` or `random_mask`, label only each row's last item."""
    for_scoring: Annotated[bool, BATCHES] = False
    """Give each held-out event a row of its own, as sweeps do when they score a model."""
    keep_earlier_items: Annotated[bool, BATCHES] = False
    """Whether batches have `earlier_items`, which did not fit into `sequence_length`.

    Sweeps set it, so that `exclude_seen` covers the whole history.
    """
    num_negatives: Annotated[LengthOrZero, BATCHES] = 0
    """How many items to draw for each label, uniformly from the range of the items' ids.

    They avoid the user's whole history in that split, and change with the seed and the epoch. It
    cannot be used with semantic ids.
    """
    beam_width: Annotated[Length, BATCHES] = 32
    """With semantic ids, how many prefixes a search keeps. For the top K, it keeps at least K."""
    window_stride: Annotated[Length | None, NO_STAGE] = None
    """In `train`, give windows that end at a history's last item, this many before it, and so on.

    Each window is as long as fits. With `next_item`, it labels only this many of its last items.
    """
    subsequences_per_row: Annotated[LengthOrZero, BATCHES] = 0
    """In `train`, replace each history by this many random runs of its items, new each epoch."""
    min_subsequence_items: Annotated[PositiveInt, BATCHES] = 2
    """The fewest items in a run of `subsequences_per_row`."""
    split: Annotated[Literal["leave_one_out", "time"] | None, _SEQUENCES] = None
    """Hold out each user's last two items, or all events from some time on."""
    val_start: Annotated[Moment, NO_STAGE] = None
    """With `split: time`, when `val` begins, in place of `val_ratio`."""
    test_start: Annotated[Moment, NO_STAGE] = None
    """With `split: time`, when `test` begins, in place of `test_ratio`."""

    @property
    def splits(self) -> Splits:
        return replace(super().splits, val_start=self.val_start, test_start=self.test_start)

    def fewest_items(self, width: int) -> int:
        """The shortest history that is kept, if an item has `width` tokens."""
        held_out = 2 if self.split == "leave_one_out" else 0
        if self.min_sequence_length:
            return max(self.min_sequence_length, held_out + 1)
        needed = (labels.fewest_items(width) for labels in self.labels.values())
        return held_out + max(needed, default=1)

    @field_validator("labels", mode="before")
    @classmethod
    def _one_for_the_items(cls, value: Any) -> Any:
        by_field = isinstance(value, Mapping) and not value.keys() & Labels.model_fields.keys()
        if by_field:
            return value
        return {} if value is None else {MAIN_FIELD: value}

    @field_validator("semantic_id_map", mode="before")
    @classmethod
    def _map_of_the_items(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Mapping):
            return value
        events = info.data.get("events")
        if not (fields := [events.item_field] if events else info.data.get("id_fields")):
            raise ValueError("needs the field of the items, as in `{items: PATH}`")
        return {fields[0]: value}

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.window_stride and self.subsequences_per_row:
            raise ValueError("give either `window_stride` or `subsequences_per_row`")
        if self.num_negatives and self.semantic_id_map:
            raise ValueError("digits are scored against all codes; remove `num_negatives`")
        negatives = self.sequence_length * self.num_negatives
        require_sample_fits(8 * negatives, "`num_negatives` or `sequence_length`")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        ratios = self.splits.has_ratios
        starts = self.splits.has_starts
        timed = self.events is not None and self.events.time_field is not None
        if self.masking_token == self.padding_token:
            raise ValueError("`masking_token` and `padding_token` are the same; change one")
        if len({repr(labels) for labels in self.labels.values() if labels.reshapes}) > 1:
            raise ValueError("parallel fields cannot be masked in different ways; use one `type`")
        if self.split == "leave_one_out" and ratios:
            raise ValueError("`split: leave_one_out` takes no ratios; remove them")
        if self.split == "time" and (not timed or ratios == starts):
            raise ValueError(
                "`split: time` needs `events` with a `time_field`, and either `val_ratio` and "
                "`test_ratio` or `val_start` and `test_start`"
            )
        if self.split != "time" and starts:
            raise ValueError("`val_start` and `test_start` need `split: time`")
        return self


class RequestConfig(SequencesConfig):
    """The histories that a model predicts for. They may be empty, and lack fields."""

    is_request: ClassVar[bool] = True


class TokenizerConfig(Config):
    """How the text of items becomes tokens."""

    tokenizer: Any
    """A Hugging Face model name or folder, or a tokenizer object."""
    max_length: Length
    """The most tokens in a text."""
    padding: Literal["max_length", "longest", "do_not_pad"] | bool = "max_length"
    """`max_length` pads every text to that length. Other values pad to the batch's longest text."""
    truncation: bool = True
    """If false, a longer text is an error under `padding: max_length`."""
    special_tokens: dict[str, Any] | None = None
    """Tokens to add to the tokenizer, as in `{pad_token: "[PAD]"}`."""
    add_special_tokens: bool = True
    """Whether the tokenizer adds its own marks around a text."""
    postprocess_eos_token: bool | None = False
    """End each text with the end-of-sequence token, in place of the tokenizer's own marks."""

    @field_serializer("tokenizer")
    def _name(self, tokenizer: Any) -> str:
        return str(getattr(tokenizer, "name_or_path", tokenizer))


class SemanticIds(Config):
    encoder: Annotated[str | None, BeforeValidator(_model_name)] = None
    """The name or folder of a sentence-transformers model that embeds the `text_fields`."""
    vectors: str | None = None
    """The field with each item's vector, if there is no `encoder`. By default it is `embedding`."""
    levels: Length = 3
    """The number of digits from residual k-means. One more tells apart items that share them."""
    codes: Annotated[int, Field(ge=2, le=MAX_LENGTH)] = 256
    """How many values each digit can take."""
    fit_items: Total = 65_536
    """About how many items of `train` the codebooks are fitted to, which bounds the memory."""
    seed: Seed = 0
    """Seeds the choice of those items, and k-means."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoder and self.vectors:
            raise ValueError("give either `encoder` or `vectors`")
        if self.levels * math.log2(self.codes) > 62:
            raise ValueError("`codes` to the power of `levels` is above 2^62; lower one")
        return self


class ItemsConfig(FieldsConfig):
    """One row for each item."""

    earlier_defaults: ClassVar = {"fold_case": False, "keep_ids": False}

    kind: Annotated[Literal["items"], NO_STAGE] = "items"
    item_id_field: Annotated[str, NO_STAGE]
    """The field that identifies an item."""
    keep_item_id: Annotated[bool, BATCHES] = True
    """Whether batches have `item_ids`."""
    iterate_per_row: Annotated[bool, _MODEL] = True
    """Whether `preprocessing_functions` get one row at a time, which they drop by returning None.
    """
    embedding_map: Annotated[dict[str, PathOrObject], _MODEL] = {}
    """For a field of ids, an array with a vector for each id.

    Batches get the vector as `embedding`, or as `FIELD_embedding` if there are several.
    """
    category_maps: Annotated[dict[str, PathOrObject], _MODEL] = {}
    """For a field, a mapping (or a JSON file of one) from its values to integers."""
    fold_case: Annotated[bool, _ITEMS, _MODEL] = True
    """Whether a word finds the entry of its category map that differs only in case or padding."""
    oov_token: Annotated[Token | None, _ITEMS, _MODEL] = 0
    """The number for values that a category map lacks. With `null`, they are an error.

    You must set it if a map uses 0 itself.
    """
    tokenizer_config: Annotated[TokenizerConfig | None, _MODEL] = None
    """How to tokenise the `text_fields`. Batches are then `ItemTextData`."""
    text_fields: Annotated[Names, _ITEMS, _MODEL] = ()
    """The fields to join and then tokenise or embed. By default, all text but ids and categories.
    """
    semantic_ids: Annotated[SemanticIds | None, NO_STAGE] = None
    """How to give each item a `semantic_id`. With an `encoder`, it also gets an `embedding`."""
    keep_ids: Annotated[bool, NO_STAGE] = True
    """Whether the codebooks and the items' semantic ids are kept from one ingest to the next."""


class ItemRequestConfig(ItemsConfig):
    """The items that a model predicts for."""

    is_request: ClassVar[bool] = True
