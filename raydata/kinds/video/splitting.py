"""Which split each video is in: by the names in its path, by a hash, and never in two."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import VideoQuestion
from raydata.records.listing import SplitNaming, named_splits, split_files
from raydata.records.roster import RollCall

_SPLIT_WORD = re.compile("|".join(SPLIT_NAMES), re.IGNORECASE)


def naming_of(config: VideoConfig, *, file_names: bool) -> SplitNaming:
    made_by = config.splits.held_out
    if config.val_index_paths:
        made_by["val"] = "val_index_paths"
    if config.test_index_paths:
        made_by["test"] = "test_index_paths"
    return SplitNaming(by_name=config.split_by_name, file_names=file_names, made_by=made_by)


def splits_by_path(
    uris: Sequence[str], root: str, config: VideoConfig, run: Scan, *, listed: bool = False
) -> dict[str, str] | None:
    """The split of each of these videos, or None if their paths give no splits.

    Where they are `listed` in an index or a tar, a folder such as `crash test` raises no doubt.
    """
    distinct = list(dict.fromkeys(uris))
    # A video's own name is free text, and counts only if every one mentions a split.
    file_names = len(distinct) > 1 and all(
        _SPLIT_WORD.search(storage.name(uri)) for uri in distinct
    )
    naming = naming_of(config, file_names=file_names)
    # No two of these look alike: `keep_apart` finds the copies, once their frames are known.
    files = [File(uri, 0, number) for number, uri in enumerate(distinct)]
    placed = named_splits(files, root, naming)
    named = set(placed.values())
    if listed and named <= {"train"}:
        return None
    # As beside `car`, `train` is a class, unless it has folders of its own.
    is_flat = all(storage.relative(file.uri, root).count("/") < 2 for file in placed)
    if named == {"train"} and is_flat:
        return None
    unplaced = [file.uri for file in files if file not in placed]
    if placed and unplaced and (listed or len(named) == 1):
        file, split = next(iter(placed.items()))
        raise VideoQuestion(
            f"By its path {file.uri} is in {split}, and {unplaced[0]} in no split. Set "
            "`split_by_name: true` to train on those in none, or false if names give no splits.",
            {"split_by_name": True},
        )
    groups = split_files(files, root, naming)
    if groups.keys() == {"train"}:
        return None
    return {file.uri: split for split, members in groups.items() for file in members}


def split_by_ratio(entries: Sequence[Entry], config: VideoConfig) -> None:
    """The ratios divide what is given as `train`. `divide` corrects this once frames are known."""
    if not config.splits.has_ratios:
        return
    for entry in entries:
        if option := config.splits.held_out.get(entry.split):
            raise ConfigError(
                f"The data has a {entry.split} split already: {entry.place or entry.uri}. Remove "
                f"`{option}`."
            )
    pool = [entry for entry in entries if entry.split == "train"]
    for entry in pool:
        entry.group = group_of(entry.name, config.group_pattern)
        if entry.group is None:
            raise ConfigError(
                f"group_pattern {config.group_pattern!r} does not match {entry.name!r}. Widen the "
                "pattern."
            )
    draws = np.array([entry.group or hash_text(entry.name) for entry in pool], np.uint64)
    _assign(pool, config.splits.by_hash(draws))


def group_of(name: str, pattern: str | None) -> int | None:
    """The hash of a video's group: 0 without a pattern, and None if that does not match."""
    if pattern is None:
        return 0
    match = re.search(pattern, name)
    return hash_text("/".join(match.groups("")) or match[0]) if match else None


def divide(usable: Sequence[Entry], unusable: Sequence[Entry], roll_call: RollCall) -> None:
    """Gives what the ratios divide the split that the store remembers, or that of its kin."""
    pool = [place for place, entry in enumerate(usable) if entry.group is not None]
    # By name, so that the order of an index's rows decides nothing.
    pool.sort(key=lambda place: usable[place].name)
    codes = roll_call.divide(np.array(pool, np.int64), lambda place: _describe(usable[place]))
    _assign([usable[place] for place in pool], codes)
    lost = [entry for entry in unusable if entry.group is not None]
    names = np.array([hash_text(entry.name) for entry in lost], np.uint64)
    groups = np.array([entry.group for entry in lost], np.uint64)
    _assign(lost, roll_call.expected_codes(names, groups))


def _assign(entries: Sequence[Entry], codes: np.ndarray) -> None:
    for entry, code in zip(entries, codes.tolist(), strict=True):
        entry.split = SPLITS[code]


class Footage(NamedTuple):
    """The frames from `first` up to `stop` that an entry has of its recording."""

    entry: Entry
    content_key: str
    first: int
    stop: int


def keep_apart(footage: Sequence[Footage], config: VideoConfig, run: Ingestion) -> set[int]:
    """Keeps any frame from being in two splits. Returns the places of those to leave out."""
    if len({video.entry.split for video in footage}) < 2:
        return set()
    overlaps = dict(_overlaps(footage))
    if not overlaps:
        return set()
    if config.on_overlap == "drop":
        return set(overlaps)
    earlier, later = (footage[place].entry for place in min(overlaps.items()))
    problem = (
        f"{len(overlaps):,} videos or segments share frames with another split: "
        f"{_describe(earlier)} is in {earlier.split}, and {_describe(later)} in {later.split}"
    )
    if config.on_overlap == "refuse":
        raise VideoQuestion(
            f"{problem}. Take one of each pair out, or set `on_overlap: drop` to keep only the "
            "one that is held out."
        )
    run.warn(f"{problem}; `on_overlap: keep` scores a model on what it has seen")
    return set()


def _describe(entry: Entry) -> str:
    return f"{entry.uri} ({entry.place})" if entry.place else entry.uri


def _overlaps(footage: Sequence[Footage]) -> Iterator[tuple[int, int]]:
    """The places of each that shares a frame with one in a later split, and of that one."""
    by_content = defaultdict[str, list[int]](list)
    for place, video in enumerate(footage):
        by_content[video.content_key].append(place)
    for places in by_content.values():
        if len(places) < 2:
            continue
        by_split: dict[str, list[int]] = {split: [] for split in SPLITS}
        for place in sorted(places, key=lambda place: footage[place].first):
            by_split[footage[place].entry.split].append(place)
        for earlier, later in itertools.combinations(by_split.values(), 2):
            starts = [footage[place].first for place in later]
            ends = ((footage[place].stop, place) for place in later)
            furthest = list(itertools.accumulate(ends, max))
            for place in earlier:
                begun = bisect.bisect_left(starts, footage[place].stop)
                if begun and furthest[begun - 1][0] > footage[place].first:
                    yield place, furthest[begun - 1][1]
