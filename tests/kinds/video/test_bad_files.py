import gc
import os
from pathlib import Path

import av
import numpy as np
import pytest
from footage import H264, HEIGHT, WIDTH, damage, decode_all, ffmpeg, write_video
from helpers import descendants, epoch, ingest, plain
from kind_cases import video_samples

import raydata
from raydata.core.errors import BadSample
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import LoadStats
from raydata.media import sources
from raydata.media.decode import decode_clip
from raydata.media.probe import probe

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    for number in range(6):
        write_video(tmp_path / "raw/class" / f"{number:02}.mp4", 60, seed=number)
    options = {"size": [16, 24], "clip_len": 25, "max_bad_fraction": 0.5}
    return {"kind": "video", "index_paths": tmp_path / "raw", **options}


def test_unusable_files_are_rejected_with_path_and_reason(config, tmp_path):
    def cut(name, options=H264):
        data = write_video(tmp_path / name, 100, options).read_bytes()
        (tmp_path / name).write_bytes(data[: len(data) * 3 // 4])

    cut("cut.mp4"), cut("cut.mkv"), cut("cut.avi"), cut("fast.mp4", f"{H264} -movflags faststart")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "tiny.mp4").write_bytes(b"x" * 1023)
    (tmp_path / "page.mp4").write_text("<html>Not found</html>" * 100)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile raw/class/00.mp4\n" + "#" * 2000)
    (tmp_path / "huge.mp4").touch()
    os.truncate(tmp_path / "huge.mp4", 10**9 + 1)
    ffmpeg("-f", "lavfi", "-i", "sine=d=2", tmp_path / "audio.mp4")
    write_video(tmp_path / "short.mp4", 49)
    reasons = {
        **dict.fromkeys(["cut.mp4", "cut.mkv", "cut.avi", "fast.mp4"], "truncated"),
        **{"gone.mp4": "missing", "empty.mp4": "empty", "tiny.mp4": "too small"},
        **{"huge.mp4": "too large", "audio.mp4": "no video", "short.mp4": "too short"},
        **{"page.mp4": "damaged", "list.mp4": "damaged"},
    }
    (tmp_path / "list.txt").write_text("\n".join([*reasons, "raw/class/00.mp4"]))
    config |= {"index_paths": tmp_path / "list.txt", "on_short": "reject"}
    config |= {"min_file_bytes": 1024, "max_file_bytes": 10**9}
    with pytest.raises(raydata.RunError, match=r"12 of 13 inputs .* max_bad_fraction=0\.5"):
        ingest(config, tmp_path / "store")
    report = ingest(config | {"max_bad_fraction": 1}, tmp_path / "store").report
    rejected = {
        Path(item["source"]).name: item["reason"].split(":")[0] for item in report["rejected"]
    }
    assert (rejected, report["rows"]) == (reasons, 1)


def test_a_corrupt_file_replays_identically_and_costs_only_its_sample(config, tmp_path, cluster):
    clean = ingest(config, tmp_path / "store")
    good = {shuffle: video_samples(epoch(clean, 6, shuffle=shuffle)[0]) for shuffle in (0, 1)}
    damage(bad := tmp_path / "raw/class/03.mp4")
    data = ingest(config, tmp_path / "store")
    assert data.report["rows"] == 6

    with raydata.Loader(data, 6, num_actors=2) as loader:
        (batch,) = list(loader)
    assert {item["source"] for item in loader.skipped} == {str(bad)}
    assert loader.skipped[0]["reason"].startswith("damaged")
    samples = video_samples(batch)
    assert [a != b for a, b in zip(samples, good[1], strict=True)] == [
        sample[0][0] == str(bad) for sample in good[1]
    ]
    assert plain(epoch(data, 6, num_actors=1)) == plain([batch])
    thirds = [video_samples(epoch(data, 6, rank=rank, world_size=3)[0]) for rank in range(3)]
    assert [sample for third in thirds for sample in third] == samples
    assert video_samples(epoch(data, 6, shuffle=False)[0]) == good[0][:3] + good[0][4:]


@pytest.mark.parametrize("fault", ["timed out", "crashed", "changed", "missing"])
def test_a_file_that_goes_bad_after_ingest_costs_one_sample(config, tmp_path, monkeypatch, fault):
    data = ingest(config | {"decode_timeout_seconds": 1}, tmp_path / "store")
    good = video_samples(epoch(data, 6, shuffle=False)[0])
    bad = tmp_path / "raw/class/03.mp4"
    if fault == "crashed":
        monkeypatch.setitem(sources.DECODERS, "pyav", "footage:crashing_decoder")
    elif fault == "changed":
        write_video(bad, 60, seed=99)
    else:
        bad.unlink()
        if fault == "timed out":
            os.mkfifo(bad)  # opening it blocks for ever
    with raydata.Loader(data, 6, shuffle=False, num_actors=0) as loader:
        assert [video_samples(batch) for batch in loader] == [good[:3] + good[4:]]
    ((path, reason),) = [(item["source"], item["reason"]) for item in loader.skipped]
    assert path == str(bad) and reason.startswith(fault)


@pytest.mark.parametrize(("lost", "message"), [(4, "past max_bad_fraction"), (6, "in a row")])
def test_a_loader_stops_when_too_many_files_fail(config, tmp_path, lost, message):
    data = ingest(config, tmp_path / "store")
    for path in sorted((tmp_path / "raw/class").iterdir())[:lost]:
        path.unlink()
    with pytest.raises(raydata.RunError, match=f"{message}.*missing"):
        epoch(data, 6)


@pytest.mark.parametrize(
    "options",
    [H264, "-c:v libx265 -x265-params log-level=none -g 12", "-c:v mpeg4", "-c:v libvpx-vp9 -g 12"],
    ids=["h264", "hevc", "mpeg4", "vp9"],
)
def test_a_ruined_packet_fails_the_clips_that_need_it_and_no_others(tmp_path, options):
    path = write_video(tmp_path / "a.mp4", 60, f"{options} -pix_fmt yuv420p -bf 0")
    expected = decode_all(path, (HEIGHT, WIDTH))
    with av.open(str(path)) as container:
        packet = list(container.demux())[20]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    index = probe(str(path), None)
    with pytest.raises(BadSample, match="damaged"):
        decode_clip(str(path), index, np.array([18, 22]), (HEIGHT, WIDTH))
    clip, _ = decode_clip(str(path), index, np.array([3, -1]) % len(index.frame_packets), (64, 96))
    assert np.abs(clip.astype(int) - expected[[3, -1]]).mean() < 1.5


def test_matroska_with_a_hole_is_rejected_and_not_renumbered(tmp_path):
    path = write_video(tmp_path / "a.mkv", 200)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(600) + data[len(data) // 2 + 600 :])
    with pytest.raises(BadSample, match="damaged"):
        probe(str(path), None)


def test_the_public_folder_ingests_and_loads(public, tmp_path, cluster):
    config = {"kind": "video", "index_paths": public / "video", "size": [180, 320]}
    data = raydata.ingest(config, tmp_path)
    with raydata.Loader(data, 7) as loader:
        assert [batch["video"].shape for batch in loader] == [(7, 16, 180, 320, 3)] * 2
    assert (data.report["rejected"], loader.skipped) == ([], [])


def test_colours_that_cannot_be_converted_are_told_at_ingest(config, tmp_path):
    tagged = f"{H264} -bsf:v h264_metadata=matrix_coefficients=8"
    write_video(tmp_path / "raw/class/03.mp4", 60, tagged)
    data = ingest(config, tmp_path / "store")
    (rejected,) = data.report["rejected"]
    assert rejected["source"].endswith("03.mp4") and "colour matrix YCgCo" in rejected["reason"]
    assert len(epoch(data, 5, shuffle=False)[0]["path"]) == 5


def test_a_dropped_source_ends_its_decoder_without_a_collection(config, tmp_path):
    data = ingest(config, tmp_path / "store")
    (tmp_path / "raw/class/03.mp4").unlink()
    spec = EpochSpec(split="train", seed=0, global_batch_size=6, shuffle=False, drop_last=True)
    gc.collect()
    before = set(descendants("isolation"))
    gc.disable()
    try:
        clips = data.source(spec)
        assert len(list(clips.samples(BatchSlice(0, 0, 0, 6), LoadStats()))) == 5
        assert len(set(descendants("isolation")) - before) == 1
        del clips
        assert set(descendants("isolation")) <= before
    finally:
        gc.enable()
