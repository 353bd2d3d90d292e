"""The options that settle how a file is read, and how columns are named."""

import codecs
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from raydata.core.config.base import MAX_SKIPPED_ROWS, Config, Names
from raydata.core.errors import InputError, suggest

SPACES = " "
ColumnType = Literal["integer", "float", "text", "date"]
Format = Literal[
    "tfrecord",
    "parquet",
    "arrow",
    "jsonl",
    "json",
    "delimited",
    "histories",
    "matrix_market",
    "networkx",
    "ntriples",
]
#: What RecBole and Neo4j put after a column's name.
TYPE_SUFFIX = re.compile(
    r":((token|float)(_seq)?|int|long|double|string|boolean|(start_|end_)?id|type|label)$", re.I
)


class Unsettled(InputError):
    """The input can be read in two ways. `raydata init` makes options of this."""

    def __init__(self, message: str, text: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        #: The options under `text` that settle it, in the likelier way.
        self.text = text or {}


def _delimiter(value: str) -> str:
    named = {"tab": "\t", "\\t": "\t", "space": SPACES, "spaces": SPACES, "whitespace": SPACES}
    value = named.get(value, value)
    if not value or set(value) & set('"\r\n'):
        raise ValueError("should be something like ',', ';', '|', '::', tab or spaces")
    return value


def _encoding(value: str) -> str:
    try:
        b"    ".decode(value, errors="ignore")
    except LookupError as error:
        raise ValueError(f"{value!r} is no text encoding; try utf-8, utf-16 or cp1252") from error
    return codecs.lookup(value).name


class TextOptions(Config):
    """How delimited text is read. Whatever is left out is detected."""

    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """What separates the fields, such as `,`, `;`, `|`, `::`, `tab` or `spaces`."""
    header: bool | None = None
    """Whether the first row names the columns."""
    columns: Names = ()
    """Names for the columns, in place of the header's or of `column_0`, `column_1`, ..."""
    skip_rows: Annotated[int, Field(ge=0, le=MAX_SKIPPED_ROWS)] | None = None
    """The number of lines above the header, or above the data if there is no header."""
    comment: str | None = None
    """What starts a comment line. An empty string means that nothing does."""
    quoting: bool | None = None
    """Whether `"` encloses a field. By default it does, unless it is plainly a stray one."""
    totals: bool | None = None
    """Whether to leave out a last row called `Total`. By default it goes if it holds sums."""
    sheet: str | None = None
    """Which sheet of a workbook to read, if several hold a table."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding, by its name in Python. Bytes that are not valid in it are an error."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    na_values: Names | None = None
    """The values that count as missing, in any format. In a column of text they take the place
    of `?`, `NA` and the like; among numbers they add to those."""
    types: dict[str, ColumnType] = {}
    """The types of some columns, in any format: `integer`, `float`, `text` or `date`."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a data kind knows about the files that it is about to read."""

    options: TextOptions
    format: Format | None = None
    #: The columns to read, if not all; and those to leave out.
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    #: Columns of ids, which are read as text whatever they look like.
    ids: tuple[str, ...] = ()
    #: Columns that are read and not used. They are text too, and a file may lack them.
    unused: tuple[str, ...] = ()
    #: Columns that may hold classes, where a missing value costs its row.
    labels: tuple[str, ...] = ()
    #: Other names that a header is likely to hold.
    hints: tuple[str, ...] = ()
    #: The names of the user and the items, if `user item item ...` text is expected.
    history_fields: tuple[str, str] | None = None
    #: Whether these are rows for a model, where no record's answer may depend on the others.
    is_request: bool = False
    #: Whether columns of arrays keep their shape and their type.
    keeps_tensors: bool = False

    def keep(self, names: Sequence[str]) -> list[str]:
        kept = set(names)
        if self.only:
            inexact = {match_column(name, names) for name in set(self.only) - kept}
            kept &= {*self.only, *inexact}
        kept -= {match_column(name, names) for name in self.without}
        return [name for name in names if name in kept]

    def may_need(self, path: str) -> bool:
        """Whether a field `a.b`, or one within it, may be kept. The others need not be parsed."""
        if path in self.without:
            return False
        return not self._paths or bare_name(path) in self._paths

    @functools.cached_property
    def _paths(self) -> set[str]:
        if any(map(is_position, self.only)):  # it counts among all of the columns
            return set()
        parts = [name.split(".") for name in self.only]
        return {bare_name(".".join(path[: at + 1])) for path in parts for at in range(len(path))}

    def declared(self, names: Sequence[str]) -> dict[str, ColumnType]:
        """The type of each of these columns that is not left to its values."""
        types: dict[str, ColumnType] = dict.fromkeys((*self.ids, *self.unused), "text")
        types |= self.options.types
        matched = ((match_column(name, names), kind) for name, kind in types.items())
        return {column: kind for column, kind in matched if column}


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def bare_name(name: str) -> str:
    """What is left of a name without its case, gaps and type."""
    return TYPE_SUFFIX.sub("", fold(name)).replace(" ", "").replace("_", "")


def is_position(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def match_column(wanted: str, names: Sequence[str]) -> str | None:
    """The column that `wanted` means: by name, whatever its case and padding, or by position."""
    if wanted in names:
        return wanted
    for simplify in (fold, lambda name: fold(name).replace(" ", "").replace("_", ""), bare_name):
        simple = simplify(wanted)
        same = [name for name in names if simplify(name) == simple]
        if len(same) == 1:
            return same[0]
    if is_position(wanted) and -len(names) <= int(wanted) < len(names):
        return names[int(wanted)]
    return None


def find_column(wanted: str, names: Sequence[str], uri: str, option: str) -> str:
    if (name := match_column(wanted, names)) is None:
        raise InputError(f"{uri} has no column {wanted!r} for `{option}`; {suggest(wanted, names)}")
    return name
