"""Views of a graph's store with other seeds: fewer, all in `train`, or those of a user's rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.negatives import by_degree
from raydata.formats.columns import ids_as_text
from raydata.kinds.graphs.graph import Graph, put_rows
from raydata.kinds.graphs.sample.links import choose_mirrors, find_links
from raydata.kinds.graphs.store import GraphStore
from raydata.records.splits import TRAIN
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.objective import with_only_train

_NOW = np.iinfo(np.int64).max


def with_only(data: GraphStore, split: str, flags: np.ndarray) -> GraphStore:
    """The store, with just the flagged seeds in this split."""
    graph = data.graph
    chunks = put_rows(data.shards, [graph.split(split)[flags]])
    kept = graph.seeds | {"splits": graph.seeds["splits"] | {split: chunks}}
    return data.with_split(split, int(flags.sum()), graph=graph.json | {"seeds": kept})


def with_all_seeds(data: GraphStore) -> GraphStore:
    """Where the seeds are edges, all of them then pass messages, and none is a negative."""
    graph = data.graph
    seeds = np.sort(np.concatenate([graph.split(split) for split in data.splits]))
    in_train = graph.seeds | {"splits": {"train": put_rows(data.shards, [seeds])}}
    content: dict[str, object] = {"graph": graph.json | {"seeds": in_train}}
    if "links" in data.content:
        arrays = dict(data.shards.arrays(data.content["links"]))
        for name in arrays.keys() & {"pair_splits", "event_splits"}:
            arrays[name] = np.full_like(arrays[name], TRAIN)
        arrays["known_in_train"] = arrays["known"]
        arrays["candidates"] = by_degree(arrays["known"])
        content["links"] = data.shards.put_arrays(**arrays)
    return with_only_train(data, **content)


def with_labelled_nodes(
    data: GraphStore, nodes: np.ndarray, labels: pa.Array, path: str
) -> GraphStore:
    """With only a `test`: these nodes of the seeds' type, which get these labels."""
    graph = data.graph
    if len(np.unique(nodes)) < len(nodes):
        raise InputError(f"{path} has a node twice. Give each one label.")
    numbers, classes = _as_stored(labels, data, path)
    stored = graph.rows(graph.seed_type, "y").read()
    stored[nodes] = numbers.reshape(-1, *stored.shape[1:])
    types: list[Any] = list(graph.nodes)
    types[graph.seeds["type"]] = {
        **graph.seed_type,
        "y": put_rows(data.shards, [stored]),
        **classes,
    }
    seeds = graph.seeds | {"splits": {"test": put_rows(data.shards, [nodes])}}
    return _with_only_test(data, len(nodes), graph=graph.json | {"nodes": types, "seeds": seeds})


def with_labelled_pairs(
    data: GraphStore, ends: np.ndarray, labels: pa.Array | None, path: str
) -> GraphStore:
    """The same for `[2, pairs]`, as of now. Without `labels` they are links.

    The graph's other edges pass messages.
    """
    graph = data.graph
    count = ends.shape[1]
    pairs: dict[str, Any] = {
        "name": graph.seed_type["name"],
        "count": count,
        "given": count,
        "ends": put_rows(data.shards, [np.array(ends.T, np.int32, order="C")]),
        "has_negatives": False,
        "is_binary": bool(graph.seed_type.get("is_binary")),
    }
    if "time" in graph.seed_type:
        pairs["time"] = put_rows(data.shards, [np.full(count, _NOW)])
    if labels is not None:
        numbers, classes = _as_stored(labels, data, path)
        pairs |= {"y": put_rows(data.shards, [numbers]), **classes}
    splits = {"test": put_rows(data.shards, [np.arange(count)])}
    changed: Any = graph.json | {"seeds": {**graph.seeds, "pairs": pairs, "splits": splits}}
    mirrors = choose_mirrors(graph, data.config.mirror_relations)
    links = data.shards.put_arrays(**find_links(Graph(data.shards, changed), mirrors))
    return _with_only_test(data, count, graph=changed, links=links)


def _with_only_test(data: GraphStore, count: int, **content: Any) -> GraphStore:
    manifest = with_only_train(data, **content).manifest
    manifest["splits"] = {"test": count}
    return GraphStore(data.uri, manifest, data.config, data.shards)


def _as_stored(
    labels: pa.Array, data: GraphStore, path: str
) -> tuple[np.ndarray, dict[str, list[str]]]:
    """The labels as numbers, and the seeds' `classes` with any new ones if they are text."""
    if not data.classes:
        try:
            return labels.cast(pa.int64() if data.num_classes else pa.float32()).to_numpy(), {}
        except pa.ArrowInvalid as error:
            raise InputError(f"{path}: {error}. Write the labels as in training.") from error
    numbers = np.array(Vocabulary(data.classes, match="word").numbers(labels), np.int64)
    if (numbers < 0).all():
        raise InputError(f"{path} has none of the model's classes. Spell them as in training.")
    new = ids_as_text(labels.filter(numbers < 0)).dictionary_encode()
    numbers[numbers < 0] = len(data.classes) + new.indices.to_numpy()
    return numbers, {"classes": [*data.classes, *new.dictionary.to_pylist()]}
