"""Objectives whose samples have a label each, and the estimators that learn from rows of them."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.loader.tensors import to_numpy
from raydata.formats.columns import TEXT
from raydata.records.vocabulary import Vocabulary
from raydata.tasks.base import LearningTask, Outcomes, PredictedColumns
from raydata.tasks.classification import Classes, Classification, Decided
from raydata.tasks.jobs import Job, in_order
from raydata.tasks.objective import Incomparable, Objective, Renumbering
from raydata.tasks.regression import Regression

#: From a model's output and its number of rows, to the columns of predictions.
Describe = Callable[[Any, int], PredictedColumns]

_COUNTED_AT_ONCE = 1024


class Supervised(Objective):
    """An `Objective` for labels. It classifies if it has `classes`, and otherwise regresses."""

    @property
    @abstractmethod
    def classes(self) -> Classes:
        """The user's label for each column of the scores. Empty for regression."""

    @functools.cached_property
    def task(self) -> LearningTask:
        return Classification(self.classes, self.decision) if self.classes else Regression()

    def describer(self, job: Job) -> Describe:
        """The task's `describe`, with the options of a job."""
        if not self.classes:
            job.ranks_nothing("one number for each input")
        return functools.partial(self.task.describe, top_k=job.top_k)

    def renumberings(self, earlier: Any) -> list[Renumbering]:
        theirs = type(self)(earlier).classes
        if not (theirs and self.classes):
            return []
        try:
            columns = self.columns_in(theirs)[:-1]
        except Incomparable:
            columns = np.full(len(self.classes), -1)
        places = np.where(columns < len(theirs), columns, -1)
        return [
            Renumbering(
                name="the classes", role="classes", places=places, earlier_count=len(theirs)
            )
        ]

    def columns_in(self, theirs: Classes) -> np.ndarray:
        """For each of these classes its column among `theirs`, or one past their last.

        One more entry at the end keeps -1, for no label, as it is.
        """
        known = {str(name): column for column, name in enumerate(theirs)}
        names = [str(name) for name in self.classes]
        # The commonest spelling of a class may have changed since.
        places = Vocabulary(list(known), match="word").numbers(pa.array(names, TEXT))
        pairs = zip(places, names, strict=True)
        spelled = [str(theirs[place]) if place >= 0 else name for place, name in pairs]
        if len(set(spelled)) == len(names):
            names = spelled
        new = [name for name in names if name not in known]
        gone = [name for name in known if name not in names]
        if gone and new and 2 * len(new) >= len(names):  # respelled, which is no fault of a model
            raise Incomparable(f"its class {gone[0]!r} is gone, and {new[0]!r} is new")
        unknown = itertools.count(len(theirs))
        columns = [known[name] if name in known else next(unknown) for name in names]
        return np.array([*columns, -1])


def count_classes(objective: Objective, *, as_drawn: bool = False) -> np.ndarray:
    """The training examples of each class of a classifier. Of a mix, those of its first source.

    With `as_drawn` they are in proportion to how often a `weight_column` draws them.
    """
    lead = objective.lead
    assert lead.task.classifier is not None
    buckets = tuple(range(len(lead.data.bucket_shapes)))
    source = lead.data.source(replace(in_order("train", _COUNTED_AT_ONCE), buckets=buckets))
    if hasattr(source, "sample_classes"):
        targets = source.sample_classes()[0]
    else:
        batches = Job("", _COUNTED_AT_ONCE, num_actors=0).batches(lead.data, "train")
        targets = np.concatenate([to_numpy(lead.targets(batch)) for batch in batches])
    labelled = targets >= 0
    weights = None
    if as_drawn and getattr(lead.data.config, "weight_column", None):
        by_row = lead.data.sample_weights()
        weights = by_row.repeat(len(targets) // len(by_row))[labelled]
    return np.bincount(targets[labelled], weights, minlength=len(lead.task.classifier.classes))


class Tabular(Supervised):
    """Its batches are mappings with a `[rows, features]` matrix, which estimators take too."""

    @abstractmethod
    def arrays(self, split: str) -> dict[str, np.ndarray]:
        """A whole split as one batch of NumPy arrays, each with an entry for every row."""

    def evaluate_batch(self, model: Any, batch: Mapping[str, Any]) -> Outcomes:
        return self.task.outcomes(output_of(model, batch), self.targets(batch))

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


def output_of(model: Any, batch: Mapping[str, Any]) -> Any:
    """A model's output. An estimator's class is that of its own `predict`, whatever its scores."""
    if not (isinstance(model, Fitted) and model.classes):
        return model(batch)
    chosen = np.asarray(model.estimator.predict(np.asarray(batch["features"])))
    return Decided(model(batch), chosen.reshape(-1).astype(np.int64))
