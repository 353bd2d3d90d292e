"""Calls on threads of their own."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def in_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work`. Unlike an executor, this still does so after the main thread has returned."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name).start()
    return future


def map_in_threads(
    work: Callable[[Item], T], items: Sequence[Item], threads: int, name: str
) -> list[T]:
    """`work` for each item, in order. The calling thread is one of the `threads`."""

    def run(share: Sequence[Item]) -> list[T]:
        return list(map(work, share))

    step = max(1, math.ceil(len(items) / threads))
    others = [
        in_thread(functools.partial(run, items[start : start + step]), name)
        for start in range(step, len(items), step)
    ]
    return run(items[:step]) + [result for other in others for result in other.result()]
