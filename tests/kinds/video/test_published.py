"""Indexes in any format, and public datasets' own annotations, over stand-in videos."""

import csv
import json
import math
import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from footage import H264, write_video
from helpers import epoch, ingest, plain, write_jsonl
from pyarrow import parquet
from tfrecord_files import write_records

import raydata
from raydata.cli.first_config import write_config

pytestmark = pytest.mark.usefixtures("spare_decoder")

PAGE = Path(__file__).parents[3] / "docs/video-inputs.md"
VIDEO = {"kind": "video", "size": [8, 8], "clip_len": 2, "frame_skip": 1}
ROWS = [
    {"id": 7, "label": "dog", "caption": 'a "dog", é', "score": 0.5, "tags": ["x", "y z"]},
    {"id": 8, "label": "cat", "caption": "007", "score": -2.0, "tags": ["y z"]},
]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("published") / "a.mp4")


@pytest.fixture(scope="module")
def ten_minutes(tmp_path_factory):
    """At 10 frames a second."""
    path = tmp_path_factory.mktemp("published") / "a.mp4"
    return write_video(path, 100, f"{H264} -vf loop=59:100,scale=24:16,setpts=N/10/TB -r 10")


def link(video, folder, names):
    for name in set(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(video, folder / name)


def whole(data, split="train"):
    return epoch(data, data.splits[split], split=split, shuffle=False)[0]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    "a.csv": write_csv,
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "keyed.json": lambda path, rows: path.write_text(json.dumps(dict(enumerate(rows)))),
    "a.parquet": lambda path, rows: parquet.write_table(pa.Table.from_pylist(rows), path),
    "a.tfrecord": write_records,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_paths_labels_and_columns(name, video, tmp_path):
    link(video, tmp_path, ["dog/007.mp4", "cat/008.mkv"])
    WRITERS[name](tmp_path / name, ROWS)
    config = VIDEO | {"index_paths": tmp_path / name, "path_template": "{label}/{id:03d}.*"}
    data = ingest(config | {"keep_columns": ["caption", "id", "score"]}, tmp_path / "store")
    batch = whole(data)
    assert batch["path"] == [f"{tmp_path}/dog/007.mp4", f"{tmp_path}/cat/008.mkv"]
    assert (data.classes, batch["label"].tolist()) == (["cat", "dog"], [1, 0])
    assert batch["caption"] == [row["caption"] for row in ROWS]
    assert (batch["id"].tolist(), batch["score"].tolist()) == ([7, 8], [0.5, -2])
    assert "tags" in data.report["warnings"][0]
    data = ingest(config | {"label_column": "tags", "label_type": "multi"}, tmp_path / "store")
    assert (data.classes, whole(data)["label"].tolist()) == (["x", "y z"], [[1, 1], [0, 1]])
    data = ingest(config | {"label_column": "score", "label_type": "number"}, tmp_path / "store")
    assert whole(data)["label"].tolist() == [0.5, -2]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a.mp4 0 2\nb.mp4\n", {}),
        ("path,label\na.mp4,2|0\nb.mp4,\n", {}),
        ('path,label\na.mp4,"[0, 2]"\nb.mp4,[]\n', {}),
        ('path,label\na.mp4,"(0, 2)"\nb.mp4,()\n', {}),
        ("path,label\na.mp4,[0 2]\nb.mp4,NA\n", {}),
        ("path,label\na.mp4,['x' 'z']\nb.mp4,[]\n", {"classes": ["x", "y", "z"]}),
        (
            'path,label\na.mp4,"x, y+z"\nb.mp4,\n',
            {"classes": ["x, y", "w", "z"], "label_separator": "+"},
        ),
    ],
)
def test_several_labels_as_people_write_them(text, options, video, tmp_path):
    link(video, tmp_path, ["a.mp4", "b.mp4"])
    (tmp_path / "index.txt").write_text(text)
    config = VIDEO | {"index_paths": tmp_path / "index.txt", "label_type": "multi"}
    assert whole(ingest(config | options, tmp_path / "s"))["label"].tolist() == [[1, 0, 1], [0] * 3]


