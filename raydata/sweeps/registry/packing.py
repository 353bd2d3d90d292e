"""From the winning trial to the files of a saved model, which is also an MLflow model."""

import contextlib
import functools
import json
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydata.core.cluster import runtime
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.store.shards import Shard, shards_in
from raydata.formats.columns import is_list
from raydata.sweeps.registry import pickles, saved
from raydata.sweeps.registry.saved import (
    LOADER_MODULE,
    ROOTS,
    Files,
    SavedModel,
    files_in,
    installed_version,
)
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import BEST, Trial
from raydata.tasks.base import Column
from raydata.tasks.exposure import EXPOSURE, Exposure, gone_since
from raydata.tasks.jobs import Job
from raydata.tasks.objective import Objective

if TYPE_CHECKING:
    import torch
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, Array, DataType, Schema

#: A sample's keys take up to 17 bytes. With more samples, they are left to the store.
_MAX_SAVED_SAMPLES = 1_000_000
#: raydata has a line of its own, and Ray only lends its pickler.
_NOT_PINNED = ("raydata", "ray")


def with_facts(files: Files, **facts: Any) -> Files:
    known = json.loads(files.get(saved.FACTS, "{}"))
    return files | {saved.FACTS: json.dumps(known | facts, indent=1).encode()}


def with_exposure(
    files: Files,
    objective: Objective,
    ancestor: SavedModel | None,
    unseen: Mapping[str, np.ndarray],
    job: Job,
) -> Files:
    """`unseen` has flags for each held-out split of which its `ancestor` saw some."""
    if not unseen and objective.count_keys() > _MAX_SAVED_SAMPLES:
        return files
    exposure = Exposure.of(objective, objective.data, job)
    if exposure is None:
        return files
    if "val" in unseen:
        keys = objective.scored_keys("val", objective.data, job)
        exposure = exposure.also_learning({name: keys[name][~unseen["val"]] for name in keys})
    if "test" in unseen:
        exposure = exposure.also_seeing(~unseen["test"])
    if unseen:
        files = with_facts(files, has_seen_test=True)
    if ancestor is not None and ancestor.data.lead.kind == objective.data.lead.kind:
        with contextlib.suppress(InputError):  # it learned from data of another form
            gone = gone_since(objective, ancestor, job)
            exposure = exposure.including(gone) if gone else exposure
    return files | {EXPOSURE: exposure.encode()}


def with_scored_model(refitted: Files, scored: Files) -> Files:
    """A refitted model's files, and those in which the model that was scored differs from it."""
    differing = {name: content for name, content in scored.items() if refitted.get(name) != content}
    return refitted | {saved.SCORED + name: content for name, content in differing.items()}


def pack_refit(trial: Trial, scored: SavedModel) -> Files:
    """Its store is that of `scored`, but for what the refit has counted anew, which it carries."""
    objective = trial.objective
    content = objective.data.content
    changed = {key: content[key] for key in objective.refitted_content if key in content}
    manifest = scored.facts["manifest"]
    facts = scored.facts | {
        "manifest": manifest | {"content": manifest["content"] | changed},
        "refit": {"samples": objective.data.splits["train"]},
    }
    rounds = {} if scored.is_torch else estimators.rounds_until_stopping(scored.model)
    return _pack(trial, facts, [objective.kept_shards(), changed], rounds)


def pack(winner: Trial, facts: dict[str, Any]) -> Files:
    """This fits an estimator, or builds a torch model, once more."""
    objective = winner.objective
    data = objective.data
    of_store = {
        "store": data.uri,
        "store_version": data.version,
        "fingerprint": data.fingerprint,
        "manifest": saved.manifest_of(data),
    }
    return _pack(winner, facts | of_store, objective.kept_shards(), {})


