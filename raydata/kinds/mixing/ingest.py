"""From what a config names as a source to a store."""

import contextlib
import warnings
from collections.abc import Mapping

from raydata import report
from raydata.core.config.base import Config, ConfigSource, RawConfig, read_config
from raydata.core.errors import ConfigError, RaydataError
from raydata.core.io import storage
from raydata.core.store.base import AnyStore, Store
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.publishing import run_nested
from raydata.core.store.versions import Manifest, read_manifest, version_of, version_path
from raydata.kinds.mixing.action_free import is_action_free, video_options
from raydata.kinds.mixing.config import MixConfig
from raydata.kinds.mixing.schema import longest_numbering
from raydata.kinds.registry import find_kind, kind_of, open_store, store_type
from raydata.records.splits import splits_in

FOLDER = "sources"


def resolve(name: str, source: AnyStore | ConfigSource) -> AnyStore | Config:
    if isinstance(source, Store):
        return source
    if isinstance(source, str) and storage.stat(source) is None:
        return open_store(source)
    raw = read_config(source)
    if isinstance(source, Mapping):
        raw = RawConfig(raw.values, f"sources.{name}")
    config: Config = raw.build(kind_of(raw).config_type)
    return config


def splits_of(source: AnyStore | Config) -> set[str]:
    """Those that it has, or will have by its own options."""
    if isinstance(source, Store):
        return set(source.splits)
    splits = store_type(_kind(source)).given_splits(source)
    return splits | set(splits_in(source).held_out)


def _kind(config: Config) -> str:
    return str(config.kind)  # type: ignore[attr-defined]


def _with_ratios(config: Config, mix: MixConfig) -> Config:
    if not (mix.val_ratio or mix.test_ratio) or not find_kind(_kind(config)).objective:
        return config
    present = splits_of(config)
    splits = splits_in(config)
    val = splits.val if "val" in present else mix.val_ratio
    test = splits.test if "test" in present else mix.test_ratio
    changes = store_type(_kind(config)).training_options(config) | splits.options_for(val, test)
    return RawConfig(config.given() | changes).build(type(config))


def ingest_sources(
    config: MixConfig, earlier: Mapping[str, AnyStore], run: Ingestion
) -> dict[str, AnyStore]:
    """A config gets a store inside the mix's. What its ingest says, the mix's says too.

    If the mix had `earlier` sources, a new class gets the next number that no source has used.
    """
    resolved = {name: resolve(name, source) for name, source in config.sources.items()}
    numbered = [earlier[name] for name in resolved if name in earlier]
    numbered += [source for source in resolved.values() if isinstance(source, Store)]
    stores: dict[str, AnyStore] = {}
    for name in sorted(resolved, key=lambda name: _follows_robots(resolved[name])):
        source = resolved[name]
        if isinstance(source, Store):
            if "sources" not in source.manifest:
                raise ConfigError(f"{name} lives in this program only. Use raydata.mix for it.")
            for split in ("val", "test"):
                if getattr(config, f"{split}_ratio") and split not in source.splits:
                    run.warn(f"{name} is a finished store, so `{split}_ratio` does not divide it")
            stores[name] = source
            continue
        uri = storage.join(run.shards.root, FOLDER, name)
        kind = store_type(_kind(source))
        shared = longest_numbering(numbered, config.drop_keys) if earlier else {}
        source_config = _with_ratios(source, config)
        if is_action_free(source) and (options := video_options(source, stores, config.optional)):
            source_config = RawConfig(source_config.given() | options).build(type(source))
        stores[name] = run_nested(run, kind, source_config, uri, name, report.publish, shared)
        numbered.append(stores[name])
    return {name: stores[name] for name in resolved}


def _follows_robots(source: AnyStore | Config) -> bool:
    """Such a source is ingested last, so that its videos are judged by the clips that they give."""
    return isinstance(source, Config) and is_action_free(source)


def pin_sources(uri: str, content_id: str, stores: Mapping[str, AnyStore]) -> None:
    """For as long as the version of the mix that was just published is kept."""
    try:
        manifest = read_manifest(uri)
    except RaydataError:
        return
    if manifest["content_id"] != content_id:  # the ingest failed
        return
    version = version_of(manifest)
    for name, store in stores.items():
        user = f"version {version} of the mix {uri}"
        try:
            store.pin(user, user, lasts_while=version_path(uri, version))
        except (RaydataError, OSError) as error:
            warnings.warn(
                f"The mix cannot mark version {store.version} of {name} as used, so a `--prune` "
                f"of that store would delete it: {error}",
                stacklevel=1,
            )


def with_current_files(uri: str, manifest: Manifest) -> Manifest:
    """A version keeps its number when its files move, and its store then knows where they are."""
    with contextlib.suppress(RaydataError):
        current = read_manifest(uri, version_of(manifest))
        if current["content_id"] == manifest["content_id"]:
            return manifest | {"content": current["content"], "sources": current["sources"]}
    return manifest
