"""From index files, folders, tars and globs to a list of videos with labels and splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry, IndexEntries, entries_of
from raydata.kinds.video.index_files import read_index
from raydata.kinds.video.index_table import is_video
from raydata.kinds.video.tars import TarSurvey, count_lost, survey_tars, tar_entries
from raydata.media.recordings import is_image, is_tar
from raydata.records.listing import SplitNaming, other_folders, split_files
from raydata.records.value_checks import warn_of_idle_options

_INDEX_OPTIONS = ("video_root", "path_template", "records_key")
_COLUMN_OPTIONS = (
    *("path_column", "label_column", "split_column", "drop_columns", "filter"),
    *("start_column", "end_column", "duration_column"),
)
_SPLIT_WORD = re.compile("|".join(SPLIT_NAMES), re.IGNORECASE)


@dataclass
class VideoInputs:
    entries: list[Entry] = field(default_factory=list)
    index_files: list[File] = field(default_factory=list)
    #: For each index file, what was detected about its form.
    detected: dict[str, dict[str, object]] = field(default_factory=dict)
    surveys: dict[File, TarSurvey] = field(default_factory=dict)
    filtered_out: int = 0
    #: For each split, about how many samples lay in the parts of tars that cannot be read.
    lost_samples: Counter[str] = field(default_factory=Counter)

    def add(self, index: IndexEntries) -> None:
        self.entries += index.entries
        self.filtered_out += index.filtered_out

    @property
    def faults(self) -> dict[str, str]:
        """What is wrong with each tar that cannot be read to its end."""
        return {tar.uri: survey["fault"] for tar, survey in self.surveys.items() if survey["fault"]}


def gather(config: VideoConfig, run: Scan | None = None) -> VideoInputs:
    """Without a `run`, nobody hears of the guesses and the warnings."""
    run = run or Scan()
    inputs = VideoInputs()
    lists = (config.index_paths, config.val_index_paths, config.test_index_paths)
    for split, patterns in zip(SPLITS, lists, strict=True):
        for pattern in patterns:
            _add(inputs, pattern, split, config, run)
    if not inputs.entries:
        raise _no_videos(inputs, ", ".join(sum(lists, ())))
    if not inputs.index_files:
        idle = _INDEX_OPTIONS if inputs.surveys else (*_INDEX_OPTIONS, *_COLUMN_OPTIONS)
        reasons = dict.fromkeys(idle, "`index_paths` names videos and no index file")
        warn_of_idle_options(run.warn, config, reasons)
    _split_by_ratio([entry for entry in inputs.entries if entry.split == "train"], config)
    splits_by_uri = defaultdict(set)
    for entry in inputs.entries:
        splits_by_uri[entry.uri].add(entry.split)
    if leaked := [uri for uri, splits in splits_by_uri.items() if len(splits) > 1]:
        run.warn(f"{len(leaked):,} videos are in two splits, such as {leaked[0]}")
    return inputs


def given_splits(config: VideoConfig) -> set[str]:
    unsplit = config.model_copy(update={"val_ratio": 0, "test_ratio": 0})
    return {entry.split for entry in gather(unsplit).entries}


def _no_videos(inputs: VideoInputs, paths: str) -> InputError:
    if inputs.filtered_out:
        return InputError(
            f"{paths}: none of the {inputs.filtered_out:,} rows passes `filter`. Loosen it."
        )
    fault = next((f" {uri} is {fault}." for uri, fault in inputs.faults.items()), "")
    return InputError(f"{paths}: no video is listed.{fault} Check `index_paths`.")


def _add(inputs: VideoInputs, pattern: str, split: str, config: VideoConfig, run: Scan) -> None:
    """A folder or a glob means its videos; if it has none, its tars; or else its images."""
    root, files = expand(pattern)
    if any(is_video(file.uri) for file in files):
        videos = _only(is_video, "video", files, run)
        inputs.entries += _from_folders(root, videos, split, config, run)
    elif any(is_tar(file.uri) for file in files):
        _add_tars(inputs, root, _only(is_tar, "tar", files, run), split, config, run)
    elif any(is_image(file.uri) for file in files):
        folders = defaultdict(list)
        for image in _only(is_image, "image", files, run):
            folders[storage.parent(image.uri)].append(image)
        start = storage.parent(root) if root in folders and len(folders) == 1 else root
        entries = _from_folders(start, [File(uri, 0, 0) for uri in folders], split, config, run)
        inputs.entries += [
            replace(entry, file=None, images=folders[entry.uri]) for entry in entries
        ]
    elif storage.is_folder(pattern):
        _only(is_video, "video", files, run)
    else:
        _add_indexes(inputs, root, files, split, config, run)


def _only(is_wanted: Callable[[str], bool], what: str, files: list[File], run: Scan) -> list[File]:
    if others := [file.uri for file in files if not is_wanted(file.uri)]:
        run.warn(
            f"{len(others):,} files have no {what} suffix and were left out, such as {others[0]}"
        )
    return [file for file in files if is_wanted(file.uri)]


def _naming(config: VideoConfig, *, file_names: bool) -> SplitNaming:
    made_by = config.splits.held_out
    if config.val_index_paths:
        made_by["val"] = "val_index_paths"
    if config.test_index_paths:
        made_by["test"] = "test_index_paths"
    return SplitNaming(by_name=config.split_by_name, file_names=file_names, made_by=made_by)


def _by_split(
    root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> dict[str, list[File]]:
    if split == "train" and len(files) > 1:
        return split_files(files, root, run.warn, _naming(config, file_names=True))
    return {split: files}


def _add_tars(
    inputs: VideoInputs, root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> None:
    # Without a store, the caller only asks which splits and columns there are.
    needs_all = isinstance(run, Ingestion) or config.split_column or config.filter
    for named_split, tars in _by_split(root, files, split, config, run).items():
        surveys = survey_tars(tars if needs_all else tars[:1], config, run)
        inputs.surveys |= surveys
        inputs.lost_samples[named_split] += count_lost(list(surveys.values()))
        inputs.add(tar_entries(surveys, root, named_split, config, run))


def _add_indexes(
    inputs: VideoInputs, root: str, files: list[File], split: str, config: VideoConfig, run: Scan
) -> None:
    for named_split, indexes in _by_split(root, files, split, config, run).items():
        for file in indexes:
            base = config.video_root or storage.parent(file.uri)
            table, inputs.detected[file.uri] = read_index(file, base, config, run)
            index = entries_of(table, base, named_split, config, run)
            if named_split == "train" and not config.split_column:
                _split_listed(index.entries, file.uri, base, config, run)
            inputs.index_files.append(file)
            inputs.add(index)


def _split_listed(
    entries: list[Entry], uri: str, base: str, config: VideoConfig, run: Scan
) -> None:
    """A list may join splits on purpose, so its videos' folders decide only if asked to."""
    files = [File(entry.uri, 0, 0) for entry in entries]
    naming = replace(_naming(config, file_names=False), made_by={})
    named = split_files(files, base, lambda _: None, naming)
    if config.split_by_name:
        splits = {file.uri: split for split, members in named.items() for file in members}
        for entry in entries:
            entry.split = splits[entry.uri]
    elif len(named) > 1:
        run.warn(
            f"{uri} lists videos in folders for {' and '.join(named)}, and all were read as "
            f"training data; {naming.remedy}"
        )


