"""Jobs on a cluster of several nodes, with token authentication on."""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, cli, ingest, submit, wait_for, write_jsonl
from sweep_cases import family, write_rows

import raydata

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SLOW_FUNCTION = """
import pathlib, time
import ray

def note(rows):
    if ray.is_initialized() and (node := ray.get_runtime_context().get_node_id()):
        (folder := pathlib.Path(__file__).parent / "nodes").joinpath(node).touch()
        for _ in range(300):  # or the actor that starts first could do all of the work
            time.sleep(0.2 * (len(list(folder.iterdir())) < 2))
        time.sleep(0.4)
    return rows
"""


class Cluster:
    def __init__(self):
        self.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [sys.executable, ROOT / "tests/local_cluster.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=self.env, text=True, **pipes)
        self._read()
        self.env["RAY_ADDRESS"] = self.address

    def _read(self):
        line = next(line for line in self.process.stdout if line.startswith("STATE"))
        vars(self).update(json.loads(line.removeprefix("STATE")))

    def order(self, text):
        print(text, file=self.process.stdin, flush=True)
        self._read()

    def submit(self, *entry):
        return submit(self.jobs, self.env, *entry)


@pytest.fixture(scope="module")
def running():
    cluster = Cluster()
    yield cluster
    cluster.process.communicate(timeout=120)


@pytest.fixture
def nodes(running):
    while len(running.workers) < 2:
        running.order("add")
    return running


@pytest.fixture
def histories(tmp_path):
    for part in range(24):
        rows = [{"user_id": 10 * part + n, "items": list(range(1, 7 + n))} for n in range(10)]
        write_jsonl(tmp_path / f"raw/{part}.jsonl", rows)
    (tmp_path / "nodes").mkdir()
    (tmp_path / "slow.py").write_text(SLOW_FUNCTION)
    options = [f"data_folder={tmp_path / 'raw'}", "task_bytes=1000"]
    return [
        "jobs/configs/sequences.yaml",
        *options,
        f"preprocessing_functions={tmp_path}/slow.py:note",
    ]


def test_a_job_works_on_both_workers_and_not_on_the_head(nodes, histories, tmp_path):
    done = nodes.submit("jobs/ingest.py", *histories, "--out", tmp_path / "store")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Ingested 240 rows" in done.stdout
    assert "Traceback" not in done.stdout
    assert {path.name for path in (tmp_path / "nodes").iterdir()} == set(nodes.workers)
    assert raydata.verify(tmp_path / "store") == []


def test_a_failed_gate_fails_the_job_with_a_short_message(nodes, tmp_path):
    overrides = [f"data.path={write_rows(tmp_path / 'rows.csv')['path']}", "num_trials=2"]
    done = nodes.submit(
        "jobs/sweep.py",
        "tune/sklearn.yaml",
        *overrides,
        "min_test_accuracy=1.1",
        "--out",
        tmp_path / "out",
    )
    assert done.returncode == 1
    assert "error: Version 1 of trees is not promoted" in done.stdout, done.stdout + done.stderr
    assert "Traceback" not in done.stdout


@pytest.mark.parametrize("private", ["input", "output"])
def test_a_path_that_only_the_driver_sees_is_an_error_at_the_start(private, nodes, tmp_path):
    write_rows(tmp_path / "rows.csv")
    # It leads somewhere else in each process, as a laptop's own disk does on a cluster.
    folders = dict.fromkeys(("input", "output"), tmp_path) | {private: "/proc/self/cwd"}
    arguments = [f"path={folders['input']}/rows.csv", "--out", f"{folders['output']}/store"]
    done = cli("ingest", ROOT / "jobs/configs/table.yaml", *arguments, cwd=tmp_path, env=nodes.env)
    assert done.returncode == 2
    assert "cannot see /proc/self/cwd" in done.stderr
    assert "shared storage" in done.stderr


def test_removing_a_node_during_an_ingest_changes_nothing(nodes, histories, tmp_path):
    command = [*COMMAND, "ingest", *histories, "--out", tmp_path / "store"]
    with subprocess.Popen(command, cwd=ROOT, env=nodes.env) as process:
        wait_for(lambda: len(list((tmp_path / "nodes").iterdir())) == 2)
        nodes.order(nodes.workers[0])
        assert not (tmp_path / "store/manifest.json").exists()
    assert process.returncode == 0
    alone = ingest(ROOT / histories[0], tmp_path / "alone", overrides=histories[1:3])
    assert raydata.open(tmp_path / "store").fingerprint == alone.fingerprint
    assert raydata.verify(tmp_path / "store") == []


LOADER = """
import sys, time, ray, raydata

def place(sample, rng):
    time.sleep(0.0005)
    return sample | {"node": ray.get_runtime_context().get_node_id()}

data, nodes = raydata.open(sys.argv[1]), set()
with raydata.Loader(data, 64, transform=place) as loader, raydata.Loader(data, 64) as plain:
    def epoch():
        for batch, expected in zip(loader, plain, strict=True):
            assert batch["features"].equal(expected["features"])
            nodes.update(batch["node"])

    while len(nodes) < 2:
        epoch()
    print(*nodes, flush=True)
    gone = input()
    for _ in range(60):
        nodes.clear()
        epoch()
    print("still used:", gone in nodes)
"""


def test_a_loader_uses_both_workers_and_losing_one_changes_no_batch(nodes, tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv"), tmp_path / "store")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOADER, data.uri], env=nodes.env, **pipes) as run:
        assert set(run.stdout.readline().split()) == set(nodes.workers)
        nodes.order(gone := nodes.workers[0])
        assert "still used: False" in run.communicate(gone)[0]  # Ray tells of the loss too
    assert run.returncode == 0


def test_a_job_may_not_write_into_its_temporary_folder(nodes, tmp_path):
    path = write_rows(tmp_path / "rows.csv")["path"]
    for entry in (
        ["jobs/ingest.py", "jobs/configs/table.yaml", f"path={path}"],
        ["jobs/sweep.py", "tune/sklearn.yaml", f"data.path={path}"],
    ):
        done = nodes.submit(*entry)
        assert done.returncode == 1
        assert "temporary working folder" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("os.environ['RAY_ADDRESS'] = 'ray://127.0.0.1:10001'", "ray job submit"),
        ("import ray; ray.__version__ = '2.1.0'", "(?s)another Ray or Python.*Ray: 2.1.0"),
    ],
    ids=["client", "version"],
)
def test_a_ray_that_cannot_be_used_gets_a_clear_message(prelude, message, nodes, tmp_path):
    path = write_rows(tmp_path / "rows.csv")["path"]
    program = f"import os; {prelude}; from raydata.cli import main; main()"
    arguments = ["ingest", "jobs/configs/table.yaml", f"path={path}", "--out", tmp_path / "store"]
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=nodes.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(message, done.stderr), done.stderr
    assert "Traceback" not in done.stderr


