"""Numbers pass between NumPy and Arrow as pyarrow passes them, but without pandas."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from raydata.core.arrays import arrow_view, numpy_view
from raydata.core.store.shards import Shards

NUMBERS = np.arange(-3, 9)
WITHOUT_PANDAS = """
import sys
import numpy as np
from raydata.core.store.shards import Shards
from raydata.records.vocabulary import Vocabulary, as_ids, distinct_ids

shards = Shards(sys.argv[1])
ids = shards.arrays(shards.put_arrays(ids=np.array([2, 0, 2], np.int32)))["ids"]
print(Vocabulary(3).numbers(distinct_ids([as_ids(ids)])), "pandas" in sys.modules)
"""


@pytest.mark.parametrize(
    "array",
    [
        *(NUMBERS.astype(dtype) for dtype in ("i1", "u2", "i4", "u8", "f2", "f8", "?", "M8[s]")),
        NUMBERS[::-2],
        NUMBERS[:0],
        np.array([np.nan, 1.5]),
        np.ma.masked_less(NUMBERS, 0),
    ],
)
def test_views_have_the_values_and_types_that_pyarrow_gives(array):
    column = arrow_view(array)
    assert column.type == pa.array(array).type
    assert column.null_count == pa.array(array).null_count
    for start in (0, 1):
        expected = pa.array(array)[start:].to_numpy(zero_copy_only=False)
        np.testing.assert_array_equal(numpy_view(column[start:]), expected, strict=True)


def test_a_stored_table_has_the_bytes_that_pyarrow_writes(tmp_path):
    table = pa.table({"number": NUMBERS, "text": list(map(str, NUMBERS))}).slice(3)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    shards = Shards(str(tmp_path))
    assert shards.put_table(table) == shards.put_bytes(sink.getvalue(), "arrow")
    assert shards.table(shards.put_table(table)) == table


def test_storing_and_numbering_integers_does_not_import_pandas(tmp_path):
    command = [sys.executable, "-c", WITHOUT_PANDAS, str(tmp_path)]
    assert subprocess.check_output(command, text=True).strip() == "[0 2] False"
