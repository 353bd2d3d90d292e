"""Classification and regression, which tables, videos and graphs share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.loader.tensors import to_numpy
from raydata.objectives.base import Objective, Outcomes, mean, require_shape

#: The loss for a class that the model rules out or does not know.
_MAX_LOSS = 100.0


class Supervised(Objective):
    @property
    @abstractmethod
    def classes(self) -> Sequence[Any]:
        """The user's label for each column of the scores. Empty for regression."""

    @abstractmethod
    def targets(self, batch: Any) -> Any:
        """Quantities, or columns of the scores. NaN and negative columns mean no label."""

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self.classes:
            return "rmse", "mae", "r2", "loss"
        return "accuracy", "balanced_accuracy", "f1", "loss", *["auroc"] * (len(self.classes) == 2)

    def size(self, batch: Any) -> int:
        return len(self.targets(batch))

    def _checked(self, output: Any, rows: int) -> Any:
        if self.classes:
            require_shape(output, (rows, len(self.classes)), "a score for each class")
            return output
        output = output[:, 0] if tuple(getattr(output, "shape", ())) == (rows, 1) else output
        require_shape(output, (rows,), "a number for each sample")
        return output

    def loss(self, output: Any, batch: Any) -> Any:
        import torch

        targets = torch.as_tensor(self.targets(batch))
        output, targets = self._checked(output, len(targets)), targets.to(output.device)
        if not self.classes:
            return (output[known := ~targets.isnan()] - targets[known]) ** 2
        known = targets >= 0
        return torch.nn.functional.cross_entropy(
            output[known], targets[known].long(), reduction="none"
        )

    def judge(self, model: Any, batch: Any) -> Outcomes:
        targets = to_numpy(self.targets(batch))
        output = to_numpy(self._checked(model(batch), len(targets))).astype(np.float64)
        known = targets >= 0 if self.classes else ~np.isnan(targets)
        output, targets = output[known], targets[known]
        if not self.classes:
            return {"predicted": output, "target": targets.astype(np.float64)}
        logs = special.log_softmax(output, axis=1)
        own = logs[np.arange(len(logs)), np.minimum(targets, logs.shape[1] - 1)]
        losses = np.where(targets < logs.shape[1], np.minimum(-own, _MAX_LOSS), _MAX_LOSS)
        return {"predicted": logs.argmax(1), "target": targets, "loss": losses, "last": logs[:, -1]}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        predicted, targets = outcomes["predicted"], outcomes["target"]
        if not self.classes:
            squared, spread = mean((predicted - targets) ** 2), mean((targets - mean(targets)) ** 2)
            found = {"rmse": math.sqrt(squared), "mae": mean(np.abs(predicted - targets))}
            return found | {"r2": 1 - squared / spread if spread else math.nan, "loss": squared}
        if math.isnan(loss := mean(outcomes["loss"])):
            return dict.fromkeys(self.metrics, math.nan)
        width = max(len(self.classes), int(targets.max()) + 1)
        hits, true, said = (
            np.bincount(v, minlength=width)
            for v in (targets[predicted == targets], targets, predicted)
        )
        found = {
            "accuracy": int(hits.sum()) / len(targets),
            "balanced_accuracy": mean(hits[true > 0] / true[true > 0]),
            "f1": mean(2 * hits[true + said > 0] / (true + said)[true + said > 0]),
            "loss": loss,
        }
        return found | (
            {"auroc": auroc(outcomes["last"], targets == 1)} if "auroc" in self.metrics else {}
        )

    def describe(self, outputs: Any, rows: int) -> dict[str, Any]:
        """Columns of predictions under the user's labels."""
        outputs = to_numpy(self._checked(outputs, rows)).astype(np.float64)
        if not self.classes:
            return {"prediction": outputs}
        shares = special.softmax(outputs, axis=1)
        return {
            "prediction": pa.array(self.classes).take(shares.argmax(1)),
            "probability": shares.max(1),
        }

    def columns_in(self, theirs: Sequence[Any]) -> np.ndarray:
        """For each of these classes its column among `theirs`, or one past their last.

        One more entry at the end keeps -1, for no label, as it is.
        """
        known = {str(name): column for column, name in enumerate(theirs)}
        unknown = iter(range(len(theirs), len(theirs) + len(self.classes)))
        return np.array(
            [*(known[n] if (n := str(c)) in known else next(unknown) for c in self.classes), -1]
        )


def auroc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with ties as halves."""
    others, own = np.sort(scores[~positive]), scores[positive]
    if not (len(others) and len(own)) or np.isnan(scores).any():
        return math.nan
    beaten = sum(int(np.searchsorted(others, own, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(others) * len(own))
