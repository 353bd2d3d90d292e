"""Work begins without Ray and goes on in it. Each test is a program, with its own Ray."""

import math
import os
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import alive, epoch, ingest, plain, wait_for
from kind_cases import KINDS, ROBOTS

import raydata
from raydata.core.cluster import handover, runtime

pytestmark = pytest.mark.slow

PRELUDE = """
import itertools, os, random, signal, sys, time
import numpy as np
import psutil
import raydata
from helpers import descendants, plain, wait_for
from raydata.core.cluster import handover, runtime
from raydata.core.store.ingestion import Scan

def batches_of(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))

PROGRAM = os.getpid()
"""


def start(program, folder):
    environment = {key: value for key, value in os.environ.items() if key != "RAYDATA_WAIT_FOR_RAY"}
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + program],
        env=environment,
        cwd=folder,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run(program, folder):
    with start(program, folder) as process:
        try:
            _, errors = process.communicate(timeout=500)
        finally:
            process.kill()
    assert process.returncode == 0 and not errors, errors


SMALL = """
from pathlib import Path
Path("rows.csv").write_text("x,y\\n" + "".join(f"{n},{n % 2}\\n" for n in range(99)))
config = {"kind": "table", "path": "rows.csv", "target": "y"}
by_default = raydata.ingest(config, "a", progress=False)
without_ray = raydata.ingest(config, "b", num_actors=0, progress=False)
assert by_default.fingerprint == without_ray.fingerprint
assert "ray" not in sys.modules and not psutil.Process().children()
"""


def test_a_small_ingest_neither_starts_nor_imports_ray(tmp_path):
    run(SMALL, tmp_path)


@pytest.mark.parametrize("name", KINDS | ROBOTS)
def test_each_kind_gives_the_same_batches_before_ray_is_started(name, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "may_begin_without_ray", lambda: True)
    monkeypatch.setattr(runtime, "ensure_ray", lambda: pytest.fail("Ray was asked for"))
    monkeypatch.setattr(handover, "_SHORT_SECONDS", math.inf)
    (tmp_path / "raw").mkdir()
    config = (KINDS | ROBOTS)[name].config(tmp_path / "raw")
    data = raydata.ingest(config, tmp_path / "default", progress=False)
    with raydata.Loader(data, 4) as loader:
        assert plain(list(loader)) == plain(epoch(ingest(config, tmp_path / "oracle"), 4))


LONG = """
def work(number):
    if number == 0:  # the others must not wait for this one
        wait_for(lambda: os.path.exists("last"), 250)
    if number == 39:
        open("last", "w").close()
    return number, os.getpid()

state = random.getstate()
numbers, pids = zip(*Scan(None).each(work, range(40)))
assert numbers == tuple(range(40))
assert pids[0] == PROGRAM and PROGRAM not in pids[1:]
assert random.getstate() == state
assert runtime.is_own_ray()
assert PROGRAM not in dict(Scan(None).each(work, [1, 2])).values()  # Ray's workers are there now
"""


def test_long_work_goes_to_ray_in_order_while_its_first_ticket_is_still_under_way(tmp_path):
    run(LONG, tmp_path)


VIDEO = """
from pathlib import Path
from kind_cases import video_config

data = raydata.ingest(video_config(Path("raw").absolute()), "store", num_actors=0, progress=False)
handover._SHORT_SECONDS = 0.01
state = random.getstate()
with raydata.Loader(data, 3) as loader, raydata.Loader(data, 3, num_actors=0) as oracle:
    pairs = zip(batches_of(loader), batches_of(oracle))
    ours, expected = next(pairs)
    assert plain(ours) == plain(expected) and not runtime.is_up()
    while not handover._process.started:
        ours, expected = next(pairs)
        assert plain(ours) == plain(expected)
        time.sleep(0.05)
    for ours, expected in itertools.islice(pairs, 40):
        assert plain(ours) == plain(expected)
    oracle.close()
    assert loader.num_actors > 0
    decoders = lambda: descendants("raydata.core.cluster.isolation")
    assert decoders()
    wait_for(lambda: PROGRAM not in [decoder.ppid() for decoder in decoders()])
assert random.getstate() == state
"""


def test_batches_are_the_same_before_and_after_the_actors_take_over(tmp_path):
    run(VIDEO, tmp_path)


