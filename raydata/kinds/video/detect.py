"""How `raydata init` recognises videos, tars and folders of frames."""

import contextlib
import functools
import math
import posixpath
import re
import statistics
from typing import Any, NamedTuple

from raydata.core.cluster.isolation import Sandbox
from raydata.core.config.base import RawConfig
from raydata.core.errors import AccessDenied, BadSample, InputError, RaydataError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.files import detect_records, read_here
from raydata.formats.options import ReadOptions, Unsettled
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.embedded import find_bytes_column
from raydata.kinds.video.index_guess import IndexGuess, guess_index
from raydata.kinds.video.index_table import (
    VideoQuestion,
    is_video,
    split_word,
)
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import read_labels
from raydata.media.recordings import (
    images_in,
    is_image,
    is_tar,
    list_members,
    plain_tar,
    series_of,
    split_member,
)
from raydata.records.listing import UnplacedFiles


def _videos_near(folder: str) -> list[str]:
    """A few from each of the first folders in it, and beside it if it holds only annotations."""
    waiting = [folder]
    videos = []
    if re.search("(?i)annot|label|meta|split|list", storage.name(folder)):
        waiting.append(storage.parent(folder))
    for _ in range(200):
        if not waiting:
            break
        current = waiting.pop(0)
        with contextlib.suppress(OSError, AccessDenied, InputError):  # others' folders
            names = [name for name in storage.list_names(current) if not name.startswith(".")]
            videos += [storage.join(current, name) for name in filter(is_video, names)][:3]
            inner = [storage.join(current, name) for name in names if "." not in name]
            waiting += filter(storage.is_folder, inner[:10])
    return videos


_INDEX_KEYS = {"train": "index_paths", "val": "val_index_paths", "test": "test_index_paths"}
_PATH_KEYS = ("path_template", "video_root")
_INDEX = re.compile(
    r"(?i)([^/]+/){0,2}[^/]+\.(txt|csv|tsv|jsonl?|parquet|arrow|feather|xlsx)(\.gz)?"
)
_INDEXES_TRIED = 12
_VIDEOS_SEEN = 16
_QUESTIONS_ANSWERED = 8
_TAR_BYTES_SEEN = 64 << 20
#: UCF101 cut the clips of a group from one recording.
_GROUP = r"v_(\w+_g\d+)_c\d+"
_SHORTER_SIDE = 224
_COMMENTS = {
    "path_template": "from the videos' names",
    "start_column": "each row is a segment",
    "split_by_name": "folders such as test/ are held out",
    "group_pattern": "clips of one group stay in one split",
    "max_bad_fraction": "some of the videos tried are missing or unreadable",
    "keep_columns": "given in the batch",
    "drop_columns": "or move some to keep_columns",
}
_OPTIONAL = [
    Line("augment", {"random_resized_crop": True, "flip": 0.5}, optional=True),
    Line("val_ratio", 0.1, optional=True),
    Line("cache", "compact", "lossy, and many times faster for each epoch", optional=True),
]


