"""The one way in which a command prints."""

from typing import TextIO


def show(text: str, file: TextIO | None = None) -> None:
    """Print without secrets, and without control characters that a terminal would obey."""
    from raydata.core.io.secrets import redact
    from raydata.core.progress import printable

    print(printable(redact(text)), file=file, flush=True)
