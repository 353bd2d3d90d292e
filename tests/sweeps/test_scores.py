"""What a score rests on, when a gate trusts it, and how scores become predictions."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from footage import damage, write_video
from helpers import ingest
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sweep_cases import family, served, sweep, tree, write_rows

import raydata
from raydata.cli.demo.data import write_episodes

LOGISTIC = {"logistic": family("sklearn.linear_model", "LogisticRegression")}


class AlwaysCat(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return torch.tensor([1.0, 0]).repeat(len(batch["video"]), 1) + 0 * self.unused


def reasons(report):
    return {gate["metric"]: gate["reason"] for gate in report["gates"]}


@pytest.mark.slow
def test_a_video_that_cannot_be_read_is_a_miss(tmp_path):
    """Of ten dogs in `val` and in `test`, seven fail as they load and two at the ingest."""
    sound = write_video(tmp_path / "sound.mp4", 60)
    for split, count in {"train": 2, "val": 10, "test": 10}.items():
        for name in ("cat", "dog"):
            (tmp_path / "videos" / split / name).mkdir(parents=True)
            for number in range(count):
                path = shutil.copy(sound, tmp_path / f"videos/{split}/{name}/{number}.mp4")
                if name == "dog" and split != "train" and number < 7:
                    damage(path)
                elif name == "dog" and number in (7, 8):
                    path.write_bytes(bytes(5000))
    data = {"kind": "video", "index_paths": tmp_path / "videos", "size": [8, 8], "clip_len": 25}
    data |= {"max_bad_fraction": 0.5, "on_overlap": "keep"}
    gates = {"min_test_accuracy": 0.9, "min_test_video_f1": 0.3, "max_test_loss": 5}
    options = {"epochs": 1, "global_batch_size": 4, "min_gate_samples": 10, **gates}
    report = sweep(data, tmp_path / "out", {"cat": {"model_class": AlwaysCat}}, **options)

    true = ["cat"] * 10 + ["dog"] * 10
    said = ["cat"] * 11 + ["nothing"] * 9
    test = report["metrics"]["test"]
    assert test["accuracy"] == test["video_accuracy"] == test["balanced_accuracy"] == 0.5
    assert test["f1"] == metrics.f1_score(true, said, labels=["cat", "dog"], average="macro")
    assert report["trials"][0]["score"] == 0.5  # and so in training
    assert report["unreadable"] == {"train": 0, "val": 9, "test": 9}
    assert not report["promoted"]
    assert reasons(report)["video_f1"] is None
    assert "is 0.5000, and must be at least 0.9" in reasons(report)["accuracy"]
    assert "leaves out 9 samples that cannot be read, such as" in reasons(report)["loss"]
    assert "samples unreadable" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_an_episode_that_cannot_be_read_fails_the_gates_of_its_split(tmp_path):
    data = {"kind": "episodes", "path": write_episodes(str(tmp_path / "robot"), 20)}
    data |= {"size": [8, 8], "keys": ["observation.images.top", "action"], "cache": "raw"}
    data |= {"val_ratio": 0.2, "test_ratio": 0.3}
    lost = ingest(data, tmp_path / "whole").head(1, "test")["episode_index"][0]
    (tmp_path / f"robot/videos/{lost}.mp4").write_bytes(bytes(5000))
    space = {"policy": family("raydata.models", "BehaviourCloning")}
    data |= {"max_bad_fraction": 0.5}
    gates = {"max_test_rmse": 1e6, "max_val_mae": 1e6}
    report = sweep(data, tmp_path / "out", space, epochs=1, **gates)
    assert reasons(report)["mae"] is None
    assert f"1 sample that cannot be read, such as episode {lost}" in reasons(report)["rmse"]
    assert not report["promoted"]


def test_a_gate_needs_enough_samples_and_each_class_that_it_averages_over(tmp_path):
    rows = write_rows(tmp_path / "rows.csv") | {"test_path": str(tmp_path / "held.csv")}
    space = {"c": family("sklearn.dummy", "DummyClassifier", strategy="constant", constant="yes")}
    gates = {"min_test_balanced_accuracy": 0.99, "min_test_accuracy": 0.99}

    def swept(count, **options):
        (tmp_path / "held.csv").write_text("key,a,b,colour,label\n" + "7,90,1,red,yes\n" * count)
        return sweep(rows, tmp_path / "out", space, **gates, **options)

    on_one_worker = swept(1)
    assert [gate["value"] for gate in on_one_worker["gates"]] == [1, 1] and not on_one_worker[
        "promoted"
    ]
    assert all(
        "1 sample, and `min_gate_samples` is 30" in text for text in reasons(on_one_worker).values()
    )
    for enough in (swept(30), swept(2, min_gate_samples=2)):
        assert reasons(enough)["accuracy"] is None
        assert "test has no sample of no." in reasons(enough)["balanced_accuracy"]


@pytest.fixture
def fraud(tmp_path):
    """The rare class sorts first."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.normal(size=2000).round(5)})
    is_fraud = rng.random(2000) < special.expit(2 * frame["amount"] - 3.5)
    frame.assign(label=np.where(is_fraud, "fraud", "ok")).to_csv(tmp_path / "f.csv", index=False)
    return {"kind": "table", "path": str(tmp_path / "f.csv"), "target": "label"}


def predicted(report, out, split):
    rows = raydata.open(report["store"]).head(9999, split)
    return raydata.load_model(f"m@{report['version']}", out).predict(rows).to_pandas()


