"""Shows trials while they run, on the console and in MLflow."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from raydata.core.errors import RaydataError
from raydata.core.progress import LINE_INTERVAL_SECONDS, Progress
from raydata.sweeps.train.curves import Curve
from raydata.sweeps.train.trials import Trial

_LOOK_SECONDS = 2


@dataclass
class _Followed:
    trial: Trial
    has_ended: bool = False
    #: The step that its last line gave, and when.
    step: int = 0
    shown: float = field(default_factory=time.monotonic)


class Watcher:
    """Reads the trials' folders on a thread of its own, so that a slow registry delays no trial.

    `log(trial, ended)` is called on that thread alone, until the watcher is left.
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

    def __exit__(self, *error: Any) -> None:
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
                followed = list(self._followed.values())
                self._followed = {one.trial.id: one for one in followed if not one.has_ended}
            for one in followed:
                try:
                    self._show(one)
                    self._log(one.trial, one.has_ended)
                except (
                    RaydataError
                ) as error:  # the results are in the folders, so the search goes on
                    self.warnings = self.warnings or [f"progress was not always shown: {error}"]

    def _show(self, one: _Followed) -> None:
        if one.has_ended or time.monotonic() - one.shown < LINE_INTERVAL_SECONDS:
            return
        curve = Curve.read(one.trial)
        if curve and curve.step > one.step:
            one.step = curve.step
            one.shown = time.monotonic()
            self.progress.say(f"    {_describe(one.trial, curve)}")


def _describe(trial: Trial, curve: Curve) -> str:
    epoch, step = divmod(curve.step - 1, curve.steps_in_epoch)
    facts = [
        f"epoch {epoch + 1}/{trial.config.epochs}",
        f"step {step + 1:,}/{curve.steps_in_epoch:,}",
    ]
    if curve.latest_loss is not None:
        facts.append(f"loss {curve.latest_loss:.4g}")
    metric = trial.setting.goal.metric
    if history := trial.read().history:
        facts.append(f"val {metric} {history[-1]['val'][metric]:.4f}")
    return f"{trial.title}: {', '.join(facts)}"
