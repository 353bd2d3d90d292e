"""Rows that are gathered by address equal those that Arrow takes, and never come from outside."""

import numpy as np
import pyarrow as pa
import pytest

import raydata
from raydata.core.loader.tensors import Recycler
from raydata.core.store import gather, mapped
from raydata.core.store.chunks import ChunkReader, ChunkWriter, join_splits
from raydata.core.store.shards import Shards


def random_table(rng, rows):
    """With some of the columns, in one of their types, and with or without nulls."""
    nulls = rng.choice([0, 0.3])

    def column(value, kind):
        return pa.array([None if rng.random() < nulls else value() for _ in range(rows)], kind)

    def number():
        return int(rng.integers(100))

    def lists(value):
        return lambda: [None if rng.random() < nulls else value() for _ in range(rng.integers(4))]

    def text():
        return "é" * rng.integers(5)

    columns = {
        "number": column(number, rng.choice([pa.int16(), pa.int64(), pa.float32()])),
        "flag": column(lambda: number() < 50, pa.bool_()),
        "text": column(text, pa.large_string()),
        "time": column(number, pa.timestamp("us")),
        "numbers": column(lists(number), pa.large_list(rng.choice([pa.int32(), pa.float64()]))),
        "texts": column(lists(text), pa.large_list(pa.large_string())),
        "nothing": column(lists(lambda: None), pa.large_list(pa.null())),
    }
    return pa.table(columns).drop_columns(rng.choice(list(columns), rng.integers(3), False))


def stored(folder, tables, chunk_rows):
    shards = Shards(str(folder))
    parts = []
    for table in tables:
        writer = ChunkWriter(shards, chunk_rows)
        writer.add(table)
        parts.append({"train": writer.finish()})
    return shards, join_splits(parts)["train"]


@pytest.mark.parametrize("seed", range(8))
def test_gathered_rows_equal_arrows_whatever_the_chunks_hold(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(mapped, "_MAPPED_CHUNKS", [3, 384][seed % 2])
    rng = np.random.default_rng(seed)
    tables = [random_table(rng, rng.integers(1, 40)) for _ in range(1 + seed // 2)]
    reader = ChunkReader(*stored(tmp_path, tables, 11))
    whole = pa.concat_tables(reader.tables())
    starts = np.cumsum(reader.rows) - reader.rows
    for count in (1, 5, 200, 0, 3):
        chunks = rng.integers(len(starts), size=count)
        rows = rng.integers(reader.rows[chunks])
        taken = reader.take(chunks, rows)
        taken.validate(full=True)
        assert taken.equals(whole.take(starts[chunks] + rows))
        last = pa.schema([reader.schema.field(-1)])
        assert reader.take(chunks, rows, last).equals(taken.select(last.names))


def test_a_chunk_with_fewer_rows_than_the_manifest_says_is_an_error(tmp_path):
    shards, written = stored(tmp_path, [pa.table({"x": range(5)})], 5)
    written["chunks"][0]["rows"] = 10**6
    with pytest.raises(raydata.StoreError, match="Run the ingest again"):
        ChunkReader(shards, written).take(np.array([0]), np.array([999_999]))


@pytest.mark.parametrize("row", [-1, 4, 2**40, 2**61])
def test_no_kernel_reads_outside_its_buffer(row):
    values = np.arange(4)
    buffers = np.array([[values.ctypes.data, values.nbytes], [0, 0]])
    out = np.zeros(8, np.uint8)

    def copies(slot, row):
        return gather.copy_runs(buffers, np.array([slot]), np.array([row]), np.array([1]), 8, out)

    def unpacks(slot, row):
        nothing = np.zeros((0, 2), np.int64), np.zeros((1, 0), np.float32), np.zeros((1, 0), int)
        places = np.array([slot]), np.array([row])
        return gather.unpack_records(buffers, *places, 8, *nothing, out[None])

    for reads in (copies, unpacks):
        out[:] = 0
        assert not reads(0, row) and not reads(1, 0)
        assert reads(0, 3) and out.view(np.int64) == 3


def test_memory_is_used_again_only_when_no_tensor_holds_it():
    import torch

    recycler = Recycler()
    first = recycler.empty((1000, 100), np.int64)
    address = first.ctypes.data
    held = torch.from_numpy(first[5:7])[1]
    del first
    second = recycler.empty((1000, 100), np.int64)
    assert second.ctypes.data != address
    del held
    assert recycler.empty((999, 200), np.float32).ctypes.data == address
