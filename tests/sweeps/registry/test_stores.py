"""A registered model and the versions of its store."""

import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import cli, ingest
from sweep_cases import family, served, sweep, tree, write_rows
from sweeps.test_promotion import relations

import raydata
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.search import tuning

pytestmark = pytest.mark.slow
SAGE = {"sage": family("raydata.models", "GraphSAGE", hidden=4)}
OPTIONS = {"epochs": 1, "min_gate_samples": 1, "min_gain": -1}


def ring(folder, count, features=True, first=100):
    """The nodes from `first` on are a path, whose neighbourhoods are those of any longer one."""
    ids = np.arange(first, 100 + count)
    nodes = pd.DataFrame({"id": [f"n{n:03}" for n in ids], "x": np.sin(ids), "y": ids % 2})
    nodes.drop(columns=[] if features else "x").to_csv(folder / "nodes.csv", index=False)
    edges = pd.DataFrame({"source": nodes["id"][:-1].values, "target": nodes["id"][1:].values})
    edges.to_csv(folder / "edges.csv", index=False)
    table = {"path": folder / "nodes.csv", "label_column": "y"}
    table["feature_columns"] = ["x"] if features else []
    config = {"kind": "graph", "edges": folder / "edges.csv", "nodes": table}
    return config | {"val_ratio": 0.2, "test_ratio": 0.3}


def test_a_model_of_features_scores_today_s_new_nodes(tmp_path):
    out = tmp_path / "out"
    sweep(ring(tmp_path, 60), out, SAGE, **OPTIONS)
    yesterday = raydata.load_model("m@1", out).predict(["n130"])
    today = ingest(ring(tmp_path, 70, first=90), out / "store")
    elsewhere = ingest(ring(tmp_path, 70, first=90), tmp_path / "other")
    with pytest.raises(raydata.InputError, match=r"model's graph has no node 'n165'.*--store"):
        raydata.load_model("m@1", out).predict(["n165"])
    with pytest.raises(Exception, match="has no node 'n165'"):
        served(out).predict(pd.DataFrame({"id": ["n165"]}))

    (batch,) = raydata.Loader(today.over_nodes(["n165"]), 1, split="test", num_actors=0)
    expected = raydata.load_model("m@1", out)(batch).softmax(1)[0, 1].item()
    for store in (today, today.uri, elsewhere.uri):
        saved = raydata.load_model("m@1", out, store=store)
        chances = saved.predict(["n130", "n165"])["probability_1"].to_pylist()
        assert chances == pytest.approx([yesterday["probability_1"][0].as_py(), expected])
        assert saved.predict(embeddings=True)["id"].combine_chunks() == saved.other_store.node_ids()
    answer = served(out, model_config={"store": today.uri}).predict(pd.DataFrame({"id": ["n165"]}))
    assert answer["probability_1"][0] == pytest.approx(expected)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_model_finds_its_features_by_their_names(is_released, tmp_path):
    out = tmp_path / "out"
    config = ring(tmp_path, 60)
    nodes = pd.read_csv(tmp_path / "nodes.csv")
    nodes = nodes.assign(centred=1e9 + nodes.index % 7, new=nodes.index)
    nodes.to_csv(tmp_path / "nodes.csv", index=False)

    def with_features(*names):
        return config | {"nodes": config["nodes"] | {"feature_columns": names}}

    def predictions(store=None):
        saved = raydata.load_model("m@1", out, store=store)
        if is_released:
            del saved.data.manifest["memory"]
        return saved.predict(nodes["id"].tolist())["probability_1"].to_pylist()

    first = sweep(with_features("x", "centred"), out, SAGE, **OPTIONS)
    for names in (["centred", "x"], ["new", "centred", "x"]):
        today = ingest(with_features(*names), out / "store")
        assert predictions(today) == pytest.approx(predictions())
    with pytest.raises(raydata.InputError, match="needs the feature 'centred'"):
        predictions(ingest(with_features("x", "new"), out / "store"))
    second = sweep(with_features("new", "centred", "x"), out, SAGE, **OPTIONS)
    assert second["decision"]["holder_test"] == pytest.approx(first["decision"]["test"])


def test_a_node_that_is_gone_gets_no_prediction_from_zeros(tmp_path):
    out = tmp_path / "out"
    sweep(ring(tmp_path, 60), out, SAGE, **OPTIONS)
    today = ingest(ring(tmp_path, 70, first=110), out / "store")
    with pytest.raises(raydata.InputError, match=r"row 2: .* no longer has the node 'n105'"):
        raydata.load_model("m@1", out, store=today).predict(["n130", "n105"])
    assert raydata.load_model("m@1", out).predict(["n105"]).num_rows == 1


