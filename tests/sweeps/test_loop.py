"""The options of the training loop, against a plain loop in torch."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sweep_models
import torch
from helpers import epoch, ingest, wait_for
from mlflow import MlflowClient
from sklearn.utils.class_weight import compute_class_weight
from sweep_cases import family, sweep, tree, write_rows
from torch.optim import lr_scheduler

import raydata
from raydata.core.config.base import read_config
from raydata.kinds.registry import objective_type
from raydata.sweeps import reporting
from raydata.sweeps.planning import LoopLoader
from raydata.sweeps.registry.client import Registry

pytestmark = pytest.mark.slow
EPOCHS, BATCH, LR = 3, 26, 0.3


def plain(name="Plain", **grid):
    return family("sweep_models", name, lr=LR, **grid)


@pytest.fixture(scope="module")
def swept(cluster, tmp_path_factory):
    """One sweep on two ranks, with a family for each question."""
    folder = tmp_path_factory.mktemp("loop")
    rows = write_rows(folder / "rows.csv", 500) | {"normalize": "standard"}
    space = {
        "all": plain(
            lr_schedule="cosine",
            warmup_steps=4,
            max_grad_norm=0.2,
            gradient_accumulation_steps=2,
            class_weights=[{"yes": 3}],
            transform="sweep_models:noisy",
            pids=str(folder / "pids"),
        ),
        "balanced": plain(lr_schedule="linear", warmup_epochs=1, class_weights="balanced"),
        **{
            own: plain(precision=own, pids=str(folder / "pids")) for own in ("fp32", "bf16", "fp16")
        },
        "complex": plain("Complex"),
        "transform": plain(transform="sweep_models:broken", pids=str(folder / "transform")),
    }
    # Last, as its error ends the workers.
    space["optimizer"] = plain("BadOptimizer", pids=str(folder / "optimizer"))
    options = {"epochs": EPOCHS, "global_batch_size": BATCH, "num_workers": 2, "scheduler": "none"}
    report = sweep(rows, folder / "out", space, num_actors=0, eval_transform=None, **options)
    return folder, report


def trial_of(swept, name):
    return next(one for one in swept[1]["trials"] if one["family"] == name)


def weights_of(swept, name):
    path = swept[0] / "out/trials" / trial_of(swept, name)["id"] / "checkpoint.pt"
    return torch.load(path)["model"]


def by_hand(data, schedule, together=1, weights=None, norm=float("inf"), transform=None):
    """Returns the weights, and the rate of each step."""
    torch.manual_seed(0)
    model, rates = sweep_models.Plain(data), []
    optimizer = model.configure_optimizer(LR, 0)
    with raydata.Loader(data, BATCH, seed=0, transform=transform, num_actors=0) as loader:
        scheduler = schedule(optimizer, -(-len(loader) // together))
        for _ in range(EPOCHS):
            batches = list(loader)
            for start in range(0, len(batches), together):
                own = batches[start : start + together]
                batch = {key: torch.cat([one[key] for one in own]) for key in own[0]}
                optimizer.zero_grad()
                weight = None if weights is None else torch.tensor(weights).float()
                torch.nn.functional.cross_entropy(model(batch), batch["target"], weight).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), norm)
                rates.append(scheduler.get_last_lr()[0])
                optimizer.step()
                scheduler.step()
    return model.state_dict(), rates


def after_warmup(optimizer, steps, rest):
    rising = lr_scheduler.LinearLR(optimizer, 1 / steps, total_iters=steps - 1)
    return lr_scheduler.SequentialLR(optimizer, [rising, rest], [steps])


def test_a_schedule_clipping_accumulation_weights_and_a_transform_are_torchs(swept):
    def cosine(optimizer, steps):
        rest = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * steps - 4)
        return after_warmup(optimizer, 4, rest)

    data = raydata.open(swept[0] / "out/store")
    assert data.splits["train"] // BATCH % 2, "an epoch's last step should have one batch"
    wanted, rates = by_hand(data, cosine, 2, [1, 3], 0.2, sweep_models.noisy)
    torch.testing.assert_close(weights_of(swept, "all"), wanted)

    client = MlflowClient(f"sqlite:///{swept[0]}/out/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("m").experiment_id])
    run = next(one.info for one in runs if one.info.run_name.startswith("all-"))
    assert [one.value for one in client.get_metric_history(run.run_id, "lr")] == pytest.approx(
        rates
    )
    assert sorted(one.info.status for one in runs) == ["FAILED"] * 2 + ["FINISHED"] * 7


def test_balanced_weights_are_scikit_learns(swept):
    def linear(optimizer, steps):
        rest = lr_scheduler.LinearLR(optimizer, 1, 0, (EPOCHS - 1) * steps)
        return after_warmup(optimizer, steps, rest)

    data = raydata.open(swept[0] / "out/store")
    targets = epoch(data, 999, drop_last=False)[0]["target"].numpy()
    weights = compute_class_weight("balanced", classes=np.arange(2), y=targets)
    torch.testing.assert_close(weights_of(swept, "balanced"), by_hand(data, linear, 1, weights)[0])


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_mixed_precision_comes_close_and_keeps_float32_weights(swept, half):
    full, mixed = (weights_of(swept, own) for own in ("fp32", half))
    torch.testing.assert_close(mixed, full, atol=0.02, rtol=0)
    assert not torch.equal(mixed["linear.weight"], full["linear.weight"])


def test_complex_parameters_train(swept):
    assert weights_of(swept, "complex")["weight"].is_complex()
    assert trial_of(swept, "complex")["score"] > 0.85


def test_an_error_that_must_repeat_fails_a_trial_once(swept):
    for name, text in (("transform", "in a transform"), ("optimizer", "ZeroDivisionError")):
        assert text in trial_of(swept, name)["error"]
        assert len((swept[0] / name).read_text().split()) == 2  # built once on each rank


def test_a_trial_takes_over_the_workers_of_the_last(swept):
    pids = (swept[0] / "pids").read_text().split()
    assert sorted(Counter(pids[:8]).values()) == [4, 4]  # four trials on two ranks


def test_a_running_trial_shows_its_steps_and_a_warm_start_goes_on_from_it(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(reporting, "LINE_INTERVAL_SECONDS", 1)
    rows, gate = write_rows(tmp_path / "rows.csv", 500), tmp_path / "gate"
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
    assert [one.step for one in history] == [steps * at for at in range(1, 21)]
    losses = client.get_metric_history(run.info.run_id, "train_loss")
    assert [one.step for one in losses] == list(range(1, 20 * steps + 1))
    assert np.mean([one.value for one in losses[:steps]]) == pytest.approx(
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
