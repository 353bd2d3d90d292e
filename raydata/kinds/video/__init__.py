"""The `video` kind: an index of frames at ingest, clips decoded in actors at load time."""

from typing import TYPE_CHECKING

from raydata.kinds import Kind

if TYPE_CHECKING:
    from raydata.kinds.video.store import VideoStore

KIND = Kind(
    store="raydata.kinds.video.store:VideoStore",
    objective="raydata.kinds.video.view:VideoObjective",
    starter="raydata.kinds.video.detect:VideoStarter",
    advice="raydata.kinds.video:advise",
)

_FOR_DECODING = {
    "none": "Set `cache` to compact (lossy) or raw (large), or add CPUs and `num_actors`.",
    "compact": "Set `cache: raw`, or raise `num_actors` on more CPUs.",
    "raw": "Lower `size` or `clip_len`, or add ranks.",
}


def advise(stage: str, data: "VideoStore") -> str | None:
    """What `raydata profile` advises when `stage` is the slowest."""
    if not data.config.wants_frames:
        return None
    if stage == "decode":
        return _FOR_DECODING[data.config.cache]
    if stage == "transfer":
        return "Lower `size` or `clip_len`, and keep pixels as uint8."
    if stage == "read" and data.config.cache == "none":
        return "Set `cache: compact`, or raise `num_actors`, or move the data to faster storage."
    return None
