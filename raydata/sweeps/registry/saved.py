"""A trained model with all that it needs, as the files that a registry keeps."""

import dataclasses
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import pyarrow as pa

from raydata.core.config.base import RawConfig
from raydata.core.defaults import TOP_K
from raydata.core.errors import StoreError
from raydata.core.io import storage
from raydata.core.loader import tensors
from raydata.core.store.base import Manifest, Store
from raydata.core.store.shards import Shard, Shards, shards_in
from raydata.core.versions import Format
from raydata.formats.ids import ids_from
from raydata.kinds import objective_type, stored_kind
from raydata.objectives.base import Objective
from raydata.objectives.jobs import Job
from raydata.objectives.tabular import Fitted, Tabular
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.registry.passed_through import PassedThrough
from raydata.sweeps.registry.predicting import predictions
from raydata.sweeps.registry.unpickling import unpickle

FACTS, CODE, WEIGHTS, ESTIMATOR = "model.json", "code.pkl", "weights.pt", "estimator.pkl"
MODEL_FORMAT = Format("saved model", 1)
Files = dict[str, bytes]


@dataclasses.dataclass(frozen=True)
class _OwnShards(Shards):
    """Looks among a model's own files before it looks in the store."""

    files: Files

    def buffer(self, shard: Shard) -> pa.Buffer:
        own = self.files.get(f"shards/{shard['shard']}")
        return super().buffer(shard) if own is None else pa.py_buffer(own)


def restore_store(uri: str, manifest: Manifest, carried: dict[str, Any], files: Files) -> Any:
    """A store whose config has its code and maps, and none of the arrays that it was made from."""
    kind = stored_kind(uri, manifest)
    config = RawConfig(kind(uri, manifest).config.given() | carried).build(kind.config_type)
    return kind(uri, manifest, config, _OwnShards(uri, files))


def manifest_of(data: Store[Any, Any]) -> dict[str, Any]:
    return {**data.manifest, "config": data.config.model_dump(mode="json", exclude_unset=True)}


def pack(objective: Objective, recipe: Recipe, trained: Files, facts: dict[str, Any]) -> Files:
    from ray import cloudpickle

    data = objective.data
    code = {"factory": recipe.factory, "params": dict(recipe.params), "carried": objective.carry()}
    facts = {
        **MODEL_FORMAT.header,
        **facts,
        "store": data.uri,
        "fingerprint": data.fingerprint,
        "manifest": manifest_of(data),
    }
    shards = {
        f"shards/{name}": data.shards.buffer(Shard(shard=name, bytes=size)).to_pybytes()
        for name, size in shards_in(objective.kept_shards()).items()
    }
    own = {FACTS: json.dumps(facts, indent=1).encode(), CODE: cloudpickle.dumps(code)}
    return own | trained | shards


class SavedModel:
    """A model from the registry, with its preprocessing and id maps.

    Attributes:
        model: the torch module, in evaluation mode, or the estimator.
        data: the store as it was in training. `data.preprocessing`, `data.classes` and its id maps
            work even if the store is gone.
        facts: its family, parameters, seed, data fingerprint, sweep config and metrics.
    """

    def __init__(self, files: Files, version: int | None = None, store: str | None = None) -> None:
        self.files, self.version, self._store = files, version, store
        self.facts: dict[str, Any] = json.loads(files[FACTS])
        MODEL_FORMAT.check("The model", self.facts)
        self.is_torch, self.device = WEIGHTS in files, "cpu"

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedModel, (self.files, self.version, self._store)

    def __repr__(self) -> str:
        return (
            f"<raydata model {self.facts['name']} version {self.version}: {self.facts['family']}>"
        )

    def _unpickle(self, name: str) -> Any:
        try:
            return unpickle(self.files[name])
        except (ImportError, AttributeError) as error:
            raise StoreError(
                f"{self!r} needs code that is not here ({error}). Install it, or add its folder to "
                "PYTHONPATH."
            ) from error

    @functools.cached_property
    def _code(self) -> Any:
        return self._unpickle(CODE)

    @functools.cached_property
    def data(self) -> Any:
        shards = {name: own for name, own in self.files.items() if name.startswith("shards/")}
        uri = self._store or self.facts["store"]
        return restore_store(uri, self.facts["manifest"], self._code["carried"], shards)

    @functools.cached_property
    def _scorer(self) -> Any:
        if not self.is_torch:
            objective = self.objective()
            assert isinstance(objective, Tabular)
            return Fitted(self._unpickle(ESTIMATOR), len(objective.classes))
        from raydata.sweeps.train import checkpoints

        model = Recipe(self._code["factory"], self._code["params"]).build(self.data, 0)
        model.load_state_dict(checkpoints.decode(repr(self), self.files[WEIGHTS])["model"])
        return model.eval()

    @property
    def model(self) -> Any:
        return self._scorer if self.is_torch else self._scorer.estimator

    def to(self, device: Any) -> Self:
        if self.is_torch:
            self._scorer.to(device)
            self.device = device
        return self

    def objective(
        self, wanted: Collection[str] = (), exclude_seen: bool | None = None
    ) -> Objective:
        exclude_seen = self.facts["exclude_seen"] if exclude_seen is None else exclude_seen
        return objective_type(self.data.kind)(self.data, wanted, exclude_seen)

    #: Its name in the first release.
    task = objective

    def run(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`function(model, batch)`, on the model's device and without gradients."""
        if not self.is_torch:
            return function(self._scorer, batch)
        import torch

        with torch.no_grad():
            return function(self._scorer, tensors.to_device(batch, self.device))

    def __call__(self, batch: Any) -> Any:
        """The scores for a batch of a `Loader`."""
        return self.run(lambda model, own: model(own), batch)

    def predict(
        self,
        inputs: Any,
        top_k: int = TOP_K,
        *,
        embeddings: bool = False,
        node_type: str | None = None,
    ) -> pa.Table:
        """Predictions under your own ids and labels, in this process, as `raydata predict` writes.

        Args:
            inputs: a path, or rows in memory: an Arrow table, a data frame, a dict of columns, or
                a list or an array of node ids.
            top_k, embeddings, node_type: as for `raydata.predict`.
        """
        from pyarrow import parquet

        with tempfile.TemporaryDirectory() as scratch:
            if not isinstance(inputs, str | os.PathLike):
                is_column = isinstance(inputs, list | tuple | pa.Array | pa.ChunkedArray)
                is_column = is_column or getattr(inputs, "ndim", None) == 1
                rows = {"id": ids_from(inputs)} if is_column else inputs
                table = pa.table(dict(rows) if isinstance(rows, Mapping) else rows)
                inputs = f"{scratch}/rows.parquet"
                parquet.write_table(table, inputs)
            job = Job(
                scratch,
                self.facts["batch_size"],
                0,
                top_k,
                embeddings=embeddings,
                node_type=node_type,
            )
            tables = list(predictions(self, storage.absolute(inputs), job))
        for item in job.rejected:
            warnings.warn("Left out {source}: {reason}".format(**item), stacklevel=2)
        for warning in job.warnings:
            warnings.warn(warning, stacklevel=2)
        passed = PassedThrough()
        for table in tables:
            passed.note(table)
        return pa.concat_tables(map(passed.typed, tables), promote_options="permissive")
