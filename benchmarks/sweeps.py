"""The ready sweeps on public data: what they reach."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

#: The sweep, its data's key and path, and the metric.
SWEEPS = {
    "Cora": ("graph", "root_dir", "graph/cora", "accuracy"),
    "UMLS": ("relations", "triples", "graph/UMLS", "auroc"),
    "Beauty": ("sequences", "data_folder", "interactions/s3rec/Beauty.txt", "recall@10"),
}


def run(_: harness.Session) -> harness.Rows:
    rows = []
    for name in SWEEPS:
        file, key, path, metric = SWEEPS[name]
        out = harness.WORK / f"sweep-{name}"
        shutil.rmtree(out, ignore_errors=True)
        config = Path(__file__).parent.parent / f"tune/{file}.yaml"
        data = f"data.{key}={harness.public_data() / path}"
        subprocess.run(
            [sys.executable, "-m", "raydata", "sweep", config, data, "--out", out], check=True
        )
        report = json.loads((out / "report.json").read_text())
        seconds = [trial["seconds"] for trial in report["trials"]]
        waiting, training = (
            sum(times[key] for times in seconds) for key in ("waiting", "training")
        )
        rows.append(
            [
                name,
                f"{metric} {report['metrics']['test'][metric]:.4f}",
                str(len(seconds)),
                f"{report['seconds']['total']:.0f}",
                f"{waiting / training:.0%}",
            ]
        )
    header = ["Data", "Test", "Trials", "Seconds", "Waiting for data"]
    harness.print_table(header, rows)
    return []
