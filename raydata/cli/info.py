"""`raydata info`."""

from typing import Annotated, Any

import typer

from raydata.cli.terminal import show
from raydata.core.errors import ConfigError

_CELL_CHARACTERS = 72
_LIST_ITEMS = 8


def info(
    store: Annotated[str, typer.Argument(metavar="STORE")],
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 5,
    split: Annotated[str | None, typer.Option(help="By default the first.")] = None,
) -> None:
    """Show what a store holds, how its inputs were read, and its first rows."""
    from raydata import api
    from raydata.core.findings import printable
    from raydata.core.store.report import describe

    data = api.open(store)
    split = split or next(iter(data.splits))
    data.require_split(split)
    sources = data.shards.table(data.manifest["sources"])["uri"].to_pylist()
    sizes = ", ".join(f"{name} {count:,}" for name, count in data.splits.items())
    lines = [f"{data.uri}: {data.kind} ({sizes})"]
    if sources:
        lines.append(
            f"from {sources[0]}" + (f" and {len(sources) - 1:,} more" if sources[1:] else "")
        )
    show("\n  ".join(printable(line, lines=False) for line in [*lines, *describe(data.report)]))
    if not rows:
        return
    try:
        table = data.head(rows, split)
    except ConfigError as error:
        show(f"\n{error}")
        return
    width = max(map(len, table.column_names))
    for number, row in enumerate(table.to_pylist()):
        show(f"\n{split}[{number}]")
        for name, value in row.items():
            show(printable(f"  {name:<{width}}  {_cell(value)}", lines=False))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        more = f", ... {len(value):,} in all" if len(value) > _LIST_ITEMS else ""
        return f"[{', '.join(map(_cell, value[:_LIST_ITEMS]))}{more}]"
    text = f"{value:.7g}" if isinstance(value, float) and value % 1 else str(value)
    if len(text) <= _CELL_CHARACTERS:
        return text
    return f"{text[: _CELL_CHARACTERS // 2]} ... {text[-_CELL_CHARACTERS // 2 :]}"
