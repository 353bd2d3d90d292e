"""The right answer among many: the next item of a history, or the other end of an edge."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from scipy import special

from raydata.core.errors import ConfigError, RunError
from raydata.core.loader.tensors import to_numpy
from raydata.tasks.base import (
    Column,
    LearningTask,
    Outcomes,
    PredictedColumns,
    as_vector,
    auroc,
    average_precision,
    binary_losses,
    mean,
    require_shape,
    shape_of,
)

if TYPE_CHECKING:
    from torch import Tensor

Scores = TypeVar("Scores", np.ndarray, "Tensor")

EMBEDDING = Column("embedding", pa.list_(pa.float64()))
_AT_K = re.compile(r"(recall|ndcg)@([1-9]\d*)")
_HITS_AT_K = re.compile(r"hits@([1-9]\d*)")
_USUAL_HITS = 10
_LOGITS = "a logit for each edge"


def tied_rank(ahead: np.ndarray, equal: np.ndarray) -> np.ndarray:
    """The rank of an answer, from the candidates that score higher and those that score the same.

    The answer itself counts among the `equal`. A tie takes the mean of its ranks, so a model that
    scores everything alike gains nothing.
    """
    return np.asarray(ahead + (equal + 1) / 2, np.float64)


def rank_among(scores: Scores, of_answer: Scores) -> np.ndarray:
    """The `tied_rank` of each row's answer, whose score is one of the row's. NaN is no rival."""
    ahead = (scores > of_answer[:, None]).sum(1)
    equal = (scores == of_answer[:, None]).sum(1)
    return tied_rank(to_numpy(ahead), to_numpy(equal))


class RankedItems(NamedTuple):
    """How a model did on each event. Semantic ids take a search to rank, so the view finds this."""

    losses: np.ndarray
    #: Infinity for an item that is never recommended. None if the labels are no whole items.
    ranks: np.ndarray | None


@dataclass(frozen=True)
class ItemRanking(LearningTask):
    """The output has a score for each token at each label, and a target is the right token."""

    vocab_size: int
    #: The metrics that the sweep names, which may have any K.
    wanted: Collection[str]
    #: Whether the labels are whole items. If not, there is only the loss.
    has_ranks: bool

    @staticmethod
    def needs_ranks(metric: str) -> bool:
        return bool(_AT_K.fullmatch(metric)) or metric in ("mrr", "accuracy")

    @property
    def metrics(self) -> tuple[str, ...]:
        if not self.has_ranks:
            return ("loss",)
        usual = ("recall@10", "ndcg@10", "recall@5", "ndcg@5", "mrr", "accuracy", "loss")
        others = filter(_AT_K.fullmatch, sorted(self.wanted))
        return tuple(dict.fromkeys((*usual, *others)))

    @property
    def largest_k(self) -> int:
        return max(int(match[2]) for match in map(_AT_K.fullmatch, self.metrics) if match)

    def loss(self, output: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        shape = (len(targets), self.vocab_size)
        require_shape(output, shape, "for each label, a score for each token")
        return cross_entropy(output, targets, reduction="none")

    def outcomes(self, output: RankedItems, targets: None = None) -> Outcomes:
        if output.ranks is None:
            return {"loss": output.losses}
        return {"rank": output.ranks, "loss": output.losses}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        loss = mean(outcomes["loss"])
        if math.isnan(loss) or not self.has_ranks:
            return dict.fromkeys(self.metrics, loss)
        ranks = outcomes["rank"]
        values = {"mrr": mean(1 / ranks), "accuracy": mean(ranks <= 1), "loss": loss}
        for match in filter(None, map(_AT_K.fullmatch, self.metrics)):
            gains = 1 if match[1] == "recall" else 1 / np.log2(ranks + 1)
            values[match[0]] = mean((ranks <= int(match[2])) * gains)
        return {name: values[name] for name in self.metrics}

    def answer_columns(self) -> list[Column]:
        return [
            Column("rank", pa.int64(), required=True),
            Column("prediction", required=True),
            Column("probability", pa.float64(), required=True),
            Column("by_popularity", pa.bool_(), required=True),
        ]


class LinkPrediction(LearningTask):
    """The output has a logit for each edge. Its target is 1 if it exists, and 0 for a negative."""

    def loss(self, output: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        logits = as_vector(output, len(targets), _LOGITS)
        return binary_cross_entropy_with_logits(logits, targets, reduction="none")

    def describe(self, output: object, rows: int, top_k: int | None = None) -> PredictedColumns:
        return {"probability": special.expit(edge_logits(output, rows).astype(np.float64))}

    def answer_columns(self) -> list[Column]:
        """Those of pairs, of best targets and of embeddings. An answer has some of them."""
        return [
            Column("rank", pa.int64()),
            Column("prediction"),
            Column("probability", pa.float64()),
            EMBEDDING,
        ]


class PooledLinks(LinkPrediction):
    """Edges and negatives come in any order, and `mrr` is left to `whole_split_metrics`.

    Args:
        directions: how many times each edge is scored.
    """

    metrics = ("auroc", "average_precision", "accuracy", "loss", "mrr")

    def __init__(self, wanted: Collection[str], directions: int) -> None:
        self.required_methods = ("score_all",) if "mrr" in wanted else ()
        self._directions = directions

    def outcomes(self, output: object, targets: "Tensor") -> Outcomes:
        return {"logit": edge_logits(output, len(targets)), "true": to_numpy(targets) > 0}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        metrics = _separation(outcomes["logit"], outcomes["true"])
        is_right = (outcomes["logit"] > 0) == outcomes["true"]
        metrics["accuracy"] = math.nan if math.isnan(metrics["loss"]) else mean(is_right)
        return metrics

    def count_samples(self, outcomes: Outcomes) -> int:
        """Neither its negatives nor its reverse make an edge count for more."""
        return int(outcomes["true"].sum()) // self._directions


@dataclass(frozen=True)
class RankedLinks(LinkPrediction):
    """Each edge is ranked among negatives of its own.

    A batch has its edges first, then the first negative of each, then the second, and so on.
    """

    #: The metrics that the sweep names, which may have any K.
    wanted: Collection[str]
    #: How many an edge has in evaluation.
    negatives: int

    @staticmethod
    def needs_ranks(metric: str) -> bool:
        return metric.startswith(("mrr", "hits@"))

    def _hits(self, negatives: int) -> dict[str, int]:
        """Each metric `hits@K` that so many negatives allow, and its K."""
        asked = (int(match[1]) for match in map(_HITS_AT_K.fullmatch, self.wanted) if match)
        return {f"hits@{k}": k for k in sorted({_USUAL_HITS, *asked}) if k <= negatives}

    @property
    def metrics(self) -> tuple[str, ...]:
        hits = self._hits(self.negatives)
        for name in self.wanted:
            if name.startswith("hits@") and name not in hits:
                raise ConfigError(
                    f"{name} needs a K from 1 to the {self.negatives} negatives that an edge is "
                    "ranked among. Raise `num_eval_negatives`."
                )
        return ("auroc", "average_precision", "mrr", *hits, "loss")

    def outcomes(self, output: object, targets: "Tensor") -> Outcomes:
        """A row of logits for each edge: its own, and then those of its negatives."""
        edges = np.count_nonzero(to_numpy(targets))
        return {"logits": edge_logits(output, len(targets)).reshape(-1, edges).T}

    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        logits = outcomes["logits"]
        edges, width = logits.shape
        metrics = _separation(logits.reshape(-1), np.tile(np.arange(width) == 0, edges))
        ranks = rank_among(logits, logits[:, 0])
        undefined = np.where(np.isnan(logits).any(1), np.nan, 0)
        metrics["mrr"] = mean(1 / ranks + undefined)
        for name, k in self._hits(negatives=width - 1).items():
            metrics[name] = mean((ranks <= k) + undefined)
        return metrics


def edge_logits(output: object, edges: int) -> np.ndarray:
    return to_numpy(as_vector(output, edges, _LOGITS))


def _separation(logits: np.ndarray, is_true: np.ndarray) -> dict[str, float]:
    """How well the logits tell edges from negatives."""
    logits = logits.astype(np.float64)
    return {
        "auroc": auroc(logits, is_true),
        "average_precision": average_precision(logits, is_true),
        "loss": mean(binary_losses(logits, is_true)),
    }


def best_targets(logits: np.ndarray, targets: np.ndarray, ids: pa.Array, count: int) -> pa.Table:
    """The predictions that list the best of some `targets`, given the logit of each."""
    logits = logits.astype(np.float64)
    if np.isnan(logits).any():
        raise RunError("The model gave NaN, so nothing can be ranked. Check its inputs.")
    best = np.arange(len(logits))
    if len(logits) > count:
        best = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    best = best[np.argsort(-logits[best], kind="stable")][:count]
    return pa.table(
        {
            "rank": 1 + np.arange(len(best)),
            "prediction": ids.take(targets[best]),
            "probability": special.expit(logits[best]),
        }
    )


def beside_queries(queries: pa.Table, answers: list[pa.Table]) -> pa.Table:
    """One table, in which each row of `queries` is repeated beside each row of its answer."""
    lengths = [answer.num_rows for answer in answers]
    repeated = queries.take(np.arange(len(answers)).repeat(lengths))
    joined = pa.concat_tables(answers)
    names = repeated.column_names + joined.column_names
    return pa.table(repeated.columns + joined.columns, names=names)


def embedding_table(ids: pa.Array, vectors: object) -> pa.Table:
    shape = shape_of(vectors)
    width = shape[-1] if shape else 1
    require_shape(vectors, (len(ids), width), "a vector for each node")
    values = pa.array(to_numpy(vectors).reshape(-1))
    offsets = np.arange(len(ids) + 1) * width
    return pa.table({"id": ids, EMBEDDING.name: pa.LargeListArray.from_arrays(offsets, values)})
