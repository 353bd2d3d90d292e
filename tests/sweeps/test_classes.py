"""Classes in an estimator's parameters."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import raydata
from raydata.sweeps.recipes import as_positions, with_positions


@pytest.mark.parametrize("classes", [[1, 2, 3], [-1, 0, 7], ["a", "b", "c"]])
def test_an_estimator_on_positions_is_the_one_on_the_users_classes(classes):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 3))
    positions = rng.integers(3, size=90)
    for estimator in (
        LogisticRegression(class_weight={classes[0]: 50}),
        DummyClassifier(strategy="constant", constant=classes[1]),
        make_pipeline(StandardScaler(), LogisticRegression(class_weight={classes[2]: 9})),
        OneVsRestClassifier(LogisticRegression(class_weight={0: 1, 1: 9})),
    ):
        ours = with_positions(estimator, classes).fit(features, positions)
        theirs = clone(estimator).fit(features, np.take(classes, positions))
        assert ours.predict_proba(features) == pytest.approx(theirs.predict_proba(features))


def test_a_number_is_a_position_only_where_no_class_is_a_number():
    assert as_positions({"class_weight": {1: 5}}, ["no", "yes"]) == {"class_weight": {1: 5}}
    assert as_positions({"class_weight": {"1": 5}}, [1, 2]) == {"class_weight": {0: 5}}
    with pytest.raises(raydata.ConfigError, match="names 0, which is no class"):
        as_positions({"class_weight": {0: 5}}, [1, 2])
