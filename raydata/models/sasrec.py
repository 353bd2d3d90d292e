"""A model for sequences: SASRec, after Kang and McAuley (2018)."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from raydata.sequences.store import SequenceStore


class _Block(nn.Module):
    """Works on the real tokens alone. Histories are mostly short, so padding is most of a batch."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.project, self.merge = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, tokens: Tensor, groups: list[tuple[Tensor, Tensor]], order: Tensor) -> Tensor:
        projected, attended = self.project(tokens), []
        for places, real in groups:
            padded = functional.embedding(places, projected).unflatten(2, (3, self.heads, -1))
            # Padding is on the right, so a causal mask hides it too.
            queries, keys, values = padded.permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            attended.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, real))
        merged = self.merge(torch.cat(attended).index_select(0, order))
        tokens = self.first_norm(tokens + self.dropout(merged))
        result: Tensor = self.second_norm(tokens + self.dropout(self.feed(tokens)))
        return result


def _group_by_length(lengths: Tensor, starts: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Rows within a factor of two in length attend together.

    Gives each group's token numbers as a padded matrix, with the cells that are real, and the
    order that puts all groups' tokens back.
    """
    classes, groups, seen = lengths.float().log2().ceil().clamp(min=3), [], []
    for own in (classes == size for size in classes.unique()):
        steps = torch.arange(int(lengths[own].max()), device=lengths.device)
        real = steps < lengths[own, None]
        places = (starts[own, None] + steps) * real
        groups.append((places, real.flatten().nonzero()[:, 0]))
        seen.append(places[real])
    return groups, torch.cat(seen).argsort()


class SASRec(nn.Module):
    """Causal self-attention over a history, scored against the items' own embeddings.

    Args:
        negatives: train against this many random items; against all of them if 0.
    """

    def __init__(
        self,
        data: "SequenceStore",
        dim: int = 64,
        layers: int = 2,
        heads: int = 2,
        dropout: float = 0.3,
        negatives: int = 0,
    ) -> None:
        super().__init__()
        self.field, self.negatives = data.item_field, negatives
        self.items = nn.Embedding(data.vocab_size, dim)
        self.positions = nn.Embedding(data.config.sequence_length, dim)
        self.entry = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        for module in self.modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                nn.init.normal_(module.weight, std=0.02)

    def _states(self, batch: Any) -> Tensor:
        """The state at each label's place."""
        inputs, targets = batch
        lengths = inputs.mask.sum(1)
        starts = lengths.cumsum(0) - lengths
        rows, columns = inputs.mask.nonzero().T
        tokens = self.items(inputs.transformed_sequences[self.field][rows, columns].long())
        tokens = self.entry(tokens + self.positions(columns))
        groups, order = _group_by_length(lengths, starts)
        for block in self.blocks:
            tokens = block(tokens, groups, order)
        rows, columns = targets.label_location[self.field].T
        return tokens.index_select(0, starts[rows] + columns)

    def forward(self, batch: Any) -> Tensor:
        return self._states(batch) @ self.items.weight.T

    def loss(self, batch: Any) -> Tensor:
        labels = batch[1].labels[self.field].long()
        if not self.negatives:
            return functional.cross_entropy(self(batch), labels, reduction="none")
        states = self._states(batch)
        drawn = torch.randint(self.items.num_embeddings, (self.negatives,), device=labels.device)
        own = (states * self.items(labels)).sum(1)
        return torch.logaddexp(own, (states @ self.items(drawn).T).logsumexp(1)) - own
