"""A clip's `audio` is the sound of its span, whichever way its frames are chosen and read."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from failing_bucket import serving
from flashes import FLASHES, FPS, FRAMES, RATE, SIDE, X264, decibels, played, write_clicks
from footage import ffmpeg, write_video
from helpers import epoch, ingest, plain, write_jsonl, write_tar
from PIL import Image

import raydata
from raydata.core.cluster.isolation import sharing_child
from raydata.kinds.video.view import VideoObjective
from raydata.media import soundtracks
from raydata.tasks.jobs import Job

pytestmark = pytest.mark.usefixtures("one_decoder", "no_report_page")

EXACT_AAC = f"{X264} -c:a aac -ar 44100 -aac_pns 0"
CONFIG = {"kind": "video", "size": [SIDE, SIDE], "clip_len": 8, "audio": {}, "label_type": "none"}
PER_FRAME = RATE // FPS


@pytest.fixture(scope="module")
def one_decoder():
    with sharing_child():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    write_clicks(folder / "a.mp4", EXACT_AAC)
    write_clicks(folder / "b.mp4", f"{X264} -c:a libmp3lame", seed=1)
    write_clicks(folder / "c.ts", f"{X264} -c:a mp2", seed=2, sound_from=0.5)
    write_video(folder / "silent.mp4")
    return folder


@pytest.fixture(scope="module")
def true(folder):
    return {name: played(folder / name)[0] for name in ("a.mp4", "b.mp4", "c.ts")}


@pytest.fixture(scope="module")
def data(folder, tmp_path_factory, one_decoder):
    return ingest(CONFIG | {"index_paths": folder}, tmp_path_factory.mktemp("store"))


def clips_of(data, size=1, **options):
    """Each sample, with the name of its file."""
    for batch in epoch(data, size, **options):
        for row, path in enumerate(batch["path"]):
            clip = {key: np.asarray(value[row]) for key, value in batch.items()}
            yield path.rpartition("/")[2], clip


def assert_plays(clip, true, least_decibels=60):
    """What the mask lets through is the file's sound from the first timestamp on."""
    first = round(clip["timestamps"][0] * RATE)
    heard = np.flatnonzero(clip["audio_mask"])
    assert not clip["audio"][:, ~clip["audio_mask"]].any()
    # A resampler has to make up what lies beyond a file's ends.
    inner = heard[40:-40]
    assert decibels(clip["audio"][0, inner], true[first + inner]) > least_decibels


@pytest.mark.parametrize(
    ("options", "frames"),
    [({}, 16), ({"frame_spacing": "stride", "frame_skip": 3}, 22), ({"fps": 10}, 20)],
)
def test_audio_is_exactly_the_span_of_the_clip(data, true, options, frames):
    for name, clip in clips_of(data.with_options(clips_per_video=4, **options), 4):
        assert clip["audio"].shape == (1, frames * PER_FRAME)
        assert (clip["audio"].dtype, clip["audio_mask"].dtype) == (np.float32, bool)
        assert np.allclose(clip["timestamps"], clip["frame_indices"] / FPS)
        if name == "silent.mp4":
            assert not clip["audio_mask"].any() and not clip["audio"].any()
            continue
        assert_plays(clip, true[name])
        times = clip["timestamps"][0] + np.arange(frames * PER_FRAME) / RATE
        assert clip["audio_mask"][times >= (0.5 if name == "c.ts" else 0)].all()
        assert name != "c.ts" or not clip["audio_mask"][times < 0.48].any()
    assert data.report["counts"]["without_sound"] == 1