def test_removing_a_node_during_training_changes_no_weight(nodes, tmp_path):
    calm = tmp_path / "calm.steps"
    disturbed = tmp_path / "disturbed.steps"
    gate = tmp_path / "gate"
    space = {
        "calm": family("sweep_models", "Probe", folder=str(tmp_path), marker=calm.name),
        "disturbed": family(
            "sweep_models",
            "Probe",
            folder=str(tmp_path),
            marker=disturbed.name,
            gate=gate.name,
            free_steps=20,
        ),
    }
    config = {"name": "m", "data": write_rows(tmp_path / "rows.csv"), "model_search_space": space}
    config |= {"num_workers": 2, "cpus_per_worker": 0.5, "epochs": 4, "global_batch_size": 16}
    config |= {"checkpoint_every_steps": 4, "max_concurrent_trials": 1, "scheduler": "none"}
    (tmp_path / "s.yaml").write_text(json.dumps(config))
    command = [*COMMAND, "sweep", tmp_path / "s.yaml", "--out", tmp_path / "out"]
    with subprocess.Popen(command, env=nodes.env) as process:
        wait_for(lambda: disturbed.exists() and disturbed.stat().st_size > 20, 480)
        nodes.order(Path(f"{disturbed}.node").read_text())
        assert disturbed.stat().st_size < calm.stat().st_size
        gate.touch()
    assert process.returncode == 0
    checkpoints = tmp_path.glob("out/trials/*/checkpoint.pt")
    first, second = (torch.load(path, weights_only=True)["model"] for path in checkpoints)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
