"""Sampled subgraphs a second, with their features, beside NeighborLoader with pyg-lib."""

import itertools
from functools import partial
from typing import Any

import raydata
from benchmarks import graphs, harness, pyg_lib_peer
from benchmarks.harness import Result, Rows, Session, fresh
from benchmarks.pyg_lib_peer import BATCH, FANOUTS, RECIPES


def prepare(name: str) -> None:
    size = "full" if name == "full" else "tenth"
    if not (graphs.files(size) / "x.npy").exists():
        graphs.write_graph(size)
    config = graphs.config(size)
    if name != size:
        config = {"kind": "graph", "data": pyg_lib_peer.graph(name), "num_parts": graphs.PARTS}
    data = harness.prepare_store(config | {"num_neighbors": FANOUTS[name]}, f"sampling-{name}")
    with raydata.Loader(data, BATCH) as loader:  # an installation's first batch compiles
        next(iter(loader))


def ours(name: str) -> Result:
    with raydata.Loader(raydata.open(harness.store_path(f"sampling-{name}")), BATCH) as loader:
        return pyg_lib_peer.measure(itertools.chain.from_iterable(itertools.repeat(loader)))


def _peer(name: str, recipes: list[Any], *seconds: float) -> list[Result]:
    python = harness.program("RAYDATA_BENCH_PYG_LIB", "a Python that has PyG and pyg-lib")
    return list(fresh(pyg_lib_peer.rates, name, recipes, *seconds, python=python))


def search(session: Session, name: str) -> Any:
    def trial(recipes: list[Any]) -> list[float]:
        return [result["rate"] for result in _peer(name, recipes, 2)]

    return session.best(f"pyg-lib, {name}", RECIPES, trial)


def run(session: Session, name: str) -> Rows:
    contenders = session.ours(ours, name)
    if session.peers:
        best = search(session, name)
        for title, recipe in {f"{best[0]} workers": best, "on threads, by hand": "threads"}.items():
            contenders[f"pyg-lib, {title}"] = partial(
                lambda chosen: _peer(name, [chosen])[0], recipe
            )
    results = session.alternate(contenders, {})
    sizes = [
        [tool, *(f"{harness.median(runs, key):,.0f}" for key in ("nodes", "edges"))]
        for tool, runs in results.items()
    ]
    harness.print_table(["Tool", "Nodes in a batch", "Edges"], sizes)
    return harness.rows_of(f"Sampling, {name}, batches/s", results)
