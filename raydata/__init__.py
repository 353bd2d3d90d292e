"""raydata turns raw training data into replayable PyTorch batches, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raydata.api import ingest, load_model, open, predict, sweep, verify
    from raydata.core.errors import (
        ConfigError,
        InputError,
        LoaderTimeoutError,
        RaydataError,
        RunError,
        StateError,
        StorageError,
        StoreError,
    )
    from raydata.core.loader.cursor import Loader
    from raydata.core.store.base import Store
    from raydata.graphs.config import GraphConfig
    from raydata.relations.batch import TrainingBatch
    from raydata.relations.config import RelationsConfig
    from raydata.relations.decoders import EdgeDecoder
    from raydata.relations.metrics import auroc, average_precision, filtered_mrr
    from raydata.sequences.batches import (
        ItemData,
        ItemTextData,
        LabelFunctionOutput,
        SequentialModelInputData,
        SequentialModuleLabelData,
    )
    from raydata.sequences.config import ItemsConfig, SequencesConfig, TokenizerConfig
    from raydata.sweeps.config import SweepConfig
    from raydata.sweeps.registry.saved import SavedModel
    from raydata.tables.config import TableConfig
    from raydata.video.config import VideoConfig

__all__ = [
    "ConfigError",
    "EdgeDecoder",
    "GraphConfig",
    "InputError",
    "ItemData",
    "ItemTextData",
    "ItemsConfig",
    "LabelFunctionOutput",
    "Loader",
    "LoaderTimeoutError",
    "RaydataError",
    "RelationsConfig",
    "RunError",
    "SavedModel",
    "SequencesConfig",
    "SequentialModelInputData",
    "SequentialModuleLabelData",
    "StateError",
    "StorageError",
    "Store",
    "StoreError",
    "SweepConfig",
    "TableConfig",
    "TokenizerConfig",
    "TrainingBatch",
    "VideoConfig",
    "auroc",
    "average_precision",
    "filtered_mrr",
    "ingest",
    "load_model",
    "open",
    "predict",
    "sweep",
    "verify",
]

# Names load on first use, so that `raydata --help` and decoder processes import almost nothing.
_MODULES = {
    "Loader": "core.loader.cursor",
    "Store": "core.store.base",
    "SavedModel": "sweeps.registry.saved",
    "SweepConfig": "sweeps.config",
    "VideoConfig": "video.config",
    "TableConfig": "tables.config",
    "GraphConfig": "graphs.config",
    "RelationsConfig": "relations.config",
    "TrainingBatch": "relations.batch",
    "EdgeDecoder": "relations.decoders",
    **dict.fromkeys(("auroc", "average_precision", "filtered_mrr"), "relations.metrics"),
    **dict.fromkeys(("ItemsConfig", "SequencesConfig", "TokenizerConfig"), "sequences.config"),
    **dict.fromkeys(("ItemData", "ItemTextData", "LabelFunctionOutput"), "sequences.batches"),
    **dict.fromkeys(("SequentialModelInputData", "SequentialModuleLabelData"), "sequences.batches"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'raydata' has no attribute {name!r}")
    module = "core.errors" if name.endswith("Error") else _MODULES.get(name, "api")
    return getattr(import_module(f"raydata.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
