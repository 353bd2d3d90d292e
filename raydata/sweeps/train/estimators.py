"""Trials of scikit-learn estimators."""

import functools
import time
import traceback
from typing import Any

import numpy as np

from raydata.core.errors import ConfigError
from raydata.sweeps.recipes import Fitted
from raydata.sweeps.train.trials import Record, Trial
from raydata.tables.objective import TableObjective

Batch = dict[str, np.ndarray]


@functools.lru_cache(2)
def _arrays(data: Any, split: str) -> Batch:
    """Kept from one trial to the next, which is why their actors are reused."""
    return TableObjective(data).arrays(split)


def fit(trial: Trial, rows: Any = slice(None)) -> Fitted:
    data, batch = trial.setting.data, _arrays(trial.setting.data, "train")
    estimator = trial.recipe.build(data, trial.setting.config.seed)
    # Columns in place of the classes' own values, since some libraries take nothing else.
    estimator.fit(batch["features"][rows], TableObjective(data).targets(batch)[rows])
    return Fitted(estimator, len(data.classes))


def _validate(trial: Trial) -> dict[str, float]:
    from sklearn.model_selection import GroupKFold

    task, config = trial.task, trial.setting.config
    if not config.cv_folds:
        return task.measure([task.outcomes(fit(trial), _arrays(task.data, "val"))])
    batch = _arrays(task.data, "train")
    # Rows that look alike stay in one fold.
    groups = np.unique(batch["features"], axis=0, return_inverse=True)[1].reshape(-1)
    if groups.max() + 1 < config.cv_folds:
        raise ConfigError(f"`train` has only {groups.max() + 1} distinct rows. Lower `cv_folds`.")
    folds = GroupKFold(config.cv_folds, shuffle=True, random_state=config.seed % 2**32)
    return task.measure(
        task.outcomes(fit(trial, seen), {name: column[held] for name, column in batch.items()})
        for seen, held in folds.split(groups, groups=groups)
    )


def run_trial(trial: Trial) -> None:
    start, record = time.perf_counter(), Record("done")
    try:
        record.history.append({"epoch": 1, "train_loss": None, "val": (val := _validate(trial))})
        if trial.setting.goal.merit(val) == -np.inf:
            record.status, record.error = "failed", f"its {trial.setting.goal.metric} is NaN"
    except Exception:
        record.status, record.error = "failed", traceback.format_exc(limit=-3)
    record.seconds["training"] = time.perf_counter() - start
    trial.write(record)
