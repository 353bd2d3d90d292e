"""A saved model's metrics on other data, measured as a sweep measures the model that serves."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydata.core.errors import ConfigError, InputError, suggest
from raydata.core.io import roots, storage
from raydata.core.store.base import AnyStore, Store
from raydata.core.store.versions import MANIFEST, read_manifest
from raydata.kinds.registry import objective_type, stored_kind
from raydata.sweeps.registry import predicting
from raydata.sweeps.registry.saved import SavedModel
from raydata.tasks.base import count_of
from raydata.tasks.exposure import UnknownExposure, overlap
from raydata.tasks.jobs import Job, TrainedModel
from raydata.tasks.objective import Evaluation, Incomparable, Objective


class _Models(NamedTuple):
    """A version, as the objective of some data takes it."""

    serving: TrainedModel
    #: The one that knows which samples there were. It is another if `serving` is its refit.
    scored: TrainedModel
    was_refitted: bool


def evaluate(
    saved: SavedModel, data: Any, split: str | None, metrics: Sequence[str], num_actors: int
) -> dict[str, float]:
    """`data` is a store, the path of a store or of labelled files, or rows in memory."""
    wanted = list(metrics or saved.facts["metrics"]["test"])
    with roots.scratch_folder() as scratch:
        job = Job(scratch, saved.facts["batch_size"], num_actors)
        store = _as_store(data)
        if store is not None:
            evaluation = _of_store(saved, store, split, wanted, job)
        elif split is not None:
            raise ConfigError("`split` is for a store, and all of these rows count. Remove it.")
        else:
            evaluation = _of_rows(saved, data, wanted, job)
    if evaluation.unreadable:
        job.findings.warn(
            f"{count_of(len(evaluation.unreadable))} could not be read, such as "
            f"{evaluation.unreadable[0]}"
        )
    for warning in job.findings.as_warnings():
        warnings.warn(warning, stacklevel=3)
    for name in metrics:
        if name not in evaluation.metrics:
            raise ConfigError(f"There is no metric {name!r}; {suggest(name, evaluation.metrics)}")
    return {name: evaluation.metrics[name] for name in metrics or evaluation.metrics}


def _as_store(data: Any) -> AnyStore | None:
    if isinstance(data, Store):
        return data
    if not isinstance(data, str | os.PathLike):
        return None
    uri = storage.absolute(data)
    # A folder of data may have a file of that name too.
    names = storage.list_names(uri) if storage.is_folder(uri) else []
    if not {MANIFEST, "report.json"} <= set(names):
        return None
    manifest = read_manifest(uri)
    return stored_kind(uri, manifest)(uri, manifest)


def _models_for(saved: SavedModel, data: AnyStore) -> _Models:
    was_refitted = saved.scored is not saved
    if data.kind == saved.data.kind:
        return _Models(saved, saved.scored, was_refitted)
    if data.kind != saved.data.lead.kind:
        raise Incomparable(
            f"{data.uri} holds `kind: {data.kind}`, and {saved!r} takes {saved.data.kind}. Give "
            "data of that kind."
        )
    objective = saved.objective()
    serving = objective.as_model_of_lead(saved)
    return _Models(serving, objective.as_model_of_lead(saved.scored), was_refitted)


def _objective_on(data: AnyStore, saved: SavedModel, wanted: Sequence[str]) -> Objective:
    """With the model's own values for the options that decide what it is judged on."""
    kind = objective_type(data.kind)
    theirs = saved.data if saved.data.kind == data.kind else saved.data.lead
    options = {key: getattr(theirs.config, key) for key in kind.judged_by}
    options |= {
        key: getattr(theirs.config, key)
        for key in data.training_options(data.config).keys() & data.batch_options
    }
    return kind(data.with_options(**options), wanted, saved.facts["exclude_seen"])


def _of_rows(saved: SavedModel, rows: Any, wanted: Sequence[str], job: Job) -> Evaluation:
    is_path = isinstance(rows, str | os.PathLike)
    path = storage.absolute(rows) if is_path else predicting.save_rows(rows, job)
    try:
        data = saved.objective().lead.labelled(saved, path, job)
        models = _models_for(saved, data)
        objective = _objective_on(data, saved, wanted)
        split = list(data.splits)[-1]
        _warn_of_seen(objective, models, split, job)
        return objective.score(models.serving, split, job)
    except InputError as error:
        if is_path:
            raise
        raise InputError(str(error).replace(path, "The input")) from error


def _of_store(
    saved: SavedModel, data: AnyStore, split: str | None, wanted: Sequence[str], job: Job
) -> Evaluation:
    models = _models_for(saved, data)
    objective = _objective_on(data, saved, wanted)
    if split is None and "test" in data.splits:
        only = _unseen_test(objective, models, job)
        return objective.score(models.serving, "test", dataclasses.replace(job, only=only))
    split = split or ("val" if "val" in data.splits else "train")
    data.require_split(split)
    _warn_of_seen(objective, models, split, job)
    return objective.score(models.serving, split, job)


def _unseen_test(objective: Objective, models: _Models, job: Job) -> np.ndarray | None:
    remedy = 'Give newer data, or score the whole split with `split="test"` (`--split test`).'
    try:
        shared = overlap(objective, models.scored, job, was_refitted=models.was_refitted)
    except UnknownExposure as error:
        raise InputError(f"The model may have trained on `test`: {error}. {remedy}") from error
    if shared is None or shared.unseen.all():
        return None
    if not shared.unseen.any():
        cause = "was refitted" if models.was_refitted else "may have trained"
        raise InputError(f"The model {cause} on all of `test` in {objective.data.uri}. {remedy}")
    job.findings.warn(
        f"the scores leave out {count_of(int((~shared.unseen).sum()))} of `test` that the model "
        f"may have trained on, and rest on the other {int(shared.unseen.sum()):,}"
    )
    return shared.unseen


def _warn_of_seen(objective: Objective, models: _Models, split: str, job: Job) -> None:
    with contextlib.suppress(UnknownExposure):
        shared = overlap(objective, models.scored, job, split, was_refitted=models.was_refitted)
        if shared is not None and shared.seen.any():
            job.findings.warn(
                f"{int(shared.seen.sum()):,} of the {count_of(len(shared.seen))} are like ones "
                "that the model has trained on, which may flatter it"
            )
