"""Versions as MLflow loads and serves them."""

import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import requests
import torch
from helpers import free_port, wait_for
from mlflow.exceptions import MlflowException
from serving_cases import assert_lasting_names
from sweep_cases import assert_same, copy_database, family, served, sweep, tree, write_rows

import raydata
from raydata.cli.demo.data import encode

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


@contextlib.contextmanager
def server(registry, name, folder, roots):
    """`mlflow models serve`, started in a folder of its own. Yields a function that posts."""
    folder.mkdir()
    port = free_port()
    programs = Path(sys.executable).parent
    command = [programs / "mlflow", "models", "serve", "-m", f"models:/{name}@staging"]
    command += ["--env-manager", "local", "--port", str(port)]
    env = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{registry}", "PYTHONPATH": ""}
    env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
    env["MLFLOW_PYFUNC_INFERENCE_CONFIG"] = json.dumps({"roots": list(map(str, roots))})
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/ping").ok

    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up, 180, 0.5)
            yield lambda **body: requests.post(f"{url}/invocations", json=body)
        finally:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def write_stripes(folder):
    rng = np.random.default_rng(0)
    for axis, name in enumerate(("lying", "standing")):
        (folder / name).mkdir(parents=True)
        for number in range(24):
            places = np.indices((64, 64))[axis] + np.arange(8)[:, None, None]
            colours = rng.integers([[0], [150]], [[100], [256]], (2, 3)).astype(np.uint8)
            frames = colours[places // rng.integers(4, 9) % 2]
            (folder / name / f"{number:02}.mp4").write_bytes(encode(frames))


@pytest.mark.usefixtures("spare_decoder", "no_report_page")
def test_a_pretrained_backbone_is_swept_promoted_and_served_from_another_folder(tmp_path):
    write_stripes(videos := tmp_path / "videos")
    shutil.copytree(ROOT / "tune", tune := tmp_path / "tune")
    initial = shutil.copy(ROOT / ".models/resnet18.a1_in1k/model.safetensors", tune)
    settings = [f"data.index_paths={videos}", "data.size=[48,48]", "data.clip_len=2", "epochs=5"]
    settings += ["num_workers=0", "min_gate_samples=10"]
    settings += [f"model_search_space.resnet.search_grid.weights={initial}", "num_actors=0"]
    settings += ["model_search_space.resnet.search_grid.lr=0.001", "min_test_video_accuracy=0.9"]
    out = tmp_path / "out"
    registry = tmp_path / "mlflow.db"
    copy_database(registry)
    overrides = [*settings, f"registry_uri={registry}"]
    report = raydata.sweep(tune / "backbone.yaml", out, overrides=overrides)
    assert report["promoted"] and not report["warnings"]
    shutil.rmtree(tune)
    shutil.rmtree(out / "store")

    saved = raydata.load_model("backbone@staging", registry)
    assert_lasting_names(saved)
    assert f"timm=={version('timm')}" in saved.files["requirements.txt"].decode().split()
    raydata.predict(saved, videos, tmp_path / "p.parquet", num_actors=0)
    wanted = pd.read_parquet(tmp_path / "p.parquet").iloc[[30, 2, 30]].reset_index(drop=True)
    assert wanted["prediction"].tolist() == ["standing", "lying", "standing"]
    contents = [base64.b64encode(Path(path).read_bytes()).decode() for path in wanted["path"]]
    with server(registry, "backbone", tmp_path / "elsewhere", [videos]) as post:
        answer = post(dataframe_records=[{"path": path} for path in wanted["path"]]).json()
        pd.testing.assert_frame_equal(pd.DataFrame(answer["predictions"]), wanted, atol=1e-5)
        answer = post(dataframe_records=[{"video": content} for content in contents]).json()
        by_row = wanted.assign(path=["0", "1", "2"])
        pd.testing.assert_frame_equal(pd.DataFrame(answer["predictions"]), by_row, atol=1e-5)
        rows = [{"video": base64.b64encode(bytes(5000)).decode()}, {"video": contents[0]}]
        refused = post(dataframe_records=rows)
        assert refused.status_code == 400 and "gave no prediction" in refused.text
        outside = shutil.copy(wanted["path"][0], tmp_path)
        refused = post(dataframe_records=[{"path": outside}])
        assert refused.status_code == 400 and "`roots`" in refused.text


def test_a_table_model_answers_as_predict_does_whatever_types_a_client_has(tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    frame = pd.read_csv(rows["path"])
    frame["rooms"], frame["zone"] = frame.index % 5, np.where(frame["label"] == "yes", 7, 10)
    frame["zone"] = np.where(frame.index % 9, frame["zone"].astype(str), "far")
    frame.to_csv(rows["path"], index=False)
    space = {"l": family("sklearn.linear_model", "LogisticRegression", max_iter=999)}
    rows |= {"text": {"types": {"zone": "text"}}}
    sweep(rows | {"drop_na": False}, tmp_path / "out", space)
    model = served(tmp_path / "out")
    saved = raydata.load_model("m@staging", tmp_path / "out")
    assert model.metadata.get_input_schema().required_input_names() == [
        *("a", "b", "colour", "rooms", "zone")
    ]
    assert_same(model.predict(frame), saved.predict(rows["path"]))
    assert_same(model.predict(frame, {"top_k": 1}), saved.predict(rows["path"], top_k=1))

    # Alone, these rows have other types: `zone` and `rooms` are floats, as one of each is missing.
    text = "a,b,colour,rooms,zone\n50.0,1.5,red,,7\n49.0,,,2,10\n50.0,2.5,blue,3,\n"
    (tmp_path / "few.csv").write_text(text)
    few = pd.read_csv(io.StringIO(text))
    assert_same(model.predict(few), saved.predict(tmp_path / "few.csv"))
    with pytest.raises(MlflowException, match=r"missing inputs.*rooms"):
        model.predict(few.drop(columns="rooms"))
    with pytest.raises(MlflowException, match=r"rooms.*many"):
        model.predict(few.assign(rooms="many"))
    lines = saved.files["requirements.txt"].decode().splitlines()
    assert f"scikit-learn=={version('scikit-learn')}" in lines
    assert any(line.startswith("raydata") for line in lines)
    assert model.get_raw_model().coef_.tolist() == saved.model.coef_.tolist()


@pytest.mark.parametrize("trained_on", ["csv", "parquet"])
def test_flags_codes_and_dates_mean_the_same_in_any_type(trained_on, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"vip": rng.random(300) > 0.5, "zip": rng.choice(["02134", "10001"], 300)})
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=300), "D")
    frame["stars"] = pd.array(np.where(frame.index % 4, frame.index % 5, None), "Int64")
    frame["label"] = frame["vip"] & (frame["zip"] == "02134") | (frame["day"] > "2022")
    frame.to_csv(tmp_path / "rows.csv", index=False, na_rep="NA")
    frame.to_parquet(tmp_path / "rows.parquet")
    rows = {"kind": "table", "path": tmp_path / f"rows.{trained_on}", "target": "label"}
    rows |= {"normalize": "standard", "drop_na": False, "split": "hash"}
    space = {"l": family("sklearn.linear_model", "LogisticRegression")}
    sweep(rows, tmp_path / "out", space)
    model = served(tmp_path / "out")
    saved = raydata.load_model("m@staging", tmp_path / "out")
    wanted = saved.predict(rows["path"])["probability"].to_pylist()
    plain = pd.read_csv(tmp_path / "rows.csv")
    for request in (frame, plain, plain.astype({"vip": str})):
        assert model.predict(request)["probability"].tolist() == pytest.approx(wanted)
    for other in tmp_path.glob("rows.*"):
        assert saved.predict(other)["probability"].to_pylist() == pytest.approx(wanted)
    with pytest.warns(
        UserWarning, match="'zip' has values .* such as 99999. They count as missing"
    ):
        model.predict(plain.assign(zip=99999))
    with pytest.raises(MlflowException, match="too large for seconds"):
        model.predict(plain.assign(day=1_600_000_000_000))
    assert model.predict(plain[:2].assign(label=[1, None]))["label"].tolist() == [1, None]

    # Dropping these moves no row. The serving model still gets them, read again from the file.
    later = sweep(rows, tmp_path / "out", space, drop_columns=["day", "stars"], min_gate_samples=5)
    test = saved.data.head(999, "test")
    assert later["decision"]["samples"] == later["splits"]["test"] == len(test)
    predicted = saved.predict(test).to_pandas()
    accuracy = (predicted["prediction"] == predicted["label"]).mean()
    assert later["decision"]["holder_test"]["accuracy"] == pytest.approx(accuracy)


