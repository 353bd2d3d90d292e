"""No row is dropped, and no number becomes a word, on a guess. Each refusal's remedy works."""

import csv
import io
import math
import pickle
import re
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pytest
import yaml
from reading_cases import as_feather, as_lines, as_parquet

from raydata import InputError
from raydata.formats.options import Unsettled

NUMBERS = [number + 0.5 for number in range(12)]


def remedies(read, content, message, **options):
    """Each option that the refusal spells out, as a user would paste it."""
    with pytest.raises(InputError, match=message) as refusal:
        read(content, **options)
    spelled = re.findall(r"`(\w+: [^`]+)`", str(refusal.value))
    return [yaml.safe_load(option) for option in spelled]


def proposed(read, content, **options):
    """The rows under the options that `raydata init` would write."""
    with pytest.raises(Unsettled) as refusal:
        read(content, **options)
    return read(content, **options, **pickle.loads(pickle.dumps(refusal.value)).text)


def as_column(values):
    return "n\tx\n" + "".join(f"{n}\t{value}\n" for n, value in enumerate(values))


TYPED_FORMATS = {
    "parquet": lambda values: as_parquet({"x": values}),
    "feather": lambda values: as_feather(pa.table({"x": values})),
    "json lines": lambda values: as_lines({"x": value} for value in values),
}

# Quotes


@pytest.mark.parametrize("task_bytes", [None, 700])
@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize("closing", ['12"', 'the 12" mix', "never"])
def test_stray_quotes_in_a_tsv_are_ordinary_characters(read, closing, before, task_bytes):
    heads = [*["a", "b"] * before, '"Open', "b", "a", "b", closing, '"Al" Y' if before else "b"]
    content = "".join(f"{head}\tisa\tthing\n" for head in heads)
    result = read(content, task_bytes=task_bytes)
    assert (result.column("column_0"), result.warnings) == (heads, "")


@pytest.mark.parametrize("closing", ['12"', 'the 12" mix'])
def test_quotes_that_would_join_rows_of_a_csv_are_asked_about(read, closing):
    titles = ["a", '"Open end', *"bcdef", closing, "g"]
    content = "title,y\n" + "".join(f"{title},1\n" for title in titles)
    literal, quoted = remedies(read, content, "line 3: a quote opens a field")
    assert read(content, **literal).column("title") == titles
    assert len(read(content, **quoted).rows) == 3
    assert proposed(read, content).column("title") == titles


def test_text_after_a_closing_quote_keeps_its_quotes(read):
    result = read('title,y\n"Weird Al" sings,1\n"a, b",0\n')
    assert result.column("title") == ['"Weird Al" sings', "a, b"]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("label", [1, "good"])
def test_quoted_lines_of_prose_are_one_field(read, delimiter, label):
    texts = ["Fine", "Well, yes\nand no", "One, two, three", 'A "b"\n\nc']
    content = io.StringIO()
    rows = [("text", "y"), *((text, label) for text in texts)]
    csv.writer(content, delimiter=delimiter).writerows(rows)
    assert read(content.getvalue(), header=True).column("text") == texts


# Titles and totals


def test_a_name_of_a_role_among_the_data_makes_no_titles(read):
    content = "arm\tpart\tbody\nleg\tpart\tbody\nhead\tnear\tneck\nhand\tpart\tarm\n"
    assert len(read(content, ids=("head", "tail")).rows) == 4


@pytest.mark.parametrize("first", ["ann,,", "ann,bo", "ann"])
def test_a_first_row_with_gaps_is_no_title(read, first):
    content = f"{first}\ncy,di,ed\ndi,cy,ed\ned,cy,di\n"
    skip, keep = remedies(read, content, "line 1: .* a title or a row")
    assert len(read(content, **skip).rows) == 3
    if first == "ann,,":
        assert len(read(content, **keep, header=False).rows) == 4


def test_a_second_row_of_names_above_dates_is_no_event(read):
    rows = "".join(f"u{day},i{day},2024-01-{day} 12:00\n" for day in range(10, 20))
    result = proposed(read, f"user,item,at\nWho,What,UTC\n{rows}", ids=("user", "item"))
    assert result.column("at") == [datetime(2024, 1, day, 12) for day in range(10, 20)]


def test_merged_cells_above_the_names_are_a_title(read):
    assert read("Who,,Values,\nuser,item,at,stars\na,b,1,2\n").rows[0]["stars"] == 2
    assert read("user,,at\na,b,1\nc,d,2\n").column("at") == [1, 2]


@pytest.mark.parametrize("title", ["|1x3 Cross validator", "Sales", "Sales of 2024,,"])
def test_prose_above_rows_without_a_header_is_a_title(read, title):
    assert len(read(f"{title}\n25,a,1\n38,b,0\n44,a,1\n").rows) == 3


