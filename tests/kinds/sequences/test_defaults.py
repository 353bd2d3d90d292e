"""With no option set, histories and items keep their values, and held-out events stay held out."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest, write_jsonl

import raydata
from raydata.cli.first_config import write_config

pytestmark = pytest.mark.usefixtures("no_report_page")

EVENTS = {"item_field": "item", "time_field": "time"}


@pytest.fixture
def make(tmp_path):
    def make(rows, kind="sequences", store="store", **options):
        path = tmp_path / f"{store}.rows"
        if isinstance(rows, str):
            path.write_text(rows)
        elif isinstance(rows, list):
            write_jsonl(path, rows)
        else:
            path = rows
        config = {"user_id_field": "user", "keep_user_id": True}
        config = {"item_id_field": "item"} if kind == "items" else config
        return ingest({"kind": kind, "data_folder": path} | config | options, tmp_path / store)

    return make


def field(data, name):
    """Its values in the batches of `train`, without padding."""
    (batch,) = epoch(data, 1000, shuffle=False)
    if data.kind == "items":
        return batch.transformed_features[name]
    values = batch[0].transformed_sequences[name]
    return values[batch[0].mask == 1] if values.ndim == 2 else values


def by_user(data, split, name="item"):
    rows = data.head(1000, split).to_pydict()
    return dict(zip(rows["user"], rows[name], strict=True))


def asked(data, split):
    """The user and the item of each label."""
    ((inputs, targets),) = epoch(data, 1000, split=split, shuffle=False)
    users = inputs.user_id_list[targets.label_location["item"][:, 0]].tolist()
    items = data.values_of("item", targets.labels["item"].numpy()).to_pylist()
    return sorted(zip(users, items, strict=True))


@pytest.mark.parametrize(
    ("options", "shortest"),
    [
        ({}, 1),
        ({"labels": "random_mask"}, 1),
        ({"labels": "next_item"}, 2),
        ({"labels": {"next_k": 3}}, 4),
        ({"split": "leave_one_out"}, 3),
        ({"split": "leave_one_out", "labels": "next_item"}, 4),
        ({"labels": {"next_k": 2}, "semantic_id_map": {"items": np.ones((2, 9), int)}}, 2),
    ],
)
def test_the_shortest_history_is_the_least_that_has_a_label(make, options, shortest):
    rows = [{"user": length, "items": list(range(1, length + 1))} for length in range(1, 8)]
    data = make(rows, **options)
    ((inputs, targets),) = epoch(data, 100, shuffle=False)
    assert inputs.user_id_list.tolist() == list(range(shortest, 8))
    if "labels" in options:
        assert targets.label_location["items"][:, 0].unique().tolist() == list(range(8 - shortest))


def test_a_store_from_before_keeps_the_order_of_ties_and_its_shortest_history(make):
    data = make("user,item,time\n1,2,3\n", events=EVENTS)
    manifest = {key: value for key, value in data.manifest.items() if key != "changed_defaults"}
    earlier = type(data)(data.uri, manifest).config
    today = raydata.open(data.uri).config
    assert (earlier.events.tie_break, earlier.min_sequence_length) == ("item", 10)
    assert (today.events.tie_break, today.min_sequence_length) == ("input", None)


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["978300760.0", "978300761.0", "1078300762.5"], [978300760, 978300761, 1078300762.5]),
        (
            ["1700000000123456789", "1700000000123456790"],
            [1700000000123456789, 1700000000123456790],
        ),
        (["2001-09-09 01:46:40", "2001-09-09 01:46:41"], [10**9, 10**9 + 1]),
        (["2001-09-09 01:46:40", "2001-09-09 01:46:40.000001"], [1e9, 1000000000.000001]),
    ],
)
def test_event_times_reach_the_batch_exactly(make, texts, seconds):
    rows = "".join(f"1,{item},{text}\n" for item, text in enumerate(texts[::-1]))
    data = make(f"user,item,time\n{rows}", events=EVENTS)
    assert field(raydata.open(data.uri), "time").tolist() == seconds
    assert not data.report["warnings"]


@pytest.mark.parametrize("kind", ["sequences", "items"])
def test_only_what_float32_would_blur_is_float64(make, kind):
    columns = {
        "latitude": [48.858370, 48.858371, 48.858372],
        "created_at": [1.0e9 + 0.25, 1.5e9 + 0.25, 1.7e9 + 0.25],
        "count": [2**24 + 1, None, 3],
        "huge": [1e300, 1.5, 2.5],
        "price": [0.1, 19.99, 1250.5],
    }
    rows = [
        {"user": row, "item": [1, 2] if kind == "sequences" else row}
        | {name: values[row] for name, values in columns.items()}
        for row in range(3)
    ]
    data = make(rows, kind)
    assert field(data, "price").dtype == torch.float32
    for name in columns.keys() - {"price"}:
        np.testing.assert_array_equal(field(data, name), np.array(columns[name], float))
    assert not data.report["warnings"]


def test_joined_features_that_float32_would_blur_are_centred(make):
    items = make([{"item": n, "x": 1.7e15 + n / 4} for n in (1, 2, 3)], "items", "items")
    joined = field(make([{"user": 1, "items": [1, 2, 3]}], item_features=items), "x")
    assert joined.dtype == torch.float32
    assert joined.diff().tolist() == [0.25, 0.25] and joined.abs().max() <= 0.5


def test_a_missing_number_is_nan_and_not_zero(make):
    data = make("user,item,time,stars\n1,5,1,4\n1,6,2,\n1,7,3,0\n", events=EVENTS)
    np.testing.assert_array_equal(field(data, "stars"), [4, math.nan, 0])


def test_whole_numbers_are_one_user_and_one_item_however_they_are_written(make):
    data = make("user,item,time\n2,7,1\n2.0,7.0,2\n2,a1,3\nb2,7,4\n", events=EVENTS)
    assert by_user(data, "train") == {"2": ["7", "7", "a1"], "b2": ["7"]}
    floats = make([{"user": 1.0, "items": [2.0**24 + 1, 3.0]}], store="floats")
    assert field(floats, "items").tolist() == [2**24 + 1, 3]


def test_decimal_codes_stay_apart(make):
    data = make("user,item,time\n1,250,1\n1,250.0,2\n1,250.1,3\n", events=EVENTS)
    assert by_user(data, "train") == {1: ["250", "250.0", "250.1"]}


SPELLED = [
    {"user": 1, "item": item, "time": time, "action": action, "shop_id": item}
    for time, (item, action) in enumerate([("abc", "Click"), ("ABC", "click "), ("abc", "Buy")])
]


def test_words_are_one_category_and_ids_are_never_folded(make):
    data = make(SPELLED, events=EVENTS, keep_ids=True)
    assert by_user(data, "train", "action") == {1: ["Click", "Click", "Buy"]}
    assert data.id_map() == data.id_map("shop_id") == [None, "ABC", "abc"]
    later = make([*SPELLED, SPELLED[0] | {"action": "BUY"}], events=EVENTS, keep_ids=True)
    assert later.id_map("action") == [None, "Buy", "Click"]
    apart = make(SPELLED, store="apart", events=EVENTS, fold_case=False)
    assert by_user(apart, "train", "action") == {1: ["Click", "click ", "Buy"]}


def test_categories_that_a_store_kept_apart_keep_their_numbers(make):
    before = make(SPELLED, events=EVENTS, keep_ids=True, fold_case=False).id_map("action")
    more = [SPELLED[0] | {"time": 9, "action": action} for action in ("CLICK", "cLICK")]
    data = make(SPELLED + more, events=EVENTS, keep_ids=True)
    assert data.id_map("action")[: len(before)] == before
    assert field(data, "action").min() > 0


def test_a_word_finds_its_entry_in_a_category_map(make):
    rows = [{"item": "aa", "brand": " ACME"}, {"item": "AA", "brand": "acme"}]
    maps = {"category_maps": {"brand": {"Acme": 3}, "item": {"aa": 1}}, "oov_token": 0}
    data = make(rows, "items", **maps)
    assert (field(data, "brand").tolist(), field(data, "item").tolist()) == ([3, 3], [1, 0])
    assert field(make(rows, "items", fold_case=False, **maps), "brand").tolist() == [0, 0]


@pytest.mark.parametrize("labels", ["next_item", "random_mask"])
@pytest.mark.parametrize("removal", ["oov_token", "unknown_items"])
def test_a_removed_event_never_makes_a_training_event_a_label(make, removal, labels):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": np.arange(240) % 30, "time": np.arange(240)})
    log["item"] = np.where((log.time >= 120) & (rng.random(240) < 0.5), 999, log.time + 1)
    options = {"oov_token": 999}
    if removal == "unknown_items":
        known = make([{"item": n, "x": n / 2} for n in range(241)], "items", "items")
        options = {"unknown_items": "drop", "item_features": known}
    options |= {"split": "time", "val_start": 120, "test_start": 180, "labels": labels}
    data = make(log.to_csv(index=False), events=EVENTS, **options)
    for split, start in (("val", 120), ("test", 180)):
        held = log[log.time.between(start, start + 59) & (log.item != 999)]
        assert asked(data, split) == sorted(zip(held.user, held.item, strict=True))


def test_next_k_does_not_ask_for_training_events_in_val(make):
    rows = [{"user": 1, "item": [1, 2, 3, 4, 5, 6]}]
    data = make(rows, labels={"next_k": 2}, split="leave_one_out")
    with pytest.raises(raydata.ConfigError, match="for_scoring=True"):
        epoch(data, 1, split="val")
    labels = asked(data.with_options(for_scoring=True), "val")
    assert labels == [(1, 5), (1, data.masking_token)]


@pytest.mark.parametrize("options", [{}, {"features_to_consider": "item"}, {"task_bytes": 30}])
def test_a_column_splits_a_log_whose_held_out_events_follow_their_history(make, options):
    rows = "1,5,1,train\n1,6,2,train\n1,7,3,Valid\n1,8,4,test\n2,5,1,test\n2,6,2,test\n2,7,3,test\n"
    data = make(f"user,item,time,Split\n{rows}", events=EVENTS, labels="next_item", **options)
    assert by_user(data, "train") == {1: [5, 6]}
    assert by_user(data, "test") == {1: [5, 6, 7, 8], 2: [5, 6, 7]}
    assert (asked(data, "val"), asked(data, "test")) == ([(1, 7)], [(1, 8), (2, 6), (2, 7)])
    assert "Split" not in data.content["fields"]
    assert data.given_splits(data.config) == {"train", "val", "test"}


@pytest.mark.parametrize("kind", ["sequences", "items"])
def test_a_column_splits_rows_and_is_no_feature(make, kind):
    rows = [
        {"user": n, "item": [1, 2] if kind == "sequences" else n, "set": split}
        for n, split in enumerate(["train", "test", "train"])
    ]
    data = make(rows, kind)
    assert data.splits == {"train": 2, "test": 1}
    assert data.head(9, "test")["user"].to_pylist() == [1]
    assert "set" not in data.content["fields"]
    with pytest.raises(raydata.InputError, match="a row has no split"):
        make([*rows, rows[0] | {"set": None}], kind)
    assert make([row | {"set": "kitchen"} for row in rows], kind).splits == {"train": 3}


def test_a_named_split_does_not_vanish_for_its_short_histories(make, tmp_path):
    raw = tmp_path / "raw"
    for split, items in (("train", [5, 6]), ("test", [7])):
        rows = [{"user": 1, "item": item, "time": item, "split": split} for item in items]
        write_jsonl(raw / f"{split}.jsonl", rows)
    with pytest.raises(raydata.InputError, match=r"left of the test split.*split_by_name: false"):
        make(raw, events=EVENTS, labels="next_item")
    data = make(raw, events=EVENTS, labels="next_item", split_column="split", split_by_name=False)
    assert asked(data, "test") == [(1, 7)]


def test_a_test_file_needs_no_column_of_splits_and_must_not_contradict_its_name(make, tmp_path):
    raw = tmp_path / "raw"
    raw.mkdir()
    (raw / "train.csv").write_text("item,x,split\n1,5,train\n2,6,val\n")
    (raw / "test.csv").write_text("item,x\n3,7\n")
    assert make(raw, "items").splits == {"train": 1, "val": 1, "test": 1}
    (raw / "test.csv").write_text("item,x,split\n3,7,train\n")
    with pytest.raises(raydata.InputError, match="`split_by_name: false`"):
        make(raw, "items")
    assert make(raw, "items", split_by_name=False).splits == {"train": 2, "val": 1}


def test_codebooks_are_fitted_to_the_training_items_alone(make):
    vectors = np.random.default_rng(0).normal(size=(40, 2)).tolist()
    rows = [{"item": n, "embedding": vector, "split": "train"} for n, vector in enumerate(vectors)]
    outlier = {"item": 99, "embedding": [1e3, 1e3], "split": "test"}
    options = {"semantic_ids": {"levels": 1, "codes": 3}}
    alone = make(rows, "items", "alone", **options)
    assert (
        make([*rows, outlier], "items", **options).content["codebooks"]
        == alone.content["codebooks"]
    )


def test_init_takes_the_ids_and_the_finest_times_of_a_log(tmp_path):
    rows = [
        {"user_age": 30, "item_price": 2.5, "watch_time": n * 7 % 5, "date": "2024-01-31"}
        | {"user_id": n % 2, "item_id": n, "created_at": f"2024-01-31 12:00:{n:02}"}
        for n in range(6)
    ]
    path = tmp_path / "log.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    write_config(str(path), str(tmp_path / "first.yaml"))
    config = ingest(tmp_path / "first.yaml", tmp_path / "store").config
    assert config.user_id_field == "user_id"
    assert (config.events.item_field, config.events.time_field) == ("item_id", "created_at")
