"""The folder that raydata writes to: the marker that claims it, and rows that were given in memory.

Such rows become a Parquet file in the store, which is then read like any other.
"""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import pyarrow as pa

from raydata.core.cluster import runtime
from raydata.core.config.base import is_dataset
from raydata.core.errors import InputError, StoreError
from raydata.core.io import storage
from raydata.core.io.inputs import MARKER
from raydata.core.store.base import read_manifest
from raydata.core.store.shards import Format, read_checked, write_checked

MARKER_FORMAT = Format("folder marker", 1)

Purpose = Literal["store", "sweep", "demo"]

_FRAMES_FOLDER = "inputs"
_GROUP_ROWS = 1 << 17


def claim(uri: str, purpose: Purpose = "store") -> None:
    """Mark `uri` as raydata's, unless it holds something else. A damaged marker is replaced."""
    runtime.require_lasting(uri, "--out")
    marker = storage.join(uri, MARKER)
    if storage.stat(uri) is not None:
        raise StoreError(f"{uri} is a file. Choose a new or empty folder for the output.")
    # Listed first: whoever else is filling the folder wrote the marker before anything else.
    others = [name for name in storage.list_names(uri) if not name.startswith(MARKER)]
    if storage.stat(marker) is not None:
        marked = _marked_purpose(marker)
        if marked == purpose:
            return
        if marked is not None:
            raise StoreError(f"{uri} holds a {marked}, not a {purpose}. Choose another folder.")
    elif others and not (purpose == "store" and _holds_a_store(uri)):
        raise StoreError(
            f"{uri} holds files that raydata did not write, such as {others[0]}. "
            "Choose a new or empty folder for the output."
        )
    write_checked(marker, {**MARKER_FORMAT.header, "purpose": purpose})


def _marked_purpose(marker: str) -> str | None:
    """None if the marker is damaged."""
    try:
        content = read_checked(marker)
    except StoreError:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        return None
    MARKER_FORMAT.check(marker, content)
    return content["purpose"] if content.get("purpose") in get_args(Purpose) else None


def _holds_a_store(uri: str) -> bool:
    """A copy of a store often lacks its hidden files."""
    with contextlib.suppress(StoreError):
        return bool(read_manifest(uri))
    return False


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
        index_names = getattr(getattr(frame, "index", None), "names", None)
        if index_names:
            is_named = any(name is not None for name in index_names)
            return pa.Table.from_pandas(frame, preserve_index=is_named)
        return pa.table(frame)


def _tables(frame: Any) -> Iterator[pa.Table]:
    if not is_dataset(frame):
        yield as_table(frame)
        return
    runtime.ensure_ray_data()
    options = frame.context.execution_options
    preserved_order = options.preserve_order
    options.preserve_order = True
    try:
        yield from frame.iter_batches(batch_size=_GROUP_ROWS, batch_format="pyarrow")
    finally:
        options.preserve_order = preserved_order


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

            def copy(stream: pa.NativeFile) -> None:
                written.seek(0)
                shutil.copyfileobj(written, stream)

            claim(store)
            uri = storage.join(store, _FRAMES_FOLDER, name)
            if storage.stat(uri) is None:
                storage.write_stream(uri, copy)
    return uri


def prune_frames(store: str, sources: Sequence[storage.File]) -> int:
    """Delete the files that are no sources any more. Returns the bytes freed."""
    used = {storage.name(uri) for uri, _, _ in sources}
    files = storage.list_files(storage.join(store, _FRAMES_FOLDER))
    stale = [file for file in files if storage.name(file.uri) not in used]
    for file in stale:
        storage.delete(file.uri)
    return sum(file.size for file in stale)
