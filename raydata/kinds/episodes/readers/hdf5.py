"""HDF5 with a group for each episode, as robomimic, LIBERO, Isaac Lab and ManiSkill write it, or
with a file for each, as ALOHA does."""

import contextlib
import copy
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from raydata.core.cluster.isolation import Sandbox
from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import NEXT_OBSERVATION
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import (
    WHOLE_FILE,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)
from raydata.records.listing import SplitNaming, named_splits, split_files

if TYPE_CHECKING:
    from raydata.kinds.episodes.readers.hdf5_file import Hdf5Contents

_FILE_NUMBER = re.compile(r"(\d{1,18})\.\w+$")
#: For a file's groups, or an episode's. Reading from storage and copying arrays come on top.
_DEADLINE_SECONDS = 10


class Hdf5Reader(EpisodeReader):
    name = "HDF5"

    def __init__(self, root: str, config: EpisodesConfig, files: list[File]) -> None:
        super().__init__(root, config)
        self._files = files
        self._sandbox = Sandbox("the HDF5 library")

    @property
    def schema(self) -> object:
        return self._unwanted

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
        contents = self._contents()
        self._add_episodes(listing, contents)
        whole = list(contents.values())
        listing.keys = list(dict.fromkeys(key for file in whole for key in file.keys))
        surveys = [file.unreadable for file in whole if file.unreadable is not None]
        if surveys:
            everywhere = set(surveys[0]).intersection(*surveys)
            listing.unreadable = {key: why for key, why in surveys[0].items() if key in everywhere}
        listing.fps = self._rate(contents)
        self._unwanted = [*listing.unreadable, *self._outside_shape_meta(listing.keys)]
        first = next(iter(whole[0].demos.values()))
        layout = "a file for each episode" if first == WHOLE_FILE else f"groups such as `{first}`"
        listing.findings.show_guess(f"{self.root}: HDF5 with {layout}")
        self._check_conventions(listing, contents)
        return listing

    def _contents(self) -> dict[str, "Hdf5Contents"]:
        """Without the damaged files, if each file is only one episode."""
        contents = {}
        damaged = {}
        for file in self._files:
            try:
                contents[file.uri] = self._call("list_contents", file.uri, self.config)
            except BadSample as error:
                damaged[file.uri] = error
        if damaged and not _has_a_file_for_each(contents):
            uri, cause = next(iter(damaged.items()))
            reason = str(cause).removeprefix("damaged: ")
            raise InputError(
                f"{uri} is damaged: {reason}. Copy it again, or leave it out."
            ) from cause
        return contents

    def _add_episodes(self, listing: EpisodeListing, contents: dict[str, "Hdf5Contents"]) -> None:
        uris = [file.uri for file in self._files]
        file_numbers = _numbers_in_names(uris) if _has_a_file_for_each(contents) else {}
        file_splits = self._splits_by_name(listing)
        for uri in sorted(uris, key=lambda uri: file_numbers.get(uri, 0)):
            file_name = storage.relative(uri, self.root)
            demos = contents[uri].demos if uri in contents else {0: WHOLE_FILE}
            masks = contents[uri].splits if uri in contents else {}
            unlisted = "" if any("train" in splits for splits in masks.values()) else "train"
            task = _environment_beside(uri, listing) if "/traj_" in min(demos.values()) else ""
            for demo_number, path in sorted(demos.items()):
                name = posixpath.basename(path)
                splits = list(dict.fromkeys(masks.get(name, [unlisted])))
                if file_splits.get(uri) != "train":  # masks divide only what is not held out
                    splits = [file_splits.get(uri, "")]
                number = demo_number if len(uris) == 1 else len(listing.episodes)
                episode = ListedEpisode(
                    number=file_numbers.get(uri, number),
                    name=f"{file_name}/{name}" if name else file_name,
                    split=splits[0],
                    second_split=splits[1] if splits[1:] else "",
                    uri=uri,
                    details=[path, task],
                )
                listing.episodes.append(episode)

    def _splits_by_name(self, listing: EpisodeListing) -> dict[str, str]:
        """A file that lies beside named splits has none, and so is left to `unplaced`."""
        naming = SplitNaming(by_name=not self.config.ignore_splits and self.config.split_by_name)
        named = named_splits(self._files, self.root, naming)
        files = list(named) or self._files
        splits = split_files(files, self.root, naming)
        return {file.uri: split for split, members in splits.items() for file in members}

    def _rate(self, contents: dict[str, "Hdf5Contents"]) -> float | None:
        files = {file.fps: uri for uri, file in contents.items() if file.fps}
        if len(files) > 1 and not self.config.fps:
            (first, uri), (second, other), *_ = files.items()
            raise InputError(
                f"{uri} has {first:g} steps in a second, and {other} has {second:g}. Ingest them "
                "apart and mix them, or set `fps` to take all at one rate."
            )
        return next(iter(files)) if len(files) == 1 else None

    def _outside_shape_meta(self, keys: list[str]) -> list[str]:
        """It names the keys to give, so the second copy of every camera need not be stored."""
        if not self.config.shape_meta or self.config.keys:
            return []
        named = self.config.obs_keys.values()
        return [key for key in keys if key.startswith(NEXT_OBSERVATION) and key not in named]

    def _check_conventions(
        self, listing: EpisodeListing, contents: dict[str, "Hdf5Contents"]
    ) -> None:
        files = {file.image_convention: uri for uri, file in contents.items()}
        if "opengl" in files and "opencv" in files:
            raise InputError(
                f"The images of {files['opengl']} are upside down, and those of {files['opencv']} "
                "are upright. Ingest them apart, and turn one source's in a mix's `transform`."
            )
        if "opengl" in files:
            listing.findings.warn(
                "the images are stored upside down, as the simulator gives them to a policy, and "
                "stay so; turn them in a `transform` if the policy is to see them upright"
            )

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        for listed in episodes:
            path, task = listed.details
            try:
                yield self._call("read_demo", listed.uri, path, self.config, self._unwanted, task)
            except BadSample as error:
                yield error


def _has_a_file_for_each(contents: dict[str, "Hdf5Contents"]) -> bool:
    return {path for file in contents.values() for path in file.demos.values()} == {WHOLE_FILE}


def _numbers_in_names(uris: list[str]) -> dict[str, int]:
    """Empty unless each file's name ends in a number of its own, as `episode_7.hdf5` does."""
    matches = {uri: _FILE_NUMBER.search(storage.name(uri)) for uri in uris}
    numbers = {uri: int(match[1]) for uri, match in matches.items() if match}
    return numbers if len(set(numbers.values())) == len(uris) else {}


def _environment_beside(uri: str, listing: EpisodeListing) -> str:
    """ManiSkill names the task in a JSON file of the same name."""
    name = posixpath.splitext(storage.name(uri))[0]
    beside = storage.join(storage.parent(uri), f"{name}.json")
    if storage.stat(beside):
        content = checks.read_json(beside, listing.sources)
        with contextlib.suppress(KeyError, TypeError):
            return str(content["env_info"]["env_id"])
    return ""
