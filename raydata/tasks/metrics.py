"""Measures that several objectives use, and how they are shown."""

import math
from typing import Any

import numpy as np

from raydata.core.loader.tensors import to_numpy

#: It stands for an infinite score. scikit-learn takes none, and adds the scores up to find out.
_LARGEST = 1e100


def mean(values: np.ndarray) -> float:
    """The same in any order of the values. NaN if there are none, or one is not finite."""
    if not len(values) or not np.isfinite(values).all():
        return math.nan
    return math.fsum(values.tolist()) / len(values)


def _measure_ranking(name: str, scores: Any, targets: Any) -> float:
    from sklearn import metrics

    scores = to_numpy(scores).astype(np.float64)
    targets = to_numpy(targets)
    if np.isnan(scores).any() or len(np.unique(targets)) < 2:
        return math.nan
    return float(getattr(metrics, name)(targets, scores.clip(-_LARGEST, _LARGEST)))


def auroc(scores: Any, targets: Any) -> float:
    """The area under the ROC curve. NaN if a score is, or if the targets are all alike."""
    return _measure_ranking("roc_auc_score", scores, targets)


def average_precision(scores: Any, targets: Any) -> float:
    """The area under the precision-recall steps. NaN as for `auroc`."""
    return _measure_ranking("average_precision_score", scores, targets)


def format_metric(value: float | None) -> str:
    return "NaN" if value is None or math.isnan(value) else f"{value:.4f}"


def count_of(samples: int) -> str:
    return "1 sample" if samples == 1 else f"{samples:,} samples"
