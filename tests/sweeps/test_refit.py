"""`refit` trains on every sample, and its scores and comparisons are those from before it."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest
from sklearn.linear_model import LogisticRegression
from sweep_cases import family, sweep, tree, write_rows
from sweeps.test_promotion import episodes, links, mixed_tables, nodes, relations, videos

import raydata
import raydata.models
from raydata.kinds.registry import objective_type
from raydata.tasks.exposure import Exposure
from raydata.tasks.jobs import Job

LOGISTIC = {"logistic": family("sklearn.linear_model", "LogisticRegression", max_iter=1000)}


def by_time(path, count=300, **options):
    """The last ten rows have users that none before them has."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=999), "user": np.arange(999) % 7})[:count]
    frame["label"] = (frame["x"] + rng.normal(size=999)[:count] > 0).astype(int)
    frame.loc[count - 10 :, "user"] += 100
    frame.assign(at=frame.index).to_csv(path, index=False)
    config = {"kind": "table", "path": str(path), "target": "label"}
    return config | {"split": "time", "time_column": "at", **options}


def events(folder, **options):
    """The item 99 comes only at the very end of three histories."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"user": np.arange(400) % 40, "item": rng.integers(1, 30, 400)})
    frame.loc[397:, "item"] = 99
    frame.assign(at=frame.index).to_csv(folder / "log.csv", index=False)
    config = {"kind": "sequences", "data_folder": folder / "log.csv", "user_id_field": "user"}
    config |= {"events": {"item_field": "item", "time_field": "at"}, "sequence_length": 16}
    return config | {"labels": "next_item", **options}


class Counting(torch.nn.Module):
    """Its weights say how many rows it was trained on."""

    def __init__(self, data):
        super().__init__()
        self.mlp = raydata.models.MLP(data, hidden=4)
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))

    def forward(self, batch):
        if self.training:
            self.rows += len(batch["features"])
        return self.mlp(batch)


def test_a_refitted_estimator_is_the_one_that_all_rows_give(tmp_path):
    out = tmp_path / "out"
    report = sweep(by_time(tmp_path / "rows.csv"), out, LOGISTIC, refit=True)
    rows = pd.read_csv(tmp_path / "rows.csv")
    saved = raydata.load_model("m@staging", out)
    for model, count in ((saved, 300), (saved.scored, report["splits"]["train"])):
        oracle = LogisticRegression(max_iter=1000)
        oracle.fit(rows[["x", "user"]][:count].to_numpy(np.float32), rows["label"][:count])
        np.testing.assert_allclose(model.model.coef_, oracle.coef_, atol=1e-3)
    assert report["refit"] == {"samples": 300}
    assert raydata.evaluate(saved.scored, report["store"]) == report["metrics"]["test"]
    assert raydata.list_versions("m", out)[0]["refit"]
    assert "before its refit" in (out / "report.html").read_text()


def test_a_winner_that_misses_a_gate_is_not_refitted(tmp_path):
    data = by_time(tmp_path / "rows.csv")
    report = sweep(data, tmp_path / "out", LOGISTIC, refit=True, min_test_accuracy=0.999)
    assert report["refit"] is None and not raydata.list_versions("m", tmp_path / "out")[0]["refit"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["xgboost.XGBClassifier", "lightgbm.LGBMClassifier"], ids=["xgboost", "lightgbm"]
)
def test_a_booster_that_stopped_early_is_refitted_for_as_many_rounds(name, tmp_path):
    package, _, model_class = name.partition(".")
    pytest.importorskip(package)
    space = {"b": family(package, model_class, n_estimators=500, early_stopping_rounds=3)}
    sweep(by_time(tmp_path / "rows.csv"), tmp_path / "out", space, refit=True)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    if package == "xgboost":
        rounds = saved.model.get_booster().num_boosted_rounds()
        assert rounds == saved.scored.model.best_iteration + 1
    else:
        rounds = saved.model.booster_.current_iteration()
        assert rounds == saved.scored.model.best_iteration_
    assert 0 < rounds < 100


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_torch_model_is_refitted_for_its_best_epochs_and_learns_the_newest_ids(
    workers, tmp_path, request
):
    if workers:
        request.getfixturevalue("cluster")
    data = by_time(tmp_path / "rows.csv", id_columns=["user"])
    options = {"epochs": 3, "global_batch_size": 20, "refit": True, "num_workers": workers}
    report = sweep(data, tmp_path / "out", {"c": {"model_class": Counting}}, **options)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    assert saved.model.rows == report["best"]["epoch"] * 300 // max(workers, 1)
    assert saved.data.id_map("user") == [None, *range(7), *range(100, 107)]
    assert len(saved.scored.data.id_map("user")) == 8
    chances = saved.predict({"x": [0.0, 0.0], "user": [100, 555]})["probability_1"].to_pylist()
    assert chances[0] != chances[1]


@pytest.mark.slow
def test_tomorrow_compares_and_starts_from_the_model_before_its_refit(tmp_path):
    out = tmp_path / "out"
    forest = {"f": family("sklearn.ensemble", "RandomForestClassifier", n_estimators=10)}
    first = sweep(by_time(tmp_path / "rows.csv", 600), out, forest, refit=True)
    second = sweep(by_time(tmp_path / "rows.csv", 610), out, LOGISTIC, refit=True)
    test = raydata.open(second["store"]).head(999, "test").to_pandas()
    saved = raydata.load_model("m@1", out)
    accuracies = [
        np.mean(model.predict(test)["prediction"].to_numpy() == test["label"])
        for model in (saved.scored, saved)
    ]
    decision = second["decision"]
    assert decision["samples"] == len(test) and second["promoted"]
    assert decision["holder_test"]["accuracy"] == pytest.approx(accuracies[0])
    assert accuracies[1] > decision["test"]["accuracy"]  # it knows them by heart
    assert "version 1 before its refit" in decision["reason"]
    with pytest.raises(raydata.InputError, match="was refitted on all of `test`"):
        raydata.evaluate(saved, raydata.open(first["store"], version=1))

    data = by_time(tmp_path / "rows.csv", 610, normalize="standard")
    options = {"name": "net", "refit": True, "warm_start": "net@staging", "epochs": 1}
    cold = sweep(data, out, {"mlp": family("raydata.models", "MLP")}, **options)
    frozen = sweep(data, out, {"mlp": family("raydata.models", "MLP", lr=0)}, **options)
    assert frozen["metrics"] == cold["metrics"] and "seen_by_warm_start" not in frozen


def test_promotion_needs_the_margin(tmp_path):
    rows = write_rows(tmp_path / "rows.csv")
    out = tmp_path / "out"
    sweep(rows, out, {"t": family("sklearn.dummy", "DummyClassifier")})
    short = sweep(rows, out, {"t": tree(max_depth=1)}, min_gain=0.9)
    decision = short["decision"]
    assert not short["promoted"] and decision["reason"].endswith("`min_gain` is 0.9")
    gain = decision["test"]["accuracy"] - decision["holder_test"]["accuracy"]
    assert sweep(rows, out, {"t": tree(max_depth=1)}, min_gain=gain)["promoted"]
    worse = {"t": family("sklearn.dummy", "DummyClassifier", strategy="most_frequent")}
    assert not sweep(rows, out, worse, min_gain=-gain + 0.01)["promoted"]
    assert sweep(rows, out, worse, min_gain=-gain)["promoted"]


@pytest.mark.parametrize(
    "split",
    [
        {"split": "leave_one_out"},
        {"split": "time", "val_ratio": 0.2, "test_ratio": 0.2, "window_stride": 4},
        {"val_ratio": 0.2, "test_ratio": 0.2},
    ],
    ids=["leave_one_out", "time", "users"],
)
def test_a_refit_on_histories_has_each_event_as_a_label_once(split, tmp_path):
    data = ingest(events(tmp_path, keep_user_id=True, **split), tmp_path / "store")
    whole = objective_type("sequences")(data).all_in_train()
    ids = whole.id_map()
    labels = [
        (int(inputs.user_id_list[row]), int(ids[token]))
        for inputs, targets in epoch(whole, 16, drop_last=False)
        for (row, _), token in zip(
            targets.label_location["item"], targets.labels["item"], strict=True
        )
    ]
    log = pd.read_csv(tmp_path / "log.csv")[40:]  # a user's first event is no label
    assert sorted(labels) == sorted(zip(log["user"], log["item"], strict=True))


def histories(folder):
    return events(folder, split="leave_one_out"), family("raydata.models", "SASRec", dim=8), 0, 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [videos, episodes, mixed_tables, nodes, links, relations, histories]
)
def test_each_kind_refits_on_all_its_samples_and_outlives_a_prune(case, tmp_path):
    config, model, _, _ = case(tmp_path)
    out = tmp_path / "out"
    report = sweep(config, out, {"m": model}, epochs=1, global_batch_size=8, refit=True)
    data = raydata.open(report["store"])
    objective = objective_type(data.kind)(data)
    job = Job(str(tmp_path / "tmp"), 16, 0)
    whole = objective.all_in_train()
    assert whole.splits == {"train": report["refit"]["samples"]}
    every = next(iter(Exposure.of(objective, data, job).keys.values()))
    in_train = next(iter(type(objective)(whole).sample_keys("train", data, job).values()))
    assert sorted(in_train) == sorted(every)

    if case is not mixed_tables:  # whose manifest only names its sources
        ingest(data.manifest["config"], data.uri, prune=True)
    saved = raydata.load_model("m@staging", out)
    before, after = (model.model.state_dict() for model in (saved.scored, saved))
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert raydata.evaluate(saved.scored, data) == pytest.approx(report["metrics"]["test"])
    with pytest.warns(UserWarning, match="that the model has trained on"):
        assert np.isfinite(raydata.evaluate(saved, data, split="test")["loss"])
    if case is histories:
        asked = {"user": [1], "item": [3], "at": [0]}
        assert 99 in saved.predict(asked, top_k=99)["prediction"].to_pylist()
        assert 99 not in saved.scored.predict(asked, top_k=99)["prediction"].to_pylist()
