"""Runs each measurement in a fresh process, alternates the contenders, and prints tables."""

import contextlib
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("RAYDATA_BENCH_DIR", ROOT / "benchmarks/work")).resolve()
CORES = os.cpu_count() or 1
HEADER = ["Workload", "Tool", "Rate", "raydata is", "Start-up, s"]

# `benchmarks` comes from this tree, and `raydata` from the one on PYTHONPATH, in workers too.
_PROGRAM = """
import json, pkgutil, sys
sys.path.insert(0, sys.argv[1])
import benchmarks
del sys.path[0]
print("\\nRESULT", json.dumps(pkgutil.resolve_name(sys.argv[2])(*json.loads(sys.argv[3]))))
"""

Result = dict[str, Any]
Contenders = dict[str, Callable[[], Result]]
Rows = list[list[str]]


def public_data() -> Path:
    if not (folder := os.environ.get("RAYDATA_TEST_DATA")):
        sys.exit("Set RAYDATA_TEST_DATA to the folder of public files; see docs/benchmarks.md.")
    return Path(folder).resolve()


def program(variable: str, what: str) -> str:
    """A peer's program, which has an environment of its own."""
    if not (path := os.environ.get(variable)):
        sys.exit(f"Set {variable} to {what}; `make bench` does.")
    return path


def stores_of(tree: Path) -> Path:
    """Corpora are shared, and each source tree has its own stores of them."""
    name = "stores" if tree == ROOT else f"stores-{hashlib.sha256(bytes(tree)).hexdigest()[:8]}"
    (WORK / name).mkdir(parents=True, exist_ok=True)
    return WORK / name


def store_path(name: str) -> Path:
    """In a process that `fresh` started: where its tree keeps this store."""
    return Path(os.environ["RAYDATA_BENCH_STORES"]) / name


def fresh(
    function: Callable[..., Any], *args: Any, python: str = sys.executable, tree: Path = ROOT
) -> Any:
    """`function(*args)` in a new process, with the raydata of `tree`."""
    name = f"{function.__module__}:{function.__name__}"
    command = [python, "-P", "-c", _PROGRAM, str(ROOT), name, json.dumps(args, default=str)]
    # Peers may lie on this process's path, which suits no other Python.
    inherited = os.environ.get("PYTHONPATH") if python == sys.executable else None
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tree), inherited])),
        "RAYDATA_BENCH_DIR": str(WORK),
        "RAYDATA_BENCH_STORES": str(stores_of(tree)),
    }
    # Ray puts the working folder first on its workers' path.
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tree)
    if done.returncode:
        raise RuntimeError(f"{name} exited {done.returncode}:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.rpartition("\nRESULT")[2].splitlines()[0])
    print(f"  {tree.name}: {name}{args}: {result}", file=sys.stderr, flush=True)
    return result


@dataclass(frozen=True)
class Session:
    repeats: int
    #: The source trees of raydata to time, by their rows' names.
    trees: dict[str, Path]
    peers: bool
    search_again: bool

    def best(self, name: str, candidates: Sequence[Any], trial: Callable[..., Any]) -> Any:
        """The candidate with the highest rate, of those that `trial(candidates)` returns.

        It is searched for once, and remembered beside the corpora.
        """
        path = WORK / "settings.json"
        key = f"{name}, {CORES} cores"
        known = json.loads(path.read_text()) if path.exists() else {}
        if self.search_again or known.get(key, {}).get("candidates") != list(candidates):
            known[key] = {"candidates": list(candidates), "rates": trial(candidates)}
            path.write_text(json.dumps(known, indent=1))
        rates = known[key]["rates"]
        return candidates[rates.index(max(rates))]

    def ours(self, function: Callable[..., Result], *args: Any) -> Contenders:
        return {name: partial(fresh, function, *args, tree=t) for name, t in self.trees.items()}

    def alternate(self, contenders: Contenders, once: Contenders) -> dict[str, list[Result]]:
        """The contenders in turn, `repeats` times. Those in `once` decide no claim."""
        results: dict[str, list[Result]] = {name: [] for name in contenders | once}
        for repeat in range(self.repeats):
            for name, run in (contenders | once if repeat == 0 else contenders).items():
                results[name].append(run())
        return results


def median(runs: list[Result], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def spread(runs: list[Result], key: str, digits: int = 1) -> str:
    values = [run[key] for run in runs]
    text = f"{statistics.median(values):,.{digits}f}"
    if len(values) == 1:
        return text
    return f"{text} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def rows_of(workload: str, results: dict[str, list[Result]], digits: int = 1) -> Rows:
    """Table rows of rate, ratio and start-up."""
    ours = median(results["raydata"], "rate")
    return [
        [
            workload,
            name,
            spread(runs, "rate", digits),
            f"{ours / median(runs, 'rate'):.2f}x",
            f"{median(runs, 'first'):.1f}" if "first" in runs[0] else "",
        ]
        for name, runs in results.items()
    ]


def print_table(header: list[str], rows: Rows) -> None:
    if not rows:
        return
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def steady_rate(counts: Iterator[int], warm_up: int, seconds: float, multiple: int = 1) -> Result:
    """Items a second after `warm_up` batches. Stops on a multiple, as workers deliver in turn."""
    start = time.perf_counter()
    next(counts)
    first = time.perf_counter() - start
    for _ in range(warm_up - 1):
        next(counts)
    start = time.perf_counter()
    items = 0
    for batches, count in enumerate(counts, 1):
        items += count
        if batches % multiple == 0 and time.perf_counter() - start >= seconds:
            break
    return {"rate": items / (time.perf_counter() - start), "first": first}


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


def memory_now() -> float:
    """Proportional set size of this process and its descendants, in MB."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total / 1e6


class PeakMemory:
    """Samples `memory_now` in a thread. `net` is the peak above the level at the start."""

    def __init__(self, interval_seconds: float = 0.25) -> None:
        self._interval_seconds = interval_seconds

    def __enter__(self) -> "PeakMemory":
        self.idle = self.peak = memory_now()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self) -> None:
        while not self._done.wait(self._interval_seconds):
            self.peak = max(self.peak, memory_now())

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.net = self.peak - self.idle


def start_ray() -> float:
    """Start Ray, let its own processes settle, and return the seconds that the start took.

    On a Ray that the program has started, actors do all the work, so a rate is theirs alone.
    """
    start = time.perf_counter()
    import ray

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init("local", include_dashboard=False, log_to_driver=False)
    seconds = time.perf_counter() - start
    time.sleep(2)
    return seconds


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        yield Path(folder)


def prepare_store(config: dict[str, Any], name: str) -> Any:
    import raydata

    return raydata.ingest(config, store_path(name), num_actors=0, prune=True, progress=False)


def small_video_store(name: str) -> Any:
    """A new store of a few small videos, to which the rows of a simulated catalog can lead."""
    from raydata.cli.demo.data import write_videos

    folder = WORK / f"{name}-videos"
    write_videos(str(folder), per_class=1)
    shutil.rmtree(store_path(name), ignore_errors=True)
    config = {"kind": "video", "index_paths": folder, "size": [32, 32], "clip_len": 1}
    return prepare_store(config, name)


def timed_ingest(config: dict[str, Any], out: Path) -> Result:
    """A whole ingest into a new store: its seconds, and its peak memory above an idle Ray."""
    import raydata

    shutil.rmtree(out, ignore_errors=True)
    start_ray()
    with PeakMemory() as memory:
        report = raydata.ingest(config, out, progress=False).report
    return {"seconds": report["seconds"]["total"], "net_mb": memory.net, "rows": report["rows"]}
