"""RLDS as TensorFlow Datasets stores it: an `Example` for each episode, and its schema beside."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, InputError
from raydata.core.io import storage
from raydata.core.order.splits import SPLIT_NAMES
from raydata.episodes.form import TASK, Episode, Listed, Listing, Reader
from raydata.episodes.readers.metadata import read_json, understanding

_STEPS = "steps/"
_TASKS = ("language_instruction", "natural_language_instruction", "instruction")


class _Feature(NamedTuple):
    #: Its name in the `Example`.
    stored: str
    #: `image`, `string` or a NumPy type.
    dtype: str
    shape: tuple[int, ...] = ()
    encoding: str = "none"


class RldsReader(Reader):
    name = "RLDS"
    reads_whole_files = True

    @property
    def schema(self) -> Any:
        return self._features, self._task

    def listing(self) -> Listing:
        found = Listing(episodes=[], files={}, sources=[], guesses=[f"{self.root}: RLDS"])
        uri = storage.join(self.root, "features.json")
        schema = read_json(uri, found.sources)
        with understanding(uri):
            leaves = dict(_leaves(schema, ""))
        if not any(name.startswith(_STEPS) for name in leaves):
            raise InputError(
                f"{uri} has no `steps`, so it is not RLDS. Name a dataset of episodes."
            )
        self._features, self._task = {}, None
        for stored, feature in leaves.items():
            found.keys.append(key := stored.removeprefix(_STEPS))
            if feature and feature.dtype == "string" and key.rpartition("/")[2] in _TASKS:
                self._task = self._task or feature
            if feature and self.config.wants(key):
                self._features[key] = feature
            elif self.config.wants(key):
                found.warnings.append(
                    f"{key!r} was left out, as it is no RGB image, text or array of one shape; "
                    "list it in `drop_keys`"
                )
        uri = storage.join(self.root, "dataset_info.json")
        info = read_json(uri, found.sources)
        with understanding(uri):
            for split in info["splits"]:
                self._add_split(found, info["name"], split)
        uris = (episode.uri for episode in found.episodes)
        found.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        found.sources += found.files.values()
        return found

    def _add_split(self, found: Listing, dataset: str, split: dict[str, Any]) -> None:
        lengths, name = split["shardLengths"], split["name"]
        for shard, length in enumerate(lengths):
            file = f"{dataset}-{name}.tfrecord-{shard:05}-of-{len(lengths):05}"
            for record in range(int(length)):
                found.episodes.append(
                    Listed(
                        len(found.episodes),
                        f"{file}, record {record}",
                        SPLIT_NAMES.get(name, ""),
                        storage.join(self.root, file),
                        record,
                    )
                )

    def read(self, episodes: Sequence[Listed]) -> Iterator[Episode | BadSample]:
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
            except (ValueError, zlib.error) as error:
                yield BadSample(f"disagrees: it does not fit features.json ({error})")

    def _episode(self, record: pa.Table) -> Episode:
        values = {key: _values(record, feature) for key, feature in self._features.items()}
        by_step = [key for key, own in self._features.items() if own.stored.startswith(_STEPS)]
        steps = max((len(values[key]) for key in by_step), default=0)
        episode = Episode()
        for key, own in values.items():
            if self._features[key].dtype == "image":
                episode.images[key] = list(own) * (1 if key in by_step else steps)
            else:
                episode.add(key, own if key in by_step else own.repeat(steps, axis=0))
        tasks = _values(record, self._task) if self._task else np.array([""], object)
        episode.add(TASK, tasks.repeat(steps) if len(tasks) == 1 else tasks)
        return episode


def _leaves(node: dict[str, Any], path: str) -> Iterator[tuple[str, _Feature | None]]:
    """None for a feature that no array could hold."""
    if "featuresDict" in node:
        for name, inner in sorted(node["featuresDict"]["features"].items()):
            yield from _leaves(inner, f"{path}/{name}" if path else name)
    elif "sequence" in node and path == _STEPS[:-1]:
        yield from _leaves(node["sequence"]["feature"], path)
    elif "text" in node:
        yield path, _Feature(path, "string")
    elif "classLabel" in node:
        yield path, _Feature(path, "int64")
    elif "image" in node:
        image = node["image"]
        is_rgb = image["dtype"] == "uint8" and int(image["shape"]["dimensions"][-1]) == 3
        yield path, _Feature(path, "image") if is_rgb else None
    elif "tensor" in node:
        tensor = node["tensor"]
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        known = tensor["dtype"] in np.sctypeDict or (tensor["dtype"] == "string" and not shape)
        feature = _Feature(path, tensor["dtype"], shape, tensor.get("encoding", "none"))
        yield path, feature if known and min(shape, default=1) > 0 else None
    elif path:
        yield path, None
    else:
        raise KeyError("featuresDict")


def _values(record: pa.Table, feature: _Feature) -> np.ndarray:
    if feature.stored not in record.column_names or not record[feature.stored][0].is_valid:
        raise BadSample(f"disagrees: it lacks {feature.stored!r}")
    values: np.ndarray = record[feature.stored][0].values.to_numpy(zero_copy_only=False)
    if feature.dtype in ("image", "string"):
        return values
    if feature.encoding != "none":
        parts = map(zlib.decompress, values) if feature.encoding == "zlib" else values
        values = np.frombuffer(b"".join(parts), feature.dtype)
    steps = len(values) // math.prod(feature.shape)
    return values.astype(feature.dtype).reshape(steps, *feature.shape)
