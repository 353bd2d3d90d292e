"""The options of the `graph` kind."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from raydata.core.config.base import (
    BATCHES,
    MAX_WORKERS,
    NO_STAGE,
    Config,
    Length,
    LengthOrZero,
    Location,
    Names,
    Ratio,
    Seed,
    Shapes,
    frame_as_path,
    to_list,
)
from raydata.core.config.functions import PathOrObject
from raydata.core.errors import suggest
from raydata.formats.options import TextOptions
from raydata.records.config import Conditions
from raydata.records.splits import SplitKeys, Splits

DATASETS = (
    "ogbn-products",
    "ogbn-arxiv",
    "ogbn-mag",
    "Reddit",
    "MovieLens",
    "Cora",
    "CiteSeer",
    "PubMed",
)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[^\W_][\w .+-]{0,99}", name) or "__" in name:
        raise ValueError(
            f"{name!r} cannot be part of a file's name; use letters, digits, - and single _"
        )
    return name


def _dataset(name: str) -> str:
    for known in DATASETS:
        if known.casefold() == name.casefold():
            return known
    raise ValueError(f"{name!r} is unknown; {suggest(name, DATASETS)}")


def _sets(value: object) -> list[object]:
    """A bare path stands for an entry with that `path`."""
    return [
        entry if isinstance(entry, Mapping | Config) else {"path": entry}
        for entry in to_list(value)
    ]


Name = Annotated[str, AfterValidator(check_name)]
EdgeType = tuple[Name, Name, Name]
Fanouts = tuple[Annotated[int, Field(ge=-1, le=2**63 - 1)], ...]


class _Attributes(Config):
    feature_columns: Names = ()
    """Columns of numbers, or of lists of numbers, that make up the features."""
    label_column: str | None = None
    """A column of labels. Text is numbered in sorted order."""
    time_column: str | None = None
    """A column of numbers or dates. Dates become seconds, with any fraction."""
    split_column: str | None = None
    """A column of `train`, `val` and `test`. A row where it is empty is in no split."""
    drop_columns: Names = ()
    """Columns to ignore. Any other unused column gets a warning."""
    features: PathOrObject = None
    """An array of features, in place of `feature_columns`: `.npy`, `.pt` or a table."""
    labels: PathOrObject = None
    """An array of labels, in place of `label_column`."""
    times: PathOrObject = None
    """An array of times, in place of `time_column`."""
    text: TextOptions = TextOptions()
    """How `path` is read if it is delimited text."""
    split_by_name: bool | None = None
    """Whether files and folders in `path` that are named after splits are splits."""

    @model_validator(mode="after")
    def _check_once(self) -> Self:
        pairs = {
            "features": "feature_columns",
            "labels": "label_column",
            "times": "time_column",
            "weights": "weight_column",
        }
        for array, column in pairs.items():
            if getattr(self, array, None) is not None and getattr(self, column):
                raise ValueError(f"give either `{array}` or `{column}`")
        return self


class EdgeSet(_Attributes):
    """The edges of one type."""

    path: Annotated[PathOrObject, BeforeValidator(frame_as_path)]
    """An edge list: text, Parquet, Matrix Market, or an array of `[2, edges]` or `[edges, 2]`."""
    type: EdgeType | None = None
    """`[source type, relation, target type]`, in a graph of several types."""
    source_column: str | None = None
    """The column of sources. By default it has a name such as `src`, or else is the first."""
    target_column: str | None = None
    """The column of targets. By default it has a name such as `dst`, or else is the second."""
    weight_column: str | None = None
    """A column of numbers from 0 up. Neighbours are drawn in proportion to them."""
    weights: PathOrObject = None
    """An array of weights, in place of `weight_column`."""
    add_reverse: bool = False
    """Add each edge's mirror. Between two node types the mirrors are the relation `rev_NAME`.

    Mirrors are not seeds, except within one node type whose edges have no features, labels, times,
    weights or splits.
    """
    filter: Conditions = ()
    """Keep only the edges for which this holds, as in `rating >= 4 and day < '2024-03-01'`."""


class NodeSet(_Attributes):
    """The nodes of one type."""

    type: Name | None = None
    """The name of this type of node, in a graph of several types."""
    path: Location | None = None
    """A table with a row for each node. A new store numbers them in its order."""
    id_column: str | None = None
    """The column of ids. By default it is `id`, or else the first, even if pandas left it unnamed.
    """
    count: Annotated[int, Field(gt=0, le=2**32)] | None = None
    """The number of nodes, whose ids then run from 0."""
    train: PathOrObject = None
    """The nodes of `train`: a list, an array or a file of ids, or a mask."""
    val: PathOrObject = None
    """The nodes of `val`, given like those of `train`."""
    test: PathOrObject = None
    """The nodes of `test`, given like those of `train`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        columns = [key for key in sorted(self.model_fields_set) if "_column" in key]
        named = [key for key in columns if getattr(self, key)]
        if self.path is None and named:
            raise ValueError(f"`{named[0]}` needs a table; add `path`")
        if self.split_column and any(ids is not None for ids in (self.train, self.val, self.test)):
            raise ValueError("give either `split_column` or `train`, `val` and `test`")
        return self


