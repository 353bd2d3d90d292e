"""Inputs that could give plausible wrong rows are read rightly, or the user is told."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
from datetime import datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading_cases import Read, as_lines, as_parquet, as_zip

from raydata import InputError
from raydata.formats import text
from raydata.formats.columns import ids_as_text
from raydata.formats.files import columns_of
from raydata.formats.options import ReadOptions
from raydata.records import layouts

CSV = b"x,y\n1,2\n3,4\n"
ROWS = [{"x": 1, "y": 2}, {"x": 3, "y": 4}]
LARGE = [2**63 + 11, 2**63 + 12, 7]


def test_the_summary_shows_each_layout_once_with_a_row(read):
    result = read({"a": CSV, "b": CSV, "c": "Sales\nx;y\n1,5;2\n3;4\n"})
    assert result.guesses.splitlines()[0].endswith(
        "a and 1 like it: delimiter ',', a header, utf-8; first row: x=1.0, y=2"
    )
    assert (
        "';', a header, 1 line(s) above it passed over, utf-8; first row: x=1.5" in result.guesses
    )
    assert not result.warnings


def test_guesses_and_warnings_return_when_receipts_are_reused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "_SCAN_HERE_BYTES", 0)
    first = read("x,y\n1,2\n# why\n3,4\n")
    monkeypatch.setattr(layouts, "_scan_range", None)
    again = Read(tmp_path / "raw", tmp_path / "store")
    assert "'# why'" in first.guesses
    assert (again.warnings, again.guesses) == (first.warnings, first.guesses)


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (["Москва", "Казань"], "cp1251"),
        (["東京", "さいたま"], "shift_jis"),
        (["北京", "上海", "广州"], "gbk"),
        (["Müller", "Straße"], "cp1252"),
        (["naïve", "Niño"], "cp1252"),
        (["Łódź", "Kraków", "Gdańsk", "Poznań", "Wrocław", "Białystok"], "cp1250"),
        (["x"] * 3000 + ["Łódź", "Kraków", "Gdańsk"], "cp1250"),
    ],
)
def test_text_that_is_not_unicode_is_read_as_the_summary_says(read, words, encoding):
    content = ("word,y\n" + "".join(f"{word},1\n" for word in words)).encode(encoding)
    guessed = read(content)
    with_option = read(content, encoding=encoding)
    assert [row["word"] for row in guessed.rows] == words
    assert f"a header, {guessed.data.text.encoding};" in guessed.guesses and not guessed.warnings
    assert (with_option.rows, with_option.warnings) == (guessed.rows, "")
    with pytest.raises(InputError, match="2 is not valid utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize("line", ['{{"n": {}, "word": "{}"}}\n', "{},{}\n"])
def test_an_encoding_that_shows_late_is_found(read, line):
    content = line.format(1, "x" * 500) * 1200 + line.format(2, "café")
    result = read(content.encode("cp1252"))
    assert list(result.rows[-1].values()) == [2, "café"]


def test_an_encoding_that_shows_too_late_is_asked_for(read, monkeypatch):
    monkeypatch.setattr(text, "_ENCODING_BYTES", 0)
    content = ("n,word\n" + f"1,{'x' * 500}\n" * 600 + "2,café\n").encode("cp1252")
    with pytest.raises(InputError, match=r"line 602 is not valid utf-8.*`encoding`"):
        read(content)
    assert read(content, encoding="cp1252").rows[-1] == {"n": 2, "word": "café"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "utf-8-sig"])
def test_unicode_gives_no_warning(read, encoding):
    result = read(CSV.decode().encode(encoding))
    assert (result.rows, result.warnings) == (ROWS, "")


@pytest.mark.parametrize("at", [0, 1])
def test_a_line_that_could_be_a_comment_or_a_row_is_asked_about(read, at):
    lines = ["song\tisa\twork\n", "album\tisa\twork\n"]
    lines.insert(at, "# 1 Hits\tisa\talbum\n")
    with pytest.raises(InputError, match=f"line {at + 1}: .* a comment or a row"):
        read("".join(lines))
    for comment, rows in (("", 3), ("#", 2)):
        result = read("".join(lines), comment=comment)
        assert (len(result.rows), result.warnings) == (rows, "")


def test_a_preamble_and_quoted_text_give_no_warning(read):
    result = read('# From a survey\nn,text\n"# 1",a\n2,"b\n# c"\n')
    assert result.rows == [{"n": "# 1", "text": "a"}, {"n": "2", "text": "b\n# c"}]
    assert not result.warnings
    assert not read("# Nodes: 3 Edges: 2\n# From\tTo\n1\t2\n2\t3\n").warnings


def test_comments_among_histories_are_told_from_users(read):
    content = "u1 a b c\n#2 a b\n"
    names = ("user", "items")
    with pytest.raises(InputError, match="line 2: '#2 a b' could be a comment"):
        read(content, names=names)
    assert len(read("# users\nu1 a b c\n", names=names).rows) == 1
    assert len(read(content, names=names, comment="").rows) == 2


def test_a_comment_in_json_is_refused(read):
    with pytest.raises(InputError, match="line 1 is not a JSON object"):
        read(f"# Exported today\n{as_lines(ROWS)}")


def test_a_header_may_give_types(read):
    result = read("head_id:token\ttail_id:token\nm.a\tm.b\nm.c\tm.d\n", only=("tail_id",))
    assert result.rows == [{"tail_id:token": "m.b"}, {"tail_id:token": "m.d"}]


def test_tabs_and_spaces_may_both_separate_numbers(read):
    assert list(read("% asym\n1\t2 1 101\n2\t3 1 102\n").rows[0].values()) == [1, 2, 1, 101]
    assert list(read("1\t2 101\n2\t3 102\n").rows[0].values()) == [1, 2101]
    ends = ("column_0", "column_1")
    with pytest.raises(InputError, match="several fields"):
        read("1\t2 101\n2\t3 102\n", only=ends, ids=ends)
    result = read("1\t2 101\n2\t3 102\n", only=ends, ids=ends, delimiter="spaces")
    assert result.column("column_1") == ["2", "3"]


def test_a_count_line_is_told_with_all_that_it_takes(read):
    content = "3\n0 1 0\n1 2 0\n2 3 1\n"
    with pytest.raises(InputError, match=r"skip_rows: 1.*columns: \[head, tail, relation\]"):
        read(content)
    result = read(content, skip_rows=1, columns=["head", "tail", "relation"])
    assert (result.rows[2], result.warnings) == ({"head": 2, "tail": 3, "relation": 1}, "")


def test_row_numbers_are_marked_and_unread_columns_listed(read):
    result = read(",Unnamed: 0,u,i,ts\n0,0,1,8,5\n1,1,2,9,6\n", only=("u", "i"))
    assert result.data.index_columns == ("column_0", "Unnamed: 0")
    assert result.table.unread_columns() == ["ts"]
    rows = [{"u": 1, "at": {"x": 1}}]
    assert read(as_lines(rows), only=("u",)).table.unread_columns() == ["at.x"]
    content = as_parquet(pa.Table.from_pylist([rows[0] | {"__index_level_0__": 5}]))
    assert read(content, only=("u",)).table.unread_columns() == ["at.x"]
    assert read(content).rows == [{"u": 1, "at.x": 1}]


@pytest.mark.parametrize(
    "content",
    [
        "id\n" + "".join(f"{value}\n" for value in LARGE),
        as_lines({"id": value} for value in LARGE),
        json.dumps([{"id": value} for value in LARGE]),
        as_parquet({"id": pa.array(LARGE, pa.uint64())}),
        as_parquet({"id": pa.array(map(Decimal, LARGE), pa.decimal128(38))}),
    ],
    ids=["csv", "jsonl", "json", "uint64", "decimal"],
)
def test_large_integers_stay_exact(read, content):
    assert read(content).rows == [{"id": str(value)} for value in LARGE]


def test_large_integers_stay_exact_late_in_lists_and_below_zero(read):
    texts = list(map(str, LARGE))
    assert read(as_lines([{"ids": [1]}] * 300 + [{"ids": LARGE}])).rows[-1] == {"ids": texts}
    lists = pa.array([LARGE], pa.list_(pa.uint64()))
    assert read(as_parquet({"ids": lists})).rows == [{"ids": texts}]
    assert read(f"{' '.join(texts)}\n", names=("u", "i")).rows == [{"u": texts[0], "i": texts[1:]}]
    assert read(f"id\n-{texts[0]}\n-{texts[1]}\n").rows[1] == {"id": f"-{texts[1]}"}
    assert ids_as_text(pa.array([2.0**63, 2.0**64])).to_pylist() == [str(2**63), str(2**64)]


def test_partition_folders_are_columns(read):
    result = read(
        {
            "split=train/region=e%2Fu/n=1/a": CSV,
            "split=train/region=us/n=__HIVE_DEFAULT_PARTITION__/b": as_lines(ROWS),
            "split=test/region=007/n=30/c": as_parquet(pa.Table.from_pylist(ROWS)),
        }
    )
    assert {(row["region"], row["n"]) for row in result.rows} == {
        ("e/u", 1),
        ("us", None),
        ("007", 30),
    }
    assert columns_of(pickle.loads(pickle.dumps(result.data))) == ["x", "y", "region", "n"]


def test_far_dates_keep_their_year(read):
    dates = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    spark = as_parquet({"at": dates}, use_deprecated_int96_timestamps=True)
    for content in (spark, "at\n9999-12-31T00:00:00Z\n0001-01-01T00:00:00Z\n"):
        assert [row["at"] for row in read(content).rows] == dates


def test_every_parquet_type_becomes_a_plain_one(read):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2))
    columns = {
        "map": pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int32())),
        "tensor": tensors,
        "time": [time(1, 0, 1, 500_000), None],
        "category": pa.array(["a", "b"]).dictionary_encode(),
        "deep": [[[{"n": 1}]], None],
    }
    assert read(as_parquet(columns)).rows[0] == {
        "map.a": 1,
        "map.b": None,
        "tensor": [0, 1, 2, 3],
        "time": 3601.5,
        "category": "a",
        "deep.n": [[1]],
    }


@pytest.mark.parametrize("before", [0, 300])
def test_json_has_missing_numbers_and_fields_that_are_not_read(read, before):
    content = as_lines([{"x": 1.5, "price": 3}] * before) + (
        '{"x": 1, "price": 3.5}\n{"x": NaN, "price": "n/a"}\n'
    )
    assert read(content, only=("x",)).rows[-2:] == [{"x": 1}, {"x": None}]
    with pytest.raises(InputError, match=f"line {before + 2}: 'price' changed .*types"):
        read(content)
    assert [row["price"] for row in read(content, types={"price": "text"}).rows[-2:]] == [
        "3.5",
        "n/a",
    ]


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"n": st.integers(-(2**63), 2**63 - 1)},
            optional={
                "x": st.none() | st.floats(allow_nan=False, allow_infinity=False),
                "words": st.lists(st.text(max_size=3) | st.just("2024-01-01"), max_size=2),
            },
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([1, 1500]),
)
def test_both_json_parsers_give_what_was_written(tmp_path_factory, kinds, repeats):
    folder = tmp_path_factory.mktemp("json")
    rows = [row for row in kinds for _ in range(repeats)]
    (folder / "data").write_text(as_lines(rows))
    names = {name: None for row in rows for name in row}
    assert Read(folder / "data", folder / "store").rows == [names | row for row in rows]


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: pa.compress(data, "lz4", asbytes=True),
    ],
    ids=["gzip", "bz2", "xz", "zstd", "lz4"],
)
def test_each_usual_compression_is_read_whole_or_refused(read, compress):
    assert read(compress(CSV[:8]) + compress(CSV[8:]), task_bytes=16).rows == ROWS
    assert read(compress(json.dumps(ROWS, indent=1).encode())).rows == ROWS
    with pytest.raises(InputError, match="truncated"):
        read(compress(CSV)[:-6])


def test_no_file_gets_the_advice_of_another_format(read):
    assert read(as_zip({"rows.csv": CSV, "__MACOSX/._rows.csv": "x"})).rows == ROWS
    tar = io.BytesIO()
    array = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    np.save(array, np.zeros(3))
    for content, message in (
        (as_zip({"a.csv": CSV, "b.csv": CSV}), r"ZIP archive of 2 files \(a.csv"),
        (as_zip({"[Content_Types].xml": ""}), "office document"),
        (tar.getvalue(), "an archive"),
        (array.getvalue(), "NumPy"),
        (pickle.dumps(ROWS), "pickle"),
        (gzip.compress(as_parquet({"x": [1]})), "Parquet inside gzip"),
        (np.arange(99).tobytes(), "binary"),
    ):
        with pytest.raises(InputError, match=message):
            read(content)


def test_matrix_market_has_no_row_for_its_size(read):
    content = "%%MatrixMarket matrix coordinate real symmetric\n%\n6 6 1\n2 1 0.5\n"
    assert read(content).rows == [
        {"row": 2, "column": 1, "value": 0.5},
        {"row": 1, "column": 2, "value": 0.5},
    ]
    with pytest.raises(InputError, match="Matrix Market"):
        read(content.replace("6 6 1", "6 6 9000000000"))


@pytest.mark.slow
def test_json_keys_and_blank_lines_have_limits(read):
    with pytest.raises(InputError, match="distinct keys"):
        read(as_lines({"y": 1, f"k{n}": 1} for n in range(9000)))
    assert read(as_lines({"y": 1, f"k{n}": 1} for n in range(9000)), only=("y",)).rows
    with pytest.raises(InputError, match="no rows in its first 100,000 lines"):
        read(gzip.compress(b"\n" * (1 << 20)), delimiter=",")
    with pytest.raises(InputError, match="MiB of blank lines"):
        read(gzip.compress(b'{"x": 1}\n' * 200 + b"\n" * (32 << 20)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["text", "list of text", "one list"])
def test_parquet_that_expands_is_refused_in_bounded_memory(tmp_path, shape):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(25_000, np.int32), ["x" * 100_000])
    column = {
        "text": repeated,
        "list of text": pa.ListArray.from_arrays(np.arange(0, 25_001, 5, np.int32), repeated),
        "one list": pa.ListArray.from_arrays([0, 25_000], repeated),
    }[shape]
    (tmp_path / "data").write_bytes(
        as_parquet({"x": column}, compression="zstd", store_schema=False, write_statistics=False)
    )

    class Largest(Read):
        def _collect(self, shards, group, blocks):
            assert all(block.table.nbytes < 200 << 20 for block in blocks)

    with pytest.raises(InputError, match="expands more than"):
        Largest(tmp_path / "data", tmp_path / "store")


def test_the_work_on_a_wide_file_grows_with_its_columns(read, monkeypatch):
    calls = []
    keep = ReadOptions.keep
    monkeypatch.setattr(ReadOptions, "keep", lambda self, n: calls.append(len(n)) or keep(self, n))
    row = {f"c{n}": n for n in range(500)}
    for content in (as_parquet(pa.Table.from_pylist([row])), as_lines([row])):
        assert read(content).rows == [row]
    assert sum(calls) <= 4 * len(row)
