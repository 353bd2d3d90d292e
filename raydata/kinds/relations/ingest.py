"""Ingest of the `relations` kind: find the ids, sort edges by relation, and prepare each."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.arrays import pack, sort_into_bins
from raydata.core.errors import ConfigError, InputError, StoreError, suggest
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store import id_copies
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import Spill, SpillSpan, gather_arrays, runs_of_bins, spill
from raydata.formats.columns import TEXT, hash_values, narrow_ids, sort_ids
from raydata.kinds.relations import inputs, kernels, prepare
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.relations.inputs import EdgeRange, EdgeTable, FamilyInput
from raydata.kinds.relations.layout import (
    EdgeArrays,
    Packer,
    Relation,
    RelationsContent,
    StoredNodeType,
)
from raydata.kinds.relations.prepare import transposed_leaks
from raydata.records import edge_checks
from raydata.records.value_checks import warn_of_lookalikes
from raydata.records.vocabulary import (
    distinct_ids,
    extended,
    join_ids,
    merge_spellings,
    number_ids,
    warn_of_moves,
)

_OPTIONS = {"node_types", "ratios", "seed", "chunk_edges", "fold_case"}
_TWO_TYPES = "`families: {path: ..., row_type: user, column_type: item}`"


def build(config: RelationsConfig, run: Ingestion) -> Built[RelationsContent]:
    families, counts = inputs.describe(config, run)
    if (
        config.ratios
        and _all_given(families)
        and (config.ratios[2] or any(family.has_val for family in families))
    ):
        raise ConfigError(
            "The splits are given, and only a missing `val` can be taken from `train`. Remove "
            "`ratios`, or set `split_by_name: false` if only the files' names give the splits."
        )
    key = digest([family.key for family in families], counts, config.model_dump(include=_OPTIONS))
    previous = run.previous(config.kind, needed=config.keep_ids)
    before = previous["content"] if previous else None
    kept = before if config.keep_ids else None
    if kept:
        id_copies.restore(run.shards, _id_maps(kept))
        key = digest(key, kept["nodes"], kept["families"], kept["relations"])
    done = run.remember(
        "relations", key, lambda: _Ingest(config, run, families, counts, kept).run(key), version=2
    )
    content = done["content"]
    tally = Counter(done["counts"])
    if before and (before["nodes"], before["relations"]) != (
        content["nodes"],
        content["relations"],
    ):
        _warn_of_moves(run, before, content)
    splits = {split: tally.pop(split, 0) for split in SPLITS}
    for split, ratio in zip(SPLITS, config.ratios or (1, 0, 0), strict=True):
        if ratio and not splits[split]:
            raise InputError(
                f"The {split} split is empty. Add edges, or raise its entry in `ratios`."
            )
    if leaks := sum(n for name, n in tally.items() if name.endswith("_in_train")):
        given = any(family.given_splits for family in families)
        remedy = "given splits are kept as they are" if given else "is a relation `symmetric`?"
        run.warn(f"{leaks:,} held-out edges are in train too, or mirrored there; {remedy}")
    sizes = {"nodes": sum(nodes["count"] for nodes in content["nodes"])}
    sizes["relations"] = len(done["edges"])
    if config.keep_ids:
        id_copies.save(run.shards, _id_maps(content))
    return Built(
        content=content,
        content_id=digest(content, config.seed),
        splits=splits,
        rows=sum(splits.values()),
        sources=[file for family in families for file in family.files],
        counts=sizes | +tally,
        details={"relations": done["edges"], "detected": done["detected"]},
    )


def _id_maps(content: RelationsContent) -> list[Shard]:
    return [nodes["ids"] for nodes in content["nodes"]]


def _numbered(shards: Shards, content: RelationsContent | None) -> dict[str, pa.Array]:
    """The ids of each node type and the relations of each family, by what a message calls them."""
    if content is None:
        return {}
    found = {f"the ids of {nodes['name']!r}": _ids(shards, nodes) for nodes in content["nodes"]}
    relations = [Relation(*row) for row in content["relations"]]
    for at, family in enumerate(content["families"]):
        names = [one.name for one in relations if one.family == at]
        found[f"the relations of {family!r}"] = pa.array(names, TEXT)
    return found


def _warn_of_moves(run: Ingestion, before: RelationsContent, content: RelationsContent) -> None:
    now = _numbered(run.shards, content)
    with contextlib.suppress(StoreError):  # the earlier store is damaged
        for what, ids in _numbered(run.shards, before).items():
            if what in now:
                warn_of_moves(run.warn, what, ids, now[what])


def _all_given(families: list[FamilyInput]) -> bool:
    return bool(families) and all(family.given_splits for family in families)


def _look(edges: EdgeRange) -> tuple[int, dict[str, pa.Array]]:
    """The number of rows, and the distinct ids of each role."""
    rows = 0
    found = defaultdict(list, relation=[pa.array([edges.relation], TEXT).drop_null()])
    for columns in edges.read():
        rows += len(columns["source"])
        for role, ids in columns.items():
            found[role].append(distinct_ids([ids]))
    return rows, {role: distinct_ids(arrays) for role, arrays in found.items()}


def _ids(shards: Shards, nodes: StoredNodeType) -> pa.Array:
    return shards.table(nodes["ids"])["id"].chunk(0)


@dataclasses.dataclass(frozen=True)
class _Sorter:
    """Numbers a range's edges, and spills them with a bin for each relation of the store."""

    shards: Shards
    scratch: Shards
    nodes: list[StoredNodeType]
    relations: list[Relation]

    def __call__(self, ticket: tuple[int, EdgeRange]) -> list[Spill]:
        family, given = ticket
        first = next(at for at, one in enumerate(self.relations) if one.family == family)
        names = pa.array([one.name for one in self.relations if one.family == family], TEXT)
        types = self.relations[first].row_type, self.relations[first].column_type
        rows, columns = (_ids(self.shards, self.nodes[number]) for number in types)
        if not (blocks := list(given.read())):
            return []

        def numbers(role: str, known: pa.Array) -> np.ndarray:
            return number_ids(join_ids(block[role] for block in blocks), known)

        keys = pack(numbers("source", rows), numbers("target", columns))
        if given.relation is None:
            bins = first + numbers("relation", narrow_ids(names))
        else:
            bins = np.full(len(keys), first + names.to_pylist().index(given.relation))
        order, offsets = sort_into_bins(bins, len(self.relations))
        codes = np.full(len(keys), given.split, np.int8)
        edges = {"keys": keys[order], "codes": codes, "bins": bins[order].astype(np.int32)}
        return [spill(self.scratch, pa.table(edges), offsets)]


