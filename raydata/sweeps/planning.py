"""What a sweep settles before its search: its data and splits, its goal and its training loop.

What would fail in every trial is refused here, once.
"""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.config.base import Config, RawConfig, read_config, to_location
from raydata.core.config.functions import load_function, name_of
from raydata.core.errors import ConfigError, StoreError, suggest
from raydata.core.order.hashing import checksum
from raydata.core.source import SampleSource
from raydata.core.store.base import AnyStore
from raydata.kinds.registry import kind_of, objective_type
from raydata.records.splits import splits_in
from raydata.sweeps.config import DATA_KEYS, Loop, PrecisionRule, SweepConfig
from raydata.sweeps.recipes import BATCH_SIZE, OPTIMIZER, Recipe, as_positions
from raydata.sweeps.registry.client import Registry
from raydata.sweeps.registry.saved import WEIGHTS, SavedModel
from raydata.sweeps.registry.versions import find_registry, split_reference
from raydata.sweeps.space import Choice, Domain, random_points
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import Goal
from raydata.sweeps.train.warm_start import WarmStart
from raydata.tasks.classification import Decision, usual_positive
from raydata.tasks.jobs import in_order
from raydata.tasks.objective import Objective, Renumbering
from raydata.tasks.supervised import Tabular, count_classes

_TEST_FRACTION = 0.2
_VAL_FRACTION_OF_REST = 0.2
#: The keys of the loop that may be drawn from an interval.
_CONTINUOUS = ("warmup_epochs", "max_grad_norm")


def data_config(
    config: SweepConfig, raw: RawConfig, overrides: list[str]
) -> tuple[type[AnyStore], Config]:
    """`overrides` are for a config that has a file of its own."""
    if isinstance(config.data, str | os.PathLike):
        raw_data = read_config(to_location(config.data), overrides)
    else:
        raw_data = raw.inner("data", read_config(config.data).values)
    kind = kind_of(raw_data)
    objective = objective_type(raw_data.values["kind"])
    passed = {key: getattr(config, key) for key in DATA_KEYS if getattr(config, key) is not None}
    for key in passed:
        if key not in objective.sweep_keys:
            raise ConfigError(
                f"{raw.place((key,))}: is not for `kind: {raw_data.values['kind']}`; remove it"
            )
    data = RawConfig(raw_data.values | passed, raw_data.origin, raw_data.lines).build(
        kind.config_type
    )
    if config.cv_folds and issubclass(objective, Tabular):
        objective.check_folds(data)
    splits = splits_in(data)
    val, test = _ratios(config, kind, data)
    is_split_by_sweep = config.cv_folds or (val, test) != (splits.val, splits.test)
    if test and is_split_by_sweep:
        objective.check_random_split(data)
    changes = kind.training_options(data) | splits.options_for(val, test)
    changes = {key: value for key, value in changes.items() if value != getattr(data, key, 0)}
    if lacking := [key for key in changes if key not in type(data).model_fields]:
        raise ConfigError(
            f"A sweep holds out data through `{'` and `'.join(lacking)}`, which "
            f"{type(data).__name__} lacks. Add them, or name the kind's splits in `given_splits`."
        )
    with_splits = RawConfig(data.given() | changes, raw_data.origin, raw_data.lines)
    return kind, with_splits.build(kind.config_type)


def _ratios(config: SweepConfig, kind: type[AnyStore], data: Config) -> tuple[float, float]:
    """The fractions to hold out for `val` and `test`: the sweep's, the data's, or the usual."""
    given_splits = kind.given_splits(data)
    for split in given_splits & {"val", "test"}:
        if getattr(config, f"{split}_size"):
            raise ConfigError(
                f"The data's splits are given, and stay as they are. Remove `{split}_size`."
            )
    splits = splits_in(data)
    val = config.val_size or splits.val
    test = config.test_size or splits.test
    if not test and "test" not in given_splits:
        test = _TEST_FRACTION
    if not val and "val" not in given_splits and not config.cv_folds:
        val = round(_VAL_FRACTION_OF_REST * (1 - test), 9)
    return val, test


def require_splits(data: AnyStore, config: SweepConfig) -> None:
    for split in config.splits:
        if not data.splits.get(split):
            raise ConfigError(
                f"A sweep needs a {split} split, and the data has only {', '.join(data.splits)}. "
                "Given splits are not divided again, so give that one too."
            )


def check_families(config: SweepConfig, data: AnyStore, factories: dict[str, Any]) -> Goal:
    """Returns what they compete for."""
    wanted = [gate.metric for gate in config.gates]
    if config.metric:
        wanted.insert(0, config.metric)
    objective = objective_type(data.kind)(data, wanted)
    known: tuple[str, ...] = ()
    for family, domains in config.space.items():
        point = next(random_points({family: domains}, 0))
        recipe = Recipe(factories[family], point.params(config.space))
        where = f"model_search_space.{family}"
        _check_flavour(where, recipe, objective)
        _check_params(where, recipe, data)
        known = type(objective)(recipe.view_of(data), wanted).task.metrics
        unknown = [metric for metric in wanted if metric not in known]
        if unknown and not hasattr(recipe.factory, "metrics"):
            remedy = suggest(unknown[0], known)
            raise ConfigError(f"{family} has no metric {unknown[0]!r}; {remedy}")
        if recipe.is_torch:
            _check_batch_sizes(config, domains)
        elif isinstance(objective, Tabular):
            _check_classes(domains, objective)
            _check_estimator(where, recipe, objective, config)
    metric = config.metric or _metric_of_rule(config) or known[0]
    if metric not in known and not config.mode:
        raise ConfigError(f"{metric!r} is a metric of your own. Set `mode` to min or max.")
    return Goal(metric, config.mode or ("min" if objective.task.is_minimised(metric) else "max"))


