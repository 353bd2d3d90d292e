import numpy as np
import pyarrow as pa
import pytest

from raydata.core.io.storage import File
from raydata.records.listing import SplitNaming, other_folders, split_files
from raydata.records.value_checks import rounded_integer, warn_of_lookalikes, warn_of_rounding


def split(names, **naming):
    """Each name's split, with "-" for one that is left out, and the warnings."""
    files, warnings = [File(f"/tests/{name}", 1, 0) for name in names.split()], []
    groups = split_files(files, "/tests", warnings.append, SplitNaming(**naming))
    splits = {file: name for name, own in groups.items() for file in own}
    return " ".join(splits.get(file, "-") for file in files), " ".join(warnings)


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
def test_each_usual_way_of_naming_a_split_is_taken_without_a_warning(names):
    assert split(names) == ("train val test", "")


@pytest.mark.parametrize(
    "names",
    ["test.csv", "blood_test_1.csv blood_test_2.csv", "latest.csv contest.csv", "train bus"],
)
def test_names_that_set_no_file_apart_mean_nothing(names):
    splits, warnings = split(names)
    assert (set(splits.split()), warnings) == ({"train"}, "")


@pytest.mark.parametrize(
    "names", ["adult.data adult.test", "train_stations.csv test_scores.csv", "g=control/a g=test/a"]
)
def test_a_name_that_is_only_perhaps_a_split_is_told_and_the_option_settles_it(names):
    splits, warnings = split(names)
    assert splits == "train train" and names.split()[1] in warnings
    assert split(names, by_name=True) == ("train test", "")
    assert split(names, by_name=False) == ("train train", "")


def test_files_beside_the_splits_and_merged_names_are_told():
    splits, warnings = split("train.txt test.txt trainval.txt train_ids.txt test_ids.txt")
    assert splits == "train test - - -" and "3 files lie outside" in warnings
    splits, warnings = split("train/a dev/a eval/a")
    assert splits == "train val val" and "dev and eval" in warnings


def test_an_option_that_makes_a_split_outranks_file_names():
    splits, warnings = split("train.csv test.csv", made_by={"test": "test_size"})
    assert splits == "train train" and "`test_size` is set" in warnings
    assert split("train.csv test.csv", made_by={"val": "val_size"}) == ("train test", "")
    assert split("train.mp4 test.mp4", file_names=False) == ("train train", "")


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
