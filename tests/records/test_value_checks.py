import numpy as np
import pyarrow as pa
import pytest

from raydata.formats.columns import TEXT
from raydata.records.value_checks import float32_centre, usual_spellings
from raydata.records.vocabulary import Vocabulary

WORDS = [
    ("Paris", " paris "),
    ("No", "NO"),
    ("Caf\u00e9", "cafe\u0301"),
    ("Type2", "type2"),
    ("Class_1", "class_1"),
    ("Zone 3", "ZONE 3"),
    ("PhD", "phd"),
    ("M", "M "),
]
DIFFERENT = [("m", "M"), ("a1B", "A1b"), ("A1", "a1"), ("xYzW7", "XyZw7"), ("ab-12", "AB-12")]


@pytest.mark.parametrize(("usual", "other"), WORDS)
def test_words_that_differ_only_in_case_or_padding_are_one(usual, other):
    assert usual_spellings({other: 1, usual: 2}) == {usual: usual, other: usual}
    assert Vocabulary(["x", usual], match="word").numbers(pa.array([other], TEXT)) == [1]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_single_letters_and_codes_keep_their_case(first, second):
    assert usual_spellings({first: 2, second: 1}) == {first: first, second: second}
    assert Vocabulary([first], match="word").numbers(pa.array([second], TEXT)) == [-1]


def test_a_word_finds_neither_of_two_entries_that_were_kept_apart():
    vocabulary = Vocabulary(["Polish", "polish", "1.50"], match="word")
    assert vocabulary.numbers(pa.array(["polish", "POLISH", None], TEXT)).tolist() == [1, -1, -1]
    assert vocabulary.numbers(pa.array([1.5])) == [2]


def test_only_a_column_that_float32_would_blur_is_centred():
    columns = np.stack([1.7e9 + np.arange(100), np.arange(100) * 1e9, np.full(100, 1e12)], axis=1)
    centre = float32_centre(columns.mean(0), columns.std(0))
    assert centre[1:].tolist() == [0, 0]
    assert np.array_equal((columns - centre).astype(np.float32)[:, 0] + centre[0], columns[:, 0])


def test_a_centre_is_as_exact_as_float64():
    times = 1.7e15 + 123_456_789 + np.arange(100)
    centred = (times - float32_centre(times.mean(), times.std())).astype(np.float32)
    assert np.diff(centred).tolist() == [1] * 99
