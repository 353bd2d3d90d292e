"""From the winning trial to the files of a saved model."""

import json
from typing import Any

import numpy as np

from raydata.core.io import storage
from raydata.core.store.shards import Shard, shards_in
from raydata.sweeps.registry import packages, pickling, saved
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import BEST, Trial
from raydata.tasks.base import Objective
from raydata.tasks.exposure import EXPOSURE, Exposure
from raydata.tasks.jobs import Job

#: A sample's keys take up to 17 bytes. With more samples, they are left to the store.
_MAX_SAVED_SAMPLES = 1_000_000


def with_facts(files: Files, **facts: Any) -> Files:
    known = json.loads(files.get(saved.FACTS, "{}"))
    return files | {saved.FACTS: json.dumps(known | facts, indent=1).encode()}


def with_exposure(
    files: Files, objective: Objective, inherited: np.ndarray | None, job: Job
) -> Files:
    """`inherited` flags the test samples that the model which it started from has seen."""
    if inherited is None and objective.count_keys() > _MAX_SAVED_SAMPLES:
        return files
    exposure = Exposure.of(objective, objective.data, job)
    if exposure is None:
        return files
    if inherited is not None:
        exposure = exposure.also_seeing(inherited)
        files = with_facts(files, has_seen_test=True)
    return files | {EXPOSURE: exposure.encode()}


def pack(winner: Trial, facts: dict[str, Any]) -> Files:
    """This fits an estimator, or builds a torch model, once more."""
    config = winner.config
    recipe = winner.recipe
    objective = winner.objective
    data = objective.data
    transform = config.eval_transform if recipe.is_torch else None
    params = {key: own for key, own in recipe.params.items() if key not in recipe.loop_params}
    code = {"factory": recipe.factory, "params": params, "carried": objective.carry()}
    code["transform"] = transform
    variables = pickling.variables_of(code)
    files = {saved.CODE: pickling.dumps(code, variables)}
    for name, size in shards_in(objective.kept_shards()).items():
        files[f"shards/{name}"] = data.shards.buffer(Shard(shard=name, bytes=size)).to_pybytes()
    if recipe.is_torch:
        files[saved.WEIGHTS] = storage.read_bytes(winner.path(BEST))
    else:
        files[saved.ESTIMATOR] = pickling.dumps(estimators.fit(winner).estimator, variables)
    files = with_facts(
        files,
        **saved.MODEL_FORMAT.header,
        name=config.name,
        seed=config.seed,
        environment=sorted(variables),
        **facts,
        batch_size=winner.batch_size,
        exclude_seen=config.exclude_seen,
        store=data.uri,
        fingerprint=data.fingerprint,
        manifest=saved.manifest_of(data),
    )
    model = SavedModel(files)
    built = model.model
    # A skeleton would keep whatever `__init__` has made of a variable.
    if recipe.is_torch and not pickling.variables_of([recipe.factory, recipe.model_params]):
        model = _with_skeleton(model, built)
    used = {*model.modules, "torch" if recipe.is_torch else "sklearn"}
    return with_facts(model.files, packages=packages.versions_of(used))


def _with_skeleton(model: SavedModel, built: Any) -> SavedModel:
    """Only a skeleton that is seen to load is kept."""
    from raydata.sweeps.registry import skeletons

    if (skeleton := skeletons.dump(built, model.data.lead)) is None:
        return model
    whole = SavedModel(model.files | {saved.SKELETON: skeleton})
    try:
        return whole if type(whole.model).__name__ == type(built).__name__ else model
    except Exception:  # its attributes are the user's, and may raise anything
        return model
