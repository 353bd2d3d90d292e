"""What the manifests of sequences and items hold. Loader states depend on a hash of it."""

from typing import NotRequired, TypedDict

from raydata.core.store.chunks import Written
from raydata.core.store.shards import Shard


class FieldStats(TypedDict, total=False):
    """A stored field is a list in every row, also where that has one value or none."""

    min_length: int
    max_length: int
    #: The range of its integers, if it has any.
    min: int
    max: int
    float: bool
    missing: bool
    #: In sequences: it has a value for each item, or describes the user; and it holds ids.
    parallel: bool
    context: bool
    id: bool
    #: In items: it stays text.
    text: bool


class IdMap(TypedDict):
    #: A column `value`, whose rows are numbered from `first_id`.
    file: Shard
    first_id: int


class StoredFeatures(TypedDict):
    #: An array `keys`, in order: the items' tokens, or with semantic ids their leaves.
    keys: Shard
    #: An array for each field, with a row for each key and then one of zeros.
    arrays: Shard


class TimeSplit(TypedDict):
    #: The field of the events' times.
    field: str
    #: When each split after `train` begins, in seconds if the times are dates.
    starts: dict[str, float]


class SequenceContent(TypedDict):
    splits: dict[str, Written]
    fields: dict[str, FieldStats]
    user_field: str
    item_field: str
    #: Tokens for each item.
    width: int
    id_maps: dict[str, IdMap]
    #: If it is not one more than the highest id.
    masking_token: NotRequired[int]
    #: For each field of semantic ids, a table of each item's `id` and its `tokens`.
    catalogs: NotRequired[dict[str, Shard]]
    #: What is added to the digits of a map that is no array.
    shifts: NotRequired[dict[str, int]]
    item_features: NotRequired[StoredFeatures]
    #: With `window_stride`, the number of windows in each chunk of `train`.
    windows: NotRequired[list[int]]
    time_split: NotRequired[TimeSplit]
    #: With `labels`, the arrays of `ItemCounts`.
    item_counts: NotRequired[Shard]


class SavedTokenizer(TypedDict):
    #: The JSON of its Rust backend.
    file: Shard
    add_special_tokens: bool
    pad_id: int
    pad_left: bool
    #: The tokens in a row of a batch, or None for as many as its longest text has.
    width: int | None


class ItemContent(TypedDict):
    splits: dict[str, Written]
    fields: dict[str, FieldStats]
    id_field: str
    tokenizer: SavedTokenizer | None
    #: With semantic ids, the array `codebooks`, `[levels, codes, width]`.
    codebooks: NotRequired[Shard]
    #: With `keep_ids` too, each item's digits, as the next ingest looks them up.
    digits: NotRequired[Shard]
