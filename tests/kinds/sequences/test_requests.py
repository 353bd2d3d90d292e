"""What a recommender answers to histories that it cannot use, in whole or in part."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ingest, write_jsonl
from recommender_cases import VAL_START, Untrained, log_store, ratings

import raydata
from raydata.models import SASRec, SemanticSASRec

LOG = ratings()
TRAINING = LOG[LOG.time < VAL_START].groupby("user").filter(lambda events: len(events) >= 2)
COUNTS = TRAINING.film.value_counts()


def events(**columns):
    return {"user": [1, 1], "film": [100, 101], "time": [1, 2], "rating": [4, 5]} | columns


def assert_most_popular(answer):
    assert answer["by_popularity"].all()
    assert answer["rank"].tolist() == [1, 2, 3]
    assert COUNTS[answer["prediction"]].tolist() == COUNTS[:3].tolist()
    assert answer["probability"].tolist() == pytest.approx((COUNTS[:3] / len(TRAINING)).tolist())


@pytest.mark.parametrize("build", [SASRec, SemanticSASRec])
def test_a_history_without_a_known_item_gets_the_most_popular_ones(build, tmp_path):
    trained = Untrained(log_store(LOG, tmp_path / "s", build is SemanticSASRec), build)
    request = {
        "user": [1, 1, 2, 2, 3, 4],
        "film": [100, 101, 7777, 8888, None, -1],
        "time": [1, 2, 3, 4, None, 5],
    }
    answer = trained.predict(request)
    for user in (2, 3, 4):
        assert_most_popular(answer[answer.user == user])
    alone = trained.predict(events())
    assert not alone["by_popularity"].any()
    pd.testing.assert_frame_equal(answer[answer.user == 1].reset_index(drop=True), alone)
    assert_most_popular(trained.predict({"user": ["new"], "film": [None]}))
    assert_most_popular(trained.predict({"user": ["new"], "film": ["what?"], "time": [1]}))
    (tmp_path / "new.csv").write_text("user,film,time\n5,,\n6,,\n")
    assert_most_popular(trained.predict(tmp_path / "new.csv").query("user == 6"))
    with pytest.raises(raydata.InputError, match="film"):
        trained.predict({"user": [1], "movie": [100], "time": [1]})
    with pytest.raises(raydata.InputError, match="an event has no value"):
        trained.predict(events(time=[1, None]))


def test_a_user_whose_events_are_all_filtered_out_gets_the_most_popular_items(tmp_path):
    data = log_store(LOG.assign(rating=5), tmp_path / "s", filter="rating >= 4")
    answer = Untrained(data, SASRec).predict(events(user=[1, 2], rating=[5, 1]))
    assert not answer[answer.user == 1]["by_popularity"].any()
    assert_most_popular(answer[answer.user == 2])


def histories_store(tmp_path, name=str, **options):
    rows = [
        {"user": user, "items": [name(item) for item in items], "stars": [3] * 3, "age": 30}
        for user, items in enumerate([[2, 4, 6], [2, 4, 8], [2, 10, 12]])
    ]
    config = {"kind": "sequences", "data_folder": write_jsonl(tmp_path / "h.jsonl", rows)}
    config |= {"user_id_field": "user", "min_sequence_length": 2, "labels": "next_item"}
    return ingest(config | {"id_fields": "items"} | options, tmp_path / "s")


@pytest.mark.parametrize("name", [int, "i{}".format], ids=["integers", "text"])
def test_empty_histories_are_answered_in_the_order_of_the_input(name, tmp_path):
    trained = Untrained(histories_store(tmp_path, name), SASRec)
    rows = [{"user": 9, "items": []}, {"user": 8, "items": [name(4)]}, {"user": 7}]
    answer = trained.predict(write_jsonl(tmp_path / "new.jsonl", rows), top_k=1)
    assert answer[["user", "by_popularity"]].values.tolist() == [[9, True], [8, False], [7, True]]
    for items in ([], None):
        answer = trained.predict({"user": [1], "items": [items]}, top_k=2)
        assert answer["prediction"].tolist() == [name(2), name(4)]
    with pytest.raises(raydata.InputError, match="has no field 'items'"):
        trained.predict({"user": [1], "films": [[name(4)]]})
    (tmp_path / "new.csv").write_text(f"user,items\n1,{name(4)}\n2,\n")
    assert trained.predict(tmp_path / "new.csv", top_k=1)["by_popularity"].tolist() == [False, True]


def recommendable(trained, request):
    return set(trained.predict(request, top_k=1000)["prediction"])


def test_only_items_that_training_showed_are_recommended(tmp_path):
    data = log_store(LOG, tmp_path / "s", sequence_length=1)
    shown = set(TRAINING.sort_values("time").groupby("user").tail(2).film)
    assert shown < set(TRAINING.film) < set(LOG.film)
    request = events(film=[min(shown), 135])
    assert recommendable(Untrained(data, SASRec), request) == shown - {min(shown)}
    assert_most_popular(Untrained(data, SASRec).predict(events(film=[134, 135])))
    sliding = log_store(LOG, tmp_path / "s", sequence_length=1, window_stride=1)
    assert recommendable(Untrained(sliding, SASRec), request) == set(TRAINING.film) - {min(shown)}


def test_gaps_between_integer_ids_are_no_items(tmp_path):
    trained = Untrained(histories_store(tmp_path, int), SASRec)
    assert recommendable(trained, {"user": [1], "items": [[2]]}) == {4, 6, 8, 10, 12}


def test_features_and_semantic_ids_make_new_items_known(tmp_path):
    films = pd.DataFrame({"film": range(100, 136), "year": np.linspace(0, 1, 36)})
    items = ingest({"kind": "items", "data_folder": films, "item_id_field": "film"}, tmp_path / "i")
    featured = Untrained(log_store(LOG, tmp_path / "f", item_features=items), SASRec)
    assert recommendable(featured, events()) == set(LOG.film) - {100, 101}
    semantic = Untrained(log_store(LOG, tmp_path / "s", semantic=True), SemanticSASRec)
    assert recommendable(semantic, events()) == set(films.film) - {100, 101}


@pytest.mark.parametrize("build", [SASRec, SemanticSASRec])
def test_a_request_needs_no_column_that_the_model_ignores(build, tmp_path):
    options = {"features_to_consider": ["film", "stars"], "feature_map": {"rating": "stars"}}
    trained = Untrained(log_store(LOG, tmp_path / "s", build is SemanticSASRec, **options), build)
    whole = trained.predict(events())
    without = {name: column for name, column in events().items() if name != "rating"}
    for request in (without, events(rating=[None, 4]), events(rating=["good", "bad"])):
        pd.testing.assert_frame_equal(trained.predict(request), whole)


class Reading(torch.nn.Module):
    """Keeps what `read` takes from a batch's fields."""

    def __init__(self, data, read):
        super().__init__()
        self.inner = SASRec(data)
        self.read = read

    def forward(self, batch):
        self.values = self.read(batch[0].transformed_sequences)
        return self.inner(batch)


