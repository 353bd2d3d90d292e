import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import epoch, ingest
from pyarrow import parquet
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import raydata


def frame(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "n": np.arange(rows),
            "x": rng.normal(1e6, 3, rows).round(3),
            "colour": rng.choice(["red", "green", "blue"], rows),
            "label": rng.integers(1, 4, rows),
        }
    )


@pytest.fixture
def make(tmp_path):
    def make(rows, **options):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        config = {"kind": "table", "path": tmp_path / "rows.csv", "target": "label"}
        return ingest(config | options, tmp_path / "store")

    return make


def load(data, split="train"):
    (batch,) = epoch(data, 100_000, split=split, shuffle=False)
    return batch["features"].numpy(), batch["target"]


def members(data, split):
    return set(load(data, split)[0][:, data.feature_names.index("n")].astype(int).tolist())


@pytest.mark.parametrize(
    ("normalize", "scaler"), [(True, MinMaxScaler), ("standard", StandardScaler)]
)
def test_preprocessing_is_scikit_learns_fitted_on_train_alone(make, normalize, scaler):
    rows = frame(400)
    sizes = {"test_size": 0.3, "val_size": 0.1}
    plain = make(rows, **sizes)
    train, test = (rows.iloc[sorted(members(plain, split))] for split in ("train", "test"))
    data = raydata.open(make(rows, normalize=normalize, task_bytes=1500, **sizes).uri)
    numbers = scaler().fit(train[["n", "x"]]).transform(test[["n", "x"]])
    colours = OneHotEncoder(sparse_output=False).fit(train[["colour"]]).transform(test[["colour"]])
    features, target = load(data, "test")
    np.testing.assert_allclose(features, np.hstack([numbers, colours]), atol=1e-5)
    assert (target.tolist(), data.classes) == (test.label.tolist(), [1, 2, 3])
    assert np.array_equal(data.preprocessing(pa.Table.from_pandas(test)), features)


def test_no_row_moves_when_the_data_grows_or_changes_form(make, tmp_path):
    rows = frame(3000)
    small = make(rows[:500], test_size=0.2)
    before = members(small, "test")
    grown = rows.assign(n=rows.n.astype(float), label=rows.label[::-1].to_numpy())
    grown = (
        grown.iloc[::-1, ::-1].rename(columns=str.upper).assign(new=lambda d: d.X.where(d.N > 600))
    )
    grown.rename(columns={"N": "n"}).to_parquet(tmp_path / "rows.parquet")
    after = members(make(rows, path=tmp_path / "rows.parquet", test_size=0.2, val_size=0.2), "test")
    assert before == {n for n in after if n < 500}
    assert len(after) == pytest.approx(600, abs=60)


