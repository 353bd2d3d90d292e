"""Runs each measurement in a fresh process, alternates the contenders, and prints tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

WORK = Path(os.environ.get("RAYDATA_BENCH_DIR", Path(__file__).parent / "work"))
ROUNDS = int(os.environ.get("RAYDATA_BENCH_ROUNDS", "3"))

Result = dict[str, Any]


def public_data() -> Path:
    if not (folder := os.environ.get("RAYDATA_TEST_DATA")):
        sys.exit("Set RAYDATA_TEST_DATA to the folder of public files; see docs/benchmarks.md.")
    return Path(folder).resolve()


def fresh(function: Callable[..., Result], *args: Any, python: str = sys.executable) -> Result:
    """`function(*args)` in a new process."""
    module = Path(function.__code__.co_filename).stem
    program = (
        f"import json, sys; from benchmarks.{module} import {function.__name__} as run; "
        "print('\\nRESULT', json.dumps(run(*json.loads(sys.argv[1]))))"
    )
    command = [python, "-c", program, json.dumps(args, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    if done.returncode:
        raise RuntimeError(f"{function.__name__} exited {done.returncode}:\n{done.stderr[-3000:]}")
    result: Result = json.loads(done.stdout.rpartition("\nRESULT")[2].splitlines()[0])
    print(f"  {function.__name__}{args}: {result}", file=sys.stderr, flush=True)
    return result


def alternate(
    contenders: dict[str, Callable[[], Result]], rounds: int = ROUNDS
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
    return results


def median(runs: list[Result], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def spread(runs: list[Result], key: str, digits: int = 1) -> str:
    values = [run[key] for run in runs]
    text = f"{statistics.median(values):,.{digits}f}"
    return text + f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" * (len(values) > 1)


def compare(
    workload: str, contenders: dict[str, Callable[[], Result]], digits: int = 1
) -> list[list[str]]:
    return rows_of(workload, alternate(contenders), digits)


def rows_of(workload: str, results: dict[str, list[Result]], digits: int = 1) -> list[list[str]]:
    """Table rows of rate, ratio and start-up. The first contender is raydata."""
    ours = median(next(iter(results.values())), "rate")
    return [
        [
            workload,
            name,
            spread(runs, "rate", digits),
            f"{ours / median(runs, 'rate'):.2f}x",
            f"{median(runs, 'first'):.1f}",
        ]
        for name, runs in results.items()
    ]


def print_table(header: list[str], rows: list[list[str]]) -> None:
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
    start, items = time.perf_counter(), 0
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
    """Start Ray, let its own processes settle, and return the seconds that the start took."""
    from raydata.core.cluster.runtime import ensure_ray

    start = time.perf_counter()
    ensure_ray()
    seconds = time.perf_counter() - start
    time.sleep(2)
    return seconds


def timed_ingest(config: dict[str, Any], out: Path) -> Result:
    """A whole ingest into a new store: its seconds, and its peak memory above an idle Ray."""
    import raydata

    shutil.rmtree(out, ignore_errors=True)
    start_ray()
    with PeakMemory() as memory:
        report = raydata.ingest(config, out, progress=False).report
    return {"seconds": report["seconds"]["total"], "net_mb": memory.net, "rows": report["rows"]}
