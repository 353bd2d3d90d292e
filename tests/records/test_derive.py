import functools
import hashlib
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from footage import damage, decode_all, ffmpeg, numbers_in, write_video
from helpers import epoch, ingest
from robots import write_lerobot

import raydata
from raydata.records.derived import results as derive_results

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

VIDEOS = 6
CLIPS = {"kind": "video", "size": [64, 96], "clip_len": 4, "frame_skip": 1, "clip_sampling": "even"}
HERE = {"num_actors": 0, "progress": False}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Video `n` has `20 + 2n` frames, so the numbers in its middle clip tell it from the others."""
    folder = tmp_path_factory.mktemp("originals")
    for number in range(VIDEOS + 1):
        write_video(folder / f"{number}.mp4", 20 + 2 * number, seed=number)
    return folder


@pytest.fixture
def videos(originals, tmp_path):
    for number in range(VIDEOS):
        folder = tmp_path / "videos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(originals / f"{number}.mp4", folder)
    return tmp_path / "videos"


def store_of(videos, **options):
    return ingest(CLIPS | {"index_paths": videos} | options, videos.parent / "store")


def frame_numbers(batch):
    return numbers_in(batch["video"].numpy())


def noted(folder, function, batch):
    """Leaves a file for each sample, so that work is counted in any process."""
    for clip in batch["video"].numpy():
        Path(folder, hashlib.sha256(clip.tobytes()).hexdigest()).touch()
    return function(batch)


@pytest.fixture
def work(tmp_path):
    class Work:
        folder = tmp_path / "work"

        def of(self, function):
            return functools.partial(noted, self.folder, function)

        def count(self):
            """The samples since the last call."""
            return len([path.unlink() for path in self.folder.iterdir()])

    Work.folder.mkdir()
    return Work()


def require_own_values(batches):
    for batch in batches:
        assert torch.equal(batch["numbers"], torch.from_numpy(frame_numbers(batch)))


def test_each_clip_has_its_own_value_and_samples_their_reduction(videos):
    data = store_of(videos, clips_per_video=3)
    data = data.derive("numbers", frame_numbers, batch_size=4, **HERE)
    data = data.derive("last", lambda batch: batch["numbers"][:, -1], reduce="max", **HERE)
    batches = epoch(data, 6)
    require_own_values(batches)
    assert all(torch.equal(batch["last"], batch["numbers"][:, -1]) for batch in batches)
    rows = data.samples().to_pylist()
    assert all(row["last"] == row["frames"] - 1 and row["numbers"] == "int64 [4]" for row in rows)

    with pytest.raises(raydata.ConfigError, match="derived for 3 clips"):
        epoch(data.with_options(clips_per_video=2), 2)
    (batch,) = epoch(data.with_options(clips_per_video=2, keys=["last"]), 12)
    assert sorted(batch["last"].tolist()) == sorted(2 * [row["last"] for row in rows])


def test_only_new_samples_and_changed_functions_or_options_cost_work(videos, originals, work):
    def derive(function=frame_numbers, **options):
        data = store_of(videos, **options).derive("numbers", work.of(function), **HERE)
        return work.count(), data

    count, first = derive()
    assert count == VIDEOS
    count, second = derive(augment={"flip": 0.5})
    assert count == 0 and second.manifest["content_id"] == first.manifest["content_id"]
    (videos / "a/0.mp4").rename(videos / "b/renamed.mp4")
    shutil.copy(originals / f"{VIDEOS}.mp4", videos / "a/2.mp4")
    count, data = derive()
    assert count == 1
    require_own_values(epoch(data, 2, shuffle=False))
    assert derive(clip_len=3)[0] == VIDEOS
    assert derive(lambda batch: frame_numbers(batch) + 1)[0] == VIDEOS


def test_a_changed_column_costs_work_only_if_the_function_read_it(videos, work):
    data = store_of(videos)
    paths = data.samples()["path"]

    def lengths(captions, other):
        joined = data.join({"path": paths, "caption": captions, "other": [other] * VIDEOS})
        function = work.of(lambda batch: [len(caption) for caption in batch["caption"]])
        return joined.derive("length", function, **HERE).samples()["length"].to_pylist()

    assert lengths(["a"] * VIDEOS, 1) == [1] * VIDEOS and work.count() == VIDEOS
    assert lengths(["a"] * VIDEOS, 2) == [1] * VIDEOS and work.count() == 0
    assert lengths(["abc"] + ["a"] * (VIDEOS - 1), 2)[:2] == [3, 1] and work.count() == 1


def test_a_video_that_fails_gets_no_value_and_is_tried_again(videos, originals, work):
    data = store_of(videos, max_bad_fraction=0.5)
    damage(videos / "a/2.mp4")
    with pytest.warns(UserWarning, match=r"1 of 6 videos could not be read.*2\.mp4"):
        derived = data.derive("numbers", work.of(frame_numbers), batch_size=4, **HERE)
    missing = [row["path"] for row in derived.samples().to_pylist() if row["numbers"] is None]
    assert missing == [str(videos / "a/2.mp4")] and work.count() == VIDEOS - 1
    for shuffle in (True, False):
        decoded = epoch(derived, 3, shuffle=shuffle)
        require_own_values(decoded)
        stored = epoch(derived.with_options(keys=["numbers"]), 3, shuffle=shuffle)
        assert [b["numbers"].tolist() for b in stored] == [b["numbers"].tolist() for b in decoded]

    with pytest.raises(raydata.RunError, match="past max_bad_fraction"):
        strict = type(data)(
            data.uri, data.manifest, data.config.model_copy(update={"max_bad_fraction": 0})
        )
        strict.derive("numbers", work.of(frame_numbers), **HERE)
    shutil.copy(originals / "2.mp4", videos / "a")
    require_own_values(epoch(data.derive("numbers", work.of(frame_numbers), **HERE), 3))
    assert work.count() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.bool], ids=str)
def test_arrays_keep_shape_and_type_and_load_without_the_videos(videos, dtype):
    def encode(batch):
        return batch["video"][:, :, ::16, ::16].to(dtype)

    data = store_of(videos).derive("latent", encode, **HERE)
    expected = epoch(data, 2)
    assert all(torch.equal(batch["latent"], encode(batch)) for batch in expected)
    shutil.rmtree(videos)
    latents = data.with_options(keys=["latent", "label", "path"])
    with raydata.Loader(latents, 2) as loader:
        quick = list(loader)
        assert loader.num_actors == 0
    for batches in (quick, epoch(latents, 2, transform=lambda sample, _: sample)):
        for batch, decoded in zip(batches, expected, strict=True):
            assert list(batch) == ["latent", "label", "path"] and batch["path"] == decoded["path"]
            assert batch["latent"].dtype == dtype and batch["latent"].shape == (2, 4, 4, 6, 3)
            assert torch.equal(batch["latent"], decoded["latent"])
            assert torch.equal(batch["label"], decoded["label"])


def test_texts_and_missing_values_come_back(videos):
    def caption(batch):
        return [None if number == 9 else "é" * number for number in frame_numbers(batch)[:, 0]]

    for clips in (1, 2):
        data = store_of(videos, clips_per_video=clips).derive("caption", caption, **HERE)
        for batch in epoch(data, 4, shuffle=False):
            assert batch["caption"] == caption(batch)


def test_latents_have_their_buckets_shape(videos, work):
    ffmpeg("-i", videos / "a/0.mp4", "-vf", "transpose", videos / "a/upright.mp4")
    buckets = [{"size": [16, 24], "batch_size": 2}, {"size": [24, 16], "clip_len": 2}]
    encode = work.of(lambda batch: batch["video"][..., ::4, ::4, 0].half())
    data = store_of(videos, buckets=buckets).derive("latent", encode, **HERE)
    assert work.count() == VIDEOS + 1
    decoded = epoch(data, 1)
    stored = epoch(data.with_options(keys=["latent"]), 1)
    assert {tuple(batch["latent"].shape) for batch in stored} == {(2, 4, 4, 6), (1, 2, 6, 4)}
    for batch, expected in zip(stored, decoded, strict=True):
        assert torch.equal(batch["latent"], expected["video"][..., ::4, ::4, 0].half())
    with pytest.raises(raydata.ConfigError, match="would meet in one batch"):
        raydata.Loader(data, 2)

    buckets[1]["clip_len"] = 3
    buckets[0]["batch_size"] = 3
    store_of(videos, buckets=buckets).derive("latent", encode, **HERE)
    assert work.count() == 1


def test_the_measures_agree_with_ffmpegs_grey_frames(videos):
    write_video(videos / "a/short.mp4", 2)
    data = store_of(videos).derive("brightness", **HERE).derive("motion", **HERE)
    for batch in epoch(data, 1, shuffle=False):
        frames = decode_all(batch["path"][0], (64, 96), "format=gray")[..., 0] / 255
        clip = batch["frame_indices"][0].numpy()
        assert batch["brightness"].item() == pytest.approx(frames[clip].mean(), abs=0.01)
        changes = np.abs(np.diff(frames[np.unique(clip)], axis=0))
        assert batch["motion"].item() == pytest.approx(changes.mean(), abs=0.003)


def test_each_step_of_an_episode_has_its_own_value(tmp_path):
    write_lerobot(tmp_path / "robot", "v2.1")
    data = ingest({"kind": "episodes", "path": tmp_path / "robot"}, tmp_path / "store")
    camera = data.cameras[0]

    def seen(batch):
        return numbers_in(batch[camera].numpy())[:, None]

    data = data.derive("seen", seen, batch_size=7, **HERE).derive("motion", **HERE)
    assert min(data.samples()["motion"].to_pylist()) > 0.005
    decoded = epoch(data, 16)
    stored = epoch(data.with_options(keys=["seen", "action"]), 16)
    for batch, expected in zip(stored, decoded, strict=True):
        assert camera not in batch and torch.equal(batch["action"], expected["action"])
        assert batch["seen"].tolist() == seen(expected).tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: [1], "1 values for a batch of 2"),
        (lambda batch: {"score": [1, 2]}, "a dict.*once for each"),
        (lambda batch: (torch.ones(2), torch.zeros(2)), "a tuple.*torch.stack"),
        (lambda batch: {1, 2}, "returned {1, 2}"),
        ("blur", "no built-in measure .motion or brightness"),
        (lambda batch: [object(), object()], "holds no numbers"),
        (lambda batch: [1, "a"][: len(batch["video"])], "both numbers and text"),
        (
            lambda batch: [np.ones(2), np.ones(2, np.float16)][: len(batch["video"])],
            "float16 and float64",
        ),
        (lambda batch: batch["vidoe"], "KeyError: 'vidoe'"),
        (None, "no built-in measure .motion or brightness"),
    ],
)
def test_a_function_that_makes_no_column_is_refused_every_time(videos, function, message):
    data = store_of(videos)
    for _ in range(2):
        with pytest.raises(raydata.RaydataError, match=message):
            data.derive("column", function, batch_size=2, **HERE)


def test_merged_and_pruned_results_stay_whole(videos, work, monkeypatch):
    monkeypatch.setattr(derive_results, "_MAX_SMALL_PIECES", 2)
    store = videos.parent / "store"
    store_of(videos).derive("numbers", lambda batch: frame_numbers(batch) * 3, **HERE)
    data = store_of(videos).derive("numbers", work.of(frame_numbers), batch_size=1, **HERE)
    assert work.count() == VIDEOS
    ingest(CLIPS | {"index_paths": videos}, store, prune=True)
    assert len(list(store.glob("shards/*.bin"))) == 1
    again = raydata.open(store).derive("numbers", work.of(frame_numbers), **HERE)
    assert work.count() == 0 and again.fingerprint == data.fingerprint
    require_own_values(epoch(again, 3, shuffle=False))


KILLED = """
import os, signal, sys, raydata
def first_frame(batch):
    if os.access("fatal", os.F_OK) and batch["path"][0].endswith("1.mp4"):
        os.kill(os.getpid(), signal.SIGKILL)
    return batch["frame_indices"][:, 0]
