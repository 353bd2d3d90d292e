import os
from pathlib import Path

import pytest
from footage import write_video
from helpers import epoch, ingest

import raydata
from raydata.core.store.ingestion import Scan
from raydata.kinds.video.index_table import column_of
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import read_labels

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
    labels = read_labels(entries, config, run).values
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
        (b"youtube_id,seconds\nabc,1\n", "Set `path_column`"),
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
        ('path,y,size\n{},1,2\n"{}",0,3\n{},1,2\n', "not used: y, size",
         {"label_column": "y", "drop_columns": ["Size"]}, [1, 0, 1]),
        ("{} 1\n#{} 0\n{} 2\n", "line 2", {"text": {"comment": "#"}}, [1, 2]),
        ("{} 1\n#{} 0\n{} 2\n", "comments", {"text": {"comment": ""}}, [1, 0, 2]),
    ],
)  # fmt: skip
def test_what_is_passed_over_gets_a_warning_that_an_option_settles(
    root, text, warning, remedy, labels
):
    (told,) = read_list(root, text)[1]
    assert warning in told
    assert read_list(root, text, **remedy) == (labels, [])


def read_column(folder, labels, **options):
    """The numbers and the class names of these labels."""
    rows = "".join(f'{row}.mp4,"{label}"\n' for row, label in enumerate(labels))
    (folder / "index.csv").write_text(f"path,label\n{rows}")
    config = raydata.VideoConfig(size=(8, 8), index_paths=folder / "index.csv", **options)
    run = Scan()
    numbered = read_labels(gather(config, run).entries, config, run)
    assert run.warnings == []
    return numbered.values, numbered.classes


@pytest.mark.parametrize(
    ("labels", "options", "numbers", "classes"),
    [
        (["cat", "Cat ", "dog", "cat", " DOG", "dog"], {}, [0, 0, 1, 0, 1, 1], ["cat", "dog"]),
        (["Cat", "cat", "dog"], {"classes": ["dog", "cat"]}, [1, 1, 0], ["dog", "cat"]),
        (["Cat", "cat"], {"classes": ["Cat", "cat"]}, [0, 1], ["Cat", "cat"]),
        (["a", "A", "b"], {}, [1, 0, 2], ["A", "a", "b"]),
        (["EU", "NA", "", "US"], {}, [0, 1, -1, 2], ["EU", "NA", "US"]),
        (["cat", "NA", "?"], {"classes": ["NA", "cat"]}, [1, 0, -1], ["NA", "cat"]),
        (["3", "NA", "1"], {}, [3, -1, 1], []),
        (["2", "2.0", "1.000000000000000000e+00"], {}, [2, 2, 1], []),
        (["2", "2.0", "cat", "dog", "owl"], {}, [0, 0, 1, 2, 3], ["2", "cat", "dog", "owl"]),
        (["5.0", "2.0", "5"], {"classes": [2, 5]}, [1, 0, 1], ["2", "5"]),
        (["0", "1", "2", "3", "-1"], {}, [0, 1, 2, 3, -1], []),
        (["Cat;dog", "cat", "cat"], {"label_type": "multi"}, [[0, 1], [0], [0]], ["cat", "dog"]),
    ],
)
def test_spellings_of_a_class_are_one(labels, options, numbers, classes, tmp_path):
    assert read_column(tmp_path, labels, **options) == (numbers, classes)


@pytest.mark.parametrize(
    ("labels", "question", "answer", "numbers"),
    [
        (["0", "1", "unknown", "1"], "row 3.*'unknown'.*na_values",
         {"text": {"na_values": ["unknown"]}}, [0, 1, -1, 1]),
        (["0", "1", "#DIV/0!", "1"], "row 3.*types", {"text": {"types": {"label": "text"}}},
         [1, 2, 0, 2]),
        (["cat", "NA", "dog"], "row 2.*a class or a missing value",
         {"text": {"types": {"label": "text"}}}, [1, 0, 2]),
        (["cat", "NA", "dog"], "na_values", {"text": {"na_values": ["NA"]}}, [0, -1, 1]),
        (["0.5", "1.5", "2"], "row 1.*`label_type`", {"label_type": "number"}, [0.5, 1.5, 2]),
        (["0.5", "1.5", "2"], "`label_type`", {"label_type": "class"}, [0, 1, 2]),
        (["a;b", "a", "b"], "row 1.*'a;b'", {"label_type": "multi"}, [[0, 1], [0], [1]]),
        (["-1", "1", "1"], r"`classes: \[-1, 1\]`", {"classes": [-1, 1]}, [0, 1, 1]),
        (["-1", "0", "1"], "na_values", {"text": {"na_values": [-1]}}, [-1, 0, 1]),
    ],
)  # fmt: skip
def test_labels_that_may_be_no_classes_are_asked_about(labels, question, answer, numbers, tmp_path):
    with pytest.raises(raydata.InputError, match=question):
        read_column(tmp_path, labels)
    assert read_column(tmp_path, labels, **answer)[0] == numbers


def test_labels_that_would_get_a_wrong_name_or_value_are_refused(root):
    with pytest.raises(raydata.InputError, match=r"row 2 has the label 2.*count from 1"):
        read_column(root, ["1", "2"], classes=["cat", "dog"])
    assert read_column(root, ["1", "2"], classes=["none", "cat", "dog"])[0] == [1, 2]
    with pytest.raises(raydata.InputError, match="float32 would blur"):
        read_column(root, ["1700000001", "1700000002"], label_type="number")
    text = "{} 250 cat\n{} 97 dog\n{} 8 cat\n"
    with pytest.raises(raydata.InputError, match=r"'250 cat'.*`label_column`"):
        read_list(root, text)
    assert read_list(root, text, label_column="2", drop_columns=["1"]) == ([0, 1, 0], [])


