"""`num_workers: 0`: trials in the calling process."""

import json
import subprocess
import sys
from bdb import BdbQuit

import pytest
import torch
from sweep_cases import family, sweep, tree, write_rows
from sweep_models import Plain

PROGRAM = """
import json, sys, ray, raydata
report = raydata.sweep(json.loads(sys.argv[1]), "out", progress=False)
assert report["promoted"] and not ray.is_initialized()
"""


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.csv") | {"normalize": "standard"}


@pytest.mark.slow
def test_it_starts_no_ray_and_gives_the_weights_of_one_worker(rows, cluster, tmp_path):
    space = {"probe": family("sweep_models", "Probe", lr=0.03), "tree": tree(max_depth=1)}
    options = {"epochs": 2, "lr_schedule": "cosine", "transform": "sweep_models:noisy"}
    config = {"name": "m", "data": rows, "model_search_space": space, "num_workers": 0, **options}
    subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(config)], cwd=tmp_path, check=True)
    on_ray = sweep(rows, tmp_path / "ray", space, num_workers=1, num_actors=0, **options)
    here = json.loads((tmp_path / "out/report.json").read_text())
    assert here["metrics"] == on_ray["metrics"]
    ours, theirs = (
        torch.load(next(tmp_path.glob(f"{name}/trials/*/checkpoint.pt"))) for name in ("out", "ray")
    )
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    assert ours["history"] == theirs["history"]


def test_a_breakpoint_is_reached_and_leaving_it_ends_the_sweep(rows, tmp_path, monkeypatch):
    class Debugged(Plain):
        def forward(self, batch):
            breakpoint()

    def leave():
        raise BdbQuit

    monkeypatch.setattr(sys, "breakpointhook", leave)
    with pytest.raises(BdbQuit):
        sweep(rows, tmp_path / "out", {"m": {"model_class": Debugged}})
    assert not torch.distributed.is_initialized()


def test_asha_stops_a_poor_trial_a_fault_ends_one_and_torch_is_left_as_it_was(rows, tmp_path):
    space = {
        "probe": family("sweep_models", "Probe", lr=0.03, blind=[False, True]),
        "faulty": family("sweep_models", "BadOptimizer"),
    }
    before = torch.get_num_threads(), torch.get_rng_state().tolist(), sys.excepthook
    report = sweep(rows, tmp_path / "out", space, search="grid", epochs=8)
    assert [(trial["status"], len(trial["history"])) for trial in report["trials"]] == [
        ("done", 8),
        ("stopped", 2),
        ("failed", 0),
    ]
    assert "ZeroDivisionError" in report["trials"][2]["error"]
    assert (torch.get_num_threads(), torch.get_rng_state().tolist(), sys.excepthook) == before
