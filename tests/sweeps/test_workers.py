"""Ray Train's workers: waiting for room, deaths, Ctrl-C, and what is left of them afterwards."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch
from helpers import alive, descendants, ingest, wait_for
from sweep_cases import cpus_held, family, sweep, tree, write_rows
from sweep_models import Probe

import raydata
from raydata.sweeps.promotion import choose_winner
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.resources import Budget
from raydata.sweeps.train.mailbox import Mailbox
from raydata.sweeps.train.trials import Goal, SweepContext, Trial
from raydata.sweeps.train.workers import TrainWorkers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

OPTIONS = {
    "epochs": 2,
    "global_batch_size": 32,
    "checkpoint_every_steps": 4,
    "lr_schedule": "cosine",
    "transform": "sweep_models:noisy",
    "scheduler": "none",
    "num_actors": 0,
    "cpus_per_worker": 2,  # with other threads, torch would round its sums otherwise
}
WITHOUT_RAY = """
import json, sys, ray, raydata
report = raydata.sweep(json.loads(sys.argv[1]), "alone", progress=False)
assert report["promoted"] and not ray.is_initialized()
"""


def probe(**grid):
    return family("sweep_models", "Probe", lr=0.03, **grid)


def size_of(marker):
    return marker.stat().st_size if marker.exists() else 0


def sweep_processes():
    names = ("ray::Resource", "ray::Mailbox", "ray::TrainController", "ray::RayTrainWorker")
    return [process for name in names for process in descendants(name)]


def disturb(folder, seen):
    """Keeps the first trial waiting, kills the actor of the second, and then presses Ctrl-C."""

    def is_waiting():
        records = folder.glob("out/trials/*/progress.json")
        return any("no room" in path.read_text() for path in records)

    def wait_until(condition):
        wait_for(lambda: seen.has_ended or condition(), 240, pause=0.1)

    second = folder / "second"
    try:
        with cpus_held(1.5):
            seen.cpus_are_held = True
            wait_until(is_waiting)
            seen.steps_without_room = size_of(folder / "killed")
        wait_until(second.exists)
        (mailbox,) = descendants("ray::Mailbox")
        seen.mailbox_files = [region.path for region in mailbox.memory_maps()]
        (worker,) = descendants("ray::RayTrainWorker")
        (actor,) = descendants("ray::Resource")
        actor.kill()
        wait_until(lambda: not alive([worker]))
        steps = size_of(second)
        wait_until(lambda: size_of(second) > steps)
        seen.processes = sweep_processes()
    finally:
        if not seen.has_ended:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(scope="module")
def disturbed(cluster, tmp_path_factory):
    """A sweep on one worker that takes all CPUs. After Ctrl-C it goes on in this process."""
    folder = tmp_path_factory.mktemp("disturbed")
    seen = SimpleNamespace(folder=folder, cpus_are_held=False, has_ended=False)
    seen.rows = write_rows(folder / "rows.csv", 500) | {"normalize": "standard"}
    space = {
        "killed": probe(fault="kill", folder=str(folder), marker="killed"),
        "second": probe(folder=str(folder), marker="second", gate="gate"),
        "tree": tree(max_depth=1),
    }
    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(disturb, folder, seen)
        wait_for(lambda: seen.cpus_are_held)
        try:
            with pytest.raises(KeyboardInterrupt):
                sweep(seen.rows, folder / "out", space, num_workers=1, **OPTIONS)
        finally:
            seen.has_ended = True
        disturbing.result()
    seen.last_step_time = (folder / "second").stat().st_mtime
    checkpoints = folder.glob("out/trials/*/checkpoint.pt")
    seen.last_checkpoint_time = max(path.stat().st_mtime for path in checkpoints)
    (folder / "gate").touch()
    seen.report = sweep(seen.rows, folder / "out", space, **OPTIONS)
    seen.trials = {trial["family"]: trial for trial in seen.report["trials"]}
    return seen


def outcome(trial):
    return trial["status"], trial["error"], len(trial["history"])


@pytest.mark.oldest_ray
def test_a_trial_waits_for_room_and_outlives_a_killed_worker(disturbed):
    assert disturbed.steps_without_room == 0
    assert outcome(disturbed.trials["killed"]) == ("done", None, 2)
    assert disturbed.report["promoted"]
    steps = 2 * (disturbed.report["splits"]["train"] // 32)
    assert size_of(disturbed.folder / "killed") == steps + 2


@pytest.mark.oldest_ray
def test_a_trial_whose_own_actor_dies_gets_its_workers_room_back(disturbed):
    assert outcome(disturbed.trials["second"]) == ("done", None, 2)


@pytest.mark.oldest_ray
def test_ctrl_c_saves_a_checkpoint_and_leaves_no_actor_and_no_reservation(disturbed):
    assert disturbed.last_checkpoint_time >= disturbed.last_step_time
    assert len(disturbed.processes) == 4
    wait_for(lambda: not alive(disturbed.processes))
    groups = ray.util.placement_group_table().values()
    assert {group["state"] for group in groups} == {"REMOVED"}


def test_the_mailbox_imports_no_torch(disturbed):
    assert any("_raylet" in path for path in disturbed.mailbox_files)
    assert not any("torch" in path for path in disturbed.mailbox_files)


def test_no_workers_start_no_ray_and_give_the_weights_of_one_worker(disturbed):
    folder = disturbed.folder
    space = {"probe": probe(), "tree": tree(max_depth=1)}
    config = {"name": "m", "data": disturbed.rows, "model_search_space": space, "num_workers": 0}
    command = [sys.executable, "-c", WITHOUT_RAY, json.dumps(config | OPTIONS)]
    subprocess.run(command, cwd=folder, check=True)
    alone = json.loads((folder / "alone/report.json").read_text())
    assert alone["metrics"] == disturbed.report["metrics"]
    wanted = torch.load(next(folder.glob("alone/trials/*/checkpoint.pt")))
    for name in ("killed", "second"):
        state = torch.load(folder / "out/trials" / disturbed.trials[name]["id"] / "checkpoint.pt")
        torch.testing.assert_close(state["model"], wanted["model"], rtol=0, atol=0)
        assert state["history"] == wanted["history"]


@pytest.fixture
def trial(tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv"), tmp_path / "store")
    config = raydata.SweepConfig(name="m", data={}, model_search_space={"probe": probe()})
    budget = Budget(concurrent_trials=1, trial_cpus=0.01, worker_cpus=1, use_gpu=False, actors=0)
    context = SweepContext(data, config, Goal("accuracy", "max"), budget, str(tmp_path))
    return Trial("first", "probe", Recipe(Probe, {}), context)


@pytest.mark.parametrize("end", ["time budget", "wait limit", "stall timeout"])
def test_a_trial_that_gets_no_workers_ends_and_says_what_it_needs(end, trial, tmp_path):
    limits = {"time budget": {"deadline": time.time()}, "wait limit": {"max_wait_seconds": 0}}
    with cpus_held(1.5), Mailbox() as mailbox, ThreadPoolExecutor(1) as thread:
        channel = mailbox.open_channel()
        workers = TrainWorkers(lambda _: trial, channel, str(tmp_path), **limits.get(end, {}))
        training = thread.submit(list, workers.train(trial, trial.id))
        if end == "stall timeout":
            wait_for(lambda: training.done() or trial.read().starved)
            mailbox.stop_all()
        assert training.result() == [[]]
    message = r"No trial succeeded.* it needs .* CPUs, and the cluster had no room in time"
    with pytest.raises(raydata.RunError, match=message):
        choose_winner([trial], str(tmp_path), None)


def test_a_dead_mailbox_is_an_error_and_not_the_end_of_the_search():
    with pytest.raises(raydata.RunError, match="has died"), Mailbox() as mailbox:
        mailbox.read_all()
        (process,) = wait_for(lambda: descendants("ray::Mailbox"))
        process.kill()
        psutil.wait_procs([process], 10)