def test_duplicates_and_groups_stay_together(make):
    rows = frame(200)
    data = make(pd.concat([rows, rows.assign(label=4 - rows.label)]), test_size=0.5)
    assert not members(data, "train") & members(data, "test")
    data = make(rows.assign(patient=rows.n // 10), split_key="Patient", test_size=0.5)
    assert not {n // 10 for n in members(data, "train")} & {n // 10 for n in members(data, "test")}
    assert "patient" not in data.feature_names


def test_missing_values_are_filled_or_dropped_and_counted(make):
    rows = pd.DataFrame(
        {"a": [1, None, 5, 9], "b": ["u", "v", None, "u"], "c": None, "label": [0.5, 1, 2, None]}
    )
    data = make(rows, encoding="ordinal")
    features, target = load(data)
    assert features.tolist() == [[1, 0], [3, 1], [5, -1]]
    assert (data.task, target.dtype, target.tolist()) == ("regression", torch.float32, [0.5, 1, 2])
    assert "no features come from c" in data.report["warnings"][0]
    counts = make(rows, drop_na=True, drop_columns=["C"]).report["counts"]
    assert (counts["rows_without_target"], counts["rows_with_missing_values"]) == (1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "no column 'lable' for `target`; did you mean 'label'"),
        ({"drop_columns": "color"}, "`drop_columns`; did you mean 'colour'"),
        ({"test_size": 1e-9}, "The test split of .* is empty"),
        ({"target": "n", "task": "classification", "test_size": 0.5}, "test split of .* is empty"),
        ({"target": "colour", "task": "regression"}, "holds text"),
        ({"drop_columns": ["n", "x", "colour"]}, "no usable column"),
    ],
)
def test_mistakes_get_a_remedy(make, options, message):
    with pytest.raises(raydata.InputError, match=message):
        make(frame(50), **options)


@pytest.mark.slow
def test_titanic_adult_and_mnist(public, tmp_path):
    path = public / "tabular/titanic_train.csv"
    data = ingest({"kind": "table", "path": path, "target": "survived"}, tmp_path)
    features, target = load(data)
    rows = pd.read_csv(path)
    ages = features[:, data.feature_names.index("Age")]
    np.testing.assert_allclose(ages, rows.Age.fillna(rows.Age.mean()), rtol=1e-6)
    assert target.tolist() == rows.Survived.tolist()

    adult = {"kind": "table", "target": -1, "path": public / "tabular/adult-train.csv"}
    adult["test_path"] = public / "tabular/adult-test.csv"
    data = ingest(adult, tmp_path)
    assert (data.splits, data.classes) == ({"train": 32_561, "test": 16_281}, ["<=50K", ">50K"])
    assert data.report["detected"]["formats"][0]["header"] is False
    assert ingest(adult | {"drop_na": True}, tmp_path).splits == {"train": 30_162, "test": 15_060}

    mnist = {"kind": "table", "path": public / "tfrecord/mnist.tfrecord", "target": "image_class"}
    assert load(ingest(mnist, tmp_path))[0].shape == (1000, 784)


@pytest.mark.parametrize("missing", [{}, {"missing": "keep"}])
def test_columns_that_are_worked_on_together_give_the_store_that_each_alone_does(
    missing, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(2, size=900)}
    for at in range(3):
        gaps = rng.random(900) < 0.1
        columns[f"float{at}"] = rng.normal(10**at, 3, 900)
        columns[f"nan{at}"] = np.where(gaps, np.nan, rng.random(900)).astype(np.float32)
        columns[f"text{at}"] = rng.choice(["red", "green"], 900)
        columns[f"large{at}"] = pa.array(rng.integers(1 << (20 * at + 1), size=900), mask=gaps)
    parquet.write_table(pa.table(columns), tmp_path / "rows.parquet", row_group_size=400)
    config = {"kind": "table", "path": tmp_path / "rows.parquet", "target": "label"}
    config |= {"test_size": 0.2, "normalize": "standard"} | missing
    together = ingest(config, tmp_path / "together")
    monkeypatch.setattr("raydata.formats.columns._RUN_VALUES", 1)
    alone = ingest(config, tmp_path / "alone")
    assert together.content == alone.content
    assert together.report["warnings"] == alone.report["warnings"]
    assert together.feature_names[:5] == ["float0", "nan0", "text0=green", "text0=red", "large0"]


def test_the_preprocessing_takes_the_arrow_types_that_the_file_had(tmp_path):
    numbers = np.arange(12)
    words = pa.array(["red", "green", "blue"] * 4)
    rows = pa.table(
        {
            "time": pa.array(1_700_000_000 + numbers, pa.timestamp("s", "Asia/Tokyo")),
            "day": pa.array(19_000 + numbers.astype("i4"), pa.date32()),
            "wait": pa.array(numbers, pa.duration("s")),
            "vector": [[number, 2.0 * number] for number in numbers],
            "pair": pa.array([[number, 1] for number in numbers], pa.list_(pa.int8(), 2)),
            "flag": numbers % 2 == 0,
            "colour": words.dictionary_encode(),
            "shop": words.dictionary_encode(),
            "user": numbers.astype("u2") % 4,
            "label": numbers + 0.5,
        }
    )
    parquet.write_table(rows, tmp_path / "rows.parquet")
    config = {"kind": "table", "path": tmp_path / "rows.parquet", "target": "label"}
    config |= {"normalize": "standard", "id_columns": {"shop": 100, "user": "vocabulary"}}
    data = ingest(config, tmp_path / "store")
    (batch,) = epoch(data, 12, shuffle=False)
    inputs = data.encoding.inputs(rows)
    assert inputs["features"][:, 0] == pytest.approx((numbers - 5.5) / numbers.std())
    for key, values in inputs.items():
        assert np.array_equal(values, batch[key])
