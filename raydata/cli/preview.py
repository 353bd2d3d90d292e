"""`raydata preview`."""

from pathlib import PurePath
from typing import Annotated

import typer

from raydata.cli.arguments import Actors, ConfigPath, Overrides
from raydata.cli.terminal import show


def preview(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[str, typer.Option(help="The picture: a .png or a .jpg.")] = "preview.png",
    store: Annotated[
        str | None,
        typer.Option(help="The store; stores/NAME, or with overrides stores/NAME-preview."),
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="By default the first. Only train is shuffled.")
    ] = None,
    global_batch_size: Annotated[int, typer.Option(min=1, max=256)] = 8,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    transform: Annotated[str | None, typer.Option(help="Yours, as file.py:name.")] = None,
    num_actors: Actors = None,
) -> None:
    """Draw the first batch as the model gets it, after augmentation and the transform."""
    from raydata import api
    from raydata.cli import drawing
    from raydata.core.config.functions import load_reference
    from raydata.core.loader.loader import Loader

    picture_format = drawing.format_of(out)
    function = load_reference(transform) if transform else None
    if overrides and not store:  # an experiment must not change the store that training reads
        store = f"stores/{PurePath(config).stem}-preview"
    data = api.ingest(config, store, overrides=overrides or (), num_actors=num_actors)
    split = split or next(iter(data.splits))
    with Loader(
        data,
        global_batch_size,
        split=split,
        seed=seed,
        shuffle=split == "train",
        drop_last=False,
        transform=function,
        num_actors=0,
    ) as loader:
        batch = next(iter(loader))
    for line in drawing.draw(batch, getattr(data, "classes", []), out, picture_format):
        show(line)
    show(f"Wrote {out}")
