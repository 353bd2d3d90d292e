"""Two models are compared only on the events and items that neither has seen."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ingest
from recommender_cases import TEST_START, Untrained, log_store, ratings

from raydata.kinds.registry import objective_type
from raydata.models import SASRec
from raydata.tasks import exposure
from raydata.tasks.jobs import Job
from raydata.tasks.objective import Incomparable

LOG = ratings(60)
UNTIMED = {"split": None, "val_start": None, "test_start": None}
SPLITS = {
    "time": {},
    "earlier times": {"val_start": 300, "test_start": 550},
    "last items": UNTIMED | {"split": "leave_one_out"},
    "users": UNTIMED | {"val_ratio": 0.1, "test_ratio": 0.4},
    "other users": UNTIMED | {"val_ratio": 0.1, "test_ratio": 0.4, "split_seed": 1},
}


def seen_events(data):
    """Every (user, film) that a history of `train` or `val` has."""
    rows = [row for split in ("train", "val") for row in data.head(10**6, split).to_pylist()]
    return {(row["user"], film) for row in rows for film in row["film"]}


def scored_events(data):
    start = data.config.test_start
    return [
        (row["user"], film)
        for row in data.head(10**6, "test").to_pylist()
        for film, time in zip(row["film"], row["time"], strict=True)
        if (time >= start if start else time == row["time"][-1])
    ]


def overlap(today, rival, scratch):
    return exposure.overlap(objective_type(today.kind)(today), rival, Job(str(scratch), 7, 0))


def small(data):
    return SASRec(data, dim=4, layers=1)


@pytest.mark.parametrize("then", ["time", "last items", "users"])
def test_just_the_seen_events_are_left_out_after_growth_and_any_change_of_split(then, tmp_path):
    earlier = LOG[(LOG.time < 900) & (LOG.film != 101)]
    rival = Untrained(log_store(earlier, tmp_path / "then", **SPLITS[then]), small)
    events = seen_events(rival.data)
    users = {user for user, _ in events}
    left_out = 0
    for now, options in SPLITS.items():
        today = log_store(LOG, tmp_path / now, semantic=now == "earlier times", **options)
        scored = scored_events(today)
        wanted = [
            user in users if "users" in now else (user, film) in events for user, film in scored
        ]
        exposure = overlap(today, rival, tmp_path)
        assert exposure.seen.tolist() == wanted, now
        assert not exposure.doubtful.any()
        left_out += sum(wanted)
    assert left_out


def test_a_repeat_of_an_item_that_the_user_had_in_training_is_a_new_event(tmp_path):
    rival = Untrained(log_store(LOG, tmp_path / "then"), small)
    repeats = LOG[LOG.time < 400].groupby("user").filter(lambda events: len(events) > 1)
    today = log_store(pd.concat([LOG, repeats.assign(time=repeats.time + 1000)]), tmp_path / "now")
    assert not overlap(today, rival, tmp_path).seen.any()


def test_items_with_the_same_digits_are_known_again_under_plain_ids(tmp_path):
    digits = pd.DataFrame({"film": range(100, 136), "first": np.arange(36) // 2, "second": 0})
    earlier = log_store(LOG, tmp_path / "then", semantic=True, semantic_id_map=digits)
    today = log_store(LOG, tmp_path / "now", **SPLITS["earlier times"])
    seen = overlap(today, Untrained(earlier, small), tmp_path).seen
    trained_on = LOG[LOG.time < TEST_START].groupby("user").filter(lambda events: len(events) > 1)
    trained_on = set(zip(trained_on.user, trained_on.film, strict=True))
    wanted = np.array([event in trained_on for event in scored_events(today)])
    assert wanted.any()
    assert seen[wanted].all()


def test_only_the_flagged_events_are_scored(tmp_path):
    data = log_store(LOG, tmp_path / "s")
    trained = Untrained(data, small)
    whole = trained.outcomes_on(data, "test", tmp_path)
    only = np.arange(len(whole["rank"])) % 3 == 1
    job = Job(str(tmp_path), 7, 0, only=only)
    some = trained.outcomes(trained.objective().batches_for(trained, "test", job))
    np.testing.assert_allclose(some["loss"], whole["loss"][only], rtol=1e-5)


def without_odd_users(events):
    return {name: column[events["user"] % 2 == 0] for name, column in events.items()}


def test_a_rival_that_reads_the_files_another_way_gets_the_same_events_or_none(tmp_path):
    whole = log_store(LOG, tmp_path / "whole")
    even = log_store(LOG, tmp_path / "even", preprocessing_functions=without_odd_users)
    rival = Untrained(whole, small)
    is_even = np.array([user % 2 == 0 for user, _ in scored_events(whole)])
    wanted = rival.outcomes_on(whole, "test", tmp_path)["loss"][is_even]
    np.testing.assert_allclose(rival.outcomes_on(even, "test", tmp_path)["loss"], wanted, rtol=1e-5)
    assert overlap(even, rival, tmp_path).seen.tolist() == [False] * len(wanted)
    with pytest.raises(Incomparable, match=f"change or leave out {sum(~is_even)} of the"):
        Untrained(even, small).outcomes_on(whole, "test", tmp_path)


def test_users_under_another_field_are_in_doubt(tmp_path):
    log = LOG.assign(account=LOG.user + 1000)
    rival = Untrained(log_store(log, tmp_path / "then"), small)
    assert overlap(log_store(log, tmp_path / "now", user_id_field="account"), rival, tmp_path)[
        1
    ].all()


class Price(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(1, 1)

    def loss(self, batch):
        return batch.transformed_features["price"]


def test_items_that_a_model_has_seen_are_left_out_after_another_seed(tmp_path):
    def catalogue(count, seed):
        frame = pd.DataFrame({"id": [f"i{n}" for n in range(count)], "price": np.arange(count) / 1})
        config = {"kind": "items", "data_folder": frame, "item_id_field": "id", "chunk_rows": 9}
        options = {"val_ratio": 0.2, "test_ratio": 0.4, "split_seed": seed}
        return ingest(config | options, tmp_path / str(seed))

    rival = Untrained(catalogue(80, 0), Price)
    today = catalogue(100, 1)
    seen = pd.concat(rival.data.head(100, split).to_pandas() for split in ("train", "val"))
    test = today.head(100, "test").to_pandas()
    flags = overlap(today, rival, tmp_path).seen
    assert flags.tolist() == test.id.isin(seen.id).tolist()
    assert 0 < flags.sum() < len(test)
    job = Job(str(tmp_path), 7, 0, only=~flags)
    evaluation = objective_type("items")(today).score(rival, "test", job)
    assert evaluation.samples == sum(~flags)
    assert evaluation.metrics["loss"] == pytest.approx(test.price[~flags].mean())
