"""A model for relations: an encoder in the manner of R-GCN, and the edge decoders."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from raydata.kinds.relations.decoders import EdgeDecoder
from raydata.kinds.relations.source import TrainingBatch

if TYPE_CHECKING:
    from raydata.kinds.relations.store import RelationStore


class RelationalModel(nn.Module):
    """Predicts links from node embeddings, which messages along the training edges refine.

    Args:
        data: A store of `kind: relations`.
        dim: The width of the embeddings.
        layers: The rounds of messages. Each passes over every training edge at every step, so use 0
            on a large graph.
        dropout: The rate of dropout.
        decoder: One decoder for all families. The default is what the store's config says.
    """

    sources: Tensor
    targets: Tensor
    kinds: Tensor
    shares: Tensor

    def __init__(
        self,
        data: "RelationStore",
        dim: int = 32,
        layers: int = 1,
        dropout: float = 0.0,
        decoder: str | None = None,
    ) -> None:
        super().__init__()
        self.counts = list(data.node_counts.values())
        self.nodes = nn.Parameter(torch.randn(sum(self.counts), dim) / dim**0.5)
        self.decoder = EdgeDecoder(data, dim, decoder)
        self.dropout = nn.Dropout(dropout)
        first = {name: sum(self.counts[:at]) for at, name in enumerate(data.node_counts)}
        lanes = [torch.zeros(2, 0, dtype=torch.long)]
        for (row, _, column), edges in (data.adjacency() if layers else {}).items():
            edges = edges + torch.tensor([[first[row]], [first[column]]])
            lanes += [edges, edges.flip(0)]
        sources, targets = torch.cat(lanes, dim=1)
        kinds = torch.repeat_interleave(torch.tensor([lane.shape[1] for lane in lanes]))
        shares = 1 / torch.bincount(targets, minlength=len(self.nodes)).clamp(min=1)[:, None]
        graph = {"sources": sources, "targets": targets, "kinds": kinds, "shares": shares}
        for name, value in graph.items():
            self.register_buffer(name, value, persistent=False)
        #: A diagonal matrix for each layer, relation and direction.
        self.gates = nn.Parameter(torch.randn(layers, len(lanes), dim))
        self.mixes = nn.ModuleList(nn.Linear(dim, dim) for _ in range(layers))

    def encode(self) -> tuple[Tensor, ...]:
        nodes: Tensor = self.nodes
        for gates, mix in zip(self.gates, self.mixes, strict=True):
            messages = nodes.index_select(0, self.sources) * gates.index_select(0, self.kinds)
            means = torch.zeros_like(nodes).index_add(0, self.targets, messages) * self.shares
            nodes = nodes + self.dropout(torch.tanh(mix(means)))
        return nodes.split(self.counts)

    def forward(self, batch: TrainingBatch) -> Tensor:
        return self.decoder(self.encode(), batch)

    def score_all(self, batch: TrainingBatch) -> Tensor:
        return self.decoder.score_all(self.encode(), batch)
