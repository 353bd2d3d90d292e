"""The options that settle how a text file is read, and how columns are named."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt

from raydata.core.config.base import Config, Names
from raydata.core.errors import InputError, suggest

SPACES = " "
ColumnType = Literal["integer", "float", "text", "date"]


def _delimiter(value: str) -> str:
    named = {"tab": "\t", "\\t": "\t", "space": SPACES, "spaces": SPACES, "whitespace": SPACES}
    value = named.get(value, value)
    if not value or set(value) & set('"\r\n'):
        raise ValueError("should be something like ',', ';', '|', '::', tab or spaces")
    return value


def _encoding(value: str) -> str:
    try:
        b"    ".decode(value, errors="ignore")
    except LookupError:
        raise ValueError(f"{value!r} is no text encoding; try utf-8, utf-16 or cp1252") from None
    return codecs.lookup(value).name


class TextOptions(Config):
    """How delimited text is read. Whatever is left out is detected."""

    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """Such as `,`, `;`, `|`, `::`, `tab` or `spaces`."""
    header: bool | None = None
    """Whether the first row names the columns."""
    columns: Names = ()
    """Names for the columns, in place of the header's or of `column_0`, `column_1`, ..."""
    skip_rows: NonNegativeInt | None = None
    """The number of lines above the header, or above the data if there is no header."""
    comment: str | None = None
    """What starts a comment line. An empty string means that nothing does."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """A Python codec name."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February."""
    na_values: Names | None = None
    """What means a missing value, besides an empty field, in place of `?`, `NA` and the like."""
    types: dict[str, ColumnType] = {}
    """The types of some columns: `integer`, `float`, `text` or `date`."""


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def match_column(wanted: str, names: Sequence[str]) -> str | None:
    """The column that `wanted` means: by name, whatever its case and padding, or by position."""
    if wanted in names:
        return wanted
    for simplify in (fold, lambda name: fold(name).replace(" ", "").replace("_", "")):
        if len(same := [name for name in names if simplify(name) == simplify(wanted)]) == 1:
            return same[0]
    if wanted.removeprefix("-").isdecimal() and -len(names) <= int(wanted) < len(names):
        return names[int(wanted)]
    return None


def find_column(wanted: str, names: Sequence[str], uri: str, option: str) -> str:
    if (name := match_column(wanted, names)) is None:
        raise InputError(f"{uri} has no column {wanted!r} for `{option}`; {suggest(wanted, names)}")
    return name
