"""A model for the derived columns of videos."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raydata.core.errors import ConfigError
from raydata.models.columns import added_shapes, named_in_keys

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore


class ColumnProbe(nn.Module):
    """Predicts the labels of videos from derived or joined columns, such as an embedding.

    Args:
        data: A store of `kind: video`. With `keys: [embedding, label]` it decodes nothing.
        inputs: The columns that it reads, by default those that the store's `keys` name.
        feature_axis: The axis of a column's values that holds the features. It averages over the
            others, so that latents may have a shape for each bucket: use 0 for `[C, T, H, W]`.
        hidden: The width of each hidden layer.
        layers: The number of hidden layers. With none it is a linear probe.
    """

    def __init__(
        self,
        data: "VideoStore",
        inputs: Sequence[str] = (),
        feature_axis: int = -1,
        hidden: int = 256,
        layers: int = 0,
    ) -> None:
        super().__init__()
        shapes = added_shapes(data)
        self.inputs = list(inputs) or named_in_keys(data, shapes)
        if not shapes:
            raise ConfigError("`ColumnProbe` needs a column of numbers. `derive` or `join` one.")
        if not self.inputs or not set(self.inputs) <= shapes.keys():
            raise ConfigError(f"`ColumnProbe` needs `inputs` among: {', '.join(shapes)}")
        #: Of each input's features, in a batch.
        self.axes = []
        width = 0
        for name in self.inputs:
            shape = shapes[name] or (1,)
            axis = feature_axis if len(shape) > 1 else 0
            if not -len(shape) <= axis < len(shape):
                raise ConfigError(
                    f"{name!r} has the shape {list(shape)}, and so no `feature_axis` {axis}. Use "
                    f"one below {len(shape)}."
                )
            self.axes.append(1 + axis % len(shape))
            width += shape[axis]
        self.layers = nn.Sequential()
        for _ in range(layers):
            self.layers.extend([nn.Linear(width, hidden), nn.ReLU()])
            width = hidden
        self.layers.append(nn.Linear(width, data.num_classes or 1))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        features = []
        for name, axis in zip(self.inputs, self.axes, strict=True):
            values = batch[name].float()
            values = values[:, None] if values.ndim == 1 else values.movedim(axis, 1)
            features.append(values.reshape(*values.shape[:2], -1).mean(dim=2))
        scores: Tensor = self.layers(torch.cat(features, dim=1))
        return scores
