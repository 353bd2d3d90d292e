"""`--prune`: what is deleted, and the outlines that are left of the deleted versions."""

import contextlib

from raydata.core.errors import RaydataError
from raydata.core.store import versions
from raydata.core.store.base import AnyStore
from raydata.core.store.folder import prune_frames
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.report import describe_pruning
from raydata.core.store.shards import shards_in


def prune_store(run: Ingestion, store: AnyStore) -> None:
    """Delete what neither this ingest nor a pinned version uses, and say so."""
    _write_outlines(store)
    kept = versions.prune_versions(run.uri, store.manifest)
    sources = [
        uri
        for version in kept.manifests
        for uri in run.shards.table(version["sources"])["uri"].to_pylist()
    ]
    needed = kept.shards
    for version in kept.manifests:
        if version["kind"] == store.kind:
            needed.update(type(store)(run.uri, version).listed_shards())
    outlines = versions.prune_outlines(run.uri, store.manifest)
    needed.update(store.lineage.prune(kept, outlines))
    for outline in outlines:
        needed.update(shards_in(outline["content"]))
    freed = run.delete_unused(needed) + prune_frames(run.uri, sources)
    run.progress.say(describe_pruning(kept, freed))
    # Only now have the pins of deleted versions ended.
    for nested_run, published in run.nested_runs:
        prune_store(nested_run, published)


def _write_outlines(store: AnyStore) -> None:
    """Of the earlier versions from which a run can go on. A damaged one gets none."""
    for version in store.kept_versions():
        if store.manifest.get("since", 1) <= version < store.version:
            with contextlib.suppress(RaydataError):
                earlier = type(store)(store.uri, versions.read_manifest(store.uri, version))
                content = earlier.lineage.outline()
                if content is not None:
                    versions.write_outline(store.uri, earlier.manifest, content)