def _from_folders(
    root: str, videos: list[File], split: str, config: VideoConfig, run: Scan
) -> list[Entry]:
    """root/train/cat/a.mp4 gives a split and a class; root/cat/a.mp4 only a class."""
    named = _named_splits(root, videos, config, run) if split == "train" else None
    splits = named or dict.fromkeys(videos, split)
    tops = {storage.relative(file.uri, root).partition("/")[0].lower() for file in videos}
    only_this_split = all(SPLIT_NAMES.get(top) == split for top in tops)
    has_split_folders = named or (only_this_split and config.split_by_name is not False)
    entries = []
    for file in (file for file in videos if file in splits):
        name = storage.relative(file.uri, root)
        folders = other_folders(name, splits[file]) if has_split_folders else name.split("/")[:-1]
        label = folders[0] if folders else None
        entries.append(Entry(uri=file.uri, name=name, split=splits[file], label=label, file=file))
    if entries and (named or entries[0].label):
        first = entries[0]
        shown = f"the class {first.label!r}" if first.label else "no class"
        run.show_guess(f"{root}: by its names, {first.name} is in {first.split} and has {shown}")
    return entries


def _named_splits(
    root: str, videos: list[File], config: VideoConfig, run: Scan
) -> dict[File, str] | None:
    """The split of each video to keep, or None if the names give no splits."""
    # A video's own name is free text, and counts only if every one mentions a split.
    file_names = all(_SPLIT_WORD.search(storage.name(file.uri)) for file in videos)
    naming = _naming(config, file_names=file_names and len(videos) > 1)
    warnings: list[str] = []
    named = split_files(videos, root, warnings.append, naming)
    splits = {file: split for split, members in named.items() for file in members}
    if len(splits) < len(videos) and len(named) == 1:
        # One such folder among others may be a class, as `train` is beside `car`.
        if "train" not in named:
            run.warn(
                f"the folder of {next(iter(splits)).uri} has a split's name, and was read as a "
                f"class of training data; {naming.remedy}"
            )
        return None
    for warning in warnings:
        run.warn(warning)
    return None if named.keys() == {"train"} else splits


def _split_by_ratio(entries: list[Entry], config: VideoConfig) -> None:
    if not config.splits.has_ratios:
        return
    groups = [_group(entry.name, config.group_pattern) for entry in entries]
    codes = config.splits.by_hash(np.array(list(map(hash_text, groups)), np.uint64))
    for entry, code in zip(entries, codes, strict=True):
        entry.split = SPLITS[code]


def _group(name: str, pattern: str | None) -> str:
    if pattern is None:
        return name
    match = re.search(pattern, name)
    if match is None:
        raise ConfigError(f"group_pattern {pattern!r} does not match {name!r}. Widen the pattern.")
    return "/".join(match.groups("")) or match[0]
