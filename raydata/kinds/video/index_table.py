"""The rows of an index, with their cells as text, numbers, times and lists."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata.core.errors import InputError
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.columns import TEXT, array_of, standardise
from raydata.formats.options import ColumnType, ReadOptions, TextOptions
from raydata.formats.tensors import arrays_in
from raydata.formats.values import typed
from raydata.media.stills import begins_as_still, has_still_suffix
from raydata.records.filters import RowFilter
from raydata.records.roles import first_match
from raydata.records.splits import MOST_SPLIT_VALUES
from raydata.records.table import Block

VIDEO_SUFFIX = (
    r"\.(?i:mp4|m4v|mov|qt|mkv|webm|avi|divx|mpe?g|m2v|vob|m2?ts|ts|flv|f4v|wmv|asf|rmvb|ogv|ogm|"
    r"3gp|3g2|mxf|dv|nut|ivf|y4m|gif|h?26[45]|hevc|obu|mjpe?g)"
)
_VIDEO_NAMES = ("path", "video_path", "file_path", "video", "file", "filename", "video_name", "uri")
PATH_NAMES = (*_VIDEO_NAMES, "image", "image_path")
#: The remedy for stills that were not asked for.
SET_IMAGES = "set `images: true` to read stills"
LABEL_NAMES = ("label", "class", "class_name", "class_id", "label_id", "category", "target", "tag")
#: What the start and the end of a segment are called, in one kind of unit after another.
_TIME_NAMES = (
    (("start", "begin"), ("end", "stop")),
    (("start_time", "time_start", "t_start"), ("end_time", "stop_time", "time_end", "t_end")),
    (("start_timestamp",), ("stop_timestamp", "end_timestamp")),
    (("start_sec", "start_seconds", "start_s"), ("end_sec", "stop_sec", "end_seconds", "end_s")),
    (("start_ms",), ("end_ms", "stop_ms")),
    (("start_frame", "frame_start"), ("end_frame", "stop_frame", "frame_end")),
)
#: Columns that hold both.
_PAIR_NAMES = ("segment", "timestamps")
USUAL_TIME_NAMES = (*_PAIR_NAMES, *(name for starts, ends in _TIME_NAMES for name in starts + ends))
_UNITS = {"start_ms": "milliseconds", "start_frame": "frames"}

_VIDEO = re.compile(rf"{VIDEO_SUFFIX}(\?\w[\w-]*=.*)?$")
_SPLIT_WORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(SPLIT_NAMES)})(list)?(?![a-z])")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)", re.ASCII)
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""")
_INTEGERS = re.compile(r"-?\d+(\s+-?\d+)*")
#: How many rows are looked at to tell what a column or a delimiter is.
SAMPLE_ROWS = 20


def is_video(path: str) -> bool:
    return _VIDEO.search(path) is not None


def is_video_or_still(path: str) -> bool:
    return is_video(path) or has_still_suffix(path)


def split_word(name: str) -> str | None:
    """The word for a split in the name of an index, as it is spelt there."""
    match = _SPLIT_WORD.search(name)
    return match[1] if match else None


