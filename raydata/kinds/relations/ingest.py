"""Ingest of the `relations` kind: find the ids, sort edges by relation, and prepare each."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.arrays import pack, sort_into_bins
from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.presence import put_gone
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.shuffle import Spill, SpillSpan, gather_arrays, runs_of_bins, spill
from raydata.formats.columns import TEXT, narrow_ids, sort_ids
from raydata.kinds.relations import inputs, kernels, memory, prepare
from raydata.kinds.relations.config import RelationsConfig
from raydata.kinds.relations.inputs import FamilyInput
from raydata.kinds.relations.layout import (
    EdgeArrays,
    Packer,
    Relation,
    RelationsContent,
    StoredNodeType,
    presence_of,
)
from raydata.records.edge_feeds import FeedBlock, FeedSegment
from raydata.records.edges import EdgeList, EdgeTables
from raydata.records.numbering import LastingNumbers, ingest_keys, put_ids, read_ids
from raydata.records.splits import NO_SPLIT, TRAIN, Splits
from raydata.records.vocabulary import Vocabulary, join_ids

_TWO_TYPES = "`families: {path: ..., row_type: user, column_type: item}`"


class _Ingested(TypedDict):
    """The receipt of a whole ingest."""

    content: RelationsContent
    #: The edges of each split, and the report's other counts.
    counts: dict[str, int]
    #: For the report: each relation with the sizes of its splits, and how each table was read.
    edges: list[dict[str, str | int]]
    detected: dict[str, dict[str, Any]]


def build(config: RelationsConfig, run: Ingestion) -> Built[RelationsContent]:
    families, node_counts = inputs.describe(config, run)
    _check_ratios(config, families, run)
    previous = run.previous(config.kind)
    family_keys = [family.key for family in families]
    options = [config.stage_key("relations"), config.keep_ids]
    keys = ingest_keys([family_keys, node_counts, options], previous)
    node_types = _node_types(config, families, node_counts)
    numbers = None
    if previous and config.keep_ids:
        before: RelationsContent = previous["content"]
        remembered = previous.get("memory")
        numbers = remembered["numbers"] if remembered else memory.numbers_of(before)
        node_types = memory.kept_node_types(config, node_types, before)
        families = memory.in_earlier_order(families, before)
    shards = Shards(run.uri)  # only to read, so the folder is not yet claimed
    renumbering = LastingNumbers(shards, numbers)
    kept = memory.kept_splits(config, families, previous, shards)

    def ingest() -> _Ingested:
        survey = _RelationSurvey(config, families, node_types, node_counts, renumbering, run)
        return _write(config, survey, kept, keys["receipt"], run)

    ingested: _Ingested = run.remember("relations", keys["receipt"], ingest, version=6)
    content = ingested["content"]
    counts = Counter(ingested["counts"])
    splits = {split: counts.pop(split, 0) for split in SPLITS}
    config.splits.require_filled([split for split in SPLITS if splits[split]], "edges")
    _warn_of_overlaps(counts, kept, run)
    sizes = {
        "nodes": sum(nodes["count"] for nodes in content["nodes"]),
        "relations": len(content["relations"]),
    }
    return Built(
        content=content,
        content_id=digest(content, config.seed),
        splits=splits,
        rows=sum(splits.values()),
        sources=[file for family in families for file in family.files],
        counts={**sizes, **{name: count for name, count in counts.items() if count}},
        details={"relations": ingested["edges"], "detected": ingested["detected"]},
        memory=memory.RelationsMemory(keys=keys, numbers=memory.numbers_of(content), splits=kept),
        changes=memory.count_changes(shards, previous["content"], content) if previous else None,
    )


def _all_given(families: list[FamilyInput]) -> bool:
    return bool(families) and all(family.given_splits for family in families)


def _check_ratios(config: RelationsConfig, families: list[FamilyInput], run: Ingestion) -> None:
    if not (config.ratios and _all_given(families)):
        return
    if config.splits.test or any(family.has_val(run) for family in families):
        raise ConfigError(
            "The splits are given, and only a missing `val` can be taken from `train`. Remove "
            "`ratios`, or pass over the names that give them with `split_by_name: false` or "
            "`drop_columns`."
        )


def _node_types(
    config: RelationsConfig, families: list[FamilyInput], node_counts: dict[str, int]
) -> list[str]:
    """In the order that batches number them."""
    linked = [name for family in families for name in (family.row_type, family.column_type)]
    node_types = list(dict.fromkeys([*config.node_types, *node_counts, *linked]))
    unknown = [name for name in node_types if name not in config.node_types]
    if config.node_types and unknown:
        raise ConfigError(
            f"{unknown[0]!r} is not in `node_types`; {suggest(unknown[0], config.node_types)}"
        )
    return node_types


def _warn_of_overlaps(counts: Counter[str], kept: memory.KeptSplits, run: Ingestion) -> None:
    """Only splits that were given, or that a release made, have any."""
    if counts["edges_in_two_splits"]:
        run.warn(
            f"{counts['edges_in_two_splits']:,} edges are in a later split too, and were kept "
            "only there"
        )
    mirrors = counts["val_mirrors_in_train"] + counts["test_mirrors_in_train"]
    if kept.get("edges"):
        run.warn(
            "an earlier release put edges between the same two nodes in different splits, so some "
            "held-out edges may be given away; they stay there until an ingest with `--fresh`"
        )
    elif mirrors:
        run.warn(
            f"the given splits have the mirrors of {mirrors:,} held-out edges in train; if a "
            "relation is `symmetric`, say so, and its mirrors are taken out of train"
        )


class _SortJob(NamedTuple):
    family: int
    segment: FeedSegment
    split: int
    #: The one relation of a segment that has no column for it.
    relation: str | None


class _RelationSurvey:
    """Numbers nodes and relations, and finds bad input before anything is written."""

    def __init__(
        self,
        config: RelationsConfig,
        families: list[FamilyInput],
        node_types: list[str],
        node_counts: dict[str, int],
        renumbering: LastingNumbers,
        run: Ingestion,
    ) -> None:
        self.families = families
        self._renumbering = renumbering
        self.tables = EdgeTables(
            run,
            fold_case=config.fold_case,
            two_types=_TWO_TYPES,
            typed=config.triples is None,
            has_negatives=False,
            predicts_links=True,
        )
        lists = [
            EdgeList(edges.feed, family.row_type, family.column_type)
            for family in families
            for edges in family.edges
        ]
        declared = {name: Vocabulary(count) for name, count in node_counts.items()}
        self.tables.scan_edges(lists, declared)
        #: By node type, in the order of the types' numbers.
        self.ids: dict[str, Vocabulary] = {}
        #: For each type that has any, the numbers of the nodes that only earlier versions had.
        self.gone: dict[str, np.ndarray] = {}
        for name in node_types:
            today = self.tables.ids_today(name)
            ids = self.ids[name] = renumbering.nodes(name, today)
            if len(ids) > len(today):
                present = ids.numbers(today.entries) if len(today) else np.zeros(0, int)
                self.gone[name] = np.delete(np.arange(len(ids)), present)
        self.relations: list[Relation] = []
        for number, family in enumerate(families):
            self.relations += self._number_relations(number, family)
        self._check_relations(config)

    def _number_relations(self, number: int, family: FamilyInput) -> list[Relation]:
        seen = []
        for feed, _, relation in family.edges:
            if "relation" in feed.roles:
                seen.append(self.tables.summaries[feed].values.get("relation", pa.array([], TEXT)))
            elif self.tables.segments[feed]:
                seen.append(pa.array([relation], TEXT))
        distinct = Vocabulary.fit(seen).entries
        self.tables.warn_of_lookalikes(distinct, f"the relations of {family.name!r}")
        in_order = Vocabulary(sort_ids(distinct.cast(TEXT)))
        names = self._renumbering.names(str(number), in_order).entries.to_pylist()
        is_emptied = bool(family.edges) and not len(distinct)
        if is_emptied or not (
            names and len(self.ids[family.row_type]) and len(self.ids[family.column_type])
        ):
            place = family.files[0].uri if family.files else family.name
            raise InputError(f"{place} has no edges. Check the path.")
        node_types = list(self.ids)
        symmetric = set(names if family.symmetric is True else family.symmetric or ())
        return [
            Relation(
                family=number,
                index=index,
                name=name,
                row_type=node_types.index(family.row_type),
                column_type=node_types.index(family.column_type),
                symmetric=name in symmetric,
            )
            for index, name in enumerate(names)
        ]

    def _check_relations(self, config: RelationsConfig) -> None:
        relations = self.relations
        if not relations:
            raise InputError("`data` has no edges. Give it some.")
        within_type = [
            relation.name for relation in relations if relation.row_type == relation.column_type
        ]
        named = () if isinstance(config.symmetric, bool) else config.symmetric
        if unknown := sorted(set(named) - set(within_type)):
            raise ConfigError(
                f"`symmetric` names {unknown[0]!r}; {suggest(unknown[0], within_type)}"
            )
        edge_types = Counter(
            (relation.row_type, relation.name, relation.column_type) for relation in relations
        )
        if twice := [name for (_, name, _), count in edge_types.items() if count > 1]:
            raise ConfigError(
                f"Two families have the relation {twice[0]!r} between the same types. Give each a "
                "`name`, or join them with a glob. If you renamed a family, give it its earlier "
                "`name` again, or ingest with `--fresh`."
            )

    def sort_jobs(self) -> list[_SortJob]:
        return [
            _SortJob(number, segment, split, None if "relation" in feed.roles else relation)
            for number, family in enumerate(self.families)
            for feed, split, relation in family.edges
            for segment in self.tables.segments[feed]
        ]


@dataclass(frozen=True, kw_only=True)
class _EdgeSorter:
    """Numbers a segment's edges, and spills them with a bin for each relation of the store."""

    shards: Shards
    scratch: Shards
    nodes: list[StoredNodeType]
    relations: list[Relation]

    def __call__(self, job: _SortJob) -> list[Spill]:
        blocks = list(job.segment.read())
        if not blocks:
            return []
        members = [relation for relation in self.relations if relation.family == job.family]
        first_bin = self.relations.index(members[0])
        names = [relation.name for relation in members]

        def numbers(role: str, known: Vocabulary) -> np.ndarray:
            return known.numbers(join_ids(block.ids(role) for block in blocks))

        rows = read_ids(self.shards, self.nodes[members[0].row_type]["ids"])
        columns = read_ids(self.shards, self.nodes[members[0].column_type]["ids"])
        keys = pack(numbers("source", rows), numbers("target", columns))
        if job.relation is None:
            bins = first_bin + numbers("relation", Vocabulary(narrow_ids(pa.array(names, TEXT))))
        else:
            bins = np.full(len(keys), first_bin + names.index(job.relation))
        order, offsets = sort_into_bins(bins, len(self.relations))
        codes = np.full(len(keys), job.split, np.int8)
        if "split" in blocks[0].columns:
            codes = np.concatenate(list(map(_split_codes, blocks)))[order]
        edges = {"keys": keys[order], "codes": codes, "bins": bins[order].astype(np.int32)}
        return [spill(self.scratch, pa.table(edges), offsets)]


