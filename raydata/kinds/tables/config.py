"""The options of the `table` kind."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from raydata.core.config.base import Location, Names, Ratio, Seed, to_list
from raydata.records.config import RecordsConfig
from raydata.records.splits import Moment, SplitKeys, Splits

_Buckets = Annotated[int, Field(gt=0, le=2**63 - 1)]


def _by_vocabulary(value: Any) -> Any:
    return value if isinstance(value, Mapping) else dict.fromkeys(to_list(value), "vocabulary")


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
    id_columns: Annotated[
        dict[str, Literal["vocabulary"] | _Buckets], BeforeValidator(_by_vocabulary)
    ] = {}
    """Columns that come as `ids`, for embeddings: a list, or for each a number of hash buckets."""
    test_size: Ratio = 0
    """The share of `path` that goes to `test`."""
    val_size: Ratio = 0
    """The share of `path` that goes to `val`."""
    split_key: str | None = None
    """An id or group column whose hash decides the split. It is not a feature."""
    split_seed: Seed = 0
    """Another value gives another split."""
    split: Literal["hash", "time"] = "hash"
    """With `time`, `test` takes the latest rows, and `val` those before them."""
    time_column: str | None = None
    """For `split: time`, a column of numbers or dates. It is not a feature."""
    val_start: Moment = None
    """With `split: time`, when `val` begins, in place of `val_size`."""
    test_start: Moment = None
    """The same, for `test`."""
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

    @property
    def splits(self) -> Splits:
        return Splits(
            val=self.val_size,
            test=self.test_size,
            seed=self.split_seed,
            val_start=self.val_start,
            test_start=self.test_start,
            keys=SplitKeys(val="val_size", test="test_size"),
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.splits.check_ratios()
        for split in ("val", "test"):
            if getattr(self, f"{split}_size") and getattr(self, f"{split}_path"):
                raise ValueError(f"give either `{split}_size` or `{split}_path`")
        roles = [self.target, self.time_column, *self.drop_columns]
        if twice := [name for name in self.id_columns if name in roles]:
            raise ValueError(f"{twice[0]!r} is in `id_columns` and has another role; keep one")
        return self

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        starts = self.val_start is not None or self.test_start is not None
        if self.split == "hash" and (self.time_column or starts):
            raise ValueError("`time_column`, `val_start` and `test_start` need `split: time`")
        if self.split == "time":
            if not self.time_column or (starts and (self.val_size or self.test_size)):
                raise ValueError(
                    "`split: time` needs a `time_column`, and either `val_size` and `test_size` "
                    "or `val_start` and `test_start`"
                )
            if self.split_key or self.val_path or self.test_path:
                raise ValueError("`split: time` takes no `split_key`, `val_path` or `test_path`")
        return self

    @property
    def held_out(self) -> dict[str, str]:
        """The splits that are taken from `path`, each with the option that asks for it."""
        starts = {"val_start": self.val_start, "test_start": self.test_start}
        options = [key for key in ("val_size", "test_size") if getattr(self, key)]
        options += [key for key, start in starts.items() if start is not None]
        return {key.partition("_")[0]: key for key in options}
