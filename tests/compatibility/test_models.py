"""A release's registered models predict the same, and its unfinished sweeps go on."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from compatibility import observe
from compatibility.released import RELEASES, expected, needs_here, recorded_names, unpack

import raydata
from raydata.core.store.versions import read_pins
from raydata.sweeps.registry.client import Registry, registry_uri

pytestmark = [needs_here, pytest.mark.usefixtures("spare_decoder", "no_report_page")]


@pytest.fixture
def folder(release, tmp_path, monkeypatch):
    if expected(release, "models")["python"] != list(sys.version_info[:2]):
        pytest.skip("a user's own code is saved as bytecode, which only the same Python runs")
    monkeypatch.chdir(unpack(release, "models", tmp_path))
    return tmp_path


def of_short_histories(predicted, recorded, folder):
    """229d825 recommended items that a user had had before the model's window of 6."""
    config = {"kind": "sequences", "data_folder": folder / "sources/histories"}
    config |= {"user_id_field": "user", "min_sequence_length": 1}
    rows = raydata.ingest(config, folder / "s", num_actors=0).head(50)
    histories = dict(zip(rows["user"].to_pylist(), rows["items"].to_pylist(), strict=True))
    predicted = pd.DataFrame(predicted)
    recorded = pd.DataFrame(recorded)
    for user, items in histories.items():
        now = predicted["prediction"][predicted["user"] == user].tolist()
        then = recorded["prediction"][recorded["user"] == user].tolist()
        unseen = [item for item in then if item not in items]
        assert now[: len(unseen)] == unseen
    short = recorded["user"].map(lambda user: len(histories[user]) <= 6)
    return predicted[short].to_dict("list"), recorded[short].to_dict("list")


def assert_same_columns(predicted, recorded, tolerance=1e-4):
    """Columns may have been added since, and floats may round otherwise."""
    assert [column for column in predicted if column in recorded] == list(recorded)
    for column, values in recorded.items():
        expected_cells = [pytest.approx(cell, abs=tolerance) for cell in values]
        assert predicted[column] == expected_cells, column


def assert_predicts(saved, release, name, folder):
    record = expected(release, "models")
    inputs = Path(observe.HERE, "sources", record["models"][name]["inputs"])
    recorded = record["models"][name]["columns"]
    predicted = saved.predict(inputs, top_k=2).to_pydict()
    if release == "229d825":
        if name == "next":
            predicted, recorded = of_short_histories(predicted, recorded, folder)
        for column, values in recorded.items():
            if isinstance(values[0], str):  # it gave ids as text, even if they were numbers
                predicted[column] = list(map(str, predicted[column]))
    other_pixels = saved.data.kind == "video" and record["codecs"] != observe.CODECS
    assert_same_columns(predicted, recorded, tolerance=1e-2 if other_pixels else 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`top_k` is not used")
@pytest.mark.parametrize(("release", "name"), recorded_names("models", "models"))
def test_a_released_model_loads_and_predicts_the_same(release, name, folder):
    (folder / "sources/mine.py").unlink()  # a version carries its code
    store = folder / "runs" / name / "store"
    saved = raydata.load_model(f"{name}@staging", folder / "registry", store=store)
    assert_predicts(saved, release, name, folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES[1:])
@pytest.mark.parametrize("name", ["own", "rated"])
def test_mlflow_serves_a_released_model_by_its_released_signature(release, name, folder):
    from mlflow import pyfunc

    (path,) = (
        facts.parent
        for facts in folder.glob("registry/artifacts/**/model.json")
        if json.loads(facts.read_text())["name"] == name
    )
    record = expected(release, "models")["models"][name]
    rows = pd.read_csv(folder / "sources" / record["inputs"])
    answer = pyfunc.load_model(str(path)).predict(rows, {"top_k": 2})
    recorded = {column: record["columns"][column] for column in ("prediction", "probability")}
    assert_same_columns(answer.to_dict("list"), recorded)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_released_models_can_be_promoted_and_get_pins_if_they_need_their_stores(release, folder):
    registry = Registry(registry_uri(str(folder / "registry")))
    for name in expected(release, "models")["models"]:
        store = folder / "runs" / name / "store"
        raydata.promote(f"{name}@live", 1, folder / "registry", store=store)
        registry.pin_earlier(name, str(store))
        if raydata.load_model(f"{name}@live", folder / "registry").objective().needs_store:
            assert [pin.user for pin in read_pins(str(store))] == [f"version 1 of the model {name}"]


def resume(release, folder, *overrides):
    out = folder / "runs/unfinished"
    (trial,) = out.glob("trials/*")
    config = folder / "sources/sweep-own.yaml"
    report = raydata.sweep(config, out, overrides=list(overrides), progress=False)
    assert report["best"]["trial"] == trial.name
    assert_predicts(raydata.load_model("own@staging", out), release, "own", folder)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_sweep_goes_on_in_the_calling_process(release, folder):
    resume(release, folder, "num_workers=0")


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES[-1:])
def test_a_released_sweep_goes_on_from_its_checkpoint_on_tune_and_train(cluster, release, folder):
    """It has three epochs of four steps, and was interrupted after the sixth."""
    steps = folder / "sources/steps"
    steps.touch()
    resume(release, folder)
    assert steps.read_text() == "." * 6
