"""The built-in label schemes, as functions of the rows' lengths alone."""

from typing import NamedTuple

import numpy as np

from raydata.core.arrays import offsets_of, ranges
from raydata.core.order.hashing import below, mix, unit
from raydata.kinds.sequences.config import Labels


class Layout(NamedTuple):
    """What a scheme does to a batch. Everything is counted in tokens."""

    #: How much of each row the model sees.
    visible: np.ndarray
    #: For each label: its row, the column it is predicted from, and the column that holds it.
    rows: np.ndarray
    columns: np.ndarray
    answers: np.ndarray
    #: Whether the tokens at (rows, columns) are replaced by the masking token.
    masks: bool


def lay_out(
    labels: Labels | None, lengths: np.ndarray, width: int, held_out: np.ndarray, bits: np.ndarray
) -> Layout:
    """`width` is the tokens of an item. `held_out` is how many of a row's last items are being
    evaluated, or 0 in training. `bits` are each row's own random bits."""
    kind = labels.type if labels else "identity"
    if labels and kind == "next_k":
        # [a, b, c, d] with k = 2: sees [a, b, mask], and both c and d are asked at the mask
        start = lengths - labels.next_k
        rows, answers = _runs(start, np.full(len(lengths), labels.next_k))
        return Layout(start + 1, rows, start[rows], answers, masks=True)
    if kind == "next_item":
        # [a, b, c, d]: sees [a, b, c], and is asked b, c, d; or only d, if that is held out
        visible = np.maximum(lengths - width, 0)
        count = np.where(held_out > 0, np.minimum(held_out * width, visible), visible)
        rows, columns = _runs(visible - count, count)
        return Layout(visible, rows, columns, columns + width, masks=False)
    if labels and kind == "random_mask":
        items = lengths // width
        rows, item = _runs(np.zeros_like(items), items)
        chosen = unit(mix(bits[rows], item)) < labels.probability
        none = (np.bincount(rows[chosen], minlength=len(items)) == 0) & (items > 0)
        chosen[(offsets_of(items)[:-1] + below(mix(bits), np.maximum(items, 1)))[none]] = True
        chosen = np.where(held_out[rows] > 0, item >= (items - held_out)[rows], chosen)
        columns = ranges(item[chosen] * width, np.full(chosen.sum(), width))
        return Layout(lengths, np.repeat(rows[chosen], width), columns, columns, masks=True)
    nothing = np.zeros(0, np.int64)
    return Layout(lengths, nothing, nothing, nothing, masks=False)


def _runs(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(len(counts)), counts), ranges(starts, counts)


def random_runs(
    items: np.ndarray, at_least: int, bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a run [start, stop) of `at_least` items or more. All are equally likely."""
    slack = np.maximum(items - at_least, 0)
    # A run is a pair of different fence posts among slack + 2.
    first = below(mix(bits, 0), slack + 2)
    second = below(mix(bits, 1), slack + 1)
    second += second >= first
    return np.minimum(first, second), np.minimum(np.maximum(first, second) - 1 + at_least, items)
