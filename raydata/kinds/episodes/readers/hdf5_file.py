"""Reads one HDF5 file. It runs in a sandbox, since damage may crash or hang the library."""

import contextlib
import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from raydata.core.cluster.isolation import allow
from raydata.core.errors import BadSample, InputError
from raydata.core.order.positions import SPLIT_NAMES
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import is_action, is_observation
from raydata.kinds.episodes.readers import arrays, checks
from raydata.kinds.episodes.readers.base import TASK, WHOLE_FILE, Episode
from raydata.records.key_patterns import is_named, matching_keys

#: What the library may take besides the arrays that it is asked for.
_WORKING_BYTES = 2 << 30
_SLOWEST_BYTES_PER_SECOND = 2_000_000
_SECONDS_FOR_A_GROUP = 0.1
_MAX_LINKS = 16
_EPISODE_GROUP = re.compile(r"(?:demo|traj|episode)_(\d{1,18})")
_FRAME_NAME = re.compile(r"\D*(\d{1,18})(?:\.jpe?g|\.png)?")
#: ALOHA's lengths of its padded JPEG files, which end by themselves.
_JPEG_LENGTHS = "compress_len"
#: What marks the last step of each episode in D4RL's files.
_END_FLAGS = ("terminals", "timeouts")


class Hdf5Contents(NamedTuple):
    #: The paths of the episodes' groups, by their numbers.
    demos: dict[int, str]
    #: The splits whose masks have each group, by its name.
    splits: dict[str, list[str]]
    #: Those of the first and the last episode, and of more if the config names others.
    keys: list[str]
    #: Why some cannot be read in any of those episodes. None if all of those are damaged.
    unreadable: dict[str, str] | None
    fps: float | None
    #: How LIBERO says whether its images are upright.
    image_convention: str | None


class _Member(NamedTuple):
    """What an episode has under one key."""

    #: One array, or one for each frame. None if it is dropped or cannot be opened.
    parts: Sequence[Any] = ()
    is_series: bool = False
    problem: str = ""

    @property
    def rows(self) -> int | None:
        """None where only its values tell, as for image files that lie end to end."""
        if self.is_series:
            return len(self.parts)
        if not self.parts or (self.parts[0].ndim == 1 and _is_image_file(self.parts[0])):
            return None
        return len(self.parts[0]) if self.parts[0].ndim else 1


def list_contents(uri: str, config: EpisodesConfig) -> Hdf5Contents:
    with _opened(uri, "its list of episodes") as file:
        data = _data_group(file)
        demos = _demos_in(data, config)
        if not demos:
            raise InputError(
                f"{uri} has no group `data/demo_0` or `traj_0`, and no `action` of its own. If it "
                "is one episode, set `action_key` to its actions; if not, leave it out of `path`."
            )
        if demos == {0: WHOLE_FILE}:
            _require_one_episode(file, uri, config)
        keys, unreadable = _survey(file, [demos[number] for number in sorted(demos)], config)
        convention = data.attrs.get("macros_image_convention")
        return Hdf5Contents(
            demos=demos,
            splits=_splits(_member(file, "mask")) if "mask" in list(file) else {},
            keys=keys,
            unreadable=unreadable,
            fps=_rate(_json(data, "env_args")),
            image_convention=None if convention is None else str(convention),
        )


def _data_group(file: Any) -> Any:
    data = _member(file, "data") if "data" in list(file) else file
    return data if isinstance(data, h5py.Group) else file


def _demos_in(data: Any, config: EpisodesConfig) -> dict[int, str]:
    """A group of another name is an episode too if it has actions. Those are numbered last."""

    def has_actions(group: Any) -> bool:
        action = (config.action_key or "").partition("/")[0]
        return isinstance(group, h5py.Group) and any(
            name == action or is_action(str(name)) for name in group
        )

    demos: dict[int, str] = {}
    others = []
    for name in data:
        match = _EPISODE_GROUP.fullmatch(checks.text(name, "a group's name"))
        if not match or demos.setdefault(int(match[1]), name) != name:
            others.append(name)
    if not demos and has_actions(data.file):
        return {0: WHOLE_FILE}
    episodes = (name for name in others if has_actions(_member(data, name)))
    demos |= enumerate(episodes, max(demos, default=-1) + 1)
    return {number: posixpath.join(data.name, name) for number, name in demos.items()}


def _require_one_episode(file: Any, uri: str, config: EpisodesConfig) -> None:
    """Offsets would reach from one episode into the next, and a split would see only one."""
    for key in _END_FLAGS:
        if key not in list(file) or is_named(key, config.drop_keys):
            continue
        member = _describe(_member(file, key)) if isinstance(file.get(key), h5py.Dataset) else None
        if not (member and member.parts and member.parts[0].dtype.kind in "biuf"):
            continue
        _prepare_to_read({key: member}, file)
        is_end = np.ravel(member.parts[0][()]) != 0
        restarts = np.count_nonzero(is_end[:-1] & ~is_end[1:])
        if restarts:
            raise InputError(
                f"{uri} holds at least {restarts + 1:,} episodes end to end, by its {key!r}. Save "
                f"each in a group such as `data/demo_0`, or list {key!r} in `drop_keys` to read "
                "them as one."
            )


