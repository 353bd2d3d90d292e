"""Jobs on Ray's real autoscaler, from a head without CPUs and no workers."""

import contextlib
import json
import os
import secrets
import shutil
import tempfile
import urllib.request

import psutil
import pytest
from helpers import RAY, free_port, ingest, submit, wait_for
from kind_cases import video_config
from sweep_cases import write_rows

import raydata

pytestmark = pytest.mark.slow

# Both as Ray's fake provider expects them.
HEAD_ID = "f" * 51 + "00000"
HEAD_TYPE = "ray.head.default"
LOADER = """
import sys, raydata
with raydata.Loader(raydata.open(sys.argv[1]), 4) as loader:
    print("clips:", sum(len(batch["video"]) for batch in loader), "actors:", loader.num_actors)
"""


class Cluster:
    def __init__(self, folder):
        port = free_port()
        dashboard = free_port()
        self.jobs = f"http://127.0.0.1:{dashboard}"
        self.token = secrets.token_hex(32)
        self.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        self.env["RAYDATA_WAIT_SECONDS"] = "90"
        small = {"object_store_memory": 200 << 20}
        config = {
            "cluster_name": "test",
            "max_workers": 2,
            "idle_timeout_minutes": 5,
            "provider": {
                "type": "external",
                "module": "fake_nodes.Provider",
                "gcs_address": f"127.0.0.1:{port}",
                "head_node_id": HEAD_ID,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
            },
            "head_node_type": HEAD_TYPE,
            "available_node_types": {
                HEAD_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "decoders": {"resources": {"CPU": 1} | small, "node_config": {}, "max_workers": 2},
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "upscaling_speed": 1,
        }
        steps = ["initialization", "setup", "head_setup", "worker_setup"]
        steps += ["head_start_ray", "worker_start_ray"]
        config |= {f"{step}_commands": [] for step in steps}
        with open(path := f"{folder}/cluster.yaml", "w") as file:
            json.dump(config, file)
        options = [f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={folder}"]
        options += ["--num-cpus=0", f"--object-store-memory={200 << 20}", "--min-worker-port=0"]
        options += ["--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        options += [f"--ray-client-server-port={free_port()}", f"--autoscaling-config={path}"]
        fake = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        }
        self.head = psutil.Popen([RAY, "start", "--head", "--block", *options], env=self.env | fake)

    def nodes(self):
        assert self.head.poll() is None
        request = urllib.request.Request(
            f"{self.jobs}/api/v0/nodes", headers={"Authorization": f"Bearer {self.token}"}
        )
        with contextlib.suppress(OSError), urllib.request.urlopen(request) as answer:
            listed = json.load(answer)["data"]["result"]["result"]
            return sum(node["state"] == "ALIVE" for node in listed)

    def submit_without_workers(self, *entry):
        assert wait_for(self.nodes, 120, pause=0.5) == 1
        done = submit(self.jobs, self.env, *entry)
        assert "Waiting up to" in done.stdout, done.stdout + done.stderr
        return done

    def end(self):
        for process in [self.head, *self.head.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.head.wait()


@pytest.fixture
def empty():
    folder = tempfile.mkdtemp(prefix="rd")  # short, as Ray's sockets go in it
    cluster = Cluster(folder)
    yield cluster
    cluster.end()
    shutil.rmtree(folder, ignore_errors=True)


def test_an_ingest_starts_from_no_workers(empty, tmp_path):
    config = write_rows(tmp_path / "rows.csv")
    arguments = ["jobs/configs/table.yaml", f"path={config['path']}", "--out", tmp_path / "store"]
    done = empty.submit_without_workers("jobs/ingest.py", *arguments)
    assert done.returncode == 0, done.stdout
    assert raydata.verify(tmp_path / "store") == []


def test_a_loader_starts_from_no_workers(empty, tmp_path):
    data = ingest(video_config(tmp_path / "raw"), tmp_path / "store")
    (tmp_path / "train.py").write_text(LOADER)
    done = empty.submit_without_workers(tmp_path / "train.py", data.uri)
    assert "clips: 20 actors: 1" in done.stdout


def test_a_sweep_starts_from_no_workers_and_gets_a_second(empty, tmp_path):
    overrides = [
        f"data.path={write_rows(tmp_path / 'rows.csv')['path']}",
        "num_trials=1",
        "epochs=1",
    ]
    overrides += ["num_workers=2", "cpus_per_worker=1", "min_test_accuracy=0"]
    done = empty.submit_without_workers(
        "jobs/sweep.py", "tune/table.yaml", *overrides, "--out", tmp_path / "out"
    )
    assert done.returncode == 0, done.stdout
    assert json.loads((tmp_path / "out/report.json").read_text())["promoted"]


def test_what_no_node_offers_is_refused_at_the_deadline(empty):
    program = (
        "import os, ray; from raydata.core.cluster import nodes; ray.init();"
        "os.environ['RAYDATA_WAIT_SECONDS'] = '2';"
        "print('granted:', nodes.wait_for([{'GPU': 1}], 'a trial'))"
    )
    done = empty.submit_without_workers("-c", program)
    assert "Waiting up to 2 s (RAYDATA_WAIT_SECONDS) for the cluster to add 1 GPU" in done.stdout
    assert "granted: False" in done.stdout
