"""Torch trials on Ray Train workers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from helpers import wait_for
from sweep_cases import cpus_held, family, sweep, tree, write_rows

import raydata
from raydata.sweeps.train import trials

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
TUNE = Path(__file__).parents[2] / "tune"


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.csv", 500) | {"normalize": "standard"}


def probe(**grid):
    return {"probe": family("sweep_models", "Probe", lr=0.03, **grid)}


def test_a_kill_or_a_stop_changes_no_weight_and_metrics_are_exact_across_ranks(
    rows, tmp_path, monkeypatch
):
    """The run that is killed goes through Train's public API alone, as on a later Ray."""
    options = {"num_workers": 2, "epochs": 3, "global_batch_size": 32, "checkpoint_every_steps": 4}
    options |= {"lr_schedule": "cosine", "warmup_steps": 8, "gradient_accumulation_steps": 2}
    options |= {"precision": "fp16", "max_grad_norm": 1, "class_weights": {"yes": 2}}
    options |= {"transform": "sweep_models:noisy", "num_actors": 0}
    states, steps = [], []
    for fault in (None, "kill", "stop"):
        out, marker = tmp_path / f"out-{fault}", tmp_path / f"steps-{fault}"
        with monkeypatch.context() as patch:
            if fault == "kill":
                patch.setattr(trials, "SHORTCUT_VERSIONS", ())
            report = sweep(rows, out, probe(fault=fault, marker=str(marker)), **options)
        (checkpoint,) = out.glob("trials/*/checkpoint.pt")
        states.append(torch.load(checkpoint, weights_only=True))
        steps.append(marker.stat().st_size)
        # Measured by two ranks in training, and by one process afterwards.
        in_training = report["trials"][0]["history"][report["best"]["epoch"] - 1]["val"]
        assert report["metrics"]["val"] == pytest.approx(in_training, rel=1e-6)
    assert 13 % (steps[0] // 3), "the checkpoint should lie within an epoch"
    assert steps[1] == steps[0] + 1  # killed in batch 14, and resumed after batch 13
    assert steps[2] == steps[0]  # stopped as by ASHA, and then finished as the winner
    for state in states[1:]:
        torch.testing.assert_close(states[0]["model"], state["model"], rtol=0, atol=0)
        assert all(states[0][key] == state[key] for key in ("history", "curve", "scaler"))
    assert states[0]["loader"]["epoch"] == 3


@pytest.mark.oldest_ray
def test_a_trial_waits_for_room_and_outlives_a_killed_worker(rows, tmp_path):
    out, marker = tmp_path / "out", tmp_path / "steps"
    space = probe(fault="kill", marker=str(marker))
    options = {"num_workers": 1, "epochs": 2, "global_batch_size": 32, "checkpoint_every_steps": 4}

    def waiting():
        return any("no room" in path.read_text() for path in out.glob("trials/*/progress.json"))

    with ThreadPoolExecutor(1) as thread:
        with cpus_held(1.5):
            running = thread.submit(sweep, rows, out, space, **options)
            wait_for(lambda: running.done() or waiting(), 120)
            assert not marker.exists()
        report = running.result()
    (trial,) = report["trials"]
    assert (trial["status"], trial["error"], report["promoted"]) == ("done", None, True)
    assert marker.stat().st_size == 2 * (report["splits"]["train"] // 32) + 2


def test_a_trial_whose_own_actor_dies_gets_its_workers_room_back(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDATA_WAIT_SECONDS", "60")
    marker = tmp_path / "steps"
    options = {"num_workers": 1, "cpus_per_worker": 2, "epochs": 2, "global_batch_size": 32}
    with ThreadPoolExecutor(1) as thread:
        space = probe(marker=str(marker), pause=0.2)
        running = thread.submit(sweep, rows, tmp_path / "out", space, **options)
        wait_for(lambda: running.done() or marker.exists(), 120)
        ours = psutil.Process().children(recursive=True)
        (actor,) = (one for one in ours if one.name().startswith("ray::Resource"))
        actor.kill()
        (trial,) = running.result()["trials"]
    assert (trial["status"], trial["error"], len(trial["history"])) == ("done", None, 2)


def test_a_trial_that_gets_no_workers_ends_with_the_time_budget(rows, tmp_path):
    message = r"No trial succeeded.* it needs .* CPUs, and the cluster had no room in time"
    with cpus_held(1.5), pytest.raises(raydata.RunError, match=message):
        sweep(rows, tmp_path / "out", probe(), num_workers=1, time_budget_seconds=15)


def test_faulty_trials_are_reported_and_families_of_both_flavours_compete(rows, tmp_path):
    space = probe(fault=["nan", "raise", "build"]) | {"tree": tree(max_depth=1)}
    report = sweep(rows, tmp_path / "out", space, search="grid", num_workers=2, epochs=2)
    assert (report["best"]["family"], report["promoted"]) == ("tree", True)
    errors = {t["params"]["fault"]: t["error"] for t in report["trials"] if t["status"] == "failed"}
    assert "loss was nan at step 2 of epoch 1" in errors["nan"]
    assert "only on one rank" in errors["raise"]
    assert "cannot be built" in errors["build"]


def test_asha_stops_a_poor_trial_and_the_next_gets_its_cpus(rows, tmp_path):
    space = probe(blind=[False, True], pause=0.03) | {"tree": tree(max_depth=1)}
    space["last"] = family("raydata.models", "MLP", lr=0.03)
    report = sweep(
        rows, tmp_path / "out", space, search="grid", num_workers=2, epochs=30, grace_epochs=2
    )
    blind = next(trial for trial in report["trials"] if trial["params"].get("blind"))
    assert blind["status"] == "stopped"
    assert 2 <= len(blind["history"]) < 30
    assert report["trials"][0]["status"] == "done"
    assert report["metrics"]["test"]["accuracy"] > 0.85


def test_a_users_model_brings_its_loss_and_metrics_and_outlives_its_file(rows, tmp_path):
    shutil.copytree(TUNE, tmp_path / "tune")
    given = [f"data.path={rows['path']}", "drop_columns=key", "num_trials=1", "num_workers=0"]
    report = raydata.sweep(tmp_path / "tune/own_model.yaml", tmp_path / "out", overrides=given)
    assert report["gates"][0]["value"] == report["metrics"]["test"]["confidence"] > 0.6
    shutil.rmtree(tmp_path / "tune")
    saved = raydata.load_model("smoothed@staging", tmp_path / "out")
    raydata.predict(saved, rows["path"], tmp_path / "p.parquet")
    here = saved.predict(rows["path"])
    from pyarrow import parquet

    assert parquet.read_table(tmp_path / "p.parquet").to_pydict() == here.to_pydict()
    assert here["key"][7].as_py() == "0007"
