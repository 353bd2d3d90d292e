"""`raydata init`."""

from typing import Annotated

import typer

from raydata.cli.terminal import show


def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, a folder or a glob.")],
    answers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[text.KEY=VALUE]...", help="How to read text that is ambiguous."),
    ] = None,
    out: Annotated[str, typer.Option(help="The config to write.")] = "raydata.yaml",
    kind: Annotated[str | None, typer.Option(help="The kind of data, if you know it.")] = None,
) -> None:
    """Look at your data, and write a config for it."""
    from raydata.cli.first_config import write_config

    show(write_config(path, out, answers or (), kind))
