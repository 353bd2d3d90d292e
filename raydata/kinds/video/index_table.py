"""An index of any format as columns, and its cells as text, numbers, times and lists."""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.formats.options import ColumnType, ReadOptions, TextOptions
from raydata.formats.values import MISSING, TypeEvidence, choose_readings, convert

_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)", re.ASCII)
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""")
_INTEGERS = re.compile(r"-?\d+(\s+-?\d+)*")


@dataclass(kw_only=True)
class IndexTable:
    uri: str
    #: The cells of a text file are all `str`. Records also have numbers, lists and None.
    columns: dict[str, list[Any]]
    options: TextOptions
    #: None for records, whose cells have their types.
    delimiter: str | None
    has_header: bool = True
    #: Where each row came from, if not from the row of its number.
    places: Sequence[str] | None = None
    #: Columns that only number the rows.
    index_columns: Sequence[str] = ()
    #: The column of the paths, if no other looks like it.
    default_path: str | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, row: int) -> str:
        return f"{self.uri}, row {row + 1}" if self.places is None else self.places[row]

    @property
    def missing(self) -> frozenset[str]:
        given = self.options.na_values
        return MISSING if given is None else frozenset(("", *given))

    def texts(self, name: str, remedy: str = "Name another column") -> list[str]:
        """One value for each row, as text. A missing one is empty."""
        texts = []
        for row, cell in enumerate(self.columns[name]):
            if isinstance(cell, list):
                if len(cell) > 1:
                    raise InputError(
                        f"{self.place(row)}: {name!r} holds {len(cell)} values. {remedy}."
                    )
                cell = cell[0] if cell else None
            texts.append(as_text(cell))
        return texts

    def values(self, name: str) -> list[Any]:
        """The cells with their types. In a text file, a column of numbers gives numbers."""
        cells = self.columns[name]
        if self.delimiter is None or not all(isinstance(cell, str) for cell in cells):
            return cells
        declared = ReadOptions(options=self.options).declared(list(self.columns)).get(name)
        return self._convert(name, cells, declared)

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
        found = []
        missing = self.missing
        for cell in self.columns[name]:
            members = cell if isinstance(cell, list) else _members(as_text(cell), separator)
            texts = (as_text(member).strip() for member in members)
            found.append(tuple(text for text in texts if text not in missing))
        return found

    def _as_floats(self, name: str, texts: list[str]) -> list[float]:
        return [math.nan if n is None else n for n in self._convert(name, texts, "float")]

    def _convert(self, name: str, texts: list[str], declared: ColumnType | None) -> list[Any]:
        def place(column: str, value: str) -> str:
            return f"{self.place(texts.index(value))}, column {column!r}"

        values = pa.array(texts, pa.string())
        evidence = TypeEvidence()
        if texts:
            evidence.observe(values, self.options, declared)
        types = {name: declared} if declared else {}
        readings = choose_readings(
            {name: evidence}, types, self.options, self.delimiter or ",", place
        )
        if readings[name] == "text" or readings[name].startswith("date"):
            return texts
        return list(convert(values, readings[name], self.options, bool(declared)).to_pylist())


def as_text(cell: Any) -> str:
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
            return [re.sub(r"\\(['\"])", r"\1", found[2]) for found in _QUOTED.finditer(text)]
    return text.split() if _INTEGERS.fullmatch(text) else re.split("[,;|]", text)
