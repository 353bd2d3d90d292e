"""The public functions, and the table of data kinds."""

import os
import pkgutil
import posixpath
from collections.abc import Sequence
from typing import Any

from raydata.core import storage
from raydata.core.config import ConfigSource, RawConfig, read_config
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.ingestion import run_ingest
from raydata.core.store import Store, read_manifest

PathLike = str | os.PathLike[str]

# Imported on use: each kind brings its own heavy libraries.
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


def ingest(
    config: ConfigSource,
    out: PathLike | None = None,
    *,
    overrides: Sequence[str] = (),
    num_actors: int | None = None,
    prune: bool = False,
    progress: bool = True,
) -> Store[Any]:
    """Read raw files into a store, doing only what is missing or changed.

    Args:
        config: the path of a YAML file, a dict, or a typed config.
        out: the store's folder or URI; by default `stores/` and the name of the config file.
        overrides: `key=value` strings, with dots for nested keys and values in YAML.
        num_actors: by default one for each CPU of the cluster. With 0 the work is done in this
            process, without Ray.
        prune: delete the shards that this config no longer needs. Nothing else may be using
            the store meanwhile.
        progress: show a progress bar and a summary on standard error.
    """
    if num_actors is not None and num_actors < 0:
        raise ConfigError(f"num_actors={num_actors} is negative; use 0 or more.")
    raw = read_config(config, overrides)
    kind = kind_of(raw)
    checked = raw.build(kind.config_type)
    if (out := out or kind.default_out(checked)) is None:
        named = isinstance(config, str | os.PathLike)
        out = f"stores/{posixpath.splitext(storage.name(raw.origin))[0] if named else checked.kind}"
    uri = storage.absolute(out)
    return run_ingest(kind, checked, uri, num_actors=num_actors, prune=prune, visible=progress)


def open(path: PathLike) -> Store[Any]:
    """Open a finished store."""
    uri = storage.absolute(path)
    manifest = read_manifest(uri)
    if manifest["kind"] not in KINDS:
        raise StoreError(f"{uri} is of the unknown kind {manifest['kind']!r}. Upgrade raydata.")
    kind: type[Store[Any]] = pkgutil.resolve_name(KINDS[manifest["kind"]])
    return kind(uri, manifest)


def verify(path: PathLike) -> list[str]:
    """Check a store against its manifest and its sources. Returns the problems found."""
    return list(open(path).problems())
