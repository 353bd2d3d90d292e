import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from raydata import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.records.listing import (
    SplitNaming,
    UnplacedFiles,
    files_of,
    list_data,
    other_folders,
    split_files,
)
from raydata.records.value_checks import rounded_integer, warn_of_lookalikes, warn_of_rounding


def split(names, **naming):
    """Each name's split."""
    files = [File(f"/tests/{name}", size, 0) for size, name in enumerate(names.split())]
    groups = split_files(files, "/tests", SplitNaming(**naming))
    splits = {file: name for name, members in groups.items() for file in members}
    return " ".join(splits[file] for file in files)


def write(folder, names):
    """Each file holds its own name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def listed(pattern, **naming):
    splits = list_data(str(pattern), Findings(), naming=SplitNaming(**naming))
    return {
        name: " ".join(Path(file.uri).read_text() for file in files)
        for name, files in splits.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        "train.parquet valid.csv.gz test.parquet",
        "data/train-00000-of-00002-a09b74b3.parquet data/validation-0.parquet data/test-0.parquet",
        "data_train.csv data_val.csv data_test.csv",
        "train_part1.csv dev.csv TestSet.csv",
        "salesTrain.csv salesEval.csv salesTest.csv",
        "wiki.train.tokens wiki.valid.tokens wiki.test.tokens",
        "toy.train toy.valid toy.test",
        "train2id.txt valid2id.txt test2id.txt",
        "training/a evaluation/a testing/a",
        "Split-train/test.csv dev/train.csv split=test/a",
        "year=1/split=train/a year=1/split=valid/b year=2/split=test/c",
        "seg_train/a seg_val/b seg_test/c",
        "ab_test/train.csv ab_test/val.csv ab_test/test.csv",
    ],
)
def test_each_usual_way_of_naming_a_split_is_taken(names):
    assert split(names) == "train val test"


@pytest.mark.parametrize(
    "names",
    ["test.csv", "blood_test_1.csv blood_test_2.csv", "latest.csv contest.csv", "train bus"],
)
def test_names_that_set_no_file_apart_mean_nothing(names):
    assert set(split(names).split()) == {"train"}


@pytest.mark.parametrize(
    "names", ["adult.data adult.test", "adult.data.gz adult.test.gz", "ml/ua.base ml/ua.test"]
)
def test_the_counterpart_of_a_test_suffix_is_the_training_set(names):
    assert split(names) == "train test"


@pytest.mark.parametrize(
    "names", ["sales.csv sales_test.csv", "train_stops.csv test_scores.csv", "g=control/a g=test/a"]
)
def test_a_name_that_is_only_perhaps_a_split_is_refused_and_the_option_settles_it(names):
    with pytest.raises(InputError, match=f"{names.split()[1]} may be held-out.*split_by_name"):
        split(names)
    assert split(names, by_name=True) == "train test"
    assert split(names, by_name=False) == "train train"


@pytest.mark.parametrize(
    "names", ["train.csv holdout.csv", "sales.csv salesHeldOut.csv", "fit/a hold_out/a"]
)
def test_a_holdout_is_not_trained_on_unasked(names):
    with pytest.raises(InputError, match=f"{names.split()[1]} may be held-out.*split_by_name"):
        split(names)
    assert split(names, by_name=False) == "train train"
    assert split("holdout_1.csv holdout_2.csv") == "train train"
    assert split("a.csv threshold_outliers.csv") == "train train"


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("train.csv", "test.csv", "sample_submission.csv"),
        ("train.txt", "test.txt", "test_ids.txt train_ids.txt trainval.txt"),
        ("a.train", "a.test", "a.data"),
        ("train/a train/b/c", "test/a", "extra/a"),
        ("data/train-0.csv data/train-1.csv", "data/test-0.csv", "data/extra.csv"),
    ],
)
def test_a_file_beside_the_splits_is_refused_and_both_remedies_work(tmp_path, train, test, others):
    write(tmp_path, f"{train} {test} {others}")
    with pytest.raises(UnplacedFiles, match=others.split()[0]) as refusal:
        listed(tmp_path)
    assert refusal.value.pattern in str(refusal.value)
    assert listed(refusal.value.pattern) == {"train": train, "test": test}
    assert others.split()[-1] in listed(tmp_path, by_name=True)["train"]


def test_two_names_for_val_are_refused_unless_asked_for():
    with pytest.raises(InputError, match=r"dev and eval.*split_by_name: true"):
        split("train/a dev/a eval/a")
    assert split("train/a dev/a eval/a", by_name=True) == "train val val"


def test_an_option_never_pools_a_given_split():
    with pytest.raises(ConfigError, match=r"test\.csv\. Remove `test_size`"):
        split("train.csv test.csv", made_by={"test": "test_size"})
    assert split("train.csv test.csv", made_by={"val": "val_size"}) == "train test"
    assert split("train.mp4 test.mp4", file_names=False) == "train train"


@pytest.mark.parametrize("duplicate", [os.symlink, os.link, shutil.copy])
def test_one_file_in_two_splits_is_refused(tmp_path, duplicate):
    write(tmp_path, "train/a train/b")
    duplicate(tmp_path / "train/b", write(tmp_path, "test/README.md") / "test/c")
    with pytest.raises(InputError, match=r"test/c is in test and also in train \(as .*train/b"):
        listed(tmp_path)


def test_parts_that_are_equal_by_chance_are_no_copy(tmp_path):
    write(tmp_path, "train/a train/b test/aa")
    shutil.copy(tmp_path / "train/b", tmp_path / "test/c")
    assert listed(tmp_path).keys() == {"train", "test"}


def test_braces_name_ranges_and_lists(tmp_path):
    write(tmp_path, "s-008.tar s-009.tar s-010.tar s-011.tar a/x b/y c/z {1,2}")
    assert listed(tmp_path / "s-{008..010}.tar") == {"train": "s-008.tar s-009.tar s-010.tar"}
    assert listed(tmp_path / "{a,b}") == listed(tmp_path / "{a/x,b/*}") == {"train": "a/x b/y"}
    assert listed(tmp_path / "{1,2}") == {"train": "{1,2}"}
    for pattern, message in {
        "s-{010..012}.tar": "s-012.tar does not exist",
        "s-{1..b}.tar": "Write a range",
        "{{a,b}": "partner",
    }.items():
        with pytest.raises(InputError, match=message):
            listed(tmp_path / pattern)


def test_only_documentation_is_passed_over(tmp_path):
    data = ["events.log", "license.csv", "license.txt", "license_plates.tsv", "readme_stats.json"]
    for name in data:
        (tmp_path / name).write_text("a,b\n1,2\n")
    for name in ("README", "README.txt", "LICENSE-MIT", "adult.names", "notes.md"):
        (tmp_path / name).write_text("About\n\nUse it, copy it, and pass it on.\nNo warranty.\n")
    findings = Findings()
    assert [Path(file.uri).name for file in files_of(str(tmp_path), findings)] == data
    assert len(findings.guesses) == 5 and not findings.warnings


def test_the_folder_that_names_the_split_is_told_from_the_others():
    assert other_folders("training dog/train/a.mp4", "train") == ["training dog"]
    assert other_folders("val_videos/train/a.mp4", "val") == ["train"]
    assert other_folders("cat/test.mp4", "test") == ["cat"]


def test_values_that_differ_only_in_case_or_padding_are_named():
    warnings = []
    for values in (["a", "b"], pa.array([1, 2]), [], ["Köln", "Bonn", "KÖLN "]):
        warn_of_lookalikes(warnings.append, values, "'city'", "fix them")
    assert len(warnings) == 1 and "'KÖLN ' and 'Köln'" in warnings[0]


def test_an_integer_is_found_exactly_if_float32_changes_it():
    for power in range(20, 64):
        for integer in (2**power - 1, -(2**power), 2**power - 2 ** (power - 20)):
            expected = None if int(np.float32(integer)) == integer else integer
            assert rounded_integer(pa.array([None, 3, integer])) == expected
    assert rounded_integer(np.array([[np.nan, 2.0**24 + 1]])) == 2**24 + 1
    assert rounded_integer(np.array([0.5, 2.0**24 + 1])) is None
    assert rounded_integer(np.array([1, 2], np.uint8)) is None
    warnings = []
    warn_of_rounding(warnings.append, 2**24 + 1, "'n'", "scale it")
    assert "16777217 becomes 16777216" in warnings[0]