def test_labels_and_lists_that_would_be_misread_are_told(video, tmp_path):
    link(video, tmp_path, ["a.mp4"])

    def read(rows, **options):
        index = write_jsonl(tmp_path / "a.jsonl", [{"path": "a.mp4"} | row for row in rows])
        return ingest(VIDEO | {"index_paths": index} | options, tmp_path / "store")

    with pytest.raises(raydata.InputError, match="row 1: the labels are only 0 and 1"):
        read([{"label": [0, 1, 0, 1]}], label_type="multi")
    rows = [{"at": [0, 1], "says": ["x", "y"]}, {"at": [0, 0.5, 1], "says": ["z"]}]
    assert whole(read(rows[:1], start_column="at", keep_columns="says"))["says"] == ["x", "y"]
    with pytest.raises(raydata.InputError, match="row 2 has 3 segments and 1 values in 'says'"):
        read(rows, start_column="at", keep_columns="says")


def test_numbers_are_read_by_the_files_own_convention_or_refused(video, tmp_path):
    link(video, tmp_path, ["a.mp4", "b.mp4"])
    config = VIDEO | {"index_paths": tmp_path / "index.csv", "label_type": "number"}
    (tmp_path / "index.csv").write_text("path;mos\na.mp4;3,25\nb.mp4;\n")
    data = ingest(config, tmp_path / "store")
    first, second = whole(data)["label"].tolist()
    assert first == 3.25 and math.isnan(second) and "get NaN" in data.report["warnings"][0]
    (tmp_path / "index.csv").write_text("path,mos\na.mp4,3.25\nb.mp4,good\n")
    with pytest.raises(raydata.InputError, match="row 2, column 'mos': 'good'"):
        ingest(config, tmp_path / "store")


def test_a_test_index_may_lack_the_labels_and_the_kept_columns(video, tmp_path):
    link(video, tmp_path, ["a.mp4"])
    write_video(tmp_path / "b.mp4", seed=1)
    (tmp_path / "train.csv").write_text("id,verb,text\na,3,stir\n")
    (tmp_path / "test.csv").write_text("id\nb\n")
    config = VIDEO | {"index_paths": tmp_path / "t*.csv", "path_template": "{id}.mp4"}
    data = ingest(config | {"label_column": "verb", "keep_columns": "text"}, tmp_path / "store")
    batch = whole(data, "test")
    assert (batch["label"].tolist(), batch["text"], len(data.report["warnings"])) == ([-1], [""], 2)
    with pytest.raises(raydata.InputError, match="No index has a column 'txet'"):
        ingest(config | {"label_column": "verb", "keep_columns": "txet"}, tmp_path / "store")


def started(path, folder):
    """The store of the config that `raydata init` writes."""
    write_config(str(path), str(folder / "first.yaml"))
    data = ingest(folder / "first.yaml", folder / "store", overrides=["size=[8, 8]", "clip_len=2"])
    assert (data.report["warnings"], data.report["rejected"]) == ([], [])
    return data


def assert_as_documented(title, data, folder):
    """The config in the docs gives the same videos and labels as that of `raydata init`."""
    text = re.search(rf"(?s)### {title}.*?```yaml\n(.*?)```", PAGE.read_text())[1]
    (folder / "page.yaml").write_text(text)
    ours = ingest(folder / "page.yaml", folder / "store", overrides=["size=[8, 8]", "clip_len=2"])
    assert ours.report["rejected"] == []
    mine, theirs = (whole(store, next(iter(store.splits))) for store in (ours, data))
    assert plain([mine["path"], mine.get("label")]) == plain([theirs["path"], theirs.get("label")])


def published(public, name, folder):
    shutil.copy(public / "video-sets" / name, folder)
    with (folder / name).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_kinetics_times_name_the_file_and_cut_nothing(public, video, tmp_path):
    rows = published(public, "kinetics-400_val.csv", tmp_path)
    name = "val/{0[label]}/{0[youtube_id]}_{0[time_start]:0>6}_{0[time_end]:0>6}.mp4"
    link(video, tmp_path, map(name.format, rows))
    data = started(tmp_path, tmp_path)
    assert data.splits == {"val": len(rows)}
    batch = whole(data, "val")
    assert batch["path"] == [f"{tmp_path}/{name.format(row)}" for row in rows]
    assert [data.classes[label] for label in batch["label"]] == [row["label"] for row in rows]
    assert "size: [64, 96]" in (text := (tmp_path / "first.yaml").read_text())
    assert "fps: 12.5" in text and "start_column" not in text
    assert_as_documented("Kinetics", data, tmp_path)


