"""What the loader yields for sequences and items, and where the labels of a batch lie."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raydata.core.arrays import offsets_of, ranges
from raydata.core.errors import ConfigError, suggest
from raydata.core.order.hashing import below, mix, unit
from raydata.kinds.sequences.config import MAIN_FIELD, Labels, SequencesConfig
from raydata.kinds.sequences.content import SequenceContent, left_out_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class SequentialModelInputData:
    """The model's inputs, which are the first of the pair in a batch of `kind: sequences`."""

    #: With `keep_user_id`, the users: a tensor for integer ids, and a list for text.
    user_id_list: "Tensor | list[str] | None" = None
    #: Each field as `[B, sequence_length]`, padded on the right. A context field is `[B]` or `[B,
    #: width]`.
    transformed_sequences: "dict[str, Tensor]" = field(default_factory=dict)
    #: `[B, sequence_length]`: 1 at tokens, masked ones too, and 0 at padding.
    mask: "Tensor | None" = None
    #: With `keep_earlier_items`: the items before those of the row, padded to the batch's most.
    earlier_items: "Tensor | None" = None


@dataclass
class SequentialModuleLabelData:
    """The labels, which are the second of the pair in a batch of `kind: sequences`."""

    #: For each labelled field, all of the batch's labels, row after row.
    labels: "dict[str, Tensor]" = field(default_factory=dict)
    #: `[labels, 2]`: the row and the column that each label is predicted from.
    label_location: "dict[str, Tensor]" = field(default_factory=dict)
    #: For each labelled field, the inputs' `mask`, or the one that a label function returned.
    attention_mask: "dict[str, Tensor]" = field(default_factory=dict)
    #: With `num_negatives`: `[labels, num_negatives]`, for the labels of the items.
    negatives: "Tensor | None" = None


@dataclass
class LabelFunctionOutput:
    """What a label function of yours returns for one field of a batch."""

    #: The tokens that the model is to see. They replace the field in `transformed_sequences`.
    sequence: "Tensor"
    #: What the model is to predict.
    labels: "Tensor"
    #: `[labels, 2]`: the row and the column that each label is predicted from.
    label_location: "Tensor | None" = None
    #: The mask that goes with the labels, by default the inputs' `mask`.
    attention_mask: "Tensor | None" = None


@dataclass
class ItemData:
    """A batch of `kind: items`."""

    #: The items' ids: a tensor for integer ids, and a list for text.
    item_ids: "Tensor | list[str] | None" = None
    #: The features by name. Text that is neither tokenised nor mapped stays a list of strings.
    transformed_features: "dict[str, Tensor | list[str]]" = field(default_factory=dict)


@dataclass
class ItemTextData(ItemData):
    """A batch of `kind: items` with tokenised text. It has the fields of `ItemData` too."""

    #: The padded tokens of each item's text, as `[B, length]`.
    text_tokens: "Tensor | None" = None
    #: `[B, length]`: 1 at tokens and 0 at padding.
    text_masks: "Tensor | None" = None


SequenceBatch = tuple[SequentialModelInputData, SequentialModuleLabelData]


def labels_by_field(
    config: SequencesConfig, content: SequenceContent, split: str
) -> dict[str, Labels]:
    """The labels by field, once it is clear that they can be made."""
    items = content["item_field"]
    stats = content["fields"]
    width = content["width"]
    plan = {}
    for name, labels in config.labels.items():
        name = items if name == MAIN_FIELD else name
        name = name if name in stats else config.feature_map.get(name, name)
        if name not in stats or stats[name].get("context"):
            sequences = [other for other in stats if not stats[other].get("context")]
            raise ConfigError(
                f"`labels` names {name!r}, which is no sequence; {suggest(name, sequences)}"
            )
        plan[name] = labels
    if config.sequence_length < width:
        raise ConfigError(
            f"sequence_length={config.sequence_length} holds no item of {width} tokens; raise it."
        )
    left_out = left_out_of(config, split)
    shortest = stats[items]["min_length"] - left_out * width
    room = config.sequence_length // width * width
    _check_training(config, content, plan.get(items))
    for labels in plan.values():
        if labels.type == "next_k" and labels.next_k >= min(shortest, room):
            raise ConfigError(
                f"next_k={labels.next_k} needs longer rows, and the shortest in {split} has "
                f"{min(shortest, config.sequence_length)} tokens. Lower next_k, or raise "
                f"`min_sequence_length` to {labels.next_k // width + 1 + left_out} and "
                "`sequence_length` above next_k."
            )
    return plan


def items_in_a_row(config: SequencesConfig, content: SequenceContent) -> int:
    """The last item of a next-item row is only a label, and takes no room."""
    is_next_item = any(labels.type == "next_item" for labels in config.labels.values())
    return config.sequence_length // content["width"] + is_next_item


