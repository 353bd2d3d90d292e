"""Diffusion Policy's replay buffer: arrays under `data`, cut at `meta/episode_ends`."""

import contextlib
import itertools
import math
import posixpath
import zipfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydata.core.errors import BadSample, ConfigError, InputError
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
#: Those of the package imagecodecs in which UMI and Diffusion Policy keep their cameras.
_IMAGE_CODECS = [f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")]
_PER_EPISODE = "meta/"
#: Each chunk takes time, even one without a file. So many may be declared, and for each file.
_FREE_CHUNKS = 10_000
_CHUNKS_PER_FILE = 100


class ZarrReader(EpisodeReader):
    name = "zarr"

    @property
    def schema(self) -> object:
        return self._folders

    def listing(self) -> EpisodeListing:
        archive = storage.stat(self.root)
        sources = [archive] if archive else storage.list_files(self.root)
        self._sizes = {storage.relative(file.uri, self.root): file.size for file in sources}
        self._is_zip = archive is not None
        listing = EpisodeListing(
            episodes=[], files={self.root: as_one_file(self.root, sources)}, sources=sources
        )
        self._stored_bytes = sum(file.size for file in sources)
        try:
            with self._opened() as (store, group):
                ends = self._choose_arrays(store, group, listing)
        except BadSample as error:
            raise InputError(f"{self.root} is {error}. Restore it as it was written.") from error
        listing.episodes = [
            ListedEpisode(
                number=number, name=f"episode {number}", split="train", uri=self.root, details=span
            )
            for number, span in enumerate(zip([0, *ends], ends, strict=False))
        ]
        listing.findings.show_guess(f"{self.root}: zarr with `{_ENDS}`")
        return listing

    def _choose_arrays(
        self, store: "ListedFiles", group: Any, listing: EpisodeListing
    ) -> list[int]:
        """Notes the folders of the wanted arrays, and returns the ends of the episodes."""
        folders = _array_folders(store)
        listing.keys = list(folders)
        arrays = {}
        for key in self.config.chosen(folders):
            try:
                array = _open_array(store, group, folders[key])
            except BadSample as error:
                listing.unreadable[key] = f"is {error}"
            else:
                if hasattr(array, "ndim"):
                    arrays[key] = array
        ends_array = group[_ENDS]
        _check_sizes([ends_array, *arrays.values()], len(store.sizes), self._stored_bytes)
        store.check_chunks_of(ends_array)
        ends = _episode_ends(ends_array, self._stored_bytes)
        for key in [key for key in arrays if key.startswith(_PER_EPISODE)]:
            if arrays[key].shape[:1] != (len(ends),):  # it describes the dataset, and no episode
                del arrays[key]
        _check_lengths(arrays, max(ends, default=0), listing)
        self._folders = {key: folders[key] for key in arrays if key not in listing.unreadable}
        for key in self._folders:
            array = arrays[key]
            may_be_sparse = self.config.unwritten is None and _omits_chunks(store, array)
            if may_be_sparse and array.ndim and _absent_chunk(store, array, 0, array.shape[0]):
                listing.findings.warn(
                    f"some chunks of {key!r} have no file, and read as its fill value, since "
                    "zarr 3 saves chunks of only that value so; if files may have been lost, set "
                    "`unwritten: reject`"
                )
        return ends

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
            arrays = {key: _open_array(store, group, path) for key, path in self._folders.items()}
            for array in arrays.values():
                store.check_chunks_of(array)
            for listed in episodes:
                try:
                    yield self._episode(store, arrays, listed)
                except BadSample as error:
                    yield error

    def _episode(
        self, store: "ListedFiles", arrays: dict[str, Any], listed: ListedEpisode
    ) -> Episode:
        start, stop = listed.details
        steps = checks.check_steps(stop - start)
        episode = Episode({TASK: [""] * steps})
        for key, array in arrays.items():
            is_constant = key.startswith(_PER_EPISODE)
            rows = (listed.number, listed.number + 1) if is_constant else (start, stop)
            with checks.as_damage(repr(key)):
                if array.ndim:
                    self._require_chunks(store, array, *rows)
                episode.add(key, array[slice(*rows)] if array.ndim else np.asarray(array[()])[None])
            if is_constant or not array.ndim:
                episode.repeat(key, steps, self._stored_bytes)
        return episode

    def _require_chunks(self, store: "ListedFiles", array: Any, start: int, stop: int) -> None:
        usual = "fill" if _omits_chunks(store, array) else "reject"
        if (self.config.unwritten or usual) == "fill":
            return
        if chunk := _absent_chunk(store, array, start, stop):
            raise BadSample(
                f"incomplete: the chunk {chunk} has no file; copy the dataset again, or if its "
                "fill value is meant there, set `unwritten: fill`"
            )


def _array_folders(store: "ListedFiles") -> dict[str, str]:
    """By their files, since zarr's own walk opens all, and passes over those that it cannot."""
    files = map(posixpath.split, store.sizes)
    folders = {folder for folder, name in files if name in _ARRAY_METADATA}
    folders -= {_ENDS, *map(posixpath.dirname, folders)}
    if not any(folder.startswith("data/") for folder in folders):
        raise ValueError("it has no array under `data`")
    return {
        folder.removeprefix("data/"): folder
        for folder in sorted(folders)
        if folder.startswith(("data/", _PER_EPISODE))
    }


def _open_array(store: "ListedFiles", group: Any, folder: str) -> Any:
    with checks.as_damage(f"the metadata of {folder}"):
        if b"imagecodecs_" in store.read(f"{folder}/.zarray"):
            _register_image_codecs(folder)
        return group[folder]


def _register_image_codecs(folder: str) -> None:
    try:
        from imagecodecs.numcodecs import register_codecs
    except ImportError as error:
        raise ConfigError(
            f"{folder} needs imagecodecs. Install raydata's `episodes` extra, or list "
            f"{folder.removeprefix('data/')!r} in `drop_keys`."
        ) from error
    register_codecs(_IMAGE_CODECS, verbose=False)


def _check_lengths(arrays: dict[str, Any], steps: int, listing: EpisodeListing) -> None:
    """An array that is too short costs the episodes that it does not reach."""
    lengths = {
        key: array.shape[0]
        for key, array in arrays.items()
        if array.ndim and not key.startswith(_PER_EPISODE)
    }
    longer = {key: length for key, length in lengths.items() if length > steps}
    if longer == lengths and len(set(lengths.values())) == 1:
        listing.findings.warn(
            f"the last {max(lengths.values()) - steps:,} rows lie after the last of `{_ENDS}`, so "
            "they are of no finished episode and were left out"
        )
        return
    for key, length in longer.items():
        listing.unreadable[key] = f"has {length:,} rows for the {steps:,} steps of all episodes"


def _count_chunks(array: Any) -> int:
    """How many files it has if all were written."""
    sizes = zip(array.shape, array.shards or array.chunks, strict=True)
    return math.prod(-(-size // chunk) for size, chunk in sizes)


def _omits_chunks(store: "ListedFiles", array: Any) -> bool:
    """Whether its writer leaves out chunks of only the fill value, as version 3 of zarr does.

    In format 2 that version always writes attributes and a separator. Version 2 stores all chunks,
    and writes those two only when it is given them.
    """
    if array.metadata.zarr_format == 3:
        return True
    has_attributes = f"{array.path}/.zattrs" in store.sizes
    return has_attributes and b"dimension_separator" in store.read(f"{array.path}/.zarray")


def _absent_chunk(store: "ListedFiles", array: Any, start: int, stop: int) -> str | None:
    """The name of a file that these rows need and the store lacks."""
    chunks = array.shards or array.chunks
    firsts = [start // chunks[0], *[0] * (array.ndim - 1)]
    sizes = [min(stop, array.shape[0]), *array.shape[1:]]
    spans = [
        range(first, -(-size // chunk))
        for first, size, chunk in zip(firsts, sizes, chunks, strict=True)
    ]
    keys = map(array.metadata.encode_chunk_key, itertools.product(*spans))
    names = (f"{array.path}/{key}" for key in keys)
    return next((name for name in names if name not in store.sizes), None)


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
