"""Objectives whose samples are rows of numbers, which is what scikit-learn's estimators take."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.tasks.base import Outcomes
from raydata.tasks.supervised import Decided, Supervised


class Tabular(Supervised):
    """Its batches are mappings, with a `[rows, features]` matrix under `features`."""

    @abstractmethod
    def arrays(self, split: str) -> dict[str, np.ndarray]:
        """A whole split as one batch of NumPy arrays, each with an entry for every row."""

    def judge(self, model: Any, batch: Any) -> Outcomes:
        return self.judge_output(answer(model, batch), self.targets(batch))

    def check_estimators(self) -> None:
        """Raise a `ConfigError` if `features` does not hold all that a model should see."""

    @classmethod
    def check_folds(cls, config: Any) -> None:
        """Raise a `ConfigError` if this data must not be cross-validated by rows."""


@dataclass(frozen=True)
class Fitted:
    """Makes an estimator answer as a torch model does: with a score for each class."""

    estimator: Any
    #: The number of classes, which `fit` saw as 0, 1 and so on. For regression it is 0.
    classes: int

    def __call__(self, batch: Mapping[str, Any]) -> np.ndarray:
        estimator = self.estimator
        features = np.asarray(batch["features"])
        if not self.classes:
            return np.asarray(estimator.predict(features))
        scores = np.full((len(features), self.classes), -np.inf)
        columns = getattr(estimator, "classes_", range(self.classes))  # a fold may lack a class
        if hasattr(estimator, "predict_proba"):
            with np.errstate(divide="ignore"):
                scores[:, columns] = np.log(estimator.predict_proba(features))
        elif len(columns) == 2 and hasattr(estimator, "decision_function"):
            scores[:, columns] = np.outer(estimator.decision_function(features), [0, 1])
        else:
            scores[np.arange(len(scores)), estimator.predict(features)] = 0
        return scores


def answer(model: Any, batch: Mapping[str, Any]) -> Any:
    """A model's output. An estimator's class is that of its own `predict`, whatever its scores."""
    if not (isinstance(model, Fitted) and model.classes):
        return model(batch)
    chosen = np.asarray(model.estimator.predict(np.asarray(batch["features"])))
    return Decided(model(batch), chosen.reshape(-1).astype(np.int64))
