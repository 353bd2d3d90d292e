"""From index files, folders, tars and globs to a list of videos with labels and splits."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Progress
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_files import read_index
from raydata.kinds.video.index_rows import entries_of
from raydata.kinds.video.names import is_video
from raydata.kinds.video.tar_samples import Survey, survey, tar_entries
from raydata.media.folders import is_image
from raydata.media.tars import is_tar
from raydata.records.listing import SplitNaming, other_folders, split_files
from raydata.records.splits import split_by_hash
from raydata.records.value_checks import warn_of_idle_options

_INDEX_OPTIONS = ("video_root", "path_template", "records_key")
_COLUMN_OPTIONS = (
    *("path_column", "label_column", "split_column", "drop_columns"),
    *("start_column", "end_column", "duration_column"),
)
_SPLIT_WORD = re.compile("|".join(SPLIT_NAMES), re.IGNORECASE)


@dataclass
class Inputs:
    entries: list[Entry] = field(default_factory=list)
    index_files: list[File] = field(default_factory=list)
    detected: dict[str, Any] = field(default_factory=dict)
    surveys: dict[File, Survey] = field(default_factory=dict)


def gather(config: VideoConfig, run: Ingestion | None = None) -> Inputs:
    """Without a `run`, nobody hears of the guesses and the warnings."""
    run = run or Ingestion("", 0, Progress(visible=False))
    inputs = Inputs()
    lists = (config.index_paths, config.val_index_paths, config.test_index_paths)
    for split, patterns in zip(SPLITS, lists, strict=True):
        for pattern in patterns:
            _add(inputs, pattern, split, config, run)
    if not inputs.entries:
        faults = [f" {tar.uri} is {s['fault']}." for tar, s in inputs.surveys.items() if s["fault"]]
        raise InputError(
            f"{', '.join(sum(lists, ()))}: no video is listed.{''.join(faults[:1])} "
            "Check `index_paths`."
        )
    if not inputs.index_files:
        idle = _INDEX_OPTIONS if inputs.surveys else (*_INDEX_OPTIONS, *_COLUMN_OPTIONS)
        reasons = dict.fromkeys(idle, "`index_paths` names videos and no index file")
        warn_of_idle_options(run.warn, config, reasons)
    _split_by_ratio([entry for entry in inputs.entries if entry.split == "train"], config)
    splits = defaultdict(set)
    for entry in inputs.entries:
        splits[entry.uri].add(entry.split)
    if leaked := [uri for uri, found in splits.items() if len(found) > 1]:
        run.warn(f"{len(leaked):,} videos are in two splits, such as {leaked[0]}")
    return inputs


def _add(inputs: Inputs, pattern: str, split: str, config: VideoConfig, run: Ingestion) -> None:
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
        inputs.entries += [replace(e, file=None, images=folders[e.uri]) for e in entries]
    elif storage.is_folder(pattern):
        _only(is_video, "video", files, run)
    else:
        _add_indexes(inputs, root, files, split, config, run)


def _only(
    is_wanted: Callable[[str], bool], what: str, files: list[File], run: Ingestion
) -> list[File]:
    if others := [file.uri for file in files if not is_wanted(file.uri)]:
        run.warn(
            f"{len(others):,} files have no {what} suffix and were left out, such as {others[0]}"
        )
    return [file for file in files if is_wanted(file.uri)]


def _naming(config: VideoConfig, *, file_names: bool) -> SplitNaming:
    made_by = {
        split: option
        for split in SPLITS[1:]
        for option in (f"{split}_ratio", f"{split}_index_paths")
        if getattr(config, option)
    }
    return SplitNaming(by_name=config.split_by_name, file_names=file_names, made_by=made_by)


def _by_split(
    root: str, files: list[File], split: str, config: VideoConfig, run: Ingestion
) -> dict[str, list[File]]:
    if split == "train" and len(files) > 1:
        return split_files(files, root, run.warn, _naming(config, file_names=True))
    return {split: files}


def _add_tars(
    inputs: Inputs, root: str, files: list[File], split: str, config: VideoConfig, run: Ingestion
) -> None:
    for own_split, tars in _by_split(root, files, split, config, run).items():
        # Without a store, the caller only asks which splits and columns there are.
        surveys = survey(tars if run.uri or config.split_column else tars[:1], config, run)
        inputs.surveys |= surveys
        inputs.entries += tar_entries(surveys, root, own_split, config, run)


def _add_indexes(
    inputs: Inputs, root: str, files: list[File], split: str, config: VideoConfig, run: Ingestion
) -> None:
    for own_split, own_files in _by_split(root, files, split, config, run).items():
        for file in own_files:
            base = config.video_root or storage.parent(file.uri)
            table, inputs.detected[file.uri] = read_index(file, base, config, run)
            entries = entries_of(table, base, own_split, config, run)
            if own_split == "train" and not config.split_column:
                _split_listed(entries, file.uri, base, config, run)
            inputs.index_files.append(file)
            inputs.entries += entries


def _split_listed(
    entries: list[Entry], uri: str, base: str, config: VideoConfig, run: Ingestion
) -> None:
    """A list may join splits on purpose, so its videos' folders decide only if asked to."""
    files = [File(entry.uri, 0, 0) for entry in entries]
    naming = replace(_naming(config, file_names=False), made_by={})
    named = split_files(files, base, lambda _: None, naming)
    if config.split_by_name:
        splits = {file.uri: split for split, own in named.items() for file in own}
        for entry in entries:
            entry.split = splits[entry.uri]
    elif len(named) > 1:
        run.warn(
            f"{uri} lists videos in folders for {' and '.join(named)}, and all were read as "
            f"training data; {naming.remedy}"
        )


