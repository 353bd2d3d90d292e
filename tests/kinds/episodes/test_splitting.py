"""No held-out episode is trained on."""

import numpy as np
import pytest
from robot_cases import STEPS, frames_of, from_init, stored, whole, write_demos

import raydata

pytestmark = pytest.mark.usefixtures("spare_decoder", "no_report_page")


def contents(data):
    """For each split, what its episodes were written as."""
    return {
        split: (whole(data, split)["actions"][::STEPS, 0] // 10).int().tolist()
        for split in data.splits
    }


def test_a_demo_in_two_masks_is_refused_by_name(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", episodes=range(4), train=[0, 1, 2], valid=[1, 2, 3])
    with pytest.raises(raydata.InputError, match=r"train and val: a.hdf5/demo_1, a.hdf5/demo_2\."):
        stored(path, tmp_path / "store")
    assert contents(stored(path, tmp_path / "store", episodes=[0, 3])) == {"train": [0], "val": [3]}
    assert contents(stored(path, tmp_path / "store", ignore_splits=True)) == {"train": [0, 1, 2, 3]}
    assert from_init(path, tmp_path)[0]["episodes"] == [0, 3]


def test_a_demo_outside_the_masks_is_placed_only_when_asked(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", train=[0], valid=[1])
    with pytest.raises(raydata.InputError, match=r"a.hdf5/demo_2. Set `unplaced`"):
        stored(path, tmp_path / "store", episodes=[0, 2])
    data = stored(path, tmp_path / "store", unplaced="train")
    assert contents(data) == {"train": [0, 2], "val": [1]}
    config, data = from_init(path, tmp_path)
    assert config["unplaced"] == "drop" and data.splits == {"train": STEPS, "val": STEPS}


def test_the_names_of_files_give_splits_which_a_ratio_never_pools(tmp_path):
    write_demos(tmp_path / "raw/train.hdf5", episodes=range(12))
    write_demos(tmp_path / "raw/test.hdf5", episodes=[20, 21])
    splits = contents(stored(tmp_path / "raw", tmp_path / "store", val_ratio=0.4))
    assert splits["test"] == [20, 21] and sorted(splits["train"] + splits["val"]) == [*range(12)]
    with pytest.raises(raydata.ConfigError, match=r"test split of its own.*Remove `test_ratio`"):
        stored(tmp_path / "raw", tmp_path / "store", test_ratio=0.4)
    write_demos(tmp_path / "raw/more.hdf5", episodes=[30])
    with pytest.raises(raydata.InputError, match=r"more.hdf5/demo_0. Set `unplaced`"):
        stored(tmp_path / "raw", tmp_path / "store")

    (tmp_path / "raw/train.hdf5").unlink()
    with pytest.raises(raydata.InputError, match="split_by_name"):
        stored(tmp_path / "raw", tmp_path / "store")
    config, data = from_init(tmp_path / "raw", tmp_path)
    assert config["split_by_name"] and data.splits == {"train": STEPS, "test": 2 * STEPS}


def test_a_split_by_ratio_keeps_copies_together_and_moves_no_original(tmp_path):
    def add_numbering(group, episode):
        group["index"] = np.full(STEPS, len(group.parent))

    ratios = {"val_ratio": 0.3, "test_ratio": 0.3}
    path = write_demos(tmp_path / "a.hdf5", add_numbering, range(10))
    originals = contents(stored(path, tmp_path / "store", **ratios))
    write_demos(path, add_numbering, [*range(10)] * 2)
    doubled = contents(stored(path, tmp_path / "store", **ratios))
    assert len(originals) == 3
    assert doubled == {split: episodes * 2 for split, episodes in originals.items()}


def test_a_copy_in_a_given_split_is_refused_unless_its_pictures_differ(tmp_path):
    def add_camera(group, episode):
        group["image"] = frames_of(len(group.parent))

    path = write_demos(tmp_path / "a.hdf5", add_camera, episodes=[0, 1, 0], test=[2])
    assert contents(stored(path, tmp_path / "store")) == {"train": [0, 1], "test": [0]}
    write_demos(path, lambda group, _: group.update(image=frames_of(0)), [0, 1, 0], test=[2])
    with pytest.raises(raydata.InputError, match=r"demo_0 in train, and a\.hdf5/demo_2 in test"):
        stored(path, tmp_path / "store")
