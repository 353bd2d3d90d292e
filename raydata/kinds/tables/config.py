"""The options of the `table` kind."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from raydata.core.config.base import NO_STAGE, Location, Names, Ratio, Seed, Shapes, to_list
from raydata.records.config import RecordsConfig
from raydata.records.splits import Moment, SplitKeys, Splits

#: Marks the options that shape the stored rows.
_ROWS = Shapes("chunks")
_Buckets = Annotated[int, Field(gt=0, le=2**63 - 1)]


def _by_vocabulary(value: object) -> object:
    return value if isinstance(value, Mapping) else dict.fromkeys(to_list(value), "vocabulary")


class TableConfig(RecordsConfig):
    """Rows of features, and a target."""

    synonyms: ClassVar = {"data_folder": "path", "test_ratio": "test_size", "val_ratio": "val_size"}

    kind: Annotated[Literal["table"], NO_STAGE] = "table"
    path: Annotated[Location, NO_STAGE]
    """A file, a folder, a glob or a URI. Files and folders named for the splits are recognised."""
    split_by_name: Annotated[bool | None, NO_STAGE] = None
    """Whether files' and folders' names give the splits. By default an unclear one is an error."""
    val_path: Annotated[Location | None, NO_STAGE] = None
    """The files of `val`, if you have split the rows yourself."""
    test_path: Annotated[Location | None, NO_STAGE] = None
    """The files of `test`, if you have split the rows yourself."""
    target: Annotated[str, _ROWS]
    """The column to predict, by name or by position (-1 is the last)."""
    target_map: Annotated[dict[str, str], _ROWS] = {}
    """Other spellings of classes, and the class that each means."""
    task: Annotated[Literal["classification", "regression"] | None, NO_STAGE] = None
    """The kind of target. By default, text and up to 20 distinct integers are classes."""
    id_columns: Annotated[
        dict[str, Literal["vocabulary"] | _Buckets], BeforeValidator(_by_vocabulary), NO_STAGE
    ] = {}
    """Columns that batches give as `ids`, for embeddings.

    Map each to `vocabulary` or to a number of hash buckets. In a plain list, each gets a
    vocabulary.
    """
    test_size: Annotated[Ratio, _ROWS] = 0
    """The share of `path` that goes to `test`."""
    val_size: Annotated[Ratio, _ROWS] = 0
    """The share of `path` that goes to `val`."""
    split_key: Annotated[str | None, _ROWS] = None
    """A column of groups, such as patients, each of which stays in one split. It is no feature."""
    split_on: Annotated[Names, _ROWS] = ()
    """The columns whose values decide a row's split. By default they are the features."""
    split_column: Annotated[str | Literal[False] | None, _ROWS] = None
    """The column that gives each row its split.

    By default one with a name such as `split` is used. With `false`, it is an ordinary column.
    """
    split_seed: Annotated[Seed, _ROWS] = 0
    """Another value gives another split."""
    split: Annotated[Literal["hash", "time"], NO_STAGE] = "hash"
    """With `time`, `test` takes the latest rows, and `val` those before them."""
    time_column: Annotated[str | None, _ROWS] = None
    """For `split: time`, a column of numbers or dates. It is not a feature."""
    val_start: Annotated[Moment, NO_STAGE] = None
    """With `split: time`, when `val` begins, in place of `val_size`."""
    test_start: Annotated[Moment, NO_STAGE] = None
    """With `split: time`, when `test` begins, in place of `test_size`."""
    drop_na: Annotated[bool | None, _ROWS] = False
    """Leave out and count rows with a missing feature. Losing a whole class is an error."""
    missing: Annotated[Literal["mean", "keep"], NO_STAGE] = "mean"
    """Whether a missing number becomes the mean of `train`, or stays NaN for models that take it.
    """
    drop_columns: Annotated[Names, _ROWS] = ()
    """Columns that are not features."""
    normalize: Annotated[Literal["minmax", "standard"] | bool | None, NO_STAGE] = False
    """Scale numbers by their range in `train` (`true`, `minmax`), or by their mean and deviation.
    """
    encoding: Annotated[Literal["one_hot", "ordinal"], NO_STAGE] = "one_hot"
    """How text becomes features. A missing or unknown value is all zeros, or the code -1."""
    max_categories: Annotated[PositiveInt, NO_STAGE] = 64
    """A text column with more values than this keeps the commonest, and the rest are `(other)`."""
    fold_case: Annotated[bool | None, _ROWS] = None
    """Whether to join texts that differ only in case or padding. By default codes are kept apart.
    """
    allow_rounding: Annotated[bool, NO_STAGE] = False
    """Accept values that float32 blurs. Otherwise a feature is centred, and a target refused."""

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
        if self.split_key and self.split_on:
            raise ValueError("give either `split_key` or `split_on`")
        roles = [self.target, self.time_column, self.split_column, *self.drop_columns]
        if twice := [name for name in self.id_columns if name in roles]:
            raise ValueError(f"{twice[0]!r} is in `id_columns` and has another role; keep one")
        return self

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        starts = self.splits.has_starts
        if self.split == "hash" and (self.time_column or starts):
            raise ValueError("`time_column`, `val_start` and `test_start` need `split: time`")
        if self.split == "time":
            if not self.time_column or (starts and self.splits.has_ratios):
                raise ValueError(
                    "`split: time` needs a `time_column`, and either `val_size` and `test_size` "
                    "or `val_start` and `test_start`"
                )
            for key in ("split_on", "split_column", "val_path", "test_path"):
                if getattr(self, key):
                    raise ValueError(f"`split: time` takes no `{key}`")
        return self