def _survey(
    file: Any, paths: list[str], config: EpisodesConfig
) -> tuple[list[str], dict[str, str] | None]:
    """Some episodes' keys, and what is wrong with a key in all of them."""
    keys: dict[str, None] = {}
    unreadable = None
    patterns = (*(config.keys or ()), *config.drop_keys)
    for count, path in enumerate(dict.fromkeys([paths[0], paths[-1], *paths])):
        if count >= 2 and all(matching_keys([pattern], keys) for pattern in patterns):
            break
        allow(_SECONDS_FOR_A_GROUP, _WORKING_BYTES)
        with contextlib.suppress(BadSample), checks.as_damage(path):
            demo = _member(file, path)
            members = _members_of(demo, config)
            keys |= dict.fromkeys(members)
            problems = _problems(demo, members, _count_steps(demo, members))
            if unreadable is not None:
                problems = {key: why for key, why in unreadable.items() if key in problems}
            unreadable = problems
    return list(keys), unreadable


def _rate(settings: dict[str, Any]) -> float | None:
    """robosuite has it as such, and Isaac Lab as the physics steps between two actions."""
    simulation = settings.get("sim_args") or {}
    if simulation.get("dt") and simulation.get("decimation"):
        return checks.rate(round(1 / (simulation["dt"] * simulation["decimation"]), 6), "sim_args")
    return checks.rate((settings.get("env_kwargs") or {}).get("control_freq"), "control_freq")


def read_demo(
    uri: str, path: str, config: EpisodesConfig, unwanted: list[str], task: str
) -> Episode:
    """`unwanted` are keys to leave out besides those that `config` does. `task` is a fallback."""
    with _opened(uri, path.strip("/") or "its episode") as file:
        demo = _member(file, path)
        members = _members_of(demo, config)
        steps = _count_steps(demo, members)
        wanted = {key: members[key] for key in config.chosen(members) if key not in unwanted}
        for key, member in wanted.items():
            if member.problem:
                raise arrays.unsupported(key, member.problem)
        stored_bytes = _prepare_to_read(wanted, file)
        episode = Episode()
        for key, member in wanted.items():
            rows = steps if _has_final_row(demo, key, member, steps) else None
            episode.add(key, _values(member, rows))
            is_files = isinstance(episode.images.get(key), list)
            if is_files and file.attrs.get("compress"):
                episode.bgr_keys.append(key)  # ALOHA gives RGB to OpenCV, which takes it for BGR
            if not is_files and config.unwritten != "fill":
                _require_written(key, member)
            if episode.length_of(key) == 1 and steps > 1 and not is_action(key):
                episode.repeat(key, steps, stored_bytes)
        data = _data_group(file)
        task = (
            _json(demo, "ep_meta").get("lang")
            or _json(data, "problem_info").get("language_instruction")
            or _json(data, "env_args").get("env_name")
            or task
        )
        if TASK not in episode.columns:
            episode.columns[TASK] = [checks.text(task, "the instruction")] * steps
        return episode


def _count_steps(demo: Any, members: dict[str, _Member]) -> int:
    rows = {key: member.rows for key, member in members.items() if member.rows is not None}
    of_actions = [count for key, count in rows.items() if is_action(key)]
    several = {key: count for key, count in rows.items() if count != 1}
    unobserved = [count for key, count in several.items() if not is_observation(key)]
    counts = Counter(of_actions or unobserved or several.values() or rows.values() or [0])
    return checks.check_steps(int(demo.attrs.get("num_samples", counts.most_common(1)[0][0])))


def _has_final_row(demo: Any, key: str, member: _Member, steps: int) -> bool:
    """ManiSkill also keeps the observation after the last action, which begins no step."""
    return member.rows == steps + 1 and is_observation(key) and "num_samples" not in demo.attrs


def _problems(demo: Any, members: dict[str, _Member], steps: int) -> dict[str, str]:
    problems = {}
    for key, member in members.items():
        fits = member.rows in (None, 1, steps) or _has_final_row(demo, key, member, steps)
        if member.problem:
            problems[key] = member.problem
        elif steps and not fits and not is_action(key):
            problems[key] = f"has {member.rows:,} rows for the {steps:,} steps of {demo.name}"
    return problems


def _values(member: _Member, rows: int | None) -> np.ndarray:
    if member.is_series:
        files = np.empty(len(member.parts), object)
        for step, part in enumerate(member.parts):
            files[step] = part[()]
        return files[:rows]
    (array,) = member.parts
    if not array.ndim:
        return np.asarray(array[()])[None]
    values: np.ndarray = array[()]
    return values[:rows]


