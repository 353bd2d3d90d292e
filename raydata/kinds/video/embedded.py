"""Videos or stills whose bytes lie in a column of records. An ingest copies them into the store."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NotRequired, TypedDict

import pyarrow as pa

from raydata.core.io.storage import File
from raydata.core.order.hashing import checksum
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.shards import Shard, Shards
from raydata.formats.columns import array_of, as_scalars, leaf_type
from raydata.formats.files import DataFile, read_here
from raydata.formats.options import ReadOptions, match_column
from raydata.kinds.video.config import VideoConfig
from raydata.media.stills import begins_as_still

_VERSION = 1
#: How the usual containers begin, and a raw stream. MP4's brands for pictures and sound are out.
_SIGNATURE = re.compile(
    rb"(?s)....(ftyp(?!avi|hei|mif1|M4A)|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|RIFF....AVI |"
    rb"FLV\x01|DKIF|GIF8|G.{187}G.{187}G|\0\0\0?\x01"
)
_HEAD_BYTES = 512
_ROWS_TRIED = 20


class BytesColumn(NamedTuple):
    data: DataFile
    name: str


class EmbeddedVideos(TypedDict):
    """A file's receipt."""

    #: Its videos, end to end.
    shard: Shard
    #: For each row the offset, the size and the checksum of its video.
    videos: list[tuple[int, int, str]]
    #: The rows that hold stills. A release did not look for them.
    stills: NotRequired[list[int]]


def find_bytes_column(block: pa.Table, config: VideoConfig) -> str | None:
    """The column that holds videos, or else stills, judging by a file's first rows."""
    videos = _column_that(_SIGNATURE.match, block, config)
    if videos or not config.images:
        return videos
    return _column_that(begins_as_still, block, config)


def _column_that(
    begins_well: Callable[[bytes], object], block: pa.Table, config: VideoConfig
) -> str | None:
    if config.path_template:
        return None
    dropped = {match_column(name, block.column_names) for name in config.drop_columns}
    binary = [
        field.name
        for field in block.schema
        if leaf_type(field.type) == pa.large_binary() and field.name not in dropped
    ]
    if config.path_column:  # Hugging Face's `video` is a struct of `bytes` and `path`
        spellings = (config.path_column, f"{config.path_column}.bytes")
        named = {match_column(spelling, block.column_names) for spelling in spellings}
        binary = [name for name in binary if name in named]
    for name in binary:
        cells = array_of(block, name)[:_ROWS_TRIED]
        if cells.type != pa.large_binary():  # TFRecord holds a single value as a list of one
            cells = cells.flatten()
        for cell in cells.drop_null():
            content = cell.as_buffer() if cell.type == pa.large_binary() else b""
            if begins_well(bytes(memoryview(content)[:_HEAD_BYTES])):
                return name
    return None


def copy_videos(
    columns: Sequence[BytesColumn], config: VideoConfig, run: Ingestion
) -> list[EmbeddedVideos]:
    files: list[File] = [column.data.file for column in columns]
    run.will_read(files)
    options = ["images"] if config.images else []
    tasks = [Task([column.data.file, column.name, *options], column) for column in columns]
    work = functools.partial(_copy, ReadOptions(options=config.text))
    return run.map("embedded", work, tasks, version=_VERSION, unit="files")


def _copy(options: ReadOptions, shards: Shards, column: BytesColumn) -> EmbeddedVideos:
    videos = []
    stills = []
    with tempfile.NamedTemporaryFile(prefix="raydata-") as file:
        for row, content in enumerate(_cells(column, options)):
            if begins_as_still(content):
                stills.append(row)
            videos.append((file.tell(), len(content), checksum(content)))
            file.write(content)
        file.flush()
        return {"shard": shards.put_file(file.name, "videos"), "videos": videos, "stills": stills}


def _cells(column: BytesColumn, options: ReadOptions) -> Iterator[bytes]:
    for block in read_here(column.data, options):
        if column.name not in block.column_names:
            yield from [b""] * len(block)
            continue
        for cell in as_scalars(array_of(block, column.name), column.name, column.data.uri):
            yield cell.as_py() or b""
