"""Storage that fails is waited for, or ends the run. It never costs a video."""

import itertools
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from footage import H264, write_video
from helpers import epoch, ingest, plain

import raydata
from raydata.core.io import storage
from raydata.media.decode import decode_clip
from raydata.media.probe import probe

pytestmark = pytest.mark.slow

DEADLINE_SECONDS = 2


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as reading takes. Once armed, it answers 503 for two deadlines."""

    def do_HEAD(self):
        allowed = f"Credential={self.server.user}/" in self.headers["Authorization"]
        self.answer(200 if allowed else 403, self.server.content, {})

    def do_GET(self):
        server = self.server
        if server.armed:
            server.armed = False
            server.back_at = time.monotonic() + 2 * DEADLINE_SECONDS + 0.5
        if time.monotonic() < server.back_at:
            body = b"<Error><Code>SlowDown</Code></Error>"
            self.answer(503, body, {})
        else:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = server.content[start : last + 1]
            size = len(server.content)
            self.answer(206, body, {"Content-Range": f"bytes {start}-{last}/{size}"})
        self.wfile.write(body)

    def answer(self, status, body, headers):
        self.send_response(status)
        usual = {"Content-Length": len(body), "Last-Modified": formatdate(0, usegmt=True)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    server.content = write_video(tmp_path / "a.mp4").read_bytes()
    server.armed = False
    server.back_at = 0
    server.user = "user"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_outage_that_outlasts_the_deadline_is_waited_for_at_every_stage(server, tmp_path):
    options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
    config = {"kind": "video", "index_paths": f"s3://user:hush@bucket/a.mp4?{options}"}
    config |= {"size": [16, 24], "decode_timeout_seconds": DEADLINE_SECONDS}
    expected = plain(
        epoch(ingest(config | {"index_paths": tmp_path / "a.mp4"}, tmp_path / "local"), 1)[0][
            "video"
        ]
    )

    server.armed = True
    data = ingest(config, tmp_path / "store")
    assert not server.armed and data.report["rejected"] == []

    server.armed = True
    with raydata.Loader(data, 1, num_actors=0) as loader:
        (batch,) = list(loader)
    assert plain(batch["video"]) == expected and "hush" not in batch["path"][0]
    assert not server.armed and loader.skipped == []

    server.armed = True
    cached = ingest(config | {"cache": "raw"}, tmp_path / "store")
    assert not server.armed and cached.report["cache"]["uncached"] == 0

    server.user = "another"
    with pytest.raises(raydata.StorageError, match="access is denied"):
        epoch(data, 1)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_whichever_read_fails_for_good_it_is_not_taken_for_damage(tmp_path, monkeypatch, suffix):
    path = str(write_video(tmp_path / f"a.{suffix}", 40, H264))
    index = probe(path, None)
    retry = storage.retry

    def use():
        probe(path, None)
        decode_clip(path, index, np.array([30]), (8, 8))

    def failing_once(uri, action):
        if next(reads) == failing:
            raise raydata.StorageError("down")
        return retry(uri, action)

    monkeypatch.setattr(storage, "retry", failing_once)
    reads = itertools.count()
    failing = None
    use()
    total = next(reads)
    assert total > 4
    for failing in range(total):  # noqa: B007
        reads = itertools.count()
        with pytest.raises(raydata.StorageError, match="down"):
            use()
