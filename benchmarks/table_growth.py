"""How a table's batches and its ingest hold up with more rows, more columns and a transform."""

import itertools
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session

ROWS = 500_000
COLUMNS = 20
BATCH = 4096
SMALL_BATCH = 32
SECONDS = 2
#: Each store's rows, and the most rows of a chunk. The last has more chunks than stay mapped.
STORES = {"small": (ROWS, None), "large": (10 * ROWS, None), "fine": (10 * ROWS, 8192)}
WIDE_ROWS = 10_000
WIDTHS = (200, 2000)
WIDE_BATCH = 256
WIDE_EPOCHS = 20


def _config(rows: int, columns: int) -> dict[str, Any]:
    path = harness.WORK / f"table-{rows}x{columns}.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        features = {f"x{at}": rng.normal(size=rows).round(4) for at in range(columns)}
        parquet.write_table(pa.table(features | {"y": rng.integers(2, size=rows)}), path, 1 << 18)
    return {"kind": "table", "path": path, "target": "y", "normalize": True}


def _path(name: str) -> Path:
    return harness.store_path(f"table-{name}")


def prepare() -> None:
    for name, (rows, chunk_rows) in STORES.items():
        config = _config(rows, COLUMNS) | {"chunk_rows": chunk_rows}
        harness.prepare_store(config, f"table-{name}")
    for columns in WIDTHS:
        _config(WIDE_ROWS, columns)
    _warm_up()


def _warm_up() -> None:
    """Imports torch and loads the kernels, which is the same work for a table of any size."""
    with raydata.Loader(raydata.open(_path("small")), BATCH) as loader:
        next(iter(loader))


def _rate(loader: raydata.Loader, warm_up: int, multiple: int) -> Result:
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    counts = (len(batch["target"]) for batch in batches)
    return harness.steady_rate(counts, warm_up, SECONDS, multiple)


def steady(name: str) -> Result:
    """Whole epochs after the first. Memory is watched in the first, as that slows the loader."""
    _warm_up()
    with raydata.Loader(raydata.open(_path(name)), BATCH) as loader:
        with harness.PeakMemory(0.02) as memory:
            for _ in loader:
                pass
        return _rate(loader, 1, len(loader)) | {"net_mb": memory.net}


def cold(name: str) -> Result:
    """One epoch, with none of the store's files in the page cache when it begins."""
    _warm_up()
    for path in filter(Path.is_file, _path(name).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    with raydata.Loader(raydata.open(_path(name)), BATCH) as loader:
        rows = sum(len(batch["target"]) for batch in loader)
    return {"rate": rows / (time.perf_counter() - start)}


def transformed(num_actors: int) -> Result:
    if num_actors:
        harness.start_ray()
    data = raydata.open(_path("small"))
    with raydata.Loader(
        data, SMALL_BATCH, transform=lambda sample, _: sample, num_actors=num_actors
    ) as loader:
        return _rate(loader, 512, 64)


def wide() -> Result:
    """The seconds of CPU, over all threads, that each width takes to ingest and to load."""
    _warm_up()
    seconds = {}
    with harness.scratch_folder() as folder:
        raydata.ingest(_config(WIDE_ROWS, 2), folder / "imports", num_actors=0, progress=False)
        for columns in WIDTHS:
            config = _config(WIDE_ROWS, columns) | {"test_size": 0.2}
            start = time.process_time()
            data = raydata.ingest(config, folder / str(columns), num_actors=0, progress=False)
            ingested = time.process_time()
            with raydata.Loader(data, WIDE_BATCH) as loader:
                for _ in itertools.chain.from_iterable([loader] * WIDE_EPOCHS):
                    pass
            seconds[f"ingest {columns}"] = ingested - start
            seconds[f"load {columns}"] = time.process_time() - ingested
    return seconds


def _print_sizes(session: Session) -> None:
    contenders = {}
    once = {}
    for store, (rows, chunk_rows) in STORES.items():
        size = f"{rows:,} rows" + (f" in chunks of {chunk_rows:,}" if chunk_rows else "")
        for tree, contender in session.ours(steady, store).items():
            contenders[f"{tree}, {size}"] = contender
    if hasattr(os, "posix_fadvise"):
        for tree, contender in session.ours(cold, "large").items():
            once[f"{tree}, {10 * ROWS:,} rows, one epoch from disk"] = contender
    for actors in (0, harness.CORES):
        for tree, contender in session.ours(transformed, actors).items():
            once[f"{tree}, batches of {SMALL_BATCH}, a transform, {actors} actors"] = contender
    table = [
        [
            name,
            harness.spread(runs, "rate", 0),
            harness.spread(runs, "net_mb", 0) if "net_mb" in runs[0] else "",
        ]
        for name, runs in session.alternate(contenders, once).items()
    ]
    harness.print_table(["Table", "Rows/s", "Peak MB, with mapped files"], table)


def _print_widths(session: Session) -> None:
    table = []
    works = {"ingest": "ingest", "load": f"{WIDE_EPOCHS} epochs"}
    for tree, contender in session.ours(wide).items():
        seconds = contender()
        for key, work in works.items():
            narrow, broad = (seconds[f"{key} {columns}"] for columns in WIDTHS)
            name = f"{tree}, {work}"
            table.append([name, f"{narrow:.2f}", f"{broad:.2f}", f"{broad / narrow:.1f}x"])
    widths = [f"CPU s, {columns:,} columns" for columns in WIDTHS]
    harness.print_table([f"{WIDE_ROWS:,} rows", *widths, "Growth"], table)


def run(session: Session) -> Rows:
    _print_sizes(session)
    _print_widths(session)
    return []