def _split_codes(block: FeedBlock) -> np.ndarray:
    codes = block.columns["split"]
    if (codes == NO_SPLIT).any():
        raise InputError(
            f"{block.place('split', None)}: the split is missing. Fill it in, or remove the row."
        )
    return codes


class _PrepareJob(NamedTuple):
    """Consecutive relations, the number of the first, and where their edges were spilled."""

    first_relation: int
    relations: list[Relation]
    spans: list[SpillSpan]


class _Prepared(TypedDict):
    file: Shard
    counts: dict[str, int]
    #: For each relation, the size of each split.
    sizes: list[dict[str, int]]


@dataclass(frozen=True, kw_only=True)
class _RelationWriter:
    """Splits the edges of some relations, and lays them out in one shard."""

    scratch: Shards
    nodes: list[StoredNodeType]
    splits: Splits
    kept: memory.KeptSplits
    #: Whether `val` is taken from a `train` that was given.
    divide_train: bool

    def __call__(self, shards: Shards, job: _PrepareJob) -> _Prepared:
        edges = gather_arrays(self.scratch, job.spans)
        order, bounds = sort_into_bins(edges["bins"] - job.first_relation, len(job.relations))
        placer = memory.EdgePlacer(shards, self.nodes, self.splits, self.kept)
        packer = Packer(presence_of(shards, self.nodes))
        counts = Counter[str]()
        sizes = []
        for relation, places in zip(job.relations, np.split(order, bounds[1:-1]), strict=True):
            keys = edges["keys"][places]
            codes = edges["codes"][places]
            if self.divide_train:
                codes[codes == TRAIN] = NO_SPLIT
            by_split, repeats = prepare.split_edges(relation, keys, codes, placer)
            lanes = packer.add(relation, by_split)
            unpaired = lanes[..., kernels.TOTAL] - lanes[..., kernels.PAIRED]
            forward, backward = unpaired.sum(axis=0).tolist()
            sizes.append(dict(zip(SPLITS, map(len, by_split), strict=True)))
            counts.update(sizes[-1] | prepare.overlaps(relation, by_split))
            counts["merged_duplicates"] += len(places) - sum(map(len, by_split)) - repeats
            counts["edges_in_two_splits"] += repeats
            counts["positives_without_negatives"] += forward
            counts["backward_positives_without_negatives"] += backward
            counts["relations_without_training_edges"] += not len(by_split[TRAIN])
        return _Prepared(file=shards.put_arrays(**packer.arrays()), counts=counts, sizes=sizes)


