"""The keys of the training loop, loaded once for all trials: transforms, weights, warm starts."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.config.base import RawConfig
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, StoreError
from raydata.core.order.hashing import checksum
from raydata.core.source import SampleSource
from raydata.sweeps.config import Loop, SweepConfig
from raydata.sweeps.recipes import Recipe, as_positions
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import WEIGHTS, SavedModel
from raydata.sweeps.registry.versions import find_registry, split_reference
from raydata.sweeps.space import Choice, Domain
from raydata.sweeps.train.warm_start import WarmStart
from raydata.tasks.jobs import in_order
from raydata.tasks.objective import Objective, Renumbering
from raydata.tasks.supervised import count_classes

#: The keys of the loop that may be drawn from an interval.
_CONTINUOUS = ("warmup_epochs", "max_grad_norm")


@dataclass(frozen=True, repr=False)
class ClassWeights:
    """Its fields' names are part of the names of trials' folders."""

    fingerprint_name = "raydata.sweeps.loading.ClassWeights"

    by_position: tuple[float, ...]
    given: str

    def __repr__(self) -> str:
        return self.given


class LoopLoader:
    """What cannot work is refused here, before any trial starts."""

    def __init__(self, raw: RawConfig, objective: Objective, registry: Registry, out: str) -> None:
        self._raw = raw
        self._objective = objective
        self._registry = registry
        self._out = out
        self._warm_start = functools.cache(self._find_warm_start)
        self.warnings: list[str] = []
        #: The models that trials may start from.
        self.ancestors: dict[WarmStart | None, SavedModel] = {}

    def load(self, config: SweepConfig, factories: Mapping[str, Any]) -> SweepConfig:
        changed = {
            key: getattr(config, key)
            for key, field in Loop.model_fields.items()
            if getattr(config, key) != field.default
        }
        families = dict(config.model_search_space)
        for name, family in families.items():
            if Recipe(factories[name], {}).is_torch:
                grid = self._load_grid(name, factories[name], family.search_grid, config)
                families[name] = family.model_copy(update={"search_grid": grid})
            elif changed:
                self.warnings.append(
                    f"{name} is an estimator, and does not use `{'`, `'.join(changed)}`. If it has "
                    "a parameter for that, put it in `search_grid`"
                )
        loaded = dict.fromkeys(changed)
        if any(Recipe(factory, {}).is_torch for factory in factories.values()):
            loaded = {key: self._load((key,), value) for key, value in changed.items()}
        return config.model_copy(update=loaded | {"model_search_space": families})

    def _load_grid(
        self, family: str, factory: Any, grid: Mapping[str, Domain], config: SweepConfig
    ) -> dict[str, Domain]:
        path = ("model_search_space", family, "search_grid")
        loaded = dict(grid)
        searched = Recipe(factory, grid).loop_params
        for key, domain in searched.items():
            loaded[key] = self._load_domain((*path, key), domain)
        for key in grid:
            if key in Loop.model_fields and key not in searched:
                self.warnings.append(
                    f"{family}'s `{key}` goes to {name_of(factory)}, which takes it, and not to "
                    "the training loop"
                )

        def is_used(key: str) -> bool:
            domain = searched.get(key, Choice((getattr(config, key),)))
            return not isinstance(domain, Choice) or any(domain.values)

        if is_used("warmup_steps") and is_used("warmup_epochs"):
            raise ConfigError(f"{family} has both `warmup_steps` and `warmup_epochs`. Remove one.")
        decided = "eval_transform" in searched or "eval_transform" in self._raw.values
        if is_used("transform") and self._objective.lead.applies_transform and not decided:
            self.warnings.append(
                f"{family} is scored and served without its `transform`. If that also scales or "
                "reshapes, set `eval_transform`; if not, set it to null"
            )
        return loaded

    def _load_domain(self, path: tuple[str, ...], domain: Domain) -> Domain:
        if isinstance(domain, Choice):
            values = (self._checked(path, value) for value in domain.values)
            return Choice(tuple(self._load(path, value) for value in values))
        if path[-1] not in _CONTINUOUS:
            raise ConfigError(f"{self._raw.place(path)}: takes no interval; list its values")
        self._checked(path, domain.low)
        return domain

    def _checked(self, path: tuple[str, ...], value: Any) -> Any:
        within = ".".join(path[:-1])
        single = RawConfig(
            {path[-1]: value}, f"{self._raw.place(path).rpartition(': ')[0]}: {within}"
        )
        return getattr(single.build(Loop), path[-1])

    def _load(self, path: tuple[str, ...], value: Any) -> Any:
        loaders: dict[str, Callable[[Any], Any]] = {
            "transform": self._transform,
            "eval_transform": self._eval_transform,
            "class_weights": self._class_weights,
            "warm_start": self._warm_start,
        }
        if value is None or path[-1] not in loaders:
            return value
        try:
            return loaders[path[-1]](value)
        except (ConfigError, StoreError) as error:
            raise ConfigError(f"{self._raw.place(path)}: {error}") from error

    def _transform(self, reference: Any) -> Any:
        data = self._objective.data
        if not isinstance(data.source(in_order("train", 1)), SampleSource):
            raise ConfigError(f"a {data.kind} batch is no stack of samples. Do this in `forward`.")
        return load_function(reference)

    def _eval_transform(self, reference: Any) -> Any:
        if not self._objective.lead.applies_transform:
            kind = self._objective.data.lead.kind
            raise ConfigError(f"`predict` cannot apply it to {kind}. Do this in `forward`.")
        return load_function(reference)

    def _class_weights(self, wanted: Any) -> ClassWeights:
        classifier = self._objective.task.classifier
        if classifier is None:
            raise ConfigError("needs examples that have one class each. Remove it.")
        weights = np.ones(len(classifier.classes))
        if wanted != "balanced":
            named = as_positions({"class_weights": wanted}, classifier.classes)["class_weights"]
            weights[list(named)] = list(named.values())
        elif self._objective.lead is not self._objective:
            raise ConfigError("a mix sets its own shares. Give weights, or use its `by_class`.")
        else:
            counts = count_classes(self._objective, as_drawn=True)
            weights[counts > 0] = counts[counts > 0].mean() / counts[counts > 0]
        if not weights.any():
            raise ConfigError("every class has the weight 0. Raise one.")
        return ClassWeights(tuple(weights.tolist()), str(wanted))

    def _find_warm_start(self, reference: str) -> WarmStart | None:
        name, which = split_reference(reference)
        if which is None:
            raise ConfigError(f"names no alias or version. Write it as {name}@staging.")
        # The sweep's own alias is missing on its first day, and another family may have won it.
        is_own_alias = name == self._raw.values["name"] and not which.isdecimal()
        registry = self._registry_with(name)
        if registry is None and not is_own_alias:
            raise ConfigError(
                f"neither this sweep's registry nor runs/{name} has a model {name!r}. Sweep it "
                "first, or give both sweeps one `registry_uri`."
            )
        if registry is None or not (which.isdecimal() or registry.holder(name, which)):
            self.warnings.append(f"{reference} does not exist yet, so training starts cold")
            return None
        # A refitted model has trained on what is still held out, and the one before it has not.
        model = registry.load(name, which).scored
        if not model.is_torch and is_own_alias:
            self.warnings.append(f"{reference} is an estimator, so training starts cold")
            return None
        if not model.is_torch:
            raise ConfigError(f"{reference} is an estimator. Name a torch model.")
        start = warm_start_from(model, self._objective, self._out)
        self.ancestors[start] = model
        self._warn_of_changes(model, start)
        return start

    def _registry_with(self, name: str) -> Registry | None:
        try:
            registry = self._registry if self._registry.has(name) else find_registry(name, None)
        except StoreError:
            return None
        return registry if registry.has(name) else None

    def _warn_of_changes(self, model: SavedModel, start: WarmStart) -> None:
        """For numbers that the kind cannot trace, and that weights therefore do not follow."""
        data = self._objective.data
        if model.data.lead.kind != data.lead.kind or _renumberings(model, self._objective):
            return
        then = model.data.numbering()
        if moved := [key for key, now in data.numbering().items() if then.get(key, now) != now]:
            self.warnings.append(
                f"the columns, classes or ids of {', '.join(moved)} are not those that {start} "
                "was trained on, so a weight that it learned for one may start as another's"
            )


def _renumberings(ancestor: SavedModel, objective: Objective) -> list[Renumbering]:
    earlier = ancestor.data.lead
    return objective.lead.renumberings(earlier) if earlier.kind == objective.data.lead.kind else []


def warm_start_from(ancestor: SavedModel, objective: Objective, out: str) -> WarmStart:
    """For trials on the data of `objective`, which find all that they need under `out`."""
    renumberings = _renumberings(ancestor, objective)
    has_grown = any(len(entry.places) > entry.earlier_count for entry in renumberings)
    start = WarmStart(
        version=f"{ancestor.facts['name']}@{ancestor.version}",
        checksum=checksum(ancestor.files[WEIGHTS]),
        ids_last=has_grown and all(entry.keeps_numbers for entry in renumberings),
    )
    start.prepare(out, ancestor.files[WEIGHTS], objective.data, renumberings)
    return start
