"""Diffusion Policy's replay buffer: arrays under `data`, cut at `meta/episode_ends`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.episodes.form import TASK, Episode, Listed, Listing, Reader
from raydata.episodes.readers.metadata import understanding
from raydata.media.folders import as_one_file


class ZarrReader(Reader):
    name = "zarr"

    def listing(self) -> Listing:
        archive = storage.stat(self.root)
        sources = [archive] if archive else storage.list_files(self.root)
        with understanding(self.root), self._opened() as group:
            ends = group["meta/episode_ends"][:].tolist()
            arrays = _arrays_in(group["data"])
            lacking = [
                key
                for key, array in arrays.items()
                if self.config.wants(key) and array.nchunks_initialized < array.nchunks
            ]
        episodes = [
            Listed(number, f"episode {number}", "train", self.root, span)
            for number, span in enumerate(zip([0, *ends], ends, strict=False))
        ]
        return Listing(
            episodes=episodes,
            files={self.root: as_one_file(self.root, sources)},
            sources=sources,
            keys=list(arrays),
            warnings=[
                f"some chunks of {key!r} have no file, and read as its fill value. zarr saves "
                "chunks of only that value so; if these had others, copy the dataset again"
                for key in lacking
            ],
            guesses=[f"{self.root}: zarr with `meta/episode_ends`"],
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """zarr 3 refuses an array that is pickled, so none can run code."""
        import zarr

        store: Any = self.root
        is_zip = storage.name(self.root).endswith(".zip")
        if is_zip and not storage.is_local(self.root):
            raise InputError(f"{self.root} is a zip on remote storage. Unpack it, or copy it here.")
        if is_zip:
            store = zarr.storage.ZipStore(self.root, mode="r")
        elif not storage.is_local(self.root):
            files: Any = _RemoteFiles(self.root)
            store = zarr.storage.MemoryStore(files, read_only=True)
        group = zarr.open_group(store, mode="r")
        with contextlib.closing(group.store):
            yield group

    def read(self, episodes: Sequence[Listed]) -> Iterator[Episode | BadSample]:
        with self._opened() as group:
            found = _arrays_in(group["data"]).items()
            arrays = {key: own for key, own in found if self.config.wants(key)}
            for listed in episodes:
                try:
                    yield _episode(arrays, *listed.details)
                except BadSample as error:
                    yield error
                except (RuntimeError, ValueError) as error:
                    yield BadSample(f"damaged: {error}")


class _RemoteFiles(Mapping[str, Any]):
    """A folder's files by their names, read with raydata's retries and credentials."""

    def __init__(self, root: str) -> None:
        self._uris = {storage.relative(f.uri, root): f.uri for f in storage.list_files(root)}

    def __getitem__(self, name: str) -> Any:
        from zarr.buffer.cpu import Buffer

        return Buffer.from_bytes(storage.read_bytes(self._uris[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._uris)

    def __len__(self) -> int:
        return len(self._uris)


def _episode(arrays: dict[str, Any], start: int, stop: int) -> Episode:
    episode = Episode({TASK: [""] * (stop - start)})
    for key, array in arrays.items():
        episode.add(key, array[start:stop])
    return episode


def _arrays_in(group: Any) -> dict[str, Any]:
    members = sorted(group.members(max_depth=None), key=lambda member: member[0])
    return {key: item for key, item in members if getattr(item, "ndim", 0)}
