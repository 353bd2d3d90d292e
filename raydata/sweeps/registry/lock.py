"""The lock around a promotion, which lives in the registry itself.

It is a registered model, `NAME.lock`: MLflow's aliases have no compare-and-set, but names are
unique in every backend. A lock that stays for a minute is taken to be a dead process's.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient

#: The lock is held for two writes, so one this old belongs to a process that died.
_STALE_SECONDS = 60


@contextlib.contextmanager
def ignoring(code: str) -> Iterator[None]:
    """Passes over the MLflow errors that have this code."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


@contextlib.contextmanager
def locked(client: "MlflowClient", name: str) -> Iterator[None]:
    """A lock in a registry, for processes on any machine.

    MLflow's aliases have no compare-and-set, but only one client can create a model of one name.
    """
    lock = f"{name}.lock"
    me = uuid.uuid4().hex
    seen = None
    since = 0.0
    while not _take(client, lock, me):
        # Timed here, as the clocks of two machines may differ.
        owner = _owner(client, lock)
        if owner != seen:
            seen = owner
            since = time.monotonic()
        if owner and time.monotonic() - since > _STALE_SECONDS:
            # Waiters break it in turn, or the second would remove the lock that the first took.
            with locked(client, f"{name}.{owner[:8]}"):
                _release(client, lock, owner)
        time.sleep(0.1)
    try:
        yield
    finally:
        _release(client, lock, me)


def _take(client: "MlflowClient", lock: str, owner: str) -> bool:
    # MLflow looks up the model that is in the way, and its owner may have deleted it by then.
    with ignoring("RESOURCE_ALREADY_EXISTS"), ignoring("RESOURCE_DOES_NOT_EXIST"):
        client.create_registered_model(lock, {"owner": owner})
        return True
    return False


def _owner(client: "MlflowClient", lock: str) -> str | None:
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        return str(client.get_registered_model(lock).tags.get("owner"))
    return None


def _release(client: "MlflowClient", lock: str, owner: str) -> None:
    if _owner(client, lock) == owner:
        with ignoring("RESOURCE_DOES_NOT_EXIST"):
            client.delete_registered_model(lock)
