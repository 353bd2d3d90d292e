"""The small files that describe a dataset."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.formats.json_files import parse_json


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
