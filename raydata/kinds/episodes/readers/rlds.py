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
from raydata.kinds.episodes.readers import arrays, checks
from raydata.kinds.episodes.readers.base import (
    TASK,
    Episode,
    EpisodeListing,
    EpisodeReader,
    ListedEpisode,
)
from raydata.records.key_patterns import matching_keys
from raydata.records.templates import PathTemplate

_STEPS = "steps/"
_TASKS = ("language_instruction", "natural_language_instruction", "instruction")
_IS_LAST = "steps/is_last"
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
#: The types and channels of images that are kept as numbers. Floats lie in a PNG's four channels.
_EXACT_IMAGES = {("uint8", 1), ("uint8", 2), ("uint8", 4), ("uint16", 1), ("float32", 1)}
_EMPTY_RECORD_BYTES = 16
#: A shard may declare so many even if its file is missing or cut short.
_ALWAYS_PLAUSIBLE_RECORDS = 100_000


class _StoredFeature(NamedTuple):
    #: Its name in the `Example`.
    stored: str
    #: `image`, `string` or a NumPy type.
    dtype: str
    shape: tuple[int, ...] = ()
    #: `image` for numbers in an image file.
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
        return self._features, self._task, self._is_last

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
        self._choose_features(leaves, listing)
        uri = storage.join(self.root, "dataset_info.json")
        info = checks.read_json(uri, listing.sources)
        with checks.understanding(uri):
            if info.get("fileFormat", "tfrecord") != "tfrecord":
                raise InputError(
                    f"{uri} is of {info['fileFormat']!r} files. Prepare the dataset with "
                    "`--file_format=tfrecord`."
                )
            shards = [shard for split in info["splits"] for shard in _shards(info["name"], split)]
            if len(info["splits"]) == 1:  # whatever it is called, nothing is held out from it
                shards = [shard._replace(split=shard.split or "train") for shard in shards]
            records = sum(shard.records for shard in shards)
            checks.whole_number(records, "sum(shardLengths)", highest=checks.MAX_EPISODES)
            self._add_shards(listing, [shard for shard in shards if shard.records])
        return listing

    def _choose_features(
        self, leaves: dict[str, _StoredFeature | None], listing: EpisodeListing
    ) -> None:
        features = {stored.removeprefix(_STEPS): feature for stored, feature in leaves.items()}
        listing.keys = list(features)
        self._features = {}
        for key in self.config.chosen(features):
            if feature := features[key]:
                self._features[key] = feature
            else:
                listing.unreadable[key] = "is no image, text or array of one shape"
        dropped = matching_keys(self.config.drop_keys, features)
        instructions = (
            feature
            for key, feature in features.items()
            if feature and feature.dtype == "string" and key.rpartition("/")[2] in _TASKS
            if key not in dropped
        )
        self._task = next(instructions, None)
        self._is_last = leaves.get(_IS_LAST) if self.config.last_step == "pad" else None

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

        needed = (*self._features.values(), self._task, self._is_last)
        stored = {feature.stored for feature in needed if feature}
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
        is_last = _values(record, self._is_last) if self._is_last else np.zeros(0, bool)
        steps = checks.check_steps(max([len(is_last), *(len(values[key]) for key in by_step)]))
        episode = Episode(final_steps=_count_final_steps(is_last.ravel()))
        for key, column in values.items():
            if self._features[key].dtype == "image":
                episode.images[key] = list(column)
            else:
                episode.add(key, column)
            if key not in by_step:
                episode.repeat(key, steps, record.nbytes)
        tasks = _values(record, self._task) if self._task else np.array([""], object)
        episode.add(TASK, tasks.repeat(steps) if len(tasks) == 1 else tasks)
        return episode


def _count_final_steps(is_last: np.ndarray) -> int:
    count = int(np.count_nonzero(is_last))
    if count and (count == len(is_last) or not is_last[-count:].all()):
        raise BadSample(
            f"disagrees: `is_last` marks step {np.flatnonzero(is_last)[0]} of {len(is_last)} as "
            "without an action; if its actions are true, set `last_step: keep`"
        )
    return count


def _shards(dataset: str, split: dict[str, Any]) -> Iterator[_RecordFile]:
    lengths = split["shardLengths"]
    split_name = checks.text(split["name"], "splits.name")
    template = PathTemplate(split.get("filepathTemplate") or _USUAL_TEMPLATE)
    total = f"{len(lengths):05}"
    for number, length in enumerate(lengths):
        index = str(number).zfill(len(total))
        fields = {
            "DATASET": checks.text(dataset, "name"),
            "SPLIT": split_name,
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": total,
            "SHARD_X_OF_Y": f"{index}-of-{total}",
        }
        name = template.fill([fields[column] for column in template.columns])
        yield _RecordFile(
            name=checks.file_name(name, "filepathTemplate"),
            split=SPLIT_NAMES.get(split_name, ""),
            records=checks.whole_number(int(length), "shardLengths"),
        )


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
        form = image["dtype"], int(image["shape"]["dimensions"][-1])
        if form == ("uint8", 3):
            yield path, _StoredFeature(path, "image")
        else:
            exact = _StoredFeature(path, image["dtype"], encoding="image")
            yield path, exact if form in _EXACT_IMAGES else None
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
    if feature.encoding == "image":
        pixels = arrays.decode_exactly(feature.stored, list(values))
        return pixels.view("<f4") if feature.dtype == "float32" else pixels.astype(feature.dtype)
    if feature.encoding != "none":
        parts = map(zlib.decompress, values) if feature.encoding == "zlib" else values
        values = np.frombuffer(b"".join(parts), feature.dtype)
    steps = len(values) // math.prod(feature.shape)
    return values.astype(feature.dtype).reshape(steps, *feature.shape)
