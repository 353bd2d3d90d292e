"""Losses and metrics of numbers and of actions."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics

from raydata.tasks.regression import ActionRegression, Actions, Regression


def test_metrics_of_numbers_are_scikit_learns_on_the_labelled_examples():
    output, targets = torch.randn(2, 30, generator=torch.Generator().manual_seed(0))
    targets[0] = math.nan
    task = Regression()
    measured = task.summarise(task.outcomes(output[:, None], targets))
    assert measured["loss"] == pytest.approx(float(task.loss(output, targets).mean()))
    labelled = (targets[1:].double().numpy(), output[1:].double().numpy())
    assert measured["rmse"] == pytest.approx(metrics.root_mean_squared_error(*labelled))
    assert measured["mae"] == pytest.approx(metrics.mean_absolute_error(*labelled))
    assert measured["r2"] == pytest.approx(metrics.r2_score(*labelled))


def test_actions_are_measured_in_the_datasets_units_and_without_padding():
    output = torch.tensor([[[1.0, 1], [9, 9]], [[9, 9], [9, 9]]])
    known = torch.tensor([[True, False], [False, False]])
    targets = Actions(torch.zeros(2, 2, 2), known)
    task = ActionRegression(scale=np.array([1.0, 7.0]))
    assert task.loss(output, targets).tolist() == [1]
    assert task.summarise(task.outcomes(output, targets)) == {"rmse": 5, "mae": 4, "loss": 1}
