"""Whatever histories and items hold is used as it was meant, or named with a remedy that works."""

import pytest
from helpers import epoch, ingest, write_jsonl

import raydata

EVENTS = {"item_field": "item", "time_field": "time"}
HUGE = [2**63 + 11, 2**63 + 12, 2**64 - 1, 7]


@pytest.fixture
def make(tmp_path):
    def make(source, kind="sequences", **options):
        if isinstance(source, str):
            (tmp_path / "rows").write_text(source)
            source = tmp_path / "rows"
        elif isinstance(source, list):
            source = write_jsonl(tmp_path / "rows", source)
        config = {"kind": kind, "data_folder": source, "item_id_field": "item"}
        if kind == "sequences":
            del config["item_id_field"]
            config |= {"user_id_field": "user", "min_sequence_length": 1, "keep_user_id": True}
        return ingest(config | options, tmp_path / "store")

    return make


def histories(data, split="train"):
    """Each user's items, all as the text that the files have."""
    ((inputs, _),) = epoch(data, 1000, split=split, shuffle=False)
    users = inputs.user_id_list
    users = users if isinstance(users, list) else users.tolist()
    rows = [row[row > 0].tolist() for row in inputs.transformed_sequences[data.item_field]]
    if data.item_field in data.content["id_maps"]:
        rows = [[data.id_map()[token] for token in row] for row in rows]
    return sorted(
        (str(user), " ".join(map(str, row))) for user, row in zip(users, rows, strict=True)
    )


def warnings(data):
    return "\n".join(data.report["warnings"])


def test_ready_made_histories_keep_ids_beyond_int64(make):
    expected = [("1", "5"), (str(HUGE[0]), " ".join(map(str, HUGE)))]
    assert (
        histories(make([{"user": 1, "items": [5]}, {"user": HUGE[0], "items": HUGE}])) == expected
    )
    assert histories(make("".join(f"{user} {items}\n" for user, items in expected))) == expected


@pytest.mark.parametrize(
    ("header", "delimiter", "options"),
    [
        ("", " ", {}),
        ("", ",", {"task_bytes": 100}),
        ("user item\n", " ", {}),
        ("", "\t", {"events": {"item_field": "item"}}),
        ("user,item\n", ",", {"events": {"item_field": "item"}, "task_bytes": 100}),
    ],
)
def test_pairs_become_histories_in_the_order_of_the_file(make, header, delimiter, options):
    items = [(number * 37) % 101 for number in range(1, 91)]
    lines = (f"{place % 3}{delimiter}{item}\n" for place, item in enumerate(items))
    data = make(header + "".join(lines), **options)
    assert histories(data) == [(str(n), " ".join(map(str, items[n::3]))) for n in range(3)]
    assert not warnings(data)


def test_event_logs_take_splits_and_fields_from_names(make, tmp_path):
    for name, item in (("train/shop=a", 1), ("train/shop=b", 2), ("test/shop=a", 3)):
        write_jsonl(tmp_path / "raw" / name / "0", [{"user": 1, "item": item, "time": -item}])
    data = make(tmp_path / "raw", events=EVENTS)
    assert (histories(data), histories(data, "test")) == ([("1", "2 1")], [("1", "3")])
    assert data.id_map("shop") == [None, "a", "b"] and not warnings(data)
    assert any("user: user; items: item; time: time" in line for line in data.report["guesses"])


def test_split_files_are_splits_unless_the_config_makes_its_own(make, tmp_path):
    for user, name in enumerate(("train-0.jsonl", "test-0.jsonl")):
        write_jsonl(tmp_path / "raw" / name, [{"user": user, "item": user, "items": [1, 2, 3]}])
    assert histories(make(tmp_path / "raw"), "test") == [("1", "1 2 3")]
    for option in ({"split": "leave_one_out"}, {"test_ratio": 0.5}):
        with pytest.raises(raydata.ConfigError, match="has a test split already"):
            make(tmp_path / "raw", **option)
    assert not warnings(make(tmp_path / "raw", split="leave_one_out", split_by_name=False))


LISTS = [{"user": 1, "item": 1, "items": [1, 2], "at": [2.0**24 + 1, 1.0]}]
EXACT = {"field_type_map": {"at": "float64"}}
PLAIN = [{"user": 1, "item": 1, "items": [1, 2], "brand": "Acme"}]


@pytest.mark.parametrize(
    ("rows", "options", "message", "remedy"),
    [
        (LISTS, {"field_type_map": {"at": "float32"}}, "16777217 becomes 16777216", EXACT),
        (PLAIN, {"field_type_map": {"itmes": "int32"}}, "on 'itmes'", {"field_type_map": {}}),
        (PLAIN, {"split_seed": 1}, "`split_seed` has no effect", {"split_seed": 0}),
        (PLAIN, {"label_last_only": True}, "has no effect", {"labels": "next_item"}),
        (PLAIN, {"min_subsequence_items": 3}, "has no effect", {"subsequences_per_row": 2}),
        (PLAIN, {"kind": "items", "text_fields": "brand"}, "has no effect", {"text_fields": []}),
        (
            PLAIN,
            {"kind": "items", "category_maps": {"brand": {"Apex": 1}}},
            "became 0, such as 'Acme'",
            {"oov_token": 0},
        ),
    ],
)
def test_each_warning_has_a_remedy_that_ends_it(make, tmp_path, rows, options, message, remedy):
    assert message in warnings(make(rows, **options))
    again = make(tmp_path / "rows", **options)
    assert again.report["tasks"]["done"] == 0 and message in warnings(again)
    assert not warnings(make(rows, **options | remedy))


