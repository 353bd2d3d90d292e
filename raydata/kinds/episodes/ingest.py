"""Lists, reads and checks episodes, finds their frames, splits them, and fits the statistics."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.io import storage
from raydata.core.io.storage import File
from raydata.core.order.hashing import digest, hash_text
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, cached
from raydata.kinds.episodes import statistics
from raydata.kinds.episodes.catalog import CATALOG, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.layout import SampleLayout, is_float, require_keys
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.readers.base import EpisodeListing, ListedEpisode, VideoSpan
from raydata.kinds.episodes.reading import EpisodeReceipt, read_all, stored_columns
from raydata.media import cache
from raydata.media.recordings import Recording
from raydata.media.sources import Decoding, Indexed, RecordingSummary, index_all
from raydata.records.budget import InputOutcome, check_ingest
from raydata.records.value_checks import listed, warn_of_idle_options

_STATISTICS_VERSION = 1


class CameraFrames(NamedTuple):
    recording: Recording
    indexed: Indexed
    summary: RecordingSummary
    first: int = 0
    #: The shard that it is, if it is no video of the dataset's.
    packed: Shard | None = None


class Cameras:
    """Finds the frames of each camera of an episode."""

    def __init__(
        self, episodes: Iterable[ListedEpisode], decoding: Decoding, run: Ingestion
    ) -> None:
        uris = (span.uri for episode in episodes for span in episode.videos.values())
        self.files = {uri: file for uri, file in storage.stat_all(uris).items() if file}
        run.will_read(list(self.files.values()))
        self._indexed = index_all([Recording(file) for file in self.files.values()], decoding, run)
        self._shards = run.shards
        self._times = functools.lru_cache(16)(self._read_times)
        #: The videos that have more frames than their episode has steps.
        self.too_long: list[str] = []

    def of(self, episode: ListedEpisode, read: EpisodeReceipt) -> dict[str, CameraFrames]:
        cameras = {key: self._in_video(span, read["steps"]) for key, span in episode.videos.items()}
        for key, packed in read["packed"].items():
            file = File(self._shards.uri(packed["file"]["shard"]), packed["file"]["bytes"], 0)
            indexed = Indexed(None, packed["index"], packed["row"], None, packed["summary"])
            cameras[key] = CameraFrames(
                Recording(file), indexed, packed["summary"], packed=packed["file"]
            )
        return cameras

    def _in_video(self, span: VideoSpan, steps: int) -> CameraFrames:
        if span.uri not in self.files:
            raise BadSample(f"missing: there is no video {span.uri}")
        recording = Recording(self.files[span.uri])
        indexed = self._indexed[recording]
        if indexed.summary is None:
            raise BadSample(f"{indexed.reason} ({span.uri})")
        first = span.first
        stop = indexed.summary["frames"]
        # If the lengths add up to the file, they place every episode. Only otherwise do times.
        if span.total not in (None, stop):
            first = self._frame_at(recording, span.start_seconds)
            if span.next_seconds is not None:
                stop = self._frame_at(recording, span.next_seconds)
        elif span.total is not None:
            stop = first + steps
        if stop - first < steps:
            raise BadSample(
                f"too short: it has {steps} steps, and {stop - first} frames in {span.uri}"
            )
        if stop - first > steps:
            self.too_long.append(span.uri)
        return CameraFrames(recording, indexed, indexed.summary, first)

    def _frame_at(self, recording: Recording, seconds: float) -> int:
        """The nearest one, or the count of frames for a time past them all."""
        times = self._times(recording)
        half = float(np.median(np.diff(times))) / 2 if len(times) > 1 else 0
        return int(np.searchsorted(times, seconds - half))

    def _read_times(self, recording: Recording) -> np.ndarray:
        return self._indexed[recording].read(self._shards).frame_times


class _UsableEpisode(NamedTuple):
    listed: ListedEpisode
    read: EpisodeReceipt
    cameras: dict[str, CameraFrames]


def chosen_episodes(listing: EpisodeListing, config: EpisodesConfig) -> list[ListedEpisode]:
    numbers = {episode.number for episode in listing.episodes}
    if not numbers:
        raise ConfigError(f"{config.path} lists no episode. Check the path.")
    if len(numbers) < len(listing.episodes):
        twice = Counter(episode.number for episode in listing.episodes).most_common(1)[0][0]
        raise InputError(
            f"{config.path} lists episode {twice} twice. Remove one from its metadata."
        )
    if unknown := sorted(set(config.episodes or ()) - numbers):
        raise ConfigError(
            f"`episodes` has {unknown[0]}, and the dataset's run from {min(numbers)} to "
            f"{max(numbers)}. Remove it."
        )
    wanted = set(config.episodes or numbers)
    return [episode for episode in listing.episodes if episode.number in wanted]


def given_splits(config: EpisodesConfig) -> set[str]:
    listing = require_reader(config).listing()
    episodes = chosen_episodes(listing, config)
    return {episode.split or "train" for episode in episodes if episode.uri in listing.files}


def build(config: EpisodesConfig, run: Ingestion) -> Built[EpisodeContent]:
    with run.progress.stage("list"):
        reader = require_reader(config)
        listing = reader.listing()
    require_keys(config.keys or (), listing.keys, "keys")
    require_keys(config.drop_keys, listing.keys, "drop_keys")
    episodes = _with_splits(chosen_episodes(listing, config), config, run)
    present = [episode for episode in episodes if episode.uri in listing.files]
    run.include(listing.findings)
    run.will_read(listing.sources)
    reads = read_all(reader, listing, present, run)
    cameras = Cameras(present, config.decoding, run)
    usable = _usable(episodes, reads, cameras, run)
    kept = {episode.listed.number for episode in usable}
    outcomes = [InputOutcome(episode.split, episode.number in kept) for episode in episodes]
    check_ingest(run, outcomes, config.max_bad_fraction)

    features = _features(usable)
    fps = listing.fps or config.fps
    layout = SampleLayout(config, features, fps)
    by_split = _by_split(usable)
    fitted = _fit(by_split.get("train", []), features, layout, run)
    shapes = layout.cache_shapes() if config.cache != "none" else {}
    pieces, cache_report = _cache(usable, shapes, config, run)
    _show_guesses(features, layout, config, run)
    _warn_of_frames(usable, cameras, run)
    config.splits.warn_of_empty(by_split, "episodes", run.warn)
    _warn_of_options(listing, usable, config, run)

    content = EpisodeContent(
        catalogs={
            split: run.shards.put_table(_catalog(members, layout.cameras, pieces))
            for split, members in by_split.items()
        },
        episodes={split: len(members) for split, members in by_split.items()},
        features=features,
        names=listing.names,
        fps=fps,
        statistics=fitted,
        cache=shapes,
        unreadable=_unreadable(episodes, usable),
    )
    steps = {
        split: sum(episode.read["steps"] for episode in members)
        for split, members in by_split.items()
    }
    counts: dict[str, int | float] = {"episodes": len(usable)}
    if cache_report:
        counts["cache_bytes"] = cache_report["bytes"]
    tasks = Counter(task for episode in usable for task in episode.read["tasks"])
    return Built(
        content=content,
        content_id=digest(list(map(_identity, usable)), features, fps),
        splits=steps,
        rows=sum(steps.values()),
        sources=[*listing.sources, *cameras.files.values()],
        counts=counts,
        details={
            "features": features,
            "tasks_by_episodes": dict(tasks.most_common(30)),
            "cache": cache_report,
        },
    )


def _by_split(usable: list[_UsableEpisode]) -> dict[str, list[_UsableEpisode]]:
    """Only the splits that have episodes."""
    by_split: dict[str, list[_UsableEpisode]] = {split: [] for split in SPLITS}
    for episode in usable:
        by_split[episode.listed.split].append(episode)
    return {split: members for split, members in by_split.items() if members}


def _identity(episode: _UsableEpisode) -> tuple[object, ...]:
    """All that the episode's samples depend on."""
    entry = episode.listed
    cameras = [(frames.summary["checksum"], frames.first) for frames in episode.cameras.values()]
    return entry.number, entry.name, entry.split, episode.read["checksum"], cameras


