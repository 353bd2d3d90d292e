"""Segments, members of tars and folders of frames give FFmpeg's frames, or are rejected by row."""

import json
import os
import tarfile

import numpy as np
import pytest
from footage import H264, HEIGHT, WIDTH, damage, decode_all, ffmpeg, numbers_in, write_video
from helpers import epoch, ingest, plain, write_tar

import raydata

pytestmark = pytest.mark.usefixtures("spare_decoder")

SIZE = (HEIGHT, WIDTH)
VIDEO = {"kind": "video", "size": SIZE, "clip_len": 4}
TIMES = {"start_column": "start", "end_column": "end"}
#: Every frame of a video, in order, and then its last again.
EVERY_FRAME = {"frame_spacing": "stride", "frame_skip": 1, "clip_len": 60, "on_short": "pad"}


def assert_same_frames(ours, true):
    """FFmpeg's program spreads a pair's colour more crudely, so its edges differ."""
    assert numbers_in(ours).tolist() == numbers_in(true).tolist()
    assert np.abs(np.asarray(ours, int) - true).mean() < 1.5


def distinct(batch, sample=0):
    return batch["video"][sample, : len(batch["frame_indices"][sample].unique())]


def reasons(data):
    return {os.path.basename(item["source"]): item["reason"] for item in data.report["rejected"]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", H264),
        pytest.param("a.mkv", H264, marks=pytest.mark.slow),
        pytest.param("a.ts", H264, marks=pytest.mark.slow),
        pytest.param("a.avi", "-c:v mpeg4 -q:v 2 -g 12", marks=pytest.mark.slow),
        pytest.param("a.webm", "-c:v libvpx-vp9 -pix_fmt yuv420p -g 12", marks=pytest.mark.slow),
        ("uneven.mp4", f"{H264} -vf select=lt(mod(n\\,7)\\,4) -fps_mode vfr"),
    ],
)
def test_a_segment_has_the_frames_that_ffmpeg_cuts(name, options, tmp_path):
    path = write_video(tmp_path / name, 200, options)
    rng = np.random.default_rng(0)
    spans = [(0, 1), (2, 4), (6.51, 7.9)]
    spans += [(start, round(start + 1.3, 2)) for start in rng.uniform(0, 6, 4).round(2) + 0.005]
    rows = "".join(f"{name},{start},{end}\n" for start, end in spans)
    (tmp_path / "index.csv").write_text(f"path,start,end\n{rows}")
    config = VIDEO | TIMES | EVERY_FRAME | {"index_paths": tmp_path / "index.csv"}
    data = ingest(config, tmp_path / "store")
    assert (data.report["counts"]["files"], data.report["warnings"]) == (1, [])
    (batch,) = epoch(data, len(spans), shuffle=False)
    whole = decode_all(path, SIZE)
    for sample, (start, end) in enumerate(spans):
        true = decode_all(path, SIZE, f"select='gte(t,{start})*lt(t,{end})'")
        assert_same_frames(distinct(batch, sample), true)
        assert_same_frames(batch["video"][sample], whole[batch["frame_indices"][sample]])


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("long") / "a.mp4", 200)


def segments(long_video, folder, text, **options):
    os.link(long_video, folder / "a.mp4")
    (folder / "index.csv").write_text(text)
    config = VIDEO | {"index_paths": folder / "index.csv", "max_bad_fraction": 1}
    return ingest(config | options, folder / "store")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,start,end\na.mp4,00:00:02.00,0:03.2\n", TIMES),
        ('path;start;end\na.mp4;"00:00:02,000";3,2\n', TIMES),
        ("path,start,end\na.mp4,2000,3200\n", TIMES | {"time_unit": "milliseconds"}),
        ("path,start,end\na.mp4,50,80.0\n", TIMES | {"time_unit": "frames"}),
        ("a.mp4 2 1.2\n", {"start_column": 1, "duration_column": 2}),
        ('path,span\na.mp4,"[2, 3.2]"\n', {"start_column": "span.0", "end_column": "span.1"}),
    ],
)
def test_times_as_people_write_them(text, options, long_video, tmp_path):
    data = segments(long_video, tmp_path, text, **options, **EVERY_FRAME)
    assert numbers_in(distinct(epoch(data, 1)[0])).tolist() == list(range(50, 80))
    assert data.report["warnings"] == []


def test_a_segment_outside_its_video_is_rejected_with_its_row(long_video, tmp_path):
    rows = ["1,2", "9,10", "7,8.3", "7,12", "3,3", ",4", "-2,1", "1,1.1"]
    text = "path,start,end\n" + "".join(f"a.mp4,{row}\n" for row in rows)
    data = segments(long_video, tmp_path, text, **TIMES, on_short="reject")
    told = [item["reason"] for item in data.report["rejected"]]
    causes = {2: "outside", 5: "no segment", 6: "no segment", 7: "outside"}
    for reason, (row, cause) in zip(told, (causes | {8: "too short"}).items(), strict=True):
        assert reason.startswith(cause) and reason.endswith(f"index.csv, row {row})")
    assert "from 9 to 10 is not within the video's 8 s" in told[0]
    (warning,) = data.report["warnings"]
    assert "2 segments reach past" in warning and "row 3" in warning


