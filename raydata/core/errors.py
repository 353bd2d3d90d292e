"""Expected errors. The command line prints their message and exits with their status."""

import difflib
from collections.abc import Iterable


class RaydataError(Exception):
    """The base of every error that raydata raises on purpose."""

    exit_status = 2


class ConfigError(RaydataError):
    """A config or an argument is wrong."""


class InputError(RaydataError):
    """A source file is missing, or cannot be read as what it should be."""


class StoreError(RaydataError):
    """A store or a registered model is missing, damaged, or not readable by this release."""


class DamagedShard(StoreError):
    """A shard does not match its checksum. An ingest makes it again."""


class StateError(RaydataError):
    """A loader's state does not fit the loader that is to continue from it."""


class RunError(RaydataError):
    """The work started and then failed."""

    exit_status = 1


class StorageError(RunError):
    """Storage failed, and retrying did not help."""


class AccessDenied(StorageError):
    """Storage refused a request. It is no `OSError`, which readers take for a damaged file."""


class LoaderTimeoutError(RunError, TimeoutError):
    """No batch arrived within the loader's `timeout`."""


class BadSample(InputError):
    """One input is unusable. It is listed with this reason, and the run goes on."""


class MissingFile(BadSample):
    """A sample's file is gone. Within an ingest, which has just listed it, storage is at fault."""


class Throttled(ConnectionError):
    """The server asks to be left alone for some seconds. Only `storage.retry` sees it."""

    def __init__(self, status: str, seconds: float) -> None:
        super().__init__(status)
        self.seconds = seconds


def suggest(name: object, valid: Iterable[str]) -> str:
    """The remedy for a name that is not among `valid`."""
    choices = list(valid)
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    if close:
        return f"did you mean {by_folded[close[0]]!r}?"
    more = ", ..." if len(choices) > 40 else ""
    shown = (choice if choice.isprintable() else repr(choice) for choice in choices[:40])
    return f"use one of: {', '.join(shown)}{more}"
