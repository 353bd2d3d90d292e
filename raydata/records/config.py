"""The options of every kind that reads files of records."""

from typing import Annotated

from pydantic import AfterValidator, PositiveInt

from raydata.core.config.base import NO_STAGE, Config, Names, Shapes
from raydata.formats.options import Format, TextOptions
from raydata.records.filters import RowFilter


def _conditions(texts: tuple[str, ...]) -> tuple[str, ...]:
    RowFilter(texts)
    return texts


#: The type of the option `filter`.
Conditions = Annotated[Names, AfterValidator(_conditions)]


class RecordsConfig(Config):
    file_format: Annotated[str | None, NO_STAGE] = None
    """Which files of a folder to read: a suffix such as `tfrecord.gz`, or a glob."""
    format: Annotated[Format | None, NO_STAGE] = None
    """The format of the files. By default each one is recognised by its content."""
    text: Annotated[TextOptions, NO_STAGE] = TextOptions()
    """How delimited text is read, and the types and missing values of any format."""
    limit_files: Annotated[PositiveInt | None, NO_STAGE] = None
    """Read only this many files of each split, the first by name."""
    filter: Annotated[Conditions, Shapes("chunks")] = ()
    """Keep only the rows for which this holds, as in `rating >= 4 and day < '2024-03-01'`."""
    task_bytes: Annotated[PositiveInt | None, NO_STAGE] = None
    """Roughly how many bytes one task reads: 32 MiB by default, or a quarter if compressed."""
    chunk_rows: Annotated[PositiveInt | None, Shapes("chunks")] = None
    """The most rows in a chunk of the store. A chunk also ends at about 4 MiB."""
