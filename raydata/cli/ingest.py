"""`raydata ingest`."""

from typing import Annotated

import typer

from raydata.cli.arguments import Actors, ConfigPath, Overrides


def ingest(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(help="The store; stores/NAME by default.")] = None,
    num_actors: Actors = None,
    prune: Annotated[bool, typer.Option("--prune", help="Delete shards no longer used.")] = False,
) -> None:
    """Read raw files into a store, doing only what is missing or changed."""
    from raydata import api

    api.ingest(config, out, overrides=overrides or (), num_actors=num_actors, prune=prune)
