"""A folder served as an S3 bucket on loopback, in which chosen requests fail."""

import contextlib
import itertools
import threading
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        bucket = self.server
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        path = bucket.folder / key
        if next(bucket.requests) in bucket.denied:
            self.refuse(403, "AccessDenied")
        elif not key:
            self.list(parse_qs(url.query))
        elif not path.is_file():
            self.refuse(*((404, "NoSuchKey") if bucket.listable else (403, "AccessDenied")))
        elif "Range" in self.headers:
            content = path.read_bytes()
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            span = {"Content-Range": f"bytes {start}-{last}/{len(content)}"}
            self.answer(206, content[start : last + 1], span)
        else:
            self.answer(200, path.read_bytes(), {"Last-Modified": formatdate(0, usegmt=True)})

    do_HEAD = do_GET

    def list(self, query):
        if not self.server.listable:
            return self.refuse(403, "AccessDenied")
        folder = self.server.folder
        prefix = query.get("prefix", [""])[0]
        entries = {}
        for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
            key = str(path.relative_to(folder))
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if not key.startswith(prefix):
                continue
            if slash and "delimiter" in query:
                inner = escape(f"{prefix}{name}/")
                entries[name] = f"<CommonPrefixes><Prefix>{inner}</Prefix></CommonPrefixes>"
            else:
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
                    f"<LastModified>{datetime.fromtimestamp(0, UTC):%FT%TZ}</LastModified>"
                    "</Contents>"
                )
        listed = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries.values())}"
        return self.answer(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode(), {})

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code></Error>".encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Bucket(ThreadingHTTPServer):
    request_queue_size = 64
    #: If not, it denies what is missing, as S3 does to those who may only read.
    listable = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.deny()

    def deny(self, *numbers):
        """Counts requests from 0 again, and answers these with 403."""
        self.requests = itertools.count()
        self.denied = numbers

    def uri(self, path):
        options = f"endpoint_override=127.0.0.1:{self.server_port}&scheme=http&region=us-east-1"
        return f"s3://bucket/{path.relative_to(self.folder)}?{options}"


@contextlib.contextmanager
def serving(folder):
    with Bucket(folder) as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
