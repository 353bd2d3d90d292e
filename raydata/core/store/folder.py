"""The folder that raydata writes to: the marker that claims it, and rows that were given in memory.

Such rows become Parquet files in the store, which are then read like any others.
"""

import contextlib
import functools
import hashlib
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import pyarrow as pa

from raydata.core.cluster import nodes, runtime
from raydata.core.config.base import is_dataset
from raydata.core.errors import InputError, StoreError
from raydata.core.io import secrets, storage, uris
from raydata.core.io.inputs import MARKER
from raydata.core.order.hashing import digest
from raydata.core.store.shards import Format, read_checked, write_checked
from raydata.core.store.versions import read_manifest
from raydata.core.threads import map_in_threads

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
        if is_dataset(frame):
            runtime.ensure_ray_data()
            blocks = list(_in_order(frame)) or [pa.table({})]
            return pa.concat_tables(blocks, promote_options="permissive")
        index_names = getattr(getattr(frame, "index", None), "names", None)
        if index_names:
            is_named = any(name is not None for name in index_names)
            return pa.Table.from_pandas(_with_named_bins(frame), preserve_index=is_named)
        return pa.table(frame)


def _with_named_bins(frame: Any) -> Any:
    """The categories of `pandas.cut` become text, since Parquet cannot hold them as intervals."""
    bins = [
        name
        for name, dtype in frame.dtypes.items()
        if hasattr(getattr(dtype, "categories", None), "closed")
    ]
    return frame.astype(dict.fromkeys(bins, "string")) if bins else frame


def _require_rows(frame: Any, has_rows: object) -> None:
    if not has_rows:
        raise InputError(f"The {type(frame).__name__} has no rows. Give it some.")


def save_frame(store: str, frame: Any) -> str:
    """The path of the rows. It is named by their content, so they are not ingested twice."""
    if is_dataset(frame):
        return _save_dataset(store, frame)
    table = as_table(frame)
    _require_rows(frame, table.num_rows)
    claim(store)
    folder = storage.join(store, _FRAMES_FOLDER)
    with _converting(frame):
        return storage.join(folder, _save_table(folder, table))


def _save_table(folder: str, table: pa.Table, prefix: str = "") -> str:
    """Returns the name of the file."""
    from pyarrow import parquet

    with tempfile.NamedTemporaryFile(prefix="raydata-", suffix=".parquet") as file:
        # pandas' metadata has the range of the index and a version, which are no part of the rows.
        parquet.write_table(table.replace_schema_metadata(), file.file, _GROUP_ROWS)
        file.flush()
        with open(file.name, "rb") as written:
            name = f"{prefix}{hashlib.file_digest(written, 'sha256').hexdigest()[:32]}.parquet"

            def copy(stream: pa.NativeFile) -> None:
                written.seek(0)
                shutil.copyfileobj(written, stream)

            if storage.stat(storage.join(folder, name)) is None:
                storage.write_stream(storage.join(folder, name), copy)
    return name


def _save_block(folder: str, _: secrets.Carried, block: pa.Table) -> pa.Table:
    """Runs in a task of Ray Data. Two blocks may be equal, so each file has a prefix of its own."""
    names = [_save_table(folder, block, f"{uuid.uuid4().hex}-")] if block.num_rows else []
    return pa.table({"name": pa.array(names, pa.string())})


def _in_order(dataset: Any) -> Iterator[pa.Table]:
    options = dataset.context.execution_options
    preserved_order = options.preserve_order
    options.preserve_order = True
    try:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    finally:
        options.preserve_order = preserved_order


def _save_dataset(store: str, dataset: Any) -> str:
    """Ray Data writes each block where it is made. Only the files' names come to this process."""
    runtime.ensure_ray_data()
    claim(store)
    nodes.require_shared([storage.join(store, MARKER)])
    staging = storage.join(store, _FRAMES_FOLDER, f"{storage.PARTIAL_PREFIX}{uuid.uuid4().hex}")
    save = functools.partial(_save_block, staging, secrets.Carried([store]))
    try:
        saved = dataset.map_batches(save, batch_size=None, batch_format="pyarrow")
        names = [name for block in _in_order(saved) if len(block) for name in block[0].to_pylist()]
        _require_rows(dataset, names)
        content = digest([name.partition("-")[2] for name in names])
        folder = storage.join(store, _FRAMES_FOLDER, content)

        def publish(number: int) -> None:
            uri = storage.join(folder, f"{number:08d}.parquet")
            if storage.stat(uri) is None:
                storage.move(storage.join(staging, names[number]), uri)

        list(map_in_threads(publish, range(len(names)), 16, "raydata-move"))
    finally:
        storage.delete_folder(staging)
    return storage.join(folder, "*.parquet")


def is_saved_frame(uri: str) -> bool:
    """Whether a file holds rows that were given in memory."""
    store, _, name = uri.rpartition(f"/{_FRAMES_FOLDER}/")
    is_checksum = re.match("[0-9a-f]{32}", name) is not None
    return is_checksum and storage.stat(storage.join(store, MARKER)) is not None


def prune_frames(store: str, sources: Sequence[str]) -> int:
    """Delete the files that are no sources any more. Returns the bytes freed."""
    folder = storage.join(store, _FRAMES_FOLDER)
    # By the end of the path, since the store may be reached by another one than the sources were.
    used = {uris.split(uri)[1].rpartition(f"/{_FRAMES_FOLDER}/")[2] for uri in sources}
    files = storage.list_files(folder)
    stale = [file for file in files if storage.relative(file.uri, folder) not in used]
    for file in stale:
        storage.delete(file.uri)
    for emptied in {storage.parent(file.uri) for file in stale} - {folder}:
        if not storage.list_names(emptied):
            storage.delete_folder(emptied)
    return sum(file.size for file in stale)
