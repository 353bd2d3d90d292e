"""Keeps a large file from filling the page cache while it is written."""

import contextlib
import os
import threading
from collections.abc import Iterator

_EVICT_SECONDS = 0.005


@contextlib.contextmanager
def evicting(path: str) -> Iterator[None]:
    """Within it, what is written to `path` goes on to the disk, and then leaves the cache.

    The writer so uses the same few pages again. New ones push out files that are still needed, and
    on a virtual machine they can cost several times the CPU. Only a thread waits for the disk, so
    a slow one leaves the writer as fast as it would be without this.
    """
    finished = threading.Event()

    def evict() -> None:
        with contextlib.suppress(OSError):  # a mounted bucket may not open an unfinished file
            while not finished.wait(_EVICT_SECONDS):
                with open(path, "rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    if hasattr(os, "posix_fadvise"):
        threading.Thread(target=evict, name="raydata-evict", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
