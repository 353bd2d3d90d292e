"""What a run tells its user: its progress, its warnings and guesses, and what it left out."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict

LINE_INTERVAL_SECONDS = 10
# Control characters, line separators, changes of the writing direction, and undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Rejection(TypedDict):
    """An input that was left out."""

    source: str
    reason: str


class Findings:
    """Warnings, guesses and rejected inputs, in order. A warning or a guess is kept once.

    It can be pickled, so a worker may fill one of its own and return it.
    """

    def __init__(
        self,
        *,
        warnings: Iterable[str] = (),
        guesses: Iterable[str] = (),
        rejected: Iterable[Rejection] = (),
    ) -> None:
        self.warnings = list(dict.fromkeys(warnings))
        self.guesses = list(dict.fromkeys(guesses))
        self.rejected = list(rejected)

    def warn(self, message: str) -> None:
        """Warn of something that was not used as given. Name the option that settles it."""
        if message not in self.warnings:
            self.warnings.append(message)

    def show_guess(self, message: str) -> None:
        """Say in the summary what was worked out because the config did not say it."""
        if message not in self.guesses:
            self.guesses.append(message)

    def reject(self, source: str, reason: str) -> None:
        """List an input that is left out."""
        self.rejected.append(Rejection(source=source, reason=reason))

    def include(self, other: "Findings", prefix: str = "") -> None:
        """Take over all that `other` holds, each entry after `prefix`."""
        for warning in other.warnings:
            self.warn(prefix + warning)
        for guess in other.guesses:
            self.show_guess(prefix + guess)
        for rejection in other.rejected:
            self.reject(prefix + rejection["source"], rejection["reason"])

    def as_warnings(self) -> list[str]:
        """The rejected inputs and then the warnings, for a caller that writes no report."""
        left_out = ["Left out {source}: {reason}".format(**entry) for entry in self.rejected]
        return left_out + self.warnings


def printable(text: str, *, lines: bool = True) -> str:
    """`text` as it may go to a terminal: with escapes in place of what a terminal would obey.

    Line feeds stay, unless `lines` is false.
    """

    def escape(match: re.Match[str]) -> str:
        if lines and match[0] == "\n":
            return match[0]
        return match[0].encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(escape, text)


class Progress:
    """A bar on a terminal or occasional lines in a log, and the time that each stage took."""

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.seconds: dict[str, float] = {}

    def say(self, text: str) -> None:
        if self.visible:
            print(printable(text), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - start, 3)

    @contextlib.contextmanager
    def stage(
        self, name: str, total: int | None = None, unit: str = ""
    ) -> Iterator[Callable[[int], None]]:
        """Time a stage. Yields a function that takes the number of units just finished."""
        # Imported late, since a sandbox's child uses this module and shows nothing.
        from rich import progress as bars
        from rich.console import Console

        console = Console(stderr=True)
        live = self.visible and console.is_terminal
        bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        task = bar.add_task(printable(name, lines=False), total=total, status="")
        start = last_line = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, last_line
            done += amount
            now = time.monotonic()
            status = _status(done, total or done, unit, now - start)
            bar.update(task, completed=done, status=status)
            if not live and now - last_line >= LINE_INTERVAL_SECONDS:
                last_line = now
                self.say(f"{name}: {status}")

        with self.timed(name), bar if live else contextlib.nullcontext():
            yield advance


def _status(done: int, total: int, unit: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    minutes, rest = divmod(round((total - done) / rate) if rate else 0, 60)
    scale = 1.0
    if unit == "bytes":
        scale, unit = (1e6, "MB") if total > 1e7 else (1e3, "kB")
    return (
        f"{done / scale:,.0f}/{total / scale:,.0f} {unit}, "
        f"{rate / scale:,.1f} {unit}/s, {minutes}:{rest:02} left"
    )
