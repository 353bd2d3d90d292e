"""How a kind recognises its files, and proposes a first config to `raydata init`."""

import enum
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raydata.formats.columns import TEXT, is_list, lengths_of
from raydata.formats.files import DataFile
from raydata.formats.options import TextOptions, match_column
from raydata.records.splits import holds_split_names, likely_split_flags

TARGET_NAMES = (
    *("label", "target", "class", "y", "outcome"),
    *("survived", "income", "diagnosis", "price"),
)
ID_NAME = re.compile(r"(?i:(^|[\W_])id$)|[a-z]Id$")


class Line(NamedTuple):
    """One key of a config."""

    key: str
    value: Any
    comment: str = ""
    #: Whether it is written as a comment, for the user to switch on.
    optional: bool = False


class Evidence(enum.IntEnum):
    """What speaks for a proposal. The strongest is written, and its rivals are named."""

    #: The kind can take nearly anything.
    NONE = 0
    #: The columns are of the right types.
    TYPES = 1
    #: They have the usual names.
    NAMES = 2
    #: Their values bear it out.
    VALUES = 3
    #: The files are in a layout of this kind's own.
    LAYOUT = 4
    #: The dataset has a file that says what it is.
    METADATA = 5


class Proposal(NamedTuple):
    """A first config that a kind offers to `raydata init`, and what speaks for it."""

    evidence: Evidence
    #: The config, without `kind`.
    lines: list[Line]


@dataclass(frozen=True, kw_only=True)
class Preview:
    """The first rows of the largest file."""

    #: The data's path, as the config should give it.
    path: str
    file: DataFile
    #: The columns by name, except for a saved row number.
    columns: dict[str, pa.Array]
    rows: int
    #: The options that it took to read the file as text, which the config must give too.
    text: dict[str, Any]
    #: Whether the names of files or folders give the splits.
    has_splits: bool

    @property
    def has_header(self) -> bool:
        """Whether the columns have names, from the file or from `columns`."""
        dialect = self.file.dialect
        return dialect is None or bool(dialect.header or dialect.options.columns)

    @functools.cached_property
    def single_valued(self) -> list[str]:
        """The columns with at most one value in a row. TFRecord holds even those as lists."""
        return [
            name
            for name, column in self.columns.items()
            if not is_list(column.type) or lengths_of(column).max() <= 1
        ]

    @functools.cached_property
    def target(self) -> str | None:
        """The column that is named like something to predict."""
        by_ending = (name for name in self.columns if re.search("(?i)(label|class|target)$", name))
        return self.named(TARGET_NAMES) or next(by_ending, None)

    @functools.cached_property
    def split_column(self) -> str | None:
        """The column that holds the names of splits, or else the only one of flags for a split."""
        for name, column in self.columns.items():
            if column.type == TEXT and holds_split_names(name, pc.unique(column).to_pylist()):
                return name
        return likely_split_flags(self.columns, self.columns.__getitem__)

    @property
    def text_lines(self) -> list[Line]:
        """For a kind whose config has `text` at its top."""
        return [Line("text", self.text, "check how the file is read")] if self.text else []

    def named(self, usual: Iterable[str]) -> str | None:
        """The column with the first of these names that any has."""
        names = list(self.columns)
        return next(filter(None, (match_column(name, names) for name in usual)), None)

    def distinct(self, name: str) -> int:
        column = self.columns[name]
        return self.rows if is_list(column.type) else len(pc.unique(column))

    def hardly_repeats(self, name: str) -> bool:
        """Whether a column is free text or an id, which no category could stand for."""
        is_text = self.columns[name].type == TEXT
        if not (is_text or ID_NAME.search(name)):
            return False
        return self.distinct(name) > max(20, 0.7 * self.rows)


class Starter:
    """Three looks at the data, each closer than the last. Override those that can tell.

    `raydata init` stops at the first look after which any kind has a proposal. Each method returns
    None for data that is not its kind's, and raises nothing. `path` is the data's path as the
    config should give it.

    Args:
        source: the same path, made absolute, for a starter that opens files itself.
        text: how the user said that text is to be read.
    """

    def __init__(self, source: str, text: TextOptions) -> None:
        self.source = source
        self.text = text

    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        """From the files' paths under `path`. If `path` is one file, this is its name."""
        return None

    def from_lines(self, path: str, lines: list[list[str]]) -> Proposal | None:
        """From the words on the first lines of the largest file, if it is plain text."""
        return None

    def from_rows(self, preview: Preview) -> Proposal | None:
        """From the first rows of the largest file."""
        return None
