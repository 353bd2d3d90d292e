"""Which split each episode is in: by the dataset's word, then by ratios, with copies together."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from raydata.core.errors import ConfigError, InputError
from raydata.core.findings import Findings
from raydata.core.order.hashing import hash_text
from raydata.core.order.positions import SPLITS
from raydata.kinds.episodes.cameras import Cameras, UsableEpisode
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.memory import traits_of
from raydata.kinds.episodes.readers import require_reader
from raydata.kinds.episodes.readers.base import EpisodeListing, ListedEpisode
from raydata.records.roster import Enrolment, RollCall, Roster, SplitRule
from raydata.records.splits import TRAIN, Splits
from raydata.records.value_checks import listed

_ONE_SPLIT = "list the others in `episodes`, or set `ignore_splits: true` and split by ratios"


def given_splits(config: EpisodesConfig) -> set[str]:
    listing = require_reader(config).listing()
    episodes = in_given_splits(listing, config, Findings())
    return {episode.split for episode in episodes if episode.uri in listing.files}


def _chosen_episodes(listing: EpisodeListing, config: EpisodesConfig) -> list[ListedEpisode]:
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


def in_given_splits(
    listing: EpisodeListing, config: EpisodesConfig, findings: Findings
) -> list[ListedEpisode]:
    """The chosen episodes, each in the one split that the dataset or `unplaced` gives it."""
    episodes = _chosen_episodes(listing, config)
    if config.ignore_splits:
        return [episode._replace(split="train") for episode in episodes]
    if twice := [episode for episode in episodes if episode.second_split]:
        names = listed([episode.name for episode in twice])
        raise InputError(
            f"{config.path} has episodes in both {twice[0].split} and {twice[0].second_split}: "
            f"{names}. Correct its splits, {_ONE_SPLIT}."
        )
    strays = [episode.name for episode in episodes if not episode.split]
    if not strays:
        return episodes
    if config.unplaced is None:
        raise InputError(
            f"{config.path} has episodes in none of its train, val and test, which may be held "
            f"out: {listed(strays)}. Set `unplaced` to train, val, test or drop."
        )
    if config.unplaced != "drop":
        return [episode._replace(split=episode.split or config.unplaced) for episode in episodes]
    if len(strays) == len(episodes):
        raise ConfigError("`unplaced: drop` leaves no episode. Set it to train, val or test.")
    findings.show_guess(f"left out by `unplaced`: {listed(strays)}")
    return [episode for episode in episodes if episode.split]


def check_ratios(
    episodes: list[ListedEpisode], listing: EpisodeListing, config: EpisodesConfig
) -> None:
    """The ratios add nothing to the dataset's own held-out splits."""
    present = {episode.split for episode in episodes if episode.uri in listing.files}
    for split, option in config.splits.held_out.items():
        if split in present:
            raise ConfigError(
                f"{config.path} has a {split} split of its own, which stays as it is. Remove "
                f"`{option}`, or set `ignore_splits: true` to divide all episodes anew."
            )


class PlacedEpisodes(NamedTuple):
    """Each in its last split."""

    #: All that were chosen, and those that can be used.
    listed: list[ListedEpisode]
    usable: list[UsableEpisode]
    enrolment: Enrolment


def enrol(
    placed: list[ListedEpisode],
    usable: list[UsableEpisode],
    cameras: Cameras,
    roster: Roster,
    config: EpisodesConfig,
    findings: Findings,
) -> PlacedEpisodes:
    """The ratios divide what the dataset calls train, but a known episode stays where it was.

    A copy joins the first. The same motion under other pictures or another instruction is one here.
    """
    codes = np.array([SPLITS.index(episode.listed.split) for episode in usable], np.int8)
    _refuse_copies_apart(usable, codes, cameras, config)
    traits = [
        traits_of(episode.listed.name, episode.read, cameras.hash_of(episode)) for episode in usable
    ]
    roll_call = RollCall(roster, traits, SplitRule.of(config.given()))
    code_of = {}
    if config.splits.has_ratios:
        pool = np.flatnonzero(codes == TRAIN)
        codes[pool] = roll_call.divide(pool, lambda place: usable[place].listed.name)
        if copies := len(pool) - len({traits[place].content for place in pool}):
            findings.show_guess(f"{copies:,} episodes are copies, and share the split of the first")
        divided = [episode for episode in placed if episode.split == "train"]
        names = np.array([hash_text(episode.name) for episode in divided], np.uint64)
        expected = roll_call.expected_codes(names, np.zeros_like(names))
        code_of = dict(zip((episode.number for episode in divided), expected, strict=True))
    code_of.update(zip((episode.listed.number for episode in usable), codes, strict=True))

    def in_its_split(episode: ListedEpisode) -> ListedEpisode:
        code = code_of.get(episode.number)
        return episode if code is None else episode._replace(split=SPLITS[code])

    return PlacedEpisodes(
        listed=list(map(in_its_split, placed)),
        usable=[episode._replace(listed=in_its_split(episode.listed)) for episode in usable],
        enrolment=roll_call.enrol(codes, "episodes"),
    )


def _refuse_copies_apart(
    usable: list[UsableEpisode], codes: np.ndarray, cameras: Cameras, config: EpisodesConfig
) -> None:
    """Only whole copies: a dataset may well test the same motion under other pictures."""
    splits_of = defaultdict(set)
    for episode, code in zip(usable, codes.tolist(), strict=True):
        splits_of[episode.read["recording"]].add(code)
    places = [
        place
        for place, episode in enumerate(usable)
        if len(splits_of[episode.read["recording"]]) > 1
        if episode.read["moves"] or episode.cameras
    ]
    keys = [usable[place].read["recording"] + cameras.hash_of(usable[place]) for place in places]
    if places and (pair := Splits.first_apart(codes[places], np.array(keys))):
        first, second = (
            f"{usable[places[at]].listed.name} in {SPLITS[codes[places[at]]]}" for at in pair
        )
        raise InputError(
            f"{config.path} has one episode twice: {first}, and {second}. Remove one, {_ONE_SPLIT}."
        )
