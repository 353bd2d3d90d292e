"""The registry on an MLflow server, and its lock."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import free_port, wait_for
from sweep_cases import copy_database, sweep, tree, write_rows

import raydata
from raydata.core.io.secrets import redact
from raydata.sweeps.registry import client as registry
from raydata.sweeps.registry import lock
from raydata.sweeps.registry.client import registry_uri
from raydata.sweeps.registry.saved import MODEL_FORMAT


@pytest.fixture
def server(tmp_path):
    """MLflow's models application, as `mlflow server` runs it."""
    port = free_port()
    copy_database(tmp_path / "server.db")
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
def test_a_server_keeps_the_runs_and_the_model(server, tmp_path):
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


def register(models, number):
    best = {"trial": str(number), "epoch": 1, "family": "f", "params": {}}
    facts = MODEL_FORMAT.header | {"store": "/nowhere", "manifest": {"kind": "table"}}
    files = {"estimator.pkl": b"x", "code.pkl": b"", "model.json": json.dumps(facts).encode()}
    return models.register(
        "m", files, {"best": best, "gates": [], "trials": [], "metrics": {"test": {}}}
    )


def versions(path, count, copied=True):
    if copied:
        copy_database(path)
    models = registry.Registry(f"sqlite:///{path}")
    for number in range(count):
        register(models, number)
    return models


@pytest.mark.slow
def test_of_many_who_saw_the_same_holder_one_moves_the_alias(tmp_path):
    models = versions(tmp_path / "r.db", 6)
    with ThreadPoolExecutor(6) as threads:
        won = list(
            threads.map(lambda version: models.promote("m", "live", version, None), range(1, 7))
        )
    assert sum(won) == 1
    assert models.holder("m", "live") == won.index(True) + 1


@pytest.mark.slow
def test_waiters_break_a_dead_process_s_lock_one_at_a_time(tmp_path, monkeypatch):
    client = versions(tmp_path / "r.db", 0)._client
    client.create_registered_model("m.lock", {"owner": "gone"})
    monkeypatch.setattr(lock, "_STALE_SECONDS", 2)
    delete = client.delete_registered_model
    delays = [0.8, 0.3]
    inside = []

    def slow_delete(name):
        """Both waiters find the lock stale, and one is slower to remove it."""
        if name == "m.lock" and delays:
            time.sleep(delays.pop())
        delete(name)

    def work(_):
        with lock.locked(client, "m"):
            inside.append("in")
            time.sleep(1)
            inside.append("out")

    monkeypatch.setattr(client, "delete_registered_model", slow_delete)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    assert inside == ["in", "out", "in", "out"]
    assert not client.search_registered_models()


@pytest.mark.slow
def test_an_interrupted_creation_and_a_deleted_experiment_block_nothing(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("alembic.op.create_table", interrupt)
        versions(tmp_path / "r.db", 0, copied=False)
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    models = versions(tmp_path / "r.db", 1, copied=False)
    models._client.delete_experiment(models._client.get_experiment_by_name("m").experiment_id)
    assert register(models, 1) == 2

    for version in (1, 2):
        raydata.promote("m@live", version, tmp_path / "r.db")
        assert raydata.load_model("m@live", tmp_path / "r.db").version == version
    assert raydata.roll_back("m@live", tmp_path / "r.db") == 1
    listed = raydata.list_versions("m", tmp_path / "r.db")
    assert [version["aliases"] for version in listed] == [["live"], []]


@pytest.mark.slow
def test_with_a_database_the_weights_go_to_the_output_folder(tmp_path):
    """Named with its driver, SQLite stands for any database."""
    uri = f"sqlite+pysqlite:///{tmp_path}/r.db"
    job = tmp_path / "job"
    job.mkdir()
    copy_database(tmp_path / "r.db")
    with contextlib.chdir(job):
        first = registry.Registry(uri, str(tmp_path / "first"))
        first._client.create_experiment("m")  # its files would go to ./mlruns
        register(first, 0)
        register(registry.Registry(uri, str(tmp_path / "second")), 1)
    shutil.rmtree(job)
    assert raydata.load_model("m@1", uri).files["estimator.pkl"] == b"x"
    shutil.rmtree(tmp_path / "first")
    assert raydata.load_model("m@2", uri).files["estimator.pkl"] == b"x"


def test_a_folder_with_its_registry_can_be_moved(tmp_path):
    (tmp_path / "a b").mkdir()
    versions(tmp_path / "a b/mlflow.db", 1)
    assert raydata.load_model("m@1", tmp_path / "a b").files["estimator.pkl"] == b"x"
    moved = (tmp_path / "a b").rename(tmp_path / "c #d")
    assert raydata.load_model("m@1", moved).files["estimator.pkl"] == b"x"


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc"])
def test_databricks_is_refused(uri):
    with pytest.raises(raydata.ConfigError, match="Databricks registry is not supported"):
        registry_uri(uri)
    assert registry_uri("databricks_runs").endswith("databricks_runs/mlflow.db")


def test_credentials_are_taken_out_of_urls():
    text = "at postgresql://me:p/w@x@db/x and https://host/a?sig=abc&page=2"
    assert redact(text) == "at postgresql://...@db/x and https://host/a?sig=...&page=2"


@pytest.mark.parametrize("location", ["models.db", "sqlite:///models.db", "file://{}/models"])
def test_a_registry_in_a_jobs_temporary_folder_is_refused(location, tmp_path, monkeypatch):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    rows = write_rows(tmp_path / "rows.csv")
    with pytest.raises(raydata.ConfigError, match=r"temporary working folder.*Set registry_uri"):
        sweep(rows, tmp_path / "out", {"t": tree()}, registry_uri=location.format(folder))
    assert not (tmp_path / "out").exists()
