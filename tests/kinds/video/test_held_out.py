"""No frame is in two splits, and no split or class is lost."""

import shutil
from pathlib import Path

import pytest
import yaml
from footage import ffmpeg, write_video
from helpers import ingest, write_tar

import raydata
from raydata.cli.first_config import write_config
from raydata.kinds.video.catalog import VideoCatalog

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")

VIDEO = {"kind": "video", "size": [8, 8], "clip_len": 2}
TIMES = {"start_column": "start", "end_column": "end"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return [write_video(folder / f"{seed}.mp4", 50, seed=seed) for seed in range(5)]


@pytest.fixture
def copy(originals, tmp_path):
    def copy(number, name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(originals[number], tmp_path / name)

    return copy


def names_by_split(data):
    catalogs = {split: VideoCatalog(data, split).table for split in data.splits}
    return {
        split: [Path(path).name for path in table["path"].to_pylist()]
        for split, table in catalogs.items()
    }


@pytest.mark.parametrize("twin", ["a.mp4", "copy.mp4", "remuxed.mkv", "shard.tar/in.mp4"])
def test_a_video_in_two_given_splits_is_refused(twin, copy, tmp_path):
    video = copy(0, "a.mp4")
    copy(0, "copy.mp4")
    copy(1, "b.mp4")
    ffmpeg("-i", video, "-c", "copy", tmp_path / "remuxed.mkv")
    write_tar(tmp_path / "shard.tar", {"in.mp4": video.read_bytes()})
    (tmp_path / "train.txt").write_text("a.mp4\nb.mp4\n")
    (tmp_path / "test.txt").write_text(twin)
    config = VIDEO | {"index_paths": tmp_path / "t*.txt"}
    with pytest.raises(raydata.InputError, match=rf"a\.mp4 .* is in train, and .*{twin} .*in test"):
        ingest(config, tmp_path / "store")
    data = ingest(config | {"on_overlap": "drop"}, tmp_path / "store")
    assert names_by_split(data) == {"train": ["b.mp4"], "test": [Path(twin).name]}
    assert data.report["counts"]["overlaps_dropped"] == 1
    kept = ingest(config | {"on_overlap": "keep"}, tmp_path / "store")
    assert kept.splits == {"train": 2, "test": 1} and "share frames" in kept.report["warnings"][0]


def test_segments_of_a_file_may_be_in_two_splits_unless_they_overlap(copy, tmp_path):
    copy(0, "a.mp4")
    rows = "path,start,end,split\na.mp4,0,0.4,train\na.mp4,0.4,1.6,val\na.mp4,1.6,2,train\n"
    (index := tmp_path / "index.csv").write_text(rows)
    config = VIDEO | TIMES | {"index_paths": index}
    assert ingest(config, tmp_path / "store").splits == {"train": 2, "val": 1}
    index.write_text(f"{rows}a.mp4,0.5,0.6,val\na.mp4,1.5,1.7,train\n")
    with pytest.raises(
        raydata.InputError, match=r"^1 videos .*row 5\) is in train.*row 2\) in val"
    ):
        ingest(config, tmp_path / "store")


def test_ratios_keep_copies_together_whatever_the_order_of_the_rows(copy, tmp_path):
    names = [copy(video, f"{video}-{twin}.mp4").name for video in range(5) for twin in range(6)]
    config = VIDEO | {"index_paths": tmp_path / "list.txt", "val_ratio": 0.3, "test_ratio": 0.3}
    outcomes = []
    for rows in (names, names[::-1]):
        (tmp_path / "list.txt").write_text("\n".join(rows))
        by_split = names_by_split(ingest(config, tmp_path / "store"))
        outcomes.append({(name[0], split) for split in by_split for name in by_split[split]})
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0]) == 5 and len({split for _, split in outcomes[0]}) > 1


def test_the_folders_in_a_tar_give_splits(originals, tmp_path):
    names = ("set/train/cat/a.mp4", "set/test/cat/b.mp4")
    members = {name: video.read_bytes() for name, video in zip(names, originals, strict=False)}
    tar = write_tar(tmp_path / "all.tar", members)
    data = ingest(VIDEO | {"index_paths": tar}, tmp_path / "store")
    assert names_by_split(data) == {"train": ["a.mp4"], "test": ["b.mp4"]}


def test_a_field_of_a_tars_samples_gives_splits(originals, tmp_path):
    for number, split in enumerate(("train", "test")):
        members = {f"{number}.mp4": originals[number].read_bytes()}
        members[f"{number}.json"] = f'{{"subset": "{split}"}}'
        write_tar(tmp_path / f"{number}.tar", members)
    config = VIDEO | {"index_paths": tmp_path / "*.tar"}
    data = ingest(config, tmp_path / "store")
    assert (names_by_split(data), data.report["warnings"]) == (
        {"train": ["0.mp4"], "test": ["1.mp4"]},
        [],
    )
    assert data.given_splits(data.config) == {"train", "test"}
    pooled = ingest(config | {"drop_columns": "json.subset"}, tmp_path / "store")
    assert (pooled.splits, pooled.content["labelled"]) == ({"train": 2}, False)


