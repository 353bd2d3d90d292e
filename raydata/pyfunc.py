"""What MLflow calls to load a version. Registered models name this module, so it cannot move."""

import errno
import json
import os
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import TEMPORARILY_UNAVAILABLE

from raydata.core.defaults import TOP_K
from raydata.core.errors import AccessDenied, ConfigError, InputError, RaydataError, StorageError
from raydata.core.io import roots, storage
from raydata.formats.columns import array_of
from raydata.sweeps.registry import flavour, predicting, scoring_server
from raydata.sweeps.registry.cells import Request, with_values_as_sent
from raydata.sweeps.registry.saved import SavedModel, files_in
from raydata.tasks.jobs import PATH, Column
from raydata.tasks.requests import as_one_type

#: MLflow's variable for `model_config`.
_CONFIG_VARIABLE = "MLFLOW_PYFUNC_INFERENCE_CONFIG"


class ServedModel:
    """`places` are the folders and URL prefixes that a request may lead to."""

    def __init__(self, saved: SavedModel, signature: list[Column], places: Sequence[str]) -> None:
        self.signature = signature
        self._saved = saved
        self._objective = saved.objective()
        self._model = saved.model  # now, so that a server which cannot load it does not start
        self._turn = threading.Lock()
        self._roots: roots.Roots = None
        if not self._objective.takes_rows or PATH in (column.name for column in signature):
            self._roots = (*places, saved.data.uri) if self._objective.needs_store else (*places,)

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        params = params or {}
        options = {
            "top_k": params.get("top_k") or TOP_K,
            "embeddings": params.get("embeddings", False),
            "node_type": params.get("node_type") or None,
        }
        try:
            return self._answer(model_input, options)
        except RaydataError as error:
            if _is_outage(error):
                raise MlflowException(str(error), TEMPORARILY_UNAVAILABLE) from error
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _answer(self, data: Any, options: dict[str, Any]) -> pd.DataFrame:
        request = data if isinstance(data, Request) else Request.parse(data, self.signature)
        request.require(self.signature)
        rows = request.table(self.signature)
        with self._turn, roots.confined(self._roots):
            answer = self._objective.predict_request(
                rows, lambda inputs: self._predict(inputs, options)
            )
        return with_values_as_sent(answer, request, self._taken_over(request))

    def _predict(self, inputs: Any, options: dict[str, Any]) -> pa.Table:
        if isinstance(inputs, pa.Table):
            inputs = self._as_declared(inputs)
        table, job = predicting.in_memory(self._saved, inputs, **options)
        # A client sees no warnings, and would take the next file's answer for this one's.
        if job.rejected and not self._objective.takes_rows:
            raise InputError("{source} gave no prediction: {reason}".format(**job.rejected[0]))
        for warning in predicting.warnings_of(job):
            warnings.warn(warning, stacklevel=1)
        return table

    def _as_declared(self, rows: pa.Table) -> pa.Table:
        """With one type for each column, which is the signature's if that has one."""
        types = {column.name: column.type for column in self.signature}
        columns = {}
        for name in rows.column_names:
            column = as_one_type(array_of(rows, name))
            try:
                columns[name] = column.cast(types.get(name) or column.type)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(f"{name!r} must be {types[name]} ({error}). Fix it.") from error
        return pa.table(columns)

    def _taken_over(self, request: Request) -> dict[str, str]:
        """The request's columns, by the names that they have if an answer repeats them."""
        outputs = {column.name for column in self._objective.answer_columns()}
        names = {f"input_{name}" if name in outputs else name: name for name in request.columns}
        renamed = self._objective.renamed_columns.items()
        return names | {new: old for new, old in renamed if old in request.columns}


def _is_outage(error: RaydataError) -> bool:
    if getattr(error.__cause__, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP):
        return False
    return isinstance(error, StorageError) and not isinstance(error, AccessDenied)


def _roots_in(model_config: dict[str, Any]) -> list[str]:
    # MLflow passes on only the keys that a version was saved with, and earlier ones lack this.
    from_environment = json.loads(os.environ.get(_CONFIG_VARIABLE) or "{}")
    places = (from_environment | model_config).get(flavour.ROOTS) or []
    if not isinstance(places, list | tuple) or not all(places):
        raise ConfigError(f"`roots` is {places!r}. Give a list of folders and URL prefixes.")
    return list(map(storage.absolute, places))


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ServedModel:
    scoring_server.take_over()
    model_config = model_config or {}
    store = model_config.get("store")
    saved = SavedModel(files_in(Path(path)), store=store and storage.absolute(store))
    return ServedModel(saved, flavour.request_columns(path), _roots_in(model_config))
