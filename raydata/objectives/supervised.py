"""Classification and regression, which tables, videos and graphs share."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.loader.tensors import to_numpy
from raydata.objectives.base import Objective, Outcomes, require_shape
from raydata.objectives.jobs import Column, Job, in_order
from raydata.objectives.metrics import auroc, mean

#: The loss for a class that the model rules out or does not know.
_MAX_LOSS = 100.0
#: With more classes than this, predictions list the likeliest in place of a column for each.
_MAX_CLASS_COLUMNS, _USUAL_TOP = 20, 5
_COUNTED_AT_ONCE = 1024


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
        return (*common, "auroc") if len(self.classes) == 2 else common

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
        output = to_numpy(self._checked(output, len(targets))).astype(np.float64)
        known = targets >= 0 if self.classes else ~np.isnan(targets)
        output, targets = output[known], targets[known]
        if not self.classes:
            return {"predicted": output, "target": targets.astype(np.float64)}
        logs = special.log_softmax(output, axis=1)
        own = logs[np.arange(len(logs)), np.minimum(targets, logs.shape[1] - 1)]
        losses = np.where(targets < logs.shape[1], np.minimum(-own, _MAX_LOSS), _MAX_LOSS)
        # Of equal scores the first ranks higher, as in `predict`.
        earlier = np.arange(logs.shape[1]) < targets[:, None]
        ahead = np.where(earlier, logs >= own[:, None], logs > own[:, None]).sum(axis=1)
        return {
            "predicted": logs.argmax(1),
            "target": targets,
            "loss": losses,
            "last": logs[:, -1],
            "in_top": (ahead < _USUAL_TOP) & (targets < logs.shape[1]),
        }

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        if not self.classes:
            return _regression_metrics(outcomes["predicted"], outcomes["target"])
        loss = mean(outcomes["loss"])
        if math.isnan(loss):
            return dict.fromkeys(self.metrics, math.nan)
        found = _classification_metrics(outcomes["predicted"], outcomes["target"]) | {"loss": loss}
        if "top5_accuracy" in self.metrics:
            found["top5_accuracy"] = mean(outcomes["in_top"])
        if "auroc" in self.metrics:
            found["auroc"] = auroc(outcomes["last"], outcomes["target"] == 1)
        return found

    def describer(self, job: Job) -> Callable[[Any, int], dict[str, Any]]:
        """`describe`, with the options of a job."""
        if not self.classes:
            job.ranks_nothing("one number for each input")
        return functools.partial(self.describe, top=job.top_classes)

    def describe(self, outputs: Any, rows: int, top: int | None = None) -> dict[str, Any]:
        """Columns of predictions under the user's labels, with the `top` likeliest classes."""
        outputs = to_numpy(self._checked(outputs, rows)).astype(np.float64)
        if not self.classes:
            return {"prediction": outputs}
        chances, classes = special.softmax(outputs, axis=1), pa.array(self.classes)
        found = {"prediction": classes.take(chances.argmax(1)), "probability": chances.max(1)}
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
        unknown = itertools.count(len(theirs))
        names = map(str, self.classes)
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
    return {
        "accuracy": float(accuracy_score(targets, predicted)),
        "balanced_accuracy": float(balanced),
        "f1": float(f1_score(targets, predicted, average="macro")),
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
