"""Shuffled batches of a click table in Criteo's form, beside Ray Data and a DataLoader."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session, fresh

ROWS = 5_000_000
NUMBERS = 13
BATCH = 4096
SECONDS = 6
#: The values that each of the 26 columns of ids may have.
VALUES = np.geomspace(4, 10_000_000, 26).astype(int)
PATH = harness.WORK / "clicks.parquet"


def prepare() -> None:
    rng = np.random.default_rng(0)
    columns = {f"n{at}": rng.random(ROWS, np.float32) for at in range(NUMBERS)}
    ids = {
        f"c{at}": (n * rng.random(ROWS) ** 2).astype(np.int64) * 2_654_435_761
        for at, n in enumerate(VALUES)
    }
    parquet.write_table(
        pa.table(columns | ids | {"click": rng.integers(2, size=ROWS)}), PATH, 1 << 18
    )
    config = {"kind": "table", "path": PATH, "target": "click", "id_columns": list(ids)}
    harness.prepare_store(config, "clicks")


def _rate(batches: Iterable[Any], seconds: float = SECONDS) -> Result:
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    return harness.steady_rate((len(batch["ids"]) for batch in endless), 20, seconds)


def ours() -> Result:
    import torch  # noqa: F401

    with raydata.Loader(raydata.open(harness.store_path("clicks")), BATCH) as loader:
        return _rate(loader)


def _tensors() -> dict[str, Any]:
    """The peers get the rows in memory, with their ids numbered already."""
    data = raydata.open(harness.store_path("clicks"))
    with raydata.Loader(data, ROWS, shuffle=False) as loader:
        return dict(next(iter(loader)))


def data_loader(vectorised: bool) -> Result:
    import torch
    from torch.utils.data import DataLoader, StackDataset

    tensors = _tensors()
    if not vectorised:
        return _rate(DataLoader(StackDataset(**tensors), BATCH, shuffle=True, drop_last=True))

    class Batches:
        def __iter__(self) -> Any:
            return iter(torch.randperm(ROWS).split(BATCH))

        def __getitem__(self, rows: Any) -> dict[str, Any]:
            return {name: tensor.index_select(0, rows) for name, tensor in tensors.items()}

    return _rate(DataLoader(Batches(), batch_size=None, sampler=Batches()))


def ray_data(buffer_rows: int, prefetch: int, seconds: float = SECONDS) -> Result:
    """Materialised blocks in a random order, and then a local shuffle of `buffer_rows`."""
    import ray.data

    arrays = {name: tensor.numpy() for name, tensor in _tensors().items()}
    harness.start_ray()
    ray.data.DataContext.get_current().enable_progress_bars = False

    def block(starts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        start = int(starts["id"][0]) * (ROWS // 50)
        return {name: array[start : start + ROWS // 50] for name, array in ray.get(shared).items()}

    shared = ray.put(arrays)
    blocks = ray.data.range(50, override_num_blocks=50).map_batches(block, batch_size=None)
    options = {"local_shuffle_buffer_size": buffer_rows, "prefetch_batches": prefetch}
    dataset = blocks.materialize().randomize_block_order()
    return _rate(dataset.iter_torch_batches(batch_size=BATCH, drop_last=True, **options), seconds)


def search(session: Session) -> Any:
    def trial(recipes: list[Any]) -> list[float]:
        return [fresh(ray_data, *recipe, 3)["rate"] for recipe in recipes]

    return session.best("Ray Data", [[50_000, 1], [50_000, 4], [250_000, 1]], trial)


def run(session: Session) -> Rows:
    contenders = session.ours(ours)
    once = {}
    if session.peers:
        rows, prefetch = search(session)
        contenders[f"iter_torch_batches (buffer of {rows:,})"] = partial(
            fresh, ray_data, rows, prefetch
        )
        contenders["DataLoader, vectorised"] = partial(fresh, data_loader, True)
        once["DataLoader, usual (row by row)"] = partial(fresh, data_loader, False)
    return harness.rows_of("Click batches, rows/s", session.alternate(contenders, once), 0)
