"""How `raydata init` recognises robot datasets."""

import re

from raydata.core.errors import ConfigError, InputError
from raydata.kinds.detection import Evidence, Line, Proposal, Starter
from raydata.kinds.episodes.config import EpisodesConfig
from raydata.kinds.episodes.readers import find_reader

_MARKS = re.compile(
    r"meta/info\.json|([\d.]+/)?features\.json|meta/episode_ends/.*|.*\.(hdf5|h5|zarr\.zip)"
)


class EpisodeStarter(Starter):
    def from_names(self, path: str, names: list[str]) -> Proposal | None:
        if not any(map(_MARKS.fullmatch, names)):
            return None
        try:
            reader = find_reader(EpisodesConfig(path=self.source))
            listing = reader and reader.listing()
        except (ConfigError, InputError):
            return None
        if not listing:
            return None
        lines = [Line("path", path)]
        present = [episode.number for episode in listing.episodes if episode.uri in listing.files]
        if len(present) < len(listing.episodes):
            comment = f"the other {len(listing.episodes) - len(present):,} are listed and not here"
            lines.append(Line("episodes", present, comment))
        if action := next((key for key in ("action", "actions") if key in listing.keys), None):
            lines.append(Line("offsets", {action: list(range(8))}, "the next 8 actions"))
        lines += [
            Line("normalize", "mean_std", "or min_max, quantile or none"),
            Line("keys", listing.keys, optional=True),
            Line("size", [224, 224], "by default each camera keeps its own", optional=True),
            Line("val_ratio", 0.1, "of the episodes", optional=True),
            Line("cache", "raw", "exact, large, and many times faster", optional=True),
        ]
        return Proposal(Evidence.METADATA, lines)