UNORDERED = {"events": {"item_field": "item"}}
AS_IN_FILES = {"events": {"item_field": "item", "tie_break": "input"}}
ONE_EACH = [{"user": 1, "item": [2]}, {"user": 1, "item": [3]}]
STAGES = "user,item,time,stage\n1,2,1,train\n1,3,2,test\n"
SPLITS = STAGES.replace("stage", "split")


@pytest.mark.parametrize(
    ("rows", "options", "message", "remedy"),
    [
        ("1 5 4\n1 6 3\n", {}, "several lines for one user", {"format": "histories"}),
        (ONE_EACH, {}, "just one item", UNORDERED),
        (ONE_EACH, {}, "`id_fields`", {"id_fields": "item"}),
        ("user,item,time\n1,2,9\n1,3,8\n", UNORDERED, "`time_field: time`", {"events": EVENTS}),
        ("user,item,createdAt\n1,2,9\n1,3,8\n", UNORDERED, "'createdAt'", AS_IN_FILES),
        ("user,item,when\n1,2,2024-01-31\n", UNORDERED, "'when'", AS_IN_FILES),
        ("user,item,c\n1,2,881250949\n1,3,881250940\n", UNORDERED, "'c'", AS_IN_FILES),
        (
            "user,item,time\n1,2,9\n1,3,8\n",
            UNORDERED | {"features_to_consider": "item"},
            "'time' seems to say when",
            {"events": EVENTS},
        ),
        (STAGES, {"events": EVENTS}, "`split_column: stage`", {"split_column": "stage"}),
        (STAGES, {"events": EVENTS}, "`split_column: false`", {"split_column": False}),
        (STAGES, {"kind": "items"}, "`split_column: stage`", {"split_column": "stage"}),
        (SPLITS, {"kind": "items", "test_ratio": 0.5}, "Remove `test_ratio`", {"test_ratio": 0}),
        (SPLITS, {"events": EVENTS, "split": "leave_one_out"}, "Remove `split`", {"split": None}),
        (SPLITS, {"kind": "items", "split_column": "fold"}, "no file has", {"split_column": None}),
        (
            "user,item,time\nann,2,1\nNULL,3,2\n",
            {"events": EVENTS},
            "line 3, column 'user': 'NULL' stands for a missing value",
            {"text": {"types": {"user": "text"}}},
        ),
        (
            [{"user": 1, "items": ["a", "None"]}],
            {},
            "'None' stands for a missing value",
            {"text": {"types": {"items": "text"}}},
        ),
        (
            "user,item,time\n1234567890123450000,2,1\n",
            {"events": EVENTS},
            "lost their last digits",
            {"text": {"types": {"user": "text"}}},
        ),
        (
            PLAIN,
            {"kind": "items", "category_maps": {"brand": {"Apex": 0}}},
            "0 is one of the map's categories",
            {"oov_token": 1},
        ),
    ],
)
def test_each_refusal_has_a_remedy_that_ends_it(make, rows, options, message, remedy):
    with pytest.raises(raydata.RaydataError, match=message):
        make(rows, **options)
    assert not warnings(make(rows, **options | remedy))


def test_a_length_of_time_is_not_taken_for_a_logs_times(make):
    data = make("user,item,watch_time,candidate\n1,3,9,1\n1,2,8,0\n", **UNORDERED)
    assert histories(data) == [("1", "3 2")]


def test_a_field_that_is_not_read_cannot_be_wrong(make):
    rows = [{"item": 1, "title": "cup", "price": 3.5}, {"item": 2, "title": "mug", "price": "n/a"}]
    (batch,) = epoch(make(rows, "items", features_to_consider="title"), 9, shuffle=False)
    assert batch.transformed_features == {"title": ["cup", "mug"]}


def test_a_key_that_only_a_users_function_reads_makes_shards_stale(make, tmp_path):
    def cut(row, dataset_config):
        return row | {"items": row["items"][: dataset_config.sequence_length]}

    path = write_jsonl(tmp_path / "rows", PLAIN)
    options = {"preprocessing_functions": cut, "iterate_per_row": True, "id_fields": "items"}
    for length, items, done in ((1, "1", True), (1, "1", False), (2, "1 2", True)):
        data = make(path, sequence_length=length, **options)
        assert histories(data) == [("1", items)]
        assert bool(data.report["tasks"]["done"]) == done


def test_a_split_by_time_needs_times(make):
    with pytest.raises(raydata.ConfigError, match="with a `time_field`"):
        make("1 2\n", events={"item_field": "item"}, split="time", test_ratio=0.1)
