"""Requests to a table's model, through MLflow's own server, and its predictions as files."""

import csv
import io
import json
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mlflow.exceptions import MlflowException
from pyarrow import parquet
from serving_cases import assert_independent, assert_same_records, serving
from sweep_cases import family, served, sweep

import raydata

pytestmark = pytest.mark.filterwarnings("ignore:.*has no category for")
#: Neighbours that no float64 tells from the even numbers beside them.
SHOP = 2**53 + 1
OTHER_SHOP = 2**53 + 3
ROW = {"shop": SHOP, "zip": "02134", "vip": True, "count": 3, "price": 1.5, "day": "2021-02-01"}
SPELLINGS = {
    "shop": [SHOP, OTHER_SHOP, str(SHOP), None, 1.5, "new", 10**30],
    "zip": ["02134", 2134, 2134.0, "2134", 10**12, 1e12, "abc", 0.5, None],
    "vip": [True, False, "True", 1, 0.0, "maybe", None],
    "count": [3, 2.5, "4", "1,500", "1.500", True, "NA", SHOP, str(SHOP), None],
    "price": [1.5, 2, "2.25", None],
    "day": ["2021-02-01", "13/02/2021", "02/14/2021", 1_612_137_600, None],
    "order": [SHOP, 7, 7.0, "7", "007", 2.5, True, None, "", 10**30, [1, "a"], [7], {"a": 1}],
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"order": range(300), "shop": rng.choice([SHOP, OTHER_SHOP], 300)})
    frame["zip"] = rng.choice(["02134", "abc", str(10**12)], 300)
    frame["vip"] = rng.choice(["True", "False", "maybe"], 300)
    frame["count"] = rng.integers(7, size=300)
    frame["price"] = rng.random(300).round(2)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=300), "D")
    frame["label"] = np.where(frame["shop"] == SHOP, "a", "b")
    frame.to_csv(folder / "rows.csv", index=False)
    data = {"kind": "table", "path": folder / "rows.csv", "target": "label"}
    data |= {
        "split": "hash",
        "drop_columns": ["order"],
        "text": {"types": {"shop": "text", "zip": "text"}},
    }
    space = {"l": family("sklearn.linear_model", "LogisticRegression")}
    sweep(data | {"normalize": "standard"}, folder / "out", space)
    return folder / "out"


@pytest.fixture(scope="module")
def model(out):
    return served(out)


@pytest.fixture(scope="module")
def saved(out):
    return raydata.load_model("m@staging", out)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def long_ids():
    return [ROW | {"order": shop, "shop": shop} for shop in (SHOP, OTHER_SHOP, None)]


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


def test_a_null_rounds_no_id_of_another_row_in_any_format(client):
    rows = long_ids()
    wanted = [client.answer([row])[0] for row in rows]
    assert [(row["order"], row["prediction"]) for row in wanted[:2]] == [
        (SHOP, "a"),
        (OTHER_SHOP, "b"),
    ]
    names = list(rows[0])
    split = {"columns": names, "data": [list(row.values()) for row in rows]}
    columns = {name: [row[name] for row in rows] for name in names}
    for body in (rows, {"dataframe_split": split}, {"instances": rows}, {"inputs": columns}):
        assert_same_records(client.answer(body), wanted)
    text = pd.DataFrame(rows, dtype=object).to_csv(index=False)
    assert_same_records(client.answer(text, "text/csv; charset=UTF-8"), wanted)
    assert_same_records(client.answer(as_parquet(rows), "application/vnd.apache.parquet"), wanted)


def test_bytes_and_dates_of_a_parquet_request_come_back_as_text(client):
    for cell, wanted in ((b"\xff", "/w==\n"), (datetime(2021, 2, 1, 9), "2021-02-01T09:00:00")):
        body = as_parquet([ROW | {"order": cell}])
        assert client.answer(body, "application/vnd.apache.parquet")[0]["order"] == wanted


