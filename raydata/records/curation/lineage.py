"""How a state names a view that was made in Python, and how a later run finds that view again.

A view of a config is a version, and needs none of this. One that a program makes leaves a small
record beside its version, since the next run's tables and functions may be others.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from raydata.core.errors import RaydataError, StorageError, StoreError
from raydata.core.io import storage
from raydata.core.order.positions import EpochSpec, Place
from raydata.core.store import versions
from raydata.core.store.base import AnyStore
from raydata.core.store.lineage import (
    Identity,
    Lineage,
    Takeover,
    VersionComparison,
    ViewIdentity,
    with_manifest,
)
from raydata.core.store.shards import Format, read_checked, shards_in, write_checked
from raydata.core.store.versions import Kept, Manifest, ViewOrigin
from raydata.records.curation.stored import StoredView, without_values

if TYPE_CHECKING:
    from raydata.records.curation.store import CuratedStore

VIEW_FORMAT = Format("view", 1)
_FOLDER = "views"
_STEP_CHARACTERS = 200


class _ViewRecord(TypedDict):
    content_id: str
    splits: dict[str, int]
    view_of: ViewOrigin
    #: The view, and the keys that name no shards. The others are those of the version.
    content: dict[str, Any]


def record_view(store: AnyStore) -> None:
    """A store that cannot be written has no records. `at_version` then stands in for them."""
    manifest = store.manifest
    content = store.content
    record = _ViewRecord(
        content_id=manifest["content_id"],
        splits=store.splits,
        view_of=manifest["view_of"],
        content={
            key: content[key] for key in content if key == "view" or not shards_in(content[key])
        },
    )
    path = storage.join(store.uri, _FOLDER, str(store.version), f"{record['content_id']}.json")
    with contextlib.suppress(StorageError, OSError):
        write_checked(path, {**VIEW_FORMAT.header, **record})


def _records(uri: str, version: int, content_id: str | None = None) -> Iterator[_ViewRecord]:
    """The whole ones of a version, or only that of one view."""
    folder = storage.join(uri, _FOLDER, str(version))
    for name in storage.list_names(folder):
        if name.endswith(".json") and content_id in (None, name.removesuffix(".json")):
            path = storage.join(folder, name)
            try:
                record = read_checked(path)
                VIEW_FORMAT.check(path, record)
            except (FileNotFoundError, StoreError):
                continue
            yield record


def _as_view(manifest: Manifest, record: _ViewRecord) -> Manifest:
    catalogs = {split: manifest["content"]["catalogs"][split] for split in record["splits"]}
    view = manifest.copy()
    view["content_id"] = record["content_id"]
    view["splits"] = record["splits"]
    view["view_of"] = record["view_of"]
    view["content"] = manifest["content"] | record["content"] | {"catalogs": catalogs}
    return view


def _in_words(view: ViewIdentity | None) -> str:
    return f"the view {'.'.join(view['steps'])}" if view else "the store as it was ingested"


class ViewLineage(Lineage):
    _store: "CuratedStore[Any, Any]"

    def identity(self) -> Identity:
        identity = super().identity()
        if origin := self._store.manifest.get("view_of"):
            identity["view"] = ViewIdentity(
                content_id=self._store.manifest["content_id"],
                steps=[step[:_STEP_CHARACTERS] for step in origin["steps"]],
                ingested_splits=origin["splits"],
            )
        return identity

    def find(self, identity: Identity) -> AnyStore | None:
        store = self._store
        if identity["store"] == store.fingerprint:
            return store
        with contextlib.suppress(RaydataError):
            manifest = versions.read_manifest(store.uri, identity.get("version", 1))
            if earlier := self._among_views(manifest, identity):
                return earlier
        return super().find(identity)

    def find_outline(self, identity: Identity) -> AnyStore | None:
        store = self._store
        if store.config.weight_column and store.bucket_shapes:
            return self.find(identity)  # the steps of buckets follow weights, which it lacks
        earlier = super().find_outline(identity)
        if earlier is not None or "version" not in identity:
            return earlier
        outline = versions.read_outline(store.uri, identity["version"])
        return self._among_views(outline, identity, is_outline=True) if outline else None

    def _among_views(
        self, manifest: Manifest, identity: Identity, *, is_outline: bool = False
    ) -> AnyStore | None:
        """A version itself, or one of its recorded views, if it gives the state's batches."""
        store = self._store
        if manifest["kind"] != store.kind:
            return None

        def candidates() -> Iterator[Manifest]:
            yield manifest
            content_id = identity["view"]["content_id"] if "view" in identity else None
            for record in _records(store.uri, versions.version_of(manifest), content_id):
                if record["view_of"]["content_id"] == manifest["content_id"]:
                    view = _as_view(manifest, record)
                    if is_outline:
                        view["content"] = without_values(store.shards, view["content"])
                    yield view

        for candidate in candidates():
            with contextlib.suppress(RaydataError):
                earlier = with_manifest(store, candidate)
                if earlier.fingerprint == identity["store"]:
                    return earlier
        return None

    def compare(self, identity: Identity) -> VersionComparison:
        store = self._store
        comparison = super().compare(identity)
        earlier = self.find_outline(identity)
        differences = comparison.differences
        if earlier is not None and earlier.version == store.version:
            differences = []
        then = _in_words(identity.get("view"))
        now = _in_words(self.identity().get("view"))
        if then != now:
            differences = [f"it was saved on {then}, and this is {now}", *differences]
        differences = differences or [f"{now} has other samples or values than it had"]
        return VersionComparison(differences, comparison.obstacle or self._renumbering(earlier))

    def _renumbering(self, earlier: AnyStore | None) -> str | None:
        """Joined labels continue the classes of their own version, which may have gained some."""
        stores = (self._store, earlier)
        if earlier is None or not any("view" in store.content for store in stores if store):
            return None
        now = self._store.numbering().get("label", [])
        for number, name in enumerate(earlier.numbering().get("label", [])):
            if now[number : number + 1] != [name]:
                return (
                    f"The class {name!r} no longer has the number {number}. Give the join the "
                    "earlier `classes`, with any new ones after them."
                )
        return None

    def take_over(
        self, identity: Identity, state: Mapping[str, Any], spec: EpochSpec, place: Place
    ) -> Takeover:
        """Draws by weight owe nothing to what came before, so they need no earlier version."""
        if self._store.config.weight_column and spec.is_training:
            return Takeover(place=place)
        return super().take_over(identity, state, spec, place)

    def why_gone(self, identity: Identity) -> str:
        if "view" not in identity or identity.get("version") not in self._store.kept_versions():
            return super().why_gone(identity)
        return (
            f"It needs {_in_words(identity['view'])}, of which {self._store.uri} has no record. "
            "Make that view again while the store can be written."
        )

    def _is_recorded(self, identity: Identity) -> bool:
        if "view" in identity:
            identity = identity | {"splits": identity["view"]["ingested_splits"]}
        return super()._is_recorded(identity)

    def outline(self) -> Any:
        content = super().outline()
        return None if content is None else without_values(self._store.shards, content)

    def prune(self, kept: Kept, outlines: list[Manifest]) -> set[str]:
        """A view lasts as its version does. Derived arrays last as long as their receipts."""
        uri = self._store.uri
        whole = {versions.version_of(manifest) for manifest in kept.manifests}
        lasting = {str(version) for version in (*whole, *map(versions.version_of, outlines))}
        for name in set(storage.list_names(storage.join(uri, _FOLDER))) - lasting:
            storage.delete_folder(storage.join(uri, _FOLDER, name))
        needed: set[str] = set()
        for record in (record for version in whole for record in _records(uri, version)):
            view: StoredView = record["content"]["view"]
            needed.update(shards_in(view.get("labels")))
            for stored in view["columns"]:
                needed.update(shards_in(stored["values"] if "derivation" in stored else stored))
        return needed
