"""Lists, reads and checks episodes, finds their frames, splits them, and fits the statistics."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, InputError, suggest
from raydata.core.findings import Findings
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import cached
from raydata.kinds.episodes import memory, splitting, statistics
from raydata.kinds.episodes.cameras import CameraFrames, Cameras, UsableEpisode
from raydata.kinds.episodes.catalog import CATALOG, EpisodeContent, Feature, Statistics
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import NEXT_OBSERVATION, follows_observation, is_action
from raydata.kinds.episodes.layout import SampleLayout, is_float
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.readers.base import EpisodeListing, ListedEpisode
from raydata.kinds.episodes.reading import EpisodeReceipt, read_all, stored_columns
from raydata.kinds.episodes.statistics import Scaler
from raydata.media import cache
from raydata.media.recordings import Recording
from raydata.records.budget import InputOutcome, check_ingest
from raydata.records.key_patterns import is_named, matching_keys
from raydata.records.roster import SAMPLE_ID
from raydata.records.value_checks import listed, warn_of_idle_options

_STATISTICS_VERSION = 2


def build(
    config: EpisodesConfig, run: Ingestion, *, is_for_training: bool = True
) -> Built[EpisodeContent]:
    """Episodes to predict need no true actions, and only the keys that the model reads."""
    with run.progress.stage("list"):
        reader = require_reader(config)
        listing = reader.listing()
    if is_for_training:
        _check_keys(listing, config)
    episodes = splitting.in_given_splits(listing, config, run)
    splitting.check_ratios(episodes, listing, config)
    present = [episode for episode in episodes if episode.uri in listing.files]
    run.include(listing.findings)
    run.will_read(listing.sources)
    reads = read_all(reader, listing, present, run)
    cameras = Cameras(present, config, run)
    usable = _usable(episodes, reads, cameras, config if is_for_training else None, run)
    remembered = memory.recall(run)
    episodes, usable, enrolment = splitting.enrol(
        episodes, usable, cameras, remembered.roster, config, run
    )
    numbers = [episode.listed.number for episode in usable]
    sample_ids = dict(zip(numbers, enrolment.numbers.tolist(), strict=True))
    outcomes = [InputOutcome(episode.split, episode.number in sample_ids) for episode in episodes]
    check_ingest(run, outcomes, config.max_bad_fraction)

    features = _features(usable)
    fps = listing.fps or config.fps
    layout = SampleLayout(config, features, fps)
    if is_for_training:
        layout.refuse_flip()
        _require_matches(config.bgr_keys or (), layout.cameras, "bgr_keys")
    by_split = _by_split(usable)
    fitted = _fit(by_split.get("train", []), features, layout, run)
    shapes = _cache_shapes(layout, config, run)
    pieces, cache_report = _cache(usable, shapes, config, run)
    padded = _padded_keys(usable, features)
    _show_guesses(features, layout, config, run)
    _show_changes(usable, padded, fitted, layout, config, run)
    _warn_of_values(usable, run)
    _warn_of_frames(usable, cameras, run)
    config.splits.warn_of_empty(by_split, "episodes", run.warn)
    _warn_of_options(listing, usable, config, run)

    content = EpisodeContent(
        catalogs={
            split: run.shards.put_table(_catalog(members, layout.cameras, pieces, sample_ids))
            for split, members in by_split.items()
        },
        episodes={split: len(members) for split, members in by_split.items()},
        features=features,
        names=listing.names,
        fps=fps,
        statistics=fitted,
        cache=shapes,
        unreadable=_unreadable(episodes, usable),
        padded=padded,
    )
    identity: list[object] = [list(map(_identity, usable)), features, fps]
    identity += _rescaled(fitted, layout)
    task_numbers = memory.lasting_task_numbers(listing.tasks, remembered.tasks)
    known_tasks = remembered.tasks | {task_numbers[n]: text for n, text in listing.tasks.items()}
    if renumbered := [pair for pair in task_numbers.items() if pair[0] != pair[1]]:
        content["renumbered_tasks"] = renumbered
        identity.append(renumbered)
        run.show_guess(f"{len(renumbered):,} tasks keep the `task_index` that the store gave them")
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
        content_id=digest(*identity),
        splits=steps,
        rows=sum(steps.values()),
        sources=[*listing.sources, *cameras.files.values()],
        counts=counts,
        details={
            "features": features,
            "tasks_by_episodes": dict(tasks.most_common(30)),
            "cache": cache_report,
        },
        memory=memory.EpisodeMemory(enrolment.roster, known_tasks).write(run.shards),
        changes=enrolment.changes,
    )


def _check_keys(listing: EpisodeListing, config: EpisodesConfig) -> None:
    # A dropped group is not opened, so nothing is known of what lies in it.
    closed = tuple(f"{key}/" for key in listing.keys if is_named(key, config.drop_keys))
    for option in ("keys", "drop_keys"):
        patterns = (name for name in getattr(config, option) or () if not name.startswith(closed))
        _require_matches(patterns, listing.keys, option)
    for key in config.chosen(listing.keys):
        if key in listing.unreadable:
            raise InputError(
                f"{config.path}: {key!r} {listing.unreadable[key]}, so it cannot be read. To go on "
                "without it, list it in `drop_keys`."
            )


def _require_matches(patterns: Iterable[str], keys: list[str], option: str) -> None:
    for pattern in patterns:
        if not matching_keys([pattern], keys):
            raise ConfigError(f"`{option}` cannot have {pattern!r}; {suggest(pattern, keys)}")


def _by_split(usable: list[UsableEpisode]) -> dict[str, list[UsableEpisode]]:
    """Only the splits that have episodes."""
    by_split: dict[str, list[UsableEpisode]] = {split: [] for split in SPLITS}
    for episode in usable:
        by_split[episode.listed.split].append(episode)
    return {split: members for split, members in by_split.items() if members}


def _identity(episode: UsableEpisode) -> tuple[object, ...]:
    """All that the episode's samples depend on."""
    entry = episode.listed
    cameras = [(frames.summary["checksum"], frames.first) for frames in episode.cameras.values()]
    identity = entry.number, entry.name, entry.split, episode.read["checksum"], cameras
    final_steps = episode.read["final_steps"]
    swapped = [key for key, frames in episode.cameras.items() if frames.is_bgr]
    return (*identity, final_steps, swapped) if final_steps or swapped else identity