def test_decimals_of_a_parquet_request_come_back_as_numbers(client):
    for cell, wanted in ((Decimal(SHOP), SHOP), (Decimal("1.5"), 1.5)):
        body = as_parquet([ROW | {"order": cell}])
        assert client.answer(body, "application/vnd.apache.parquet")[0]["order"] == wanted


def test_a_null_rounds_no_id_in_the_users_own_process(model, saved):
    for rows in (long_ids(), pd.DataFrame(long_ids(), dtype=object)):
        answer = model.predict(rows)
        assert answer["order"].tolist() == [SHOP, OTHER_SHOP, None]
        assert answer["prediction"].tolist()[:2] == ["a", "b"]
    rounded = pd.DataFrame(long_ids()[::2])
    with pytest.raises(MlflowException, match=r"'shop'.*rounded"):
        model.predict(rounded)
    with pytest.raises(raydata.InputError, match=r"'shop'.*rounded"):
        saved.predict(rounded)


def test_a_row_is_answered_the_same_whatever_the_others_hold(client):
    rng = np.random.default_rng(0)
    shuffled = {name: rng.permutation(26) % len(cells) for name, cells in SPELLINGS.items()}
    rows = [
        {name: cells[shuffled[name][number]] for name, cells in SPELLINGS.items()}
        for number in range(26)
    ]
    rows.append(ROW)
    alone = assert_independent(client, rows)
    assert [repr(answer.get("order", ...)) for (answer,) in alone] == [
        repr(row.get("order", ...)) for row in rows
    ]
    for _ in range(15):
        pair = rng.choice(len(rows), 2)
        answer = client.answer([rows[number] for number in pair])
        assert_same_records(answer, [alone[number][0] for number in pair])


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [
        ("zip", ["02134", 2134, 2134.0], "2134"),
        ("zip", [str(10**12), 10**12, 1e12], 0.5),
        ("vip", ["True", True, 1], "maybe"),
        ("count", [1.5, "1.5", "1.500"], None),
        ("count", [SHOP, str(SHOP)], None),
        ("day", ["2021-02-13", "13/02/2021", "02/13/2021", 1_613_174_400], None),
    ],
)
def test_spellings_of_one_value_mean_the_same_side_by_side(client, name, same, other):
    answer = client.answer([ROW | {name: value} for value in (*same, other)])
    *chances, last = (record["probability_a"] for record in answer)
    assert chances == pytest.approx([chances[0]] * len(same), rel=1e-9)
    assert last != pytest.approx(chances[0], rel=1e-9)


def test_no_row_settles_what_is_unclear_or_lacking_in_another(client):
    assert "two ways" in client.refusal([ROW | {"day": "13/02/2021"}, ROW | {"day": "01/02/2021"}])
    without = {name: value for name, value in ROW.items() if name != "count"}
    assert "Row 2 of the request lacks 'count'" in client.refusal([ROW, without])


def test_a_list_of_records_is_told_to_become_a_frame(saved):
    with pytest.raises(raydata.InputError, match=r"pandas\.DataFrame"):
        saved.predict([ROW])


def test_a_file_that_shows_another_decimal_mark_is_read_by_it(client, saved, tmp_path):
    counts = {"1,5": 1.5, "1,250": 1.25}
    pd.DataFrame(ROW | {"count": text} for text in counts).to_csv(
        tmp_path / "new.csv", index=False, sep=";", decimal=","
    )
    wanted = saved.predict(pd.DataFrame(ROW | {"count": number} for number in counts.values()))
    assert saved.predict(tmp_path / "new.csv")["probability"] == wanted["probability"]
    assert "'count'" in client.refusal([ROW | {"count": "1,5"}])


@pytest.mark.parametrize("text", ["15%", "$15"])
def test_a_number_in_another_notation_than_in_training_is_refused(client, saved, tmp_path, text):
    rows = [ROW | {"count": text}]
    assert "'count'" in client.refusal(rows)
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv", index=False)
    for inputs in (pd.DataFrame(rows), tmp_path / "new.csv"):
        with pytest.raises(raydata.InputError, match="'count'"):
            saved.predict(inputs)


