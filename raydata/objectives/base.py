"""The protocol of a task. Nothing here imports torch, which scikit-learn trials do without."""

import json
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import InputError, RunError
from raydata.core.io import storage
from raydata.core.loader.cursor import Loader
from raydata.core.loader.tensors import to_numpy
from raydata.core.progress import Progress
from raydata.core.store.base import Store
from raydata.core.store.ingestion import Ingestion, run_ingest

if TYPE_CHECKING:
    from raydata.sweeps.registry.saved import SavedModel

#: Values with one entry for each example. Joined over batches and ranks, they give exact metrics.
Outcomes = dict[str, np.ndarray]
#: A function that gives a table of predictions for a ticket, and the tickets.
Plan = tuple[Callable[[Any], pa.Table], Sequence[Any]]

LOWER_IS_BETTER = ("loss", "rmse", "mae")
_OWN = "own:"


class Incomparable(InputError):
    """A saved model cannot be applied to this data."""


@dataclass
class Job:
    """Where and how a saved model is run over data."""

    #: A folder that every worker sees, and that the caller deletes.
    scratch: str
    batch_size: int
    num_actors: int | None
    top_k: int = 10
    rejected: list[dict[str, str]] = field(default_factory=list)

    def ingestion(self) -> Ingestion:
        return Ingestion(
            storage.join(self.scratch, uuid.uuid4().hex), self.num_actors, Progress(False)
        )

    def ingest(self, like: Store[Any], **changes: Any) -> Any:
        """A scratch store from the config of `like`, with `changes`."""
        config = RawConfig(like.config.given() | changes).build(like.config_type)
        uri = storage.join(self.scratch, uuid.uuid4().hex)
        store = run_ingest(type(like), config, uri, num_actors=self.num_actors)
        self.rejected += store.report["rejected"]
        return store

    def batches(self, data: Store[Any], split: str) -> Iterator[Any]:
        options: dict[str, Any] = {"shuffle": False, "rank": 0, "world_size": 1}
        with Loader(
            data, self.batch_size, split=split, num_actors=self.num_actors, **options
        ) as all_:
            yield from all_


class Objective(ABC):
    #: Whether there are no labels, so that a model must have a `loss` method.
    needs_own_loss: ClassVar[bool] = False
    #: Whether a saved model reads its store to predict.
    needs_store: ClassVar[bool] = False
    #: Batch options that a trial may vary in training, but that decide what it is judged on.
    judged_by: ClassVar[tuple[str, ...]] = ()

    def __init__(self, data: Any, wanted: Collection[str] = (), exclude_seen: bool = True) -> None:
        self.data, self.wanted, self.exclude_seen = data, wanted, exclude_seen

    @classmethod
    @abstractmethod
    def given_splits(cls, config: Any, run: Ingestion) -> set[str]:
        """The splits that the files have, whatever the config's ratios."""

    @classmethod
    def ratios(cls, config: Any) -> tuple[float, float]:
        """The shares that the config holds out for `val` and `test`."""
        return config.val_ratio, config.test_ratio

    @classmethod
    def with_ratios(cls, config: Any, val: float, test: float) -> dict[str, Any]:
        """The keys to set for those shares, and whatever else training needs."""
        return {"val_ratio": val, "test_ratio": test}

    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The built-in ones, with the default first. Raises if there is nothing to learn."""

    @property
    def for_evaluation(self) -> Any:
        """The store, with options under which no result depends on the number of ranks."""
        return self.data

    @abstractmethod
    def size(self, batch: Any) -> int:
        """The examples in a rank's share, which may be none."""

    def loss(self, output: Any, batch: Any) -> Any:
        """A tensor with one loss for each example."""
        raise NotImplementedError

    @abstractmethod
    def judge(self, model: Any, batch: Any) -> Outcomes: ...

    @abstractmethod
    def summarise(self, outcomes: Outcomes) -> dict[str, float]: ...

    def outcomes(self, model: Any, batch: Any) -> Outcomes:
        if not self.size(batch):
            return {}
        own = model.metrics(batch) if hasattr(model, "metrics") else {}
        own = {f"{_OWN}{name}": to_numpy(values).reshape(-1) for name, values in own.items()}
        return self.judge(model, batch) | own

    def measure(self, parts: Iterable[Outcomes]) -> dict[str, float]:
        parts = list(parts)
        names = dict.fromkeys(name for part in parts for name in part)
        joined = {name: np.concatenate([p[name] for p in parts if name in p]) for name in names}
        if not joined:
            raise RunError(f"A split of {self.data.uri} has no labelled example. Check the labels.")
        own = {n.removeprefix(_OWN): mean(v) for n, v in joined.items() if n.startswith(_OWN)}
        return self.summarise(joined) | own

    def whole_split_metrics(self, model: Any, split: str, device: Any) -> dict[str, float]:
        """Those that batches do not give."""
        return {}

    def code(self) -> Any:
        """The user's functions that shape batches. The store's fingerprint has only their names."""
        return None

    def kept_shards(self) -> Any:
        """JSON that mentions the shards which a saved model carries: its id maps."""
        return None

    def carry(self) -> dict[str, Any]:
        """The data config's functions and maps, loaded, so that they outlive their files."""
        return {}

    def score(self, saved: "SavedModel", split: str, job: Job) -> dict[str, float]:
        """A saved model's metrics on this data, through the model's own preprocessing."""
        own = saved.task(self.wanted, self.exclude_seen)
        batches = self.translate(saved, split, job)
        return own.measure(saved.run(own.outcomes, batch) for batch in batches)

    def translate(self, saved: "SavedModel", split: str, job: Job) -> Iterator[Any]:
        """This data's batches, as the saved model's own store would have made them."""
        raise NotImplementedError

    @abstractmethod
    def plan_predictions(self, saved: "SavedModel", path: str, job: Job) -> Plan:
        """Called on the saved model's own task."""


def mean(values: np.ndarray) -> float:
    """The same in any order of the values."""
    if not np.isfinite(values).all():
        return math.nan
    return math.fsum(values.tolist()) / len(values) if len(values) else math.nan


def require_shape(output: Any, shape: tuple[int, ...], meaning: str) -> None:
    if (found := tuple(getattr(output, "shape", ()))) != shape:
        got = f"the shape {list(found)}" if found else f"{output!r:.60}"
        raise RunError(f"The model returned {got}. Return {list(shape)}: {meaning}.")


def with_rejected(table: pa.Table, rejected: list[dict[str, str]]) -> pa.Table:
    """Predictions, and the inputs beside them that gave none."""
    return table.replace_schema_metadata({"rejected": json.dumps(rejected)})


def rejected_in(table: pa.Table) -> list[dict[str, str]]:
    return list(json.loads((table.schema.metadata or {}).get(b"rejected", "[]")))
