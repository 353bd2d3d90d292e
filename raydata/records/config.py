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
    """How to read them; by default each is recognised by its content."""
    text: Annotated[TextOptions, NO_STAGE] = TextOptions()
    """How delimited text is read."""
    limit_files: Annotated[PositiveInt | None, NO_STAGE] = None
    """Read only the first files of each split, in order of their names."""
    filter: Annotated[Conditions, Shapes("chunks")] = ()
    """Keep only the rows for which this holds, as in `rating >= 4 and day < '2024-03-01'`."""
    task_bytes: Annotated[PositiveInt | None, NO_STAGE] = None
    """About how much one task reads; 32 MiB by default, and a quarter of that if compressed."""
    chunk_rows: Annotated[PositiveInt | None, Shapes("chunks")] = None
    """The most rows in a chunk of the store. Chunks end at about 4 MiB anyway."""
