"""The options of every kind that reads files of records."""

from typing import Annotated

from pydantic import AfterValidator, PositiveInt

from raydata.core.config.base import Config, Names
from raydata.formats.options import Format, TextOptions
from raydata.records.filters import RowFilter


def _conditions(texts: tuple[str, ...]) -> tuple[str, ...]:
    RowFilter(texts)
    return texts


class RecordsConfig(Config):
    file_format: str | None = None
    """Which files of a folder to read: a suffix such as `tfrecord.gz`, or a glob."""
    format: Format | None = None
    """How to read them; by default each is recognised by its content."""
    text: TextOptions = TextOptions()
    """How delimited text is read."""
    limit_files: PositiveInt | None = None
    """Read only the first files of each split, in order of their names."""
    filter: Annotated[Names, AfterValidator(_conditions)] = ()
    """Keep only the rows for which this holds, as in `rating >= 4 and day < '2024-03-01'`."""
    task_bytes: PositiveInt | None = None
    """About how much one task reads; 32 MiB by default, and a quarter of that if compressed."""
    chunk_rows: PositiveInt | None = None
    """The most rows in a chunk of the store. Chunks end at about 4 MiB anyway."""
