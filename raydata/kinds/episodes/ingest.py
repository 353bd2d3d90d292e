"""Lists, reads and checks episodes, finds their frames, splits them, and fits the statistics."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from raydata.core.errors import BadSample, ConfigError, InputError, suggest
from raydata.core.findings import Findings
from raydata.core.order.hashing import digest
from raydata.core.order.positions import SPLITS
from raydata.core.store.base import Built
from raydata.core.store.ingestion import Ingestion
from raydata.kinds.episodes import depth, memory, renaming, splitting
from raydata.kinds.episodes.cameras import CameraFrames, Cameras, UsableEpisode, commonest_decoders
from raydata.kinds.episodes.catalog import CATALOG, SPANS, EpisodeContent, Feature, sizes_of
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.facts import catalog_facts
from raydata.kinds.episodes.first_fit import fit_chain, fit_dataset_keys, rescaled_keys
from raydata.kinds.episodes.idle import moving_spans
from raydata.kinds.episodes.keys import follows_observation, is_action, keys_ending_in
from raydata.kinds.episodes.layout import SampleLayout
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.readers.base import TASK, EpisodeListing, ListedEpisode
from raydata.kinds.episodes.reading import EpisodeReceipt, read_all
from raydata.kinds.episodes.resolving import require_renamed_keys
from raydata.kinds.episodes.summary import show_findings
from raydata.media import cache
from raydata.media.recordings import Recording
from raydata.records.budget import InputOutcome, check_ingest
from raydata.records.key_patterns import is_named, matching_keys
from raydata.records.roster import SAMPLE_ID


def build(
    config: EpisodesConfig, run: Ingestion, *, is_for_training: bool = True
) -> Built[EpisodeContent]:
    """Episodes to predict need no true actions, and only the keys that the model reads."""
    if config.derive:  # whose functions may need keys that batches leave out
        config = config.model_copy(update={"keys": None})
    with run.progress.stage("list"):
        reader = require_reader(config)
        listing = reader.listing()
    config = reader.config  # with the dataset's aliases resolved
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

    features = depth.marked(_features(usable), listing.depth_keys)
    fps = listing.fps or config.fps
    layout = SampleLayout(config, features, fps, listing.names)
    if is_for_training:
        layout.refuse_flip()
        _require_matches(config.bgr_keys or (), layout.cameras, "bgr_keys")
    by_split = _by_split(usable)
    spans = moving_spans(usable, layout, fps, run) if config.skip_idle and is_for_training else {}
    fitted = fit_dataset_keys(by_split.get("train", []), features, layout, run)
    shapes = _cache_shapes(layout, config, run)
    pieces, cache_report = _cache(usable, shapes, config, run)
    camera_keys = [key for key, feature in features.items() if feature["form"] == "camera"]
    catalogs = {
        split: _catalog(members, cameras, camera_keys, pieces, sample_ids, spans)
        for split, members in by_split.items()
    }

    content = EpisodeContent(
        catalogs={split: run.shards.put_table(table) for split, table in catalogs.items()},
        episodes={split: len(members) for split, members in by_split.items()},
        features=features,
        names=listing.names,
        fps=fps,
        statistics=fitted,
        cache=shapes,
        unreadable=_unreadable(episodes, usable),
        padded=_padded_keys(usable, features),
    )
    if is_for_training and (fits := fit_chain(layout, content, run)):
        content["fits"] = fits
    show_findings(listing, usable, cameras, layout, content, run)
    config.splits.warn_of_empty(by_split, "episodes", run.warn)
    identity: list[object] = [list(map(_identity, usable)), features, fps]
    identity += rescaled_keys(fitted, layout)
    if spans:
        identity.append(list(spans.values()))
    content["decoders"] = commonest_decoders(usable)
    if listing.aliases:
        content["aliases"] = listing.aliases
        identity += [config.rename] if config.rename else []
    task_numbers = memory.lasting_task_numbers(listing.tasks, remembered.tasks)
    known_tasks = remembered.tasks | {task_numbers[n]: text for n, text in listing.tasks.items()}
    if renumbered := [pair for pair in task_numbers.items() if pair[0] != pair[1]]:
        content["renumbered_tasks"] = renumbered
        identity.append(renumbered)
        run.show_guess(f"{len(renumbered):,} tasks keep the `task_index` that the store gave them")
    steps = {split: int(sizes_of(table).sum()) for split, table in catalogs.items()}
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
    require_renamed_keys(config, dict.fromkeys([*listing.keys, TASK]))
    names = list(renaming.sources_by_name(config.rename, listing.keys))
    for option in ("drop_keys",) if config.join else ("keys", "drop_keys"):  # it adds keys later
        patterns = (name for name in getattr(config, option) or () if not name.startswith(closed))
        _require_matches(patterns, names, option)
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
                if training and _shapes_actions(key, read, training):
                    raise BadSample(f"not finite: {key!r} is NaN or infinite at step {step}")
            whole.append(UsableEpisode(episode, read, cameras.of(episode, read)))
        except BadSample as error:
            problems[episode.number] = str(error)
    problems |= _disagreements(whole) | _cut_to_one_row(whole)
    for episode in episodes:
        if episode.number in problems:
            findings.reject(episode.name, problems[episode.number])
    return [episode for episode in whole if episode.listed.number not in problems]


def _shapes_actions(key: str, read: EpisodeReceipt, config: EpisodesConfig) -> bool:
    """Whether a NaN in a dataset's key would reach a batch's actions."""
    names = renaming.sources_by_name(config.rename, read["features"])
    acted = [name for name in names if is_action(name) or name == config.action_key]
    for relative in config.relative.values():
        origins = renaming.sources_by_name({relative.to: ""}, names)[""]
        for origin in (config.obs_keys.get(origin, origin) for origin in origins):
            acted += [origin] if origin in names else keys_ending_in(origin, names)
    return is_action(key) or any(key in names[name] for name in acted)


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
    cameras: Cameras,
    camera_keys: list[str],
    pieces: dict[tuple[str, Recording], list[cache.Piece]],
    sample_ids: dict[int, int],
    spans: dict[int, list[list[int]]],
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

    def facts(episode: UsableEpisode) -> dict[str, Any]:
        frames = [episode.cameras[key] for key in camera_keys]
        swapped = [of_camera.is_bgr for of_camera in frames]
        codecs = [of_camera.summary["codec"] for of_camera in frames]
        return catalog_facts(episode.read, cameras.hash_of(episode), swapped, codecs)

    rows = [
        {
            "number": episode.listed.number,
            "name": episode.listed.name,
            SAMPLE_ID: sample_ids[episode.listed.number],
            SPANS.name: spans.get(episode.listed.number),
            **{name: value for name, value in episode.read.items() if name in CATALOG.names},
            "cameras": [
                camera(key, episode.cameras[key], episode.read["steps"]) for key in camera_keys
            ],
            **facts(episode),
        }
        for episode in episodes
    ]
    return pa.Table.from_pylist(rows, CATALOG.append(SPANS) if spans else CATALOG)