@pytest.mark.slow
def test_epic_kitchens(public, ten_minutes, tmp_path):
    (tmp_path / "annotations").mkdir()
    rows = published(public, "EPIC_100_validation.csv", tmp_path / "annotations")
    link(
        ten_minutes, tmp_path, ("{participant_id}/videos/{video_id}.MP4".format(**r) for r in rows)
    )
    data = started(tmp_path / "annotations/EPIC_100_validation.csv", tmp_path)
    batch = whole(data)
    assert data.report["counts"]["files"] == len({row["video_id"] for row in rows})
    assert batch["narration"] == [row["narration"] for row in rows]
    assert batch["label"].tolist() == [int(row["verb_class"]) for row in rows]
    assert_as_documented("EPIC", data, tmp_path)
    for row, frames in zip(rows, batch["frame_indices"].tolist(), strict=True):
        # The dataset's own numbers count 60 frames a second.
        assert (
            int(row["start_frame"]) - 1 <= 6 * frames[0] <= 6 * frames[1] <= int(row["stop_frame"])
        )


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [False, True])
def test_activitynet(wrapped, public, ten_minutes, tmp_path):
    videos = json.loads((public / "video-sets/mmaction2/activitynet_gt.json").read_text())
    link(ten_minutes, tmp_path, [f"videos/{key}.mp4" for key in videos])
    document = videos
    if wrapped:  # as ActivityNet itself has it
        database = {key.removeprefix("v_"): video for key, video in videos.items()}
        document = {"version": "1.3", "taxonomy": [{"nodeId": 0}], "database": database}
    (tmp_path / "index.json").write_text(json.dumps(document, indent=1))
    data = started(tmp_path / "index.json", tmp_path)
    batch = whole(data, "val")
    segments = [s for video in videos.values() for s in video["annotations"]]
    assert [data.classes[label] for label in batch["label"]] == [s["label"] for s in segments]
    middles = [sum(s["segment"]) / 2 for s in segments]
    assert (batch["frame_indices"][:, 1] / 10).tolist() == pytest.approx(middles, abs=0.2)
    if wrapped:
        assert_as_documented("ActivityNet", data, tmp_path)


@pytest.mark.slow
def test_webvid_takes_the_downloads_and_not_the_addresses(public, video, tmp_path):
    rows = published(public, "test_webvid.csv", tmp_path)
    link(video, tmp_path, ("videos/{page_dir}/{videoid}.mp4".format(**row) for row in rows))
    data = started(tmp_path, tmp_path)
    assert whole(data)["name"] == [row["name"].strip() for row in rows]
    assert_as_documented("WebVid", data, tmp_path)


def test_something_something(tmp_path):
    (tmp_path / "labels").mkdir()
    for split, ids in (("train", [78687, 42326]), ("validation", [74225])):
        rows = [
            {"id": str(n), "label": f"holding {n}", "template": "Holding [something]"} for n in ids
        ]
        rows = [row | {"placeholders": [row["id"]]} for row in rows]
        (tmp_path / f"labels/{split}.json").write_text(json.dumps(rows))
        video = write_video(tmp_path.with_name(f"{tmp_path.name}-{split}.mp4"), seed=ids[0])
        link(video, tmp_path, [f"20bn-something-something-v2/{n}.webm" for n in ids])
    (tmp_path / "labels/labels.json").write_text('{"Holding something": "0"}')
    data = started(tmp_path, tmp_path)
    assert (data.splits, data.classes) == ({"train": 2, "val": 1}, ["Holding [something]"])
    assert_as_documented("Something", data, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frames"), [("", range(5)), ("_with_offset", range(2, 7))])
def test_mmactions_lists_of_frames(name, frames, public, tmp_path):
    shutil.copytree(public / "video-sets/mmaction2", tmp_path, dirs_exist_ok=True)
    index = tmp_path / f"rawframe_test_list{name}.txt"
    with pytest.raises(raydata.InputError, match="`duration_column: 1`"):
        ingest(VIDEO | {"index_paths": index}, tmp_path / "store")
    data = started(index, tmp_path)
    assert_as_documented("MMAction2", data, tmp_path)
    batch = whole(data.with_options(clip_len=5, frame_spacing="segments"))
    assert batch["frame_indices"].tolist() == [list(frames)] * 2
    assert batch["label"].tolist() == [127] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [("return_all_test.tar", None), ("mmaction2/imgs", "240")]
)
def test_init_looks_into_tars_and_folders_of_frames(name, size, public, tmp_path):
    told = write_config(str(public / "video-sets" / name), str(tmp_path / "first.yaml"))
    assert f"the videos have {size or ''}" in told
    assert ingest(tmp_path / "first.yaml", tmp_path / "store").report["rows"] == (1 if size else 3)
