"""Histories from tfrecord.gz files to a store, beside tf.data, which only parses them."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from isal import igzip

import raydata
from benchmarks import harness, histories, tf_parse
from benchmarks.harness import CORES, Result, Rows, Session, fresh


def _files(count: int) -> list[Path]:
    return sorted(histories.corpus().iterdir())[:count]


def _tensorflow(function: Any, *args: Any) -> Any:
    python = harness.program("RAYDATA_BENCH_TF", "a Python that has TensorFlow")
    return fresh(function, *args, python=python)


def prepare() -> None:
    """Also compiles the parser, as an installation's first ingest does."""
    harness.prepare_store(histories.config(histories.ROWS_PER_FILE), "histories-one-file")


def ingest() -> Result:
    """The steady rate runs from the first receipt of each actor to the finished store."""
    with harness.scratch_folder() as out:
        ray_seconds = harness.start_ray()
        start = time.time()
        report = raydata.ingest(histories.config(histories.ROWS), out, progress=False).report
        end = time.time()
        written = sorted(map(os.path.getmtime, out.glob("receipts/histories*/*.json")))
    steady = end - written[CORES - 1]
    return {
        "rate": histories.ROWS * (1 - CORES / len(written)) / steady,
        "first": ray_seconds + end - start - steady,
        "seconds": end - start,
        "counts": [report["rows"], report["counts"]["events"]],
    }


def _inflate(path: Path) -> int:
    return len(igzip.decompress(path.read_bytes()))


def bare_inflate() -> Result:
    files = _files(histories.FILES)
    start = time.perf_counter()
    with ProcessPoolExecutor() as processes:
        list(processes.map(_inflate, files))
    return {"rate": histories.ROWS / (time.perf_counter() - start)}


def search(session: Session) -> Any:
    recipes = ("interleave, ragged", "interleave, sparse")
    candidates = [[recipe, batch] for recipe in recipes for batch in (1024, 4096, 16384)]
    return session.best("tf.data", candidates, partial(_tensorflow, tf_parse.trials, _files(4)))


def run(session: Session) -> Rows:
    contenders = session.ours(ingest)
    once = {}
    if session.peers:
        recipe, batch = search(session)
        parse = partial(_tensorflow, tf_parse.tf_data)
        contenders[f"tf.data ({recipe}, batch {batch})"] = partial(
            parse, _files(histories.FILES), recipe, batch
        )
        once["tf.data, untuned (parallel reads)"] = partial(
            parse, _files(2), "parallel reads", 1024
        )
        once["bare decompression"] = partial(fresh, bare_inflate)
    results = session.alternate(contenders, once)
    counts = [results[name][0]["counts"] for name in contenders]
    assert all(count == counts[0] for count in counts), "the rows or the events differ"
    return harness.rows_of("Sequence ingest, rows/s", results, 0)
