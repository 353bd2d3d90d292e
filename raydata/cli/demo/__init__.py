"""`raydata demo`."""

from typing import Annotated

import typer


def demo(
    out: Annotated[str, typer.Option(help="Where the demo's files go.")] = "raydata-demo",
) -> None:
    """Run raydata on built-in data."""
    from raydata.cli.demo.tour import run_demo

    run_demo(out)
