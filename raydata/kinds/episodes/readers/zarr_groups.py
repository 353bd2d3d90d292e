"""Diffusion Policy's replay buffer: arrays under `data`, cut at `meta/episode_ends`."""

import contextlib
import math
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)
from raydata.media.recordings import as_one_file

if TYPE_CHECKING:
    from raydata.kinds.episodes.readers.zarr_store import ListedFiles

_ENDS = "meta/episode_ends"
_ARRAY_METADATA = (".zarray", "zarr.json")
_CHUNK = re.compile(r"(c[./])?\d+([./]\d+)*")
#: Each chunk takes time, even one without a file. So many may be declared, and for each file.
_FREE_CHUNKS = 10_000
_CHUNKS_PER_FILE = 100


class ZarrReader(EpisodeReader):
    name = "zarr"

    def listing(self) -> EpisodeListing:
        archive = storage.stat(self.root)
        sources = [archive] if archive else storage.list_files(self.root)
        self._sizes = {storage.relative(file.uri, self.root): file.size for file in sources}
        self._is_zip = archive is not None
        try:
            with self._opened() as (store, group):
                arrays = _arrays_in(store, group)
                wanted = {key: array for key, array in arrays.items() if self.config.wants(key)}
                ends_array = group[_ENDS]
                stored_bytes = sum(file.size for file in sources)
                _check_sizes([ends_array, *wanted.values()], len(store.sizes), stored_bytes)
                store.check_chunks_of(ends_array)
                ends = _episode_ends(ends_array, stored_bytes)
                lacking = [key for key, array in wanted.items() if _lacks_chunks(store, array)]
        except BadSample as error:
            raise InputError(f"{self.root} is {error}. Restore it as it was written.") from error
        episodes = [
            ListedEpisode(
                number=number, name=f"episode {number}", split="train", uri=self.root, details=span
            )
            for number, span in enumerate(zip([0, *ends], ends, strict=False))
        ]
        files = {self.root: as_one_file(self.root, sources)}
        listing = EpisodeListing(episodes=episodes, files=files, sources=sources, keys=list(arrays))
        listing.findings.show_guess(f"{self.root}: zarr with `{_ENDS}`")
        for key in lacking:
            listing.findings.warn(
                f"some chunks of {key!r} have no file, and read as its fill value. zarr saves "
                "chunks of only that value so; if these had others, copy the dataset again"
            )
        return listing

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple["ListedFiles", Any]]:
        """zarr 3 refuses an array that is pickled, so none can run code."""
        import zarr

        from raydata.kinds.episodes.readers.zarr_store import ListedFiles

        with contextlib.ExitStack() as stack:
            reader = stack.enter_context(checks.open_listed(self.root)) if self._is_zip else None
            stack.enter_context(checks.as_damage("its metadata"))
            if reader is None:
                store = ListedFiles(self.root, self._sizes, None)
            else:
                archive = zipfile.ZipFile(reader)
                sizes = {member.filename: member.file_size for member in archive.infolist()}
                checks.check_expansion("its files", sum(sizes.values()), reader.size)
                store = ListedFiles(self.root, sizes, archive)
            yield store, zarr.open_group(store, mode="r")

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        with self._opened() as (store, group):
            arrays = _arrays_in(store, group)
            wanted = {key: array for key, array in arrays.items() if self.config.wants(key)}
            for array in wanted.values():
                store.check_chunks_of(array)
            for listed in episodes:
                try:
                    yield _episode(wanted, *listed.details)
                except BadSample as error:
                    yield error


def _episode(arrays: dict[str, Any], start: int, stop: int) -> Episode:
    episode = Episode({TASK: [""] * checks.check_steps(stop - start)})
    for key, array in arrays.items():
        with checks.as_damage(repr(key)):
            episode.add(key, array[start:stop])
    return episode


def _arrays_in(store: "ListedFiles", group: Any) -> dict[str, Any]:
    """By their files, since zarr's own walk passes over an array whose metadata lacks a field."""
    files = (posixpath.split(name) for name in store.sizes if name.startswith("data/"))
    folders = {folder for folder, name in files if name in _ARRAY_METADATA}
    arrays = {}
    for folder in sorted(folders):
        with checks.as_damage(f"the metadata of {folder}"):
            member = group[folder]
        if getattr(member, "ndim", 0):
            arrays[folder.removeprefix("data/")] = member
    if not arrays:
        raise ValueError("it has no array under `data`")
    return arrays


def _count_chunks(array: Any) -> int:
    """How many files it has if all were written."""
    sizes = zip(array.shape, array.shards or array.chunks, strict=True)
    return math.prod(-(-size // chunk) for size, chunk in sizes)


def _lacks_chunks(store: "ListedFiles", array: Any) -> bool:
    folder = f"{array.path}/"
    names = (name.removeprefix(folder) for name in store.sizes if name.startswith(folder))
    return sum(1 for name in names if _CHUNK.fullmatch(name)) < _count_chunks(array)


def _check_sizes(arrays: list[Any], files: int, stored_bytes: int) -> None:
    def size(array: Any) -> int:
        return int(math.prod(array.shape) * array.dtype.itemsize)

    largest = max(arrays, key=size)
    what = f"{largest.path} of shape {list(largest.shape)} and the other arrays"
    checks.check_expansion(what, sum(map(size, arrays)), stored_bytes)
    finest = max(arrays, key=_count_chunks)
    if _count_chunks(finest) > _FREE_CHUNKS + _CHUNKS_PER_FILE * files:
        raise BadSample(
            f"damaged: {finest.path} declares {_count_chunks(finest):,} chunks, and there are "
            f"{files:,} files in all"
        )


def _episode_ends(array: Any, stored_bytes: int) -> list[int]:
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"`{_ENDS}` is {array.dtype} {list(array.shape)}, and no list of steps")
    highest = min(checks.MAX_EPISODES, stored_bytes)
    checks.whole_number(array.shape[0], f"len({_ENDS})", highest=highest)
    ends = array[:].astype(np.int64)
    falls = np.flatnonzero(ends < np.append(0, ends[:-1]))
    if len(falls):
        raise ValueError(f"in `{_ENDS}`, episode {falls[0]} ends before it starts")
    return ends.tolist()
