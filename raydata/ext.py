"""What a kind of data in another package builds on.

A kind is a `Config`, a `Store` and a `Source`, named by a `Kind` under the entry point group
`raydata.kinds`. Together they must keep three promises:

- `Store.build` gives the same `content_id` exactly when it stores the same samples in the same
  order, wherever the files lie. Loader states are valid for that id.
- A `Task`'s key covers everything that shapes its result, and the stage's `version` rises when the
  code comes to give another result. Otherwise a stale receipt is reused.
- A sample depends only on the store, the `EpochSpec`, the epoch and its position: never on the
  rank, the process, the clock, or what was read before. Stores and sources can be pickled.
"""

from raydata.core.config.base import Config, Location, Locations, Names, Ratio, Seed
from raydata.core.errors import BadSample
from raydata.core.io.inputs import expand
from raydata.core.io.storage import File, read_bytes
from raydata.core.loader.tensors import stack, to_torch
from raydata.core.order.hashing import digest
from raydata.core.order.positions import BatchSlice, EpochSpec, Shuffle, Stream, positions_of
from raydata.core.source import (
    BatchSource,
    LoadStats,
    Sample,
    SampleSource,
    Source,
    load_or_replace,
)
from raydata.core.store.base import Built, Store
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.report import Bars, Figure, HeatMap, Pictures
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Changes
from raydata.kinds import Kind
from raydata.kinds.detection import Evidence, Line, Preview, Proposal, Starter
from raydata.tasks.base import Column, LearningTask, Outcomes
from raydata.tasks.classification import Classification, MultiLabel
from raydata.tasks.jobs import Job, Plan, Predictions, TrainedModel
from raydata.tasks.objective import Incomparable, Objective, Renumbering, SampleKeys
from raydata.tasks.regression import Regression
from raydata.tasks.supervised import Supervised

__all__ = [
    "BadSample",
    "Bars",
    "BatchSlice",
    "BatchSource",
    "Built",
    "Changes",
    "Classification",
    "Column",
    "Config",
    "EpochSpec",
    "Evidence",
    "Figure",
    "File",
    "HeatMap",
    "Incomparable",
    "Ingestion",
    "Job",
    "Kind",
    "LearningTask",
    "Line",
    "LoadStats",
    "Location",
    "Locations",
    "MultiLabel",
    "Names",
    "Objective",
    "Outcomes",
    "Pictures",
    "Plan",
    "Predictions",
    "Preview",
    "Proposal",
    "Ratio",
    "Regression",
    "Renumbering",
    "Sample",
    "SampleKeys",
    "SampleSource",
    "Seed",
    "Shard",
    "Shards",
    "Shuffle",
    "Source",
    "Starter",
    "Store",
    "Stream",
    "Supervised",
    "Task",
    "TrainedModel",
    "digest",
    "expand",
    "load_or_replace",
    "positions_of",
    "read_bytes",
    "stack",
    "to_torch",
]
