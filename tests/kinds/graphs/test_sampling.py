import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from graph_cases import plain_graph, typed_graph
from helpers import epoch, ingest, plain
from scipy import stats
from torch_geometric.utils import k_hop_subgraph

import raydata
from raydata.core.order.hashing import mix
from raydata.kinds.graphs.sample.kernels import choose


def store(graph, out, **options):
    config = {"kind": "graph", "data": graph, "num_parts": 3, "method": "random", "chunk_edges": 40}
    return ingest(config | options, out)


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_batch_is_a_true_subgraph_with_its_seeds_first(disjoint, tmp_path):
    graph = plain_graph()
    data = store(graph, tmp_path, num_neighbors=[3, 2], disjoint=disjoint)
    degrees = torch.bincount(graph.edge_index[1], minlength=60)
    for batch in epoch(data, 8):
        assert batch.validate()
        assert torch.equal(batch.n_id[: batch.batch_size], batch.input_id)
        assert torch.equal(batch.n_id[batch.edge_index], graph.edge_index[:, batch.e_id])
        assert torch.equal(batch.x, graph.x[batch.n_id])
        assert torch.equal(batch.y, graph.y[batch.n_id])
        assert torch.equal(batch.edge_attr, graph.edge_attr[batch.e_id])
        limits = torch.tensor([3, 2, 0]).repeat_interleave(torch.tensor(batch.num_sampled_nodes))
        drawn = torch.bincount(batch.edge_index[1], minlength=batch.num_nodes)
        assert torch.equal(drawn, torch.minimum(limits, degrees[batch.n_id]))
        assert batch.edge_index.unique(dim=1).shape == batch.edge_index.shape
        if disjoint:
            assert torch.equal(*batch.batch[batch.edge_index])
        else:
            assert len(batch.n_id.unique()) == batch.num_nodes


def test_all_neighbours_are_pygs_k_hop_subgraph(tmp_path):
    graph = plain_graph(edges=120)
    for batch in epoch(store(graph, tmp_path, num_neighbors=[-1, -1]), 4):
        nodes, _, _, edges = k_hop_subgraph(batch.n_id[:4], 2, graph.edge_index, directed=True)
        assert torch.equal(batch.n_id.sort().values, nodes)
        assert torch.equal(batch.e_id.sort().values, edges.nonzero()[:, 0])


def test_typed_batches_follow_each_relations_fanout(tmp_path):
    graph = typed_graph(widths=(2, 5))
    fanouts = {"buys": [2, 1], "sold": [0, 2], "item__like__item": [1, 0]}
    for batch in epoch(store(graph, tmp_path, seed_type="item", num_neighbors=fanouts), 5):
        assert batch["item"].batch_size == 5
        for name in graph.edge_types:
            (sources, targets) = batch[name].edge_index
            edges = batch[name].e_id
            ends = torch.stack([batch[name[0]].n_id[sources], batch[name[2]].n_id[targets]])
            assert torch.equal(ends, graph[name].edge_index[:, edges])
        assert batch["sold"].num_sampled_edges[0] == batch["like"].num_sampled_edges[1] == 0
        assert torch.bincount(batch["buys"].edge_index[1]).max() == 2
        assert torch.equal(batch["user"].x, graph["user"].x[batch["user"].n_id])


def test_nothing_later_than_a_seed_node_is_sampled(tmp_path):
    graph = plain_graph(time="node")
    for batch in epoch(store(graph, tmp_path, num_neighbors=[-1]), 6):
        assert (batch.time <= batch.time[batch.batch]).all()
        for place, seed in enumerate(batch.n_id[:6]):
            sources = graph.edge_index[0, graph.edge_index[1] == seed]
            assert (batch.edge_index[1] == place).sum() == (
                graph.time[sources] <= graph.time[seed]
            ).sum()


@pytest.mark.parametrize("strategy", ["uniform", "last"])
def test_seed_edges_see_only_their_past(strategy, tmp_path):
    graph = plain_graph(time="edge")
    options = {"seed_type": "edges", "test_ratio": 0.2, "temporal_strategy": strategy}
    data = store(graph, tmp_path, num_neighbors=[2, 2], **options)
    seen = []
    for batch in epoch(data, 7, split="test"):
        times = batch.edge_label_time
        seen += (times + 1).tolist()
        seeds = graph.edge_time.argsort()[times + 1]
        assert torch.equal(batch.n_id[batch.edge_label_index], graph.edge_index[:, seeds])
        assert (batch.edge_time <= times[batch.batch[batch.edge_index[1]]]).all()
        if strategy == "last":
            into = graph.edge_time[graph.edge_index[1] == batch.n_id[0]]
            latest = into[into < 240].sort().values[-2:]
            assert torch.equal(batch.edge_time[batch.edge_index[1] == 0], latest)
    assert seen == list(range(240, 300))


def test_disjoint_subgraphs_are_the_same_on_any_number_of_ranks(tmp_path):
    data = store(plain_graph(), tmp_path, num_neighbors=[2, 2, 2], disjoint=True)

    def subgraphs(ranks):
        steps = zip(*(epoch(data, 6, rank=r, world_size=ranks) for r in range(ranks)), strict=True)
        return [
            plain([b.n_id[b.batch == seed], b.e_id[b.batch[b.edge_index[1]] == seed]])
            for step in steps
            for b in step
            for seed in range(b.batch_size)
        ]

    assert subgraphs(1) == subgraphs(3)


