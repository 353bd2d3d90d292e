"""Each ingest that changes something is a version, which opens for as long as it is kept."""

import json
import shutil

import pytest
from footage import write_video
from helpers import cli, epoch, ingest, plain

import raydata
from raydata.core.store import publishing
from raydata.core.store.shards import write_checked
from raydata.core.store.versions import Changes
from raydata.kinds.video.store import VideoStore


class Days:
    """A folder of videos that gains one each day, and its store."""

    def __init__(self, folder):
        self.raw = folder / "raw"
        self.out = folder / "store"
        self.config = {"kind": "video", "index_paths": self.raw, "size": [8, 8], "clip_len": 2}
        self.batches = {}

    def add(self, day):
        write_video(self.raw / f"{day}.mp4", 4, seed=day)

    def ingest(self, **options):
        data = ingest(self.config, self.out, **options)
        self.batches[data.version] = plain(epoch(data, 1))
        return data

    def play(self, count):
        stores = []
        for day in range(count):
            self.add(day)
            stores.append(self.ingest())
        return stores

    def opens_whole(self, version):
        return plain(epoch(raydata.open(self.out, version), 1)) == self.batches[version]


@pytest.fixture
def days(tmp_path):
    return Days(tmp_path)


def test_each_change_is_a_version_that_gives_its_own_batches(days):
    assert [data.version for data in days.play(3)] == [1, 2, 3]
    assert all(map(days.opens_whole, (1, 2, 3)))
    latest = raydata.open(days.out)
    assert (latest.version, latest.kept_versions()) == (3, [1, 2, 3])
    assert latest.with_options(clip_len=3).at_version(1).config.clip_len == 3
    with pytest.raises(raydata.StoreError, match=r"Version 4 .* does not exist.*: 1, 2, 3\."):
        raydata.open(days.out, version=4)
    for version in (0, -1, "1", True):
        with pytest.raises(raydata.ConfigError, match="numbered from 1"):
            raydata.open(days.out, version=version)


def test_only_other_batches_make_a_version(days, capsys):
    days.play(1)
    assert days.ingest(progress=True).version == 1
    assert "still version 1" in capsys.readouterr().err
    days.config["index_paths"] = shutil.move(days.raw, days.raw.with_name("moved"))
    assert days.ingest().version == days.ingest(fresh=True).version == 1
    days.config["size"] = [4, 4]
    assert days.ingest(progress=True).version == 2
    assert "version 2: `size` was changed" in capsys.readouterr().err
    assert days.opens_whole(1)


def test_prune_keeps_the_pinned_versions_and_says_why(days, capsys):
    first, _, _ = days.play(3)
    first.pin("version 7 of the model fraud", "fraud")
    assert days.ingest(prune=True, progress=True).kept_versions() == [1, 3]
    said = capsys.readouterr().err
    assert "kept version 1 for version 7 of the model fraud" in said
    assert days.opens_whole(1) and days.opens_whole(3)
    with pytest.raises(raydata.StoreError, match=r"Version 2 .* was pruned"):
        raydata.open(days.out, version=2)
    lines = cli("info", days.out, "--rows=0").stdout
    assert "version 2 (pruned)" in lines and "used by version 7 of the model fraud" in lines

    (pin,) = (days.out / "pins").iterdir()
    assert f"delete {pin} to let it go" in said
    pin.unlink()
    assert days.ingest(prune=True).kept_versions() == [3]


def test_a_pin_ends_with_its_user_but_not_when_that_has_moved(days, tmp_path):
    for name, data in zip(("deleted", "moved"), days.play(3), strict=False):
        user = tmp_path / name / "user.json"
        user.parent.mkdir()
        user.touch()
        data.pin(name, name, lasts_while=str(user))
    (tmp_path / "deleted/user.json").unlink()
    (tmp_path / "moved").rename(tmp_path / "elsewhere")
    assert days.ingest(prune=True).kept_versions() == [2, 3]


def test_a_store_without_versions_is_version_1_and_is_kept_for_its_unknown_users(days):
    (first,) = days.play(1)
    # The memory stays, since only the catalogs of real releases can do without it.
    newer_keys = ("version", "since", "history")
    released = {key: value for key, value in first.manifest.items() if key not in newer_keys}
    write_checked(str(days.out / "manifest.json"), released)
    shutil.rmtree(days.out / "versions")
    assert raydata.open(days.out, version=1).kept_versions() == [1]
    days.add(1)
    assert days.ingest(prune=True).kept_versions() == [1, 2]
    assert days.opens_whole(1)


@pytest.mark.parametrize("lost", ["manifest.json", "versions/2.json"])
def test_either_copy_of_the_latest_manifest_restores_the_other(days, lost):
    days.play(2)
    (days.out / lost).write_text("{")
    assert days.ingest().version == 2
    (days.out / lost).unlink()
    assert days.ingest().version == 2
    assert json.loads((days.out / lost).read_text())["version"] == 2


def test_without_a_whole_manifest_only_a_fresh_ingest_goes_on_and_reuses_no_number(days):
    days.play(2)
    for name in ("manifest.json", "versions/2.json"):
        (days.out / name).write_text("{")
    with pytest.raises(raydata.StoreError, match="`--fresh`"):
        days.ingest()
    data = days.ingest(fresh=True)
    assert (data.version, data.changes_since(1)) == (3, ["version 3 was ingested afresh"])


def test_an_ingest_that_is_overtaken_goes_on_from_the_other_one(days, monkeypatch):
    days.play(1)
    build = publishing._build

    def overtaken(*arguments):
        built = build(*arguments)
        monkeypatch.undo()
        assert ingest(days.config | {"clip_len": 3}, days.out).version == 2
        return built

    monkeypatch.setattr(publishing, "_build", overtaken)
    days.add(1)
    assert days.ingest().version == 3
    assert raydata.open(days.out, version=2).config.clip_len == 3


def test_an_ingest_leaves_the_store_of_a_later_release_alone(days, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(VideoStore, "format_version", 99)
        days.play(1)
    with pytest.raises(raydata.StoreError, match="Upgrade raydata"):
        days.ingest()


def test_changes_that_may_count_a_sample_twice_are_called_sums(days):
    assert days.play(3)[-1].changes_since(1) == ["2 videos were added"]
    (days.raw / "2.mp4").unlink()
    data = days.ingest()
    assert data.changes_since(3) == ["1 video was removed"]
    assert data.changes_since(1) == [
        "2 videos were added",
        "1 video was removed",
        "these are the sums of 3 ingests",
    ]


def test_changes_add_up_in_words():
    total = Changes(unit="histories", added=1) + Changes(unit="histories", removed=1200, moved=2)
    assert total.in_words() == [
        "1 history was added",
        "1,200 histories were removed",
        "2 histories were moved to another split",
    ]
