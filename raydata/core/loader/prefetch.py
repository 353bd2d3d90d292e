"""A thread that keeps a few items ready."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from raydata.core.errors import RunError
from raydata.core.loader import generators

T = TypeVar("T")

_JOIN_SECONDS = 5


class Prefetcher(Generic[T]):
    """Draws another group from `groups` whenever fewer than `depth` items are waiting.

    With a depth of 0 it draws only while the consumer waits, so the two threads never run at once
    and `groups` may borrow the global generators. `interrupt` makes a draw end soon. The thread
    ends with `owner` at the latest.
    """

    def __init__(
        self,
        groups: Generator[list[T], None, None],
        depth: int,
        interrupt: Callable[[], None] | None,
        owner: object,
    ) -> None:
        #: Whether nothing more will come: after `close`, and in a forked child.
        self.closed = False
        self._ready: deque[T] = deque()
        self._groups = groups
        self._depth = depth
        self._interrupt = interrupt
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._asked = self._resting = False
        self._finalizer = weakref.finalize(owner, self.close)
        _started.add(self)
        self._thread = threading.Thread(target=self._fill, name="raydata-prefetch", daemon=True)
        self._thread.start()

    def _fill(self) -> None:
        try:
            while self._wait_for_room():
                self._add(next(self._groups))
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            self._groups.close()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._resting = True
            self._changed.wait_for(
                lambda: self.closed or self._asked or len(self._ready) < self._depth
            )
            self._resting = False
            return not self.closed

    def _add(self, group: list[T]) -> None:
        with self._changed:
            if self.closed:
                return
            self._ready.extend(group)
            self._asked = False
            if self._depth:  # start on the next group while most of this one is still waiting
                self._depth = max(self._depth, len(group))
            self._changed.notify_all()

    def take(self, timeout_seconds: float | None) -> T | None:
        """The next item, or None after the timeout. An error comes at its place in the order."""
        try:
            item = self._ready.popleft()  # atomic, so the usual case takes no lock
        except IndexError:
            return self._wait_for_item(timeout_seconds)
        if self._resting and len(self._ready) < self._depth:
            with self._changed:
                self._resting = False
                self._changed.notify_all()
        return item

    def _wait_for_item(self, timeout_seconds: float | None) -> T | None:
        turn = contextlib.nullcontext() if self._depth else generators.turn
        with turn, self._changed:
            self._asked = not self._ready
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._ready or self._error or self.closed, timeout_seconds
            )
            if self.closed:
                raise RunError(
                    "The loader was closed while this thread waited for a batch. It has kept its "
                    "place: iterate again to go on."
                )
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
            if self._error is not None:
                raise self._error
            return None

    def close(self) -> None:
        """Any thread may call this."""
        if self.closed:
            return
        self._finalizer.detach()
        with self._changed:
            self.closed = True
            self._ready.clear()
            self._changed.notify_all()
        if self._interrupt is not None:
            self._interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)


_started: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()
#: Never freed: releasing the parent's Ray buffers in a child would corrupt the parent's connection.
_inherited: list[Prefetcher[Any]] = []


def _abandon_after_fork() -> None:
    """A forked child has none of the threads, and their locks may be held for ever."""
    for prefetcher in _started:
        prefetcher.closed = True
        _inherited.append(prefetcher)


os.register_at_fork(after_in_child=_abandon_after_fork)