TRANSFORM = """
import torch

OFFSET = 0

def transform(sample, rng):
    in_actor = runtime.is_up()
    return {"x": sample["x"] + OFFSET + random.random() + np.random.rand(), "in_actor": in_actor}

data = raydata.from_dataset([{"x": number} for number in range(24)])
with raydata.Loader(data, 4, transform=transform, num_actors=0) as oracle:
    expected = [batch["x"] for batch in oracle]
random.seed(1)
drawn = []
places = []
with raydata.Loader(data, 4, transform=transform, num_actors=1) as loader:
    while not any(places):
        loader.seek(0)
        for batch, values in zip(loader, expected, strict=True):
            OFFSET = 100  # the actors would not see this either
            assert torch.equal(batch["x"], values)
            places.append(bool(batch["in_actor"].any()))
            drawn.append(random.random())
            time.sleep(0.2)
        OFFSET = 0
assert not places[0]
random.seed(1)
assert drawn == [random.random() for _ in drawn]
"""


def test_a_transform_is_as_much_on_its_own_before_the_actors_as_in_them(tmp_path):
    run(TRANSFORM, tmp_path)


BROKEN = """
import pytest

data = raydata.from_dataset([{"x": number} for number in range(8)])
with pytest.raises(raydata.RunError, match="died 3 times"):
    next(iter(raydata.Loader(data, 4, transform=lambda *_: os._exit(1))))
with pytest.raises(raydata.RunError, match="ZeroDivisionError"):
    next(iter(raydata.Loader(data, 4, transform=lambda *_: 1 / 0)))

def hang(sample, rng):
    open("hangs", "w").close()
    time.sleep(3600)

with raydata.Loader(data, 4, transform=hang, timeout=0.5) as loader:
    with pytest.raises(raydata.LoaderTimeoutError):
        next(iter(loader))
    wait_for(lambda: os.path.exists("hangs"))
wait_for(lambda: not psutil.Process().children())
assert not runtime.is_up()
"""


def test_a_transform_that_crashes_or_hangs_before_ray_is_up_spares_the_program(tmp_path):
    run(BROKEN, tmp_path)


OWN_INIT = """
handover._SHORT_SECONDS = 0
data = raydata.from_dataset([{"x": number} for number in range(8)])
with raydata.Loader(data, 4, transform=lambda *_: {"in_actor": runtime.is_up()}) as loader:
    batches = batches_of(loader)
    next(batches)
    wait_for(lambda: runtime._hosted is not None and runtime.has_started(), 200)
    if (child := os.fork()) == 0:
        os._exit(int(not runtime.may_begin_without_ray()))
    assert os.waitpid(child, 0)[1] == 0
    import ray
    ray.init(num_cpus=1, include_dashboard=False, logging_level="error", log_to_driver=False)
    while not next(batches)["in_actor"].any():
        time.sleep(0.1)
    assert loader.num_actors == 1
    wait_for(lambda: len(descendants("gcs_server")) == 1)
"""


def test_the_programs_own_ray_init_before_the_handover_wins(tmp_path):
    run(OWN_INIT, tmp_path)


INTERRUPTED = """
for _ in Scan(None).each(time.sleep, [0.1] * 100_000):
    if descendants("gcs_server"):
        print(flush=True)
        time.sleep(3600)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_program_that_ends_while_ray_starts_leaves_no_process(ending, tmp_path):
    with start(INTERRUPTED, tmp_path) as process:
        process.stdout.readline()
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        assert process.wait(60) == -ending
    assert len(started) >= 2
    wait_for(lambda: not alive(started))


SWEEP = """
import threading
from pathlib import Path
from unittest import mock
from sweep_cases import copy_database, family, write_rows
from raydata.sweeps import run
from raydata.sweeps.registry import client

def ingest_once_a_worker_is_up(*arguments, ingest=run.run_ingest, **options):
    early.extend(wait_for(lambda: descendants("ray::RayTrainWorker"), 200))
    return ingest(*arguments, **options)

def note_workers():
    while True:
        seen.update(worker.pid for worker in descendants("ray::RayTrainWorker"))
        time.sleep(0.5)

early = []
seen = set()
threading.Thread(target=note_workers, daemon=True).start()
space = {"probe": family("sweep_models", "Probe", lr=0.03, **GRID)}
config = {"name": "m", "data": write_rows(Path("rows.csv")), "model_search_space": space}
options = {"num_workers": 1, "epochs": 2, "global_batch_size": 32, "num_actors": 0}
with (
    mock.patch.object(run, "run_ingest", ingest_once_a_worker_is_up),
    mock.patch.object(client, "_create_database", copy_database),
):
    report = raydata.sweep(config | options, "out", progress=False)
assert report["promoted"] and len(report["trials"][0]["history"]) == 2
assert early[0].pid in seen and len(seen) == WORKERS
"""


@pytest.mark.parametrize(
    "setting",
    [
        "GRID, WORKERS = {}, 1",
        "GRID, WORKERS = {'fault': 'kill', 'folder': os.getcwd(), 'marker': 'killed'}, 2",
    ],
    ids=["they train it", "they are replaced when they die"],
)
def test_the_first_trials_workers_start_before_the_ingest_ends(setting, tmp_path):
    run(setting + SWEEP, tmp_path)
