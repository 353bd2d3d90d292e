"""How `raydata init` recognises robot datasets."""

import re

from raydata.core.errors import ConfigError, InputError
from raydata.core.io import storage
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.keys import NEXT_OBSERVATION
from raydata.kinds.episodes.readers import find_reader
from raydata.kinds.episodes.readers.base import EpisodeListing

_MARKS = re.compile(
    r"meta/info\.json|([\d.]+/)?features\.json|meta/episode_ends/.*|.*\.(hdf5|h5|zarr\.zip)"
)


class EpisodeStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        if not any(map(_MARKS.fullmatch, names)):
            return None
        lines = [Line("path", path)]
        try:
            listing = self._listing(split_by_name=None)
        except (ConfigError, InputError):
            lines.append(Line("split_by_name", True, "false trains on all files"))
            try:
                listing = self._listing(split_by_name=True)
            except (ConfigError, InputError):
                if all(map(_MARKS.fullmatch, names)):  # no other kind would say what is wrong
                    raise
                return None
        if listing is None:
            return None
        lines += _choices(listing)
        readable = [key for key in listing.keys if key not in listing.unreadable]
        if action := next((key for key in ("action", "actions") if key in readable), None):
            lines.append(Line("offsets", {action: list(range(8))}, "the next 8 actions"))
        lines += [
            Line("normalize", "mean_std", "or min_max, quantile or none"),
            Line("keys", readable, optional=True),
            Line("size", [224, 224], "by default each camera keeps its own", optional=True),
            Line("val_ratio", 0.1, "of the episodes", optional=True),
            Line("cache", "raw", "exact, large, and many times faster", optional=True),
        ]
        return Proposal(Evidence.METADATA, lines)

    def _listing(self, split_by_name: bool | None) -> EpisodeListing | None:
        reader = find_reader(EpisodesConfig(path=self.source, split_by_name=split_by_name))
        return reader.listing() if reader else None


def _choices(listing: EpisodeListing) -> list[Line]:
    """What an ingest would ask about: each line says what it leaves out, and why."""
    present = [episode for episode in listing.episodes if episode.uri in listing.files]
    videos = storage.stat_all(span.uri for entry in present for span in entry.videos.values())
    filmed = {key for entry in present for key, span in entry.videos.items() if videos[span.uri]}
    unfilmed = [key for entry in present[:1] for key in entry.videos if key not in filmed]
    dropped = listing.unreadable | dict.fromkeys(unfilmed, "has no videos here")
    if any(key.startswith(NEXT_OBSERVATION) for key in listing.keys):
        dropped[NEXT_OBSERVATION.rstrip("/")] = "repeats `obs`, one step on"
    whole = [entry for entry in present if all(videos[entry.videos[key].uri] for key in filmed)]
    usable = [entry for entry in whole if not entry.second_split]
    lines = []
    if usable and len(usable) < len(listing.episodes):
        reason = "are listed and not here" if usable == whole else "are not here, or in two splits"
        comment = f"the other {len(listing.episodes) - len(usable):,} {reason}"
        lines.append(Line("episodes", [entry.number for entry in usable], comment))
    if strays := sum(not entry.split for entry in usable):
        comment = f"{strays:,} episodes are in none of its splits; or train, val or test"
        lines.append(Line("unplaced", "drop", comment))
    if dropped:
        reasons = "; ".join(f"{key} {reason}" for key, reason in list(dropped.items())[:3])
        lines.append(Line("drop_keys", list(dropped), reasons))
    return lines
