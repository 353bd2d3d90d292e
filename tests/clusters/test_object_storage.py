"""Every kind on an S3 server on loopback, which throttles and drops connections on request."""

import itertools
import json
import logging
import re
import shutil
import socket
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import zarr
from curation_cases import config_of, write_videos
from footage import H264, write_video
from helpers import epoch, ingest, plain, write_tar
from kind_cases import KINDS
from robots import write_hdf5, write_lerobot
from sweep_cases import family, sweep, write_rows

import raydata
from raydata.core.io import storage
from raydata.core.store.shards import read_json, write_json
from raydata.formats.arrays import NpyFile

pytestmark = pytest.mark.slow


class Server:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._app = create_backend_app("s3")
        self.requests = []
        self.fault = None
        self.faults = 0
        self._lock = threading.Lock()
        self.keys = set()
        self.http = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()
        self._app.test_client().put("/bucket")
        self.options = f"?endpoint_override=127.0.0.1:{self.http.port}&scheme=http&region=us-east-1"

    def __call__(self, environ, start):
        with self._lock:
            self.keys.update(re.findall(r"Credential=(\w+)", environ.get("HTTP_AUTHORIZATION", "")))
            self.requests.append(
                (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"))
            )
            if not (self.fault and self.fault(self.requests)):
                return list(self._app(environ, start))
            self.faults += 1
        if self.faults % 2:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        start("503 Slow Down", [("Content-Type", "application/xml"), ("Connection", "close")])
        return [b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"]

    def folder(self):
        return f"s3://bucket/{uuid.uuid4().hex}{self.options}"

    def reads(self, part):
        return [span for method, path, span in self.requests if method == "GET" and part in path]


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.http.shutdown()


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYDATA_CACHE_DIR", str(tmp_path / "cache"))
    server.requests = []
    server.fault = None
    server.faults = 0
    return server


def upload(config, local, remote):
    """The folder's files, and the config with its paths moved."""
    for path in filter(Path.is_file, local.rglob("*")):
        storage.write_bytes(storage.join(remote, str(path.relative_to(local))), path.read_bytes())

    def moved(value):
        if isinstance(value, list):
            return [*map(moved, value)]
        return (
            storage.join(remote, str(value.relative_to(local)))
            if isinstance(value, Path)
            else value
        )

    return {key: moved(value) for key, value in config.items()}


def batches(data, **options):
    return [
        plain({k: v for k, v in b.items() if k != "path"} if isinstance(b, dict) else b)
        for b in epoch(data, 6, **options)
    ]


@pytest.fixture
def case(request, s3, tmp_path):
    (tmp_path / "raw").mkdir()
    config = KINDS[request.param].config(tmp_path / "raw")
    return upload(config, tmp_path / "raw", s3.folder()), ingest(config, tmp_path / "local")


@pytest.mark.parametrize("case", KINDS, indirect=True)
def test_sources_and_stores_on_s3_give_the_local_batches(case, s3, cluster):
    config, local = case
    out = s3.folder()
    raydata.ingest(config, out, progress=False)
    assert batches(raydata.open(out), num_actors=1) == batches(local)
    assert raydata.verify(out) == []
    assert ingest(config, out, prune=True).report["tasks"]["done"] == 0
    assert storage.stat(storage.join(out, "report.html"))


@pytest.mark.parametrize("case", ["table"], indirect=True)
def test_throttling_and_dropped_connections_are_waited_out(case, s3):
    config, local = case
    s3.fault = lambda requests: len(requests) % 9 < 2
    assert batches(ingest(config | {"chunk_rows": 2}, s3.folder())) == batches(local)
    assert s3.faults > 10


def test_a_clip_reads_only_its_range_of_a_video(s3, tmp_path):
    size = write_video(tmp_path / "raw/long.mp4", 250, H264 + " -qp 5").stat().st_size
    config = {"kind": "video", "index_paths": [tmp_path / "raw"], "size": [32, 48], "clip_len": 4}
    data = ingest(upload(config, tmp_path / "raw", s3.folder()), tmp_path / "store")
    s3.requests.clear()
    epoch(data, 1, shuffle=False)
    spans = [span.removeprefix("bytes=").split("-") for span in s3.reads("long.mp4")]
    assert 0 < sum(int(last) - int(first) for first, last in set(map(tuple, spans))) < size / 2
    assert max(int(last) - int(first) for first, last in spans) < size / 5


def test_a_tars_members_are_read_in_place_by_range(s3, tmp_path):
    video = write_video(tmp_path / "a.mp4", 100, H264 + " -qp 5").read_bytes()
    (tmp_path / "raw").mkdir()
    write_tar(tmp_path / "raw/0.tar", {f"{n}.mp4": video for n in range(4)})
    config = {"kind": "video", "index_paths": [tmp_path / "raw"], "size": [32, 48], "clip_len": 4}
    local = epoch(ingest(config, tmp_path / "local"), 4)
    data = ingest(upload(config, tmp_path / "raw", s3.folder()), tmp_path / "store")
    s3.requests.clear()
    assert plain(epoch(data, 4)[0]["video"]) == plain(local[0]["video"])
    spans = [span.removeprefix("bytes=").split("-") for span in s3.reads("0.tar")]
    assert 0 < max(int(last) - int(first) for first, last in spans) < len(video) / 2


@pytest.mark.parametrize("form", ["LeRobot", "HDF5", "zarr"])
def test_episodes_on_s3_give_the_local_batches(form, s3, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    if form == "zarr":
        group = zarr.open_group(path := raw / "a.zarr", mode="w")
        group["meta/episode_ends"] = np.array([4, 9])
        group["data/action"] = np.arange(9.0)
    else:
        path = write_hdf5(raw / "a.hdf5") if form == "HDF5" else write_lerobot(raw / "a", "v3.0")
    config = {"kind": "episodes", "path": path}
    remote = ingest(upload(config, raw, s3.folder()), s3.folder())
    assert batches(remote) == batches(ingest(config, tmp_path / "local"))


@pytest.mark.parametrize("case", ["table"], indirect=True)
def test_shards_are_fetched_once_and_the_cache_keeps_to_its_limit(case, s3, tmp_path, monkeypatch):
    data = ingest(case[0], s3.folder())
    first = batches(data)
    s3.requests.clear()
    assert batches(raydata.open(data.uri)) == first
    assert s3.reads("/shards/") == []
    monkeypatch.setenv("RAYDATA_CACHE_DIR", str(tmp_path / "small"))
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", "5e3")
    assert batches(raydata.open(data.uri)) == first
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("small/shards/*")) <= 5000
    assert len(s3.reads("/shards/")) > 15


def test_a_listing_of_over_a_thousand_keys_is_whole(s3):
    folder = s3.folder()
    for number in range(1100):
        s3._app.test_client().put(f"/bucket/{storage.name(folder)}/{number}.jsonl", data=b"{}")
    assert len(storage.list_files(folder)) == 1100


@pytest.mark.parametrize("losses", [[], [0.5, 0.25]], ids=["shorter", "longer"])
def test_a_record_that_is_replaced_while_it_is_read_comes_whole(losses, s3):
    folder = s3.folder()
    uri = storage.join(folder, "record.json")
    write_json(uri, {"losses": [0.5]})

    def replace_before_the_content_is_sent(requests):
        if requests[-1][0] == "GET":
            path = f"/bucket/{storage.name(folder)}/record.json"
            s3._app.test_client().put(path, data=json.dumps({"losses": losses}, indent=1))

    s3.fault = replace_before_the_content_is_sent
    assert read_json(uri) == {"losses": losses}


def test_a_prefix_with_other_files_is_left_alone(s3, tmp_path):
    storage.write_bytes(storage.join(out := s3.folder(), "mine.txt"), b"mine")
    with pytest.raises(raydata.StoreError, match=r"mine\.txt"):
        ingest(write_rows(tmp_path / "rows.csv"), out)
    assert storage.list_names(out) == ["mine.txt"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_are_read_in_ranges(order, s3, tmp_path):
    edges = np.random.default_rng(0).integers(0, 50, (2, 300)).astype(">i4", order=order)
    np.save(tmp_path / "edges.npy", edges)
    config = upload({"kind": "graph", "edges": tmp_path / "edges.npy"}, tmp_path, s3.folder())
    assert np.array_equal(NpyFile(config["edges"], "").read(100, 400, axis=1), edges[:, 100:])
    data = ingest(config, tmp_path / "store")
    assert np.array_equal(data.graph.rows(data.graph.edges[0], "ends").read().T, edges)


def test_a_sweep_keeps_its_checkpoints_on_s3(s3, cluster, tmp_path):
    rows = write_rows(tmp_path / "rows.csv") | {
        "path": tmp_path / "rows.csv",
        "normalize": "standard",
    }
    rows = upload(rows, tmp_path, s3.folder())
    out = s3.folder()
    space = {"mlp": family("raydata.models", "MLP", lr=0.01)}
    with pytest.raises(raydata.ConfigError, match="Set `registry_uri`"):
        sweep(rows, out, space)
    report = sweep(
        rows, out, space, epochs=3, num_workers=1, registry_uri=str(tmp_path / "registry.db")
    )
    assert report["promoted"]
    assert storage.stat(storage.join(out, "trials", report["best"]["trial"], "checkpoint.pt"))
    target = storage.join(s3.folder(), "p.csv")
    raydata.predict(
        "m@staging", rows["path"], target, registry_uri=tmp_path / "registry.db", num_actors=0
    )
    assert len(storage.read_bytes(target).splitlines()) == 401


def test_an_interrupted_write_leaves_the_earlier_object(s3, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", (0,))
    storage.write_bytes(uri := storage.join(s3.folder(), "a"), b"earlier")

    def interrupted(stream):
        stream.write(bytes(11 << 20))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        storage.write_stream(uri, interrupted)
    assert storage.read_bytes(uri) == b"earlier"
    # One part of each upload fails, and then the request that starts it.
    s3.requests.clear()
    s3.fault = lambda seen: seen[-1][0] == "PUT" and [r[0] for r in seen].count("PUT") % 2 == 0
    with pytest.raises(raydata.StorageError):
        storage.write_bytes(uri, bytes(25 << 20))
    s3.fault = lambda seen: seen[-1][0] == "POST"
    with pytest.raises(raydata.StorageError):
        storage.write_bytes(uri, bytes(11 << 20))
    assert storage.read_bytes(uri) == b"earlier"


def test_an_outage_gets_seven_tries_and_no_more_from_the_sdk(s3, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", [0] * len(storage.RETRY_DELAYS_SECONDS))
    uri = storage.join(s3.folder(), "a")
    s3.fault = lambda requests: True
    for action in (storage.stat, storage.read_bytes, lambda uri: storage.write_bytes(uri, b"a")):
        s3.requests.clear()
        with pytest.raises(raydata.StorageError, match="still failing after 6 retries"):
            action(uri)
        assert len(s3.requests) == 7


@pytest.mark.parametrize("kind", ["video", "table"])
def test_a_secret_in_a_uri_is_used_everywhere_and_written_nowhere(
    kind, s3, cluster, tmp_path, capsys
):
    (tmp_path / "raw").mkdir()
    config = KINDS[kind].config(tmp_path / "raw")
    raw, out = (s3.folder().replace("s3://", f"s3://{key}:TOP%2FSECRET@") for key in ("RAW", "OUT"))
    s3.keys.clear()
    data = raydata.ingest(upload(config, tmp_path / "raw", raw), out, num_actors=1)
    loaded = epoch(raydata.open(out), 6, num_actors=1)
    assert s3.keys == {"RAW", "OUT"}
    assert batches(data) == batches(ingest(config, tmp_path / "local"))
    with pytest.raises(raydata.InputError) as caught:
        ingest({"kind": "table", "path": storage.join(raw, "none"), "target": "y"}, out)
    shown = repr([loaded, data, data.config, capsys.readouterr(), caught.value]).encode()
    stored = [storage.read_bytes(file.uri) for file in storage.list_files(out)]
    assert not any(b"SECRET" in content for content in (shown, *stored))


@pytest.mark.parametrize("locality", ["none", "parts"])
def test_features_that_outgrow_the_cache_are_read_by_row(locality, s3, tmp_path, monkeypatch):
    ring = np.stack([np.arange(2000), np.arange(1, 2001) % 2000])
    nodes = {"features": np.random.default_rng(0).random((2000, 500), np.float32)}
    config = {"kind": "graph", "edges": ring, "nodes": nodes, "locality": locality}
    out = s3.folder()
    local = ingest(config, tmp_path / "local")
    data = ingest(config, out)
    chunks = data.content.get("features_by_part", [data.graph.nodes[0]["x"]])[0]
    monkeypatch.setenv("RAYDATA_CACHE_DIR", str(tmp_path / "small"))
    monkeypatch.setenv("RAYDATA_CACHE_BYTES", "500000")

    def first(store, count):
        with raydata.Loader(store, 4) as loader:
            return plain(list(itertools.islice(loader, count)))

    s3.requests.clear()
    assert first(raydata.open(out), 10) == first(local, 10)
    spans = (span for chunk in chunks for span in s3.reads(chunk["file"]["shard"]))
    fetched = sum(int(b) - int(a) for a, b in (span[6:].split("-") for span in spans))
    assert fetched < 500_000 + (4_010_000 if locality == "none" else 0)

    for chunk in chunks:
        uri = data.shards.uri(chunk["file"]["shard"])
        storage.write_bytes(uri, storage.read_bytes(uri)[::-1])
    with pytest.raises(raydata.StoreError, match="does not match its checksum"):
        first(raydata.open(out), 1)


def test_views_of_a_store_on_s3_give_the_local_batches_also_after_a_prune(s3, tmp_path):
    scores = write_videos(tmp_path / "raw/videos", range(8))
    scores.to_csv(tmp_path / "raw/scores.csv", index=False)
    config = config_of(tmp_path / "raw/videos", join=tmp_path / "raw/scores.csv")
    config |= {"derive": {"brightness": {}}, "filter": "score > 0", "weight_column": "score"}
    remote = upload(config, tmp_path / "raw", s3.folder())
    vectors = {"path": scores["path"], "vector": np.arange(24, dtype=np.float16).reshape(8, 3)}

    def view_of(data):
        data = data.join(vectors).where("score != 3")
        data = data.derive("latent", lambda batch: batch["video"] / 2, num_actors=0, progress=False)
        return data.with_options(keys=["latent", "vector", "score", "brightness"])

    out = s3.folder()
    expected = batches(view_of(ingest(config, tmp_path / "local")))
    assert batches(view_of(ingest(remote, out))) == expected
    ingest(remote, out, prune=True)
    assert raydata.verify(out) == []
    shutil.rmtree(tmp_path / "cache")
    s3.requests = []
    assert batches(view_of(raydata.open(out))) == expected
    assert not s3.reads(".mp4")
