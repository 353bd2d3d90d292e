"""The columns that predictions take over from their input."""

import pyarrow as pa
import pytest

from raydata.formats.columns import TEXT
from raydata.sweeps.registry.predicting import PassedThrough
from raydata.tasks.requests import mark_untyped


@pytest.mark.parametrize(
    ("blocks", "wanted"),
    [
        ([["1", ""], [None], [str(2**62)]], [1, None, None, 2**62]),
        ([["1"], ["2.50", "1e-05"]], [1.0, 2.5, 1e-5]),
        ([["1"], ["007"]], ["1", "007"]),
        ([["1.5"], ["x", ""]], ["1.5", "x", ""]),
        ([["1.5"], [str(2**62 + 1)]], ["1.5", str(2**62 + 1)]),
        ([[str(2**70)]], [str(2**70)]),
    ],
)
def test_a_passed_column_is_of_numbers_only_if_all_of_it_is(blocks, wanted):
    tables = [mark_untyped(pa.table({"c": pa.array(block, TEXT)}), ["c"]) for block in blocks]
    passed = PassedThrough()
    for table in tables:
        passed.note(table)
    values = pa.concat_tables(map(passed.typed, tables))["c"].to_pylist()
    assert list(map(repr, values)) == list(map(repr, wanted))
