"""Whichever request of an ingest fails, no input is blamed and nothing wrong is kept."""

import bz2
import errno
import functools
import gzip
import json
import lzma
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from deltalake import write_deltalake
from failing_bucket import serving
from footage import numbered_frames, write_video
from helpers import ingest, write_jsonl, write_tar
from PIL import Image
from pyarrow import parquet
from robots import WRIST, write_hdf5, write_lerobot, write_rlds, write_zarr
from scipy import sparse
from tfrecord_files import write_records

import raydata
from raydata.core.io import storage
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.episodes import reading

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

ROWS = [{"x": number / 2, "y": number % 2} for number in range(6)]
CSV = ("x,y\n" + "".join(f"{row['x']},{row['y']}\n" for row in ROWS)).encode()
EDGES = np.array([[0, 1, 2, 3], [1, 2, 3, 0]])
CLIPS = {"kind": "video", "size": [8, 8], "clip_len": 2, "frame_skip": 1, "min_file_bytes": 1}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def episodes(path, **options):
    return {"kind": "episodes", "path": path, **options}


def table(path):
    return {"kind": "table", "path": path, "target": "y"}


def zipped_zarr(folder):
    archive = shutil.make_archive(folder / "a.zarr", "zip", write_zarr(folder / "plain"))
    return episodes(Path(archive))


def videos(folder):
    write_video(folder / "cat/a.mp4", 4)
    write_video(folder / "dog/b.mkv", 4)
    return CLIPS | {"index_paths": folder, "cache": "raw"}


def video_tar(folder):
    video = write_video(folder / "a.mp4", 4).read_bytes()
    members = {"0.mp4": video, "0.txt": "a", "0.bin": bytes(40_000), "1.mp4": video, "1.txt": "b"}
    return CLIPS | {"index_paths": write_tar(folder / "a.tar", members), "drop_columns": "bin"}


def frame_folders(folder):
    """Only storage can tell that the index's first row is no header."""
    for name in ("a", "b"):
        (folder / name).mkdir()
        for number, frame in enumerate(numbered_frames(2)):
            Image.fromarray(frame).save(folder / f"{name}/{number}.png")
    return CLIPS | {"index_paths": put(folder / "index.csv", "a,cat\nb,dog\n")}


def video_index(folder, name="index.csv"):
    write_video(folder / "a.mp4", 4)
    write_tar(folder / "b.tar", {"b.mp4": (folder / "a.mp4").read_bytes()})
    rows = [{"path": "a.mp4", "label": "cat"}, {"path": "b.tar/b.mp4", "label": "dog"}]
    texts = {
        "index.csv": "path,label\na.mp4,cat\nb.tar/b.mp4,dog\n",
        "index.json": json.dumps(rows),
    }
    return CLIPS | {"index_paths": put(folder / name, texts[name])}


def zipped_csv(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    return table(folder / "a.zip")


def parquet_file(folder):
    parquet.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=3)
    return table(folder / "a.parquet")


def delta_table(folder):
    write_deltalake(folder, pa.Table.from_pylist(ROWS))
    return table(folder)


def sequences(path, **options):
    return {"kind": "sequences", "data_folder": path, "min_sequence_length": 1, **options}


def event_log(folder):
    log = put(folder / "log.csv.bz2", bz2.compress(b"user,item,time\n1,5,1\n1,6,2\n2,5,3\n2,7,4\n"))
    events = {"item_field": "item", "time_field": "time"}
    return sequences(log, user_id_field="user", events=events)


def tfrecords(folder):
    rows = [{"user": user, "items": [1, 2, 3]} for user in range(3)]
    return sequences(write_records(folder / "a.tfrecord.gz", rows), user_id_field="user")


def items(folder):
    path = write_jsonl(folder / "a.jsonl", [{"id": f"i{n}", "v": [n, 0.5]} for n in range(4)])
    return {"kind": "items", "data_folder": path, "item_id_field": "id"}


def graph(**options):
    return {"kind": "graph", "num_parts": 1, **options}


def graph_arrays(folder):
    np.save(folder / "edges.npy", EDGES)
    np.save(folder / "x.npy", np.eye(4, dtype=np.float32))
    torch.save(torch.arange(4), folder / "y.pt")
    nodes = {"features": folder / "x.npy", "labels": folder / "y.pt"}
    return graph(edges=folder / "edges.npy", nodes=nodes)


