"""`raydata predict`."""

import warnings
from typing import Annotated

import typer

from raydata.cli.arguments import Actors, RegistryPath
from raydata.core.defaults import TOP_K


def predict(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL@ALIAS")],
    inputs: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder or a glob.")],
    out: Annotated[str, typer.Option(help="A .csv, .tsv, .parquet or .jsonl file.")],
    registry: RegistryPath = None,
    store: Annotated[str | None, typer.Option(help="The model's store, if it has moved.")] = None,
    top_k: Annotated[
        int, typer.Option(min=1, help="Results for each history or source, or classes to list.")
    ] = 10,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Write each node's vector.")
    ] = False,
    node_type: Annotated[str | None, typer.Option(help="The type of those nodes.")] = None,
    num_actors: Actors = None,
) -> None:
    """Run a promoted model over new raw files."""
    from raydata import api

    saved = api.load_model(model, registry, store=store)
    if store and not saved.objective().needs_store:
        warnings.warn("--store is not used, as this model reads no store. Remove it.", stacklevel=1)
    origin = context.get_parameter_source("top_k")
    api.predict(
        saved,
        inputs,
        out,
        top_k=top_k if origin and origin.name != "DEFAULT" else TOP_K,
        embeddings=embeddings,
        node_type=node_type,
        num_actors=num_actors,
    )
