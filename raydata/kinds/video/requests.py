"""Requests to a served video model. A row names a video, or holds its bytes."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from raydata.core.errors import InputError
from raydata.core.io import roots, storage
from raydata.formats.options import is_position
from raydata.kinds.video.config import VideoConfig
from raydata.records.templates import PathTemplate
from raydata.tasks import sent_files
from raydata.tasks.jobs import PATH, Column

VIDEO = "video"


def columns(config: VideoConfig) -> list[Column]:
    in_paths = PathTemplate(config.path_template).columns if config.path_template else []
    named = dict.fromkeys([*in_paths, *config.time_columns.values(), *config.kept.values()])
    others = [name for name in named if name not in (PATH, VIDEO) and not is_position(name)]
    return [Column(PATH, pa.string()), Column(VIDEO, pa.binary()), *map(Column, others)]


def answer(config: VideoConfig, rows: pa.Table, predict: Callable[[Any], pa.Table]) -> pa.Table:
    """In the answer, `path` is as it was given. A video that was sent has the number of its row."""
    if config.path_template and not {PATH, VIDEO} & set(rows.column_names):
        return predict(rows)
    column = sent_files.chosen_column(rows, VIDEO)
    if config.path_template and rows.num_columns > 1:
        raise InputError(f"Give `{column}` alone, or the columns of {config.path_template}.")
    with roots.scratch_folder() as folder:
        if column == PATH:
            uris = sent_files.allowed_paths(rows)
            names = rows[PATH].to_pylist()
        else:
            names = [str(row) for row in range(rows.num_rows)]
            uris = [storage.join(folder, f"{name}.mp4") for name in names]  # any container will do
            for uri, content in zip(uris, rows[VIDEO].to_pylist(), strict=True):
                storage.write_bytes(uri, content)
        table = predict(rows.drop_columns(column).append_column(PATH, pa.array(uris)))
    return table.set_column(table.column_names.index(PATH), PATH, pa.array(names, pa.string()))
