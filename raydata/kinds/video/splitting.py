"""Which split each video is in: by the names in its path, by a hash, and never in two."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import hash_text
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.shards import cached
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry
from raydata.kinds.video.index_table import VideoQuestion
from raydata.media.index import FrameIndex
from raydata.media.sources import Indexed
from raydata.records.listing import SplitNaming, named_splits, split_files
from raydata.records.splits import Splits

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
    """The ratios divide what is given as `train`."""
    if not config.splits.has_ratios:
        return
    for entry in entries:
        if option := config.splits.held_out.get(entry.split):
            raise ConfigError(
                f"The data has a {entry.split} split already: {entry.place or entry.uri}. Remove "
                f"`{option}`."
            )
    pool = [entry for entry in entries if entry.split == "train"]
    groups = [hash_text(_group(entry.name, config.group_pattern)) for entry in pool]
    codes = config.splits.by_hash(np.array(groups, np.uint64))
    for entry, group, code in zip(pool, groups, codes, strict=True):
        entry.group = group
        entry.split = SPLITS[code]


def _group(name: str, pattern: str | None) -> str:
    if pattern is None:
        return name
    match = re.search(pattern, name)
    if match is None:
        raise ConfigError(f"group_pattern {pattern!r} does not match {name!r}. Widen the pattern.")
    return "/".join(match.groups("")) or match[0]


class Footage(NamedTuple):
    """The frames from `first` up to `stop` that an entry has of its recording."""

    entry: Entry
    indexed: Indexed
    first: int
    stop: int


def keep_apart(footage: Sequence[Footage], config: VideoConfig, run: Ingestion) -> set[int]:
    """Keeps any frame from being in two splits. Returns the places of those to leave out.

    Copies that the ratios have parted are moved into one split.
    """
    if len({video.entry.split for video in footage}) < 2:
        return set()
    contents = _contents([video.indexed for video in footage], run)
    _join_copies(footage, contents)
    overlaps = dict(_overlaps(footage, contents))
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


def _contents(recordings: Sequence[Indexed], run: Ingestion) -> list[int]:
    """A number for each, which those share that have the same packets in whatever container."""
    indexes = cached(lambda shard: run.shards.table(shard)["index"], 1024)
    places = [(indexed.shard["shard"], indexed.row) for indexed in recordings]
    distinct = dict(zip(places, recordings, strict=True))
    checksums = {
        place: indexed.summary and indexed.summary["checksum"]
        for place, indexed in distinct.items()
    }
    holders = Counter(checksums.values())
    numbers: dict[object, int] = {}
    number_of = {}
    for place, indexed in distinct.items():
        content: object = place
        # Among 100,000 videos, some have the same 32 bits by chance.
        if holders[checksums[place]] > 1:
            content = FrameIndex.from_row(indexes(indexed.shard)[indexed.row]).content_key
        number_of[place] = numbers.setdefault(content, len(numbers))
    return [number_of[place] for place in places]


def _join_copies(footage: Sequence[Footage], contents: Sequence[int]) -> None:
    drawn = [place for place, video in enumerate(footage) if video.entry.group is not None]
    # By name, so that the order of an index's rows decides nothing.
    drawn.sort(key=lambda place: footage[place].entry.name)
    entries = [footage[place].entry for place in drawn]
    codes = Splits.together(
        np.array([SPLITS.index(entry.split) for entry in entries], np.int8),
        np.array([entry.group for entry in entries], np.uint64),
        np.array([contents[place] for place in drawn], np.int64),
    )
    for entry, code in zip(entries, codes.tolist(), strict=True):
        entry.split = SPLITS[code]


def _overlaps(footage: Sequence[Footage], contents: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The places of each that shares a frame with one in a later split, and of that one."""
    by_content = defaultdict[int, list[int]](list)
    for place, content in enumerate(contents):
        by_content[content].append(place)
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
