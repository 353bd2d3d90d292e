"""Classification and regression, which tables, videos and graphs share."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import Incomparable, Objective, Outcomes, require_shape
from raydata.tasks.decisions import Decision
from raydata.tasks.jobs import Column, Job, in_order
from raydata.tasks.metrics import auroc, average_precision, mean

#: The loss for a class that the model rules out or does not know.
_MAX_LOSS = 100.0
#: With more classes than this, predictions list the likeliest in place of a column for each.
_MAX_CLASS_COLUMNS = 20
_USUAL_TOP = 5
_COUNTED_AT_ONCE = 1024
_OF_TWO_CLASSES = ("auroc", "average_precision", "precision", "recall")
#: The outcome that has the target of each example that could not be read.
MISSED = "missed"
#: The metrics in which such an example counts as a wrong answer.
WITH_MISSES = ("accuracy", "balanced_accuracy", "f1", "top5_accuracy", "recall")


class Decided(NamedTuple):
    """The output of a model that does not always predict the class with the highest score."""

    scores: np.ndarray
    #: A column of the scores for each example.
    chosen: np.ndarray


def _scores_of(output: Any) -> Any:
    return output.scores if isinstance(output, Decided) else output


def _odds(scores: np.ndarray) -> np.ndarray:
    """With two classes, the log odds of the second."""
    with np.errstate(invalid="ignore"):  # among more classes, both may be ruled out
        return np.asarray(scores[:, -1] - scores[:, 0])


class Supervised(Objective):
    @property
    @abstractmethod
    def classes(self) -> Sequence[Any]:
        """The user's label for each column of the scores. Empty for regression."""

    @abstractmethod
    def targets(self, batch: Any) -> Any:
        """For each example a quantity, or a column of the scores.

        NaN or a negative column means no label. A column past the last is a class that the model
        does not know.
        """

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self.classes:
            return "rmse", "mae", "r2", "loss"
        common = "accuracy", "balanced_accuracy", "f1", "loss"
        if len(self.classes) > _USUAL_TOP:
            return *common, "top5_accuracy"
        return (*common, *_OF_TWO_CLASSES) if len(self.classes) == 2 else common

    def averages_classes(self, metric: str) -> bool:
        return metric in ("balanced_accuracy", "f1")

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        columns = np.unique(outcomes["target"]).tolist() if self.classes else ()
        return frozenset(str(self.classes[at]) for at in columns if at < len(self.classes))

    @property
    def classifier(self) -> Self | None:
        return self if self.classes else None

    def class_counts(self) -> np.ndarray:
        """The training examples of each class."""
        source = self.data.source(in_order("train", _COUNTED_AT_ONCE))
        if hasattr(source, "sample_classes"):
            targets = source.sample_classes()[0]
        else:
            batches = Job("", _COUNTED_AT_ONCE, 0).batches(self.data, "train")
            targets = np.concatenate([to_numpy(self.targets(batch)) for batch in batches])
        return np.bincount(targets[targets >= 0], minlength=len(self.classes))

    def size(self, batch: Any) -> int:
        return len(self.targets(batch))

    def _checked(self, output: Any, rows: int) -> Any:
        if self.classes:
            require_shape(output, (rows, len(self.classes)), "a score for each class")
            return output
        if tuple(getattr(output, "shape", ())) == (rows, 1):
            output = output[:, 0]
        require_shape(output, (rows,), "a number for each sample")
        return output

    def loss(self, output: Any, batch: Any) -> Any:
        import torch

        targets = torch.as_tensor(self.targets(batch))
        output, targets = self._checked(output, len(targets)), targets.to(output.device)
        if not self.classes:
            known = ~targets.isnan()
            return (output[known] - targets[known]) ** 2
        known = targets >= 0
        return torch.nn.functional.cross_entropy(
            output[known], targets[known].long(), reduction="none"
        )

    def judge(self, model: Any, batch: Any) -> Outcomes:
        return self.judge_output(model(batch), self.targets(batch))

    def judge_output(self, output: Any, targets: Any) -> Outcomes:
        targets = to_numpy(targets)
        chosen = output.chosen if isinstance(output, Decided) else None
        output = to_numpy(self._checked(_scores_of(output), len(targets))).astype(np.float64)
        known = targets >= 0 if self.classes else ~np.isnan(targets)
        output = output[known]
        targets = targets[known]
        if not self.classes:
            return {"predicted": output, "target": targets.astype(np.float64)}
        logs = special.log_softmax(output, axis=1)
        own = logs[np.arange(len(logs)), np.minimum(targets, logs.shape[1] - 1)]
        losses = np.where(targets < logs.shape[1], np.minimum(-own, _MAX_LOSS), _MAX_LOSS)
        # Of equal scores the first ranks higher, as in `predict`.
        earlier = np.arange(logs.shape[1]) < targets[:, None]
        ahead = np.where(earlier, logs >= own[:, None], logs > own[:, None]).sum(axis=1)
        return {
            "predicted": logs.argmax(1) if chosen is None else chosen[known],
            "target": targets,
            "loss": losses,
            "odds": _odds(output),
            "in_top": (ahead < _USUAL_TOP) & (targets < logs.shape[1]),
        }

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        if not self.classes:
            return _regression_metrics(outcomes["predicted"], outcomes["target"])
        loss = mean(outcomes["loss"])
        if math.isnan(loss):
            return dict.fromkeys(self.metrics, math.nan)
        decision = self.fit_decision(outcomes)
        predicted = outcomes["predicted"]
        if decision.threshold is not None:
            predicted = decision.choose(decision.odds(outcomes["odds"], self.classes), self.classes)
        missed = outcomes.get(MISSED, np.zeros(0, np.int64))
        targets = np.append(outcomes["target"], missed)
        predicted = np.append(predicted, np.full(len(missed), -1))
        metrics = _classification_metrics(predicted, targets) | {"loss": loss}
        if "top5_accuracy" in self.metrics:
            metrics["top5_accuracy"] = float(outcomes["in_top"].sum() / len(targets))
        if len(self.classes) == 2:
            positive = decision.column(self.classes)
            odds = decision.odds(outcomes["odds"], self.classes)
            is_positive = outcomes["target"] == positive
            metrics["auroc"] = auroc(odds, is_positive)
            metrics["average_precision"] = average_precision(odds, is_positive)
            metrics |= _precision_and_recall(predicted == positive, targets == positive)
        if self.decision.is_rule and decision.threshold is not None:
            metrics["threshold"] = decision.threshold
        return metrics

    def fit_decision(self, outcomes: Outcomes) -> Decision:
        """With a threshold in place of a rule."""
        if not self.decision.is_rule:
            return self.decision
        odds = self.decision.odds(outcomes["odds"], self.classes)
        return self.decision.fitted(odds, outcomes["target"] == self.decision.column(self.classes))

    def decision_for(self, trained: Objective) -> Decision:
        if trained.classifier is None or self.decision.positive is None:
            return trained.decision
        return trained.decision.seen_from(self.decision.positive, trained.classifier.classes)

    def describer(self, job: Job) -> Callable[[Any, int], dict[str, Any]]:
        """`describe`, with the options of a job."""
        if not self.classes:
            job.ranks_nothing("one number for each input")
        return functools.partial(self.describe, top=job.top_classes)

    def describe(self, outputs: Any, rows: int, top: int | None = None) -> dict[str, Any]:
        """Columns of predictions under the user's labels, with the `top` likeliest classes."""
        chosen = outputs.chosen if isinstance(outputs, Decided) else None
        outputs = to_numpy(self._checked(_scores_of(outputs), rows)).astype(np.float64)
        if not self.classes:
            return {"prediction": outputs}
        chances = special.softmax(outputs, axis=1)
        classes = pa.array(self.classes)
        if self.decision.threshold is not None:
            odds = self.decision.odds(_odds(outputs), self.classes)
            chosen = self.decision.choose(odds, self.classes)
        elif chosen is None:
            chosen = chances.argmax(1)
        found = {"prediction": classes.take(chosen), "probability": chances[range(rows), chosen]}
        if len(classes) <= _MAX_CLASS_COLUMNS:
            found |= {f"probability_{name}": chances[:, at] for at, name in enumerate(self.classes)}
        else:
            top = top or _USUAL_TOP
        return found | (top_classes(chances, classes, top) if top else {})

    def answer_columns(self) -> list[Column]:
        shape = (1, len(self.classes)) if self.classes else (1,)
        schema = pa.table(self.describe(np.zeros(shape), 1)).schema
        return [Column(field.name, field.type, required=True) for field in schema]

    def columns_in(self, theirs: Sequence[Any]) -> np.ndarray:
        """For each of these classes its column among `theirs`, or one past their last.

        One more entry at the end keeps -1, for no label, as it is.
        """
        known = {str(name): column for column, name in enumerate(theirs)}
        names = [str(name) for name in self.classes]
        new = [name for name in names if name not in known]
        gone = [name for name in known if name not in names]
        if gone and new and 2 * len(new) >= len(names):  # respelled, which is no fault of a model
            raise Incomparable(f"its class {gone[0]!r} is gone, and {new[0]!r} is new")
        unknown = itertools.count(len(theirs))
        columns = [known[name] if name in known else next(unknown) for name in names]
        return np.array([*columns, -1])


def top_classes(chances: np.ndarray, classes: pa.Array, top: int) -> dict[str, Any]:
    best = np.argsort(-chances, axis=1, kind="stable")[:, :top]
    offsets = np.arange(len(best) + 1) * best.shape[1]
    lists = {
        "top_classes": classes.take(best.reshape(-1)),
        "top_probabilities": np.take_along_axis(chances, best, 1).reshape(-1),
    }
    return {name: pa.LargeListArray.from_arrays(offsets, own) for name, own in lists.items()}


def _classification_metrics(predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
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


def _regression_metrics(predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    squared_error = mean((predicted - targets) ** 2)
    variance = mean((targets - mean(targets)) ** 2)
    return {
        "rmse": math.sqrt(squared_error),
        "mae": mean(np.abs(predicted - targets)),
        "r2": 1 - squared_error / variance if variance else math.nan,
        "loss": squared_error,
    }
