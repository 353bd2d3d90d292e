"""Families of relations as they are given: feeds of edges, each with its split."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raydata.core.arrays import pack
from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Scan
from raydata.formats.options import match_column
from raydata.kinds.relations.config import FamilyConfig, RelationsConfig, SplitFiles
from raydata.records.edge_checks import with_split_column
from raydata.records.edge_feeds import Feed, FeedSegment, TableFeed, splits_named
from raydata.records.edge_objects import PygFeed, PygGraph, PygStore
from raydata.records.layouts import READING_VERSION
from raydata.records.listing import SplitNaming, files_of, list_data, require_apart
from raydata.records.roles import Roles, first_file, usable_columns, usual_column
from raydata.records.splits import NO_SPLIT, VAL

ENTITY = "entity"


class FamilyEdges(NamedTuple):
    """Edges that are read alike: the files of one split, or an array."""

    feed: Feed
    #: NO_SPLIT is for the edges that `ratios` will place, or that have a column of splits.
    split: int
    #: Their one relation, unless the feed has a column of relations.
    relation: str

    @property
    def is_placed(self) -> bool:
        """Whether the input gives their splits."""
        return self.split != NO_SPLIT or "split" in self.feed.roles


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
        return all(edges.is_placed for edges in self.edges)

    def has_val(self, run: Scan) -> bool:
        return any(
            edges.split == VAL or "val" in splits_named(edges.feed, run) for edges in self.edges
        )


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
            **({"split": config.split_column} if config.split_column else {}),
        },
        text=config.text,
        drop=config.drop_columns,
        filter=config.filter,
        words={"source": "head", "target": "tail"},
    )
    family = FamilyInput(
        name="triples", row_type=ENTITY, column_type=ENTITY, symmetric=config.symmetric
    )
    return [_with_files(config, family, _by_split(config, config.triples, findings), roles)], {}


def _family(config: RelationsConfig, entry: FamilyConfig, findings: Findings) -> FamilyInput:
    columns = {"source": entry.source_column, "target": entry.target_column}
    if entry.relation_column:
        columns["relation"] = entry.relation_column
    if entry.split_column:
        columns["split"] = entry.split_column
    roles = Roles(columns=columns, text=entry.text, drop=entry.drop_columns, filter=entry.filter)
    family = FamilyInput(
        name=entry.full_name,
        row_type=entry.row_type,
        column_type=entry.column_type,
        symmetric=entry.symmetric,
    )
    return _with_files(config, family, _by_split(config, entry.path, findings), roles)


def _by_split(
    config: RelationsConfig, path: str | SplitFiles, findings: Findings
) -> dict[int, list[File]]:
    if isinstance(path, SplitFiles):
        patterns = {split: getattr(path, split) for split in SPLITS if getattr(path, split)}
        splits = {split: files_of(pattern, findings) for split, pattern in patterns.items()}
        require_apart(splits)
    else:
        splits = list_data(path, findings, naming=SplitNaming(by_name=config.split_by_name))
        if splits.keys() == {"train"}:
            return {NO_SPLIT: splits["train"]}
    return {SPLITS.index(split): files for split, files in splits.items()}


def _with_files(
    config: RelationsConfig, family: FamilyInput, by_split: dict[int, list[File]], roles: Roles
) -> FamilyInput:
    splits = sorted(by_split.items())
    if NO_SPLIT in by_split:
        of_folders = config.split_by_name is not False
        roles = with_split_column(by_split[NO_SPLIT], roles, of_folders=of_folders)
    elif "split" in roles.columns:
        raise ConfigError(
            f"Files such as {splits[0][1][0].uri} have a split already. Remove `split_column`, or "
            "give one path and set `split_by_name: false`."
        )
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
        splits = match_column(roles.columns.get("split") or "", names)
        names = [name for name in names if name != splits]
        if len(names) <= 2 or first.format == "matrix_market":
            return
        if usual_column("relation", names):
            self._roles = with_relation
            self.roles += ("relation",)
        elif not all(roles.columns.values()) and first.format != "networkx":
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
        if original != relation and _is_mirror(store, pyg.edges.get((column, original, row))):
            findings.warn(
                f"{relation!r} only mirrors {original!r}, so it was left out; `reverse` gives "
                "backward batches"
            )
            continue
        if store.has("edge_label_index") or store.has("pos_edge_label_index"):
            raise ConfigError(
                f"`{store.name}` has labelled pairs in `edge_label_index`, which this kind would "
                "lose. Use `kind: graph`, which takes them as its seeds."
            )
        store.require_no_splits(store.masks.values())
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
        for relation, store in stores.items():
            family.edges += _edges_by_mask(relation, store)
        family.key = [family.head, [[*edges[1:], edges.feed.key] for edges in family.edges]]
        families.append(family)
    return families, counts


def _is_mirror(store: PygStore, original: PygStore | None) -> bool:
    if original is None:
        return False
    forward = pack(*original.array("edge_index"))
    return bool(np.isin(pack(*store.array("edge_index")[::-1]), forward).all())


def _edges_by_mask(relation: str, store: PygStore) -> list[FamilyEdges]:
    if not store.masks:
        return [FamilyEdges(store.feed("ends", "edge_index"), NO_SPLIT, relation)]
    codes = store.edge_splits()
    name = f"{store.name}.edge_index"
    if (codes == NO_SPLIT).any():
        raise InputError(f"`{name}`: edge {codes.argmin():,} is in no mask. Put it in one.")
    ends = store.array("edge_index")
    return [
        FamilyEdges(PygFeed("ends", ends[:, codes == code], name), code, relation)
        for code in np.unique(codes).tolist()
    ]