def _rescaled(fitted: dict[str, Statistics], layout: SampleLayout) -> list[str]:
    """The keys that earlier releases scaled otherwise, so that their states must not go on."""
    keys = []
    for key, of_key in fitted.items():
        earlier = of_key.copy()
        del earlier["exceeds_float32"]
        scaling = layout.scalings.get(key)
        if (
            scaling
            and (Scaler.of(earlier, scaling).scale != Scaler.of(of_key, scaling).scale).any()
        ):
            keys.append(key)
    return keys


def _padded_keys(usable: list[UsableEpisode], features: dict[str, Feature]) -> list[str]:
    has_final_steps = any(episode.read["final_steps"] for episode in usable)
    return list(filter(follows_observation, features)) if has_final_steps else []


def _unreadable(episodes: list[ListedEpisode], usable: list[UsableEpisode]) -> dict[str, list[str]]:
    kept = {episode.listed.number for episode in usable}
    names: dict[str, list[str]] = {}
    for episode in episodes:
        if episode.number not in kept:
            names.setdefault(episode.split, []).append(episode.name)
    return names


def _usable(
    episodes: list[ListedEpisode],
    reads: dict[int, EpisodeReceipt],
    cameras: Cameras,
    training: EpisodesConfig | None,
    findings: Findings,
) -> list[UsableEpisode]:
    """The episodes that are whole and have the commonest features. The others are rejected.

    With the config for `training`, their actions must be numbers too.
    """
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
            for key, step in read["not_finite"].items():
                if training and (is_action(key) or key == training.action_key):
                    raise BadSample(f"not finite: {key!r} is NaN or infinite at step {step}")
            whole.append(UsableEpisode(episode, read, cameras.of(episode, read)))
        except BadSample as error:
            problems[episode.number] = str(error)
    problems |= _disagreements(whole) | _cut_to_one_row(whole)
    for episode in episodes:
        if episode.number in problems:
            findings.reject(episode.name, problems[episode.number])
    return [episode for episode in whole if episode.listed.number not in problems]


def _disagreements(episodes: list[UsableEpisode]) -> dict[int, str]:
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


def _cut_to_one_row(episodes: list[UsableEpisode]) -> dict[int, str]:
    """One row stands for all steps only if no episode has a row for each."""
    stepwise = {
        key
        for episode in episodes
        if episode.read["steps"] > 1
        for key in (*episode.read["features"], *episode.cameras)
        if key not in episode.read["constants"]
    }
    return {
        episode.listed.number: f"disagrees: {key!r} has 1 step, and it has "
        f"{episode.read['steps']}; list it in `drop_keys` to keep the episode"
        for episode in episodes
        for key in episode.read["constants"]
        if key in stepwise
    }


def _form(episode: UsableEpisode) -> dict[str, str]:
    columns = {
        key: f"{feature['dtype']} {feature['shape']}"
        for key, feature in episode.read["features"].items()
    }
    return dict(sorted((columns | dict.fromkeys(episode.cameras, "a camera")).items()))


