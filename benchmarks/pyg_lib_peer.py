"""PyG's NeighborLoader with pyg-lib. This runs in pyg-lib's environment, which has no raydata."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch  # isort: skip  # first, so that its C++ library is loaded and not the system's
import numpy as np

from benchmarks import harness
from benchmarks.harness import CORES, Result

BATCH = 1024
WARM_UP = 6
SECONDS = 6
#: Each node of the typed graph has two relations, and so about as many neighbours in all.
FANOUTS = dict.fromkeys(("tenth", "full", "temporal"), (15, 10, 5)) | {"typed": (8, 5, 3)}
#: Worker processes, and whether they also gather the features.
RECIPES = [[0, False], *([n, gathers] for n in range(1, CORES + 2) for gathers in (True, False))]


def graph(name: str) -> Any:
    """The typed and the temporal graph are the smaller one, with types by parity or with times."""
    from torch_geometric.data import Data, HeteroData

    folder = harness.WORK / f"graph-{'full' if name == 'full' else 'tenth'}"
    x, edges = (torch.from_numpy(np.load(folder / f"{file}.npy")) for file in ("x", "edges"))
    if name == "temporal":
        times = torch.from_numpy(np.random.default_rng(0).permutation(len(x)))
        return Data(x=x, edge_index=edges, time=times)
    if name != "typed":
        return Data(x=x, edge_index=edges)
    data = HeteroData()
    types = ("even", "odd")
    for parity, type_name in enumerate(types):
        data[type_name].x = x[parity::2].contiguous()
    for source, target in itertools.product(range(2), repeat=2):
        type_edges = edges[:, (edges[0] % 2 == source) & (edges[1] % 2 == target)] // 2
        data[types[source], f"to{source}{target}", types[target]].edge_index = type_edges
    return data


def _in_threads(loader: Any, seeds: int) -> Iterator[Any]:
    """The loader's own steps on threads, which spares the copy out of a worker process."""

    def load() -> Any:
        return loader.filter_fn(loader.collate_fn(torch.randint(seeds, (BATCH,))))

    with ThreadPoolExecutor(CORES) as threads:
        running = deque(threads.submit(load) for _ in range(CORES))
        while True:
            running.append(threads.submit(load))
            yield running.popleft().result()


def rates(name: str, recipes: list[Any], seconds: float = SECONDS) -> list[Result]:
    from torch_geometric import typing
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.sampler import NeighborSampler

    assert typing.WITH_PYG_LIB
    start = time.perf_counter()
    data = graph(name)
    results = []
    options = {"time_attr": "time"} if name == "temporal" else {}
    sampler = NeighborSampler(data, list(FANOUTS[name]), share_memory=True, **options)
    ready = time.perf_counter() - start
    seeds = len(data.node_stores[0].x)
    for recipe in recipes:
        workers, gathers = (0, False) if recipe == "threads" else recipe
        torch.set_num_threads(CORES if recipe == [0, False] else 1)
        loader = NeighborLoader(
            data,
            list(FANOUTS[name]),
            input_nodes="even" if name == "typed" else None,
            neighbor_sampler=sampler,
            batch_size=BATCH,
            shuffle=True,
            drop_last=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            filter_per_worker=gathers,
            **options,
        )
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        result = measure(_in_threads(loader, seeds) if recipe == "threads" else batches, seconds)
        results.append(result | {"first": ready + result["first"]})
    return results


def measure(batches: Iterator[Any], seconds: float = SECONDS) -> Result:
    """Batches a second, and their mean sizes, which show that the contenders do the same work."""
    sizes = []

    def count(batch: Any) -> int:
        sizes.append([sum(len(store.x) for store in batch.node_stores), batch.num_edges])
        return 1

    result = harness.steady_rate(map(count, batches), WARM_UP, seconds, multiple=6)
    return result | dict(zip(("nodes", "edges"), np.mean(sizes, axis=0).tolist(), strict=True))
