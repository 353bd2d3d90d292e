"""What one of 8 ranks fetches of a graph in S3, by `locality`; and the accuracy on Cora."""

import contextlib
import itertools
import os
import socket
import subprocess
import time
from collections.abc import Iterator

import numpy as np
import psutil

import raydata
from benchmarks import graphs, harness
from benchmarks.harness import Result, Rows, Session, fresh

RANKS = 8
BATCH = 1024
BATCHES = 50
FANOUTS = [10, 10]
SMALL_CACHE = 100e6
NODES = 245_000
FEATURES = 400
NEAREST = 10
GRAPHS = ("spatial", "communities")
LOCALITIES = ("none", "parts")


def _edges(name: str) -> np.ndarray:
    """A graph with a small cut, as roads and meshes have, or one with random edges across it."""
    if name == "communities":
        graphs.prepare("tenth")
        return np.load(graphs.files("tenth") / "edges.npy")
    from scipy.spatial import KDTree

    points = np.random.default_rng(0).random((NODES, 2))
    nearest = KDTree(points).query(points, NEAREST + 1)[1][:, 1:]
    return np.stack([nearest.reshape(-1), np.arange(NODES).repeat(NEAREST)])


def prepare() -> None:
    nodes = {"features": np.random.default_rng(0).random((NODES, FEATURES), np.float32)}
    for name, locality in itertools.product(GRAPHS, LOCALITIES):
        config = {"kind": "graph", "edges": _edges(name), "nodes": nodes, "num_parts": RANKS}
        options = {"locality": locality, "num_neighbors": FANOUTS}
        harness.prepare_store(config | options, f"locality-{name}-{locality}")


@contextlib.contextmanager
def _s3() -> Iterator[str]:
    """The stores as buckets on loopback. Gives what follows a bucket's name in a URI."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    rclone = harness.program("RAYDATA_BENCH_RCLONE", "the program rclone")
    command = [rclone, "serve", "s3", str(harness.stores_of(harness.ROOT)), "--addr", address]
    options = ["--etag-hash", "", "--read-only", "--config", os.devnull, "--quiet"]
    with subprocess.Popen([*command, *options]) as server:
        try:
            time.sleep(2)
            yield f"?endpoint_override={address}&scheme=http&region=us-east-1"
        finally:
            server.terminate()


def _loopback_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_recv)


def fetched(uri: str, cache_bytes: float, batches: int) -> Result:
    """From an empty cache. The steady figures are those of the second half of the batches."""
    import torch_geometric  # noqa: F401

    os.environ.update(AWS_ACCESS_KEY_ID="any", AWS_SECRET_ACCESS_KEY="any")
    with harness.scratch_folder() as cache:
        os.environ.update(RAYDATA_CACHE_DIR=str(cache), RAYDATA_CACHE_BYTES=str(cache_bytes))
        marks = [(time.perf_counter(), _loopback_bytes())]
        data = raydata.open(uri)
        with raydata.Loader(data, BATCH, rank=0, world_size=RANKS) as loader:
            for _ in itertools.islice(loader, batches):
                marks.append((time.perf_counter(), _loopback_bytes()))
    seconds, size = np.subtract(marks[-1], marks[batches // 2]) / (batches - batches // 2)
    return {
        "mb": (marks[-1][1] - marks[0][1]) / 1e6,
        "seconds": marks[-1][0] - marks[0][0],
        "steady_mb": size / 1e6,
        "rate": 1 / seconds,
        "seeds": loader.stats["local_seed_share"],
        "nodes": loader.stats["local_node_share"],
        "cut": data.report["partition"]["cut_fraction"],
    }


def cora(locality: str, seeds: int) -> Result:
    """The test accuracy of GraphSAGE after 30 epochs, in batches of 32 from 8 parts."""
    import torch

    from raydata.models import GraphSAGE

    config = {"kind": "graph", "dataset": "Cora", "root_dir": harness.public_data() / "graph/cora"}
    data = harness.prepare_store(config | {"num_parts": RANKS, "locality": locality}, "cora")
    (test,) = raydata.Loader(data.with_options(num_neighbors=[-1, -1]), 1000, split="test")
    accuracies = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model = GraphSAGE(data, aggregator="gcn", normalize=True)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
        with raydata.Loader(data, 32, seed=seed) as loader:
            for batch in itertools.chain.from_iterable(itertools.repeat(loader, 30)):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch), batch.y[:32]).backward()
                optimizer.step()
        accuracies.append(float((model.eval()(test).argmax(1) == test.y[:1000]).float().mean()))
    return {"mean": float(np.mean(accuracies)), "deviation": float(np.std(accuracies))}


def run(session: Session) -> Rows:
    columns = {"cut": 3, "seeds": 2, "nodes": 2, "mb": 0, "seconds": 1, "steady_mb": 1, "rate": 1}
    table = []
    with _s3() as options:
        for name, cache, locality in itertools.product(GRAPHS, (10e9, SMALL_CACHE), LOCALITIES):
            result = fresh(fetched, f"s3://locality-{name}-{locality}{options}", cache, BATCHES)
            figures = [harness.spread([result], *column) for column in columns.items()]
            table.append([name, f"{cache / 1e6:,.0f}", locality, *figures])
    header = ["Graph", "Cache, MB", "`locality`", "Cut", "Own seeds", "Own nodes", "MB", "Seconds"]
    harness.print_table([*header, "Then MB a batch", "Batches/s"], table)
    scores = {locality: fresh(cora, locality, 20) for locality in LOCALITIES}
    rows = [
        [name, f"{score['mean']:.3f}", f"{score['deviation']:.3f}"]
        for name, score in scores.items()
    ]
    harness.print_table(["`locality`", "Accuracy on Cora", "Deviation"], rows)
    return []
