"""What lets a search go on: the names of its trials, and the points that it has started."""

import math
import time
from typing import Any

from raydata.core.config.fingerprints import identity
from raydata.core.io import storage
from raydata.core.order.hashing import digest
from raydata.core.store.shards import read_json, write_json
from raydata.core.versions import Format
from raydata.sweeps.config import Loop
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.space import Point
from raydata.sweeps.train.trials import Setting, Trial

SEARCH_FORMAT = Format("search", 1)
#: Keys of the sweep that a trial's result depends on.
_SHAPING = {"seed", "cv_folds", "exclude_seen", "global_batch_size", "epochs", "patience"}


def _is_shaped_by_decision(setting: Setting) -> bool:
    by_positive_class = setting.goal.metric.endswith(("precision", "recall"))
    has_two_classes = setting.decision.positive is not None
    return has_two_classes and (by_positive_class or setting.config.threshold is not None)


class Ledger:
    """The points that a search has started, and the time that it has used.

    A trial is named by all that it depends on, so a later run finds its folder.
    """

    def __init__(self, setting: Setting, factories: dict[str, Any]) -> None:
        self.setting = setting
        self.factories = factories
        self.warnings: list[str] = []
        config = setting.config
        data = setting.data
        code = self._fingerprint(setting.objective(data).code())
        common = data.fingerprint, code, config.model_dump(include=_SHAPING), vars(setting.goal)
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
            if _is_shaped_by_decision(setting) or not Recipe(factory, {}).is_torch:
                model = digest(model, vars(setting.decision))
            self._family_keys[name] = digest(name, model, common)
        space = {
            name: {key: vars(domain) for key, domain in domains.items()}
            for name, domains in config.space.items()
        }
        key = digest(self._family_keys, self._fingerprint(space), config.search)
        self._uri = storage.join(setting.out, "searches", f"{key[:12]}.json")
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
        return identity(value, self._warn)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def trial_at(self, point: Point) -> Trial:
        recipe = Recipe(self.factories[point.family], point.params(self.setting.config.space))
        params = self._fingerprint(sorted(recipe.params.items()))
        name = digest(self._family_keys[point.family], params)[:12]
        return Trial(name, point.family, recipe, self.setting)

    def save(self) -> None:
        used = {"points": self.points, "seconds": time.time() - self._began}
        write_json(self._uri, {**SEARCH_FORMAT.header, **used})
