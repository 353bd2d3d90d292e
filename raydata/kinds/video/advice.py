"""What `raydata profile` advises for video."""

from raydata.kinds.video.store import VideoStore

_FOR_DECODING = {
    "none": "Set `cache` to compact (lossy) or raw (large), or add CPUs and `num_actors`.",
    "compact": "Set `cache: raw`, or raise `num_actors` on more CPUs.",
    "raw": "Lower `size` or `clip_len`, or add ranks.",
}


def advise(stage: str, data: VideoStore) -> str | None:
    if stage == "decode":
        return _FOR_DECODING[data.config.cache]
    if stage == "transfer":
        return "Lower `size` or `clip_len`, and keep pixels as uint8."
    if stage == "read" and data.config.cache == "none":
        return "Set `cache: compact`, or raise `num_actors`, or move the data to faster storage."
    return None
