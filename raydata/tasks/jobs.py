"""Running a trained model over data."""

import functools
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import ConfigError
from raydata.core.findings import Findings, Progress, Rejection
from raydata.core.io import storage
from raydata.core.loader.blocks import BatchSegment, BlockLoader, Transform
from raydata.core.loader.loader import Loader
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import SampleSource, Source
from raydata.core.store.base import AnyStore
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.publishing import run_ingest

if TYPE_CHECKING:
    from raydata.tasks.objective import Objective

StoreType = TypeVar("StoreType", bound=AnyStore)

#: The samples that could not be read, as `Loader.skipped` lists them.
Skipped = list[dict[str, Any]]

_USUAL_TOP_K = 10


@dataclass(frozen=True)
class Predictions:
    """A table of predictions, with what the user should be told about its inputs."""

    table: pa.Table
    #: The inputs that gave no prediction.
    rejected: list[Rejection] = field(default_factory=list)
    #: Warnings by topic. Of all tickets, only a topic's first warning is shown.
    warnings: dict[str, str] = field(default_factory=dict)


#: A pair of a function and a list of tickets, which are any values that divide the work. The
#: function gives a table or `Predictions` for one ticket. Both go to actors.
Plan = tuple[Callable[[Any], pa.Table | Predictions], Sequence[Any]]

#: Gives the predictions for some batches of a source.
PredictBatches = Callable[[Any, list[BatchSlice]], pa.Table | Predictions]


class TrainedModel(Protocol):
    """What an objective may ask of a model from the registry."""

    is_torch: bool
    #: Its family, parameters, batch size and so on.
    facts: dict[str, Any]
    files: dict[str, bytes]

    @property
    def data(self) -> Any:
        """The store as it was in training."""

    @property
    def other_store(self) -> Any:
        """If it reads a store, and the user gave it one with other data than its own: that one."""

    @property
    def transform(self) -> Transform | None:
        """What its samples go through before they are batched, except in training."""

    def objective(
        self, wanted: Collection[str] = (), exclude_seen: bool | None = None
    ) -> "Objective":
        """The objective on that store."""

    def run(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`function(model, batch)`, on the model's device and without gradients."""

    def __call__(self, batch: Any) -> Any:
        """The model's output for a batch."""


@dataclass
class Job:
    """Where and how a trained model is run over data."""

    #: A folder that every worker sees, and that the caller deletes.
    scratch: str
    batch_size: int
    num_actors: int | None
    #: How many results or classes to list for each input, if the user said so.
    top_k: int | None = None
    #: Whether to write the vectors of nodes in place of predictions.
    embeddings: bool = False
    #: The type of those nodes, if the user named one.
    node_type: str | None = None
    #: Its `warn(message)` and `reject(source, reason)` tell the user about the inputs.
    findings: Findings = field(default_factory=Findings)
    #: In scoring, a flag for each of the split's samples that says whether to use it.
    only: np.ndarray | None = None
    #: The samples that `batches` could not read.
    skipped: Skipped = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise ConfigError(f"top_k={self.top_k} asks for nothing; use 1 or more.")
        if self.node_type and not self.embeddings:
            raise ConfigError("`node_type` is for `embeddings`. Set that too, or remove it.")

    @property
    def ranking_length(self) -> int:
        """How many items or targets a ranking lists."""
        return self.top_k or _USUAL_TOP_K

    def ranks_nothing(self, output: str) -> None:
        """For a plan that has no use for `top_k`, as it writes `output`."""
        if self.top_k is not None:
            self.findings.warn(f"`top_k` is not used, as the result is {output}. Remove it.")

    def _new_folder(self) -> str:
        return storage.join(self.scratch, uuid.uuid4().hex)

    def ingestion(self) -> Ingestion:
        return Ingestion(self._new_folder(), self.num_actors, Progress(False))

    def ingest(self, like: StoreType, **changes: Any) -> StoreType:
        """A scratch store from the config of `like`, with `changes`."""
        config = RawConfig(like.config.given() | changes).build(like.config_type)
        store = run_ingest(type(like), config, self._new_folder(), num_actors=self.num_actors)
        self.findings.rejected += store.report["rejected"]
        return store

    def ingestion_into(self, data: AnyStore) -> Ingestion:
        """For shards that a view of a store needs. The next `--prune` deletes them."""
        return Ingestion(data.uri, self.num_actors, Progress(False))

    def batches(
        self, data: AnyStore, split: str, transform: Transform | None = None
    ) -> Iterator[Any]:
        """A whole split, in order."""
        with Loader(
            data,
            self.batch_size,
            split=split,
            shuffle=False,
            rank=0,
            world_size=1,
            transform=transform,
            num_actors=self.num_actors,
        ) as loader:
            yield from loader
        self.skipped += loader.skipped


def in_order(split: str, batch_size: int) -> EpochSpec:
    return EpochSpec(
        split=split, seed=0, global_batch_size=batch_size, shuffle=False, drop_last=False
    )


def plan_batches(
    data: AnyStore, batch_size: int, predict: PredictBatches, batches_at_once: int = 1
) -> Plan:
    """The plan that calls `predict(source, slices)` for every batch of a store, in order."""
    sources = {split: data.source(in_order(split, batch_size)) for split in data.splits}
    tickets = [
        (split, range(source.steps)[first : first + batches_at_once])
        for split, source in sources.items()
        for first in range(0, source.steps, batches_at_once)
    ]
    return functools.partial(_predict_steps, sources, predict), tickets


def _predict_steps(
    sources: dict[str, Source], predict: PredictBatches, ticket: tuple[str, range]
) -> pa.Table | Predictions:
    split, steps = ticket
    source = sources[split]
    return predict(source, [BatchSlice(0, step, 0, source.count(0, step)) for step in steps])


def load_batch(
    source: SampleSource, slots: BatchSlice, transform: Transform | None
) -> tuple[Any, list[Rejection]]:
    """The batch, which is None if every sample failed, and the samples that failed."""
    (loaded,) = BlockLoader(source, transform, keep_size=False)([BatchSegment(slots, slots)])
    rejected = [
        Rejection(source=failure["source"], reason=failure["reason"])
        for failure in loaded.stats.skipped
    ]
    if not loaded.count:
        return None, rejected
    return source.finish_packed([loaded.packed], loaded.count, slots), rejected


def require_method(trained: TrainedModel, name: str) -> None:
    if not trained.run(lambda model, _: hasattr(model, name), None):
        raise ConfigError(f"The model has no `{name}` method. Add one, and sweep again.")