def _unreadable(
    episodes: list[ListedEpisode], usable: list[_UsableEpisode]
) -> dict[str, list[str]]:
    kept = {episode.listed.number for episode in usable}
    names: dict[str, list[str]] = {}
    for episode in episodes:
        if episode.number not in kept:
            names.setdefault(episode.split, []).append(episode.name)
    return names


def _with_splits(
    episodes: list[ListedEpisode], config: EpisodesConfig, findings: Findings
) -> list[ListedEpisode]:
    """The ratios divide what the dataset calls train."""
    strays = [episode.name for episode in episodes if not episode.split]
    if strays and not config.episodes:
        findings.warn(
            f"{len(strays):,} episodes are not in the dataset's train, val or test, and were read "
            f"as training data, such as {strays[0]}; list those to take in `episodes`"
        )
    hashes = np.array([hash_text(episode.name) for episode in episodes], np.uint64)
    codes = config.splits.by_hash(hashes)
    return [
        episode._replace(split=SPLITS[code]) if episode.split in ("train", "") else episode
        for episode, code in zip(episodes, codes, strict=True)
    ]


def _usable(
    episodes: list[ListedEpisode],
    reads: dict[int, EpisodeReceipt],
    cameras: Cameras,
    findings: Findings,
) -> list[_UsableEpisode]:
    """The episodes that are whole and have the commonest features. The others are rejected."""
    whole = []
    problems = {}
    for episode in episodes:
        read = reads.get(episode.number) or EpisodeReceipt(
            problem=f"missing: there is no file {episode.uri}; if only some episodes were "
            "downloaded, list them in `episodes`"
        )
        try:
            if "problem" in read:
                raise BadSample(read["problem"])
            whole.append(_UsableEpisode(episode, read, cameras.of(episode, read)))
        except BadSample as error:
            problems[episode.number] = str(error)
    problems |= _disagreements(whole)
    for episode in episodes:
        if episode.number in problems:
            findings.reject(episode.name, problems[episode.number])
    return [episode for episode in whole if episode.listed.number not in problems]