def test_spread_frames_have_all_the_sound_between_them_unless_seconds_cut_it(data, true):
    spread = data.with_options(frame_spacing="segments")
    clip = dict(clips_of(spread))["a.mp4"]
    assert clip["audio"].shape == (1, FRAMES * PER_FRAME)
    assert clip["audio_mask"].sum() == (np.ptp(clip["frame_indices"]) + 1) * PER_FRAME
    assert_plays(clip, true["a.mp4"])
    cut = dict(clips_of(spread.with_options(audio={"seconds": 0.5})))["a.mp4"]
    assert np.allclose(cut["audio"], clip["audio"][:, : RATE // 2], atol=1e-6)


def test_rate_and_channels_change_without_an_ingest(data, folder):
    clip = dict(clips_of(data.with_options(audio={"rate": 22_050, "channels": 2})))["b.mp4"]
    first = round(clip["timestamps"][0] * 22_050)
    true = played(folder / "b.mp4", 22_050, 2)[:, first : first + 16 * 882]
    assert decibels(clip["audio"], true) > 60
    assert "audio" not in epoch(data.with_options(audio=None), 4)[0]
    with pytest.raises(raydata.ConfigError, match=r"track.*Ingest again"):
        data.with_options(audio={"track": 1})


@pytest.mark.parametrize("cache", ["none", "raw", "compact"])
def test_segments_are_padded_or_looped_within_their_own_sound(
    cache, folder, true, tmp_path, monkeypatch
):
    monkeypatch.setattr(soundtracks, "_PIECE_SECONDS", 0.15)
    shutil.copy(folder / "a.mp4", tmp_path)
    rows = [{"path": "a.mp4", "start": start, "end": start + 0.4} for start in (0.6, 2.0)]
    index = write_jsonl(tmp_path / "index.jsonl", rows)
    config = CONFIG | {"index_paths": index, "start_column": "start", "end_column": "end"}
    data = ingest(config | {"clip_len": 12, "cache": cache}, tmp_path / "store")
    if cache != "none":
        (tmp_path / "a.mp4").unlink()
    for options in ({}, {"fps": 12.5}):
        padded = clips_of(data.with_options(**options), shuffle=False)
        looped = clips_of(data.with_options(on_short="loop", **options), shuffle=False)
        for row, (_, pad), (_, loop) in zip(rows, padded, looped, strict=True):
            assert np.allclose(pad["timestamps"][[0, -1]], [row["start"], row["end"] - 1 / FPS])
            assert np.array_equal(pad["audio_mask"], np.arange(24 * PER_FRAME) < 10 * PER_FRAME)
            assert_plays(pad, true["a.mp4"])
            assert loop["audio_mask"].all()
            lap = pad["audio"][0, : 10 * PER_FRAME]
            assert np.array_equal(loop["audio"][0], np.resize(lap, 24 * PER_FRAME))


@pytest.mark.parametrize("cache", ["raw", "compact"])
def test_a_cache_holds_the_sound_and_pruning_keeps_it(cache, data, folder, tmp_path):
    config = CONFIG | {"index_paths": shutil.copytree(folder, tmp_path / "raw"), "cache": cache}
    ingest(config, tmp_path / "store")
    cached = ingest(config, tmp_path / "store", prune=True)
    assert cached.report["tasks"]["done"] == 0
    uncached = cached.with_options(cache="none")
    assert cached.fingerprint != uncached.fingerprint
    expected = list(clips_of(uncached))
    shutil.rmtree(tmp_path / "raw")
    for (_, ours), (name, clip) in zip(clips_of(cached), expected, strict=True):
        assert np.array_equal(ours["audio_mask"], clip["audio_mask"])
        assert np.allclose(ours["audio"], clip["audio"], atol=1e-3), name
    with pytest.raises(raydata.ConfigError, match="cache"):
        cached.with_options(audio={"rate": 8000})


def test_sound_is_the_same_on_any_world_size_and_with_clips_per_read(tmp_path):
    for seed in range(2):
        write_clicks(tmp_path / "raw" / f"{seed}.mp4", f"{X264} -c:a aac -b:a 48k", seed=seed)
    config = CONFIG | {"index_paths": tmp_path / "raw", "clips_per_video": 4, "clips_per_read": 2}
    data = ingest(config, tmp_path / "store")
    together = [batch["audio"] for batch in epoch(data, 4)]
    ranks = [epoch(data, 4, rank=rank, world_size=4) for rank in range(4)]
    for step, audio in enumerate(together):
        assert np.array_equal(np.concatenate([rank[step]["audio"] for rank in ranks]), audio)


def test_a_variable_frame_rate_keeps_clicks_on_their_flashes(tmp_path):
    dropped = r"-vf select=not(between(n\,22\,36))"
    path = write_clicks(tmp_path / "a.mp4", f"{EXACT_AAC} {dropped}")
    true = played(path)[0]
    data = ingest(CONFIG | {"index_paths": path, "clips_per_video": 12}, tmp_path / "store")
    lengths = set()
    for _, clip in clips_of(data, 4, shuffle=False):
        assert_plays(clip, true)
        seconds = np.ptp(clip["timestamps"]) + 1 / FPS
        lengths.add(int(clip["audio_mask"].sum()) // PER_FRAME)
        assert clip["audio_mask"].sum() >= round(seconds * RATE)
        flashes = clip["timestamps"][clip["video"][:, 4:].mean(axis=(1, 2, 3)) > 128]
        assert set(np.round(flashes * FPS)) <= set(FLASHES)
    assert lengths == {16, 31}
    for _, clip in clips_of(data.with_options(fps=10), 4, shuffle=False):
        assert clip["audio_mask"].all()
        assert_plays(clip, true)
        assert np.all(clip["timestamps"] - clip["timestamps"][0] < np.arange(8) / 10 + 0.002)


def test_a_remote_tar_has_the_sound_of_its_files(data, folder, tmp_path):
    (tmp_path / "remote").mkdir()
    members = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
    tar = write_tar(tmp_path / "remote" / "0.tar", members)
    keys = "audio", "audio_mask", "timestamps"
    with serving(tmp_path / "remote") as bucket:
        remote = ingest(CONFIG | {"index_paths": bucket.uri(tar)}, tmp_path / "store")
        (ours,) = epoch(remote, 4, shuffle=False)
    (local,) = epoch(data, 4, shuffle=False)
    assert [plain(ours[key]) for key in keys] == [plain(local[key]) for key in keys]


def test_each_bucket_has_its_own_length_and_stills_are_silent(folder, true, tmp_path):
    shutil.copy(folder / "a.mp4", tmp_path)
    write_video(tmp_path / "short.mp4", count=10)
    Image.new("RGB", (SIDE, SIDE)).save(tmp_path / "still.png")
    config = CONFIG | {"index_paths": [*tmp_path.iterdir()], "images": True, "fps": 10}
    config["buckets"] = [{"clip_len": length} for length in (1, 2, 16)]
    clips = dict(clips_of(ingest(config, tmp_path / "store"), shuffle=False))
    lengths = {name: clip["audio"].shape[1] for name, clip in clips.items()}
    assert lengths == {"still.png": 1600, "short.mp4": 3200, "a.mp4": 25_600}
    assert_plays(clips["a.mp4"], true["a.mp4"])
    assert not clips["still.png"]["audio_mask"].any()
    assert clips["still.png"]["timestamps"].tolist() == [0]


def test_other_sound_under_the_same_frames_is_other_data(tmp_path):
    path = write_clicks(tmp_path / "raw" / "a.mov", f"{X264} -c:a pcm_s16le")
    config = CONFIG | {"index_paths": tmp_path / "raw"}
    silent = ingest(config | {"audio": None}, tmp_path / "store")
    with pytest.raises(raydata.ConfigError, match="Ingest again, with `audio`"):
        silent.with_options(audio={})
    loud = ingest(config, tmp_path / "store")
    (before,) = epoch(loud, 1)
    ffmpeg(
        "-i", path, *["-c:v", "copy", "-af", "volume=0.5", "-c:a", "pcm_s16le"], tmp_path / "b.mov"
    )
    (tmp_path / "b.mov").replace(path)
    quiet = ingest(config, tmp_path / "store")
    assert quiet.fingerprint != loud.fingerprint
    assert np.allclose(2 * epoch(quiet, 1)[0]["audio"], before["audio"], atol=1e-3)


def test_damaged_sound_is_masked_and_named(folder, tmp_path):
    noisy = r"-bsf:a noise=amount=between(n\,50\,70)"
    path = write_clicks(tmp_path / "a.mp4", f"{EXACT_AAC} {noisy}")
    config = CONFIG | {"index_paths": path, "frame_spacing": "segments", "clip_len": FRAMES}
    data = ingest(config, tmp_path / "store")
    assert any("a.mp4: damaged" in warning for warning in data.report["warnings"])
    ((_, clip),) = clips_of(data)
    assert not clip["audio_mask"][round(1.2 * RATE) : round(1.55 * RATE)].any()
    assert clip["audio_mask"][2 * RATE :].all()
    assert (
        decibels(
            clip["audio"][0, 2 * RATE : -99], played(folder / "a.mp4")[0, 2 * RATE : 3 * RATE - 99]
        )
        > 60
    )


def test_a_mix_needs_one_length_of_sound(folder, true, tmp_path):
    slow = write_video(tmp_path / "slow.mp4", options="-r 10")
    sources = {
        name: CONFIG | {"index_paths": path}
        for name, path in (("clicks", folder / "a.mp4"), ("slow", slow))
    }
    unequal = ingest({"kind": "mix", "sources": sources}, tmp_path / "store")
    assert any("`audio.seconds`" in warning for warning in unequal.report["warnings"])
    with pytest.raises(raydata.ConfigError, match="audio"):
        epoch(unequal, 2)
    sources = {name: source | {"fps": 10} for name, source in sources.items()}
    mixed = ingest({"kind": "mix", "sources": sources}, tmp_path / "store")
    clips = dict(clips_of(mixed, 2, shuffle=False))
    assert_plays(clips["a.mp4"], true["a.mp4"])
    assert not clips["slow.mp4"]["audio_mask"].any()


@pytest.mark.parametrize("lengths", [[8], [4, 8]])
def test_a_model_gets_audio_of_the_length_that_it_was_trained_on(folder, tmp_path, lengths):
    """Also for slower videos, whose clips last longer."""
    buckets = [{"clip_len": length} for length in lengths] if len(lengths) > 1 else []
    config = CONFIG | {"buckets": buckets, "label_type": "number"}
    slow = write_video(tmp_path / "slow.mp4", options="-vf setpts=2.5*PTS -r 10")
    stores = {}
    for name, path in {"trained": folder / "a.mp4", "slow": slow}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"path": str(path), "label": 0.5}])
        stores[name] = ingest(config | {"index_paths": tmp_path / f"{name}.jsonl"}, tmp_path / name)
    trained = mock.Mock(data=stores["trained"], transform=None, return_value=torch.zeros(1, 1))
    job = Job(str(tmp_path / "scratch"), 1, num_actors=0)

    (scored,) = VideoObjective(stores["slow"]).batches_for(trained, "train", job)
    predict, (ticket,) = VideoObjective(stores["trained"]).plan_predictions(trained, str(slow), job)
    predict(ticket)
    (predicted,) = trained.call_args.args
    assert scored["audio"].shape == predicted["audio"].shape == (1, 1, 16 * PER_FRAME)


def test_a_column_is_derived_from_sound(data):
    derived = data.derive("heard", lambda batch: batch["audio_mask"].any(dim=1), num_actors=0)
    rows = derived.samples().to_pylist()
    assert [row["path"].rpartition("/")[2] for row in rows if not row["heard"]] == ["silent.mp4"]


def test_one_slow_video_among_many_gets_a_warning(folder, tmp_path):
    slow = write_video(tmp_path / "slow.mp4", options="-vf setpts=5*PTS -r 5")
    config = CONFIG | {"index_paths": [folder / "a.mp4", folder / "b.mp4", slow]}
    warnings = ingest(config, tmp_path / "store").report["warnings"]
    assert any("of 3.2 s, and the usual one lasts 0.64 s" in warning for warning in warnings)