def test_a_time_that_is_none_stops_the_ingest_at_its_row(long_video, tmp_path):
    with pytest.raises(raydata.InputError, match=r"row 2, column 'end': '1:75' is not"):
        segments(long_video, tmp_path, "path,start,end\na.mp4,0,1\na.mp4,1,1:75\n", **TIMES)


def test_a_file_may_pass_a_gigabyte(tmp_path):
    path = write_video(tmp_path / "a.mp4", 100)
    with path.open("ab") as file:  # a box that players skip, and that takes no room on the disk
        file.write((2**30).to_bytes(4) + b"free")
        file.truncate(file.tell() + 2**30 - 8)
    config = VIDEO | {"index_paths": path}
    assert ingest(config, tmp_path / "store").splits == {"train": 1}
    with pytest.raises(raydata.RunError, match="too large"):
        ingest(config | {"max_file_bytes": 10**9}, tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["raw", "compact"])
def test_a_cache_keeps_only_the_frames_of_segments(cache, long_video, tmp_path):
    text = "path,start,end\na.mp4,1,2\na.mp4,1.6,2.4\na.mp4,6,7\n"
    data = segments(long_video, tmp_path, text, **TIMES, cache=cache, clips_per_video=5)
    (ours,) = epoch(data, 15)
    (true,) = epoch(data.with_options(cache="none"), 15)
    assert numbers_in(ours["video"]).tolist() == true["frame_indices"].tolist()
    if cache == "raw":
        assert plain(ours) == plain(true)
        assert data.report["cache"]["bytes"] == (35 + 25) * HEIGHT * WIDTH * 3


