"""Trials of scikit-learn estimators."""

import copy
import functools
import math
import time
import traceback
from bdb import BdbQuit
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata.core.config.functions import accepts
from raydata.core.errors import ConfigError
from raydata.kinds.registry import objective_type
from raydata.records import twins
from raydata.sweeps.recipes import Recipe, as_positions, with_positions
from raydata.sweeps.train.trials import Trial, TrialRecord
from raydata.tasks.supervised import Fitted, Tabular

_PATIENCE_KEYS = (
    "early_stopping_rounds",
    "early_stopping_round",
    "early_stopping",
    "n_iter_no_change",
)
_ROUND_KEYS = ("n_estimators", "num_iterations", "num_boost_round", "num_rounds", "num_trees")


def _tabular(data: Any) -> Tabular:
    objective = objective_type(data.kind)(data)
    assert isinstance(objective, Tabular)  # `check_families` refuses an estimator otherwise
    return objective


@functools.lru_cache(2)
def _arrays(data: Any, split: str) -> dict[str, np.ndarray]:
    """Kept from one trial to the next, which is why their actors are reused."""
    return _tabular(data).arrays(split)


def build(recipe: Recipe, objective: Tabular, seed: int) -> Any:
    if hasattr(recipe.factory, "get_params"):
        return with_positions(recipe.build(objective.data, seed), objective.classes)
    if not isinstance(recipe.factory, type):
        estimator = recipe.build(objective.data, seed)
        if hasattr(estimator, "get_params"):
            return with_positions(estimator, objective.classes)
    params = {**recipe.params, **as_positions(recipe.params, objective.classes)}
    return Recipe(recipe.factory, params).build(objective.data, seed)


def _last_step(estimator: Any) -> tuple[str, Any]:
    """What predicts, within any pipelines, and the prefix of its parameters."""
    prefix = ""
    while hasattr(estimator, "named_steps"):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def stops_early(estimator: Any) -> bool:
    """Whether it asks to stop early and needs rows for that, as XGBoost and LightGBM do."""
    last = _last_step(estimator)[1]
    if not (hasattr(last, "get_params") and accepts(last.fit, "eval_set")):
        return False
    params = last.get_params()
    return any((params.get(key) or 0) > 0 for key in _PATIENCE_KEYS)


def rounds_until_stopping(fitted: Any) -> dict[str, Any]:
    """Parameters under which it boosts as long as it did with `val` to stop by, and needs none."""
    if not stops_early(fitted):
        return {}
    prefix, last = _last_step(fitted)
    params = last.get_params()
    # XGBoost counts from 0, and LightGBM from 1.
    rounds = last.best_iteration + 1 if hasattr(last, "best_iteration") else last.best_iteration_
    changes = dict.fromkeys(key for key in _PATIENCE_KEYS if params.get(key))
    changes |= {key: int(rounds) for key in _ROUND_KEYS if key in params}
    return {prefix + key: value for key, value in changes.items()}


def _stopping_rows(
    estimator: Any, objective: Tabular, features: np.ndarray, targets: np.ndarray
) -> dict[str, Any]:
    """Arguments of `fit`: the rows of `val`, as the last step will see them."""
    prefix, last = _last_step(estimator)
    batch = _arrays(objective.data, "val")
    rows = batch["features"]
    answers = objective.targets(batch)
    if objective.classes:
        known = np.isin(answers, targets)
        rows = rows[known]
        answers = answers[known]
    if prefix:
        steps = copy.deepcopy(estimator).set_params(**{prefix.removesuffix("__"): "passthrough"})
        rows = steps.fit(features, targets).transform(rows)
    arguments: dict[str, Any] = {"eval_set": [(rows, answers)]}
    if accepts(last.fit, "eval_X"):  # LightGBM's newer names
        arguments = {"eval_X": rows, "eval_y": answers}
    if accepts(last.fit, "verbose"):
        arguments["verbose"] = False
    return {prefix + key: value for key, value in arguments.items()}


def fit(trial: Trial, rows: Any = slice(None), changes: Mapping[str, Any] | None = None) -> Fitted:
    """`changes` are parameters to set once the estimator is built."""
    data = trial.context.data
    objective = _tabular(data)
    batch = _arrays(data, "train")
    estimator = build(trial.recipe, objective, trial.context.config.seed)
    if changes:
        estimator.set_params(**changes)
    features = batch["features"][rows]
    targets = objective.targets(batch)[rows]
    arguments = {}
    if stops_early(estimator):
        arguments = _stopping_rows(estimator, objective, features, targets)
    estimator.fit(features, targets, **arguments)
    return Fitted(estimator, len(objective.classes))


def _fold_groups(features: np.ndarray, folds: int) -> np.ndarray:
    """A number for each row. Rows that a split would keep together share one."""
    comparable = np.nan_to_num(features, nan=np.inf)
    groups = np.unique(comparable, axis=0, return_inverse=True)[1].reshape(-1)
    counts = twins.frequent_hashes(groups)
    common = twins.common_hashes(counts, len(groups), too_few=groups.max() + 1 < folds)
    if not common:
        return groups
    is_divided = np.isin(groups, twins.without_copies(common, groups, comparable))
    apart = np.where(is_divided, len(groups) + np.arange(len(groups)), groups)
    return np.unique(apart, return_inverse=True)[1]


def _validate(trial: Trial) -> dict[str, float]:
    from sklearn.model_selection import GroupKFold

    objective = trial.objective
    config = trial.context.config
    if not config.cv_folds:
        outcomes = objective.outcomes(fit(trial), _arrays(objective.data, "val"))
        return objective.evaluate([outcomes]).metrics
    batch = _arrays(objective.data, "train")
    groups = _fold_groups(batch["features"], config.cv_folds)
    if groups.max() + 1 < config.cv_folds:
        raise ConfigError(f"`train` has only {groups.max() + 1} distinct rows. Lower `cv_folds`.")
    folds = GroupKFold(config.cv_folds, shuffle=True, random_state=config.seed % 2**32)
    parts = []
    for seen, held_out in folds.split(groups, groups=groups):
        fold = {name: column[held_out] for name, column in batch.items()}
        parts.append(objective.outcomes(fit(trial, seen), fold))
    return objective.evaluate(parts).metrics


def run_trial(trial: Trial) -> None:
    """How it ends appears in its record."""
    trial.begin()
    start = time.perf_counter()
    record = TrialRecord("done")
    try:
        metrics = _validate(trial)
        record.history.append({"epoch": 1, "train_loss": None, "val": metrics})
        if trial.context.goal.score(metrics) == -math.inf:
            record.status = "failed"
            record.error = f"its {trial.context.goal.metric} is NaN"
    except BdbQuit:  # the user has left a breakpoint
        raise
    except Exception:
        record.status = "failed"
        record.error = traceback.format_exc(limit=-3)
    record.seconds["training"] = time.perf_counter() - start
    trial.write(record)
