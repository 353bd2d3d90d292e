"""`refit`: the winner's settings, trained once more on the samples of all splits."""

import dataclasses
import functools
import math

from raydata.core.errors import ConfigError, RunError
from raydata.sweeps import promotion
from raydata.sweeps.loading import warm_start_from
from raydata.sweeps.registry import packing
from raydata.sweeps.registry.saved import Files, SavedModel
from raydata.sweeps.search.tuning import finish_trial
from raydata.sweeps.train.trials import SweepContext, Trial
from raydata.tasks.jobs import Job
from raydata.tasks.objective import Objective


def require_refit(objective: Objective) -> None:
    """So that a kind which cannot is refused before the search."""
    if type(objective).all_in_train is Objective.all_in_train:
        raise ConfigError(
            f"`kind: {objective.data.kind}` cannot train on all of its splits. Remove `refit`."
        )


def refit(winner: Trial, scored: SavedModel, ancestor: SavedModel | None, scratch: str) -> Files:
    """The files of the version. `scored` is the winner as it was gated, which they include."""
    context = winner.context
    data = promotion.with_job(context, context.objective(context.data).for_refit, scratch)
    trial = dataclasses.replace(
        winner, id=f"{winner.id}-refit", context=dataclasses.replace(context, data=data)
    )
    if winner.recipe.is_torch:
        trial = dataclasses.replace(trial, fixed_epochs=scored.facts["epoch"])
        _train(trial, ancestor, scratch)
    finish = functools.partial(_pack_and_try, trial, winner.context, scored)
    return packing.with_scored_model(promotion.with_job(context, finish, scratch), scored.files)


def _train(trial: Trial, ancestor: SavedModel | None, scratch: str) -> None:
    if ancestor is not None:
        warm_start_from(ancestor, trial.objective, trial.context.out)
    if trial.read().status != "done":
        finish_trial(trial, scratch)
    record = trial.read()
    if record.status != "done":
        cause = record.error or "it was interrupted"
        raise RunError(
            f"The winner cannot be trained on all the data: {cause.rstrip('.')}. Run the sweep "
            "again, or remove `refit`."
        )


def _pack_and_try(trial: Trial, context: SweepContext, scored: SavedModel, job: Job) -> Files:
    """Its score on `test` says nothing of its quality, but shows that it gives numbers."""
    files = packing.pack_refit(trial, scored)
    evaluation = promotion.evaluate(context, SavedModel(files), "test", job)
    was_defined = scored.facts["metrics"]["test"][context.goal.metric] is not None
    if was_defined and context.goal.score(evaluation.metrics) == -math.inf:
        raise RunError(
            f"Trained on all the data, the winner's {context.goal.metric} is NaN. Check `val` and "
            "`test` for extreme values, or remove `refit`."
        )
    return files
