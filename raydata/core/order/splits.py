"""The three splits, and their other names."""

SPLITS = ("train", "val", "test")

#: What people call the splits in folder names and split columns.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "evaluation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
