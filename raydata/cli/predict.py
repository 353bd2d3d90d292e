"""`raydata predict`."""

from typing import Annotated

import typer

from raydata.cli.arguments import Actors, RegistryPath


def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL@ALIAS")],
    inputs: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder or a glob.")],
    out: Annotated[str, typer.Option(help="A .csv, .tsv, .parquet or .jsonl file.")],
    registry: RegistryPath = None,
    store: Annotated[str | None, typer.Option(help="The model's store, if it has moved.")] = None,
    top_k: Annotated[int, typer.Option(min=1, help="Items for each history.")] = 10,
    num_actors: Actors = None,
) -> None:
    """Run a promoted model over new raw files."""
    from raydata import api

    saved = api.load_model(model, registry, store=store)
    api.predict(saved, inputs, out, top_k=top_k, num_actors=num_actors)
