"""Finding or starting Ray."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

from raydata.core.errors import RunError

_log_path: str | None = None


def log_path() -> str | None:
    """The file that takes Ray's messages, if raydata connected to Ray itself."""
    return _log_path


def ensure_ray() -> None:
    """Use Ray if it is initialised or RAY_ADDRESS is set, else start a local instance."""
    global _log_path
    import ray

    if ray.is_initialized():
        return
    import ray.data  # sets up its loggers on import, which must come before they are redirected

    descriptor, _log_path = tempfile.mkstemp(prefix="raydata-", suffix=".log")
    for name in ("ray", "ray.data"):
        log_to_file(logging.getLogger(name))
    address = os.environ.get("RAY_ADDRESS") or "local"
    options = {"include_dashboard": False} if address == "local" else {}
    try:
        with _stderr_to(descriptor), environment(RAY_USAGE_STATS_ENABLED="0"):
            ray.init(address, configure_logging=False, log_to_driver=False, **options)  # type: ignore[arg-type]
    except ConnectionError as error:
        raise RunError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). "
            "Start one, or unset RAY_ADDRESS to run on this machine."
        ) from None
    finally:
        os.close(descriptor)


def log_to_file(logger: logging.Logger) -> None:
    """Send a library's console messages to the log file, if there is one."""
    if _log_path is None:
        return
    handler = logging.FileHandler(_log_path)
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    kept = [old for old in logger.handlers if not isinstance(old, logging.StreamHandler)]
    logger.handlers, logger.propagate = [*kept, handler], False


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _stderr_to(descriptor: int) -> Iterator[None]:
    """Catch what Ray's C++ code prints while it starts."""
    sys.stderr.flush()
    original = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
