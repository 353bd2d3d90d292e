"""What is known of each episode without decoding it, and pictures of some."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, StorageError
from raydata.core.order.hashing import digest
from raydata.core.store.report import jpeg_strip
from raydata.core.store.shards import Shards
from raydata.kinds.episodes.cameras import frames_hash
from raydata.kinds.episodes.catalog import FACTS, EpisodeCatalog, EpisodeContent
from raydata.kinds.episodes.readers.base import TASK
from raydata.kinds.episodes.reading import EpisodeReceipt, StoredSteps, fingerprints, receipt_of
from raydata.records.roster import SAMPLE_ID

_FRAMES = 4
_HEIGHT = 72


def catalog_facts(
    read: EpisodeReceipt, frames: str, swapped: Sequence[bool], codecs: Sequence[str]
) -> dict[str, Any]:
    """An episode's `FACTS`. `frames` is the hash of its cameras."""
    return {
        "content_hash": digest(read["values"], read["final_steps"], frames, swapped),
        "task": "; ".join(read["tasks"]),
        "codec": next(iter(codecs), None),
    }


def _facts_of_release(shards: Shards, content: EpisodeContent, catalog: EpisodeCatalog) -> pa.Table:
    """The catalog of a release has none, so its steps are read."""
    stored_steps = StoredSteps(shards)
    rows = []
    for episode in map(catalog.episode, range(len(catalog.table))):
        read = receipt_of(episode, content["features"])
        steps = stored_steps.of(read)
        read.update(fingerprints(steps))
        read["tasks"] = sorted(set(map(str, steps.columns[TASK])))
        sources = {key: catalog.source(episode, camera) for key, camera in episode.cameras.items()}
        swapped = [camera.is_bgr for camera in episode.cameras.values()]
        codecs = [source.index.decoder for source in sources.values()]
        rows.append(catalog_facts(read, frames_hash(sources), swapped, codecs))
    return pa.Table.from_pylist(rows, pa.schema(FACTS))


def episode_facts(shards: Shards, content: EpisodeContent, split: str) -> pa.Table:
    """A row for each episode. The columns of pictures describe the first camera."""
    catalog = EpisodeCatalog(shards, content, split)
    table = catalog.table
    has_facts = all(name in table.column_names for name, _ in FACTS)
    facts = table if has_facts else _facts_of_release(shards, content, catalog)
    fps = pa.scalar(content["fps"], pa.float64())
    columns = {
        SAMPLE_ID: catalog.episode_ids,
        "episode": table["name"],
        "episode_index": table["number"],
        "task": facts["task"],
        "frames": table["steps"],
        "duration": pc.divide(table["steps"], fps),
        "rate": pa.repeat(fps, len(table)),
    }
    if any(feature["form"] == "camera" for feature in content["features"].values()):
        camera = pc.list_element(table["cameras"], 0)
        size = pc.struct_field(camera, "shown_size")
        columns["path"] = pc.struct_field(camera, "uri")
        columns["height"] = pc.list_element(size, 0)
        columns["width"] = pc.list_element(size, 1)
        columns["codec"] = facts["codec"]
    return pa.table(columns | {"content_hash": facts["content_hash"]})


def strips_of(catalog: EpisodeCatalog, rows: Sequence[int]) -> list[tuple[str, bytes]]:
    """For each camera of some episodes, a caption and a JPEG of a few whole frames."""
    strips = []
    with contextlib.closing(Sandbox()) as sandbox, contextlib.suppress(StorageError):
        for episode in map(catalog.episode, rows):
            steps = np.linspace(0, episode.steps - 1, _FRAMES).astype(int)
            for key, camera in episode.cameras.items():
                height, width = camera.shown_size
                size = _HEIGHT, int(np.clip(_HEIGHT * width // height, 16, 4 * _HEIGHT))
                with contextlib.suppress(BadSample):  # a loader will say what is wrong with it
                    source = catalog.source(episode, camera)
                    frames, _ = source.decode(sandbox, "pyav", 5, camera.first + steps, size)
                    strips.append((f"{episode.name}: {key}", jpeg_strip(camera.in_rgb(frames))))
    return strips
