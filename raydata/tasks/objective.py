"""The contract of an objective: a kind of data, as a sweep and a served model see it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, final

import numpy as np
import pyarrow as pa

from raydata.core.errors import ConfigError, InputError, RunError
from raydata.core.loader.tensors import to_numpy
from raydata.core.order.hashing import digest
from raydata.core.store.base import AnyStore
from raydata.tasks.base import Column, LearningTask, Outcomes, mean
from raydata.tasks.classification import Decision
from raydata.tasks.jobs import Job, Plan, Skipped, StoreType, TrainedModel
from raydata.tasks.requests import PATH_OR_FILE, Predict, answer_for_files, save_file

if TYPE_CHECKING:
    from torch import Tensor, device

    from raydata.kinds.episodes.processor import Processor

#: A uint64 hash of each sample, for each way of recognising it, such as by name or by bytes.
SampleKeys = dict[str, np.ndarray]

#: The outcome that names the source of each sample that could not be read.
UNREADABLE = "unreadable"
#: Marks the outcomes that a model's own `metrics` method gave.
_OF_MODEL = "model:"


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


@dataclass(frozen=True, kw_only=True)
class Renumbering:
    """Where an earlier store had the ids, the classes or the features that one has today."""

    #: In words, such as "the ids of 'user'".
    name: str
    role: Literal["ids", "classes", "features"]
    #: For each of today's numbers the earlier one, or -1.
    places: np.ndarray
    earlier_count: int

    @property
    def keeps_numbers(self) -> bool:
        """Whether each earlier number still stands for the same."""
        return np.array_equal(self.places[: self.earlier_count], np.arange(self.earlier_count))


class Objective(ABC):
    """How a store's batches look to a `LearningTask`, and how other rows become such batches.

    It is all that a sweep knows of a kind. It is made anew in each process, and keeps no state.
    A subclass gives `task`, `targets` and `plan_predictions`. All else has a default.

    Args:
        data: the store.
        wanted: the metrics that the sweep names. A costly one may be left out unless it is here.
        exclude_seen: whether a ranking leaves out what the model was shown.
        decision: for two classes, how scores become a prediction.
    """

    #: Whether a trained model reads its store to predict.
    needs_store: ClassVar[bool] = False
    #: Batch options that a trial may vary in training, but that decide what it is judged on.
    judged_by: ClassVar[tuple[str, ...]] = ()
    #: Keys of the data config that a sweep also takes at its top level.
    sweep_keys: ClassVar[tuple[str, ...]] = ()
    #: Keys of the content that `for_refit` changes, and that a refitted model must take along.
    refitted_content: ClassVar[tuple[str, ...]] = ()
    #: Whether `batches_for` and `plan_predictions` apply a trained model's `transform`.
    applies_transform: bool = False
    #: Whether a request to a served model is rows of a file, and not the paths of files.
    takes_rows: bool = False

    def __init__(
        self,
        data: Any,
        wanted: Collection[str] = (),
        exclude_seen: bool = True,
        decision: Decision | None = None,
    ) -> None:
        self.data = data
        self.wanted = wanted
        self.exclude_seen = exclude_seen
        self.decision = decision or Decision()

    @classmethod
    def check_random_split(cls, config: Any) -> None:
        """Raise a `ConfigError` if a sweep must be told how to split the data of this config."""
        return None

    # How batches look to the task.

    @property
    @abstractmethod
    def task(self) -> LearningTask:
        """What a model learns from this store. A `ConfigError` if there is nothing to learn."""

    @abstractmethod
    def targets(self, batch: Any) -> Any:
        """What the task compares a model's output for this batch with."""

    def size(self, batch: Any) -> int:
        """The number of examples in one rank's batch. If it is 0, no model sees the batch."""
        return len(self.targets(batch))

    def loss(self, output: Any, batch: Any) -> "Tensor":
        """One loss for each example, from what `forward` returned."""
        return self.task.loss(output, self.targets(batch))

    @property
    def for_evaluation(self) -> AnyStore:
        """The store, with options under which no result depends on the number of ranks."""
        return self.data

    def evaluate_batch(self, model: Any, batch: Any) -> Outcomes:
        """Run the model on a batch, without gradients, and give the task's outcomes."""
        return self.task.outcomes(model(batch), self.targets(batch))

    def misses(self, split: str, skipped: Skipped, scored: "Objective") -> Outcomes:
        """Outcomes for the samples that could not be read. `scored` has the model's own store."""
        return {UNREADABLE: np.array([failure["source"] for failure in skipped], object)}

    def whole_split_metrics(
        self, model: Any, split: str, device: "device | str"
    ) -> dict[str, float]:
        """The metrics that batches do not give."""
        return {}

    @final
    def outcomes(self, model: Any, batch: Any) -> Outcomes:
        """Those of `evaluate_batch`, and those of the model's own `metrics` method."""
        if not self.size(batch):
            return {}
        metrics = model.metrics(batch) if hasattr(model, "metrics") else {}
        of_model = {_OF_MODEL + name: to_numpy(metrics[name]).reshape(-1) for name in metrics}
        return self.evaluate_batch(model, batch) | of_model

    @final
    def evaluate(self, parts: Iterable[Outcomes]) -> Evaluation:
        """A split, from the `outcomes` of its batches and then its `misses`."""
        outcomes = concatenate(parts)
        if next(iter(outcomes), UNREADABLE) == UNREADABLE:
            raise RunError(
                f"A split of {self.data.uri} has no labelled example that can be read. Check the "
                "labels, and run `raydata verify` on the store."
            )
        unreadable = outcomes.pop(UNREADABLE, np.zeros(0)).tolist()
        metrics = self.task.summarise(outcomes)
        for name, values in outcomes.items():
            if name.startswith(_OF_MODEL):
                metrics[name.removeprefix(_OF_MODEL)] = mean(values)
        return Evaluation(
            metrics=metrics,
            samples=self.task.count_samples(outcomes),
            classes=self.task.classes_in(outcomes),
            unreadable=unreadable,
        )

    # What a trial depends on, and what a saved model takes along.

    def code(self) -> object:
        """The user's functions that shape batches. The store's fingerprint has only their names."""
        return None

    def bundled_config(self) -> dict[str, Any]:
        """The data config's functions and maps, loaded, so that they outlive their files."""
        return {}

    def kept_shards(self) -> object:
        """JSON that mentions the shards which a trained model carries: its id maps."""
        return None

    # Scoring a model that was trained on another store.

    def batches_for(self, trained: TrainedModel, split: str, job: Job) -> Iterator[Any]:
        """This data's batches, as the trained model's own store would have made them.

        Override it if a store numbers or scales anything, and raise `Incomparable` where the two
        stores cannot be reconciled.
        """
        keys = self.data.batch_options - set(self.judged_by)
        options = {key: getattr(trained.data.config, key) for key in keys}
        data = type(self)(self.data.with_options(**options)).for_evaluation
        return job.batches(data, split, trained.transform)

    def score(self, trained: TrainedModel, split: str, job: Job) -> Evaluation:
        """A trained model on this data, through the model's own preprocessing."""
        scored = trained.objective(self.wanted, self.exclude_seen)
        if self.decision.positive is not None and scored.task.classifier is not None:
            # Its predictions stay, and its metrics come to mean what they mean here.
            classes = scored.task.classifier.classes
            decision = scored.decision.seen_from(self.decision.positive, classes)
            scored = type(scored)(scored.data, self.wanted, self.exclude_seen, decision)
        job = dataclasses.replace(job, skipped=[])
        batches = self.batches_for(trained, split, job)
        parts = [trained.run(scored.outcomes, batch) for batch in batches]
        return scored.evaluate([*parts, self.misses(split, job.skipped, scored)])

    def sample_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        """Hashes that stay with a split's samples when the data changes, in their stored order.

        `earlier` is the store of the model that they will be compared with, which may be this one.
        A kind that gives keys must score only the samples in `job.only`, if that is set. Without
        keys, models can be compared only as long as the data stays the same.
        """
        return {}

    def scored_keys(self, split: str, earlier: Any, job: Job) -> SampleKeys:
        """The keys of the samples that `job.only` has flags for. In `test` that is all of them."""
        return self.sample_keys(split, earlier, job)

    def count_keys(self) -> int:
        """About how many samples `sample_keys` has for all splits together."""
        return int(sum(self.data.splits.values()))

    def changes_move_samples(self, earlier: Any) -> bool:
        """Whether a sample that `earlier` trained on may now be in `test` under other keys."""
        return False

    def labelled(self, trained: TrainedModel, path: str, job: Job) -> AnyStore:
        """A scratch store with the labelled samples at `path` as its last split.

        Here `self.data` is the model's own store.
        """
        raise ConfigError(
            f"`kind: {self.data.kind}` is scored only on a store. Ingest the data, and give that."
        )

    def as_model_of_lead(self, trained: TrainedModel) -> TrainedModel:
        """A model of this store, as `lead` can score it."""
        return trained

    # Training again.

    def renumberings(self, earlier: Any) -> list[Renumbering]:
        """What a model's weights may be indexed by, so that a warm start can move them."""
        return []

    def all_in_train(self) -> AnyStore:
        """The store with the samples of all splits in `train`. Without it there is no `refit`."""
        raise NotImplementedError

    def for_refit(self, job: Job) -> AnyStore:
        """The same, in which what was counted in `train` may be counted anew."""
        return self.all_in_train()

    # Predicting and serving. Here `self.data` is the model's own store.

    @abstractmethod
    def plan_predictions(self, trained: TrainedModel, path: str, job: Job) -> Plan:
        """How to predict for the raw files at `path`.

        The tickets' tables follow the order of the input, under the user's own ids and labels.
        An input that gives no prediction goes to `job.findings`, or to a ticket's `Predictions`.
        """

    def plan_embeddings(self, trained: TrainedModel, path: str | None, job: Job) -> Plan:
        """The same for a vector of each node that `path` lists, or of all nodes."""
        raise ConfigError(f"A model of `kind: {self.data.kind}` has no nodes. Remove `embeddings`.")

    @property
    def lead(self) -> "Objective":
        """The objective that predicts. Only a mix gives another: that of its first source.

        Callers ask it for `applies_transform`, for `takes_rows`, and for the members below.
        """
        return self

    def processors(self) -> dict[str, "Processor"]:
        """What prepares a live observation for a trained model, by a mix's source or under ""."""
        return {}

    def request_columns(self, job: Job) -> list[Column]:
        """What a request to a served model may have. By default a file's path or its bytes.

        It is asked once, while the training files are still there.
        """
        return PATH_OR_FILE

    def predict_request(self, rows: pa.Table, predict: Predict) -> pa.Table:
        """The answer to such a request.

        A column whose values differ in type is a union, to which `predict` gives one type.
        """
        if self.takes_rows:
            return predict(rows)
        return answer_for_files(rows, predict, save_file)

    def answer_columns(self) -> list[Column]:
        """The columns of predictions, besides those that they take over from the input."""
        return self.task.answer_columns()

    @property
    def renamed_columns(self) -> dict[str, str]:
        """For a column that an answer repeats under another name, its name in the request."""
        return {}

    @property
    def extras(self) -> list[str]:
        """Those of raydata's package that predictions need."""
        return []


def with_only_train(data: StoreType, **content: Any) -> StoreType:
    """A view with all of a store's rows in `train`, which these keys of the content describe."""
    manifest = data.manifest.copy()
    manifest["splits"] = {"train": sum(data.splits.values())}
    manifest["content"] = data.manifest["content"] | content
    manifest["content_id"] = digest(manifest["content_id"], "all in train")
    return type(data)(data.uri, manifest, data.config, data.shards)


def concatenate(parts: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Outcomes or keys, joined name by name. A part may lack some names."""
    arrays: dict[str, list[np.ndarray]] = {}
    for part in parts:
        for name, values in part.items():
            arrays.setdefault(name, []).append(values)
    return {name: np.concatenate(values) for name, values in arrays.items()}