def _pack(winner: Trial, facts: dict[str, Any], shards: object, changes: dict[str, Any]) -> Files:
    """`changes` are those to an estimator's parameters."""
    config = winner.config
    recipe = winner.recipe
    objective = winner.objective
    data = objective.data
    transform = config.eval_transform if recipe.is_torch else None
    params = {key: value for key, value in recipe.params.items() if key not in recipe.loop_params}
    code = {
        "factory": recipe.factory,
        "params": params,
        "carried": objective.bundled_config(),
        "transform": transform,
    }
    variables = pickles.variables_of(code)
    files = {saved.CODE: pickles.dumps(code, variables)}
    for name, size in shards_in(shards).items():
        files[f"shards/{name}"] = data.shards.buffer(Shard(shard=name, bytes=size)).to_pybytes()
    if recipe.is_torch:
        files[saved.WEIGHTS] = storage.read_bytes(winner.path(BEST))
    else:
        fitted = estimators.fit(winner, changes=changes)
        files[saved.ESTIMATOR] = pickles.dumps(fitted.estimator, variables)
    files = with_facts(
        files,
        **saved.MODEL_FORMAT.header,
        name=config.name,
        seed=config.seed,
        environment=sorted(variables),
        batch_size=winner.batch_size,
        exclude_seen=config.exclude_seen,
    )
    files = with_facts(files, **facts)
    model = SavedModel(files)
    built = model.model
    # A skeleton would keep whatever `__init__` has made of a variable.
    if recipe.is_torch and not pickles.variables_of([recipe.factory, recipe.model_params]):
        model = _with_skeleton(model, built)
    used = {*model.modules, "torch" if recipe.is_torch else "sklearn"}
    return with_facts(model.files | model.live.files(), packages=_versions_of(used))


def _with_skeleton(model: SavedModel, built: "torch.nn.Module") -> SavedModel:
    """Only a skeleton that is seen to load is kept."""
    skeleton = pickles.dump_skeleton(built, model.data.lead)
    if skeleton is None:
        return model
    whole = SavedModel(model.files | {saved.SKELETON: skeleton})
    try:
        return whole if type(whole.model).__name__ == type(built).__name__ else model
    except Exception:  # its attributes are the user's, and may raise anything
        return model


@functools.cache
def _providers() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()


def _versions_of(modules: Iterable[str]) -> dict[str, str]:
    """The installed distributions that these modules come from."""
    tops = {module.partition(".")[0] for module in modules} - set(_NOT_PINNED)
    names = {name for top in tops for name in _providers().get(top, ())}
    return {name: installed_version(name) for name in sorted(names)}


def _requirements(extras: Sequence[str], versions: Mapping[str, str]) -> list[str]:
    """Lines for pip. raydata is taken from where it was installed from."""
    distribution = metadata.distribution("raydata")
    name = f"raydata[{','.join(extras)}]" if extras else "raydata"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        first = f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif origin:
        first = f"{name} @ {origin['url']}"
    else:
        first = f"{name}=={distribution.version}"
    return [first, *(f"{package}=={version}" for package, version in versions.items())]


def _mlflow_type(kind: pa.DataType | None) -> "DataType | Array | AnyType":
    from mlflow.types.schema import AnyType, Array, DataType

    if kind is None:
        return AnyType()
    if is_list(kind):
        return Array(_mlflow_type(kind.value_type))
    known = {
        DataType.boolean: pa.types.is_boolean(kind),
        DataType.long: pa.types.is_integer(kind),
        DataType.double: pa.types.is_floating(kind),
        DataType.binary: pa.types.is_binary(kind),
    }
    return next((candidate for candidate, fits in known.items() if fits), DataType.string)


def _schema(columns: list[Column]) -> "Schema":
    from mlflow.types import ColSpec, Schema

    specs = [ColSpec(_mlflow_type(column.type), column.name, column.required) for column in columns]
    return Schema([*specs])


def _signature(model: SavedModel, objective: Objective, job: Job) -> "ModelSignature":
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    params = [ParamSpec("top_k", "long", 0)]
    if objective.needs_store:
        params += [ParamSpec("embeddings", "boolean", False), ParamSpec("node_type", "string", "")]
    request = [*objective.lead.request_columns(job), *model.live.request_columns()]
    answer = objective.lead.answer_columns()
    return ModelSignature(_schema(request), _schema(answer), ParamSchema(params))


def mlflow_files(model: SavedModel, objective: Objective, scratch: str) -> Files:
    """`objective` has the store that the model was trained on."""
    from mlflow import pyfunc

    # MLflow lets a user set only the keys that are here.
    model_config: dict[str, Any] = {ROOTS: []}
    if objective.needs_store:
        model_config["store"] = ""
    # Or MLflow would take the requirements of whatever project the sweep was started in.
    alone = runtime.environment(MLFLOW_UV_AUTO_DETECT="false")
    with tempfile.TemporaryDirectory() as folder, alone, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="mlflow")  # advice for those who call it
        pyfunc.save_model(
            folder,
            loader_module=LOADER_MODULE,
            signature=_signature(model, objective, Job(scratch, batch_size=1, num_actors=0)),
            pip_requirements=_requirements(objective.lead.extras, model.facts["packages"]),
            model_config=model_config,
        )
        return files_in(Path(folder))
