"""A model for graphs: GraphSAGE, after Hamilton, Ying and Leskovec (2017)."""

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.data.storage import NodeStorage

    from raydata.kinds.graphs.store import GraphStore


def _sum_into(values: Tensor, edges: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sum of each target's sources, and how many it has."""
    sums = values.new_zeros(count, values.shape[1])
    sums.index_add_(0, edges[1], values.index_select(0, edges[0]))
    return sums, torch.bincount(edges[1], minlength=count)[:, None]


class _Layer(nn.Module):
    def __init__(self, widths: list[int], out: int, ends: list[tuple[int, int]], gcn: bool) -> None:
        super().__init__()
        self.ends = ends
        self.gcn = gcn
        self.own = nn.ModuleList(nn.Linear(width, out) for width in widths)
        self.neighbours = nn.ModuleList(
            nn.Linear(widths[source], out, bias=False) for source, _ in ([] if gcn else ends)
        )

    def forward(self, nodes: list[Tensor], edges: list[Tensor]) -> list[Tensor]:
        projected = [linear(x) for linear, x in zip(self.own, nodes, strict=True)]
        totals = list(projected)
        counts = [torch.ones_like(x[:, :1]) for x in projected]
        for number, (source, target) in enumerate(self.ends):
            values = projected[source] if self.gcn else self.neighbours[number](nodes[source])
            sums, degrees = _sum_into(values, edges[number], len(projected[target]))
            totals[target] = totals[target] + (sums if self.gcn else sums / degrees.clamp(min=1))
            counts[target] = counts[target] + degrees * self.gcn
        return [total / count for total, count in zip(totals, counts, strict=True)]


class GraphSAGE(nn.Module):
    """GraphSAGE, with one layer for each hop of `num_neighbors`.

    A node type without features gets embeddings. A link's logit is the inner product of its ends'
    vectors, and an edge's label comes from an MLP.

    Args:
        data: A store of `kind: graph`.
        hidden: The width of the hidden layers.
        dropout: The rate of dropout between layers.
        aggregator: `mean` has separate weights for a node and for each relation's neighbours. `gcn`
            averages them together, which has fewer weights and suits graphs with few labels.
        normalize: Scale each node's features to length 1.
    """

    def __init__(
        self,
        data: "GraphStore",
        hidden: int = 64,
        dropout: float = 0.5,
        aggregator: Literal["mean", "gcn"] = "mean",
        normalize: bool = False,
    ) -> None:
        super().__init__()
        if aggregator not in ("mean", "gcn"):
            raise ValueError(f"aggregator={aggregator!r} is unknown; use mean or gcn")
        graph = data.graph
        outputs = data.num_classes or 1
        self.normalize = normalize
        self.dropout = nn.Dropout(dropout)
        self.seed_type = graph.seeds["type"]
        self.ends = [graph.ends_of(edges) for edges in graph.edges]
        # The first row is for nodes that the model has not seen, whose `n_id` is -1.
        self.embeddings = nn.ModuleDict(
            {
                str(number): nn.Embedding(nodes["count"] + 1, hidden, padding_idx=0)
                for number, nodes in enumerate(graph.nodes)
                if "x" not in nodes
            }
        )
        if data.config.num_negatives:  # inner products of vectors of length 1 saturate no loss
            for embedding in self.embeddings.values():
                embedding.weight.data /= hidden**0.5
        widths = [nodes["x"][0]["shape"][1] if "x" in nodes else hidden for nodes in graph.nodes]
        self.layers = nn.ModuleList()
        for hops_left in reversed(range(max(data.num_hops, 1))):
            out = hidden if hops_left or graph.seeds_are_edges else outputs
            self.layers.append(_Layer(widths, out, self.ends, aggregator == "gcn"))
            widths = [out] * len(widths)
        self.pairs = None
        self.of_edges = graph.seeds_are_edges
        if data.config.num_negatives:
            self.bias = nn.Parameter(torch.zeros(()))
        elif graph.seeds_are_edges:
            self.pairs = nn.Sequential(
                nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
            )

    def _inputs(self, number: int, store: "NodeStorage") -> Tensor:
        if str(number) in self.embeddings:
            return self.embeddings[str(number)](store.n_id + 1)
        x: Tensor = store.x.float()
        return nn.functional.normalize(x) if self.normalize else x

    def _encode(self, batch: "Data | HeteroData", layers: int) -> list[Tensor]:
        nodes = [self._inputs(number, store) for number, store in enumerate(batch.node_stores)]
        edges = [store.edge_index for store in batch.edge_stores]
        for depth, layer in enumerate(list(self.layers)[:layers]):
            nodes = layer([self.dropout(x.relu()) for x in nodes] if depth else nodes, edges)
        return nodes

    def embed(self, batch: "Data | HeteroData") -> Tensor:
        """The seed nodes' vectors: what is compared for edges, or else the last hidden layer."""
        layers = len(self.layers) if self.of_edges else max(len(self.layers) - 1, 1)
        stores = zip(self._encode(batch, layers), batch.node_stores, strict=True)
        return next(x[: store.batch_size] for x, store in stores if "batch_size" in store)

    def forward(self, batch: "Data | HeteroData") -> Tensor:
        nodes = self._encode(batch, len(self.layers))
        if not self.of_edges:
            return nodes[self.seed_type][: batch.node_stores[self.seed_type].batch_size]
        places = batch.edge_stores[self.seed_type].edge_label_index
        sources, targets = (
            nodes[end].index_select(0, rows)
            for end, rows in zip(self.ends[self.seed_type], places, strict=True)
        )
        if self.pairs is None:
            return (sources * targets).sum(dim=1) + self.bias
        return self.pairs(torch.cat([sources, targets], dim=1))
