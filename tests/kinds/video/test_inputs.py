import os
from pathlib import Path

import pytest
from footage import write_video
from helpers import epoch, ingest

import raydata
from raydata.core.store.ingestion import Scan
from raydata.kinds.video.index_table import column_of
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import number_labels

NAMES = ["cat/a 1.mp4", "dog/é, b.mp4", "dog/c.mp4"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("inputs") / "video.mp4")


@pytest.fixture
def root(tmp_path, video):
    for name in NAMES:
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(video, tmp_path / "raw" / name)
    return tmp_path / "raw"


def read(root, **options):
    """Each video's path, split and label, and the run with its warnings and guesses."""
    config = raydata.VideoConfig(size=(8, 8), **options)
    run = Scan()
    entries = gather(config, run).entries
    labels, _ = number_labels(entries, config.classes, run.warn)
    pairs = zip(entries, labels, strict=True)
    return [(os.path.relpath(e.uri, root), e.split, label) for e, label in pairs], run


def listed(root, **options):
    return read(root, **options)[0]


def read_list(root, text, /, **options):
    (root / "list.txt").write_text(text.format(*NAMES))
    videos, run = read(root, index_paths=root / "list.txt", **options)
    return [label for _, _, label in videos], run.warnings


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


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


@pytest.mark.slow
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
    videos = [entry[1:] for entry in listed(root, index_paths=root)]
    assert videos == [("train", 0), ("train", 1), ("val", 1)]
    assert [e[2] for e in listed(root, index_paths=root, classes=["dog", "cat"])] == [1, 0, 0]
    with pytest.raises(raydata.InputError, match="did you mean 'cats'"):
        listed(root, index_paths=root, classes=["dog", "cats"])


def test_ratios_keep_groups_together_and_adding_files_moves_none(tmp_path):
    def splits(folder, groups, **options):
        folder.mkdir()
        names = [f"v_g{group}_c{clip}.avi" for group in groups for clip in range(3)]
        (folder / "list.txt").write_text("\n".join(names))
        videos = listed(folder, index_paths=folder / "list.txt", val_ratio=0.1, **options)
        return {name: split for name, split, _ in videos}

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


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("{} 250 1\n{} 300 0\n{} 97 1\n", "-1"),
        ('"{}" 250 1\n"{}" 300 0\n"{}" 97 1\n', "2"),
        ("{} 0 250 1\n{} 16 300 0\n{} 3 97 1\n", "3"),
        ("{} 1 0.5 00:07\n{} 0 1.5 00:09\n{} 1 2 00:03\n", "1"),
    ],
)
def test_several_numbers_after_a_path_are_never_one_class(root, text, column):
    with pytest.raises(raydata.InputError, match=r"line 1 has several numbers.*`label_column`"):
        read_list(root, text)
    labels, (warning,) = read_list(root, text, label_column=column)
    assert labels == [1, 0, 1] and "not used: column_" in warning


def test_a_header_names_the_fields_of_a_list(root):
    text = "path frames label\n{} 250 1\n{} 300 0\n{} 97 1\n"
    assert read_list(root, text, drop_columns=["frames"]) == ([1, 0, 1], [])
    _, run = read(root, index_paths=root / "list.txt")
    assert "path from path ('cat/a 1.mp4'), label from label ('1')" in run.guesses[-1]
    with pytest.raises(raydata.InputError, match="line 3 has 4 fields"):
        read_list(root, text.replace("300", "300 7"))


@pytest.mark.parametrize(
    ("text", "warning", "remedy", "labels"),
    [
        ('path,y,start,end\n{},1,0,2\n"{}",0,0,3\n{},1,1,2\n', "not used: y, start, end",
         {"label_column": "y", "drop_columns": ["start", "End"]}, [1, 0, 1]),
        ("{} Cat\n{} cat\n{} dog\n", "'Cat' and 'cat'", {"classes": ["dog", "cat"]}, [1, 1, 0]),
        ("{} Cat\n{} cat\n{} dog\n", "case", {"classes": ["Cat", "cat", "dog"]}, [0, 1, 2]),
        ("{} 250 cat\n{} 97 dog\n{} 8 cat\n", "such as '250 cat'",
         {"label_column": "2", "drop_columns": ["1"]}, [0, 1, 0]),
        ("{} 0.5\n{} 1.5\n{} 2\n", "not all integers", {"classes": ["2", "1.5", "0.5"]}, [2, 1, 0]),
        ("{} 1\n#{} 0\n{} 2\n", "line 2", {"text": {"comment": "#"}}, [1, 2]),
        ("{} 1\n#{} 0\n{} 2\n", "comments", {"text": {"comment": ""}}, [1, 0, 2]),
    ],
)  # fmt: skip
def test_what_is_doubtful_gets_a_warning_that_an_option_settles(
    root, text, warning, remedy, labels
):
    (told,) = read_list(root, text)[1]
    assert warning in told
    assert read_list(root, text, **remedy) == (labels, [])


