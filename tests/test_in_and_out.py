"""Rows from memory into a store, and a store's rows back under the user's ids."""

import contextlib
import sqlite3
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest
from helpers import cli, epoch, ingest, plain
from kind_cases import KINDS, ROBOTS, NoisyDataset

import raydata

FRAME = pd.DataFrame({"a": range(50), "b": ["x", "y"] * 25, "y": [0, 1] * 25})


@pytest.mark.parametrize(
    "form", ["frame", "table", pytest.param("dataset", marks=pytest.mark.slow)]
)
def test_rows_in_memory_give_the_batches_of_their_file(form, request, tmp_path):
    rows = pa.table(FRAME) if form == "table" else FRAME
    if form == "dataset":
        import ray.data

        request.getfixturevalue("cluster")
        rows = ray.data.from_pandas([FRAME[at : at + 7] for at in range(0, 50, 7)])
        rows = rows.map_batches(lambda block: block)
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    config = {"kind": "table", "target": "y", "test_size": 0.2}
    data = ingest(config | {"path": rows}, tmp_path / "store")
    assert plain(epoch(data, 8)) == plain(
        epoch(ingest(config | {"path": tmp_path / "a.csv"}, tmp_path / "file"), 8)
    )
    assert ingest(config | {"path": rows}, tmp_path / "store").report["tasks"]["done"] == 0
    ingest(config | {"path": FRAME[:40]}, tmp_path / "store", prune=True)
    assert len(list(tmp_path.glob("store/inputs/*"))) == 1 and raydata.verify(data.uri) == []


@pytest.mark.slow
def test_ray_data_writes_a_dataset_into_the_store_by_itself(cluster, tmp_path, monkeypatch):
    import ray.data

    database = tmp_path / "shop.db"
    with contextlib.closing(sqlite3.connect(database)) as connection:
        FRAME.to_sql("sales", connection, index=False)
    rows = ray.data.read_sql("SELECT * FROM sales", lambda: sqlite3.connect(database))
    rows = rows.union(rows)  # equal blocks stay two
    monkeypatch.setattr("pyarrow.parquet.write_table", None)  # here, and not in the workers
    data = ingest({"kind": "table", "target": "y", "path": rows}, tmp_path / "store")
    assert sorted(data.head(200)["a"].to_pylist()) == sorted([*range(50)] * 2)
    (folder,) = (tmp_path / "store/inputs").iterdir()
    assert len(list(folder.iterdir())) > 1
    with pytest.raises(raydata.InputError, match="has no rows"):
        ingest({"kind": "table", "target": "y", "path": ray.data.range(0)}, tmp_path / "store")


@pytest.mark.slow
def test_iceberg_and_lance_give_their_current_rows_through_ray_data(cluster, tmp_path):
    import lance
    import ray.data
    from pyiceberg.catalog import load_catalog

    rows = pa.table(FRAME).replace_schema_metadata()
    lance.write_dataset(rows, tmp_path / "lance").delete("a >= 40")
    settings = {"name": "shop", "type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"}
    settings["warehouse"] = (tmp_path / "iceberg").as_uri()
    catalog = load_catalog(**settings)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.sales", rows.schema)
    table.append(rows)
    table.delete("a >= 40")
    config = {"kind": "table", "target": "y"}
    for dataset in (
        ray.data.read_lance(str(tmp_path / "lance")),
        ray.data.read_iceberg(table_identifier="shop.sales", catalog_kwargs=settings),
    ):
        data = ingest(config | {"path": dataset}, tmp_path / "store")
        assert data.head(50)["a"].to_pylist() == list(range(40))
    with pytest.raises(raydata.InputError, match="is an Iceberg table"):
        ingest(config | {"path": tmp_path / "iceberg"}, tmp_path / "store")


def test_an_index_is_a_column_if_it_has_a_name(tmp_path):
    config = {"kind": "table", "target": "y"}
    assert "a" in ingest(config | {"path": FRAME.set_index("a")}, tmp_path).feature_names
    assert ingest(
        config | {"path": FRAME.loc[[9, 2, 5, 4], ["a", "y"]]}, tmp_path
    ).feature_names == ["a"]


def test_a_frame_that_makes_no_table_is_refused(tmp_path):
    config = {"kind": "table", "target": "y"}
    with pytest.raises(raydata.InputError, match="Give each column one type"):
        ingest(config | {"path": FRAME.assign(b=[1, "x"] * 25)}, tmp_path)
    with pytest.raises(raydata.InputError, match="has no rows"):
        ingest(config | {"path": FRAME[:0]}, tmp_path)
    with pytest.raises(raydata.ConfigError, match="only in a dict"):
        raydata.TableConfig(path=FRAME, target="y")


FIRST_ROWS = {
    "video": {"label": "class0", "video": "uint8 [4, 32, 48, 3]"},
    "sequences": {"user": 0, "items": [1, 2, 3]},
    "items": {"id": "i0", "v": [0, 0]},
    "graph": {"id": 0},
    "relations": {"head": "n0", "relation": "p", "tail": "n0"},
    "table": {"n": 0, "letter": "a", "label": 0},
    "episodes": {"episode_index": 0, "frame_index": 0},
    "mix": {"source": "robot"},
}


@pytest.mark.parametrize("kind", FIRST_ROWS)
def test_head_has_the_users_own_values(kind, tmp_path):
    (tmp_path / "raw").mkdir()
    data = ingest((KINDS | ROBOTS)[kind].config(tmp_path / "raw"), tmp_path / "store")
    rows = raydata.open(data.uri).head(3).to_pylist()
    assert len(rows) == 3 and FIRST_ROWS[kind].items() <= rows[0].items()


def test_head_of_a_dataset():
    assert raydata.from_dataset(NoisyDataset()).head(2)["index"].to_pylist() == [0, 1]


def test_info_shows_a_store_without_ray_and_obeys_no_escape(tmp_path):
    (tmp_path / "a.csv").write_text(
        "user,item,at\n" + "".join(f"u,\x1b[2J{n},{n}\n" for n in range(12))
    )
    config = {"kind": "sequences", "data_folder": tmp_path / "a.csv", "user_id_field": "user"}
    ingest(config | {"events": {"item_field": "item", "time_field": "at"}}, tmp_path / "store")
    shown = cli("info", "store", cwd=tmp_path).stdout
    assert "sequences (train 1)" in shown and "read as: " in shown
    assert r"[\x1b[2J0, \x1b[2J1," in shown and "12 in all" in shown and "\x1b" not in shown
    program = "import raydata, sys; raydata.open('store').head(); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
