"""Takes over from MLflow the reading of requests to raydata's models. Others stay MLflow's.

MLflow makes a data frame of a request, and another when it enforces the signature. Each time
pandas gives a column one type, so a null in one row rounds a long integer in the next. MLflow has
no hook that comes before either, so its two functions are wrapped.
"""

import dataclasses
import functools
import importlib
import io
import json
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from mlflow.utils.proto_json_utils import NumpyEncoder
from pyarrow import csv

from raydata.core.errors import InputError
from raydata.formats.options import ReadOptions, TextOptions
from raydata.formats.parquet import read_parquet
from raydata.sweeps.registry.cells import MAX_DEPTH, Request
from raydata.sweeps.registry.flavour import LOADER_MODULE
from raydata.tasks.jobs import Column

_JSON = "application/json"
_CSV = "text/csv"
_PARQUET = "application/vnd.apache.parquet"
_JSON_KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")


@functools.cache
def take_over() -> None:
    scoring_server.invocations = functools.partial(_invocations, scoring_server.invocations)
    # As an attribute of `mlflow`, it may be a lazy stand-in for the module.
    pyfunc: Any = importlib.import_module("mlflow.pyfunc")
    pyfunc._enforce_schema = functools.partial(_enforce_schema, pyfunc._enforce_schema)


def _enforce_schema(
    mlflows: Callable[..., Any], data: Any, schema: Any, flavor: str | None = None
) -> Any:
    return data if flavor == LOADER_MODULE else mlflows(data, schema, flavor)


def _invocations(
    mlflows: Callable[..., Any], data: bytes | str, content_type: str, model: Any, input_schema: Any
) -> Any:
    if getattr(model, "loader_module", None) != LOADER_MODULE:
        return mlflows(data, content_type, model, input_schema)
    media_type, _, parameters = (content_type or "").lower().replace(" ", "").partition(";")
    if media_type not in (_JSON, _CSV, _PARQUET) or parameters not in ("", "charset=utf-8"):
        text = f"Set the Content-Type to {_JSON}, {_CSV} or {_PARQUET}, and send text as UTF-8."
        return scoring_server.InvocationsResponse(text, 415, "text/plain")
    body = data.encode() if isinstance(data, str) else data
    try:
        request, params = _parse(body, media_type, model._model_impl.signature)
        answer = _as_json(model.predict(request, params))
    except MlflowException:
        raise
    except Exception as error:  # MLflow too blames the request for whatever a model raises
        message = str(error) if isinstance(error, InputError) else f"The model raised {error!r}."
        raise MlflowException.invalid_parameter_value(message) from error
    return scoring_server.InvocationsResponse(answer, 200, _JSON)


def _parse(body: bytes, media_type: str, signature: Sequence[Column]) -> tuple[Request, Any]:
    """The rows and the `params`."""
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
        rows = _split_as_columns(rows)
    return Request.parse(rows, signature), content.get("params")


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


def _as_json(answer: pd.DataFrame) -> str:
    records: list[dict[str, Any]] = [{} for _ in range(len(answer))]
    for name, column in answer.items():
        for record, value in zip(records, column.tolist(), strict=True):
            if value is not pd.NA:
                record[name] = value
    try:
        return json.dumps({"predictions": records}, cls=NumpyEncoder, allow_nan=False)
    except ValueError as error:
        raise InputError(
            "The answer would repeat an infinite number of the request, which JSON cannot hold. "
            "Send null in its place."
        ) from error