@pytest.mark.parametrize(
    "text",
    [
        "file name label\n{} 3\n{} 1\n{} 0\n",
        "# my videos\n{} 3\n{} 1\n{} 0\n",
        "{} class 1\n{} class 2\n{} class 1\n",
        "{} playing 3d games\n{} high 5\n{} eating\n",
        ',path,class\n0,{},a\n1,"{}",b\n2,{},a\n',
    ],
)
def test_an_ordinary_index_gets_no_warning(root, text):
    labels, warnings = read_list(root, text)
    assert warnings == [] and -1 not in labels


def test_a_column_of_splits_is_neither_the_label_nor_passed_over(root):
    text = 'path,subset\n{},training\n"{}",Test\n{},val\n'
    labels, (warning,) = read_list(root, text)
    assert labels == [-1] * 3 and "`split_column: subset`" in warning
    videos, run = read(root, index_paths=root / "list.txt", split_column="subset")
    assert ([split for _, split, _ in videos], run.warnings) == (["train", "test", "val"], [])
    with pytest.raises(raydata.InputError, match=r"row 3: 'vall' .* did you mean 'val'"):
        read_list(root, text.replace("val", "vall"), split_column="subset")


@pytest.mark.parametrize(
    "layout",
    [
        "{split}/{label}/a.mp4",
        "{label}/{split}/a.mp4",
        "{split}_videos/{label}/a.mp4",
        "split={split}/{label}/a.mp4",
        "{label}/{split}_01.mp4",
    ],
)
def test_names_give_splits_and_a_split_is_no_class(tmp_path, layout):
    expected = [
        (layout.format(split=split, label=name), split, label)
        for split in ("train", "test")
        for label, name in enumerate(("cat", "dog"))
    ]
    touch(tmp_path, *(path for path, _, _ in expected))
    videos, run = read(tmp_path, index_paths=tmp_path)
    assert (sorted(videos), run.warnings) == (sorted(expected), [])
    assert "has the class 'cat'" in run.guesses[0]
    if layout.startswith("{split}/"):
        assert listed(tmp_path, test_index_paths=tmp_path / "tes?/**") == expected[2:]
    pooled, run = read(tmp_path, index_paths=tmp_path, split_by_name=False)
    assert ({split for _, split, _ in pooled}, run.warnings) == ({"train"}, [])


def test_a_video_beside_the_splits_does_not_turn_them_into_classes(tmp_path):
    touch(tmp_path, "train/cat/a.mp4", "test/cat/b.mp4", "demo.mp4")
    videos, run = read(tmp_path, index_paths=tmp_path)
    assert videos == [("test/cat/b.mp4", "test", 0), ("train/cat/a.mp4", "train", 0)]
    assert "demo.mp4" in run.warnings[0]


def test_a_lone_folder_with_a_splits_name_may_be_a_class(tmp_path):
    touch(tmp_path / "a", "car/a.mp4", "train/b.mp4")
    videos, run = read(tmp_path / "a", index_paths=tmp_path / "a")
    assert ([entry[1:] for entry in videos], run.warnings) == ([("train", 0), ("train", 1)], [])
    touch(root := tmp_path / "b", "car/a.mp4", "test/car/b.mp4")
    assert "`split_by_name`" in read(root, index_paths=root)[1].warnings[0]
    videos, run = read(root, index_paths=root, split_by_name=True)
    assert ([entry[1:] for entry in videos], run.warnings) == ([("train", 0), ("test", 0)], [])


def test_index_files_and_the_folders_in_them_may_name_splits(tmp_path):
    (tmp_path / "train.txt").write_text("train/a.mp4 0\n")
    (tmp_path / "test.txt").write_text("test/b.mp4 1\n")
    expected = [("test/b.mp4", "test", 1), ("train/a.mp4", "train", 0)]
    assert sorted(listed(tmp_path, index_paths=tmp_path / "*.txt")) == expected
    (both := tmp_path / "all.csv").write_text("test/b.mp4,1\ntrain/a.mp4,0\n")
    assert "all were read as training data" in read(tmp_path, index_paths=both)[1].warnings[0]
    assert listed(tmp_path, index_paths=both, split_by_name=True) == expected


@pytest.mark.parametrize(
    ("cells", "column"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([7.0, None, "cat"], ["7", None, "cat"]),
        ([2**70, 1], [str(2**70), "1"]),
        (["a", ["b", "c"], None], [["a"], ["b", "c"], None]),
        ([[1, "cat"], []], [["1", "cat"], []]),
    ],
)
def test_fields_that_differ_in_type_between_samples_make_one_column(cells, column):
    assert column_of(cells).to_pylist() == column
