"""A flipped bit never changes a batch, and an ingest mends it."""

import os
import random
import shutil
from pathlib import Path

import pytest
from footage import write_video
from helpers import epoch, ingest, plain
from robots import write_hdf5

import raydata
from raydata.core.findings import Progress
from raydata.core.io import node_cache, storage
from raydata.core.store.ingestion import Ingestion


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDATA_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(40)))
    return {"kind": "table", "path": tmp_path / "rows.csv", "target": "y", "chunk_rows": 16}


def flip(path, rng):
    """In place, and with the time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at := rng.randrange(before.st_size))
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << rng.randrange(8)]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def batches(uri):
    return plain(epoch(raydata.open(uri), 4, shuffle=False))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "video"])
def test_a_flipped_bit_anywhere_is_harmless_or_told_and_an_ingest_mends_it(kind, table, tmp_path):
    config = table
    out = tmp_path / "store"
    rng = random.Random(0)
    told = 0
    if kind == "video":
        video = write_video(tmp_path / "a.mp4")
        config = {"kind": "video", "index_paths": video, "size": [8, 8], "cache": "raw"}
    ingest(config, out)
    right = batches(out)
    for place in ["shards/*"] * 9 + ["receipts/*/*", "manifest.json", ".raydata"] * 3:
        flip(rng.choice(sorted(out.glob(place))), rng)
        try:
            assert batches(out) == right
        except raydata.StoreError as error:
            assert "ingest again" in str(error)
            told += 1
        ingest(config, out, prune=True)
        assert raydata.verify(out) == []
        assert batches(out) == right
    assert told >= 3


def test_an_ingest_mends_shards_that_nobody_has_read_and_a_lost_marker(table, tmp_path):
    out = tmp_path / "store"
    ingest(table, out)
    right = batches(out)
    for shard in sorted(out.glob("shards/*")):
        flip(shard, random.Random(1))
    (out / ".raydata").unlink()
    ingest(table, out)
    assert (raydata.verify(out), batches(out)) == ([], right)


def test_a_node_hashes_a_shard_once_and_again_when_its_stamp_lapses(table, tmp_path, monkeypatch):
    copy = shutil.copytree(ingest(table, tmp_path / "store").uri, tmp_path / "copy")
    hashed = []
    matches = node_cache.matches
    monkeypatch.setattr(node_cache, "matches", lambda *a: hashed.append(a[0]) or matches(*a))
    batches(tmp_path / "store")
    assert hashed == []
    batches(copy), batches(copy)
    assert (once := len(hashed)) == len(set(hashed)) >= 3
    monkeypatch.setattr(node_cache, "_weeks", lambda: ["later", "late"])
    batches(copy), batches(copy)
    assert len(hashed) == 2 * once
    assert os.listdir(tmp_path / "cache/stamps") == ["later"]


def test_a_bad_copy_is_fetched_again_and_a_bad_remote_shard_is_mended(table, tmp_path):
    data = ingest(table, out := f"memory://bucket/{tmp_path.name}")
    right = batches(out)
    chunks = data.content["encoded"]["train"]["chunks"]
    copies = [tmp_path / "cache/shards" / chunk["file"]["shard"] for chunk in chunks]
    for copy in copies:
        flip(copy, random.Random(2))
    assert batches(out) == right
    remote = storage.join(out, "shards", copies[0].name)
    flip(copies[0], random.Random(3))
    storage.write_bytes(remote, copies[0].read_bytes())
    with pytest.raises(raydata.StoreError, match=r"checksum\. Run the ingest again"):
        batches(out)
    ingest(table, out)
    assert (raydata.verify(out), batches(out)) == ([], right)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["frames", "rgb"], ids=["pictures", "clip cache"])
# The decoder's process could not see a bucket in memory, and fsspec's `local` is remote to raydata.
@pytest.mark.parametrize("place", ["", "local://"], ids=["local", "remote"])
def test_a_bad_shard_of_frames_is_an_error_that_an_ingest_mends_and_replaces_no_sample(
    tmp_path, monkeypatch, place, suffix
):
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", "0")
    config = {"kind": "episodes", "path": write_hdf5(tmp_path / "lift.hdf5"), "size": [8, 8]}
    config["cache"] = "raw" if suffix == "rgb" else "none"
    out = f"{place}{tmp_path}/store"
    data = ingest(config, out)
    right = plain(epoch(data, 2))
    shards = tmp_path.glob(f"store/shards/*.{suffix}")
    shard = max(shards, key=lambda path: path.stat().st_size)  # that episode is in train
    for fault in (lambda: flip(shard, random.Random(0)), shard.unlink):
        fault()
        with pytest.raises(raydata.StoreError, match=rf"{shard.name} .*Run the ingest again"):
            epoch(data, 2)
        assert plain(epoch(ingest(config, out), 2)) == right


def test_a_source_that_is_rewritten_during_an_ingest_stops_it(table, tmp_path, monkeypatch):
    source = Path(table["path"])
    run_map = Ingestion.map
    right = batches(ingest(table, tmp_path / "right").uri)
    original = shutil.copy2(source, tmp_path / "original")

    def rewrite_and_map(*args, **options):
        source.write_text(source.read_text().replace("\n1", "\n7"))
        return run_map(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Ingestion, "map", rewrite_and_map)
        with pytest.raises(raydata.RunError, match=r"changed while the ingest ran.*rows\.csv"):
            ingest(table, tmp_path / "store")
    assert not (tmp_path / "store/manifest.json").exists()
    shutil.copy2(original, source)
    assert batches(ingest(table, tmp_path / "store").uri) == right


def test_a_remembered_step_warns_again_when_it_is_reused(tmp_path):
    first, second = (Ingestion(str(tmp_path), 0, Progress(False)) for _ in range(2))
    first.warn("unused")

    def compute():
        first.warn("unused")
        first.show_guess("commas")
        return [1]

    assert first.remember("step", "key", compute, version=1) == [1]
    assert second.remember("step", "key", pytest.fail, version=1) == [1]
    for run in (first, second):
        assert (run.warnings, run.guesses) == (["unused"], ["commas"])
