"""What all readers check: whose fault an error is, and whether a dataset's metadata is sound."""

import contextlib
import math
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Transient, UntimedReader
from raydata.core.errors import BadSample, InputError, RaydataError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.formats.json_files import parse_json

MAX_EPISODES = 10_000_000
#: Of one episode.
MAX_STEPS = 10_000_000
#: Twice what deflate can reach. Arrays that were never written take no room, and have no limit.
MAX_EXPANSION = 2000
_ALWAYS_PLAUSIBLE_BYTES = 64 << 20


@contextlib.contextmanager
def open_listed(uri: str) -> Iterator[storage.Reader]:
    """A file that was there when the dataset was listed."""
    try:
        with UntimedReader(uri) as reader:
            yield reader
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise StorageError(
            f"{uri} was listed, and now cannot be found. Check the storage on every node, and run "
            "again; finished work is kept."
        ) from error


@contextlib.contextmanager
def as_damage(what: str) -> Iterator[None]:
    """A library may raise anything on damaged bytes. Files within are read with `open_listed`."""
    try:
        yield
    except RaydataError:
        raise
    except MemoryError as error:
        raise Transient(f"too large: {what} does not fit in memory, or is damaged") from error
    except Exception as error:
        cause = str(error)[:300] or type(error).__name__
        raise BadSample(f"damaged: {what} cannot be read ({cause})") from error


def check_steps(steps: int) -> int:
    if not 0 <= steps <= MAX_STEPS:
        raise BadSample(f"damaged: it declares {steps:,} steps, and the limit is {MAX_STEPS:,}")
    return steps


def check_expansion(what: str, declared_bytes: int, stored_bytes: int) -> None:
    if declared_bytes > max(_ALWAYS_PLAUSIBLE_BYTES, MAX_EXPANSION * stored_bytes):
        raise BadSample(
            f"damaged: {what} would take {declared_bytes:,} bytes, more than {MAX_EXPANSION:,} "
            f"times the {stored_bytes:,} that are stored"
        )


def whole_number(value: Any, name: str, lowest: int = 0, highest: int = 2**62) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise _unfit(value, name, f"a whole number from {lowest:,} to {highest:,}")
    return value


def finite_number(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e18:
        raise _unfit(value, name, "a finite number")
    return value


def rate(value: Any, name: str) -> float | None:
    """Null and 0 both say that there is none."""
    if value is not None and finite_number(value, name) < 0:
        raise _unfit(value, name, "a rate")
    return value


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _unfit(value, name, "text")
    return value


def file_name(value: str, name: str) -> str:
    if "\0" in value or max(len(part.encode()) for part in value.split("/")) > 255:
        raise _unfit(value, name, "a file's name")
    return value


def is_number_type(name: Any) -> bool:
    """Whether NumPy has a type of this name, which a batch can hold."""
    return name in np.sctypeDict and np.dtype(name).char in "?bBhHiIlLqQefd"


def step_shape(value: Any, name: str) -> list[int]:
    is_shape = isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)
    if not is_shape or len(value) > 16 or math.prod(size or 1 for size in value) >= 2**31:
        raise _unfit(value, name, "the shape of a step")
    return value


def _unfit(value: Any, name: str, expected: str) -> ValueError:
    return ValueError(f"`{name}` is {reprlib.repr(value)}, and should be {expected}")


@contextlib.contextmanager
def understanding(uri: str) -> Iterator[None]:
    """Blames the file for a member that is absent or of another form."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{uri} lacks {error}. Restore the file as it was written.") from error
    except BadSample as error:
        raise InputError(f"{uri}: {error}. Restore it as it was written.") from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        OverflowError,
        pa.ArrowException,
    ) as error:
        raise InputError(
            f"{uri} cannot be read ({error}). Restore it as it was written."
        ) from error


def read_json(uri: str, sources: list[File]) -> Any:
    sources.append(storage.require(uri))
    with understanding(uri):
        return parse_json(storage.read_bytes(uri))


def read_json_lines(uri: str, sources: list[File]) -> list[Any]:
    sources.append(storage.require(uri))
    with understanding(uri):
        return [parse_json(line) for line in storage.read_bytes(uri).splitlines() if line.strip()]
