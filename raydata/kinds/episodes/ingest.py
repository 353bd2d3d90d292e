"""Lists, reads and checks episodes, splits them, and fits the statistics."""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, InputError
from raydata.core.order.hashing import digest, hash_text, mix
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard
from raydata.kinds.episodes import statistics
from raydata.kinds.episodes.cameras import Cameras, Frames
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.content import CATALOG, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.form import Listed, Listing
from raydata.kinds.episodes.layout import Layout, is_float, require_keys
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.reading import Read, read_all, stored_columns
from raydata.media import cache
from raydata.media.recordings import Recording
from raydata.records.splits import split_by_hash
from raydata.records.value_checks import listed, warn_of_idle_options

_STATISTICS_VERSION = 1


class _Usable(NamedTuple):
    listed: Listed
    read: Read
    cameras: dict[str, Frames]


def chosen_episodes(listing: Listing, config: EpisodesConfig) -> list[Listed]:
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


def build(config: EpisodesConfig, run: Ingestion) -> Built[EpisodeContent]:
    with run.progress.stage("list"):
        reader = require_reader(config)
        listing = reader.listing()
    require_keys(config.keys or (), listing.keys, "keys")
    require_keys(config.drop_keys, listing.keys, "drop_keys")
    episodes = _with_splits(chosen_episodes(listing, config), config, run)
    present = [episode for episode in episodes if episode.uri in listing.files]
    for warning in listing.warnings:
        run.warn(warning)
    run.will_read(listing.sources)
    reads = read_all(reader, listing, present, run)
    cameras = Cameras(present, config.decoding, run)
    usable, features = _usable(episodes, reads, cameras, run)
    run.check_budget(len(episodes), config.max_bad_fraction)

    fps = listing.fps or config.fps
    layout = Layout(config, features, fps)
    by_split = {split: [one for one in usable if one.listed.split == split] for split in SPLITS}
    fitted = _fit(by_split["train"], features, layout, run)
    shapes = layout.cache_shapes() if config.cache != "none" else {}
    pieces, cached = _cache(usable, shapes, config, run)
    _show_guesses(listing, features, layout, config, run)
    _warn_of_frames(usable, cameras, run)
    _warn_of_options(listing, usable, config, run)
    by_split = {split: own for split, own in by_split.items() if own}
    identity = [
        (
            *one.listed[:3],
            one.read["checksum"],
            [(f.summary["checksum"], f.first) for f in one.cameras.values()],
        )
        for one in usable
    ]
    steps = {split: sum(one.read["steps"] for one in own) for split, own in by_split.items()}
    return Built(
        content={
            "catalogs": {
                split: run.shards.put_table(_catalog(own, layout.cameras, pieces))
                for split, own in by_split.items()
            },
            "episodes": {split: len(own) for split, own in by_split.items()},
            "features": features,
            "names": listing.names,
            "fps": fps,
            "statistics": fitted,
            "cache": shapes,
            "unreadable": _unreadable(episodes, usable),
        },
        content_id=digest(identity, features, fps),
        splits=steps,
        rows=sum(steps.values()),
        sources=[*listing.sources, *cameras.files.values()],
        counts={"episodes": len(usable)} | ({"cache_bytes": cached["bytes"]} if cached else {}),
        details={
            "features": features,
            "tasks_by_episodes": dict(
                Counter(t for one in usable for t in one.read["tasks"]).most_common(30)
            ),
            "cache": cached,
        },
    )


def _unreadable(episodes: list[Listed], usable: list[_Usable]) -> dict[str, list[str]]:
    kept = {episode.listed.number for episode in usable}
    names: dict[str, list[str]] = {}
    for episode in episodes:
        if episode.number not in kept:
            names.setdefault(episode.split, []).append(episode.name)
    return names


def _with_splits(episodes: list[Listed], config: EpisodesConfig, run: Ingestion) -> list[Listed]:
    """The ratios divide what the dataset calls train."""
    if (
        strays := [episode.name for episode in episodes if not episode.split]
    ) and not config.episodes:
        run.warn(
            f"{len(strays):,} episodes are not in the dataset's train, val or test, and were read "
            f"as training data, such as {strays[0]}; list those to take in `episodes`"
        )
    hashes = np.array([hash_text(episode.name) for episode in episodes], np.uint64)
    chosen = split_by_hash(mix(config.split_seed, hashes), config.val_ratio, config.test_ratio)
    return [
        episode._replace(split=SPLITS[split]) if episode.split in ("train", "") else episode
        for episode, split in zip(episodes, chosen, strict=True)
    ]


def _usable(
    episodes: list[Listed], reads: dict[int, Read], cameras: Cameras, run: Ingestion
) -> tuple[list[_Usable], dict[str, Feature]]:
    """The episodes that are whole and have the commonest features, and those features."""
    whole = []
    problems = {}
    for episode in episodes:
        read = reads.get(episode.number) or Read(
            problem=f"missing: there is no file {episode.uri}; if only some episodes were "
            "downloaded, list them in `episodes`"
        )
        try:
            if "problem" in read:
                raise BadSample(read["problem"])
            whole.append(_Usable(episode, read, cameras.of(episode, read)))
        except BadSample as error:
            problems[episode.number] = str(error)
    forms = [_form(one) for one in whole]
    commonest = Counter(map(json.dumps, forms)).most_common(1)
    usual = json.loads(commonest[0][0]) if commonest else {}
    for one, form in zip(whole, forms, strict=True):
        for key in [key for key in usual | form if usual.get(key) != form.get(key)][:1]:
            problems[one.listed.number] = (
                f"disagrees: its {key!r} is {form.get(key, 'absent')}, and that of most episodes "
                f"is {usual.get(key, 'absent')}; list it in `drop_keys` to keep the episode"
            )
    for episode in episodes:
        if episode.number in problems:
            run.reject(episode.name, problems[episode.number])
    usable = [one for one in whole if one.listed.number not in problems]
    return usable, _features(usable) if usable else {}


