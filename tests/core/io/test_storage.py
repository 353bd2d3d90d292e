import errno
import glob

import fsspec
import pytest
from footage import write_video
from fsspec.implementations.memory import MemoryFileSystem
from helpers import epoch, ingest, plain

import raydata
from raydata.core.io import storage
from raydata.core.io.inputs import expand, glob_to_regex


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


@pytest.mark.slow
def test_a_store_on_another_filesystem_reads_like_a_local_one(tmp_path):
    config = {"kind": "video", "index_paths": write_video(tmp_path / "a.mp4"), "size": [8, 8]}
    ingest(config, "memory://bucket/store")
    assert raydata.verify("memory://bucket/store") == []
    remote = raydata.open("memory://bucket/store")
    local = ingest(config, tmp_path / "store")
    assert plain(epoch(remote, 1)) == plain(epoch(local, 1))


@pytest.mark.parametrize("pattern", ["*.a", "*/*.a", "**/*.a", "d/?.[ab]", "d/[!x].*", "**/y*"])
def test_globs_match_what_python_matches(tmp_path, pattern):
    for name in ("x.a", "y.b", "d/x.a", "d/y.b", "d/e/y y.a", "d/.hidden.a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = sorted(glob.glob(f"{tmp_path}/{pattern}", recursive=True))
    assert [file.uri for file in expand(f"{tmp_path}/{pattern}").files] == expected


def test_two_stars_within_a_name_cross_folders():
    names = ["x.a", "d/x.a", "d/e/x.a", "d/x.b"]
    assert [*filter(glob_to_regex("**.a").fullmatch, names)] == names[:3]
    assert [*filter(glob_to_regex("d**x.a").fullmatch, names)] == names[1:3]


@pytest.mark.parametrize(
    "uri",
    [
        "s3://bucket/a:b@c?endpoint_override=host:9000&scheme=http",
        "http://host:8000/photo@2x.mp4",
        "abfs://container@account.dfs.core.windows.net/a",
        "/data/a?key=b",
    ],
)
def test_a_uri_without_a_secret_stays_as_it_is(uri):
    assert storage.absolute(uri) == uri


@pytest.mark.parametrize("refusal", [NotImplementedError(), OSError(errno.ENOSYS, "No rename")])
def test_a_store_can_be_written_where_there_is_no_rename(tmp_path, monkeypatch, refusal):
    def refuse(*args, **options):
        raise refusal

    monkeypatch.setattr(Flaky, "mv", refuse)
    (tmp_path / "rows.csv").write_text("x,y\n1,0\n2,1\n")
    config = {"kind": "table", "path": tmp_path / "rows.csv", "target": "y"}
    ingest(config, out := f"flaky://b/{tmp_path.name}")
    assert plain(epoch(raydata.open(out), 2)) == plain(epoch(ingest(config, tmp_path / "store"), 2))
    assert not [file for file in storage.list_files(out) if storage.PARTIAL_PREFIX in file.uri]