def _prepare(
    scratch: Shards,
    nodes: list[StoredNodeType],
    ratios: tuple[float, float, float],
    seed: int,
    divide_train: bool,
    shards: Shards,
    job: tuple[int, list[Relation], list[SpillSpan]],
) -> dict[str, Any]:
    (first, relations, spans) = job
    counts = Counter[str]()
    sizes = []
    edges = gather_arrays(scratch, spans)
    packer = Packer([own["count"] for own in nodes])
    order, bounds = sort_into_bins(edges["bins"] - first, len(relations))
    hashes = [hash_values(_ids(shards, own)) for own in nodes]
    for relation, own in zip(relations, np.split(order, bounds[1:-1]), strict=True):
        keys = edges["keys"][own]
        codes = edges["codes"][own]
        if divide_train:
            codes[codes == SPLITS.index("train")] = inputs.UNSPLIT
        splits = prepare.split_edges(relation, keys, codes, hashes, ratios, seed)
        lanes = packer.add(relation, splits)
        alone = (lanes[..., kernels.TOTAL] - lanes[..., kernels.PAIRED]).sum(axis=0).tolist()
        sizes.append(dict(zip(SPLITS, map(len, splits), strict=True)))
        counts.update(sizes[-1] | prepare.overlaps(relation, splits))
        counts["merged_duplicates"] += len(own) - sum(map(len, splits))
        counts["positives_without_negatives"] += alone[0]
        counts["backward_positives_without_negatives"] += alone[1]
        counts["relations_without_training_edges"] += not len(splits[0])
    return {"file": shards.put_arrays(**packer.arrays()), "counts": counts, "sizes": sizes}


