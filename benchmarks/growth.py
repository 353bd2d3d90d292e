"""How time and memory grow with the data, and what one job can feed."""

import functools
import itertools
import json
import os
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

import raydata
from benchmarks import harness, histories, relations, video_corpora
from benchmarks.harness import Result, Rows, Session, fresh

_SEEK_VIDEOS = 10_000_000
_SEEK_VERSIONS = 4


def _config(kind: str, scale: int) -> dict[str, Any]:
    path = harness.WORK / f"growth-{kind}-{scale}"
    rng = np.random.default_rng(0)
    if kind == "sequences":
        return histories.config(scale * 1_000_000)
    if kind == "relations":
        return relations.config("Decagon", scale)
    if kind == "video":
        path.mkdir(exist_ok=True)
        for number, file in zip(
            range(scale * 100), itertools.cycle(video_corpora.corpus("256p").iterdir())
        ):
            if not (link := path / f"{number}.mp4").exists():
                os.link(file, link)
        return {"kind": "video", "index_paths": path, "size": video_corpora.SIZE}
    if kind == "items":
        rows = scale * 200_000
        vectors = pa.FixedSizeListArray.from_arrays(rng.random(rows * 64, np.float32), 64)
        parquet.write_table(
            pa.table({"id": np.arange(rows), "v": vectors}), path, row_group_size=50_000
        )
        return {"kind": "items", "data_folder": path, "item_id_field": "id"}
    rows = scale * 500_000
    columns = {f"x{n}": rng.normal(size=rows).round(4) for n in range(10)}
    columns |= {
        "city": rng.choice([f"c{n}" for n in range(20)], rows),
        "y": rng.integers(2, size=rows),
    }
    csv.write_csv(pa.table(columns), path)
    return {"kind": "table", "path": path, "target": "y", "test_size": 0.2, "normalize": True}


def write_inputs(kind: str, scale: int) -> dict[str, Any]:
    config = _config(kind, scale)
    return {key: str(value) if isinstance(value, Path) else value for key, value in config.items()}


def ingest_and_load(config: dict[str, Any], scale: int) -> Result:
    out = harness.store_path(f"growth-{config['kind']}-{scale}")
    result = harness.timed_ingest(config, out)
    import torch  # noqa: F401

    with raydata.Loader(raydata.open(out), 8 if config["kind"] == "video" else 512) as loader:
        counts = (
            loader.global_count for _ in itertools.chain.from_iterable(itertools.repeat(loader))
        )
        return result | harness.steady_rate(counts, 4, 3)


