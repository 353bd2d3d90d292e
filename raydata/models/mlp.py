"""A model for tables."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from raydata.tables.store import TableStore


class MLP(nn.Module):
    def __init__(
        self, data: "TableStore", hidden: int = 64, layers: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.layers, width = nn.Sequential(), len(data.feature_names)
        for _ in range(layers):
            self.layers.extend([nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout)])
            width = hidden
        self.layers.append(nn.Linear(width, len(data.classes) or 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        scores: Tensor = self.layers(batch["features"])
        return scores
