"""A thread that keeps a few items ready."""

import threading
from collections import deque
from collections.abc import Generator
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Draws another group from `groups` whenever fewer than `depth` items are waiting."""

    def __init__(self, groups: Generator[list[T], None, None], depth: int) -> None:
        self._ready: deque[T] = deque()
        self._depth = depth
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._stopped = self._resting = False
        self._thread = threading.Thread(
            target=self._fill, args=(groups,), name="raydata-prefetch", daemon=True
        )
        self._thread.start()

    def _fill(self, groups: Generator[list[T], None, None]) -> None:
        try:
            for group in groups:
                with self._changed:
                    self._ready.extend(group)
                    # Start on the next group while most of this one is still waiting.
                    self._depth = max(self._depth, len(group))
                    self._resting = True
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._stopped or len(self._ready) < self._depth)
                    self._resting = False
                    if self._stopped:
                        return
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            groups.close()

    def take(self, timeout_seconds: float | None) -> T | None:
        """The next item, or None after the timeout. An error comes at its place in the order."""
        if not self._ready:
            with self._changed:
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: self._ready or self._error, timeout_seconds):
                    return None
                if not self._ready:
                    assert self._error is not None
                    raise self._error
        # Only the one consumer takes items, so this needs no lock unless the thread must be woken.
        item = self._ready.popleft()
        if self._resting and len(self._ready) < self._depth:
            with self._changed:
                self._resting = False
                self._changed.notify_all()
        return item

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._changed.notify_all()

    def join(self, timeout_seconds: float) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout_seconds)
