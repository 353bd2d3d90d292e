"""With `locality: parts`, a rank keeps to its own parts, and no guarantee is lost."""

import numpy as np
import pytest
import torch
from graph_cases import communities, typed_graph
from helpers import epoch, ingest
from hypothesis import given
from hypothesis import strategies as st

import raydata
from raydata.core.order.positions import EpochSpec, GroupLanes


@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=9).filter(sum),
    batch=st.integers(1, 40),
    shuffle=st.booleans(),
)
def test_each_seed_comes_once_and_lanes_take_all_that_they_can_of_their_own(sizes, batch, shuffle):
    spec = EpochSpec(
        split="train", seed=1, global_batch_size=batch, shuffle=shuffle, drop_last=False
    )
    total = sum(sizes)
    count = len(sizes)
    order = GroupLanes(np.array(sizes), spec).indices(3, np.arange(total))
    assert sorted(order) == list(range(total))
    lanes = np.concatenate(
        [
            np.repeat(np.arange(count), np.diff(np.arange(count + 1) * len(step) // count))
            for step in np.split(order, range(batch, total, batch))
        ]
    )
    at_home = np.repeat(np.arange(count), sizes)[order] == lanes
    assert at_home.sum() == np.minimum(sizes, np.bincount(lanes, minlength=count)).sum()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The training nodes crowd into a few of the communities."""
    edges = communities(0)
    features = np.arange(8000, dtype=np.float32).reshape(-1, 2)
    config = {"kind": "graph", "edges": edges, "num_parts": 8, "num_neighbors": [3, 3]}
    parts = ingest(config, tmp_path_factory.mktemp("first")).node_parts()
    train = np.random.default_rng(0).random(4000) < np.where(parts < 2, 0.6, 0.3)
    config["nodes"] = {"features": features, "train": train}
    options = {"none": {}, "parts": {"locality": "parts"}}
    options["uneven"] = {"locality": "parts", "assignment": parts}
    return {
        name: ingest(config | settings, tmp_path_factory.mktemp(name))
        for name, settings in options.items()
    }


def shares(data, rank, world_size):
    with raydata.Loader(data, 64, rank=rank, world_size=world_size) as loader:
        batches = list(loader)
    for batch in batches:
        assert torch.equal(batch.x[:, 0], 2.0 * batch.n_id)
    owner = data.node_parts() * world_size // 8
    seeds = np.concatenate([owner[batch.n_id[: batch.batch_size]] for batch in batches])
    nodes = np.concatenate([owner[batch.n_id] for batch in batches])
    reported = loader.stats["local_seed_share"], loader.stats["local_node_share"]
    assert reported == pytest.approx((np.mean(seeds == rank), np.mean(nodes == rank)))
    return reported


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_a_rank_takes_its_seeds_from_its_own_parts(stores, world_size):
    for rank in range(world_size):
        seeds, nodes = shares(stores["parts"], rank, world_size)
        assert seeds > 0.9 and nodes > 0.6
    assert shares(stores["none"], 0, world_size)[0] < 1.8 / world_size
    assert stores["parts"].report["warnings"] == []


def test_uneven_parts_are_told_and_lose_no_seed(stores):
    data = stores["uneven"]
    assert "so a rank may take as few as" in data.report["warnings"][0]
    seeds = torch.cat([b.n_id[: b.batch_size] for b in epoch(data, 64, drop_last=False)])
    assert seeds.sort().values.tolist() == data.graph.split("train").tolist()
    assert len({store.fingerprint for store in stores.values()}) == 3


def test_seed_edges_go_with_their_targets_in_a_graph_of_several_types(tmp_path):
    graph = typed_graph()
    parts = {"user": np.zeros(25, int), "item": np.arange(40) % 2}
    config = {"kind": "graph", "data": graph, "assignment": parts, "locality": "parts"}
    data = ingest(config | {"seed_type": ["user", "buys", "item"]}, tmp_path)
    batches = epoch(data, 12, rank=1, world_size=2)
    items = torch.cat([b["item"].n_id[b["buys"].edge_label_index[1]] for b in batches])
    assert (items % 2).sum() == min(60, (graph["buys"].edge_index[1] % 2).sum())
    for name in parts:
        assert torch.equal(batches[0][name].x, graph[name].x[batches[0][name].n_id])
    assert raydata.verify(data.uri) == []
