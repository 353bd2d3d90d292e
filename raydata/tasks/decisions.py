"""How a model of two classes decides: which is the positive one, and from what probability on."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

#: Probabilities are compared at this many decimals, so that a forest's 3 votes of 10 reach 0.3.
_DECIMALS = 12
_POSITIVE_WORDS = {"yes", "y", "true", "t", "positive", "pos"}


@dataclass(frozen=True)
class Decision:
    #: A class, as text. None stands for the second.
    positive: str | None = None
    #: Without one, the model decides as it does by itself.
    threshold: float | None = None
    #: Whether the threshold is yet to be fitted: for `min_precision`, or else for the best F1.
    is_rule: bool = False
    min_precision: float | None = None

    def column(self, classes: Sequence[Any]) -> int:
        """The positive class's, among two."""
        return 0 if str(classes[0]) == self.positive else 1

    def with_threshold(self, threshold: float) -> Self:
        return type(self)(self.positive, threshold)

    def seen_from(self, positive: str | None, classes: Sequence[Any]) -> Self:
        """The same predictions, with this class as the positive one."""
        other = dataclasses.replace(self, positive=positive)
        if self.threshold is None or other.column(classes) == self.column(classes):
            return other
        return other.with_threshold(1 - self.threshold + 10.0**-_DECIMALS)

    def odds(self, log_odds_of_second: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
        """The log odds of the positive class."""
        return log_odds_of_second if self.column(classes) else -log_odds_of_second

    def choose(self, odds: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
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
            merit = 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)
        else:
            merit = np.where(precision >= self.min_precision, recall, 0)
        if not merit.any():
            return self.with_threshold(math.inf)
        best = np.flatnonzero(merit == merit.max())[-1]  # of equals, the most precise
        # Half way to the next lower probability, so that no rounding decides an example.
        below = cuts[best - 1] if best else 0
        middle = np.round((below + cuts[best]) / 2, _DECIMALS)
        return self.with_threshold(float(middle if middle > below else cuts[best]))


def _probabilities(odds: np.ndarray) -> np.ndarray:
    return np.asarray(special.expit(odds).round(_DECIMALS))


def usual_positive(classes: Sequence[Any], count_classes: Callable[[], np.ndarray]) -> str:
    """The one that says yes, else the larger of two numbers, else the rarer in `train`."""
    names = [str(name) for name in classes]
    for name in names:
        if name.strip().lower() in _POSITIVE_WORDS:
            return name
    if all(name.removeprefix("-").isdecimal() for name in names):
        return max(names, key=int)
    first, second = count_classes()
    return names[0] if first < second else names[1]
