"""Families of relations as they are given, in ranges that tasks read on their own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.fingerprints import identity
from raydata.core.errors import ConfigError, InputError
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats.columns import TEXT
from raydata.kinds.relations.config import FamilyConfig, RelationsConfig, SplitFiles
from raydata.records import named_columns
from raydata.records.layouts import READING_VERSION
from raydata.records.listing import SplitNaming, list_data
from raydata.records.reading import Work
from raydata.records.roles import RoleColumns, Roles
from raydata.records.vocabulary import fold_ids

ENTITY = "entity"
#: The split of edges that `ratios` will place.
UNSPLIT = -1

#: Ids by role: `source`, `target`, and `relation` where the range holds several.
Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class EdgeRange:
    read: Callable[[], Iterator[Columns]]
    split: int = UNSPLIT
    #: The one relation of a range that has no column for it.
    relation: str | None = None


@dataclass(frozen=True)
class EdgeTable:
    """Edges that are read alike: the files of one split, or an array."""

    ranges: list[EdgeRange]
    columns: RoleColumns | None = None
    #: For the report, how the files are read.
    detected: dict[str, Any] | None = None


@dataclass
class FamilyInput:
    name: str
    row_type: str
    column_type: str
    symmetric: bool | tuple[str, ...]
    #: Reads enough of the files to cut them, so it is called only if there is work to do.
    tables: Callable[[], list[EdgeTable]]
    #: JSON that changes when the edges may have.
    key: Any
    files: list[File] = field(default_factory=list)
    given_splits: bool = False
    has_val: bool = False


def describe(config: RelationsConfig, run: Ingestion) -> tuple[list[FamilyInput], dict[str, int]]:
    """The families, and the number of nodes of each type whose ids are known to run from 0."""
    if config.data is not None:
        return _from_pyg(config, run)
    if config.triples is None:
        return [_family(config, family, run) for family in config.families], {}
    roles = Roles(
        columns={
            "source": config.head_column,
            "relation": config.relation_column,
            "target": config.tail_column,
        },
        text=config.text,
        drop=config.drop_columns,
        words={"source": "head", "target": "tail"},
    )
    head = "triples", ENTITY, ENTITY, config.symmetric
    return [_from_files(config, head, config.triples, roles, run)], {}


def _family(config: RelationsConfig, family: FamilyConfig, run: Ingestion) -> FamilyInput:
    columns = {"source": family.source_column, "target": family.target_column}
    if family.relation_column:
        columns["relation"] = family.relation_column
    roles = Roles(columns=columns, text=family.text, drop=family.drop_columns)
    name = family.name or f"{family.row_type}-{family.column_type}"
    head = name, family.row_type, family.column_type, family.symmetric
    return _from_files(config, head, family.path, roles, run)


def _by_split(
    config: RelationsConfig, path: str | SplitFiles, run: Ingestion
) -> dict[int, list[File]]:
    if isinstance(path, SplitFiles):
        given = {code: own for code, split in enumerate(SPLITS) if (own := getattr(path, split))}
        return {code: named_columns.files_of(own, run) for code, own in given.items()}
    splits = list_data(path, run, naming=SplitNaming(by_name=config.split_by_name))
    if splits.keys() == {"train"}:
        return {UNSPLIT: splits["train"]}
    return {SPLITS.index(split): files for split, files in splits.items()}


def _from_files(
    config: RelationsConfig,
    head: tuple[str, str, str, Any],
    path: str | SplitFiles,
    roles: Roles,
    run: Ingestion,
) -> FamilyInput:
    splits = sorted(_by_split(config, path, run).items())

    def table(split: int, files: list[File]) -> EdgeTable:
        chosen, reading = named_columns.plan_table(run, files, _with_relation(roles, files))
        read = functools.partial(_read, chosen, bool(config.fold_case))
        relation = None if "relation" in chosen.columns else head[0]
        ranges = [EdgeRange(functools.partial(read, w), split, relation) for w in reading.plan()]
        return EdgeTable(ranges, chosen, reading.describe() | {"columns": chosen.columns})

    options = asdict(roles) | {"text": roles.text.model_dump(mode="json")}
    return FamilyInput(
        *head,
        tables=lambda: [table(split, files) for split, files in splits],
        key=[READING_VERSION, head, splits, options],
        files=[file for _, files in splits for file in files],
        given_splits=splits[0][0] != UNSPLIT,
        has_val=any(split == SPLITS.index("val") for split, _ in splits),
    )


def _with_relation(roles: Roles, files: list[File]) -> Roles:
    """A family's table may have a column of relations that the config does not name."""
    if "relation" in roles.columns:
        return roles
    extended = replace(roles, columns={**roles.columns, "relation": None})
    first = named_columns.first_file(files, extended)
    names = named_columns.usable_columns(first, roles)
    if len(names) <= 2 or first.format == "matrix_market":
        return roles
    if named_columns.usual_column("relation", names):
        return extended
    if not all(roles.columns.values()):
        raise InputError(
            f"{first.uri} has the columns {', '.join(names)}. Set `relation_column` to the one "
            "with the relation type, or if there is none, set `source_column` and `target_column`."
        )
    return roles


def _read(table: RoleColumns, fold_case: bool, work: Work) -> Iterator[Columns]:
    for block in named_columns.read_work(table.options, work):
        ids = {role: block.ids(name) for role, name in table.columns.items()}
        if fold_case:
            ids = {role: fold_ids(values) for role, values in ids.items()}
        if "relation" in ids:
            ids["relation"] = ids["relation"].cast(TEXT)
        yield ids


def _in_memory(ends: np.ndarray) -> Iterator[Columns]:
    yield {"source": pa.array(ends[0]), "target": pa.array(ends[1])}


def _from_pyg(config: RelationsConfig, run: Ingestion) -> tuple[list[FamilyInput], dict[str, int]]:
    data = config.data
    if not hasattr(data, "edge_types"):
        raise ConfigError(
            "`data` takes a PyG HeteroData object. A saved one is a pickle, which raydata does "
            "not open: load it yourself and pass it to raydata.ingest."
        )
    counts = {name: count for name in data.node_types if (count := data[name].num_nodes)}
    grouped: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
    for row, relation, column in data.edge_types:
        if relation.startswith("rev_") and (column, relation[4:], row) in data.edge_types:
            run.warn(
                f"{relation!r} mirrors {relation[4:]!r} and would leak it across splits, so it was "
                "left out; `reverse` gives backward batches"
            )
            continue
        ends = np.asarray(data[row, relation, column].edge_index.cpu(), np.int64)
        for name, ids in zip((row, column), ends, strict=True):
            if name not in counts:
                raise InputError(f"`data` does not say how many {name!r} it has. Set `num_nodes`.")
            if len(outside := ids[(ids < 0) | (ids >= counts[name])]):
                raise InputError(
                    f"`data`: an edge of {relation!r} names {name!r} {outside[0]}, and there are "
                    f"{counts[name]:,}. Fix the edge or `num_nodes`."
                )
        grouped[row, column][relation] = ends
    families = []
    for (row, column), relations in grouped.items():
        ranges = [
            EdgeRange(functools.partial(_in_memory, ends), relation=relation)
            for relation, ends in relations.items()
        ]
        tables = [EdgeTable(ranges)]
        head = f"{row}-{column}", row, column, row == column and config.symmetric
        families.append(FamilyInput(*head, tables.copy, [head, identity(relations)]))
    return families, counts
