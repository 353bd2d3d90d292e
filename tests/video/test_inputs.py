import os
from pathlib import Path

import pytest
from footage import write_video
from helpers import epoch, ingest

import raydata
from raydata.video.inputs import gather, number_labels

NAMES = ["cat/a 1.mp4", "dog/é, b.mp4", "dog/c.mp4"]


@pytest.fixture
def root(tmp_path):
    video = write_video(tmp_path / "video.mp4")
    for name in NAMES:
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(video, tmp_path / "raw" / name)
    return tmp_path / "raw"


def listed(root, **options):
    config = raydata.VideoConfig(size=(8, 8), **options)
    entries = gather(config).entries
    labels, _ = number_labels(entries, config.classes)
    return [
        (os.path.relpath(e.uri, root), e.split, n) for e, n in zip(entries, labels, strict=True)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("{}\n\n  {}  \n# a note\n./{}", [-1, -1, -1]),
        ("{} 3\n{} 101\n\n{}  0\n", [3, 101, 0]),
        ("path label\n{} 3\n{} 1\n{} 0\n", [3, 1, 0]),
        ("{} riding a bike\n{} eating\n{} eating\n", [1, 0, 0]),
        ("{}\t1\n{}\t2\n{}\t3\n", [1, 2, 3]),
        ('{},1\n"{}",2\n{},3\n', [1, 2, 3]),
        ('Label , Path,seconds\nb,{},1\na,"{}",2\n,,\nb,{},3\n', [1, 0, 1]),
        ("My videos;\n\nfile;class\n{};1.0\n{};\n{};3.0\n", [1, -1, 3]),
        (',video\n0,{}\n1,"{}"\n2,{}\n', [-1, -1, -1]),
        ('path\n{}\n"{}"\n{}\n', [-1, -1, -1]),
    ],
)
def test_index_files_as_people_save_them(root, text, labels, newline, encoding):
    (root / "list.txt").write_bytes(text.format(*NAMES).replace("\n", newline).encode(encoding))
    expected = [(name, "train", label) for name, label in zip(NAMES, labels, strict=True)]
    assert listed(root, index_paths=root / "list.txt") == expected


def test_ucf_lists_with_a_root_backslashes_and_an_unlabelled_test_list(root, tmp_path):
    (tmp_path / "train.txt").write_text("cat\\a 1.mp4 1\ndog/é, b.mp4 2\n")
    (tmp_path / "test.txt").write_text("dog/c.mp4\n")
    lists = {"index_paths": tmp_path / "train.txt", "test_index_paths": tmp_path / "test.txt"}
    assert listed(root, video_root=root, **lists) == [
        (NAMES[0], "train", 1),
        (NAMES[1], "train", 2),
        (NAMES[2], "test", 2),
    ]


@pytest.mark.parametrize("pattern", ["", "*/*.mp4", "**/*"])
def test_class_folders_give_labels(root, tmp_path, pattern):
    (root / "cat" / "._a 1.mp4").write_text("left by macOS")
    (root / "cat" / "notes.txt").write_text("not a video")
    data = ingest({"kind": "video", "index_paths": root / pattern, "size": [8, 8]}, tmp_path / "s")
    (batch,) = epoch(data, 3, shuffle=False)
    assert [data.classes[label] for label in batch["label"]] == ["cat", "dog", "dog"]
    assert [Path(path).parent.name for path in batch["path"]] == ["cat", "dog", "dog"]
    assert data.report["rejected"] == []


def test_split_folders_share_their_classes(root):
    (root / "train").mkdir()
    (root / "validation/dog").mkdir(parents=True)
    (root / "dog/c.mp4").rename(root / "validation/dog/c.mp4")
    for name in ("cat", "dog"):
        (root / name).rename(root / "train" / name)
    found = [entry[1:] for entry in listed(root, index_paths=root)]
    assert found == [("train", 0), ("train", 1), ("val", 1)]
    assert [e[2] for e in listed(root, index_paths=root, classes=["dog", "cat"])] == [1, 0, 0]
    with pytest.raises(raydata.InputError, match="did you mean 'cats'"):
        listed(root, index_paths=root, classes=["dog", "cats"])


def test_ratios_keep_groups_together_and_adding_files_moves_none(tmp_path):
    def splits(folder, groups, **options):
        folder.mkdir()
        names = [f"v_g{group}_c{clip}.avi" for group in groups for clip in range(3)]
        (folder / "list.txt").write_text("\n".join(names))
        found = listed(folder, index_paths=folder / "list.txt", val_ratio=0.1, **options)
        return {name: split for name, split, _ in found}

    few = splits(tmp_path / "a", range(100), test_ratio=0.2)
    many = splits(tmp_path / "b", range(999, -1, -1), test_ratio=0.2)
    assert few.items() <= many.items()
    for split, share in (("train", 0.7), ("val", 0.1), ("test", 0.2)):
        assert list(many.values()).count(split) / 3000 == pytest.approx(share, abs=0.03)
    grouped = splits(tmp_path / "c", range(100), group_pattern=r"_g\d+")
    assert len({(name.split("_")[1], split) for name, split in grouped.items()}) == 100
    assert set(grouped.values()) == {"train", "val"}
    with pytest.raises(raydata.ConfigError, match="does not match 'v_g0_c0"):
        splits(tmp_path / "d", range(1), group_pattern="actor")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "no video is listed"),
        (b"a.mp4,1,2\nb.mp4,3,4\n", "Set `label_column`"),
        (b"youtube_id,start\nabc,1\n", "Set `path_column`"),
        (b"path,label\na.mp4,1\nb.mp4,2,3\nc.mp4,1\n", "line 3"),
        (b"PK\x03\x04", "Excel"),
    ],
)
def test_unusable_indexes_are_explained(tmp_path, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(raydata.InputError, match=message):
        listed(tmp_path, index_paths=tmp_path / "list.csv")
