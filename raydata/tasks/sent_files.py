"""Requests that name files, or hold their bytes."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import roots, storage
from raydata.core.io.inputs import before_wildcards
from raydata.formats.columns import TEXT, array_of
from raydata.tasks.jobs import PATH, Column

FILE = "file"
PATH_OR_FILE = [Column(PATH, pa.string()), Column(FILE, pa.binary())]


def chosen_column(rows: pa.Table, for_bytes: str) -> str:
    """Whichever of `path` and `for_bytes` the request has."""
    names = [name for name in (PATH, for_bytes) if name in rows.column_names]
    if len(names) != 1 or rows[names[0]].null_count:
        raise InputError(f"Give each row a `path`, or else each row a `{for_bytes}`: its bytes.")
    return names[0]


def allowed_paths(rows: pa.Table) -> list[str]:
    """As absolute URIs. They are checked here too, for a kind that opens files by itself."""
    paths = array_of(rows, PATH)
    if paths.type not in (TEXT, pa.string()):
        raise InputError("A `path` of the request is no text. Fix it.")
    uris = list(map(storage.absolute, paths.to_pylist()))
    for uri in uris:
        roots.require(uri)
        if storage.is_local(uri) and not storage.stat(uri):
            roots.require_links_inside(before_wildcards(uri), recursive=True)
    return uris


def save_file(content: bytes, folder: str) -> str:
    path = storage.join(folder, FILE)
    storage.write_bytes(path, content)
    return path


def answer(
    rows: pa.Table, predict: Callable[[Any], pa.Table], save: Callable[[bytes, str], str]
) -> pa.Table:
    """`save` puts a file's bytes into a folder, and returns the path to predict for."""
    if chosen_column(rows, FILE) == PATH:
        answers = list(map(predict, allowed_paths(rows)))
    else:
        answers = []
        for content in rows[FILE].to_pylist():
            with roots.scratch_folder() as folder:
                answers.append(predict(save(content, folder)))
    return pa.concat_tables(answers, promote_options="permissive")
