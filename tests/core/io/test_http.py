"""Sources on a web server on loopback."""

import base64
import http.server
import pickle
import re
import threading
import time
import zlib
from email.utils import formatdate
from urllib.parse import unquote_plus, urlsplit

import pytest
from footage import write_video
from helpers import epoch, ingest, plain, write_tar

import raydata
from raydata.core.io import secrets, storage

pytestmark = pytest.mark.slow
ROWS = b"x,y\n1,0\n2,1\n"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        url = urlsplit(self.path)
        name = unquote_plus(url.path) + (f"?{url.query}" if url.query else "")  # as S3 does
        body = site.files.get(name)
        status = 200
        headers = {}
        if site.outage:
            site.outage -= 1
            body = b""
            status, headers = site.refusal
        elif self.headers["Authorization"] != site.login:
            body = b""
            status = 401
        elif body is None:
            body = b""
            status = 404
        elif not site.bare:
            headers["ETag"] = str(zlib.crc32(body))
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                start, stop, sent = site.answer(int(span[1]), int(span[2]) + 1)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
                headers["Content-Length"] = len(body[start:stop])
                body = body[start:stop][:sent]
                status = 206
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(secrets, "_kept", {})
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {}
    server.outage = 0
    server.bare = False
    server.login = None
    server.refusal = 503, {}
    # The range that it announces, and how many of its bytes it sends.
    server.answer = lambda start, stop: (start, stop, None)
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()


def table(path):
    return {"kind": "table", "path": path, "target": "y"}


@pytest.mark.parametrize("bare", [False, True], ids=["ranges and ETags", "neither"])
@pytest.mark.parametrize("query", ["", "?download", "?X-Amz-Date=1&X-Amz-Signature=a%2Fb"])
def test_a_url_reads_like_a_file_and_a_change_is_noticed(site, tmp_path, bare, query):
    site.bare = bare
    config = table(f"{site.url}/rows.csv{query}")
    for rows in (ROWS, ROWS.replace(b"2", b"7")):
        site.files[f"/rows.csv{query}"] = rows
        if rows != ROWS:
            assert "has changed" in raydata.verify(tmp_path / "store")[0]
        (tmp_path / "rows.csv").write_bytes(rows)
        local = ingest(table(tmp_path / "rows.csv"), tmp_path / "local")
        assert plain(epoch(ingest(config, tmp_path / "store"), 2)) == plain(epoch(local, 2))
    assert ingest(config, tmp_path / "store").report["tasks"]["done"] == 0


def test_an_outage_is_waited_out_and_is_never_a_missing_file(site):
    site.files["/a?token=SECRET"] = ROWS
    uri = f"{site.url}/a?token=SECRET"
    assert storage.stat(f"{site.url}/other") is None
    for read in (storage.stat, storage.read_bytes):
        right = read(uri)
        site.outage = 3
        assert read(uri) == right
        site.outage = 4
        with pytest.raises(raydata.StorageError, match=r"after 3 retries \(HTTP 503") as caught:
            read(uri)
        assert "SECRET" not in str(caught.value)


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(storage.time, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("as_date", [False, True], ids=["seconds", "a date"])
def test_a_server_is_left_alone_for_as_long_as_it_asks(site, waits, status, as_date):
    when = formatdate(time.time() + 40, usegmt=True) if as_date else "40"
    site.files["/a"] = ROWS
    site.refusal = status, {"Retry-After": when}
    site.outage = 5  # more than the retries of other failures
    assert storage.read_bytes(f"{site.url}/a") == ROWS
    assert waits == pytest.approx([40] * 5, abs=5)


@pytest.mark.parametrize(
    ("when", "message"),
    [("3600", "3,600 s of waiting"), ("100", "400 s of waiting"), ("soon", "after 3 retries")],
)
def test_a_server_that_asks_for_too_long_ends_the_run(site, waits, when, message):
    site.refusal = 429, {"Retry-After": when}
    site.outage = 100
    with pytest.raises(raydata.StorageError, match=message):
        storage.read_bytes(f"{site.url}/a")
    assert sum(waits) < 310


@pytest.mark.parametrize(
    "answer",
    [
        lambda start, stop: (start, min(stop, start + 10), None),
        lambda start, stop: (start, stop, 10),
        lambda start, stop: (start // 16 * 16, start // 16 * 16 + 16, None),
    ],
    ids=["capped", "cut off", "in blocks"],
)
def test_a_range_is_read_whole_from_a_server_that_sends_parts_of_it(site, answer):
    site.files["/a"] = content = bytes(range(200))
    site.answer = answer
    assert storage.read_bytes(f"{site.url}/a") == content
    assert storage.Reader(f"{site.url}/a").read_at(21, 70) == content[21:91]


@pytest.mark.parametrize(
    "answer",
    [lambda start, stop: (start + 1, stop + 1, None), lambda start, stop: (start, stop, 0)],
    ids=["another range", "no bytes"],
)
def test_a_wrong_part_is_never_taken_for_the_content(site, answer):
    site.files["/a"] = ROWS
    reader = storage.Reader(f"{site.url}/a")
    site.answer = answer
    with pytest.raises(raydata.StorageError):
        reader.read_at(2, 4)


def test_an_index_names_the_same_videos_on_a_server_as_in_a_folder(site, tmp_path):
    names = ["a b.mp4", "a%20b.mp4", "a#1.mp4", "a?b=c.mp4", "a+b.mp4", "100%.mp4", "żółw.mp4"]
    for number, name in enumerate(names):
        write_video(tmp_path / "plain.mp4", 8 + number).rename(tmp_path / name)
    write_tar(tmp_path / "c#.tar", {"b#%41.mp4": (tmp_path / names[0]).read_bytes()})
    rows = [f"{name},{number % 2}\n" for number, name in enumerate([*names, "c#.tar/b#%41.mp4"])]
    (tmp_path / "index.csv").write_text("path,label\n" + "".join(rows))
    site.files = {f"/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    config = {"kind": "video", "size": [8, 8], "clip_len": 2, "min_file_bytes": 1}
    local = ingest(config | {"index_paths": tmp_path / "index.csv"}, tmp_path / "local")
    remote = ingest(config | {"index_paths": f"{site.url}/index.csv"}, tmp_path / "remote")
    assert remote.splits == {"train": 8}
    assert remote.manifest["content_id"] == local.manifest["content_id"]


def test_urls_that_differ_only_in_a_concealed_value_stay_apart(site):
    site.files = {"/get?key=a.csv": b"a", "/get?key=b.csv": b"b"}
    uris = [storage.absolute(site.url + path) for path in site.files]
    assert [storage.read_bytes(uri) for uri in uris] == [b"a", b"b"]


def test_a_login_travels_in_a_pickle_and_is_asked_for_where_it_did_not(site):
    site.files["/a"] = ROWS
    site.login = "Basic " + base64.b64encode(b"me:S/E@CRET").decode()
    uri = storage.absolute(site.url.replace("//", "//me:S/E@CRET@") + "/a")
    carried = pickle.dumps(secrets.Carried([uri]))
    assert "CRET" not in uri
    assert "CRET" not in secrets.reveal(uri.replace("127.0.0.1", "localhost"))
    secrets._kept.clear()
    with pytest.raises(raydata.StorageError, match="a secret, which a store does not keep"):
        storage.read_bytes(uri)
    pickle.loads(carried)
    assert storage.read_bytes(uri) == ROWS
