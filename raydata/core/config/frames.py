"""Rows in memory where a config wants a path: a data frame, an Arrow table or a Ray dataset."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

_saver = contextvars.ContextVar[Callable[[Any], str] | None]("saver", default=None)


def is_dataset(value: Any) -> bool:
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def is_frame(value: Any) -> bool:
    has_columns = hasattr(type(value), "columns") and hasattr(value, "__arrow_c_stream__")
    return has_columns or is_dataset(value)


@contextlib.contextmanager
def saving_frames(save: Callable[[Any], str]) -> Iterator[None]:
    """Configs that are built in here take a frame for a path. `save` makes a file of it."""
    token = _saver.set(save)
    try:
        yield
    finally:
        _saver.reset(token)


def frame_as_path(value: Any) -> Any:
    if not is_frame(value):
        return value
    if (save := _saver.get()) is None:
        raise ValueError("takes rows in memory only in a dict for raydata.ingest or raydata.sweep")
    return save(value)