def _form(episode: _Usable) -> dict[str, str]:
    columns = {
        key: f"{own['dtype']} {own['shape']}" for key, own in episode.read["features"].items()
    }
    return dict(sorted((columns | dict.fromkeys(episode.cameras, "a camera")).items()))


def _features(usable: list[_Usable]) -> dict[str, Feature]:
    features: dict[str, Feature] = {}
    for key in usable[0].cameras:
        sizes = Counter(tuple(one.cameras[key].summary["shown_size"]) for one in usable)
        features[key] = {
            "form": "camera",
            "dtype": "uint8",
            "shape": [*sizes.most_common(1)[0][0], 3],
        }
    return features | usable[0].read["features"]


def _fit(
    train: list[_Usable], features: dict[str, Feature], layout: Layout, run: Ingestion
) -> dict[str, Statistics]:
    if not train:
        if layout.scalings:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        return {}
    shapes = {key: feature["shape"] for key, feature in features.items() if is_float(feature)}
    places = [(one.read["arrays"], one.read["start"], one.read["steps"]) for one in train]

    @functools.lru_cache(1)
    def columns(name: str, size: int) -> dict[str, np.ndarray]:
        return stored_columns(run.shards, Shard(shard=name, bytes=size), features)

    def episodes() -> Iterator[dict[str, np.ndarray]]:
        for shard, start, steps in places:
            stored = columns(shard["shard"], shard["bytes"])
            yield {key: stored[key][start : start + steps] for key in shapes}

    def compute() -> dict[str, Statistics]:
        found, flawed = statistics.fit(episodes(), shapes, sum(steps for _, _, steps in places))
        if flawed:
            run.warn(f"{listed(flawed)} has NaN or infinite values, which stay so in batches")
        return found

    with run.progress.stage("statistics"):
        fitted: dict[str, Statistics] = run.remember(
            "statistics", [places, shapes], compute, version=_STATISTICS_VERSION
        )
    return fitted


def _cache(
    usable: list[_Usable], shapes: dict[str, list[Any]], config: EpisodesConfig, run: Ingestion
) -> tuple[dict[tuple[str, Recording], list[cache.Piece]], dict[str, Any] | None]:
    wanted: dict[tuple[str, Recording], cache.Wanted] = {}
    for one in usable:
        for key, shape in shapes.items():
            frames = one.cameras[key]
            new = cache.Wanted(frames.recording, frames.indexed, shape, [])
            own = wanted.setdefault((key, frames.recording), new)
            own.ranges.append((frames.first, frames.first + one.read["steps"]))
    if not wanted:
        return {}, None
    pieces, report = cache.build(list(wanted.values()), config, run)
    return dict(zip(wanted, pieces, strict=True)), report


def _catalog(
    episodes: list[_Usable],
    cameras: list[str],
    pieces: dict[tuple[str, Recording], list[cache.Piece]],
) -> pa.Table:
    def camera(key: str, frames: Frames, steps: int) -> dict[str, Any]:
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
            "number": one.listed.number,
            "name": one.listed.name,
            **{name: value for name, value in one.read.items() if name in CATALOG.names},
            "cameras": [camera(key, one.cameras[key], one.read["steps"]) for key in cameras],
        }
        for one in episodes
    ]
    return pa.Table.from_pylist(rows, CATALOG)


def _show_guesses(
    listing: Listing,
    features: dict[str, Feature],
    layout: Layout,
    config: EpisodesConfig,
    run: Ingestion,
) -> None:
    for guess in listing.guesses:
        run.show_guess(guess)
    shown = [f"{key} {own['dtype']} {own['shape']}" for key, own in features.items()]
    run.show_guess(f"keys: {listed(shown, 30)}")
    if config.shape_meta:
        run.show_guess(
            ", ".join(f"obs {name} from {own.key}" for name, own in layout.fields.items())
        )
    if layout.scalings:
        run.show_guess(f"normalised: {listed(list(layout.scalings))}")


def _warn_of_frames(usable: list[_Usable], cameras: Cameras, run: Ingestion) -> None:
    if cameras.too_long:
        run.warn(
            f"{len(cameras.too_long):,} videos have more frames than their episode has steps, and "
            f"the first were taken, such as {cameras.too_long[0]}"
        )
    for key in usable[0].cameras:
        if len({tuple(one.cameras[key].summary["shown_size"]) for one in usable}) > 1:
            run.warn(f"{key!r} differs in size between episodes; all are scaled and cropped to one")


def _warn_of_options(
    listing: Listing, usable: list[_Usable], config: EpisodesConfig, run: Ingestion
) -> None:
    for split, ratio in (("val", config.val_ratio), ("test", config.test_ratio)):
        if ratio and not any(one.listed.split == split for one in usable):
            run.warn(f"no episode fell into {split}; raise {split}_ratio or add episodes")
    if config.augment and config.augment.flip:
        run.warn("`flip` mirrors the frames, and not the actions or the states")
    idle = {}
    if listing.fps and listing.fps != config.fps:
        idle["fps"] = f"the dataset has its own rate, {listing.fps:g}"
    if not usable[0].cameras:
        idle["cache"] = "there is no camera"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(run.warn, config, idle)
