"""The three splits, and assignment to them by a stable hash."""

import numpy as np

from raydata.core.order.hashing import unit

SPLITS = ("train", "val", "test")

#: What people call the splits in folder names and split columns.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "evaluation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_by_hash(hashes: np.ndarray, val_ratio: float, test_ratio: float) -> np.ndarray:
    """Indices into SPLITS.

    Test takes the bottom of the range and validation the top, so that changing one ratio moves
    nothing into or out of the other split.
    """
    place = unit(hashes)
    return np.select([place < test_ratio, place >= 1 - val_ratio], [2, 1], 0).astype(np.int8)
