"""Which edges would give a seed edge away, and which pairs are no negatives.

A *link* is what a seed edge says: that two nodes are joined, or, when sampling is by time, that
they are joined at that time. Its edges are all that say so, in any relation and direction.
"""

import functools
from collections.abc import Sequence

import numpy as np

from raydata.core import negatives
from raydata.core.arrays import distinct, pack
from raydata.core.errors import ConfigError, suggest
from raydata.core.order.positions import SPLITS
from raydata.kinds.graphs.graph import Graph, NodesOrEdges
from raydata.kinds.graphs.sample.kernels import Hidden
from raydata.records.splits import TRAIN

#: The last split whose edges pass messages in a pass over each. None is the whole graph.
_LAST_SPLIT = {"train": 0, "val": 0, "test": 1, None: 2}
_NONE = np.zeros(0, np.int64)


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


def _ends(graph: Graph, edges: NodesOrEdges, backwards: bool = False) -> np.ndarray:
    ends = graph.rows(edges, "ends").read().T
    return ends[::-1] if backwards else ends


def _seeds_name(graph: Graph) -> int | str:
    """What the arrays call the seeds: the number of their edge type, unless they are pairs."""
    return "pairs" if "pairs" in graph.seeds else graph.seeds["type"]


def choose_mirrors(graph: Graph, named: Sequence[str] | None) -> list[int]:
    """The other edge types in which a link is hidden. A relation and its `rev_NAME` go together."""
    names = {number: graph.edges[number]["name"][1] for number in _rivals(graph)}
    if named is None:
        return list(names)
    if unknown := [name for name in named if name not in names.values()]:
        remedy = suggest(unknown[0], list(names.values())) if names else "remove it"
        raise ConfigError(
            f"`mirror_relations`: {unknown[0]!r} is no other relation between the seeds' two node "
            f"types; {remedy}"
        )
    chosen = {name.removeprefix("rev_") for name in (graph.seed_type["name"][1], *named)}
    return [number for number, name in names.items() if name.removeprefix("rev_") in chosen]


def links_of_earlier_store(graph: Graph) -> dict[str, np.ndarray]:
    """One that kept no links takes only exact mirrors, and goes by time only if all have times."""
    mirrors = choose_mirrors(graph, ())
    seeds = distinct(pack(*_ends(graph, graph.seed_type)))
    for number, backwards in _rivals(graph).items():
        if backwards and number not in mirrors:
            theirs = distinct(pack(*_ends(graph, graph.edges[number], backwards)))
            mirrors += [number] if np.array_equal(seeds, theirs) else []
    arrays = find_links(graph, mirrors)
    if all("time" in graph.edges[number] for number in mirrors):
        return arrays
    return {name: array for name, array in arrays.items() if not name.startswith("event")}


def _number(graph: Graph, name: str, keys: dict[int | str, np.ndarray]) -> dict[str, np.ndarray]:
    """Number the links, from a key for each seed and for each edge that may have to be hidden."""
    seeds = _seeds_name(graph)
    links = distinct(keys[seeds].copy())
    numbers = {owner: _places(edge_keys, links) for owner, edge_keys in keys.items()}
    splits = np.zeros(len(links), np.int8)
    for code, split in enumerate(SPLITS):  # a link that is in two splits counts for the later
        splits[numbers[seeds][graph.split(split)]] = code
    # Other edges may have been given splits too. One more link for each split holds those out.
    splits = np.append(splits, np.arange(len(SPLITS), dtype=np.int8))
    for number, edges in enumerate(graph.edges):
        if "split" in edges and number in numbers and number != seeds:
            of_edges = numbers[number]
            codes = graph.rows(edges, "split").read().astype(of_edges.dtype)
            is_later = codes > np.where(of_edges < 0, TRAIN, splits[of_edges])
            of_edges[is_later] = len(links) + codes[is_later]
    by_type = {f"{name}_of_{owner}": of_edges for owner, of_edges in numbers.items()}
    return {f"{name}_keys": links, f"{name}_splits": splits, **by_type}


