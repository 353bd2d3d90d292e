import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import epoch, ingest

import raydata
from raydata.cli.first_config import write_config

EVENTS = {"item_field": "item", "time_field": "time"}


@pytest.fixture
def log():
    rng = np.random.default_rng(0)
    columns = {"user": rng.integers(0, 150, 900), "item": rng.zipf(1.3, 900) % 200}
    return pd.DataFrame(columns | {"time": rng.integers(0, 30, 900)}).assign(x=lambda d: d.item / 2)


def make(tmp_path, log, events=None, num_actors=0, **options):
    log.to_csv(tmp_path / "log.csv", index=False)
    config = {"kind": "sequences", "data_folder": tmp_path / "log.csv", "user_id_field": "user"}
    config |= {"events": EVENTS | (events or {}), "min_sequence_length": 1, "keep_user_id": True}
    return ingest(
        config | {"task_bytes": 2000} | options, tmp_path / "store", num_actors=num_actors
    )


def histories(data, split="train"):
    ids = data.id_map()
    by_user = {}
    for inputs, _ in epoch(data, 256, split=split, shuffle=False):
        fields = inputs.transformed_sequences
        for row, user in enumerate(inputs.user_id_list.tolist()):
            count = int(inputs.mask[row].sum())
            by_user[user] = [int(ids[token]) for token in fields[data.item_field][row, :count]]
            if "x" in fields:
                assert (2 * fields["x"][row, :count]).tolist() == by_user[user]
    return by_user


def by_pandas(log, order=("time",)):
    return log.sort_values(list(order), kind="stable").groupby("user").item.apply(list).to_dict()


@pytest.mark.slow
def test_ties_keep_the_order_of_the_rows_with_any_number_of_actors(tmp_path, log, cluster):
    assert histories(make(tmp_path, log, num_actors=2)) == by_pandas(log)


@pytest.mark.parametrize("task_bytes", [500, 4000, None])
def test_ties_keep_the_order_of_the_rows_with_any_number_of_tasks(tmp_path, log, task_bytes):
    assert histories(make(tmp_path, log[::-1], task_bytes=task_bytes)) == by_pandas(log[::-1])


def test_ties_go_by_item_if_asked(tmp_path, log):
    data = make(tmp_path, log[::-1], {"tie_break": "item"})
    assert histories(data) == by_pandas(log, ["time", "item"])


def test_the_k_core_is_the_fixed_point(tmp_path, log):
    core = log
    rounds = 0
    while True:
        keep = core.groupby("user").x.transform("size") >= 4
        keep &= core.groupby("item").x.transform("size") >= 4
        if keep.all():
            break
        core = core[keep]
        rounds += 1
    data = make(tmp_path, log, {"k_core": 4})
    assert rounds > 2 and histories(data) == by_pandas(core)
    assert data.report["counts"]["events_outside_k_core"] == len(log) - len(core)


def test_two_spellings_of_a_number_are_one_item_unless_the_column_is_declared(tmp_path):
    items = ["2", "2", "2.0", "7", "7", "7.0", "7.0"]
    log = pd.DataFrame({"user": 1, "item": items, "time": range(7)})
    assert histories(make(tmp_path, log, {"k_core": 3})) == {1: [2, 2, 2, 7, 7, 7, 7]}
    data = make(tmp_path, log, {"k_core": 2}, text={"types": {"item": "text"}})
    assert data.head()["item"].to_pylist() == [["2", "2", "7", "7", "7.0", "7.0"]]


