"""Graphs: from files to parts, beside PyG's Partitioner with pymetis."""

import contextlib
import resource
import shutil
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import raydata
from benchmarks import harness
from benchmarks.harness import Result, fresh

#: Nodes and directed edges. The full size is that of ogbn-products.
SIZES = {"tenth": (245_000, 12_400_000), "full": (2_450_000, 124_000_000)}
FEATURES, PARTS, MIXING = 100, 8, 0.1


def write_graph(size: str) -> Result:
    """Power-law degrees and community sizes; a tenth of the edges leave their community."""
    from raydata.formats.ids import distinct

    (nodes, edges), rng = SIZES[size], np.random.default_rng(0)
    sizes = np.minimum(100 * (1 + rng.pareto(1.5, nodes // 100)), nodes / 50).astype(int)
    starts = np.append(0, (ends := np.cumsum(sizes))[ends < nodes])
    totals = np.append(0, np.cumsum(np.minimum(1 + rng.pareto(1.8, nodes), 300)))
    bounds, names = totals[np.append(starts, nodes)], rng.permutation(nodes)
    keys = np.zeros(0, np.int64)
    while len(keys) < edges // 2:
        count = min(edges // 8, 2 * (edges // 2 - len(keys)) + 1000)
        first = np.sort(rng.random(count)) * totals[-1]
        group = np.searchsorted(bounds, first, "right") - 1
        near = bounds[group] + rng.random(count) * np.diff(bounds)[group]
        second = np.where(rng.random(count) < MIXING, rng.random(count) * totals[-1], near)
        a, b = (names[np.searchsorted(totals, end, "right") - 1] for end in (first, second))
        keys = distinct(np.append(keys, (np.minimum(a, b) << 32 | np.maximum(a, b))[a != b]))
    keys = rng.permutation(keys)[: edges // 2]
    pairs = np.stack([keys >> 32, keys & 2**32 - 1])
    (folder := harness.WORK / f"graph-{size}").mkdir(parents=True, exist_ok=True)
    np.save(folder / "edges.npy", np.hstack([pairs, pairs[::-1]]))
    np.save(folder / "x.npy", rng.random((nodes, FEATURES), np.float32))
    return {}


def files(size: str) -> Path:
    if not (harness.WORK / f"graph-{size}/x.npy").exists():
        fresh(write_graph, size)
    return harness.WORK / f"graph-{size}"


def config(size: str, method: str = "auto") -> dict[str, Any]:
    nodes = {"features": files(size) / "x.npy", "count": SIZES[size][0]}
    options = {"num_parts": PARTS, "method": method}
    return {"kind": "graph", "edges": files(size) / "edges.npy", "nodes": nodes, **options}


def _timed(size: str, work: Any, watch_memory: bool) -> Result:
    out = Path(tempfile.mkdtemp(dir=harness.WORK))
    try:
        with harness.PeakMemory() if watch_memory else contextlib.nullcontext() as memory:
            start = time.perf_counter()
            result = work(out)
            seconds = time.perf_counter() - start
    finally:
        shutil.rmtree(out)
    result |= {"rate": SIZES[size][1] / seconds / 1e6, "seconds": seconds}
    return result | ({"net_mb": memory.net} if memory else {})


def ingest(size: str, method: str, watch_memory: bool = True, cap_bytes: int = 0) -> Result:
    """With `cap_bytes`, all of the work is done in this process, whose heap may not pass it."""
    if cap_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))

    def work(out: Path) -> Result:
        actors = 0 if cap_bytes else None
        report = raydata.ingest(config(size, method), out, num_actors=actors, progress=False).report
        facts = report["partition"]
        return {"cut": facts["cut_fraction"], "balance": facts["balance"]} | {
            "stages": report["seconds"]
        }

    return {"first": 0 if cap_bytes else harness.start_ray()} | _timed(size, work, watch_memory)


def pyg(size: str, watch_memory: bool = True) -> Result:
    """Its imports are neither timed nor counted in its memory."""
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    import pymetis
    import torch
    from torch_geometric.data import Data
    from torch_geometric.distributed import Partitioner
    from torch_geometric.index import index2ptr
    from torch_geometric.loader import ClusterData
    from torch_geometric.utils import sort_edge_index

    first, found = time.perf_counter() - start, {}
    # Fail with an error, and not by the kernel's choice of a victim.
    resource.setrlimit(resource.RLIMIT_DATA, (harness.available_bytes(),) * 2)

    def metis(self: Any, edge_index: Any, nodes: int) -> Any:
        row, index = sort_edge_index(edge_index, num_nodes=nodes)
        adjacency = pymetis.CSRAdjacency(index2ptr(row, size=nodes).numpy(), index.numpy())
        parts = pymetis.part_graph(self.num_parts, adjacency, recursive=False)
        found["cut"] = 2 * parts[0] / edge_index.shape[1]
        return torch.from_numpy(np.asarray(parts[1], np.int64))

    def work(out: Path) -> Result:
        x, edges = (torch.from_numpy(np.load(files(size) / n)) for n in ("x.npy", "edges.npy"))
        Partitioner(Data(x=x, edge_index=edges), PARTS, str(out)).generate_partition()
        return found

    ClusterData._metis = metis
    return {"first": first} | _timed(size, work, watch_memory)


def main() -> list[list[str]]:
    rows, details, columns = [], [], {"seconds": 1, "net_mb": 0, "cut": 3}
    for size, (_, edges) in SIZES.items():
        edge_bytes = (files(size) / "edges.npy").stat().st_size
        contenders = {"raydata": partial(fresh, ingest, size, "auto")}
        contenders["PyG with pymetis"] = partial(fresh, pyg, size)
        results = harness.alternate(contenders)
        # Writing KaMinPar's input file and running it, within raydata's own runs.
        seconds = [run["stages"]["assign"] for run in results["raydata"]]
        floor = {"bare KaMinPar": [{"rate": edges / one / 1e6, "first": 0} for one in seconds]}
        rows += harness.rows_of(f"Graph, {size}, M edges/s", results | floor, 2)
        results["raydata, streaming"] = [fresh(ingest, size, "streaming")]
        if size == "full":
            name = f"streaming, heap capped at {edge_bytes / 2e6:,.0f} MB"
            results[name] = [fresh(ingest, size, "streaming", True, edge_bytes // 2)]
        for name, runs in results.items():
            details.append([size, name, *(harness.spread(runs, *one) for one in columns.items())])
    harness.print_table(["Size", "Tool", "Seconds", "Peak MB", "Cut"], details)
    return rows