def _require_order(what: str, before: list[str], now: list[str]) -> None:
    if now[: len(before)] != before:
        raise ConfigError(
            f"`keep_ids`: the store's {what} are {', '.join(before)}. Keep them in that order and "
            "put new ones last, or ingest into another folder."
        )


class _Ingest:
    def __init__(
        self,
        config: RelationsConfig,
        run: Ingestion,
        families: list[FamilyInput],
        counts: dict[str, int],
        kept: RelationsContent | None,
    ) -> None:
        """Reads everything once, so that bad input is found before anything is written."""
        self._config = config
        self._run = run
        self._families = families
        ends = (name for family in families for name in (family.row_type, family.column_type))
        self._types = list(dict.fromkeys([*config.node_types, *counts, *ends]))
        if config.node_types and (unknown := self._types[len(set(config.node_types)) :]):
            raise ConfigError(
                f"{unknown[0]!r} is not in `node_types`; {suggest(unknown[0], config.node_types)}"
            )
        self._kept = _numbered(Shards(run.uri), kept)
        if kept:
            _require_order("node types", [nodes["name"] for nodes in kept["nodes"]], self._types)
            _require_order("families", kept["families"], [family.name for family in families])
        self._tables = [(at, table) for at, own in enumerate(families) for table in own.tables()]
        self._ranges = [(at, one) for at, table in self._tables for one in table.ranges]
        self._each: Any = run.each if any(family.files for family in families) else map
        #: The ids of each node type by its name, and the relations of each family by its number.
        found: dict[Any, list[pa.Array]] = defaultdict(list)
        with run.progress.stage("check", len(self._ranges), "ranges") as advance:
            seen = self._each(_look, [one for _, one in self._ranges])
            for at, table in self._tables:
                owners = {"source": families[at].row_type, "target": families[at].column_type}
                for role, ids in self._survey(families[at], table, seen, advance).items():
                    found[owners.get(role, at)].append(ids)
        found |= {name: [pa.array(np.arange(count))] for name, count in counts.items()}
        self._ids = []
        for name in self._types:
            where = f"the ids of {name!r}"
            self._ids.append(self._keeping(self._settle(found[name], where), where))
        self._relations = [one for at in range(len(families)) for one in self._name(at, found[at])]
        self._check_names()

    def _survey(
        self, family: FamilyInput, table: EdgeTable, seen: Iterator[Any], advance: Any
    ) -> dict[str, pa.Array]:
        """A table's distinct ids by role, from the next results of `_look`."""
        rows = 0
        found = dict[str, pa.Array]()
        for count, values in itertools.islice(seen, len(table.ranges)):
            rows += count
            for role, ids in values.items():
                found[role] = distinct_ids([found.get(role, ids[:0]), ids])
            advance(1)
        if table.columns and rows:
            if family.row_type == family.column_type:
                edge_checks.require_one_numbering(table.columns, _TWO_TYPES)
            edge_checks.warn_of_size_line(self._run, table.columns, found, rows)
            edge_checks.warn_of_stray_ids(self._run, table.columns, found)
            edge_checks.check_triple_order(self._run, table.columns, found)
        return found

    def _settle(self, found: list[pa.Array], where: str) -> pa.Array:
        ids = merge_spellings(distinct_ids(found))
        if self._config.fold_case is None:
            warn_of_lookalikes(self._run.warn, ids, where, "set `fold_case` to true or false")
        return ids

    def _keeping(self, ids: pa.Array, where: str) -> pa.Array:
        return extended(self._kept[where], ids) if where in self._kept else ids

    def _name(self, at: int, found: list[pa.Array]) -> list[Relation]:
        family = self._families[at]
        where = f"the relations of {family.name!r}"
        names = self._keeping(sort_ids(self._settle(found, where).cast(TEXT)), where).to_pylist()
        types = self._types.index(family.row_type), self._types.index(family.column_type)
        if not names or not all(len(self._ids[number]) for number in types):
            place = family.files[0].uri if family.files else family.name
            raise InputError(f"{place} has no edges. Check the path.")
        chosen = names if family.symmetric is True else family.symmetric or ()
        return [Relation(at, n, name, *types, name in chosen) for n, name in enumerate(names)]

    def _check_names(self) -> None:
        if not self._relations:
            raise InputError("`data` has no edges. Give it some.")
        within = [one.name for one in self._relations if one.row_type == one.column_type]
        chosen = self._config.symmetric
        if not isinstance(chosen, bool) and (unknown := sorted(set(chosen) - set(within))):
            raise ConfigError(f"`symmetric` names {unknown[0]!r}; {suggest(unknown[0], within)}")
        names = Counter((one.row_type, one.name, one.column_type) for one in self._relations)
        if twice := [name for (_, name, _), count in names.items() if count > 1]:
            raise ConfigError(
                f"Two families have the relation {twice[0]!r} between the same types. Give each a "
                "`name`, or join them with a glob."
            )

    def run(self, key: str) -> dict[str, Any]:
        config = self._config
        run = self._run
        relations = self._relations
        saved: list[Shard] = [run.shards.put_table(pa.table({"id": ids})) for ids in self._ids]
        nodes = [
            StoredNodeType(name=name, count=len(ids), ids=file)
            for name, ids, file in zip(self._types, self._ids, saved, strict=True)
        ]
        with run.scratch() as folder:
            scratch = Shards(folder)
            with run.progress.stage("read"):
                sorter = _Sorter(run.shards, scratch, nodes, relations)
                spills = [one for own in self._each(sorter, self._ranges) for one in own]
            tasks = [
                Task([key, low], (low, relations[low:high], spans), high - low)
                for low, high, spans in runs_of_bins(spills, config.chunk_edges, 0, len(relations))
            ]
            work = functools.partial(
                _prepare,
                scratch,
                nodes,
                config.ratios or (1, 0, 0),
                config.seed,
                bool(config.ratios) and _all_given(self._families),
            )
            done = run.map("prepare", work, tasks, version=1, unit="relations", runner="tasks")
        sizes = (own for result in done for own in result["sizes"])
        names = [family.name for family in self._families]
        content = RelationsContent(
            nodes=nodes,
            families=names,
            relations=[list(dataclasses.astuple(one)) for one in relations],
            shards=[result["file"] for result in done],
        )
        counts = sum((Counter(result["counts"]) for result in done), Counter[str]())
        if counts["val"] or counts["test"]:
            self._warn_of_transposes(content)
        return {
            "content": content,
            "counts": counts,
            "edges": [
                {"family": names[one.family], "relation": one.name, **own}
                for one, own in zip(relations, sizes, strict=True)
            ],
            "detected": {t.columns.first.uri: t.detected for _, t in self._tables if t.columns},
        }

    def _warn_of_transposes(self, content: RelationsContent) -> None:
        leaks = list(transposed_leaks(EdgeArrays(self._run.shards, content)))
        if not leaks:
            return
        relation, other, _ = max(leaks, key=lambda leak: leak[2])
        self._run.warn(
            f"{sum(count for _, _, count in leaks):,} held-out edges are in train too, turned "
            f"round in another relation: {self._relations[other].name!r} mirrors "
            f"{self._relations[relation].name!r}, for one; leave out one of each such pair, and "
            "set `reverse` for backward batches"
        )
