"""The parts of a sweep's report."""

import json
import math
from typing import Any

from raydata.core.config.functions import name_of
from raydata.core.io.secrets import redact
from raydata.core.order.splits import SPLITS
from raydata.core.versions import Format
from raydata.sweeps.config import Loop, SweepConfig
from raydata.sweeps.registry.client import Comparison
from raydata.sweeps.train.trials import Setting, Trial, plain
from raydata.tasks.base import Evaluation
from raydata.tasks.metrics import count_of, format_metric

REPORT_FORMAT = Format("sweep report", 1)


def empty_report(name: str) -> dict[str, Any]:
    """The keys that even a sweep which fails at once has."""
    return {
        **REPORT_FORMAT.header,
        "kind": "sweep",
        "name": name,
        "rows": 0,
        "rejected": [],
        "warnings": [],
        "best": None,
        "metrics": {},
        "trials": [],
        "gates": [],
        "promoted": False,
    }


def public_config(config: SweepConfig, setting: Setting) -> Any:
    """As JSON, and without secrets."""
    options = config.model_dump(exclude={"data", "model_search_space", "notify"})
    options |= {key: getattr(setting.config, key) for key in Loop.model_fields}
    space = {
        name: {
            "model_class": name_of(family.model_class),
            "search_grid": {key: vars(domain) for key, domain in family.search_grid.items()},
        }
        for name, family in config.model_search_space.items()
    }
    data = setting.data.manifest["config"]
    return redact(plain(options | {"model_search_space": space, "data": data}))


def leaderboard(trials: list[Trial]) -> list[dict[str, Any]]:
    """A row for each trial, the best first."""
    rows = []
    for trial in trials:
        record = trial.read()
        goal = trial.setting.goal
        best = record.best(goal)
        row = {
            "id": trial.id,
            "family": trial.family,
            "params": dict(trial.recipe.params),
            "score": best["val"][goal.metric] if best else None,
            **vars(record),
        }
        merit = goal.merit(best["val"]) if best else -math.inf
        rows.append((merit, plain(row)))
    return [row for _, row in sorted(rows, key=lambda pair: -pair[0])]


def describe_scores(evaluations: dict[str, Evaluation]) -> dict[str, Any]:
    """For each split its metrics, the samples that they rest on, and those that were unreadable."""
    ordered = {split: evaluations[split] for split in SPLITS}
    return {
        "metrics": {split: scores.metrics for split, scores in ordered.items()},
        "scored": {split: scores.samples for split, scores in ordered.items()},
        "unreadable": {split: len(scores.unreadable) for split, scores in ordered.items()},
        "unreadable_sources": sorted(
            {source for scores in ordered.values() for source in scores.unreadable}
        ),
    }


def comparison_of(report: dict[str, Any]) -> Comparison:
    decision = report["decision"]
    return Comparison(
        metric=decision["metric"],
        score=decision["test"][decision["metric"]],
        holder=decision["holder"],
        holder_score=decision["holder_test"][decision["metric"]],
        samples=decision["samples"],
    )


def _notes(report: dict[str, Any]) -> list[str]:
    notes = []
    if report.get("positive_class") is not None:
        threshold = report["threshold"]
        start = "" if threshold is None else f", from a probability of {threshold:.4g} on"
        notes.append(f"The positive class is {report['positive_class']!r}{start}")
    if sources := report["unreadable_sources"]:
        counts = report["unreadable"].items()
        where = ", ".join(f"{count_of(count)} of {split}" for split, count in counts if count)
        notes.append(f"Could not be read: {where}, such as {sources[0]}")
    if seen := report.get("seen_by_warm_start"):
        notes.append(f"Left out of test, as the warm start trained on them: {count_of(seen)}")
    if names := report["environment"]:
        notes.append(f"To load it, a process needs {', '.join(names)} in its environment")
    return notes


def summarise(report: dict[str, Any]) -> list[str]:
    if "decision" not in report:
        return []
    best = report["best"]
    metric = report["metric"]
    decision = report["decision"]
    values = ", ".join(
        f"{split} {format_metric(own[metric])}"
        for split, own in report["metrics"].items()
        if metric in own
    )
    verb = "promoted to" if report["promoted"] else "not promoted to"
    return [
        f"Best: {best['family']} {json.dumps(best['params'])}",
        f"{metric}: {values}",
        *_notes(report),
        f"Version {report['version']} is {verb} {report['name']}@{decision['alias']}: "
        f"{decision['reason']}",
    ]
