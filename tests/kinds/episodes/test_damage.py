"""A damaged dataset gives a store or a refusal, and never a crash, a hang or a bare exception."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from helpers import epoch, ingest
from mutations import flipped, reasons_told, with_odd_value
from robots import FRONT, WRIST, write_hdf5, write_lerobot, write_rlds, write_zarr

import raydata
from raydata.kinds.episodes.readers import hdf5

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def config_of(path, **options):
    return {"kind": "episodes", "path": path, "max_bad_fraction": 0.5, **options}


def told(path, tmp_path):
    (reason,) = reasons_told(config_of(path), tmp_path / "store")
    return reason


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def zipped_zarr(root):
    root.mkdir()
    return Path(shutil.make_archive(root / "a.zarr", "zip", write_zarr(root.with_name("plain"))))


DATASETS = {
    "zarr 2": lambda root: config_of(write_zarr(root)),
    "zarr 3": lambda root: config_of(write_zarr(root, 3)),
    "zarr.zip": lambda root: config_of(zipped_zarr(root)),
    "RLDS": lambda root: config_of(write_rlds(root)),
    "LeRobot 2": lambda root: config_of(write_lerobot(root, "v2.1"), drop_keys=WRIST),
    "LeRobot 3": lambda root: config_of(write_lerobot(root, "v3.0"), drop_keys=WRIST),
}
ROUNDS = int(os.environ.get("RAYDATA_MUTATIONS", 40))


def count_refusals(config, files, mutate, tmp_path):
    refusals = 0
    for seed in range(ROUNDS):
        path = files[seed % len(files)]
        whole = path.read_bytes()
        path.write_bytes(mutate(whole, seed))
        print(seed, path)  # shown if it fails
        refusals += bool(reasons_told(config, tmp_path / "store"))
        path.write_bytes(whole)
    return refusals


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_a_flipped_byte_gives_a_store_or_a_refusal(name, tmp_path):
    config = DATASETS[name](tmp_path / "raw")
    files = sorted(p for p in (tmp_path / "raw").rglob("*") if p.is_file() and p.suffix != ".mp4")
    assert count_refusals(config, files, flipped, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DATASETS if name != "zarr.zip"])
def test_an_odd_value_in_the_metadata_gives_a_store_or_a_refusal(name, tmp_path):
    def mutate(content, seed):
        first, *rest = content.splitlines() if b"}\n{" in content else [content]
        return b"\n".join([with_odd_value(first, seed).encode(), *rest])

    config = DATASETS[name](tmp_path / "raw")
    files = sorted([*(tmp_path / "raw").rglob("*.json*"), *(tmp_path / "raw").rglob(".zarray")])
    assert count_refusals(config, files, mutate, tmp_path)


@pytest.mark.slow
def test_a_flipped_byte_in_hdf5_gives_a_store_or_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_DEADLINE_SECONDS", 3)
    path = tmp_path / "a.hdf5"
    with h5py.File(write_hdf5(path, demos=2)) as file:
        pictures = [file[f"data/demo_{n}/obs/agentview_image"].id for n in range(2)]
        chunks = [
            array.get_chunk_info(n) for array in pictures for n in range(array.get_num_chunks())
        ]
    in_use = np.frombuffer(path.read_bytes(), np.uint8) != 0
    for chunk in chunks:
        in_use[chunk.byte_offset : chunk.byte_offset + chunk.size] = False
    places = np.flatnonzero(in_use | np.roll(in_use, 1)).tolist()

    def mutate(content, seed):
        return flipped(content, seed, places)

    assert count_refusals(config_of(path), [path], mutate, tmp_path)


@pytest.mark.parametrize(
    ("shape", "samples", "reason"),
    [
        ((10**12, 3), 10**12, "declares 1,000,000,000,000 steps"),
        ((6, 3), 10**12, "declares 1,000,000,000,000 steps"),
        ((6, 10**12), 6, "'actions' of shape [6, 1000000000000] and the other arrays would take"),
        ((6, 3), "many", "data/demo_1 cannot be read"),
    ],
)
def test_hdf5_of_an_impossible_size_costs_its_episode(shape, samples, reason, tmp_path):
    with h5py.File(write_hdf5(path := tmp_path / "a.hdf5"), "a") as file:
        del file["data/demo_1/actions"]
        file.create_dataset("data/demo_1/actions", shape, float, chunks=(2, 3))
        file["data/demo_1"].attrs["num_samples"] = samples
    assert reason in told(path, tmp_path)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ('{"env_kwargs": {"control_freq": "fast"}}', "`control_freq` is 'fast'"),
        ('{"env_name": ["Lift"]}', "`the instruction` is ['Lift']"),
        ("[" * 100_000, "recursion"),
    ],
    ids=["rate", "task", "nesting"],
)
def test_odd_attributes_in_hdf5_are_named(settings, reason, tmp_path):
    with h5py.File(write_hdf5(path := tmp_path / "a.hdf5"), "a") as file:
        file["data"].attrs["env_args"] = settings
    assert reason in told(path, tmp_path)


def test_an_hdf5_group_with_actions_is_an_episode_unless_it_is_in_another_file(tmp_path):
    with h5py.File(write_hdf5(path := tmp_path / "a.hdf5"), "a") as file:
        file.move("data/demo_2", "data/demn_2")
        file["data/demo_3"] = h5py.SoftLink("/data/demo_0")
    data = ingest(config_of(path), tmp_path / "store")
    assert data.report["warnings"] == []
    (batch,) = epoch(data, data.splits["train"], shuffle=False)
    firsts = batch["frame_index"] == 0
    assert batch["episode_index"][firsts].tolist() == [0, 3, 4]
    assert batch["actions"][firsts, 0].tolist() == [0, 0, 200]
    with h5py.File(path, "a") as file:
        file["data/demo_4"] = h5py.ExternalLink(write_hdf5(tmp_path / "b.hdf5"), "data/demo_0")
    assert "/data/demo_4 is a link to" in told(path, tmp_path)


def test_an_episode_that_crashed_the_library_is_tried_again_by_the_next_ingest(
    tmp_path, monkeypatch
):
    config = config_of(write_hdf5(tmp_path / "a.hdf5"))
    call = hdf5.Hdf5Reader._call

    def crashing(reader, function, *args):
        if "/data/demo_2" in args:
            return reader._sandbox.call("os:abort", 60)
        return call(reader, function, *args)

    with monkeypatch.context() as patch:
        patch.setattr(hdf5.Hdf5Reader, "_call", crashing)
        (reason,) = reasons_told(config, tmp_path / "store")
    assert reason == "crashed: the HDF5 library died twice (SIGABRT)"
    assert reasons_told(config, tmp_path / "store") == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shape": [10**12, 3]}, "data/action of shape [1000000000000, 3]"),
        ({"shape": [8, 10**12], "chunks": [8, 10**12]}, "data/action of shape [8, 1000000000000]"),
        ({"shape": [10**6, 3], "chunks": [1, 1]}, "data/action declares 3,000,000 chunks"),
        ({"dtype": None}, "the metadata of data/action cannot be read"),
    ],
)
def test_a_zarr_of_an_impossible_size_is_refused(changes, reason, tmp_path):
    edit_json(write_zarr(tmp_path / "a.zarr") / "data/action/.zarray", **changes)
    assert reason in told(tmp_path / "a.zarr", tmp_path)


@pytest.mark.parametrize(
    ("ends", "reason"),
    [
        ([3, 10**12], "declares 999,999,999,997 steps"),
        ([5, 3, 8], "episode 1 ends before it starts"),
        ([[3, 8]], "no list of steps"),
    ],
)
def test_impossible_ends_of_a_zarrs_episodes_are_refused(ends, reason, tmp_path):
    group = zarr.open_group(write_zarr(tmp_path / "a.zarr"))
    group["meta/episode_ends"] = np.array(ends)
    assert reason in told(tmp_path / "a.zarr", tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_blosc_chunk_that_is_cut_short_is_not_read_past_its_end(zarr_format, tmp_path):
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=zarr_format)
    blosc = {2: {"id": "blosc"}, 3: zarr.codecs.BloscCodec()}[zarr_format]
    noise = np.random.default_rng(0).integers(0, 256, (8, 500), np.uint8)
    group["meta/episode_ends"] = np.array([4, 8])
    group.create_array("data/noise", data=noise, chunks=(4, 500), compressors=blosc)
    os.truncate(path / "data/noise" / {2: "1.0", 3: "c/1/0"}[zarr_format], 2000)
    assert "is cut short, at 2,000 bytes" in told(path, tmp_path)
    (batch,) = epoch(raydata.open(tmp_path / "store"), 4, shuffle=False)
    assert np.array_equal(batch["noise"], noise[:4])


@pytest.mark.parametrize("records", [10**6, 10**12])
def test_rlds_with_more_records_than_its_files_can_hold_is_refused(records, tmp_path):
    splits = [{"name": "train", "shardLengths": ["2", str(records)]}]
    edit_json(write_rlds(tmp_path / "raw") / "dataset_info.json", splits=splits)
    assert f"is {records + 2 * (records > 10**7)}, and should be" in told(
        tmp_path / "raw", tmp_path
    )


def test_odd_values_in_lerobots_metadata_are_named(tmp_path):
    path = write_lerobot(tmp_path / "raw", "v2.1") / "meta/info.json"
    whole = path.read_text()
    for changes, reason in [
        ({"fps": "ten"}, "`fps` is 'ten'"),
        ({"codebase_version": 2.1}, "`codebase_version` is 2.1"),
        ({"chunks_size": 0}, "`chunks_size` is 0"),
        ({"features": {FRONT: json.loads("[" * 300 + "]" * 300)}}, "recursion limit"),
    ]:
        path.write_text(whole)
        edit_json(path, **changes)
        assert reason in told(tmp_path / "raw", tmp_path)
