"""The `raydata` command. Each subcommand imports what it needs, so that `--help` is instant."""

import sys
from typing import Annotated

import typer

from raydata.core.errors import RaydataError, RunError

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
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
