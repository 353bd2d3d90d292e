"""What the loader yields for sequences and items."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class SequentialModelInputData:
    #: With `keep_user_id`: a tensor for integer ids, and a list for text.
    user_id_list: "Tensor | list[str] | None" = None
    #: `[B, sequence_length]`, padded on the right. A context field is `[B]` or `[B, width]`.
    transformed_sequences: "dict[str, Tensor]" = field(default_factory=dict)
    #: `[B, sequence_length]`: 1 at tokens, masked ones too, and 0 at padding.
    mask: "Tensor | None" = None
    #: With `keep_earlier_items`: the items before those of the row, padded to the batch's most.
    earlier_items: "Tensor | None" = None


@dataclass
class SequentialModuleLabelData:
    #: For each labelled field, all of the batch's labels, row after row.
    labels: "dict[str, Tensor]" = field(default_factory=dict)
    #: `[labels, 2]`: the row and the column that each label is predicted from.
    label_location: "dict[str, Tensor]" = field(default_factory=dict)
    attention_mask: "dict[str, Tensor]" = field(default_factory=dict)
    #: With `num_negatives`: `[labels, num_negatives]`, for the labels of the items.
    negatives: "Tensor | None" = None


@dataclass
class LabelFunctionOutput:
    """What a label function of the user's returns."""

    sequence: "Tensor"
    labels: "Tensor"
    label_location: "Tensor | None" = None
    attention_mask: "Tensor | None" = None


@dataclass
class ItemData:
    item_ids: "Tensor | list[str] | None" = None
    #: Text that is neither tokenised nor mapped stays a list of strings.
    transformed_features: "dict[str, Tensor | list[str]]" = field(default_factory=dict)


@dataclass
class ItemTextData(ItemData):
    text_tokens: "Tensor | None" = None
    text_masks: "Tensor | None" = None