data = raydata.open("store").derive("first", first_frame, batch_size=1, num_actors=0)
print(data.samples()["first"].to_pylist())
"""


@pytest.mark.slow
def test_a_killed_run_goes_on(videos, tmp_path):
    store_of(videos)
    run = functools.partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "fatal").touch()
    assert run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    (tmp_path / "fatal").unlink()
    done = run([sys.executable, "-c", KILLED])
    assert "derived for 3 videos, and reused for 3" in done.stderr
    assert done.stdout == "[8, 10, 12, 9, 11, 13]\n"


ON_RAY = """
import os, ray, raydata
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, log_to_driver=False)

class Model:
    def __init__(self):
        self.calls = 0

    def __call__(self, batch):
        self.calls += 1
        on_gpu = len(ray.get_gpu_ids())
        return [[os.getpid(), on_gpu, self.calls, int(batch["frame_indices"][0, 0])]]

data = raydata.open("store").derive("motion", num_actors=1)
data = data.derive("facts", Model, num_gpus=1, batch_size=1)
(batch,) = raydata.Loader(data.with_options(keys=["facts", "motion"]), 6, shuffle=False)
processes, on_gpu, calls, firsts = batch["facts"].T.tolist()
print(os.getpid() not in processes, on_gpu, sorted(calls), firsts, batch["motion"].tolist())
try:
    data.derive("other", Model, num_gpus=2)
except raydata.ConfigError as error:
    print(error)
"""


@pytest.mark.slow
def test_actors_on_cpus_and_on_a_logical_gpu_load_a_class_once(videos, tmp_path):
    store_of(videos)
    done = subprocess.run(
        [sys.executable, "-c", ON_RAY], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    shutil.rmtree(tmp_path / "store")
    motion = store_of(videos).derive("motion", **HERE).samples()["motion"].to_pylist()
    assert f"True {[1] * 6} [1, 2, 3, 4, 5, 6] [8, 10, 12, 9, 11, 13] {motion}\n" in done.stdout
    assert "No node has num_gpus=2" in done.stdout
