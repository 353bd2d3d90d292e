"""`raydata verify`."""

from typing import Annotated

import typer

from raydata.cli.terminal import show
from raydata.core.errors import RunError


def verify(store: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Check a store against its manifest and its sources."""
    from raydata import api
    from raydata.core.findings import printable

    if problems := api.verify(store):
        more = [f"... and {len(problems) - 20:,} more."] if len(problems) > 20 else []
        lines = [f"{store} fails its checks:", *problems[:20], *more]
        raise RunError("\n".join(printable(line, lines=False) for line in lines))
    show(f"{store} matches its manifest and its sources.")
