"""What a torch trial costs besides training, with workers that stay and with new ones."""

import itertools
import shutil
import time
from typing import Any

from benchmarks import harness

#: Keys of the sweep.
SETUPS: dict[str, dict[str, Any]] = {
    "1 worker": {"num_workers": 1},
    "2 workers": {"num_workers": 2},
    "2 workers, `reuse_workers: false`": {"num_workers": 2, "reuse_workers": False},
}


def overheads(options: dict[str, Any]) -> list[float]:
    """The time to the first trial's end, and then from each trial's end to the next one's.

    Each is less the trial's own training. The first counts from before raydata is imported, as its
    workers start while the sweep does other things.
    """
    start = time.time()
    import raydata
    from raydata.cli.demo.data import write_files

    shutil.rmtree(folder := harness.store_path("trial-overhead"), ignore_errors=True)
    mlp = {"model_class": "raydata.models:MLP", "search_grid": {"lr": {"loguniform": [1e-3, 1e-1]}}}
    config = {
        "name": "overhead",
        "data": {"kind": "table", **write_files(str(folder))["table"]},
        "model_search_space": {"mlp": mlp},
        "num_trials": 6 if options.get("reuse_workers", True) else 3,
        "max_concurrent_trials": 1,
        "scheduler": "none",
        "epochs": 2,
    }
    report = raydata.sweep(config | options, folder / "out", progress=False)
    ends = sorted(
        ((folder / f"out/trials/{trial['id']}/progress.json").stat().st_mtime, trial["seconds"])
        for trial in report["trials"]
    )
    pairs = itertools.pairwise([(start, {}), *ends])
    return [now - then - seconds["training"] for (then, _), (now, seconds) in pairs]


def run(_: harness.Session) -> harness.Rows:
    rows = []
    for name, setup in SETUPS.items():
        first, *later = harness.fresh(overheads, setup)
        rows.append(
            [name, f"{first:.1f}", harness.spread([{"s": seconds} for seconds in later], "s")]
        )
    header = [
        "A trial has",
        "From the sweep's start to the first one's end, s",
        "Each later one, s",
    ]
    harness.print_table(header, rows)
    return []
