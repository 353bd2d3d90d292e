"""The contract of a learning task, and the measures that tasks share.

No module here imports torch until it is needed, since estimators do without it.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from raydata.core.errors import RunError
from raydata.core.loader.tensors import to_numpy

if TYPE_CHECKING:
    from torch import Tensor

    from raydata.tasks.classification import Classification

#: Values with one entry for each example. Joined over batches and ranks, they give exact metrics.
Outcomes = dict[str, np.ndarray]

#: Columns of predictions by their names, each with a value for every row.
PredictedColumns = dict[str, np.ndarray | pa.Array]

#: It stands for an infinite score. scikit-learn takes none, and adds the scores up to find out.
_LARGEST = 1e100


class Column(NamedTuple):
    """A column of a request to a served model, or of its answer."""

    name: str
    #: Its Arrow type, or None if it may have any.
    type: pa.DataType | None = None
    required: bool = False


class LearningTask(ABC):
    """What a model learns: the way from its output and the targets to a loss and to metrics.

    A task never sees a store or a batch. `Objective.targets` takes the targets out of a batch.
    """

    #: The methods that a torch model must have besides `forward`.
    required_methods: tuple[str, ...] = ()

    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the built-in metrics, the default first."""

    def is_minimised(self, metric: str) -> bool:
        return metric in ("loss", "rmse", "mae")

    def counts_misses(self, metric: str) -> bool:
        """Whether a sample that cannot be read counts against the metric. If not, gates fail."""
        return False

    def averages_classes(self, metric: str) -> bool:
        """Whether the metric is a mean over classes, so that a gate needs samples of each."""
        return False

    @property
    def classifier(self) -> "Classification | None":
        """The task that gives each example's class, if an example has just one."""
        return None

    def loss(self, output: Any, targets: Any) -> "Tensor":
        """One loss for each labelled example, from what `forward` returned.

        A task without one lists `loss` in `required_methods`.
        """
        raise NotImplementedError

    @abstractmethod
    def outcomes(self, output: Any, targets: Any) -> Outcomes:
        """What `summarise` needs to know of each example, whatever else its batch holds."""

    @abstractmethod
    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        """The `metrics` of a split, from all of its outcomes, in whatever order they come.

        A metric that they leave undefined is NaN.
        """

    def count_samples(self, outcomes: Outcomes) -> int:
        """How many samples the metrics rest on."""
        return len(next(iter(outcomes.values())))

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        """The classes that those samples have."""
        return frozenset()

    def describe(self, output: Any, rows: int, top_k: int | None = None) -> PredictedColumns:
        """The columns of predictions for so many rows. By default that is the output itself."""
        values = to_numpy(output)
        cells = values if values.ndim == 1 else list(values.reshape(rows, -1))
        return {"prediction": pa.array(cells)}

    def answer_columns(self) -> list[Column]:
        """The columns that predictions have, for the signature of a served model."""
        return [Column("prediction", required=True)]


class SelfSupervised(LearningTask):
    """There are no targets. The model has a `loss` method, and that is all it is scored by."""

    metrics = ("loss",)
    required_methods = ("loss",)

    def outcomes(self, output: Any, targets: None) -> Outcomes:
        """`output` is what the model's `loss` returned."""
        return {"loss": to_numpy(output).reshape(-1)}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        return {"loss": mean(outcomes["loss"])}


def shape_of(output: object) -> tuple[int, ...]:
    return tuple(getattr(output, "shape", ()))


def require_shape(output: object, shape: tuple[int, ...], meaning: str) -> None:
    actual = shape_of(output)
    if actual != shape:
        returned = f"the shape {list(actual)}" if actual else f"{output!r:.60}"
        raise RunError(f"The model returned {returned}. Return {list(shape)}: {meaning}.")


def as_vector(output: Any, rows: int, meaning: str) -> Any:
    """A model's output of one number for each row, which may come as a column."""
    if shape_of(output) == (rows, 1):
        output = output[:, 0]
    require_shape(output, (rows,), meaning)
    return output


def required_columns(example: PredictedColumns) -> list[Column]:
    """The names and types of some predictions, which every answer has."""
    return [Column(field.name, field.type, required=True) for field in pa.table(example).schema]


def mean(values: np.ndarray) -> float:
    """The same in any order of the values. NaN if there are none, or one is not finite."""
    if not len(values) or not np.isfinite(values).all():
        return math.nan
    return math.fsum(values.tolist()) / len(values)


def auroc(scores: ArrayLike, targets: ArrayLike) -> float:
    """Return the area under the ROC curve, or NaN if a score is NaN or the targets are all alike.

    Args:
        scores: An array or a tensor, in which a higher score means more likely positive.
        targets: 1 for each positive and 0 for each negative.
    """
    return _area_under("roc_auc_score", to_numpy(scores), to_numpy(targets))


def average_precision(scores: ArrayLike, targets: ArrayLike) -> float:
    """Return the area under the precision-recall curve, without interpolation.

    `scores` and `targets` are as for `auroc`, and the result is NaN in the same cases.
    """
    return _area_under("average_precision_score", to_numpy(scores), to_numpy(targets))


def _area_under(function: str, scores: np.ndarray, targets: np.ndarray) -> float:
    from sklearn import metrics

    scores = scores.astype(np.float64)
    if np.isnan(scores).any() or len(np.unique(targets)) < 2:
        return math.nan
    return float(getattr(metrics, function)(targets, scores.clip(-_LARGEST, _LARGEST)))


def binary_losses(logits: np.ndarray, is_true: np.ndarray) -> np.ndarray:
    """The cross entropy of each logit."""
    return np.asarray(np.logaddexp(0, np.where(is_true, -logits, logits)))


def format_metric(value: float | None) -> str:
    return "NaN" if value is None or math.isnan(value) else f"{value:.4f}"


def count_of(samples: int) -> str:
    return "1 sample" if samples == 1 else f"{samples:,} samples"
