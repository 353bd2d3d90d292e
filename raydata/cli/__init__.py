"""The `raydata` command."""

import sys
import traceback
import warnings

import typer

from raydata.cli import commands
from raydata.cli.commands import show_error, show_warning
from raydata.core.errors import RaydataError

_DEBUG = "--debug"

app = typer.Typer(
    help="Turn raw training data into replayable PyTorch batches, on Ray.",
    epilog=f"With {_DEBUG}, any command prints an error's traceback and its causes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(commands.ingest)
app.command()(commands.info)
app.command()(commands.verify)
app.command()(commands.init)
app.command()(commands.preview)
app.command()(commands.profile)
app.command()(commands.sweep)
app.command()(commands.predict)
app.command()(commands.evaluate)
app.command()(commands.models)
app.command()(commands.demo)


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != _DEBUG]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(arguments, prog_name="raydata")
    except RaydataError as error:
        if _DEBUG in sys.argv:
            show_error(traceback.format_exc())
        show_error(f"error: {error}")
        sys.exit(error.exit_status)
    except Exception:  # a traceback may quote names and URLs too
        show_error(traceback.format_exc())
        sys.exit(1)
