"""Videos as people have them load with the defaults, and from the config that `init` writes."""

import gzip
import lzma
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from footage import H264, HEIGHT, WIDTH, numbered_frames, numbers_in, write_video
from helpers import epoch, ingest, plain, write_tar
from PIL import Image
from pyarrow import parquet
from tfrecord_files import write_records

import raydata
from raydata.cli.first_config import write_config

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

VIDEO = {"kind": "video", "size": [HEIGHT, WIDTH], "clip_len": 2, "frame_skip": 1}
LENGTHS = (10, 20, 30)
#: The middle frames of each.
MIDDLES = [[4, 5], [9, 10], [14, 15]]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    return [write_video(folder / f"{frames}.mp4", frames).read_bytes() for frames in LENGTHS]


def whole(data, split="train"):
    return epoch(data, data.splits[split], split=split, shuffle=False)[0]


def shown(data):
    return numbers_in(whole(data)["video"]).tolist()


def started(path, folder):
    write_config(str(path), str(folder / "first.yaml"))
    return ingest(folder / "first.yaml", folder / "store", overrides=["clip_len=2"])


def test_short_and_tiny_videos_are_kept(tmp_path):
    write_video(tmp_path / "raw/short.mp4", 3)
    tiny = write_video(tmp_path / "raw/tiny.webm", 1, "-c:v libvpx-vp9 -vf scale=8:8")
    assert tiny.stat().st_size < 1024
    config = VIDEO | {"index_paths": tmp_path / "raw", "clip_len": 5}
    data = ingest(config, tmp_path / "store")
    assert shown(data)[0] == [0, 1, 2, 2, 2]
    assert (data.splits, data.report["counts"]["shorter_than_a_clip"]) == ({"train": 2}, 2)
    for spacing in ({"frame_skip": 4}, {"fps": 5}):
        single = config | spacing | {"clip_len": 1, "on_short": "reject"}
        assert whole(ingest(single, tmp_path / "store"))["frame_indices"][1].tolist() == [0]


def test_a_segment_that_ends_after_its_video_is_cut_to_it(videos, tmp_path):
    (tmp_path / "a.mp4").write_bytes(videos[2])
    (tmp_path / "index.csv").write_text("path,start,end\na.mp4,0.8,60\n")
    config = VIDEO | {"index_paths": tmp_path / "index.csv", "start_column": "start"}
    data = ingest(config | {"end_column": "end", "clip_len": 10}, tmp_path / "store")
    assert shown(data) == [list(range(20, 30))]


def test_a_raw_stream_has_the_rate_that_it_states_or_none(tmp_path):
    slow = "-vf setpts=N/10/TB -r 10"
    config = VIDEO | {"clip_len": 4, "fps": 2.5}
    stream = write_video(tmp_path / "raw/a.h264", 16, f"{H264} {slow}")
    data = ingest(config | {"index_paths": stream.parent}, tmp_path / "store")
    assert shown(data) == [[0, 4, 8, 12]]
    config["index_paths"] = write_video(tmp_path / "a.mjpeg", 16, f"-q:v 2 {slow}")
    with pytest.raises(raydata.RunError, match="set `source_fps`"):
        ingest(config, tmp_path / "store")
    assert shown(ingest(config | {"source_fps": 10}, tmp_path / "store")) == [[0, 4, 8, 12]]


def captioned(videos, keys):
    members = {}
    for key, video in zip(keys, videos, strict=True):
        members |= {f"{key}.mp4": video, f"{key}.txt": f"about {key}"}
    return members


@pytest.mark.parametrize(
    "keys", [("walk", "take 2.0 (clean)", "run"), ("v1.1", "v1.2", "v1"), ("a.b/c.d", "e", "f.g.h")]
)
def test_dots_in_a_members_name_are_part_of_its_key(keys, videos, tmp_path):
    tar = write_tar(tmp_path / "a.tar", captioned(videos, keys))
    data = ingest(VIDEO | {"index_paths": tar}, tmp_path / "store")
    assert (whole(data)["txt"], shown(data)) == ([f"about {key}" for key in keys], MIDDLES)
    assert data.report["warnings"] == []


