"""`num_workers: 0`: trials in the calling process."""

import shutil
import sys
from bdb import BdbQuit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sweep_models
import torch
from helpers import ingest, wait_for
from mlflow import MlflowClient
from pyarrow import parquet
from sweep_cases import family, sweep, tree, write_rows
from sweep_models import Plain

import raydata
from raydata.core.config.base import read_config
from raydata.kinds.registry import objective_type
from raydata.sweeps import reporting
from raydata.sweeps.loading import LoopLoader
from raydata.sweeps.registry.client import Registry

TUNE = Path(__file__).parents[2] / "tune"
BATCH = 26


def plain(**grid):
    return family("sweep_models", "Plain", lr=0.3, **grid)


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.csv") | {"normalize": "standard"}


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


@pytest.fixture
def three_threads():
    """The suite runs on one, which is also what a trial would leave behind."""
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("three_threads")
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


def test_an_estimator_wins_where_every_torch_trial_fails(rows, tmp_path):
    faulty = family("sweep_models", "Probe", fault=["nan", "raise", "build"])
    space = {"probe": faulty, "tree": tree(max_depth=1)}
    report = sweep(rows, tmp_path / "out", space, search="grid", epochs=2)
    assert (report["best"]["family"], report["promoted"]) == ("tree", True)
    assert [trial["status"] for trial in report["trials"]] == ["done"] + ["failed"] * 3


@pytest.mark.slow
def test_a_users_model_brings_its_loss_and_metrics_and_outlives_its_file(rows, cluster, tmp_path):
    shutil.copytree(TUNE, tmp_path / "tune")
    overrides = [f"data.path={rows['path']}", "drop_columns=key", "num_trials=1", "num_workers=0"]
    report = raydata.sweep(tmp_path / "tune/own_model.yaml", tmp_path / "out", overrides=overrides)
    assert report["gates"][0]["value"] == report["metrics"]["test"]["confidence"] > 0.6
    shutil.rmtree(tmp_path / "tune")
    saved = raydata.load_model("smoothed@staging", tmp_path / "out")
    raydata.predict(saved, rows["path"], tmp_path / "p.parquet")
    here = saved.predict(rows["path"])
    assert parquet.read_table(tmp_path / "p.parquet").to_pydict() == here.to_pydict()
    assert here["key"][7].as_py() == "0007"


@pytest.mark.slow
def test_a_running_trial_shows_its_steps_and_a_warm_start_goes_on_from_it(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(reporting, "LINE_INTERVAL_SECONDS", 1)
    rows = write_rows(tmp_path / "rows.csv", 500)
    gate = tmp_path / "gate"
    config = {"name": "m", "data": rows | {"normalize": "standard"}, "global_batch_size": BATCH}
    config["num_workers"] = 0
    space = {"model_search_space": {"p": plain(gate=str(gate))}, "epochs": 20}
    config["registry_uri"] = uri = Registry(f"sqlite:///{tmp_path}/mlflow.db").uri
    client = MlflowClient(uri)

    def logged():
        experiment = client.get_experiment_by_name("m")
        runs = client.search_runs([experiment.experiment_id]) if experiment else []
        return [run for run in runs if {"train_loss", "val_accuracy"} <= run.data.metrics.keys()]

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(raydata.sweep, config | space, tmp_path / "out")
        (run,) = wait_for(lambda: logged() or (running.done() and running.result()), 120, 1)
        wait_for(lambda: "/20, step " in capsys.readouterr().err, pause=0.5)
        gate.touch()
        assert run.info.status == "RUNNING"
        first = running.result()
    steps = first["splits"]["train"] // BATCH
    history = client.get_metric_history(run.info.run_id, "val_accuracy")
    assert [point.step for point in history] == [steps * at for at in range(1, 21)]
    losses = client.get_metric_history(run.info.run_id, "train_loss")
    assert [point.step for point in losses] == list(range(1, 20 * steps + 1))
    assert np.mean([point.value for point in losses[:steps]]) == pytest.approx(
        first["trials"][0]["history"][0]["train_loss"]
    )

    frozen = family("sweep_models", "Plain", lr=0, warm_start=[None, "m@staging"])
    space = {"model_search_space": {"p": frozen}, "epochs": 1, "metric": "loss", "name": "tuned"}
    second = raydata.sweep(config | space, tmp_path / "out", progress=False)
    assert second["best"]["params"]["warm_start"] == "m@1"
    assert second["metrics"]["test"] == first["metrics"]["test"]
    assert not second["warnings"]


def load(tmp_path, target="label", grid=None, space=None, **options):
    rows = write_rows(tmp_path / "rows.csv") | {"target": target}
    data = ingest(rows, tmp_path / f"store-{target}")
    space = space or {"p": plain(**grid or {})}
    raw = read_config({"name": "m", "data": rows, "model_search_space": space, **options})
    registry = Registry(f"sqlite:///{tmp_path}/mlflow.db")
    loader = LoopLoader(raw, objective_type("table")(data), registry, str(tmp_path))
    loader.load(raw.build(raydata.SweepConfig), {"p": sweep_models.Plain, "t": dict})
    return loader.warnings


@pytest.mark.slow
def test_what_the_loop_cannot_use_is_refused_or_named(tmp_path):
    refused = {
        "names 'yess', which is no class; did you mean": {"class_weights": {"yess": 2}},
        "class_weights: needs examples that have one class": {
            "class_weights": "balanced",
            "target": "a",
        },
        "every class has the weight 0": {"class_weights": {"yes": 0, "no": 0}},
        "search_grid: precision: should be 'fp32'": {"grid": {"precision": ["fp32", "half"]}},
        "warmup_steps: takes no interval": {"grid": {"warmup_steps": {"uniform": [1, 9]}}},
        "both `warmup_steps` and `warmup_epochs`": {
            "warmup_steps": 3,
            "grid": {"warmup_epochs": [0, 1]},
        },
        "transform: sweep_models:nosy cannot be loaded": {"transform": "sweep_models:nosy"},
        "warm_start: names no alias or version": {"warm_start": "old"},
        "has a model 'old'. Sweep it first": {"warm_start": "old@staging"},
    }
    for message, options in refused.items():
        with pytest.raises(raydata.ConfigError, match=message):
            load(tmp_path, **options)
    (warning,) = load(tmp_path, space={"t": tree()}, class_weights="balanced")
    assert "t is an estimator, and does not use `class_weights`" in warning
    (warning,) = load(tmp_path, transform="sweep_models:noisy")
    assert "scored and served without its `transform`" in warning
    assert not load(tmp_path, transform="sweep_models:noisy", eval_transform=None)
