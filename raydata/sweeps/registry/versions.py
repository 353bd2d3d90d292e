"""A model's versions: listing them, and moving an alias by hand."""

import os
from datetime import UTC, datetime
from typing import Any

from raydata.core.errors import ConfigError
from raydata.sweeps.config import check_alias
from raydata.sweeps.registry.client import Comparison, find_registry, split_reference
from raydata.tasks.metrics import count_of, format_metric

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
    registry = find_registry(name, given)
    moved = False
    while not moved:  # another may move the alias meanwhile
        moved = registry.promote(name, alias, version, registry.holder(name, alias))


def roll_back(model: str, given: Given) -> int:
    name, alias = _alias_of(model)
    return find_registry(name, given).roll_back(name, alias)


def _describe_comparison(comparison: Comparison | None) -> str:
    if comparison is None:
        return "none"
    return (
        f"{comparison['metric']} {format_metric(comparison['score'])} against "
        f"{format_metric(comparison['holder_score'])} for version {comparison['holder']}, on "
        f"{count_of(comparison['samples'])}"
    )


def as_table(versions: list[dict[str, Any]]) -> str:
    """Each version's own test metrics are left out, as they come from different samples."""
    rows = [["version", "alias", "created (UTC)", "family", "gates", "comparison"]]
    for version in versions:
        rows.append(
            [
                str(version["version"]),
                ", ".join(version["aliases"]),
                f"{datetime.fromtimestamp(version['created'], UTC):%Y-%m-%d %H:%M}",
                version["family"] or "",
                "passed" if version["passed_gates"] else "missed",
                _describe_comparison(version["comparison"]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
