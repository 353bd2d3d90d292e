"""Typed edges: batches with fresh negatives, beside PyG's samplers and one written in NumPy."""

import itertools
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

import raydata
from benchmarks import harness
from benchmarks.harness import CORES, Result, Rows, Session, fresh

#: Nodes, relation types, edges, and whether they are symmetric.
GRAPHS = {"Decagon": (645, 964, 4_600_000, True), "sparse": (1_000_000, 16, 5_000_000, False)}
BATCH = 512
SECONDS = 3


def config(name: str, scale: int = 1) -> dict[str, Any]:
    nodes, relations, edges, symmetric = GRAPHS[name]
    rng = np.random.default_rng(0)
    path = harness.WORK / f"triples-{name}-{scale}.parquet"
    if not path.exists():
        relations = relations * scale
        edges = edges * scale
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


def _open(name: str) -> Any:
    return raydata.open(harness.store_path(f"relations-{name}"))


def prepare() -> None:
    """Each peer must give as many negatives as positives, and none that is a known edge."""
    for name in GRAPHS:
        data = harness.prepare_store(config(name), f"relations-{name}")
        with raydata.Loader(data, BATCH) as batches:
            next(iter(batches))  # compiles the kernels
        positives = next(iter(data.positives().values()))
        nodes = data.node_counts["entity"]
        known = set(map(tuple, positives.T.tolist()))
        for recipe in (*_pyg_recipes(name), *_numpy_recipes(name)):
            edges, targets = map(torch.cat, zip(*_sampler(recipe, positives, nodes)(), strict=True))
            assert [tuple(edge) in known for edge in edges.tolist()] == targets.bool().tolist()
            assert 2 * len(known) == 2 * int(targets.sum()) == len(targets), recipe


def _whole_epochs(epoch: Callable[[], Iterable[torch.Tensor]], seconds: float) -> Result:
    """The first epoch warms up. The peers do their sampling at an epoch's start."""
    start = time.perf_counter()
    batches = iter(epoch())
    edges = len(next(batches))
    first = time.perf_counter() - start
    edges += sum(map(len, batches))
    start = time.perf_counter()
    done = 0
    while not done or time.perf_counter() - start < seconds:
        done += sum(targets.shape[0] for targets in epoch())
    return {"rate": done / (time.perf_counter() - start) / 1e6, "first": first, "edges": edges}


def loader() -> Result:
    results = {}
    for name in GRAPHS:
        with raydata.Loader(_open(name), BATCH) as batches:
            results[name] = _whole_epochs(lambda: (batch.targets for batch in batches), SECONDS)
    return results


def _pyg_recipes(name: str) -> list[str]:
    dense = ["negative_sampling, dense"] if name == "Decagon" else []
    return ["structured_negative_sampling", *dense, "negative_sampling, sparse"]


def _numpy_recipes(name: str) -> list[str]:
    return ["table", "search"] if name == "Decagon" else ["search"]


def _sampler(recipe: str, positives: torch.Tensor, nodes: int) -> Callable[[], list[Any]]:
    """What makes an epoch's batches of one relation. All that epochs share is done beforehand."""
    if recipe in ("table", "search"):
        return _NumpySampler(positives.numpy(), nodes, table=recipe == "table")
    from torch_geometric.utils import negative_sampling, structured_negative_sampling

    def sample() -> list[Any]:
        if recipe == "structured_negative_sampling":
            heads, _, tails = structured_negative_sampling(positives, nodes)
            negatives = torch.stack([heads, tails])
        else:
            negatives = negative_sampling(positives, nodes, method=recipe.split()[-1])
        edges = torch.cat([positives.T, negatives.T])
        order = torch.randperm(len(edges))
        return _batches(edges.index_select(0, order), (order < positives.shape[1]).float())

    return sample


def _batches(edges: torch.Tensor, targets: torch.Tensor) -> list[Any]:
    return list(zip(edges.split(BATCH), targets.split(BATCH), strict=True))


