"""One class for each example, with a threshold where there are two; or any number of classes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import (
    Column,
    LearningTask,
    Outcomes,
    PredictedColumns,
    auroc,
    average_precision,
    binary_losses,
    mean,
    require_shape,
    required_columns,
)

if TYPE_CHECKING:
    from torch import Tensor

#: The user's label for each column of the scores.
Classes = Sequence[Any]

#: The outcome that has the target of each example that could not be read.
MISSED = "missed"
#: The metrics in which such an example counts as a wrong answer.
_WITH_MISSES = ("accuracy", "balanced_accuracy", "f1", "top5_accuracy", "recall")
#: The loss for a class that the model rules out or does not know.
_MAX_LOSS = 100.0
#: With more classes than this, predictions list the likeliest in place of a column for each.
_MAX_CLASS_COLUMNS = 20
_USUAL_TOP = 5
#: Probabilities are compared at this many decimals, so that a forest's 3 votes of 10 reach 0.3.
_DECIMALS = 12
_POSITIVE_WORDS = {"yes", "y", "true", "t", "positive", "pos"}


@dataclass(frozen=True)
class Decision:
    """How a model of two classes decides: which is positive, and from what probability on."""

    #: A class, as text. None stands for the second.
    positive: str | None = None
    #: Without one, the model decides as it does by itself.
    threshold: float | None = None
    #: Whether the threshold is yet to be fitted: for `min_precision`, or else for the best F1.
    is_rule: bool = False
    min_precision: float | None = None

    def column(self, classes: Classes) -> int:
        """The positive class's, among two."""
        return 0 if str(classes[0]) == self.positive else 1

    def with_threshold(self, threshold: float) -> Self:
        return type(self)(self.positive, threshold)

    def seen_from(self, positive: str | None, classes: Classes) -> Self:
        """The same predictions, with this class as the positive one."""
        other = dataclasses.replace(self, positive=positive)
        if self.threshold is None or other.column(classes) == self.column(classes):
            return other
        return other.with_threshold(1 - self.threshold + 10.0**-_DECIMALS)

    def odds(self, log_odds_of_second: np.ndarray, classes: Classes) -> np.ndarray:
        """The log odds of the positive class."""
        return log_odds_of_second if self.column(classes) else -log_odds_of_second

    def choose(self, odds: np.ndarray, classes: Classes) -> np.ndarray:
        """A column for each example."""
        assert self.threshold is not None
        column = self.column(classes)
        is_positive = _probabilities(odds) >= np.round(self.threshold, _DECIMALS)
        return np.where(is_positive, column, 1 - column)

    def fitted(self, odds: np.ndarray, is_positive: np.ndarray) -> Self:
        """The threshold is infinite, and so flags nothing, if none meets the rule."""
        from sklearn.metrics import precision_recall_curve

        if not is_positive.any() or np.isnan(odds).any():
            return self.with_threshold(math.inf)
        precision, recall, cuts = precision_recall_curve(is_positive, _probabilities(odds))
        precision = precision[:-1]
        recall = recall[:-1]
        if self.min_precision is None:
            scores = 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)
        else:
            scores = np.where(precision >= self.min_precision, recall, 0)
        if not scores.any():
            return self.with_threshold(math.inf)
        best = np.flatnonzero(scores == scores.max())[-1]  # of equals, the most precise
        # Half way to the next lower probability, so that no rounding decides an example.
        below = cuts[best - 1] if best else 0
        middle = np.round((below + cuts[best]) / 2, _DECIMALS)
        return self.with_threshold(float(middle if middle > below else cuts[best]))


def _probabilities(odds: np.ndarray) -> np.ndarray:
    return np.asarray(special.expit(odds).round(_DECIMALS))


def usual_positive(classes: Classes, count_classes: Callable[[], np.ndarray]) -> str:
    """The one that says yes, else the larger of two numbers, else the rarer in `train`."""
    names = [str(name) for name in classes]
    for name in names:
        if name.strip().lower() in _POSITIVE_WORDS:
            return name
    if all(name.removeprefix("-").isdecimal() for name in names):
        return max(names, key=int)
    first, second = count_classes()
    return names[0] if first < second else names[1]


class Decided(NamedTuple):
    """The output of a model that does not always predict the class with the highest score."""

    scores: np.ndarray
    #: A column of the scores for each example.
    chosen: np.ndarray


