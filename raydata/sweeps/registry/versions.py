"""`raydata models`."""

from datetime import UTC, datetime

from raydata.core.errors import ConfigError
from raydata.sweeps.config import check_alias
from raydata.sweeps.registry.client import find_registry, split_reference


def manage(model: str, given: str | None, rollback: bool, promote: int | None) -> str:
    """Move the alias if asked to, and return a table of the versions."""
    name, alias = split_reference(model)
    registry = find_registry(name, given)
    if rollback and promote is not None:
        raise ConfigError("Give either --rollback or --promote.")
    if rollback or promote is not None:
        try:
            alias = check_alias(alias or "")
        except ValueError as error:
            raise ConfigError(f"Say which alias to move, as in {name}@staging.") from error
        if promote is None:
            registry.roll_back(name, alias)
        else:
            moved = False
            while not moved:  # another may move the alias meanwhile
                moved = registry.promote(name, alias, promote, registry.holder(name, alias))
    rows = [["version", "alias", "created (UTC)", "family", "gates", "test"]]
    for one in registry.describe(name):
        metrics = [f"{key} {value:.4f}" for key, value in one["test"].items() if value is not None]
        created = f"{datetime.fromtimestamp(one['created'], UTC):%Y-%m-%d %H:%M}"
        gates = "passed" if one["passed_gates"] else "missed"
        number, aliases = str(one["version"]), ", ".join(one["aliases"])
        rows.append([number, aliases, created, one["family"] or "", gates, ", ".join(metrics[:3])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
