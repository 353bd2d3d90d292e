import csv
import gzip
import io
from datetime import datetime

import pyarrow as pa
import pytest
from helpers import read_files, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import raydata

CLEAN = "id,name,size\n007,Zoë,1.5\n010,Bo,\n011,Cy,3\n"
ROWS = [
    {"id": "007", "name": "Zoë", "size": 1.5},
    {"id": "010", "name": "Bo", "size": None},
    {"id": "011", "name": "Cy", "size": 3.0},
]


@pytest.fixture
def read(tmp_path):
    def read(content, task_bytes=None, **options):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_files(tmp_path / "data", tmp_path / "store", task_bytes, **options)[0]

    return read


def column(read, values, **options):
    text = "n\tx\n" + "".join(f"{n}\t{value}\n" for n, value in enumerate(values))
    return [row["x"] for row in read(text, **options)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", mark) for mark in ("\t", "|", "::", ";", ", ", " , ")),
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        CLEAN.replace(",\n", ",NA\n").replace(",", "   "),
        CLEAN.replace(",\n", ",?\n").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("3\n", "3,\n"),
        CLEAN.replace("Zoë", ' "Zoë"'),
        "# made by hand, today\n\n" + CLEAN.replace("\n010", "\n\n,,\n# a, b, c\n# d\n010"),
        "Sizes of 2024\nSource: us\n\n" + CLEAN,
        "Sizes,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# " + CLEAN,
        CLEAN.replace("\n011", "\n\ufeffid,name,size\n011"),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        gzip.compress(CLEAN.encode()),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*range(3000), "2.5"], [*range(3000), 2.5]),
        (["1", "+2", "-3", "NA"], [1, 2, -3, None]),
        (["1", "02"], ["1", "02"]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
        (["99999999999999999999", "1"], ["99999999999999999999", "1"]),
        (["1,234.5", "$7", "1e3", "\u22122"], [1234.5, 7, 1000, -2]),
        (["1.234,5", "1 234", "0,25"], [1234.5, 1234, 0.25]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["None", "a", "?"], ["None", "a", None]),
        (
            ["13/02/2024", "01/02/2024 1:05 PM"],
            [datetime(2024, 2, 13), datetime(2024, 2, 1, 13, 5)],
        ),
        (["2/13/24", "1/2/24"], [datetime(2024, 2, 13), datetime(2024, 1, 2)]),
        (
            ["2024-02-01", "01.02.2024", "1 Feb 2024", "February 1st, 2024", "01-Feb-24"],
            [datetime(2024, 2, 1)] * 5,
        ),
        (["2024-02-01T12:00:00.25+01:30"], [datetime(2024, 2, 1, 10, 30, 0, 250000)]),
    ],
)
def test_a_columns_type_comes_from_all_of_its_values(read, values, expected):
    result = column(read, values, task_bytes=2000)
    assert result == expected
    assert len({type(value) for value in result} - {type(None)}) == 1


