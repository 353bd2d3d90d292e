"""RLDS as TensorFlow Datasets stores it: an `Example` for each episode, and its schema beside."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.order.positions import SPLIT_NAMES
from raydata.kinds.episodes.readers import checks
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)

_STEPS = "steps/"
_TASKS = ("language_instruction", "natural_language_instruction", "instruction")
_EMPTY_RECORD_BYTES = 16
#: A shard may declare so many even if its file is missing or cut short.
_ALWAYS_PLAUSIBLE_RECORDS = 100_000


class _StoredFeature(NamedTuple):
    #: Its name in the `Example`.
    stored: str
    #: `image`, `string` or a NumPy type.
    dtype: str
    shape: tuple[int, ...] = ()
    encoding: str = "none"


class _RecordFile(NamedTuple):
    name: str
    split: str
    records: int


class RldsReader(EpisodeReader):
    name = "RLDS"
    reads_whole_files = True

    @property
    def schema(self) -> object:
        return self._features, self._task

    def listing(self) -> EpisodeListing:
        listing = EpisodeListing(episodes=[], files={}, sources=[])
        listing.findings.show_guess(f"{self.root}: RLDS")
        uri = storage.join(self.root, "features.json")
        schema = checks.read_json(uri, listing.sources)
        with checks.understanding(uri):
            leaves = dict(_leaves(schema, ""))
        if not any(name.startswith(_STEPS) for name in leaves):
            raise InputError(
                f"{uri} has no `steps`, so it is not RLDS. Name a dataset of episodes."
            )
        self._features = {}
        self._task = None
        for stored, feature in leaves.items():
            key = stored.removeprefix(_STEPS)
            listing.keys.append(key)
            if feature and feature.dtype == "string" and key.rpartition("/")[2] in _TASKS:
                self._task = self._task or feature
            if feature and self.config.wants(key):
                self._features[key] = feature
            elif self.config.wants(key):
                listing.findings.warn(
                    f"{key!r} was left out, as it is no RGB image, text or array of one shape; "
                    "list it in `drop_keys`"
                )
        uri = storage.join(self.root, "dataset_info.json")
        info = checks.read_json(uri, listing.sources)
        with checks.understanding(uri):
            shards = [shard for split in info["splits"] for shard in _shards(info["name"], split)]
            records = sum(shard.records for shard in shards)
            checks.whole_number(records, "sum(shardLengths)", highest=checks.MAX_EPISODES)
            self._add_shards(listing, [shard for shard in shards if shard.records])
        return listing

    def _add_shards(self, listing: EpisodeListing, shards: list[_RecordFile]) -> None:
        uris = [storage.join(self.root, shard.name) for shard in shards]
        listing.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        listing.sources += listing.files.values()
        for shard, uri in zip(shards, uris, strict=True):
            size = listing.files[uri].size if uri in listing.files else 0
            highest = max(_ALWAYS_PLAUSIBLE_RECORDS, size // _EMPTY_RECORD_BYTES)
            for record in range(checks.whole_number(shard.records, "shardLengths", 0, highest)):
                episode = ListedEpisode(
                    number=len(listing.episodes),
                    name=f"{shard.name}, record {record}",
                    split=shard.split,
                    uri=uri,
                    details=record,
                )
                listing.episodes.append(episode)

    def read(self, episodes: Sequence[ListedEpisode]) -> Iterator[Episode | BadSample]:
        from raydata.formats.tfrecord import TFRecordReader

        stored = {feature.stored for feature in (*self._features.values(), self._task) if feature}
        tables = TFRecordReader(episodes[0].uri, None, wanted=stored.__contains__)
        records = enumerate(table.slice(row, 1) for table in tables for row in range(len(table)))
        for listed in episodes:
            try:
                record = next(record for number, record in records if number == listed.details)
            except StopIteration as error:
                raise BadSample("missing: its file has fewer records than listed") from error
            except InputError as error:
                raise BadSample(f"damaged: {error}") from error
            try:
                yield self._episode(record)
            except BadSample as error:
                yield error
            except (ValueError, TypeError, zlib.error) as error:
                yield BadSample(f"disagrees: it does not fit features.json ({error})")

    def _episode(self, record: pa.Table) -> Episode:
        values = {key: _values(record, feature) for key, feature in self._features.items()}
        by_step = [
            key for key, feature in self._features.items() if feature.stored.startswith(_STEPS)
        ]
        steps = max((len(values[key]) for key in by_step), default=0)
        checks.check_steps(steps)
        for key in [key for key in values if key not in by_step]:
            size = values[key].nbytes
            if self._features[key].dtype == "image":
                size = sum(map(len, values[key]))
            checks.check_expansion(f"{key!r} for each step", steps * size, record.nbytes)
        episode = Episode()
        for key, column in values.items():
            if self._features[key].dtype == "image":
                episode.images[key] = list(column) * (1 if key in by_step else steps)
            else:
                episode.add(key, column if key in by_step else column.repeat(steps, axis=0))
        tasks = _values(record, self._task) if self._task else np.array([""], object)
        episode.add(TASK, tasks.repeat(steps) if len(tasks) == 1 else tasks)
        return episode


def _shards(dataset: str, split: dict[str, Any]) -> Iterator[_RecordFile]:
    lengths = split["shardLengths"]
    split_name = checks.text(split["name"], "splits.name")
    prefix = f"{checks.text(dataset, 'name')}-{split_name}.tfrecord"
    for number, length in enumerate(lengths):
        name = checks.file_name(f"{prefix}-{number:05}-of-{len(lengths):05}", "name")
        records = checks.whole_number(int(length), "shardLengths")
        yield _RecordFile(name, SPLIT_NAMES.get(split_name, ""), records)


def _leaves(node: dict[str, Any], path: str) -> Iterator[tuple[str, _StoredFeature | None]]:
    """None for a feature that no array could hold."""
    if "featuresDict" in node:
        for name, inner in sorted(node["featuresDict"]["features"].items()):
            yield from _leaves(inner, f"{path}/{name}" if path else name)
    elif "sequence" in node and path == _STEPS[:-1]:
        yield from _leaves(node["sequence"]["feature"], path)
    elif "text" in node:
        yield path, _StoredFeature(path, "string")
    elif "classLabel" in node:
        yield path, _StoredFeature(path, "int64")
    elif "image" in node:
        image = node["image"]
        is_rgb = image["dtype"] == "uint8" and int(image["shape"]["dimensions"][-1]) == 3
        yield path, _StoredFeature(path, "image") if is_rgb else None
    elif "tensor" in node:
        tensor = node["tensor"]
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        checks.step_shape([max(size, 0) for size in shape], f"{path}.shape")
        is_text = tensor["dtype"] == "string" and not shape
        known = is_text or checks.is_number_type(tensor["dtype"])
        encoding = checks.text(tensor.get("encoding", "none"), f"{path}.encoding")
        feature = _StoredFeature(path, tensor["dtype"], shape, encoding)
        yield path, feature if known and min(shape, default=1) > 0 else None
    elif path:
        yield path, None
    else:
        raise KeyError("featuresDict")


def _values(record: pa.Table, feature: _StoredFeature) -> np.ndarray:
    if feature.stored not in record.column_names or not record[feature.stored][0].is_valid:
        raise BadSample(f"disagrees: it lacks {feature.stored!r}")
    values: np.ndarray = record[feature.stored][0].values.to_numpy(zero_copy_only=False)
    holds_bytes = feature.dtype in ("image", "string") or feature.encoding != "none"
    if len(values) and holds_bytes != isinstance(values[0], bytes):
        raise ValueError(f"{feature.stored!r} is stored as another type than {feature.dtype}")
    if feature.dtype in ("image", "string"):
        return values
    if feature.encoding != "none":
        parts = map(zlib.decompress, values) if feature.encoding == "zlib" else values
        values = np.frombuffer(b"".join(parts), feature.dtype)
    steps = len(values) // math.prod(feature.shape)
    return values.astype(feature.dtype).reshape(steps, *feature.shape)
