"""`raydata profile`."""

from pathlib import PurePath
from typing import Annotated, Any

import typer

from raydata.cli.arguments import Actors, ConfigPath, Overrides
from raydata.cli.terminal import show


def profile(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(help="The store; stores/NAME, or with overrides stores/NAME-profile."),
    ] = None,
    global_batch_size: Annotated[int, typer.Option(min=1)] = 32,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure.")] = 8,
    step_seconds: Annotated[float, typer.Option(min=0, help="Your training step's time.")] = 0,
    transform: Annotated[str | None, typer.Option(help="Yours, as file.py:name.")] = None,
    num_actors: Actors = None,
) -> None:
    """Run the loader briefly, and say where its time goes and what to change."""
    from raydata import api
    from raydata.cli import profiling
    from raydata.core.config.functions import load_reference
    from raydata.core.loader.loader import Loader

    function = load_reference(transform) if transform else None
    if overrides and not out:  # an experiment must not change the store that training reads
        out = f"stores/{PurePath(config).stem}-profile"
    data = api.ingest(config, out, overrides=overrides or (), num_actors=num_actors)
    options: dict[str, Any] = {
        "split": next(iter(data.splits)),
        "shuffle": True,
        "drop_last": False,
    }
    with Loader(
        data, global_batch_size, transform=function, num_actors=num_actors, **options
    ) as loader:
        show(profiling.describe(profiling.measure(loader, seconds, step_seconds), data))