def _check_training(
    config: SequencesConfig, content: SequenceContent, labels: Labels | None
) -> None:
    room = config.sequence_length // content["width"]
    if config.window_stride and config.window_stride > room:
        raise ConfigError(
            f"window_stride={config.window_stride} would pass over items, as a row has room for "
            f"{room}. Lower it, or raise `sequence_length`."
        )
    if not config.num_negatives:
        return
    if labels and labels.type == "function":
        raise ConfigError("`num_negatives` needs built-in `labels`. Remove one of them.")
    stats = content["fields"][content["item_field"]]
    if stats["max"] - stats["min"] >= 2**31:
        raise ConfigError(
            "`num_negatives` draws from the range of the items' ids, and yours are too sparse. "
            "Number them from 1, as `events` does."
        )


class LabelRuns(NamedTuple):
    """Labels that lie next to each other in a row. The runs are in the order of the labels."""

    rows: np.ndarray
    #: The column that a run's first label is predicted from, and the one that holds it.
    columns: np.ndarray
    answers: np.ndarray
    counts: np.ndarray
    #: 1 if each label is predicted from the next column, and 0 if all are from the same.
    step: int = 1

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the columns that labels are predicted from."""
        if not self.step:
            return self.rows, self.columns
        return self.rows.repeat(self.counts), ranges(self.columns, self.counts)


class LabelLayout(NamedTuple):
    """What a scheme does to a batch. Everything is counted in tokens."""

    #: How much of each row the model sees.
    visible: np.ndarray
    runs: LabelRuns
    #: Whether the tokens at the runs' places are replaced by the masking token.
    masks: bool


def whole_rows(lengths: np.ndarray) -> LabelRuns:
    """Each token is its own label."""
    zeros = np.zeros_like(lengths)
    return LabelRuns(rows=np.arange(len(lengths)), columns=zeros, answers=zeros, counts=lengths)


def lay_out(
    labels: Labels | None, lengths: np.ndarray, width: int, held_out: np.ndarray, bits: np.ndarray
) -> LabelLayout:
    """A built-in scheme of labels, as a function of the rows' lengths alone.

    Args:
        width: the tokens of an item.
        held_out: how many of each row's last items are being evaluated, or 0 in training.
        bits: each row's own random bits.
    """
    if labels is None or not labels.reshapes:
        return LabelLayout(visible=lengths, runs=whole_rows(lengths), masks=False)
    if labels.type == "next_k":
        return _next_k(lengths, labels.next_k)
    if labels.type == "next_item":
        return _next_item(lengths, width, held_out)
    return _random_mask(lengths, width, held_out, bits, labels.probability)


def _next_k(lengths: np.ndarray, k: int) -> LabelLayout:
    """Of [a, b, c, d] with k = 2, a model sees [a, b, mask] and is asked c and d at the mask."""
    start = lengths - k
    rows = np.arange(len(lengths))
    runs = LabelRuns(rows=rows, columns=start, answers=start, counts=np.full_like(rows, k), step=0)
    return LabelLayout(visible=start + 1, runs=runs, masks=True)


def _next_item(lengths: np.ndarray, width: int, held_out: np.ndarray) -> LabelLayout:
    """Of [a, b, c, d], a model sees [a, b, c] and is asked b, c and d, or only what is held out."""
    visible = np.maximum(lengths - width, 0)
    count = np.where(held_out > 0, np.minimum(held_out * width, visible), visible)
    first = visible - count
    runs = LabelRuns(rows=np.arange(len(count)), columns=first, answers=first + width, counts=count)
    return LabelLayout(visible=visible, runs=runs, masks=False)


def _random_mask(
    lengths: np.ndarray, width: int, held_out: np.ndarray, bits: np.ndarray, probability: float
) -> LabelLayout:
    """Each item is masked by chance, and at least one in a row. Or those that are held out are."""
    counts = lengths // width
    rows, places = whole_rows(counts).places()
    chosen = unit(mix(bits[rows], places)) < probability
    has_none = (np.bincount(rows[chosen], minlength=len(counts)) == 0) & (counts > 0)
    spare = offsets_of(counts)[:-1] + below(mix(bits), np.maximum(counts, 1))
    chosen[spare[has_none]] = True
    chosen = np.where(held_out[rows] > 0, places >= (counts - held_out)[rows], chosen)
    columns = places[chosen] * width
    widths = np.full_like(columns, width)
    runs = LabelRuns(rows=rows[chosen], columns=columns, answers=columns, counts=widths)
    return LabelLayout(visible=lengths, runs=runs, masks=True)


def random_runs(
    items: np.ndarray, at_least: int, bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a run [start, stop) of `at_least` items or more. All are equally likely."""
    slack = np.maximum(items - at_least, 0)
    # A run is a pair of different fence posts among slack + 2.
    first = below(mix(bits, 0), slack + 2)
    second = below(mix(bits, 1), slack + 1)
    second += second >= first
    start = np.minimum(first, second)
    stop = np.maximum(first, second) - 1 + at_least
    return start, np.minimum(stop, items)
