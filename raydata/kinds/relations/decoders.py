"""Scores edges from the representations of their nodes."""

import typing
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from raydata.core.errors import ConfigError, suggest
from raydata.kinds.relations.config import Decoder
from raydata.kinds.relations.source import TrainingBatch
from raydata.kinds.relations.store import RelationStore

#: `[nodes, dim]` for each node type: in the store's order, or by name.
Representations = Sequence[Tensor] | Mapping[str, Tensor]


class _Family(nn.Module):
    """Every decoder scores an edge as `row @ M @ column`. They differ in a relation's `M`."""

    def __init__(self, kind: str, relations: int, dim: int) -> None:
        super().__init__()
        kinds = typing.get_args(Decoder)
        if kind not in kinds:
            raise ConfigError(f"{kind!r} is no decoder; {suggest(kind, kinds)}")
        self.kind = kind
        if kind in ("distmult", "dedicom"):
            self.diagonals = nn.Parameter(1 + 0.1 * torch.randn(relations, dim))
        if kind in ("bilinear", "dedicom"):
            count = relations if kind == "bilinear" else 1
            self.matrices = nn.Parameter(torch.randn(count, dim, dim) / dim**0.5)

    def forward(self, rows: Tensor, relation: int, back: bool) -> Tensor:
        """`rows @ M`, with `M` transposed going back, so that both directions score alike."""
        if self.kind == "inner_product":
            return rows
        if self.kind == "distmult":
            return rows * self.diagonals[relation]
        matrix = self.matrices[relation if self.kind == "bilinear" else 0]
        matrix = matrix.T if back else matrix
        if self.kind == "bilinear":
            return rows @ matrix
        return (rows * self.diagonals[relation]) @ matrix * self.diagonals[relation]


class EdgeDecoder(nn.Module):
    """A torch module that scores the edges of a `TrainingBatch` from the vectors of their nodes.

    Args:
        data: A store of `kind: relations`.
        dim: The width of the nodes' vectors.
        decoders: `inner_product`, `distmult`, `bilinear` or `dedicom` for all families, or a dict
            of these by family name. The default is what the store's config says.
    """

    def __init__(
        self, data: RelationStore, dim: int, decoders: str | Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        names = [family.name for family in data.families]
        chosen = dict.fromkeys(names, decoders) if isinstance(decoders, str) else decoders or {}
        if unknown := sorted(chosen.keys() - set(names)):
            raise ConfigError(f"`decoders` names {unknown[0]!r}; {suggest(unknown[0], names)}")
        self.node_types = list(data.node_counts)
        self.families = nn.ModuleList(
            _Family(chosen.get(family.name, family.decoder), len(family.relation_types), dim)
            for family in data.families
        )

    def _sides(self, nodes: Representations, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        tables = [nodes[name] for name in self.node_types] if isinstance(nodes, Mapping) else nodes
        family = self.families[batch.relation_family_index]
        rows = tables[batch.node_type_row].index_select(0, batch.edges[:, 0])
        return family(rows, batch.relation_type_index, batch.back), tables[batch.node_type_column]

    def forward(self, nodes: Representations, batch: TrainingBatch) -> Tensor:
        """Return a logit for each edge of `batch`.

        `nodes` has a `[nodes, dim]` tensor for each node type, by name or in the store's order.
        """
        rows, columns = self._sides(nodes, batch)
        return (rows * columns.index_select(0, batch.edges[:, 1])).sum(dim=1)

    def score_all(self, nodes: Representations, batch: TrainingBatch) -> Tensor:
        """Score each edge's source against every node that it could lead to.

        `nodes` and `batch` are as for `forward`, and the result is `[B, destinations]`.
        """
        rows, columns = self._sides(nodes, batch)
        return rows @ columns.T
