"""A model for sequences: SASRec, after Kang and McAuley (2018)."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from raydata.kinds.sequences.batches import SequentialModelInputData, SequentialModuleLabelData
    from raydata.kinds.sequences.store import SequenceStore

    HistoryBatch = tuple[SequentialModelInputData, SequentialModuleLabelData]


class _Block(nn.Module):
    """Works on the real tokens alone. Histories are mostly short, so padding is most of a batch."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Linear(dim, 3 * dim)
        self.merge = nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.first_norm = nn.LayerNorm(dim)
        self.second_norm = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor, groups: list[tuple[Tensor, Tensor]], order: Tensor) -> Tensor:
        projected = self.project(tokens)
        attended = []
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
    classes = lengths.float().log2().ceil().clamp(min=3)
    groups = []
    seen = []
    for in_group in (classes == size for size in classes.unique()):
        steps = torch.arange(int(lengths[in_group].max()), device=lengths.device)
        real = steps < lengths[in_group, None]
        places = (starts[in_group, None] + steps) * real
        groups.append((places, real.flatten().nonzero()[:, 0]))
        seen.append(places[real])
    return groups, torch.cat(seen).argsort()


def join_features(features: list[Tensor]) -> Tensor:
    """`[items, all of their values]`, with 0 for those that are missing."""
    return torch.cat(
        [values[:, None] if values.ndim == 1 else values for values in features], 1
    ).nan_to_num()


class HistoryEncoder(nn.Module):
    """Causal self-attention over a history's items. It takes their features that are floats."""

    def add_encoder(
        self, data: "SequenceStore", dim: int, layers: int, heads: int, dropout: float, steps: int
    ) -> None:
        self.positions = nn.Embedding(steps, dim)
        self.entry = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        blank = data.item_features(np.zeros(data.item_width, np.int64))
        self.feature_names = [name for name, values in blank.items() if values.dtype.kind == "f"]
        width = sum(blank[name].size for name in self.feature_names)
        self.features = nn.Linear(width, dim, bias=False) if width else None
        for module in self.modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                nn.init.normal_(module.weight, std=0.02)

    def encode(self, items: Tensor, mask: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The states at some places, from a vector for each place of `mask` that is set."""
        lengths = mask.sum(1)
        starts = lengths.cumsum(0) - lengths
        tokens = self.entry(items + self.positions(mask.nonzero()[:, 1]))
        groups, order = _group_by_length(lengths, starts)
        for block in self.blocks:
            tokens = block(tokens, groups, order)
        states: Tensor = tokens.index_select(0, starts[rows] + columns)
        return states


class SASRec(HistoryEncoder):
    """Predicts the next item of a history by causal self-attention.

    It scores a history against the items' embeddings, to which their features are added.

    Args:
        data: A store of `kind: sequences`.
        dim: The width of the embeddings.
        layers: The number of attention blocks.
        heads: The number of attention heads.
        dropout: The rate of dropout.
        negatives: Train against this many random items. With 0 it trains against the batch's
            `negatives`, or without those against all items.
    """

    table: Tensor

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
        self.field = data.item_field
        self.negatives = negatives
        self.items = nn.Embedding(data.vocab_size, dim)
        self.add_encoder(data, dim, layers, heads, dropout, data.config.sequence_length)
        if negatives and data.config.num_negatives:
            raise ValueError("give either `negatives`, or the data's `num_negatives`")
        if self.features is not None:
            if data.item_width > 1:
                raise ValueError("digits have no features; use SemanticSASRec")
            features = data.item_features(np.arange(data.vocab_size))
            table = join_features([torch.from_numpy(features[name]) for name in self.feature_names])
            self.register_buffer("table", table, persistent=False)

    def _vectors(self) -> Tensor:
        return (
            self.items.weight
            if self.features is None
            else self.items.weight + self.features(self.table)
        )

    def _states(self, batch: "HistoryBatch", vectors: Tensor) -> Tensor:
        """The state at each label's place."""
        inputs, targets = batch
        assert inputs.mask is not None
        tokens = inputs.transformed_sequences[self.field][inputs.mask.bool()].long()
        items = functional.embedding(tokens, vectors)
        return self.encode(items, inputs.mask, *targets.label_location[self.field].T)

    def forward(self, batch: "HistoryBatch") -> Tensor:
        vectors = self._vectors()
        return self._states(batch, vectors) @ vectors.T

    def next_digit(self, batch: "HistoryBatch") -> Callable[[Tensor, Tensor], Tensor]:
        """With semantic ids. No digit depends on those before it."""
        logits = self(batch)
        return lambda labels, prefixes: logits[labels + prefixes.shape[1]]

    def loss(self, batch: "HistoryBatch") -> Tensor:
        labels = batch[1].labels[self.field].long()
        negatives = batch[1].negatives
        if not self.negatives and negatives is None:
            return functional.cross_entropy(self(batch), labels, reduction="none")
        vectors = self._vectors()
        states = self._states(batch, vectors)
        if negatives is None:
            drawn = torch.randint(len(vectors), (self.negatives,), device=labels.device)
            rivals = states @ functional.embedding(drawn, vectors).T
        else:
            rivals = (functional.embedding(negatives.long(), vectors) @ states[:, :, None])[:, :, 0]
        positives = (states * functional.embedding(labels, vectors)).sum(1)
        return torch.logaddexp(positives, rivals.logsumexp(1)) - positives
