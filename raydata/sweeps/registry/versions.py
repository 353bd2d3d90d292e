"""A model's versions: listing them, and moving an alias by hand."""

import os
from datetime import UTC, datetime
from typing import Any

from raydata.core.errors import ConfigError
from raydata.sweeps.config import check_alias
from raydata.sweeps.registry.client import find_registry, split_reference

#: A registry as the user names it, if at all.
Given = str | os.PathLike[str] | None


def _alias_of(model: str) -> tuple[str, str]:
    name, alias = split_reference(model)
    try:
        return name, check_alias(alias or "")
    except ValueError as error:
        raise ConfigError(f"Say which alias to move, as in {name}@staging.") from error


def describe(model: str, given: Given) -> list[dict[str, Any]]:
    name, _ = split_reference(model)
    return find_registry(name, given).describe(name)


def promote(model: str, version: int, given: Given) -> None:
    name, alias = _alias_of(model)
    registry, moved = find_registry(name, given), False
    while not moved:  # another may move the alias meanwhile
        moved = registry.promote(name, alias, version, registry.holder(name, alias))


def roll_back(model: str, given: Given) -> int:
    name, alias = _alias_of(model)
    return find_registry(name, given).roll_back(name, alias)


def as_table(versions: list[dict[str, Any]]) -> str:
    rows = [["version", "alias", "created (UTC)", "family", "gates", "test"]]
    for one in versions:
        metrics = [f"{key} {value:.4f}" for key, value in one["test"].items() if value is not None]
        created = f"{datetime.fromtimestamp(one['created'], UTC):%Y-%m-%d %H:%M}"
        gates = "passed" if one["passed_gates"] else "missed"
        number, aliases = str(one["version"]), ", ".join(one["aliases"])
        rows.append([number, aliases, created, one["family"] or "", gates, ", ".join(metrics[:3])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
