"""Which column of an index means what, and the entries that its rows then are."""

import dataclasses
import functools
import math
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raydata.core.errors import InputError, suggest
from raydata.core.io import secrets, storage
from raydata.core.order.positions import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.options import find_column, match_column
from raydata.kinds.video.config import VideoConfig
from raydata.kinds.video.entries import Entry, Label, Segment
from raydata.kinds.video.index_files import locate
from raydata.kinds.video.index_table import IndexTable, as_text
from raydata.kinds.video.names import LABEL_NAMES, PATH_NAMES, TIME_NAMES, is_video
from raydata.records.templates import PathTemplate
from raydata.records.value_checks import listed

_SAMPLE_ROWS = 20


def entries_of(
    table: IndexTable, base: str, split: str, config: VideoConfig, run: Ingestion
) -> list[Entry]:
    """The entries of an index that was given for `split`."""
    table = _row_for_each_segment(_with_items(table, config), config, run)
    if not len(table):
        return []
    index = _Index(table, base, split, config)
    entries = index.entries()
    run.show_guess(secrets.redact(f"{table.uri}: {index.describe(entries[0])}"))
    index.warn_of_columns(run)
    return entries


def _with_items(table: IndexTable, config: VideoConfig) -> IndexTable:
    """`segment.0` is the first item of the column `segment`, or of each list in it."""
    columns = dict(table.columns)
    names = list(table.columns)
    for wanted in config.named_columns:
        whole, _, item = wanted.rpartition(".")
        if item.isdecimal() and whole in names and not match_column(wanted, names):
            cells: list[Any] = table.columns[whole]
            if table.delimiter is not None:
                cells = [list(members) for members in table.lists(whole, None)]
            columns[wanted] = [_item(cell, int(item)) for cell in cells]
            if whole not in config.named_columns:
                columns.pop(whole, None)
    return dataclasses.replace(table, columns=columns)


def _item(cell: Any, number: int) -> Any:
    if not isinstance(cell, list):
        return None
    if any(isinstance(member, list) for member in cell):
        return [_item(member, number) for member in cell]
    return cell[number] if number < len(cell) else None


def _row_for_each_segment(table: IndexTable, config: VideoConfig, run: Ingestion) -> IndexTable:
    """A row with a list of starts stands for as many. Lists that run beside it are dealt out."""
    name = match_column(config.start_column or "", list(table.columns))
    if name is None or not any(isinstance(cell, list) for cell in table.columns[name]):
        return table
    counts = [len(cell or ()) for cell in table.columns[name]]
    rows = [row for row, count in enumerate(counts) for _ in range(count)]
    columns = {}
    for other, cells in table.columns.items():
        if other not in config.drop_columns and _runs_beside(table, other, counts):
            columns[other] = [member for cell in cells for member in cell or ()]
        else:
            columns[other] = [cells[row] for row in rows]
    if empty := counts.count(0):
        run.warn(
            f"{empty:,} rows have no segment in {name!r} and give no sample, such as "
            f"{table.place(counts.index(0))}"
        )
    return dataclasses.replace(table, columns=columns, places=list(map(table.place, rows)))


def _runs_beside(table: IndexTable, name: str, counts: list[int]) -> bool:
    """Whether a column has a value for each segment, and not a list that is the whole video's."""
    cells = table.columns[name]
    if not any(isinstance(cell, list) for cell in cells):
        return False
    uneven = [row for row, cell in enumerate(cells) if len(cell or ()) != counts[row]]
    if uneven and 2 * len(uneven) <= len(cells):
        row = uneven[0]
        raise InputError(
            f"{table.place(row)} has {counts[row]} segments and {len(cells[row] or ())} values in "
            f"{name!r}, which most rows have for each segment. Fix the row, or list the column in "
            "`drop_columns`."
        )
    return not uneven


def usual_column(usual_names: Sequence[str], names: Sequence[str]) -> str | None:
    return next(filter(None, (match_column(usual, names) for usual in usual_names)), None)


def usual_times(names: Sequence[str]) -> tuple[str, str] | None:
    for usual_start, usual_end in TIME_NAMES:
        start = match_column(usual_start, names)
        end = match_column(usual_end, names)
        if start and end:
            return start, end
    return None


