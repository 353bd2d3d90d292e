"""robomimic's layout, which LIBERO has too: a group `data/demo_N` for each episode."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.splits import SPLIT_NAMES
from raydata.episodes.config import EpisodesConfig
from raydata.episodes.form import TASK, Episode, Listed, Listing, Reader

_REPEATED = "next_obs/"


class Hdf5Reader(Reader):
    name = "HDF5"

    def __init__(self, root: str, config: EpisodesConfig, files: list[File]) -> None:
        super().__init__(root, config)
        self._files = files

    def listing(self) -> Listing:
        files = {file.uri: file for file in self._files}
        found = Listing(episodes=[], files=files, sources=list(self._files))
        for uri in files:
            try:
                with _opened(uri) as file:
                    self._add_file(found, uri, file)
            except BadSample as error:
                raise InputError(f"{uri} is {error}. Copy it again, or leave it out.") from error
        found.guesses.append(f"{self.root}: HDF5 with `data/demo_N`")
        if any(key.startswith(_REPEATED) and not self._wants(key) for key in found.keys):
            found.guesses.append(f"`{_REPEATED}` is left out, as an offset of 1 on `obs/` gives it")
        return found

    def _add_file(self, found: Listing, uri: str, file: Any) -> None:
        data = file.get("data", {})
        demos = {int(m[1]): name for name in data if (m := re.fullmatch(r"demo_(\d+)", name))}
        if not demos:
            raise InputError(f"{uri} has no group `data/demo_0`. Write it as robomimic does.")
        splits = {
            demo.decode(): SPLIT_NAMES[name]
            for name, mask in file.get("mask", {}).items()
            if name in SPLIT_NAMES
            for demo in mask[()]
        }
        name, rest = storage.relative(uri, self.root), "" if "train" in splits.values() else "train"
        for own, demo in sorted(demos.items()):
            number = own if len(self._files) == 1 else len(found.episodes)
            found.episodes.append(
                Listed(number, f"{name}/{demo}", splits.get(demo, rest), uri, demo)
            )
        found.keys += [key for key in _arrays_in(data[demos[min(demos)]]) if key not in found.keys]
        found.fps = found.fps or _json(data, "env_args").get("env_kwargs", {}).get("control_freq")
        if data.attrs.get("macros_image_convention") == "opengl":
            found.warnings.append(
                "the images are stored upside down, as OpenGL gives them, and stay so; turn them "
                "in a `transform` if the policy is to see them upright"
            )

    def _wants(self, key: str) -> bool:
        return self.config.wants(key) and (bool(self.config.keys) or not key.startswith(_REPEATED))

    def read(self, episodes: Sequence[Listed]) -> Iterator[Episode | BadSample]:
        with _opened(episodes[0].uri) as file:
            for listed in episodes:
                try:
                    yield self._episode(file["data"], file["data"][listed.details])
                except BadSample as error:
                    yield error
                except (OSError, KeyError, UnicodeError) as error:
                    yield BadSample(f"damaged: {error}")

    def _episode(self, data: Any, demo: Any) -> Episode:
        episode, steps = Episode(), demo.attrs.get("num_samples")
        for key, array in _arrays_in(demo).items():
            if self._wants(key):
                if array.external or array.is_virtual:
                    raise BadSample(f"unsupported: {key!r} lies in another file; copy it in")
                episode.add(key, array[()])
                steps = len(array) if steps is None else steps
        task = _json(demo, "ep_meta").get("lang") or _json(data, "problem_info").get(
            "language_instruction"
        )
        episode.columns[TASK] = [task or _json(data, "env_args").get("env_name", "")] * int(
            steps or 0
        )
        return episode


@contextlib.contextmanager
def _opened(uri: str) -> Iterator[Any]:
    import h5py

    with storage.Reader(uri) as reader:
        try:
            file = h5py.File(uri if storage.is_local(uri) else reader, "r", locking=False)
        except OSError as error:
            raise BadSample(f"damaged: {error}") from error
        with file:
            yield file


def _arrays_in(group: Any) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    group.visititems(
        lambda key, item: arrays.update({key: item} if getattr(item, "ndim", 0) else {})
    )
    return arrays


def _json(item: Any, attribute: str) -> dict[str, Any]:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(item.attrs[attribute]))
    return {}
