"""`raydata sweep`."""

from typing import Annotated

import typer

from raydata.cli.arguments import ConfigPath, Overrides


def sweep(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(help="The output; runs/NAME by default.")] = None,
) -> None:
    """Search, train, gate and promote. Run it again to go on after an interruption."""
    from raydata import api

    api.sweep(config, out, overrides=overrides or ())