def holds_splits(table: IndexTable, name: str) -> bool:
    values = {as_text(cell).lower() for cell in table.columns[name]}
    named = name.lower() in ("split", "subset")
    return values <= SPLIT_NAMES.keys() and (len(values) > 1 or named)


def path_column(table: IndexTable) -> str | None:
    for name, cells in table.columns.items():
        if any(isinstance(cell, str) and is_video(cell) for cell in cells[:_SAMPLE_ROWS]):
            return name
    return usual_column(PATH_NAMES, list(table.columns)) or table.default_path


class _Index:
    def __init__(self, table: IndexTable, base: str, split: str, config: VideoConfig) -> None:
        self._table = table
        self._base = base
        self._split = split
        self._config = config
        self._names = names = list(table.columns)
        self._template = PathTemplate(config.path_template) if config.path_template else None
        fields = self._template.columns if self._template else []
        self._in_paths = [find_column(name, names, table.uri, "path_template") for name in fields]
        self._kept = {
            key: name
            for key, wanted in config.kept.items()
            if (name := match_column(wanted, names))
        }
        self._roles = self._given_roles()
        if "path" not in self._roles and not self._template:
            self._roles = {"path": self._path_column()} | self._roles
        if not config.label_column and (label := self._label_column()):
            self._roles["label"] = label
        self._videos_in = functools.cache(_videos_by_stem)

    def _given_roles(self) -> dict[str, str]:
        config = self._config
        names = self._names
        given = {"path": config.path_column, **config.time_columns}
        # Test sets are often published without their labels.
        if self._split != "test" or match_column(config.label_column or "", names):
            given["label"] = config.label_column
        if self._split == "train" or match_column(config.split_column or "", names):
            given["split"] = config.split_column
        return {
            role: find_column(name, names, self._table.uri, f"{role}_column")
            for role, name in given.items()
            if name
        }

    def _path_column(self) -> str:
        if name := path_column(self._table):
            return name
        raise InputError(
            f"{self._table.uri}: none of {listed(self._names)} holds video paths. Set "
            f"`path_column`, or a `path_template` such as '{{{self._names[0]}}}.mp4'."
        )

    def _spare(self) -> list[str]:
        """The columns that hold something and have no role."""
        dropped = [match_column(name, self._names) for name in self._config.drop_columns]
        taken = {*self._roles.values(), *dropped, *self._table.index_columns}
        return [
            name
            for name, cells in self._table.columns.items()
            if name not in taken and any(cell not in ("", None, []) for cell in cells)
        ]

    def _unused(self) -> list[str]:
        return [n for n in self._spare() if n not in (*self._in_paths, *self._kept.values())]

    def _label_column(self) -> str | None:
        table = self._table
        if usual := usual_column(LABEL_NAMES, self._spare()):
            return usual
        others = [name for name in self._unused() if not holds_splits(table, name)]
        if not others or (table.has_header and len(table.columns) > 2):
            return None
        if len(others) > 1:
            raise InputError(
                f"{table.uri} has no header and {len(table.columns)} columns. Set `label_column` "
                "to the position of the labels, counted from 0."
            )
        return others[0]

    def entries(self) -> list[Entry]:
        table = self._table
        entries = []
        kept = {key: table.values(name) for key, name in self._kept.items()}
        rows = zip(self._paths(), self._splits(), self._labels(), self._segments(), strict=True)
        for row, (path, split, label, segment) in enumerate(rows):
            uri, problem = self._find(path)
            entries.append(
                Entry(
                    uri,
                    storage.relative(uri, self._base),
                    split,
                    label,
                    place=table.place(row),
                    segment=segment,
                    kept={key: values[row] for key, values in kept.items()},
                    problem=problem,
                )
            )
        return entries

    def _paths(self) -> list[str]:
        table = self._table
        if self._template is None:
            paths = table.texts(self._roles["path"])
            if "" in paths:
                place = table.place(paths.index(""))
                raise InputError(f"{place}: the path is empty. Fix or remove it.")
            return paths
        paths = []
        for row, cells in enumerate(zip(*map(table.texts, self._in_paths), strict=True)):
            try:
                paths.append(self._template.fill(cells))
            except ValueError as error:
                raise InputError(f"{table.place(row)}: {error}. Fix or remove it.") from error
        return paths

    def _find(self, path: str) -> tuple[str, str | None]:
        """The path's URI, and what is wrong if its suffix is left open and several files fit."""
        uri = locate(path, self._base)
        if not (self._template and path.endswith(".*")):
            return uri, None
        folder = storage.parent(uri)
        names = self._videos_in(folder).get(storage.name(uri).removesuffix(".*"), [])
        if len(names) > 1:
            return uri, f"ambiguous: both {names[0]} and {names[1]} exist; remove one"
        return (storage.join(folder, names[0]) if names else uri), None

    def _splits(self) -> list[str]:
        table = self._table
        if "split" not in self._roles or self._split != "train":
            return [self._split] * len(table)
        texts = table.texts(self._roles["split"])
        for row, text in enumerate(texts):
            if text.lower() not in SPLIT_NAMES:
                raise InputError(
                    f"{table.place(row)}: {text!r} in `split_column` is no split; "
                    f"{suggest(text, SPLITS)}"
                )
        return [SPLIT_NAMES[text.lower()] for text in texts]

    def _labels(self) -> Sequence[Label]:
        table = self._table
        config = self._config
        name = self._roles.get("label")
        if name is None:
            return [None] * len(table)
        if config.label_type == "number":
            return [None if math.isnan(number) else number for number in table.quantities(name)]
        if config.label_type == "multi":
            # A record without the field has no label. An empty cell says that no class applies.
            lists = zip(table.columns[name], table.lists(name, config.label_separator), strict=True)
            return [None if cell is None else labels for cell, labels in lists]
        remedy = "Set `label_type: multi`, or `start_column` if each belongs to a segment"
        missing = table.missing
        return [None if text in missing else text for text in table.texts(name, remedy)]

    def _segments(self) -> Sequence[Segment | None]:
        table = self._table
        unit = self._config.time_unit
        read = table.seconds if unit == "seconds" else table.quantities
        times = {role: read(self._roles[role]) for role in self._config.time_columns}
        if not times:
            return [None] * len(table)
        for role, values in times.items():
            if unit == "milliseconds":
                times[role] = [value / 1000 for value in values]
            elif unit == "frames":
                self._require_whole(values, self._roles[role])
        starts = times.get("start", [0.0] * len(table))
        ends: Sequence[float | None] = times.get("end", [None] * len(table))
        if "duration" in times:
            ends = [start + length for start, length in zip(starts, times["duration"], strict=True)]
        return [Segment(*pair) for pair in zip(starts, ends, strict=True)]

    def _require_whole(self, values: list[float], name: str) -> None:
        for row, value in enumerate(values):
            if value % 1 > 0:
                raise InputError(
                    f"{self._table.place(row)}: {value} in {name!r} is no frame's number. If these "
                    "are seconds, remove `time_unit`."
                )

    def describe(self, first: Entry) -> str:
        """Which column became what, with the first row as it was read."""
        values: dict[str, Any] = {
            role: self._table.columns[name][0] for role, name in self._roles.items()
        }
        if isinstance(first.label, tuple):
            values["label"] = list(first.label)
        shown = [f"{role} from {name} ({values[role]!r})" for role, name in self._roles.items()]
        if self._template:
            shown.insert(0, f"path from `path_template` ({first.name!r})")
        shown += [f"kept {key} ({value!r:.50})" for key, value in first.kept.items()]
        return ", ".join(shown)

    def warn_of_columns(self, run: Ingestion) -> None:
        table = self._table
        unused = self._unused()
        for name in [name for name in unused if holds_splits(table, name)]:
            unused.remove(name)
            named = {SPLIT_NAMES[as_text(cell).lower()] for cell in table.columns[name]}
            if named != {self._split}:
                run.warn(
                    f"the column {name!r} of {table.uri} names splits, and all its rows were read "
                    f"as {'training' if self._split == 'train' else self._split} data; set "
                    f"`split_column: {name}`, or list it in `drop_columns`"
                )
        if not unused:
            return
        remedy = "`label_column` if one holds the labels"
        if not self._config.time_columns and (times := usual_times(unused)):
            remedy = "`start_column: {}` and `end_column: {}` if rows are segments, and {}".format(
                *times, remedy
            )
        run.warn(
            f"{table.uri} has columns that were not used: {listed(unused)}; set {remedy}, and "
            "list the others in `keep_columns` or `drop_columns`"
        )


def _videos_by_stem(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in filter(is_video, storage.list_names(folder)):
        found[posixpath.splitext(name)[0]].append(name)
    return found
