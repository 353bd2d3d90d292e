import numpy as np
import pyarrow as pa
import pytest

from raydata import InputError
from raydata.formats.columns import TEXT
from raydata.formats.options import TextOptions
from raydata.records.vocabulary import Vocabulary, first_repeat, plain_ids, require_ids

LONG = 2**62 + 1


def array(values):
    return pa.array(values, TEXT if any(isinstance(value, str) for value in values) else None)


def vocabulary(entries, **options):
    return Vocabulary(entries if isinstance(entries, int) else array(entries), **options)


@pytest.mark.parametrize(
    ("match", "entries", "values", "numbers"),
    [
        ("id", ["2.0", "7.0"], [2, 7, 8], [0, 1, -1]),
        ("id", ["2.0", "7.0"], [7, None], [1, -1]),
        ("id", ["2.0", "7.0"], ["7", "2.00", "x", "07"], [1, 0, -1, -1]),
        ("id", [2, 100000], ["1e+05", "2.0", None], [1, 0, -1]),
        ("id", [2, 7], ["7.0", "x", "2", "9" * 30], [1, -1, 0, -1]),
        ("id", [2, 7], [7.0, 2.5, 2.0], [1, -1, 0]),
        ("id", ["007", "x", "7"], [7, 8], [2, -1]),
        ("id", ["x", str(LONG)], [LONG, LONG - 1], [1, -1]),
        ("id", ["2.0", "x", None, "3"], ["2", "3.0", "X", "1e+05"], [0, 3, -1, -1]),
        ("id", ["250.0", "250.1"], ["250", "250.0"], [-1, 0]),
        ("id", [None, "a"], ["a", None], [1, -1]),
        ("id", ["a"], [None], [-1]),
        ("id", ["a"], [], []),
        ("id", 3, [2, 3, -1, None], [2, -1, -1, -1]),
        ("id", 3, ["2.0", "x", "1"], [2, -1, 1]),
        ("exact", ["2.0", "7"], [2, 7], [-1, 1]),
        ("exact", [2, 7], ["2.0", "7"], [-1, 1]),
        ("category", ["007", "1.50", "x"], [7.0, 1.5, 3.0], [0, 1, -1]),
        ("category", ["FALSE", "TRUE"], [True, False], [1, 0]),
        ("category", ["007", "07"], [7], [-1]),
        ("category", ["7", "8"], ["7.0", "8"], [-1, 1]),
        ("label", ["Cat", "dog", "DOG"], [" cat", "Dog", "DOG"], [0, -1, 2]),
    ],
)
def test_a_value_finds_its_entry(match, entries, values, numbers):
    assert vocabulary(entries, match=match).numbers(array(values)).tolist() == numbers


@pytest.mark.parametrize("match", ["id", "category", "label", "exact"])
@pytest.mark.parametrize("entries", [["2.0", "2", "2.00"], ["007", "7", "a", "A", "7.0"]])
def test_two_entries_never_merge(match, entries):
    known = vocabulary(entries, match=match)
    assert known.numbers(known.entries).tolist() == list(range(len(entries)))
    assert known.numbers(pa.array([int(entries[1])])).tolist() == [1]


def test_text_is_folded_for_entries_that_are():
    assert Vocabulary(["a", "b"], folded=True).numbers(array([" B"])).tolist() == [1]


@pytest.mark.parametrize(
    ("parts", "entries"),
    [
        ([[7, 2], ["2.0"]], [2, 7]),
        ([["10.0", "2.0"]], [2, 10]),
        ([["2.0", "x", "X"], [2, 100000], ["1e+05"]], ["100000", "2", "X", "x"]),
        ([["250", "250.0", "250.1"]], ["250", "250.0", "250.1"]),
    ],
)
def test_fitting_sorts_and_merges_the_spellings_of_a_number(parts, entries):
    fitted = Vocabulary.fit(map(array, parts))
    assert fitted.entries.to_pylist() == entries
    assert all((fitted.numbers(array(part)) >= 0).all() for part in parts)


def test_an_id_is_written_plainly_whatever_stands_beside_it():
    ids = array(["2.0", "a.b", None, "007", "2.5", "1e+05", "2"])
    assert plain_ids(ids).to_pylist() == ["2", "a.b", None, "007", "2.5", "100000", "2"]
    assert first_repeat(array(["2.0", "x", "2"])) == "2"


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        *((["ann", word], "is no id") for word in ("NULL", "None", "nan", "NA", "\\N", "#REF!")),
        (["1", "2", "unknown"], "'unknown' is not a number"),
        *(
            (["7", rounded], "lost their last digits")
            for rounded in ("1.23457E+15", "1,2E+11", "1.23457e+06", "1.2345678901234568e+18")
        ),
        ([7, 1234567890123450000], "lost their last digits"),
        (["4111111111111110", "5500005555555550", "4012888888881880"], "lost their last digits"),
    ],
)
def test_what_is_no_id_is_refused_until_its_column_is_declared(ids, message):
    with pytest.raises(InputError, match=rf"at \S+: .*{message}.*types: {{User Id: text}}"):
        require_ids(array(ids), "User Id", TextOptions(), "at {}".format)
    require_ids(array(ids), "User Id", TextOptions(types={"user_id": "text"}), str)


@pytest.mark.parametrize(
    "ids",
    [
        ["DE", "NA"],
        ["71053", "84406", "22752", "21730", "85123A", "POST"],
        ["1e+05", "2.000000000000000000e+00", "007"],
        [1234567890123450000, 1234567890123456789],
        [1700000000123000000, 1700000000456000000],
        [4111111111111110],
        [],
    ],
)
def test_ordinary_ids_pass(ids):
    require_ids(array(ids) if ids else pa.array([], pa.int64()), "id", TextOptions(), str)


def test_a_number_that_stands_for_nothing_gives_a_null():
    values = vocabulary([None, "a"]).values(np.array([1, 0, -1, 2]))
    assert values.to_pylist() == ["a", None, None, None]


@pytest.mark.parametrize(
    ("before", "later", "entries"),
    [
        ([5, None, 9], [1, 9], [5, None, 9, 1]),
        (["2.0", "7.0"], [2, 3], ["2.0", "7.0", "3"]),
        ([2], ["2.0", "x"], ["2", "x"]),
        (["2", "2.0", "x"], ["2", "x", "y"], ["2", "2.0", "x", "y"]),
        ([2], ["2.0", "2.5"], ["2", "2.5", "2.0"]),
    ],
)
def test_extending_moves_no_number_and_finds_every_new_id(before, later, entries):
    extended = vocabulary(before).extend(vocabulary(later))
    assert extended.entries.to_pylist() == entries
    known = [number for number, entry in enumerate(before) if entry is not None]
    assert extended.numbers(array(before).drop_null()).tolist() == known
    assert (extended.numbers(array(later)) >= 0).all()


def test_a_range_that_grows_stays_a_range():
    assert Vocabulary(3).extend(Vocabulary(5)).is_range
