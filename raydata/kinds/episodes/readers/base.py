"""The one form in which every reader gives its episodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata.core.errors import BadSample
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig

#: The text column that every episode has.
TASK = "task"


class VideoSpan(NamedTuple):
    """Where an episode's frames lie in a video file."""

    uri: str
    #: In a file that it shares: its first frame by the lengths of those before it, the sum of all
    #: lengths, and the seconds at which it and the next episode start.
    first: int = 0
    total: int | None = None
    start_seconds: float = 0
    next_seconds: float | None = None


class ListedEpisode(NamedTuple):
    """An episode as the metadata has it. All of this is JSON."""

    number: int
    #: The same wherever the dataset lies.
    name: str
    #: Empty if the dataset has a train split, and this is in none that raydata knows.
    split: str
    #: The URI of the file that has its steps.
    uri: str
    #: Whatever else the reader needs.
    details: Any = None
    videos: dict[str, VideoSpan] = {}


@dataclass(kw_only=True)
class EpisodeListing:
    episodes: list[ListedEpisode]
    #: The files that they name and that exist, by URI.
    files: dict[str, File]
    #: Every file that is read, besides videos.
    sources: list[File]
    fps: float | None = None
    #: The keys that the dataset has, whether they are wanted or not.
    keys: list[str] = field(default_factory=list)
    #: What it calls the dimensions of some.
    names: dict[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)


@dataclass
class Episode:
    """Each value has an entry for each step."""

    #: Arrays of numbers, and lists of text. One is `TASK`.
    columns: dict[str, np.ndarray | list[str]] = field(default_factory=dict)
    #: Cameras that are not in video files: uint8 `[steps, height, width, 3]`, or image files.
    images: dict[str, np.ndarray | list[bytes]] = field(default_factory=dict)

    def add(self, key: str, values: np.ndarray) -> None:
        """An array of any meaning. Pictures are known by their shape."""
        if values.dtype.kind in "SUOT":
            self.columns[key] = list(map(_as_text, values))
            return
        if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
            raise BadSample(f"unsupported: {key!r} is of {values.dtype}; list it in `drop_keys`")
        frames = _as_frames(values)
        if frames is not None:
            self.images[key] = frames
        else:
            self.columns[key] = values.astype(values.dtype.newbyteorder("="), copy=False)


def _as_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _as_frames(values: np.ndarray) -> np.ndarray | None:
    """Floats count only if they are whole numbers up to 255, which lose nothing as bytes."""
    if values.ndim != 4 or 3 not in (values.shape[1], values.shape[3]):
        return None
    frames = values if values.shape[3] == 3 else values.transpose(0, 2, 3, 1)
    if min(frames.shape[1:3]) < 8:
        return None
    with np.errstate(invalid="ignore"):
        as_bytes = frames.astype(np.uint8, copy=False)
    return as_bytes if frames.dtype == np.uint8 or np.array_equal(as_bytes, frames) else None


class EpisodeReader(ABC):
    """One format. It is made in the driver, and sent to the actors once it has listed."""

    name: ClassVar[str]
    #: Whether a file must be read whole, so that its episodes are one task.
    reads_whole_files: ClassVar[bool] = False

    def __init__(self, root: str, config: EpisodesConfig) -> None:
        self.root = root
        self.config = config

    @abstractmethod
    def listing(self) -> EpisodeListing:
        """Every episode that the metadata names, without reading any of their steps."""

    @abstractmethod
    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        """For each of these episodes, which are in one file, its wanted keys or its fault.

        A `BadSample` that is raised holds for all that were not given yet.
        """

    @property
    def schema(self) -> object:
        """JSON for whatever else shapes what `read` gives."""
        return None
