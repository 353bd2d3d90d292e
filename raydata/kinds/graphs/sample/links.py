"""Which edges would give a seed edge away, and which pairs are no negatives.

A *link* is what a seed edge says: that two nodes are joined, or, when sampling is by time, that
they are joined at that time. Its edges are the seed, the seed's repeats, and the mirrors of those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydata.core import negatives
from raydata.core.arrays import distinct, pack
from raydata.core.errors import ConfigError, suggest
from raydata.core.order.positions import SPLITS
from raydata.kinds.graphs.graph import Graph
from raydata.kinds.graphs.sample.kernels import Hidden

#: The last split whose edges pass messages in a pass over each. None is the whole graph.
_LAST_SPLIT = {"train": 0, "val": 0, "test": 1, None: 2}
_NONE = np.zeros(0, np.int64)


class FoundLinks(NamedTuple):
    #: What `Links` reads.
    arrays: dict[str, np.ndarray]
    #: The relations that are taken for mirrors, and those that may be.
    mirrors: list[str]
    suspects: list[str]


def _places(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """The place of each value in a sorted array that is not empty, or -1."""
    places = np.searchsorted(ordered, values)
    places[ordered.take(places, mode="clip") != values] = -1
    return places.astype(np.int32 if len(ordered) < 2**31 else np.int64)


def _pairs(graph: Graph, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Keys for pairs of the seeds' two types. Within one type, both directions are one pair."""
    source_type, target_type = graph.ends_of(graph.seed_type)
    if source_type == target_type:
        return pack(np.minimum(sources, targets), np.maximum(sources, targets))
    return pack(sources, targets)


def _rivals(graph: Graph) -> dict[int, bool]:
    """The other edge types between the seeds' two node types, and whether each runs backwards."""
    seed_ends = graph.ends_of(graph.seed_type)
    return {
        number: graph.ends_of(edges) == seed_ends[::-1]
        for number, edges in enumerate(graph.edges)
        if number != graph.seeds["type"] and graph.ends_of(edges) in (seed_ends, seed_ends[::-1])
    }


def _ends(graph: Graph, number: int, backwards: bool = False) -> np.ndarray:
    ends = graph.rows(graph.edges[number], "ends").read().T
    return ends[::-1] if backwards else ends


def _choose_mirrors(graph: Graph, named: Sequence[str] | None) -> tuple[list[int], list[int]]:
    rivals = _rivals(graph)
    names = {number: graph.edges[number]["name"][1] for number in rivals}
    if unknown := [name for name in named or () if name not in names.values()]:
        remedy = suggest(unknown[0], list(names.values())) if names else "remove it"
        raise ConfigError(
            f"`mirror_relations`: {unknown[0]!r} is no other relation between the seeds' two node "
            f"types; {remedy}"
        )
    seed_name = graph.seed_type["name"][1]
    mirrors = []
    suspects = []
    for number, name in names.items():
        if name == f"rev_{seed_name}" or seed_name == f"rev_{name}" or name in (named or ()):
            mirrors.append(number)
        elif named is None and rivals[number] and graph.edges[number]["count"]:
            seeds = distinct(pack(*_ends(graph, graph.seeds["type"])))
            theirs = distinct(pack(*_ends(graph, number, backwards=True)))
            if np.array_equal(seeds, theirs):
                mirrors.append(number)
            elif np.mean(_places(seeds, theirs) >= 0) > 0.5:
                suspects.append(number)
    return mirrors, suspects


