"""Rows in memory become a Parquet file in the store, which is then read like any other."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from raydata.core.config.frames import is_dataset
from raydata.core.errors import InputError
from raydata.core.io import storage
from raydata.core.store.marker import claim

FOLDER = "inputs"
_GROUP_ROWS = 1 << 17


@contextlib.contextmanager
def _converting(frame: Any) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"The {type(frame).__name__} makes no table ({error}). Give each column one type "
            "and a name of its own."
        ) from error


def as_table(frame: Any) -> pa.Table:
    """A data frame's index is a column if it has a name, and is else left out."""
    with _converting(frame):
        if names := getattr(getattr(frame, "index", None), "names", None):
            return pa.Table.from_pandas(frame, preserve_index=any(n is not None for n in names))
        return pa.table(frame)


def _tables(frame: Any) -> Iterator[pa.Table]:
    if not is_dataset(frame):
        yield as_table(frame)
        return
    from raydata.core.cluster.runtime import ensure_ray_data

    ensure_ray_data()
    dataset = type(frame).copy(frame, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    yield from dataset.iter_batches(batch_size=_GROUP_ROWS, batch_format="pyarrow")


def _write(frame: Any, path: str) -> None:
    from pyarrow import parquet

    tables = _tables(frame)
    first = next(tables, None)
    if first is None or not first.num_rows:
        raise InputError(f"The {type(frame).__name__} has no rows. Give it some.")
    # pandas' metadata has the range of the index and a version, which are no part of the rows.
    schema = first.schema.remove_metadata()
    with parquet.ParquetWriter(path, schema) as writer:
        writer.write_table(first.replace_schema_metadata(), _GROUP_ROWS)
        for table in tables:
            writer.write_table(table.cast(schema), _GROUP_ROWS)


def save_frame(store: str, frame: Any) -> str:
    """The file is named by its content, so the same rows are not ingested twice."""
    with tempfile.NamedTemporaryFile(prefix="raydata-", suffix=".parquet") as file:
        with _converting(frame):
            _write(frame, file.name)
        with open(file.name, "rb") as written:
            name = f"{hashlib.file_digest(written, 'sha256').hexdigest()[:32]}.parquet"

            def copy(stream: Any) -> None:
                written.seek(0)
                shutil.copyfileobj(written, stream)

            claim(store)
            if storage.stat(uri := storage.join(store, FOLDER, name)) is None:
                storage.write_stream(uri, copy)
    return uri


def prune_frames(store: str, sources: Sequence[storage.File]) -> int:
    """Delete the files that are no sources any more. Returns the bytes freed."""
    used = {storage.name(uri) for uri, _, _ in sources}
    files = storage.list_files(storage.join(store, FOLDER))
    stale = [file for file in files if storage.name(file.uri) not in used]
    for file in stale:
        storage.delete(file.uri)
    return sum(file.size for file in stale)
