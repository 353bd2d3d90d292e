"""What MLflow calls to load a version. Registered models name this module, so it cannot move."""

import threading
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException

from raydata.core.defaults import TOP_K
from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.store.frames import as_table
from raydata.sweeps.registry import predicting
from raydata.sweeps.registry.saved import SavedModel, files_in


class ServedModel:
    def __init__(self, saved: SavedModel) -> None:
        self._saved, self._objective = saved, saved.objective()
        self._model = saved.model  # now, so that a server which cannot load it does not start
        self._turn = threading.Lock()

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        params = params or {}
        options = {
            "top_k": params.get("top_k") or TOP_K,
            "embeddings": params.get("embeddings", False),
            "node_type": params.get("node_type") or None,
        }
        try:
            if not model_input.size:
                raise InputError("The request has no rows, or none of the signature's columns.")
            with self._turn:
                answer = self._objective.predict_request(
                    as_table(model_input), lambda inputs: self._predict(inputs, options)
                )
        except (InputError, ConfigError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        frame = answer.to_pandas()
        for name in answer.column_names:
            if answer[name].null_count:  # as NaN, they would make the server's JSON invalid
                frame[name] = pd.Series(answer[name].to_pylist(), dtype=object)
        return frame

    def _predict(self, inputs: Any, options: dict[str, Any]) -> pa.Table:
        table, job = predicting.in_memory(self._saved, inputs, **options)
        # A client sees no warnings, and would take the next file's answer for this one's.
        if job.rejected and not self._objective.takes_rows:
            raise InputError("{source} gave no prediction: {reason}".format(**job.rejected[0]))
        for warning in predicting.warnings_of(job):
            warnings.warn(warning, stacklevel=1)
        return table


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ServedModel:
    store = (model_config or {}).get("store")
    return ServedModel(SavedModel(files_in(Path(path)), store=store and storage.absolute(store)))
