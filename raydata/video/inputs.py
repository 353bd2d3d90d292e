"""From index files, folders and globs to a list of videos with labels and splits."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io import storage
from raydata.core.io.listing import expand
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text, mix
from raydata.core.order.splits import SPLIT_NAMES, SPLITS, split_by_hash
from raydata.video.config import VideoConfig
from raydata.video.index_files import is_video, read_index

UNLABELLED = -1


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
    warnings: list[str] = field(default_factory=list)


def gather(config: VideoConfig) -> Inputs:
    inputs = Inputs()
    lists = (config.index_paths, config.val_index_paths, config.test_index_paths)
    for split, patterns in zip(SPLITS, lists, strict=True):
        for pattern in patterns:
            _add(inputs, pattern, split, config)
    if not inputs.entries:
        raise InputError(f"{', '.join(sum(lists, ()))}: no video is listed. Check `index_paths`.")
    _split_by_ratio([entry for entry in inputs.entries if entry.split == "train"], config)
    splits = defaultdict(set)
    for entry in inputs.entries:
        splits[entry.uri].add(entry.split)
    if leaked := [uri for uri, found in splits.items() if len(found) > 1]:
        inputs.warnings.append(f"{len(leaked):,} videos are in two splits, such as {leaked[0]}")
    return inputs


def _add(inputs: Inputs, pattern: str, split: str, config: VideoConfig) -> None:
    root, files = expand(pattern)
    videos = [file for file in files if is_video(file.uri)]
    if not videos and not storage.is_folder(pattern):
        for file in files:
            base = config.video_root or storage.parent(file.uri)
            listed, inputs.detected[file.uri] = read_index(file.uri, base, config)
            inputs.index_files.append(file)
            inputs.entries += (
                Entry(uri, storage.relative(uri, base), split, label) for uri, label in listed
            )
        return
    if others := [file.uri for file in files if not is_video(file.uri)]:
        inputs.warnings.append(
            f"{len(others):,} files have no video suffix and were left out, such as {others[0]}"
        )
    names = [storage.relative(file.uri, root) for file in videos]
    folders = [name.split("/")[:-1] for name in names]
    # root/train/cat/a.mp4 gives a split and a class; root/cat/a.mp4 only a class.
    by_split = split == "train" and all(f and f[0].lower() in SPLIT_NAMES for f in folders)
    for file, name, parents in zip(videos, names, folders, strict=True):
        own = SPLIT_NAMES[parents.pop(0).lower()] if by_split else split
        inputs.entries.append(Entry(file.uri, name, own, parents[0] if parents else None, file))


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


def number_labels(entries: list[Entry], classes: tuple[str, ...]) -> tuple[list[int], list[str]]:
    """Each entry's label, and the class names. Labels written as integers in an index are kept."""
    # UCF101's test lists have no labels, but lie in the same folders as its training videos.
    by_folder = defaultdict(set)
    for entry in entries:
        if entry.label is not None:
            by_folder[posixpath.dirname(entry.name)].add(entry.label)
    one_each = len(by_folder) > 1 and all(len(found) == 1 for found in by_folder.values())
    of_folder = {folder: min(found) for folder, found in by_folder.items() if one_each and folder}
    labelled = {entry.split for entry in entries if entry.label is not None}
    labels = [
        entry.label if entry.split in labelled else of_folder.get(posixpath.dirname(entry.name))
        for entry in entries
    ]
    found = sorted({label for label in labels if label is not None})
    if all(re.fullmatch(r"[-+]?\d{1,18}(\.0*)?", label) for label in found) and not (
        set(found) <= set(classes)
    ):
        numbers, names = {label: int(label.partition(".")[0]) for label in found}, list(classes)
    else:
        names = list(classes) or found
        numbers = {name: number for number, name in enumerate(names)}
    for entry, label in zip(entries, labels, strict=True):
        if label is not None and label not in numbers:
            raise InputError(
                f"{entry.uri} has the label {label!r}, which is not in `classes`; "
                f"{suggest(label, names)}"
            )
    return [UNLABELLED if label is None else numbers[label] for label in labels], names
