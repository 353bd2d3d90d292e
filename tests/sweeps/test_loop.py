"""Trials on two ranks: the loop's options against a plain loop in torch, faults and stops."""

from collections import Counter

import numpy as np
import pytest
import sweep_models
import torch
from helpers import epoch
from mlflow import MlflowClient
from ray.tune.schedulers import ASHAScheduler
from sklearn.utils.class_weight import compute_class_weight
from sweep_cases import family, sweep, tree, write_rows
from torch.optim import lr_scheduler

import raydata
from raydata.sweeps.search import searcher

pytestmark = pytest.mark.slow
EPOCHS = 3
BATCH = 28
LR = 0.3
TWO_RANKS = {
    "num_workers": 2,
    "num_actors": 0,
    "epochs": EPOCHS,
    "global_batch_size": BATCH,
    "checkpoint_every_steps": 4,
    "eval_transform": None,
}


def plain(name="Plain", **grid):
    return family("sweep_models", name, lr=LR, **grid)


def replayed(marker, **grid):
    """With every option that has a state, or that follows from the step."""
    return family(
        "sweep_models",
        "Probe",
        folder=str(marker.parent),
        marker=marker.name,
        lr=0.03,
        global_batch_size=32,
        lr_schedule="cosine",
        warmup_steps=8,
        gradient_accumulation_steps=2,
        precision="fp16",
        max_grad_norm=1,
        class_weights=[{"yes": 2}],
        transform="sweep_models:noisy",
        **grid,
    )


def rows_in(folder):
    return write_rows(folder / "rows.csv", 500) | {"normalize": "standard"}


@pytest.fixture(scope="module")
def swept(cluster, tmp_path_factory):
    """One sweep on two ranks, with a family for each question."""
    folder = tmp_path_factory.mktemp("loop")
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
            precision: plain(precision=precision, pids=str(folder / "pids"))
            for precision in ("fp32", "bf16", "fp16")
        },
        "complex": plain("Complex"),
        "transform": plain(transform="sweep_models:broken", pids=str(folder / "transform")),
        "calm": replayed(folder / "calm"),
        "kill": replayed(folder / "kill", fault="kill"),
        "tree": tree(max_depth=1),
    }
    for fault in ("nan", "raise", "build"):
        space[fault] = family("sweep_models", "Probe", fault=fault)
    # Last, as its error ends the workers.
    space["optimizer"] = plain("BadOptimizer", pids=str(folder / "optimizer"))
    return folder, sweep(rows_in(folder), folder / "out", space, scheduler="none", **TWO_RANKS)


def trial_of(swept, name):
    return next(trial for trial in swept[1]["trials"] if trial["family"] == name)


def checkpoint_of(swept, name):
    path = swept[0] / "out/trials" / trial_of(swept, name)["id"] / "checkpoint.pt"
    return torch.load(path, weights_only=True)


def weights_of(swept, name):
    return checkpoint_of(swept, name)["model"]


def by_hand(data, schedule, together=1, weights=None, norm=float("inf"), transform=None):
    """Returns the weights, and the rate of each step."""
    torch.manual_seed(0)
    model = sweep_models.Plain(data)
    rates = []
    optimizer = model.configure_optimizer(LR, 0)
    with raydata.Loader(data, BATCH, seed=0, transform=transform, num_actors=0) as loader:
        scheduler = schedule(optimizer, -(-len(loader) // together))
        for _ in range(EPOCHS):
            batches = list(loader)
            for start in range(0, len(batches), together):
                group = batches[start : start + together]
                batch = {key: torch.cat([part[key] for part in group]) for key in group[0]}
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
    run = next(logged.info for logged in runs if logged.info.run_name.startswith("all-"))
    assert [point.value for point in client.get_metric_history(run.run_id, "lr")] == pytest.approx(
        rates
    )
    assert sorted(logged.info.status for logged in runs) == ["FAILED"] * 5 + ["FINISHED"] * 10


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
    full, mixed = (weights_of(swept, precision) for precision in ("fp32", half))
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


def test_a_fault_on_any_rank_is_reported_and_families_of_both_flavours_compete(swept):
    assert "loss was nan at step 2 of epoch 1" in trial_of(swept, "nan")["error"]
    assert "only on one rank" in trial_of(swept, "raise")["error"]
    assert "cannot be built" in trial_of(swept, "build")["error"]
    assert trial_of(swept, "tree")["status"] == "done"
    assert swept[1]["promoted"]


def steps_of(swept, name):
    return (swept[0] / name).stat().st_size


def assert_same_state(state, wanted):
    torch.testing.assert_close(state["model"], wanted["model"], rtol=0, atol=0)
    for key in ("history", "curve", "scaler"):
        assert state[key] == wanted[key]


def test_a_killed_worker_changes_no_weight(swept):
    steps = steps_of(swept, "calm")
    assert 13 % (steps // EPOCHS), "the checkpoint should lie within an epoch"
    assert steps_of(swept, "kill") == steps + 1  # killed in batch 14, and resumed after batch 13
    assert_same_state(checkpoint_of(swept, "kill"), checkpoint_of(swept, "calm"))
    assert checkpoint_of(swept, "calm")["loader"]["epoch"] == EPOCHS


class StopsTheFirstTrial(ASHAScheduler):
    """After its first epoch, although no other trial is better."""

    first = None

    def on_trial_result(self, controller, trial, result):
        decision = super().on_trial_result(controller, trial, result)
        self.first = self.first or trial.trial_id
        return self.STOP if trial.trial_id == self.first else decision


@pytest.fixture(scope="module")
def stopped(cluster, tmp_path_factory):
    """A sweep on two ranks whose first two trials are stopped. The first of them wins."""
    folder = tmp_path_factory.mktemp("stopped")
    # Their second epochs are slow, so that they cannot end before they are stopped.
    slow = {"gate": "last", "free_steps": 10}
    space = {
        "winner": replayed(folder / "winner", **slow),
        "blind": replayed(folder / "blind", blind=True, **slow),
        "guess": family("sklearn.dummy", "DummyClassifier"),
        "last": replayed(folder / "last", blind=True),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searcher, "ASHAScheduler", StopsTheFirstTrial)
        report = sweep(rows_in(folder), folder / "out", space, grace_epochs=1, **TWO_RANKS)
    return folder, report


def test_asha_stops_a_poor_trial_and_the_next_gets_its_cpus(stopped):
    blind = trial_of(stopped, "blind")
    assert blind["status"] == "stopped"
    assert 1 <= len(blind["history"]) < EPOCHS
    assert trial_of(stopped, "guess")["status"] == "done"
    assert trial_of(stopped, "last")["history"]


def test_a_stopped_winner_is_finished_with_the_weights_of_an_undisturbed_one(swept, stopped):
    report = stopped[1]
    assert (report["best"]["family"], report["trials"][0]["status"]) == ("winner", "done")
    assert report["metrics"]["test"]["accuracy"] > 0.85
    assert steps_of(stopped, "winner") == steps_of(swept, "calm")
    assert (stopped[0] / "winner").stat().st_mtime > (stopped[0] / "last").stat().st_mtime
    assert_same_state(checkpoint_of(stopped, "winner"), checkpoint_of(swept, "calm"))


def test_metrics_are_exact_across_ranks(swept, stopped):
    """They are measured by two ranks in training, and by one process afterwards."""
    for _, report in (swept, stopped):
        in_training = report["trials"][0]["history"][report["best"]["epoch"] - 1]["val"]
        assert report["metrics"]["val"] == pytest.approx(in_training, rel=1e-6)