def matrix_market(folder):
    text = "%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n2 3\n"
    return graph(edges=put(folder / "a.mtx", text))


def ogb(folder):
    files = {
        "raw/edge": "0,1\n1,2\n",
        "raw/num-node-list": "3\n",
        "raw/node-feat": "0.5,1.5\n" * 3,
        "raw/node-label": "0\n1\n0\n",
        **{f"split/time/{name}": f"{n}\n" for n, name in enumerate(("train", "valid", "test"))},
    }
    for name, text in files.items():
        put(folder / f"dataset/ogbn-arxiv/ogbn_arxiv/{name}.csv.gz", gzip.compress(text.encode()))
    return graph(dataset="ogbn-arxiv", root_dir=folder)


def reddit(folder):
    (raw := folder / "dataset/Reddit/raw").mkdir(parents=True)
    arrays = {"feature": np.eye(4), "label": np.arange(4), "node_types": np.array([1, 1, 2, 3])}
    np.savez(raw / "reddit_data.npz", **arrays)
    sparse.save_npz(raw / "reddit_graph.npz", sparse.coo_matrix((np.ones(4), EDGES)))
    return graph(dataset="Reddit", root_dir=folder)


def planetoid(folder):
    rows = np.eye(4, dtype=np.float32)
    files = {"allx": rows[:3], "tx": rows[3:], "y": rows[:2], "ally": rows[:3], "ty": rows[3:]}
    for name, value in (files | {"graph": {0: [1], 2: [3]}}).items():
        put(folder / f"dataset/Cora/Cora/raw/ind.cora.{name}", pickle.dumps(value, 2))
    put(folder / "dataset/Cora/Cora/raw/ind.cora.test.index", "3\n")
    return graph(dataset="Cora", root_dir=folder)


def lerobot(version, folder):
    return episodes(write_lerobot(folder, version), episodes=[0, 1], drop_keys=WRIST)


#: Each writes its files into a folder, and returns a config.
QUICK = {
    "RLDS": lambda folder: episodes(write_rlds(folder)),
    "CSV": lambda folder: table(put(folder / "a.csv", CSV)),
    "Parquet": parquet_file,
}
SLOW = {
    "HDF5": lambda folder: episodes(write_hdf5(folder / "a.hdf5", demos=2), keys="actions"),
    "zarr 2": lambda folder: episodes(write_zarr(folder / "a.zarr")),
    "zarr 3": lambda folder: episodes(write_zarr(folder / "a.zarr", 3)),
    "zarr.zip": zipped_zarr,
    "LeRobot 2": functools.partial(lerobot, "v2.1"),
    "LeRobot 3": functools.partial(lerobot, "v3.0"),
    "videos": videos,
    "tar": video_tar,
    "frame folders": frame_folders,
    "CSV index": video_index,
    "JSON index": functools.partial(video_index, name="index.json"),
    "gzip": lambda folder: table(put(folder / "a.csv.gz", gzip.compress(CSV))),
    "xz": lambda folder: table(put(folder / "a.csv.xz", lzma.compress(CSV))),
    "zip": zipped_csv,
    "JSON Lines": lambda folder: table(write_jsonl(folder / "a.jsonl", ROWS)),
    "JSON": lambda folder: table(put(folder / "a.json", json.dumps(ROWS))),
    "Delta": delta_table,
    "TFRecord": tfrecords,
    "histories": lambda folder: sequences(
        put(folder / "a.txt", "1 5 6 7\n2 6 7\n"), user_id_field="user"
    ),
    "events in bzip2": event_log,
    "items": items,
    "triples": lambda folder: {
        "kind": "relations",
        "triples": put(folder / "a.csv", "head,relation,tail\na,p,b\nb,p,c\n"),
    },
    "edge list": lambda folder: graph(edges=put(folder / "a.txt", "0 1\n1 2\n2 0\n")),
    "arrays": graph_arrays,
    "Matrix Market": matrix_market,
    "OGB": ogb,
    "Reddit": reddit,
    "Planetoid": planetoid,
}
FORMATS = QUICK | SLOW


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket/raw").mkdir(parents=True)
    with serving(tmp_path / "bucket") as bucket:
        yield bucket


