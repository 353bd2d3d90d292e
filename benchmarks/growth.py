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


def run(session: Session) -> Rows:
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
