"""How `raydata init` recognises videos, stills, tars and folders of frames."""

import contextlib
import math
import posixpath
import re
from typing import Any

from raydata.core.config.base import RawConfig
from raydata.core.errors import AccessDenied, InputError, RaydataError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.files import detect_records, read_here
from raydata.formats.options import ReadOptions, Unsettled
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.video.captions import CAPTION
from raydata.kinds.video.config import TIME_OPTIONS, VideoConfig
from raydata.kinds.video.embedded import find_bytes_column
from raydata.kinds.video.index_guess import IndexGuess, guess_index
from raydata.kinds.video.index_table import (
    VideoQuestion,
    is_video,
    is_video_or_still,
    split_word,
)
from raydata.kinds.video.inputs import gather
from raydata.kinds.video.labels import read_labels
from raydata.kinds.video.shape_guess import TAR_BYTES_SEEN, are_photos, glance_at_some, shape_lines
from raydata.media.recordings import (
    is_image,
    is_tar,
    list_members,
    plain_tar,
)
from raydata.media.stills import has_still_suffix
from raydata.records.listing import UnplacedFiles


def _videos_near(folder: str) -> list[str]:
    """A few from each of the first folders in it, and beside it if it holds only annotations."""
    waiting = [folder]
    videos = []
    stills = []
    if re.search("(?i)annot|label|meta|split|list", storage.name(folder)):
        waiting.append(storage.parent(folder))
    for _ in range(200):
        if not waiting:
            break
        current = waiting.pop(0)
        with contextlib.suppress(OSError, AccessDenied, InputError):  # others' folders
            names = [name for name in storage.list_names(current) if not name.startswith(".")]
            videos += [storage.join(current, name) for name in filter(is_video, names)][:3]
            stills += [storage.join(current, name) for name in filter(has_still_suffix, names)][:3]
            inner = [storage.join(current, name) for name in names if "." not in name]
            waiting += filter(storage.is_folder, inner[:10])
    return videos or stills


_INDEX_KEYS = {"train": "index_paths", "val": "val_index_paths", "test": "test_index_paths"}
_PATH_KEYS = ("path_template", "video_root")
_INDEX = re.compile(
    r"(?i)([^/]+/){0,2}[^/]+\.(txt|csv|tsv|jsonl?|parquet|arrow|feather|xlsx)(\.gz)?"
)
_INDEXES_TRIED = 12
_QUESTIONS_ANSWERED = 8
#: Of the number of videos. Fewer images among them are taken for illustrations.
_LEAST_STILLS_SHARE = 0.1
#: UCF101 cut the clips of a group from one recording.
_GROUP = r"v_(\w+_g\d+)_c\d+"
_COMMENTS = {
    "images": "each image is a sample of one frame",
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
        videos = _samples(root, names)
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
        if with_video <= len(lines) / 2:  # a table may well name a picture in each row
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
        config = VideoConfig(index_paths=(file.uri,), size=(1, 1), images=True)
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
        stems = {name.partition(".")[0] for name in names if is_video_or_still(name)}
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
        if any(map(has_still_suffix, guess.videos)):
            options["images"] = True
        options |= guess.options
        if root := options.get("video_root"):
            options["video_root"] = storage.join(posixpath.dirname(paths["index_paths"]), root)
        options |= self._answers(options)
        if guess.videos and all(re.search(_GROUP, uri) for uri in guess.videos):
            options.setdefault("group_pattern", _GROUP)
        glances = glance_at_some(guess.videos)
        if bad_share := guess.missing + glances.bad_share:
            options["max_bad_fraction"] = min(math.floor(10 * bad_share + 1) / 10, 0.9)
        lines = [Line(key, value, _COMMENTS.get(key, "")) for key, value in options.items()]
        if options.get("label_type") == "none":
            lines = [line for line in lines if line.key != "label_type"]
            comment = "each folder is the frames of one video; for photos, write images: true"
            lines.append(Line("label_type", "none", comment))
        has_segments = any(map(options.get, TIME_OPTIONS))
        lines += shape_lines(glances.seen, images="images" in options, has_segments=has_segments)
        return Proposal(Evidence.LAYOUT, [*lines, *_OPTIONAL])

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


def _samples(root: str, names: list[str]) -> list[str]:
    """Videos and stills, or else members of the first tar, or else folders of frames."""
    stills = [storage.join(root, name) for name in names if has_still_suffix(name)]
    if videos := [storage.join(root, name) for name in names if is_video(name)]:
        return videos + _stills_among(videos, stills)
    if tar := next((storage.join(root, name) for name in names if is_tar(name)), None):
        with contextlib.suppress(InputError), plain_tar(tar, TAR_BYTES_SEEN) as plain:
            members, _ = list_members(tar, plain)
            uris = [storage.join(tar, name) for name in members if storage.name(name)[0] != "."]
            stems = {_stem(uri) for uri in uris if is_video(uri)}
            stills = [uri for uri in uris if has_still_suffix(uri) and _stem(uri) not in stems]
            return [*filter(is_video, uris), *stills]
    stems = {name.partition(".")[0] for name in names if has_still_suffix(name)}
    # Such as a caption, which a video's frames do not each have.
    described = sum(name.partition(".")[0] in stems for name in names) - len(stills)
    if len(stills) <= max((len(names) - described) / 2, 1):
        return []
    folders = list(dict.fromkeys(storage.parent(uri) for uri in stills if is_image(uri)))
    has_captions = 2 * sum(name.endswith(f".{CAPTION}") for name in names) > len(stills)
    return stills if has_captions or not folders or are_photos(folders) else folders


def _stem(uri: str) -> str:
    return storage.name(uri).partition(".")[0]


def _stills_among(videos: list[str], stills: list[str]) -> list[str]:
    """None if they are few, or the videos' thumbnails, or their frames."""
    stems = set(map(_stem, videos))
    others = [uri for uri in stills if _stem(uri) not in stems]
    if len(others) < max(_LEAST_STILLS_SHARE * len(videos), 2):
        return []
    folders = list(dict.fromkeys(map(storage.parent, others)))
    lie_beside = not set(map(storage.parent, videos)).isdisjoint(folders)
    return stills if lie_beside or are_photos(folders) else []
