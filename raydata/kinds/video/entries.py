"""Entries: what the inputs say of each sample. The columns of an index get their roles here."""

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
from raydata.kinds.video.index_table import (
    LABEL_NAMES,
    SET_IMAGES,
    IndexTable,
    VideoQuestion,
    column_of,
    is_video,
    is_video_or_still,
    split_word,
    usual_times,
)
from raydata.media.recordings import Member
from raydata.records.filters import RowFilter
from raydata.records.roles import first_match
from raydata.records.splits import (
    Splits,
    choose_split_column,
    flagged_split,
    holds_split_names,
    named_splits,
    require_no_split_marks,
)
from raydata.records.templates import PathTemplate
from raydata.records.value_checks import listed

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
    roles = _IndexRoles(table, split, config)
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


def _template_for(table: IndexTable, text: str | None) -> PathTemplate | None:
    """Without a column of that name, `{split}` is the split's word in the index's own name."""
    word = split_word(storage.name(table.uri))
    if text and word and not table.match("split"):
        text = text.replace("{split}", word)
    return PathTemplate(text) if text else None


class _IndexRoles:
    """Which column of an index means what."""

    def __init__(self, table: IndexTable, split: str, config: VideoConfig) -> None:
        self._table = table
        self._split = split
        self._config = config
        self.template = _template_for(table, config.path_template)
        fields = self.template.columns if self.template else []
        self.in_paths = [table.find(name, "path_template") for name in fields]
        matches = {key: table.match(wanted) for key, wanted in config.kept.items()}
        #: The column for each key that the batch gets.
        self.kept = {key: name for key, name in matches.items() if name}
        #: The column of `path`, `label`, `split`, `start`, `end` and `duration`, if there is one.
        self.columns = self._named_roles()
        if "path" not in self.columns and not self.template:
            self.columns = {"path": self._path_column()} | self.columns
        seeks_label = not config.label_column and config.label_type != "none"
        if seeks_label and (usual := first_match(LABEL_NAMES, self._spare())):
            self.columns["label"] = usual
        if "split" not in self.columns and (splits := self._split_column()):
            self.columns["split"] = splits
        self._refuse_unread_splits()
        self._refuse_unnamed_times()
        self._refuse_other_unit()
        if seeks_label and "label" not in self.columns and (label := self._only_other_column()):
            self.columns["label"] = label

    def _named_roles(self) -> dict[str, str]:
        config = self._config
        table = self._table
        wanted = {"path": table.bytes_column or config.path_column, **config.time_columns}
        # Test sets are often published without their labels.
        if self._split != "test" or table.match(config.label_column or ""):
            wanted["label"] = config.label_column
        if self._split == "train" or table.match(config.split_column or ""):
            wanted["split"] = config.split_column
        return {role: table.find(name, f"{role}_column") for role, name in wanted.items() if name}

    def _path_column(self) -> str:
        table = self._table
        name = table.path_column()
        if not self._config.images and (stills := table.column_of_stills(name)):
            raise VideoQuestion(
                f"{table.uri}: {stills!r} holds images and no column holds videos; {SET_IMAGES}.",
                {"images": True},
            )
        if name:
            return name
        raise InputError(
            f"{table.uri}: none of {listed(table.names)} holds video paths. Set "
            f"`path_column`, or a `path_template` such as '{{{table.names[0]}}}.mp4'."
        )

    def _spare(self) -> list[str]:
        """The columns that hold something and have no role."""
        table = self._table
        dropped = map(table.match, self._config.drop_columns)
        taken = {*self.columns.values(), *dropped, *table.data.index_columns}
        if table.bytes_column:  # the other member of Hugging Face's struct
            taken.add(f"{table.bytes_column.removesuffix('.bytes')}.path")
        return [name for name in table.names if name not in taken and not table.is_blank(name)]

    def _unused(self) -> list[str]:
        used = {*self.in_paths, *self.kept.values()}
        return [name for name in self._spare() if name not in used]

    def _split_column(self) -> str | None:
        table = self._table
        if self._config.split_by_name is False:
            return None
        names = [name for name in self._spare() if not flagged_split(name)]  # those come later
        columns = {name: table.few_values(name) for name in names}
        otherwise = "name it in `label_column` or `drop_columns`"
        try:
            return choose_split_column(columns, table.uri, otherwise)
        except InputError as error:
            name = next(name for name in columns if holds_split_names(name, columns[name]))
            raise VideoQuestion(str(error), {"split_column": name}) from error

    def _refuse_unread_splits(self) -> None:
        """Flags or numbers may mark the rows that are held out."""
        table = self._table
        if "split" in self.columns or self._split != "train" or self._config.split_by_name is False:
            return
        compared = [table.match(name) for name in self._config.compared_columns]
        unused = [name for name in self._unused() if name not in compared]
        require_no_split_marks(unused, table.uri)
        name = first_match(("split",), unused)
        if name and len(set(map(str, table.cells(name)))) > 1:
            raise InputError(
                f"{table.uri}: the column {name!r} seems to give splits, and does not name them. "
                "Write each value as train, val or test, or list it in `drop_columns`."
            )

    def _refuse_other_unit(self) -> None:
        """Frames that are taken for seconds give other segments, which may still fit the video."""
        names = list(self._config.time_columns.values())
        unit = usual_times(names).get("time_unit")
        if unit and "time_unit" not in self._config.given():
            raise VideoQuestion(
                f"{self._table.uri}: by its name, {names[0]!r} holds {unit}, and times are seconds "
                f"by default. Set `time_unit: {unit}`, or `time_unit: seconds`.",
                {"time_unit": unit},
            )

    def refuse_mixed_splits(self, rows: IndexTable) -> None:
        """An index that is given for `val` or `test` is that split, so it must hold only one."""
        name = self.columns.get("split")
        if name and self._split != "train" and len(named_splits(rows.few_values(name))) > 1:
            raise InputError(
                f"{rows.uri} is given as {self._split}, and its column {name!r} names several "
                "splits. Name it alone in `index_paths` to split by that column, or list the "
                "column in `drop_columns` and not in `split_column`."
            )

    def _refuse_unnamed_times(self) -> None:
        """A row's label may be true of only a few seconds of its video."""
        config = self._config
        unused = self._unused()
        options = usual_times([*unused, *config.time_columns.values()])
        named = {f"{role}_column" for role in config.time_columns}
        if named - {"start_column"}:
            named |= {"end_column", "duration_column"}
        lacking = {
            option: name
            for option, name in options.items()
            if option not in named and (name in unused or name.rpartition(".")[0] in unused)
        }
        if not lacking:
            return
        if "time_unit" in options and not named:
            lacking["time_unit"] = options["time_unit"]
        settings = " and ".join(f"`{option}: {name}`" for option, name in lacking.items())
        raise VideoQuestion(
            f"{self._table.uri} has columns of times that no option names. If each row is a "
            f"segment, set {settings}. If not, list them in `drop_columns`, or remove them.",
            lacking,
        )

    def _only_other_column(self) -> str | None:
        table = self._table
        if table.has_header and len(table.names) > 2:
            return None
        others = [
            name for name in self._unused() if not holds_split_names(name, table.few_values(name))
        ]
        if len(others) > 1:
            raise InputError(
                f"{table.uri} has no header and {len(table.names)} columns. Set `label_column` "
                "to the position of the labels, counted from 0."
            )
        return others[0] if others else None

    def describe(self, rows: IndexTable, first: Entry) -> str:
        """Which column became what, with the first row as it was read."""
        values = {role: rows.table[name][0].as_py() for role, name in self.columns.items()}
        if isinstance(first.label, tuple):
            values["label"] = list(first.label)
        shown = [f"{role} from {name} ({values[role]!r})" for role, name in self.columns.items()]
        if self.template:
            shown.insert(0, f"path from `path_template` ({first.name!r})")
        for key, value in first.kept.items():
            is_tensor = isinstance(value, np.ndarray)
            text = f"{value.dtype} {list(value.shape)}" if is_tensor else f"{value!r:.50}"
            shown.append(f"kept {key} ({text})")
        return ", ".join(shown)

    def warn_of_unused(self, rows: IndexTable, findings: Findings) -> None:
        """`rows` are those that passed the filter."""
        compared = [rows.match(name) for name in self._config.compared_columns]
        unused = [name for name in self._unused() if name not in compared]
        if unused:
            findings.warn(
                f"{rows.uri} has columns that were not used: {listed(unused)}; set `label_column` "
                "if one holds the labels, and list the others in `keep_columns` or `drop_columns`"
            )


class _EntryReader:
    """Makes an entry of each row."""

    def __init__(
        self, table: IndexTable, roles: _IndexRoles, base: str, split: str, config: VideoConfig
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
