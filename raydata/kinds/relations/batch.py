"""What a loader of relations yields."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass
class TrainingBatch:
    """Edges of one relation type, in one direction. Each positive is followed by its negatives."""

    relation_family_index: int
    relation_type_index: int
    #: The types of `edges[:, 0]` and `edges[:, 1]`, which are swapped in a backward batch.
    node_type_row: int
    node_type_column: int
    back: bool
    #: int64 `[B, 2]`.
    edges: "torch.Tensor"
    #: float32 `[B]`: 1 for a positive and 0 for a negative.
    targets: "torch.Tensor"
