"""From index files, folders and globs to a list of videos with labels and splits."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.listing import expand
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.splits import SPLIT_NAMES, SPLITS, split_by_hash
from raydata.core.progress import Progress
from raydata.core.store.ingestion import Ingestion
from raydata.formats.split_files import SplitNaming, other_folders, split_files
from raydata.formats.value_checks import warn_of_idle_options
from raydata.video.config import VideoConfig
from raydata.video.index_files import is_video, read_index

_INDEX_OPTIONS = ("video_root", "path_column", "label_column", "split_column", "drop_columns")
_SPLIT_WORD = re.compile("|".join(SPLIT_NAMES), re.IGNORECASE)


@dataclass
class Entry:
    uri: str
    name: str  # relative, so that it survives a move of the data
    split: str
    label: str | None
    file: File | None = None


@dataclass
class Inputs:
    entries: list[Entry] = field(default_factory=list)
    index_files: list[File] = field(default_factory=list)
    detected: dict[str, Any] = field(default_factory=dict)


def gather(config: VideoConfig, run: Ingestion | None = None) -> Inputs:
    """Without a `run`, nobody hears of the guesses and the warnings."""
    run = run or Ingestion("", 0, Progress(visible=False))
    inputs = Inputs()
    lists = (config.index_paths, config.val_index_paths, config.test_index_paths)
    for split, patterns in zip(SPLITS, lists, strict=True):
        for pattern in patterns:
            root, files = expand(pattern)
            if storage.is_folder(pattern) or any(is_video(file.uri) for file in files):
                inputs.entries += _from_folders(root, files, split, config, run)
            else:
                _add_indexes(inputs, root, files, split, config, run)
    if not inputs.entries:
        raise InputError(f"{', '.join(sum(lists, ()))}: no video is listed. Check `index_paths`.")
    if not inputs.index_files:
        reasons = dict.fromkeys(_INDEX_OPTIONS, "`index_paths` names videos and no index file")
        warn_of_idle_options(run.warn, config, reasons)
    _split_by_ratio([entry for entry in inputs.entries if entry.split == "train"], config)
    splits = defaultdict(set)
    for entry in inputs.entries:
        splits[entry.uri].add(entry.split)
    if leaked := [uri for uri, found in splits.items() if len(found) > 1]:
        run.warn(f"{len(leaked):,} videos are in two splits, such as {leaked[0]}")
    return inputs


def _naming(config: VideoConfig, *, file_names: bool) -> SplitNaming:
    made_by = {
        split: option
        for split in SPLITS[1:]
        for option in (f"{split}_ratio", f"{split}_index_paths")
        if getattr(config, option)
    }
    return SplitNaming(by_name=config.split_by_name, file_names=file_names, made_by=made_by)


def _add_indexes(
    inputs: Inputs, root: str, files: list[File], split: str, config: VideoConfig, run: Ingestion
) -> None:
    named = {split: files}
    if split == "train" and len(files) > 1:
        named = split_files(files, root, run.warn, _naming(config, file_names=True))
    for own_split, own_files in named.items():
        for file in own_files:
            base = config.video_root or storage.parent(file.uri)
            rows, inputs.detected[file.uri] = read_index(file.uri, base, own_split, config, run)
            entries = [Entry(r.uri, storage.relative(r.uri, base), r.split, r.label) for r in rows]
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
    root: str, files: list[File], split: str, config: VideoConfig, run: Ingestion
) -> list[Entry]:
    """root/train/cat/a.mp4 gives a split and a class; root/cat/a.mp4 only a class."""
    videos = [file for file in files if is_video(file.uri)]
    if others := [file.uri for file in files if not is_video(file.uri)]:
        run.warn(
            f"{len(others):,} files have no video suffix and were left out, such as {others[0]}"
        )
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
