"""A video keeps its number and its split, and a class its number, whatever happens to the files."""

import io
import itertools
import os
import random
import shutil
import tarfile
from dataclasses import dataclass, replace

import av
import numpy as np
import pytest
from helpers import epoch, ingest, plain
from PIL import Image

import raydata
from raydata.kinds.video.catalog import VideoCatalog

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")
RATIOS = {"val_ratio": 0.3, "test_ratio": 0.3}


def pictures(content, count=4):
    return np.random.default_rng(content).integers(0, 256, (count, 16, 16, 3), np.uint8)


def write(path, content, count=4):
    """Uncompressed, so that all videos of one length have one size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", format="avi") as container:
        stream = container.add_stream("rawvideo", 10, width=16, height=16, pix_fmt="bgr24")
        for picture in pictures(content, count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
    return path


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def again(raw, tmp_path):
    def ingest_again(path=raw, fresh=False, prune=False, **options):
        config = {"kind": "video", "index_paths": path, "size": [16, 16], "clip_len": 2}
        return ingest(config | options, tmp_path / "store", fresh=fresh, prune=prune)

    return ingest_again


def rows(data):
    for split in data.splits:
        catalog = VideoCatalog(data, split)
        for row, number in zip(catalog.table.to_pylist(), catalog.sample_ids.tolist(), strict=True):
            yield row, (number, split)


def places(data, root):
    """The number and the split of each video, by its path."""
    return {os.path.relpath(row["path"], root): place for row, place in rows(data)}


def changes(data):
    counts = data.manifest["history"][-1]["changes"]
    return {name: count for name, count in counts.items() if count and name != "unit"}


def labels(data):
    return {os.path.basename(row["path"]): row["label"] for row, _ in rows(data)}


def test_a_new_class_follows_the_known_ones_and_one_that_is_gone_keeps_its_number(raw, again):
    write(raw / "cat/c.avi", 0)
    write(raw / "dog/d.avi", 1)
    again()
    write(raw / "ant/a.avi", 2)
    data = again()
    assert data.classes == ["cat", "dog", "ant"]
    assert labels(data) == {"c.avi": 0, "d.avi": 1, "a.avi": 2}
    shutil.rmtree(raw / "cat")
    (raw / "dog").rename(raw / "Dog")
    again(label_type="none")
    data = again()
    assert (data.classes, labels(data)) == (["cat", "dog", "ant"], {"d.avi": 1, "a.avi": 2})
    data = again(classes=["ant", "dog"])
    assert labels(data) == {"d.avi": 1, "a.avi": 0}
    assert "the number 0, which was 2" in " ".join(data.report["warnings"])
    assert again(fresh=True).classes == ["Dog", "ant"]


def test_classes_that_are_numbers_keep_their_count_and_never_turn_into_names(raw, again):
    for label in (0, 2, 10):
        write(raw / f"{label}/{label}.avi", label)
    again()
    shutil.rmtree(raw / "10")
    assert again().num_classes == 11
    write(raw / "other/x.avi", 3)
    with pytest.raises(raydata.InputError, match=r"'other'.*--fresh"):
        again()


def test_a_video_that_joins_two_splits_is_refused_until_the_store_starts_afresh(raw, again):
    options = RATIOS | {"group_pattern": r"g\d+"}
    for number in range(10):
        write(raw / f"g{number}_0.avi", number)
    name_in = {split: name for name, (_, split) in places(again(**options), raw).items()}
    bridge = raw / name_in["train"].replace("_0", "_1")
    shutil.copy(raw / name_in["test"], bridge)
    for ratios in ({}, {"val_ratio": 0.2}):
        with pytest.raises(raydata.InputError, match=rf"through {bridge}.*--fresh"):
            again(**options | ratios)
    now = places(again(fresh=True, **options), raw)
    assert now[name_in["train"]][1] == now[name_in["test"]][1] == now[bridge.name][1]


def test_splits_that_the_user_gives_are_obeyed_and_counted(raw, again):
    for number in range(4):
        write(raw / f"{'test' if number == 3 else 'train'}/cat/{number}.avi", number)
    before = places(again(), raw)
    (raw / "train/cat/0.avi").rename(raw / "test/cat/0.avi")
    data = again()
    assert places(data, raw)["test/cat/0.avi"] == (before["train/cat/0.avi"][0], "test")
    assert changes(data) == {"moved": 1}


def test_another_group_pattern_is_obeyed_and_a_wider_one_moves_nothing(raw, again):
    for number in range(12):
        write(raw / f"g{number // 2}_{number}.avi", number)
    apart = places(again(**RATIOS), raw)
    data = again(group_pattern=r"g\d", **RATIOS)
    together = places(data, raw)
    assert len({(name[:2], split) for name, (_, split) in together.items()}) == 6
    assert changes(data) == {"moved": sum(apart[name] != together[name] for name in apart)}
    for path in list(raw.iterdir()):
        path.rename(raw / f"g{int(path.name[1]) + 4}{path.name[2:]}")
    renamed = places(again(group_pattern=r"g\d", **RATIOS), raw)
    assert set(renamed.values()) == set(together.values())
    assert places(again(group_pattern=r"[gh]\d", **RATIOS), raw) == renamed


def test_files_that_take_turns_under_one_name_are_divided_by_the_ratios(raw, again):
    for day in range(8):
        write(raw / "latest.avi", day)
        data = again(**RATIOS)
        (raw / "latest.avi").rename(raw / f"{day}.avi")
    assert len(data.splits) > 1


def test_segments_and_repeated_rows_keep_their_numbers(raw, again):
    def ingest_rows(lines):
        (raw / "index.csv").write_text("\n".join(["path,a,b,caption", *lines]))
        columns = {"start_column": "a", "end_column": "b", "keep_columns": ["caption"]}
        data = again(raw / "index.csv", time_unit="frames", **columns, **RATIOS)
        return {row["kept"]["caption"]: place for row, place in rows(data)}, changes(data)

    lines = []
    for number in range(5):
        write(raw / f"{number}.avi", number, 8)
        spans = ("0,4", "0,4", "4,8")
        lines += [f"{number}.avi,{span},c{number}{row}" for row, span in enumerate(spans)]
    before, _ = ingest_rows(lines)
    for number in range(5):
        (raw / f"{number}.avi").rename(raw / f"x{number}.avi")
    lines = [f"x{line}" for line in reversed(lines[1:])]
    del before["c00"]
    assert ingest_rows(lines) == (before, {"removed": 1})
    write(raw / "x4.avi", 44, 8)
    now, counted = ingest_rows([*lines, "x4.avi,2,6,new"])
    assert (now, counted) == (before | {"new": (15, before["c40"][1])}, {"added": 1, "changed": 3})
    for number in range(4):
        write(raw / f"x{number}.avi", 50 + number, 8)
    now, _ = ingest_rows([f"x{number}.avi,1,7,c{number}" for number in range(4)])
    assert all(split == before[f"{caption}2"][1] for caption, (_, split) in now.items())


def pack(tar, videos):
    tar.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(tar, "w") as archive:
        for name, path in videos.items():
            archive.add(path, name)


def write_frames(folder, content, first):
    folder.mkdir(parents=True)
    for number, picture in enumerate(pictures(content), first):
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "BMP")
        (folder / f"{number:03}.bmp").write_bytes(file.getvalue())


def pixels_by_number(data):
    return {
        number: (split, plain(batch["video"]))
        for split in data.splits
        for number, batch in zip(
            VideoCatalog(data, split).sample_ids.tolist(),
            epoch(data, 1, split=split, shuffle=False),
            strict=True,
        )
    }


@pytest.mark.parametrize("form", ["files", "tars", "frames"])
def test_moved_files_are_not_indexed_or_cached_again_nor_taken_for_others(form, tmp_path, again):
    """All have one size and one time, and each takes the name of another."""

    def lay_out(folder, contents, first):
        for number, content in enumerate(contents):
            if form == "frames":
                write_frames(folder / f"{number}", content, first)
            else:
                write(folder / f"{number}.avi", content)
        if form == "tars":
            videos = sorted(folder.iterdir())
            pack(folder / "all.tar", {path.name: path for path in videos})
            for path in videos:
                path.unlink()
        for path in folder.rglob("*"):
            os.utime(path, (1, 1))
        return folder

    options = RATIOS | {"cache": "raw", "label_type": "none"}
    before = pixels_by_number(again(lay_out(tmp_path / "a", range(5), 0), **options))
    shutil.rmtree(tmp_path / "a")
    data = again(lay_out(tmp_path / "b", [1, 2, 3, 4, 0], 7), prune=True, **options)
    assert not {"index", "cache"} & data.report["seconds"].keys()
    assert pixels_by_number(data) == pixels_by_number(data.with_options(cache="none")) == before
    data = again(lay_out(tmp_path / "c", [2, 3, 4, 0, 1, 1, 9], 0), **options)
    assert changes(data) == {"added": 2}
    now = pixels_by_number(data)
    assert now.items() >= before.items() and len({pixels for _, pixels in now.values()}) == 6
    assert now == pixels_by_number(data.with_options(cache="none"))


def test_files_of_one_size_and_time_that_swap_names_are_told_apart(raw, again):
    def lay_out(contents):
        for number, content in enumerate(contents):
            os.utime(write(raw / "new", content), (1, 1))
            (raw / "new").rename(raw / f"{number}.avi")
        return again(cache="raw", **RATIOS)

    before = pixels_by_number(lay_out([0, 1, 2]))
    data = lay_out([1, 0, 2])
    assert not {"index", "cache"} & data.report["seconds"].keys()
    assert pixels_by_number(data) == pixels_by_number(data.with_options(cache="none")) == before
    assert again(cache="raw", prune=True, **RATIOS).report["tasks"]["done"] == 0
    data = lay_out([1, 0, 7])
    assert changes(data) == {"changed": 1}
    assert pixels_by_number(data) == pixels_by_number(data.with_options(cache="none")) != before


def test_a_folder_that_is_moved_whole_is_the_same_version(raw, again, tmp_path):
    for number in range(3):
        write(raw / f"{number}.avi", number)
    first = again(**RATIOS)
    raw.rename(tmp_path / "elsewhere")
    moved = again(tmp_path / "elsewhere", **RATIOS)
    assert (moved.version, moved.fingerprint) == (1, first.fingerprint)
    assert raydata.verify(moved.uri) == []


@dataclass(frozen=True)
class Clip:
    """The model's truth about a file."""

    identity: int
    #: That of the clip which it was first copied from.
    origin: int
    content: int
    is_broken: bool = False


