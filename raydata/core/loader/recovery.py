"""What happens to a sample that cannot be read."""

from collections.abc import Callable
from typing import TypeVar

from raydata.core.errors import BadSample, RunError
from raydata.core.order.positions import Stream
from raydata.core.source import LoadStats, Source

T = TypeVar("T")

MAX_REPLACEMENTS = 64


def load_or_replace(
    source: Source,
    stats: LoadStats,
    *,
    load: Callable[[int, int], T],
    describe: Callable[[int], str],
    index: int,
    epoch: int,
    position: int,
    part: int = 0,
    replace: bool,
    remedy: str = "Run `raydata verify` on the store.",
) -> T | None:
    """`load(index, attempt)`, or the same for stand-ins if it fails and `replace` is set.

    Stand-ins follow from the position (and the `part`, for a sample made of several inputs), so
    a corrupt file replays identically on any worker. Every failure is listed.
    """
    for attempt in range(MAX_REPLACEMENTS):
        try:
            return load(index, attempt)
        except BadSample as error:
            failure = {"source": describe(index), "reason": str(error)}
            step = position // source.spec.global_batch_size
            stats.skipped.append(failure | {"epoch": epoch, "step": step})
        if not replace:
            stats.left_out += 1
            return None
        bits = source.spec.bits(Stream.REPLACEMENT, epoch, position, part, attempt)
        index = source.stand_in(index, bits)
    raise RunError(
        f"{MAX_REPLACEMENTS} samples in a row could not be read. The last was "
        f"{failure['source']}: {failure['reason']}. {remedy}"
    )
