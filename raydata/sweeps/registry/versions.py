"""A model as users name it: finding its registry, listing its versions, and moving an alias."""

import os
from datetime import UTC, datetime
from typing import Any

from raydata.core.errors import ConfigError, StoreError
from raydata.sweeps.config import check_alias, check_name
from raydata.sweeps.registry.client import (
    DATABASE,
    SQLITE,
    Comparison,
    Registry,
    registry_uri,
    sqlite_file,
)
from raydata.tasks.base import count_of, format_metric

#: A registry as the user names it, if at all.
RegistryLocation = str | os.PathLike[str] | None


def split_reference(model: str) -> tuple[str, str | None]:
    name, _, which = model.partition("@")
    try:
        return check_name(name), which or None
    except ValueError as error:
        raise ConfigError(f"{error}.") from error


def find_registry(name: str, location: RegistryLocation) -> Registry:
    """The one at `location`, else that of the default output folder, else the environment's."""
    ambient = os.environ.get("MLFLOW_REGISTRY_URI") or os.environ.get("MLFLOW_TRACKING_URI")
    if not location and (os.path.isfile(f"runs/{name}/{DATABASE}") or not ambient):
        location = f"runs/{name}"
    uri = registry_uri(os.fspath(location or ambient or ""))
    if uri.startswith(SQLITE) and not os.path.isfile(sqlite_file(uri)):
        raise StoreError(
            f"There is no registry at {uri.removeprefix(SQLITE)}. Give the sweep's output folder "
            "or its `registry_uri` with --registry."
        )
    return Registry(uri)


def _alias_of(model: str) -> tuple[str, str]:
    name, alias = split_reference(model)
    try:
        return name, check_alias(alias or "")
    except ValueError as error:
        raise ConfigError(f"Say which alias to move, as in {name}@staging.") from error


def describe(model: str, location: RegistryLocation) -> list[dict[str, Any]]:
    name, _ = split_reference(model)
    return find_registry(name, location).describe(name)


def promote(model: str, version: int, location: RegistryLocation, store: str | None = None) -> None:
    name, alias = _alias_of(model)
    registry = find_registry(name, location)
    moved = False
    while not moved:  # another may move the alias meanwhile
        moved = registry.promote(name, alias, version, registry.holder(name, alias), store)


def roll_back(model: str, location: RegistryLocation, store: str | None = None) -> int:
    name, alias = _alias_of(model)
    return find_registry(name, location).roll_back(name, alias, store)


def pin_all(location: str, store: str) -> None:
    """Make a store keep what the versions of all models in a registry need of it."""
    registry = Registry(registry_uri(location))
    for name in registry.names():
        registry.pin_earlier(name, store)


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
                (version["family"] or "") + (", refitted" if version["refit"] else ""),
                "passed" if version["passed_gates"] else "missed",
                _describe_comparison(version["comparison"]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if any(version["refit"] for version in versions):
        lines.append("The gates and scores of a refitted version are those from before its refit.")
    return "\n".join(lines)
