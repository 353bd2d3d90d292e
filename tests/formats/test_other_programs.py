"""Files and folders as pyarrow, Hugging Face, Excel's libraries and Delta Lake write them."""

import io
import json
import sys
from datetime import date, datetime

import fsspec
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from reading_cases import Read, as_feather, as_parquet, as_workbook

from raydata import InputError

TABLE = pa.table({"n": range(50), "word": pa.array(["a", "b"] * 25).dictionary_encode()})


def as_stream(table):
    buffer = io.BytesIO()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:Feather V1")
@pytest.mark.parametrize(
    "write",
    [
        as_stream,
        lambda table: as_feather(table, chunksize=7),
        lambda table: as_feather(table, compression="zstd"),
        lambda table: as_feather(table, version=1),
    ],
    ids=["stream", "batches", "zstd", "version 1"],
)
def test_arrow_is_read_whole_or_refused(read, write):
    assert read(write(TABLE), task_bytes=500).rows == TABLE.to_pylist()
    assert read(write(TABLE), only=("n",)).rows == TABLE.select(["n"]).to_pylist()
    with pytest.raises(InputError, match="truncated or damaged"):
        read(write(TABLE)[:-30])


def test_the_index_of_pandas_is_no_column_of_feather(read):
    assert read(as_feather(pd.DataFrame({"x": [1, 2, 3]}, index=[5, 9, 2]))).rows[0] == {"x": 1}


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_object_may_hold_all_rows(read, indent):
    frame = pd.DataFrame({"x": [1.5, 2.5], "y": ["a", "b"]}, index=[4, 9])
    assert read(frame.to_json(indent=indent)).rows == frame.to_dict("records")
    by_id = read(frame.to_json(orient="index", indent=indent))
    assert by_id.rows[1] == {"key": "9", "x": 2.5, "y": "b"}
    lists = read(json.dumps({"1": [5, 6], "2": [7]}, indent=indent))
    assert lists.rows == [{"key": "1", "value": [5, 6]}, {"key": "2", "value": [7]}]
    record = {"items": [5, 6], "times": [1, 2]}
    assert read(json.dumps(record, indent=indent)).rows == [record]


@pytest.mark.slow
def test_a_saved_hugging_face_dataset_gives_its_splits_and_no_caches(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [1, 2, 3, 4], "tags": [["a"], [], ["b"], ["c"]]})
    saved = datasets.DatasetDict(train=rows, validation=rows.select([2, 0]))
    saved.save_to_disk(tmp_path / "raw", num_shards={"train": 2, "validation": 1})
    datasets.load_from_disk(tmp_path / "raw").map(lambda row: {"x": -row["x"]})
    assert list(tmp_path.glob("raw/train/cache-*.arrow"))
    for path in ("raw", "raw/*/*.arrow"):
        result = Read(tmp_path / path, tmp_path / "store")
        assert result.rows == rows.to_list() + saved["validation"].to_list()
        assert [part.group for part in result.table.parts()][-1] == "val"
    next(tmp_path.glob("raw/train/data-*")).unlink()
    with pytest.raises(InputError, match=r"which .*state\.json lists, does not exist"):
        Read(tmp_path / "raw", tmp_path / "store")


def test_a_sheet_follows_the_rules_of_text(read):
    rows = [
        ["Sales of 2024"],
        [],
        ["code", "price", "day", "note", "sold"],
        ["007", 1.234, datetime(2024, 1, 2, 3, 4), '# "a",\nb', 2],
        ["010", 2.5, date(2024, 2, 1), None, 3],
        ["Total", None, None, None, 5],
    ]
    result = read(
        {
            "a.xlsx": as_workbook({"Empty": [], "Notes": [["Prices in euros"]], "Sales": rows}),
            "~$a.xlsx": "a lock",
        }
    )
    assert [list(row.values()) for row in result.rows] == [
        rows[3],
        ["010", 2.5, datetime(2024, 2, 1), None, 3],
    ]
    assert "sheet 'Sales', a header" in result.guesses


def test_a_cell_that_is_merged_down_a_column_is_the_value_of_each_row(read):
    shops = pd.DataFrame({"shop": list("aaabbc"), "week": [1, 2, 3, 1, 2, 1], "sold": range(6)})
    content = io.BytesIO()
    shops.set_index(["shop", "week"]).to_excel(content, startrow=2, startcol=1)
    assert read(content.getvalue()).rows == shops.to_dict("records")


def test_an_error_in_a_cell_is_named_with_its_row(read):
    content = as_workbook({"a": [[], ["n", "x"], [1, 1.5], [2, 2.5], [3, "#DIV/0!"]]})
    with pytest.raises(InputError, match="line 5, column 'x': '#DIV/0!'"):
        read(content)
    assert read(content, na_values="#DIV/0!").column("x") == [1.5, 2.5, None]


def test_one_of_several_sheets_must_be_named(read):
    content = as_workbook({"2023": [["x"], [1]], "2024": [["x"], [2]]})
    with pytest.raises(InputError, match=r"'2023', '2024'\. Set `sheet`"):
        read(content)
    assert read(content, sheet="2024").rows == [{"x": 2}]
    with pytest.raises(InputError, match="no sheet '2025'"):
        read(content, sheet="2025")


