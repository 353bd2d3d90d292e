"""Lets one ingest at a time write a store's export, on any storage.

Object stores have no locks, but they do list what was written. So an ingest puts a ticket in a
folder, and holds the lock if it then finds no other there. It keeps rewriting the ticket, and one
that has stopped changing is a dead process's.
"""

import contextlib
import random
import threading
import time
import uuid
from collections.abc import Callable
from typing import Self

from raydata.core.errors import RunError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File

_RENEW_SECONDS = 1.0
_DEAD_SECONDS = 15.0


class ExportLock:
    def __init__(self, root: str, say: Callable[[str], None]) -> None:
        self._root = root
        self._say = say
        self._folder = storage.join(root, "export-lock")
        self._ticket = storage.join(self._folder, uuid.uuid4().hex)
        #: When each state of another's ticket was first seen. Machines' clocks may differ.
        self._first_seen: dict[File, float] = {}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="raydata-lock", daemon=True)

    def __enter__(self) -> Self:
        if not self._acquire():
            self._say(f"Waiting for another ingest to finish its export to {self._root}")
            while not self._acquire():
                time.sleep(random.uniform(0.05, 0.5))
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(StorageError):  # the ticket then expires
            storage.delete(self._ticket)

    def require_held(self) -> None:
        """Raise if this process stood still for so long that another took over."""
        if storage.stat(self._ticket) is None:
            raise RunError(
                f"Another ingest took over the export to {self._root} while this one was stalled. "
                "Run the ingest again, once that one has ended."
            )

    def _acquire(self) -> bool:
        if self._has_rivals():
            return False
        storage.write_bytes(self._ticket, b"")
        if self._has_rivals():
            storage.delete(self._ticket)
            return False
        return True

    def _has_rivals(self) -> bool:
        now = time.monotonic()
        rivals = [file for file in storage.list_files(self._folder) if file.uri != self._ticket]
        for file in rivals:
            if now - self._first_seen.setdefault(file, now) > _DEAD_SECONDS:
                storage.delete(file.uri)
        return bool(rivals)

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # the export itself reports an outage
                if storage.stat(self._ticket) is not None:
                    storage.write_bytes(self._ticket, b"")