@pytest.mark.parametrize("task_bytes", [None, 16])
@pytest.mark.parametrize(
    "last", ["Total;;7,5", "Grand Total;x;7,5", ";TOTAL:;7,5", "All;;7,5", ";;7,5"]
)
def test_a_last_row_of_sums_is_left_out(read, last, task_bytes):
    result = read(f"n;shop;sold\n1;a;1,5\n2;b;2\n3;c;4\n{last}\n\n", task_bytes=task_bytes)
    assert (result.column("n"), result.column("sold")) == ([1, 2, 3], [1.5, 2, 4])
    assert "1 row(s) of totals" in result.guesses


SALES = [{"units": number, "shop": "ab"[number % 2], "sold": number + 0.5} for number in range(12)]
SUMS = {"units": 66, "shop": "Total", "sold": 72.0}
SAVED_ROWS = {
    "csv": lambda rows: pd.DataFrame(rows).to_csv(index=False),
    "parquet": lambda rows: as_parquet(pa.Table.from_pylist(rows)),
    "parquet in groups": lambda rows: as_parquet(pa.Table.from_pylist(rows), row_group_size=5),
    "feather": lambda rows: as_feather(pa.Table.from_pylist(rows)),
    "json lines": as_lines,
}


@pytest.mark.parametrize("save", SAVED_ROWS.values(), ids=SAVED_ROWS)
def test_a_row_of_totals_is_left_out_in_any_format_and_at_either_end(read, save):
    note = {"units": None, "shop": "Source: the tills", "sold": None}
    for rows, kept in [
        ([*SALES, SUMS], SALES),
        ([SUMS, *SALES], SALES),
        ([*SALES, SUMS, note], [*SALES, note]),
        ([*SALES, SUMS | {"shop": None}], SALES),
    ]:
        result = read(save(rows), task_bytes=900)
        assert result.rows == kept
        assert "1 row(s) of totals" in result.guesses
        assert read(save(rows), totals=False).rows == rows


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_sums_in_every_column_are_totals_under_any_name(read, form):
    save = SAVED_ROWS[form]
    assert read(save([*SALES, SUMS | {"shop": "World"}])).rows == SALES
    numbers = [{"units": row["units"], "sold": row["sold"]} for row in [*SALES, SUMS]]
    assert read(save(numbers)).rows == numbers[:-1]
    one_sum = [*SALES, SUMS | {"shop": "c", "units": 3}]
    assert read(save(one_sum)).rows == one_sum


@pytest.mark.parametrize("save", SAVED_ROWS.values(), ids=SAVED_ROWS)
def test_a_total_that_is_no_sum_is_asked_about_only_in_the_last_row(read, save):
    firm = {"units": 1, "shop": "Total", "sold": 2.5}
    assert read(save([firm, *SALES])).rows == [firm, *SALES]
    result = proposed(read, save([*SALES, firm]))
    assert (result.rows, result.warnings) == (SALES, "")


def test_subtotals_are_refused(read):
    content = "shop,sold\na,1\na,2\na Total,3\nb,4\nb Total,4\nGrand Total,7\n"
    with pytest.raises(InputError, match=r"line 7, .* subtotals") as refusal:
        read(content)
    assert not isinstance(refusal.value, Unsettled)  # which `raydata init` would answer itself


def test_a_last_row_that_is_only_called_total_is_asked_about(read):
    content = "firm,sold\nShell,1\nBP,2\nEni,4\nTotal,9\n"
    drop, keep = remedies(read, content, "line 5, .*does not hold the sums")
    assert (len(read(content, **drop).rows), len(read(content, **keep).rows)) == (3, 4)
    assert len(read(content.replace("Total", "All")).rows) == 4
    assert len(read(content.replace("BP", "Total")).rows) == 4


# Missing values and classes


def test_na_among_codes_is_one_of_them(read):
    regions = ["EU", "NA", "APAC", ""]
    assert read(as_column(regions), labels=("x",)).column("x") == ["EU", "NA", "APAC", None]


@pytest.mark.parametrize("mark", ["NA", "null", "?"])
def test_a_class_that_could_be_a_missing_value_is_asked_about(read, mark):
    content = as_column(["YES", "NO", mark])
    keep, drop = remedies(read, content, "line 4, column 'x': .* a class", labels=("X",))
    assert read(content, labels=("x",), **keep).column("x") == ["YES", "NO", mark]
    assert read(content, labels=("x",), **drop).column("x") == ["YES", "NO", None]
    assert read(content).column("x") == ["YES", "NO", None]


# Numbers


@pytest.mark.parametrize("task_bytes", [None, 100])
@pytest.mark.parametrize("words", [["unknown"] * 3, ["#DIV/0!", "#REF!"], ["tbd"] * 30])
def test_numbers_with_some_words_are_asked_about(read, words, task_bytes):
    content = as_column([*NUMBERS, "NA", *words])
    missing, text = remedies(read, content, "line 15, column 'x'", task_bytes=task_bytes)
    expected = NUMBERS + [None] * (len(words) + 1)
    assert read(content, **missing).column("x") == proposed(read, content).column("x") == expected
    assert read(content, **text).column("x")[-1] == words[-1]


