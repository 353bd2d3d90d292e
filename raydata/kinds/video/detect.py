"""How `raydata init` recognises videos, tars, folders of frames, and their indexes."""

import contextlib
import posixpath
import re
import statistics
from typing import Any

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.order.positions import SPLIT_NAMES
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.video.index_guesses import Guess, guess_index, videos_near
from raydata.kinds.video.names import is_video
from raydata.media.folders import images_in, is_image
from raydata.media.tars import is_tar, list_members, split_member

_INDEX_KEYS = {"train": "index_paths", "val": "val_index_paths", "test": "test_index_paths"}
_INDEX = re.compile(r"(?i)([^/]+/){0,2}[^/]+\.(txt|csv|tsv|jsonl?|parquet)(\.gz)?")
_SPLIT_WORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(SPLIT_NAMES)})(list)?(?![a-z])")
_INDEXES_TRIED = 12
_VIDEOS_SEEN = 8
_SHORTER_SIDE = 224
_COMMENTS = {
    "path_template": "from the videos' names",
    "start_column": "each row is a segment",
    "keep_columns": "given in the batch",
    "drop_columns": "or move some to keep_columns",
}
_OPTIONAL = [
    Line("on_short", "loop", "or reject videos that are shorter than a clip"),
    Line("augment", {"random_resized_crop": True, "flip": 0.5}, optional=True),
    Line("val_ratio", 0.1, optional=True),
    Line("cache", "compact", "lossy, and many times faster for each epoch", optional=True),
]


class VideoStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        if len(names) == 1 and _INDEX.fullmatch(names[0]) and (file := storage.stat(self.source)):
            guess = guess_index(file, videos_near(storage.parent(file.uri)), self.text)
            return guess and self._proposal({"index_paths": path}, guess)
        root = self.source if storage.is_folder(self.source) else _start_of(self.source, names)
        videos = _videos(root, names)
        if not videos:
            return None
        indexes = self._indexes(root, names, videos) if root == self.source else {}
        if "train" not in indexes:
            return self._proposal({"index_paths": path}, Guess({}, videos))
        guess = indexes["train"][1]
        paths = {
            _INDEX_KEYS[split]: posixpath.join(path, name)
            for split, (name, own) in indexes.items()
            if own.options.get("path_template") == guess.options.get("path_template")
        }
        return self._proposal(paths, guess)

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        with_video = sum(any(is_video(word.strip('"')) for word in line) for line in lines)
        if with_video <= len(lines) / 2:
            return None
        return self._proposal({"index_paths": path}, Guess({}, []))

    def _indexes(
        self, root: str, names: list[str], videos: list[str]
    ) -> dict[str, tuple[str, Guess]]:
        """For each split, the first file that names it and is an index. A lone one is `train`."""
        stems = {name.partition(".")[0] for name in names if is_video(name)}
        files = [n for n in names if _INDEX.fullmatch(n) and n.partition(".")[0] not in stems]
        files += [n for n in names if _INDEX.fullmatch(n) and n.partition(".")[0] in SPLIT_NAMES]
        nearby = videos[:: len(videos) // 200 + 1]
        found = {}
        for name in sorted(set(files), key=lambda n: (not _split_of(n), n))[:_INDEXES_TRIED]:
            if guess := guess_index(storage.require(storage.join(root, name)), nearby, self.text):
                found[name] = guess
        if len(found) == 1:
            return {"train": found.popitem()}
        splits = {_split_of(name): (name, guess) for name, guess in reversed(found.items())}
        return {split: own for split, own in splits.items() if split}

    def _proposal(self, paths: dict[str, str], guess: Guess) -> Proposal:
        lines = [Line(key, [path]) for key, path in sorted(paths.items())]
        if text := self.text.model_dump(mode="json", exclude_unset=True):
            lines.append(Line("text", text))
        lines += [Line(key, value, _COMMENTS.get(key, "")) for key, value in guess.options.items()]
        return Proposal(Evidence.LAYOUT, [*lines, *_clip_lines(guess.videos), *_OPTIONAL])


def _split_of(name: str) -> str | None:
    match = _SPLIT_WORD.search(posixpath.basename(name))
    return SPLIT_NAMES[match[1].lower()] if match else None


def _start_of(pattern: str, names: list[str]) -> str:
    """The folder from which the names that a file or a glob gave start."""
    root = storage.parent(pattern)
    while root != storage.parent(root) and not storage.stat(storage.join(root, names[0])):
        root = storage.parent(root)
    return root


def _videos(root: str, names: list[str]) -> list[str]:
    """Files, or else members of the first tar, or else folders of images."""
    if videos := [storage.join(root, name) for name in names if is_video(name)]:
        return videos
    if tar := next((storage.join(root, name) for name in names if is_tar(name)), None):
        with contextlib.suppress(InputError):
            return [storage.join(tar, name) for name in list_members(tar)[0] if is_video(name)]
    images = [storage.join(root, name) for name in names if is_image(name)]
    if len(images) > max(len(names) / 2, 1):
        return list(dict.fromkeys(map(storage.parent, images)))
    return []


def _glance_at(uri: str) -> tuple[Any, ...]:
    """The arguments of `glance`."""
    if (in_tar := split_member(uri)) and storage.stat(in_tar[0]):
        return in_tar[0], *list_members(in_tar[0])[0].get(in_tar[1], ())
    images = images_in(uri)
    return (images[0].uri if images else uri,)


def _clip_lines(videos: list[str]) -> list[Line]:
    seen = []
    with contextlib.closing(Sandbox()) as sandbox:
        for uri in videos[:: len(videos) // _VIDEOS_SEEN + 1]:
            with contextlib.suppress(BadSample, InputError):
                seen.append(sandbox.call("raydata.media.probe:glance", 30, *_glance_at(uri)))
    if not seen:
        size = Line("size", [180, 320], "height and width; a guess, as no video could be opened")
        return [size, Line("clip_len", 16), Line("frame_skip", 2)]
    by_shape = sorted((size for size, _ in seen), key=lambda size: size[1] / size[0])
    height, width = by_shape[len(by_shape) // 2]
    scale = min(_SHORTER_SIDE / min(height, width), 1)
    scaled = [max(2 * round(side * scale / 2), 2) for side in (height, width)]
    lines = [Line("size", scaled, f"height and width; the videos have {height} and {width}")]
    rates = [rate for _, rate in seen if rate]
    if not rates:
        return [*lines, Line("clip_len", 16), Line("frame_skip", 2)]
    rate = statistics.median_low(rates)
    fps = round(rate / max(round(rate / 15), 1), 3)
    span = " to ".join(dict.fromkeys(f"{own:.4g}" for own in (min(rates), max(rates))))
    return [*lines, Line("clip_len", 16), Line("fps", fps, f"the videos have {span}")]
