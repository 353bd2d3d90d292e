"""What a store of sequences keeps for its next ingest, and how a split by time then goes on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, NotRequired, Self, TypedDict

import numpy as np

from raydata.core.errors import InputError
from raydata.core.store.base import AnyStore
from raydata.core.store.chunks import ChunkReader, only_columns
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.receipts import restore_id_copies
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of
from raydata.kinds.sequences.config import SequencesConfig
from raydata.kinds.sequences.content import IdMap, SequenceContent
from raydata.records.splits import Splits, TimeSamples

#: The sampled times give a share to within less than this.
_SHARE_ERROR = 1 / 2048


class Layer(TypedDict):
    """The events that one ingest found to be new."""

    #: How many of the log's spills hold these events and the earlier ones, and a digest of them.
    spills: int
    digest: str
    #: Stands for the rules and the maps of that day, in the keys of its tasks.
    key: str


class LayeredLog(TypedDict):
    """How a log's chunks came about, so that an ingest finds them again or makes the same."""

    #: A digest of the options that shape them.
    options: str
    buckets: int
    mapped: list[str]
    categories: list[str]
    #: The first was written whole, and each of the others added to it.
    layers: list[Layer]


class SequenceMemory(TypedDict):
    #: Also those of fields that are gone.
    id_maps: dict[str, IdMap]
    catalogs: dict[str, Shard]
    #: With `leave_one_out`, events that were trained on and that `train` no longer shows.
    retired: Shard | None
    #: The `chunk` and the `row` of the histories that are in `train` alone because of those.
    train_only: Shard | None
    log: LayeredLog | None
    gone_items: NotRequired[Shard | None]


@dataclass(frozen=True, kw_only=True)
class EarlierHistories:
    """The version of the store that an ingest goes on from."""

    config: SequencesConfig
    content: SequenceContent
    memory: SequenceMemory

    @classmethod
    def of(cls, store: AnyStore, run: Ingestion) -> Self:
        content: SequenceContent = store.content
        memory = store.manifest.get("memory")
        if memory is None:  # an earlier release's store
            catalogs = content.get("catalogs", {})
            maps = [id_map["file"] for id_map in content["id_maps"].values()]
            restore_id_copies(run.shards, [*maps, *catalogs.values()])
            memory = SequenceMemory(
                id_maps=content["id_maps"],
                catalogs=catalogs,
                retired=None,
                train_only=None,
                log=None,
            )
        return cls(config=store.config, content=content, memory=memory)


def time_field_of(config: SequencesConfig, content: SequenceContent) -> str | None:
    name = config.events and config.events.time_field
    if not name:
        return None
    return name if name in content["fields"] else config.feature_map.get(name)


class _Start(NamedTuple):
    """When a split began: later than `after`, and no later than `at`."""

    after: float
    at: float


def split_starts(
    config: SequencesConfig, samples: TimeSamples, earlier: EarlierHistories | None, shards: Shards
) -> dict[str, float]:
    """When `val` and `test` begin. A time that a ratio chose never moves back."""
    splits = config.splits
    starts = splits.starts(samples)
    if not (earlier and earlier.config.split == "time" and splits.has_ratios):
        return starts
    for split, before in _earlier_starts(earlier, shards).items():
        share = _share_from(splits, split)
        if split not in starts or share != _share_from(earlier.config.splits, split):
            continue
        # The same events in other files give slightly other samples, which must move nothing.
        lowest = replace(splits, val=0, test=share + _SHARE_ERROR).starts(samples)["test"]
        if lowest <= before.at and not before.after < starts[split] <= before.at:
            starts[split] = before.at
    if starts.keys() == {"val", "test"}:
        starts["test"] = max(starts.values())
    return starts


def require_later_events(
    config: SequencesConfig,
    starts: dict[str, float],
    filled: Collection[str],
    earlier: EarlierHistories | None,
) -> None:
    """Refuse a split that is empty since its start could not move back."""
    if earlier is None or not config.splits.has_ratios:
        return
    if lost := sorted((starts.keys() & earlier.content["splits"].keys()) - set(filled)):
        split = lost[0]
        raise InputError(
            f"The {split} split of {config.data_folder} is empty from {starts[split]:.17g} on, and "
            "an earlier start could hold out events that this store has trained on. Add later "
            "events, or ingest with `--fresh`."
        )


def _earlier_starts(earlier: EarlierHistories, shards: Shards) -> dict[str, _Start]:
    content = earlier.content
    if "time_split" in content:
        return {split: _Start(at, at) for split, at in content["time_split"]["starts"].items()}
    # An earlier release's store has only the events to tell by.
    field = time_field_of(earlier.config, content)
    if field is None:
        return {}
    starts = {}
    latest = -np.inf
    for split, written in content["splits"].items():
        after = latest
        first = np.inf
        for rows in ChunkReader(shards, only_columns(written, [field])).tables():
            times = array_of(rows, field).flatten().to_numpy()
            first = min(first, times[times > after].astype(np.float64).min(initial=np.inf))
            latest = max(latest, float(times.max()))
        if split != "train" and first < np.inf:
            starts[split] = _Start(after, float(first))
    return starts


def _share_from(splits: Splits, split: str) -> float:
    """The share of the events from the split's start on."""
    return splits.test + (splits.val if split == "val" else 0)
