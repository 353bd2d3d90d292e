"""Typed edges: batches with fresh negatives, beside PyG's `negative_sampling`."""

import itertools
import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import raydata
from benchmarks import harness
from benchmarks.harness import Result, fresh

#: Nodes, relation types, edges, and whether they are symmetric.
GRAPHS = {"Decagon": (645, 964, 4_600_000, True), "sparse": (1_000_000, 16, 5_000_000, False)}
BATCH = 512


def config(name: str, scale: int = 1) -> dict[str, Any]:
    (nodes, relations, edges, symmetric), rng = GRAPHS[name], np.random.default_rng(0)
    path = harness.WORK / f"triples-{name}-{scale}.parquet"
    if not path.exists():
        relations, edges = relations * scale, edges * scale
        shares = rng.lognormal(0, 0.8, relations)
        counts = (shares / shares.sum() * edges).astype(int)
        lower = np.tril_indices(nodes, -1) if symmetric else None
        pairs = [rng.choice(len(lower[0]) if lower else nodes**2, n, replace=False) for n in counts]
        joined = np.concatenate(pairs)
        heads, tails = (lower[0][joined], lower[1][joined]) if lower else np.divmod(joined, nodes)
        columns = {
            "head": heads,
            "relation": np.repeat(np.arange(relations), counts),
            "tail": tails,
        }
        harness.WORK.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table(columns), path)
    return {"kind": "relations", "triples": path, "symmetric": symmetric}


def ingest(name: str) -> Result:
    return harness.timed_ingest(config(name), harness.WORK / f"store-{name}-1")


def _whole_epochs(epoch: Any) -> Result:
    """The first epoch warms up. The peer does its sampling at an epoch's start."""
    start = time.perf_counter()
    batches = iter(epoch())
    next(batches)
    first = time.perf_counter() - start
    for _ in batches:
        pass
    start, edges = time.perf_counter(), 0
    for epochs in itertools.count(1):
        edges += sum(targets.shape[0] for targets in epoch())
        if (seconds := time.perf_counter() - start) > 4:
            return {"rate": edges / seconds / 1e6, "first": first, "edges": edges // epochs}
    raise AssertionError


def loader(name: str) -> Result:
    import torch  # noqa: F401  (imported before the clock starts, as for the peer)

    batches = raydata.Loader(raydata.open(harness.WORK / f"store-{name}-1"), BATCH)
    return _whole_epochs(lambda: (batch.targets for batch in batches))


def pyg(name: str, method: str, threads: int) -> Result:
    """It gets its edges in memory, and need not avoid the mirrors of symmetric edges."""
    import torch
    from torch_geometric.utils import negative_sampling

    torch.set_num_threads(threads)
    data = raydata.open(harness.WORK / f"store-{name}-1")
    relations, nodes = list(data.positives().values()), data.node_counts["entity"]

    def epoch() -> Iterator[Any]:
        batches = []
        for positives in relations:
            negatives = negative_sampling(positives, nodes, method=method)
            edges = torch.cat([positives, negatives], dim=1).T
            order = torch.randperm(len(edges))
            targets = (order < positives.shape[1]).float()
            batches += zip(edges[order].split(BATCH), targets.split(BATCH), strict=True)
        random.shuffle(batches)
        return (targets for _, targets in batches)

    return _whole_epochs(epoch)


def main() -> list[list[str]]:
    rows = []
    for name in GRAPHS:
        fresh(ingest, name)
        methods = ("sparse", "dense") if name == "Decagon" else ("sparse",)
        trials = {one: fresh(pyg, name, *one) for one in itertools.product(methods, (1, 2))}
        best = max(trials, key=lambda one: trials[one]["rate"])
        assert abs(fresh(loader, name)["edges"] / trials[best]["edges"] - 1) < 0.001
        peer = "PyG ({}, threads {})".format(*best)
        contenders = {
            "raydata": partial(fresh, loader, name),
            peer: partial(fresh, pyg, name, *best),
        }
        rows += harness.compare(f"Relations, {name}, M edges/s", contenders, 2)
    return rows