class GraphConfig(Config):
    """A graph, how to cut it, and how to sample it."""

    synonyms: ClassVar = {"num_partitions": "num_parts", "dataset_name": "dataset"}
    earlier_defaults: ClassVar = {"keep_ids": False}

    kind: Annotated[Literal["graph"], NO_STAGE] = "graph"
    edges: Annotated[tuple[EdgeSet, ...], BeforeValidator(_sets), NO_STAGE] = ()
    """An edge list, or one entry for each type of edge."""
    nodes: Annotated[tuple[NodeSet, ...], BeforeValidator(_sets), NO_STAGE] = ()
    """What is known about the nodes, with one entry for each type."""
    data: Annotated[PathOrObject, NO_STAGE] = None
    """A PyG `Data` or `HeteroData`, or the three that `RandomLinkSplit` gives."""
    dataset: Annotated[Annotated[str, AfterValidator(_dataset)] | None, NO_STAGE] = None
    """One of ogbn-products, ogbn-arxiv, ogbn-mag, Reddit, MovieLens, Cora, CiteSeer and PubMed."""
    root_dir: Annotated[Location | None, NO_STAGE] = None
    """Where a dataset's raw files are, or are downloaded to; `data` by default."""
    download_from: Annotated[str | None, NO_STAGE] = None
    """The URL of a folder that holds a dataset's downloads, in place of their usual hosts."""
    title_model: Annotated[str, NO_STAGE] = "all-MiniLM-L6-v2"
    """The sentence-transformers model for MovieLens titles: a name or a folder."""
    name: Annotated[Name | None, NO_STAGE] = None
    """What the exported folders' names start with; by default the dataset's, or `graph`."""
    fold_case: Annotated[bool | None, Shapes("graph")] = None
    """Whether to join texts that differ only in case or padding. By default ids are kept apart."""
    keep_ids: Annotated[bool, NO_STAGE] = True
    """Whether nodes and classes keep their numbers between ingests. Splits are kept either way."""
    allow_rounding: Annotated[bool, Shapes("graph")] = False
    """Leave `feature_columns` that float32 blurs as they are, in place of centring them."""

    weight_column: Annotated[str | None, NO_STAGE] = None
    """The column of weights in each edge list that names none, or that attribute of `data`."""
    filter: Annotated[Conditions, NO_STAGE] = ()
    """The condition that edges must meet, in each edge list that has no `filter` of its own."""
    num_parts: Annotated[PositiveInt, Shapes("assignment")] = 2
    """The number of parts."""
    method: Annotated[
        Literal["auto", "kaminpar", "metis", "recursive", "streaming", "random"],
        Shapes("assignment"),
    ] = "auto"
    """How nodes are assigned to parts. It sees a symmetric graph without loops or repeats."""
    recursive: Annotated[bool, Shapes("assignment")] = False
    """The same as `method: recursive`, which is METIS by recursive bisection."""
    assignment: Annotated[PathOrObject, NO_STAGE] = None
    """Your own part for each node: one array with the node types in turn, or a mapping by type."""
    balance_train: Annotated[bool, Shapes("assignment")] = False
    """Also balance the parts' training nodes to within 3%. `locality` turns this on by default."""
    locality: Annotated[Literal["none", "parts"], NO_STAGE] = "none"
    """`parts` gives each rank the seeds of its own parts, and stores node features by part."""
    seed: Annotated[Seed, Shapes("assignment")] = 0
    """Seeds the assignment, and splits by ratio."""
    threads: Annotated[Annotated[int, Field(gt=0, le=MAX_WORKERS)] | None, Shapes("assignment")] = (
        None
    )
    """KaMinPar's threads; by default 1 up to 500,000 edges, and a node's CPUs above that."""
    memory_limit_bytes: Annotated[PositiveInt | None, Shapes("assignment")] = None
    """The memory above which `method: auto` streams. By default it is the largest machine's."""
    chunk_edges: Annotated[PositiveInt, Shapes("graph")] = 1 << 21
    """About how many edges a task holds at once."""

    seed_type: Annotated[Name | EdgeType | None, NO_STAGE] = None
    """The type of node or edge that is sampled and split. Use `edges` if edges have no type.

    By default it is the type with labelled pairs, splits or labels, or else the first that edges
    point at.
    """
    mirror_relations: Annotated[Names | None, NO_STAGE] = None
    """The other relations in which a held-out pair of nodes is hidden; by default all.

    With `[]`, it is hidden only in the seeds' relation and its `rev_NAME`.
    """
    val_ratio: Annotated[Ratio, NO_STAGE] = 0
    """The fraction of seeds for `val`: by a hash of the id, or for edges with times, by time.

    Where the seeds have splits but no `val`, it is the fraction of `train`.
    """
    test_ratio: Annotated[Ratio, NO_STAGE] = 0
    """The fraction of seeds for `test`. Of edges with times, it takes the latest."""

    num_neighbors: Annotated[Fanouts | dict[str, Fanouts], BATCHES] = (10, 10)
    """How many neighbours to draw at each hop, with -1 for all. Each relation may have its own
    list.
    """
    disjoint: Annotated[bool, BATCHES] = False
    """Give each seed a subgraph of its own. Sampling by time always does."""
    temporal_strategy: Annotated[Literal["uniform", "last", "ignore"], BATCHES] = "uniform"
    """Which of the neighbours that are no later than the seed are drawn."""
    fixed_neighbors: Annotated[bool, BATCHES] = False
    """Draw the same neighbours for a node in every batch and epoch."""
    num_negatives: Annotated[LengthOrZero, BATCHES] = 0
    """How many negatives each seed edge gets. If there is one type of edge, it gives the seeds."""
    num_eval_negatives: Annotated[Length | None, BATCHES] = None
    """How many negatives an edge of `val` or `test` is ranked among; by default `num_negatives`."""
    negative_sampling: Annotated[Literal["uniform", "degree"], BATCHES] = "uniform"
    """How negatives are drawn. `degree` weighs a target by its training degree to the power 0.75.
    """

    def negatives(self, split: str) -> int:
        if split == "train":
            return self.num_negatives
        return self.num_eval_negatives or self.num_negatives

    @property
    def splits(self) -> Splits:
        keys = SplitKeys(seed="seed")
        return Splits(val=self.val_ratio, test=self.test_ratio, seed=self.seed, keys=keys)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [bool(self.edges), self.data is not None, bool(self.dataset)].count(True) != 1:
            raise ValueError("give exactly one of `edges`, `data` and `dataset`")
        if self.nodes and not self.edges:
            raise ValueError("`nodes` goes with `edges`; remove it")
        if self.filter and not self.edges:
            raise ValueError("`filter` chooses rows of the tables in `edges`; remove it")
        if self.dataset and self.weight_column:
            raise ValueError("a named `dataset` has no weights; remove `weight_column`")
        if not self.num_negatives and (
            self.num_eval_negatives or self.negative_sampling != "uniform"
        ):
            raise ValueError("`num_eval_negatives` and `negative_sampling` need `num_negatives`")
        if self.recursive and self.method not in ("auto", "metis", "recursive"):
            raise ValueError(f"`recursive` is METIS's; remove it, or `method: {self.method}`")
        if self.assignment is not None and (self.method != "auto" or self.balance_train):
            raise ValueError("an `assignment` is used as it is; remove `method`, `balance_train`")
        self.splits.check_ratios()
        return self

    @model_validator(mode="after")
    def _check_types(self) -> Self:
        untyped = [entry.type is None for entry in self.edges]
        untyped += [entry.type is None for entry in self.nodes]
        if any(untyped) and not all(untyped):
            raise ValueError("give a `type` to every entry of `edges` and `nodes`, or to none")
        for entries in (self.edges, self.nodes):
            if len({entry.type for entry in entries}) < len(entries):
                raise ValueError(
                    "two entries have the same `type`; name several files with a folder or a glob"
                )
        return self