@pytest.mark.parametrize("semantic", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda fields: fields["rating"],
        lambda fields: fields.get("rating"),
        lambda fields: "rating" in fields and fields["rating"],
        lambda fields: {**fields}["rating"],
        lambda fields: dict(fields.items())["rating"],
    ],
    ids=["key", "get", "in", "copy", "items"],
)
def test_a_model_that_reads_a_column_gets_no_filler(read, semantic, tmp_path):
    trained = Untrained(log_store(LOG, tmp_path / "s", semantic), lambda data: Reading(data, read))
    trained.predict(events())
    assert trained.model.values[0, :: 1 + semantic][:2].tolist() == [4, 5]
    with pytest.raises(raydata.InputError, match="reads 'rating', and the input lacks it"):
        trained.predict({"user": [1], "film": [100], "time": [1]})


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"stars": [[3, None]]}, "'stars', and some of its values are missing"),
        ({"stars": [None]}, "'stars', and some of its values are missing"),
        ({"age": [None]}, "'age', and some of its values are missing"),
        ({"stars": [[3.5, 4]]}, "it has fractions"),
        ({"stars": [["good", "bad"]]}, "it has text"),
        ({"stars": [3]}, "it has one value for a user"),
        ({"age": [[1, 2, 3]]}, "it has 3 values for a user. Give 1"),
    ],
)
def test_values_that_training_had_none_of_reach_no_model(changes, problem, tmp_path):
    trained = Untrained(histories_store(tmp_path), lambda data: Reading(data, dict))
    request = {"user": [1], "items": [["2", "4"]], "stars": [[3, 3]], "age": [30]}
    with pytest.raises(raydata.InputError, match=problem):
        trained.predict(request | changes)
    assert trained.predict(request | changes | {"items": [[]], "stars": [[]]})[
        "by_popularity"
    ].all()


