"""Ids for embeddings, and splits by time."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import epoch, ingest
from sweep_cases import family, sweep, tree

import raydata
from raydata.kinds.tables import encoding as id_columns


def clicks(count=600):
    """The site and the item decide. As floats, the items would all be equal."""
    rng = np.random.default_rng(0)
    item = rng.integers(40, size=count)
    site = rng.integers(4, size=count)
    frame = pd.DataFrame({"item": 2**62 + item, "site": np.take(list("abcd"), site)})
    return frame.assign(n=range(count), click=(item + (site == 0)) % 2)


def table(path, out, **options):
    return ingest({"kind": "table", "path": path, "target": "click", **options}, out)


def joined(data, split="train"):
    batches = epoch(data, 64, split=split, shuffle=False)
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_vocabulary_is_fitted_on_train_and_loses_no_digit(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(id_columns, "_TASK_ROWS", 100)
    frame = clicks()
    later = pd.DataFrame({"item": [2**62 + 3, 7], "site": [None, "b"], "n": 0, "click": 0})
    for name, rows in {"a": frame, "b": later}.items():
        getattr(rows, f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)
    options = {
        "id_columns": ["item", "site"],
        "test_path": tmp_path / f"b.{suffix}",
        "chunk_rows": 70,
    }
    data = table(tmp_path / f"a.{suffix}", tmp_path / "store", **options)
    assert (data.id_counts, data.feature_names, data.report["warnings"]) == ([41, 5], ["n"], [])
    batch = joined(data)
    assert batch["ids"].dtype == torch.int64
    for at, name in enumerate(["item", "site"]):
        assert (
            batch["ids"][:, at].tolist() == (1 + pd.factorize(frame[name], sort=True)[0]).tolist()
        )
        assert [data.id_map(name)[n] for n in batch["ids"][:, at]] == frame[name].tolist()
    assert batch["features"][:, 0].tolist() == frame["n"].tolist()
    assert batch["target"].tolist() == frame["click"].tolist()
    assert joined(data, "test")["ids"].tolist() == [[4, 0], [0, 2]]
    assert data.report["counts"]["missing_or_unknown_ids_in_test"] == 2
    assert data.head(600).to_pandas()[frame.columns].values.tolist() == frame.values.tolist()


def test_a_hash_spreads_ids_and_is_the_same_for_text_and_integers(tmp_path):
    frame = pd.DataFrame({"item": np.append(2**62 + np.arange(3000), np.arange(1000)), "click": 0})
    options = {"id_columns": {"item": 1000}}
    data, as_text = (
        table(part, tmp_path / str(n), **options)
        for n, part in enumerate([frame, frame.astype({"item": str})])
    )
    batch = joined(data)
    assert torch.equal(batch["ids"], joined(as_text)["ids"]) and batch["features"].shape == (
        4000,
        0,
    )
    assert data.id_counts == [1001] and batch["ids"].min() >= 1 and batch["ids"].max() <= 1000
    assert len(batch["ids"].unique()) == pytest.approx(1000 * (1 - np.exp(-4)), abs=15)


def test_ids_that_floats_have_rounded_are_refused(tmp_path):
    with pytest.raises(raydata.InputError, match="may have been rounded"):
        table(clicks().astype({"item": float}), tmp_path, id_columns="item")


def test_null_is_a_missing_id_and_ids_that_a_spreadsheet_rounded_are_refused(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("item,click\n10,0\nNULL,1\n9,0\n9.0,1\n")
    data = table(path, tmp_path / "store", id_columns="item")
    assert (data.id_map("item"), joined(data)["ids"].tolist()) == (
        [None, 9, 10],
        [[2], [0], [1], [1]],
    )
    path.write_text("item,click\n1.23457E+15,0\n1.23457E+15,1\n")
    for how in ("vocabulary", 100):
        with pytest.raises(raydata.InputError, match="lost their last digits"):
            table(path, tmp_path / "store", id_columns={"item": how})


@pytest.mark.parametrize("by", ["sizes", "starts"])
def test_a_split_by_time_holds_out_the_latest_rows(by, tmp_path):
    frame = clicks(100).sample(frac=1, random_state=0)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["n"], "D")
    frame.to_csv(tmp_path / "a.csv", index=False)
    cuts = {"val_size": 0.1, "test_size": 0.2}
    if by == "starts":
        cuts = {"val_start": "2024-03-11", "test_start": "2024-03-21"}
    options = {"split": "time", "time_column": "day", "drop_columns": ["item", "site"]}
    data = table(tmp_path / "a.csv", tmp_path / "store", **options, **cuts)
    by_split = {
        split: sorted(joined(data, split)["features"][:, 0].tolist()) for split in data.splits
    }
    assert by_split == {"train": [*range(70)], "val": [*range(70, 80)], "test": [*range(80, 100)]}
    with pytest.raises(raydata.InputError, match="a row has no time"):
        table(
            frame.assign(day=frame["day"].where(frame["n"] > 0)),
            tmp_path / "store",
            **options,
            **cuts,
        )


@pytest.mark.slow
def test_the_mlp_learns_from_ids_and_an_estimator_is_refused(tmp_path):
    data = {"kind": "table", "path": pa.table(clicks(3000)), "target": "click", "split": "time"}
    data |= {"time_column": "n", "id_columns": {"item": "vocabulary", "site": 1000}}
    with pytest.raises(raydata.ConfigError, match="would not see the `id_columns`"):
        sweep(data, tmp_path / "out", {"tree": tree()})
    report = sweep(
        data, tmp_path / "out", {"mlp": family("raydata.models", "MLP", lr=0.01)}, epochs=5
    )
    assert report["metrics"]["test"]["accuracy"] > 0.95
    (tmp_path / "out/store").rename(tmp_path / "gone")
    new = clicks(50)
    new[["site", "item"]].to_csv(tmp_path / "new.csv", index=False)
    predicted = raydata.load_model("m@staging", tmp_path / "out").predict(tmp_path / "new.csv")
    assert predicted["prediction"].to_pylist() == new["click"].tolist()
