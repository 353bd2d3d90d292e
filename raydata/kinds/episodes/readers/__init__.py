"""Which reader a path needs."""

import importlib.util
import re

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.core.io.inputs import expand
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers.base import EpisodeReader
from raydata.kinds.episodes.readers.hdf5 import Hdf5Reader
from raydata.kinds.episodes.readers.lerobot import LeRobotReader
from raydata.kinds.episodes.readers.rlds import RldsReader
from raydata.kinds.episodes.readers.zarr_groups import ZarrReader

_HDF5 = re.compile(r"(?i)\.(hdf5|h5)$")


def find_reader(config: EpisodesConfig) -> EpisodeReader | None:
    path = config.path
    if storage.name(path).endswith(".zarr.zip"):
        return _needing("zarr", ZarrReader(path, config))
    if storage.is_folder(path):
        if _has(path, "meta/info.json"):
            return LeRobotReader(path, config)
        if any(_has(path, f"meta/episode_ends/{name}") for name in (".zarray", "zarr.json")):
            return _needing("zarr", ZarrReader(path, config))
        versions = [name for name in storage.list_names(path) if re.fullmatch(r"[\d.]+", name)]
        folders = [path, *(storage.join(path, name) for name in versions)]
        datasets = [folder for folder in folders if _has(folder, "features.json")]
        if len(datasets) > 1:
            raise InputError(f"{path} has several versions. Name one, such as {datasets[-1]}.")
        if datasets:
            return RldsReader(datasets[0], config)
    root, files = expand(path)
    if wanted := [file for file in files if _HDF5.search(storage.name(file.uri))]:
        return _needing("h5py", Hdf5Reader(root, config, wanted))
    return None


def require_reader(config: EpisodesConfig) -> EpisodeReader:
    if reader := find_reader(config):
        return reader
    raise InputError(
        f"{config.path} holds no episodes. Name a LeRobot folder (with meta/info.json), an RLDS "
        "folder (with features.json), a zarr (with meta/episode_ends), or .hdf5 files."
    )


def _has(folder: str, name: str) -> bool:
    return storage.stat(storage.join(folder, name)) is not None


def _needing(package: str, reader: EpisodeReader) -> EpisodeReader:
    if importlib.util.find_spec(package) is None:
        raise ConfigError(f"{reader.root} needs {package}. Install raydata's `episodes` extra.")
    return reader
