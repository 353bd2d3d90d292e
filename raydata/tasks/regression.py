"""A number for each example, or an array of numbers for each of its steps."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import (
    Column,
    LearningTask,
    Outcomes,
    PredictedColumns,
    as_vector,
    mean,
    require_shape,
)

if TYPE_CHECKING:
    from torch import Tensor

_MEANING = "a number for each sample"


class Regression(LearningTask):
    """Predicts one number for each example. A target of NaN means no label."""

    metrics = ("rmse", "mae", "r2", "loss")

    def loss(self, output: "Tensor", targets: "Tensor | np.ndarray") -> "Tensor":
        import torch

        predicted = as_vector(output, len(targets), _MEANING)
        values = torch.as_tensor(targets).to(predicted.device)
        labelled = ~values.isnan()
        return (predicted[labelled] - values[labelled]) ** 2

    def outcomes(self, output: object, targets: "Tensor | np.ndarray") -> Outcomes:
        values = to_numpy(targets).astype(np.float64)
        labelled = ~np.isnan(values)
        return {"predicted": _numbers(output, len(values))[labelled], "target": values[labelled]}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        targets = outcomes["target"]
        errors = outcomes["predicted"] - targets
        squared_error = mean(errors**2)
        variance = mean((targets - mean(targets)) ** 2)
        return {
            "rmse": math.sqrt(squared_error),
            "mae": mean(np.abs(errors)),
            "r2": 1 - squared_error / variance if variance else math.nan,
            "loss": squared_error,
        }

    def describe(self, output: object, rows: int, top_k: int | None = None) -> PredictedColumns:
        return {"prediction": _numbers(output, rows)}

    def answer_columns(self) -> list[Column]:
        return [Column("prediction", pa.float64(), required=True)]


def _numbers(output: object, rows: int) -> np.ndarray:
    return to_numpy(as_vector(output, rows, _MEANING)).astype(np.float64)


class Actions(NamedTuple):
    """The targets of `ActionRegression`."""

    values: "Tensor"
    #: `[examples, steps]`, or `[examples, 1]` for all steps alike: whether a step is no padding.
    known: "Tensor"

    def require_like(self, output: object) -> None:
        require_shape(output, tuple(self.values.shape), "the actions, as the batch has them")

    def mean_by_example(self, errors: "Tensor") -> "Tensor":
        """The mean over an example's known steps, for the examples that have any."""
        known = self.known.to(errors.device)
        by_step = errors.reshape(*known.shape, -1).mean(dim=2)
        counted = known.any(dim=1)
        return by_step.where(known, 0).sum(dim=1)[counted] / known.sum(dim=1)[counted]


@dataclass(frozen=True)
class ActionRegression(LearningTask):
    """The output has the shape of the actions. `rmse` and `mae` are in the dataset's units."""

    #: What a normalised action is multiplied by to be in those units.
    scale: np.ndarray | None
    metrics = ("rmse", "mae", "loss")

    def loss(self, output: "Tensor", targets: Actions) -> "Tensor":
        targets.require_like(output)
        return targets.mean_by_example((output - targets.values.to(output)) ** 2)

    def outcomes(self, output: "Tensor", targets: Actions) -> Outcomes:
        targets.require_like(output)
        errors = output.cpu().double() - targets.values.cpu().double()
        in_units = errors if self.scale is None else errors * errors.new_tensor(self.scale)
        return {
            "loss": to_numpy(targets.mean_by_example(errors**2)),
            "squared": to_numpy(targets.mean_by_example(in_units**2)),
            "absolute": to_numpy(targets.mean_by_example(in_units.abs())),
        }

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return {
            "rmse": math.sqrt(mean(outcomes["squared"])),
            "mae": mean(outcomes["absolute"]),
            "loss": mean(outcomes["loss"]),
        }

    def describe(self, output: np.ndarray, rows: int, top_k: int | None = None) -> PredictedColumns:
        """Each example's actions, as lists that are nested as deeply as they have dimensions."""
        cell_type = pa.float64()
        for _ in output.shape[1:]:
            cell_type = pa.large_list(cell_type)
        return {"prediction": pa.array(output.tolist(), cell_type)}
