"""Errors in a torch trial: which are worth a restart, and how all ranks learn of the others."""

import traceback
from bdb import BdbQuit
from collections.abc import Callable
from typing import Any, TypeVar

from ray.exceptions import RayError
from torch import distributed

from raydata.core.errors import RaydataError, StorageError
from raydata.core.io.secrets import mask

T = TypeVar("T")


class Failed(Exception):
    """The model is at fault, and every rank knows it. A restart would fail alike."""


def may_pass(error: BaseException) -> bool:
    """Whether it comes from storage, from Ray or from the loss of another rank."""
    if isinstance(error, StorageError | RayError | distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and "/gloo/transport/" in str(error)  # it has no type


def describe(error: BaseException) -> str:
    if isinstance(error, RaydataError):
        return mask(str(error))
    return mask("".join(traceback.format_exception(error, limit=-4)))


class Guard:
    """Holds back one rank's error until all ranks meet, so that none waits for it for ever."""

    def __init__(self) -> None:
        self.error: str | None = None

    def attempt(self, action: Callable[[], T]) -> T | None:
        try:
            return None if self.error else action()
        except Exception as error:
            if may_pass(error) or isinstance(error, BdbQuit):  # the user has left a breakpoint
                raise
            self.error = describe(error)
        return None

    def gather(self, value: T) -> list[T]:
        found: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(found, (self.error, value))
        if errors := [error for error, _ in found if error]:
            raise Failed(errors[0])
        return [value for _, value in found]
