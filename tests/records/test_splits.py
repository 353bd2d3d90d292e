from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from raydata.core.errors import ConfigError, InputError
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.tables.config import TableConfig
from raydata.kinds.video.config import VideoConfig
from raydata.records.splits import (
    NO_SPLIT,
    TEST,
    TRAIN,
    VAL,
    Splits,
    choose_split_column,
    sample_times,
)


def test_changing_one_ratio_moves_nothing_into_or_out_of_the_other_split():
    ids = np.arange(10_000)
    codes = Splits(val=0.1, test=0.2).by_hash(ids)
    assert np.bincount(codes) / len(ids) == pytest.approx([0.7, 0.1, 0.2], abs=0.02)
    assert np.array_equal(Splits(val=0.3, test=0.2).by_hash(ids) == TEST, codes == TEST)
    assert np.array_equal(Splits(val=0.1, test=0.4).by_hash(ids) == VAL, codes == VAL)
    assert not np.array_equal(Splits(val=0.1, test=0.2, seed=1).by_hash(ids), codes)


def test_the_latest_samples_are_held_out():
    times = np.arange(10.0)[::-1]
    splits = Splits(val=0.2, test=0.1)
    starts = splits.starts(sample_times([times]))
    assert starts == {"val": 7, "test": 9}
    assert splits.by_time(times, starts).tolist() == [TEST, VAL, VAL] + [TRAIN] * 7
    assert splits.by_order(times)["val"].tolist() == [2, 1]
    assert Splits(test_start=datetime(1970, 1, 2, tzinfo=UTC)).starts([]) == {"test": 86_400}
    with pytest.raises(ConfigError, match="Swap them"):
        Splits(val_start=2, test_start=1).starts([])


def test_a_column_names_splits_in_any_usual_spelling():
    def place(row, text):
        return f"row {row}"

    codes = Splits.by_name("split", pa.array(["Training", "dev", None, "TEST"]), place)
    assert codes.tolist() == [TRAIN, VAL, NO_SPLIT, TEST]
    with pytest.raises(InputError, match=r"row 1: 'tset' in `split_column` is no split.*test"):
        Splits.by_name("split", pa.array(["train", "tset"]), place)


@pytest.mark.parametrize(
    ("config_type", "options", "key"),
    [
        (TableConfig, {"path": "a.csv", "target": "y"}, "val_size"),
        (RelationsConfig, {"triples": "a.csv"}, "ratios"),
        (VideoConfig, {"index_paths": "a.csv", "size": [8, 8], "clip_len": 2}, "val_ratio"),
    ],
)
def test_splits_speak_in_the_keys_of_their_kind(config_type, options, key):
    shares = config_type(**options).splits.options_for(0.25, 0.5)
    splits = config_type(**options, **shares).splits
    assert (splits.val, splits.test) == (0.25, 0.5)
    splits.require_filled(["train", "val", "test"], "rows")
    with pytest.raises(InputError, match=f"The val split is empty. Add rows, or change `{key}`"):
        splits.require_filled(["train", "test"], "rows")


def test_samples_that_share_any_key_take_the_split_of_the_first():
    codes = np.array([TEST, TRAIN, VAL, TRAIN, VAL])
    groups = np.array(["a", "b", "b", "c", "d"])
    contents = np.array([1, 2, 1, 2, 3])
    joined = Splits.together(codes, groups, contents)
    assert joined.tolist() == [TEST, TEST, TEST, TEST, VAL]
    assert Splits.first_apart(codes, contents) == (0, 2)
    assert Splits.first_apart(joined, contents) is None


def test_a_column_of_split_names_is_used_where_its_header_agrees():
    others = {"transport": ["train", "bus"], "env": ["dev", "test", "prod"], "set": ["A", "B"]}
    assert choose_split_column(others, "a.csv", "drop it") is None
    columns = others | {"Data Split": ["Training", " test", None]}
    assert choose_split_column(columns, "a.csv", "drop it") == "Data Split"


@pytest.mark.parametrize(
    "columns",
    [
        {"phase": ["train", "test"]},
        {"Usage": ["Training", "PublicTest", "PrivateTest"]},
        {"split": ["train", "test"], "old_split": ["train", "val"]},
    ],
)
def test_a_doubtful_column_of_split_names_is_asked_about(columns):
    with pytest.raises(InputError, match=r"a\.csv.*`split_column: \w+`. If not, drop it"):
        choose_split_column(columns, "a.csv", "drop it")
