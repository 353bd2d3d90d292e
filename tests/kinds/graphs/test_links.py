"""With edges as seeds, no batch holds its answers, and no negative is an edge."""

import itertools
import tempfile
from collections import Counter

import numpy as np
import pytest
import torch
from graph_cases import plain_graph, typed_graph
from helpers import epoch, ingest, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch_geometric.data import HeteroData

import raydata

BUYS = ("user", "buys", "item")
FORMS = ["directed", "both ways", "mirrored", "mirrored with labels", "reversed", "given reverse"]
HELD_OUT = {"train": ("val", "test"), "val": ("val", "test"), "test": ("test",)}


def store(out, **config):
    return ingest({"kind": "graph", "method": "random", "chunk_edges": 50} | config, out)


def config_of(form, edges, times):
    """Every way in which an edge comes to have a mirror."""
    entry = {"path": edges} | ({} if times is None else {"times": times})
    if form == "both ways":
        entry = {key: np.concatenate([array, array]) for key, array in entry.items()}
        entry["path"][len(edges) :] = edges[:, ::-1]
    if form.startswith("mirrored"):
        entry["add_reverse"] = True
    if form == "mirrored with labels":
        entry["labels"] = np.arange(len(edges))
    if form == "reversed":
        return {"edges": [entry | {"type": BUYS, "add_reverse": True}], "seed_type": BUYS}
    if form == "given reverse":
        back = {key: array[::-1] for key, array in entry.items()} | {"path": edges[::-1, ::-1]}
        sold = back | {"type": ["item", "sold", "user"]}
        return {"edges": [entry | {"type": BUYS}, sold], "seed_type": BUYS}
    return {"edges": entry, "seed_type": "edges"}


def facts(batch, timed):
    """What the batch's seeds say and what its messages say, whichever way they point."""
    typed = isinstance(batch, HeteroData)
    seeds = []
    messages = []

    def read(store, index, times):
        names = store._key[::2] if typed else (None, None)
        ids = [(batch[n] if typed else batch).n_id[i] for n, i in zip(names, index, strict=True)]
        ends = zip(
            *([(n, i) for i in node_ids.tolist()] for n, node_ids in zip(names, ids, strict=True)),
            strict=True,
        )
        moments = times.tolist() if timed else itertools.repeat(None)
        return list(zip(map(frozenset, ends), moments, strict=False))

    for edge_store in batch.edge_stores:
        messages += read(edge_store, edge_store.edge_index, edge_store.get("edge_time"))
        if "edge_label_index" in edge_store:
            times = edge_store.edge_label_time + 1 if timed else None
            seeds = read(edge_store, edge_store.edge_label_index[:, : edge_store.batch_size], times)
    return seeds, messages


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    form=st.sampled_from(FORMS),
    strategy=st.sampled_from([None, "uniform", "last", "ignore"]),
    fanouts=st.sampled_from([[-1, -1], [2, 2], [3]]),
    disjoint=st.booleans(),
    ranks=st.sampled_from([1, 3]),
)
def test_no_held_out_edge_or_target_passes_messages(seed, form, strategy, fanouts, disjoint, ranks):
    rng = np.random.default_rng(seed)
    edges = rng.integers(14, size=(90, 2))
    times = rng.integers(30, size=90) if strategy else None
    options = {"val_ratio": 0.25, "test_ratio": 0.25, "num_neighbors": fanouts}
    options |= {"disjoint": disjoint, "temporal_strategy": strategy or "uniform"}
    timed = strategy in ("uniform", "last")
    with tempfile.TemporaryDirectory() as out:
        data = store(out, **config_of(form, edges, times), **options)
        passes = {
            split: [
                [facts(b, timed) for b in epoch(data, 9, split=split, drop_last=False, **place)]
                for place in ({"rank": rank, "world_size": ranks} for rank in range(ranks))
            ]
            for split in HELD_OUT
        }
    seeds = {
        split: {fact for rank in split_batches for seen, _ in rank for fact in seen}
        for split, split_batches in passes.items()
    }
    for split, split_batches in passes.items():
        held_out = set().union(*(seeds[name] for name in HELD_OUT[split]))
        for step in zip(*split_batches, strict=True):
            targets = {fact for seen, _ in step for fact in seen}
            assert not {fact for _, seen in step for fact in seen} & (held_out | targets)
    assert any(messages for _, messages in passes["test"][0])


@pytest.mark.parametrize("fanout", [-1, 3])
@pytest.mark.parametrize("split", HELD_OUT)
def test_every_other_edge_does_pass_messages(split, fanout, tmp_path):
    graph = plain_graph(edges=900)
    options = {"seed_type": "edges", "val_ratio": 0.3, "test_ratio": 0.3}
    data = store(tmp_path, data=graph, num_neighbors=[fanout], **options)
    pairs = graph.edge_index.min(0).values * 60 + graph.edge_index.max(0).values
    held_out = torch.cat([pairs[data.graph.split(name).copy()] for name in HELD_OUT[split]])
    for batch in epoch(data, 20, split=split):
        of_batch = pairs[data.graph.split(split)[batch.input_id]]
        visible = graph.edge_index[1, ~torch.isin(pairs, torch.cat([held_out, of_batch]))]
        seeds = batch.n_id[: batch.num_sampled_nodes[0]]
        wanted = torch.bincount(visible, minlength=60)[seeds].clamp(max=fanout % 1000)
        assert torch.equal(torch.bincount(batch.edge_index[1], minlength=len(seeds)), wanted)
        assert len(batch.e_id.unique()) == len(batch.e_id)
    assert raydata.verify(data.uri) == []  # the export has every edge


