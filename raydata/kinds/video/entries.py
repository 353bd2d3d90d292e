"""Entries: what the inputs say of each sample."""

import functools
import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io import secrets, storage
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import Shard
from raydata.formats.columns import TEXT
from raydata.formats.options import match_column
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.index_files import locate
from raydata.kinds.video.index_roles import IndexRoles
from raydata.kinds.video.index_table import (
    IndexTable,
    column_of,
    is_video,
    is_video_or_still,
)
from raydata.media.recordings import Member
from raydata.records.filters import RowFilter
from raydata.records.splits import (
    Splits,
)

#: A class as it is written, several, or a quantity. None if the video has no label.
Label = str | tuple[str, ...] | float | None
#: The columns of `samples()` that a `filter` may name where an index has none of that name.
_FACTS = (
    *("sample_id", "split", "path", "label", "height", "width", "frames", "duration", "rate"),
    *("codec", "content_hash", "duplicate", "first_frame", "last_frame", "bucket"),
)


class VideoSegment(NamedTuple):
    """In seconds or in frames. NaN stands for an empty cell, and None for the video's end."""

    start: float
    end: float | None


@dataclass(slots=True)
class Entry:
    """One sample, on its way into a store."""

    uri: str
    #: Relative, so that it survives a move of the data.
    name: str
    split: str
    label: Label
    #: The file at `uri`, or the images in that folder, where a listing has shown them already.
    file: File | None = None
    images: list[File] | None = None
    #: Its bytes, if the ingest has copied them out of a column.
    copy: tuple[Shard, Member] | None = None
    is_copy_of_still: bool = False
    #: The folders that it lies in, but for its split's, if those give the label.
    folders: Sequence[str] = ()
    #: The column that gave the label.
    label_column: str | None = None
    #: If the ratios choose its split, the hash of its group, or 0 without a `group_pattern`.
    group: int | None = None
    #: The row of an index that names it.
    place: str | None = None
    segment: VideoSegment | None = None
    #: The values of the kept columns that its index has.
    kept: dict[str, Any] = field(default_factory=dict)
    #: Why it is rejected, if that is known already.
    problem: str | None = None


class IndexEntries(NamedTuple):
    entries: list[Entry]
    #: How many rows, or segments of rows, did not pass `filter`.
    filtered_out: int = 0
    #: Whether a column gave the splits.
    has_splits: bool = False
    #: The conditions of `filter` that its columns could not decide.
    conditions_left: Sequence[str] = ()


def conditions_for_samples(
    config: VideoConfig,
    has_column: Callable[[str], object] = lambda _: False,
    also: Sequence[str] = (),
) -> list[str]:
    """Those of `filter` that need what only the ingest finds out, or the columns in `also`."""
    known = [*_FACTS, *config.kept, *also]

    def waits(condition: str) -> bool:
        lacking = [name for name in RowFilter([condition]).columns if not has_column(name)]
        return bool(lacking) and all(match_column(name, known) for name in lacking)

    return list(filter(waits, config.filter))


def entries_of(
    table: IndexTable, base: str, split: str, config: VideoConfig, findings: Findings
) -> IndexEntries:
    """The entries of an index that was given for `split`."""
    table = _row_for_each_segment(_with_items(table, config), config, findings)
    if not len(table):
        return IndexEntries([])
    # Roles are chosen from all rows, so that a filter never changes what a column means.
    roles = IndexRoles(table, split, config)
    left = conditions_for_samples(config, table.match)
    passed = table.filtered(RowFilter([test for test in config.filter if test not in left]))
    roles.refuse_mixed_splits(passed)
    entries = _EntryReader(passed, roles, base, split, config).entries()
    if entries:
        findings.show_guess(secrets.redact(f"{table.uri}: {roles.describe(passed, entries[0])}"))
        roles.warn_of_unused(passed, findings)
    return IndexEntries(
        entries,
        filtered_out=len(table) - len(passed),
        has_splits="split" in roles.columns,
        conditions_left=left,
    )


def _with_items(table: IndexTable, config: VideoConfig) -> IndexTable:
    """`segment.0` is the first item of the column `segment`, or of each list in it."""
    columns = dict(zip(table.names, table.table.columns, strict=True))
    for wanted in config.named_columns:
        whole, _, item = wanted.rpartition(".")
        if not item.isdecimal() or whole not in table.names or table.match(wanted):
            continue
        if table.delimiter is None:
            cells = table.cells(whole)
        else:
            cells = [list(members) for members in table.lists(whole, None)]
        columns[wanted] = column_of([_item(cell, int(item)) for cell in cells])
        if whole not in config.named_columns:
            columns.pop(whole, None)
    return replace(table, table=pa.table(columns))


def _item(cell: Any, number: int) -> Any:
    if not isinstance(cell, list):
        return None
    if any(isinstance(member, list) for member in cell):
        return [_item(member, number) for member in cell]
    return cell[number] if number < len(cell) else None


def _row_for_each_segment(table: IndexTable, config: VideoConfig, findings: Findings) -> IndexTable:
    """A row with a list of starts stands for as many. Lists that run beside it are dealt out."""
    starts = table.match(config.start_column or "")
    if starts is None or not table.holds_lists(starts):
        return table
    counts = table.lengths(starts)
    repeated = table.take(np.repeat(np.arange(len(table)), counts))
    columns = {}
    for name in table.names:
        if name not in config.drop_columns and _runs_beside(table, name, counts):
            columns[name] = pc.list_flatten(table.table[name])
        else:
            columns[name] = repeated.table[name]
    empty_rows = np.flatnonzero(counts == 0)
    if len(empty_rows):
        findings.warn(
            f"{len(empty_rows):,} rows have no segment in {starts!r} and give no sample, such as "
            f"{table.place(empty_rows[0])}"
        )
    return replace(repeated, table=pa.table(columns))


