"""Copies the steps of episodes into shards, in actors. Videos stay where they are."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from raydata.core.cluster.isolation import Transient
from raydata.core.errors import BadSample
from raydata.core.order.hashing import checksum as checksum_of
from raydata.core.order.hashing import digest, hash_text
from raydata.core.store.ingestion import Ingestion, Task
from raydata.core.store.ranges import put_for_ranges
from raydata.core.store.shards import Shard, Shards, cached, encode_arrays
from raydata.kinds.episodes.catalog import Feature, StoredEpisode, array_names
from raydata.kinds.episodes.keys import follows_observation, is_action, is_position, is_recorded
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)
from raydata.media.index import INDEX_TYPE, pack
from raydata.media.sources import FrameSource, RecordingSummary, summarise
from raydata.records.value_checks import EXACT_IN_FLOAT32

_VERSION = 3
#: A task has the episodes of one such range of numbers, so that new ones disturb no other task.
_EPISODES_PER_TASK = 64
_SHARD_BYTES = 64 << 20


class PackedCamera(TypedDict):
    file: Shard
    index: Shard
    row: int
    summary: RecordingSummary


class EpisodeReceipt(TypedDict, total=False):
    """An episode's part of a receipt: a `problem`, or all of the rest."""

    problem: str
    #: Whether the problem may be the machine's, so that the next ingest tries again.
    retry: bool
    steps: int
    features: dict[str, Feature]
    arrays: Shard
    start: int
    texts: Shard
    packed: dict[str, PackedCamera]
    checksum: int
    tasks: list[str]
    #: As `Episode` has them.
    constants: list[str]
    bgr_keys: list[str]
    final_steps: int
    #: For each key with a NaN or an infinite value, the first such step.
    not_finite: dict[str, int]
    #: The keys of integers that float32 may not hold.
    large_integers: list[str]
    #: A hash of the numbers that a copy of the episode would share, and whether any float of
    #: those changes over time, so that no other episode has them by chance.
    recording: str
    moves: bool
    #: A hash of all values, and one of each column that may tell it from other episodes by itself.
    #: The receipts of releases have neither.
    values: str
    clues: list[int]


def read_all(
    reader: EpisodeReader, listing: EpisodeListing, episodes: list[ListedEpisode], run: Ingestion
) -> dict[int, EpisodeReceipt]:
    """By the episodes' numbers. Their files must exist."""
    first_in = {episode.uri: episode.number for episode in reversed(episodes)}

    def task_of(episode: ListedEpisode) -> int:
        number = first_in[episode.uri] if reader.reads_whole_files else episode.number
        return number // _EPISODES_PER_TASK

    groups = [list(group) for _, group in itertools.groupby(episodes, task_of)]
    config = reader.config
    options = list(config.stage_key("episodes").values())
    if config.rename and (config.keys or config.drop_keys):  # which are in its names
        options.append(config.rename)
    tasks = []
    for group in groups:
        inputs = [
            (listing.files[episode.uri], episode.number, episode.details) for episode in group
        ]
        key = [reader.name, reader.schema, *options, inputs]
        earlier: list[EpisodeReceipt] = run.result("episodes", key, version=_VERSION) or []
        redo = any(read.get("retry") for read in earlier)
        tasks.append(Task(key=key, input=group, weight=len(group), redo=redo))
    results = run.map("episodes", _Copier(reader), tasks, version=_VERSION, unit="episodes")
    pairs = zip(itertools.chain(*groups), itertools.chain(*results), strict=True)
    reads = {episode.number: read for episode, read in pairs}
    stored_steps = StoredSteps(run.shards)
    for read in reads.values():
        if "problem" not in read and "values" not in read:
            read.update(fingerprints(stored_steps.of(read)))
    return reads


def receipt_of(episode: StoredEpisode, features: dict[str, Feature]) -> EpisodeReceipt:
    """The part of its receipt that says where an episode's steps lie."""
    return EpisodeReceipt(
        features=features,
        arrays=episode.arrays,
        texts=episode.texts,
        start=episode.start,
        steps=episode.steps,
        final_steps=episode.final_steps,
    )


class StoredSteps:
    """Reads back the columns of episodes, best in their stored order."""

    def __init__(self, shards: Shards) -> None:
        self._arrays = cached(shards.arrays, 4)
        self._texts = cached(shards.json, 4)

    def of(self, read: EpisodeReceipt) -> Episode:
        episode = Episode(final_steps=read["final_steps"])
        arrays = self._arrays(read["arrays"])
        texts = self._texts(read["texts"])
        for key, name in array_names(read["features"]).items():
            values = arrays[name][read["start"] : read["start"] + read["steps"]]
            is_text = read["features"][key]["form"] == "text"
            episode.columns[key] = [texts[place] for place in values] if is_text else values
        return episode