def test_videos_with_one_prefix_are_samples_unless_they_share_a_caption(videos, tmp_path):
    members = dict(zip(("film.2010.mp4", "film.2011.mp4", "clip.mp4"), videos, strict=True))
    config = VIDEO | {"index_paths": write_tar(tmp_path / "a.tar", members)}
    assert shown(ingest(config, tmp_path / "store")) == MIDDLES
    write_tar(tmp_path / "a.tar", members | {"film.txt": "both"})
    with pytest.raises(raydata.InputError, match="one sample"):
        ingest(config, tmp_path / "store")


def test_a_range_in_braces_names_some_of_the_tars(videos, tmp_path):
    for number, video in enumerate(videos):
        write_tar(tmp_path / f"shard-{number:03}.tar", {"a.mp4": video})
    data = ingest(VIDEO | {"index_paths": tmp_path / "shard-{000..001}.tar"}, tmp_path / "store")
    assert shown(data) == MIDDLES[:2]


@pytest.mark.parametrize(("name", "codec"), [("a.tar.gz", gzip), ("a.tar.xz", lzma)])
def test_a_compressed_tar_is_copied_into_the_store(name, codec, videos, tmp_path):
    tar = write_tar(tmp_path / "plain.tar", captioned(videos, "abc"))
    (packed := tmp_path / name).write_bytes(codec.compress(tar.read_bytes()))
    data = ingest(VIDEO | {"index_paths": packed}, tmp_path / "store", prune=True)
    batch = whole(data)
    assert (shown(data), batch["txt"][2], batch["path"][2]) == (
        MIDDLES,
        "about c",
        f"{packed}/c.mp4",
    )
    moved = raydata.open(shutil.move(data.uri, tmp_path / "moved"))
    assert plain(whole(moved)) == plain(batch) and raydata.verify(moved.uri) == []
    (tmp_path / "list.txt").write_text(f"{name}/b.mp4 1\n")
    listed = VIDEO | {"index_paths": tmp_path / "list.txt", "cache": "raw"}
    assert shown(ingest(listed, tmp_path / "store")) == MIDDLES[1:2]
    packed.write_bytes(packed.read_bytes()[:-2000])
    with pytest.raises(raydata.InputError, match="truncated"):
        ingest(VIDEO | {"index_paths": packed}, tmp_path / "store")


def test_a_damaged_copy_stops_the_loader_and_the_next_ingest_mends_it(videos, tmp_path):
    config = VIDEO | {"index_paths": pa.table({"video": videos})}
    data = ingest(config, tmp_path)
    (copy,) = tmp_path.glob("shards/*.videos")
    copy.write_bytes(bytes(copy.stat().st_size))
    with pytest.raises(raydata.StoreError, match="checksum"):
        whole(data)
    assert shown(ingest(config, tmp_path)) == MIDDLES


@pytest.mark.parametrize(
    "form", ["frame", "parquet", "struct", pytest.param("tfrecord", marks=pytest.mark.slow)]
)
def test_a_column_of_bytes_is_read(form, videos, tmp_path):
    cells = videos
    if form == "struct":  # as Hugging Face stores a video
        cells = [{"bytes": video, "path": f"{row}.mp4"} for row, video in enumerate(videos)]
    table = pa.table({"clip": cells, "label": ["b", "a", "b"], "seconds": [1, 2, 3]})
    source = tmp_path / "rows"
    if form == "frame":
        source = table.to_pandas()
    elif form == "tfrecord":
        write_records(source, table.to_pylist())
    else:
        parquet.write_table(table, source, row_group_size=2)
    config = VIDEO | {"index_paths": source, "filter": "seconds > 1"}
    data = ingest(config, tmp_path / "store")
    assert (shown(data), whole(data)["label"].tolist()) == (MIDDLES[1:], [0, 1])
    assert data.report["warnings"] == []
    assert ingest(config, tmp_path / "store").report["tasks"]["done"] == 0


def test_a_row_of_bytes_keeps_its_split_when_others_are_added(videos, tmp_path):
    def lengths_by_split(cells):
        config = VIDEO | {"index_paths": pa.table({"video": cells}), "val_ratio": 0.5}
        data = ingest(config, tmp_path)
        rows = {split: whole(data, split)["frame_indices"][:, 0].tolist() for split in data.splits}
        return {middle: split for split in rows for middle in rows[split]}

    assert lengths_by_split(videos[:0:-1]).items() <= lengths_by_split(videos).items()


