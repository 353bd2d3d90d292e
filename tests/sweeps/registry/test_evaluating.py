"""`raydata.evaluate` gives the metrics that a model's predictions have against the labels."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from footage import write_video
from helpers import cli, ingest
from sklearn import metrics
from sweep_cases import family, sweep, write_rows
from sweeps.test_promotion import episodes, links, mixed_tables, nodes, relations, videos
from sweeps.test_refit import events

import raydata
from raydata.cli.demo.data import write_episodes

LOGISTIC = {"logistic": family("sklearn.linear_model", "LogisticRegression")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    sweep(write_rows(folder / "rows.csv"), folder / "out", LOGISTIC, threshold=0.8)
    write_rows(folder / "new.csv", 200, seed=1)
    return folder


def accuracy_of(saved, inputs, labels):
    return np.mean(np.array(saved.predict(inputs)["prediction"].to_pylist()) == labels)


def test_files_and_frames_get_scikit_learn_s_metrics_at_the_model_s_threshold(trained):
    rows = pd.read_csv(trained / "new.csv")
    saved = raydata.load_model("m@staging", trained / "out")
    chances = saved.predict(rows)["probability_yes"].to_numpy()
    is_yes = rows["label"] == "yes"
    expected = {
        "accuracy": metrics.accuracy_score(is_yes, chances >= 0.8),
        "recall": metrics.recall_score(is_yes, chances >= 0.8),
        "auroc": metrics.roc_auc_score(is_yes, chances),
    }
    shouted = rows.assign(label=rows["label"].str.upper()).drop(columns="key")
    for data in (trained / "new.csv", rows, shouted):
        scores = raydata.evaluate("m@staging", data, trained / "out")
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert raydata.evaluate(saved, rows[is_yes], metrics="accuracy") == {
        "accuracy": pytest.approx(expected["recall"])
    }
    with_new_class = rows.assign(label=rows["label"].where(rows.index >= 20, "maybe"))
    assert raydata.evaluate(saved, with_new_class)["accuracy"] == pytest.approx(
        accuracy_of(saved, rows, with_new_class["label"])
    )


def test_what_cannot_be_scored_is_refused(trained):
    rows = pd.read_csv(trained / "new.csv")
    saved = raydata.load_model("m@staging", trained / "out")
    refused = {
        "label": rows.drop(columns="label"),
        "lack the column 'a'": rows.drop(columns="a"),
        "no row with a value for 'label'": rows.assign(label=None),
        "Spell the labels as in training": rows.assign(label=rows["label"] + "!"),
    }
    for message, data in refused.items():
        with pytest.raises(raydata.RaydataError, match=message):
            raydata.evaluate(saved, data)
    with pytest.raises(raydata.ConfigError, match="did you mean 'auroc'"):
        raydata.evaluate(saved, rows, metrics=["aurocc"])


def test_a_store_is_scored_on_what_the_model_has_not_seen_of_test(trained, tmp_path):
    saved = raydata.load_model("m@staging", trained / "out")
    own = raydata.open(trained / "out/store")
    assert raydata.evaluate(saved, own.uri) == saved.facts["metrics"]["test"]
    other = ingest(own.manifest["config"] | {"split_seed": 1, "test_size": 0.5}, tmp_path / "s")
    unseen = other.head(999, "test").to_pandas().merge(own.head(999, "test").to_pandas())
    with pytest.warns(UserWarning, match=f"rest on the other {len(unseen)}$"):
        scores = raydata.evaluate(saved, other)
    assert scores["accuracy"] == pytest.approx(accuracy_of(saved, unseen, unseen["label"]))
    seen = 400 - own.splits["test"]
    with pytest.warns(UserWarning, match=f"{seen} of the 400 samples are like ones that"):
        raydata.evaluate(saved, trained / "rows.csv")


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_targets_that_are_numbers(task, tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=300)})
    rows["y"] = np.where(rows["x"] + rng.normal(size=300) > 0, 10, 2)
    rows[:200].to_csv(tmp_path / "rows.csv", index=False)
    rows[200:].astype(float).to_csv(tmp_path / "new.csv", index=False)
    data = {"kind": "table", "path": tmp_path / "rows.csv", "target": "y", "task": task}
    ridge = {"ridge": family("sklearn.linear_model", "Ridge")}
    sweep(data, tmp_path / "out", ridge if task == "regression" else LOGISTIC)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    errors = saved.predict(rows[200:])["prediction"].to_numpy() - rows["y"][200:]
    name = "mae" if task == "regression" else "accuracy"
    expected = np.mean(abs(errors) if task == "regression" else errors == 0)
    for new in (tmp_path / "new.csv", rows[200:]):
        assert raydata.evaluate(saved, new)[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_the_command_prints_the_metrics(trained):
    arguments = ["evaluate", "m@staging", trained / "new.csv", "--registry", trained / "out"]
    expected = raydata.evaluate("m@staging", trained / "new.csv", trained / "out")
    assert json.loads(cli(*arguments, "--json").stdout) == pytest.approx(expected)
    assert cli(*arguments, "--metric", "f1").stdout == f"f1  {expected['f1']:.4f}\n"


def swept(config, model, folder, **options):
    sweep(config, folder / "out", {"m": model}, epochs=1, global_batch_size=8, **options)
    return raydata.load_model("m@staging", folder / "out")


@pytest.mark.slow
def test_new_videos_are_scored_by_the_names_of_their_classes(tmp_path):
    saved = swept(videos(tmp_path)[0], family("raydata.models", "ClipClassifier"), tmp_path)
    for name in "ab":  # alone, each is the class 0
        for number in range(3):
            write_video(tmp_path / f"{name}/{name}/new{number}.mp4", 4, seed=100 + number)
        expected = accuracy_of(saved, tmp_path / name, name)
        assert raydata.evaluate(saved, tmp_path / name)["video_accuracy"] == expected


@pytest.mark.slow
def test_new_histories_are_scored_by_their_last_events(tmp_path):
    config = events(tmp_path, split="leave_one_out")
    saved = swept(config, family("raydata.models", "SASRec", dim=8), tmp_path)
    rng = np.random.default_rng(1)
    items = np.concatenate([rng.permutation(np.arange(1, 30))[:5] for _ in range(30)])
    log = pd.DataFrame({"user": 100 + np.arange(150) // 5, "item": items, "at": np.arange(150)})
    last = log[4::5].rename(columns={"item": "prediction"})
    hits = saved.predict(log.drop(last.index)).to_pandas().merge(last)
    assert raydata.evaluate(saved, log)["recall@10"] == pytest.approx(len(hits) / 30)


@pytest.mark.slow
@pytest.mark.parametrize("case", [episodes, links, mixed_tables, nodes, relations])
def test_other_kinds_score_new_rows(case, tmp_path):
    config, model, _, _ = case(tmp_path)
    saved = swept(config, model, tmp_path, metric="mrr" if case is relations else None)
    data = raydata.open(tmp_path / "out/store")
    warnings.filterwarnings("ignore", ".*that the model has trained on")
    if case is episodes:
        path = write_episodes(str(tmp_path / "new"), 3)
        whole = ingest(config | {"path": path, "val_ratio": 0, "test_ratio": 0}, tmp_path / "s")
        assert raydata.evaluate(saved, path) == raydata.evaluate(saved, whole)
    elif case is relations:
        triples = data.head(999, "test").drop_columns("family")
        assert raydata.evaluate(saved, triples)["mrr"] == pytest.approx(
            saved.facts["metrics"]["test"]["mrr"]
        )
    elif case is links:
        pairs = data.head(999, "test").select(["source", "target"])
        # Their negatives are drawn anew, and the same edges pass messages.
        scores = raydata.evaluate(saved, pairs)
        assert scores["auroc"] == pytest.approx(saved.facts["metrics"]["test"]["auroc"], abs=0.03)
    elif case is nodes:
        rows = pd.DataFrame({"id": [f"n{n}" for n in range(20)], "y": [0, 0, 0, 1] * 5})
        expected = accuracy_of(saved, rows[["id"]], rows["y"])
        assert raydata.evaluate(saved, rows)["accuracy"] == pytest.approx(expected)
    else:
        rows = pd.read_csv(tmp_path / "south.csv")
        expected = accuracy_of(saved, rows, rows["label"])
        assert raydata.evaluate(saved, rows)["accuracy"] == pytest.approx(expected)
