"""Robot episodes: every step is a sample."""

from typing import TYPE_CHECKING

from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.kinds.episodes.store import EpisodeStore

KIND = Kind(
    store="raydata.kinds.episodes.store:EpisodeStore",
    objective="raydata.kinds.episodes.view:CloningObjective",
    starter="raydata.kinds.episodes.detect:EpisodeStarter",
    advice="raydata.kinds.episodes:advise",
)


def advise(stage: str, data: "EpisodeStore") -> str | None:
    """What `raydata profile` advises when `stage` is the slowest."""
    if stage == "decode" and data.cameras and data.config.cache != "raw":
        return "Set `cache: raw`, which is exact, or leave out cameras with `drop_keys`."
    if stage == "transfer":
        return "Lower `size`, or give the cameras fewer offsets."
    return None
