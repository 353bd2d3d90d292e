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
        except ValueError:
            raise ConfigError(f"Say which alias to move, as in {name}@staging.") from None
        if promote is None:
            registry.roll_back(name, alias)
        while promote is not None and not registry.promote(
            name, alias, promote, registry.holder(name, alias)
        ):
            pass
    rows = [["version", "alias", "created (UTC)", "family", "gates", "test"]]
    for one in registry.describe(name):
        metrics = [f"{key} {value:.4f}" for key, value in one["test"].items() if value is not None]
        created = f"{datetime.fromtimestamp(one['created'], UTC):%Y-%m-%d %H:%M}"
        gates = "passed" if one["passed_gates"] else "missed"
        rows.append(
            [
                str(one["version"]),
                ", ".join(one["aliases"]),
                created,
                one["family"] or "",
                gates,
                ", ".join(metrics[:3]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
