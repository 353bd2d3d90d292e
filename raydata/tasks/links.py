"""Link prediction, which graphs and relations share."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.errors import RunError
from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import require_shape
from raydata.tasks.jobs import Column
from raydata.tasks.metrics import auroc, average_precision, mean

_USUAL_HITS = 10
EMBEDDING = Column("embedding", pa.list_(pa.float64()))


def checked(output: Any, edges: int) -> Any:
    if tuple(getattr(output, "shape", ())) == (edges, 1):
        output = output[:, 0]
    require_shape(output, (edges,), "a logit for each edge")
    return output


def loss(output: Any, targets: Any) -> Any:
    from torch.nn.functional import binary_cross_entropy_with_logits

    logits = checked(output, len(targets))
    return binary_cross_entropy_with_logits(logits, targets, reduction="none")


def summarise(logits: np.ndarray, true: np.ndarray) -> dict[str, float]:
    logits = logits.astype(np.float64)
    return {
        "auroc": auroc(logits, true),
        "average_precision": average_precision(logits, true),
        "loss": mean(np.logaddexp(0, np.where(true, -logits, logits))),
    }


def hits_of(wanted: Collection[str]) -> list[int]:
    """Each K of the metrics `hits@K`."""
    named = (re.fullmatch(r"hits@([1-9]\d*)", name) for name in wanted)
    return sorted({_USUAL_HITS, *(int(match[1]) for match in named if match)})


def summarise_ranks(logits: np.ndarray, hits: list[int]) -> dict[str, float]:
    """Each row has a positive and then its negatives. A tie takes the mean of its ranks."""
    own = logits[:, :1]
    rivals = logits[:, 1:]
    ranks = 1 + (rivals > own).sum(1) + (rivals == own).sum(1) / 2
    undefined = np.where(np.isnan(logits).any(1), np.nan, 0)
    found = {f"hits@{k}": mean((ranks <= k) + undefined) for k in hits if k <= rivals.shape[1]}
    return {"mrr": mean(1 / ranks + undefined), **found}


def best_targets(logits: Any, targets: np.ndarray, ids: pa.Array, count: int) -> dict[str, Any]:
    """The columns that list the best of some `targets`, given the logit of each."""
    logits = to_numpy(logits).astype(np.float64)
    if np.isnan(logits).any():
        raise RunError("The model gave NaN, so nothing can be ranked. Check its inputs.")
    best = np.arange(len(logits))
    if len(logits) > count:
        best = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    best = best[np.argsort(-logits[best], kind="stable")][:count]
    return {
        "rank": 1 + np.arange(len(best)),
        "prediction": ids.take(targets[best]),
        "probability": special.expit(logits[best]),
    }


def answer_columns() -> list[Column]:
    """Those of pairs, of best targets and of embeddings. An answer has some of them."""
    return [
        Column("rank", pa.int64()),
        Column("prediction"),
        Column("probability", pa.float64()),
        EMBEDDING,
    ]


def embedding_table(ids: pa.Array, vectors: Any) -> pa.Table:
    shape = tuple(getattr(vectors, "shape", ()))
    require_shape(vectors, (len(ids), shape[-1] if shape else 1), "a vector for each node")
    values = pa.array(to_numpy(vectors).reshape(-1))
    offsets = np.arange(len(ids) + 1) * shape[1]
    return pa.table({"id": ids, EMBEDDING.name: pa.LargeListArray.from_arrays(offsets, values)})