def _number(graph: Graph, name: str, keys: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
    """Number the links, from a key for each edge of the seeds' type and of its mirrors."""
    links = distinct(keys[graph.seeds["type"]].copy())
    numbers = {number: _places(edge_keys, links) for number, edge_keys in keys.items()}
    splits = np.zeros(len(links), np.int8)
    for code, split in enumerate(SPLITS):  # a link that is in two splits counts for the later
        splits[numbers[graph.seeds["type"]][graph.split(split)]] = code
    by_type = {f"{name}_of_{number}": of_edges for number, of_edges in numbers.items()}
    return {f"{name}_keys": links, f"{name}_splits": splits, **by_type}


def _known(graph: Graph, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    source_type, target_type = graph.ends_of(graph.seed_type)
    if source_type != target_type:
        return distinct(pack(sources, targets))
    nodes = np.arange(graph.nodes[source_type]["count"])
    both_ways = pack(sources, targets), pack(targets, sources), pack(nodes, nodes)
    return distinct(np.concatenate(both_ways))


def find_links(graph: Graph, mirror_relations: Sequence[str] | None) -> FoundLinks:
    mirrors, suspects = _choose_mirrors(graph, mirror_relations)
    seed_type = graph.seeds["type"]
    backwards = _rivals(graph)
    ends = {
        number: _ends(graph, number, backwards.get(number, False))
        for number in (seed_type, *mirrors)
    }
    arrays = _number(graph, "pair", {number: _pairs(graph, *ends[number]) for number in ends})
    if all("time" in graph.edges[number] for number in ends):
        times = {number: graph.rows(graph.edges[number], "time").read() for number in ends}
        moments = np.unique(times[seed_type])
        # The key is negative for an edge whose pair or time no seed has.
        events = {
            number: pack(arrays[f"pair_of_{number}"], _places(times[number], moments))
            for number in ends
        }
        arrays |= _number(graph, "event", events)
        del arrays["event_keys"]
    trained = ends[seed_type][:, graph.split("train")]
    arrays["known_in_train"] = _known(graph, *trained)
    arrays["known"] = _known(graph, *ends[seed_type])
    arrays["candidates"] = negatives.by_degree(arrays["known_in_train"])
    relations = [edges["name"][1] for edges in graph.edges]
    return FoundLinks(
        arrays=arrays,
        mirrors=[relations[number] for number in mirrors],
        suspects=[relations[number] for number in suspects],
    )


class Links:
    def __init__(self, graph: Graph, arrays: dict[str, np.ndarray]) -> None:
        self._graph = graph
        self._arrays = arrays
        self._targets = graph.nodes[graph.ends_of(graph.seed_type)[1]]["count"]

    def hidden(
        self,
        split: str | None,
        timed: bool,
        seeds: np.ndarray = _NONE,
        pairs: np.ndarray | None = None,
    ) -> dict[int, Hidden]:
        """By edge type, what passes no messages in a pass over `split`.

        The links of the edges in `seeds` are hidden too, and from each group its own of `pairs`.
        """
        arrays = self._arrays
        graph = self._graph
        name = "event" if timed and "event_splits" in arrays else "pair"
        from_all = np.unique(arrays[f"{name}_of_{graph.seeds['type']}"][seeds]).astype(np.int64)
        from_group = _NONE
        if pairs is not None and not timed:
            from_group = _places(_pairs(graph, *pairs), arrays["pair_keys"]).astype(np.int64)
        return {
            number: Hidden(
                links=arrays[f"{name}_of_{number}"],
                splits=arrays[f"{name}_splits"],
                last_split=_LAST_SPLIT[split],
                from_all=from_all,
                from_group=from_group,
            )
            for number in range(len(graph.edges))
            if f"{name}_of_{number}" in arrays
        }

    def _known(self, split: str | None) -> np.ndarray:
        """Training must not learn from the negatives which edges are held out."""
        return self._arrays["known_in_train" if split == "train" else "known"]

    def negatives(
        self, split: str, sources: np.ndarray, seeds: np.ndarray, count: int, by_degree: bool
    ) -> np.ndarray:
        """`[sources, count]` targets, or -1 for a source that has an edge to every one."""
        candidates = self._arrays["candidates"] if by_degree else negatives.UNIFORM
        known = self._known(split)
        return negatives.sample(known, candidates, self._targets, sources, seeds, count)

    def full_sources(self, split: str) -> np.ndarray:
        return negatives.full_sources(self._known(split), self._targets)

    def new_targets(self, source: int) -> np.ndarray:
        """Those that the source has no edge to, in any split."""
        return negatives.new_destinations(self._known(None), self._targets, source)
