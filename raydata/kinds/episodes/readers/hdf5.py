"""robomimic's layout, which LIBERO has too: a group `data/demo_N` for each episode."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers.base import (
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)

if TYPE_CHECKING:
    from raydata.kinds.episodes.readers.hdf5_file import Hdf5Contents

_REPEATED = "next_obs/"
#: For a file's groups, or an episode's. Reading from storage and copying arrays come on top.
_DEADLINE_SECONDS = 10


class Hdf5Reader(EpisodeReader):
    name = "HDF5"

    def __init__(self, root: str, config: EpisodesConfig, files: list[File]) -> None:
        super().__init__(root, config)
        self._files = files
        self._sandbox = Sandbox("the HDF5 library")

    def _call(self, function: str, *args: Any) -> Any:
        """The result is copied out of the sandbox's memory, which the next call overwrites."""
        name = f"raydata.kinds.episodes.readers.hdf5_file:{function}"
        try:
            return copy.deepcopy(self._sandbox.call(name, _DEADLINE_SECONDS, *args))
        finally:
            self._sandbox.release()

    def listing(self) -> EpisodeListing:
        files = {file.uri: file for file in self._files}
        listing = EpisodeListing(episodes=[], files=files, sources=list(self._files))
        for uri in files:
            try:
                contents = self._call("list_contents", uri)
            except BadSample as error:
                reason = str(error).removeprefix("damaged: ")
                raise InputError(
                    f"{uri} is damaged: {reason}. Copy it again, or leave it out."
                ) from error
            self._add_file(listing, uri, contents)
        listing.findings.show_guess(f"{self.root}: HDF5 with `data/demo_N`")
        if not self.config.keys and any(key.startswith(_REPEATED) for key in listing.keys):
            listing.findings.show_guess(
                f"`{_REPEATED}` is left out, as an offset of 1 on `obs/` gives it"
            )
        return listing

    def _add_file(self, listing: EpisodeListing, uri: str, contents: "Hdf5Contents") -> None:
        name = storage.relative(uri, self.root)
        unlisted_split = "" if "train" in contents.splits.values() else "train"
        for demo_number, demo in sorted(contents.demos.items()):
            number = demo_number if len(self._files) == 1 else len(listing.episodes)
            split = contents.splits.get(demo, unlisted_split)
            episode = ListedEpisode(
                number=number, name=f"{name}/{demo}", split=split, uri=uri, details=demo
            )
            listing.episodes.append(episode)
        listing.keys += [key for key in contents.keys if key not in listing.keys]
        listing.fps = listing.fps or contents.fps
        if contents.strays:
            listing.findings.warn(
                f"{uri} has {len(contents.strays):,} groups in `data` that are not named `demo_N` "
                f"and were left out, such as {contents.strays[0]!r}; rename those that are episodes"
            )
        if contents.upside_down:
            listing.findings.warn(
                "the images are stored upside down, as OpenGL gives them, and stay so; turn them "
                "in a `transform` if the policy is to see them upright"
            )

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        unwanted = () if self.config.keys else (_REPEATED,)
        for listed in episodes:
            try:
                yield self._call("read_demo", listed.uri, listed.details, self.config, unwanted)
            except BadSample as error:
                yield error