def _disagreements(episodes: list[_UsableEpisode]) -> dict[int, str]:
    """By their numbers, how episodes differ from the commonest features."""
    forms = list(map(_form, episodes))
    commonest = Counter(map(json.dumps, forms)).most_common(1)
    usual = json.loads(commonest[0][0]) if commonest else {}
    problems = {}
    for episode, form in zip(episodes, forms, strict=True):
        key = next((key for key in usual | form if usual.get(key) != form.get(key)), None)
        if key is not None:
            problems[episode.listed.number] = (
                f"disagrees: its {key!r} is {form.get(key, 'absent')}, and that of most episodes "
                f"is {usual.get(key, 'absent')}; list it in `drop_keys` to keep the episode"
            )
    return problems


def _form(episode: _UsableEpisode) -> dict[str, str]:
    columns = {
        key: f"{feature['dtype']} {feature['shape']}"
        for key, feature in episode.read["features"].items()
    }
    return dict(sorted((columns | dict.fromkeys(episode.cameras, "a camera")).items()))


def _features(usable: list[_UsableEpisode]) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for key in usable[0].cameras:
        sizes = Counter(tuple(episode.cameras[key].summary["shown_size"]) for episode in usable)
        features[key] = {
            "form": "camera",
            "dtype": "uint8",
            "shape": [*sizes.most_common(1)[0][0], 3],
        }
    return features | usable[0].read["features"]


