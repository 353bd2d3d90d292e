"""The `raydata` command. Each subcommand imports what it needs, so that `--help` is instant."""

import sys
from pathlib import PurePath
from typing import Annotated, Any

import typer

from raydata.core.errors import RaydataError, RunError
from raydata.core.io.secrets import redact

app = typer.Typer(
    help="Turn raw training data into replayable PyTorch batches, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Values that replace the config's."),
]
Actors = Annotated[
    int | None,
    typer.Option(min=0, help="Ray actors to use; one for each CPU by default, 0 for no Ray."),
]
RegistryPath = Annotated[
    str | None,
    typer.Option(help="A sweep's output folder or an MLflow URI; runs/MODEL by default."),
]


@app.command()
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


@app.command()
def verify(store: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Check a store against its manifest and its sources."""
    from raydata import api

    if problems := api.verify(store):
        more = [f"... and {len(problems) - 20:,} more."] if len(problems) > 20 else []
        raise RunError("\n".join([f"{store} fails its checks:", *problems[:20], *more]))
    print(f"{store} matches its manifest and its sources.")


@app.command()
def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a glob.")],
    out: Annotated[str, typer.Option(help="The config to write.")] = "raydata.yaml",
) -> None:
    """Look at your data, and write a config for it."""
    from raydata.starter import write_config

    print(write_config(path, out))


@app.command()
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
    from raydata import api, profiling
    from raydata.core.config.functions import load_reference
    from raydata.core.loader.cursor import Loader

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
        print(profiling.describe(profiling.measure(loader, seconds, step_seconds), data))


@app.command()
def sweep(
    config: ConfigPath,
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(help="The output; runs/NAME by default.")] = None,
) -> None:
    """Search, train, gate and promote. Run it again to go on after an interruption."""
    from raydata import api

    api.sweep(config, out, overrides=overrides or ())


@app.command()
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


@app.command()
def models(
    model: Annotated[str, typer.Argument(metavar="MODEL[@ALIAS]")],
    registry: RegistryPath = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Give the alias back to its previous holder.")
    ] = False,
    promote: Annotated[int | None, typer.Option(help="Give the alias to this version.")] = None,
) -> None:
    """List a model's versions, or move an alias."""
    from raydata.sweeps.registry.versions import manage

    print(manage(model, registry, rollback, promote))


@app.command()
def demo(
    out: Annotated[str, typer.Option(help="Where the demo's files go.")] = "raydata-demo",
) -> None:
    """Run raydata on built-in data."""
    from raydata.demo import run_demo

    run_demo(out)


def main() -> None:
    try:
        app(prog_name="raydata")
    except RaydataError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
