"""Samples of robot episodes a second: beside LeRobot's loader, and with and without the chain."""

import itertools
import json
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import raydata
from benchmarks import harness, lerobot_peer
from benchmarks.harness import CORES, Result, Rows, Session, fresh

EPISODES = 12
BATCH = 32
SIZE = (224, 224)
SECONDS = 8
DELTAS = {lerobot_peer.CAMERA: [-1 / 30, 0], "action": [step / 30 for step in range(50)]}
CORPUS = harness.WORK / "lerobot"
CACHES = ("none", "compact", "raw")
#: Every step of the chain. Its samples show the same frames as those without it.
CHAIN = {
    "rename": {
        "observation.state[13:] + observation.state[:13]": "state",
        "action[13:] + action[:13]": "action",
    },
    "rate": 30,
    "relative": {"action": {"to": "state", "except": [-1]}},
    "normalize": "quantile",
    "pad_to": {"state": 32, "action": 32},
}
#: For each cache, how many turns each side has, and their seconds.
CHAIN_TURNS = {"none": (2, 6.0), "raw": (8, 1.0)}


def _lerobot(function: Any, *args: Any) -> Any:
    python = harness.program("RAYDATA_LEROBOT", "a Python that has LeRobot")
    return fresh(function, *args, python=python)


def prepare(part: str = "loader") -> None:
    if not CORPUS.exists():
        _lerobot(lerobot_peer.convert, harness.public_data() / "robot/lerobot_g1", CORPUS, EPISODES)
    config = {"kind": "episodes", "path": CORPUS, "size": SIZE, "delta_timestamps": DELTAS}
    for cache in CACHES:
        harness.prepare_store(config | {"cache": cache}, f"episodes-{cache}")


def ours() -> Result:
    results = {}
    harness.start_ray()
    for cache in CACHES:
        with raydata.Loader(raydata.open(harness.store_path(f"episodes-{cache}")), BATCH) as loader:
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            counts = (len(batch["action"]) for batch in batches)
            results[cache] = {"rate": harness.steady_rate(counts, 12, SECONDS, 4)["rate"]}
    return results


def chain_rates(cache: str) -> Result:
    """Short turns in the order ABBA, so that a drift of the machine's speed favours neither."""
    harness.start_ray()
    plain = raydata.open(harness.store_path(f"episodes-{cache}"))
    stores = {"plain": plain, "chain": plain.with_options(**CHAIN)}
    turns, seconds = CHAIN_TURNS[cache]
    rates: dict[str, list[float]] = {name: [] for name in stores}
    for turn in range(turns):
        for name in sorted(stores, reverse=turn % 2 == 1):
            with raydata.Loader(stores[name], BATCH, seed=turn) as loader:
                batches = itertools.chain.from_iterable(itertools.repeat(loader))
                counts = (len(batch["action"]) for batch in batches)
                rates[name].append(harness.steady_rate(counts, 12, seconds, 4)["rate"])
    return {name: float(np.median(of_turns)) for name, of_turns in rates.items()}


def _run_chain(session: Session) -> Rows:
    contenders = {cache: partial(fresh, chain_rates, cache) for cache in CHAIN_TURNS}
    rows = []
    for cache, runs in session.alternate({**contenders}, {}).items():
        results = {
            "raydata": [{"rate": rates["chain"]} for rates in runs],
            "without the chain": [{"rate": rates["plain"]} for rates in runs],
        }
        rows += harness.rows_of(f"Episodes with the chain, cache {cache}, samples/s", results, 0)
    return rows


class BarePairs:
    """raydata's decode function alone, on random pairs of frames: nothing is sent anywhere."""

    def __init__(self) -> None:
        from raydata.media.probe import probe

        (self._path,) = map(str, CORPUS.glob(f"videos/{lerobot_peer.CAMERA}/*/*.mp4"))
        self._index = probe(self._path, None)
        self._firsts = np.random.default_rng(0).integers(
            len(self._index.frame_packets) - 1, size=100_000
        )

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, number: int) -> int:
        from raydata.media.decode import decode_clip

        frames = self._firsts[number] + np.arange(2)
        return len(decode_clip(self._path, self._index, frames, SIZE)[0])


def bare() -> Result:
    from torch.utils.data import DataLoader

    counts = map(len, DataLoader(BarePairs(), BATCH, num_workers=CORES))
    return {"rate": harness.steady_rate(counts, 2 * CORES, SECONDS, CORES)["rate"]}


def plan(steps: int) -> Result:
    """To the last batch of one of 64 ranks, in a store whose catalog repeats a few episodes."""
    import torch  # noqa: F401

    data = raydata.open(harness.store_path("episodes-none"))
    catalog = data.shards.table(data.content["catalogs"]["train"])
    rows = catalog.take(np.arange(steps * len(catalog) // data.splits["train"] + 1) % len(catalog))
    content = data.content | {"catalogs": {"train": data.shards.put_table(rows)}}
    splits = {"train": int(rows["steps"].to_numpy().sum())}
    manifest = Path(data.uri, "manifest.json")
    original = manifest.read_bytes()
    manifest.write_text(json.dumps(data.manifest | {"content": content, "splits": splits}))
    try:
        start = time.perf_counter()
        with raydata.Loader(
            raydata.open(data.uri), 512, rank=0, world_size=64, num_actors=0
        ) as batches:
            batches.seek(0, len(batches) - 1)
            next(iter(batches))
            seconds = time.perf_counter() - start
    finally:
        manifest.write_bytes(original)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return {"steps": splits["train"], "episodes": len(rows), "seconds": seconds, "peak_mb": peak}


def run(session: Session, part: str = "loader") -> Rows:
    if part == "chain":
        return _run_chain(session)
    print(fresh(plan, 30_000_000))
    peer = partial(_lerobot, lerobot_peer.rate, CORPUS, DELTAS, BATCH)
    how = ""
    contenders: harness.Contenders = {"raydata": partial(fresh, ours)}
    if session.peers:
        candidates = [["torchcodec", CORES], ["torchcodec", CORES + 1], ["pyav", CORES]]
        best = session.best(
            "LeRobot, backend and workers",
            candidates,
            lambda all: [peer(*c, 4)["rate"] for c in all],
        )
        how = "LeRobot ({}, workers {})".format(*best)
        contenders[how] = partial(peer, *best, SECONDS)
        contenders["bare decode"] = partial(fresh, bare)
    results = session.alternate(contenders, {})
    rows = []
    for cache in CACHES:
        cache_results = results | {"raydata": [measured[cache] for measured in results["raydata"]]}
        if cache != "none":
            cache_results.pop("bare decode", None)
        rows += harness.rows_of(f"Episodes, cache {cache}, samples/s", cache_results, 0)
    return rows