def test_missing_values_and_new_categories_come_as_in_training(tmp_path):
    log = LOG.assign(rating=LOG.rating.where(LOG.rating > 1) / 2, genre="drama")
    trained = Untrained(log_store(log, tmp_path / "s"), lambda data: Reading(data, dict))
    trained.predict(events(rating=[None, 2], genre=["drama", "opera"]))
    np.testing.assert_array_equal(trained.model.values["rating"][0, :2], [np.nan, 2])
    assert trained.model.values["genre"][0, :2].tolist() == [1, 0]
    assert trained.job.findings.warnings == ["1 values of 'genre' are new, and count as missing."]


def test_a_model_without_counts_takes_them_from_its_store_while_that_lasts(tmp_path):
    data = log_store(LOG, tmp_path / "s")
    del data.content["item_counts"]  # as in version 0.1.0
    request = events(user=[1, 2], film=[100, 7777])
    assert_most_popular(Untrained(data, SASRec).predict(request).query("user == 2"))
    for chunk in data.content["splits"]["train"]["chunks"]:
        shutil.move(data.shards.uri(chunk["file"]["shard"]), tmp_path)
    trained = Untrained(data.with_options(), SASRec)
    assert set(trained.predict(request)["user"]) == {1}
    assert (
        "1 of its histories, which have no known item"
        in trained.job.findings.rejected[-1]["reason"]
    )
    assert trained.predict(events(film=[7777, 8888])).empty


def test_a_request_is_read_by_the_rules_of_training(tmp_path):
    dates = pd.to_datetime(LOG.time.astype(int), unit="s")
    log = LOG.assign(genre="Drama", time=dates)
    trained = Untrained(log_store(log, tmp_path / "s"), lambda data: Reading(data, dict))
    times = ["1970-01-01 00:00:01.5", "1970-01-01 00:00:02"]
    trained.predict(events(film=["100.0", "101"], genre=["DRAMA", " drama"], time=times))
    seen = {name: values[0, :2].tolist() for name, values in trained.model.values.items()}
    assert (seen["film"], seen["genre"], seen["time"]) == ([1, 2], [1, 1], [1, 2])
    assert not trained.job.findings.warnings
    del trained.data.content["categories"]  # as in an earlier release's store
    trained.predict(events(genre=["DRAMA", "Drama"], time=times))
    assert trained.model.values["genre"][0, :2].tolist() == [0, 1]


class Fields(torch.nn.Module):
    """Answers with each item's `x`, and keeps the names of its fields."""

    def __init__(self, data):
        super().__init__()

    def forward(self, batch):
        self.names = list(batch.transformed_features)
        return batch.transformed_features["x"]


def test_new_items_are_neither_split_nor_judged_by_their_ids(tmp_path):
    rows = pd.DataFrame({"id": ["a", "b"], "x": [1e9 + 0.25, 1e9], "split": ["train", "test"]})
    data = ingest({"kind": "items", "data_folder": rows, "item_id_field": "id"}, tmp_path / "s")
    trained = Untrained(data, Fields)
    for request in (rows.assign(id=["NULL", "b"]), rows.drop(columns="split")):
        assert trained.predict(request, top_k=None)["id"].tolist() == request["id"].tolist()
        assert trained.model.names == ["x"]
