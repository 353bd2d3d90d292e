"""What people learn of a sweep: its progress, its report and its notices."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from raydata.core.config.functions import name_of
from raydata.core.errors import ConfigError, RaydataError
from raydata.core.findings import LINE_INTERVAL_SECONDS, Progress
from raydata.core.io.secrets import expand, redact, scheme_of
from raydata.core.order.positions import SPLITS
from raydata.core.store.shards import Format
from raydata.sweeps.config import Loop, SweepConfig
from raydata.sweeps.registry.client import Comparison
from raydata.sweeps.train.trials import Curve, SweepContext, Trial, plain
from raydata.tasks.base import count_of, format_metric
from raydata.tasks.objective import Evaluation

REPORT_FORMAT = Format("sweep report", 1)
_LOOK_SECONDS = 2

log = logging.getLogger("raydata")
log.addHandler(logging.NullHandler())


@dataclass
class _Followed:
    trial: Trial
    has_ended: bool = False
    #: The step that its last line gave, and when.
    step: int = 0
    shown: float = field(default_factory=time.monotonic)


class TrialMonitor:
    """Shows trials while they run, on the console and in MLflow.

    It reads their folders on a thread of its own, so that a slow registry delays no trial.
    `log(trial, ended)` is called on that thread alone, until the monitor is left.
    """

    def __init__(self, progress: Progress, log: Callable[[Trial, bool], None]) -> None:
        self.progress = progress
        self._log = log
        self.warnings: list[str] = []
        self._followed: dict[str, _Followed] = {}
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._leaving.set()
        self._thread.join()

    def follow(self, trial: Trial) -> None:
        with self._lock:
            self._followed[trial.id] = _Followed(trial)

    def release(self, trial: Trial) -> None:
        with self._lock:
            self._followed[trial.id] = _Followed(trial, has_ended=True)

    def _watch(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._leaving.wait(_LOOK_SECONDS)
            with self._lock:
                snapshot = list(self._followed.values())
                for followed in snapshot:
                    if followed.has_ended:
                        del self._followed[followed.trial.id]
            for followed in snapshot:
                try:
                    self._show(followed)
                    self._log(followed.trial, followed.has_ended)
                except RaydataError as error:
                    # The results are in the folders, so the search goes on.
                    self.warnings = self.warnings or [f"progress was not always shown: {error}"]

    def _show(self, followed: _Followed) -> None:
        if followed.has_ended or time.monotonic() - followed.shown < LINE_INTERVAL_SECONDS:
            return
        curve = Curve.read(followed.trial)
        if curve and curve.step > followed.step:
            followed.step = curve.step
            followed.shown = time.monotonic()
            self.progress.say(f"    {_describe(followed.trial, curve)}")


def _describe(trial: Trial, curve: Curve) -> str:
    epoch, step = divmod(curve.step - 1, curve.steps_in_epoch)
    facts = [
        f"epoch {epoch + 1}/{trial.config.epochs}",
        f"step {step + 1:,}/{curve.steps_in_epoch:,}",
    ]
    if curve.latest_loss is not None:
        facts.append(f"loss {curve.latest_loss:.4g}")
    metric = trial.context.goal.metric
    if history := trial.read().history:
        facts.append(f"val {metric} {history[-1]['val'][metric]:.4f}")
    return f"{trial.title}: {', '.join(facts)}"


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
        "refit": None,
        "promoted": False,
    }


def public_config(config: SweepConfig, context: SweepContext) -> Any:
    """As JSON, and without secrets."""
    options = config.model_dump(exclude={"data", "model_search_space", "notify"})
    options |= {key: getattr(context.config, key) for key in Loop.model_fields}
    space = {
        name: {
            "model_class": name_of(family.model_class),
            "search_grid": {key: vars(domain) for key, domain in family.search_grid.items()},
        }
        for name, family in config.model_search_space.items()
    }
    data = context.data.manifest["config"]
    return redact(plain(options | {"model_search_space": space, "data": data}))


def leaderboard(trials: list[Trial]) -> list[dict[str, Any]]:
    """A row for each trial, the best first."""
    rows = []
    for trial in trials:
        record = trial.read()
        goal = trial.context.goal
        best = record.best(goal)
        row = {
            "id": trial.id,
            "family": trial.family,
            "params": dict(trial.recipe.params),
            "score": best["val"][goal.metric] if best else None,
            **vars(record),
        }
        score = goal.score(best["val"]) if best else -math.inf
        rows.append((score, plain(row)))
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


def describe_seen_val(winner: Trial, unseen: np.ndarray) -> str:
    return (
        f"{winner.config.warm_start} has trained on {count_of(int((~unseen).sum()))} of `val`. The "
        "winner's metrics and gates leave them out, but they helped to choose its trial and epoch"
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
    if report["refit"]:
        notes.append(
            f"These scores are the winner's. Version {report['version']} is its refit on "
            f"{count_of(report['refit']['samples'])} of all splits, which none is left to score"
        )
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
        f"{split} {format_metric(scores[metric])}"
        for split, scores in report["metrics"].items()
        if metric in scores
    )
    verb = "promoted to" if report["promoted"] else "not promoted to"
    return [
        f"Best: {best['family']} {json.dumps(best['params'])}",
        f"{metric}: {values}",
        *_notes(report),
        f"Version {report['version']} is {verb} {report['name']}@{decision['alias']}: "
        f"{decision['reason']}",
    ]


class Notifier:
    """Checks its URLs at once, so that a typing error does not cost the one notice that matters."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = [expand(url, "notify") for url in urls]
        self._services = []
        if not urls:
            return
        try:
            import apprise
        except ImportError as error:
            raise ConfigError("`notify` needs Apprise. Install raydata[notify].") from error
        # Its messages quote URLs and the servers' replies.
        logging.getLogger("apprise").propagate = False
        for number, url in enumerate(self.urls, 1):
            service = apprise.Apprise()
            if not service.add(url):
                raise ConfigError(
                    f"Entry {number} of `notify` ({scheme_of(url)}) is not an Apprise URL. Fix it."
                )
            self._services.append(service)

    def send(self, title: str, body: str, failed: bool) -> list[dict[str, object]]:
        """Whether each URL took the notice. Nothing here fails the run."""
        title, body = redact([title, body], self.urls)
        log.log(logging.ERROR if failed else logging.INFO, "%s: %s", title, body)
        sent = []
        for url, service in zip(self.urls, self._services, strict=True):
            try:
                kind = "failure" if failed else "success"
                taken = bool(service.notify(body, title, kind, body_format="text"))
            except Exception:
                taken = False
            sent.append({"to": scheme_of(url), "sent": taken})
        return sent
