"""One progress bar on a terminal, occasional lines in a log, and the time of each stage."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

LINE_INTERVAL_SECONDS = 10
# Control characters, line separators, changes of the writing direction, and undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
