"""How `raydata init` recognises videos and their indexes."""

import posixpath

from raydata.core.order.splits import SPLIT_NAMES
from raydata.starter import Evidence, Line, Proposal, Starter
from raydata.video.names import is_video

_INDEX_KEYS = {"train": "index_paths", "val": "val_index_paths", "test": "test_index_paths"}
_CLIPS = [
    Line("size", [180, 320], "height and width; frames are resized, then cropped"),
    Line("clip_len", 16),
    Line("frame_skip", 2),
    Line("on_short", "loop", "or reject videos that are shorter than a clip"),
    Line("val_ratio", 0.1, optional=True),
    Line("cache", "compact", "lossy, and many times faster for each epoch", optional=True),
]


class VideoStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        if not any(map(is_video, names)):
            return None
        indexes = {}
        for name in names:
            stem, suffix = posixpath.splitext(name.lower())
            if stem in SPLIT_NAMES and suffix in (".txt", ".csv", ".tsv"):
                indexes[_INDEX_KEYS[SPLIT_NAMES[stem]]] = posixpath.join(path, name)
        if "index_paths" not in indexes:
            indexes = {"index_paths": path}
        lines = [Line(key, [index]) for key, index in sorted(indexes.items())]
        return Proposal(Evidence.LAYOUT, [*lines, *_CLIPS])

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        with_video = sum(any(is_video(word.strip('"')) for word in line) for line in lines)
        if with_video <= len(lines) / 2:
            return None
        return Proposal(Evidence.LAYOUT, [Line("index_paths", [path]), *_CLIPS])
