"""The files that make a saved model an MLflow model. `raydata.pyfunc` loads it."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

from raydata.core.cluster import runtime
from raydata.formats.columns import is_list
from raydata.sweeps.registry import packages
from raydata.sweeps.registry.saved import Files, SavedModel, files_in
from raydata.tasks.base import Objective
from raydata.tasks.jobs import PATH, Column, Job
from raydata.tasks.sent_files import PATH_OR_FILE

LOADER_MODULE = "raydata.pyfunc"
#: The key of `model_config` for the places that a request may name.
ROOTS = "roots"
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "long": pa.int64(),
    "double": pa.float64(),
    "binary": pa.binary(),
    "string": pa.string(),
}


def _type(kind: pa.DataType | None) -> Any:
    from mlflow.types.schema import AnyType, Array, DataType

    if kind is None:
        return AnyType()
    if is_list(kind):
        return Array(_type(kind.value_type))
    known = {
        DataType.boolean: pa.types.is_boolean(kind),
        DataType.long: pa.types.is_integer(kind),
        DataType.double: pa.types.is_floating(kind),
        DataType.binary: pa.types.is_binary(kind),
    }
    return next((own for own, fits in known.items() if fits), DataType.string)


def _schema(columns: list[Column]) -> Any:
    from mlflow.types import ColSpec, Schema

    return Schema([ColSpec(_type(one.type), one.name, one.required) for one in columns])


def _signature(objective: Objective, job: Job) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    params = [ParamSpec("top_k", "long", 0)]
    if objective.needs_store:
        params += [ParamSpec("embeddings", "boolean", False), ParamSpec("node_type", "string", "")]
    request = objective.request_columns(job)
    answer = objective.answer_columns()
    return ModelSignature(_schema(request), _schema(answer), ParamSchema(params))


def request_columns(folder: str) -> list[Column]:
    """Those of the signature of a saved version. One of lists has no type."""
    from mlflow.models import Model

    columns = [
        Column(spec["name"], _ARROW_TYPES.get(spec["type"]), spec["required"])
        for spec in Model.load(folder).get_input_schema().to_dict()
    ]
    # An earlier version that took only a path must still have a use without `roots`.
    return PATH_OR_FILE if columns == [Column(PATH, pa.string(), required=True)] else columns


def mlflow_files(model: SavedModel, objective: Objective, scratch: str) -> Files:
    """`objective` has the store that the model was trained on."""
    from mlflow import pyfunc

    # MLflow lets a user set only the keys that are here.
    model_config: dict[str, Any] = {ROOTS: []}
    if objective.needs_store:
        model_config["store"] = objective.data.uri
    # Or MLflow would take the requirements of whatever project the sweep was started in.
    alone = runtime.environment(MLFLOW_UV_AUTO_DETECT="false")
    with tempfile.TemporaryDirectory() as folder, alone, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="mlflow")  # advice for those who call it
        pyfunc.save_model(
            folder,
            loader_module=LOADER_MODULE,
            signature=_signature(objective, Job(scratch, 1, 0)),
            pip_requirements=packages.requirements(objective.extras, model.facts["packages"]),
            model_config=model_config,
        )
        return files_in(Path(folder))
