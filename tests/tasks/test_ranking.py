"""Ranks, also of ties, and the metrics that follow from them."""

import sys

import numpy as np
import pytest
import torch
from scipy import stats

from raydata.tasks.ranking import ItemRanking, RankedItems, RankedLinks, rank_among


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_tie_takes_the_mean_of_its_ranks(convert):
    scores = np.random.default_rng(0).integers(4, size=(50, 9)).astype(np.float32)
    ranks = rank_among(convert(scores), convert(scores[:, 3]))
    assert ranks.tolist() == stats.rankdata(-scores, axis=1)[:, 3].tolist()


def test_an_item_that_is_never_recommended_gains_nothing():
    task = ItemRanking(vocab_size=9, wanted=["ndcg@3"], has_ranks=True)
    ranked = RankedItems(losses=np.ones(4), ranks=np.array([1, 3, 7, np.inf]))
    measured = task.summarise(task.outcomes(ranked))
    assert tuple(measured) == task.metrics
    assert measured["recall@5"] == 2 / 4
    assert measured["ndcg@3"] == (1 + 1 / 2) / 4
    assert measured["mrr"] == pytest.approx((1 + 1 / 3 + 1 / 7) / 4)


def test_ranks_are_those_of_ogbs_evaluator(monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)
    from ogb.linkproppred import Evaluator

    logits = torch.tensor(np.random.default_rng(0).integers(12, size=(200, 31))).float()
    scores = {"y_pred_pos": logits[:, 0], "y_pred_neg": logits[:, 1:]}
    theirs = Evaluator("ogbl-citation2").eval(scores)
    expected = {name.removesuffix("_list"): float(theirs[name].mean()) for name in theirs}
    task = RankedLinks(wanted=["hits@1", "hits@3", "hits@50"], negatives=30)
    is_edge = torch.arange(logits.numel()) < len(logits)
    measured = task.summarise(task.outcomes(logits.T.reshape(-1), is_edge))
    ranked = {name: value for name, value in measured.items() if task.needs_ranks(name)}
    assert ranked == pytest.approx(expected)
