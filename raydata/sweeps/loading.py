"""The keys of the training loop become what workers use: functions, and weights."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.config.base import RawConfig
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, StoreError
from raydata.core.io import storage
from raydata.core.order.hashing import checksum
from raydata.core.source import SampleSource
from raydata.sweeps.config import Loop, SweepConfig
from raydata.sweeps.recipes import Recipe
from raydata.sweeps.registry.client import Registry, find_registry, split_reference
from raydata.sweeps.registry.saved import WEIGHTS, SavedModel
from raydata.sweeps.space import Choice, Domain
from raydata.sweeps.train.class_params import as_positions
from raydata.sweeps.train.warm_start import WarmStart
from raydata.tasks.base import Objective
from raydata.tasks.jobs import in_order

_CONTINUOUS = ("warmup_epochs", "max_grad_norm")


@dataclass(frozen=True, repr=False)
class ClassWeights:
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
        given = {
            key: getattr(config, key)
            for key, field in Loop.model_fields.items()
            if getattr(config, key) != field.default
        }
        families = dict(config.model_search_space)
        for name, family in families.items():
            if Recipe(factories[name], {}).is_torch:
                grid = self._load_grid(name, factories[name], family.search_grid, config)
                families[name] = family.model_copy(update={"search_grid": grid})
            elif given:
                self.warnings.append(
                    f"{name} is an estimator, and does not use `{'`, `'.join(given)}`. If it has "
                    "a parameter for that, put it in `search_grid`"
                )
        loaded = dict.fromkeys(given)
        if any(Recipe(factory, {}).is_torch for factory in factories.values()):
            loaded = {key: self._load((key,), value) for key, value in given.items()}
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
        if is_used("transform") and self._objective.applies_transform and not decided:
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
        one = RawConfig({path[-1]: value}, f"{self._raw.place(path).rpartition(': ')[0]}: {within}")
        return getattr(one.build(Loop), path[-1])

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
        if not self._objective.applies_transform:
            kind = self._objective.data.lead.kind
            raise ConfigError(f"`predict` cannot apply it to {kind}. Do this in `forward`.")
        return load_function(reference)

    def _class_weights(self, given: Any) -> ClassWeights:
        classifier = self._objective.classifier
        if classifier is None:
            raise ConfigError("needs examples that have one class each. Remove it.")
        weights = np.ones(len(classifier.classes))
        if given != "balanced":
            named = as_positions({"class_weights": given}, classifier.classes)["class_weights"]
            weights[list(named)] = list(named.values())
        elif classifier is not self._objective:
            raise ConfigError("a mix sets its own shares. Give weights, or use its `by_class`.")
        else:
            counts = classifier.class_counts()
            weights[counts > 0] = counts[counts > 0].mean() / counts[counts > 0]
        if not weights.any():
            raise ConfigError("every class has the weight 0. Raise one.")
        return ClassWeights(tuple(weights.tolist()), str(given))

    def _find_warm_start(self, reference: str) -> WarmStart:
        name, which = split_reference(reference)
        if which is None:
            raise ConfigError(f"names no alias or version. Write it as {name}@staging.")
        try:
            registry = self._registry if self._registry.has(name) else find_registry(name, None)
        except StoreError as error:
            raise ConfigError(
                f"neither this sweep's registry nor runs/{name} has a model {name!r}. Sweep it "
                "first, or give both sweeps one `registry_uri`."
            ) from error
        model = registry.load(name, which)
        data = self._objective.data
        if not model.is_torch:
            raise ConfigError(f"{reference} is an estimator. Name a torch model.")
        ids_last = getattr(data.config, "keep_ids", False) and model.facts["store"] == data.uri
        start = WarmStart(f"{name}@{model.version}", checksum(model.files[WEIGHTS]), ids_last)
        if storage.stat(start.file(self._out)) is None:
            storage.write_bytes(start.file(self._out), model.files[WEIGHTS])
        self.ancestors[start] = model
        if model.data.kind == data.kind:
            self._warn_of_changes(model, start)
        return start

    def _warn_of_changes(self, model: SavedModel, start: WarmStart) -> None:
        data = self._objective.data
        then = model.data.numbering()
        moved = [key for key, now in data.numbering().items() if then.get(key, now) != now]
        if self._objective.needs_store and model.facts["fingerprint"] != data.fingerprint:
            moved.append("nodes")
        if moved and not start.ids_last:
            self.warnings.append(
                f"the columns, classes or ids of {', '.join(moved)} are not those that {start} "
                "was trained on, so a weight that it learned for one may start as another's"
            )