@pytest.mark.parametrize("words", [["3+"], ["<5", "12 kg"], [f"{n}kg" for n in range(9)]])
def test_numbers_with_other_quantities_are_asked_about(read, words):
    assert proposed(read, as_column([*range(12), *words])).column("x")[-1] == words[-1]


@pytest.mark.parametrize(
    "codes", [["A/5 21171", "PC 17599", "LINE"], ["85123A", "034545104X"], ["68fd1e6b", "a73ee510"]]
)
def test_codes_of_which_most_are_digits_stay_text(read, codes):
    values = [*map(str, range(100, 108)), *codes]
    for write in (as_column, *TYPED_FORMATS.values()):
        assert read(write(values)).column("x") == values


def test_a_row_of_units_is_asked_about(read):
    content = "name,mass,size\n,kg,cm\n" + "".join(f"a,{n},{n}\n" for n in range(4))
    options = remedies(read, content, "line 2, column 'mass': .*units")
    result = read(content, **options[0], **options[1], **options[2])
    assert result.column("mass") == proposed(read, content).column("size") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [["$5", "€6"], ["50%", "0.5"], [*range(1, 99), "50%"], [*(f"${n}" for n in range(20)), "€6"]],
)
def test_mixed_units_are_refused(read, values):
    (floats,) = remedies(read, as_column(values), "has another unit", task_bytes=200)
    assert read(as_column(values), **floats).column("x")[-1] in (6, 0.5, 50)


def test_one_unit_is_dropped_and_recorded(read):
    result = read("a;b;c\n5,5%;$7;13/01/2024\n0;8;01/02/2024\n")
    assert result.rows[1] == {"a": 0, "b": 8, "c": datetime(2024, 2, 1)}
    assert result.table.units == {"a": "%", "b": "$"}
    assert result.table.proven == {"decimal": ",", "day_first": True}


@pytest.mark.parametrize("write", TYPED_FORMATS.values(), ids=TYPED_FORMATS)
@pytest.mark.parametrize("word", ["unknown", " "])
def test_numbers_that_were_saved_as_text_are_asked_about(read, write, word):
    content = write([*map(str, NUMBERS), word])
    *numbers, text = remedies(read, content, "column 'x' has numbers as text")
    options = {key: value for option in numbers for key, value in option.items()}
    assert read(content, **options).column("x") == [*NUMBERS, None]
    assert proposed(read, content).column("x") == [*NUMBERS, None]
    assert read(content, **text).column("x")[-1] == word
    assert read(content, ids=("x",)).column("x")[-1] == word


@pytest.mark.parametrize("write", TYPED_FORMATS.values(), ids=TYPED_FORMATS)
def test_na_values_and_types_apply_to_every_format(read, write):
    marks = ["inf", "-Infinity", "-999", "gone"]
    result = read(write([1.5, math.inf, -math.inf, -999.0]), na_values=marks)
    assert (result.column("x"), result.warnings) == ([1.5, None, None, None], "")
    assert read(write([1, -999]), na_values=marks).column("x") == [1, None]
    assert read(write(["a", "gone", "NA"]), na_values=marks).column("x") == ["a", None, "NA"]
    assert read(write([[1.5, math.inf]]), na_values=marks).column("x") == [[1.5, None]]
    assert read(write([7, 8]), types={"x": "text"}).column("x") == ["7", "8"]
    assert read(write(["1 Feb 2024"]), types={"x": "date"}).column("x") == [datetime(2024, 2, 1)]
    with pytest.raises(InputError, match="numbers as text, such as"):
        read(write(list(map(str, NUMBERS))))
    with pytest.raises(InputError, match="not all values are integers"):
        read(write([1.5]), types={"x": "integer"})


def test_a_type_for_no_column_of_parquet_is_told(read):
    assert "`types` names 'z'" in read(as_parquet({"x": [1]}), types={"z": "text"}).warnings


def test_a_word_among_the_numbers_of_json_may_be_missing(read):
    assert read(as_lines([{"x": 1.5}, {"x": "gone"}]), na_values="gone").column("x") == [1.5, None]


# Columns


@pytest.mark.parametrize(
    "test", ["x\n3\n", "x,Y\n3,4\n", as_lines([{"x": 3}]), as_parquet({"x": [3]})], ids=range(4)
)
def test_a_column_that_the_test_file_lacks_is_refused(read, test):
    files = {"train": "x,y\n1,2\n", "test": test}
    with pytest.raises(InputError, match=r"test lacks the column 'y'.*drop_columns"):
        read(files)
    assert read(files, unused=("y",)).column("x") == [3, 1]


def test_a_column_may_be_added_to_a_table_but_not_renamed(read):
    assert "a lacks z" in read({"a": "x,y\n1,2\n", "b": "x,y,z\n1,2,3\n"}).warnings
    with pytest.raises(InputError, match=r"a has the column 'y', and .*b has 'why' instead"):
        read({"b": "x,why\n1,2\n"})
