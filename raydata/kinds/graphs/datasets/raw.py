"""Finds a dataset's raw files, and downloads those that are missing."""

import functools
import http.client
import posixpath
import shutil
import tempfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Sequence
from typing import IO, Any

from raydata.core.errors import InputError, StorageError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.graphs.config import GraphConfig


class RawFiles:
    """`layout` is where PyG and OGB keep the files, under `root_dir/dataset/NAME`.

    `other_layout` is where OGB keeps them, if that differs.
    """

    def __init__(
        self,
        config: GraphConfig,
        run: Ingestion,
        layout: str,
        telltale: str,
        other_layout: str | None = None,
    ) -> None:
        self._run = run
        self._mirror = config.download_from
        root = config.root_dir or storage.absolute("data")
        name = str(config.dataset)
        steps = layout.split("/")
        # Also look where `root_dir` is PyG's own root, or any folder on the way to the files.
        tops = [storage.join(root, "dataset", name), storage.join(root, name), root]
        places = [storage.join(top, *steps[at:]) for top in tops for at in range(len(steps) + 1)]
        if other_layout:
            places += [storage.join(top, other_layout) for top in tops]
        found = (place for place in places if storage.stat(storage.join(place, telltale)))
        self.folder = next(found, places[0])

    def __getitem__(self, path: str) -> File:
        return storage.require(storage.join(self.folder, path))

    def fetch(self, url: str, paths: Sequence[str]) -> None:
        """Make sure of `paths`, which `url` holds: as members of a zip, or as the one file."""
        missing = [path for path in paths if not storage.stat(storage.join(self.folder, path))]
        if not missing:
            return
        if self._mirror:
            url = f"{self._mirror.rstrip('/')}/{posixpath.basename(url)}"
        with tempfile.TemporaryFile() as file:
            try:
                self._download(url, file)
                if url.endswith(".zip"):
                    self._extract(zipfile.ZipFile(file), missing)
                else:
                    self._put(missing[0], file)
            except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile) as error:
                blame = InputError if _is_absent_or_wrong(error) else StorageError
                raise blame(
                    f"{storage.join(self.folder, missing[0])} is missing, and {url} could not be "
                    f"fetched ({error}). Put the raw files there, or set `root_dir` or "
                    "`download_from`."
                ) from error

    def _download(self, url: str, file: IO[bytes]) -> None:
        with urllib.request.urlopen(url, timeout=60) as response:
            size = int(response.headers.get("Content-Length") or 0)
            with self._run.progress.stage("download", size or None, "bytes") as advance:
                while block := response.read(1 << 20):
                    advance(file.write(block))
        if file.tell() < size:
            raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")

    def _extract(self, archive: zipfile.ZipFile, paths: list[str]) -> None:
        """Only the files asked for, and to the paths asked for, whatever else the zip names."""
        for path in paths:
            names = [name for name in archive.namelist() if f"/{name}".endswith(f"/{path}")]
            if not names and (plain := posixpath.basename(path)) in archive.namelist():
                names = [plain]
            if not names:
                raise ValueError(f"it holds no {path}")
            with archive.open(min(names, key=len)) as member:
                self._put(path, member)

    def _put(self, path: str, file: IO[bytes]) -> None:
        storage.write_stream(storage.join(self.folder, path), functools.partial(_copy, file))


def _is_absent_or_wrong(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (404, 410)
    return isinstance(error, ValueError | zipfile.BadZipFile)


def _copy(file: IO[bytes], stream: Any) -> None:
    file.seek(0)
    shutil.copyfileobj(file, stream, 1 << 20)
