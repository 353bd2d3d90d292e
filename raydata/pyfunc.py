"""What MLflow calls to load a version. Registered models name this module, so it cannot move.

raydata reads the requests to its own models in MLflow's place. MLflow's server makes a data frame
of a request, and `PyFuncModel.predict` makes another to enforce the signature. Each time pandas
gives a column one type, so a null in one row rounds a long integer in the next. No signature avoids
the first, the versions that are registered cannot avoid the second, and no hook comes before
either. So loading a version wraps those two functions. Other models pass through them unchanged.
"""

import base64
import dataclasses
import datetime
import errno
import functools
import io
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.protos.databricks_pb2 import TEMPORARILY_UNAVAILABLE
from mlflow.pyfunc import PyFuncModel, scoring_server
from mlflow.types import Schema
from pyarrow import csv

from raydata.core.errors import AccessDenied, ConfigError, InputError, RaydataError, StorageError
from raydata.core.io import roots, storage
from raydata.formats.columns import array_of
from raydata.formats.options import ReadOptions, TextOptions
from raydata.formats.parquet import read_parquet
from raydata.sweeps.registry import predicting
from raydata.sweeps.registry.cells import MAX_DEPTH, Request, with_values_as_sent
from raydata.sweeps.registry.saved import LOADER_MODULE, ROOTS, SavedModel, files_in
from raydata.tasks.base import Column
from raydata.tasks.requests import PATH, PATH_OR_FILE, as_one_type

#: MLflow's variable for `model_config`.
_CONFIG_VARIABLE = "MLFLOW_PYFUNC_INFERENCE_CONFIG"
_JSON = "application/json"
_CSV = "text/csv"
_PARQUET = "application/vnd.apache.parquet"
_JSON_KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "long": pa.int64(),
    "double": pa.float64(),
    "binary": pa.binary(),
    "string": pa.string(),
}
#: The types of a request's `params`, and how a message names them.
_PARAMS = {
    "top_k": (int, "an integer"),
    "embeddings": (bool, "true or false"),
    "node_type": (str, "text"),
}


class ServedModel:
    """`places` are the folders and URL prefixes that a request may lead to."""

    def __init__(self, saved: SavedModel, signature: list[Column], places: Sequence[str]) -> None:
        self._signature = signature
        self._saved = saved
        self._objective = saved.objective().lead
        self._model = saved.model  # now, so that a server which cannot load it does not start
        self._turn = threading.Lock()
        self._roots: roots.Roots = None
        if not self._objective.takes_rows or PATH in (column.name for column in signature):
            self._roots = (*places, saved.data.uri) if self._objective.needs_store else (*places,)

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        try:
            return self._answer(model_input, self._options_in({} if params is None else params))
        except RaydataError as error:
            if _is_outage(error):
                raise MlflowException(str(error), TEMPORARILY_UNAVAILABLE) from error
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _options_in(self, params: object) -> dict[str, Any]:
        """The options of a `Job`. As in MLflow, a param that the signature lacks is dropped."""
        if not isinstance(params, Mapping):
            raise InputError('`params` must be an object, such as {"top_k": 3}. Fix it.')
        options: dict[str, Any] = {}
        for name in _PARAMS if self._objective.needs_store else ["top_k"]:
            value = params.get(name)
            if isinstance(value, np.generic):
                value = value.item()
            wanted, description = _PARAMS[name]
            if value is not None and type(value) is not wanted:
                raise InputError(f"`{name}` is {value!r:.60}, and must be {description}. Fix it.")
            if value:
                options[name] = value
        return options

    def _answer(self, data: Any, options: dict[str, Any]) -> pd.DataFrame:
        if observations := self._saved.live.observations_in(data):
            with self._turn:
                actions = self._saved.live.answer(observations)
            return pd.DataFrame(actions.to_pydict())
        request = data if isinstance(data, Request) else Request.parse(data, self._signature)
        request.require(self._signature)
        rows = request.table(self._signature)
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
        rejected = job.findings.rejected
        if rejected and not self._objective.takes_rows:
            raise InputError("{source} gave no prediction: {reason}".format(**rejected[0]))
        for warning in job.findings.as_warnings():
            warnings.warn(warning, stacklevel=1)
        return table

    def _as_declared(self, rows: pa.Table) -> pa.Table:
        """With one type for each column, which is the signature's if that has one."""
        types = {column.name: column.type for column in self._signature}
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
    places = (from_environment | model_config).get(ROOTS) or []
    if not isinstance(places, list | tuple) or not all(places):
        raise ConfigError(f"`roots` is {places!r}. Give a list of folders and URL prefixes.")
    return list(map(storage.absolute, places))


def _request_columns(schema: Schema) -> list[Column]:
    """Those of the signature of a saved version. A column of lists has no type."""
    columns = [
        Column(spec["name"], _ARROW_TYPES.get(spec["type"]), required=spec["required"])
        for spec in schema.to_dict()
    ]
    # An earlier version that took only a path must still have a use without `roots`.
    return PATH_OR_FILE if columns == [Column(PATH, pa.string(), required=True)] else columns


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ServedModel:
    _take_over_requests()
    model_config = model_config or {}
    store = model_config.get("store")
    saved = SavedModel(files_in(Path(path)))
    # A release wrote the model's own store here, which does not ask for a later version of it.
    if store and ("store_version" in saved.facts or store != saved.facts["store"]):
        saved = SavedModel(saved.files, store=storage.absolute(store))
    signature = _request_columns(Model.load(path).get_input_schema())
    return ServedModel(saved, signature, _roots_in(model_config))