class History:
    """Changes the files at random. A name is `class/group_take.avi`."""

    def __init__(self, root, seed):
        self.root = root
        self.random = random.Random(seed)
        self.counter = itertools.count()
        self.clips = {}
        self.gone = {}
        self._touched = set()

    def name(self, group=None):
        group = group or f"g{next(self.counter)}"
        return f"{self.random.choice(['cat', 'dog', 'ant'])}/{group}_{next(self.counter)}.avi"

    def put(self, name, clip):
        self.clips[name] = clip
        self._touched.add(clip.origin)
        path = write(self.root / name, clip.content)
        if clip.is_broken:
            path.write_bytes(b"no video")

    def take(self, name):
        (self.root / name).unlink()
        self._touched.add(self.clips[name].origin)
        return self.clips.pop(name)

    def add(self, group=None):
        identity = next(self.counter)
        self.put(self.name(group), Clip(identity, identity, identity))

    def pass_a_day(self):
        """Copies change one at a time, since nothing could tell them apart otherwise."""
        self._touched = set()
        for name, clip in list(self.clips.items()):
            if clip.is_broken:
                self.put(name, replace(clip, is_broken=False))
        for action in self.random.choices(ACTIONS, k=3):
            names = [name for name, clip in self.clips.items() if clip.origin not in self._touched]
            if len(names) > 2:
                self._act(action, *self.random.sample(names, 2))

    def _act(self, action, name, other):
        clip = self.clips[name]
        has_gone_copy = any(gone.origin == clip.origin for gone in self.gone.values())
        if action == "add":
            self.add(self.random.choice([None, group_of(name)]))
        elif action == "remove":
            self.gone[name] = self.take(name)
        elif action == "rename" and not has_gone_copy:
            self.put(self.name(group_of(name)), self.take(name))
        elif action == "copy" and not has_gone_copy:
            self.put(self.name(), replace(clip, identity=next(self.counter)))
        elif action == "encode":
            self.put(name, replace(clip, content=next(self.counter)))
        elif action == "break":
            self.put(name, replace(clip, is_broken=True))
        elif action == "return" and self.gone:
            name, clip = self.gone.popitem()
            self.put(name, clip)
        elif action == "swap" and group_of(name) == group_of(other):
            origins = [clip.origin for clip in (*self.clips.values(), *self.gone.values())]
            if origins.count(clip.origin) == origins.count(self.clips[other].origin) == 1:
                self.put(name, self.clips[other])
                self.put(other, clip)


