"""What the splits are made of: the nodes of one type, or the edges of one."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.order.hashing import mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shards
from raydata.formats.columns import hash_values
from raydata.kinds.graphs.config import GraphConfig
from raydata.kinds.graphs.graph import Chunks, Rows, put_rows
from raydata.kinds.graphs.inputs import GraphInput, NodeInput
from raydata.records.splits import split_by_hash


@dataclass(frozen=True)
class SeedChoice:
    of: str
    type: int
    val_ratio: float
    test_ratio: float
    seed: int


def _has(nodes: NodeInput, role: str) -> bool:
    return any(role in feed.roles for feed in nodes.feeds)


def choose_seeds(config: GraphConfig, graph: GraphInput) -> SeedChoice:
    options = graph.defaults | config.given()
    wanted = options.get("seed_type")
    ratios = options.get("val_ratio", 0), options.get("test_ratio", 0)
    names = [nodes.name for nodes in graph.nodes]
    edge_names = [e.name for e in graph.edges]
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
        return SeedChoice("edges", edge_names.index(wanted), *ratios, config.seed)
    if config.mirror_relations is not None:
        raise ConfigError(
            "`mirror_relations` is for edges as seeds. Remove it, or set `seed_type`."
        )
    split = [nodes.name for nodes in graph.nodes if nodes.splits or _has(nodes, "split")]
    if wanted is None and len(split) > 1:
        raise ConfigError(f"{' and '.join(split)} have splits. Choose one with `seed_type`.")
    labelled = [nodes.name for nodes in graph.nodes if _has(nodes, "y")]
    wanted = wanted or next(iter(split + labelled + names), None)
    if wanted not in names:
        raise ConfigError(f"`seed_type`: {wanted!r} is no node type; {suggest(wanted, names)}")
    if wanted in split and ratios[1]:
        raise ConfigError("The nodes have splits already. Remove `test_ratio`.")
    return SeedChoice("nodes", names.index(wanted), *ratios, config.seed)


def given_splits(config: GraphConfig, graph: GraphInput, run: Ingestion) -> set[str]:
    """The splits that the input has, whatever the ratios."""
    choice = choose_seeds(config, graph)
    if choice.of == "edges":
        return set()
    nodes = graph.nodes[choice.type]
    found = set(nodes.splits)
    for feed in nodes.feeds:
        if "split" in feed.roles:
            for segment in feed.segments(run):
                for batch in segment.read():
                    codes = np.unique(batch.columns["split"])
                    found.update(SPLITS[code] for code in codes[codes >= 0])
    return found


def split_seeds(
    choice: SeedChoice, owner: dict[str, Any], given: dict[str, np.ndarray], run: Ingestion
) -> dict[str, Any]:
    if choice.of == "edges":
        (splits,) = run.each(functools.partial(_split_edges, run.shards, choice), [owner])
    else:
        splits = _put(run.shards, _split_nodes(run.shards, choice, owner, given))
    asked = {"val": choice.val_ratio, "test": choice.test_ratio}
    if empty := [split for split, ratio in asked.items() if ratio and split not in splits]:
        raise InputError(f"The {empty[0]} split is empty. Raise `{empty[0]}_ratio`.")
    if not splits:
        raise InputError(f"None of the {choice.of} is in any split. Check the splits.")
    return {"of": choice.of, "type": choice.type, "splits": splits}


def _put(shards: Shards, splits: dict[str, np.ndarray]) -> dict[str, Chunks]:
    return {name: put_rows(shards, [numbers]) for name, numbers in splits.items() if len(numbers)}


def _by_code(codes: np.ndarray) -> dict[str, np.ndarray]:
    return {split: np.flatnonzero(codes == code) for code, split in enumerate(SPLITS)}


def _split_nodes(
    shards: Shards, choice: SeedChoice, nodes: dict[str, Any], given: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Where splits are given without `val`, `val_ratio` takes that from `train`."""
    if not given and "split" in nodes:
        given = _by_code(Rows(shards, nodes["split"]).read())
    if not given:
        return _by_code(_hash_nodes(shards, choice, nodes))
    if not choice.val_ratio:
        return given
    if len(given.get("val", ())):
        raise ConfigError("The nodes have a val split already. Remove `val_ratio`.")
    train = given.get("train", np.zeros(0, np.int64))
    moved = _hash_nodes(shards, choice, nodes)[train] == SPLITS.index("val")
    return {"train": train[~moved], "val": train[moved], "test": given.get("test", train[:0])}


def _hash_nodes(shards: Shards, choice: SeedChoice, nodes: dict[str, Any]) -> np.ndarray:
    numbers = pa.array(np.arange(nodes["count"]))
    ids = shards.table(nodes["ids"])["id"].chunk(0) if nodes["ids"] else numbers
    hashes = mix(choice.seed, hash_values(ids))
    codes = split_by_hash(hashes, choice.val_ratio, choice.test_ratio)
    if nodes.get("classes"):  # a node without a label has nothing to learn or to test
        codes[Rows(shards, nodes["y"]).read() < 0] = -1
    return codes


def _split_edges(shards: Shards, choice: SeedChoice, edges: dict[str, Any]) -> dict[str, Chunks]:
    count = edges["given"]
    if "time" in edges:
        order = np.argsort(Rows(shards, edges["time"]).read()[:count], kind="stable")
        fractions = 1 - choice.val_ratio - choice.test_ratio, 1 - choice.test_ratio
        cuts = [int(round(fraction, 12) * count) for fraction in fractions]
        return _put(shards, dict(zip(SPLITS, np.split(order, cuts), strict=True)))
    ends = Rows(shards, edges["ends"]).read()[:count]
    if edges["name"][0] == edges["name"][2]:  # an edge and its mirror stay together
        ends.sort(axis=1)
    hashes = mix(choice.seed, ends[:, 0], ends[:, 1])
    return _put(shards, _by_code(split_by_hash(hashes, choice.val_ratio, choice.test_ratio)))
