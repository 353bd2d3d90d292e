"""Reads one HDF5 file. It runs in a sandbox, since damage may crash or hang the library."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from raydata.core.cluster.isolation import allow
from raydata.core.errors import BadSample, InputError
from raydata.core.order.positions import SPLIT_NAMES
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import TASK, Episode

#: What the library may take besides the arrays that it is asked for.
_WORKING_BYTES = 2 << 30
_SLOWEST_BYTES_PER_SECOND = 2_000_000
_MAX_LINKS = 16


class Hdf5Contents(NamedTuple):
    #: The names of the episodes' groups, by their numbers.
    demos: dict[int, str]
    #: The other groups beside them.
    strays: list[str]
    #: By the groups' names.
    splits: dict[str, str]
    #: Those of the first episode.
    keys: list[str]
    fps: float | None
    upside_down: bool


def list_contents(uri: str) -> Hdf5Contents:
    with _opened(uri, "its list of episodes") as file:
        top_names = list(file)
        data: Any = _member(file, "data") if "data" in top_names else {}
        demos: dict[int, str] = {}
        strays = []
        for name in data:
            match = re.fullmatch(r"demo_(\d{1,18})", str(name))
            if match and demos.setdefault(int(match[1]), name) == name:
                continue
            if not isinstance(data.get(name), h5py.Dataset):
                strays.append(str(name))
        if not demos:
            raise InputError(f"{uri} has no group `data/demo_0`. Write it as robomimic does.")
        settings = _json(data, "env_args").get("env_kwargs") or {}
        return Hdf5Contents(
            demos=demos,
            strays=strays,
            splits=_splits(_member(file, "mask")) if "mask" in top_names else {},
            keys=list(_arrays_in(_member(data, demos[min(demos)]))),
            fps=checks.rate(settings.get("control_freq"), "control_freq"),
            upside_down=bool(data.attrs.get("macros_image_convention") == "opengl"),
        )


def read_demo(uri: str, name: str, config: EpisodesConfig, unwanted: tuple[str, ...]) -> Episode:
    """`unwanted` are the starts of keys to leave out, besides those that `config` leaves out."""
    with _opened(uri, f"data/{name}") as file:
        data = _member(file, "data")
        demo = _member(data, name)
        arrays = {
            key: array
            for key, array in _arrays_in(demo).items()
            if config.wants(key) and not key.startswith(unwanted)
        }
        lengths = [checks.check_steps(len(array)) for array in arrays.values()]
        steps = checks.check_steps(int(demo.attrs.get("num_samples", next(iter(lengths), 0))))
        task = (
            _json(demo, "ep_meta").get("lang")
            or _json(data, "problem_info").get("language_instruction")
            or _json(data, "env_args").get("env_name")
            or ""
        )
        _prepare_to_read(arrays, file)
        episode = Episode()
        for key, array in arrays.items():
            episode.add(key, array[()])
        episode.columns[TASK] = [checks.text(task, "the instruction")] * steps
        return episode


@contextlib.contextmanager
def _opened(uri: str, part: str) -> Iterator[Any]:
    """Local files too go through raydata's reader, which tells a failing disk from damage."""
    with checks.open_listed(uri) as reader, checks.as_damage(part):
        reader.read_at(0, 1)  # Arrow reserves its memory now, and not under the cap
        allow(seconds=0, memory_bytes=_WORKING_BYTES)
        with h5py.File(reader, "r") as file:
            yield file


def _member(group: Any, path: str, depth: int = 0) -> Any:
    """`group[path]`. The library would look for a link to another file in this same one."""
    member = group.file if path.startswith("/") else group
    for name in filter(None, posixpath.normpath(path).split("/")):
        link = member.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise InputError(
                f"{posixpath.join(member.name, name)} is a link to {link.filename!r}. Name that "
                "file in `path`, or copy the group in."
            )
        if isinstance(link, h5py.SoftLink) and depth < _MAX_LINKS:
            member = _member(member, link.path, depth + 1)
        else:
            member = member[name]
    return member


def _splits(masks: Any) -> dict[str, str]:
    arrays = {name: _member(masks, name) for name in masks if name in SPLIT_NAMES}
    _prepare_to_read(arrays, masks.file)
    splits: dict[str, str] = {}
    for name, array in arrays.items():
        if array.ndim != 1 or (array.dtype.kind not in "SO" and array.size):
            raise ValueError(f"`mask/{name}` is no list of names")
        splits |= {demo.decode(): SPLIT_NAMES[name] for demo in array[()]}
    return splits


def _arrays_in(group: Any) -> dict[str, Any]:
    arrays = {}

    def note(key: str, member: Any) -> None:
        if getattr(member, "ndim", 0):
            arrays[checks.text(key, "a key")] = member

    group.visititems(note)
    return arrays


def _prepare_to_read(arrays: dict[str, Any], file: Any) -> None:
    """Refuses sizes that the file cannot hold, and makes time and room for the others."""
    for key, array in arrays.items():
        if array.external or array.is_virtual:
            raise BadSample(f"unsupported: {key!r} lies in another file; copy it in")
    if not arrays:
        return
    declared = sum(array.nbytes for array in arrays.values())
    stored = sum(array.id.get_storage_size() for array in arrays.values())
    largest = max(arrays, key=lambda key: arrays[key].nbytes)
    what = f"{largest!r} of shape {list(arrays[largest].shape)} and the other arrays"
    checks.check_expansion(what, declared, min(stored, file.id.get_filesize()))
    allow(declared / _SLOWEST_BYTES_PER_SECOND, _WORKING_BYTES + 3 * declared)


def _json(item: Any, attribute: str) -> dict[str, Any]:
    """Empty unless the attribute is a JSON object: other tools keep other things there."""
    if attribute not in item.attrs:
        return {}
    content = item.attrs[attribute]
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
