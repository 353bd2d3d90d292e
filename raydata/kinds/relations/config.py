"""The options of the `relations` kind."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

from raydata.core.config.base import (
    BATCHES,
    NO_STAGE,
    Config,
    LengthOrZero,
    Location,
    Names,
    Ratio,
    Seed,
    Shapes,
    to_list,
)
from raydata.core.config.functions import PathOrObject
from raydata.core.order.positions import SPLIT_NAMES
from raydata.formats.options import TextOptions
from raydata.records.config import Conditions
from raydata.records.splits import SplitKeys, Splits

Decoder = Literal["inner_product", "distmult", "bilinear", "dedicom"]


class SplitFiles(Config):
    """Splits that are given, and are kept as they are."""

    synonyms: ClassVar = SPLIT_NAMES

    train: Location
    """The training edges."""
    val: Location | None = None
    """The validation edges."""
    test: Location | None = None
    """The test edges."""


def _split_files(value: object) -> object:
    return SplitFiles(**value) if isinstance(value, Mapping) else value


Files = Annotated[SplitFiles | Location, BeforeValidator(_split_files)]


class FamilyConfig(Config):
    """Relation types that join the same two types of node."""

    synonyms: ClassVar = {
        "node_type_row": "row_type",
        "node_type_column": "column_type",
        "is_symmetric": "symmetric",
    }

    path: Files
    """A table with an edge in each row, or such a table for each split."""
    row_type: str
    """The type of node that edges start at."""
    column_type: str
    """The type of node that they end at."""
    name: str | None = None
    """The family's name. By default it is the two types, joined by a hyphen."""
    symmetric: bool = False
    """Whether an edge and its mirror are the same fact."""
    source_column: str | None = None
    """The column of sources. By default it has a name such as `source`, or else is the first."""
    target_column: str | None = None
    """The column of targets. By default it has a name such as `target`, or else is the next."""
    relation_column: str | None = None
    """The column of relations. Without one, the family is a single relation of its own name."""
    split_column: str | None = None
    """A column of `train`, `val` and `test`."""
    drop_columns: Names = ()
    """Columns to ignore. Any other unused column gets a warning."""
    filter: Conditions = ()
    """Keep only the edges for which this holds, as in `rating >= 4 and day < '2024-03-01'`."""
    decoder: Decoder | None = None
    """How `EdgeDecoder` scores this family, in place of the config's `decoder`."""
    text: TextOptions = TextOptions()
    """How delimited text is read."""

    @property
    def full_name(self) -> str:
        return self.name or f"{self.row_type}-{self.column_type}"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.symmetric and self.row_type != self.column_type:
            raise ValueError(
                "a `symmetric` family joins one type of node; for both directions between two "
                "types, set `reverse`"
            )
        return self