def assert_metrics_of_predictions(reported, frame):
    true = frame["label"] == "fraud"
    flagged = frame["prediction"] == "fraud"
    wanted = {
        "accuracy": metrics.accuracy_score(true, flagged),
        "f1": metrics.f1_score(true, flagged, average="macro"),
        "precision": metrics.precision_score(true, flagged),
        "recall": metrics.recall_score(true, flagged),
        "average_precision": metrics.average_precision_score(true, frame["probability_fraud"]),
    }
    assert {name: reported[name] for name in wanted} == pytest.approx(wanted)


def test_the_prediction_and_its_metrics_are_the_estimators_own(fraud, tmp_path):
    estimator = FixedThresholdClassifier(LogisticRegression(), threshold=0.1, pos_label="fraud")
    report = sweep(fraud, out := tmp_path / "out", {"t": {"model_class": estimator}})
    train, test = (raydata.open(out / "store").head(9999, s).to_pandas() for s in ("train", "test"))
    wanted = estimator.fit(train[["amount"]], train["label"]).predict(test[["amount"]])
    frame = predicted(report, out, "test")
    assert frame["prediction"].tolist() == wanted.tolist()
    flagged = frame[frame["prediction"] == "fraud"]
    assert (flagged["probability"] == flagged["probability_fraud"]).all()
    assert (flagged["probability"] < 0.5).any()
    assert_metrics_of_predictions(report["metrics"]["test"], frame)
    assert report["trials"][0]["score"] == report["metrics"]["val"]["accuracy"]


@pytest.mark.parametrize(
    ("threshold", "options"),
    [(0.2, {}), ("f1", {"epochs": 3}), ({"min_precision": 0.6}, {}), ("f1", {"cv_folds": 3})],
)
def test_a_threshold_is_saved_and_used_by_gates_and_serving(threshold, options, fraud, tmp_path):
    space = {"mlp": family("raydata.models", "MLP", lr=0.02)} if "epochs" in options else LOGISTIC
    out = tmp_path / "out"
    report = sweep(fraud, out, space, threshold=threshold, min_test_recall=0.3, **options)
    assert report["promoted"] and report["positive_class"] == "fraud"
    test = predicted(report, out, "test")
    assert (test["prediction"] == "fraud").equals(test["probability_fraud"] >= report["threshold"])
    assert_metrics_of_predictions(report["metrics"]["test"], test)
    amounts = raydata.open(report["store"]).head(9999, "test").to_pandas()[["amount"]]
    assert served(out).predict(amounts)["prediction"].tolist() == test["prediction"].tolist()
    if threshold == 0.2 or "cv_folds" in options:
        assert report["threshold"] == pytest.approx(0.2, abs=0.2)
        return
    val = predicted(report, out, "val")
    true = val["label"] == "fraud"
    precision, recall, _ = metrics.precision_recall_curve(true, val["probability_fraud"])
    if threshold == "f1":
        best = np.nanmax(2 * precision * recall / (precision + recall))
        assert metrics.f1_score(true, val["prediction"] == "fraud") == pytest.approx(best)
    else:
        assert report["metrics"]["val"]["precision"] >= 0.6
        assert report["metrics"]["val"]["recall"] == recall[precision >= 0.6].max()
    assert report["trials"][0]["score"] == pytest.approx(report["metrics"]["val"][report["metric"]])


def test_the_serving_model_keeps_its_threshold_when_the_positive_class_changes(fraud, tmp_path):
    first = sweep(fraud, tmp_path / "out", LOGISTIC, threshold=0.1)
    second = sweep(fraud, tmp_path / "out", {"t": tree(max_depth=1)}, positive_class="ok")
    holder = second["decision"]["holder_test"]
    frame = predicted(first, tmp_path / "out", "test")
    assert holder["accuracy"] == first["metrics"]["test"]["accuracy"]
    wanted = metrics.recall_score(frame["label"], frame["prediction"], pos_label="ok")
    assert holder["recall"] == pytest.approx(wanted)


def test_the_positive_class_stays_when_it_becomes_the_commoner(fraud, tmp_path):
    sweep(fraud, tmp_path / "out", LOGISTIC, threshold=0.2)
    frame = pd.read_csv(fraud["path"])
    frame[(frame["label"] == "fraud") | (frame.index < 100)].to_csv(fraud["path"], index=False)
    assert sweep(fraud, tmp_path / "out", LOGISTIC, threshold=0.2)["positive_class"] == "fraud"
    assert sweep(fraud, tmp_path / "out", LOGISTIC, name="other")["positive_class"] == "ok"


def test_recall_at_a_lower_precision_does_not_keep_the_alias(fraud, tmp_path):
    sweep(fraud, tmp_path / "out", LOGISTIC, threshold={"min_precision": 0.3})
    report = sweep(fraud, tmp_path / "out", LOGISTIC, threshold={"min_precision": 0.7})
    decision = report["decision"]
    assert decision["test"]["recall"] < decision["holder_test"]["recall"]
    assert report["promoted"] and decision["metric"] == "precision"


def test_a_threshold_that_cannot_be_had_is_refused(fraud, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(raydata.ConfigError, match="should be a probability between 0 and 1"):
        sweep(fraud, out, LOGISTIC, threshold=50)
    with pytest.raises(raydata.ConfigError, match="no class; did you mean 'fraud'"):
        sweep(fraud, out, LOGISTIC, positive_class="Fraud")
    quantities = write_rows(tmp_path / "r.csv") | {"target": "a"}
    with pytest.raises(raydata.ConfigError, match="needs samples that have one of two classes"):
        sweep(quantities, tmp_path / "other", LOGISTIC, threshold=0.5)
    with pytest.raises(raydata.RunError, match=r"no threshold reaches a precision of 0\.99"):
        sweep(fraud, out, {"t": tree(max_depth=1)}, threshold={"min_precision": 0.99})
