"""A filter keeps the rows that SQLite keeps, and is never run as code."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from helpers import ingest

import raydata

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "n": range(60),
        "rating": RNG.choice([0.1, 3.5, 4, 5, np.nan], 60),
        "the shop": RNG.choice(["a", "b `c`", "o'neil"], 60),
        "day": RNG.choice(["2024-01-31", "2024-02-01", "2024-03-15"], 60),
        "user": RNG.integers(5, 14, 60),
        "y": [0.5] * 60,
    }
)
CONDITIONS = {
    "rating >= 4": "rating >= 4",
    "not rating >= 4": "not rating >= 4",
    "rating == 0.1 or rating is None": "rating = 0.1 or rating is null",
    "3 < rating <= 4 and user != 7": "rating > 3 and rating <= 4 and user != 7",
    """`the shop` in ["o'neil", 'b `c`']""": """"the shop" in ('o''neil', 'b `c`')""",
    "user not in [5, 6] and user < 10.5": "user not in (5, 6) and user < 10.5",
    "day >= '2024-02-01' and rating is not None": "day >= '2024-02-01' and rating is not null",
}


def table(path, out, **options):
    return ingest({"kind": "table", "path": path, "target": "y", **options}, out)


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "partitions"])
def test_the_rows_are_those_of_sqlite(form, tmp_path):
    path = tmp_path / f"rows.{form}"
    database = sqlite3.connect(":memory:")
    ROWS.to_sql("rows", database)
    if form == "csv":
        ROWS.to_csv(path, index=False)
    elif form == "jsonl":
        ROWS.to_json(path, orient="records", lines=True)
    else:
        narrow = ROWS.astype({"rating": np.float32})
        narrow.to_parquet(path, partition_cols=["day"] if form == "partitions" else None)
    for condition, sql in CONDITIONS.items():
        data = table(
            path, tmp_path / "store", filter=condition, id_columns="user", drop_columns="rating"
        )
        wanted = [n for (n,) in database.execute(f"select n from rows where {sql}")]
        assert sorted(data.head(60)["n"].to_pylist()) == wanted, condition
        assert data.report["counts"]["rows_filtered_out"] == 60 - len(wanted)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("__import__('os').mkdir('ran') == 1", "is no condition"),
        ("rating = 4", "is no condition"),
        ("day > 2024-01-31", "dates go in quotes"),
        ("ratings > 4", "no column 'ratings' for `filter`"),
        ("`the shop` > 4", r"line \d+.*is no number"),
        ("rating > 'good'", "is a number, and 'good' is text"),
        ("day > 2024", "is a date, and 2024 is not"),
        ("rating > 9", "rows filtered out: 60"),
    ],
)
def test_what_cannot_be_compared_is_refused(condition, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    with pytest.raises(raydata.RaydataError, match=message):
        table("rows.csv", "store", filter=condition)
    assert not (tmp_path / "ran").exists()


def test_a_date_is_compared_with_seconds_and_with_no_other_unit(tmp_path):
    seconds = pd.DataFrame({"at": [1704067199, 1704067200], "y": 0.5})
    assert table(seconds, tmp_path, filter="at >= '2024-01-01'").head()["at"].to_pylist() == [
        1704067200
    ]
    milliseconds = 1704067200000
    digits = 20240101
    spreadsheet_days = 45292
    year = 2024
    for time in (milliseconds, digits, spreadsheet_days, year):
        with pytest.raises(raydata.InputError, match="does not look like seconds"):
            table(seconds.assign(at=time), tmp_path, filter="at < '2024-01-01'")


def test_each_dropped_event_is_counted_under_one_reason(public, tmp_path):
    path = public / "interactions/ml-latest-small/ratings.csv"
    config = {
        "kind": "sequences",
        "data_folder": path,
        "min_sequence_length": 10,
        "user_id_field": "userId",
    }
    config |= {"events": {"item_field": "movieId", "time_field": "timestamp", "k_core": 5}}
    config |= {"filter": "rating >= 4", "features_to_consider": "movieId"}
    data = ingest(config, tmp_path)
    counts = data.report["counts"]
    everything = pd.read_csv(path)
    core = liked = everything.query("rating >= 4")
    for _ in range(9):
        for column in ("userId", "movieId"):
            core = core[core.groupby(column)[column].transform("size") >= 5]
    short = core.groupby("userId")["userId"].transform("size") < 10
    assert counts["events_filtered_out"] == len(everything) - len(liked)
    assert counts["events_outside_k_core"] == len(liked) - len(core)
    assert (counts["events_in_short_rows"], counts["events"]) == (short.sum(), (~short).sum())
    assert "rating" not in data.report["fields"]
