"""From the times in an index to the frames of a recording."""

import math
from dataclasses import replace

from raydata.core.errors import BadSample
from raydata.kinds.video.entries import Segment
from raydata.media.sources import TIME_TOLERANCE, FrameSource

#: An annotation may run on with the sound, or count frames from 1.
_SLACK_SECONDS = 0.5
_SLACK_FRAMES = 1
NO_TIMES = "no times: its frames have no timestamps; set `source_fps`"


def cut(whole: FrameSource, segment: Segment, in_frames: bool) -> tuple[FrameSource, bool]:
    """The frames that begin within the segment, and whether it reached a little past the video."""
    start, end = segment
    if math.isnan(start) or (end is not None and math.isnan(end)):
        raise BadSample("no segment: its start or its end is empty")
    if in_frames:
        length = float(whole.count)
        slack = float(_SLACK_FRAMES)
        unit = "frames"
    elif whole.seconds is None:
        raise BadSample(NO_TIMES)
    else:
        length = whole.end_time
        slack = _SLACK_SECONDS
        unit = "s"
    span = f"the segment from {start:.10g} to {'the end' if end is None else f'{end:.10g}'}"
    if end is not None and end <= start:
        raise BadSample(f"no segment: {span} does not end after it starts")
    end = length if end is None else end
    if start < -slack or start >= length or end > length + slack:
        raise BadSample(f"outside: {span} is not within the video's {round(length, 3):.10g} {unit}")
    if in_frames:
        first = max(int(start), 0)
        stop = min(int(end), whole.count)
    else:
        first = whole.frames_before(start)
        stop = whole.frames_before(end)
    if stop <= first:
        raise BadSample(f"too short: no frame begins within {span}")
    clipped = start < 0 or end > length + 2 * TIME_TOLERANCE
    return replace(whole, first=first, count=stop - first), clipped
