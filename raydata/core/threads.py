"""Calls on threads of their own.

These work after the main thread has returned, when an executor would refuse. A thread inherits its
caller's context variables, so it is confined to the same roots.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def in_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work` on a new thread."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name).start()
    return future


def map_in_threads(
    work: Callable[[Item], T], items: Sequence[Item], threads: int, name: str
) -> list[T]:
    """`work` for each item, in order. The calling thread is one of the `threads`.

    No item is begun after a failure, and the error is that of the first item that failed.
    """
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    waiting = iter(range(len(items)))  # the threads share it, since `next` on it is atomic

    def take_items() -> None:
        while not errors:
            number = next(waiting, None)
            if number is None:
                return
            try:
                results[number] = work(items[number])
            except Exception as error:
                errors[number] = error

    helpers = [in_thread(take_items, name) for _ in range(min(threads, len(items)) - 1)]
    try:
        take_items()
    except BaseException as interruption:  # such as Ctrl-C, which must stop the helpers too
        errors[-1] = interruption
        raise
    for helper in helpers:
        helper.result()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]
