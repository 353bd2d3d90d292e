"""The options of the `table` kind."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from raydata.core.config.base import Location, Names, Ratio, Seed
from raydata.formats.config import RecordsConfig


class TableConfig(RecordsConfig):
    """Rows of features, and a target."""

    synonyms: ClassVar = {"data_folder": "path", "test_ratio": "test_size", "val_ratio": "val_size"}

    kind: Literal["table"] = "table"
    path: Location
    """A file, a folder, a glob or a URI. Files and folders named for the splits are recognised."""
    split_by_name: bool | None = None
    """True takes even doubtful names for splits, and false none. By default doubt is a warning."""
    val_path: Location | None = None
    """Given rows for `val`."""
    test_path: Location | None = None
    """Given rows for `test`."""
    target: str
    """The column to predict, by name or by position (-1 is the last)."""
    target_map: dict[str, str] = {}
    """Other spellings of classes, and the class that each means."""
    task: Literal["classification", "regression"] | None = None
    """By default, text and up to 20 distinct integers are classes."""
    test_size: Ratio = 0
    """The share of `path` that goes to `test`."""
    val_size: Ratio = 0
    """The share of `path` that goes to `val`."""
    split_key: str | None = None
    """An id or group column whose hash decides the split. It is not a feature."""
    split_seed: Seed = 0
    """Another value gives another split."""
    drop_na: bool | None = False
    """Leave out rows with a missing feature. Otherwise a missing number becomes train's mean."""
    drop_columns: Names = ()
    """Columns that are not features."""
    normalize: Literal["minmax", "standard"] | bool | None = False
    """Scale numbers by train's range (`true` or `minmax`), or by its mean and deviation."""
    encoding: Literal["one_hot", "ordinal"] = "one_hot"
    """For text columns. A value that is missing or unknown is all zeros, or -1."""
    max_categories: PositiveInt = 64
    """A text column with more values than this keeps the commonest of those that repeat."""
    fold_case: bool | None = None
    """Whether categories that differ only in case or padding are one. Unset: no, with a warning."""
    allow_rounding: bool = False
    """Accept without a warning that float32 changes some integers above 16,777,216."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.val_size + self.test_size >= 1:
            raise ValueError("`val_size` and `test_size` leave nothing for train; lower them")
        for split in ("val", "test"):
            if getattr(self, f"{split}_size") and getattr(self, f"{split}_path"):
                raise ValueError(f"give either `{split}_size` or `{split}_path`")
        return self
