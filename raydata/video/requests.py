"""Requests to a served video model. A row names a video, or holds its bytes."""

import tempfile
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import secrets, storage
from raydata.formats.options import is_position
from raydata.formats.templates import PathTemplate
from raydata.objectives.jobs import PATH, Column
from raydata.video.config import VideoConfig

VIDEO = "video"


def columns(config: VideoConfig) -> list[Column]:
    in_paths = PathTemplate(config.path_template).columns if config.path_template else []
    named = dict.fromkeys([*in_paths, *config.time_columns.values(), *config.kept.values()])
    others = [name for name in named if name not in (PATH, VIDEO) and not is_position(name)]
    return [Column(PATH, pa.string()), Column(VIDEO, pa.binary()), *map(Column, others)]


def answer(config: VideoConfig, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
    """In the answer, `path` is as it was given. A video that was sent has the number of its row."""
    given = [name for name in (PATH, VIDEO) if name in rows.column_names]
    if config.path_template and not given:
        return predict(rows)
    if len(given) != 1 or rows[given[0]].null_count:
        raise InputError("Give each row a `path`, or else each row a `video`: a file's bytes.")
    if config.path_template and rows.num_columns > 1:
        raise InputError(f"Give `{given[0]}` alone, or the columns of {config.path_template}.")
    values = rows[given[0]].to_pylist()
    with tempfile.TemporaryDirectory() as folder:
        if given == [PATH]:
            uris, names = list(map(storage.absolute, values)), values
        else:
            names = [str(row) for row in range(len(values))]
            uris = [storage.join(folder, f"{name}.mp4") for name in names]  # any container will do
            for uri, content in zip(uris, values, strict=True):
                storage.write_bytes(uri, content)
        found = predict(rows.drop_columns(given).append_column(PATH, pa.array(uris)))
    known = dict(zip(map(secrets.conceal, uris), names, strict=True))
    paths = [known.get(uri, uri) for uri in found[PATH].to_pylist()]
    return found.set_column(found.column_names.index(PATH), PATH, pa.array(paths, pa.string()))
