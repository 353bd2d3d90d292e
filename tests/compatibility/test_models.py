"""A release's registered models predict the same, and its unfinished sweeps go on."""

import sys

import pandas as pd
import pytest
from compatibility.released import expected, unpack

import raydata

MODELS = expected("229d825", "models")

pytestmark = pytest.mark.skipif(
    MODELS["python"] != list(sys.version_info[:2]),
    reason="a user's own code is saved as bytecode, which only the same Python runs",
)


def of_short_histories(found, wanted, folder):
    """The release recommended items that a user had had before the model's window of 6."""
    config = {"kind": "sequences", "data_folder": folder / "sources/histories"}
    config |= {"user_id_field": "user", "min_sequence_length": 1}
    rows = raydata.ingest(config, folder / "s", num_actors=0).head(50)
    histories = dict(zip(rows["user"].to_pylist(), rows["items"].to_pylist(), strict=True))
    found, wanted = pd.DataFrame(found), pd.DataFrame(wanted)
    for user, items in histories.items():
        now, then = (own["prediction"][own["user"] == user].tolist() for own in (found, wanted))
        unseen = [item for item in then if item not in items]
        assert now[: len(unseen)] == unseen
    short = wanted["user"].map(lambda user: len(histories[user]) <= 6)
    return found[short].to_dict("list"), wanted[short].to_dict("list")


def assert_predicts(saved, name, folder):
    recorded = MODELS["models"][name]
    found = saved.predict(folder / "sources" / recorded["inputs"], top_k=2).to_pydict()
    assert list(found)[: len(recorded["columns"])] == list(recorded["columns"])
    wanted = recorded["columns"]
    if name == "next":
        found, wanted = of_short_histories(found, wanted, folder)
    for column, values in wanted.items():
        if isinstance(values[0], str):  # the release gave ids as text, even if they were numbers
            found[column] = list(map(str, found[column]))
        assert found[column] == pytest.approx(values, abs=1e-4), column


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS["models"])
def test_a_released_model_loads_and_predicts_the_same(name, tmp_path):
    unpack("229d825", "models", tmp_path)
    (tmp_path / "sources/mine.py").unlink()  # a version carries its code
    store = tmp_path / "runs" / name / "store"
    saved = raydata.load_model(f"{name}@staging", tmp_path / "registry", store=store)
    assert_predicts(saved, name, tmp_path)


@pytest.mark.slow
def test_a_released_sweep_goes_on_from_its_checkpoint(cluster, tmp_path):
    unpack("229d825", "models", tmp_path)
    out = tmp_path / "runs/unfinished"
    (trial,) = out.glob("trials/*")
    report = raydata.sweep(tmp_path / "sources/sweep-own.yaml", out, progress=False)
    assert report["best"]["trial"] == trial.name
    assert_predicts(raydata.load_model("own@staging", out), "own", tmp_path)
