"""What an ingest reports: the summary that it prints, and the figures of `report.html`."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata.core.cluster import runtime
from raydata.core.findings import printable
from raydata.core.store.shards import Format

REPORT = "report.json"
REPORT_FORMAT = Format("report", 1)


def summarise(uri: str, report: dict[str, Any]) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in report["splits"].items())
    lines = [
        f"Ingested {report['rows']:,} rows ({splits}) in {report['seconds']['total']:.1f} s: {uri}"
    ]
    if report["tasks"]["reused"]:
        lines.append("tasks: {done:,} done, {reused:,} reused".format(**report["tasks"]))
    if report["files"]["reused"]:
        lines.append("source files: {read:,} read, {reused:,} reused".format(**report["files"]))
    lines += describe(report)
    if log := runtime.log_path():
        lines.append(f"Ray's log: {log}")
    return "\n  ".join(printable(line, lines=False) for line in lines)


def describe(report: dict[str, Any]) -> list[str]:
    """What was counted, left out, guessed and doubted. The first release's reports lack some."""
    lines = []
    if counts := report["counts"]:
        lines.append(", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items()))
    if rejected := report["rejected"]:
        lines.append(f"rejected: {len(rejected):,}, all listed in {REPORT}")
        lines += [f"  {item['source']}: {item['reason']}" for item in rejected[:3]]
    lines += [f"read as: {guess}" for guess in report.get("guesses", ())]
    return lines + [f"warning: {warning}" for warning in report["warnings"]]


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


#: What a kind may show of itself in `report.html`. A figure holds values, and no markup.
Figure = Bars | HeatMap | Pictures


def jpeg_strip(frames: np.ndarray) -> bytes:
    """RGB frames side by side, for `Pictures`."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(np.hstack(list(frames))).save(buffer, "JPEG", quality=85)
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
