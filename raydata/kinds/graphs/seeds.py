"""What the splits are made of: the nodes of one type, or the edges of one."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.shards import Shards
from raydata.formats.columns import hash_values
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import (
    Chunks,
    Graph,
    NodesOrEdges,
    Rows,
    StoredNodes,
    StoredSeeds,
    put_rows,
)
from raydata.kinds.graphs.inputs import GraphInput
from raydata.kinds.graphs.memory import EarlierSeeds, seed_keys
from raydata.records.edge_feeds import Feed, splits_named
from raydata.records.edges import nodes_of
from raydata.records.numbering import read_ids
from raydata.records.splits import NO_SPLIT, TEST, TRAIN, VAL, SplitKeys, Splits

_EdgeName = tuple[str, str, str]


@dataclass(frozen=True)
class SeedChoice:
    #: `nodes` or `edges`, and the place of the seeds' type among those.
    of: str
    type: int
    splits: Splits
    #: Whether links are predicted, so that a seed needs no label.
    of_links: bool = False

    @property
    def key(self) -> dict[str, object]:
        return {
            "of": self.of,
            "type": self.type,
            "val_ratio": self.splits.val,
            "test_ratio": self.splits.test,
            "seed": self.splits.seed,
            "of_links": self.of_links,
        }


def _has(feeds: list[Feed], role: str) -> bool:
    return any(role in feed.roles for feed in feeds)


def _seed_feeds(graph: GraphInput, choice: SeedChoice) -> list[Feed]:
    if choice.of == "nodes":
        return graph.nodes[choice.type].feeds
    edges = graph.edges[choice.type]
    return edges.pairs or edges.feeds


def _as_option(graph: GraphInput, name: _EdgeName) -> str:
    return f"`seed_type: [{', '.join(name)}]`" if graph.typed else "`seed_type: edges`"


def choose_seeds(config: GraphConfig, graph: GraphInput) -> SeedChoice:
    options = graph.defaults | config.given()
    splits = replace(
        config.splits, val=options.get("val_ratio", 0), test=options.get("test_ratio", 0)
    )
    wanted = options.get("seed_type") or _implied_edges(config, graph)
    names = [nodes.name for nodes in graph.nodes]
    edge_names = [edges.name for edges in graph.edges]
    if wanted == "edges" and wanted not in names and len(edge_names) == 1:
        wanted = edge_names[0]
    if config.num_negatives and not isinstance(wanted, tuple):
        raise ConfigError(
            f"`num_negatives` needs edges as seeds. Set {_as_option(graph, edge_names[0])}, "
            "or another edge type."
        )
    if not isinstance(wanted, tuple):
        choice = SeedChoice("nodes", _node_type(config, graph, wanted), splits)
    elif wanted in edge_names:
        choice = SeedChoice("edges", edge_names.index(wanted), splits, bool(config.num_negatives))
    else:
        choices = [str(list(name)) for name in edge_names]
        raise ConfigError(f"`seed_type` is no edge type; {suggest(list(wanted), choices)}")
    is_listed = choice.of == "nodes" and graph.nodes[choice.type].splits
    if splits.test and (is_listed or _has(_seed_feeds(graph, choice), "split")):
        raise ConfigError(
            f"The {choice.of} have splits already. Remove `test_ratio`, or set "
            "`split_by_name: false` or `drop_columns` to pass over the names that give them."
        )
    return choice


def _implied_edges(config: GraphConfig, graph: GraphInput) -> _EdgeName | str | None:
    """The edge type that has labelled pairs, or else splits, unless the nodes ask to be seeds."""
    implied = [edges.name for edges in graph.edges if edges.pairs]
    of_nodes = any(
        nodes.splits or _has(nodes.feeds, "split") or _has(nodes.feeds, "y")
        for nodes in graph.nodes
    )
    if not implied and (config.num_negatives or not of_nodes):
        implied = [edges.name for edges in graph.edges if _has(edges.feeds, "split")]
    # PyG's `ToUndirected` copies the attributes of an edge type to its reverse.
    reverses = {(target, f"rev_{relation}", source) for source, relation, target in implied}
    implied = [name for name in implied if name not in reverses]
    if len(implied) > 1:
        raise ConfigError(
            f"{implied[0][1]!r} and {implied[1][1]!r} both have splits or labelled pairs. Choose "
            f"the seeds, as in {_as_option(graph, implied[0])}."
        )
    if implied:
        return implied[0]
    return "edges" if config.num_negatives else None


def _node_type(config: GraphConfig, graph: GraphInput, wanted: str | None) -> int:
    for edges in graph.edges:
        feed = next((feed for feed in edges.feeds if "split" in feed.roles), None)
        if feed:
            raise ConfigError(
                f"The edges have splits, as in {feed.name}, and with nodes as seeds the held-out "
                f"ones would be trained on. Set {_as_option(graph, edges.name)}; or for one graph "
                "of all edges, pass over the splits with `split_by_name: false` or `drop_columns`."
            )
    if config.mirror_relations is not None:
        raise ConfigError(
            "`mirror_relations` is for edges as seeds. Remove it, or set `seed_type`."
        )
    names = [nodes.name for nodes in graph.nodes]
    with_splits = [
        nodes.name for nodes in graph.nodes if nodes.splits or _has(nodes.feeds, "split")
    ]
    if wanted is None and len(with_splits) > 1:
        raise ConfigError(f"{' and '.join(with_splits)} have splits. Choose one with `seed_type`.")
    labelled = [nodes.name for nodes in graph.nodes if _has(nodes.feeds, "y")]
    targets = {edges.name[2] for edges in graph.edges}
    targets |= {edges.name[0] for edges in graph.edges if edges.add_reverse}
    pointed_at = [name for name in names if name in targets]
    wanted = wanted or next(iter(with_splits + labelled + pointed_at + names), None)
    if wanted not in names:
        raise ConfigError(f"`seed_type`: {wanted!r} is no node type; {suggest(wanted, names)}")
    return names.index(wanted)


def require_neighbours(config: GraphConfig, graph: Graph) -> None:
    """Neighbours are drawn along the edges into a node, so seeds without any would come alone."""
    fanouts = config.num_neighbors
    hops = fanouts.values() if isinstance(fanouts, dict) else [fanouts]
    if graph.seeds_are_edges or not any(map(any, hops)):
        return
    name = graph.seed_type["name"]
    is_seed = np.zeros(graph.seed_type["count"], bool)
    for split in SPLITS:
        is_seed[graph.split(split)] = True
    for edges in graph.edges:
        blocks = graph.rows(edges, "ends").blocks() if edges["name"][2] == name else ()
        if any(is_seed[ends[:, 1]].any() for ends in blocks):
            return
    remedy = "Set `add_reverse: true` on the edges that start at them"
    if config.data is not None:
        remedy = "Apply PyG's ToUndirected, which does what `add_reverse` does for files"
    raise InputError(
        f"No edge points at any of the {int(is_seed.sum()):,} {nodes_of(name)} that are seeds, so "
        f"no batch would have a neighbour. {remedy}."
    )


def given_splits(config: GraphConfig, graph: GraphInput, run: Scan) -> set[str]:
    """The splits that the input has, whatever the ratios."""
    choice = choose_seeds(config, graph)
    splits = set(graph.nodes[choice.type].splits if choice.of == "nodes" else ())
    return splits.union(*(splits_named(feed, run) for feed in _seed_feeds(graph, choice)))


@dataclass(frozen=True, kw_only=True)
class SeedPool:
    """The nodes or edges to split, and what is known of their splits."""

    choice: SeedChoice
    owner: NodesOrEdges
    nodes: list[StoredNodes]
    earlier: EarlierSeeds
    #: The numbers of the nodes in each split, if the config lists them.
    listed: dict[str, np.ndarray]
    #: The numbers of the nodes that are no longer in the input.
    gone: np.ndarray

    def remembered(self, shards: Shards) -> np.ndarray:
        """The code that each has had, if the ratios can give that, and else NO_SPLIT."""
        splits = self.choice.splits
        known = self.earlier.known(self.owner, splits)
        if not len(known.keys):
            return np.full(self.owner.get("given", self.owner["count"]), NO_SPLIT, np.int8)
        codes = known.get(seed_keys(shards, self.nodes, self.owner))
        is_possible = np.isin(codes, [TRAIN, *map(SPLITS.index, splits.held_out)])
        return np.where(is_possible, codes, NO_SPLIT).astype(np.int8)

    def kept(self, shards: Shards, hashed: np.ndarray) -> np.ndarray:
        """The codes from a hash, but for those that the store remembers."""
        codes = self.remembered(shards)
        return np.where(codes == NO_SPLIT, hashed, codes)


def split_seeds(pool: SeedPool, run: Ingestion) -> StoredSeeds:
    """Where splits are given without `val`, `val_ratio` takes that from `train`."""
    choice = pool.choice
    owner = pool.owner
    listed = pool.listed
    splits = choice.splits
    if not listed and "split" in owner:
        listed = _by_code(Rows(run.shards, owner["split"]).read())
    if splits.val and len(listed.get("val", ())):
        raise ConfigError(f"The {choice.of} have a val split already. Remove `val_ratio`.")
    if choice.of == "edges":
        ((seeds, repeats),) = run.each(functools.partial(_split_edges, run.shards), [pool])
        if repeats:
            run.warn(f"{repeats:,} edges are in a later split too, and are seeds only there")
    else:
        seeds = _put(run.shards, _split_nodes(run.shards, pool, listed))
    if choice.of == "edges" and "time" in owner:  # another seed would be no remedy
        splits = replace(splits, keys=SplitKeys(seed=None))
    splits.require_filled(seeds, choice.of, also=(), remembers=pool.earlier.graph is not None)
    if not seeds:
        raise InputError(f"None of the {choice.of} is in any split. Check the splits and labels.")
    return {"of": choice.of, "type": choice.type, "splits": seeds}


def _put(shards: Shards, splits: dict[str, np.ndarray]) -> dict[str, Chunks]:
    return {name: put_rows(shards, [numbers]) for name, numbers in splits.items() if len(numbers)}


def _by_code(codes: np.ndarray) -> dict[str, np.ndarray]:
    return {split: np.flatnonzero(codes == code) for code, split in enumerate(SPLITS)}


def _unlabelled(shards: Shards, owner: NodesOrEdges) -> np.ndarray:
    """The numbers of those whose label is missing. They have nothing to learn or to test."""
    if "y" not in owner or np.prod(owner["y"][0]["shape"][1:]) != 1:
        return np.zeros(0, np.int64)
    labels = Rows(shards, owner["y"]).read().reshape(-1)[: owner.get("given")]
    if labels.dtype.kind == "f":
        return np.flatnonzero(np.isnan(labels))
    are_classes = "classes" in owner or "ends" not in owner
    return np.flatnonzero((labels < 0) & are_classes)


def _split_nodes(
    shards: Shards, pool: SeedPool, listed: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    splits = pool.choice.splits
    if listed and not splits.val:
        return listed
    nodes = pool.owner
    ids = read_ids(shards, nodes["ids"] or nodes["count"])
    codes = pool.kept(shards, splits.by_hash(hash_values(ids.entries)))
    codes[_unlabelled(shards, nodes)] = NO_SPLIT
    codes[pool.gone] = NO_SPLIT
    if not listed:
        return _by_code(codes)
    train = listed.get("train", np.zeros(0, np.int64))
    moved = codes[train] == VAL
    return {"train": train[~moved], "val": train[moved], "test": listed.get("test", train[:0])}


class _EdgeSplits(NamedTuple):
    seeds: dict[str, Chunks]
    #: How many edges are no seeds, because a later split was given the same.
    repeats: int


def _split_edges(shards: Shards, pool: SeedPool) -> _EdgeSplits:
    choice = pool.choice
    edges = pool.owner

    def read(key: str) -> np.ndarray:
        return Rows(shards, edges[key]).read()[: edges["given"]]

    pairs = read("ends")
    if edges["name"][0] == edges["name"][2]:  # an edge and its mirror stay together
        pairs.sort(axis=1)
    times = read("time") if "time" in edges else None
    repeats = 0
    if "split" in edges:
        codes = read("split")
        # Each direction may have a label of its own, unless `add_reverse` says that both have one.
        has_labels = "y" in edges and not choice.of_links
        is_directed = has_labels and edges["count"] == edges["given"]
        columns = [*(read("ends") if is_directed else pairs).T]
        columns += [] if times is None else [times]
        columns += [*read("y").reshape(len(codes), -1).T] if has_labels else []
        is_repeat = (_latest_split(codes, columns) != codes) & (codes != NO_SPLIT)
        codes[is_repeat] = NO_SPLIT
        repeats = int(is_repeat.sum())
    else:
        codes = np.full(len(pairs), TRAIN, np.int8)
        if not choice.of_links:
            codes[_unlabelled(shards, edges)] = NO_SPLIT
    if times is None:
        codes = np.where(codes == TRAIN, pool.kept(shards, choice.splits.by_hash(*pairs.T)), codes)
        return _EdgeSplits(_put(shards, _by_code(codes)), repeats)
    order = np.argsort(times, kind="stable")
    free = order[codes[order] == TRAIN]
    first_times = []
    for split, places in choice.splits.by_order(times[free]).items():
        codes[free[places]] = SPLITS.index(split)
        first_times += [*times[free[places[:1]]]]
    # A cut between edges of one time parts none from its mirror or its repeat.
    tied = free[np.isin(times[free], first_times)]
    codes[tied] = _latest_split(codes[tied], [*pairs[tied].T, times[tied]])
    codes[free] = _never_later(codes[free], pool.remembered(shards)[free], times[free])
    if "has_negatives" in edges:  # labelled pairs keep their order, which `input_id` goes by
        return _EdgeSplits(_put(shards, _by_code(codes)), repeats)
    by_time = {split: order[places] for split, places in _by_code(codes[order]).items()}
    return _EdgeSplits(_put(shards, by_time), repeats)


def _never_later(codes: np.ndarray, remembered: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For edges in order of time. None goes to a later split than it had, or than a newer one has.

    So the cuts move on as a log grows, and never back.
    """
    codes = np.where(remembered == NO_SPLIT, codes, np.minimum(codes, remembered))
    earliest_from = np.minimum.accumulate(np.append(codes, TEST)[::-1])[::-1]
    return np.asarray(np.minimum(codes, earliest_from[np.searchsorted(times, times, "right")]))


def _latest_split(codes: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """For each row, the highest code among the rows that equal it in all of the columns."""
    bits = (
        column.astype(np.float64).view(np.int64) if column.dtype.kind == "f" else column
        for column in columns
    )
    hashes = mix(*bits)
    latest = codes.copy()
    for code in (VAL, TEST):
        latest[np.isin(hashes, hashes[codes == code])] = code
    return latest