def test_a_data_frames_paths_start_at_the_working_directory(videos, tmp_path, monkeypatch):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.mp4").write_bytes(videos[0])
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"path": ["clips/a.mp4"], "label": [3]})
    data = ingest(VIDEO | {"index_paths": frame}, tmp_path / "deep/store")
    assert whole(data)["path"] == [f"{tmp_path}/clips/a.mp4"]


def write_images(root, widths):
    for name in ("cat", "dog"):
        (root / name).mkdir(parents=True)
        for number, frame in enumerate(numbered_frames(len(widths))):
            Image.fromarray(frame[:, : widths[number]]).save(root / name / f"{number}.png")
    return root


@pytest.mark.slow
def test_folders_of_photos_by_class_are_not_two_videos(tmp_path):
    config = VIDEO | {"index_paths": write_images(tmp_path / "raw", [96, 96])}
    with pytest.raises(raydata.InputError, match=r"photos by class.*`label_type: none`"):
        ingest(config, tmp_path / "store")
    data = ingest(config | {"label_type": "none"}, tmp_path / "store")
    assert (shown(data), "label" in whole(data)) == ([[0, 1]] * 2, False)
    assert started(tmp_path / "raw", tmp_path).splits == {"train": 2}
    photos = write_images(tmp_path / "other/photos", [96, 64])
    stills = started(photos, photos.parent)
    assert (stills.splits, stills.classes) == ({"train": 4}, ["cat", "dog"])


LAYOUTS = {
    "a stray": (["train/cat/a.mp4", "test/cat/b.mp4", "demo.mp4"], None, {"train": 1, "test": 1}),
    "a lone test": (["cat/a.mp4", "dog/b.mp4", "test/c.mp4"], None, {"train": 2, "test": 1}),
    "a column": (["a.mp4", "b.mp4"], "path,stage,label\na.mp4,train,x\nb.mp4,test,y\n",
                 {"train": 1, "test": 1}),
    "no header": (["a.mp4", "b.mp4"], "a.mp4 train\nb.mp4 test\n", {"train": 1, "test": 1}),
    "a word": (["a.mp4", "b.mp4", "c.mp4"], "path,label\na.mp4,0\nb.mp4,1\nc.mp4,unknown\n",
               {"train": 3}),
    "cut already": (["x_000010_000020.mp4"], "path,label,start,end\nx_000010_000020.mp4,a,10,20\n",
                    {"train": 1}),
    "a dead link": (["a.mp4", "b.mp4"], "a.mp4 0\nb.mp4 1\ngone.mp4 1\n", {"train": 2}),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_init_answers_what_an_ingest_would_ask(layout, videos, tmp_path, monkeypatch):
    names, index, splits = LAYOUTS[layout]
    for name, video in zip(names, videos, strict=False):
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "raw" / name).write_bytes(video)
    if index:
        (tmp_path / "raw/index.txt").write_text(index)
    (tmp_path / "configs").mkdir()
    monkeypatch.chdir(tmp_path)
    assert started("raw", tmp_path / "configs").splits == splits


@pytest.mark.slow
def test_init_finds_videos_in_compressed_tars_and_in_columns(videos, tmp_path):
    for name in ("tars", "rows/data"):
        (tmp_path / name).mkdir(parents=True)
    tar = write_tar(tmp_path / "plain.tar", captioned(videos, "abc"))
    (tmp_path / "tars/a.tgz").write_bytes(gzip.compress(tar.read_bytes()))
    data = started(tmp_path / "tars/a.tgz", tmp_path / "tars")
    assert (data.splits, data.config.size) == ({"train": 3}, (HEIGHT, WIDTH))
    (tmp_path / "rows/README.md").write_text("A dataset")
    for split, cells in (("train", videos[:2]), ("test", videos[2:])):
        table = pa.table({"video": cells, "label": np.arange(len(cells))})
        parquet.write_table(table, tmp_path / f"rows/data/{split}-00000-of-00001.parquet")
    assert started(tmp_path / "rows", tmp_path).splits == {"train": 2, "test": 1}
