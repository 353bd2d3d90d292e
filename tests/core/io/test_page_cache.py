"""A file that leaves the page cache while it is written."""

import errno
import os
import threading

import pytest

from raydata.core.io import storage

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_file_is_whole_whether_or_not_its_pages_can_be_evicted(tmp_path, monkeypatch, is_refused):
    advise = os.posix_fadvise
    advised = threading.Event()
    content = os.urandom(300_001)

    def watched_advise(*arguments):
        advise(*arguments)
        advised.set()
        if is_refused:
            raise OSError(errno.EINVAL, "not on this filesystem")

    def fill(stream):
        stream.write(content)
        assert advised.wait(60)
        stream.write(content)

    monkeypatch.setattr(os, "posix_fadvise", watched_advise)
    storage.write_stream(str(tmp_path / "file"), fill, cached=False)
    assert (tmp_path / "file").read_bytes() == content * 2


def test_a_write_does_not_wait_for_a_slow_disk(tmp_path, monkeypatch):
    stalled = threading.Event()
    resumed = threading.Event()
    returned = threading.Event()

    def stalling_advise(*_):
        stalled.set()
        resumed.wait(60)
        returned.set()

    def fill(stream):
        assert stalled.wait(60)
        stream.write(b"content")

    monkeypatch.setattr(os, "posix_fadvise", stalling_advise)
    storage.write_stream(str(tmp_path / "file"), fill, cached=False)
    assert not returned.is_set()
    resumed.set()
    assert (tmp_path / "file").read_bytes() == b"content"