def _write(
    config: RelationsConfig,
    survey: _RelationSurvey,
    kept: memory.KeptSplits,
    key: str,
    run: Ingestion,
) -> _Ingested:
    nodes = [
        StoredNodeType(name=name, count=len(ids), ids=put_ids(run.shards, ids))
        for name, ids in survey.ids.items()
    ]
    for of_type in nodes:
        if of_type["name"] in survey.gone:
            of_type["gone"] = put_gone(run.shards, survey.gone[of_type["name"]])
    prepared = _sort_and_prepare(config, survey, nodes, kept, key, run)
    families = [family.name for family in survey.families]
    content = RelationsContent(
        nodes=nodes,
        families=families,
        relations=[list(dataclasses.astuple(relation)) for relation in survey.relations],
        shards=[result["file"] for result in prepared],
    )
    counts = sum((Counter(result["counts"]) for result in prepared), Counter[str]())
    if any(edges.is_placed for family in survey.families for edges in family.edges):
        _check_transposes(EdgeArrays(run.shards, content), survey.families, run)
    sizes = [of_relation for result in prepared for of_relation in result["sizes"]]
    return _Ingested(
        content=content,
        counts={**counts, **survey.tables.counts},
        edges=[
            {"family": families[relation.family], "relation": relation.name, **of_relation}
            for relation, of_relation in zip(survey.relations, sizes, strict=True)
        ],
        detected={
            feed.name: feed.table.describe() for feed in survey.tables.segments if feed.table
        },
    )


