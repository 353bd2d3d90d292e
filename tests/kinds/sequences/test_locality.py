"""The shuffle of a large row store mixes well, and a rank reads mostly its own chunks."""

import numpy as np
import pytest
import torch
from helpers import epoch, ingest
from hypothesis import given
from hypothesis import strategies as st

from raydata.core.io import storage
from raydata.core.order.positions import EpochSpec, LaneShuffle

USERS = 64_000


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    (folder / "h").write_text("".join(f"{user} 1 2\n" for user in range(USERS)))
    options = {"min_sequence_length": 1, "sequence_length": 2, "keep_user_id": True}
    config = {"kind": "sequences", "data_folder": folder / "h", "user_id_field": "user"}
    return ingest(config | options | {"chunk_rows": 64}, folder / "store")


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=60), st.integers(1, 150), st.integers(0, 9)
)
def test_any_chunks_and_batch_size_give_each_row_once(sizes, batch, epoch):
    spec = EpochSpec(split="train", seed=1, global_batch_size=batch, shuffle=True, drop_last=False)
    chunks, rows = LaneShuffle(np.array(sizes), spec).locate(epoch, np.arange(sum(sizes)))
    expected = [(chunk, row) for chunk, size in enumerate(sizes) for row in range(size)]
    assert sorted(zip(chunks.tolist(), rows.tolist(), strict=True)) == expected


def test_users_sorted_by_id_come_out_well_mixed(data):
    users = torch.stack([inputs.user_id_list for inputs, _ in epoch(data, 256)]).numpy()
    assert abs(np.corrcoef(users.ravel(), np.arange(USERS))[0, 1]) < 0.05
    # A full shuffle gives 1 for the first figure, and 226 chunks for the second.
    assert users.std(axis=1).mean() / np.arange(USERS).std() > 0.98
    assert np.mean([len(set(batch // 64)) for batch in users]) > 150


def test_an_epoch_at_eight_ranks_reads_at_most_twice_the_store(data, monkeypatch):
    chunks = data.content["splits"]["train"]["chunks"]
    read = []
    map_file = storage.map_file

    def recording(uri):
        buffer = map_file(uri)
        read.append(buffer)
        return buffer

    monkeypatch.setattr(storage, "map_file", recording)
    for rank in range(8):
        epoch(data, 256, rank=rank, world_size=8)
    assert len(chunks) >= 1000
    ratio = sum(map(len, read)) / sum(chunk["file"]["bytes"] for chunk in chunks)
    print(f"read {ratio:.2f} times the store, with read-ahead into the next epoch")
    assert 1 <= ratio <= 2
