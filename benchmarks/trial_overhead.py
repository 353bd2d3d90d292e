"""What a torch trial costs besides training, with workers that stay and with new ones."""

import itertools
import shutil
from typing import Any

from benchmarks import harness

#: Keys of the sweep.
SETUPS: dict[str, dict[str, Any]] = {
    "1 worker": {"num_workers": 1},
    "2 workers": {"num_workers": 2},
    "2 workers, `reuse_workers: false`": {"num_workers": 2, "reuse_workers": False},
}


def overheads(options: dict[str, Any]) -> list[float]:
    """For each trial, the time since the last one ended, less its own training."""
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
    later = [
        now - then - seconds["training"] for (then, _), (now, seconds) in itertools.pairwise(ends)
    ]
    return [ends[0][1]["overhead"], *later]


def run(_: harness.Session) -> harness.Rows:
    rows = []
    for name, setup in SETUPS.items():
        first, *later = harness.fresh(overheads, setup)
        rows.append(
            [name, f"{first:.1f}", harness.spread([{"s": seconds} for seconds in later], "s")]
        )
    harness.print_table(["A trial has", "The first, s", "Each later one, s"], rows)
    return []
