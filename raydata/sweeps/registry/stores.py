"""What a registered version needs of its store. That is told from the version's files alone."""

import json
from typing import Any

from raydata.core.errors import StoreError
from raydata.core.io import storage
from raydata.core.store.shards import Shards, shards_in
from raydata.core.store.versions import Manifest, version_of, write_pin
from raydata.kinds.registry import objective_type
from raydata.sweeps.registry.saved import FACTS, SCORED, Files
from raydata.tasks.exposure import EXPOSURE


def _reads_store_to_predict(facts: dict[str, Any]) -> bool:
    return objective_type(facts["manifest"]["kind"]).needs_store


def pin(files: Files, number: int, its_store: str, store: str) -> bool:
    """Make its store keep what a version needs. False if neither that nor `store` has it.

    The manifest that a version records names each shard. So one of a release, whose data a later
    ingest of that release has replaced, is kept as well.
    """
    facts = json.loads(files.get(SCORED + FACTS) or files[FACTS])
    # Without keys of its own, only its store says which samples it has seen.
    knows_its_samples = EXPOSURE in files or SCORED + EXPOSURE in files
    if knows_its_samples and not _reads_store_to_predict(facts):
        return True
    manifest: Manifest = facts["manifest"]
    holder = its_store if storage.is_folder(its_store) else store
    if missing_shard(manifest, holder, files):
        return False
    user = f"version {number} of the model {facts['name']}"
    write_pin(holder, manifest, user, f"{user} from {facts['trial']}")
    return True


def missing_shard(manifest: Manifest, store: str, files: Files) -> str | None:
    """One of the shards of a model's data that neither the store nor the model's `files` have."""
    sizes = Shards(store).sizes()
    for name, size in shards_in(manifest["content"]).items():
        if sizes.get(name) != size and f"shards/{name}" not in files:
            return name
    return None


def require_kept(files: Files, number: int, store: str) -> None:
    facts = json.loads(files[FACTS])
    if _reads_store_to_predict(facts) and missing_shard(facts["manifest"], store, files):
        raise StoreError(
            f"Version {number} of {facts['name']} cannot predict: it reads version "
            f"{version_of(facts['manifest'])} of {store}, which is gone or damaged. If the store "
            "has moved, give --store. If not, put it back, or choose another with --promote."
        )
