"""Families of relations as they are given: feeds of edges, each with its split."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raydata.core.config.fingerprints import identity
from raydata.core.errors import InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.kinds.relations.config import FamilyConfig, RelationsConfig, SplitFiles
from raydata.records.edge_feeds import Feed, FeedSegment, PygGraph, PygStore, TableFeed
from raydata.records.layouts import READING_VERSION
from raydata.records.listing import SplitNaming, files_of, list_data
from raydata.records.roles import Roles, first_file, usable_columns, usual_column
from raydata.records.splits import NO_SPLIT, VAL

ENTITY = "entity"


class FamilyEdges(NamedTuple):
    """Edges that are read alike: the files of one split, or an array."""

    feed: Feed
    #: NO_SPLIT is for the edges that `ratios` will place.
    split: int
    #: Their one relation, unless the feed has a column of relations.
    relation: str


@dataclass(kw_only=True)
class FamilyInput:
    name: str
    row_type: str
    column_type: str
    symmetric: bool | tuple[str, ...]
    edges: list[FamilyEdges] = field(default_factory=list)
    #: JSON that changes when the edges may have.
    key: list[object] = field(default_factory=list)

    @property
    def head(self) -> list[object]:
        """The part of `key` that does not depend on the edges."""
        return [self.name, self.row_type, self.column_type, self.symmetric]

    @property
    def files(self) -> list[File]:
        return [file for edges in self.edges for file in edges.feed.files]

    @property
    def given_splits(self) -> bool:
        return self.edges[0].split != NO_SPLIT

    @property
    def has_val(self) -> bool:
        return any(edges.split == VAL for edges in self.edges)


def describe(
    config: RelationsConfig, findings: Findings
) -> tuple[list[FamilyInput], dict[str, int]]:
    """The families, and the number of nodes of each type whose ids are known to run from 0."""
    if config.data is not None:
        return _from_pyg(config, findings)
    if config.triples is None:
        return [_family(config, family, findings) for family in config.families], {}
    roles = Roles(
        columns={
            "source": config.head_column,
            "relation": config.relation_column,
            "target": config.tail_column,
        },
        text=config.text,
        drop=config.drop_columns,
        filter=config.filter,
        words={"source": "head", "target": "tail"},
    )
    family = FamilyInput(
        name="triples", row_type=ENTITY, column_type=ENTITY, symmetric=config.symmetric
    )
    return [_with_files(family, _by_split(config, config.triples, findings), roles)], {}


def _family(config: RelationsConfig, entry: FamilyConfig, findings: Findings) -> FamilyInput:
    columns = {"source": entry.source_column, "target": entry.target_column}
    if entry.relation_column:
        columns["relation"] = entry.relation_column
    roles = Roles(columns=columns, text=entry.text, drop=entry.drop_columns, filter=entry.filter)
    family = FamilyInput(
        name=entry.name or f"{entry.row_type}-{entry.column_type}",
        row_type=entry.row_type,
        column_type=entry.column_type,
        symmetric=entry.symmetric,
    )
    return _with_files(family, _by_split(config, entry.path, findings), roles)


def _by_split(
    config: RelationsConfig, path: str | SplitFiles, findings: Findings
) -> dict[int, list[File]]:
    if isinstance(path, SplitFiles):
        paths = [getattr(path, split) for split in SPLITS]
        return {code: files_of(pattern, findings) for code, pattern in enumerate(paths) if pattern}
    splits = list_data(path, findings, naming=SplitNaming(by_name=config.split_by_name))
    if splits.keys() == {"train"}:
        return {NO_SPLIT: splits["train"]}
    return {SPLITS.index(split): files for split, files in splits.items()}


def _with_files(family: FamilyInput, by_split: dict[int, list[File]], roles: Roles) -> FamilyInput:
    splits = sorted(by_split.items())
    edges = [FamilyEdges(_FamilyTable(files, roles), code, family.name) for code, files in splits]
    return replace(family, edges=edges, key=[READING_VERSION, family.head, splits, roles.key])


class _FamilyTable(TableFeed):
    """It may have a column of relations that the config does not name."""

    def segments(self, run: Scan) -> list[FeedSegment]:
        if "relation" not in self.roles:
            self._look_for_relations()
        return super().segments(run)

    def _look_for_relations(self) -> None:
        roles = self._roles
        with_relation = replace(roles, columns={**roles.columns, "relation": None})
        first = first_file(self.files, with_relation)
        names = usable_columns(first, roles)
        if len(names) <= 2 or first.format == "matrix_market":
            return
        if usual_column("relation", names):
            self._roles = with_relation
            self.roles += ("relation",)
        elif not all(roles.columns.values()):
            raise InputError(
                f"{first.uri} has the columns {', '.join(names)}. Set `relation_column` to the one "
                "with the relation type, or if there is none, set `source_column` and "
                "`target_column`."
            )


def _from_pyg(
    config: RelationsConfig, findings: Findings
) -> tuple[list[FamilyInput], dict[str, int]]:
    pyg = PygGraph.read(config.data)
    sizes = {name: store.attributes.num_nodes for name, store in pyg.nodes.items()}
    counts = {name: count for name, count in sizes.items() if count}
    by_types = defaultdict[tuple[str, str], dict[str, PygStore]](dict)
    for (row, relation, column), store in pyg.edges.items():
        original = relation.removeprefix("rev_")
        if original != relation and (column, original, row) in pyg.edges:
            findings.warn(
                f"{relation!r} mirrors {original!r} and would leak it across splits, so it was "
                "left out; `reverse` gives backward batches"
            )
            continue
        for name in (row, column):
            if name not in counts:
                raise InputError(f"`data` does not say how many {name!r} it has. Set `num_nodes`.")
        by_types[row, column][relation] = store
    families = []
    for (row, column), stores in by_types.items():
        family = FamilyInput(
            name=f"{row}-{column}",
            row_type=row,
            column_type=column,
            symmetric=row == column and config.symmetric,
        )
        ends = {}
        for relation, store in stores.items():
            ends[relation] = np.asarray(store.attributes.edge_index.cpu(), np.int64)
            family.edges.append(FamilyEdges(store.feed("ends", "edge_index"), NO_SPLIT, relation))
        family.key = [family.head, identity(ends)]
        families.append(family)
    return families, counts
