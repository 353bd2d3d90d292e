"""Whatever a table holds is used as it was meant, or named with a remedy that works."""

import datetime as dt
import decimal
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import epoch, ingest, write_jsonl
from pyarrow import parquet

import raydata
from raydata.models import MLP


@pytest.fixture
def make(tmp_path):
    def make(source, **options):
        if isinstance(source, dict):
            parquet.write_table(pa.table(source), tmp_path / "rows.parquet")
            source = tmp_path / "rows.parquet"
        config = {"kind": "table", "path": source, "target": "y"}
        return ingest(config | options, tmp_path / "store")

    return make


def features(data, split="train"):
    (batch,) = epoch(data, 100_000, split=split, shuffle=False)
    return batch["features"].tolist()


def warnings(data):
    return "\n".join(data.report["warnings"])


def write_files(folder, *names):
    """The nth file has the rows x = 10n and x = 10n + 1."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"x,y\n{10 * number},0\n{10 * number + 1},1\n")
    return folder


def test_a_frame_loses_its_totals_and_keeps_its_bins(make):
    frame = pd.DataFrame({"x": range(12), "y": np.arange(12) + 0.5})
    frame.loc["Total"] = frame.sum()
    frame["size"] = pd.cut(frame.x, [-1, 5, 11])
    data = make(frame)
    assert data.feature_names == ["x", "size=(-1.0, 5.0]", "size=(5.0, 11.0]"]
    assert features(data) == [[x, x <= 5, x > 5] for x in range(12)]


def test_a_test_file_may_lie_among_the_others(make, tmp_path):
    raw = write_files(tmp_path / "raw", "adult.data", "adult.test")
    data = make(raw, split_by_name=False, test_path=raw / "adult.test")
    assert (features(data), features(data, "test")) == ([[0], [1]], [[10], [11]])
    assert not warnings(data)


def test_the_summary_says_what_each_column_became_also_when_receipts_are_reused(make, tmp_path):
    far = [dt.datetime(9999, 12, 31), dt.datetime(1970, 1, 2)]
    make({"x": [0.5, 1], "day": far, "city": ["a", "b"], "y": [0, 1]})
    data = make(tmp_path / "rows.parquet")
    assert data.report["tasks"]["done"] == 0 and not warnings(data)
    assert {"numbers: x", "dates, as seconds: day", "categories: city"} < {*data.report["guesses"]}
    assert any("y, with 2 classes (a guess" in guess for guess in data.report["guesses"])
    assert [row[1] for row in features(data)] == [np.float32(253_402_214_400), 86_400]


@pytest.mark.parametrize(
    ("columns", "options", "message", "remedies"),
    [
        ({"gap": [None] * 4}, {}, "no features come from gap", [{"drop_columns": "gap"}]),
        ({}, {"target_map": {"7": "1"}}, "names '7', which no row has", [{"target_map": {}}]),
        ({}, {"split_seed": 3}, "`split_seed` has no effect", [{"split_seed": 0}]),
        ({}, {"encoding": "ordinal"}, "`encoding` has no effect", [{"encoding": "one_hot"}]),
        ({"k": [1, 2, 3, 4]}, {"split_key": "k"}, "splits nothing", [{"split_key": None}]),
    ],
)
def test_each_warning_has_a_remedy_that_ends_it(make, columns, options, message, remedies):
    rows = {"x": [1, 2, 3, 4], "y": [0, 1, 0, 1]} | columns
    assert message in warnings(make(rows, **options))
    for remedy in remedies:
        assert not warnings(make(rows, **options | remedy))


def test_spellings_are_compared_across_splits_and_folded_in_new_rows_too(make, tmp_path):
    write_jsonl(tmp_path / "raw/train.jsonl", [{"c": "red", "y": 0}, {"c": "blue", "y": 1}])
    write_jsonl(tmp_path / "raw/test.jsonl", [{"c": "RED ", "y": 0}])
    for fold_case in (None, True):
        data = raydata.open(make(tmp_path / "raw", fold_case=fold_case).uri)
        assert features(data, "test") == [[0, 1]]
        assert data.preprocessing(pa.table({"c": [" Blue"]})).tolist() == [[1, 0]]
    assert features(make(tmp_path / "raw", fold_case=False), "test") == [[0, 0]]


@pytest.mark.parametrize("rounds", [1, 2])
def test_row_numbers_from_pandas_are_no_feature(make, tmp_path, rounds):
    rows = pd.DataFrame({"x": [5, 6], "y": [0, 1]})
    path = tmp_path / "rows.csv"
    for _ in range(rounds):
        rows.to_csv(path)
        rows = pd.read_csv(path)
    data = make(path)
    assert data.feature_names == ["x"] and "row numbers" in warnings(data)
    assert not warnings(make(path, drop_columns=data.report["columns"]["row numbers"]))


def test_partition_folders_are_features(make, tmp_path):
    data = make(write_files(tmp_path / "raw", "region=eu/a.csv", "region=us/a.csv"))
    assert data.feature_names == ["x", "region=eu", "region=us"]
    assert features(data) == [[0, 1, 0], [1, 1, 0], [10, 0, 1], [11, 0, 1]]
    assert make(tmp_path / "raw", target=-1).classes == [0, 1]


def test_a_dropped_column_may_hold_anything_or_many_keys(make, tmp_path):
    rows = [{"x": n, "y": 0, "price": [3.5, "n/a"][n % 2], "m": {f"k{n}": 1}} for n in range(20)]
    path = write_jsonl(tmp_path / "rows", rows)
    for options in ({}, {"test_size": 0.5}):
        assert make(path, drop_columns=["Price", "m"], **options).feature_names == ["x"]


def test_nan_is_a_missing_value(make, tmp_path):
    rows = [{"x": x, "y": y} for x, y in ((1.0, 0), (np.nan, 1), (3.0, 0), (9.0, np.nan))]
    assert features(make(write_jsonl(tmp_path / "rows", rows))) == [[1], [2], [3]]


ODD_COLUMNS = {
    "map": pa.array([[("k", 1)], [("k", 2)]], pa.map_(pa.string(), pa.int8())),
    "time": pa.array([dt.time(1), dt.time(2)]),
    "duration": pa.array([dt.timedelta(1), dt.timedelta(2)]),
    "decimal": pa.array([decimal.Decimal("1.5"), decimal.Decimal("2.5")]),
    "bytes": pa.array([b"\xff", b"\xfe"]),
    "flags": pa.array([[True], [False, True]]),
    "words": pa.array([["a", "b"], ["c"]]),
    "matrix": pa.array([[[1, 2], [3]], [[4]]]),
    "records": pa.array([[{"a": 1}], [{"a": 2}, {"a": 3}]]),
    "huge": pa.array([2**64 - 1, 2**64 - 2], pa.uint64()),
    "uuid": pa.array([b"\xff" * 16, b"\xfe" * 16], pa.uuid()),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2)),
}


@pytest.mark.parametrize("kind", ODD_COLUMNS)
def test_a_column_of_any_type_is_a_feature_or_can_be_dropped(make, kind):
    odd = pa.concat_arrays([ODD_COLUMNS[kind]] * 20)
    rows = {"x": np.arange(40), "odd": odd, "y": [0, 1] * 20}
    try:
        data = make(rows, test_size=0.3)
    except raydata.InputError as error:
        assert "'odd'" in str(error) and "`drop_columns`" in str(error)
        assert make(rows, test_size=0.3, drop_columns="odd").feature_names == ["x"]
    else:
        assert len({tuple(row[1:]) for row in features(data)}) == 2


def calls(function):
    """How often `function` calls anything, which unlike its time is the same in every run."""
    count = 0

    def tick(*_):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
def test_work_grows_linearly_with_columns_and_row_groups(make, tmp_path):
    def work(columns, groups):
        rows = {f"c{n}": np.arange(groups) for n in range(columns)} | {"y": np.ones(groups)}
        parquet.write_table(pa.table(rows), tmp_path / "p", row_group_size=1)
        return calls(lambda: features(make(tmp_path / "p")))

    work(1, 1)
    assert work(400, 1) < 4.2 * work(100, 1)
    assert work(1, 400) < 4.2 * work(1, 100)


def test_a_number_that_would_be_infinite_is_refused_and_each_remedy_works(make, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n0,0\n1e50,1\n,0\n")
    with pytest.raises(raydata.InputError, match=r"'x': 1e\+50 is too large for float32"):
        make(path, allow_rounding=True)
    with pytest.raises(raydata.InputError, match="too large"):
        make(path, target="x", task="regression", normalize=True)
    assert features(make(path, normalize=True)) == [[0], [1], [0.5]]
    assert features(make(path, text={"na_values": ["1e50"]})) == [[0], [0], [0]]


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_a_no_data_mark_does_not_flatten_a_normalized_column(make):
    with pytest.raises(raydata.InputError, match="too large"):
        make({"x": [1.5, -sys.float_info.max, 2.5], "y": [0, 1, 0]}, normalize="standard")


def test_words_in_another_case_are_one_category_or_class_and_letters_and_ids_are_not(make):
    rows = {
        "city": ["Rome", "rome ", "Rome", "OSLO"],
        "size": ["m", "M", "m", "M"],
        "shop_id": ["abc", "ABC", "abc", "abc"],
        "y": ["Yes", "yes.", "yes", " NO"],
    }
    data = raydata.open(make(rows).uri)
    names = ["city=OSLO", "city=Rome", "size=M", "size=m", "shop_id=ABC", "shop_id=abc"]
    assert (data.feature_names, warnings(data)) == (names, "")
    assert [row[1] for row in features(data)] == [1, 1, 1, 0]
    assert (data.classes, epoch(data, 9, shuffle=False)[0]["target"].tolist()) == (
        [" NO", "Yes"],
        [1, 1, 1, 0],
    )
    assert "in the column 'city', read 'rome ' as 'Rome'" in data.report["guesses"]
    assert len(make(rows, fold_case=False).classes) == 4


def test_categories_past_the_limit_are_told_from_missing_ones(make):
    rows = {"c": ["a", "a", "b", "c", None], "y": [0, 1, 0, 1, 0]}
    data = make(rows, max_categories=2)
    assert (data.feature_names, warnings(data)) == (["c=a", "c=(other)"], "")
    assert features(data) == [[1, 0], [1, 0], [0, 1], [0, 1], [0, 0]]
    assert data.preprocessing(pa.table({"c": ["new", "NA"]})).tolist() == [[0, 1], [0, 0]]
    assert features(make(rows, max_categories=2, encoding="ordinal")) == [[0], [0], [1], [1], [-1]]


def test_missing_values_can_stay_nan(make):
    rows = {"x": [1, None, 3], "c": ["a", "b", None], "y": [0, 1, 0]}
    data = make(rows, missing="keep", normalize=True, encoding="ordinal")
    np.testing.assert_array_equal(features(data), [[0, 0], [np.nan, 1], [1, np.nan]])
    with pytest.raises(raydata.ConfigError, match="Remove `missing: keep`"):
        MLP(data)


def test_a_column_that_float32_would_blur_is_centred_and_no_other(make):
    steps = np.arange(50)
    rows = {"at": 1_700_000_000 + steps, "month": 202_401 + steps % 12, "wide": steps * (2**24 + 1)}
    data = make(rows | {"y": steps % 2})
    at, month, wide = np.array(features(data)).T
    assert np.diff(at).tolist() == [1] * 49 and month.tolist() == rows["month"].tolist()
    assert wide == pytest.approx(rows["wide"], rel=1e-6) and not warnings(data)
    assert data.preprocessing(pa.table(rows))[:, 0].tolist() == at.tolist()
    assert features(make(rows | {"y": steps % 2}, allow_rounding=True))[1][0] == 1_700_000_000


def test_a_target_that_float32_would_blur_is_refused(make):
    rows = {"x": np.arange(50), "y": 1e9 + np.arange(50)}
    with pytest.raises(raydata.InputError, match=r"'y' varies so little.*`allow_rounding: true`"):
        make(rows)
    assert make(rows, allow_rounding=True).task == "regression"
    assert not warnings(make(rows | {"y": np.arange(50) * (2**24 + 1)}))


def test_no_class_vanishes_with_its_incomplete_rows(make):
    rows = {"x": [1, 2, None], "y": ["a", "b", "rare"]}
    with pytest.raises(
        raydata.InputError, match="`drop_na` leaves train no row of the class 'rare'"
    ):
        make(rows, drop_na=True)
    assert make(rows, drop_na=True, filter="y != 'rare'").classes == ["a", "b"]