def _known(graph: Graph, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    source_type, target_type = graph.ends_of(graph.seed_type)
    if source_type != target_type:
        return distinct(pack(sources, targets))
    nodes = graph.presence_of(graph.nodes[source_type]).present
    both_ways = pack(sources, targets), pack(targets, sources), pack(nodes, nodes)
    return distinct(np.concatenate(both_ways))


def find_links(graph: Graph, mirrors: Sequence[int]) -> dict[str, np.ndarray]:
    """The arrays that `Links` reads."""
    seed_type = graph.seeds["type"]
    seeds = _seeds_name(graph)
    backwards = _rivals(graph)
    owners: dict[int | str, NodesOrEdges] = {seeds: graph.seed_type}
    ends = {seeds: _ends(graph, graph.seed_type)}
    for number in {seed_type, *mirrors} - {seeds}:
        owners[number] = graph.edges[number]
        ends[number] = _ends(graph, graph.edges[number], backwards.get(number, False))
    keys = {owner: _pairs(graph, *ends[owner]) for owner in ends}
    for number, edges in enumerate(graph.edges):
        if "split" in edges and number not in keys:
            keys[number] = np.full(edges["count"], -1)
    arrays = _number(graph, "pair", keys)
    if "time" in graph.seed_type:
        timed = [owner for owner, edges in owners.items() if "time" in edges]
        times = {owner: graph.rows(owners[owner], "time").read() for owner in timed}
        moments = np.unique(times[seeds])
        # The key is negative for an edge whose pair or time no seed has.
        events = {
            owner: pack(arrays[f"pair_of_{owner}"], _places(times[owner], moments))
            for owner in timed
        }
        arrays |= _number(graph, "event", events)
        del arrays["event_keys"]
    known = ends[seeds]
    trained = known[:, graph.split("train")]
    if "pairs" in graph.seeds or "split" in graph.seed_type:  # some edges are in no split
        links = arrays[f"pair_of_{seed_type}"]
        is_trained = (links < 0) | (arrays["pair_splits"][links] == TRAIN)
        trained = np.hstack([trained, ends[seed_type][:, is_trained]])
        known = np.hstack([known, ends[seed_type]])
    arrays["known_in_train"] = _known(graph, *trained)
    arrays["known"] = _known(graph, *known)
    arrays["candidates"] = negatives.by_degree(arrays["known_in_train"])
    return dict(sorted(arrays.items()))


class Links:
    def __init__(self, graph: Graph, arrays: dict[str, np.ndarray]) -> None:
        self._graph = graph
        self._arrays = arrays
        self._targets = graph.presence_of(graph.nodes[graph.ends_of(graph.seed_type)[1]])
        self._ranked_keys: dict[str, np.ndarray] = {}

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
        from_group = _NONE
        if pairs is not None and not timed:
            from_group = _places(_pairs(graph, *pairs), arrays["pair_keys"]).astype(np.int64)

        @functools.cache
        def links_of_seeds(name: str) -> np.ndarray:
            return np.unique(arrays[f"{name}_of_{_seeds_name(graph)}"][seeds]).astype(np.int64)

        hidden = {}
        for number in range(len(graph.edges)):
            name = "event" if timed and f"event_of_{number}" in arrays else "pair"
            if f"{name}_of_{number}" in arrays:
                hidden[number] = Hidden(
                    links=arrays[f"{name}_of_{number}"],
                    splits=arrays[f"{name}_splits"],
                    last_split=_LAST_SPLIT[split],
                    from_all=links_of_seeds(name),
                    from_group=from_group,
                )
        return hidden

    def _known(self, split: str | None) -> np.ndarray:
        """By the targets' ranks. Training must not learn from them which edges are held out."""
        name = "known_in_train" if split == "train" else "known"
        if name not in self._ranked_keys:
            self._ranked_keys[name] = self._targets.ranked_keys(self._arrays[name])
        return self._ranked_keys[name]

    @functools.cached_property
    def _by_degree(self) -> np.ndarray:
        return self._targets.ranked_candidates(self._arrays["candidates"])

    def negatives(
        self, split: str, sources: np.ndarray, seeds: np.ndarray, count: int, by_degree: bool
    ) -> np.ndarray:
        """`[sources, count]` targets, or -1 for a source that has an edge to every one."""
        candidates = self._by_degree if by_degree else negatives.UNIFORM
        known = self._known(split)
        ranks = negatives.sample(known, candidates, self._targets.size, sources, seeds, count)
        return self._targets.numbers(ranks)

    def full_sources(self, split: str) -> np.ndarray:
        return negatives.full_sources(self._known(split), self._targets.size)

    def new_targets(self, source: int) -> np.ndarray:
        """Those that are not gone, and that the source has no edge to in any split."""
        ranks = negatives.new_destinations(self._known(None), self._targets.size, source)
        return self._targets.numbers(ranks)