ACTIONS = ("add", "add", "remove", "rename", "copy", "encode", "break", "return", "swap")


def group_of(name):
    return name.split("/")[1].split("_")[0]


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_follow_a_plain_model(seed, raw, again):
    history = History(raw, seed)
    for number in range(8):
        history.add(f"g100{number // 2}")
    options = RATIOS | {"max_bad_fraction": 1, "group_pattern": r"g\d+" if seed % 2 else None}
    numbers = {}
    classes = []
    splits = {}
    yesterday = {}
    for day in range(14):
        if day == 9:
            options["val_ratio"] = 0.5
            splits = {key: split for key, split in splits.items() if split != "train"}
        data = again(prune=day % 4 == 3, **options)
        stored = places(data, raw)
        clips = {name: clip for name, clip in history.clips.items() if not clip.is_broken}
        assert stored.keys() == clips.keys()
        today = {}
        for name, clip in clips.items():
            number, split = stored[name]
            assert numbers.setdefault(clip.identity, number) == number
            ties = [clip.origin, group_of(name)] if options["group_pattern"] else [clip.origin]
            assert {splits.setdefault(tie, split) for tie in ties} == {split}
            today[clip.identity] = (split, (clip.content, name[:3]))
        assert sorted(numbers.values()) == list(range(len(numbers)))
        assert data.classes[: len(classes)] == classes
        classes = data.classes
        assert all(classes[row["label"]] == row["path"].split("/")[-2] for row, _ in rows(data))
        both = today.keys() & yesterday.keys()
        expected = {
            "added": len(today) - len(both),
            "removed": len(yesterday) - len(both),
            "moved": sum(today[key][0] != yesterday[key][0] for key in both),
            "changed": sum(today[key][1] != yesterday[key][1] for key in both),
        }
        if day and any(expected.values()):
            assert changes(data) == {name: count for name, count in expected.items() if count}
        if day % 5 == 4:
            assert again(**options).version == data.version
        yesterday = today
        history.pass_a_day()


def test_a_new_class_may_begin_among_the_held_out_videos(again, raw):
    for content, name in enumerate(["train/cat", "train/dog", "test/cat"]):
        write(raw / name / f"{content}.avi", content)
    assert again().classes == ["cat", "dog"]
    write(raw / "test/ant/3.avi", 3)
    data = again()
    assert data.classes == ["cat", "dog", "ant"]
    assert sorted(VideoCatalog(data, "test").table["label"].to_pylist()) == [0, 2]
