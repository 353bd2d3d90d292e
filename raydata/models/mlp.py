"""A model for tables."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from raydata.core.errors import ConfigError

if TYPE_CHECKING:
    from raydata.kinds.tables.store import TableStore


class MLP(nn.Module):
    """A multilayer perceptron for the rows of a table.

    Args:
        data: A store of `kind: table`.
        hidden: The width of each hidden layer.
        layers: The number of hidden layers.
        dropout: The rate of dropout after each of them.
        id_dim: The width of the embedding of each of the `id_columns`. An unknown id gets zeros.
    """

    def __init__(
        self,
        data: "TableStore",
        hidden: int = 64,
        layers: int = 2,
        dropout: float = 0.0,
        id_dim: int = 16,
    ) -> None:
        super().__init__()
        if data.config.missing == "keep":
            raise ConfigError("`MLP` cannot take NaN. Remove `missing: keep`, or use trees.")
        self.layers = nn.Sequential()
        width = len(data.feature_names)
        self.embeddings = nn.ModuleList()
        for count in data.id_counts:
            embedding = nn.Embedding(count, id_dim, padding_idx=0)
            embedding.weight.data *= 0.01  # or an id that is seen once stays mostly noise
            self.embeddings.append(embedding)
            width += id_dim
        for _ in range(layers):
            self.layers.extend([nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout)])
            width = hidden
        self.layers.append(nn.Linear(width, len(data.classes) or 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        vectors = [embed(batch["ids"][:, column]) for column, embed in enumerate(self.embeddings)]
        scores: Tensor = self.layers(torch.cat([batch["features"], *vectors], dim=1))
        return scores