@pytest.mark.slow
def test_new_rows_are_read_in_the_notation_of_training_everywhere(tmp_path):
    rows = (
        f"{n},5;{n}%;{n % 28 + 1:02}/02/2021;{['Rome', 'Oslo'][n % 2]};{'ab'[n % 3 == 0]}\n"
        for n in range(200)
    )
    (tmp_path / "rows.csv").write_text("size;share;day;city;label\n" + "".join(rows))
    data = {"kind": "table", "path": tmp_path / "rows.csv", "target": "label", "split": "hash"}
    space = {"l": family("sklearn.linear_model", "LogisticRegression")}
    sweep(data | {"normalize": "standard"}, tmp_path / "out", space)
    saved = raydata.load_model("m@staging", tmp_path / "out")
    plain = {"size": [1.25], "share": [15], "day": [datetime(2021, 2, 1)], "city": ["Rome"]}
    written = pd.DataFrame(
        {"size": ["1,250"], "share": ["15%"], "day": ["01/02/2021"], "city": [" ROME"]}
    )
    written.to_csv(tmp_path / "new.csv", index=False)
    written.assign(size="1.25").to_csv(tmp_path / "with_point.csv", index=False)
    wanted = pytest.approx(saved.predict(plain)["probability_a"].to_pylist(), rel=1e-7)
    assert saved.predict(written)["probability_a"].to_pylist() == wanted
    assert saved.predict(tmp_path / "new.csv")["probability_a"].to_pylist() == wanted
    with pytest.raises(raydata.InputError, match="'01/02/2021' can be read in two ways"):
        saved.predict(tmp_path / "with_point.csv")  # from elsewhere, and so may its dates be
    assert served(tmp_path / "out").predict(written)["probability_a"].tolist() == wanted


def test_csv_is_answered_as_the_same_file_is(client, saved, out):
    path = out.parent / "rows.csv"
    wanted = saved.predict(path).to_pylist()
    assert_same_records(client.answer(path.read_text(), "text/csv"), wanted)
    text = (
        '\ufefforder,shop,zip,vip,count,price,day\r\n007,,,,,,\r\n"a,\nb",,,,,,\r\n-2.5,,,,,,\r\n'
    )
    answer = client.answer(text.encode(), "text/csv")
    assert [record["order"] for record in answer] == ["007", "a,\nb", -2.5]


@pytest.mark.parametrize("value", ["Infinity", "-Infinity", "1e39", "1e999", '"inf"', "1" * 50])
@pytest.mark.parametrize("name", ["count", "price"])
def test_a_number_that_no_float32_holds_is_a_bad_request(client, name, value):
    body = json.dumps({"dataframe_records": [ROW, ROW | {name: "VALUE"}]})
    message = client.refusal(body.replace('"VALUE"', value))
    assert f"'{name}' has the value" in message and "float32" in message


@pytest.mark.parametrize("value", [np.inf, -1e39])
def test_such_a_number_is_refused_in_files_and_frames(saved, tmp_path, value):
    frame = pd.DataFrame([ROW, ROW | {"price": value}])
    frame.to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(raydata.InputError, match=r"new\.csv: 'price' has the value"):
        raydata.predict(saved, tmp_path / "new.csv", tmp_path / "p.csv", num_actors=0)
    assert not (tmp_path / "p.csv").exists()
    with pytest.raises(raydata.InputError, match="'price' has the value"):
        saved.predict(frame)


def test_scores_of_nan_give_no_class(out):
    saved = raydata.load_model("m@staging", out)
    saved.model.coef_[:] = np.nan
    with pytest.raises(raydata.InputError, match=r"gives nan as the `probability` in row 1"):
        saved.predict(pd.DataFrame([ROW]))


