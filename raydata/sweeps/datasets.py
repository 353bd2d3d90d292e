"""A sweep's data: its config, with splits to judge by, and its store."""

import os
from typing import Any

from raydata.core.config.base import Config, RawConfig, read_config, to_location
from raydata.core.errors import ConfigError
from raydata.core.progress import Progress
from raydata.core.store.base import Store
from raydata.core.store.ingestion import Ingestion
from raydata.kinds import kind_of, objective_type
from raydata.sweeps.config import TABLE_KEYS, SweepConfig

_TEST_SHARE, _VAL_SHARE_OF_REST = 0.2, 0.2


def data_config(
    config: SweepConfig, raw: RawConfig, overrides: list[str]
) -> tuple[type[Store[Any]], Config]:
    """`overrides` are for a config that has a file of its own."""
    if isinstance(config.data, str | os.PathLike):
        given = read_config(to_location(config.data), overrides)
    else:
        given = raw.inner("data", read_config(config.data).values)
    kind = kind_of(given)
    passed = {key: value for key in TABLE_KEYS if (value := getattr(config, key)) is not None}
    if passed and given.values["kind"] != "table":
        raise ConfigError(f"{raw.place((next(iter(passed)),))}: is only for tables; remove it")
    data = RawConfig(given.values | passed, given.origin, given.lines).build(kind.config_type)
    if config.cv_folds and getattr(data, "split_key", None):
        raise ConfigError(
            "Folds would not keep the groups of `split_key` together. Remove `cv_folds`."
        )

    task = objective_type(data.kind)
    found = task.given_splits(data, Ingestion("", 0, Progress(False)))
    for split in found & {"val", "test"}:
        if getattr(config, f"{split}_size"):
            raise ConfigError(
                f"The data's splits are given, and stay as they are. Remove `{split}_size`."
            )
    val, test = task.ratios(data)
    test = config.test_size or test or (0 if "test" in found else _TEST_SHARE)
    needs_val = "val" not in found and not config.cv_folds
    val = config.val_size or val or round(_VAL_SHARE_OF_REST * (1 - test), 9) * needs_val
    changes = task.with_ratios(data, val, test)
    changes = {key: value for key, value in changes.items() if value != getattr(data, key)}
    return kind, RawConfig(data.given() | changes, given.origin, given.lines).build(
        kind.config_type
    )


def require_splits(data: Store[Any], config: SweepConfig) -> None:
    for split in ("train", "test", *["val"] * (not config.cv_folds)):
        if not data.splits.get(split):
            raise ConfigError(
                f"A sweep needs a {split} split, and the data has only {', '.join(data.splits)}. "
                "Given splits are not divided again, so give that one too."
            )
