"""Graphs: from files to parts, beside PyG's Partitioner with METIS or KaMinPar."""

import importlib
import resource
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import raydata
from benchmarks import harness
from benchmarks.harness import Result, Rows, Session, fresh

#: Nodes and directed edges. The full size is that of ogbn-products.
SIZES = {"tenth": (245_000, 12_400_000), "full": (2_450_000, 124_000_000)}
FEATURES = 100
PARTS = 8
MIXING = 0.1


def write_graph(size: str) -> None:
    """Power-law degrees and community sizes; a tenth of the edges leave their community."""
    nodes, edges = SIZES[size]
    rng = np.random.default_rng(0)
    sizes = np.minimum(100 * (1 + rng.pareto(1.5, nodes // 100)), nodes / 50).astype(int)
    starts = np.append(0, (ends := np.cumsum(sizes))[ends < nodes])
    totals = np.append(0, np.cumsum(np.minimum(1 + rng.pareto(1.8, nodes), 300)))
    bounds = totals[np.append(starts, nodes)]
    names = rng.permutation(nodes)
    keys = np.zeros(0, np.int64)
    while len(keys) < edges // 2:
        count = min(edges // 8, 2 * (edges // 2 - len(keys)) + 1000)
        first = np.sort(rng.random(count)) * totals[-1]
        group = np.searchsorted(bounds, first, "right") - 1
        near = bounds[group] + rng.random(count) * np.diff(bounds)[group]
        second = np.where(rng.random(count) < MIXING, rng.random(count) * totals[-1], near)
        a, b = (names[np.searchsorted(totals, end, "right") - 1] for end in (first, second))
        keys = np.sort(np.append(keys, (np.minimum(a, b) << 32 | np.maximum(a, b))[a != b]))
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
    keys = rng.permutation(keys)[: edges // 2]
    pairs = np.stack([keys >> 32, keys & 2**32 - 1])
    folder = files(size)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "edges.npy", np.hstack([pairs, pairs[::-1]]))
    np.save(folder / "x.npy", rng.random((nodes, FEATURES), np.float32))


def files(size: str) -> Path:
    return harness.WORK / f"graph-{size}"


def prepare(size: str) -> None:
    if not (files(size) / "x.npy").exists():
        write_graph(size)
    # An installation's first ingest compiles the kernels.
    with harness.scratch_folder() as folder:
        np.save(folder / "edges.npy", np.random.default_rng(0).integers(20_000, size=(2, 400_000)))
        small = {"kind": "graph", "edges": folder / "edges.npy", "num_parts": PARTS}
        raydata.ingest(small, folder / "store", num_actors=0, progress=False)


def config(size: str, method: str = "auto") -> dict[str, Any]:
    nodes = {"features": files(size) / "x.npy", "count": SIZES[size][0]}
    options = {"num_parts": PARTS, "method": method}
    return {"kind": "graph", "edges": files(size) / "edges.npy", "nodes": nodes, **options}


def _timed(size: str, work: Callable[[Path], Result]) -> Result:
    with harness.scratch_folder() as out, harness.PeakMemory() as memory:
        start = time.perf_counter()
        result = work(out)
        seconds = time.perf_counter() - start
    return result | {
        "rate": SIZES[size][1] / seconds / 1e6,
        "seconds": seconds,
        "net_mb": memory.net,
    }


def ingest(size: str, method: str, cap_bytes: int = 0) -> Result:
    """With `cap_bytes`, all of the work is done in this process, whose heap may not pass it."""
    if cap_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))

    def work(out: Path) -> Result:
        actors = 0 if cap_bytes else None
        report = raydata.ingest(config(size, method), out, num_actors=actors, progress=False).report
        facts = report["partition"]
        return {
            "cut": facts["cut_fraction"],
            "balance": facts["balance"],
            "stages": report["seconds"],
        }

    start = time.perf_counter()  # as for the peer, this process's imports count as start-up
    importlib.import_module("raydata.api")
    importlib.import_module("raydata.kinds.graphs.store")

    first = time.perf_counter() - start + (0 if cap_bytes else harness.start_ray())
    return {"first": first} | _timed(size, work)


def _assign(partitioner: str, edges: np.ndarray, nodes: int, folder: Path) -> np.ndarray:
    """In place of PyG's own step, which sorts all edges where SciPy only counts them."""
    from scipy.sparse import csr_array

    matrix = csr_array((np.ones(edges.shape[1], bool), edges.astype(np.int32)), (nodes, nodes))
    if partitioner == "KaMinPar":
        import kaminpar

        with (path := folder / "graph.parhip").open("wb") as file:
            # No weights and 32-bit nodes; then where each node's neighbours start in the file.
            np.array([0b1011, nodes, matrix.nnz], np.uint64).tofile(file)
            (8 * (nodes + 4) + 4 * matrix.indptr.astype(np.uint64)).tofile(file)
            matrix.indices.astype(np.int32, copy=False).tofile(file)
        graph = kaminpar.load_graph(str(path), kaminpar.GraphFileFormat.PARHIP, compress=False)
        library = kaminpar.KaMinPar(harness.CORES, kaminpar.context_by_name("fast"))
        return np.array(library.compute_partition(graph, PARTS, 0.03), np.int64)
    import pymetis

    wide = (array.astype(pymetis.zero_copy_dtype()) for array in (matrix.indptr, matrix.indices))
    _, parts = pymetis.part_graph(PARTS, pymetis.CSRAdjacency(*wide), recursive=False)
    return np.asarray(parts, np.int64)


def pyg(size: str, partitioner: str) -> Result:
    """Its imports are neither timed nor counted in its memory."""
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    import scipy.sparse  # noqa: F401
    import torch
    from torch_geometric.data import Data
    from torch_geometric.distributed import Partitioner
    from torch_geometric.loader import ClusterData

    first = time.perf_counter() - start
    # Fail with an error, and not by the kernel's choice of a victim.
    resource.setrlimit(resource.RLIMIT_DATA, (harness.available_bytes(),) * 2)

    def work(out: Path) -> Result:
        x = np.load(files(size) / "x.npy")
        edges = np.load(files(size) / "edges.npy")
        parts = _assign(partitioner, edges, len(x), out)
        ClusterData._metis = lambda *_: torch.from_numpy(parts)
        data = Data(x=torch.from_numpy(x), edge_index=torch.from_numpy(edges))
        Partitioner(data, PARTS, str(out)).generate_partition()
        return {"parts": parts}

    result = _timed(size, work)
    parts = result.pop("parts")
    sources, targets = np.load(files(size) / "edges.npy")
    return result | {"first": first, "cut": float(np.mean(parts[sources] != parts[targets]))}


def run(session: Session, size: str) -> Rows:
    edges = SIZES[size][1]
    contenders = session.ours(ingest, size, "auto")
    once = {}
    if session.peers:
        contenders["PyG with KaMinPar"] = partial(fresh, pyg, size, "KaMinPar")
        once["PyG with METIS, its default"] = partial(fresh, pyg, size, "METIS")
    results = session.alternate(contenders, once)
    # Writing KaMinPar's input file and running it, within raydata's own runs.
    floor = [
        {"rate": edges / measured["stages"]["assign"] / 1e6} for measured in results["raydata"]
    ]
    rows = harness.rows_of(f"Graph, {size}, M edges/s", results | {"bare KaMinPar": floor}, 2)
    if size == "full":
        cap = (files(size) / "edges.npy").stat().st_size // 2
        results["raydata, streaming"] = [fresh(ingest, size, "streaming")]
        capped = fresh(ingest, size, "streaming", cap)
        results[f"streaming, heap capped at {cap / 1e6:,.0f} MB"] = [capped]
    columns = {"seconds": 1, "net_mb": 0, "cut": 3}
    details = [
        [size, name, *(harness.spread(runs, *column) for column in columns.items())]
        for name, runs in results.items()
    ]
    harness.print_table(["Size", "Tool", "Seconds", "Peak MB", "Cut"], details)
    return rows
