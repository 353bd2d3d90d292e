"""Keeps a forked child, such as a torch `DataLoader`'s worker, away from its parent's Ray.

The child inherits Ray's sockets but none of its threads. If it frees one of the parent's handles,
the message goes out on the parent's connection, and the parent's next call to Ray never returns.
"""

import gc
import os
import sys
import threading


class _Fork(threading.local):
    """What was so when this thread last forked."""

    ray_was_up = False
    was_collecting = False


_fork = _Fork()
_inherited_ray = False


def inherited_ray() -> bool:
    """Whether this process was forked from one that was connected to Ray."""
    return _inherited_ray


def _before() -> None:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    _fork.ray_was_up = bool(is_initialized and is_initialized())
    _fork.was_collecting = gc.isenabled()
    if _fork.ray_was_up:
        gc.disable()  # or a collection could come in the child before `_in_child` does


def _in_parent() -> None:
    if _fork.was_collecting:
        gc.enable()


def _in_child() -> None:
    global _inherited_ray
    if _fork.ray_was_up:
        _inherited_ray = True
        gc.freeze()  # nothing that the parent made is ever collected here
    if _fork.was_collecting:
        gc.enable()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