def _from_folders(
    root: str, videos: list[File], split: str, config: VideoConfig, run: Ingestion
) -> list[Entry]:
    """root/train/cat/a.mp4 gives a split and a class; root/cat/a.mp4 only a class."""
    named = _named_splits(root, videos, config, run) if split == "train" else None
    splits = named or dict.fromkeys(videos, split)
    tops = {storage.relative(file.uri, root).partition("/")[0].lower() for file in videos}
    only_own_split = all(SPLIT_NAMES.get(top) == split for top in tops)
    has_split_folders = named or (only_own_split and config.split_by_name is not False)
    entries = []
    for file in (file for file in videos if file in splits):
        name = storage.relative(file.uri, root)
        folders = other_folders(name, splits[file]) if has_split_folders else name.split("/")[:-1]
        entries.append(Entry(file.uri, name, splits[file], folders[0] if folders else None, file))
    if entries and (named or entries[0].label):
        first = entries[0]
        label = f"the class {first.label!r}" if first.label else "no class"
        run.show_guess(f"{root}: by its names, {first.name} is in {first.split} and has {label}")
    return entries


def _named_splits(
    root: str, videos: list[File], config: VideoConfig, run: Ingestion
) -> dict[File, str] | None:
    """The split of each video to keep, or None if the names give no splits."""
    # A video's own name is free text, and counts only if every one mentions a split.
    file_names = all(_SPLIT_WORD.search(storage.name(file.uri)) for file in videos)
    naming = _naming(config, file_names=file_names and len(videos) > 1)
    warnings: list[str] = []
    named = split_files(videos, root, warnings.append, naming)
    splits = {file: split for split, own in named.items() for file in own}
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
    if not (entries and (config.val_ratio or config.test_ratio)):
        return
    hashes = np.array([hash_text(_group(e.name, config.group_pattern)) for e in entries], np.uint64)
    chosen = split_by_hash(mix(config.split_seed, hashes), config.val_ratio, config.test_ratio)
    for entry, split in zip(entries, chosen, strict=True):
        entry.split = SPLITS[split]


def _group(name: str, pattern: str | None) -> str:
    if pattern is None:
        return name
    if (match := re.search(pattern, name)) is None:
        raise ConfigError(f"group_pattern {pattern!r} does not match {name!r}. Widen the pattern.")
    return "/".join(match.groups("")) or match[0]
