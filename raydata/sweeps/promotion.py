"""The candidate against the model that is serving, on the samples that neither has seen."""

import functools
import math
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.errors import RaydataError
from raydata.core.io import storage
from raydata.sweeps import judging
from raydata.sweeps.judging import Candidate
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import SavedModel
from raydata.sweeps.train.trials import Setting
from raydata.tasks import exposure
from raydata.tasks.base import Evaluation, Incomparable
from raydata.tasks.jobs import Job
from raydata.tasks.metrics import count_of, format_metric


class _Undecided(RaydataError):
    """Both models run on this data, and yet their scores could not show which is better."""


@dataclass(frozen=True)
class _Comparison:
    candidate: Evaluation
    holder: Evaluation
    #: The test samples that one of them has seen, or may have.
    left_out: int


def contest(
    setting: Setting, registry: Registry, version: int, candidate: Candidate, scratch: str
) -> dict[str, Any]:
    """Promote `version` if it is no worse than the holder, whoever that is by then."""
    name = setting.config.name
    alias = setting.config.target_env
    while True:
        holder = registry.holder(name, alias)
        decision = {"holder": holder} | _decide(
            setting, registry, version, holder, candidate, scratch
        )
        if not decision["promoted"] or registry.promote(name, alias, version, expected=holder):
            return decision


def _decide(
    setting: Setting,
    registry: Registry,
    version: int,
    holder: int | None,
    candidate: Candidate,
    scratch: str,
) -> dict[str, Any]:
    config = setting.config
    goal = setting.goal
    test = candidate.evaluations["test"]

    def declined(reason: str) -> dict[str, Any]:
        model = f"{config.name}@{config.target_env}"
        options = f"--registry {shlex.quote(registry.uri)} --promote {version}"
        command = f"raydata models {model} {options}"
        return {"promoted": False, "reason": f"{reason}. To promote it anyway, run `{command}`"}

    if goal.merit(test.metrics) == -math.inf:
        return {"promoted": False, "reason": f"its test {goal.metric} is NaN"}
    if holder == version:
        return {"promoted": True, "reason": "it had the alias already"}
    if candidate.doubt:
        return declined(candidate.doubt)
    if holder is None:
        facts = {"test": test.metrics, "samples": test.samples}
        return {"promoted": True, "reason": "no version had the alias", **facts}
    try:
        rival = registry.load(config.name, holder)
        if not storage.is_folder(rival.facts["store"]):  # moved, with the sweep's folder
            rival = SavedModel(rival.files, holder, setting.data.uri)
        compare = functools.partial(_compare, setting, candidate, rival)
        return _verdict(setting, rival, judging.with_job(setting, compare, scratch))
    except (_Undecided, exposure.UnknownExposure) as error:
        return declined(f"it cannot be compared with version {holder}: {error}")
    except Exception as error:  # its code is the user's, and may raise anything
        cause = str(error) if isinstance(error, RaydataError) else repr(error)
        return declined(f"version {holder} cannot be scored on this data: {cause.rstrip('.')}")


def _compare(setting: Setting, candidate: Candidate, rival: SavedModel, job: Job) -> _Comparison:
    if rival.data.kind != setting.data.kind:
        raise Incomparable(f"it is a model for {rival.data.kind}")
    overlap = exposure.overlap(setting.objective(setting.data), rival, job)
    ours = candidate.evaluations["test"]
    only = candidate.unseen
    if overlap is not None and not overlap.unseen.all():
        only = overlap.unseen if only is None else only & overlap.unseen
        if not only.any():
            raise _too_few(setting, 0, overlap)
        ours = judging.score(setting, SavedModel(candidate.files), "test", job, only)
    if ours.samples < setting.config.min_gate_samples:
        raise _too_few(setting, ours.samples, overlap)
    theirs = judging.score(setting, rival, "test", job, only)
    return _Comparison(ours, theirs, left_out=0 if only is None else int(np.sum(~only)))


def _too_few(setting: Setting, samples: int, overlap: exposure.Overlap | None) -> _Undecided:
    return _Undecided(
        f"`test` has {count_of(samples)} that neither trained on, and `min_gate_samples` is "
        f"{setting.config.min_gate_samples:,}{overlap.advice if overlap else ''}"
    )


def _verdict(setting: Setting, rival: SavedModel, comparison: _Comparison) -> dict[str, Any]:
    goal = setting.goal
    ours = comparison.candidate
    theirs = comparison.holder
    samples = count_of(ours.samples)
    if comparison.left_out:
        samples += " that neither trained on"
    if goal.merit(ours.metrics) == -math.inf:
        raise _Undecided(f"{goal.metric} is NaN on the {samples}")
    counts_misses = setting.objective(setting.data).counts_misses(goal.metric)
    if not counts_misses and set(ours.unreadable) != set(theirs.unreadable):
        example = min(set(ours.unreadable) ^ set(theirs.unreadable))
        raise _Undecided(
            f"only one of them can read {example}, and {goal.metric} cannot count it as a miss"
        )
    is_no_worse = goal.merit(ours.metrics) >= goal.merit(theirs.metrics)
    deciding = goal.metric
    if not is_no_worse and _falls_short_of_new_precision(setting, rival, comparison):
        is_no_worse = True
        deciding = "precision"
    return {
        "promoted": is_no_worse,
        "metric": deciding,
        "test": ours.metrics,
        "holder_test": theirs.metrics,
        "samples": ours.samples,
        "left_out": comparison.left_out,
        "reason": f"its test {deciding} is {format_metric(ours.metrics[deciding])}, against "
        f"{format_metric(theirs.metrics[deciding])} for version {rival.version}, on {samples}",
    }


def _falls_short_of_new_precision(
    setting: Setting, rival: SavedModel, comparison: _Comparison
) -> bool:
    """A model that was never held to today's `min_precision` gets its recall cheaply."""
    wanted = setting.decision.min_precision
    if wanted is None or rival.facts["config"].get("threshold") == {"min_precision": wanted}:
        return False
    ours = comparison.candidate.metrics["precision"]
    return comparison.holder.metrics["precision"] < min(wanted, ours)
