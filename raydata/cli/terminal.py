"""The one way in which a command prints."""

import sys
from typing import Any, TextIO


def show(text: str, file: TextIO | None = None) -> None:
    """Print without secrets, and without control characters that a terminal would obey."""
    from raydata.core.findings import printable
    from raydata.core.io.secrets import redact

    print(printable(redact(text)), file=file, flush=True)


def show_error(text: str) -> None:
    """A model's error may quote any value that it was given."""
    from raydata.core.io.secrets import mask

    show(mask(text), file=sys.stderr)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """In place of `warnings.showwarning`, which would print a file's name as it is."""
    from raydata.core.findings import printable

    show(printable(f"warning: {message}", lines=False), file=sys.stderr)