def test_a_workbook_that_is_damaged_or_vast_is_refused(read):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    vast = io.BytesIO()
    workbook.save(vast)
    for content, message in {
        vast.getvalue(): "spans over",
        vast.getvalue()[:-40]: "truncated or damaged",
        b"\xd0\xcf\x11\xe0" + bytes(600): "cannot be read as a workbook",
    }.items():
        with pytest.raises(InputError, match=message):
            read(content)


@pytest.fixture
def delta(tmp_path):
    """A table whose files still hold a deleted row, in `lake/sales`."""
    path = tmp_path / "lake/sales"
    days = [date(2024, 1, 1)] * 2 + [None, date(2024, 1, 2)]
    rows = {"x": [1, 2, 3, 4], "shop": ["12", "12", "7", "8"], "day": days, "open": [True] * 4}
    write_deltalake(path, pa.table(rows), partition_by=["shop", "day", "open"])
    DeltaTable(path).delete("x = 2")
    return path


def current_rows(path, tmp_path):
    return sorted(Read(path, tmp_path / "store").rows, key=lambda row: row["x"])


CURRENT = [
    {"x": 1, "shop": "12", "day": datetime(2024, 1, 1), "open": True},
    {"x": 3, "shop": "7", "day": None, "open": True},
    {"x": 4, "shop": "8", "day": datetime(2024, 1, 2), "open": True},
]


@pytest.mark.parametrize("path", ["lake/sales", "lake/sales/**", "lake", "lake/**/*.parquet"])
def test_a_delta_table_gives_its_current_rows_with_their_types(delta, tmp_path, path):
    assert current_rows(tmp_path / path, tmp_path) == CURRENT


def test_one_partition_of_a_delta_table_gives_its_current_rows(delta, tmp_path):
    assert current_rows(delta / "shop=12", tmp_path) == CURRENT[:1]


def test_a_cleaned_delta_log_is_read_on_any_filesystem(delta, tmp_path):
    DeltaTable(delta).create_checkpoint()
    (delta / f"_delta_log/{0:020}.json").unlink()
    assert current_rows(delta, tmp_path) == CURRENT
    fsspec.filesystem("memory").put(str(delta), f"/{tmp_path.name}/sales", recursive=True)
    assert current_rows(f"memory://{tmp_path.name}/sales", tmp_path) == CURRENT


def test_a_delta_partition_may_name_the_split_or_need_quoting(tmp_path):
    rows = pa.table({"x": [1, 2], "part": ["train", "test"], "tag": ["5 %/a", "b"]})
    write_deltalake(tmp_path / "raw", rows, partition_by=["part", "tag"])
    assert current_rows(tmp_path / "raw", tmp_path) == rows.drop_columns("part").to_pylist()


def test_a_delta_table_whose_files_are_not_its_rows_is_refused(tmp_path):
    def table(name, setting, *actions):
        write_deltalake(tmp_path / name, pa.table({"x": [1, 2]}), configuration=setting)
        added = pa.table(DeltaTable(tmp_path / name).get_add_actions()).to_pylist()[0]
        file = {"path": added["path"], "size": added["size_bytes"], "modificationTime": 0}
        file |= {"partitionValues": {}, "dataChange": True}
        if actions:
            lines = (json.dumps(action(file)) for action in actions)
            (tmp_path / name / f"_delta_log/{1:020}.json").write_text("\n".join(lines))
        return tmp_path / name

    vectors = {"delta.enableDeletionVectors": "true"}
    assert len(current_rows(table("unused", vectors), tmp_path)) == 2
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 1}
    vector |= {"sizeInBytes": 34, "cardinality": 1}
    future = {"minReaderVersion": 3, "minWriterVersion": 7}
    future |= {"readerFeatures": ["tomorrow"], "writerFeatures": ["tomorrow"]}
    for path, message in {
        table("mapped", {"delta.columnMapping.mode": "name"}): "column mapping",
        table(
            "marked",
            vectors,
            lambda file: {"remove": file},
            lambda file: {"add": file | {"deletionVector": vector}},
        ): "deletion vectors",
        table("future", {}, lambda _: {"protocol": future}): "tomorrow",
        table("lost", {}, lambda file: {"add": file | {"path": "gone"}}): "gone.* does not exist",
    }.items():
        with pytest.raises(InputError, match=message):
            current_rows(path, tmp_path)


def test_a_delta_table_names_the_extra_that_reads_it(delta, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"raydata\[delta\]"):
        current_rows(delta, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
)
def test_other_tables_with_old_rows_are_refused_from_any_folder(read, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read({"sales/data/a": as_parquet({"x": [1]}), f"sales/{name}": "{}"})
    for path in ("raw/sales", "raw/sales/data", "raw/*/data/*"):
        with pytest.raises(InputError, match=message):
            Read(tmp_path / path, tmp_path / "store")
