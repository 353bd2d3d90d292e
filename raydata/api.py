"""The public functions, and the table of data kinds."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any

from raydata.core import storage
from raydata.core.config import ConfigSource, read_config
from raydata.core.errors import ConfigError
from raydata.core.ingestion import run_ingest
from raydata.core.store import Store, read_manifest
from raydata.kinds import kind_of, stored_kind

PathLike = str | os.PathLike[str]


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
    return stored_kind(uri, manifest)(uri, manifest)


def verify(path: PathLike) -> list[str]:
    """Check a store against its manifest and its sources. Returns the problems found."""
    return list(open(path).problems())
