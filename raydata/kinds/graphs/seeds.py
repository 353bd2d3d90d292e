"""What the splits are made of: the nodes of one type, or the edges of one."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion, Scan
from raydata.core.store.shards import Shards
from raydata.formats.columns import hash_values
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import Chunks, NodesOrEdges, Rows, StoredSeeds, put_rows
from raydata.kinds.graphs.inputs import GraphInput, NodeInput
from raydata.records.edges import read_ids
from raydata.records.splits import NO_SPLIT, VAL, SplitKeys, Splits


@dataclass(frozen=True)
class SeedChoice:
    #: `nodes` or `edges`, and the place of the seeds' type among those.
    of: str
    type: int
    splits: Splits

    @property
    def key(self) -> dict[str, object]:
        return {
            "of": self.of,
            "type": self.type,
            "val_ratio": self.splits.val,
            "test_ratio": self.splits.test,
            "seed": self.splits.seed,
        }


def _has(nodes: NodeInput, role: str) -> bool:
    return any(role in feed.roles for feed in nodes.feeds)


def choose_seeds(config: GraphConfig, graph: GraphInput) -> SeedChoice:
    options = graph.defaults | config.given()
    wanted = options.get("seed_type")
    splits = replace(
        config.splits, val=options.get("val_ratio", 0), test=options.get("test_ratio", 0)
    )
    names = [nodes.name for nodes in graph.nodes]
    edge_names = [edges.name for edges in graph.edges]
    if config.num_negatives and wanted is None:
        wanted = "edges"
    if wanted == "edges" and wanted not in names and len(edge_names) == 1:
        wanted = edge_names[0]
    if config.num_negatives and not isinstance(wanted, tuple):
        raise ConfigError(
            f"`num_negatives` needs edges as seeds. Set `seed_type: [{', '.join(edge_names[0])}]`, "
            "or another edge type."
        )
    if isinstance(wanted, tuple):
        if wanted not in edge_names:
            choices = [str(list(name)) for name in edge_names]
            raise ConfigError(f"`seed_type` is no edge type; {suggest(list(wanted), choices)}")
        return SeedChoice("edges", edge_names.index(wanted), splits)
    if config.mirror_relations is not None:
        raise ConfigError(
            "`mirror_relations` is for edges as seeds. Remove it, or set `seed_type`."
        )
    with_splits = [nodes.name for nodes in graph.nodes if nodes.splits or _has(nodes, "split")]
    if wanted is None and len(with_splits) > 1:
        raise ConfigError(f"{' and '.join(with_splits)} have splits. Choose one with `seed_type`.")
    labelled = [nodes.name for nodes in graph.nodes if _has(nodes, "y")]
    wanted = wanted or next(iter(with_splits + labelled + names), None)
    if wanted not in names:
        raise ConfigError(f"`seed_type`: {wanted!r} is no node type; {suggest(wanted, names)}")
    if wanted in with_splits and splits.test:
        raise ConfigError("The nodes have splits already. Remove `test_ratio`.")
    return SeedChoice("nodes", names.index(wanted), splits)


def given_splits(config: GraphConfig, graph: GraphInput, run: Scan) -> set[str]:
    """The splits that the input has, whatever the ratios."""
    choice = choose_seeds(config, graph)
    if choice.of == "edges":
        return set()
    nodes = graph.nodes[choice.type]
    splits = set(nodes.splits)
    for feed in nodes.feeds:
        if "split" in feed.roles:
            for segment in feed.segments(run):
                for block in segment.read():
                    codes = np.unique(block.columns["split"])
                    splits.update(SPLITS[code] for code in codes[codes >= 0])
    return splits


def split_seeds(
    choice: SeedChoice, owner: NodesOrEdges, listed: dict[str, np.ndarray], run: Ingestion
) -> StoredSeeds:
    """`listed` has the numbers of the nodes in each split, if the config lists them."""
    if choice.of == "edges":
        (seeds,) = run.each(functools.partial(_split_edges, run.shards, choice.splits), [owner])
    else:
        seeds = _put(run.shards, _split_nodes(run.shards, choice.splits, owner, listed))
    splits = choice.splits
    if choice.of == "edges" and "time" in owner:  # another seed would be no remedy
        splits = replace(splits, keys=SplitKeys(seed=None))
    splits.require_filled(seeds, choice.of, also=())
    if not seeds:
        raise InputError(f"None of the {choice.of} is in any split. Check the splits.")
    return {"of": choice.of, "type": choice.type, "splits": seeds}


def _put(shards: Shards, splits: dict[str, np.ndarray]) -> dict[str, Chunks]:
    return {name: put_rows(shards, [numbers]) for name, numbers in splits.items() if len(numbers)}


def _by_code(codes: np.ndarray) -> dict[str, np.ndarray]:
    return {split: np.flatnonzero(codes == code) for code, split in enumerate(SPLITS)}


def _split_nodes(
    shards: Shards, splits: Splits, nodes: NodesOrEdges, listed: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Where splits are given without `val`, `val_ratio` takes that from `train`."""
    if not listed and "split" in nodes:
        listed = _by_code(Rows(shards, nodes["split"]).read())
    if not listed:
        return _by_code(_hash_nodes(shards, splits, nodes))
    if not splits.val:
        return listed
    if len(listed.get("val", ())):
        raise ConfigError("The nodes have a val split already. Remove `val_ratio`.")
    train = listed.get("train", np.zeros(0, np.int64))
    moved = _hash_nodes(shards, splits, nodes)[train] == VAL
    return {"train": train[~moved], "val": train[moved], "test": listed.get("test", train[:0])}


def _hash_nodes(shards: Shards, splits: Splits, nodes: NodesOrEdges) -> np.ndarray:
    ids = read_ids(shards, nodes["ids"] or nodes["count"])
    codes = splits.by_hash(hash_values(ids.entries))
    if nodes.get("classes"):  # a node without a label has nothing to learn or to test
        codes[Rows(shards, nodes["y"]).read() < 0] = NO_SPLIT
    return codes


def _split_edges(shards: Shards, splits: Splits, edges: NodesOrEdges) -> dict[str, Chunks]:
    count = edges["given"]
    if "time" in edges:
        return _put(shards, splits.by_order(Rows(shards, edges["time"]).read()[:count]))
    ends = Rows(shards, edges["ends"]).read()[:count]
    if edges["name"][0] == edges["name"][2]:  # an edge and its mirror stay together
        ends.sort(axis=1)
    return _put(shards, _by_code(splits.by_hash(ends[:, 0], ends[:, 1])))