class VideoStarter(Starter):
    #: The source, as the config gives it.
    _written = ""

    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        self._written = path
        is_one_index = len(names) == 1 and _INDEX.fullmatch(names[0])
        file = storage.stat(self.source) if is_one_index else None
        if file:
            guess = guess_index(file, _videos_near(storage.parent(file.uri)), self.text)
            return guess and self._proposal({"index_paths": path}, guess)
        root = self.source if storage.is_folder(self.source) else _start_of(self.source, names)
        videos = _videos(root, names)
        if not videos:
            return self._with_bytes(path, root, names)
        indexes = self._indexes(root, names, videos) if root == self.source else {}
        if "train" not in indexes:
            return self._proposal({"index_paths": path}, IndexGuess({}, videos))
        guess = indexes["train"][1]
        paths = {
            _INDEX_KEYS[split]: posixpath.join(path, name)
            for split, (name, other) in indexes.items()
            if all(other.options.get(key) == guess.options.get(key) for key in _PATH_KEYS)
        }
        return self._proposal(paths, guess)

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        self._written = path
        with_video = sum(any(is_video(word.strip('"')) for word in line) for line in lines)
        if with_video <= len(lines) / 2:
            return None
        return self._proposal({"index_paths": path}, IndexGuess({}, []))

    def _with_bytes(self, path: str, root: str, names: list[str]) -> Proposal | None:
        """Files of records that hold the videos themselves."""
        records = [name for name in names if name.endswith((".parquet", ".arrow"))]
        file = storage.stat(storage.join(root, records[0])) if records else None
        if file is None:
            return None
        try:
            data = detect_records(file, ReadOptions(options=self.text))
            first = data and next(read_here(data, ReadOptions(options=self.text)), None)
        except InputError:
            return None
        config = VideoConfig(index_paths=(file.uri,), size=(1, 1))
        if first is None or not find_bytes_column(first, config):
            return None
        if storage.is_folder(self.source):
            path = posixpath.join(path, f"**/*{posixpath.splitext(records[0])[1]}")
        guess = guess_index(file, [], self.text)
        return guess and self._proposal({"index_paths": path}, guess)

    def _indexes(
        self, root: str, names: list[str], videos: list[str]
    ) -> dict[str, tuple[str, IndexGuess]]:
        """For each split, the first file that names it and is an index. A lone one is `train`."""
        stems = {name.partition(".")[0] for name in names if is_video(name)}
        # A file with a video's own stem describes that video, unless the stem is a split's name.
        stems -= SPLIT_NAMES.keys()
        files = {
            name for name in names if _INDEX.fullmatch(name) and name.partition(".")[0] not in stems
        }
        nearby = videos[:: len(videos) // 200 + 1]
        guesses = {}
        for name in sorted(files, key=lambda name: (not _split_of(name), name))[:_INDEXES_TRIED]:
            if guess := guess_index(storage.require(storage.join(root, name)), nearby, self.text):
                guesses[name] = guess
        if len(guesses) == 1:
            return {"train": guesses.popitem()}
        splits = {_split_of(name): (name, guess) for name, guess in reversed(guesses.items())}
        return {split: index for split, index in splits.items() if split}

    def _proposal(self, paths: dict[str, str], guess: IndexGuess) -> Proposal:
        options: dict[str, Any] = {key: [path] for key, path in sorted(paths.items())}
        if text := self.text.model_dump(mode="json", exclude_unset=True):
            options["text"] = text
        options |= guess.options
        if root := options.get("video_root"):
            options["video_root"] = storage.join(posixpath.dirname(paths["index_paths"]), root)
        options |= self._answers(options)
        if guess.videos and all(re.search(_GROUP, uri) for uri in guess.videos):
            options.setdefault("group_pattern", _GROUP)
        glances = _glance_at_some(guess.videos)
        if bad_share := guess.missing + glances.bad_share:
            options["max_bad_fraction"] = min(math.floor(10 * bad_share + 1) / 10, 0.9)
        lines = [Line(key, value, _COMMENTS.get(key, "")) for key, value in options.items()]
        if options.get("label_type") == "none":
            lines = [line for line in lines if line.key != "label_type"]
            comment = "each folder is the frames of one video; photos by class are not read"
            lines.append(Line("label_type", "none", comment, optional=_are_photos(guess.videos)))
        return Proposal(Evidence.LAYOUT, [*lines, *_clip_lines(glances), *_OPTIONAL])

    def _answers(self, options: dict[str, Any]) -> dict[str, Any]:
        """The likeliest answer to each question that an ingest asks before it opens a video."""
        answers: dict[str, Any] = {}
        for _ in range(_QUESTIONS_ANSWERED):
            asked = options | answers
            try:
                config = RawConfig(asked | self._absolute(asked) | {"size": (1, 1)}).build(
                    VideoConfig
                )
                read_labels(gather(config).entries, config, Findings())
            except VideoQuestion as question:
                answers |= question.options
            except Unsettled as question:
                answers["text"] = asked.get("text", {}) | question.text
            except UnplacedFiles as question:
                answers["index_paths"] = [question.pattern]
            except RaydataError:
                break
            if options | answers == asked:
                break
        return answers

    def _absolute(self, options: dict[str, Any]) -> dict[str, Any]:
        """The config gives the source as `_written`, which starts at the config's own folder."""

        def absolute(path: str) -> str:
            if storage.absolute(path) == path:
                return path
            return storage.absolute(posixpath.relpath(path, self._written), self.source)

        paths: dict[str, Any] = {
            key: list(map(absolute, options[key])) for key in _INDEX_KEYS.values() if key in options
        }
        if "video_root" in options:
            paths["video_root"] = absolute(options["video_root"])
        return paths


def _split_of(name: str) -> str | None:
    """By an index's name, or else by its folder's, as in Hugging Face's `test/metadata.csv`."""
    folder, base = posixpath.split(name)
    return SPLIT_NAMES.get((split_word(base) or posixpath.basename(folder)).lower())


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
        with contextlib.suppress(InputError), plain_tar(tar, _TAR_BYTES_SEEN) as plain:
            members, _ = list_members(tar, plain)
            return [
                storage.join(tar, name)
                for name in members
                if is_video(name) and storage.name(name)[0] != "."
            ]
    images = [storage.join(root, name) for name in names if is_image(name)]
    if len(images) > max(len(names) / 2, 1):
        return list(dict.fromkeys(map(storage.parent, images)))
    return []


class _Glances(NamedTuple):
    #: The size and the rate of each video that could be opened.
    seen: list[tuple[tuple[int, int], float]]
    bad_share: float


def _glance(uri: str, sandbox: Sandbox) -> tuple[tuple[int, int], float | None]:
    call = functools.partial(sandbox.call, "raydata.media.probe:glance", 30)
    in_tar = split_member(uri)
    if in_tar and storage.stat(in_tar[0]):
        tar, name = in_tar
        with plain_tar(tar, _TAR_BYTES_SEEN) as plain:
            members, _ = list_members(tar, plain)
            if name not in members:
                raise InputError(f"{name} is not at the start of {tar}.")
            size, rate = call(plain, *members[name])
    elif images := images_in(uri):
        size, _ = call(images[0].uri)
        rate = 0
    else:
        size, rate = call(uri)
    return size, rate


def _glance_at_some(videos: list[str]) -> _Glances:
    tried = videos[:: len(videos) // _VIDEOS_SEEN + 1]
    seen = []
    bad = 0
    with contextlib.closing(Sandbox()) as sandbox:
        for uri in tried:
            try:
                size, rate = _glance(uri, sandbox)
            except BadSample:
                bad += 1
            except InputError:
                continue
            else:
                bad += rate is None
                seen += [] if rate is None else [(size, rate)]
    return _Glances(seen, bad / len(tried) if seen else 0)


def _are_photos(folders: list[str]) -> bool:
    """The frames of a video are a numbered series, and of one size."""
    with contextlib.closing(Sandbox()) as sandbox:
        for images in filter(None, map(images_in, folders[:2])):
            tried = images[:: len(images) // _VIDEOS_SEEN + 1]
            try:
                series_of(images)
                sizes = {_glance(image.uri, sandbox)[0] for image in tried}
            except BadSample:
                return True
            if len(sizes) > 1:
                return True
    return False


def _clip_lines(glances: _Glances) -> list[Line]:
    seen = glances.seen
    if not seen:
        size = Line("size", [180, 320], "height and width; a guess, as no video could be opened")
        return [size, Line("clip_len", 16), Line("frame_skip", 2)]
    by_shape = sorted((size for size, _ in seen), key=lambda size: size[1] / size[0])
    height, width = by_shape[len(by_shape) // 2]
    scale = min(_SHORTER_SIDE / min(height, width), 1)
    scaled = [max(2 * round(side * scale / 2), 2) for side in (height, width)]
    lines = [Line("size", scaled, f"height and width; the videos have {height} and {width}")]
    rates = [rate for _, rate in seen]
    if not all(rates):
        return [*lines, Line("clip_len", 16), Line("frame_skip", 2)]
    rate = statistics.median_low(rates)
    fps = round(rate / max(round(rate / 15), 1), 3)
    span = " to ".join(dict.fromkeys(f"{bound:.4g}" for bound in (min(rates), max(rates))))
    return [*lines, Line("clip_len", 16), Line("fps", fps, f"the videos have {span}")]
