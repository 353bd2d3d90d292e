"""Shuffled batches of stored latents, against a fancy index into `np.load(mmap_mode="r")`."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.harness import Result, Rows, Session

SECONDS = float(os.environ.get("RAYDATA_BENCH_SECONDS", 3))
SCALE = float(os.environ.get("RAYDATA_BENCH_SCALE", 1))


class Latents(NamedTuple):
    samples: int
    shape: tuple[int, ...]
    batch: int


#: All are float16, and lie in the page cache.
CASES = {
    "1 kB embeddings": Latents(samples=50_000, shape=(512,), batch=256),
    "32 kB latents": Latents(samples=12_000, shape=(4, 4, 32, 32), batch=32),
    "1 MB latents": Latents(samples=512, shape=(16, 8, 64, 64), batch=4),
}


def _count(name: str) -> int:
    return max(int(CASES[name].samples * SCALE), CASES[name].batch)


def _array_path(name: str) -> Path:
    return harness.WORK / f"latents-{_count(name)}x{np.prod(CASES[name].shape)}.npy"


def _view(name: str) -> Any:
    """Each sample is a row of an index, and all of them name one small video."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    count = _count(name)
    index = harness.WORK / f"latents-{count}.parquet"
    if not index.exists():
        video = str(harness.public_data() / "video/v_Basketball_g01_c01.avi")
        pq.write_table(pa.table({"path": [video] * count, "row": np.arange(count)}), index)
    if not _array_path(name).exists():
        values = np.random.default_rng(0).random((count, *CASES[name].shape), np.float32)
        np.save(_array_path(name), values.astype(np.float16))
    config = {"kind": "video", "index_paths": index, "label_type": "none", "size": [16, 16]}
    data = harness.prepare_store(config | {"keep_columns": ["row"]}, f"latents-{count}")
    table = {"row": np.arange(count), "latent": np.load(_array_path(name), mmap_mode="r")}
    return data.join(table, on="row")


def prepare() -> None:
    import raydata

    for name, case in CASES.items():
        with raydata.Loader(_view(name).with_options(keys=["latent", "row"]), case.batch) as loader:
            batch = next(iter(loader))
        expected = np.load(_array_path(name), mmap_mode="r")[batch["row"].numpy()]
        assert np.array_equal(batch["latent"].numpy(), expected)


def _rate(name: str, counts: Iterator[int]) -> Result:
    """After one epoch, so that every page is mapped."""
    return harness.steady_rate(counts, _count(name) // CASES[name].batch + 1, SECONDS)


def ours(name: str) -> Result:
    import raydata

    with raydata.Loader(_view(name).with_options(keys=["latent"]), CASES[name].batch) as loader:
        return _rate(name, (len(batch["latent"]) for _ in itertools.count() for batch in loader))


def numpy_mapped(name: str) -> Result:
    import torch

    latents = np.load(_array_path(name), mmap_mode="r")
    size = CASES[name].batch
    rng = np.random.default_rng(0)

    def counts() -> Iterator[int]:
        while True:
            order = rng.permutation(len(latents))
            for start in range(0, len(order) - size + 1, size):
                yield len(torch.from_numpy(latents[order[start : start + size]]))

    return _rate(name, counts())


def run(session: Session) -> Rows:
    rows = []
    for name in CASES:
        contenders = session.ours(ours, name)
        if session.peers:
            contenders["NumPy, mapped"] = functools.partial(harness.fresh, numpy_mapped, name)
        rows += harness.rows_of(f"{name}, samples/s", session.alternate(contenders, {}), digits=0)
    return rows
