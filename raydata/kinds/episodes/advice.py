"""What `raydata profile` advises for episodes."""

from raydata.kinds.episodes.store import EpisodeStore


def advise(stage: str, data: EpisodeStore) -> str | None:
    if stage == "decode" and data.cameras and data.config.cache != "raw":
        return "Set `cache: raw`, which is exact, or leave out cameras with `drop_keys`."
    if stage == "transfer":
        return "Lower `size`, or give the cameras fewer offsets."
    return None