@dataclass(frozen=True)
class Classification(LearningTask):
    """The output has a score for each class, and a target is a column of the scores.

    A negative target means no label. One past the last column is a class that the model does not
    know.
    """

    classes: Classes
    decision: Decision = dataclasses.field(default_factory=Decision)
    #: Whether the outcomes list, under `MISSED`, the examples that could not be read.
    has_misses: bool = False

    @property
    def metrics(self) -> tuple[str, ...]:
        common = ("accuracy", "balanced_accuracy", "f1", "loss")
        if len(self.classes) > _USUAL_TOP:
            return (*common, "top5_accuracy")
        if len(self.classes) == 2:
            return (*common, "auroc", "average_precision", "precision", "recall")
        return common

    def counts_misses(self, metric: str) -> bool:
        return self.has_misses and metric in _WITH_MISSES

    def averages_classes(self, metric: str) -> bool:
        return metric in ("balanced_accuracy", "f1")

    @property
    def classifier(self) -> Self:
        return self

    def _require_scores(self, output: object, rows: int) -> None:
        require_shape(output, (rows, len(self.classes)), "a score for each class")

    def _scores(self, output: object, rows: int) -> np.ndarray:
        scores = output.scores if isinstance(output, Decided) else output
        self._require_scores(scores, rows)
        return to_numpy(scores).astype(np.float64)

    def loss(self, output: "Tensor", targets: "Tensor | np.ndarray") -> "Tensor":
        import torch

        self._require_scores(output, len(targets))
        columns = torch.as_tensor(targets).to(output.device)
        labelled = columns >= 0
        return torch.nn.functional.cross_entropy(
            output[labelled], columns[labelled].long(), reduction="none"
        )

    def outcomes(self, output: object, targets: "Tensor | np.ndarray") -> Outcomes:
        columns = to_numpy(targets)
        labelled = columns >= 0
        scores = self._scores(output, len(columns))[labelled]
        columns = columns[labelled]
        count = len(self.classes)
        is_known = columns < count
        logs = special.log_softmax(scores, axis=1)
        of_target = np.take_along_axis(logs, np.minimum(columns, count - 1)[:, None], axis=1)
        # Of equal scores the first ranks higher, as in `describe`.
        is_earlier = np.arange(count) < columns[:, None]
        ahead = np.where(is_earlier, logs >= of_target, logs > of_target).sum(axis=1)
        return {
            "predicted": output.chosen[labelled] if isinstance(output, Decided) else logs.argmax(1),
            "target": columns,
            "loss": np.where(is_known, np.minimum(-of_target[:, 0], _MAX_LOSS), _MAX_LOSS),
            "odds": _log_odds_of_second(scores),
            "in_top": (ahead < _USUAL_TOP) & is_known,
        }

    def with_fitted_threshold(self, outcomes: Outcomes) -> Self:
        """The same task, with a threshold in place of the decision's rule if it has one."""
        if not self.decision.is_rule:
            return self
        odds = self.decision.odds(outcomes["odds"], self.classes)
        is_positive = outcomes["target"] == self.decision.column(self.classes)
        return dataclasses.replace(self, decision=self.decision.fitted(odds, is_positive))

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        loss = mean(outcomes["loss"])
        if math.isnan(loss):
            return dict.fromkeys(self.metrics, math.nan)
        decision = self.with_fitted_threshold(outcomes).decision
        odds = decision.odds(outcomes["odds"], self.classes)
        predicted = outcomes["predicted"]
        if decision.threshold is not None:
            predicted = decision.choose(odds, self.classes)
        missed = outcomes.get(MISSED, np.zeros(0, np.int64))
        targets = np.append(outcomes["target"], missed)
        predicted = np.append(predicted, np.full(len(missed), -1))
        metrics = _accuracies_and_f1(predicted, targets) | {"loss": loss}
        if "top5_accuracy" in self.metrics:
            metrics["top5_accuracy"] = float(outcomes["in_top"].sum() / len(targets))
        if len(self.classes) == 2:
            positive = decision.column(self.classes)
            is_positive = outcomes["target"] == positive
            metrics["auroc"] = auroc(odds, is_positive)
            metrics["average_precision"] = average_precision(odds, is_positive)
            metrics |= _precision_and_recall(predicted == positive, targets == positive)
        if self.decision.is_rule and decision.threshold is not None:
            metrics["threshold"] = decision.threshold
        return metrics

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        return _named(np.unique(outcomes["target"]), self.classes)

    def describe(self, output: object, rows: int, top_k: int | None = None) -> PredictedColumns:
        """The class under the user's label, the probabilities, and the `top_k` likeliest."""
        scores = self._scores(output, rows)
        probabilities = special.softmax(scores, axis=1)
        if self.decision.threshold is not None:
            odds = self.decision.odds(_log_odds_of_second(scores), self.classes)
            chosen = self.decision.choose(odds, self.classes)
        elif isinstance(output, Decided):
            chosen = output.chosen
        else:
            chosen = probabilities.argmax(1)
        columns = {
            "prediction": pa.array(self.classes).take(chosen),
            "probability": probabilities[range(rows), chosen],
        }
        if len(self.classes) <= _MAX_CLASS_COLUMNS:
            for column, name in enumerate(self.classes):
                columns[f"probability_{name}"] = probabilities[:, column]
        else:
            top_k = top_k or _USUAL_TOP
        if top_k:
            columns |= _likeliest(probabilities, self.classes, top_k)
        return columns

    def answer_columns(self) -> list[Column]:
        return required_columns(self.describe(np.zeros((1, len(self.classes))), rows=1))


