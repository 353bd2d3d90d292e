"""Families of relations as they are given, in pieces that tasks read on their own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.config.functions import identity
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.splits import SPLIT_NAMES, SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.formats import named_columns
from raydata.formats.columns import TEXT
from raydata.formats.files import ReadOptions
from raydata.formats.named_columns import USUAL_NAMES
from raydata.formats.options import TextOptions, match_column
from raydata.formats.reading import Work, list_data
from raydata.relations.config import Family, RelationsConfig, SplitFiles

ENTITY = "entity"
#: The split of edges that `ratios` will place.
UNSPLIT = -1

#: Ids by role: `source`, `target`, and `relation` where the piece holds several.
Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class Piece:
    read: Callable[[], Iterator[Columns]]
    split: int = UNSPLIT
    #: The one relation of a piece that has no column for it.
    relation: str | None = None


@dataclass
class FamilyInput:
    name: str
    row_type: str
    column_type: str
    symmetric: bool | tuple[str, ...]
    #: Reads enough of the files to cut them, so it is called only if there is work to do.
    pieces: Callable[[], list[Piece]]
    #: JSON that changes when the edges may have.
    key: Any
    files: list[File] = field(default_factory=list)
    given_splits: bool = False
    detected: dict[str, Any] = field(default_factory=dict)


def describe(config: RelationsConfig, run: Ingestion) -> tuple[list[FamilyInput], dict[str, int]]:
    """The families, and the number of nodes of each type whose ids are known to run from 0."""
    if config.data is not None:
        return _from_pyg(config, run)
    if config.triples is None:
        return [_family(family, run) for family in config.families], {}
    roles = {"source": config.head_column, "relation": config.relation_column}
    roles["target"] = config.tail_column
    head = "triples", ENTITY, ENTITY, config.symmetric
    return [_from_files(head, config.triples, config.text, roles, run)], {}


def _family(family: Family, run: Ingestion) -> FamilyInput:
    roles = {"source": family.source_column, "target": family.target_column}
    roles |= {"relation": family.relation_column} if family.relation_column else {}
    name = family.name or f"{family.row_type}-{family.column_type}"
    head = name, family.row_type, family.column_type, family.symmetric
    return _from_files(head, family.path, family.text, roles, run)


def _by_split(path: str | SplitFiles, run: Ingestion) -> dict[int, list[File]]:
    """Split folders, and a folder of files named `train`, `valid` and `test`, are given splits."""
    if isinstance(path, SplitFiles):
        given = {code: own for code, split in enumerate(SPLITS) if (own := getattr(path, split))}
        return {code: named_columns.files_of(own, run) for code, own in given.items()}
    folders = list_data(path, run)
    if folders.keys() != {"train"}:
        return {SPLITS.index(split): files for split, files in folders.items()}
    named = defaultdict(list)
    for file in folders["train"]:
        named[SPLIT_NAMES.get(storage.name(file.uri).partition(".")[0].lower())].append(file)
    if len(named.keys() - {None}) < 2:
        return {UNSPLIT: folders["train"]}
    for file in named.pop(None, ()):
        run.warnings.append(f"{file.uri} is named after no split, and was left out")
    return {SPLITS.index(str(split)): files for split, files in named.items()}


def _from_files(
    head: tuple[str, str, str, Any],
    path: str | SplitFiles,
    options: TextOptions,
    roles: dict[str, str | None],
    run: Ingestion,
) -> FamilyInput:
    splits = sorted(_by_split(path, run).items())

    def pieces() -> list[Piece]:
        found = []
        for split, files in splits:
            hints = [*filter(None, roles.values()), *(n for u in USUAL_NAMES.values() for n in u)]
            names = named_columns.column_names(files[0], options, hints)
            columns = _choose(roles, names, files[0].uri)
            only = tuple(columns.values())
            wants = ReadOptions(options=options, only=only, ids=only, hints=tuple(hints))
            reading = named_columns.plan_reading(run, files, wants)
            family.detected[files[0].uri] = reading.describe() | {"columns": columns}
            read = functools.partial(_read, wants, columns)
            relation = None if "relation" in columns else family.name
            found += [Piece(functools.partial(read, w), split, relation) for w in reading.plan()]
        return found

    key = [head, splits, options.model_dump(mode="json"), roles]
    files = [file for _, own in splits for file in own]
    family = FamilyInput(*head, pieces, key, files, given_splits=splits[0][0] != UNSPLIT)
    return family


def _choose(roles: dict[str, str | None], names: list[str], uri: str) -> dict[str, str]:
    if "relation" not in roles and len(names) > 2:
        if any(match_column(name, names) for name in USUAL_NAMES["relation"]):
            roles = roles | {"relation": None}
        elif not all(roles.values()):
            raise InputError(
                f"{uri} has the columns {', '.join(names)}. Set `relation_column` to the one with "
                "the relation type, or if there is none, set `source_column` and `target_column`."
            )
    return named_columns.choose_columns(roles, names, uri)


def _read(wants: ReadOptions, columns: dict[str, str], work: Work) -> Iterator[Columns]:
    for block in named_columns.read_work(wants, work):
        ids = {role: block.ids(name) for role, name in columns.items()}
        yield ids | ({"relation": ids["relation"].cast(TEXT)} if "relation" in ids else {})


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
            run.warnings.append(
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
        pieces = [
            Piece(functools.partial(_in_memory, ends), relation=relation)
            for relation, ends in relations.items()
        ]
        head = f"{row}-{column}", row, column, row == column and config.symmetric
        families.append(FamilyInput(*head, pieces.copy, [head, identity(relations)]))
    return families, counts
