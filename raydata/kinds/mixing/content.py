"""What a mix works out from its sources once, and keeps in its manifest."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

from raydata.core.errors import ConfigError
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS, EpochSpec
from raydata.core.store.base import AnyStore
from raydata.kinds.mixing.action_free import adapters_for
from raydata.kinds.mixing.blend import MixPlace
from raydata.kinds.mixing.buckets import require_same_buckets
from raydata.kinds.mixing.config import MixConfig
from raydata.kinds.mixing.embodiments import FittedBySource, shared_statistics
from raydata.kinds.mixing.optional import find_optional, require_fillable
from raydata.kinds.mixing.passes import ClassMembers, sample_source
from raydata.kinds.mixing.schema import (
    blanks_of,
    check_conventions,
    require_same_numbering,
    with_room_for_all,
)
from raydata.kinds.mixing.tables import scaled_alike
from raydata.records.optional_keys import OptionalKey


class StoredSource(TypedDict):
    #: Relative if it lies inside the mix's folder.
    uri: str
    #: As JSON text, since its shards are not the mix's.
    manifest: str


class MixContent(TypedDict):
    sources: dict[str, StoredSource]
    #: For each split, the samples of each source in a shuffled pass, or of each class.
    sizes: dict[str, dict[str, int]]
    optional: NotRequired[list[OptionalKey]]
    #: The statistics of those sources that are not scaled by their own.
    fitted: NotRequired[FittedBySource]
    #: These two are held in memory only: the sources of `raydata.mix`, and a resumed place.
    stores: NotRequired[dict[str, AnyStore]]
    places: NotRequired[dict[str, MixPlace]]


def require_mixable(
    config: MixConfig, stores: dict[str, AnyStore], warn: Callable[[str], None]
) -> None:
    require_same_buckets(stores)
    require_same_numbering(with_room_for_all(stores, config.drop_keys), config.drop_keys)
    check_conventions(stores, config, warn)
    if config.optional:
        require_fillable(config.optional, _blanks(config, stores))


def content_of(
    config: MixConfig, stores: dict[str, AnyStore], warn: Callable[[str], None]
) -> MixContent:
    sizes = {split: _sizes(config, stores, split, warn) for split in SPLITS}
    sizes = {split: counts for split, counts in sizes.items() if counts}
    content = MixContent(sources={}, sizes=sizes, stores=stores)
    if config.optional:
        content["optional"] = find_optional(config.optional, _blanks(config, stores))
    fitted = shared_statistics(stores) | scaled_alike(stores, in_run={})
    if fitted:
        content["fitted"] = fitted
    return content


def content_id_of(stores: Mapping[str, AnyStore]) -> str:
    return digest([(name, store.fingerprint) for name, store in stores.items()])


def plain_spec(split: str, shuffle: bool = True) -> EpochSpec:
    return EpochSpec(split=split, seed=0, global_batch_size=1, shuffle=shuffle, drop_last=False)


def _blanks(config: MixConfig, stores: Mapping[str, AnyStore]) -> dict[str, Any]:
    sources = {
        name: sample_source(name, store, plain_spec(next(iter(store.splits)), shuffle=False))
        for name, store in with_room_for_all(stores, config.drop_keys).items()
    }
    return blanks_of(sources, adapters_for(stores, config.optional))


def _sizes(
    config: MixConfig, stores: dict[str, AnyStore], split: str, warn: Callable[[str], None]
) -> dict[str, int]:
    sources = {
        name: sample_source(name, store, plain_spec(split))
        for name, store in stores.items()
        if split in store.splits
    }
    if not (config.by_class and sources):
        lacking = [name for name in stores if name not in sources]
        if split == "train" and sources and lacking:
            raise ConfigError(f"{lacking[0]} has no train split. Give it one, or leave it out.")
        return {name: source.total for name, source in sources.items()}
    ((name, source),) = sources.items()
    if split != "train":
        return {"": source.total}
    if buckets := tuple(range(len(stores[name].bucket_shapes))):
        source = sample_source(name, stores[name], replace(plain_spec(split), buckets=buckets))
    members = ClassMembers(source)
    if unlabelled := int((members.classes < 0).sum()):
        warn(f"{unlabelled:,} training samples have no class, and `by_class` never draws them")
    return dict(zip(members.names, members.sizes.tolist(), strict=True))
