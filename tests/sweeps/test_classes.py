"""Classes in an estimator's parameters, and the columns of predictions."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import raydata
from raydata.formats.columns import TEXT
from raydata.sweeps.recipes import as_positions, with_positions
from raydata.sweeps.registry.predicting import PassedThrough
from raydata.tasks.requests import mark_untyped


@pytest.mark.parametrize("classes", [[1, 2, 3], [-1, 0, 7], ["a", "b", "c"]])
def test_an_estimator_on_positions_is_the_one_on_the_users_classes(classes):
    rng = np.random.default_rng(0)
    features, positions = rng.normal(size=(90, 3)), rng.integers(3, size=90)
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


@pytest.mark.parametrize(
    ("blocks", "wanted"),
    [
        ([["1", ""], [None], [str(2**62)]], [1, None, None, 2**62]),
        ([["1"], ["2.50", "1e-05"]], [1.0, 2.5, 1e-5]),
        ([["1"], ["007"]], ["1", "007"]),
        ([["1.5"], ["x", ""]], ["1.5", "x", ""]),
        ([["1.5"], [str(2**62 + 1)]], ["1.5", str(2**62 + 1)]),
        ([[str(2**70)]], [str(2**70)]),
    ],
)
def test_a_passed_column_is_of_numbers_only_if_all_of_it_is(blocks, wanted):
    tables = [mark_untyped(pa.table({"c": pa.array(own, TEXT)}), ["c"]) for own in blocks]
    passed = PassedThrough()
    for table in tables:
        passed.note(table)
    found = pa.concat_tables(map(passed.typed, tables))["c"].to_pylist()
    assert list(map(repr, found)) == list(map(repr, wanted))
