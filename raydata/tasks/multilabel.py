"""Any number of classes for each example. A target has 1 or 0 for each, or -1 for no label."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import Outcomes, require_shape
from raydata.tasks.metrics import average_precision, mean
from raydata.tasks.supervised import top_classes

METRICS = ("map", "f1", "loss")
#: The score of a class that the model does not know.
_RULED_OUT = -100.0
_MEANING = "a score for each class, above 0 if it applies"


def loss(output: Any, targets: Any) -> Any:
    import torch

    require_shape(output, tuple(targets.shape), _MEANING)
    targets = targets.to(output)
    known = targets[:, 0] >= 0
    losses = torch.nn.functional.binary_cross_entropy_with_logits(
        output[known], targets[known], reduction="none"
    )
    return losses.mean(dim=1)


def judge(output: Any, targets: Any, classes: int) -> Outcomes:
    """Columns of the targets past `classes` are classes that the model does not know."""
    targets = to_numpy(targets)
    require_shape(output, (len(targets), classes), _MEANING)
    scores = np.full(targets.shape, _RULED_OUT, np.float32)
    scores[:, :classes] = to_numpy(output)
    known = targets[:, 0] >= 0
    return {"scores": scores[known], "applies": targets[known] > 0}


def summarise(outcomes: Outcomes) -> dict[str, float]:
    """`map` and `f1` are means over the classes that occur."""
    scores = outcomes["scores"].astype(np.float64)
    applies = outcomes["applies"]
    losses = np.logaddexp(0, np.where(applies, -scores, scores)).mean(axis=1)
    if math.isnan(mean(losses)):
        return dict.fromkeys(METRICS, math.nan)
    precisions = []
    f1s = []
    for column in np.flatnonzero(applies.any(axis=0)):
        true = applies[:, column]
        said = scores[:, column] > 0
        precisions.append(1.0 if true.all() else average_precision(scores[:, column], true))
        f1s.append(2 * (true & said).sum() / (true.sum() + said.sum()))
    return {"map": mean(np.array(precisions)), "f1": mean(np.array(f1s)), "loss": mean(losses)}


def describe(outputs: Any, rows: int, classes: Sequence[Any], top: int | None) -> dict[str, Any]:
    """The classes that more likely apply than not, the likeliest first, and their probabilities."""
    require_shape(outputs, (rows, len(classes)), _MEANING)
    names = []
    chances = []
    every = special.expit(to_numpy(outputs).astype(np.float64))
    for row in every:
        columns = np.argsort(-row, kind="stable")[: (row > 0.5).sum()]
        names.append([classes[column] for column in columns])
        chances.append(row[columns].tolist())
    return {
        "prediction": pa.array(names, pa.large_list(pa.array(classes).type)),
        "probability": pa.array(chances, pa.large_list(pa.float64())),
    } | (top_classes(every, pa.array(classes), top) if top else {})
