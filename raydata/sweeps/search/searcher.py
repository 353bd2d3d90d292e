"""What a search tries next, which trials it stops early, and what lets it go on after a break."""

import json
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raydata.core.config.fingerprints import identity
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.shards import Format, read_json, write_json
from raydata.sweeps.config import Loop, SweepConfig
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.space import OptunaPoints, Point, grid_points, random_points
from raydata.sweeps.train.trials import Epoch, Goal, SweepContext, Trial

if TYPE_CHECKING:
    from raydata.sweeps.reporting import TrialMonitor

SEARCH_FORMAT = Format("search", 1)
#: Keys of the sweep that a trial's result depends on.
_SHAPING = {"seed", "cv_folds", "exclude_seen", "global_batch_size", "epochs", "patience"}


def _is_shaped_by_decision(context: SweepContext) -> bool:
    by_positive_class = context.goal.metric.endswith(("precision", "recall"))
    has_two_classes = context.decision.positive is not None
    return has_two_classes and (by_positive_class or context.config.threshold is not None)


class SearchState:
    """The points that a search has started, and the time that it has used.

    A trial is named by all that it depends on, so a later run finds its folder.
    """

    def __init__(self, context: SweepContext, factories: dict[str, Any]) -> None:
        self.context = context
        self.factories = factories
        self.findings = Findings()
        config = context.config
        data = context.data
        code = self._fingerprint(context.objective(data).code())
        common = data.fingerprint, code, config.model_dump(include=_SHAPING), vars(context.goal)
        loop = {
            key: getattr(config, key)
            for key, field in Loop.model_fields.items()
            if getattr(config, key) != field.default
        }
        self._family_keys = {}
        for name, factory in factories.items():
            model = self._fingerprint(getattr(factory, "__mro__", factory))
            if loop and Recipe(factory, {}).is_torch:
                model = digest(model, self._fingerprint(loop))
            # An estimator has no checkpoint to lose, so its name may change with how it is scored.
            if _is_shaped_by_decision(context) or not Recipe(factory, {}).is_torch:
                model = digest(model, vars(context.decision))
            self._family_keys[name] = digest(name, model, common)
        space = {
            name: {key: vars(domain) for key, domain in domains.items()}
            for name, domains in config.space.items()
        }
        key = digest(self._family_keys, self._fingerprint(space), config.search)
        self._uri = storage.join(context.out, "searches", f"{key[:12]}.json")
        saved: Any = {"points": [], "seconds": 0}
        if storage.stat(self._uri):
            saved = read_json(self._uri)
            SEARCH_FORMAT.check(self._uri, saved)
        self.points = [Point(*point) for point in saved["points"]]
        #: When the search would have begun, had it never been interrupted.
        self._began: float = time.time() - saved["seconds"]
        self.deadline = self._began + (config.time_budget_seconds or math.inf)

    def _fingerprint(self, value: Any) -> str:
        """What has none gets a name that no run has had, so its trials are not reused."""
        return identity(value, self.findings.warn)

    def trial_at(self, point: Point) -> Trial:
        recipe = Recipe(self.factories[point.family], point.params(self.context.config.space))
        params = self._fingerprint(sorted(recipe.params.items()))
        name = digest(self._family_keys[point.family], params)[:12]
        return Trial(name, point.family, recipe, self.context)

    def save(self) -> None:
        used = {"points": self.points, "seconds": time.time() - self._began}
        write_json(self._uri, {**SEARCH_FORMAT.header, **used})


class PointSearcher(Searcher):
    """Chooses points, beginning with those that an earlier run had started."""

    def __init__(self, state: SearchState, monitor: "TrialMonitor") -> None:
        super().__init__("score", "max")
        config = state.context.config
        self._state = state
        self._monitor = monitor
        self._limit = config.trial_count
        self._earlier = list(state.points)
        if config.search == "grid":
            self._stream = grid_points(config.space)
        else:
            self._stream = random_points(config.space, config.seed)
        self._optuna = None
        if config.search == "optuna":
            self._optuna = OptunaPoints(config.space, config.seed, "max", self._limit)
        self._started: list[Trial] = []
        #: The trials that have not ended, by Tune's ids.
        self.active: dict[str, Trial] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its searcher for `Tuner.restore`, and SearchState does that

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def trials(self) -> list[Trial]:
        """With those of an earlier run that this one did not reach."""
        rest = self._earlier[len(self._started) : self._limit]
        return [*self._started, *map(self._state.trial_at, rest)]

    def suggest(self, trial_id: str) -> Any:
        number = len(self._started)
        known = self._earlier[number] if number < len(self._earlier) else None
        if number >= self._limit or (known is None and time.time() > self._state.deadline):
            return Searcher.FINISHED
        point = self._choose(trial_id, known)
        if known is None:
            self._state.points.append(point)
        self._state.save()
        trial = self._state.trial_at(point)
        self.active[trial_id] = trial
        self._started.append(trial)
        self._monitor.follow(trial)
        # A ticket is a trial as text: Tune would search through parameters that are objects.
        return {"trial": json.dumps([trial.id, *point])}

    def _choose(self, trial_id: str, known: Point | None) -> Point:
        taken = self._state.points[: len(self._started)]
        if self._optuna:
            point = self._optuna.ask(trial_id, known)
            if point not in taken:
                return point
            self._optuna.tell(trial_id, None)  # it chose a point a second time
        point = known or next(point for point in self._stream if point not in taken)
        if self._optuna:
            self._optuna.ask(trial_id, point)
        return point

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial = self.active.pop(trial_id)
        goal = self._state.context.goal
        if error:
            trial.update(status="failed", error="its process died; Ray's log has the cause")
        if self._optuna:
            best = trial.read().best(goal)
            self._optuna.tell(trial_id, goal.score(best["val"]) if best else None)
        self._state.save()
        ended = len(self._started) - len(self.active)
        self._monitor.release(trial)
        self._monitor.progress.say(f"  trial {ended}/{self._limit}: {trial.describe()}")


def result_of(history: list[Epoch], goal: Goal) -> dict[str, Any]:
    """What Tune's searcher and scheduler are told of a trial after these epochs."""
    score = max((goal.score(epoch["val"]) for epoch in history), default=math.nan)
    return {"score": score, "epoch": len(history)}


def scheduler_of(config: SweepConfig) -> ASHAScheduler | None:
    grace = config.grace_epochs or max(1, config.epochs // 4)
    if config.scheduler != "asha" or grace >= config.epochs:
        return None
    # `max_t` is out of reach: a trial ends by itself.
    return ASHAScheduler(
        "epoch", "score", "max", max_t=config.epochs + 1, grace_period=grace, reduction_factor=3
    )