def _features(usable: list[UsableEpisode]) -> dict[str, Feature]:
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
    train: list[UsableEpisode], features: dict[str, Feature], layout: SampleLayout, run: Ingestion
) -> dict[str, Statistics]:
    if not train:
        if layout.scalings:
            raise ConfigError("`normalize` is fitted on train, which has no episode. Add some.")
        return {}
    large = {key for episode in train for key in episode.read["large_integers"]}
    shapes = {
        key: feature["shape"]
        for key, feature in features.items()
        if is_float(feature) or key in large
    }
    places = [
        (read["arrays"], read["start"], read["steps"], read["final_steps"])
        for read in (episode.read for episode in train)
    ]
    padded = set(filter(follows_observation, shapes))
    columns_in = cached(lambda shard: stored_columns(run.shards, shard, features), 1)

    def episodes() -> Iterator[dict[str, np.ndarray]]:
        for shard, start, steps, final_steps in places:
            stored = columns_in(shard)
            yield {
                key: stored[key][start : start + steps - (final_steps if key in padded else 0)]
                for key in shapes
            }

    def compute() -> dict[str, Statistics]:
        return statistics.fit(episodes(), shapes, sum(episode.read["steps"] for episode in train))

    with run.progress.stage("statistics"):
        fitted: dict[str, Statistics] = run.remember(
            "statistics", [places, shapes], compute, version=_STATISTICS_VERSION
        )
    # An observation is scaled alike as this step's and as the next one of the step before.
    return {
        key: fitted.get(key.replace(NEXT_OBSERVATION, "obs/", 1), of_key)
        for key, of_key in fitted.items()
    }


def _cache_shapes(
    layout: SampleLayout, config: EpisodesConfig, run: Ingestion
) -> dict[str, cache.CacheShape]:
    if config.cache == "none":
        return {}
    previous = run.previous(config.kind)
    earlier = previous["content"]["cache"].values() if previous else ()
    return {key: cache.to_store(shape, earlier) for key, shape in layout.cache_shapes().items()}


def _cache(
    usable: list[UsableEpisode],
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
    episodes: list[UsableEpisode],
    cameras: list[str],
    pieces: dict[tuple[str, Recording], list[cache.Piece]],
    sample_ids: dict[int, int],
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
            "is_bgr": frames.is_bgr,
        }

    rows = [
        {
            "number": episode.listed.number,
            "name": episode.listed.name,
            SAMPLE_ID: sample_ids[episode.listed.number],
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


def _show_changes(
    usable: list[UsableEpisode],
    padded: list[str],
    fitted: dict[str, Statistics],
    layout: SampleLayout,
    config: EpisodesConfig,
    findings: Findings,
) -> None:
    """Where a batch has other values than the files."""
    if padded:
        findings.show_guess(
            f"padding on `is_last` steps, as RLDS defines them: {listed(padded)}; if this dataset "
            "has true values there, set `last_step: keep`"
        )
    if swapped := [key for key, frames in usable[0].cameras.items() if frames.is_bgr]:
        findings.show_guess(f"red and blue swapped back: {listed(swapped)}; `bgr_keys` chooses")
    if constants := usable[0].read["constants"]:
        findings.show_guess(f"the same at each step of an episode: {listed(constants)}")
    if config.shape_meta:
        shown = (field.key for field in (*layout.fields.values(), layout.action) if field)
        unscaled = (key for key in shown if key in fitted and key not in layout.scalings)
        if centred := [key for key in unscaled if Scaler.centring(fitted[key])]:
            findings.show_guess(
                f"centred, since float32 would blur them: {listed(centred)}; `data.normalize` "
                "does that to live values, and `data.unnormalize` undoes it"
            )


def _warn_of_values(usable: list[UsableEpisode], findings: Findings) -> None:
    flawed = {key: entry.listed.name for entry in usable[::-1] for key in entry.read["not_finite"]}
    for key, name in sorted(flawed.items()):
        findings.warn(
            f"{key!r} has NaN or infinite values, as in {name}. They stay so in batches and out "
            "of the statistics; replace them in a `transform`, or list the key in `drop_keys`"
        )


def _warn_of_frames(usable: list[UsableEpisode], cameras: Cameras, findings: Findings) -> None:
    if cameras.too_long:
        findings.warn(
            f"{len(cameras.too_long):,} videos run on a little after their episode, whose steps "
            f"have the first frames, such as {cameras.too_long[0]}"
        )
    for key in usable[0].cameras:
        if len({tuple(episode.cameras[key].summary["shown_size"]) for episode in usable}) > 1:
            findings.warn(
                f"{key!r} differs in size between episodes; all are scaled and cropped to one"
            )


def _warn_of_options(
    listing: EpisodeListing,
    usable: list[UsableEpisode],
    config: EpisodesConfig,
    findings: Findings,
) -> None:
    idle = {}
    if listing.fps and listing.fps != config.fps:
        idle["fps"] = f"the dataset has its own rate, {listing.fps:g}"
    if not usable[0].cameras:
        idle["cache"] = "there is no camera"
    if config.cache == "none":
        idle["cache_size"] = "no `cache` is set"
    warn_of_idle_options(findings.warn, config, idle)
