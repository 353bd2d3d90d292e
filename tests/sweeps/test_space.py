"""Search spaces, configs and budgets, without a cluster."""

import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import ParameterGrid
from sweep_cases import tree

import raydata
from raydata.core.cluster.nodes import Nodes
from raydata.core.config.fingerprints import identity
from raydata.core.config.functions import load_function
from raydata.sweeps.resources import Demand, plan_budget
from raydata.sweeps.space import OptunaPoints, grid_points, parse_domain, random_points


def config(**options):
    values = {"name": "m", "data": {}, "model_search_space": {"t": tree(max_depth=list(range(99)))}}
    return raydata.SweepConfig(**values | options)


@given(st.integers(-20, 20), st.integers(1, 40), st.integers(1, 7))
def test_a_range_is_pythons(start, length, step):
    written = {"range": {"start": start, "end": start + length, "step": step}}
    assert parse_domain(written).values == tuple(range(start, start + length, step))


def test_a_step_is_optional_and_fractions_are_exact():
    assert parse_domain({"range": {"start": 1, "end": 4}}).values == (1, 2, 3)
    assert parse_domain({"range": [0.1, 0.4, 0.1]}).values == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ([], "is empty"),
        ({"rang": [1, 2]}, "did you mean 'range'"),
        ({"range": {"start": 3, "end": 3}}, "has 0 values"),
        ({"range": {"start": 3}}, "takes start, end, step"),
        ({"loguniform": [0, 1]}, "0 < start < end"),
        ({"uniform": ["a", 1]}, "takes numbers"),
    ],
)
def test_a_bad_domain_is_named(domain, message):
    with pytest.raises(raydata.ConfigError, match=f"t.search_grid.depth: .*{message}"):
        config(model_search_space={"t": tree(depth=domain)})


def test_a_grid_is_scikit_learns_and_random_search_repeats_no_point():
    grids = {"a": {"x": [1, 2, 3], "y": ["p", None]}, "b": {"z": [[1, 2], [3]]}}
    space = {name: {k: parse_domain(v) for k, v in grid.items()} for name, grid in grids.items()}
    expected = sorted(map(repr, ParameterGrid(list(grids.values()))))
    for points in (list(grid_points(space)), list(random_points(space, 0))):
        assert sorted(repr(point.params(space)) for point in points) == expected
        assert [point.family for point in points[:4]] == ["a", "b", "a", "b"]


def test_log_uniform_draws_are_even_in_the_logarithm():
    space = {"a": {"lr": parse_domain({"loguniform": [1e-4, 1]})}}
    draws = [p.draws["lr"] for p in itertools.islice(random_points(space, 0), 2000)]
    assert np.abs(np.histogram(np.log10(draws), 4, (-4, 0))[0] - 500).max() < 60


def test_optuna_closes_in_on_the_best_family_and_value():
    space = {name: {"x": parse_domain({"uniform": [0, 1]})} for name in ("good", "bad")}
    study = OptunaPoints(space, 0, "max", 60)
    scores = []
    for number in map(str, range(60)):
        point = study.ask(number)
        scores.append(-abs(point.draws["x"] - 0.7) - (point.family == "bad"))
        study.tell(number, scores[-1])
    assert np.median(scores[40:]) > -0.15 > np.median(scores[:10])


def test_short_keys_become_gates():
    gates = config(min_test_accuracy=0.8, max_val_rmse=2, min_train_accuracy=0.0).gates
    assert [(g.metric, g.split, g.min, g.max) for g in gates] == [
        ("accuracy", "test", 0.8, None),
        ("rmse", "val", None, 2),
    ]
    assert config(fail_on_accuracy_quality_gates=True).fail_on_quality_gates


@given(
    st.lists(st.tuples(st.integers(0, 16), st.integers(0, 2)), min_size=1, max_size=4),
    st.integers(1, 8),
    st.sampled_from([None, 0.5, 1, 3]),
    st.booleans(),
)
def test_a_budget_never_reserves_more_than_there_is(sizes, workers, cpus, use_gpu):
    nodes = [Nodes(*size) for size in sizes]
    demand = Demand(config(num_workers=workers, cpus_per_worker=cpus), True, use_gpu)
    try:
        budget = plan_budget(demand, nodes)
    except raydata.ConfigError as error:
        assert f"A trial needs {workers} x" in str(error)
        return
    each = budget.trial_cpus + workers * budget.worker_cpus
    assert 0 < budget.concurrent_trials * each <= sum(node.cpus for node in nodes) + 1e-6
    assert budget.concurrent_trials * workers * budget.use_gpu <= sum(node.gpus for node in nodes)


@pytest.mark.parametrize("wanted", [2, 7, 99])
def test_a_cluster_that_can_grow_is_asked_for_more_trials_and_still_runs_one(wanted):
    options = config(num_workers=2, max_concurrent_trials=wanted, num_trials=99)
    demand = Demand(options, any_torch=True, use_gpu=False)
    assert plan_budget(demand, [Nodes(2, 0)]).concurrent_trials == 1
    budget = plan_budget(demand, [Nodes(2, 0)], can_grow=True)
    assert budget.concurrent_trials == wanted
    assert 0 < wanted * budget.trial_cpus <= 2 - 2 * budget.worker_cpus


def test_what_can_never_fit_is_refused_with_the_sums():
    large = Demand(config(num_workers=2, cpus_per_worker=3), any_torch=True, use_gpu=False)
    with pytest.raises(raydata.ConfigError, match=r"2 x 3 = 6 CPUs.* 8 CPUs .* most 2 CPUs on a"):
        plan_budget(large, [Nodes(2, 0, 4)])
    with pytest.raises(raydata.ConfigError, match=r"and 1 GPUs.*use_gpu: false"):
        plan_budget(Demand(config(), any_torch=True, use_gpu=True), [Nodes(2, 0)])


def test_numpy_values_become_plain_ones_and_a_bad_url_is_not_quoted():
    for values in (np.logspace(-2, 0, 3), list(np.logspace(-2, 0, 3))):
        assert [type(value) for value in parse_domain(values).values] == [float] * 3
    with pytest.raises(raydata.ConfigError, match="should be a URL") as caught:
        config(notify=[{"url": "slack://hunter2"}])
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "body",
    ["DROP = {}", "@staticmethod\n    def f(): return {}", "@property\n    def f(s): return {}"],
)
def test_any_edit_to_a_model_class_changes_its_identity(body, tmp_path):
    def edited(value):
        (tmp_path / "model.py").write_text(f"class Model:\n    {body.format(value)}\n")
        return identity(load_function(f"{tmp_path}/model.py:Model"))

    assert edited(1) != edited(2)


def test_a_model_carries_the_modules_beside_its_file(tmp_path):
    from ray import cloudpickle

    (tmp_path / "own_layers.py").write_text("def act(): return 7\n")
    (tmp_path / "model.py").write_text("import own_layers\ndef f(): return own_layers.act()\n")
    saved = cloudpickle.dumps(load_function(f"{tmp_path}/model.py:f"))
    (tmp_path / "own_layers.py").unlink()
    del sys.modules["own_layers"]
    assert cloudpickle.loads(saved)() == 7