def test_a_split_by_time_keeps_the_future_out_and_labels_only_its_window(tmp_path, log):
    dated = log.assign(
        time=(pd.Timestamp("2024-01-01") + pd.to_timedelta(log.time, "D")).dt.strftime("%d.%m.%Y")
    )
    data = make(tmp_path, dated, split="time", val_start="2024-01-21", test_start="2024-01-26")
    assert histories(data) == by_pandas(log[log.time < 20])
    known = by_pandas(log[log.time < 25])
    window = by_pandas(log[log.time.between(20, 24)])
    assert histories(data, "val") == {user: known[user] for user in window if len(known[user]) > 1}
    ((inputs, targets),) = epoch(data.with_options(labels="next_item"), 999, split="val")
    asked = [i for u in inputs.user_id_list.tolist() for i in known[u][1:][-len(window[u]) :]]
    assert [int(data.id_map()[token]) for token in targets.labels["item"]] == asked
    by_ratio = histories(make(tmp_path, log, split="time", test_ratio=0.2))
    assert sum(map(len, by_ratio.values())) == pytest.approx(720, abs=35)


def test_a_short_window_needs_no_event_in_most_buckets(tmp_path, log):
    late = log.assign(time=log.time.where(log.index != 6, 99))
    user = int(late.user[6])
    data = make(tmp_path, late, split="time", test_start=99)
    assert histories(data, "test") == {user: by_pandas(late)[user]}
    with pytest.raises(raydata.RaydataError, match=r"The test split of .* is empty"):
        make(tmp_path, late, split="time", test_start=100)


def test_an_event_without_a_time_names_its_line(tmp_path, log):
    with pytest.raises(raydata.InputError, match="line 8, column 'time'"):
        make(tmp_path, log.assign(time=log.time.where(log.index != 6)))


def test_movielens(public, tmp_path):
    path = public / "interactions/ml-latest-small/ratings.csv"
    config = {"kind": "sequences", "data_folder": path, "user_id_field": "userid"}
    config |= {"events": {"item_field": "movieId", "time_field": "timestamp"}}
    data = ingest(config | {"keep_user_id": True, "sequence_length": 2700}, tmp_path)
    assert (data.report["rows"], data.report["counts"]["events"]) == (610, 100_836)
    log = pd.read_csv(path).set_axis(["user", "item", "rating", "time"], axis=1)
    assert histories(data) == by_pandas(log)


@pytest.mark.parametrize("clock", ["%H:%M:%S", "%-I:%M %p", None])
def test_a_time_of_day_orders_the_events_of_its_date(tmp_path, log, clock):
    moments = pd.Timestamp("2024-01-30") + pd.to_timedelta(log.time * 170, unit="min")
    times = moments.dt.strftime(clock) if clock else moments.dt.time
    rows = log.assign(date=moments.dt.date, time=times)
    path = tmp_path / "log"
    (rows.to_csv if clock else rows.to_parquet)(path, index=False)
    events = {"item_field": "item", "time_field": "date"}
    config = {"kind": "sequences", "data_folder": path, "user_id_field": "user", "events": events}
    with pytest.raises(raydata.InputError, match="`time_of_day_field: time`"):
        ingest(config, tmp_path / "store")
    write_config(str(path), str(tmp_path / "first.yaml"), (), None)
    first = yaml.safe_load((tmp_path / "first.yaml").read_text())
    data = ingest(config | {"events": first["events"], "keep_user_id": True}, tmp_path / "store")
    assert histories(data) == by_pandas(log)


def test_numbered_files_are_in_the_order_of_their_numbers(tmp_path, log):
    (tmp_path / "parts").mkdir()
    for number in range(12):
        log[75 * number :][:75].to_csv(tmp_path / "parts" / f"part-{number}.csv", index=False)
    assert histories(make(tmp_path, log, data_folder=tmp_path / "parts")) == by_pandas(log)


@pytest.mark.parametrize("column", ["user", "item", "time"])
def test_the_filter_that_a_gap_calls_for_works(tmp_path, log, column):
    gappy = log.astype({column: "Int64"})
    gappy.loc[3, column] = None
    with pytest.raises(raydata.InputError, match=f"`filter: {column} is not None`"):
        make(tmp_path, gappy)
    assert histories(make(tmp_path, gappy, filter=f"{column} is not None")) == by_pandas(
        log.drop(3)
    )
