"""Running a trained model over data."""

import json
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.io import storage
from raydata.core.loader.cursor import Loader
from raydata.core.order.positions import EpochSpec
from raydata.core.progress import Progress
from raydata.core.store.base import Store
from raydata.core.store.ingestion import Ingestion, run_ingest

#: A function that gives a table of predictions for a ticket, and the tickets. Both go to actors.
Plan = tuple[Callable[[Any], pa.Table], Sequence[Any]]


class TrainedModel(Protocol):
    """What an objective may ask of a model from the registry."""

    is_torch: bool
    #: Its family, parameters, batch size and so on.
    facts: dict[str, Any]

    @property
    def data(self) -> Any:
        """The store as it was in training."""

    def objective(self, wanted: Collection[str] = (), exclude_seen: bool | None = None) -> Any:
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
    top_k: int = 10
    rejected: list[dict[str, str]] = field(default_factory=list)

    def _new_folder(self) -> str:
        return storage.join(self.scratch, uuid.uuid4().hex)

    def ingestion(self) -> Ingestion:
        return Ingestion(self._new_folder(), self.num_actors, Progress(False))

    def ingest(self, like: Store[Any, Any], **changes: Any) -> Any:
        """A scratch store from the config of `like`, with `changes`."""
        config = RawConfig(like.config.given() | changes).build(like.config_type)
        store = run_ingest(type(like), config, self._new_folder(), num_actors=self.num_actors)
        self.rejected += store.report["rejected"]
        return store

    def batches(self, data: Store[Any, Any], split: str) -> Iterator[Any]:
        """A whole split, in order."""
        with Loader(
            data,
            self.batch_size,
            split=split,
            shuffle=False,
            rank=0,
            world_size=1,
            num_actors=self.num_actors,
        ) as loader:
            yield from loader


def in_order(split: str, batch_size: int) -> EpochSpec:
    return EpochSpec(
        split=split, seed=0, global_batch_size=batch_size, shuffle=False, drop_last=False
    )


def with_rejected(table: pa.Table, rejected: list[dict[str, str]]) -> pa.Table:
    """Predictions, and the inputs beside them that gave none."""
    return table.replace_schema_metadata({"rejected": json.dumps(rejected)})


def rejected_in(table: pa.Table) -> list[dict[str, str]]:
    return list(json.loads((table.schema.metadata or {}).get(b"rejected", "[]")))