class VideoQuestion(InputError):
    """The input may mean several things. `options` are the likeliest answer, for `raydata init`."""

    def __init__(self, message: str, options: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.options = dict(options or {})


def usual_times(names: Sequence[str]) -> dict[str, str]:
    """The options that the names of these columns suggest, if they speak of segments."""
    if pair := next((name for name in names if name.rpartition(".")[2] in _PAIR_NAMES), None):
        return {"start_column": f"{pair}.0", "end_column": f"{pair}.1"}
    candidates = []
    for starts, ends in _TIME_NAMES:
        columns = {
            "start_column": first_match(starts, names),
            "end_column": first_match(ends, names),
        }
        if columns["start_column"] and not columns["end_column"]:
            columns["duration_column"] = first_match(("duration", "length"), names)
        options = {option: name for option, name in columns.items() if name}
        if options and (unit := _UNITS.get(starts[0])):
            options["time_unit"] = unit
        candidates.append(options)
    return max(candidates, key=lambda options: len(options.keys() - {"time_unit"}))


@dataclass(frozen=True, kw_only=True)
class IndexTable(Block):
    """A whole index. Columns of a text file stay text until their role is known, as `007` must."""

    options: TextOptions
    #: None for records, whose columns have their types.
    delimiter: str | None = None
    has_header: bool = True
    #: Where each row came from, if not from the row of its number.
    places: Sequence[str] | None = None
    #: The column of the paths, if no other looks like it.
    default_path: str | None = None
    #: The column that had the videos' bytes, and has a path within the file for each row instead.
    bytes_column: str | None = None
    #: The kept columns whose cells are tensors.
    tensor_columns: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.table)

    @property
    def uri(self) -> str:
        return self.data.uri

    @property
    def names(self) -> list[str]:
        return list(self.table.column_names)

    @property
    def missing(self) -> frozenset[str]:
        """The texts that stand for no label. What `NA` means depends on all the others."""
        return frozenset(("", *(self.options.na_values or ())))

    def place(self, row: int) -> str:
        return f"{self.uri}, row {row + 1}" if self.places is None else self.places[row]

    def take(self, rows: np.ndarray) -> Self:
        """These rows, which still know where they came from."""
        places = [self.place(row) for row in rows.tolist()]
        return replace(self, table=self.table.take(rows), places=places)

    def filtered(self, row_filter: RowFilter) -> Self:
        """The rows that pass. Compared columns get the types that they would have in a table."""
        if not row_filter.columns:
            return self
        names = [self.find(wanted, "filter") for wanted in row_filter.columns]
        compared = pa.table({name: self._typed(name) for name in names})
        passes = row_filter.passes(standardise(compared, self.uri), self.data, rename=self.find)
        return self.take(np.flatnonzero(passes.to_numpy(zero_copy_only=False)))

    def holds_lists(self, name: str) -> bool:
        column = self.table[name]
        is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
        return bool(is_list and column.null_count < len(column))

    def lengths(self, name: str) -> np.ndarray:
        """Of a column of lists. A missing one has no members."""
        return np.asarray(pc.list_value_length(self.table[name]).fill_null(0).to_numpy())

    def few_values(self, name: str) -> set[str]:
        """A column's distinct texts, as far as it takes to tell whether they name splits."""
        column = self.table[name]
        if column.type not in (TEXT, pa.string()):
            return set()
        return set(pc.unique(column).drop_null()[: MOST_SPLIT_VALUES + 1].to_pylist())

    def is_blank(self, name: str) -> bool:
        return all(cell.as_py() in ("", None, []) for cell in self.table[name])

    def path_column(self) -> str | None:
        """The column that names videos, or else is called so. Images may be their thumbnails."""
        return (
            self.bytes_column
            or self._column_with(is_video)
            or first_match(_VIDEO_NAMES, self.names)
            or self.default_path
            or self._column_with(has_still_suffix)
            or first_match(PATH_NAMES, self.names)
        )

    def column_of_stills(self, path_column: str | None) -> str | None:
        """A column with the bytes of stills, unless the paths are of something else."""
        if path_column and not path_column.endswith(".path"):  # as in Hugging Face's struct
            return None
        for name in self.names:
            cells = self._first_cells(name)
            if any(isinstance(cell, bytes) and begins_as_still(cell) for cell in cells):
                return None if self.bytes_column or self._column_with(is_video) else name
        return None

    def _column_with(self, is_path: Callable[[str], bool]) -> str | None:
        for name in self.names:
            if any(isinstance(cell, str) and is_path(cell) for cell in self._first_cells(name)):
                return name
        return None

    def _first_cells(self, name: str) -> list[Any]:
        return [] if name in self.tensor_columns else self.table[name][:SAMPLE_ROWS].to_pylist()

    def cells(self, name: str) -> list[Any]:
        return list(self.table[name].to_pylist())

    def texts(self, name: str, remedy: str = "Name another column") -> list[str]:
        """One value for each row, as text. A missing one is empty."""
        texts = []
        for row, cell in enumerate(self.cells(name)):
            if isinstance(cell, list):
                if len(cell) > 1:
                    raise InputError(
                        f"{self.place(row)}: {name!r} holds {len(cell)} values. {remedy}."
                    )
                cell = cell[0] if cell else None
            texts.append(cell_text(cell))
        return texts

    def values(self, name: str) -> list[Any]:
        """The cells with their types. In a text file, a column of numbers gives numbers."""
        if name in self.tensor_columns:
            try:
                return list(arrays_in(array_of(self.table, name)))
            except ValueError:  # such as polygons, which are no tensors
                return self.cells(name)
        if not self.table[name].null_count:
            column = self._typed(name)
            if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
                return list(column.to_pylist())
        return self.cells(name)

    def quantities(self, name: str) -> list[float]:
        """NaN where a cell is missing."""
        return self._as_floats(name, self.texts(name))

    def seconds(self, name: str) -> list[float]:
        """The same, where a cell may also be a time on a clock."""
        texts = self.texts(name)
        clocks = [_CLOCK.fullmatch(text) for text in texts]
        for row, (text, clock) in enumerate(zip(texts, clocks, strict=True)):
            if ":" in text and not clock:
                raise InputError(
                    f"{self.place(row)}, column {name!r}: {text!r} is not a time. Write it as "
                    "seconds, or as HH:MM:SS.ff."
                )
        rest = ["" if clock else text for text, clock in zip(texts, clocks, strict=True)]
        return [
            _clock_seconds(*clock.groups()) if clock else number
            for clock, number in zip(clocks, self._as_floats(name, rest), strict=True)
        ]

    def lists(self, name: str, separator: str | None) -> list[tuple[str, ...]]:
        """The members of each cell: a list, or text that spells one."""
        lists = []
        missing = self.missing
        for cell in self.cells(name):
            members = cell if isinstance(cell, list) else _members(cell_text(cell), separator)
            texts = (cell_text(member).strip() for member in members)
            lists.append(tuple(text for text in texts if text not in missing))
        return lists

    def _typed(self, name: str) -> pa.Array:
        if self.delimiter is None:
            return array_of(self.table, name)
        declared = ReadOptions(options=self.options).declared(self.names).get(name)
        return self._convert(name, self.texts(name), declared)

    def _as_floats(self, name: str, texts: list[str]) -> list[float]:
        numbers = self._convert(name, texts, "float").to_pylist()
        return [math.nan if number is None else number for number in numbers]

    def _convert(self, name: str, texts: list[str], declared: ColumnType | None) -> pa.Array:
        def place(column: str, value: str) -> str:
            return f"{self.place(texts.index(value))}, column {column!r}"

        return typed(
            pa.array(texts, pa.string()),
            name,
            self.options,
            declared=declared,
            delimiter=self.delimiter or ",",
            place=place,
        )


def table_from(rows: Sequence[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: column_of([row.get(name) for row in rows]) for name in names})


def column_of(cells: Sequence[Any]) -> pa.Array:
    """Values of any types as one column: of lists if one is a list, and of text if they differ."""
    has_lists = any(isinstance(cell, list) for cell in cells)
    if has_lists:
        cells = [cell if cell is None or isinstance(cell, list) else [cell] for cell in cells]
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(cells)
    if has_lists:
        return pa.array([cell and list(map(cell_text, cell)) for cell in cells])
    return pa.array([None if cell is None else cell_text(cell) for cell in cells], TEXT)


def cell_text(cell: Any) -> str:
    """With 7.0 as "7", which is what pandas makes of 7 beside a gap."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def _clock_seconds(hours: str | None, minutes: str, seconds: str) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _members(text: str, separator: str | None) -> list[Any]:
    if separator is not None:
        return text.split(separator)
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(text))
        text = text[1:-1].strip()
        if text.startswith(("'", '"')):  # as pandas and NumPy save a list, with commas or without
            return [re.sub(r"\\(['\"])", r"\1", match[2]) for match in _QUOTED.finditer(text)]
    return text.split() if _INTEGERS.fullmatch(text) else re.split("[,;|]", text)
