"""A derived value is reused exactly while all that its function read is unchanged."""

import copy
import functools
import glob
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from footage import write_video
from helpers import ingest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import raydata
from raydata.records.derived import results

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

VIDEOS = 4
FOLDER = Path("weights")
NAME = "model"
LOADED = {}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for number in range(VIDEOS):
        write_video(folder / f"{number}.mp4", 4, seed=number)
    return folder


@pytest.fixture
def data(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(videos, "videos")
    FOLDER.mkdir()
    save_weights(1)
    config = {"kind": "video", "index_paths": tmp_path / "videos", "size": [16, 16], "clip_len": 2}
    return ingest(config, tmp_path / "store")


@pytest.fixture
def derive(capfd):
    def run(data, function):
        """The values, and how many of them were computed."""
        view = data.derive("value", function, batch_size=1, num_actors=0)
        count = capfd.readouterr().err.rpartition("derived for ")[2].split()[0]
        return view.samples()["value"].to_pylist(), int(count)

    return run


def save_weights(value):
    torch.save(torch.tensor(value), "weights/model.pt")
    save_file({"value": torch.tensor(value)}, "weights/model.safetensors")
    Path(f"weights/step{value}.txt").touch()
    Path("config.json").write_text(json.dumps({"weights": "weights/model.pt"}))


def mapped():
    with safe_open(f"weights/{NAME}.safetensors", "pt") as file:
        return file.get_tensor("value").item()


LOADERS = {
    "literal": lambda: torch.load("weights/model.pt"),
    "joined": lambda: torch.load(FOLDER / f"{NAME}.pt"),
    "configured": lambda: torch.load(json.loads(Path("config.json").read_text())["weights"]),
    "native": lambda: load_file(f"weights/{NAME}.safetensors")["value"].item(),
    "mapped": mapped,
    "listed": lambda: len(glob.glob("weights/step*")),
}


class Eager:
    def __init__(self, load):
        self.value = int(load())

    def __call__(self, batch):
        return [self.value]


class Lazy:
    def __init__(self, load):
        self.load = load
        self.value = None

    def __call__(self, batch):
        self.value = self.value or int(self.load())
        return [self.value]


@pytest.mark.parametrize(
    ("loader", "is_lazy"),
    [*((name, False) for name in LOADERS), ("joined", True), ("native", True)],
)
def test_new_weights_are_used_and_equal_ones_cost_nothing(data, derive, loader, is_lazy):
    function = Lazy(LOADERS[loader]) if is_lazy else functools.partial(Eager, LOADERS[loader])
    assert derive(data, function) == ([1] * VIDEOS, VIDEOS)
    shutil.move(FOLDER, "old")
    shutil.copytree("old", FOLDER, copy_function=shutil.copy)
    assert derive(data, function) == ([1] * VIDEOS, 0)
    save_weights(2)
    assert derive(data, function) == ([2] * VIDEOS, VIDEOS)


def test_a_videos_own_file_costs_that_video_alone_also_after_a_merge(data, derive, monkeypatch):
    monkeypatch.setattr(results, "_MAX_SMALL_PIECES", 1)

    def caption(batch):
        path = batch["path"][0] + ".txt"
        return [Path(path).read_text() if os.path.exists(path) else "none"]

    Path("videos/0.mp4.txt").write_text("a")
    assert derive(data, caption) == (["a", "none", "none", "none"], VIDEOS)
    Path("videos/0.mp4.txt").write_text("b")
    assert derive(data, caption) == (["b", "none", "none", "none"], 1)
    Path("videos/2.mp4.txt").write_text("c")
    assert derive(data, caption) == (["b", "none", "c", "none"], 1)
    Path("videos/0.mp4.txt").unlink()
    assert derive(data, caption) == (["none", "none", "c", "none"], 1)


def test_a_model_in_a_global_is_reused_and_its_old_weights_are_never_kept(data, derive):
    def score(batch):
        if not LOADED:
            LOADED["value"] = int(LOADERS["joined"]())
        return [LOADED["value"]]

    assert derive(data, score) == ([1] * VIDEOS, VIDEOS)
    assert derive(data, score) == ([1] * VIDEOS, 0)
    save_weights(2)
    with pytest.raises(raydata.RunError, match=r"model\.pt changed after score read it"):
        derive(data, score)
    LOADED.clear()
    assert derive(data, score) == ([2] * VIDEOS, VIDEOS)


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch["extra"] if "extra" in batch else [0],  # noqa: SIM401
        lambda batch: batch.get("extra", [0]),
        lambda batch: dict(batch).get("extra", [0]),
        lambda batch: batch.copy().pop("extra", [0]),
        lambda batch: copy.deepcopy(batch).get("extra", [0]),
        lambda batch: (batch | {"other": 1}).get("extra", [0]),
    ],
)
def test_a_column_that_appears_or_changes_is_noticed(data, derive, function):
    paths = data.samples()["path"]
    assert derive(data, function) == ([0] * VIDEOS, VIDEOS)
    for values, count in (([1, 2, 3, 4], VIDEOS), ([1, 2, 3, 9], 1)):
        assert derive(data.join({"path": paths, "extra": values}), function) == (values, count)


def test_a_size_that_the_cache_lacks_is_decoded_from_the_sources(data, tmp_path):
    cached = ingest(data.config.given() | {"cache": "raw"}, tmp_path / "cached")
    views = [
        store.derive("brightness", options={"size": [8, 8]}, num_actors=0, progress=False)
        for store in (data, cached)
    ]
    assert views[0].samples()["brightness"] == views[1].samples()["brightness"]
    assert views[1].config.cache == "raw"


def test_new_weights_in_the_working_folder_of_a_ray_job_are_used(data, derive, monkeypatch):
    os.makedirs("/tmp/ray", exist_ok=True)
    with tempfile.TemporaryDirectory(dir="/tmp/ray") as session, monkeypatch.context() as patch:
        working_folder = Path(session, "runtime_resources/working_dir_files/_ray_pkg_0")
        (working_folder / FOLDER).mkdir(parents=True)
        patch.chdir(working_folder)
        for value in (1, 2):
            save_weights(value)
            function = functools.partial(Eager, LOADERS["joined"])
            assert derive(data, function) == ([value] * VIDEOS, VIDEOS)
