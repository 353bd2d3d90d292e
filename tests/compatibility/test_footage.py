"""The videos and episodes that a release stored keep their numbers and their splits."""

from pathlib import Path

import pytest
from compatibility import observe
from compatibility.released import RELEASES, needs_here, recorded_names, unpack
from helpers import ingest

import raydata
from raydata.kinds.episodes.catalog import EpisodeCatalog
from raydata.kinds.video.catalog import VideoCatalog

pytestmark = [needs_here, pytest.mark.usefixtures("spare_decoder", "no_report_page")]
NAMES = ("video", "video-index", "video-segments", "video-tars", "episodes", "episodes-rlds")
STORES = [pair for pair in recorded_names("stores", "stores") if pair[1] in NAMES]


@pytest.fixture
def here(release, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(release, "stores", tmp_path))
    return Path(observe.HERE)


def numbers(data):
    """The number and the split of each sample, by its name."""
    result = {}
    for split in data.splits:
        if data.kind == "video":
            catalog = VideoCatalog(data, split)
            names = [catalog.describe(catalog.video(row)) for row in range(len(catalog.table))]
            lasting = catalog.sample_ids
        else:
            catalog = EpisodeCatalog(data.shards, data.content, split)
            names = catalog.table["name"].to_pylist()
            lasting = catalog.episode_ids
        result |= {name: (number, split) for name, number in zip(names, lasting, strict=True)}
    return result


@pytest.mark.parametrize(("release", "name"), STORES)
def test_an_ingest_knows_every_sample_of_a_release(release, name, here):
    before = numbers(raydata.open(here / "stores" / name))
    overrides = ["cache_size=[64, 64]"]  # an option of batches, so that a version is counted
    overrides += ["on_overlap=keep"] * (name == "video-segments")
    data = ingest(here / f"sources/{name}.yaml", here / "stores" / name, overrides=overrides)
    assert (data.version, data.changes_since(1), numbers(data)) == (2, [], before)


@pytest.mark.parametrize("release", RELEASES)
def test_the_videos_and_classes_of_a_release_may_be_renamed_at_once(release, here):
    released = raydata.open(here / "stores/video")
    before = numbers(released)
    assert len(released.splits) == 2
    for path in before:
        Path(path).rename(path.replace(".mp4", "-b.mp4"))
    (here / "sources/clips/cat").rename(here / "sources/clips/ant")
    data = ingest(here / "sources/video.yaml", here / "stores/video")
    assert data.classes == ["cat", "dog", "ant"]
    assert numbers(data) == {
        path.replace(".mp4", "-b.mp4").replace("/cat/", "/ant/"): place
        for path, place in before.items()
    }
