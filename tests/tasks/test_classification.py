"""Losses, metrics and thresholds of one class for each example, and of several."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from raydata.tasks.classification import MISSED, Classification, Decision, MultiLabel


def test_the_loss_that_is_trained_on_is_the_one_that_is_reported():
    task = Classification(["a", "b", "c"])
    scores = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(40) % 4 - 1
    measured = task.summarise(task.outcomes(scores, targets))
    labelled = targets >= 0
    expected = metrics.log_loss(targets[labelled], scores[labelled].double().softmax(1))
    assert measured["loss"] == pytest.approx(expected, 1e-5)
    assert float(task.loss(scores, targets).mean()) == pytest.approx(expected, 1e-5)


def test_a_class_that_a_model_or_a_split_lacks_counts_as_by_hand(recwarn):
    task = Classification(["no", "yes"])
    # The model never knew class 2, and no example is of class 1.
    scores = np.array([[1, 0], [1, 0], [0, 1], [1, 0]])
    outcomes = task.outcomes(scores, np.array([0, 0, 0, 2]))
    measured = task.summarise(outcomes)
    assert measured["accuracy"] == 2 / 4
    assert measured["balanced_accuracy"] == pytest.approx((2 / 3 + 0) / 2)
    assert measured["f1"] == pytest.approx((2 / 3 + 0 + 0) / 3)
    assert np.isnan(measured["auroc"])
    assert task.classes_in(outcomes) == {"no"}
    assert not [warning for warning in recwarn if "sklearn" in warning.filename]


def test_an_example_that_was_missed_is_a_wrong_answer():
    task = Classification(["no", "yes"], has_misses=True)
    outcomes = task.outcomes(np.array([[1, 0], [0, 1]]), np.array([0, 1]))
    measured = task.summarise(outcomes | {MISSED: np.array([1, 1])})
    assert (measured["accuracy"], measured["recall"], measured["auroc"]) == (2 / 4, 1 / 3, 1)
    assert task.counts_misses("accuracy")
    assert not task.counts_misses("auroc")


@given(st.lists(st.tuples(st.integers(0, 10), st.booleans()), min_size=1, max_size=30))
def test_a_fitted_threshold_has_the_best_f1_of_all(votes):
    chances = np.array([count / 10 for count, _ in votes])
    true = np.array([flag for _, flag in votes] + [True])
    odds = special.logit(np.append(chances, 0.3))

    def f1(decision):
        flagged = decision.choose(odds, [0, 1]) == 1
        return 2 * (flagged & true).sum() / (flagged.sum() + true.sum())

    best = max(f1(Decision(threshold=tenths / 10)) for tenths in range(11))
    assert f1(Decision(is_rule=True).fitted(odds, true)) == pytest.approx(best)
    assert Decision(threshold=0.3).choose(odds, [0, 1])[-1] == 1


def test_metrics_of_several_labels_are_scikit_learns():
    rng = np.random.default_rng(0)
    scores = torch.tensor(rng.normal(size=(50, 4))).float()
    targets = torch.tensor(rng.integers(2, size=(50, 4))).float()
    targets[0] = -1
    task = MultiLabel(list("abcd"))
    measured = task.summarise(task.outcomes(scores, targets))
    assert measured["loss"] == pytest.approx(float(task.loss(scores, targets).mean()))
    scores = scores[1:].numpy()
    targets = targets[1:].numpy()
    assert measured["map"] == pytest.approx(metrics.average_precision_score(targets, scores))
    assert measured["f1"] == pytest.approx(metrics.f1_score(targets, scores > 0, average="macro"))