def test_missing_videos_count_against_their_own_split_and_class(copy, tmp_path):
    copy(0, "a.mp4")
    copy(1, "b.mp4")
    rows = "path,label,split\n" + "a.mp4,cat,train\n" * 300 + "b.mp4,cat,test\n"
    config = VIDEO | {"index_paths": (index := tmp_path / "index.csv")}
    index.write_text(rows + "gone.mp4,cat,train\n" * 4)
    assert ingest(config, tmp_path / "store").splits == {"train": 300, "test": 1}
    index.write_text(rows + "gone.mp4,cat,test\n" * 4)
    with pytest.raises(raydata.RunError, match="4 of 5 inputs of the test split"):
        ingest(config, tmp_path / "store")
    index.write_text(rows + "gone.mp4,owl,train\n")
    with pytest.raises(raydata.RunError, match="class 'owl' in the train split"):
        ingest(config, tmp_path / "store")


def test_a_cut_tar_counts_for_the_samples_that_it_has_lost(originals, tmp_path):
    members = {f"{number}.mp4": originals[0].read_bytes() for number in range(10)}
    (tmp_path / "tars").mkdir()
    write_tar(tmp_path / "tars/0.tar", members)
    whole = write_tar(tmp_path / "tars/1.tar", members)
    whole.write_bytes(whole.read_bytes()[: int(2.5 * originals[0].stat().st_size)])
    with pytest.raises(raydata.RunError, match="8 of 20 inputs"):
        ingest(VIDEO | {"index_paths": tmp_path / "tars"}, tmp_path / "store")


def from_init(path, folder):
    write_config(str(path), str(folder / "config.yaml"))
    return ingest(yaml.safe_load((folder / "config.yaml").read_text()), folder / "store")


@pytest.mark.parametrize(
    ("column", "flags", "held_out"),
    [
        ("is_test", "0 0 1", "test"),
        ("is_valid", "False False True", "val"),
        ("is_train", "1 1 0", "test"),
    ],
)
def test_flags_of_a_split_are_asked_about_and_then_used(column, flags, held_out, copy, tmp_path):
    rows = [f"{copy(n, f'{n}.mp4').name},cat,{flag}" for n, flag in enumerate(flags.split())]
    index = tmp_path / "index.csv"
    index.write_text("\n".join([f"path,label,{column}", *rows]))
    with pytest.raises(raydata.InputError, match=f"Set `split_column: {column}`"):
        ingest(VIDEO | {"index_paths": index}, tmp_path / "store")
    expected = {"train": ["0.mp4", "1.mp4"], held_out: ["2.mp4"]}
    assert names_by_split(from_init(index, tmp_path)) == expected


@pytest.mark.parametrize(
    ("options", "message", "remedy"),
    [
        (
            {"drop_columns": "start_frame"},
            "seems to give splits",
            {"drop_columns": ["start_frame", "split"]},
        ),
        (
            {"drop_columns": "split", "start_column": "start_frame"},
            "`time_unit: frames`",
            {"time_unit": "frames"},
        ),
    ],
)
def test_numbered_splits_and_frames_are_asked_about(options, message, remedy, copy, tmp_path):
    copy(0, "a.mp4")
    copy(1, "b.mp4")
    (tmp_path / "index.csv").write_text("path,split,start_frame\na.mp4,0,1\nb.mp4,1,1\n")
    config = VIDEO | {"index_paths": tmp_path / "index.csv"} | options
    with pytest.raises(raydata.InputError, match=message):
        ingest(config, tmp_path / "store")
    assert ingest(config | remedy, tmp_path / "store").splits == {"train": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("videos", "indexes"),
    [
        (  # as on Kaggle, with one name in both folders
            ["train/a.mp4", "train/b.mp4", "test/a.mp4"],
            {
                "train.csv": "video_name,tag\na.mp4,cat\nb.mp4,dog",
                "test.csv": "video_name,tag\na.mp4,dog",
            },
        ),
        (  # Hugging Face's VideoFolder
            ["train/a.mp4", "train/b.mp4", "test/c.mp4"],
            {
                "train/metadata.csv": "file_name,label\na.mp4,cat\nb.mp4,dog",
                "test/metadata.csv": "file_name,label\nc.mp4,dog",
            },
        ),
        (  # UCF101
            ["UCF-101/cat/a.mp4", "UCF-101/dog/b.mp4", "UCF-101/dog/c.mp4"],
            {
                "lists/trainlist01.txt": "cat/a.mp4 0\ndog/b.mp4 1\n",
                "lists/testlist01.txt": "dog/c.mp4\n",
            },
        ),
    ],
)
def test_init_finds_the_index_and_the_videos_of_each_split(videos, indexes, copy, tmp_path):
    paths = [str(copy(number, f"set/{name}")) for number, name in enumerate(videos)]
    for name, text in indexes.items():
        (tmp_path / "set" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "set" / name).write_text(text)
    data = from_init(tmp_path / "set", tmp_path)
    tables = [VideoCatalog(data, split).table for split in ("train", "test")]
    assert [table["path"].to_pylist() for table in tables] == [paths[:2], paths[2:]]
    assert [table["label"].to_pylist() for table in tables] == [[0, 1], [1]]


@pytest.mark.parametrize("tops", [["set"] * 3, ["train", "train", "test"]])
def test_a_packed_folder_keeps_its_classes(tops, originals, tmp_path):
    names = [
        f"{top}/{name}"
        for top, name in zip(tops, ["cat/a.mp4", "dog/b.mp4", "dog/c.mp4"], strict=True)
    ]
    write_tar(
        tmp_path / "set.tar", {name: originals[n].read_bytes() for n, name in enumerate(names)}
    )
    data = ingest(VIDEO | {"index_paths": tmp_path / "set.tar"}, tmp_path / "store")
    labels = [
        label
        for split in data.splits
        for label in VideoCatalog(data, split).table["label"].to_pylist()
    ]
    assert [data.classes[label] for label in labels] == ["cat", "dog", "dog"]
