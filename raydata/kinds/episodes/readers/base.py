"""The one form in which every reader gives its episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from raydata.core.errors import BadSample
from raydata.core.findings import Findings
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers import arrays, checks

#: The text column that every episode has.
TASK = "task"
#: In HDF5, the path of an episode that has a file to itself.
WHOLE_FILE = "/"
#: A recorder may stop this much later than the episode: so many frames, or such a share of them.
_EXTRA_FRAMES = 2
_EXTRA_SHARE = 0.02


class VideoSpan(NamedTuple):
    """Where an episode's frames lie in a video file."""

    uri: str
    #: In a file that it shares: its first frame by the lengths of those before it, the sum of all
    #: lengths, and the seconds at which it and the next episode start.
    first: int = 0
    total: int | None = None
    start_seconds: float = 0
    next_seconds: float | None = None
    #: The second at which it ends, if the metadata says.
    end_seconds: float | None = None

    def missing(self) -> BadSample:
        return BadSample(
            f"missing: there is no video {self.uri}; if its camera was not downloaded, list it in "
            "`drop_keys`"
        )

    def frames(
        self, steps: int, in_file: int, times: Callable[[], np.ndarray], config: EpisodesConfig
    ) -> range:
        """Its frames, of the `in_file` whose `times` are asked for only if need be.

        There may be a few more than `steps`.
        """
        first = self.first
        stop = in_file
        # If the lengths add up to the file, they place every episode. Only otherwise do times.
        if self.total not in (None, stop):
            first = _frame_at(times(), self.start_seconds)
            if self.next_seconds is not None:
                stop = _frame_at(times(), self.next_seconds)
        elif self.total is not None:
            stop = first + steps
        if stop - first < steps:
            raise BadSample(
                f"too short: it has {steps} steps, and {stop - first} frames in {self.uri}"
            )
        # An episode that was deleted from the metadata leaves its frames behind this one's.
        if self.end_seconds is not None and stop - first > steps:
            stop = min(stop, _frame_at(times(), self.end_seconds))
        most_extra: float | None = config.max_extra_frames
        if most_extra is None:
            most_extra = max(_EXTRA_FRAMES, _EXTRA_SHARE * steps)
        if stop - first > steps + most_extra:
            raise BadSample(
                f"too long: it has {steps} steps, and {stop - first} frames in {self.uri}; if they "
                "start together and have one rate, raise `max_extra_frames`"
            )
        return range(first, stop)


def _frame_at(times: np.ndarray, seconds: float) -> int:
    """The nearest one, or the count of frames for a time past them all."""
    half = float(np.median(np.diff(times))) / 2 if len(times) > 1 else 0
    return int(np.searchsorted(times, seconds - half))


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
    #: Another split that the dataset puts it in too.
    second_split: str = ""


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
    #: Why some of them cannot be read, as in "holds depth". A reader leaves these out.
    unreadable: dict[str, str] = field(default_factory=dict)
    #: What it calls the dimensions of some.
    names: dict[str, Any] = field(default_factory=dict)
    #: The text for each value of its `task_index`, if it has that key.
    tasks: dict[int, str] = field(default_factory=dict)
    #: The keys that its metadata marks as depth.
    depth_keys: list[str] = field(default_factory=list)
    #: Its other names for keys and slices, which `rename` takes too.
    aliases: dict[str, str] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)


@dataclass
class Episode:
    """Each value has an entry for each step."""

    #: Arrays of numbers, and lists of text. One is `TASK`.
    columns: dict[str, np.ndarray | list[str]] = field(default_factory=dict)
    #: Cameras that are not in video files: uint8 `[steps, height, width, 3]`, or image files.
    images: dict[str, np.ndarray | list[bytes]] = field(default_factory=dict)
    #: The keys that have one value for the whole episode, which was repeated.
    constants: list[str] = field(default_factory=list)
    #: The cameras whose writer is known to swap red and blue.
    bgr_keys: list[str] = field(default_factory=list)
    #: How many of the last steps hold an observation and no action.
    final_steps: int = 0

    def add(self, key: str, values: np.ndarray) -> None:
        """An array of any meaning. Pictures are known by their shape, or by their first bytes."""
        if files := arrays.image_files(values):
            if arrays.shows_colours(key, files[0]):
                self.images[key] = files
            else:
                self.columns[key] = arrays.decode_exactly(key, files)
            return
        column = arrays.as_column(key, values)
        frames = None if isinstance(column, list) else arrays.as_frames(column)
        if frames is None:
            self.columns[key] = column
        else:
            self.images[key] = frames

    def length_of(self, key: str) -> int:
        return len(self.images[key] if key in self.images else self.columns[key])

    def repeat(self, key: str, steps: int, stored_bytes: int) -> None:
        """Gives every step a key's only value. `stored_bytes` is the episode's size in its file."""
        holder: dict[str, Any] = self.images if key in self.images else self.columns
        values = holder[key]
        if isinstance(values, np.ndarray):
            checks.check_expansion(f"{key!r} for each step", steps * values.nbytes, stored_bytes)
            holder[key] = values.repeat(steps, axis=0)
        else:
            size = sum(map(len, values))
            checks.check_expansion(f"{key!r} for each step", steps * size, stored_bytes)
            holder[key] = values * steps
        self.constants.append(key)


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
