"""What a store of episodes remembers: its episodes, and the numbers of its tasks."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from raydata.core.order.hashing import hash_text
from raydata.core.store.ingestion import Ingestion
from raydata.core.store.shards import Shard, Shards
from raydata.core.store.versions import Manifest
from raydata.kinds.episodes.cameras import frames_hash
from raydata.kinds.episodes.catalog import EpisodeCatalog, EpisodeContent
from raydata.kinds.episodes.keys import TASK_INDEX
from raydata.kinds.episodes.readers.base import TASK
from raydata.kinds.episodes.reading import EpisodeReceipt, StoredSteps, fingerprints, receipt_of
from raydata.records.roster import Roster, StoredRoster, Traits, released_shards


class StoredEpisodeMemory(TypedDict):
    roster: StoredRoster
    #: As JSON, the text of each number that a task has had.
    tasks: Shard


class EpisodeMemory(NamedTuple):
    roster: Roster
    tasks: dict[int, str]

    def write(self, shards: Shards) -> StoredEpisodeMemory:
        tasks = shards.put_json(sorted(self.tasks.items()))
        return StoredEpisodeMemory(roster=self.roster.write(shards), tasks=tasks)


def recall(run: Ingestion) -> EpisodeMemory:
    manifest = run.previous("episodes")
    if manifest is None:
        return EpisodeMemory(Roster(), {})
    if stored := manifest.get("memory"):
        tasks = dict(run.shards.json(stored["tasks"]))
        return EpisodeMemory(Roster.read(run.shards, stored["roster"]), tasks)
    with released_shards(run.uri):
        return _of_release(manifest, run.shards)


def traits_of(name: str, read: EpisodeReceipt, frames: str) -> Traits:
    """`frames` is the hash of its cameras, which is content only if its numbers say little."""
    source = hash_text(name)
    return Traits(
        source=source,
        name=source,
        content=hash_text(read["recording"] + ("" if read["moves"] else frames)),
        part=0,
        details=hash_text(read["values"] + frames),
        clues=read["clues"],
    )


def lasting_task_numbers(tasks: Mapping[int, str], known: Mapping[int, str]) -> dict[int, int]:
    """The store's number for each of the dataset's. A new task keeps its own if that is free."""
    number_of = {text: number for number, text in sorted(known.items(), reverse=True)}
    next_free = max([*known, *tasks], default=-1) + 1
    numbers = {}
    for number, text in sorted(tasks.items()):
        if known.get(number) == text or not (number in known or text in number_of):
            numbers[number] = number
        elif text in number_of:
            numbers[number] = number_of[text]
        else:
            numbers[number] = next_free
            next_free += 1
    return numbers


def _of_release(manifest: Manifest, shards: Shards) -> EpisodeMemory:
    content: EpisodeContent = manifest["content"]
    stored_steps = StoredSteps(shards)
    tasks: dict[int, str] = {}
    by_split: dict[str, list[Traits]] = {}
    for split in content["catalogs"]:
        catalog = EpisodeCatalog(shards, content, split)
        for episode in map(catalog.episode, range(len(catalog.table))):
            steps = stored_steps.of(receipt_of(episode, content["features"]))
            sources = {key: catalog.source(episode, view) for key, view in episode.cameras.items()}
            traits = traits_of(episode.name, fingerprints(steps), frames_hash(sources))
            by_split.setdefault(split, []).append(traits)
            numbers = np.ravel(steps.columns.get(TASK_INDEX, []))
            if len(numbers) == episode.steps and numbers.dtype.kind in "iu":
                tasks.update(zip(numbers.tolist(), steps.columns[TASK], strict=True))
    return EpisodeMemory(Roster.of_release(manifest, by_split), tasks)
