"""What a sweep settles before its search: its data and splits, and its goal.

What would fail in every trial is refused here, once.
"""

import difflib
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

from raydata.core.config.base import Config, RawConfig, read_config, to_location
from raydata.core.config.functions import name_of
from raydata.core.errors import ConfigError, suggest
from raydata.core.store.base import AnyStore
from raydata.kinds.registry import kind_of, objective_type
from raydata.records.splits import splits_in
from raydata.sweeps.config import DATA_KEYS, Loop, PrecisionRule, SweepConfig
from raydata.sweeps.recipes import BATCH_SIZE, OPTIMIZER, Recipe, as_positions
from raydata.sweeps.space import Choice, Domain, random_points
from raydata.sweeps.train import estimators
from raydata.sweeps.train.trials import Goal
from raydata.tasks.classification import Decision, usual_positive
from raydata.tasks.objective import Objective
from raydata.tasks.supervised import Tabular, count_classes

_TEST_FRACTION = 0.2
_VAL_FRACTION_OF_REST = 0.2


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


def given_store(config: SweepConfig, data: AnyStore, *, prune: bool, fresh: bool) -> AnyStore:
    """A store from Python is taken as it is, so nothing that shapes an ingest applies."""
    objective_type(data.kind)
    if "sources" not in data.manifest:
        raise ConfigError(
            f"{data!r} lives only in this program, and a registered model needs a store. Give "
            "`data` as a config, which may name the stores of a mix."
        )
    options = {key: getattr(config, key) for key in ("store", "val_size", "test_size", *DATA_KEYS)}
    options |= {"prune": prune or None, "fresh": fresh or None}
    for key, value in options.items():
        if value is not None:
            raise ConfigError(
                f"`data` is a store, which the sweep does not ingest. Remove `{key}`, or give "
                "`data` as a config."
            )
    for split in config.splits:
        if not data.splits.get(split):
            raise ConfigError(
                f"A sweep needs a {split} split, and {data.uri} has only {', '.join(data.splits)}. "
                "Ingest it with one, or give `data` as a config."
            )
    wanted = data.training_options(data.config)
    changes = {key: value for key, value in wanted.items() if value != getattr(data.config, key)}
    return data.with_options(**changes) if changes else data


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
            _check_buckets(config, recipe.view_of(data))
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
            f"{where}: an estimator takes one table. For `kind: {objective.data.kind}`, name a "
            "subclass of torch.nn.Module."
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


def _check_buckets(config: SweepConfig, data: AnyStore) -> None:
    for number, shape in enumerate(data.bucket_shapes):
        if (shape.batch_size or 0) % max(config.num_workers, 1):
            raise ConfigError(
                f"The `batch_size` of bucket {number}, {shape.batch_size}, does not split over "
                f"num_workers={config.num_workers}; use a multiple of that."
            )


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
