"""A trained model with all that it needs, as the files that a registry keeps."""

import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.errors import RaydataError, StoreError
from raydata.core.io import secrets
from raydata.core.loader import tensors
from raydata.core.loader.blocks import Transform
from raydata.core.store.base import AnyStore, Store
from raydata.core.store.shards import Format, Shard, Shards
from raydata.core.store.versions import Manifest, read_manifest
from raydata.kinds.registry import objective_type, stored_kind
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.registry import predicting
from raydata.sweeps.registry.pickles import ModelUnpickler, SkeletonUnpickler
from raydata.sweeps.registry.policies import LivePolicy
from raydata.tasks.classification import Decision
from raydata.tasks.objective import Objective
from raydata.tasks.supervised import Fitted, Tabular

if TYPE_CHECKING:
    import numpy as np
    import torch

    from raydata.kinds.episodes.observations import LiveSteps
    from raydata.kinds.episodes.processor import Processor

FACTS = "model.json"
CODE = "code.pkl"
WEIGHTS = "weights.pt"
ESTIMATOR = "estimator.pkl"
SKELETON = "skeleton.pkl"
#: The folder of a refitted version for the model that its scores belong to.
SCORED = "scored/"
#: Version 2 may have a transform, and version 3 a threshold.
MODEL_FORMAT = Format("saved model", 3)
#: The module that MLflow loads a version with.
LOADER_MODULE = "raydata.pyfunc"
#: The key of MLflow's `model_config` for the places that a request may name.
ROOTS = "roots"
Files = dict[str, bytes]


@dataclasses.dataclass(frozen=True)
class BundledShards(Shards):
    """Looks among a model's own files before it looks in the store."""

    files: Files

    def buffer(self, shard: Shard) -> pa.Buffer:
        content = self.files.get(f"shards/{shard['shard']}")
        return super().buffer(shard) if content is None else pa.py_buffer(content)


def restore_store(uri: str, manifest: Manifest, carried: dict[str, Any], files: Files) -> AnyStore:
    """A store whose config has its code and maps, and none of the arrays that it was made from."""
    kind = stored_kind(uri, manifest)
    config = RawConfig(kind(uri, manifest).config.given() | carried).build(kind.config_type)
    return kind(uri, manifest, config, BundledShards(uri, files))


def manifest_of(data: AnyStore) -> dict[str, Any]:
    return {**data.manifest, "config": data.config.model_dump(mode="json", exclude_unset=True)}


def installed_version(package: str) -> str:
    """Empty if it is not installed."""
    try:
        return metadata.version(package).partition("+")[0]  # an index has no `+cpu`
    except metadata.PackageNotFoundError:
        return ""


def _are_installed(versions: Mapping[str, str]) -> bool:
    return all(installed_version(name) == version for name, version in versions.items())


