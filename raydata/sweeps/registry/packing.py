"""From the winning trial to the files of a saved model."""

import json
from typing import Any

from ray import cloudpickle

from raydata.core.io import storage
from raydata.core.store.shards import Shard, shards_in
from raydata.sweeps.registry import packages, saved
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import BEST, Trial


def with_facts(files: Files, **facts: Any) -> Files:
    known = json.loads(files.get(saved.FACTS, "{}"))
    return files | {saved.FACTS: json.dumps(known | facts, indent=1).encode()}


def pack(winner: Trial, facts: dict[str, Any]) -> Files:
    """This fits an estimator, or builds a torch model, once more."""
    config, recipe, objective = winner.config, winner.recipe, winner.objective
    data, transform = objective.data, config.eval_transform if recipe.is_torch else None
    params = {key: own for key, own in recipe.params.items() if key not in recipe.loop_params}
    code = {"factory": recipe.factory, "params": params, "carried": objective.carry()}
    files = {saved.CODE: cloudpickle.dumps(code | {"transform": transform})}
    for name, size in shards_in(objective.kept_shards()).items():
        files[f"shards/{name}"] = data.shards.buffer(Shard(shard=name, bytes=size)).to_pybytes()
    if recipe.is_torch:
        files[saved.WEIGHTS] = storage.read_bytes(winner.path(BEST))
    else:
        files[saved.ESTIMATOR] = cloudpickle.dumps(estimators.fit(winner).estimator)
    files = with_facts(
        files,
        format_version=saved.MODEL_FORMAT.version if transform else 1,
        name=config.name,
        seed=config.seed,
        **facts,
        batch_size=winner.batch_size,
        exclude_seen=config.exclude_seen,
        store=data.uri,
        fingerprint=data.fingerprint,
        manifest=saved.manifest_of(data),
    )
    model = SavedModel(files)
    built = model.model
    if recipe.is_torch:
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
