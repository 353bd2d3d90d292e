"""The names of trials, by which a later run finds their folders, and who runs a trial."""

import json
import math
import threading
from datetime import date
from unittest import mock

from helpers import ingest
from sklearn.tree import DecisionTreeClassifier
from sweep_cases import tree, write_rows

import raydata
from raydata.core.cluster.pool import SerializedFunction
from raydata.core.config.fingerprints import identity
from raydata.sweeps.loading import ClassWeights
from raydata.sweeps.search.searcher import SearchState
from raydata.sweeps.search.tuning import RaydataTrial, TrialSpecs
from raydata.sweeps.space import grid_points
from raydata.sweeps.train.trials import Goal, SweepContext
from raydata.sweeps.train.warm_start import WarmStart


def test_a_trial_is_reused_only_if_all_that_it_depends_on_is_known_to_be_the_same(tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv"), tmp_path / "store")

    def trial_with(value):
        config = raydata.SweepConfig(name="m", data={}, model_search_space={"t": tree(x=[value])})
        context = SweepContext(data, config, Goal("accuracy", "max"), None, str(tmp_path))
        state = SearchState(context, {"t": dict})
        return state.trial_at(next(grid_points(config.space))).id, state.findings.warnings

    first = trial_with(date(2020, 1, 1))
    assert first == trial_with(date(2020, 1, 1)) != trial_with(date(2020, 1, 2))
    assert not first[1]
    local = threading.local()
    trial_id, (warning,) = trial_with(local)
    other_id, _ = trial_with(local)
    assert trial_id != other_id
    assert "cannot be fingerprinted" in warning


def test_what_a_release_put_into_the_names_of_trials_keeps_its_fingerprint():
    assert identity(ClassWeights((1.0, 3.0), "{'yes': 3}")) == "214cbc0808315032c85fb5bdd0932c56"
    assert identity(WarmStart("m@1", "0" * 16, False)) == "1b93aba148f128712d4c446b7205d274"


def test_an_actor_whose_trial_tune_gave_to_another_leaves_that_trial_alone(tmp_path):
    data = ingest(write_rows(tmp_path / "rows.csv") | {"val_size": 0.2}, tmp_path / "store")
    config = raydata.SweepConfig(name="m", data={}, model_search_space={"t": tree()})
    context = SweepContext(data, config, Goal("accuracy", "max"), None, str(tmp_path))
    search = TrialSpecs(context, {"t": DecisionTreeClassifier}, str(tmp_path / "scratch"), math.inf)
    ticket = json.dumps(["first", "t", {}])
    late, chosen = (RaydataTrial.__new__(RaydataTrial) for _ in range(2))
    late.setup({"trial": ticket}, SerializedFunction(search), mock.Mock())
    late.cleanup()
    assert not (tmp_path / "trials").exists()
    chosen.setup({"trial": ticket}, SerializedFunction(search), mock.Mock())
    assert chosen.step()["done"] and search.trial_of(ticket).read().status == "done"