class _Copier:
    def __init__(self, reader: EpisodeReader) -> None:
        self._reader = reader

    def __call__(self, shards: Shards, group: list[ListedEpisode]) -> list[EpisodeReceipt]:
        results: list[EpisodeReceipt] = []
        writer = _EpisodeWriter(shards)
        for _, in_file in itertools.groupby(group, lambda episode: episode.uri):
            for episode in self._episodes(list(in_file)):
                try:
                    if isinstance(episode, BadSample):
                        raise episode
                    results.append(writer.add(episode))
                except BadSample as error:
                    results.append(
                        EpisodeReceipt(problem=str(error), retry=isinstance(error, Transient))
                    )
        writer.flush()
        return results

    def _episodes(self, listed: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        yielded = 0
        try:
            for episode in self._reader.read(listed):
                yielded += 1
                yield episode
        except BadSample as error:
            yield from [error] * (len(listed) - yielded)


class _EpisodeWriter:
    """Joins episodes with the same features into shards. `flush` completes their results."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._waiting: list[tuple[EpisodeReceipt, dict[str, np.ndarray]]] = []
        self._indexes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._texts: dict[str, int] = {}
        self._bytes = 0

    def add(self, episode: Episode) -> EpisodeReceipt:
        steps = len(episode.columns[TASK])
        for key, values in (episode.columns | episode.images).items():
            if len(values) != steps:
                raise BadSample(
                    f"disagrees: {key!r} has {len(values)} steps, and it has {steps}; list it in "
                    "`drop_keys` to keep the episode"
                )
        if not steps:
            raise BadSample("empty: it has no steps")
        features = {key: _feature(values) for key, values in episode.columns.items()}
        if self._waiting and (
            features != self._waiting[0][0]["features"] or self._bytes > _SHARD_BYTES
        ):
            self.flush()
        packed = {key: self._pack(key, pictures) for key, pictures in episode.images.items()}
        arrays = {}
        checksum = 0
        for key, column in episode.columns.items():
            if isinstance(column, list):
                places = [self._texts.setdefault(text, len(self._texts)) for text in column]
                arrays[key] = np.array(places, np.int32)
                checksum = zlib.crc32(repr(column).encode(), checksum)
            else:
                arrays[key] = column
                checksum = zlib.crc32(column.tobytes(), checksum)
            self._bytes += arrays[key].nbytes
        tasks = sorted(set(map(str, episode.columns[TASK])))
        read = EpisodeReceipt(
            steps=steps, features=features, packed=packed, checksum=checksum, tasks=tasks
        )
        read.update(_review(episode))
        self._waiting.append((read, arrays))
        return read

    def _pack(self, key: str, pictures: np.ndarray | list[bytes]) -> Any:
        try:
            data, index = pack(pictures)
        except BadSample as error:
            raise BadSample(f"{error}, in {key!r}") from error
        file = self._shards.put_bytes(data, "frames")
        packed = {"file": file, "summary": summarise(FrameSource.whole("", index))}
        self._indexes.append((packed, vars(index)))
        return packed

    def flush(self) -> None:
        if self._indexes:
            rows = pa.array([index for _, index in self._indexes], INDEX_TYPE)
            shard = self._shards.put_table(pa.table({"index": rows}))
            for row, (packed, _) in enumerate(self._indexes):
                packed |= {"index": shard, "row": row}
        if self._waiting:
            parts = [arrays for _, arrays in self._waiting]
            joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            names = array_names(self._waiting[0][0]["features"])
            data = encode_arrays(**{name: joined[key] for key, name in names.items()})
            arrays = put_for_ranges(self._shards, data, "arrow")
            texts = self._shards.put_json(list(self._texts))
            start = 0
            for read, _ in self._waiting:
                read.update({"arrays": arrays, "texts": texts, "start": start})
                start += read["steps"]
        self._waiting = []
        self._indexes = []
        self._texts = {}
        self._bytes = 0


def _numbers(episode: Episode) -> dict[str, np.ndarray]:
    """The columns of numbers, without padding."""
    acted = episode.length_of(TASK) - episode.final_steps
    return {
        key: column[:acted] if follows_observation(key) else column
        for key, column in sorted(episode.columns.items())
        if isinstance(column, np.ndarray) and column.size
    }


def _review(episode: Episode) -> EpisodeReceipt:
    """What the ingest must know of an episode's numbers, without reading them again."""
    numbers = _numbers(episode)
    floats = {key: values for key, values in numbers.items() if values.dtype.kind == "f"}
    not_finite = {}
    for key, values in floats.items():
        is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        if not is_finite.all():
            not_finite[key] = int(is_finite.argmin())
    large_integers = [
        key
        for key, values in numbers.items()
        if key not in floats and max(int(values.max()), -int(values.min())) > EXACT_IN_FLOAT32
    ]
    return fingerprints(episode) | EpisodeReceipt(
        constants=episode.constants,
        bgr_keys=episode.bgr_keys,
        final_steps=episode.final_steps,
        not_finite=not_finite,
        large_integers=large_integers,
    )


def fingerprints(episode: Episode) -> EpisodeReceipt:
    """The hashes by which copies of an episode are found, and by which the store knows it again."""
    numbers = _numbers(episode)
    checksums = {key: checksum_of(values.tobytes()) for key, values in numbers.items()}
    recorded = list(filter(is_recorded, numbers))
    moving = [key for key in recorded if _is_moving(numbers[key])]
    # A single number for each step may be a clock, which episodes of one length share.
    telling = [key for key in moving if is_action(key) or numbers[key][0].size > 1]
    texts = {key: column for key, column in episode.columns.items() if isinstance(column, list)}
    values = {key: checksum for key, checksum in checksums.items() if not is_position(key)}
    return EpisodeReceipt(
        recording=digest(episode.length_of(TASK), [checksums[key] for key in recorded]),
        moves=bool(moving),
        values=digest(values, texts),
        clues=[hash_text(checksums[key]) for key in telling],
    )


def _is_moving(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return False
    return bool((np.fmax.reduce(values) > np.fmin.reduce(values)).any())


def _feature(values: np.ndarray | list[str]) -> Feature:
    if isinstance(values, list):
        return {"form": "text", "dtype": "str", "shape": []}
    return {"form": "numbers", "dtype": values.dtype.name, "shape": list(values.shape[1:])}


def stored_columns(
    shards: Shards, shard: Shard, features: dict[str, Feature]
) -> dict[str, np.ndarray]:
    arrays = shards.arrays(shard)
    return {key: arrays[name] for key, name in array_names(features).items()}
