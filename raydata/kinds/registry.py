"""The registry of kinds: the built-in ones, and those that installed packages add."""

import pkgutil
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.store.base import AnyStore
from raydata.core.store.versions import read_manifest
from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.tasks.objective import Objective

ENTRY_POINTS = "raydata.kinds"

#: The built-in kinds. They are no entry points, so that a checkout works without being installed.
KINDS = {
    "video": "raydata.kinds.video:KIND",
    "episodes": "raydata.kinds.episodes:KIND",
    "sequences": "raydata.kinds.sequences:SEQUENCES",
    "items": "raydata.kinds.sequences:ITEMS",
    "graph": "raydata.kinds.graphs:KIND",
    "relations": "raydata.kinds.relations:KIND",
    "table": "raydata.kinds.tables:KIND",
    "mix": "raydata.kinds.mixing:KIND",
}


def registered() -> dict[str, str]:
    """Every kind's name, and where its `Kind` is."""
    references = dict(KINDS)
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        if references.setdefault(entry.name, entry.value) != entry.value:
            raise ConfigError(
                f"Both {references[entry.name]} and {entry.value} are registered as the kind "
                f"{entry.name!r}. Uninstall the second, or rename its entry point."
            )
    return references


def _is_registered(name: str) -> bool:
    # Reading every installed package's entry points takes a while.
    return name in KINDS or name in registered()


def find_kind(name: str) -> Kind:
    if not _is_registered(name):
        raise ConfigError(f"The kind {name!r} is unknown; {suggest(name, registered())}")
    reference = KINDS.get(name) or registered()[name]
    kind = load_part(reference)
    if not isinstance(kind, Kind):
        raise ConfigError(f"The entry point {reference} is no raydata.ext.Kind. Make it one.")
    return kind


def load_part(reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{reference} cannot be loaded ({error}). Install its package again."
        ) from error


def store_type(name: str) -> type[AnyStore]:
    return load_part(find_kind(name).store)


def objective_type(name: str) -> "type[Objective]":
    reference = find_kind(name).objective
    if reference is None:
        raise ConfigError(
            f"`kind: {name}` has no objective, so it cannot be swept. Train it with a Loader."
        )
    return load_part(reference)


def kind_of(raw: RawConfig) -> type[AnyStore]:
    name = raw.values.get("kind")
    if name is None:
        names = ", ".join(registered())
        raise ConfigError(f"{raw.origin}: `kind` is required; use one of: {names}")
    if not isinstance(name, str) or not _is_registered(name):
        remedy = suggest(name, registered())
        raise ConfigError(f"{raw.place(('kind',))}: {name!r} is unknown; {remedy}")
    return store_type(name)


def stored_kind(uri: str, manifest: Mapping[str, Any]) -> type[AnyStore]:
    name = manifest["kind"]
    if not _is_registered(name):
        raise StoreError(
            f"{uri} is of the unknown kind {name!r}. Upgrade raydata, or install the package "
            "that adds this kind."
        )
    return store_type(name)


def open_store(uri: str, version: int | None = None) -> AnyStore:
    manifest = read_manifest(uri, version)
    return stored_kind(uri, manifest)(uri, manifest)
