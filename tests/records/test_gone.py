"""What is gone keeps its number, and is neither a negative nor a candidate."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import epoch, ingest

from raydata.kinds.relations.view import filtered_mrr

pytestmark = pytest.mark.usefixtures("no_report_page")
TODAY = [f"n{number:02}" for number in range(1, 40, 3)]


def ring(names):
    return pd.DataFrame(
        [(name, names[at - reach]) for at, name in enumerate(names) for reach in (1, 2, 3)],
        columns=["source", "target"],
    )


def after_a_loss(config_of, out):
    ingest(config_of(ring([f"n{number:02}" for number in range(40)])), out)
    return ingest(config_of(ring(TODAY)), out)


@pytest.mark.parametrize("sampling", ["uniform", "degree"])
def test_relations_draw_and_rank_only_todays_nodes(sampling, tmp_path):
    def config_of(edges):
        triples = edges.set_axis(["head", "tail"], axis=1).assign(relation="r")
        options = {"num_negatives": 8, "negative_sampling": sampling, "reverse": True}
        return {"kind": "relations", "triples": triples, "ratios": [0.6, 0, 0.4], **options}

    data = after_a_loss(config_of, tmp_path)
    names = np.array(data.node_ids().to_pylist())
    assert len(names) == 40
    true = set(ring(TODAY).itertuples(index=False))
    (trained,) = data.positives("train").values()
    positives = set()
    for split in data.splits:
        drawn = set()
        for batch in epoch(data, 64, split=split):
            pairs = names[batch.edges.numpy()[:, ::-1] if batch.back else batch.edges.numpy()]
            positives |= set(map(tuple, pairs[batch.targets.numpy() == 1]))
            drawn |= set(map(tuple, pairs[batch.targets.numpy() == 0]))
        likely = set(TODAY) if sampling == "uniform" else set(names[trained.unique()])
        assert likely <= set(np.ravel(list(drawn))) <= set(TODAY)
    assert positives == true and not drawn & true
    is_today = torch.from_numpy(np.isin(names, TODAY)).float()
    mrr = filtered_mrr(data, lambda batch: is_today.expand(len(batch.edges), -1))
    assert mrr == filtered_mrr(data, lambda batch: -is_today.expand(len(batch.edges), -1))


@pytest.mark.parametrize("by_degree", [False, True])
def test_a_graph_draws_and_offers_only_todays_nodes(by_degree, tmp_path):
    def config_of(edges):
        return {"kind": "graph", "edges": {"path": edges}, "num_negatives": 1, "num_parts": 1}

    data = after_a_loss(config_of, tmp_path)
    names = np.array(data.node_ids().to_pylist())
    links = data.subgraphs.links
    legal = set(TODAY[4:-3])
    assert set(names[links.new_targets(1)]) == legal
    drawn = links.negatives("train", np.array([1]), np.ones(1, np.uint64), 400, by_degree)
    assert set(names[drawn[0]]) == legal


def test_a_history_gets_only_todays_items_as_negatives(tmp_path):
    def with_items(items):
        log = pd.DataFrame({"user": np.arange(len(items)) // 3, "item": items, "time": 0})
        log.assign(time=range(len(log))).to_parquet(tmp_path / "log.parquet")
        config = {"kind": "sequences", "data_folder": tmp_path / "log.parquet"}
        config |= {"user_id_field": "user", "events": {"item_field": "item", "time_field": "time"}}
        data = ingest(config | {"labels": "next_item", "num_negatives": 40}, tmp_path / "store")
        names = np.array(data.id_map())
        drawn = np.concatenate([targets.negatives for _, targets in epoch(data, 2)])
        assert set(names[drawn.ravel()]) == set(names[data.knows(np.arange(len(names)))])
        assert set(names[drawn.ravel()]) == set(map(str, items))
        return data

    with_items(range(100, 130))
    data = with_items(range(101, 137, 3))
    assert with_items(range(101, 137, 3)).version == data.version
    assert "gone_items" not in with_items(range(100, 142)).content
