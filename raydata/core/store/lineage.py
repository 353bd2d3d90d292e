"""What a loader's state says of its store, and how a later version goes on from there."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, TypeVar

from pydantic_core import to_jsonable_python

from raydata.core.errors import RaydataError, StateError
from raydata.core.order.positions import EpochSpec, Place
from raydata.core.store import versions

if TYPE_CHECKING:
    from raydata.core.store.base import AnyStore

S = TypeVar("S", bound="AnyStore")

SAME_SETTINGS = "Use the same data and settings, or start afresh without the state."


class ViewIdentity(TypedDict):
    """A view that a program has made of a version."""

    content_id: str
    #: The calls that made it, in words.
    steps: list[str]
    ingested_splits: dict[str, int]


class Identity(TypedDict):
    """A version of a store, under some options. The state of a release has only `store`."""

    #: The fingerprint, which alone decides. The rest says in words what differs.
    store: str
    version: NotRequired[int]
    splits: NotRequired[dict[str, int]]
    #: Those that shape batches, and are not at their defaults.
    options: NotRequired[dict[str, Any]]
    #: Of a table, a digest of the ids that do not follow from its rows, if it has any.
    sample_ids: NotRequired[str]
    view: NotRequired[ViewIdentity]
    #: Of a mix, with the `Identity` of each, and their names in order.
    sources: NotRequired[dict[str, Any]]
    order: NotRequired[list[str]]


@dataclass(frozen=True)
class VersionComparison:
    """How a store differs from the one that a state was saved on."""

    differences: list[str]
    #: Why a run cannot go on over them, and what to do instead. None if it can.
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class Takeover:
    """Where and how a later version takes a run over."""

    place: Place
    #: Whether the rest of that epoch has the samples that were not yet given.
    reorders: bool = False
    #: What `Store.resumed` is to get, if anything.
    state: dict[str, Any] = field(default_factory=dict)


def with_manifest(store: S, manifest: versions.Manifest) -> S:
    """Another version of a store, with its values for the keys that shape batches."""
    stored = type(store)(store.uri, manifest).config
    chosen = store.config.model_fields_set | stored.model_fields_set
    options = {key: getattr(store.config, key) for key in store.batch_options & chosen}
    return type(store)(store.uri, manifest, stored.model_copy(update=options), store.shards)


class Lineage:
    """A store as one of its folder's versions. Its batch options hold for all of them."""

    def __init__(self, store: "AnyStore") -> None:
        self._store = store

    def identity(self) -> Identity:
        store = self._store
        identity = Identity(store=store.fingerprint, version=store.version, splits=store.splits)
        if options := self._options():
            identity["options"] = options
        return identity

    def _options(self) -> dict[str, Any]:
        keys = set(self._store.batch_options)
        return dict(self._store.config.model_dump(mode="json", include=keys, exclude_defaults=True))

    def find(self, identity: Identity) -> "AnyStore | None":
        """The kept version that gives those batches."""
        if identity["store"] == self._store.fingerprint:
            return self._store
        for store in self.kept(first=identity.get("version")):
            if store.fingerprint == identity["store"]:
                return store
        return None

    def implied_statistics(self, identity: Identity) -> Any:
        """Those of a run whose state names none, unless they are its version's own."""
        return None

    def kept(self, first: int | None = None) -> Iterator["AnyStore"]:
        """The versions that can be opened under this store's options, the latest first."""
        numbers = sorted(self._store.kept_versions(), key=lambda number: (number != first, -number))
        for number in numbers:
            with contextlib.suppress(RaydataError):
                store = self._store.at_version(number)
                if store.fingerprint:  # which refuses options that the version cannot serve
                    yield store

    def require(self, identity: Identity) -> "AnyStore":
        """That version, with this one's statistics."""
        store = self.find(identity)
        if store is None:
            raise StateError(f"The state cannot be replayed. {self.why_gone(identity)}")
        return store.with_fitted(self._store.fitted())

    def find_outline(self, identity: Identity) -> "AnyStore | None":
        """That version, or what `--prune` has left of it: an inventory and statistics, no batch."""
        store = self._store
        kept = self.find(identity)
        if kept is not None or "version" not in identity or "sources" not in store.manifest:
            return kept
        outline = versions.read_outline(store.uri, identity["version"])
        if outline is not None and outline["kind"] == store.kind:
            with contextlib.suppress(RaydataError):
                earlier = with_manifest(store, outline)
                if earlier.fingerprint == identity["store"]:
                    return earlier
        return None

    def require_outline(self, identity: Identity) -> "AnyStore":
        return self.find_outline(identity) or self.require(identity)

    def outline(self) -> Any:
        """What `--prune` leaves of this version's content, if anything."""
        return self._store.outline()

    def prune(self, kept: versions.Kept, outlines: list[versions.Manifest]) -> set[str]:
        """Delete what it keeps beside versions that are gone. Returns the shards of the rest."""
        return set()

    def why_gone(self, identity: Identity) -> str:
        return (
            f"It needs version {identity.get('version', 1)} of {self._store.uri}, which is no "
            "longer there. Put the store back from a backup, or leave the state out and `seek` "
            "the next epoch. So that `--prune` keeps the version that a run is on, have the run "
            'call `data.pin("my run", "my-run")` when it starts.'
        )

    def compare(self, identity: Identity) -> VersionComparison:
        store = self._store
        earlier = self.find(identity)
        if earlier is not None:
            return self._compare_version(earlier.version, earlier)
        if "version" not in identity:
            identity = self._as_ingested(identity)
        version = identity.get("version", 0)
        is_ancestor = self._is_recorded(identity) and version < store.version
        if options := self._other_options(identity):
            changes = store.changes_since(version) if is_ancestor else []
            return VersionComparison(options + changes, SAME_SETTINGS)
        if is_ancestor and version not in store.kept_versions():
            return self._compare_version(version, None)
        sizes = identity.get("splits", store.splits)
        if sizes == store.splits:
            return VersionComparison(
                ["it was saved on other data, or under other options"], SAME_SETTINGS
            )
        words = f"it was saved on other data, with {_sizes(sizes)} and not {_sizes(store.splits)}"
        return VersionComparison([words], SAME_SETTINGS)

    def _compare_version(self, version: int, earlier: "AnyStore | None") -> VersionComparison:
        store = self._store
        reopen = f"Use `raydata.open(path, version={version})`"
        if version > store.version:
            words = f"it was saved on version {version}, and this is version {store.version}"
            return VersionComparison([words], f"A run goes on only over a later version. {reopen}.")
        differences = store.changes_since(version)
        if earlier is not None:
            was = earlier.manifest["config"]
            now = store.manifest["config"]
            keys = [key for key in was | now if key not in store.batch_options]
            differences += _changed_keys(store, keys, was, now)
        differences = differences or [f"version {store.version} differs from version {version}"]
        if version >= store.manifest.get("since", 1):
            return VersionComparison(differences)
        remedy = f"{reopen}, or start" if earlier else "Start"
        return VersionComparison(
            differences,
            "After `--fresh` a number may stand for another id, and a sample that was trained on "
            f"may be held out. {remedy} afresh without the state.",
        )

    def _as_ingested(self, identity: Identity) -> Identity:
        """More of a bare fingerprint, if it is that of a version under its own options."""
        store = self._store
        for version in self.kept() if "sources" in store.manifest else ():
            with contextlib.suppress(RaydataError):
                config = version.stored_config()
                options = {key: getattr(config, key) for key in store.batch_options}
                differing = {
                    key: value
                    for key, value in options.items()
                    if value != getattr(version.config, key)
                }
                stored = version.with_options(**differing)
                if stored.fingerprint == identity["store"]:
                    return stored.lineage.identity()
        return identity

    def _other_options(self, identity: Identity) -> list[str]:
        if "version" not in identity:
            return []
        was = identity.get("options", {})
        now = self._options()
        return _changed_keys(self._store, sorted(was | now), was, now)

    def _is_recorded(self, identity: Identity) -> bool:
        """Whether the store has had that version, as far as its records tell."""
        return any(
            (record["version"], record["splits"]) == (identity.get("version"), identity["splits"])
            for record in versions.history_of(self._store.manifest)
            if "splits" in identity
        )

    def keeps_sample_ids(self, identity: Identity, spec: EpochSpec) -> bool:
        """Whether a `sample_id` means what it meant in a store that has the same samples."""
        if self._store.source(spec).inventory() is None:  # its ids follow from the samples
            return True
        return self._remembers(identity)

    def _remembers(self, identity: Identity) -> bool:
        since = self._store.manifest.get("since", 1)
        return self._is_recorded(identity) and identity["version"] >= since

    def take_over(
        self, identity: Identity, state: Mapping[str, Any], spec: EpochSpec, place: Place
    ) -> Takeover:
        """From an earlier version, whose `Source.state_at` gave `state`."""
        if place.step == 0:
            return Takeover(place=place)
        self.require_outline(identity)
        if self._store.source(spec).inventory() is None:
            return Takeover(place=Place(place.epoch + 1, 0))
        return Takeover(place=place, reorders=True)


def _sizes(splits: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} in {split}" for split, count in splits.items())


def _changed_keys(
    store: "AnyStore", keys: list[str], was: Mapping[str, Any], now: Mapping[str, Any]
) -> list[str]:
    """In words. A key that one side lacks has its default there."""
    fields = store.config_type.model_fields
    words = []
    for key in keys:
        default = fields[key].get_default(call_default_factory=True) if key in fields else None
        default = to_jsonable_python(default, fallback=str)
        old = was.get(key, default)
        new = now.get(key, default)
        if old != new:
            words.append(_change_in_words(key, old, new))
    return words


def _change_in_words(key: str, old: Any, new: Any) -> str:
    """Of long lists, only the first entry that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(repr(old)) > 120:
        for place, (was, now) in enumerate(itertools.zip_longest(old, new)):
            if was != now:
                return _change_in_words(f"{key}.{place}", was, now)
    return f"`{key}` was {old!r:.120} and is now {new!r:.120}"
