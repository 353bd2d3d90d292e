"""The table of data kinds. Each is imported on use, since it brings its own heavy libraries."""

import pkgutil
from typing import TYPE_CHECKING, Any

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.store.base import Store

if TYPE_CHECKING:
    from raydata.objectives.base import Objective

_OBJECTIVES = {
    "video": "raydata.video.objective:VideoObjective",
    "sequences": "raydata.sequences.objective:SequenceObjective",
    "items": "raydata.sequences.item_objective:ItemObjective",
    "graph": "raydata.graphs.objective:GraphObjective",
    "relations": "raydata.relations.objective:RelationObjective",
    "table": "raydata.tables.objective:TableObjective",
}

KINDS = {
    "video": "raydata.video.store:VideoStore",
    "sequences": "raydata.sequences.store:SequenceStore",
    "items": "raydata.sequences.store:ItemStore",
    "graph": "raydata.graphs.store:GraphStore",
    "relations": "raydata.relations.store:RelationStore",
    "table": "raydata.tables.store:TableStore",
}


def kind_of(raw: RawConfig) -> type[Store[Any]]:
    name = raw.values.get("kind")
    if name is None:
        raise ConfigError(f"{raw.origin}: `kind` is required; use one of: {', '.join(KINDS)}")
    if not isinstance(name, str) or name not in KINDS:
        raise ConfigError(f"{raw.place(('kind',))}: {name!r} is unknown; {suggest(name, KINDS)}")
    return pkgutil.resolve_name(KINDS[name])


def objective_type(kind: str) -> "type[Objective]":
    return pkgutil.resolve_name(_OBJECTIVES[kind])


def stored_kind(uri: str, manifest: dict[str, Any]) -> type[Store[Any]]:
    if manifest["kind"] not in KINDS:
        raise StoreError(f"{uri} is of the unknown kind {manifest['kind']!r}. Upgrade raydata.")
    return pkgutil.resolve_name(KINDS[manifest["kind"]])