@pytest.mark.parametrize(
    ("values", "message", "option", "expected"),
    [
        (
            ["5/5/2024", "01/02/2024"],
            "line 3, .*day_first",
            {"day_first": True},
            datetime(2024, 2, 1),
        ),
        (["7", "1,234"], "line 3, column 'x': '1,234' .*decimal", {"decimal": ","}, 1.234),
        ([*range(20), "n.a."], "line 22, column 'x': .*na_values", {"na_values": ["n.a."]}, None),
        ([*range(20), "7b"], "line 22, .*types", {"types": {" X": "text"}}, "7b"),
        (["1.5", "2,5"], "another decimal mark", {"types": {"x": "text"}}, "2,5"),
        (
            [*["2024-01-01"] * 20, "2024-02-30"],
            "line 22, .*not a date",
            {"na_values": "2024-02-30"},
            None,
        ),
    ],
)
def test_an_ambiguous_value_names_its_place_and_the_option_that_settles_it(
    read, values, message, option, expected
):
    with pytest.raises(raydata.InputError, match=message):
        column(read, values)
    assert column(read, values, **option)[-1] == expected


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("0 1\n1 2\n", {"column_0": 0, "column_1": 1}),
        ("a,r,b\nb,r,c\n", {"column_0": "a", "column_1": "r", "column_2": "b"}),
        ("drug,gene\nD1,G7\nD2,G8\n", {"drug": "D1", "gene": "G7"}),
        ("#,Name\n1,Ann\n2,Bo\n", {"#": 1, "Name": "Ann"}),
        ("#fff,1\n#000,2\n", {"column_0": "#fff", "column_1": 1}),
        (",a\n0,5\n1,6\n", {"column_0": 0, "a": 5}),
        ('"a" "b"\n"New York" 5\n"x" 6\n', {"a": "New York", "b": 5}),
        ("a,b\n5'10\",1\n6',2\n", {"a": "5'10\"", "b": 1}),
    ],
)
def test_headers_are_told_from_data(read, content, first):
    rows = read(content)
    assert (rows[0], len(rows)) == (first, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ann,bo\ncy,di\n", "line 1: .*header: true"),
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "line 4: .* 3 fields"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8\n", "line 4: .* 2 fields"),
        ("1,2\n3,4,5\n6,7,8\n", "line"),
        ('a,b\n1,2\n3,4\n5,"six\n7,8\n', "line 4: a quote is never closed"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("# nothing\n", "no rows"),
        ('[\n{"a": 1},', "one JSON array"),
        ('{"a": 1}\n\n{"a": \n', "line 3 is not a JSON object"),
        ('{"a": 1}\n{"a": 2}\n{"a": "x"}\n', "line 3: .*changed from number to string"),
        ("PAR1 and no more", "truncated or damaged"),
    ],
)
def test_broken_files_name_the_line(read, content, message):
    with pytest.raises(raydata.InputError, match=message):
        read(content)


@pytest.mark.slow
@given(
    st.lists(
        st.text('ab,;"\n é', max_size=6).map(lambda text: f"x{text}y"), min_size=1, max_size=30
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([None, 16, 60]),
)
def test_what_pythons_csv_writes_is_read_back_however_it_is_cut(
    tmp_path_factory, cells, delimiter, task_bytes
):
    folder = tmp_path_factory.mktemp("csv")
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("n", "text"), *enumerate(cells)])
    (folder / "data").write_text(text.getvalue(), newline="")
    rows, _ = read_files(folder / "data", folder / "store", task_bytes, delimiter=delimiter)
    assert rows == [{"n": n, "text": cell} for n, cell in enumerate(cells)]


def test_surprises_far_past_the_sample_are_handled(read):
    text = "n,text\n" + "".join(f"{n},plain\n" for n in range(2000))
    late = "x\n1,y\n" * 200 + "café"
    rows = read(f'{text}2000,"{late}"\n'.encode("cp1252"), task_bytes=500)
    assert (len(rows), rows[-1]["text"]) == (2001, late)


@pytest.mark.parametrize("task_bytes", [None, 300])
def test_parquet_and_json_lines_give_the_same_rows(tmp_path, task_bytes):
    rows = [
        {"n": n, "day": "2024-01-01", "seen": [{"item": n}], "at": {"x": 0.5}} for n in range(99)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "p", row_group_size=10)
    flat = [{"n": n, "day": "2024-01-01", "seen.item": [n], "at.x": 0.5} for n in range(99)]
    for path in (tmp_path / "p", write_jsonl(tmp_path / "j", rows)):
        assert read_files(path, tmp_path / "store", task_bytes)[0] == flat


def test_work_is_balanced_by_bytes_and_a_new_file_disturbs_little(tmp_path):
    for number in range(300):
        write_jsonl(tmp_path / f"raw/{number:03}", [{"n": number}])
    write_jsonl(tmp_path / "raw/huge", [{"n": 0, "pad": "x" * 1000}] * 8000)

    def tasks():
        plan = read_files(tmp_path / "raw", tmp_path / "store", 1 << 20)[1].parts()
        assert max(sum(part.weight for part in work.ranges) for work in plan) < 1.3 * 2**20
        return {repr([part.key for part in work.ranges]) for work in plan}

    before = tasks()
    write_jsonl(tmp_path / "raw/0005", [{"n": 0}])
    assert 15 < len(before) < 80 and len(tasks() - before) <= 2


def test_input_past_a_limit_is_refused(read, monkeypatch):
    from raydata.formats import streams, text

    monkeypatch.setattr(streams, "_RATIO_CHECKED_FROM_BYTES", 1 << 20)
    with pytest.raises(raydata.InputError, match="expands more than"):
        read(gzip.compress(b"x" * (32 << 20)))
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(raydata.InputError, match="a line of more than"):
        read("x" * (2 << 20))
