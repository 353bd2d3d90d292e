"""Sources on a web server on loopback."""

import base64
import http.server
import pickle
import re
import threading
import zlib

import pytest
from helpers import epoch, ingest, plain

import raydata
from raydata.core.io import secrets, storage

pytestmark = pytest.mark.slow
ROWS = b"x,y\n1,0\n2,1\n"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        body, status, headers = site.files.get(self.path), 200, {}
        if site.outage:
            site.outage -= 1
            body, status = b"", 503
        elif self.headers["Authorization"] != site.login:
            body, status = b"", 401
        elif body is None:
            body, status = b"", 404
        elif not site.bare:
            headers["ETag"] = str(zlib.crc32(body))
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
                body, status = body[int(span[1]) : int(span[2]) + 1], 206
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
    server.files, server.outage, server.bare, server.login = {}, 0, False, None
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()


def table(path):
    return {"kind": "table", "path": path, "target": "y"}


@pytest.mark.parametrize("bare", [False, True], ids=["ranges and ETags", "neither"])
@pytest.mark.parametrize("query", ["", "?download", "?X-Amz-Date=1&X-Amz-Signature=a%2Fb"])
def test_a_url_reads_like_a_file_and_a_change_is_noticed(site, tmp_path, bare, query):
    site.bare, config = bare, table(f"{site.url}/rows.csv{query}")
    for rows in (ROWS, ROWS.replace(b"2", b"7")):
        site.files[f"/rows.csv{query}"] = rows
        if rows != ROWS:
            assert "has changed" in raydata.verify(tmp_path / "store")[0]
        (tmp_path / "rows.csv").write_bytes(rows)
        local = ingest(table(tmp_path / "rows.csv"), tmp_path / "local")
        assert plain(epoch(ingest(config, tmp_path / "store"), 2)) == plain(epoch(local, 2))
    assert ingest(config, tmp_path / "store").report["tasks"]["done"] == 0


def test_an_outage_is_waited_out_and_is_never_a_missing_file(site):
    site.files["/a?token=SECRET"], uri = ROWS, f"{site.url}/a?token=SECRET"
    assert storage.stat(f"{site.url}/other") is None
    for read in (storage.stat, storage.read_bytes):
        right, site.outage = read(uri), 3
        assert read(uri) == right
        site.outage = 4
        with pytest.raises(raydata.StorageError, match=r"after 3 retries \(HTTP 503") as caught:
            read(uri)
        assert "SECRET" not in str(caught.value)


def test_urls_that_differ_only_in_a_concealed_value_stay_apart(site):
    site.files = {"/get?key=a.csv": b"a", "/get?key=b.csv": b"b"}
    uris = [storage.absolute(site.url + path) for path in site.files]
    assert [storage.read_bytes(uri) for uri in uris] == [b"a", b"b"]


def test_a_login_travels_in_a_pickle_and_is_asked_for_where_it_did_not(site):
    site.files["/a"], site.login = ROWS, "Basic " + base64.b64encode(b"me:S/E@CRET").decode()
    uri = storage.absolute(site.url.replace("//", "//me:S/E@CRET@") + "/a")
    carried = pickle.dumps(secrets.Carried([uri]))
    assert "CRET" not in uri
    assert "CRET" not in secrets.reveal(uri.replace("127.0.0.1", "localhost"))
    secrets._kept.clear()
    with pytest.raises(raydata.StorageError, match="a secret, which a store does not keep"):
        storage.read_bytes(uri)
    pickle.loads(carried)
    assert storage.read_bytes(uri) == ROWS
