"""A sweep's data: its config, with splits to judge by, and its store."""

import os

from raydata.core.config.base import Config, RawConfig, read_config, to_location
from raydata.core.errors import ConfigError
from raydata.core.progress import Progress
from raydata.core.store.base import AnyStore
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.registry import kind_of, objective_type
from raydata.sweeps.config import DATA_KEYS, SweepConfig
from raydata.tasks.base import Objective
from raydata.tasks.tabular import Tabular

_TEST_FRACTION = 0.2
_VAL_FRACTION_OF_REST = 0.2


def data_config(
    config: SweepConfig, raw: RawConfig, overrides: list[str]
) -> tuple[type[AnyStore], Config]:
    """`overrides` are for a config that has a file of its own."""
    if isinstance(config.data, str | os.PathLike):
        given = read_config(to_location(config.data), overrides)
    else:
        given = raw.inner("data", read_config(config.data).values)
    kind = kind_of(given)
    objective = objective_type(given.values["kind"])
    passed = {key: getattr(config, key) for key in DATA_KEYS if getattr(config, key) is not None}
    for key in passed:
        if key not in objective.sweep_keys:
            raise ConfigError(
                f"{raw.place((key,))}: is not for `kind: {given.values['kind']}`; remove it"
            )
    data = RawConfig(given.values | passed, given.origin, given.lines).build(kind.config_type)
    if config.cv_folds and issubclass(objective, Tabular):
        objective.check_folds(data)
    changes = objective.with_ratios(data, *_ratios(config, objective, data))
    changes = {key: value for key, value in changes.items() if value != getattr(data, key)}
    with_splits = RawConfig(data.given() | changes, given.origin, given.lines)
    return kind, with_splits.build(kind.config_type)


def _ratios(config: SweepConfig, objective: type[Objective], data: Config) -> tuple[float, float]:
    """The fractions to hold out for `val` and `test`: the sweep's, the data's, or the usual."""
    given = objective.given_splits(data, Ingestion("", 0, Progress(False)))
    for split in given & {"val", "test"}:
        if getattr(config, f"{split}_size"):
            raise ConfigError(
                f"The data's splits are given, and stay as they are. Remove `{split}_size`."
            )
    val, test = objective.ratios(data)
    val = config.val_size or val
    test = config.test_size or test
    if not test and "test" not in given:
        test = _TEST_FRACTION
    if not val and "val" not in given and not config.cv_folds:
        val = round(_VAL_FRACTION_OF_REST * (1 - test), 9)
    return val, test


def require_splits(data: AnyStore, config: SweepConfig) -> None:
    for split in config.splits:
        if not data.splits.get(split):
            raise ConfigError(
                f"A sweep needs a {split} split, and the data has only {', '.join(data.splits)}. "
                "Given splits are not divided again, so give that one too."
            )