def test_a_model_with_an_embedding_for_each_node_refuses_new_ones(tmp_path):
    out = tmp_path / "out"
    sweep(ring(tmp_path, 60, features=False), out, SAGE, **OPTIONS)
    yesterday = raydata.load_model("m@1", out).predict(["n159"])
    for store in (out / "store", tmp_path / "other"):
        ingest(ring(tmp_path, 70, features=False), store)
        with pytest.raises(raydata.InputError, match="has an embedding for each node, and none"):
            raydata.load_model("m@1", out, store=store).predict(["n165"])
    with pytest.warns(UserWarning, match="reads the version that it was trained on"):
        assert raydata.load_model("m@1", out, store=out / "store").predict(["n159"]) == yesterday


def test_embeddings_of_all_nodes_need_no_input(tmp_path):
    config, model, _, _ = relations(tmp_path)
    sweep(config, tmp_path / "out", {"m": model}, epochs=1)
    options = ["--registry", tmp_path / "out", "--out", tmp_path / "all.parquet", "--num-actors", 0]
    assert cli("predict", "m@staging", "--embeddings", *options).returncode == 0
    saved = raydata.load_model("m@staging", tmp_path / "out")
    listed = saved.predict(saved.data.node_ids(), embeddings=True).to_pandas()
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "all.parquet"), listed)
    with pytest.raises(raydata.ConfigError, match="Give an input, or ask for `embeddings`"):
        saved.predict()


@pytest.mark.parametrize("is_released", [False, True])
def test_a_prune_keeps_the_version_that_a_model_reads(is_released, tmp_path):
    out = tmp_path / "out"
    with mock.patch.object(Registry, "pin", mock.Mock() if is_released else Registry.pin):
        sweep(ring(tmp_path, 60), out, SAGE, **OPTIONS)
    assert (out / "store/pins").exists() != is_released
    before = raydata.load_model("m@1", out).predict(["n159"])
    ingest(ring(tmp_path, 70), out / "store")
    assert ingest(ring(tmp_path, 80), out / "store", prune=True).kept_versions() == [1, 3]
    assert raydata.load_model("m@1", out).predict(["n159"]) == before


def test_no_alias_goes_to_a_version_that_cannot_predict(tmp_path):
    out = tmp_path / "out"
    sweep(ring(tmp_path, 60), out, SAGE, store=tmp_path / "first", **OPTIONS)
    assert sweep(ring(tmp_path, 70), out, SAGE, **OPTIONS)["promoted"]
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(raydata.StoreError, match="Version 1 of m cannot predict: it reads version"):
        raydata.roll_back("m@staging", out)
    with pytest.raises(raydata.StoreError, match="give --store"):
        raydata.promote("m@staging", 1, out)
    assert raydata.load_model("m@staging", out).version == 2
    assert raydata.roll_back("m@staging", out, store=tmp_path / "moved") == 1

    out = shutil.move(out, tmp_path / "elsewhere")  # with its store
    raydata.promote("m@staging", 2, out)
    assert raydata.load_model("m@staging", out).predict(["n165"]).num_rows == 1

    sweep(write_rows(tmp_path / "rows.csv"), tmp_path / "table", {"t": tree()})
    (estimator,) = (tmp_path / "table").glob("artifacts/**/estimator.pkl")
    estimator.write_bytes(estimator.read_bytes()[:-9])
    with pytest.raises(raydata.StoreError, match="are damaged"):
        raydata.promote("m@production", 1, tmp_path / "table")


def test_train_workers_stay_on_one_version_while_another_lands(cluster, tmp_path, monkeypatch):
    options = OPTIONS | {"num_workers": 2}
    alone = sweep(ring(tmp_path, 60), tmp_path / "alone", SAGE, **options)
    search = tuning.search

    def after_another_ingest(*arguments):
        assert ingest(ring(tmp_path, 90, first=50), tmp_path / "out/store").version == 2
        return search(*arguments)

    monkeypatch.setattr(tuning, "search", after_another_ingest)
    report = sweep(ring(tmp_path, 60), tmp_path / "out", SAGE, **options)
    assert report["store_version"] == 1 and report["metrics"] == alone["metrics"]
    (pin,) = (tmp_path / "out/store/pins").iterdir()
    assert pin.name.startswith("1-") and "version 1 of the model m" in json.dumps(pin.read_text())