def _runs_beside(table: IndexTable, name: str, counts: np.ndarray) -> bool:
    """Whether a column has a value for each segment, and not a list that is the whole video's."""
    if not table.holds_lists(name):
        return False
    lengths = table.lengths(name)
    uneven = np.flatnonzero(lengths != counts)
    if 0 < 2 * len(uneven) <= len(table):
        row = uneven[0]
        raise InputError(
            f"{table.place(row)} has {counts[row]} segments and {lengths[row]} values in "
            f"{name!r}, which most rows have for each segment. Fix the row, or list the column in "
            "`drop_columns`."
        )
    return not len(uneven)


class _EntryReader:
    """Makes an entry of each row."""

    def __init__(
        self, table: IndexTable, roles: IndexRoles, base: str, split: str, config: VideoConfig
    ) -> None:
        self._table = table
        self._roles = roles
        self._base = base
        self._split = split
        self._config = config
        self._videos_in = functools.cache(functools.partial(_videos_by_stem, config))

    def entries(self) -> list[Entry]:
        table = self._table
        kept = {key: table.values(name) for key, name in self._roles.kept.items()}
        rows = zip(self._paths(), self._splits(), self._labels(), self._segments(), strict=True)
        entries = []
        for row, (path, split, label, segment) in enumerate(rows):
            uri, problem = self._find(path)
            entry = Entry(
                uri=uri,
                name=storage.relative(uri, self._base),
                split=split,
                label=label,
                label_column=self._roles.columns.get("label"),
                place=table.place(row),
                segment=segment,
                kept={key: values[row] for key, values in kept.items()},
                problem=problem,
            )
            entries.append(entry)
        return entries

    def _paths(self) -> list[str]:
        table = self._table
        if self._roles.template is None:
            paths = table.texts(self._roles.columns["path"])
            if "" in paths:
                place = table.place(paths.index(""))
                raise InputError(f"{place}: the path is empty. Fix or remove it.")
            return paths
        paths = []
        for row, cells in enumerate(zip(*map(table.texts, self._roles.in_paths), strict=True)):
            try:
                paths.append(self._roles.template.fill(cells))
            except ValueError as error:
                raise InputError(f"{table.place(row)}: {error}. Fix or remove it.") from error
        return paths

    def _find(self, path: str) -> tuple[str, str | None]:
        """The path's URI, and what is wrong if its suffix is left open and several files fit."""
        uri = locate(path, self._base)
        if not (self._roles.template and path.endswith(".*")):
            return uri, None
        folder = storage.parent(uri)
        names = self._videos_in(folder).get(storage.name(uri).removesuffix(".*"), [])
        if len(names) > 1:
            return uri, f"ambiguous: both {names[0]} and {names[1]} exist; remove one"
        return (storage.join(folder, names[0]) if names else uri), None

    def _splits(self) -> list[str]:
        table = self._table
        if "split" not in self._roles.columns or self._split != "train":
            return [self._split] * len(table)
        name = self._roles.columns["split"]
        texts = pa.array(table.texts(name), TEXT)
        codes = Splits.by_name(name, texts, lambda row, _: table.place(row))
        return [SPLITS[code] for code in codes.tolist()]

    def _labels(self) -> Sequence[Label]:
        table = self._table
        config = self._config
        name = self._roles.columns.get("label")
        if name is None:
            return [None] * len(table)
        if config.label_type == "number":
            return [None if math.isnan(number) else number for number in table.quantities(name)]
        if config.label_type == "multi":
            # A record without the field has no label. An empty cell says that no class applies.
            lists = zip(table.cells(name), table.lists(name, config.label_separator), strict=True)
            return [None if cell is None else labels for cell, labels in lists]
        remedy = "Set `label_type: multi`, or `start_column` if each belongs to a segment"
        missing = table.missing
        return [None if text.strip() in missing else text for text in table.texts(name, remedy)]

    def _segments(self) -> Sequence[VideoSegment | None]:
        table = self._table
        unit = self._config.time_unit
        read = table.seconds if unit == "seconds" else table.quantities
        times = {role: read(self._roles.columns[role]) for role in self._config.time_columns}
        if not times:
            return [None] * len(table)
        for role, values in times.items():
            if unit == "milliseconds":
                times[role] = [value / 1000 for value in values]
            elif unit == "frames":
                self._require_whole(values, self._roles.columns[role])
        starts = times.get("start", [0.0] * len(table))
        ends: Sequence[float | None] = times.get("end", [None] * len(table))
        if "duration" in times:
            ends = [start + length for start, length in zip(starts, times["duration"], strict=True)]
        return [VideoSegment(*pair) for pair in zip(starts, ends, strict=True)]

    def _require_whole(self, values: list[float], name: str) -> None:
        for row, value in enumerate(values):
            if value % 1 > 0:
                raise InputError(
                    f"{self._table.place(row)}: {value} in {name!r} is no frame's number. If these "
                    "are seconds, remove `time_unit`."
                )


def _videos_by_stem(config: VideoConfig, folder: str) -> dict[str, list[str]]:
    videos = defaultdict(list)
    is_sample = is_video_or_still if config.images else is_video
    for name in filter(is_sample, storage.list_names(folder)):
        videos[posixpath.splitext(name)[0]].append(name)
    return videos