def _sort_and_prepare(
    config: RelationsConfig,
    survey: _RelationSurvey,
    nodes: list[StoredNodeType],
    kept: memory.KeptSplits,
    key: str,
    run: Ingestion,
) -> list[_Prepared]:
    relations = survey.relations
    in_memory = config.data is not None
    with run.scratch() as folder:
        scratch = Shards(folder)
        sorter = _EdgeSorter(shards=run.shards, scratch=scratch, nodes=nodes, relations=relations)
        with run.progress.stage("read"):
            results = run.each(sorter, survey.sort_jobs(), here=in_memory)
            spills = [spilled for result in results for spilled in result]
        tasks = []
        for first, stop, spans in runs_of_bins(spills, config.chunk_edges, 0, len(relations)):
            job = _PrepareJob(first, relations[first:stop], spans)
            tasks.append(Task(key=[key, first], input=job, weight=stop - first))
        writer = _RelationWriter(
            scratch=scratch,
            nodes=nodes,
            splits=config.splits,
            kept=kept,
            divide_train=bool(config.ratios) and _all_given(survey.families),
        )
        return run.map("prepare", writer, tasks, version=4, unit="relations", runner="tasks")


def _check_transposes(edges: EdgeArrays, families: list[FamilyInput], run: Ingestion) -> None:
    leaks = list(prepare.transposed_leaks(edges))
    if not leaks:
        return
    for leak in leaks:
        pair = [families[edges.relations[number].family] for number in leak[:2]]
        unsplit, placed = sorted(pair, key=lambda family: family.given_splits)
        if placed.given_splits and not unsplit.given_splits:
            raise InputError(
                f"{unsplit.name!r} mirrors {placed.name!r}, but only that has its splits given, so "
                f"{leak.edges:,} held-out edges would be trained on. Leave out {unsplit.name!r}, "
                "and set `reverse` for backward batches."
            )
    worst = max(leaks, key=lambda leak: leak.edges)
    run.warn(
        f"{sum(leak.edges for leak in leaks):,} held-out edges are in train too, turned round in "
        f"another relation: {edges.relations[worst.transpose].name!r} mirrors "
        f"{edges.relations[worst.relation].name!r}, for one; given splits are kept as they are, so "
        "leave out one of each such pair, and set `reverse` for backward batches"
    )