def _require_written(key: str, member: _Member) -> None:
    """The library gives the fill value for what a recorder made room for and never wrote."""
    for array in member.parts:
        if array.chunks:
            sizes = zip(array.shape, array.chunks, strict=True)
            chunks = math.prod(-(-size // chunk) for size, chunk in sizes)
            lacking = chunks - array.id.get_num_chunks()
            what = f"{lacking:,} of the {chunks:,} chunks of {key!r} were"
        else:
            lacking = array.size and not array.id.get_storage_size()
            what = f"{key!r} was"
        if lacking > 0:
            raise BadSample(
                f"incomplete: {what} never written; if its fill value is meant there, set "
                "`unwritten: fill`"
            )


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


def _splits(masks: Any) -> dict[str, list[str]]:
    members = {name: _describe(_member(masks, name)) for name in masks if name in SPLIT_NAMES}
    _prepare_to_read(members, masks.file)
    splits: dict[str, list[str]] = {}
    for name, member in members.items():
        array = member.parts[0] if member.parts else None
        if array is None or array.ndim != 1 or (array.dtype.kind not in "SO" and array.size):
            raise ValueError(f"`mask/{name}` is no list of names")
        for demo in array[()]:
            splits.setdefault(demo.decode(), []).append(SPLIT_NAMES[name])
    return splits


def _members_of(demo: Any, config: EpisodesConfig) -> dict[str, _Member]:
    """Links are followed, which the library's own walk does not do. What is dropped stays shut."""
    members = {}

    def walk(group: Any, prefix: str, above: list[Any]) -> None:
        for name in sorted(checks.text(name, "a key") for name in group):
            key = prefix + name
            if is_named(key, config.drop_keys):
                members[key] = _Member()
                continue
            try:
                member = _member(group, name)
            except InputError:
                members[key] = _Member(problem="is a link to another file")
                continue
            if isinstance(member, h5py.Dataset):
                if member.shape is not None and key != _JPEG_LENGTHS:
                    members[key] = _describe(member)
            elif isinstance(member, h5py.Group) and member not in above:
                if frames := _frames_in(member):
                    members[key] = _Member(frames, is_series=True)
                else:
                    walk(member, f"{key}/", [*above, member])

    walk(demo, "", [demo])
    return members


def _describe(array: Any) -> _Member:
    if array.external or array.is_virtual:
        return _Member(problem="lies in another file")
    if array.dtype.names or array.dtype.kind == "c":
        return _Member(problem=f"is of {array.dtype}")
    return _Member([array])


def _frames_in(group: Any) -> list[Any]:
    """The image files of a group that has one array for each frame, in their order."""
    matches = [_FRAME_NAME.fullmatch(str(name)) for name in group]
    names = {int(match[1]): match[0] for match in matches if match}
    if len(names) < max(len(matches), 2) or max(names) - min(names) >= len(names):
        return []

    def opened(number: int) -> Any:
        with contextlib.suppress(InputError):
            frame = _member(group, names[number])
            if isinstance(frame, h5py.Dataset) and frame.ndim <= 1 and _describe(frame).parts:
                return frame
        return None

    first = opened(min(names))
    if first is None or not _is_image_file(first):
        return []
    allow(len(names) * _SECONDS_FOR_A_GROUP / 10, _WORKING_BYTES)
    frames = [opened(number) for number in sorted(names)]
    return [] if any(frame is None for frame in frames) else frames


def _is_image_file(array: Any) -> bool:
    """Of an array of one dimension or none."""
    if array.ndim:
        return array.dtype == np.uint8 and arrays.is_image_file(array[:256])
    return array.dtype.kind in "SOV" and arrays.is_image_file(array[()])


def _prepare_to_read(members: dict[str, _Member], file: Any) -> int:
    """Refuses sizes that the file cannot hold, and makes time and room for the others.

    Returns the bytes that they take in the file.
    """
    parts = [(key, array) for key, member in members.items() for array in member.parts]
    if not parts:
        return 0
    for member in members.values():
        checks.check_steps(member.rows or 0)
    declared = sum(array.nbytes for _, array in parts)
    stored = min(sum(array.id.get_storage_size() for _, array in parts), file.id.get_filesize())
    key, largest = max(parts, key=lambda part: part[1].nbytes)
    what = f"{key!r} of shape {list(largest.shape)} and the other arrays"
    checks.check_expansion(what, declared, stored)
    if any(array.dtype.kind == "O" for _, array in parts):  # their rows lie elsewhere in the file
        declared += min(file.id.get_filesize(), _WORKING_BYTES)
    allow(declared / _SLOWEST_BYTES_PER_SECOND, _WORKING_BYTES + 3 * declared)
    return int(stored)


def _json(item: Any, attribute: str) -> dict[str, Any]:
    """Empty unless the attribute is a JSON object: other tools keep other things there."""
    if attribute not in item.attrs:
        return {}
    content = item.attrs[attribute]
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