class _NumpySampler:
    """Draws a tail for each head, and again where a table or the sorted keys know that edge."""

    def __init__(self, positives: np.ndarray, nodes: int, table: bool) -> None:
        self._keys = np.sort(positives[0] * nodes + positives[1])
        # Positives, then their heads again. Sorted heads keep the look-ups in the CPU's cache.
        self._edges = np.tile(np.stack(np.divmod(self._keys, nodes), axis=1), (2, 1))
        self._row_starts = self._edges[: len(self._keys), 0] * nodes
        self._nodes = nodes
        self._rng = np.random.default_rng(0)
        self._table = None
        if table:
            self._table = np.zeros(nodes * nodes, bool)
            self._table[self._keys] = True

    def _known(self, keys: np.ndarray) -> np.ndarray:
        if self._table is not None:
            return self._table.take(keys)
        return self._keys.take(self._keys.searchsorted(keys), mode="clip") == keys

    def __call__(self) -> list[Any]:
        count = len(self._keys)
        tails = self._rng.integers(self._nodes, size=count)
        again = np.flatnonzero(self._known(self._row_starts + tails))
        while len(again):
            tails[again] = self._rng.integers(self._nodes, size=len(again))
            again = again[self._known(self._row_starts[again] + tails[again])]
        self._edges[count:, 1] = tails
        order = self._rng.permutation(2 * count)
        edges = self._edges.take(order, axis=0)
        targets = (order < count).astype(np.float32)
        return _batches(torch.from_numpy(edges), torch.from_numpy(targets))


def _peer(name: str, recipe: str, threads: int, seconds: float) -> Result:
    """It gets its edges in memory, and need not avoid the mirrors of symmetric edges."""
    data = _open(name)
    nodes = data.node_counts["entity"]
    samplers = [_sampler(recipe, positives, nodes) for positives in data.positives().values()]
    torch.set_num_threads(1)  # the relations are spread over the threads

    def sample(share: list[Any]) -> list[Any]:
        return [batch for sampler in share for batch in sampler()]

    def epoch() -> Iterable[torch.Tensor]:
        batches = list(itertools.chain(*pool.map(sample, groups)))
        random.shuffle(batches)
        return (targets for _, targets in batches)

    groups = [samplers[start::16] for start in range(16)]
    with ThreadPoolExecutor(threads) as pool:
        return _whole_epochs(epoch, seconds)


def peer(settings: dict[str, list[Any]], seconds: float = SECONDS) -> Result:
    return {
        name: _peer(name, recipe, threads, seconds) for name, (recipe, threads) in settings.items()
    }


def trials(name: str, candidates: list[list[Any]]) -> list[float]:
    return [_peer(name, recipe, threads, 0.5)["rate"] for recipe, threads in candidates]


def search(session: Session) -> dict[str, dict[str, list[Any]]]:
    """For each peer and graph, the best recipe and number of threads."""
    best: dict[str, dict[str, list[Any]]] = {"NumPy": {}, "PyG": {}}
    for name in GRAPHS:
        for tool, recipes in (("NumPy", _numpy_recipes(name)), ("PyG", _pyg_recipes(name)[:2])):
            candidates = [[recipe, threads] for recipe in recipes for threads in (1, CORES)]
            trial = partial(fresh, trials, name)
            best[tool][name] = session.best(f"relations, {name}, {tool}", candidates, trial)
    return best


def run(session: Session) -> Rows:
    settings = search(session) if session.peers else {}
    peers = {tool: partial(fresh, peer, setting) for tool, setting in settings.items()}
    results = session.alternate(session.ours(loader) | peers, {})
    rows = []
    for name in GRAPHS:
        workload_results = {}
        for tool, runs in results.items():
            assert abs(runs[0][name]["edges"] / results["raydata"][0][name]["edges"] - 1) < 0.001
            how = " ({}, threads {})".format(*settings[tool][name]) if tool in settings else ""
            workload_results[tool + how] = [measured[name] for measured in runs]
        rows += harness.rows_of(f"Relations, {name}, M edges/s", workload_results, 2)
    return rows
