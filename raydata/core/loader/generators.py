"""Python's, NumPy's and torch's global generators, seeded by position for the user's code."""

import contextlib
import hashlib
import os
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

#: Held by a consumer while the user's code runs for it in this process, so that loaders which
#: are read from several threads take turns.
turn = threading.RLock()


def _renew_turn() -> None:
    global turn
    turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_turn)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the generators back afterwards. No other thread may draw from them meanwhile."""
    of_torch = _torch_generator()
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    key = numpy_state["state"].get("key")
    if isinstance(key, np.ndarray):
        numpy_state["state"]["key"] = key.tolist()  # NumPy reads a list back ten times faster
    torch_state = None if of_torch is None else of_torch.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if of_torch is not None:
            of_torch.set_state(torch_state)


def call_seeded(key: Sequence[int], function: Callable[..., T], *arguments: Any) -> T:
    """Seed the generators from `key` and call `function`, which must be safe to call twice."""
    # A seed for each library. From one seed, NumPy and torch would draw the same bits.
    digest = hashlib.blake2b(struct.pack(f"<{len(key)}Q", *key), digest_size=12).digest()
    seeds = struct.unpack("<3I", digest)
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    of_torch = _torch_generator()
    if of_torch is not None:
        of_torch.manual_seed(seeds[2])
    result = function(*arguments)
    if of_torch is None and _torch_generator() is not None:
        # The function imported torch itself, and may have drawn from it unseeded.
        return call_seeded(key, function, *arguments)
    return result


def _torch_generator() -> Any:
    """None where nothing has imported torch, which would cost an actor seconds."""
    return getattr(sys.modules.get("torch"), "default_generator", None)
