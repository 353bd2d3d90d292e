import json

import numpy as np
import pyarrow as pa
import pytest

from raydata.core.io import storage
from raydata.core.store import shuffle
from raydata.core.store.shards import Shards


@pytest.mark.parametrize("seed", range(6))
def test_each_bin_gets_its_rows_in_the_order_written(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shuffle, "_FILE_BYTES", 5000)
    monkeypatch.setattr(shuffle, "_BATCH_BYTES", 300)
    rng = np.random.default_rng(seed)
    shards = Shards(str(tmp_path))
    writer = shuffle.SpillWriter(shards, 16)
    rows = []
    for count in rng.choice([0, 1, 7, 300], 8):
        bins = rng.choice([0, 3, 4, 15], count)
        added = [
            {"bin": number, "text": "x" * rng.integers(9) or None, "list": [len(rows), at]}
            for at, number in enumerate(bins.tolist())
        ]
        writer.add(pa.Table.from_pylist(added), bins)
        rows += added
    spills = json.loads(json.dumps(writer.finish()))
    gathered = [shuffle.gather(shards, spans).to_pylist() for spans in shuffle.spans_by_bin(spills)]
    numbers = sorted({row["bin"] for row in rows})
    assert gathered == [[row for row in rows if row["bin"] == number] for number in numbers]


def test_runs_cover_the_bins_and_fetch_little_besides_their_own_rows(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    shards = Shards(str(tmp_path))
    written = [np.sort(rng.integers(1024, size=count)) for count in (600_000, 0, 3, 400_000)]
    spills = [
        shuffle.spill(shards, pa.table({"keys": keys}), np.searchsorted(keys, np.arange(1025)))
        for keys in written
    ]
    fetched = []
    read_at = storage.Reader.read_at

    def counted(self, offset, count):
        fetched.append(count)
        return read_at(self, offset, count)

    monkeypatch.setattr(storage.Reader, "read_at", counted)
    runs = shuffle.runs_of_bins(spills, 260_000, 0, 1024)
    everything = np.concatenate(written)
    assert [run.first for run in runs] + [1024] == [0] + [run.stop for run in runs]
    for run in runs:
        expected = everything[(everything >= run.first) & (everything < run.stop)]
        assert 0 < len(expected) < 260_000
        np.testing.assert_array_equal(shuffle.gather_arrays(shards, run.spans)["keys"], expected)
    assert sum(fetched) < 1.15 * everything.nbytes
