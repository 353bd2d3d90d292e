"""What the inputs say of one sample, on its way into a store."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raydata.core.io.storage import File

#: A class as it is written, several, or a quantity. None if the video has no label.
Label = str | tuple[str, ...] | float | None


class Segment(NamedTuple):
    """In seconds or in frames. NaN stands for an empty cell, and None for the video's end."""

    start: float
    end: float | None


@dataclass(slots=True)
class Entry:
    uri: str
    #: Relative, so that it survives a move of the data.
    name: str
    split: str
    label: Label
    #: The file at `uri`, or the images in that folder, where a listing has shown them already.
    file: File | None = None
    images: list[File] | None = None
    #: The row of an index that names it.
    place: str | None = None
    segment: Segment | None = None
    #: The values of the kept columns that its index has.
    kept: dict[str, Any] = field(default_factory=dict)
    #: Why it is rejected, if that is known already.
    problem: str | None = None
