"""Running a trained model over data."""

import json
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.defaults import TOP_K, Default
from raydata.core.errors import ConfigError
from raydata.core.findings import Progress
from raydata.core.io import storage
from raydata.core.loader.blocks import BatchSegment, BlockLoader, Transform
from raydata.core.loader.loader import Loader
from raydata.core.order.positions import BatchSlice, EpochSpec
from raydata.core.source import SampleSource
from raydata.core.store.base import AnyStore
from raydata.core.store.ingestion import Ingestion, run_ingest

#: A function that gives a table of predictions for a ticket, and the tickets. Both go to actors.
Plan = tuple[Callable[[Any], pa.Table], Sequence[Any]]

_UNTYPED = b"untyped"
PATH = "path"


class Column(NamedTuple):
    """A column of a request to a served model, or of its answer."""

    name: str
    #: None if it may have any.
    type: pa.DataType | None = None
    required: bool = False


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
    def transform(self) -> Transform | None:
        """What its samples go through before they are batched, except in training."""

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
    top_k: int = TOP_K
    rejected: list[dict[str, str]] = field(default_factory=list)
    #: Whether to write the vectors of nodes in place of predictions, and of which type.
    embeddings: bool = False
    node_type: str | None = None
    #: What the user should be told.
    warnings: list[str] = field(default_factory=list)
    #: In scoring, a flag for each of the split's `sample_keys`: whether to use that sample.
    only: np.ndarray | None = None
    #: The samples that `batches` could not read, as `Loader.skipped` lists them.
    skipped: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.top_k < 1:
            raise ConfigError(f"top_k={self.top_k} asks for nothing; use 1 or more.")
        if self.node_type and not self.embeddings:
            raise ConfigError("`node_type` is for `embeddings`. Set that too, or remove it.")

    @property
    def top_classes(self) -> int | None:
        """How many of a classifier's classes the user wants listed."""
        return None if isinstance(self.top_k, Default) else self.top_k

    def ranks_nothing(self, output: str) -> None:
        """For a plan that has no use for `top_k`, as it writes `output`."""
        if not isinstance(self.top_k, Default):
            self.warnings.append(f"`top_k` is not used, as the result is {output}. Remove it.")

    def _new_folder(self) -> str:
        return storage.join(self.scratch, uuid.uuid4().hex)

    def ingestion(self) -> Ingestion:
        return Ingestion(self._new_folder(), self.num_actors, Progress(False))

    def ingest(self, like: AnyStore, **changes: Any) -> Any:
        """A scratch store from the config of `like`, with `changes`."""
        config = RawConfig(like.config.given() | changes).build(like.config_type)
        store = run_ingest(type(like), config, self._new_folder(), num_actors=self.num_actors)
        self.rejected += store.report["rejected"]
        return store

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


def load_batch(
    source: SampleSource, slots: BatchSlice, transform: Transform | None
) -> tuple[Any, list[dict[str, str]]]:
    """The batch, which is None if every sample failed, and the samples that failed."""
    (loaded,) = BlockLoader(source, transform, keep_size=False)([BatchSegment(slots, slots)])
    samples = loaded.samples
    failed = [{key: one[key] for key in ("source", "reason")} for one in loaded.stats.skipped]
    return source.finish(samples, len(samples), slots) if samples else None, failed


def require_method(trained: TrainedModel, name: str) -> None:
    if not trained.run(lambda model, _: hasattr(model, name), None):
        raise ConfigError(f"The model has no `{name}` method. Add one, and sweep again.")


def in_order(split: str, batch_size: int) -> EpochSpec:
    return EpochSpec(
        split=split, seed=0, global_batch_size=batch_size, shuffle=False, drop_last=False
    )


def mark_untyped(table: pa.Table, names: Collection[str]) -> pa.Table:
    """These columns are text only because their file has no types."""
    fields = [f.with_metadata({_UNTYPED: b""}) if f.name in names else f for f in table.schema]
    return pa.table(table.columns, schema=pa.schema(fields))


def is_untyped(column: pa.Field) -> bool:
    return _UNTYPED in (column.metadata or {})


def with_rejected(table: pa.Table, rejected: list[dict[str, str]]) -> pa.Table:
    """Predictions, and the inputs beside them that gave none."""
    return table.replace_schema_metadata({"rejected": json.dumps(rejected)})


def with_warnings(table: pa.Table, warnings: dict[str, str]) -> pa.Table:
    """Predictions, and warnings by their topics. Only a topic's first is shown."""
    return table.replace_schema_metadata({"warnings": json.dumps(warnings)})


def warnings_in(table: pa.Table) -> dict[str, str]:
    return dict(json.loads((table.schema.metadata or {}).get(b"warnings", "{}")))


def rejected_in(table: pa.Table) -> list[dict[str, str]]:
    return list(json.loads((table.schema.metadata or {}).get(b"rejected", "[]")))
