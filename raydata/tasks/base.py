"""The contract of an objective. Nothing here imports torch, which estimators do without."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, RunError
from raydata.core.loader.tensors import to_numpy
from raydata.core.store.ingestion import Ingestion
from raydata.tasks import sent_files
from raydata.tasks.decisions import Decision
from raydata.tasks.jobs import Column, Job, Plan, TrainedModel
from raydata.tasks.metrics import mean

if TYPE_CHECKING:
    from raydata.tasks.supervised import Supervised

#: Values with one entry for each example. Joined over batches and ranks, they give exact metrics.
Outcomes = dict[str, np.ndarray]

#: For each way of knowing a sample again, such as by its name or its bytes, a uint64 for each.
SampleKeys = dict[str, np.ndarray]

#: The outcome that names the source of each sample that could not be read.
UNREADABLE = "unreadable"
#: Marks the outcomes that a model's own `metrics` method gave.
_OWN = "own:"


class Incomparable(InputError):
    """A trained model cannot be applied to this data."""


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on a split, and what they rest on."""

    metrics: dict[str, float]
    #: The labelled samples that were read, and their classes.
    samples: int
    classes: frozenset[str]
    #: The source of each sample that was not.
    unreadable: list[str]


class Objective(ABC):
    """What it means to train, judge and serve a model on one kind of data.

    It is all that a sweep knows of a kind. It is made anew in each process, and keeps no state.

    Args:
        data: the store.
        wanted: the metrics that the sweep names. A costly one may be left out unless it is here.
        exclude_seen: whether a ranking leaves out what the model was shown.
    """

    #: Whether a trained model reads its store to predict.
    needs_store: ClassVar[bool] = False
    #: Batch options that a trial may vary in training, but that decide what it is judged on.
    judged_by: ClassVar[tuple[str, ...]] = ()
    #: Keys of the data config that a sweep also takes at its top level.
    sweep_keys: ClassVar[tuple[str, ...]] = ()
    #: Whether `translate` and `plan_predictions` apply a trained model's `transform`.
    applies_transform: bool = False
    #: Whether a request to a served model is rows of a file, and not the paths of files.
    takes_rows: bool = False
    #: The metrics of which less is better.
    minimised: ClassVar[tuple[str, ...]] = ("loss", "rmse", "mae")
    #: For two classes, how scores become a prediction.
    decision = Decision()

    def __init__(self, data: Any, wanted: Collection[str] = (), exclude_seen: bool = True) -> None:
        self.data = data
        self.wanted = wanted
        self.exclude_seen = exclude_seen

    @classmethod
    @abstractmethod
    def given_splits(cls, config: Any, run: Ingestion) -> set[str]:
        """The splits that the files have, whatever the config's ratios.

        It is asked before the ingest, so `run` serves to list files and not to write shards.
        """

    @classmethod
    def ratios(cls, config: Any) -> tuple[float, float]:
        """The fractions that the config holds out for `val` and `test`."""
        return config.val_ratio, config.test_ratio

    @classmethod
    def with_ratios(cls, config: Any, val: float, test: float) -> dict[str, Any]:
        """The keys to set for those fractions, and whatever else training needs."""
        return {"val_ratio": val, "test_ratio": test}

    def with_decision(self, decision: Decision) -> Self:
        changed = copy.copy(self)
        changed.decision = decision
        return changed

    def decision_for(self, trained: "Objective") -> Decision:
        """That of a trained model, for metrics that mean what they mean here."""
        return trained.decision

    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The built-in ones, the default first. A `ConfigError` if there is nothing to learn."""

    def is_minimised(self, metric: str) -> bool:
        return metric in self.minimised

    def counts_misses(self, metric: str) -> bool:
        """Whether a sample that cannot be read counts against it. If not, its gates fail."""
        return False

    def averages_classes(self, metric: str) -> bool:
        """Whether it is a mean over classes, so that a gate needs samples of each."""
        return False

    @property
    def required_methods(self) -> tuple[str, ...]:
        """The methods that a torch model must have besides `forward`."""
        return ()

    @property
    def classifier(self) -> "Supervised | None":
        """What gives each example's class, if an example has just one."""
        return None

    @property
    def for_evaluation(self) -> Any:
        """The store, with options under which no result depends on the number of ranks."""
        return self.data

    @abstractmethod
    def size(self, batch: Any) -> int:
        """The number of examples in one rank's batch. If it is 0, no model sees the batch."""

    def loss(self, output: Any, batch: Any) -> Any:
        """A tensor with one loss for each example, from what `forward` returned.

        An objective without one lists `loss` in `required_methods`.
        """
        raise NotImplementedError

    @abstractmethod
    def judge(self, model: Any, batch: Any) -> Outcomes:
        """Run the model on a batch, and give what `summarise` needs to know of each example.

        An example's outcome must not depend on the rest of its batch. Gradients are off.
        """

    @abstractmethod
    def summarise(self, outcomes: Outcomes) -> dict[str, float]:
        """The `metrics` of a split, from all of its outcomes, in whatever order they come.

        A metric that they leave undefined is NaN.
        """

    def outcomes(self, model: Any, batch: Any) -> Outcomes:
        """Those of `judge`, and those of the model's own `metrics` method."""
        if not self.size(batch):
            return {}
        own = model.metrics(batch) if hasattr(model, "metrics") else {}
        own = {f"{_OWN}{name}": to_numpy(values).reshape(-1) for name, values in own.items()}
        return self.judge(model, batch) | own

    def misses(self, split: str, skipped: list[dict[str, Any]], judge: "Objective") -> Outcomes:
        """Outcomes for the samples that could not be read, to join those that `judge` gave."""
        return {UNREADABLE: np.array([failure["source"] for failure in skipped], object)}

    def count_samples(self, outcomes: Outcomes) -> int:
        return len(next(iter(outcomes.values())))

    def classes_in(self, outcomes: Outcomes) -> frozenset[str]:
        return frozenset()

    def evaluate(self, parts: Iterable[Outcomes]) -> Evaluation:
        """A split, from the outcomes of its batches and then its `misses`."""
        arrays: dict[str, list[np.ndarray]] = {}
        for part in parts:
            for name, values in part.items():
                arrays.setdefault(name, []).append(values)
        joined = {name: np.concatenate(values) for name, values in arrays.items()}
        if next(iter(joined), UNREADABLE) == UNREADABLE:
            raise RunError(
                f"A split of {self.data.uri} has no labelled example that can be read. Check the "
                "labels, and run `raydata verify` on the store."
            )
        unreadable = joined.pop(UNREADABLE, np.zeros(0)).tolist()
        metrics = self.summarise(joined)
        for name, values in joined.items():
            if name.startswith(_OWN):
                metrics[name.removeprefix(_OWN)] = mean(values)
        return Evaluation(metrics, self.count_samples(joined), self.classes_in(joined), unreadable)

    def measure(self, parts: Iterable[Outcomes]) -> dict[str, float]:
        return self.evaluate(parts).metrics

    def whole_split_metrics(self, model: Any, split: str, device: Any) -> dict[str, float]:
        """The metrics that batches do not give."""
        return {}

    def code(self) -> Any:
        """The user's functions that shape batches. The store's fingerprint has only their names."""
        return None

    def kept_shards(self) -> Any:
        """JSON that mentions the shards which a trained model carries: its id maps."""
        return None

    def carry(self) -> dict[str, Any]:
        """The data config's functions and maps, loaded, so that they outlive their files."""
        return {}

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        """Hashes that stay with a split's samples when the data changes, in their stored order.

        `earlier` is the store of the model that they will be compared with, which may be this one.
        A kind that gives keys must score only the samples in `job.only`, if that is set. Without
        keys, models can be compared only as long as the data stays the same.
        """
        return {}

    def count_keys(self) -> int:
        """About how many samples `sample_keys` has for all splits together."""
        return int(sum(self.data.splits.values()))

    def changes_move_samples(self, earlier: Any) -> bool:
        """Whether a sample that `earlier` trained on may now be in `test` under other keys."""
        return False

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """A trained model on this data, through the model's own preprocessing."""
        theirs: Objective = trained.objective(self.wanted, self.exclude_seen)
        theirs = theirs.with_decision(self.decision_for(theirs))
        job = dataclasses.replace(job, skipped=[])
        batches = self.translate(trained, split, job)
        parts = [trained.run(theirs.outcomes, batch) for batch in batches]
        return theirs.evaluate([*parts, self.misses(split, job.skipped, theirs)])

    def translate(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        """This data's batches, as the trained model's own store would have made them.

        Override it if a store numbers or scales anything, and raise `Incomparable` where the two
        stores cannot be reconciled.
        """
        keys = self.data.batch_options - set(self.judged_by)
        options = {key: getattr(trained.data.config, key) for key in keys}
        data = type(self)(self.data.with_options(**options)).for_evaluation
        return job.batches(data, split, trained.transform)

    @abstractmethod
    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        """How to predict for the raw files at `path`. `self.data` is the model's own store.

        The tickets' tables follow the order of the input, under the user's own ids and labels.
        An input that gives no prediction goes to `job.rejected`, or through `with_rejected`.
        """

    @property
    def extras(self) -> list[str]:
        """Those of raydata's package that predictions need."""
        return []

    def request_columns(self, job: Job) -> list[Column]:
        """What a request to a served model may have. By default a file's path or its bytes.

        It is asked once, while the training files are still there.
        """
        return sent_files.PATH_OR_FILE

    def predict_request(self, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
        """The answer to such a request. `predict` takes a path, or rows.

        A column whose values differ in type is a union, to which `predict` gives one type.
        """
        if self.takes_rows:
            return predict(rows)
        return sent_files.answer(rows, predict, sent_files.save_file)

    @property
    def renamed_columns(self) -> dict[str, str]:
        """For a column that an answer repeats under another name, its name in the request."""
        return {}

    def answer_columns(self) -> list[Column]:
        """The columns of predictions, besides those that they take over from the input."""
        return [Column("prediction", required=True)]

    def plan_embeddings(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        """The same for a vector of each node that `path` lists, if the kind has nodes."""
        raise ConfigError(f"A model of `kind: {self.data.kind}` has no nodes. Remove `embeddings`.")


def require_shape(output: Any, shape: tuple[int, ...], meaning: str) -> None:
    found = tuple(getattr(output, "shape", ()))
    if found != shape:
        got = f"the shape {list(found)}" if found else f"{output!r:.60}"
        raise RunError(f"The model returned {got}. Return {list(shape)}: {meaning}.")
