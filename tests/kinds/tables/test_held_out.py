"""A table's held-out rows are never trained on, and its splits stay usable."""

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import ingest
from sweep_cases import sweep, tree

import raydata
from raydata.cli.first_config import write_config
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.tables.store import TableStore

pytestmark = pytest.mark.usefixtures("no_report_page")


@pytest.fixture
def config(tmp_path):
    def config(rows, **options):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        return {"kind": "table", "path": tmp_path / "rows.csv", "target": "y"} | options

    return config


@pytest.fixture
def make(config, tmp_path):
    return lambda rows, **options: ingest(config(rows, **options), tmp_path / "store", fresh=True)


def rows_of(data, split):
    return data.head(10**6, split).to_pandas()


def values_in(data, column):
    return {split: set(rows_of(data, split)[column]) for split in data.splits}


def measured(count):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, count)).round(6)
    return pd.DataFrame({"a": a, "b": b, "colour": "Red", "y": rng.integers(2, size=count)})


def categorical(count):
    rng = np.random.default_rng(0)
    sex = rng.choice(["female", "male"], count)
    return pd.DataFrame({"sex": sex, "deck": rng.integers(3, size=count), "y": sex == "male"})


@pytest.mark.parametrize(("distinct", "copies"), [(250, 4), (30, 10)])
@pytest.mark.parametrize("ids", ["dropped", "text", "pandas"])
def test_copies_of_a_row_stay_together_whatever_else_tells_them_apart(make, distinct, copies, ids):
    rows = pd.concat([measured(distinct)] * copies, ignore_index=True)
    rows.loc[::3, "colour"] = "red"
    name = "" if ids == "pandas" else "key"
    rows.insert(0, name, [f"row {n}x" if ids == "text" else n for n in rows.index])
    data = make(rows, test_size=0.3, drop_columns=["key"] if ids == "dropped" else [])
    splits = values_in(data, "a")
    assert not splits["train"] & splits["test"]
    assert sum(data.splits.values()) == len(rows)


def test_split_on_holds_the_split_while_the_features_change(make):
    rows = measured(200)
    usual = values_in(make(rows, test_size=0.3), "a")
    options = {"test_size": 0.3, "drop_columns": "b"}
    assert values_in(make(rows, **options), "a") != usual
    assert values_in(make(rows, **options, split_on=["a", "b", "colour"]), "a") == usual


def test_a_table_of_few_distinct_rows_has_each_of_them_in_every_split(make):
    rows = categorical(3000)
    data = make(rows, test_size=0.2, val_size=0.1)
    assert list(data.splits.values()) == pytest.approx([2100, 300, 600], abs=60)
    assert all(len(rows_of(data, split).drop_duplicates()) == 6 for split in data.splits)
    tested = rows_of(data, "test")
    in_tasks = make(rows, test_size=0.2, val_size=0.1, task_bytes=6000)
    assert rows_of(in_tasks, "test").equals(tested)
    grown = make(pd.concat([rows, rows[:500]]), test_size=0.2, val_size=0.1)
    assert rows_of(grown, "test")[: len(tested)].equals(tested)


def test_one_common_row_is_divided_and_the_copies_of_others_are_not(make):
    blank = measured(600).assign(a=0.0, b=0.0)
    rare = measured(300).assign(a=lambda rows: rows.a.where(rows.index > 0, 0.0))
    rare.loc[1, "b"] = 0.0
    data = make(pd.concat([blank, rare, rare]), test_size=0.25)
    train, test = (rows_of(data, split)[["a", "b"]] for split in ("train", "test"))
    assert train.merge(test.drop_duplicates()).drop_duplicates().values.tolist() == [[0, 0]]
    assert len(test) == pytest.approx(300, abs=50)


