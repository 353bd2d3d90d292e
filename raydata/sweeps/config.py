"""The options of a sweep."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raydata.core.config.base import Config, Location, Names, Ratio, Seed, to_list
from raydata.core.config.functions import Function, join_reference, name_of
from raydata.core.config.parameters import protect
from raydata.sweeps.space import Domain, Interval, parse_domain, size_of

#: Keys that are passed on to the data config, if its objective has them among its `sweep_keys`.
DATA_KEYS = ("drop_na", "normalize", "drop_columns")
_GATE_KEY = re.compile(r"(min|max)_(train|val|test)_(.+)")


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.endswith(".lock"):
        raise ValueError(f"{name!r} cannot name a model; use letters, digits, _, . and -")
    return name


def check_alias(alias: str) -> str:
    if not re.fullmatch(r"[\w-]{1,100}", alias) or re.fullmatch(r"(?i)latest|v?\d+", alias):
        raise ValueError(f"{alias!r} cannot be an alias; use a word such as staging or production")
    return alias


def _text(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):  # pydantic's own message would quote the value
        raise ValueError("should be a URL, as plain text")
    return os.fspath(value)


Secret = Annotated[str, BeforeValidator(_text)]


def _class_weights(value: Any) -> Any:
    if value is None or value == "balanced":
        return value
    weights = value.values() if isinstance(value, Mapping) else [None]
    if not all(
        isinstance(weight, int | float) and 0 <= weight < float("inf") for weight in weights
    ):
        raise ValueError("should be `balanced`, or weights of 0 or more, as in {fraud: 50}")
    return dict(value)


class Copies:
    """Makes a factory of an estimator that is built already."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.__name__ = type(estimator).__name__

    def __call__(self) -> Any:
        return copy.deepcopy(self.estimator)


