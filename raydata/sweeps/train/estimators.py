"""Trials of scikit-learn estimators."""

import functools
import math
import time
import traceback
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.kinds import objective_type
from raydata.objectives.tabular import Fitted, Tabular
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.train.class_params import as_positions, with_positions
from raydata.sweeps.train.trials import Record, Trial


def _tabular(data: Any) -> Tabular:
    objective = objective_type(data.kind)(data)
    assert isinstance(objective, Tabular)  # `Recipe.check` refuses an estimator otherwise
    return objective


@functools.lru_cache(2)
def _arrays(data: Any, split: str) -> dict[str, np.ndarray]:
    """Kept from one trial to the next, which is why their actors are reused."""
    return _tabular(data).arrays(split)


def build(recipe: Recipe, objective: Tabular, seed: int) -> Any:
    if hasattr(recipe.factory, "get_params"):
        return with_positions(recipe.build(objective.data, seed), objective.classes)
    params = {**recipe.params, **as_positions(recipe.params, objective.classes)}
    return Recipe(recipe.factory, params).build(objective.data, seed)


def fit(trial: Trial, rows: Any = slice(None)) -> Fitted:
    data = trial.setting.data
    objective, batch = _tabular(data), _arrays(data, "train")
    estimator = build(trial.recipe, objective, trial.setting.config.seed)
    estimator.fit(batch["features"][rows], objective.targets(batch)[rows])
    return Fitted(estimator, len(objective.classes))


def _validate(trial: Trial) -> dict[str, float]:
    from sklearn.model_selection import GroupKFold

    objective, config = trial.objective, trial.setting.config
    if not config.cv_folds:
        return objective.measure([objective.outcomes(fit(trial), _arrays(objective.data, "val"))])
    batch = _arrays(objective.data, "train")
    # Rows that look alike stay in one fold.
    groups = np.unique(batch["features"], axis=0, return_inverse=True)[1].reshape(-1)
    if groups.max() + 1 < config.cv_folds:
        raise ConfigError(f"`train` has only {groups.max() + 1} distinct rows. Lower `cv_folds`.")
    folds = GroupKFold(config.cv_folds, shuffle=True, random_state=config.seed % 2**32)
    parts = []
    for seen, held_out in folds.split(groups, groups=groups):
        fold = {name: column[held_out] for name, column in batch.items()}
        parts.append(objective.outcomes(fit(trial, seen), fold))
    return objective.measure(parts)


def run_trial(trial: Trial) -> None:
    start, record = time.perf_counter(), Record("done")
    try:
        metrics = _validate(trial)
        record.history.append({"epoch": 1, "train_loss": None, "val": metrics})
        if trial.setting.goal.merit(metrics) == -math.inf:
            record.status, record.error = "failed", f"its {trial.setting.goal.metric} is NaN"
    except Exception:
        record.status, record.error = "failed", traceback.format_exc(limit=-3)
    record.seconds["training"] = time.perf_counter() - start
    trial.write(record)