def _log_odds_of_second(scores: np.ndarray) -> np.ndarray:
    """It means something only with two classes."""
    with np.errstate(invalid="ignore"):  # among more classes, both may be ruled out
        return np.asarray(scores[:, -1] - scores[:, 0])


def _accuracies_and_f1(predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import accuracy_score, f1_score, recall_score

    # This is `balanced_accuracy_score`, without its warning for a class that a split lacks.
    balanced = recall_score(targets, predicted, labels=np.unique(targets), average="macro")
    classes = np.union1d(targets, predicted[predicted >= 0])  # -1 is no answer
    return {
        "accuracy": float(accuracy_score(targets, predicted)),
        "balanced_accuracy": float(balanced),
        "f1": float(f1_score(targets, predicted, labels=classes, average="macro")),
    }


def _precision_and_recall(flagged: np.ndarray, positive: np.ndarray) -> dict[str, float]:
    """As in scikit-learn, a model that flags nothing has a precision of 0."""
    hits = int((flagged & positive).sum())
    return {
        "precision": hits / max(int(flagged.sum()), 1),
        "recall": hits / int(positive.sum()) if positive.any() else math.nan,
    }


@dataclass(frozen=True)
class MultiLabel(LearningTask):
    """Any number of classes for each example. A target has 1 or 0 for each, or -1 for no label.

    Its columns past those of `classes` are classes that the model does not know.
    """

    classes: Classes
    metrics = ("map", "f1", "loss")

    def averages_classes(self, metric: str) -> bool:
        return metric in ("map", "f1")

    def _require_scores(self, output: object, rows: int) -> None:
        meaning = "a score for each class, above 0 if it applies"
        require_shape(output, (rows, len(self.classes)), meaning)

    def loss(self, output: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        self._require_scores(output, len(targets))
        targets = targets.to(output)
        labelled = targets[:, 0] >= 0
        losses = binary_cross_entropy_with_logits(
            output[labelled], targets[labelled], reduction="none"
        )
        return losses.mean(dim=1)

    def outcomes(self, output: object, targets: "Tensor | np.ndarray") -> Outcomes:
        flags = to_numpy(targets)
        self._require_scores(output, len(flags))
        scores = np.full(flags.shape, -_MAX_LOSS, np.float32)
        scores[:, : len(self.classes)] = to_numpy(output)
        labelled = flags[:, 0] >= 0
        return {"scores": scores[labelled], "applies": flags[labelled] > 0}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        """`map` and `f1` are means over the classes that occur."""
        scores = outcomes["scores"].astype(np.float64)
        applies = outcomes["applies"]
        loss = mean(binary_losses(scores, applies).mean(axis=1))
        if math.isnan(loss):
            return dict.fromkeys(self.metrics, math.nan)
        precisions = []
        f1s = []
        for column in np.flatnonzero(applies.any(axis=0)):
            true = applies[:, column]
            flagged = scores[:, column] > 0
            precisions.append(1.0 if true.all() else average_precision(scores[:, column], true))
            f1s.append(2 * (true & flagged).sum() / (true.sum() + flagged.sum()))
        return {"map": mean(np.array(precisions)), "f1": mean(np.array(f1s)), "loss": loss}

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        return _named(np.flatnonzero(outcomes["applies"].any(axis=0)), self.classes)

    def describe(self, output: object, rows: int, top_k: int | None = None) -> PredictedColumns:
        """The classes that more likely apply than not, the likeliest first."""
        self._require_scores(output, rows)
        probabilities = special.expit(to_numpy(output).astype(np.float64))
        names = []
        of_names = []
        for row in probabilities:
            applying = np.argsort(-row, kind="stable")[: (row > 0.5).sum()]
            names.append([self.classes[column] for column in applying])
            of_names.append(row[applying].tolist())
        columns = {
            "prediction": pa.array(names, pa.large_list(pa.array(self.classes).type)),
            "probability": pa.array(of_names, pa.large_list(pa.float64())),
        }
        if top_k:
            columns |= _likeliest(probabilities, self.classes, top_k)
        return columns

    def answer_columns(self) -> list[Column]:
        return required_columns(self.describe(np.zeros((1, len(self.classes))), rows=1))


def _named(columns: np.ndarray, classes: Classes) -> frozenset[str]:
    """The classes of these columns, but for those that the model does not know."""
    return frozenset(str(classes[column]) for column in columns.tolist() if column < len(classes))


def _likeliest(probabilities: np.ndarray, classes: Classes, count: int) -> PredictedColumns:
    best = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    offsets = np.arange(len(best) + 1) * best.shape[1]
    names = pa.array(classes).take(best.reshape(-1))
    of_names = np.take_along_axis(probabilities, best, 1).reshape(-1)
    return {
        "top_classes": pa.LargeListArray.from_arrays(offsets, names),
        "top_probabilities": pa.LargeListArray.from_arrays(offsets, of_names),
    }