@functools.cache
def _take_over_requests() -> None:
    mlflows_predict = PyFuncModel.predict

    @functools.wraps(mlflows_predict)
    def predict(self: PyFuncModel, data: Any, params: dict[str, Any] | None = None) -> Any:
        if self.loader_module != LOADER_MODULE:
            return mlflows_predict(self, data, params)
        # Despite its underscore, MLflow marks this as a stable API for developers.
        return self._model_impl.predict(data, params)

    PyFuncModel.predict = predict  # type: ignore[method-assign]
    scoring_server.invocations = functools.partial(_invocations, scoring_server.invocations)


def _invocations(
    mlflows: Callable[..., scoring_server.InvocationsResponse],
    data: bytes | str,
    content_type: str,
    model: PyFuncModel,
    input_schema: Schema,
) -> scoring_server.InvocationsResponse:
    if getattr(model, "loader_module", None) != LOADER_MODULE:
        return mlflows(data, content_type, model, input_schema)
    media_type, _, parameters = (content_type or "").lower().replace(" ", "").partition(";")
    if media_type not in (_JSON, _CSV, _PARQUET) or parameters not in ("", "charset=utf-8"):
        text = f"Set the Content-Type to {_JSON}, {_CSV} or {_PARQUET}, and send text as UTF-8."
        return scoring_server.InvocationsResponse(text, 415, "text/plain")
    body = data.encode() if isinstance(data, str) else data
    try:
        request, params = _parse(body, media_type, _request_columns(input_schema))
        answer = _as_json(model.predict(request, params))
    except MlflowException:
        raise
    except Exception as error:  # MLflow too blames the request for whatever a model raises
        message = str(error) if isinstance(error, InputError) else f"The model raised {error!r}."
        raise MlflowException.invalid_parameter_value(message) from error
    return scoring_server.InvocationsResponse(answer, 200, _JSON)


def _parse(body: bytes, media_type: str, signature: Sequence[Column]) -> tuple[Any, Any]:
    """The rows, as `ServedModel.predict` takes them, and the `params`."""
    try:
        if media_type == _CSV:
            request = Request.parse(_read_csv(body), signature)
            return dataclasses.replace(request, is_untyped=True), None
        if media_type == _PARQUET:
            return Request.parse(_read_parquet(body), signature), None
        content = json.loads(body)
    except RecursionError as error:
        raise InputError(f"The JSON is nested more than {MAX_DEPTH} deep. Send rows.") from error
    except (ValueError, OSError, pa.ArrowException) as error:
        raise InputError(f"The request is not {media_type} ({error!s:.200}). Fix it.") from error
    keys = [key for key in _JSON_KEYS if isinstance(content, dict) and key in content]
    if len(keys) != 1:
        raise InputError(f"The JSON must be an object with one of: {', '.join(_JSON_KEYS)}.")
    rows = content[keys[0]]
    if keys == ["dataframe_split"]:
        rows = Request.parse(_split_as_columns(rows), signature)
    return rows, content.get("params")


def _split_as_columns(split: Any) -> dict[str, list[Any]]:
    names = split.get("columns") if isinstance(split, dict) else None
    if not isinstance(names, list) or not isinstance(split.get("data"), list):
        raise InputError("`dataframe_split` needs the lists `columns` and `data`. Give both.")
    for number, row in enumerate(split["data"], 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise InputError(f"Row {number} is no list of {len(names)} values. Fix it.")
    names = list(map(str, names))
    _require_distinct(names)
    return {name: [row[place] for row in split["data"]] for place, name in enumerate(names)}


def _read_csv(body: bytes) -> pa.Table:
    """As text, since a type for a whole column would depend on all of its rows."""
    options = {
        "read_options": csv.ReadOptions(block_size=len(body) + 1, use_threads=False),
        "parse_options": csv.ParseOptions(newlines_in_values=True),
    }
    names = csv.read_csv(io.BytesIO(body), **options).column_names
    _require_distinct(names)
    as_text = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    return csv.read_csv(io.BytesIO(body), convert_options=as_text, **options)


def _read_parquet(body: bytes) -> pa.Table:
    """As a file, which has a limit on how far it expands."""
    with tempfile.NamedTemporaryFile(prefix="request-") as file:
        file.write(body)
        file.flush()
        options = ReadOptions(options=TextOptions())
        return pa.concat_tables(read_parquet(file.name, len(body), options, 0, None))


def _require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError("Two columns of the request have the same name. Remove one.")


def _for_json(value: object) -> object:
    """The values that JSON has no type for, as MLflow writes them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return base64.encodebytes(value).decode("ascii")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _as_json(answer: pd.DataFrame) -> str:
    records: list[dict[str, Any]] = [{} for _ in range(len(answer))]
    for name, column in answer.items():
        for record, value in zip(records, column.tolist(), strict=True):
            if value is not pd.NA:
                record[name] = value
    try:
        return json.dumps({"predictions": records}, default=_for_json, allow_nan=False)
    except ValueError as error:
        raise InputError(
            "The answer would repeat an infinite number of the request, which JSON cannot hold. "
            "Send null in its place."
        ) from error