def test_a_model_keeps_its_transform_and_needs_no_initial_weights_or_says_so(tmp_path):
    rows = write_rows(tmp_path / "rows.csv") | {"normalize": "standard"}
    out = tmp_path / "out"
    torch.save(torch.nn.Linear(4, 4).state_dict(), file := tmp_path / "initial.pt")
    space = {"p": family("sweep_models", "Pretrained", file=str(file), lr=0.03)}
    both = dict.fromkeys(("transform", "eval_transform"), "sweep_models:doubled")
    report = sweep(rows, out, space, epochs=2, **both)
    in_training = report["trials"][0]["history"][report["best"]["epoch"] - 1]["val"]
    assert report["metrics"]["val"] == pytest.approx(in_training)
    file.unlink()

    saved = raydata.load_model("m@staging", out)
    frame = pd.read_csv(rows["path"])
    assert saved.model.again is saved.model.body
    features = torch.as_tensor(saved.data.preprocessing(pa.table(frame)))
    wanted = saved({"features": 2 * features}).softmax(1)[:, 1]
    assert served(out).predict(frame)["probability_yes"].tolist() == pytest.approx(wanted.tolist())
    assert json.loads(saved.files["model.json"])["format_version"] == 3

    released = {name: content for name, content in saved.files.items() if name != "skeleton.pkl"}
    with pytest.raises(raydata.StoreError, match=r"initial\.pt.*If that reads initial weights"):
        raydata.SavedModel(released).predict(frame)


def test_a_sweep_that_fails_leaves_no_run_open(tmp_path):
    from mlflow import MlflowClient

    with pytest.raises(raydata.RunError, match="No trial succeeded"):
        sweep(write_rows(tmp_path / "rows.csv"), tmp_path / "out", {"t": tree(max_depth=-1)})
    client = MlflowClient(f"sqlite:///{tmp_path}/out/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("m").experiment_id])
    assert [run.info.status for run in runs] == ["FAILED"] * 2