def _fit(
    train: list[_UsableEpisode], features: dict[str, Feature], layout: SampleLayout, run: Ingestion
) -> dict[str, Statistics]:
    if not train:
        if layout.scalings:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        return {}
    shapes = {key: feature["shape"] for key, feature in features.items() if is_float(feature)}
    places = [
        (episode.read["arrays"], episode.read["start"], episode.read["steps"]) for episode in train
    ]

    columns_in = cached(lambda shard: stored_columns(run.shards, shard, features), 1)

    def episodes() -> Iterator[dict[str, np.ndarray]]:
        for shard, start, steps in places:
            stored = columns_in(shard)
            yield {key: stored[key][start : start + steps] for key in shapes}

    def compute() -> dict[str, Statistics]:
        total_steps = sum(steps for _, _, steps in places)
        by_key, flawed = statistics.fit(episodes(), shapes, total_steps)
        if flawed:
            run.warn(f"{listed(flawed)} has NaN or infinite values, which stay so in batches")
        return by_key

    with run.progress.stage("statistics"):
        fitted: dict[str, Statistics] = run.remember(
            "statistics", [places, shapes], compute, version=_STATISTICS_VERSION
        )
    return fitted


def _cache(
    usable: list[_UsableEpisode],
    shapes: dict[str, list[Any]],
    config: EpisodesConfig,
    run: Ingestion,
) -> tuple[dict[tuple[str, Recording], list[cache.Piece]], dict[str, Any] | None]:
    wanted: dict[tuple[str, Recording], cache.Wanted] = {}
    for episode in usable:
        for key, shape in shapes.items():
            frames = episode.cameras[key]
            new = cache.Wanted(frames.recording, frames.indexed, shape, [])
            recording = wanted.setdefault((key, frames.recording), new)
            recording.ranges.append((frames.first, frames.first + episode.read["steps"]))
    if not wanted:
        return {}, None
    pieces, report = cache.build(list(wanted.values()), config, run)
    return dict(zip(wanted, pieces, strict=True)), report


def _catalog(
    episodes: list[_UsableEpisode],
    cameras: list[str],
    pieces: dict[tuple[str, Recording], list[cache.Piece]],
) -> pa.Table:
    def camera(key: str, frames: CameraFrames, steps: int) -> dict[str, Any]:
        return {
            "uri": None if frames.packed else frames.recording.file.uri,
            "packed": frames.packed,
            "index": frames.indexed.shard,
            "row": frames.indexed.row,
            "first": frames.first,
            "shown_size": frames.summary["shown_size"],
            "cache": cache.as_cell(pieces.get((key, frames.recording), []), frames.first, steps),
        }

    rows = [
        {
            "number": episode.listed.number,
            "name": episode.listed.name,
            **{name: value for name, value in episode.read.items() if name in CATALOG.names},
            "cameras": [
                camera(key, episode.cameras[key], episode.read["steps"]) for key in cameras
            ],
        }
        for episode in episodes
    ]
    return pa.Table.from_pylist(rows, CATALOG)


def _show_guesses(
    features: dict[str, Feature], layout: SampleLayout, config: EpisodesConfig, findings: Findings
) -> None:
    shown = [f"{key} {feature['dtype']} {feature['shape']}" for key, feature in features.items()]
    findings.show_guess(f"keys: {listed(shown, 30)}")
    if config.shape_meta:
        findings.show_guess(
            ", ".join(f"obs {name} from {field.key}" for name, field in layout.fields.items())
        )
    if layout.scalings:
        findings.show_guess(f"normalised: {listed(list(layout.scalings))}")


def _warn_of_frames(usable: list[_UsableEpisode], cameras: Cameras, findings: Findings) -> None:
    if cameras.too_long:
        findings.warn(
            f"{len(cameras.too_long):,} videos have more frames than their episode has steps, and "
            f"the first were taken, such as {cameras.too_long[0]}"
        )
    for key in usable[0].cameras:
        if len({tuple(episode.cameras[key].summary["shown_size"]) for episode in usable}) > 1:
            findings.warn(
                f"{key!r} differs in size between episodes; all are scaled and cropped to one"
            )


def _warn_of_options(
    listing: EpisodeListing,
    usable: list[_UsableEpisode],
    config: EpisodesConfig,
    findings: Findings,
) -> None:
    if config.augment and config.augment.flip:
        findings.warn("`flip` mirrors the frames, and not the actions or the states")
    idle = {}
    if listing.fps and listing.fps != config.fps:
        idle["fps"] = f"the dataset has its own rate, {listing.fps:g}"
    if not usable[0].cameras:
        idle["cache"] = "there is no camera"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(findings.warn, config, idle)