def test_a_test_lists_placeholder_is_no_class(tmp_path):
    (tmp_path / "train.txt").write_text("a.mp4 cat\nb.mp4 dog\n")
    (tmp_path / "test.txt").write_text("c.mp4 ?\n")
    videos = listed(tmp_path, index_paths=tmp_path / "*.txt")
    assert sorted(videos) == [("a.mp4", "train", 0), ("b.mp4", "train", 1), ("c.mp4", "test", -1)]


@pytest.mark.parametrize(
    ("header", "named", "answer"),
    [
        ("start,end", {}, {"start_column": "start", "end_column": "end"}),
        ("Start Time,duration", {}, {"start_column": "Start Time", "duration_column": "duration"}),
        ("start,end", {"start_column": "start"}, {"end_column": "end"}),
        ("start_frame,stop_frame", {},
         {"start_column": "start_frame", "end_column": "stop_frame", "time_unit": "frames"}),
    ],
)  # fmt: skip
def test_times_that_no_option_names_are_asked_about(header, named, answer, tmp_path):
    (index := tmp_path / "index.csv").write_text(f"path,label,{header}\na.mp4,0,0,2\n")
    config = {"size": (8, 8), "index_paths": index}
    settings = " and ".join(f"`{key}: {value}`" for key, value in answer.items())
    with pytest.raises(raydata.InputError, match=settings):
        gather(raydata.VideoConfig(**config, **named))
    assert gather(raydata.VideoConfig(**config, **named, **answer)).entries[0].segment == (0, 2)
    whole = gather(raydata.VideoConfig(**config, drop_columns=header.split(",")))
    assert whole.entries[0].segment is None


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
    assert read_list(root, text) == ([-1] * 3, [])
    index = root / "list.txt"

    def splits(**options):
        return [split for _, split, _ in listed(root, index_paths=index, **options)]

    assert splits() == ["train", "test", "val"]
    assert splits(drop_columns="subset") == splits(split_by_name=False) == ["train"] * 3
    with pytest.raises(raydata.ConfigError, match=r"test split already.*Remove `test_ratio`"):
        splits(test_ratio=0.2)
    with pytest.raises(raydata.InputError, match=r"given as val, and .* names several"):
        listed(root, val_index_paths=index)
    for unclear in (text.replace("subset", "stage"), "{} train\n{} test\n{} val\n"):
        with pytest.raises(raydata.InputError, match=r"`split_column: \w+`") as asked:
            read_list(root, unclear)
        assert splits(**asked.value.options) == ["train", "test", "val"]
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
    with pytest.raises(raydata.InputError, match=r"demo\.mp4: the name gives no split") as asked:
        listed(tmp_path, index_paths=tmp_path)
    expected = [("test/cat/b.mp4", "test", 0), ("train/cat/a.mp4", "train", 0)]
    assert sorted(listed(tmp_path, index_paths=asked.value.pattern)) == expected
    touch(other := tmp_path / "other", "train/cat/a.mp4", "holdout/cat/b.mp4")
    with pytest.raises(raydata.InputError, match=r"holdout/cat/b\.mp4 in no split"):
        listed(other, index_paths=other)


def test_a_folder_that_all_videos_share_is_no_class(tmp_path):
    touch(tmp_path, "UCF/videos/Cat/x/a.mp4", "UCF/videos/cat/b.mp4", "UCF/videos/dog/c.mp4")
    assert [label for _, _, label in listed(tmp_path, index_paths=tmp_path)] == [0, 0, 1]


def test_what_would_be_passed_over_in_a_folder_is_refused(tmp_path):
    touch(tmp_path, "a.mp4", "b.mkv", "more.tar")
    with pytest.raises(raydata.InputError, match="videos and also tars") as asked:
        listed(tmp_path, index_paths=tmp_path)
    assert len(listed(tmp_path, **asked.value.options)) == 2
    with pytest.raises(raydata.ConfigError, match="`filter` needs columns"):
        listed(tmp_path, **asked.value.options, filter="score < 30")


def test_a_lone_folder_with_a_splits_name_may_be_a_class(tmp_path):
    touch(tmp_path / "a", "car/a.mp4", "train/b.mp4")
    videos, run = read(tmp_path / "a", index_paths=tmp_path / "a")
    assert ([entry[1:] for entry in videos], run.warnings) == ([("train", 0), ("train", 1)], [])
    touch(root := tmp_path / "b", "car/a.mp4", "test/car/b.mp4")
    with pytest.raises(raydata.InputError, match="`split_by_name: true`"):
        read(root, index_paths=root)
    videos, run = read(root, index_paths=root, split_by_name=True)
    assert ([entry[1:] for entry in videos], run.warnings) == ([("train", 0), ("test", 0)], [])


def test_index_files_and_the_folders_in_them_may_name_splits(tmp_path):
    (tmp_path / "train.txt").write_text("train/a.mp4 0\n")
    (tmp_path / "test.txt").write_text("test/b.mp4 1\n")
    expected = [("test/b.mp4", "test", 1), ("train/a.mp4", "train", 0)]
    assert sorted(listed(tmp_path, index_paths=tmp_path / "*.txt")) == expected
    (both := tmp_path / "all.csv").write_text("test/b.mp4,1\ntrain/a.mp4,0\n")
    assert listed(tmp_path, index_paths=both) == expected
    pooled = listed(tmp_path, index_paths=both, split_by_name=False)
    assert {split for _, split, _ in pooled} == {"train"}
    both.write_text("crash test/b.mp4,1\ntraining dog/a.mp4,0\n")
    assert listed(tmp_path, index_paths=both)[0][1] == "train"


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
