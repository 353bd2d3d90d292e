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
    """The name of the class, or of a function that returns an estimator. In Python you may give the
    class, the function or the estimator itself."""
    search_grid: dict[str, Annotated[Domain, PlainValidator(parse_domain)]] = {}
    """For each parameter a value, a list, a `range` (which leaves out its `end`), `uniform` or
    `loguniform`. A value that is a mapping goes in a list. For a torch model you may also search
    `lr` (0.001 by default), `weight_decay`, `global_batch_size`, the keys from `transform` to
    `warm_start` unless the model takes them, and batch options such as `data.clip_len`."""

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
    """Any metric that the sweep reports."""
    split: Literal["train", "val", "test"] = "test"
    """The split on which the metric is measured."""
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
    """The precision to reach on `val`. The threshold is the one with the most recall at it."""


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
    """A `transform(sample, rng)` for training samples, as `file.py:name` or `{function:
    file.py:name, strength: 0.3}`. It must keep the dtypes that the model takes. Graphs and
    relations take none."""
    eval_transform: Function = None
    """A transform for scoring and `predict`, which is saved with the model. It is for tables, video
    and episodes."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after the warm-up. `linear` and `cosine` reach 0 after `epochs`."""
    warmup_steps: NonNegativeInt = 0
    """Optimiser steps over which the learning rate rises to `lr`."""
    warmup_epochs: NonNegativeFloat = 0
    """The warm-up in epochs, which may be a fraction."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` train under autocast, `fp16` with loss scaling. Weights and scoring stay in
    float32."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the gradients to this norm."""
    gradient_accumulation_steps: PositiveInt = 1
    """Batches for each step of the optimiser. Apart from batch norm, the step equals one on a
    single large batch."""
    class_weights: Annotated[Any, PlainValidator(_class_weights)] = None
    """`balanced`, or weights for your own classes, such as `{fraud: 50}`, where the others get 1.
    They weigh the training loss and no metric."""
    warm_start: str | None = None
    """Start from the weights of `NAME@ALIAS` or `NAME@VERSION`, in this sweep's registry or in
    `runs/NAME`. If the alias does not exist yet, training starts cold."""


class SweepConfig(Loop):
    """A search, and what its winner must do to be promoted."""

    synonyms: ClassVar = {
        "fail_on_accuracy_quality_gates": "fail_on_quality_gates",
        "num_samples": "num_trials",
    }

    name: Annotated[str, AfterValidator(check_name)]
    """The model's name in the registry."""
    data: Any
    """A data config, inline or as a path. In Python it may be a store that has its splits, such as
    one from `where` or `derive`."""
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
    """Passed on to a table's config."""
    drop_columns: Names | None = None
    """Passed on to a table's config."""
    store: Location | None = None
    """Where the data is stored; by default `store` in the output folder. Sweeps may share one."""

    metric: str | None = None
    """The metric that chooses and promotes the winner; by default the first of its kind's."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. Only a metric of your own needs it."""
    positive_class: str | int | bool | None = None
    """Which of two classes is looked for. By default it is the serving model's, else the class
    called `yes`, `true` or `positive`, else the larger number, else the rarer in `train`."""
    threshold: Annotated[
        float | Literal["f1"] | PrecisionRule | None, BeforeValidator(_threshold)
    ] = None
    """The probability at which `positive_class` is predicted, or a rule that fits it on `val`: `f1`
    or `{min_precision: 0.9}`. With `cv_folds` it is fitted on the held-out rows, and for video on
    whole videos. By default the model decides by itself."""
    exclude_seen: bool = True
    """For sequences: items that come earlier in the user's history are not ranked."""
    search: Literal["random", "grid", "optuna"] = "random"
    """How each trial's parameters are chosen."""
    num_trials: PositiveInt | None = None
    """How many trials to run; by default 20, or the whole of a grid."""
    time_budget_seconds: PositiveFloat | None = None
    """End the search after this long, counted over all runs of the same command."""
    scheduler: Literal["asha", "none"] = "asha"
    """Whether torch trials that fall behind are stopped early."""
    grace_epochs: PositiveInt | None = None
    """Epochs before ASHA first judges a trial; by default a quarter of `epochs`."""
    cv_folds: Annotated[int, Field(ge=2)] | None = None
    """For estimators: cross-validate on `train` in place of a `val` split. Equal rows stay in one
    fold."""
    seed: Seed = 0
    """Seeds the search, the models and the order of batches."""

    epochs: PositiveInt = 10
    """How long a torch trial trains. Its result is its best epoch on `val`."""
    patience: PositiveInt | None = None
    """End a trial after this many epochs without a better one."""
    global_batch_size: PositiveInt = 64
    """Samples in a step, over all workers."""
    num_workers: NonNegativeInt = 1
    """DDP workers in each trial. With 0, trials run one after another in this process, without
    Ray."""
    use_gpu: bool | None = None
    """Give each worker a GPU; by default if a trial fits the cluster's GPUs and torch can use them.
    Only `true` asks an autoscaler for GPUs, and refuses to train without them."""
    cpus_per_worker: Annotated[float, Field(ge=0.1)] | None = None
    """The CPUs that each worker reserves; by default 1, or down to 0.25 if the workers do not fit
    otherwise."""
    max_concurrent_trials: PositiveInt | None = None
    """Trials that run at once; by default as many as fit. A cluster that autoscales is asked to
    make room for this many."""
    num_actors: NonNegativeInt | None = None
    """Decode actors for each worker; by default its share of the CPUs, and none with `num_workers:
    0`."""
    checkpoint_every_steps: PositiveInt | None = None
    """Save a checkpoint this often, besides those after each epoch and every five minutes."""
    max_failures: NonNegativeInt = 3
    """How often a trial restarts from its checkpoint after a worker, a node or the storage fails.
    Any other error fails it at once."""
    reuse_workers: bool = True
    """Let a trial take over the previous one's workers, which saves their start. Turn it off if
    your code changes global state that the next trial must not see."""

    gates: Annotated[tuple[Gate, ...], BeforeValidator(to_list)] = ()
    """Bounds on metrics. Keys such as `min_test_accuracy` or `max_val_rmse` are short for these."""
    min_gate_samples: PositiveInt = 30
    """The fewest samples on which a gate passes or two models are compared. A video counts once,
    and so does an edge with its negatives. Episodes count by their steps."""
    min_gain: FiniteFloat = 0
    """By how much the winner's `metric` must beat the serving model's. Below 0 it may be worse."""
    refit: bool = False
    """Once the winner has passed its gates, train its settings on all splits, and register that."""
    fail_on_quality_gates: bool = False
    """Whether a missed gate also fails the run. The model is not promoted either way."""
    registry_uri: Secret | None = Field(default=None, repr=False)
    """An MLflow server or database; by default SQLite under the output folder."""
    notify: Annotated[tuple[Secret, ...], BeforeValidator(to_list)] = Field(default=(), repr=False)
    """Apprise URLs to tell of success and failure, which needs `raydata[notify]`. `${NAME}` is read
    from the environment. A notice that fails is a warning. Notices also go to the `raydata`
    logger."""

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