def simulate(kind: str) -> Result:
    """A store of 10M videos, or of 1B rows, whose entries all lead to the same few files."""
    data = raydata.open(harness.store_path(f"growth-{kind}-1"))
    manifest = data.manifest
    content = data.content
    if kind == "video":
        catalog = data.shards.table(content["catalogs"]["train"])
        rows = catalog.take(np.arange(10_000_000) % len(catalog))
        content["catalogs"]["train"] = data.shards.put_table(rows)
        total = len(rows)
    else:
        first = content["splits"]["train"]["chunks"][0]
        content["splits"]["train"]["chunks"] = chunks = [first] * -(-(10**9) // first["rows"])
        total = len(chunks) * first["rows"]
    Path(data.uri, "manifest.json").write_text(json.dumps(manifest | {"splits": {"train": total}}))
    return {"rows": total}


def first_batch(kind: str, at_end: bool) -> Result:
    """From opening the store to a rank's first batch, in this process, without importing torch."""
    import torch  # noqa: F401

    start = time.perf_counter()
    data = raydata.open(harness.store_path(f"growth-{kind}-1"))
    with raydata.Loader(data, 512, rank=0, world_size=64, num_actors=0) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": (len(loader) - 1) * at_end})
        next(iter(loader))
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def delivery() -> Result:
    """What a block costs on its way through Ray Data when making it costs next to nothing."""
    from raydata.core.cluster.pool import ActorPool

    harness.start_ray()
    by_size = {}
    for size in (1, 22_000_000):
        blocks = ActorPool(functools.partial(np.zeros, dtype=np.uint8), actors=2, ahead=8).map(
            [size] * 400
        )
        for _ in itertools.islice(blocks, 100):
            pass
        start = time.perf_counter()
        cpu = time.process_time()
        count = sum(len(block.copy()) > 0 for block in itertools.islice(blocks, 250))
        by_size[size] = {
            "wall_ms": 1e3 * (time.perf_counter() - start) / count,
            "consumer_ms": 1e3 * (time.process_time() - cpu) / count,
        }
        blocks.close()
    return {str(size): costs for size, costs in by_size.items()}


def _state_file(changes: int) -> Path:
    return harness.WORK / f"seek-state-{changes}.json"


def write_changing_store() -> Result:
    """Four versions of 10M videos, each with 1% added and 0.1% removed, and a run's states.

    The catalogs are simulated: all their rows lead to one small video.
    """
    from raydata.core.store import versions

    data = harness.small_video_store("seek")
    (row,) = data.shards.table(data.content["catalogs"]["train"]).slice(0, 1).to_pylist()
    rng = np.random.default_rng(0)
    ids = np.arange(_SEEK_VIDEOS)
    manifest = data.manifest
    for number in range(_SEEK_VERSIONS):
        zeros = np.zeros(len(ids), np.int8)
        columns = {"path": pa.DictionaryArray.from_arrays(zeros, [row["path"]]), "sample_id": ids}
        columns |= {key: zeros + np.int8(row[key]) for key in ("label", "shard", "row", "frames")}
        columns |= {key: pa.nulls(len(ids)) for key in ("cache", "kept")}
        catalogs = {"train": data.shards.put_table(pa.table(columns))}
        changes = {"content_id": str(number), "splits": {"train": len(ids)}}
        changed = manifest | changes | {"content": data.content | {"catalogs": catalogs}}
        later = versions.as_next_version(data.uri, changed, manifest, None, fresh=False)
        versions.publish_version(data.uri, later, manifest)
        manifest = later
        loader = raydata.Loader(raydata.open(data.uri), 512, num_actors=0, on_change="continue")
        if number:
            loader.load_state_dict(json.loads(_state_file(number - 1).read_text()))
        loader.seek(0, loader.step + len(loader) // 5)
        loader.exclude(rng.choice(ids, 100))
        _state_file(number).write_text(json.dumps(loader.state_dict()))
        added = ids[-1] + 1 + np.arange(_SEEK_VIDEOS // 100)
        ids = np.append(np.delete(ids, rng.choice(len(ids), _SEEK_VIDEOS // 1000)), added)
    return {"rows": _SEEK_VIDEOS}


def resume_and_seek(changes: int) -> Result:
    """Up to the names of a step's samples, which is all the work but their decoding."""
    state = json.loads(_state_file(changes).read_text())
    version = state["data"]["version"]
    start = time.perf_counter()
    loader = raydata.Loader(raydata.open(harness.store_path("seek"), version), 512, num_actors=0)
    loader.load_state_dict(state)
    loader.samples(*loader.place)
    resumed = time.perf_counter()
    loader.seek(0, len(loader) - 1)
    loader.samples(*loader.place)
    return {
        "resume_seconds": resumed - start,
        "seek_ms": 1e3 * (time.perf_counter() - resumed),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
    }


def print_seeks() -> None:
    rows = []
    fresh(write_changing_store)
    for changes in range(_SEEK_VERSIONS):
        measured = fresh(resume_and_seek, changes)
        figures = "{resume_seconds:.2f} {seek_ms:.0f} {peak_mb:,.0f}".format(**measured).split()
        rows.append([str(changes), *figures, f"{_state_file(changes).stat().st_size:,}"])
    header = ["Changes in the epoch", "Resume, s", "Seek, ms", "Peak MB", "State, bytes"]
    harness.print_table(header, rows)


def run(session: Session, part: str) -> Rows:
    print_seeks()
    if part == "seek":
        return []
    rows = []
    kinds = ("video", "sequences", "items", "table", "relations")
    for kind, scale in itertools.product(kinds, (1, 10)):
        config = fresh(write_inputs, kind, scale)
        for name, measure in session.ours(ingest_and_load, config, scale).items():
            measured = measure()
            figures = "{rows:,} {seconds:.1f} {net_mb:,.0f} {rate:,.0f}".format(**measured)
            rows.append([kind, name, *figures.split()])
    harness.print_table(["Kind", "Tool", "Rows", "Ingest, s", "Peak MB", "Samples/s"], rows)
    rows = []
    for kind in ("video", "sequences"):
        total = fresh(simulate, kind)["rows"]
        ends = [fresh(first_batch, kind, end) for end in (False, True)]
        rows.append(
            [
                kind,
                f"{total:,}",
                *(f"{end['seconds']:.2f}" for end in ends),
                f"{max(end['peak_mb'] for end in ends):.0f}",
            ]
        )
    harness.print_table(["Kind", "Rows", "First step, s", "Last step, s", "Peak MB"], rows)
    costs = fresh(delivery)
    rows = [
        [f"{int(size):,}", *(f"{ms:.1f}" for ms in times.values())] for size, times in costs.items()
    ]
    harness.print_table(["Bytes in a block", "Milliseconds", "Of the consumer's CPU"], rows)
    return []
