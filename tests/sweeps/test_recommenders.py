"""A recommender that is split by time, from its sweep to its server."""

import shutil

import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from recommender_cases import TEST_START, VAL_START, log_config, ratings
from sweep_cases import family, served, sweep
from torch import nn

import raydata
from raydata.models import SASRec
from raydata.sweeps.registry import packing
from raydata.tasks.exposure import EXPOSURE


class WithRatings(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.inner = SASRec(data, dim=4, layers=1)

    def forward(self, batch):
        return self.inner(batch) * batch[0].transformed_sequences["rating"].float().mean()


def is_whole(number):
    return number == pytest.approx(round(number), abs=1e-9)


def events_in(log, start, stop):
    earlier = log[log.time < stop].groupby("user").filter(lambda events: len(events) >= 2)
    return int((earlier.time >= start).sum())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["SASRec", "SemanticSASRec"])
def test_a_sweep_scores_all_events_and_its_model_serves_strangers(model, tmp_path):
    log = ratings()
    out = tmp_path / "out"
    data = log_config(log, semantic=model == "SemanticSASRec")
    report = sweep(data, out, {"one": family("raydata.models", model, dim=4)}, epochs=1)
    for split, period in {"val": (VAL_START, TEST_START), "test": (TEST_START, 1000)}.items():
        hits = report["metrics"][split]["recall@10"] * events_in(log, *period)
        assert hits > 0
        assert is_whole(hits)
    shutil.rmtree(out / "store")
    request = pd.DataFrame({"user": [1, 2, 3], "film": [100, 7777, None], "time": [1, 1, None]})
    with pytest.warns(UserWarning, match="1 of its events, whose items the model does not know"):
        answer = served(out).predict(request, {"top_k": 1}).sort_values("user")
    counts = log[log.time < VAL_START].groupby("user").filter(lambda rows: len(rows) > 1).film
    counts = counts.value_counts()
    assert answer["by_popularity"].tolist() == [False, True, True]
    assert counts[answer["prediction"][1:]].tolist() == [counts.max()] * 2
    written = tmp_path / "answer.csv"
    request.to_csv(tmp_path / "request.csv", index=False)
    saved = raydata.load_model("m@staging", out)
    raydata.predict(saved, tmp_path / "request.csv", written, num_actors=0)
    assert pd.read_csv(written).groupby("user")["by_popularity"].all().tolist() == [0, 1, 1]


@pytest.mark.slow
def test_a_request_without_a_column_that_the_model_reads_is_bad_input(tmp_path):
    sweep(log_config(ratings()), tmp_path, {"one": {"model_class": WithRatings}}, epochs=1)
    with pytest.raises(MlflowException, match="reads 'rating', and the input lacks it") as caught:
        served(tmp_path).predict(pd.DataFrame({"user": [1], "film": [100], "time": [1]}))
    assert caught.value.get_http_status_code() == 400


@pytest.mark.slow
def test_promotion_leaves_out_the_events_that_the_serving_model_trained_on(tmp_path):
    log = ratings()
    space = {"one": family("raydata.models", "SASRec", dim=4, layers=1)}
    assert sweep(log_config(log), tmp_path, space, epochs=1)["promoted"]
    shutil.rmtree(tmp_path / "store")
    earlier_times = log_config(log, val_start=300, test_start=VAL_START)
    decision = sweep(earlier_times, tmp_path, space, epochs=1)["decision"]
    assert decision["left_out"] == events_in(log, VAL_START, TEST_START)
    assert decision["samples"] + decision["left_out"] == events_in(log, VAL_START, 1000)


@pytest.mark.slow
def test_the_limit_on_a_versions_keys_counts_events_and_not_histories(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_MAX_SAVED_SAMPLES", 60)
    space = {"one": family("raydata.models", "SASRec", dim=4, layers=1)}
    report = sweep(log_config(ratings()), tmp_path, space, epochs=1)
    assert sum(report["splits"].values()) < 60 < events_in(ratings(), 0, VAL_START)
    assert EXPOSURE not in raydata.load_model("m@staging", tmp_path).files
