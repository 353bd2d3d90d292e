"""A remote store that does not fit in the node cache is read by range, and still checked."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from footage import write_video
from helpers import epoch, ingest, plain

import raydata
from raydata.core.io import node_cache, storage
from raydata.core.order.positions import BatchSlice, EpochSpec

EPISODES_IN_A_SHARD = 64


class Bucket:
    """A bucket in memory, which notes the reads of its shards."""

    def __init__(self, uri):
        self.uri = uri
        #: Of each read: the shard's name, the bytes that were read, and all of its bytes.
        self.reads = []

    def upload(self, store, without=()):
        for path in filter(Path.is_file, store.rglob("*")):
            if path.parent.name not in without:
                uri = storage.join(self.uri, str(path.relative_to(store)))
                storage.write_bytes(uri, path.read_bytes())

    def large_shards(self):
        files = storage.list_files(storage.join(self.uri, "shards"))
        return [file for file in files if file.size > 100_000]

    def fetched_whole(self):
        return sorted(name for name, count, size in self.reads if count == size > 100_000)

    def bytes_read(self):
        return sum(count for _, count, size in self.reads if size > 100_000)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDATA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", "0")
    bucket = Bucket(f"memory://bucket{tmp_path}")
    read_at = storage.Reader.read_at

    def noting(reader, offset, count):
        data = read_at(reader, offset, count)
        if reader.uri.startswith(f"{bucket.uri}/shards/"):
            bucket.reads.append((storage.name(reader.uri), len(data), reader.size))
        return data

    monkeypatch.setattr(storage.Reader, "read_at", noting)
    yield bucket
    storage.delete_folder(bucket.uri)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """The config and the local store of three shards of steps, each of about 1 MB."""
    folder = tmp_path_factory.mktemp("robot")
    rng = np.random.default_rng(0)
    with h5py.File(folder / "robot.hdf5", "w") as file:
        for demo in range(3 * EPISODES_IN_A_SHARD):
            steps = 60 + demo % 7
            file[f"data/demo_{demo}/actions"] = rng.random((steps, 7), np.float32)
            file[f"data/demo_{demo}/obs/state"] = rng.random((steps, 4, 7))
            file[f"data/demo_{demo}/dones"] = rng.random(steps) < 0.5
    config = {"kind": "episodes", "path": folder / "robot.hdf5"}
    config["offsets"] = {"actions": [-30, 0, 1, 2, 30]}
    ingest(config, folder / "store")
    return config, folder / "store"


def first_batch(uri, size=12, seed=0):
    """Without a loader, which would read ahead."""
    spec = EpochSpec(split="train", seed=seed, global_batch_size=size, shuffle=True, drop_last=True)
    return plain(next(raydata.open(uri).source(spec).batches([BatchSlice(0, 0, 0, size)])))


def test_steps_are_read_by_range_when_the_node_cache_has_no_room(robot, bucket):
    _, store = robot
    bucket.upload(store)
    assert first_batch(bucket.uri) == first_batch(store)
    assert bucket.fetched_whole() == []
    assert 0 < bucket.bytes_read() < 12 * 25_000


@pytest.mark.parametrize("read_only", [False, True], ids=["writable", "read-only"])
def test_a_store_without_checksums_of_blocks_is_fetched_whole_only_once(
    robot, bucket, monkeypatch, tmp_path, read_only
):
    def refuse_bucket(uri, *pieces):
        if uri.startswith(bucket.uri):
            raise raydata.StorageError("read-only")
        write_bytes(uri, *pieces)

    _, store = robot
    bucket.upload(store, without=["checksums"])
    write_bytes = storage.write_bytes
    if read_only:
        monkeypatch.setattr(storage, "write_bytes", refuse_bucket)
    for _ in range(2):
        assert first_batch(bucket.uri, 64) == first_batch(store, 64)
        if not read_only:  # as on another node
            shutil.rmtree(tmp_path / "cache")
    assert bucket.fetched_whole() == [storage.name(file.uri) for file in bucket.large_shards()]


def test_shards_take_the_room_that_is_spare_and_never_evict_each_other(robot, bucket, monkeypatch):
    _, store = robot
    bucket.upload(store)
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", str(int(2.5 * bucket.large_shards()[0].size)))
    for seed in range(3):
        assert first_batch(bucket.uri, 64, seed=seed) == first_batch(store, 64, seed=seed)
    assert len(bucket.fetched_whole()) == 2
    monkeypatch.setattr(node_cache, "_IDLE_SECONDS", 0)
    first_batch(bucket.uri, 64)
    assert len(set(bucket.fetched_whole())) == 3


@pytest.mark.parametrize("fault", ["changed", "cut short", "missing"])
def test_damage_within_a_range_is_an_error_that_an_ingest_mends(robot, bucket, fault):
    config, store = robot
    bucket.upload(store)
    uri = bucket.large_shards()[0].uri
    data = bytearray(storage.read_bytes(uri))
    data[8192::500] = bytes(byte ^ 1 for byte in data[8192::500])
    if fault == "missing":
        storage.delete(uri)
    else:
        storage.write_bytes(uri, data if fault == "changed" else data[:8192])
    with pytest.raises(raydata.StoreError, match="Run the ingest again to restore it"):
        first_batch(bucket.uri, 64)
    ingest(config, bucket.uri)
    assert first_batch(bucket.uri, 64) == first_batch(store, 64)


def test_damaged_checksums_of_blocks_are_made_again(robot, bucket):
    _, store = robot
    bucket.upload(store)
    files = storage.list_files(storage.join(bucket.uri, "checksums"))
    for file, size in zip(files, [files[0].size, 3, 0], strict=True):
        storage.write_bytes(file.uri, bytes(size))
    assert first_batch(bucket.uri, 64) == first_batch(store, 64)
    for file in files:
        local = store / "checksums" / storage.name(file.uri)
        assert storage.read_bytes(file.uri) == local.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["raw", "compact"])
def test_a_clip_fetches_its_own_frames_from_a_clip_cache(bucket, tmp_path, cache):
    config = {"kind": "video", "index_paths": write_video(tmp_path / "a.mp4", 200), "cache": cache}
    config |= {"size": [128, 192], "clip_len": 3, "frame_skip": 4}
    local = ingest(config, tmp_path / "store")
    bucket.upload(tmp_path / "store")
    assert plain(epoch(raydata.open(bucket.uri), 1)) == plain(epoch(local, 1))
    (piece,) = bucket.large_shards()
    assert 0 < bucket.bytes_read() < piece.size / 2


def test_an_ingest_never_reuses_damaged_events_from_a_remote_store(bucket, tmp_path):
    def add_day(day):
        items = 1000 + np.random.default_rng(day).integers(50, size=9000)
        events = pd.DataFrame({"user": np.arange(9000) % 90, "item": items})
        events.assign(at=np.arange(9000) + 9000 * day).to_parquet(tmp_path / f"{day}.parquet")

    config = {"kind": "sequences", "data_folder": tmp_path / "*.parquet", "user_id_field": "user"}
    config["events"] = {"item_field": "item", "time_field": "at"}
    add_day(0)
    ingest(config, bucket.uri)
    (spill,) = (file.uri for file in bucket.large_shards() if file.uri.endswith(".spill"))
    data = storage.read_bytes(spill)
    damaged = data.replace(np.int32(1007).tobytes(), np.int32(1008).tobytes())
    assert damaged != data
    storage.write_bytes(spill, damaged)
    add_day(1)
    right = ingest(config, tmp_path / "local").manifest["content_id"]
    assert ingest(config, bucket.uri).manifest["content_id"] == right