def files_in(folder: Path) -> Files:
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class SavedModel:
    """A registered model with its preprocessing and id maps, as `raydata.load_model` returns it."""

    def __init__(
        self,
        files: Files,
        version: int | None = None,
        store: str | AnyStore | None = None,
        moved_to: str | None = None,
    ) -> None:
        """`store` is what the user gave it to read. `moved_to` is only where its own now lies."""
        self.files = files
        #: The number of its version in the registry.
        self.version: int | None = version
        self._store = store
        self._moved_to = moved_to
        #: Its family, parameters, seed, data fingerprint, sweep config and metrics. With two
        #: classes it also has the `positive_class` and the `threshold`. If it has `refit`, the
        #: metrics are those of `scored`.
        self.facts: dict[str, Any] = json.loads(files[FACTS])
        MODEL_FORMAT.check("The model", self.facts)
        #: The variables that its parameters name.
        self.environment: list[str] = self.facts.get("environment", [])
        if self.environment:
            secrets.require_set(self.environment, repr(self))
        self.is_torch = WEIGHTS in files
        self.device: str | torch.device = "cpu"
        #: The modules that its pickles have named so far.
        self.modules: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedModel, (self.files, self.version, self._store, self._moved_to)

    def __repr__(self) -> str:
        version = f" version {self.version}" if self.version else ""
        return f"<raydata model {self.facts['name']}{version}: {self.facts['family']}>"

    def _unpickle(self, unpickler: ModelUnpickler) -> Any:
        try:
            return unpickler.load()
        except (ImportError, AttributeError) as error:
            raise StoreError(
                f"{self!r} needs code that is not here ({error}). Install it, or add its folder to "
                "PYTHONPATH."
            ) from error
        finally:
            self.modules |= unpickler.modules

    @functools.cached_property
    def _code(self) -> dict[str, Any]:
        return self._unpickle(ModelUnpickler(self.files[CODE]))

    @property
    def transform(self) -> Transform | None:
        """The sweep's `eval_transform`, or None. Pass it to a `Loader` for this model."""
        return self._code.get("transform")

    @functools.cached_property
    def data(self) -> Any:
        """The store as it was in training.

        Its `preprocessing`, `classes` and id maps work even if the store's folder is gone.
        """
        shards = {
            name: content for name, content in self.files.items() if name.startswith("shards/")
        }
        other_uri = self._store.uri if isinstance(self._store, Store) else self._store
        uri = other_uri or self._moved_to or self.facts["store"]
        return restore_store(uri, self.facts["manifest"], self._code["carried"], shards)

    @functools.cached_property
    def other_store(self) -> AnyStore | None:
        """The store that it was given to read, unless that has the data that it was trained on."""
        store = self._store
        if store is None or not self.objective().needs_store:
            return None
        if isinstance(store, str):
            manifest = read_manifest(store)
            store = stored_kind(store, manifest)(store, manifest)
        if store.kind != self.data.kind:
            raise StoreError(
                f"{store.uri} holds `kind: {store.kind}`, and {self!r} reads {self.data.kind}. "
                "Give its store."
            )
        return None if store.manifest["content_id"] == self.data.manifest["content_id"] else store

    @functools.cached_property
    def scored(self) -> "SavedModel":
        """The model that the version's scores belong to: this one, or the one before its refit."""
        if "refit" not in self.facts:
            return self
        files = {name: self.files[name] for name in self.files if not name.startswith(SCORED)}
        for name in self.files.keys() - files.keys():
            files[name.removeprefix(SCORED)] = self.files[name]
        return SavedModel(files, self.version, self._store, self._moved_to)

    @functools.cached_property
    def _scorer(self) -> Any:
        """What gives the scores of a batch: the torch module, or the estimator as a `Fitted`."""
        if not self.is_torch:
            objective = self.objective()
            assert isinstance(objective, Tabular)
            estimator = self._unpickle(ModelUnpickler(self.files[ESTIMATOR]))
            return Fitted(estimator, len(objective.classes))
        from raydata.sweeps.train.trials import decode_checkpoint

        weights = decode_checkpoint(repr(self), self.files[WEIGHTS])["model"]
        if SKELETON not in self.files:
            model = self._built()
        elif _are_installed(self.facts.get("packages", {})):
            model = self._from_skeleton(weights)
        else:
            # Other versions of its packages may expect other attributes than the skeleton has.
            try:
                model = self._built()
            except StoreError:
                model = self._from_skeleton(weights)
        model.load_state_dict(weights)
        return model.eval()

    def _from_skeleton(self, weights: Mapping[str, "torch.Tensor"]) -> "torch.nn.Module":
        return self._unpickle(SkeletonUnpickler(self.files[SKELETON], self.data.lead, weights))

    def _built(self) -> "torch.nn.Module":
        recipe = Recipe(self._code["factory"], self._code["params"])
        data = self.data
        try:
            return recipe.build(data, self.facts["seed"])
        except RaydataError:
            raise
        except Exception as error:
            raise StoreError(
                f"{self!r} is built anew before it gets its trained weights, and its `__init__` "
                f"failed ({type(error).__name__}: {error}). If that reads initial weights or "
                "another file, put the file back, or make this machine reach it."
            ) from error

    @property
    def model(self) -> Any:
        """The torch module, in evaluation mode, or the estimator."""
        return self._scorer if self.is_torch else self._scorer.estimator

    def to(self, device: "str | torch.device") -> Self:
        """Move a torch model to `device`, and return this object. Batches follow it there."""
        if self.is_torch:
            self._scorer.to(device)
            self.device = device
        return self

    def objective(
        self, wanted: Collection[str] = (), exclude_seen: bool | None = None
    ) -> Objective:
        exclude_seen = self.facts["exclude_seen"] if exclude_seen is None else exclude_seen
        decision = Decision(self.facts.get("positive_class"), self.facts.get("threshold"))
        return objective_type(self.data.kind)(self.data, wanted, exclude_seen, decision)

    def run(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`function(model, batch)`, on the model's device and without gradients."""
        if not self.is_torch:
            return function(self._scorer, batch)
        import torch

        with torch.no_grad():
            return function(self._scorer, tensors.to_device(batch, self.device))

    def __call__(self, batch: Any) -> Any:
        """Return the model's output for a `batch` of a `Loader`, without gradients."""
        return self.run(lambda model, batch: model(batch), batch)

    @functools.cached_property
    def live(self) -> LivePolicy:
        return LivePolicy(self)

    def processor(self, source: str | None = None) -> "Processor":
        """Return the `Processor` that a model of episodes was trained with. It needs no store.

        Args:
            source: For a mix of several robots, the name of one.
        """
        return self.live.processor(source)

    def act(
        self, observation: "LiveSteps", source: str | None = None
    ) -> "np.ndarray | dict[str, np.ndarray]":
        """Return the robot's actions for a live observation, as `Processor.actions` gives them.

        Args:
            observation: One step's raw values, or a list of the latest, as a `Processor` takes.
            source: For a mix of several robots, the name of one.
        """
        processor = self.processor(source)
        return processor.actions(self.live.output(processor, observation), observation)

    def predict(
        self,
        inputs: Any = None,
        top_k: int | None = None,
        *,
        embeddings: bool = False,
        node_type: str | None = None,
    ) -> pa.Table:
        """Return the predictions that `raydata.predict` would write, computed in this process.

        Args:
            inputs: A path, an Arrow table, a DataFrame, a dict of columns, or a list or an array of
                node ids. With `embeddings`, None stands for all nodes. A model of episodes also
                takes an observation, or a list of independent ones, as a request has them.
            top_k, embeddings, node_type: As for `raydata.predict`.
        """
        is_rows = not (inputs is None or isinstance(inputs, str | os.PathLike))
        if is_rows and (observations := self.live.observations_in(inputs)):
            return self.live.answer(observations)
        options: dict[str, Any] = {"top_k": top_k, "embeddings": embeddings, "node_type": node_type}
        table, job = predicting.in_memory(self, inputs, **options)
        for warning in job.findings.as_warnings():
            warnings.warn(warning, stacklevel=2)
        return table