def test_every_set_of_neighbours_is_equally_likely():
    drawn = np.empty((20_000, 3), np.int64)
    for key, row in zip(mix(np.arange(20_000)), drawn, strict=True):
        choose(6, key, row)
    counts = Counter(map(frozenset, drawn.tolist()))
    assert {len(chosen) for chosen in counts} == {3}
    assert len(counts) == 20
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_parts_with_their_halos_cover_the_graph(tmp_path):
    graph = plain_graph()
    data = store(graph, tmp_path)
    parts = [data.part(number) for number in range(3)]
    assert torch.cat([part.e_id for part in parts]).sort().values.tolist() == list(range(300))
    for number, part in enumerate(parts):
        assert (
            part.n_id[part.owned].tolist() == np.flatnonzero(data.node_parts() == number).tolist()
        )
        assert part.owned[part.edge_index[1]].all()
        assert torch.equal(part.n_id[part.edge_index], graph.edge_index[:, part.e_id])
        assert torch.equal(part.x, graph.x[part.n_id])
        assert (~part.owned).sum() == data.report["partition"]["per_part"]["halo"][number]


@pytest.mark.parametrize("disjoint", [False, True])
def test_any_number_of_threads_gives_the_same_batches(disjoint, tmp_path):
    data = store(typed_graph(), tmp_path, num_neighbors=[3, 2], disjoint=disjoint)
    first, *others = (plain(epoch(data, 2, num_actors=threads)) for threads in (1, 2, 5))
    assert others == [first, first]


def test_neighbours_are_drawn_by_weight_as_numpy_draws_them(tmp_path):
    weights = np.array([0, 1, 2, 3, 10])
    rows = (f"{source},9,{weight}\n" for source, weight in enumerate(weights))
    (tmp_path / "e.csv").write_text("source,target,w\n" + "".join(rows))
    config = {"kind": "graph", "edges": tmp_path / "e.csv", "weight_column": "w", "disjoint": True}
    data = ingest(config | {"num_neighbors": [2]}, tmp_path / "store")
    (batch,) = epoch(data.over_nodes([9] * 5000), 5000)
    assert batch.edge_weight.tolist() == weights[batch.e_id].tolist()
    rng = np.random.default_rng(0)
    theirs = Counter(frozenset(rng.choice(5, 2, False, weights / 16)) for _ in range(5000))
    ours = Counter(map(frozenset, batch.e_id.view(-1, 2).tolist()))
    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([[ours[k], theirs[k]] for k in ours]).pvalue > 0.001
    (every,) = epoch(data.over_nodes([9]).with_options(num_neighbors=[-1]), 1)
    assert sorted(every.e_id.tolist()) == [1, 2, 3, 4]
    assert sum(data.part(number).num_edges for number in range(2)) == 5


@pytest.mark.parametrize("weight", ["-1", "inf", "", "heavy"])
def test_a_bad_weight_is_found_with_its_line(weight, tmp_path):
    (tmp_path / "e.csv").write_text(f"source,target,w\n0,1,0.5\n1,2,{weight}\n2,0,2\n")
    config = {"kind": "graph", "edges": {"path": tmp_path / "e.csv", "weight_column": "w"}}
    with pytest.raises(raydata.InputError, match=r"e\.csv, line 3"):
        ingest(config, tmp_path / "store")


def test_weights_come_from_pyg_and_do_not_go_with_the_last_neighbours(tmp_path):
    graph = plain_graph(time="node")
    graph.edge_weight = (torch.arange(300) % 2).float()
    data = store(graph, tmp_path, weight_column="edge_weight")
    assert all((batch.e_id % 2).all() for batch in epoch(data, 20))
    with pytest.raises(raydata.ConfigError, match="whatever their weights"):
        epoch(data.with_options(temporal_strategy="last"), 20)
    with pytest.raises(raydata.ConfigError, match="no edges of `data` have 'edge_weights'"):
        store(graph, tmp_path, weight_column="edge_weights")


def test_given_nodes_keep_their_order_and_their_repeats(tmp_path):
    graph = plain_graph()
    data = store(graph, tmp_path, num_neighbors=[-1], test_ratio=0.5)
    (batch,) = epoch(data.over_nodes([5, 5, 7, 9]), 8, split="test")
    assert batch.n_id[: batch.batch_size].tolist() == [5, 5, 7, 9]
    for place, node in enumerate([5, 5, 7, 9]):
        wanted = (graph.edge_index[1] == node).nonzero()[:, 0]
        assert torch.equal(batch.e_id[batch.edge_index[1] == place].sort().values, wanted)
    with pytest.raises(raydata.InputError, match="has no node 60"):
        data.over_nodes(torch.tensor([3, 60]))


def test_a_loader_goes_over_all_nodes_of_any_type_and_resumes_from_a_copy(tmp_path):
    data = store(typed_graph(), tmp_path, seed_type="user")
    items = data.over_nodes(node_type="item")
    batches = epoch(items, 16, shuffle=False)
    assert [n for b in batches for n in b["item"].n_id[: b["item"].batch_size]] == list(range(40))
    copy = pickle.loads(pickle.dumps(items))
    assert plain(epoch(copy, 16)) == plain(epoch(items, 16))
    assert copy.fingerprint == items.fingerprint != data.over_nodes().fingerprint


def test_fixed_neighbours_are_the_same_in_every_batch(tmp_path):
    data = store(plain_graph(), tmp_path, num_neighbors=[2, 2], fixed_neighbors=True)
    seen = {}
    for batch in epoch(data, 7) + epoch(data.with_options(disjoint=True), 4, seed=3):
        for place in batch.edge_index[1].unique():
            edges = batch.e_id[batch.edge_index[1] == place].tolist()
            assert seen.setdefault(int(batch.n_id[place]), edges) == edges
