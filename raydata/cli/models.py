"""`raydata models`."""

from typing import Annotated

import typer

from raydata.cli.arguments import RegistryPath
from raydata.cli.terminal import show
from raydata.core.errors import ConfigError


def models(
    model: Annotated[str, typer.Argument(metavar="MODEL[@ALIAS]")],
    registry: RegistryPath = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Give the alias back to the version before.")
    ] = False,
    promote: Annotated[int | None, typer.Option(help="Give the alias to this version.")] = None,
) -> None:
    """List a model's versions, or move an alias."""
    from raydata.sweeps.registry import versions

    if rollback and promote is not None:
        raise ConfigError("Give either --rollback or --promote.")
    if rollback:
        versions.roll_back(model, registry)
    elif promote is not None:
        versions.promote(model, promote, registry)
    show(versions.as_table(versions.describe(model, registry)))