def _metric_of_rule(config: SweepConfig) -> str | None:
    if isinstance(config.threshold, PrecisionRule):
        return "recall"
    return "f1" if config.threshold == "f1" else None


def choose_decision(config: SweepConfig, objective: Objective, served: str | None) -> Decision:
    """`served` is the serving model's positive class, which stays so if the counts change."""
    classifier = objective.task.classifier
    if classifier is None or len(classifier.classes) != 2:
        for key in ("threshold", "positive_class"):
            if getattr(config, key) is not None:
                raise ConfigError(f"`{key}` needs samples that have one of two classes. Remove it.")
        return Decision()
    classes = [str(name) for name in classifier.classes]
    if config.positive_class is not None:
        positive = _named_class(config.positive_class, classes)
    elif served is not None and served in classes:
        positive = served
    else:
        positive = usual_positive(classes, lambda: count_classes(objective))
    if isinstance(config.threshold, PrecisionRule):
        return Decision(positive, is_rule=True, min_precision=config.threshold.min_precision)
    if config.threshold == "f1":
        return Decision(positive, is_rule=True)
    return Decision(positive, config.threshold)


def _named_class(value: str | int | bool, classes: list[str]) -> str:
    """A flag in a file becomes the class 0 or 1, or stays a word in any case."""
    spellings = {str(value).lower(), str(int(value))} if isinstance(value, bool) else set()
    for name in classes:
        if name == str(value) or name.lower() in spellings:
            return name
    raise ConfigError(
        f"`positive_class` is {value!r}, which is no class; {suggest(value, classes)}"
    )


def doubtful_params(config: SweepConfig, factories: dict[str, Any]) -> Iterator[str]:
    """XGBoost and LightGBM take any keyword, and pass over one that they do not know."""
    for family, domains in config.space.items():
        recipe = Recipe(factories[family], domains)
        if recipe.is_torch or not hasattr(recipe.factory, "get_params"):
            continue
        inits = [base.__init__ for base in recipe.factory.__mro__]
        named = {name for init in inits for name in inspect.signature(init).parameters}
        for key in recipe.factory_params.keys() - named:
            fact = f"{name_of(recipe.factory)} has no parameter `{key}`, and may ignore it"
            if close := difflib.get_close_matches(key, named, n=1, cutoff=0.85):
                yield f"{family}: {fact}; did you mean `{close[0]}`?"
            elif key in (*Loop.model_fields, "class_weight"):
                yield f"{family}: {fact}"


def _is_estimator(model: Any) -> bool:
    return hasattr(model, "fit") and hasattr(model, "predict")


def _check_flavour(where: str, recipe: Recipe, objective: Objective) -> None:
    if recipe.is_torch:
        for method in objective.task.required_methods:
            if not hasattr(recipe.factory, method):
                raise ConfigError(f"{where}: this sweep needs a `{method}` method. Add it.")
    elif isinstance(recipe.factory, type) and not _is_estimator(recipe.factory):
        raise ConfigError(
            f"{where}: {name_of(recipe.factory)} is neither a torch.nn.Module nor an estimator "
            "with `fit` and `predict`. Name one of those."
        )
    elif not isinstance(objective, Tabular):
        raise ConfigError(
            f"{where}: an estimator takes tables. For {objective.data.kind}, name a subclass of "
            "torch.nn.Module."
        )
    else:
        objective.check_estimators()


def _check_params(where: str, recipe: Recipe, data: AnyStore) -> None:
    signature = inspect.signature(recipe.factory)
    call = name_of(recipe.factory)
    known = list(signature.parameters)
    arguments = []
    if recipe.is_torch:
        call += "(data, **params)"
        known += [*OPTIMIZER, *Loop.model_fields]
        arguments.append(data)
    try:
        signature.bind(*arguments, **recipe.factory_params)
    except TypeError as error:
        unknown = [key for key in recipe.model_params if key not in known]
        remedy = suggest(unknown[0], known) if unknown else "give it in `search_grid`"
        raise ConfigError(f"{where}: {call}: {error}; {remedy}") from error


def _check_estimator(where: str, recipe: Recipe, objective: Tabular, config: SweepConfig) -> None:
    try:
        estimator = estimators.build(recipe, objective, config.seed)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from error
    except Exception:  # other values may do better, and each trial reports its own error
        return
    if not _is_estimator(estimator):
        raise ConfigError(
            f"{where}: {name_of(recipe.factory)} returned a {type(estimator).__name__}. Return an "
            "estimator with `fit` and `predict`, or name a subclass of torch.nn.Module."
        )
    if config.cv_folds and estimators.stops_early(estimator):
        raise ConfigError(f"{where}: stopping early needs a `val` split. Remove `cv_folds`.")


def _check_classes(domains: Mapping[str, Domain], objective: Tabular) -> None:
    for key, domain in domains.items():
        for value in domain.values if isinstance(domain, Choice) else ():
            as_positions({key: value}, objective.classes)


def _check_batch_sizes(config: SweepConfig, domains: Mapping[str, Domain]) -> None:
    domain = domains.get(BATCH_SIZE, Choice((config.global_batch_size,)))
    if not isinstance(domain, Choice):
        raise ConfigError("`global_batch_size` cannot be drawn from an interval. List its values.")
    for size in domain.values:
        if not isinstance(size, int) or size % max(config.num_workers, 1):
            raise ConfigError(
                f"global_batch_size={size} does not split over num_workers={config.num_workers}; "
                "list multiples of that."
            )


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
            counts = count_classes(self._objective)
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
