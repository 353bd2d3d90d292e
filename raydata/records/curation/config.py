"""The options that state a view in a config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from raydata.core.config.base import BATCHES, NO_STAGE, Config, Location, Names, to_list
from raydata.formats.options import TextOptions
from raydata.records.config import Conditions
from raydata.records.derived.config import Derive

OnMissing = Literal["refuse", "drop", "keep"]
OnRepeated = Literal["refuse", "first", "last"]


def _as_mapping(names: Names | dict[str, str]) -> dict[str, str]:
    return names if isinstance(names, dict) else {name: name for name in names}


class JoinRule(Config):
    """How the rows of a table are matched with samples."""

    on: Names | dict[str, str] = ("path",)
    """The key: one or more columns that both have, or `{the samples' column: the table's}`. A
    relative `path` matches the end of a sample's path."""
    columns: Names | dict[str, str] = ()
    """The columns to add: a list, or `{new name: column}`; by default all. A column that is named
    `label` replaces the labels."""
    on_missing: OnMissing = "refuse"
    """What to do with a sample that has no row. `drop` leaves it out. `keep` gives it missing
    values, or leaves its old ones where a column is replaced."""
    on_repeated: OnRepeated = "refuse"
    """Which row a sample gets if several have its key."""
    classes: Names = ()
    """For joined labels, the class names in the order of their numbers. By default the store's
    classes keep their numbers, and new ones follow."""
    text: TextOptions = TextOptions()
    """How a CSV file is read."""

    @field_validator("on")
    @classmethod
    def _check_key(cls, on: Names | dict[str, str]) -> Names | dict[str, str]:
        if not on:
            raise ValueError("is empty; name the column to match by, such as `path`")
        return on

    @property
    def key_columns(self) -> dict[str, str]:
        """The table's column for each of the samples' that makes the key."""
        return _as_mapping(self.on)

    @property
    def taken_columns(self) -> dict[str, str]:
        return _as_mapping(self.columns)


class Join(JoinRule):
    """A table whose columns are added to the samples."""

    table: Location
    """A file, a folder or a glob, in any format that `kind: table` reads."""


def _as_joins(value: Any) -> list[Any]:
    """A table alone stands for a join by `path`."""
    joins = to_list(value)
    return [join if isinstance(join, dict | Join) else dict(table=join) for join in joins]  # noqa: C408


class CurationOptions(Config):
    """The keys that `video` and `episodes` share."""

    filter: Annotated[Conditions, NO_STAGE] = ()
    """Keep only the videos or episodes that pass: `duration < 30 and not duplicate`. It may name
    any column of `data.samples()`, and the columns of a video index, which go first."""
    join: Annotated[tuple[Join, ...], BeforeValidator(_as_joins), NO_STAGE] = ()
    """Tables whose columns are added to the samples, by a key: `{table: scores.csv, on: path}`."""
    derive: Annotated[dict[str, Derive], NO_STAGE] = {}
    """Columns to compute, in order: `{latent: model.py:encode}`. Each is computed only for the
    samples that pass the parts of `filter` which do not need it."""
    weight_column: Annotated[str | None, BATCHES] = None
    """In shuffled passes over `train`, draw samples in proportion to this column. An epoch keeps
    its length."""

    def for_new_samples(self) -> dict[str, object]:
        """Values under which other files are ingested whole, and need no table of these."""
        return {"filter": (), "join": (), "weight_column": None}
