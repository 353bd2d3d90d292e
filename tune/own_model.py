"""A model of your own: plain torch, with no Ray code. `own_model.yaml` sweeps over it."""

from typing import Any

from torch import Tensor, nn


class Smoothed(nn.Module):
    def __init__(self, data: Any, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.linear = nn.Linear(len(data.feature_names), len(data.classes))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.linear(batch["features"])

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        """Optional: one loss for each sample, in place of the usual one."""
        return nn.functional.cross_entropy(
            self(batch), batch["target"], reduction="none", label_smoothing=self.smoothing
        )

    def metrics(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Optional: values for each sample. A metric is their mean over the split."""
        return {"confidence": self(batch).softmax(dim=1).amax(dim=1)}