@pytest.mark.slow
def test_damage_costs_only_the_segments_that_reach_it(tmp_path):
    damage(write_video(tmp_path / "a.mp4", 200))
    (tmp_path / "index.csv").write_text("path,start,end\na.mp4,0,1\na.mp4,4,5\na.mp4,1,2\n")
    config = VIDEO | TIMES | {"index_paths": tmp_path / "index.csv", "max_bad_fraction": 0.5}
    data = ingest(config, tmp_path / "store")
    with raydata.Loader(data, 3, shuffle=False, num_actors=0) as loader:
        assert len(next(iter(loader))["video"]) == 2
    assert loader.skipped[0]["source"].endswith("a.mp4, frames 100 to 124")


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::UserWarning")
def test_webdatasets_own_tars_give_ffmpegs_frames_in_a_full_shuffle(tmp_path):
    import webdataset

    formats = {"mp4": H264, "mkv": H264, "avi": "-c:v mpeg4 -q:v 2", "ts": H264}
    files = [write_video(tmp_path / f"raw/a.{s}", 30, options) for s, options in formats.items()]
    (tmp_path / "tars").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "tars/%02d.tar"), maxcount=4, verbose=0) as writer:
        for n, file in enumerate(files * 3):
            members = {file.suffix[1:]: file.read_bytes(), "json": {"meta": {"likes": 10 * n}}}
            writer.write({"__key__": f"x/{n:03}", "txt": f"café {n}", "cls": n % 3} | members)
    config = VIDEO | {"index_paths": tmp_path / "tars"}
    assert "not used: json" in ingest(config, tmp_path / "store").report["warnings"][0]
    data = ingest(config | {"keep_columns": {"likes": "json.meta.likes"}}, tmp_path / "store")
    assert (data.report["warnings"], data.report["rejected"]) == ([], [])
    (batch,) = epoch(data, 12)
    numbers = [int(path.rpartition("/")[2][:3]) for path in batch["path"]]
    assert sorted(numbers) == list(range(12)) and len({n // 4 for n in numbers[:4]}) > 1
    assert batch["txt"] == [f"café {n}" for n in numbers]
    assert batch["label"].tolist() == [n % 3 for n in numbers]
    assert batch["likes"].tolist() == [10 * n for n in numbers]
    for n, clip, frames in zip(numbers, batch["video"], batch["frame_indices"], strict=True):
        assert_same_frames(clip, decode_all(files[n % 4], SIZE)[frames])
    assert raydata.verify(data.uri) == []


def test_bad_members_are_rejected_with_their_sample_or_row(tmp_path):
    video = write_video(tmp_path / "raw.mp4").read_bytes()
    jpeg = ffmpeg("-i", tmp_path / "raw.mp4", "-frames:v", "1", "-q:v", "1", "-f", "mjpeg", "-")
    members = {"a.mp4": video, "b.txt": "alone", "c.mp4": jpeg, "d.mp4": video, "d.txt": b"\xff"}
    tar = write_tar(tmp_path / "x.tar", members | {"._a.mp4": "macOS", "e.mp4": video})
    with tarfile.open(tar) as archive:
        os.truncate(tar, archive.getmember("e.mp4").offset_data + 100)
    config = VIDEO | {"max_bad_fraction": 1}
    told = reasons(ingest(config | {"index_paths": tar}, tmp_path / "store"))
    assert told.keys() == {"b", "c.mp4", "d.mp4", "x.tar"}
    assert told["b"] == f"missing: it has no video, only b.txt ({tar}, sample 2)"
    assert told["c.mp4"] == f"no video: it is one JPEG image ({tar}, sample 3)"
    assert "d.txt cannot be read" in told["d.mp4"] and told["x.tar"].startswith("truncated")

    (tmp_path / "f.mp4").write_bytes(jpeg)
    (index := tmp_path / "list.txt").write_text("x.tar/a.mp4 0\n\nx.tar/z.mp4 1\nf.mp4 1\n")
    data = ingest(config | {"index_paths": index}, tmp_path / "store")
    assert reasons(data)["z.mp4"].startswith("missing: x.tar has no member z.mp4")
    assert reasons(data)["z.mp4"].endswith(f"({index}, line 3)")
    assert reasons(data)["f.mp4"] == f"no video: it is one JPEG image ({index}, line 4)"
    assert epoch(data, 1)[0]["path"] == [f"{tar}/a.mp4"]


def test_tars_that_cannot_be_read_as_they_are_say_why(tmp_path):
    video = write_video(tmp_path / "raw.mp4").read_bytes()
    tar = write_tar(tmp_path / "x.tar", {"a.left.mp4": video, "a.right.mp4": video})
    with pytest.raises(raydata.InputError, match=r"`path_column: left\.mp4`"):
        ingest(VIDEO | {"index_paths": tar}, tmp_path / "store")
    data = ingest(VIDEO | {"index_paths": tar, "path_column": "right.mp4"}, tmp_path / "store")
    assert epoch(data, 1)[0]["path"] == [f"{tar}/a.right.mp4"]


@pytest.mark.slow
def test_video2datasets_tar(public, tmp_path):
    tar = public / "video-sets/return_all_test.tar"
    config = VIDEO | {"index_paths": tar, "keep_columns": ["json.key"], "max_bad_fraction": 0.5}
    data = ingest(config, tmp_path)
    assert [reason.partition(" (")[0] for reason in reasons(data).values()] == [
        "no video: it is one JPEG image"
    ] * 3
    assert "json.caption" in data.report["warnings"][0]
    (batch,) = epoch(data, 3, shuffle=False)
    with tarfile.open(tar) as archive:
        for sample, path in enumerate(batch["path"]):
            key = os.path.basename(path).removesuffix(".mp4")
            assert batch["txt"][sample] == archive.extractfile(f"{key}.txt").read().decode().strip()
            assert batch["json.key"][sample] == json.load(archive.extractfile(f"{key}.json"))["key"]


@pytest.mark.parametrize("names", ["img_%05d.jpg", "%d_cam1.png"])
def test_folders_of_frames_are_videos(names, tmp_path):
    video = write_video(tmp_path / "a.mp4", 20)
    for name in ("cat/a", "dog/b", "dog/gap"):
        (tmp_path / "frames" / name).mkdir(parents=True)
        ffmpeg("-i", video, "-q:v", "1", tmp_path / "frames" / name / names)
    (tmp_path / "frames/dog/gap" / (names % 7)).unlink()
    config = VIDEO | {"index_paths": tmp_path / "frames", "max_bad_fraction": 0.5}
    data = ingest(config, tmp_path / "store")
    remedy = "or set `images: true` to read stills"
    assert reasons(data) == {"gap": f"missing: its frames lack {names % 7}; {remedy}"}
    (batch,) = epoch(data, 2, shuffle=False)
    assert [data.classes[label] for label in batch["label"]] == ["cat", "dog"]
    true = decode_all(tmp_path / "frames/cat/a" / names, SIZE)
    assert_same_frames(batch["video"][0], true[[6, 8, 11, 13]])
    every = epoch(data.with_options(**EVERY_FRAME), 1, shuffle=False)[0]
    assert_same_frames(distinct(every), true)
    with pytest.raises(raydata.ConfigError, match="source_fps"):
        data.with_options(fps=5)
    timed = ingest(config | {"source_fps": 10, "fps": 2.5}, tmp_path / "store")
    assert numbers_in(epoch(timed, 1, shuffle=False)[0]["video"]).tolist() == [[2, 6, 10, 14]]
    (tmp_path / "frames/cat/a" / (names % 11)).write_bytes(b"another")
    with raydata.Loader(timed, 2, shuffle=False, num_actors=0) as loader:
        assert len(next(iter(loader))["video"]) == 1
    assert loader.skipped[0]["reason"].startswith("changed")
