"""What a kind may show of itself in `report.html`. These hold values, and no markup."""

import io
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Bars:
    title: str
    values: dict[str, float]
    note: str = ""


@dataclass(frozen=True)
class HeatMap:
    title: str
    cells: list[list[int]]
    note: str = ""


@dataclass(frozen=True)
class Pictures:
    title: str
    #: Captions, and JPEG files.
    items: list[tuple[str, bytes]]
    note: str = ""


Figure = Bars | HeatMap | Pictures


def jpeg_strip(frames: np.ndarray) -> bytes:
    """RGB frames side by side, for `Pictures`."""
    from PIL import Image

    Image.fromarray(np.hstack(list(frames))).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def doubling_bins(counts: dict[int, int]) -> dict[str, float]:
    """From counts by the power of two at which a bin starts, to counts by range."""
    filled = [start for start, count in counts.items() if count]
    if not filled:
        return {}
    bins: dict[str, float] = {}
    for power in range(min(filled).bit_length() - 1, max(filled).bit_length()):
        start = 1 << power
        label = f"{start:,} to {2 * start - 1:,}" if start > 1 else "1"
        bins[label] = counts.get(start, 0)
    return bins