class ModelFamily(Config):
    model_package: str | None = None
    """The module that has the class: `sklearn.tree`, `raydata.models`, or a `.py` file of yours."""
    model_class: Function
    """Its name, or that of a function that returns an estimator. In Python, the class, the function
    or the estimator itself will do."""
    search_grid: dict[str, Annotated[Domain, PlainValidator(parse_domain)]] = {}
    """For each parameter a value, a list, or a `range`, `uniform` or `loguniform`. `${NAME}` is
    read from the environment."""

    @model_validator(mode="before")
    @classmethod
    def _locate(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = {key: value for key, value in values.items() if value is not None}
        package = values.get("model_package")
        name = values.get("model_class")
        owner = name_of(name.get("function") if isinstance(name, Mapping) else name)
        values["search_grid"] = protect(values.get("search_grid", {}), owner)
        if isinstance(package, str) and isinstance(name, str) and ":" not in name:
            return {**values, "model_class": join_reference(package, name)}
        if hasattr(name, "fit") and not callable(name):
            return {**values, "model_class": Copies(protect(name, owner))}
        return values


class Gate(Config):
    metric: str
    """Any that the sweep reports."""
    split: Literal["train", "val", "test"] = "test"
    """Where it is measured."""
    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a gate needs `min` or `max`")
        return self


class PrecisionRule(Config):
    min_precision: Annotated[float, Field(gt=0, le=1)]
    """The threshold gives the most recall on `val` at this precision or more."""


def _threshold(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if isinstance(value, Mapping | PrecisionRule):
        return PrecisionRule.model_validate(value)
    if value is None or value == "f1" or (is_number and 0 < value < 1):
        return value
    raise ValueError("should be a probability between 0 and 1, `f1`, or as in {min_precision: 0.9}")


class Loop(Config):
    """How a torch model is trained. A family's `search_grid` may have these keys too."""

    transform: Function = None
    """`transform(sample, rng)` for the samples that are trained on."""
    eval_transform: Function = None
    """The same for scoring and `predict`. It is saved with the model."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate goes on after the warm-up. The last two reach 0 after `epochs`."""
    warmup_steps: NonNegativeInt = 0
    """Optimiser steps over which the learning rate rises to `lr`."""
    warmup_epochs: NonNegativeFloat = 0
    """The same in epochs, or a part of one."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The last two train in mixed precision. Weights and scoring stay in float32."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the gradients to this norm."""
    gradient_accumulation_steps: PositiveInt = 1
    """Batches for each step of the optimiser."""
    class_weights: Annotated[Any, PlainValidator(_class_weights)] = None
    """`balanced`, or weights by your own classes, such as `{fraud: 50}`. The others have 1."""
    warm_start: str | None = None
    """Start from the weights of `NAME@ALIAS` or `NAME@VERSION`; cold if there is no such alias."""


class SweepConfig(Loop):
    """A search, and what its winner must do to be promoted."""

    synonyms: ClassVar = {
        "fail_on_accuracy_quality_gates": "fail_on_quality_gates",
        "num_samples": "num_trials",
    }

    name: Annotated[str, AfterValidator(check_name)]
    """The model's name in the registry."""
    data: Any
    """A data config, inline or as a path."""
    model_search_space: Annotated[dict[str, ModelFamily], Field(min_length=1)]
    """The families of models that compete, by name."""
    target_env: Annotated[str, AfterValidator(check_alias)] = "staging"
    """The alias that the winner may take."""

    test_size: Ratio | None = None
    """The fraction held out for `test`; 0.2 if the data has no such split."""
    val_size: Ratio | None = None
    """The fraction held out for `val`; a fifth of the rest if the data has no such split."""
    drop_na: bool | None = None
    """Passed on to a table's config."""
    normalize: Literal["minmax", "standard"] | bool | None = None
    """The same."""
    drop_columns: Names | None = None
    """The same."""
    store: Location | None = None
    """The store, which sweeps may share; `store` under the output folder by default."""

    metric: str | None = None
    """What the winner is chosen and promoted by; by default the first of its kind's metrics."""
    mode: Literal["min", "max"] | None = None
    """Which way is better. Only a metric of your own needs it."""
    positive_class: str | int | bool | None = None
    """Of two classes, the one that is looked for; by default the serving model's, the one that
    says yes, the larger number, or else the rarer in `train`."""
    threshold: Annotated[
        float | Literal["f1"] | PrecisionRule | None, BeforeValidator(_threshold)
    ] = None
    """The probability from which on `positive_class` is predicted, or a rule that fits it on `val`:
    `f1`, or `{min_precision: 0.9}`."""
    exclude_seen: bool = True
    """For sequences: items that come earlier in the user's history are not ranked."""
    search: Literal["random", "grid", "optuna"] = "random"
    """How points are chosen."""
    num_trials: PositiveInt | None = None
    """By default 20, or all of a grid."""
    time_budget_seconds: PositiveFloat | None = None
    """When the search ends, counted over all runs of the same command."""
    scheduler: Literal["asha", "none"] = "asha"
    """Whether torch trials that fall behind are stopped early."""
    grace_epochs: PositiveInt | None = None
    """Epochs before ASHA first judges a trial; by default a quarter of `epochs`."""
    cv_folds: Annotated[int, Field(ge=2)] | None = None
    """For scikit-learn: cross-validate on `train`, in place of a `val` split."""
    seed: Seed = 0
    """Seeds the search, the models and the order of batches."""

    epochs: PositiveInt = 10
    """For torch. A trial's result is its best epoch on `val`."""
    patience: PositiveInt | None = None
    """End a trial after this many epochs without a better one."""
    global_batch_size: PositiveInt = 64
    """Samples in a step, over all workers."""
    num_workers: NonNegativeInt = 1
    """DDP workers in each trial. With 0, trials run one after another in this process, without
    Ray."""
    use_gpu: bool | None = None
    """Give each worker a GPU; by default if a trial fits the GPUs and torch can use them."""
    cpus_per_worker: Annotated[float, Field(ge=0.1)] | None = None
    """By default 1, or as little as 0.25 if the workers fit no other way."""
    max_concurrent_trials: PositiveInt | None = None
    """By default as many as fit. A cluster that autoscales is asked for this many."""
    num_actors: NonNegativeInt | None = None
    """Decode actors for each worker; by default its part of the CPUs."""
    checkpoint_every_steps: PositiveInt | None = None
    """Besides the checkpoints at the end of each epoch and every five minutes."""
    max_failures: NonNegativeInt = 3
    """How often a trial is restarted from its checkpoint after a worker or a node dies."""
    reuse_workers: bool = True
    """Whether a trial takes over the last one's workers, which saves the seconds of their start."""

    gates: Annotated[tuple[Gate, ...], BeforeValidator(to_list)] = ()
    """Bounds on metrics. Keys such as `min_test_accuracy` or `max_val_rmse` are short for these."""
    min_gate_samples: PositiveInt = 30
    """The fewest samples on which a gate passes, or two models are compared."""
    min_gain: FiniteFloat = 0
    """By how much the winner's `metric` must beat the serving model's. Below 0 it may be worse."""
    refit: bool = False
    """Once the winner has passed its gates, train its settings on all splits, and register that."""
    fail_on_quality_gates: bool = False
    """Whether a missed gate also fails the run. The model is not promoted either way."""
    registry_uri: Secret | None = Field(default=None, repr=False)
    """An MLflow server or database; by default SQLite under the output folder."""
    notify: Annotated[tuple[Secret, ...], BeforeValidator(to_list)] = Field(default=(), repr=False)
    """Apprise URLs that are told of success and failure. `${NAME}` is read from the environment."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        rest = {}
        gates = list(to_list(values.get("gates")))
        for key, value in values.items():
            match = _GATE_KEY.fullmatch(str(key))
            if match is None:
                rest[key] = value
                continue
            bound, split, metric = match.groups()
            # People write `min_test_accuracy: 0` for no gate, even where there is no accuracy.
            if value is not None and (bound, metric, value) != ("min", "accuracy", 0):
                gates.append({"metric": metric, "split": split, bound: value})
        return cls.named_keys(rest | {"gates": gates})

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, family in self.model_search_space.items():
            endless = [k for k, d in family.search_grid.items() if isinstance(d, Interval)]
            if self.search == "grid" and endless:
                raise ValueError(
                    f"a grid cannot cover {name}'s `{endless[0]}`; list its values, or use "
                    "`search: random`"
                )
        if self.cv_folds and self.val_size:
            raise ValueError("give either `cv_folds` or `val_size`")
        return self

    @property
    def in_process(self) -> bool:
        return self.num_workers == 0

    @property
    def space(self) -> dict[str, dict[str, Domain]]:
        return {name: family.search_grid for name, family in self.model_search_space.items()}

    @property
    def trial_count(self) -> int:
        points = sum(map(size_of, self.space.values()))
        default = points if self.search == "grid" else 20
        return int(min(points, self.num_trials or default))

    @property
    def splits(self) -> list[str]:
        """Those that the data must have."""
        return ["train", "test"] if self.cv_folds else ["train", "val", "test"]
