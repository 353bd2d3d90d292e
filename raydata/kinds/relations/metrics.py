"""Measures of link prediction."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from raydata.core.arrays import ranges, unpack
from raydata.kinds.relations.source import TrainingBatch, head_of
from raydata.kinds.relations.store import RelationStore

_SCORES_AT_ONCE = 1 << 24


def filtered_mrr(
    data: RelationStore,
    score_all: Callable[[TrainingBatch], torch.Tensor],
    split: str = "test",
    device: Any = "cpu",
) -> float:
    """The mean reciprocal rank of a split's heads and tails, among nodes that make no true edge.

    `score_all` gives `[B, destinations]`, as `EdgeDecoder.score_all` does. A tie takes the mean of
    its ranks, so a model that scores everything alike gains nothing.
    """
    data.require_split(split)
    reciprocals = []
    for batch, known in _queries(data, split):
        sources, answers = batch.edges.numpy().T
        low, high = (np.searchsorted(known, (sources + after) << 32) for after in (0, 1))
        rows = np.repeat(np.arange(len(low)), high - low)
        _, true = unpack(known[ranges(low, high - low)])
        batch.edges = batch.edges.to(device)
        with torch.no_grad():
            scores = score_all(batch).cpu()
        if scores.isnan().any():
            return float("nan")
        own = scores[np.arange(len(low)), answers][:, None]
        rivals = torch.ones_like(scores, dtype=torch.bool)
        rivals[rows, true] = False
        ahead = ((scores > own) & rivals).sum(1) + ((scores == own) & rivals).sum(1) / 2
        reciprocals.append(1 / (1 + ahead.double()))
    return float(torch.cat(reciprocals).mean())


def _queries(data: RelationStore, split: str) -> Iterator[tuple[TrainingBatch, np.ndarray]]:
    step = max(1, _SCORES_AT_ONCE // max(data.node_counts.values()))
    for number, relation in enumerate(data.arrays.relations):
        for back in (False, True):
            keys = data.arrays.positives(number, split, back)
            for start in range(0, len(keys), step):
                edges = torch.from_numpy(np.stack(unpack(keys[start : start + step]), 1)).long()
                batch = TrainingBatch(*head_of(relation, back), edges, torch.ones(len(edges)))
                yield batch, data.arrays.known(number, "test", back)
