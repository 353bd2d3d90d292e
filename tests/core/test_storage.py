import glob

import fsspec
import pytest
from footage import write_video
from fsspec.implementations.memory import MemoryFileSystem
from helpers import epoch, ingest, plain

import raydata
from raydata.core.io import storage
from raydata.core.io.listing import expand


class Flaky(MemoryFileSystem):
    protocol = "flaky"
    failures = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky:/"))

    def _open(self, *args, **options):
        if Flaky.failures:
            Flaky.failures -= 1
            raise ConnectionResetError("reset by peer")
        return super()._open(*args, **options)


fsspec.register_implementation("flaky", Flaky)


def test_a_passing_error_is_retried_and_a_lasting_one_is_not_a_bad_sample(monkeypatch):
    from raydata.media.probe import probe

    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    storage.write_bytes("flaky://b/x", b"content")
    Flaky.failures = 3
    assert storage.read_bytes("flaky://b/x") == b"content"
    Flaky.failures = 4
    with pytest.raises(raydata.StorageError, match="flaky://b/x: still failing"):
        probe("flaky://b/x", None)


def test_a_store_on_another_filesystem_reads_like_a_local_one(tmp_path):
    config = {"kind": "video", "index_paths": write_video(tmp_path / "a.mp4"), "size": [8, 8]}
    ingest(config, "memory://bucket/store")
    assert raydata.verify("memory://bucket/store") == []
    remote, local = raydata.open("memory://bucket/store"), ingest(config, tmp_path / "store")
    assert plain(epoch(remote, 1)) == plain(epoch(local, 1))


@pytest.mark.parametrize("pattern", ["*.a", "*/*.a", "**/*.a", "d/?.[ab]", "d/[!x].*", "**/y*"])
def test_globs_match_what_python_matches(tmp_path, pattern):
    for name in ("x.a", "y.b", "d/x.a", "d/y.b", "d/e/y y.a", "d/.hidden.a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = sorted(glob.glob(f"{tmp_path}/{pattern}", recursive=True))
    assert [file.uri for file in expand(f"{tmp_path}/{pattern}").files] == expected