@pytest.mark.parametrize("options", [{}, {"split_key": "group"}])
def test_a_split_by_ratio_leaves_train_every_class(make, options):
    rows = measured(200).assign(group=np.arange(200) // 2)
    rows["y"] = [f"rare {n}" if n < 40 else "usual" for n in range(200)]
    data = make(rows, test_size=0.4, **options)
    assert len(data.classes) == 41 and data.splits["test"] > 40
    if options:
        groups = {
            split: set(rows.group[rows.a.isin(a)]) for split, a in values_in(data, "a").items()
        }
        assert not groups["train"] & groups["test"]


def test_a_test_file_is_never_pooled(tmp_path):
    (tmp_path / "raw").mkdir()
    measured(90)[:60].to_csv(tmp_path / "raw/train.csv", index=False)
    measured(90)[60:].to_csv(tmp_path / "raw/test.csv", index=False)
    config = {"kind": "table", "path": tmp_path / "raw", "target": "y"}
    with pytest.raises(raydata.RaydataError, match="`test_size`"):
        ingest(config | {"test_size": 0.2}, tmp_path / "store")
    assert ingest(config | {"val_size": 0.2}, tmp_path / "store").splits["test"] == 30


def with_splits(name="split", test="test"):
    return measured(100).assign(**{name: ["Train"] * 70 + [test] * 30})


def test_a_column_of_split_names_gives_the_splits_and_no_feature(make, config):
    data = make(with_splits())
    assert (data.splits, data.feature_names) == (
        {"train": 70, "test": 30},
        ["a", "b", "colour=Red"],
    )
    assert values_in(make(with_splits(), val_size=0.3), "a")["test"] == set(with_splits().a[70:])
    assert TableStore.given_splits(TableConfig(**config(with_splits()))) == {"train", "test"}
    with pytest.raises(raydata.ConfigError, match=r"gives a test split .* Remove `test_size`"):
        make(with_splits(), test_size=0.5)
    assert make(with_splits(), test_size=0.5, drop_columns="split").splits["test"] > 35
    with pytest.raises(raydata.InputError, match=r"line 72.*a row has no split"):
        make(with_splits(test=None), split_column="split")


def test_a_doubtful_column_of_split_names_is_asked_about_and_each_answer_works(make):
    rows = with_splits("phase")
    with pytest.raises(raydata.InputError, match=r"rows\.csv.*'phase'.*`split_column: phase`"):
        make(rows)
    assert make(rows, split_column="phase").splits == {"train": 70, "test": 30}
    assert make(rows, drop_columns="phase").splits == {"train": 100}
    assert "phase=test" in make(rows, split_column=False).feature_names


@pytest.mark.parametrize("name", ["split", "phase"])
def test_init_writes_the_column_of_split_names(config, tmp_path, name):
    path = config(with_splits(name).rename(columns={"y": "sick"}))["path"]
    write_config(str(path), str(tmp_path / "c.yaml"))
    assert yaml.safe_load((tmp_path / "c.yaml").read_text())["target"] == "sick"
    assert ingest(tmp_path / "c.yaml", tmp_path / "store").splits == {"train": 70, "test": 30}


@pytest.mark.parametrize("as_flag", [bool, int, float])
def test_init_takes_flags_for_the_split_and_a_sweep_finds_it_given(config, tmp_path, as_flag):
    rows = measured(100).assign(is_test=[as_flag(row >= 70) for row in range(100)])
    write_config(str(config(rows)["path"]), str(tmp_path / "c.yaml"))
    data = ingest(tmp_path / "c.yaml", tmp_path / "store")
    assert data.splits == {"train": 70, "test": 30}
    assert not any("is_test" in name for name in data.feature_names)
    assert data.given_splits(data.config) == {"train", "test"}


def test_init_looks_past_the_largest_file_for_the_rows_of_train(tmp_path):
    (tmp_path / "raw").mkdir()
    rows = measured(100).assign(split=["val"] * 70 + ["train"] * 30)
    rows[:70].to_csv(tmp_path / "raw/a.csv", index=False)
    with pytest.raises(
        raydata.InputError, match=r"'split' gives the splits, and no row is in train"
    ):
        write_config(str(tmp_path / "raw"), str(tmp_path / "alone.yaml"))
    rows[70:].to_csv(tmp_path / "raw/b.csv", index=False)
    write_config(str(tmp_path / "raw"), str(tmp_path / "c.yaml"))
    assert ingest(tmp_path / "c.yaml", tmp_path / "store").splits == {"train": 30, "val": 70}


def test_flags_are_a_feature_if_the_config_says_so(make):
    rows = measured(100).assign(is_valid=np.arange(100) % 10 > 0)
    assert any("is_valid" in name for name in make(rows, split_column=False).feature_names)


def visits():
    """Each patient has a random label, and features that tell who it is."""
    rng = np.random.default_rng(0)
    patient = np.arange(1000) // 5
    rows = measured(200).iloc[patient].reset_index(drop=True)
    rows["a"] += rng.normal(0, 1e-4, len(rows))
    days = pd.to_timedelta(patient + np.arange(1000) % 5 * 3, "D")
    return rows.assign(PatientID=patient, day=pd.Timestamp("2024-01-01") + days)


def test_a_split_by_time_and_key_tests_on_later_rows_of_new_keys(make):
    rows = visits()
    options = {"split": "time", "time_column": "day", "val_size": 0.2, "test_size": 0.2}
    by_time = make(rows, **options).splits
    data = make(rows, **options, split_key="PatientID", task_bytes=20_000)
    train, val, test = (
        rows[rows.a.round(9).isin(np.round(list(a), 9))] for a in values_in(data, "a").values()
    )
    assert train.day.max() < val.day.min() and val.day.max() < test.day.min()
    assert sum(part.PatientID.nunique() for part in (train, val, test)) == 200
    left_out = data.report["counts"]["rows_whose_key_is_in_an_earlier_split"]
    assert len(train) == by_time["train"] and len(train) + len(val) + len(test) + left_out == 1000


@pytest.mark.parametrize(
    ("dropped", "message"),
    [("day", "`split_key: PatientID`"), ("PatientID", "`split: time` and `time_column: day`")],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_sweep_asks_how_to_split_dates_and_ids_that_repeat(tmp_path, dropped, message, suffix):
    rows = visits().drop(columns=dropped)
    getattr(rows, f"to_{suffix}")(tmp_path / f"rows.{suffix}", index=False)
    data = {"kind": "table", "path": tmp_path / f"rows.{suffix}", "target": "y"}
    data["drop_columns"] = [rows.columns[-1]]
    for source in (data, {"kind": "mix", "sources": {"visits": data}}):
        with pytest.raises(raydata.ConfigError, match=f"{message}.*`split: hash`"):
            sweep(source, tmp_path / "out", {"tree": tree()})


@pytest.mark.slow
def test_random_labels_score_as_chance_once_the_sweep_is_answered(config, tmp_path):
    def accuracy(name, **options):
        data = config(visits(), drop_columns=["PatientID", "day"], **options)
        return sweep(data, tmp_path / name, {"tree": tree()})["metrics"]["test"]["accuracy"]

    assert accuracy("hash", split="hash") > 0.9
    assert accuracy("key", split_key="PatientID") < 0.7


@pytest.mark.slow
def test_a_sweep_keeps_a_column_of_splits_and_folds_few_distinct_rows(config, tmp_path):
    rows = categorical(300).assign(split=["train"] * 200 + ["test"] * 100)
    rows["deck"] = rows["deck"].where(rows["deck"] > 0)
    report = sweep(config(rows, missing="keep"), tmp_path / "out", {"tree": tree()}, cv_folds=8)
    assert report["splits"] == {"train": 200, "test": 100}
    assert report["metrics"]["val"]["accuracy"] == report["metrics"]["test"]["accuracy"] == 1
