"""What a saved model names, and MLflow's scoring server on a thread of this process."""

import contextlib
import json
import os
import pickletools
import re
import threading
from unittest import mock

import pytest
import requests
import uvicorn
from helpers import free_port, wait_for
from mlflow.pyfunc import scoring_server

import raydata
from raydata import ext, models


def names_in(content):
    """Every text of a pickle that names raydata or a part of it, as each of its globals does."""
    texts = (argument for _, argument, _ in pickletools.genops(content))
    pattern = re.compile(r"raydata([.: ][\w.: ]+)?")
    return {text for text in texts if isinstance(text, str) and pattern.fullmatch(text)}


def assert_lasting_names(saved):
    """All that a saved model names of raydata is public, but for text that has a variable."""
    public = {"raydata:Filled"}
    for package in (raydata, ext, models):
        public |= {package.__name__, *(f"{package.__name__}:{name}" for name in package.__all__)}
    pickled = [content for name, content in saved.files.items() if name.endswith(".pkl")]
    assert pickled
    assert set().union(*map(names_in, pickled)) <= public
    assert b"raydata." not in saved.files.get("weights.pt", b"")


def no_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Client:
    def __init__(self, url):
        self.url = url

    def post(self, body, content_type="application/json"):
        data = body if isinstance(body, str | bytes) else json.dumps(body)
        return requests.post(self.url, data, headers={"Content-Type": content_type})

    def answer(self, body, content_type="application/json", **params):
        """A list is sent as records."""
        body = {"dataframe_records": body, "params": params} if isinstance(body, list) else body
        reply = self.post(body, content_type)
        assert reply.status_code == 200, reply.text
        return json.loads(reply.text, parse_constant=no_constant)["predictions"]

    def refusal(self, body, content_type="application/json"):
        body = {"dataframe_records": body} if isinstance(body, list) else body
        reply = self.post(body, content_type)
        assert reply.status_code == 400, reply.text
        return reply.json()["message"]


@contextlib.contextmanager
def serving(model):
    with mock.patch.dict(os.environ):
        app = scoring_server.init(model)
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield Client(f"http://127.0.0.1:{port}/invocations")
    finally:
        server.should_exit = True
        thread.join()


def assert_same_records(records, wanted, outputs=("probability", "prediction", "embedding")):
    """In keys, types and values. A model's floats may differ in the last bits between batches."""
    assert [set(record) for record in records] == [set(record) for record in wanted]
    for record, other in zip(records, wanted, strict=True):
        for name, value in other.items():
            if name.startswith(outputs) and isinstance(value, float | list):
                assert record[name] == pytest.approx(value, rel=1e-4, abs=1e-6), (name, other)
            else:
                assert repr(record[name]) == repr(value), (name, other)


def assert_independent(client, rows, **params):
    """The rows are answered together as each is alone, in either order."""
    alone = [client.answer([row], **params) for row in rows]
    assert all(alone)
    for step in (1, -1):
        wanted = [record for records in alone[::step] for record in records]
        assert_same_records(client.answer(rows[::step], **params), wanted)
    return alone
