"""Unusable inputs stop an ingest once they would change what a split measures."""

import pytest

import raydata
from raydata.core.findings import Progress
from raydata.core.store.ingestion import Ingestion
from raydata.records.budget import MAX_BAD_FRACTION, InputOutcome, check_ingest


def inputs(split, good, bad, name="cat"):
    return [InputOutcome(split, place < good, [name]) for place in range(good + bad)]


@pytest.fixture
def run(tmp_path):
    return Ingestion(str(tmp_path), 0, Progress(visible=False))


def test_the_limit_holds_for_each_split_and_may_be_met_exactly(run):
    check_ingest(run, inputs("train", 98, 2) + inputs("test", 5, 0), MAX_BAD_FRACTION)
    outcomes = inputs("train", 1000, 0) + inputs("test", 1, 4)
    with pytest.raises(raydata.RunError, match=r"4 of 5 inputs of the test split .*=0\.02"):
        check_ingest(run, outcomes, MAX_BAD_FRACTION)
    check_ingest(run, outcomes, 0.8)


@pytest.mark.parametrize("split", ["train", "test"])
def test_no_class_vanishes_from_a_split(run, split):
    outcomes = inputs(split, 100, 0) + inputs("val", 1, 0, "owl") + inputs(split, 0, 1, "owl")
    with pytest.raises(raydata.RunError, match=f"'owl' in the {split} split.*fraction: 1`"):
        check_ingest(run, outcomes, 0.5)
    check_ingest(run, outcomes, 1)


def test_an_ingest_needs_one_usable_input_whatever_the_limit(run):
    with pytest.raises(raydata.RunError, match="None of the 3 inputs"):
        check_ingest(run, inputs("train", 0, 3), 1)
