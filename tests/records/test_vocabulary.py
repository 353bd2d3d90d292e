import numpy as np
import pyarrow as pa
import pytest

from raydata.formats.columns import TEXT
from raydata.records.vocabulary import Vocabulary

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


def test_fitting_sorts_and_merges_the_spellings_of_a_number():
    assert Vocabulary.fit([array([7, 2]), array(["2.0"])]).entries.to_pylist() == [2, 7]
    assert Vocabulary.fit([array(["7.0", "2.0"])]).entries.to_pylist() == ["2.0", "7.0"]


def test_a_number_that_stands_for_nothing_gives_a_null():
    values = vocabulary([None, "a"]).values(np.array([1, 0, -1, 2]))
    assert values.to_pylist() == ["a", None, None, None]


@pytest.mark.parametrize(
    ("before", "later", "entries"),
    [
        ([5, None, 9], [1, 9], [5, None, 9, 1]),
        (["2.0", "7.0"], [2, 3], ["2.0", "7.0", "3"]),
        ([2], ["2.0", "x"], ["2", "x", "2.0"]),
    ],
)
def test_extending_moves_no_number_and_finds_every_new_id(before, later, entries):
    extended = vocabulary(before).extend(vocabulary(later))
    assert extended.entries.to_pylist() == entries
    assert extended.moved_since(vocabulary(before)) == 0
    assert (extended.numbers(array(later)) >= 0).all()


def test_a_range_that_grows_stays_a_range():
    assert Vocabulary(3).extend(Vocabulary(5)).is_range


def test_numbers_that_moved_are_counted():
    warnings = []
    before = vocabulary([None, "b", "c", "d"])
    vocabulary([None, "b", "a", "c"]).warn_of_moves(before, "the items", warnings.append)
    assert warnings[0].startswith("2 of the 3 numbers of the items no longer mean")
