"""The `raydata` command. Each subcommand imports what it needs, so that `--help` is instant."""

import sys
import traceback
import warnings

import typer

from raydata.cli import demo, info, ingest, init, models, predict, preview, profile, sweep, verify
from raydata.cli.terminal import show_error, show_warning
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
app.command()(ingest.ingest)
app.command()(info.info)
app.command()(verify.verify)
app.command()(init.init)
app.command()(preview.preview)
app.command()(profile.profile)
app.command()(sweep.sweep)
app.command()(predict.predict)
app.command()(models.models)
app.command()(demo.demo)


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
