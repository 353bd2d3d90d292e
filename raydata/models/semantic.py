"""A model for histories of semantic ids."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from raydata.models.sasrec import HistoryEncoder, join_features

if TYPE_CHECKING:
    from raydata.kinds.sequences.store import SequenceStore
    from raydata.models.sasrec import HistoryBatch


class SemanticSASRec(HistoryEncoder):
    """SASRec for semantic ids, in which an item is the sum of its digits' embeddings.

    It has no weights for single items. A small network gives the next item's digits one by one,
    each from those before it.

    Args:
        data: A store of `kind: sequences`, with a `semantic_id_map`.
        dim: The width of the embeddings.
        layers: The number of attention blocks.
        heads: The number of attention heads.
        dropout: The rate of dropout.
        hidden: The width of the network that gives the digits.
    """

    def __init__(
        self,
        data: "SequenceStore",
        dim: int = 64,
        layers: int = 2,
        heads: int = 2,
        dropout: float = 0.2,
        hidden: int = 256,
    ) -> None:
        super().__init__()
        self.field = data.item_field
        self.width = data.item_width
        self.tokens = data.vocab_size
        self.digits = nn.Embedding(self.width * self.tokens, dim)
        self.add_encoder(
            data, dim, layers, heads, dropout, data.config.sequence_length // self.width
        )
        self.context = nn.Linear(dim, self.width * hidden)
        self.prefixes = nn.Embedding(self.width * self.tokens, hidden)
        self.mix = nn.Sequential(nn.GELU(), nn.Linear(hidden, hidden), nn.GELU())
        self.outputs = nn.ModuleList(nn.Linear(hidden, self.tokens) for _ in range(self.width))

    def _by_level(self, digits: Tensor) -> Tensor:
        return digits.long() + self.tokens * torch.arange(digits.shape[-1], device=digits.device)

    def _contexts(self, batch: "HistoryBatch") -> Tensor:
        """`[items asked for, width, hidden]`."""
        inputs, targets = batch
        assert inputs.mask is not None
        count = inputs.mask.shape[1] // self.width
        mask = inputs.mask[:, :: self.width][:, :count]
        digits = inputs.transformed_sequences[self.field][:, : count * self.width]
        real = mask.bool()
        items = self.digits(self._by_level(digits.unflatten(1, (count, -1))[real])).sum(1)
        if self.features is not None:
            features = [inputs.transformed_sequences[name][real] for name in self.feature_names]
            items = items + self.features(join_features(features))
        rows, columns = targets.label_location[self.field][:: self.width].T
        contexts: Tensor = self.context(self.encode(items, mask, rows, columns // self.width))
        return contexts.unflatten(1, (self.width, -1))

    def _logits(self, contexts: Tensor, prefixes: Tensor) -> Tensor:
        told = self.prefixes(self._by_level(prefixes)).sum(1)
        logits: Tensor = self.outputs[prefixes.shape[1]](self.mix(contexts + told))
        return logits

    def forward(self, batch: "HistoryBatch") -> Tensor:
        contexts = self._contexts(batch)
        labels = batch[1].labels[self.field].view(-1, self.width)
        levels = [self._logits(contexts[:, at], labels[:, :at]) for at in range(self.width)]
        return torch.stack(levels, dim=1).flatten(0, 1)

    def next_digit(self, batch: "HistoryBatch") -> Callable[[Tensor, Tensor], Tensor]:
        contexts = self._contexts(batch)

        def ask(labels: Tensor, prefixes: Tensor) -> Tensor:
            return self._logits(contexts[labels // self.width, prefixes.shape[1]], prefixes)

        return ask