def nested(depth):
    body = json.dumps({"dataframe_records": [ROW | {"order": "VALUE"}]})
    return body.replace('"VALUE"', "[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (nested(100_000), "application/json", "nested more than 32 deep"),
        (nested(200), "application/json", "nested more than 32 deep"),
        ([ROW | {"order": np.inf}], "application/json", "infinite number"),
        ([ROW | {"count": "many"}], "application/json", "'many' is not a float"),
        ([ROW | {"order": "\ud800"}], "application/json", "'order' cannot be read"),
        ([], "application/json", "no rows"),
        ([1, 2], "application/json", "names no columns"),
        ({"inputs": {"shop": [1], "zip": []}}, "application/json", "differ in length"),
        ({"dataframe_split": {"columns": ["a"], "data": [[]]}}, "application/json", "Row 1"),
        ({"instances": [ROW], "params": {"top_k": "x"}}, "application/json", "top_k"),
        ({"instances": [ROW], "params": [1]}, "application/json", "must be an object"),
        ("[]", "application/json", "must be an object"),
        (b"\xff{", "application/json", "is not application/json"),
        ("shop,zip\n1\n", "text/csv", "is not text/csv"),
        ("shop,shop\n1,2\n", "text/csv", "the same name"),
        ("", "text/csv", "is not text/csv"),
        ("PAR1", "application/vnd.apache.parquet", "truncated or damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_request_is_told_why(client, body, content_type, message):
    assert message in client.refusal(body, content_type)


def test_nan_is_missing_and_comes_back_as_null(client):
    answer = client.answer([ROW | {"order": cell, "price": cell} for cell in (np.nan, None)])
    assert answer[0] == answer[1] and answer[0]["order"] is None


def test_other_models_in_the_process_are_still_mlflows_to_serve(model, tmp_path, monkeypatch):
    from mlflow import pyfunc
    from mlflow.models import infer_signature

    monkeypatch.chdir(tmp_path)  # some versions of MLflow leave a database there
    (tmp_path / "doubler.py").write_text(
        "class Doubler:\n    def predict(self, rows): return 2 * rows\n"
        "def _load_pyfunc(path): return Doubler()\n"
    )
    pyfunc.save_model(
        tmp_path / "model",
        loader_module="doubler",
        code_paths=[str(tmp_path / "doubler.py")],
        signature=infer_signature(pd.DataFrame({"x": [1.0]})),
        pip_requirements=[],
    )
    with serving(pyfunc.load_model(str(tmp_path / "model"))) as client:
        assert client.answer([{"x": 2}]) == [{"x": 4.0}]
        assert "Failed to enforce schema" in client.refusal([{"y": 2}])


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r\n=1", "\uff1d1", "-1+cmd|'x'!A0"]
HARMLESS = ["-5", "-0.50", "+1", "-1e-05", "-1,5", "-007", "-", "a=b", "e@mail", "'=1"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl"])
def test_only_files_for_spreadsheets_mark_formulas_as_text(saved, tmp_path, suffix):
    cells = FORMULAS + HARMLESS
    frame = pd.DataFrame([ROW | {"=name": cell, "loss": "-1.50"} for cell in cells])
    frame.to_csv(tmp_path / "new.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    frame.to_parquet(tmp_path / "new.parquet")
    for source in ("new.csv", "new.parquet"):
        read = saved.predict(tmp_path / source)["=name"].to_pylist()
        assert source == "new.csv" or read == cells
        path = tmp_path / f"p.{suffix}"
        raydata.predict(saved, tmp_path / source, path, num_actors=0)
        if suffix == "parquet":
            assert parquet.read_table(path)["=name"].to_pylist() == read
        elif suffix == "jsonl":
            assert [json.loads(line)["=name"] for line in path.read_text().splitlines()] == read
        else:
            with path.open(newline="") as file:
                rows = list(csv.DictReader(file, delimiter="," if suffix == "csv" else "\t"))
            marked = [f"'{cell}" for cell in read[: len(FORMULAS)]]
            assert [row["'=name"] for row in rows] == marked + HARMLESS
            assert {row["loss"] for row in rows} == {"-1.50"}