class RelationsConfig(Config):
    """Typed edges, their splits, and their negatives."""

    replaced: ClassVar = {"batch_size": "pass global_batch_size to the Loader"}
    synonyms: ClassVar = {"relation_families": "families"}
    earlier_defaults: ClassVar = {"keep_ids": False}

    kind: Annotated[Literal["relations"], NO_STAGE] = "relations"
    triples: Annotated[Files | None, NO_STAGE] = None
    """Rows of head, relation and tail: a file, a folder, or a mapping from splits to files."""
    families: Annotated[tuple[FamilyConfig, ...], BeforeValidator(to_list), NO_STAGE] = ()
    """In place of `triples`, one entry for each family of relations."""
    data: Annotated[PathOrObject, NO_STAGE] = None
    """In place of `triples`, a PyG `HeteroData`. Edges between the same two types make a family."""
    node_types: Annotated[Names, Shapes("relations")] = ()
    """The node types in the order that batches number them; by default as they first appear."""
    symmetric: Annotated[bool | tuple[str, ...], NO_STAGE] = False
    """For `triples` and `data`, the relations that are symmetric, or `true` for all of them."""
    head_column: Annotated[str | None, NO_STAGE] = None
    """The column of heads. By default it has a name such as `head`, or else is the first."""
    relation_column: Annotated[str | None, NO_STAGE] = None
    """The column of relations. By default it is found by its name, or else is the second."""
    tail_column: Annotated[str | None, NO_STAGE] = None
    """The column of tails. By default it is found by its name, or else is the third."""
    split_column: Annotated[str | None, NO_STAGE] = None
    """A column of `triples` that holds `train`, `val` and `test`."""
    drop_columns: Annotated[Names, NO_STAGE] = ()
    """Columns of `triples` to ignore. Any other unused column gets a warning."""
    filter: Annotated[Conditions, NO_STAGE] = ()
    """Keep only the `triples` for which this holds, as in `relation != 'same_as'`."""
    text: Annotated[TextOptions, NO_STAGE] = TextOptions()
    """How `triples` are read if they are delimited text."""
    split_by_name: Annotated[bool | None, NO_STAGE] = None
    """Whether files' and folders' names give the splits. By default an unclear one is an error."""
    fold_case: Annotated[bool | None, Shapes("relations")] = None
    """Whether to join ids that differ only in case or padding. By default they get a warning."""
    keep_ids: Annotated[bool, NO_STAGE] = True
    """Whether nodes and relations keep their numbers between ingests. Splits are kept either way.
    """
    ratios: Annotated[tuple[Ratio, Ratio, Ratio] | None, Shapes("relations")] = None
    """The fractions of the edges for `train`, `val` and `test`, where splits are not given.

    Where only `train` and `test` are given, `[0.9, 0.1, 0]` takes `val` from `train`.
    """
    seed: Annotated[Seed, Shapes("relations")] = 0
    """Seeds the splits, and the negatives of `val` and `test`."""
    chunk_edges: Annotated[PositiveInt, Shapes("relations")] = 1 << 20
    """About how many edges a task prepares. A relation is never divided."""

    num_negatives: Annotated[LengthOrZero, BATCHES] = 1
    """How many negatives follow each positive."""
    negative_sampling: Annotated[Literal["uniform", "degree"], BATCHES] = "uniform"
    """`degree` weighs a destination by its training degree in the relation, to the power 0.75.

    If no destination with a weight is allowed, the negative is drawn uniformly.
    """
    reverse: Annotated[bool, BATCHES] = False
    """Also give backward batches, with the ends and the node types swapped."""
    interleave: Annotated[Literal["proportional", "even"], BATCHES] = "proportional"
    """`proportional` spreads each relation over the epoch. With `even`, they take turns."""
    decoder: Annotated[Decoder, NO_STAGE] = "distmult"
    """How `EdgeDecoder` scores a family that names no decoder of its own."""

    @property
    def splits(self) -> Splits:
        _, val, test = self.ratios or (1, 0, 0)
        keys = SplitKeys(val="ratios", test="ratios", seed="seed")
        return Splits(val=val, test=test, seed=self.seed, keys=keys)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.triples is not None, bool(self.families), self.data is not None].count(True) != 1:
            raise ValueError("give exactly one of `triples`, `families` and `data`")
        of_triples = (
            "symmetric",
            "head_column",
            "relation_column",
            "tail_column",
            "split_column",
            "drop_columns",
            "filter",
        )
        misplaced = [key for key in of_triples if getattr(self, key)]
        if self.families and misplaced:
            raise ValueError(f"with `families`, set `{misplaced[0]}` in each family")
        if self.filter and self.data is not None:
            raise ValueError("`filter` chooses rows of a table, and `data` is none; remove it")
        if self.ratios and not (self.ratios[0] and math.isclose(sum(self.ratios), 1, abs_tol=1e-6)):
            raise ValueError(
                "`ratios` should add up to 1 and leave some for train: [0.8, 0.1, 0.1]"
            )
        return self
