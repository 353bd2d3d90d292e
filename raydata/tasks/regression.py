"""A number for each example, or an array of numbers for each of its steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.loader.tensors import to_numpy
from raydata.records.optional_keys import DIM_MASK, IS_PAD, PRESENT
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
    from torch import Tensor, device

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
    #: `[examples, width]`: whether a dimension is the robot's own. None stands for all.
    dimensions: "Tensor | None" = None

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any], key: str) -> "Actions":
        """The actions under a key, with all that the batch's masks say of them."""
        values = batch[key]
        is_padding = batch.get(key + IS_PAD)
        known = values.new_ones(len(values), 1).bool() if is_padding is None else ~is_padding
        if known.ndim == 1:
            known = known[:, None]
        for flag in ("action_mask", key + PRESENT):
            if flag in batch:
                known = known & batch[flag][:, None]
        return cls(values, known, batch.get(key + DIM_MASK))

    def require_like(self, output: object) -> None:
        require_shape(output, tuple(self.values.shape), "the actions, as the batch has them")

    def mean_by_example(self, errors: "Tensor") -> "Tensor":
        """The mean over an example's known steps and dimensions, for the examples that have any.

        So a robot weighs the same whatever its width.
        """
        is_known = self._is_known(errors.device)
        sums = errors.where(is_known, 0).reshape(len(errors), -1).sum(dim=1)
        counts = is_known.reshape(len(errors), -1).sum(dim=1)
        return sums[counts > 0] / counts[counts > 0]

    def _is_known(self, device: "device") -> "Tensor":
        """For each of the values."""
        shape = self.values.shape
        known = self.known.to(device)[..., None]
        known = known.expand(-1, -1, math.prod(shape[1:]) // known.shape[1]).reshape(shape)
        if self.dimensions is None:
            return known
        between = [1] * (len(shape) - 2)
        return known & self.dimensions.to(device).reshape(shape[0], *between, shape[-1])


@dataclass(frozen=True)
class ActionRegression(LearningTask):
    """The output has the shape of the actions. `rmse` and `mae` are in the dataset's units."""

    #: What a normalised action is multiplied by to be in those units. It has no padding.
    scale: np.ndarray | None
    metrics = ("rmse", "mae", "loss")

    def loss(self, output: "Tensor", targets: Actions) -> "Tensor":
        targets.require_like(output)
        return targets.mean_by_example((output - targets.values.to(output)) ** 2)

    def outcomes(self, output: "Tensor", targets: Actions) -> Outcomes:
        targets.require_like(output)
        errors = output.cpu().double() - targets.values.cpu().double()
        in_units = errors.clone()
        if self.scale is not None:
            is_padded = targets.dimensions is not None and self.scale.ndim > 0
            unpadded = in_units[..., : self.scale.shape[-1]] if is_padded else in_units
            unpadded *= errors.new_tensor(self.scale)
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


@dataclass(frozen=True)
class ActionsBySource(ActionRegression):
    """For a mix of several robots' episodes: each metric for each source too, as `g1_rmse`.

    Its outcomes have `source`, each example's place among the `sources`.
    """

    sources: tuple[str, ...]
    #: If not, errors in one robot's units cannot be added to another's, and only `loss` is of all.
    share_units: bool

    @property
    def _overall(self) -> tuple[str, ...]:
        return ActionRegression.metrics if self.share_units else ("loss",)

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        names = ActionRegression.metrics
        return (*self._overall, *(f"{source}_{name}" for source in self.sources for name in names))

    def is_minimised(self, metric: str) -> bool:
        return metric in self.metrics or super().is_minimised(metric)

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        overall = super().summarise(outcomes)
        metrics = {name: overall[name] for name in self._overall}
        for number, source in enumerate(self.sources):
            rows = outcomes["source"] == number
            of_source = {name: outcomes[name][rows] for name in ("loss", "squared", "absolute")}
            for name, value in super().summarise(of_source).items():
                metrics[f"{source}_{name}"] = value
        return metrics