@pytest.mark.parametrize("test_ratio", [0.3, 0.9])
def test_the_visible_neighbours_are_equally_likely(test_ratio, tmp_path):
    star = np.stack([np.arange(1, 61), np.zeros(60, int)])
    data = store(tmp_path, edges=star, seed_type="edges", test_ratio=test_ratio, num_neighbors=[2])
    hub = data.over_nodes([0] * 4000).with_options(disjoint=True)
    counts = Counter(epoch(hub, 4000)[0].e_id.tolist())
    assert sorted(counts) == data.graph.split("train").tolist()
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("untimed", [(), ("sold",), ("sold", "buys")])
@pytest.mark.parametrize("relation", [("item", "sold", "user"), ("user", "sold", "item")])
def test_a_held_out_pair_is_hidden_in_every_relation_unless_some_are_named(
    relation, untimed, tmp_path
):
    graph = typed_graph(time="edge")
    del graph["sold"]
    ends = graph["buys"].edge_index[:, :40]
    graph[relation].edge_index = ends if relation[0] == "user" else ends.flip(0)
    graph[relation].edge_time = graph["buys"].edge_time[:40]
    for name in untimed:
        del graph[name].edge_time
    options = {"seed_type": BUYS, "test_ratio": 0.5, "num_neighbors": [-1]}

    def leaks(data):
        (batch,) = epoch(data, 200, split="test")
        return len(set.intersection(*map(set, facts(batch, False))))

    data = store(tmp_path, data=graph, **options)
    assert "are hidden in sold too" in data.report["guesses"][0]
    assert data.report["warnings"] == [] and not leaks(data)
    assert leaks(store(tmp_path, data=graph, mirror_relations=[], **options))
    assert not leaks(store(tmp_path, data=graph, mirror_relations="sold", **options))
    with pytest.raises(raydata.ConfigError, match="'like' is no other relation"):
        store(tmp_path, data=graph, mirror_relations="like", **options)


@pytest.mark.parametrize("sampling", ["uniform", "degree"])
@pytest.mark.parametrize("time", [None, "edge"])
def test_negatives_keep_their_source_and_are_no_edges(sampling, time, tmp_path):
    graph = typed_graph(time=time)
    graph["buys"].edge_label = torch.arange(120)
    options = {"num_negatives": 3, "num_eval_negatives": 30, "negative_sampling": sampling}
    data = store(tmp_path, data=graph, seed_type=BUYS, test_ratio=0.3, **options)
    edges = list(map(tuple, graph["buys"].edge_index.T.tolist()))

    def drawn(split, count, ranks=1, **more):
        by_edge = {}
        for rank in range(ranks):
            for batch in epoch(data, 6, split=split, rank=rank, world_size=ranks, **more):
                buys = batch["buys"]
                users = batch["user"].n_id[buys.edge_label_index[0]].view(1 + count, -1)
                items = batch["item"].n_id[buys.edge_label_index[1]].view(1 + count, -1)
                assert (
                    buys.edge_label.tolist()
                    == [1] * buys.batch_size + [0] * buys.batch_size * count
                )
                assert (users == users[0]).all()
                assert torch.equal(batch["item"].x, graph["item"].x[batch["item"].n_id])
                for at, edge in enumerate(buys.positive_label.tolist()):
                    assert edges[edge] == (users[0, at], items[0, at])
                    by_edge[edge] = [(edges[edge][0], item) for item in items[1:, at].tolist()]
        return by_edge

    train = drawn("train", 3, drop_last=False)
    test = drawn("test", 30)
    in_training = set(itertools.chain(*train.values()))
    assert not in_training & {edges[edge] for edge in train}
    assert in_training & {edges[edge] for edge in test}  # or training could tell them by absence
    assert not set(itertools.chain(*test.values())) & set(edges)
    assert drawn("train", 3, ranks=3, drop_last=False) == train
    assert drawn("train", 3, seed=1, drop_last=False) != train
    assert drawn("test", 30, seed=1, shuffle=True, drop_last=False) == test
    if sampling == "degree":
        assert {item for _, item in in_training} <= {edges[edge][1] for edge in train}


def test_within_one_type_neither_a_loop_nor_a_mirror_is_a_negative(tmp_path):
    graph = plain_graph(nodes=20, edges=100)
    data = store(tmp_path, data=graph, num_negatives=20)
    (batch,) = epoch(data, 100)
    pairs = set(map(frozenset, batch.n_id[batch.edge_label_index[:, 100:]].T.tolist()))
    assert set(map(len, pairs)) == {2}
    assert not pairs & set(map(frozenset, graph.edge_index.T.tolist()))


def test_negatives_that_cannot_be_had_are_refused(tmp_path):
    with pytest.raises(raydata.ConfigError, match=r"Set `seed_type: \[user, buys, item\]`"):
        store(tmp_path, data=typed_graph(), num_negatives=1)
    with pytest.raises(raydata.ConfigError, match="needs edges as seeds"):
        epoch(store(tmp_path, data=plain_graph()).with_options(num_negatives=1), 2)
    edges = {"path": np.array([[7, 0], [7, 1], [8, 0]]), "type": BUYS}
    with pytest.raises(raydata.InputError, match="7 has an edge to every item"):
        epoch(store(tmp_path, edges=edges, num_negatives=1), 2)


def test_a_store_from_before_links_were_kept_gives_the_same_batches(tmp_path):
    options = {"seed_type": BUYS, "mirror_relations": [], "num_negatives": 2, "test_ratio": 0.2}
    data = store(tmp_path, data=typed_graph(), **options)
    content = {key: value for key, value in data.content.items() if key != "links"}
    earlier = type(data)(data.uri, data.manifest | {"content": content})
    assert plain(epoch(earlier, 16)) == plain(epoch(data, 16))
