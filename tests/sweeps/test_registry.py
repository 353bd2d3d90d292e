"""The registry on an MLflow server, and its lock."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import wait_for
from sweep_cases import sweep, tree, write_rows

import raydata
from raydata.core.io.secrets import redact
from raydata.sweeps.registry import client as registry


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def server(tmp_path):
    """MLflow's own application, as `mlflow server` runs it."""
    port = free_port()
    env = os.environ | {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{tmp_path}/server.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(tmp_path / "served"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    program = f"from mlflow.server import app; app.run('127.0.0.1', {port})"
    with subprocess.Popen([sys.executable, "-c", program], env=env, cwd=tmp_path) as process:

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.slow
def test_a_server_keeps_the_runs_and_the_model(server, cluster, tmp_path):
    from mlflow import MlflowClient

    rows = write_rows(tmp_path / "rows.csv")
    uri = server.replace("//", "//me:hunter2@")
    report = sweep(rows, tmp_path / "out", {"t": tree(max_depth=[1, 2])}, registry_uri=uri)
    assert not (tmp_path / "out/mlflow.db").exists()
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
    client = MlflowClient(server, server)
    run = client.get_run(client.get_model_version_by_alias("m", "staging").run_id)
    assert run.data.metrics["test_accuracy"] == report["metrics"]["test"]["accuracy"]
    assert len(client.search_runs([run.info.experiment_id])) == 3
    assert raydata.load_model("m@staging", server).predict(rows["path"]).num_rows == 400


def versions(path, count):
    own = registry.Registry(f"sqlite:///{path}")
    for number in range(count):
        best = {"trial": str(number), "epoch": 1, "family": "f", "params": {}}
        own.register(
            "m",
            {"estimator.pkl": b"x"},
            {"best": best, "gates": [], "trials": [], "metrics": {"test": {}}},
        )
    return own


@pytest.mark.slow
def test_of_many_who_saw_the_same_holder_one_moves_the_alias(tmp_path):
    own = versions(tmp_path / "r.db", 6)
    with ThreadPoolExecutor(6) as threads:
        won = list(
            threads.map(lambda version: own.promote("m", "live", version, None), range(1, 7))
        )
    assert sum(won) == 1
    assert own.holder("m", "live") == won.index(True) + 1


@pytest.mark.slow
def test_a_dead_process_does_not_hold_the_lock_for_ever(tmp_path, monkeypatch):
    own = versions(tmp_path / "r.db", 1)
    own._client.create_registered_model("m.lock", {"owner": "gone"})
    monkeypatch.setattr(registry, "_STALE_LOCK_SECONDS", 0.3)
    assert own.promote("m", "live", 1, None)


def test_credentials_are_taken_out_of_urls():
    text = "at postgresql://me:p/w@x@db/x and https://host/a?sig=abc&page=2"
    assert redact(text) == "at postgresql://...@db/x and https://host/a?sig=...&page=2"


@pytest.mark.parametrize("given", ["models.db", "sqlite:///models.db", "file://{}/models"])
def test_a_registry_in_a_jobs_temporary_folder_is_refused(given, tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    rows = write_rows(tmp_path / "rows.csv")
    with pytest.raises(raydata.ConfigError, match=r"temporary working folder.*Set registry_uri"):
        sweep(rows, tmp_path / "out", {"t": tree()}, registry_uri=given.format(folder))
    assert not (tmp_path / "out").exists()