def in_bucket(value, bucket):
    if isinstance(value, dict):
        return {key: in_bucket(member, bucket) for key, member in value.items()}
    return bucket.uri(value) if isinstance(value, Path) else value


def outcome(config, out):
    data = ingest(config, out)
    told = {key: data.report[key] for key in ("rows", "splits", "rejected", "warnings", "guesses")}
    return {"content_id": data.manifest["content_id"], **told}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_a_denied_request_stops_the_ingest_or_changes_nothing(name, bucket, tmp_path):
    config = in_bucket(FORMATS[name](bucket.folder / "raw"), bucket)
    clean = outcome(config, tmp_path / "clean")
    requests = next(bucket.requests)
    stopped = 0
    assert clean["rejected"] == []
    # OGB is seven files of gzip, each read in the same way.
    for number in range(0, requests, 11 if name == "OGB" else 1):
        bucket.deny(number)
        try:
            assert outcome(config, tmp_path / str(number)) == clean, number
        except raydata.StorageError as error:
            assert "access is denied" in str(error), number
            stopped += 1
        bucket.deny()
        assert outcome(config, tmp_path / str(number)) == clean, number
    assert stopped


@pytest.mark.parametrize("name", ["HDF5", "zarr 2", "LeRobot 2", "RLDS", "videos", "Parquet"])
def test_files_that_are_away_for_one_stage_are_not_blamed(name, tmp_path, monkeypatch):
    (raw := tmp_path / "raw").mkdir()
    config = FORMATS[name](raw)
    run_stage = Ingestion.map
    clean = outcome(config, tmp_path / "clean")

    def unmounted(*args, **options):
        raw.rename(tmp_path / "away")
        try:
            return run_stage(*args, **options)
        finally:
            (tmp_path / "away").rename(raw)

    with monkeypatch.context() as patch:
        patch.setattr(Ingestion, "map", unmounted)
        with pytest.raises(raydata.StorageError, match=str(raw)):
            ingest(config, tmp_path / "store")
    assert outcome(config, tmp_path / "store") == clean


@pytest.mark.parametrize(
    "error",
    [OSError(errno.EIO, "Bad disk"), PermissionError(), ValueError("of a client")],
    ids=repr,
)
@pytest.mark.parametrize("name", ["zarr 2", "zarr.zip", "RLDS", "xz"])
def test_a_local_file_that_cannot_be_read_is_not_blamed(name, error, tmp_path, monkeypatch):
    (raw := tmp_path / "raw").mkdir()
    config = FORMATS[name](raw)
    open_file = storage._open
    run_stage = Ingestion.map

    class Unreadable:
        def __init__(self, uri):
            self.size = open_file(uri).size

        def read_at(self, count, offset):
            raise error

    def failing(*args, **options):
        monkeypatch.setattr(storage, "_open", Unreadable)
        return run_stage(*args, **options)

    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", ())
    monkeypatch.setattr(Ingestion, "map", failing)
    with pytest.raises(raydata.StorageError, match=str(raw)):
        ingest(config, tmp_path / "store")


def test_an_index_is_read_from_a_bucket_that_denies_what_is_missing(bucket, tmp_path):
    write_video(bucket.folder / "raw/a.mp4", 4)
    index = put(bucket.folder / "raw/index.csv", "path,label\na.mp4,cat\n")
    bucket.listable = False
    assert (
        ingest(CLIPS | {"index_paths": bucket.uri(index)}, tmp_path / "store").report["rows"] == 1
    )


def test_an_episode_that_the_first_release_called_damaged_is_read_again(tmp_path, monkeypatch):
    config = episodes(write_rlds(tmp_path / "raw"), max_bad_fraction=1)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "_VERSION", 1)
        verdicts = [{"problem": "damaged: [Errno 13] HTTP 403 Forbidden"}] * 4
        patch.setattr(reading._Copier, "__call__", lambda *_: verdicts)
        with pytest.raises(raydata.RunError, match="403 Forbidden"):
            ingest(config, tmp_path / "store")
    assert outcome(config, tmp_path / "store") == outcome(config, tmp_path / "clean")
